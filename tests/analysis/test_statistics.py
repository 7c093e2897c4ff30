import itertools

import numpy
import pandas
import pytest
import statsmodels.api as sm
from pytest import approx
from scipy import stats
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.proportion import proportion_confint

import evalckpt
from evalckpt.analysis import estimates
from evalckpt.cli.main import main
from tests.rigs.evals import rows
from tests.rigs.gsm8k import PUBLISHED as MODELS


def labels(recordings, model):
    return numpy.array([row[model]["is_correct"] for row in recordings.rows], float)


def lengths(recordings, model):
    return numpy.array([len(row[model]["solution"]) for row in recordings.rows])


@pytest.mark.parametrize("model", MODELS)
def test_means_are_the_known_ones_and_intervals_agree_with_the_libraries(path, recordings, model):
    summary = recordings.replay(path, model).summary()
    correct, length = summary["correct"], summary["length"]
    assert (correct.mean, correct["n"]) == (approx(recordings.correct[model] / 1319), 1319)
    assert correct.stderr == approx(stats.sem(labels(recordings, model)))
    wilson = proportion_confint(recordings.correct[model], 1319, method="wilson")
    assert (correct.low, correct.high) == approx(wilson)
    assert (length.low, length.high) == approx(
        stats.ttest_1samp(lengths(recordings, model), 0).confidence_interval()
    )


def test_repeats_are_clustered_and_pass_at_k_is_unbiased(path, recordings):
    correct = recordings.replay(path, *MODELS).summary()["correct"]
    table = numpy.column_stack([labels(recordings, model) for model in MODELS])
    groups = {"groups": numpy.repeat(range(1319), 4)}
    fit = sm.OLS(table.ravel(), numpy.ones(table.size)).fit(cov_type="cluster", cov_kwds=groups)
    assert (correct.mean, correct.stderr, correct.n) == approx((fit.params[0], fit.bse[0], 5276))
    assert (correct.low, correct.high) == approx(fit.conf_int()[0], abs=1e-3)
    misses = {k: stats.hypergeom.pmf(0, 4, table.sum(1).astype(int), k) for k in (1, 2, 3, 4)}
    assert correct.pass_at_k == approx({k: 1 - miss.mean() for k, miss in misses.items()})


@pytest.mark.parametrize(("a", "b"), list(itertools.pairwise(MODELS)))
def test_the_paired_tests_agree_with_the_libraries(tmp_path, recordings, a, b):
    comparison = evalckpt.compare(
        recordings.replay(tmp_path / "a", a), recordings.replay(tmp_path / "b", b)
    )
    correct, length = comparison.scores["correct"], comparison.scores["length"]
    assert correct.difference == approx((recordings.correct[b] - recordings.correct[a]) / 1319)
    assert (correct.low, correct.high) == approx(
        stats.ttest_rel(labels(recordings, b), labels(recordings, a)).confidence_interval()
    )
    assert correct.better == list(numpy.flatnonzero(labels(recordings, b) > labels(recordings, a)))
    assert correct.worse == list(numpy.flatnonzero(labels(recordings, b) < labels(recordings, a)))
    exact = mcnemar(
        stats.contingency.crosstab(labels(recordings, a), labels(recordings, b)).count, exact=True
    )
    assert (correct.test, correct.p_value) == ("McNemar", approx(exact.pvalue, rel=1e-6, abs=0))
    assert length.p_value == approx(
        stats.ttest_rel(lengths(recordings, b), lengths(recordings, a)).pvalue, rel=1e-6, abs=0
    )
    assert comparison.config == [f"model: '{a}' -> '{b}'"] and comparison.notes == []


@pytest.mark.parametrize("degrees", [1, 2, 3, 4, 29, 200, 201, 5000])
def test_students_t_agrees_with_scipy(degrees):
    assert estimates.t_interval(0, 1, degrees + 1) == approx(stats.t.interval(0.95, degrees))
    for t in (0, 0.5, 2, 9, 30):
        assert estimates.t_test(t, degrees) == approx(2 * stats.t.sf(t, degrees), rel=1e-6, abs=0)


