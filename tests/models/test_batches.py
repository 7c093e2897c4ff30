"""Providers' batches, through the real SDKs and against a stand-in."""

import asyncio
import importlib.util
import itertools
import json
import os
import sys
import threading
import time
import uuid
from concurrent.futures import ProcessPoolExecutor

import pytest

import evalckpt
from evalckpt import Batch, Chat, NotAccepted, Output, RunStopped
from evalckpt.cli.main import main
from evalckpt.models import openai_batches
from evalckpt.runner.job import batch_queue, batch_replies
from tests.rigs import needs
from tests.rigs.endpoint import reply
from tests.rigs.evals import counts, outputs
from tests.rigs.preloaded import Preloaded
from tests.rigs.processes import finish
from tests.rigs.provider import HABITS, HANG_UP, failure

pytestmark = pytest.mark.usefixtures("short_pauses")

WORDS = list("abcde")
CAPITALS = {word: word.upper() for word in WORDS}
ONCE = dict.fromkeys(WORDS, 1)
PRICE = {"input": 100_000, "output": 750_000}  # $2 for a request, and so $1 in a batch


@pytest.fixture(params=HABITS)
def each_habit(request, provider):
    provider.act_as(request.param)


at_each_provider = pytest.mark.usefixtures("each_habit")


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


@at_each_provider
def test_requests_go_in_one_batch_and_cost_half(path, provider):
    run = ask(path, provider, repeats=2, timeout=0.5, workers=3)
    assert outputs(run) == CAPITALS and provider.sizes() == [10] and provider.requests == []
    assert run.usage == {"prompt_tokens": 50, "completion_tokens": 20, "usd": 10}
    assert run["a"].usage["usd"] == 1 and run["a"].steps[0].messages[0]["content"] == "a"
    assert run.retried_outputs == 0 and "Batch" not in repr(run)


@pytest.mark.parametrize("batch", [True, False], ids=["the same call", "without batch"])
@at_each_provider
def test_a_laptop_submits_is_closed_and_collects_later(path, provider, capsys, batch):
    submit_and_leave(path, provider, progress=True)
    assert "batch in_progress, 5 requests, " in capsys.readouterr().err
    main(["status", str(path)])
    assert "Batch batch_0: in_progress, 5 requests, " in capsys.readouterr().out
    assert outputs(ask(path, provider, task=chat_at(provider, batch=batch))) == CAPITALS
    assert provider.submitted() == ONCE and provider.requests == []


@at_each_provider
def test_a_merged_run_collects_what_its_parts_submitted(tmp_path, provider):
    for index, keys in enumerate(["ab", "cde"]):
        submit_and_leave(tmp_path / str(index), provider, only=list(keys))
    main(["merge", *(str(tmp_path / name) for name in ("merged", "0", "1"))])
    run = ask(tmp_path / "merged", provider)
    assert outputs(run) == CAPITALS and provider.submitted() == ONCE and run.usage["usd"] == 5


@at_each_provider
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
@at_each_provider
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


@at_each_provider
def test_a_batch_that_is_too_large_for_the_queue_goes_in_smaller_ones(path, provider):
    provider.most_queued = 2
    assert outputs(ask(path, provider)) == CAPITALS and provider.submitted() == ONCE


@at_each_provider
def test_a_batch_that_is_turned_away_stops_the_run_and_says_why(path, provider):
    provider.most_requests = 1
    with pytest.raises(RunStopped, match="invalid_batch: Too many"):
        ask(path, provider)
    provider.most_requests = 9
    assert outputs(ask(path, provider)) == CAPITALS


@at_each_provider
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


@at_each_provider
def test_a_lost_batch_is_found_on_a_later_page(path, provider):
    def bury(name):
        if name == "create" and provider.batches:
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


def once(provider, call, planned, times=1):
    """Give `planned` in place of the real reply, for the first calls of one kind."""
    left = [planned] * times
    provider.before = lambda name: left.pop() if name == call and left else None


