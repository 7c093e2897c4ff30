"""Providers' batches, through the real SDKs and against a stand-in."""

import asyncio
import itertools
import json
import os
import sys
import threading
import uuid
from concurrent.futures import ProcessPoolExecutor

import pytest

import evalckpt
from evalckpt import Batch, Chat, Output, RunStopped
from evalckpt.cli.main import main
from evalckpt.models import openai_batches
from evalckpt.runner.job import batch_queue
from tests.rigs import needs
from tests.rigs.endpoint import reply
from tests.rigs.evals import counts, outputs
from tests.rigs.preloaded import Preloaded
from tests.rigs.processes import finish
from tests.rigs.provider import HANG_UP, failure

pytestmark = pytest.mark.usefixtures("short_pauses")

WORDS = list("abcde")
CAPITALS = {word: word.upper() for word in WORDS}
ONCE = dict.fromkeys(WORDS, 1)
PRICE = {"input": 100_000, "output": 750_000}  # $2 for a request, and so $1 in a batch


def chat_at(provider, model="m", batch=True):
    return Chat(model, base_url=provider.url, batch=batch, price=PRICE)


def ask(path, provider, words=WORDS, task=None, **keywords):
    return evalckpt.evaluate(path, words, task or chat_at(provider), **{"key": str, **keywords})


def submit_and_leave(path, provider, *args, **keywords):
    """As Ctrl-C does, while the batch is in progress."""
    sent = len(provider.batches)

    def interrupt(name):
        if name == "retrieve" and len(provider.batches) > sent:
            provider.after = lambda name: None
            os.kill(os.getpid(), 2)

    provider.after, provider.is_held = interrupt, True
    with pytest.raises(KeyboardInterrupt):
        ask(path, provider, *args, **keywords)
    provider.is_held = False


def test_requests_go_in_one_batch_and_cost_half(path, provider):
    run = ask(path, provider, repeats=2, timeout=0.5, workers=3)
    assert outputs(run) == CAPITALS and provider.sizes() == [10] and provider.requests == []
    assert run.usage == {"prompt_tokens": 50, "completion_tokens": 20, "usd": 10}
    assert run["a"].usage["usd"] == 1 and run["a"].steps[0].messages[0]["content"] == "a"
    assert run.retried_outputs == 0 and "Batch" not in repr(run)


@pytest.mark.parametrize("batch", [True, False], ids=["the same call", "without batch"])
def test_a_laptop_submits_is_closed_and_collects_later(path, provider, capsys, batch):
    submit_and_leave(path, provider, progress=True)
    assert "batch in_progress, 5 requests, " in capsys.readouterr().err
    main(["status", str(path)])
    assert "Batch batch_0: in_progress, 5 requests, " in capsys.readouterr().out
    assert outputs(ask(path, provider, task=chat_at(provider, batch=batch))) == CAPITALS
    assert provider.submitted() == ONCE and provider.requests == []


def test_a_merged_run_collects_what_its_parts_submitted(tmp_path, provider):
    for index, keys in enumerate(["ab", "cde"]):
        submit_and_leave(tmp_path / str(index), provider, only=list(keys))
    main(["merge", *(str(tmp_path / name) for name in ("merged", "0", "1"))])
    run = ask(tmp_path / "merged", provider)
    assert outputs(run) == CAPITALS and provider.submitted() == ONCE and run.usage["usd"] == 5


def test_shards_of_another_count_collect_one_batch(path, provider):
    submit_and_leave(path, provider)
    for index in range(5):
        run = ask(path, provider, shard=(index, 5))
    assert outputs(run) == CAPITALS and provider.submitted() == ONCE and run.usage["usd"] == 5


def test_an_answer_to_an_example_that_was_edited_meanwhile_is_not_its_answer(path, provider):
    rows = [{"id": n, "messages": word} for n, word in enumerate("ab")]
    submit_and_leave(path, provider, rows, key="id")
    rows[0]["messages"] = "edited"
    run = ask(path, provider, rows, key="id")
    assert outputs(run) == {0: "EDITED", 1: "B"} and run.usage["usd"] == 3
    assert provider.submitted() == {"a": 1, "b": 1, "edited": 1}


