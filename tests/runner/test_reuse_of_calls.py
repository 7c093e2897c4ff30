"""A request is known by its content, in an update and across runs."""

import itertools
import shutil
from concurrent.futures import ProcessPoolExecutor
from contextvars import ContextVar
from functools import partial
from pathlib import Path

import pyglove as pg
import pytest

import evalckpt
from evalckpt import BadInput, Chat, Scorer
from evalckpt.cli.main import main
from evalckpt.runner.job import batch_queue
from tests.rigs.endpoint import Endpoint, ask, by_chat, reply

ROWS = [{"id": n, "q": q} for n, q in enumerate("abb")]  # Two examples send the same request.
WIDER = [{**row, "topic": "t"} for row in ROWS]
SERVER = ContextVar("server")  # out of the sight of inspection


@pytest.fixture
def server(tmp_path, monkeypatch, no_syncs):
    """Every reply is different, and costs a dollar."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(batch_queue, "FIRST_POLL_SECONDS", 0)
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    endpoint, numbers = Endpoint(), itertools.count()
    usage = {"prompt_tokens": 5, "completion_tokens": 2, "cost": 1}
    endpoint.answer = lambda body: reply(f"reply {next(numbers)}", usage=usage)
    endpoint.batches = {}
    SERVER.set(endpoint)
    yield endpoint
    endpoint.shutdown()
    endpoint.server_close()


def pay(question):
    return evalckpt.Output(ask(SERVER.get().url, question), usage={"usd": 1})


def paid_unseen(question):
    SERVER.get().requests.append(question)
    return SERVER.get().answer({})[1]["choices"][0]["message"]["content"]


def submit(requests):
    SERVER.get().batches[min(requests)] = {name: paid_unseen(q) for name, q in requests.items()}
    return min(requests)


BATCH = evalckpt.Batch(submit, lambda name: SERVER.get().batches[name])


def recorded(url, row, output=""):
    return ask(url, row["q"] + output)


def chat(url, row, output=""):
    return by_chat(url, row["q"] + output)


def batched(url, row, output=""):
    return BATCH(row["q"] + output)


def nested(url, row, output=""):
    return evalckpt.step("outer", recorded, url, row, output)


def own_step(url, row, output=""):
    return evalckpt.step("chat", paid_unseen, row["q"] + output)


def judging(call, url, row, output):
    return evalckpt.Score(1, call(url, row, output))


def run(path, rows=ROWS, call=recorded, **keywords):
    """Return the outputs in order, and how many calls were paid for."""
    made = evalckpt.evaluate(path, rows, partial(call, SERVER.get().url), **keywords)
    assert not made.errors()
    return [r.output for r in made.results() if r.status == "done"], len(SERVER.get().taken())


def files_of(path):
    return {file: file.read_bytes() for file in Path(path).rglob("*") if file.is_file()}


@pytest.mark.parametrize("key", ["id", None])
@pytest.mark.parametrize("call", [recorded, chat, batched, nested])
def test_an_update_replays_requests_after_a_new_column_or_inputs(server, call, key):
    update = partial(run, "run", call=call, key=key, repeats=2, on_change="update")
    first, paid = update(ROWS)
    assert paid == len(set(first)) == 6
    for rows, inputs in [(WIDER, None), (WIDER, ["id", "q"])]:
        outputs, paid = update(rows, inputs=inputs)
        assert paid == 0 and sorted(outputs) == sorted(first)
        assert outputs == first or key is None
    assert update([*WIDER, {"id": 3, "q": "b", "topic": "t"}], inputs=["id", "q"])[1] == 2


@pytest.mark.parametrize("key", ["id", None])
def test_a_plain_resume_continues_such_an_update_and_keeps_samples_apart(server, key):
    first, _ = run("run", key=key)
    assert run("run", WIDER, key=key, on_change="update", limit=2)[1] == 0
    outputs, paid = run("run", WIDER, key=key)
    assert (sorted(outputs), paid) == (first, 0)


def test_a_step_of_the_user_is_not_replayed_for_an_edited_example(server):
    run("run", call=own_step, key="id")
    assert run("run", WIDER, call=own_step, key="id", on_change="update")[1] == 3
    assert run("new", ROWS[:2], call=own_step, key="id", reuse="run")[1] == 0
    assert run("edited", [{**ROWS[0], "x": 1}], call=own_step, key="id", reuse="run")[1] == 1
    assert run("config", ROWS, call=own_step, key="id", reuse="run", config=1)[1] == 3


def test_a_step_that_read_a_file_is_not_taken_from_another_run(server):
    def read(question):
        return paid_unseen(question) + Path("".join(["ru", "les"])).read_text()

    for path, text in [("old", "1"), ("new", "2")]:
        Path("rules").write_text(text)
        outputs, _ = run(path, call=lambda _, row: evalckpt.step("s", read, row["q"]), reuse=".")
        assert [output[-1] for output in outputs] == [text] * 3


@pytest.mark.parametrize("call", [recorded, batched])
def test_a_renamed_judge_is_replayed_and_a_second_judge_is_another_sample(server, call):
    judge = partial(judging, call, server.url)
    run("run", scorers={"old": judge})
    before = [r.explanations["old"] for r in evalckpt.open_run("run").results()]
    assert run("run", scorers={"new": judge}, on_change="update")[1] == 0
    assert [r.explanations["new"] for r in evalckpt.open_run("run").results()] == before
    assert run("run", scorers={"new": judge, "twin": judge}, on_change="update")[1] == 3
    assert run("run", scorers={"v": Scorer(judge, version=2)}, on_change="update")[1] == 3
    assert run("other", scorers={"j": Scorer(judge, version=3)}, reuse="run")[1] == 3
    assert run("same", scorers={"j": judge}, reuse="run")[1] == 0


def test_an_update_says_which_part_of_the_request_differed(server, capsys):
    def update(rows=ROWS, **settings):
        task = Chat("m", "{q}", base_url=server.url, **settings)
        evalckpt.evaluate("run", rows, task, key="id", on_change="update")
        return capsys.readouterr().err

    update(system="Be brief.")
    assert "Not replayed: 3 (the request differed in its system message)." in update(system="Go.")
    assert "3 (the request differed in its temperature)." in update(system="Go.", temperature=1)
    edited = [{"id": 0, "q": "z"}, *ROWS[1:]]
    said = update(edited, system="Go.", temperature=1)
    assert "Not replayed: 1 (the request differed in its user message)." in said


@pytest.mark.parametrize("call", [recorded, chat, batched, nested, own_step])
def test_a_full_run_reuses_a_smoke_run_and_then_stands_alone(server, capsys, call):
    rows = [{**row, "q": row["q"] * 100_000} for row in ROWS]  # large enough for blobs
    smoke, _ = run("runs/smoke", rows, call, limit=2)
    before = files_of("runs/smoke")
    outputs, paid = run("full", rows, call, repeats=2, reuse=["runs"])
    assert (paid, outputs[0:4:2], len(set(outputs))) == (4, smoke, 6)
    assert f"Reused 2 calls from {Path('runs/smoke')}." in capsys.readouterr().err
    assert files_of("runs/smoke") == before
    shutil.rmtree("runs")
    assert run("full", rows, call, repeats=2, reuse=["runs"]) == (outputs, 0)
    full = evalckpt.open_run("full")
    assert [len(result.steps) for result in full.results()] == [1 + (call is nested)] * 6
    assert full.usage.get("usd") == (None if call in (batched, own_step) else 4)
    assert main(["verify", "full"]) == 0


def test_a_difference_in_config_is_named_and_another_version_or_watched_file_gives_nothing(
    server, capsys
):
    Path("seen").write_text("1")
    run("old", config={"day": 1}, version=1, watch=["seen"])
    assert run("a", config={"day": 2}, version=1, watch=["seen"], reuse="old")[1] == 0
    assert "Reused 3 calls from old, whose config differs (day: 1 -> 2)." in capsys.readouterr().err
    assert run("b", version=2, watch=["seen"], reuse="old")[1] == 3
    assert "Reused no call from old." in capsys.readouterr().err
    Path("seen").write_text("22")
    assert run("c", version=1, watch=["seen"], reuse="old")[1] == 3


def test_nothing_that_a_rerun_threw_away_is_taken_and_a_rerun_takes_nothing(server):
    first, _ = run("a", key="id")
    run("b", key="id", reuse="a")
    run("b", key="id", reuse="a", rerun=True, only=[0], offline=True)
    outputs, paid = run("c", key="id", reuse=["a", "b"])
    assert paid == 1 and outputs[1:] == first[1:] and outputs[0] != first[0]
    assert run("b", key="id", reuse="a")[1] == 1
    assert run("d", key="id", reuse="a", rerun=True)[1] == 3


def test_a_reused_reply_that_makes_the_task_fail_is_not_taken_again(server):
    def picky(url, row):
        if (text := recorded(url, row)) == "reply 0":
            raise ValueError(text)
        return text

    run("old")
    evalckpt.evaluate("new", ROWS, partial(picky, server.url), reuse="old")
    assert run("new", call=picky, reuse="old") == (["reply 3", "reply 1", "reply 2"], 1)


def test_other_keys_shards_and_offline_runs_reuse(server):
    first, _ = run("old", call=nested, key="id")
    assert run("offline", call=nested, key="id", reuse="old", offline=True) == (first, 0)
    assert sorted(run("keys", WIDER, reuse="old")[0]) == first
    for index in range(2):
        outputs, paid = run("shards", key="id", reuse="old", shard=(index, 2))
        assert paid == 0
    assert outputs == first


def test_an_interrupted_run_goes_on_reusing_and_pays_for_nothing_twice(server):
    def stopping(url, row):
        text = recorded(url, row)
        if row["id"] == 1 and vars(SERVER.get()).pop("stops", False):
            raise KeyboardInterrupt
        return text

    first, _ = run("old", key="id")
    server.stops = True
    with pytest.raises(KeyboardInterrupt):
        run("new", call=stopping, reuse="old")
    outputs, paid = run("new", call=stopping, reuse="old")
    assert (sorted(outputs), paid) == (first, 0)


def test_workers_of_an_executor_replay_by_content_and_from_other_runs(server, capsys):
    first, _ = run("old", repeats=2)
    with ProcessPoolExecutor(1) as pool:
        assert run("new", repeats=2, reuse="old", executor=pool) == (first, 0)
        assert "Reused 6 calls from old." in capsys.readouterr().err
        assert run("new", WIDER, repeats=2, on_change="update", executor=pool) == (first, 0)


def test_a_missing_or_damaged_run_gives_a_clear_message(server, capsys):
    with pytest.raises(BadInput, match="There is no run at or under typo to reuse"):
        run("new", reuse=["typo"])
    with pytest.raises(BadInput, match="reuse must be a list of paths"):
        run("new", reuse=[3])
    assert not Path("new").exists()
    run("runs/old")
    (log,) = Path("runs/old/log").iterdir()
    log.write_bytes(log.read_bytes().replace(b"reply 1", b"reply X"))
    Path("runs/later").mkdir()
    Path("runs/later/evalckpt.json").write_text('{"format": 99, "tool": "evalckpt"}')
    with pytest.raises(BadInput, match=r"later cannot be reused.*Upgrade"):
        run("new", reuse="runs/later")
    assert run("new", reuse="runs") == (["reply 0", "reply 3", "reply 2"], 1)
    said = capsys.readouterr().err
    assert "old is damaged in places" in said and "later cannot be reused, and is left out" in said


def test_runs_of_earlier_releases_are_opened_and_left_as_they_are(server, capsys):
    for name in ("format-1", "format-2"):
        shutil.copytree(Path(__file__).parents[1] / "golden" / name, f"runs/{name}")
    before = files_of("runs")
    assert run("new", reuse="runs")[1] == 3
    said = capsys.readouterr().err
    assert "is from the first release" in said and "left out" not in said
    assert files_of("runs") == before


def test_a_sweep_reuses_a_run_at_a_url(server, tmp_path):
    url = f"memory://{tmp_path.name}/old"
    evalckpt.evaluate(url, ROWS, Chat("a", "{q}", base_url=server.url))
    server.taken()
    config = {"model": pg.oneof(["a", "b"])}
    make = lambda config: Chat(config["model"], "{q}", base_url=server.url)  # noqa: E731
    evalckpt.sweep("sweep", ROWS, make, config=config, reuse=[url])
    assert [request["model"] for request in server.taken()] == ["b"] * 3


def test_the_command_and_a_settings_file_reuse_and_a_resume_remembers(server):
    Path("rows.csv").write_text("q\na\nb\n")
    flags = ["--data", "rows.csv", "--model", "m", "--prompt", "{q}", "--base-url", server.url]
    assert main(["run", "old", *flags]) == 0
    main(["run", "flag", *flags, "--limit", "1", "--reuse", "old"])
    assert main(["resume", "flag", "--all"]) == 0
    Path("eval.toml").write_text('reuse = "old"')
    assert main(["run", "file", "eval.toml", *flags]) == 0
    assert len(server.taken()) == 2


def replies(path, server, rows=ROWS, task=recorded, **keywords):
    run = evalckpt.evaluate(path, rows, partial(task, server.url), progress=False, **keywords)
    return [result.output for result in run.results()]


def test_a_reply_that_was_made_with_the_same_config_is_preferred(server):
    made = [replies(f"runs/{n}", server, key="id", config={"n": n}) for n in range(3)]
    for n in range(3):
        assert replies(f"new{n}", server, key="id", config={"n": n}, reuse=["runs"]) == made[n]
    assert len(server.requests) == 9


def test_a_reply_stays_discarded_when_its_example_gets_its_earlier_key_back(server):
    def stripped(url, row):
        return recorded(url, row).strip()

    replies("run", server, ROWS[:2])
    replies("run", server, WIDER[:2], on_change="update")
    fresh = replies("run", server, WIDER[:2], rerun=True)
    assert replies("run", server, ROWS[:2], stripped, on_change="update") == fresh
    assert len(server.requests) == 4