@pytest.mark.parametrize("is_bare", [True, False], ids=["a bare list", "under data"])
@pytest.mark.parametrize("line", [3, None])
def test_a_completed_batch_with_errors_is_collected(path, provider, is_bare, line):
    def add_errors(name):
        if name == "retrieve" and "ended" in (batch := provider.batches["batch_0"]):
            errors = [{"code": "invalid_method", "message": "No.", "line": line}]
            return 200, batch | {"errors": errors if is_bare else {"data": errors}}, {}

    provider.after = add_errors
    assert outputs(ask(path, provider)) == CAPITALS and provider.submitted() == ONCE


@at_each_provider
@pytest.mark.parametrize("others", [3, 250])
def test_the_search_for_a_batch_that_never_arrived_ends(path, provider, others):
    provider.batches |= {f"other_{n}": {"id": f"other_{n}", "ended": True} for n in range(others)}
    once(provider, "create", HANG_UP)
    assert outputs(ask(path, provider)) == CAPITALS and provider.submitted() == ONCE
    assert not provider.lasting_files()


def test_a_list_that_never_shows_its_next_page_stops_the_run(path, provider):
    page = 200, {"data": [{"id": "other"}], "has_more": True}, {}
    provider.before = lambda name: page if name == "list" else None
    provider.after = lambda name: HANG_UP if name == "create" else None
    with pytest.raises(RunStopped, match="repeats a page"):
        ask(path, provider)
    assert provider.submitted() == ONCE


def test_a_lost_batch_is_found_without_metadata_in_a_list_that_begins_with_old_ones(path, provider):
    def lose(name):
        if name == "create":
            provider.batches["batch_0"]["metadata"] = None
            times = range(150, 0, -1)
            provider.batches |= {f"old_{n}": {"id": f"old_{n}", "created_at": n} for n in times}
            return HANG_UP

    provider.after = lose
    assert outputs(ask(path, provider)) == CAPITALS and provider.submitted() == ONCE


def test_a_file_that_is_pending_is_waited_for_and_uploaded_once(path, provider):
    provider.checks_of_a_file = 3
    once(provider, "file", failure(500, "oops"))
    assert outputs(ask(path, provider)) == CAPITALS
    assert provider.calls[:6] == ["upload", *["file"] * 4, "create"]


@pytest.mark.parametrize(
    ("status", "why"), [("error", "a bad line"), ("pending", "never finished")]
)
def test_a_file_that_is_never_processed_stops_the_run(path, provider, monkeypatch, status, why):
    monkeypatch.setattr(batch_queue, "UPLOAD_CHECK_SECONDS", 0)
    provider.checks_of_a_file = 1
    once(provider, "file", (200, {"id": "f", "status": status, "status_details": why}, {}), 99)
    with pytest.raises(RunStopped, match=why):
        ask(path, provider)
    assert provider.deleted == {"file_0"} and not provider.batches


@pytest.mark.parametrize("expiry", ["kept", "ignored", "refused"])
def test_no_file_stays_for_ever(path, provider, expiry):
    provider.expiry, provider.most_lasting_files = expiry, 1
    provider.endings = [("expired", 2)]
    assert outputs(ask(path, provider)) == CAPITALS and provider.sizes() == [5, 3]
    assert len(provider.files) == 5 and not provider.lasting_files()


def test_a_file_is_deleted_only_once_the_batch_is_closed_on_disk(path, provider, capsys):
    seen = []

    def look(name):
        if name == "delete":
            main(["status", str(path), "--json"])
            facts = json.loads(capsys.readouterr().out)
            seen.append((facts["batches"], facts["usage"]["usd"]))

    provider.expiry, provider.before = "ignored", look
    ask(path, provider)
    assert seen == [([], 5)] * 2


@pytest.mark.parametrize("trouble", [HANG_UP, failure(401, "No.")], ids=["hang-up", "401"])
def test_a_deletion_that_fails_does_not_stop_the_run(path, provider, trouble):
    provider.expiry = "refused"
    provider.before = lambda name: trouble if name == "delete" else None
    assert outputs(ask(path, provider)) == CAPITALS and provider.calls.count("delete") == 2


