import itertools
import json
import shutil
from contextlib import suppress

import pytest

import evalckpt
from evalckpt.cli.main import main
from tests.golden import make
from tests.rigs.evals import Eval, counts, is_correct, outputs, rows, snapshot
from tests.rigs.needs import ROOT
from tests.rigs.readings import check_snapshot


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
    assert len(list(path.glob("log/*"))) == len(evalckpt.open_run(golden).revisions)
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
    out = merged(tmp_path / "keep", part.path)
    for run in map(
        evalckpt.open_run, [out, merged(out, part.path), merged(out, tmp_path / "keep")]
    ):
        assert (run.counts.pending, run.earlier_outputs) == (made, 20 - made)
        assert counts(run.revisions[0]) == (20, 20, 0, 0)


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


def test_runs_with_other_keys_and_scorers_of_other_names_are_joined(attempt, tmp_path):
    attempt(rows(2))
    scorers = {"long": lambda example, output: len(output) > 5}
    Eval(tmp_path / "other")(rows(4)[2:], scorers=scorers)
    assert merge(tmp_path / "out", attempt.path, tmp_path / "other") == 0
    scores = [result.scores for result in evalckpt.open_run(tmp_path / "out").values()]
    assert sorted(scores, key=str) == [{"correct": True}] * 2 + [{"long": False}] * 2
    joined = Eval(tmp_path / "out")
    assert joined(rows(4), scorers=scorers | {"correct": is_correct}).state == "complete"
    assert joined.calls == []


@pytest.mark.parametrize("out", ["run", "run/inside", "."])
def test_a_merge_goes_only_into_a_new_folder(attempt, tmp_path, out):
    attempt(rows(2))
    before = snapshot(tmp_path)
    assert merge(tmp_path / out, attempt.path) == 2 and snapshot(tmp_path) == before


def revisions(path):
    """All that a reader finds in each revision."""
    check_snapshot(path)
    return [
        {
            "figures": [run.counts, run.state, run.summary(), run.earlier_outputs, run.no_answers],
            "settings": [run.config, run.changes],
            "metrics": run.metrics,
            "groups": run.summary(by="topic") if run.counts.done else None,
            "results": [
                [r.key, r.repeat, r.status, r.input, r.output, r.scores, r.usage, r.explanations]
                for r in run.results()
            ],
            "steps": [[r.steps, r.score_steps] for r in run.results()],
        }
        for run in evalckpt.open_run(path).revisions
    ]


def topics(keys, answer="1"):
    return [{"id": n, "question": f"q{n}", "topic": n % 2, "answer": answer} for n in keys]


def ask(path, examples, config, **keywords):
    def task(example):
        if example["question"] == keywords.get("custom"):
            evalckpt.step("begin", str, config)
            raise KeyboardInterrupt
        return evalckpt.step("ask", lambda: f"{config} {example['question']}"[: 4 * config - 4])

    def judge(example, output):
        return evalckpt.step("judge", lambda: len(output) + len(example["answer"]))

    scorers = {
        "judge": evalckpt.Scorer(judge, version=1),
        "match": evalckpt.Match("number", "answer"),
    }
    defaults = {"key": "id", "inputs": ["question"], "on_change": "restart", "scorers": scorers}
    with suppress(KeyboardInterrupt):
        evalckpt.evaluate(path, examples, task, config=config, version=1, **defaults | keywords)


TOTAL = {"total": lambda results: sum(len(result.output) for result in results)}
HISTORIES = {
    "other keys": [(topics([0, 1, 2]), 1, {}), (topics([2, 3, 4]), 2, {})],
    "another order": [(topics([0, 1, 2]), 1, {"repeats": 2}), (topics([2, 1, 0]), 2, {})],
    "a return": [(topics([n, 5]), config, {}) for n, config in enumerate([1, 2, 3, 1])],
    "an update": [(topics([0, 1]), 2, {}), (topics([1, 2], "22"), 3, {"on_change": "update"})],
    "kept outputs and corrected answers": [
        (topics([0, 1, 2]), 2, {"metrics": TOTAL}),
        (topics([1, 2, 3], "22"), 3, {"on_change": "keep", "metrics": TOTAL}),
        (topics([2, 3], "333"), 4, {"on_change": "keep"}),
    ],
    "metrics only at first": [
        (topics([0, 1]), 2, {"metrics": TOTAL}),
        (topics([0, 1]), 3, {"on_change": "keep", "metrics": {}}),
    ],
    "unfinished work": [
        (topics(range(6)), 1, {"limit": 2}),
        (topics(range(3, 8)), 2, {"custom": "q5"}),
        (topics([9]), 3, {}),
    ],
    "an interrupted rerun": [
        (topics([0, 1, 2]), 2, {}),
        (topics([0, 1, 2]), 2, {"rerun": True, "custom": "q1"}),
        (topics([7]), 3, {}),
    ],
}


