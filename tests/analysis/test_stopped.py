"""What comparisons, tables and reports say of runs that stopped early, or are unfinished."""

import json

import pyglove as pg
import pytest

import evalckpt
from evalckpt import Until
from evalckpt.analysis.sequential import confidence_sequence, p_value_of_gain
from evalckpt.cli.main import main
from evalckpt.store.sampling import sample_rank

ORDER = sorted(range(120), key=sample_rank)
OK = {"ok": lambda n, output: output}


def make(path, values, **keywords):
    """A run whose outputs repeat `values` in sample order. `None` fails."""
    outputs = {key: values[place % len(values)] for place, key in enumerate(ORDER)}
    keywords = {"scorers": OK, "key": int, "config": {"model": path.name}, "version": 1} | keywords
    return evalckpt.evaluate(path, range(120), lambda n: outputs[n] + 0, **keywords)


def test_the_decided_score_gets_the_sequential_test_either_way_round(path, tmp_path):
    old = make(path / "old", [0, 0, 1])
    new = make(path / "new", [1], until=Until(against=old))
    gains = [1, 1, 0] * 40
    gains = gains[: new.decision.n]
    compared = evalckpt.compare(old, new)
    diff = compared.scores["ok"]
    assert (diff.test, diff.n, diff.detectable) == ("sequential", new.decision.n, None)
    assert diff.p_value == pytest.approx(p_value_of_gain(gains))
    assert (diff.low, diff.high) == pytest.approx(confidence_sequence(gains, gains))
    assert "is better than" in compared.verdict and "peek" not in repr(compared)
    assert str(new.decision) in repr(compared) and "leaves out" not in repr(compared)
    back = evalckpt.compare(new, old).scores["ok"]
    assert back.beyond_chance and (back.low, back.high) == (-diff.high, -diff.low)
    compared.export(tmp_path / "page.html")
    assert "beyond chance by the sequential test" in (tmp_path / "page.html").read_text("utf-8")


def test_later_results_and_other_scores_do_not_change_the_verdict(path):
    scorers = OK | {f"s{k}": lambda n, output: n % 2 for k in range(5)}
    old = make(path / "old", [0] * 15 + [1] * 105, scorers=scorers)
    values = [1] * 15 + [0] * 105
    make(path / "new", values, scorers=scorers, sample=60)
    new = make(path / "new", values, scorers=scorers, until=Until(against=old))
    assert new.decision.outcome == "better" and new.counts.done == 60
    compared = evalckpt.compare(old, new)
    assert "is better than" in compared.verdict
    assert {diff.test for diff in compared.scores.values()} == {"sequential"}


def test_failures_count_as_they_did_in_the_decision(path):
    old = make(path / "old", [1, 1, 1, None])
    new = make(path / "new", [1, None, None], until=Until(against=old))
    diff = evalckpt.compare(old, new).scores["ok"]
    assert new.decision.outcome == "worse" and diff.n == new.decision.n
    assert diff.beyond_chance and diff.gain < 0 and diff.high <= 0


def test_no_worse_is_shown_by_the_interval_in_the_units_of_the_score(path):
    scorers = {"loss": evalckpt.Scorer(OK["ok"], lower_is_better=True)}
    old = make(path / "old", [3, 7], scorers=scorers)
    until = Until(against=old, tolerance=2, range=(0, 10))
    new = make(path / "new", [3.5, 7], scorers=scorers, until=until)
    compared = evalckpt.compare(old, new)
    diff = compared.scores["loss"]
    assert new.decision.outcome == "no worse" and not diff.beyond_chance
    assert diff.low < 0 < diff.difference < diff.high <= 2 and diff.a == pytest.approx(5, abs=0.1)
    assert "would have shown" not in compared.verdict and "sequential" in compared.verdict


