import shutil

import pytest

import evalckpt
from evalckpt.cli.main import main
from tests.golden import make
from tests.rigs.evals import Eval, counts, is_correct, rows, snapshot
from tests.rigs.needs import ROOT


def merge(*folders):
    return main(["merge", *map(str, folders)])


def test_the_shards_of_separate_machines_join_into_the_whole_run(attempt, tmp_path):
    examples = [{**row, "image": bytes([row["id"] % 2]) * 20_000} for row in rows(30)]
    parts = [tmp_path / "parts" / str(index) for index in range(3)]
    for index, part in enumerate(parts):
        Eval(part)(examples, shard=(index, 3), repeats=2)
    before = snapshot(tmp_path / "parts")
    assert merge(attempt.path, *parts) == 0
    assert snapshot(tmp_path / "parts") == before
    whole = Eval(tmp_path / "whole")(examples, repeats=2)
    assert list(evalckpt.open_run(attempt.path).results()) == list(whole.results())
    before = snapshot(attempt.path)
    assert attempt(examples, repeats=2).state == "complete"
    assert attempt.calls == [] and snapshot(attempt.path) == before


def test_compacting_keeps_all_that_a_reader_sees_and_the_steps(path):
    golden = ROOT / "tests/golden/format-1/every-record"
    assert merge(path, golden) == 0
    assert make.contents(path) == make.contents(golden)
    assert len(list(path.glob("log/*"))) == 1
    assert make.evaluate(path, make.load_task(), make.examples("B"))["last"].usage == {"tokens": 5}
    spent = evalckpt.open_run(path).usage["tokens"] - evalckpt.open_run(golden).usage["tokens"]
    assert spent == 3 * 5 + 4  # One of the four examples had its step, and four were scored.


def test_an_output_beats_an_error_and_what_a_rerun_replaced_stays_out(attempt, tmp_path):
    attempt.faults = {"é3?": ValueError()}
    attempt(rows(4))
    other = Eval(shutil.copytree(attempt.path, tmp_path / "other"))
    other(rows(4))
    other.interrupted(rows(4), "é1?", rerun=True, only=[0, 1])
    assert merge(tmp_path / "out", attempt.path, other.path) == 0
    run = evalckpt.open_run(tmp_path / "out")
    assert [result.status for result in run.values()] == ["done", "pending", "done", "done"]


def test_work_that_several_runs_hold_copies_of_is_spent_once(tmp_path):
    def evaluate(name, limit):
        def task(n):
            return evalckpt.Output(n, usage={"tokens": 10, "dollars": 0.1})

        return evalckpt.evaluate(tmp_path / name, range(9), task, key=int, limit=limit)

    first = evaluate("a", 3)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    a, b = evaluate("a", 4), evaluate("b", 6)  # Both pay for the fourth example.
    assert merge(tmp_path / "once", a.path, b.path) == 0
    assert merge(tmp_path / "twice", tmp_path / "once", b.path) == 0
    for run in map(evalckpt.open_run, [tmp_path / "once", tmp_path / "twice"]):
        assert run.counts.done == 6 and run[0].usage["tokens"] == 10
        assert run.usage == pytest.approx({"tokens": 70, "dollars": 0.7})
        assert run.seconds == pytest.approx(a.seconds + b.seconds - first.seconds, abs=1e-9)


def test_a_damaged_run_merges_into_a_sound_one(attempt, tmp_path):
    examples = [{**row, "image": b"x" * 20_000} for row in rows(3)]
    attempt(examples)
    attempt.log().write_bytes(attempt.log().read_bytes().replace(b'"key":1,"hash', b"?"))
    next(attempt.path.glob("blobs/*")).unlink()
    assert merge(tmp_path / "out", attempt.path) == 1
    assert main(["verify", str(tmp_path / "out")]) == 0
    attempt.path = tmp_path / "out"
    run = attempt(examples)
    assert attempt.calls == ["é1?"] and [result.input for result in run.values()] == examples
    assert counts(run) == (3, 3, 0, 0) and run.summary()["correct"].n == 3


@pytest.mark.parametrize(
    ("examples", "keywords", "message"),
    [
        (rows(2), {"config": {"t": 1}}, "t: (not set) -> 1"),
        (rows(2), {"scorers": {"correct": lambda e, o: not is_correct(e, o)}}, "scorer: correct"),
        ([{**rows(1)[0], "answer": "other"}], {}, "The example 0 is different"),
    ],
)
def test_runs_that_differ_are_refused(attempt, tmp_path, capsys, examples, keywords, message):
    attempt(rows(2))
    Eval(tmp_path / "other")(examples, **keywords)
    assert merge(tmp_path / "out", attempt.path, tmp_path / "other") == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize("out", ["run", "run/inside", "."])
def test_a_merge_goes_only_into_a_new_folder(attempt, tmp_path, out):
    attempt(rows(2))
    before = snapshot(tmp_path)
    assert merge(tmp_path / out, attempt.path) == 2 and snapshot(tmp_path) == before