def test_results_are_kept_if_their_expiry_cannot_be_read(path, provider):
    provider.before = lambda name: failure(500, "Busy.") if name == "file" else None
    assert outputs(ask(path, provider)) == CAPITALS and provider.deleted == {"file_0"}


def test_a_copy_of_a_run_can_still_collect_results_that_expire(tmp_path, provider):
    ask(tmp_path / "part", provider, wait=False)
    main(["merge", str(tmp_path / "merged"), str(tmp_path / "part")])
    for name in ("merged", "part"):
        assert outputs(ask(tmp_path / name, provider)) == CAPITALS
    assert provider.submitted() == ONCE


def test_a_shard_leaves_the_results_that_other_shards_may_be_collecting(path, provider):
    provider.act_as("groq")
    ask(path, provider, wait=False)
    ask(path, provider, shard=(0, 5))
    assert provider.lasting_files() == {provider.batches["batch_0"]["output_file_id"]}


@at_each_provider
def test_a_later_start_knows_how_much_the_queue_takes(path, provider):
    provider.most_queued, provider.is_held = 3, True
    ask(path, provider, wait=False)
    uploads = len(provider.files)
    assert ask(path, provider, wait=False).counts.pending == 5 and len(provider.files) == uploads
    provider.is_held, provider.calls = False, []
    assert outputs(ask(path, provider)) == CAPITALS and provider.submitted() == ONCE
    assert len(provider.batches) - provider.sizes().count(0) == 2 and not provider.lasting_files()


@pytest.mark.parametrize("habit", ["openai", "azure"])
@pytest.mark.parametrize("other", ["the same run", "another run"])
def test_a_queue_that_our_own_batch_fills_is_waited_for(tmp_path, provider, habit, other):
    provider.act_as(habit)
    provider.most_queued, provider.is_held, words = 5, True, [*WORDS, *"vwxyz"]
    first = tmp_path / ("run" if other == "the same run" else "other")
    ask(first, provider, wait=False)
    for _ in range(3):
        ask(tmp_path / "run", provider, words[5 * (first.name == "other") :], wait=False)
    assert provider.calls.count("upload") == 2
    provider.is_held = False
    ask(first, provider, words if first.name == "run" else WORDS)
    ask(tmp_path / "run", provider, words[5 * (first.name == "other") :])
    assert provider.submitted() == dict.fromkeys(words, 1) and set(provider.sizes()) <= {0, 5}


@pytest.mark.parametrize("habit", ["openai", "azure"])
def test_a_queue_that_a_stranger_fills_stops_the_run_for_now(path, provider, habit):
    provider.act_as(habit)
    provider.most_queued = 0
    with pytest.raises(RunStopped, match=r"no room even for one request.*token_limit_exceeded"):
        ask(path, provider)
    provider.most_queued = 99
    assert outputs(ask(path, provider)) == CAPITALS and provider.sizes()[-2:] == [1, 4]
    assert not provider.lasting_files()


def test_batches_grow_again_once_the_queue_has_room(path, provider):
    provider.act_as("azure")

    def make_room(name):
        provider.most_queued = 99 if "content" in provider.calls else 1

    provider.before = make_room
    assert ask(path, provider, list("abcdefghi")).counts.done == 9
    assert provider.sizes() == [1, 1, 1, 2, 4]


def test_a_cap_on_open_batches_is_waited_for(path, provider, monkeypatch):
    def refuse(name):
        provider.is_held = provider.calls.count("create") < 7
        if name == "create" and any("ended" not in one for one in provider.batches.values()):
            return failure(429, "Too many batches.")

    monkeypatch.setattr(openai_batches, "MOST_REQUESTS", 3)
    provider.before = refuse
    assert outputs(ask(path, provider)) == CAPITALS and provider.sizes() == [3, 2]