def test_a_score_with_no_range_and_a_metric_get_no_fixed_test(path):
    keywords = {
        "scorers": OK | {"length": lambda n, output: 100 * output + n},
        "metrics": {"rate": evalckpt.Metric(lambda rs: sum(r.output for r in rs), resamples=20)},
    }
    make(path / "old", [0], **keywords)
    make(path / "new", [1], until=Until(within=0.1), **keywords)
    compared = evalckpt.compare(path / "old", path / "new")
    assert compared.scores["ok"].test == "sequential" and compared.scores["ok"].beyond_chance
    for diff in (compared.scores["length"], compared.metrics["rate"]):
        assert diff.difference and (diff.test, diff.p_value, diff.low) == (None, None, None)
    assert "There is no test of length, rate" in repr(compared)
    for score in ("length", "rate"):
        board = evalckpt.find_runs(path).table(score=score)
        assert board.best == [] and "No row is starred" in repr(board)


def test_the_test_stays_sequential_until_the_run_is_finished(path):
    old = make(path / "old", [0, 1])
    make(path / "new", [1], until=Until(against=old))
    assert make(path / "new", [1], sample=60).decision is None
    assert evalckpt.compare(old, path / "new").scores["ok"].test == "sequential"
    finished = evalckpt.compare(old, make(path / "new", [1]))
    assert finished.scores["ok"].test == "McNemar" and "~" not in "".join(finished.notes)


def test_each_revision_is_described_by_how_it_ended(path):
    make(path, [0, 1])
    make(path, [1], version=2, on_change="update", until=Until(against=path))
    run = make(path, [1], version=3, on_change="update", sample=30)
    history = run.history()
    assert [row.decision and row.decision.outcome for row in history] == [None, "better", None]
    assert all(words in repr(history) for words in ("@2 stopped early", "peek", "1.0000 ~"))
    tests = [evalckpt.compare(f"{path}@1", f"{path}@{n}").scores["ok"].test for n in (2, 3)]
    assert tests == ["sequential", "McNemar"]


def test_suites_are_compared_by_the_sequential_test_too(path):
    for task in "xyz":
        old = make(path / "a" / task, [0, 1])
        make(path / "b" / task, [1], until=Until(against=old))
    compared = evalckpt.compare(evalckpt.find_runs(path / "a"), path / "b")
    found = {(c.scores["ok"].test, c.scores["ok"].beyond_chance) for c in compared.runs.values()}
    assert found == {("sequential", True)}


@pytest.mark.parametrize("part", [{"limit": 20}, {"sample": 20}, {"only": [1, 2, 3]}])
def test_any_other_unfinished_run_is_marked_and_warns_against_peeking(path, part):
    whole, run = make(path / "whole", [0, 1]), make(path / "part", [1], **part)
    runs = evalckpt.find_runs(path)
    for shown in (run, runs, runs.table(), evalckpt.compare(whole, run)):
        assert all(words in repr(shown) for words in ("peek", "`until`", " ~"))
    assert "1.0000 ~" in repr(run) and "peek" not in repr(whole)


def test_a_stopped_run_shows_its_decision_and_marks_its_mean(path, tmp_path, capsys):
    run = make(path / "run", [1], until=Until(within=0.1))
    assert main(["status", run.path]) == main(["status", str(path)]) == 0
    run.export(tmp_path / "page.html")
    page, printed = (tmp_path / "page.html").read_text("utf-8"), capsys.readouterr().out
    assert printed.count(str(run.decision)) == printed.count("stopped early. ") == 2
    assert "(100.0%) ~" in page and "is known to within 0.1" in page and "too good" in page
    assert main(["table", str(path), "--json"]) == 0
    (cell,) = json.loads(capsys.readouterr().out)["rows"][0]["cells"].values()
    assert (cell["marks"], cell["decision"]) == (["stopped early"], "precise")


def test_a_leaderboard_follows_the_decision_and_not_the_partial_mean(path):
    # The examples that come first are the hard ones, so the winner has the lower mean.
    old = make(path / "old", [0] * 30 + [1] * 90)
    new = make(path / "new", [1, 0], until=Until(against=old))
    assert new.decision.outcome == "better" and new.summary()["ok"].mean < 0.75
    board = evalckpt.find_runs(path).table()
    assert board.best == ["new"] and list(board.to_pandas().index) == ["new", "old"]
    assert "different examples" not in repr(board) and "stopped early" in repr(board)