def test_an_update_waits_for_the_old_batch_and_a_rerun_does_not(path, provider):
    chat = chat_at(provider)
    submit_and_leave(path, provider, WORDS, lambda word: chat(word).value)

    def edited(word):
        return chat(word).value * 2

    with pytest.raises(evalckpt.ConfigMismatch, match='"update"'):
        ask(path, provider, task=edited)
    provider.answer = lambda body: reply(f"{len(provider.batches)}")
    assert ask(path, provider, task=edited, on_change="update", only=["a"], rerun=True)["a"].output
    assert provider.submitted() == ONCE | {"a": 2}
    assert ask(path, provider, task=edited).counts.done == 5 and len(provider.batches) == 2


@pytest.mark.parametrize("ending", ["expired", "cancelled"])
def test_what_a_batch_finished_is_kept_and_only_the_rest_is_sent_again(path, provider, ending):
    provider.endings = [(ending, 2), (ending, 0)]
    run = ask(path, provider)
    assert outputs(run) == CAPITALS and provider.sizes() == [5, 3, 3]
    assert (run.usage["usd"], run.retried_outputs) == (5, 0)


def test_batches_that_never_answer_stop_the_run(path, provider):
    provider.endings = [("expired", 0)] * 99
    with pytest.raises(RunStopped, match="with no answer"):
        ask(path, provider)
    assert len(provider.batches) < 9


def test_it_splits_by_count_by_size_and_by_model(path, provider, monkeypatch):
    monkeypatch.setattr(openai_batches, "MOST_REQUESTS", 3)
    monkeypatch.setattr(openai_batches, "MOST_BYTES", 3000)
    provider.most_requests, provider.most_bytes = 3, 3000
    chats = [chat_at(provider, model) for model in ("one", "other")]
    words = [*WORDS, "x" * 2000, "y" * 2000, "z" * 3000]
    run = ask(path, provider, words, lambda word: chats[len(word) > 1](word))
    assert sorted(provider.sizes()) == [1, 1, 2, 3] and counts(run) == (8, 7, 1, 0)
    assert "larger than a whole batch" in run["z" * 3000].error.message


def test_a_batch_that_is_too_large_for_the_queue_goes_in_smaller_ones(path, provider):
    provider.most_queued = 2
    assert outputs(ask(path, provider)) == CAPITALS and provider.submitted() == ONCE


def test_a_batch_that_is_turned_away_stops_the_run_and_says_why(path, provider):
    provider.most_requests = 1
    with pytest.raises(RunStopped, match="invalid_batch: Too many"):
        ask(path, provider)
    provider.most_requests = 9
    assert outputs(ask(path, provider)) == CAPITALS


def test_a_request_that_fails_costs_only_its_example_and_uses_its_retries(path, provider):
    failures = {"a": failure(400, "too long"), "b": failure(500, "oops"), "c": reply(None)}
    provider.answer = lambda body: failures.get(body["messages"][0]["content"], reply("ok"))
    run = ask(path, provider, [*WORDS, ""], retries=1)
    assert provider.submitted() == ONCE | {"b": 2, "c": 2} and outputs(run) == {
        "d": "ok",
        "e": "ok",
    }
    assert "too long" in run["a"].error.message and "It is empty" in run[""].error.message
    assert run.usage["usd"] == 4


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("trouble", [HANG_UP, failure(500, "oops")], ids=["hang-up", "500"])
@pytest.mark.parametrize("call", ["upload", "create", "retrieve", "content"])
def test_a_call_that_fails_never_submits_again(path, provider, call, trouble, when):
    troubles = [trouble] * 2
    setattr(provider, when, lambda name: troubles.pop() if name == call and troubles else None)
    assert outputs(ask(path, provider)) == CAPITALS and provider.submitted() == ONCE