def limited(provider, model="m"):
    """A request costs $1, and the ceiling of one with a prompt of two letters is $1 as well."""
    return Chat(model, base_url=provider.url, batch=True, price=PRICE, max_tokens=2)


PAIRS = [str(n) for n in range(10, 30)]


@pytest.mark.parametrize("budget", [{"usd": 20}, {"completion_tokens": 40, "usd": 99}])
def test_a_known_price_needs_one_round_under_a_budget(path, provider, budget):
    run = ask(path, provider, PAIRS, limited(provider), budget=budget)
    assert run.counts.done == 20 and provider.sizes() == [20]


@pytest.mark.parametrize(("model", "sizes"), [("gpt-4o-mini", [5]), ("unknown", [1])])
def test_the_price_table_sizes_a_batch_with_no_token_limit(path, provider, model, sizes):
    provider.is_held, chat = True, Chat(model, base_url=provider.url, batch=True)
    ask(path, provider, task=chat, budget={"usd": 0.05}, wait=False)
    assert provider.sizes() == sizes


def test_a_batch_that_is_sized_from_the_price_keeps_the_budget_at_every_start(path, provider):
    provider.is_held, keywords = True, {"task": limited(provider), "budget": {"usd": 8}}
    for _ in range(3):
        assert ask(path, provider, PAIRS, wait=False, **keywords).counts.pending == 20
    provider.is_held = False
    with pytest.raises(RunStopped, match=r"\$8.00, is used up"):
        ask(path, provider, PAIRS, **keywords)
    assert provider.sizes() == [8] and evalckpt.open_run(path).usage["usd"] == 8


def test_what_a_ceiling_held_back_follows_in_a_second_round(path, provider, capsys):
    chat = Chat("m", base_url=provider.url, batch=True, price=PRICE, max_tokens=10)
    assert ask(path, provider, PAIRS, chat, budget={"usd": 20}).usage["usd"] == 20
    assert provider.sizes() == [5, 15] and "lower max_tokens" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "size"),
    [("x" * 42, 10), ([{"type": "image_url", "image_url": {"url": "data:,"}}], 1)],
    ids=["text", "an image"],
)
def test_a_ceiling_counts_the_prompt(path, provider, content, size):
    chat, provider.is_held = limited(provider), True
    messages = [{"role": "user", "content": content}]
    ask(path, provider, PAIRS, lambda _: chat.complete(messages), budget={"usd": 20}, wait=False)
    assert provider.sizes() == [size]


def test_a_live_call_does_not_spend_what_an_open_batch_may_cost(path, provider):
    chats = [limited(provider), chat_at(provider, "live", batch=False)]
    keywords = {"task": lambda word: chats[len(word) == 1](word), "budget": {"usd": 20}}
    provider.is_held = True
    ask(path, provider, PAIRS, wait=False, **keywords)
    with pytest.raises(RunStopped, match="held by open batches"):
        ask(path, provider, PAIRS + WORDS, wait=False, **keywords)
    assert provider.requests == []


def sweep_of(path, provider, max_tokens=2, **keywords):
    pg = pytest.importorskip("pyglove")

    def chat(config):
        return Chat(**config, base_url=provider.url, batch=True, price=PRICE, max_tokens=max_tokens)

    config = {"model": pg.oneof(list("xyz"))}
    return evalckpt.sweep(path, PAIRS[:6], chat, config=config, key=str, version=1, **keywords)


@pytest.mark.parametrize("max_tokens", [2, 10])
def test_the_runs_of_a_suite_share_a_budget_that_is_just_enough(path, provider, max_tokens):
    runs = sweep_of(path, provider, max_tokens, budget={"usd": 18})
    assert [run.usage["usd"] for run in runs] == [6] * 3
    # A later run's batch may be split, if another run's calls hold some of the budget just then.
    assert sum(provider.sizes()) == 18 and (max_tokens > 2 or provider.sizes()[0] == 6)


