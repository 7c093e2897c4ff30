"""A label replaces the score in every figure."""

import pytest

import evalckpt
from evalckpt import Until, compare, label, open_run
from evalckpt.cli.main import main
from evalckpt.store.sampling import sample_rank
from tests.rigs.evals import uninspected

pytestmark = pytest.mark.usefixtures("empty_project", "no_syncs")


def is_even(row, output):
    if row["id"] == 5:
        raise ValueError("no verdict")
    return row["id"] % 2 == 0


def evaluate(path, size=4, task=lambda row: str(row["id"]), form=list, **keywords):
    rows = form([{"id": n, "half": n // 2} for n in range(size)])
    keywords = {"scorers": {"ok": is_even}, "retries": 0, "version": 1} | keywords
    return evalckpt.evaluate(path, rows, uninspected(task), key="id", **keywords)


def test_summaries_count_labels_also_where_the_scorer_failed(path):
    run = evaluate(path, 6)
    label(run, "ok", {0: True, 1: True, 5: True})
    score = run.summary()["ok"]
    assert (score.yes, score.n, score.unscored, score.not_applicable) == (5, 6, 0, 0)
    assert "ok includes 3 labels (1 changed the score)." in repr(run)
    groups = [group["ok"] for group in run.summary("half").values()]
    assert [(one.mean, one.labels) for one in groups] == [(1, 2), (0.5, 0), (1, 1)]
    assert "0.8333" in repr(run.history()) or "83.3" in repr(run.history())


def test_a_member_is_labelled_among_other_numbers(path):
    run = evaluate(path, scorers={"judge": lambda row, output: {"style": 1.0, "depth": row["id"]}})
    label(run, "judge.style", {3: 5})
    assert {n: s.mean for n, s in run.summary().items()} == {"judge.style": 2, "judge.depth": 1.5}


def test_repeats_pass_and_vote_with_their_labels(path):
    scorers = {"ok": evalckpt.Match("number", target="half")}
    run = evaluate(path, 1, lambda row: "7", scorers=scorers, repeats=3)
    label(run, "ok", {(0, 0): True, (0, 2): True})
    score = run.summary()["ok"]
    assert (score.pass_at_k[2], score.majority.mean, score.pass_all) == (1, 1, 0)


def test_failures_count_in_a_score_of_labels_only_once_every_output_has_one(path):
    def task(row):
        if row["id"] > 1:
            raise (evalckpt.GiveUp if row["id"] == 2 else ValueError)("no")

    run = evaluate(path, task=task)
    label(run, "liked", {0: True})
    assert run.summary(failed=0)["liked"].mean == 1 and "from 1 label alone" in repr(run)
    label(run, "liked", {1: True})
    assert run.summary(failed=0)["liked"].mean == 0.5


def test_tables_have_label_columns_only_if_there_are_labels(path):
    run = evaluate(path)
    before = set(run.to_pandas())
    label(run, "ok", {1: True}, notes={1: "fine"})
    frame = run.to_pandas()
    assert set(frame) - before == {"raw_score.ok", "label.ok", "label_note.ok"}
    assert list(frame["score.ok"]) == [True, True, True, False]
    assert list(frame["raw_score.ok"]) == [True, False, True, False]
    assert dict(frame["label_note.ok"].dropna()) == {1: "fine"}
    assert dict(run.to_pandas(["label"])["label.ok"].dropna()) == {1: True}


@pytest.mark.parametrize("suffix", ["", ".csv", ".jsonl", ".parquet"])
def test_the_gate_does_not_take_missing_labels_for_lost_scores(tmp_path, suffix):
    a, b = evaluate(tmp_path / "a", 6), evaluate(tmp_path / "b", 6)
    label(a, "ok", {1: True, 5: False})
    label(a, "liked", {0: True, 1: True})
    if suffix:
        a.export(tmp_path / f"a{suffix}")
    compared = compare(tmp_path / f"a{suffix}", b)
    assert compared.regressions() == [] and compared.scores["ok"].worse == [1]
    assert "a has 2 labels (1 changed the score), and b has none." in repr(compared)
    label(b, "liked", {1: True, 2: False})
    compared = compare(tmp_path / f"a{suffix}", b)
    assert compared.regressions() == [] and compared.scores["liked"].n == 1


def test_labels_can_fail_the_gate_and_are_not_taken_for_another_scorer(tmp_path):
    a, b = (evaluate(tmp_path / name, 10, scorers={"ok": lambda r, o: True}) for name in "ab")
    label(b, "ok", dict.fromkeys(range(9), False))
    (reason,) = compare(a, b).regressions()
    assert reason.startswith("ok is worse by 90.0 points")
    assert [main(["status", run.path, "--at-least", "ok=0.5"]) for run in (a, b)] == [0, 1]


def test_a_leaderboard_ranks_by_labels_and_marks_other_labelled_examples(tmp_path):
    for name in "abc":
        evaluate(tmp_path / name, config={"model": name})
    runs = evalckpt.find_runs(tmp_path)
    label(runs[1], "ok", {1: True})
    assert runs.table().to_pandas()["mean"].to_dict() == {"b": 0.75, "a": 0.5, "c": 0.5}
    assert "include labels: b has 1 label (1 changed the score)" in repr(runs.table())
    for run, key in zip(runs, (0, 0, 1), strict=True):
        label(run, "liked", {key: True})
    marks = runs.table(score="liked").to_pandas().attrs["marks"]
    assert marks == {"a": {}, "b": {}, "c": {"liked": ["other examples"]}}


def test_a_metric_is_out_of_date_until_a_resume_computes_it(path):
    metrics = {"yes": lambda results: sum(result.scores["ok"] for result in results)}
    evaluate(path, metrics=metrics)
    label(path, "ok", {1: True})
    assert open_run(path).metrics == {}
    assert evaluate(path, task=pytest.fail, metrics=metrics).metrics["yes"].value == 3


def test_a_decision_goes_only_with_a_label_that_changes_what_it_was_made_from(path):
    keywords = {"scorers": {"ok": lambda row, output: True}, "until": Until(within=0.2)}
    run = evaluate(path, 100, **keywords)
    decision, first = run.decision, min(run, key=sample_rank)
    label(run, "liked", {first: False})
    label(run, "ok", {first: True})
    assert run.decision == decision == open_run(path).decision
    label(run, "ok", {first: False})
    assert run.decision is None and evaluate(path, 100, **keywords).decision.mean < 1


def test_a_label_that_is_given_while_until_decides_leaves_no_stale_decision(path):
    first, second = sorted(range(100), key=sample_rank)[:2]

    def task(row):
        return label(path, "ok", {first: False}) if row["id"] == second else "x"

    run = evaluate(path, 100, task, scorers={"ok": lambda r, o: True}, until=Until(within=0.2))
    assert run.counts.pending and run.decision is None is open_run(path).decision


@pytest.mark.parametrize("form", [list, iter])
def test_the_bar_and_on_result_have_the_labels(path, capsys, form):
    label(evaluate(path, limit=2), "ok", {1: True})
    evaluate(path, form=form, progress=True)
    assert "ok 0.7500" in capsys.readouterr().err
    seen = {}
    evaluate(path, rescore=True, progress=True, on_result=lambda r: seen.update({r.key: r.scores}))
    assert seen[1] == {"ok": True} and "ok 0.7500" in capsys.readouterr().err


def test_show_has_the_label_its_note_and_the_scorers_value(path, capsys):
    label(evaluate(path), "ok", {1: True}, notes={1: "fine"})
    main(["show", str(path), "1"])
    shown = capsys.readouterr().out.lower()
    assert "ok: true (a label; the scorer gave false)" in shown and "ok: fine" in shown


@pytest.mark.parametrize("columns", [None, ["key", "status", "score"], ["key", "score.ok"], "run"])
def test_the_verdict_and_the_gate_say_when_labels_make_the_difference(tmp_path, columns):
    scorers = {"ok": lambda row, output: row["id"] < 10}
    a, b = (evaluate(tmp_path / name, 20, scorers=scorers) for name in "ab")
    label(a, "ok", dict.fromkeys(range(10, 20), True))
    if columns != "run":
        a.export(tmp_path / "a.csv", columns=columns)
        a = tmp_path / "a.csv"
    compared = compare(a, b)
    assert compared.scores["ok"].without_labels == (0.5, 0.5)
    (reason,) = compared.regressions()
    for text in (compared.verdict, reason):
        assert "with labels, but 50.0% against 50.0% without" in text
        assert "Only a has labels for ok: 10 labels (10 changed the score)." in text
    assert "Only b has labels" in compare(b, a).verdict
    label(b, "ok", dict.fromkeys(range(10, 20), True))
    assert "labels" not in compare(a, b).verdict