@pytest.mark.parametrize("cut", [lambda text: "", lambda text: text[:-9]], ids=["empty", "torn"])
def test_results_that_come_incomplete_are_fetched_again(path, provider, cut):
    def spoil(name):
        if name == "content" and provider.calls.count(name) == 1:
            return 200, cut(provider.files["file_1"].decode()), {}

    provider.before = spoil
    assert ask(path, provider).usage["usd"] == 5 and provider.submitted() == ONCE


def test_a_lost_batch_is_found_on_a_later_page(path, provider):
    def bury(name):
        if name == "create":
            others = {f"other_{n}": {"id": f"other_{n}", "ended": True} for n in range(250)}
            provider.batches |= others
            return HANG_UP

    provider.after = bury
    assert outputs(ask(path, provider)) == CAPITALS and provider.calls.count("list") == 3


def test_a_bad_key_or_a_batch_that_is_gone_stops_the_run(path, provider):
    provider.before = lambda name: failure(401, "Bad key.") if name == "create" else None
    with pytest.raises(RunStopped, match="OPENAI_API_KEY"):
        ask(path, provider)
    provider.before = lambda name: None
    submit_and_leave(path, provider)
    provider.batches.clear()
    with pytest.raises(RunStopped, match="does not have the batch batch_0"):
        ask(path, provider)
    assert provider.calls.count("create") == 2


def test_polling_starts_at_a_second_and_slows_to_a_minute(path, provider, monkeypatch):
    monkeypatch.undo()
    clock, polls = [0.0], []

    class Time:
        time = staticmethod(batch_queue.time.time)
        monotonic = staticmethod(lambda: clock[0])
        sleep = staticmethod(lambda seconds: clock.__setitem__(0, clock[0] + 0.05))

    def note(name):
        polls.extend(clock * (name == "retrieve"))
        provider.is_held = len(polls) < 15

    monkeypatch.setattr(batch_queue, "time", Time)
    provider.before = note
    ask(path, provider)
    gaps = [round(b - a) for a, b in itertools.pairwise([0, *polls])]
    assert gaps == sorted(gaps) and (gaps[0], *gaps[-2:]) == (1, 60, 60)


class Agent:
    def __init__(self, chat):
        self.chat = chat

    def __call__(self, word):
        try:
            first = self.chat.complete(word)["content"]
        except BaseException:  # Even a task that swallows everything cannot skip the wait.
            return "swallowed"
        return evalckpt.step("second", self.chat, f"{first}!")


@pytest.mark.parametrize("where", ["here", "bucket", pytest.param("pool", marks=pytest.mark.slow)])
def test_an_agent_and_its_judges_go_round_by_round(path, provider, where):
    chat = chat_at(provider)
    scorers = {n: lambda word, output, n=n: len(chat(f"{n} {output}").value) for n in "xy"}
    place = f"memory://{uuid.uuid4().hex}" if where == "bucket" else path
    with ProcessPoolExecutor(2) as pool:
        executor = pool if where == "pool" else None
        run = ask(place, provider, task=Agent(chat), scorers=scorers, executor=executor)
    assert provider.sizes() == [5, 5, 10] and set(provider.submitted().values()) == {1}
    assert (run["a"].output, run["a"].scores, run["a"].usage["usd"]) == ("A!", {"x": 4, "y": 4}, 2)
    assert [by["usd"] for by in (run.usage_by["task"], run.usage_by["scorer"]["x"])] == [10, 5]


def test_requests_side_by_side_share_a_round(path, provider):
    chat = chat_at(provider)

    async def task(word):
        return [m["content"] for m in await asyncio.gather(*(chat.acomplete(word) for _ in "123"))]

    assert ask(path, provider, task=task, workers=2)["a"].output == ["A"] * 3
    assert provider.sizes() == [15]