def test_a_batch_counts_against_the_budget_once_while_it_is_collected(path, provider, monkeypatch):
    """Otherwise another run of a suite may find the budget used up just then."""
    save_all, left = batch_replies.ReplySaver.save_all, []

    def watched(saver, status):
        budget = saver._limits.shared.budget
        before, saved = budget.left("usd"), save_all(saver, status)
        left.append((before, budget.left("usd")))
        return saved

    monkeypatch.setattr(batch_replies.ReplySaver, "save_all", watched)
    assert ask(path, provider, budget={"usd": 8}).usage["usd"] == 5
    assert left[-1] == (3, 3)


def test_a_suite_does_not_wait(path, provider):
    provider.is_held = True
    for _ in range(2):
        runs = sweep_of(path, provider, wait=False, budget={"usd": 18})
        assert [run.counts.pending for run in runs] == [6] * 3
    provider.is_held = False
    runs = sweep_of(path, provider, wait=False, budget={"usd": 18})
    assert [run.counts.done for run in runs] == [6] * 3 and provider.sizes() == [6] * 3


@at_each_provider
def test_a_run_that_does_not_wait_goes_one_round_further_at_each_start(path, provider, capsys):
    chat = chat_at(provider)
    scorers = {n: lambda word, output, n=n: len(chat(f"{n} {output}").value) for n in "xy"}
    for sizes in ([5], [5, 10]):
        run = ask(path, provider, scorers=scorers, wait=False)
        assert provider.sizes() == sizes and "Batch batch_" in repr(run)
        said = capsys.readouterr().err
        assert (
            "Not waiting: 5 results are pending, with 1 batch at the provider. To collect" in said
        )
    run = ask(path, provider, scorers=scorers, wait=False)
    assert run["a"].scores == {"x": 3, "y": 3} and run.usage["usd"] == 15
    assert provider.sizes() == [5, 10] and "Not waiting" not in capsys.readouterr().err


def test_shards_that_do_not_wait_are_collected_by_one_last_start(path, provider):
    for index in range(2):
        ask(path, provider, shard=(index, 2), wait=False)
    assert outputs(ask(path, provider, wait=False)) == CAPITALS and provider.submitted() == ONCE


def test_a_rerun_that_does_not_wait_is_not_begun_again(path, provider):
    chat = chat_at(provider)
    scorers = {"judge": lambda word, output: len(chat(f"judge {output}").value)}
    ask(path, provider, scorers=scorers)
    for _ in range(3):
        run = ask(path, provider, scorers=scorers, rerun=True, wait=False)
    assert run["a"].scores == {"judge": 7} and provider.sizes() == [5] * 4


@pytest.mark.parametrize("trouble", [HANG_UP, failure(429, "Slow down.")], ids=["hang-up", "429"])
def test_a_run_that_does_not_wait_still_sees_its_batch_submitted(path, provider, trouble):
    once(provider, "create", trouble, 2)
    assert ask(path, provider, wait=False).counts.pending == 5 and provider.submitted() == ONCE


def test_a_run_that_does_not_wait_returns_while_the_provider_is_down(path, provider, capsys):
    ask(path, provider, wait=False)
    provider.before = lambda name: HANG_UP
    assert ask(path, provider, wait=False).counts.pending == 5
    assert "could not be collected" in capsys.readouterr().err


def test_a_request_that_differs_at_each_start_is_pointed_out(path, provider, capsys):
    chat, notes = chat_at(provider), []
    for _ in range(2):
        ask(path, provider, task=lambda word: chat(uuid.uuid4().hex), wait=False)
        notes.append("differs at each start" in capsys.readouterr().err)
    assert notes == [False, True]