def test_an_exported_baseline_gives_the_same_test(path, tmp_path):
    old = make(path / "old", [0, 1, None, 0])
    old.export(tmp_path / "old.csv")
    new = make(path / "new", [1], until=Until(against=old))
    first, second = (evalckpt.compare(a, new).scores["ok"] for a in (old, tmp_path / "old.csv"))
    assert first == second and first.is_stopping_test and first.beyond_chance


def test_the_best_of_a_sweep_is_starred_and_the_beaten_are_marked(path):
    right = {"top": range(120), "early": range(0), "late": range(30)}
    places = {key: place for place, key in enumerate(ORDER)}
    runs = evalckpt.sweep(
        path,
        range(120),
        lambda config: lambda n: places[n] in right[config["model"]],
        config={"model": pg.oneof(list(right))},
        scorers=OK,
        key=int,
        version=1,
        until=Until(best=True),
    )
    board, by_model = runs.table(), {run.config["model"]: run for run in runs}
    frame = board.to_pandas()
    assert board.best == ["top"] and frame["mean"].notna().all()
    assert all(
        list(marks.values()) == [["stopped early"]] for marks in frame.attrs["marks"].values()
    )
    for model in ("early", "late"):
        diff = evalckpt.compare(by_model["top"], by_model[model]).scores["ok"]
        assert diff.test == "sequential" and diff.beyond_chance and diff.gain < 0


def test_an_untested_drop_fails_the_gate(path):
    keywords = {
        "scorers": OK | {"q": lambda n, output: 1.2 if output else 9.1},
        "metrics": {"m": lambda results: 5 - sum(r.output for r in results) / len(results)},
    }
    old = make(path / "old", [0], **keywords)
    new = make(path / "new", [1], until=Until(against=old), **keywords)
    compared = evalckpt.compare(old, new)
    for strict in (False, True):
        reasons = compared.regressions(strict=strict)
        assert [reason[:10] for reason in reasons] == ["q is worse", "m is worse"]
        assert all("Finish the run, or leave it out with --score" in one for one in reasons)
    assert compared.regressions({"q": 8, "m": 1}, strict=True) == []


def test_a_complete_run_is_judged_on_all_examples_whatever_was_decided(path):
    values = [1] * 15 + [0] * 105
    old, _ = make(path / "old", [1 - value for value in values]), make(path / "new", values)
    new = make(path / "new", values, until=Until(against=old))
    compared = evalckpt.compare(old, new)
    assert new.decision.outcome == "better"
    assert (compared.scores["ok"].test, compared.scores["ok"].n) == ("McNemar", 120)
    assert "ok is worse by 75.0 points" in compared.regressions()[0]
    assert evalckpt.find_runs(path).table().best == ["old"]


def test_worse_passes_a_tolerance_that_holds_its_interval(path):
    old = make(path / "old", [1])
    new = make(path / "new", [1] * 5 + [0], until=Until(against=old))
    compared = evalckpt.compare(old, new)
    diff = compared.scores["ok"]
    assert new.decision.outcome == "worse" and compared.regressions(-diff.low) == []
    assert "is worse by" in compared.regressions(0.1)[0]
    assert "Finish the run, or give `until`" in compared.regressions(0.2)[0]


def test_no_worse_does_not_settle_a_smaller_tolerance(path):
    old, values = make(path / "old", [1]), [1] * 40 + [0] * 80
    make(path / "new", values, sample=80)
    new = make(path / "new", values, until=Until(against=old, tolerance=0.2))
    assert new.decision.outcome == "no worse"
    assert "ok is worse by 50.0 points" in evalckpt.compare(old, new).regressions(0.02)[0]


def test_a_beaten_run_gets_the_stopping_test_only_against_the_run_that_beat_it(path):
    runs = evalckpt.sweep(
        path / "sweep",
        range(120),
        lambda config: lambda n: config["right"],
        config={"right": pg.oneof([0, 1])},
        scorers=OK,
        key=int,
        until=Until(best=True),
    )
    beaten, best = sorted(runs, key=lambda run: run.config["right"])
    assert evalckpt.compare(best, beaten).scores["ok"].is_stopping_test
    diff = evalckpt.compare(make(path / "outside", [1]), beaten).scores["ok"]
    assert diff.test == "sequential" and not diff.is_stopping_test
    first, second = evalckpt.find_runs((path / "sweep").rename(path / "moved"))
    assert evalckpt.compare(first, second).scores["ok"].is_stopping_test