def test_a_live_request_beside_one_for_a_batch_is_not_lost(path, provider):
    chats = [chat_at(provider), chat_at(provider, "live", batch=False)]

    async def task(word):
        return len(await asyncio.gather(*(chat.acomplete(word) for chat in chats)))

    assert ask(path, provider, task=task).counts.done == 5 and len(provider.requests) == 5


def test_a_request_that_differs_at_each_replay_fails_and_is_not_sent_for_ever(path, provider):
    chat = chat_at(provider)
    run = ask(path, provider, task=lambda word: chat(uuid.uuid4().hex))
    assert "differs each time" in run["a"].error.message and provider.sizes() == [5]


def test_outside_a_task_a_batch_is_refused(provider):
    with pytest.raises(evalckpt.EvalckptError, match="only inside a task"):
        chat_at(provider).complete("a")


@pytest.mark.parametrize("is_in_a_step", [False, True])
def test_a_budget_counts_submitted_batches_ahead(path, provider, is_in_a_step):
    chat, words = chat_at(provider), [str(n) for n in range(40)]
    task = (lambda word: evalckpt.step("ask", chat, word)) if is_in_a_step else chat
    ask(path, provider, words, task, budget={"usd": 10}, limit=1)
    submit_and_leave(path, provider, words[:20], task, budget={"usd": 10})
    with pytest.raises(RunStopped, match=r"\$10.00, is used up"):
        ask(path, provider, words, task, budget={"usd": 10})
    assert provider.sizes() == [1, 9] and evalckpt.open_run(path).counts.done == 10
    assert ask(path, provider, words, task, budget={"usd": 40}).usage["usd"] == 40


@pytest.mark.slow
def test_many_waiting_examples_hold_no_thread(path, provider):
    threads = []
    provider.before = lambda name: threads.append(threading.active_count())
    before = threading.active_count()
    assert (
        ask(path, provider, range(5000), lambda n: chat_at(provider)(str(n)), workers=4).counts.done
        == 5000
    )
    assert provider.sizes() == [5000] and max(threads) < before + 12


@pytest.fixture
def with_openai():
    with Preloaded("openai", "openai.resources") as preloaded:
        yield preloaded


@pytest.mark.slow
@pytest.mark.posix
def test_a_kill_at_any_request_gives_each_request_once(script, provider, with_openai):
    script.write(f"""
        from evalckpt.models import openai_batches
        from evalckpt.runner.job import batch_queue
        batch_queue.FIRST_POLL_SECONDS, openai_batches.SETTLING_SECONDS = 0.005, 0.02
        chat = evalckpt.Chat("m", base_url={provider.url!r}, batch=True)
        task = lambda word: chat(chat(word).value + "!")
        evalckpt.evaluate(sys.argv[1], ["a", "b"], task, key=str)
    """)
    moments = itertools.chain([("before", 2)], (("after", n) for n in itertools.count(1)))
    for when, number in moments:
        provider.lines, provider.calls, name = {}, [], f"{when}-{number}"
        child = with_openai.start(script, name)

        def kill(_, child=child, number=number):
            if len(provider.calls) == number:
                child.kill()
                child.wait()
                return HANG_UP

        setattr(provider, when, kill)
        if finish(child, None).returncode == 0:
            break
        provider.before = provider.after = lambda name: None
        # The first resume starts from nothing, so that it has another hash seed.
        finish(script.start(name) if when == "before" else with_openai.start(script, name))
        run = evalckpt.open_run(script.folder / name)
        assert outputs(run) == {"a": "A!", "b": "B!"} and run.usage["prompt_tokens"] == 20
        assert provider.submitted() == {"a": 1, "b": 1, "A!": 1, "B!": 1}, name
    assert number > 10


@pytest.mark.slow
def test_the_command_submits_and_resumes(script, provider):
    (script.folder / "d.csv").write_text("q\na\nb\n")
    flags = ["--data", "d.csv", "--model", "gpt-4o-mini", "--prompt", "{q}", "--batch"]
    flags += ["--price", "input=100000", "--price", "output=750000", "--budget", "usd=1"]
    stopped = script.evalckpt("run", "run", *flags, "--base-url", provider.url, status=1)
    assert "higher --budget" in stopped.stderr
    facts = json.loads(script.evalckpt("resume", "run", "--budget", "usd=5", "--json").stdout)
    assert (facts["counts"]["done"], facts["usage"]["usd"], provider.sizes()) == (2, 2, [1, 1])