@pytest.mark.parametrize("models", ['"m"', '["m", "n"]'], ids=["a run", "a suite"])
def test_the_command_leaves_and_a_resume_waits(tmp_path, provider, capsys, monkeypatch, models):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "d.csv").write_text("q\na\nb\n")
    (tmp_path / "s.toml").write_text(f'model = {models}\ndata = "d.csv"\nprompt = "{{q}}"')
    provider.is_held, flags = True, ["--batch", "--base-url", provider.url, "--no-wait"]
    assert main(["run", "run", "s.toml", *flags]) == main(["resume", "run", "--no-wait"]) == 0
    assert "evalckpt resume" in capsys.readouterr().err
    provider.calls = []
    provider.after = lambda name: setattr(provider, "is_held", len(provider.calls) < 4)
    assert main(["resume", "run"]) == 0
    assert {run.counts.done for run in evalckpt.find_runs(tmp_path)} == {2}
    assert set(provider.sizes()) == {2} and len(provider.batches) == models.count('"') // 2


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
    provider.expiry = "ignored"  # so that results are deleted
    script.write(f"""
        from evalckpt.models import openai_batches
        from evalckpt.runner.job import batch_queue
        batch_queue.FIRST_POLL_SECONDS, openai_batches.SETTLING_SECONDS = 0.005, 0.02
        chat = evalckpt.Chat("m", base_url={provider.url!r}, batch=True)
        task = lambda word: chat(chat(word).value + "!")
        while evalckpt.evaluate(sys.argv[1], ["a", "b"], task, key=str, wait=False).counts.pending:
            pass
    """)
    moments = itertools.chain([("before", 2)], (("after", n) for n in itertools.count(1)))
    for when, number in moments:
        provider.lines, provider.calls, name = {}, [], f"{when}-{number}"
        child = with_openai.start(script, name)

        def kill(_, child=child, number=number):
            if len([call for call in provider.calls if call != "file"]) == number:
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


@pytest.fixture
def anthropic_example(tmp_path, provider, monkeypatch):
    """Runs the example at the stand-in, and returns its task."""
    pytest.importorskip("anthropic")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.url.removesuffix("/v1"))
    monkeypatch.setenv("ANTHROPIC_API_KEY", "made-up")

    def run():
        file = needs.ROOT / "examples/anthropic_batches.py"
        spec = importlib.util.spec_from_file_location("example", file)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module.task

    return run


@pytest.mark.slow
def test_the_example_with_anthropics_sdk(path, provider, anthropic_example, capsys):
    provider.endings = [("expired", 1)]
    once(provider, "create_messages", (429, {"type": "error"}, {"retry-after": "0"}))
    task, printed = anthropic_example(), capsys.readouterr().out
    assert "3 of 3 done" in printed and "15 input_tokens" in printed and provider.sizes() == [3, 2]
    assert provider.calls.count("create_messages") == 3
    provider.is_held = True
    for _ in range(2):
        assert ask(path, provider, task=task, wait=False).counts.pending == 5
    provider.is_held = False
    assert outputs(ask(path, provider, task=task)) == CAPITALS and provider.sizes() == [3, 2, 5]


@pytest.mark.slow
def test_the_example_tells_a_refused_batch_from_a_lost_one(provider, anthropic_example):
    for status, why in [(401, "could not be submitted"), (500, "its id never came back")]:
        once(provider, "create_messages", failure(status, "No."))
        with pytest.raises(RunStopped, match=why):
            anthropic_example()
    assert provider.calls == ["create_messages"] * 2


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


def test_a_batch_that_was_not_accepted_is_submitted_again(path, provider):
    queue = Queue()
    queue.faults += [NotAccepted("Slow down.", after=0.1), NotAccepted()]
    began = time.monotonic()
    assert ask(path, provider, task=Batch(queue.submit, queue.collect)).counts.done == 4
    assert len(queue.jobs) == 3 and time.monotonic() - began >= 0.1


@pytest.mark.parametrize(("retry", "tries"), [(False, 1), (True, 6)])
def test_a_batch_that_is_never_accepted_stops_the_run_and_is_not_lost(path, provider, retry, tries):
    queue = Queue()
    queue.faults += [NotAccepted("No credit.", retry=retry)] * tries
    with pytest.raises(RunStopped, match="No credit"):
        ask(path, provider, task=Batch(queue.submit, queue.collect))
    assert ask(path, provider, task=Batch(queue.submit, queue.collect)).counts.done == 4
    assert len(queue.jobs) == tries + 1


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