@pytest.mark.parametrize(
    ("of_old", "of_new", "has_mean"),
    [
        ({}, {"limit": 60}, False),
        ({}, {"only": range(60)}, False),
        ({}, {"sample": 60}, True),
        ({"limit": 60}, {"limit": 60}, True),
    ],
)
def test_a_stopped_run_is_ranked_only_if_its_part_is_random(path, of_old, of_new, has_mean):
    old = make(path / "old", [0], **of_old)
    make(path / "new", [1], until=Until(against=old), **of_new)
    assert evalckpt.find_runs(path).table().to_pandas()["mean"].notna()["new"] == has_mean


def test_a_loose_no_worse_does_not_excuse_a_drop_beyond_the_tolerance_of_the_gate(path):
    old = make(path / "old", [1])
    new = make(path / "new", [1] * 19 + [0], until=Until(against=old, tolerance=0.2))
    compared = evalckpt.compare(old, new)
    assert new.decision.outcome == "no worse"
    assert "b stopped too early to tell" in compared.regressions(0.01)[0]
    assert compared.regressions(0.05) == compared.regressions(0.2, strict=True) == []
    assert "is not shown to be within" in compared.regressions(0.05, strict=True)[0]


def test_results_after_the_decision_can_fail_the_gate(path):
    values = [1] * 15 + [0] * 105
    old = make(path / "old", [1 - value for value in values])
    make(path / "new", values, sample=110)
    new = make(path / "new", values, until=Until(against=old))
    assert "; it also keeps 101 results that the decision did not use" in str(new.decision)
    assert "ok is worse by 72.7 points" in evalckpt.compare(old, new).regressions()[0]


@pytest.mark.parametrize("part", [{"limit": 40}, {"only": range(40)}, {"sample": 40}, {}])
def test_a_decision_passes_the_gate_only_on_a_random_part_of_the_baseline(path, part):
    old = make(path / "old", [0])
    start = old.filter(lambda result: result.key < 40)
    new = make(path / "new", [1], until=Until(against=old if part else start), **part)
    reasons = evalckpt.compare(old, new).regressions()
    if "sample" in part:
        assert reasons == []
    else:
        assert "is not random" in reasons[0] and reasons[1].startswith("b lacks 111 examples")
        assert evalckpt.compare(start, new).regressions() == []


def test_a_second_score_that_fell_and_a_lost_metric_fail_the_gate(path):
    scorers = OK | {"safe": lambda n, output: not output}
    old = make(path / "old", [0], scorers=scorers, metrics={"m": len})
    new = make(path / "new", [1], scorers=scorers, until=Until(against=old))
    fell, lost = evalckpt.compare(old, new).regressions()
    assert fell.startswith("safe is worse by 100.0 points") and lost == "b has no m, which a has."


def test_failures_fail_the_gate_whatever_was_decided(path):
    old = make(path / "old", [0])
    new = make(path / "new", [1, 1, 1, None], until=Until(against=old))
    assert new.decision.outcome == "better"
    for strict in (False, True):
        (reason,) = evalckpt.compare(old, new).regressions(strict=strict)
        assert reason.startswith("b has failed 2 examples that a finished")


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_the_table_of_a_stopped_run_gets_the_sequential_test(path, tmp_path, suffix):
    old, file = make(path / "old", [0]), tmp_path / f"table.{suffix}"
    new = make(path / "new", [1], until=Until(against=old))
    part = make(path / "part", [1], sample=9)
    for run, test in ((part, "McNemar"), (new, "sequential")):
        run.export(file, columns=["key", "status", "score"])
        assert evalckpt.compare(old, file).scores["ok"].test == test
    assert "Run b stopped early" in repr(evalckpt.compare(old, file))
    evalckpt.find_runs(path).export(file)
    tests = {name: c.scores["ok"].test for name, c in evalckpt.compare(file, file).runs.items()}
    assert tests == {"new": "sequential", "old": "McNemar", "part": "McNemar"}