@pytest.mark.slow
def test_the_example_with_anthropics_sdk(script, provider):
    provider.endings = [("expired", 1)]
    address = {
        "ANTHROPIC_BASE_URL": provider.url.removesuffix("/v1"),
        "ANTHROPIC_API_KEY": "made-up",
    }
    command = sys.executable, needs.ROOT / "examples/anthropic_batches.py"
    printed = finish(script.spawn(*command, env=os.environ | address)).stdout
    assert "3 of 3 done" in printed and "15 input_tokens" in printed and provider.sizes() == [3, 2]


class Queue:
    """A job queue of the user's own."""

    def __init__(self):
        self.jobs, self.faults = [], []

    def submit(self, requests):
        self.jobs.append(requests)
        if self.faults:
            raise self.faults.pop()
        return f"job {len(self.jobs) - 1}"

    def collect(self, job):
        requests = self.jobs[int(job.split()[1])]
        return {
            ticket: ValueError("no") if word == "e" else Output(word.upper(), usage={"calls": 1})
            for ticket, word in requests.items()
        }


def test_any_queue_works_through_batch(path, provider):
    queue = Queue()
    run = ask(path, provider, task=Batch(queue.submit, queue.collect, max_requests=2))
    assert [len(job) for job in queue.jobs] == [2, 2, 1] and run.usage == {"calls": 4}
    assert (run["a"].output, run["e"].error.type) == ("A", "ValueError")


@pytest.mark.parametrize("fault", [KeyboardInterrupt, ConnectionError])
@pytest.mark.parametrize("way", ["it is there", "it is not", "find"])
def test_a_lost_id_stops_the_run_until_it_is_known(path, provider, fault, way):
    queue = Queue()
    queue.faults.append(fault())
    with pytest.raises(KeyboardInterrupt if fault is KeyboardInterrupt else RunStopped):
        ask(path, provider, task=Batch(queue.submit, queue.collect))
    with pytest.raises(RunStopped, match="5 requests was being submitted at") as raised:
        ask(path, provider, task=Batch(queue.submit, queue.collect))
    name = str(raised.value).split('lost={"')[1].split('"')[0]
    assert len(queue.jobs) == 1 and next(iter(queue.jobs[0])) in str(raised.value)
    known = {
        "it is there": {"lost": {name: "job 0"}},
        "it is not": {"lost": {name: None}},
        "find": {"find": lambda tickets: "job 0" if tickets == [*queue.jobs[0]] else None},
    }
    assert (
        ask(path, provider, task=Batch(queue.submit, queue.collect, **known[way])).counts.done == 4
    )
    assert len(queue.jobs) == 1 + (way == "it is not")


@pytest.mark.parametrize("mistake", ["1 / 0", "[1]", "{'wrong': 1}", "dict(())"])
def test_a_mended_collect_finds_its_batch_and_an_edited_submit_is_noticed(
    edited, provider, mistake
):
    edited.write(f"""
        import json
        def submit(requests):
            pay("old")
            return json.dumps(list(requests))
        def collect(name):
            return {mistake}
        task = evalckpt.Batch(submit, collect)
    """)
    with pytest.raises(RunStopped, match=r"could not be collected|no output at all"):
        edited.run()
    assert edited.paid == ["old"]
    run = edited.edit(mistake, "dict.fromkeys(json.loads(name), 7)").run()
    assert (run[0].output, edited.paid) == (7, [])
    with pytest.raises(evalckpt.ConfigMismatch, match="submit"):
        edited.edit('"old"', '"new"').run(on_change="refuse")
    assert edited.pays() == ["new"]
