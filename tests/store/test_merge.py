import itertools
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


@pytest.fixture(params=[1, -1], ids=["in order", "reversed"])
def merged(request, tmp_path):
    def merged(*parts):
        out = tmp_path / f"merged-{next(numbers)}"
        assert merge(out, *parts[:: request.param]) == 0
        return out

    numbers = itertools.count()
    return merged


class Judge:
    def __init__(self):
        self.calls = 0

    def scorer(self, value):
        def judge(example, output):
            self.calls += 1
            return value

        return evalckpt.Scorer(judge, version=1)


def copies(attempt, tmp_path):
    return [Eval(shutil.copytree(attempt.path, tmp_path / name)) for name in "ab"]


@pytest.mark.parametrize("value", [True, 0.5])
def test_scores_that_each_copy_made_again_replace_the_old_ones(attempt, tmp_path, merged, value):
    attempt(rows(40), scorers={"s": Judge().scorer(False)})
    parts = copies(attempt, tmp_path)
    for index, part in enumerate(parts):
        part(rows(40), scorers={"s": Judge().scorer(value)}, rescore=True, shard=(index, 2))
    out = merged(*(part.path for part in parts))
    for path in (out, merged(out, attempt.path)):
        score = evalckpt.open_run(path).summary()["s"]
        assert (score.mean, score.n) == (value, 40)
    again = Eval(out)(rows(40), scorers={"s": Judge().scorer(7)}, rescore=True)
    assert again.summary()["s"].mean == 7


def test_the_judges_that_each_copy_added_are_all_kept(attempt, tmp_path, merged):
    judge = Judge()
    attempt(rows(50), scorers=None)
    parts = copies(attempt, tmp_path)
    for name, part in zip("ab", parts, strict=True):
        part(rows(50), scorers={name: judge.scorer(1)})
    out = Eval(merged(*(part.path for part in parts)))
    run = out(rows(50), scorers={name: judge.scorer(1) for name in "ab"})
    assert (judge.calls, out.calls, run.state) == (100, [], "complete")


def test_the_work_of_every_setting_is_kept_whatever_was_rerun(tmp_path, merged):
    for index in range(2):
        for config, rerun in [(1, False), (2, False), (2, True), (1, False)]:
            keywords = {"config": config, "rerun": rerun, "on_change": "restart"}
            Eval(tmp_path / str(index))(rows(100), shard=(index, 2), **keywords)
    out = Eval(merged(tmp_path / "0", tmp_path / "1"))
    assert counts(evalckpt.open_run(out.path)) == (100, 100, 0, 0)
    assert counts(out(rows(100), config=2)) == (100, 100, 0, 0) and out.calls == []


def test_a_rerun_of_a_merged_run_replays_no_step(path, merged):
    made = itertools.count()

    def evaluate(path, crashes=False, **keywords):
        def task(example):
            value = evalckpt.step("ask", lambda: next(made))
            if crashes:
                raise KeyboardInterrupt
            return value

        return evalckpt.evaluate(
            path, [0], task, key=int, version=1, on_change="restart", **keywords
        )

    evaluate(path, config=1, rerun=True)
    with pytest.raises(KeyboardInterrupt):
        evaluate(path, config=2, crashes=True)
    assert evaluate(merged(path), config=2)[0].output == 1
    assert evaluate(merged(path), config=2, rerun=True)[0].output == 2


def test_an_interrupted_rerun_stays_open_and_spares_what_it_never_saw(attempt, tmp_path, merged):
    attempt(rows(8), limit=4)
    a, b = copies(attempt, tmp_path)
    a.interrupted(rows(8), "é2?", rerun=True)
    b(rows(8))
    for path in (merged(a.path, b.path), merged(merged(a.path, b.path), attempt.path)):
        (out := Eval(path))(rows(8), rerun=True)
        assert out.calls == ["é2?", "é3?"]


def test_what_one_part_restarted_from_does_not_pass_because_another_kept_it(tmp_path, merged):
    for index, choice in enumerate(["keep", "restart"]):
        part = Eval(tmp_path / choice)
        part(rows(20), shard=(index, 2), config=1)
        made = len(part.calls)
        part(rows(20), shard=(index, 2), config=2, on_change=choice, limit=0)
    assert evalckpt.open_run(merged(tmp_path / "keep", part.path)).counts.pending == made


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