@pytest.mark.parametrize("history", HISTORIES)
def test_every_revision_reads_as_it_did_before_the_merge(path, merged, history):
    for examples, config, keywords in HISTORIES[history]:
        ask(path, examples, config, **keywords)
    once, before = merged(path), revisions(path)
    assert revisions(once) == before
    assert revisions(merged(once, merged(once, path))) == before


def test_a_revision_that_never_saw_the_end_of_its_dataset_has_no_total(path, merged):
    for config in (1, 2):
        ask(path, iter(topics(range(5))), config, limit=config)
    for config in (1, 3):
        ask(path, topics(range(3)), config)
    assert [one.counts.total for one in evalckpt.open_run(path).revisions] == [3, None, 3]
    assert revisions(merged(path)) == revisions(path)


def test_each_revision_of_merged_shards_reads_as_if_they_had_shared_a_folder(tmp_path, merged):
    for keys, config in [(range(6), 2), (range(9, 3, -1), 3), (range(8, 12), 4)]:
        for index in range(3):
            for name in (f"part-{index}", "whole"):
                ask(tmp_path / name, topics(keys), config, shard=(index, 3))
    parts = sorted(tmp_path.glob("part-*"))
    for out in (merged(*parts), merged(merged(*parts[1:]), parts[0])):
        for found, expected in zip(revisions(out), revisions(tmp_path / "whole"), strict=True):
            del found["steps"], expected["steps"]  # Their times differ.
            assert found == expected


def test_a_part_that_began_late_changes_no_number_of_a_revision(tmp_path, merged):
    for name, configs in [("a", [3]), ("b", [1, 3]), ("c", [1, 2, 3])]:
        for config in configs:
            ask(tmp_path / name, topics([config]), config)
    run = evalckpt.open_run(merged(*(tmp_path / name for name in "abc")))
    assert [(one.config, list(one)) for one in run.revisions] == [(n, [n]) for n in (1, 2, 3)]


def test_an_imported_revision_keeps_its_outputs(path, tmp_path, merged):
    table = [{"id": n, "question": f"q{n}", "output": f"old {n}"} for n in range(3)]
    (tmp_path / "old.jsonl").write_text("".join(json.dumps(row) + "\n" for row in table))
    assert (
        main(
            ["import", str(tmp_path / "old.jsonl"), str(path), "--key", "id", "--output", "output"]
        )
        == 0
    )
    ask(path, topics([1, 2, 3]), 2, on_change="refuse")
    out = merged(path)
    assert outputs(evalckpt.open_run(f"{out}@1")) == {n: f"old {n}" for n in range(3)}
    ask(out, topics([0, 1, 2, 3]), 2)
    assert outputs(evalckpt.open_run(out)) == {0: "old 0", 1: "old 1", 2: "old 2", 3: "2 q3"}


def test_work_on_other_content_of_a_file_stays_apart_although_it_has_the_same_id(edited, merged):
    edited.write("""
        def task(n): return open("prompt.txt").read()
        def judge(n, output): return len(open("rubric.txt").read())
    """)
    for name, texts in [("a", ["new"]), ("b", ["older", "new"])]:
        edited.path = edited.path.with_name(name)
        for text in texts:
            for file in ("prompt.txt", "rubric.txt"):
                edited.path.with_name(file).write_text(text)
            edited.run(range(3), only=[len(texts) if text == "new" else 0])
    before, now = evalckpt.open_run(merged("a", "b")).revisions
    assert (outputs(before), before.summary()["judge"].mean) == ({0: "older"}, 5)
    assert (outputs(now), now.summary()["judge"].mean) == ({1: "new", 2: "new"}, 3)


def test_an_output_that_followed_a_failure_under_kept_settings_stays_retried(attempt, merged):
    attempt.faults["é1?"] = ValueError()
    attempt(rows(2), config=1)
    attempt.faults.clear()
    attempt(rows(2), config=2, on_change="keep")
    attempt(rows(2), config=1)
    for run in map(evalckpt.open_run, [attempt.path, merged(attempt.path)]):
        assert [one.retried_outputs for one in run.revisions] == [1, 1]