@pytest.mark.parametrize("repeats", [1, 3])
@pytest.mark.parametrize("value", [True, False])
def test_the_interval_has_a_width_at_both_ends(attempt, value, repeats):
    score = attempt(rows(10), scorers={"s": lambda e, o: value}, repeats=repeats).summary()["s"]
    assert (score.low, score.high) == approx(proportion_confint(10 * value, 10, method="wilson"))


def test_one_example_has_no_standard_error_and_none_has_no_mean(attempt):
    assert attempt(rows(0)).summary()["correct"].mean is None
    assert attempt(rows(1)).summary()["correct"].stderr is None


def test_failed_examples_are_beside_the_mean_or_in_it(attempt):
    attempt.faults = {"é0?": ValueError()}
    run = attempt(rows(5), limit=4)
    score = run.summary()["correct"]
    assert (score.mean, score.n, score.failed, score.pending) == (1, 3, 1, 1)
    score = run.summary(failed=0)["correct"]
    assert (score.mean, score.n, score.failed, score.pending) == (0.75, 4, 1, 1)


def test_a_breakdown_takes_a_field_a_column_or_a_function(attempt):
    examples = [
        {**row, "tags": ["odd" if row["id"] % 2 else "even"], "n": row["id"] % 2} for row in rows(6)
    ]
    examples[1]["answer"] = "wrong"
    run = attempt(examples)
    for by, odd in [("n", 1), ("input.tags", '["odd"]'), (lambda result: result.key % 2, 1)]:
        groups = run.summary(by=by)
        assert (len(groups), groups[odd]["correct"].mean) == (2, approx(2 / 3))
    assert list(run.summary(by="status")) == ["done"]
    with pytest.raises(evalckpt.EvalckptError, match=r"no field|input\.question"):
        run.summary(by="topic")


def test_a_comparison_says_where_the_runs_cover_different_examples(tmp_path, attempt):
    a = attempt(rows(6))
    attempt.path, attempt.faults = tmp_path / "b", {"é3?": ValueError()}
    examples = rows(8)[1:]
    examples[0]["answer"] = "wrong"
    comparison = evalckpt.compare(a, attempt(examples).path)
    assert (comparison.only_in_a, comparison.only_in_b, comparison.edited) == ([0], [6, 7], [1])
    assert (comparison.scores["correct"].n, comparison.scores["correct"].worse) == (4, [1])
    assert "5 are in both, 1 only in a and 2 only in b" in str(comparison)
    assert "correct leaves out 1 example" in comparison._repr_html_()
    assert evalckpt.compare(a, attempt.path, failed=0).scores["correct"].worse == [1, 3]
    same = evalckpt.compare(a, a).scores["correct"]
    assert same.low < 0 == same.difference < same.high and same.p_value == 1


@pytest.mark.parametrize("form", [list, pandas.DataFrame])
def test_pending_examples_are_counted_under_their_field(tmp_path, capsys, form):
    rows = form([{"id": n, "task": "ab"[n >= 700], "hard": n % 2 == 0} for n in range(1500)])
    evalckpt.evaluate(tmp_path / "all/run", rows, str, scorers={"s": lambda *_: 1}, limit=10)
    assert main(["merge", str(tmp_path / "all/merged"), str(tmp_path / "all/run")]) == 0
    for run in evalckpt.find_runs(tmp_path / "all"):
        for field, pending in {
            "task": {"a": 690, "b": 800},
            "input.hard": {True: 745, False: 745},
        }.items():
            assert {value: s["s"].pending for value, s in run.summary(by=field).items()} == pending
    assert main(["status", str(tmp_path / "all"), "--by", "task"]) == 0
    assert capsys.readouterr().out.count("800 pending") == 2
    assert main(["status", str(tmp_path / "all"), "--by", "tsak"]) == 2
