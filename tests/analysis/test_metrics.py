import math
from random import Random

import numpy as np
import pytest
import sacrebleu
import statsmodels.api as sm
from scipy import stats
from sklearn.metrics import f1_score
from statsmodels.stats.multitest import multipletests

import evalckpt
from evalckpt import Metric
from evalckpt.analysis import differences, estimates
from evalckpt.analysis.metrics import spread
from evalckpt.analysis.summary import Samples, summarise
from evalckpt.cli.main import main
from evalckpt.records.schema import StoredMetric
from evalckpt.store.read.view import Counts
from tests.rigs.evals import snapshot

LABELS = [{"id": n, "label": n % 3, "passage": n // 6} for n in range(90)]


def macro_f1(results):
    return f1_score(
        [r.input["label"] for r in results], [r.output for r in results], average="macro"
    )


def mean(results):
    return sum(result.output for result in results) / len(results)


def classify(path, skill=4, rows=LABELS, **keywords):
    def task(row):
        return row["label"] if row["id"] % skill else 0

    return evalckpt.evaluate(path, rows, task, key="id", config={"skill": skill}, **keywords)


def test_scikit_learn_and_sacrebleu_plug_in_and_show_without_their_code(path, capsys):
    def bleu(results):
        return sacrebleu.corpus_bleu([r.output for r in results], [[r.input for r in results]])

    texts = [f"the cat sat on mat {n} all day long" for n in range(5)]
    run = evalckpt.evaluate(
        path / "t", texts, lambda text: text[:-5], metrics={"bleu": Metric(bleu, resamples=9)}
    )
    assert run.metrics["bleu"].value == bleu(list(run.results())).score
    run = classify(path / "c", metrics={"macro_f1": Metric(macro_f1, resamples=40)})
    found = evalckpt.open_run(path / "c").metrics["macro_f1"]
    assert found == run.metrics["macro_f1"] and found.value == macro_f1(list(run.results()))
    assert found.low < found.value < found.high
    assert main(["status", str(path)]) == main(["status", str(path / "c")]) == 0
    assert capsys.readouterr().out.count(f"{found.value:.4f}") == 2


def test_the_interval_is_scipys_and_the_same_in_any_order_and_after_any_interruption(path):
    run = classify(path / "a", metrics={"mean": mean})
    values = [result.output for result in run.values()]
    theirs = stats.bootstrap([values], np.mean, method="percentile", rng=0)
    ours = run.metrics["mean"]
    assert (ours.low, ours.high) == pytest.approx(tuple(theirs.confidence_interval), abs=0.025)
    assert ours.stderr == pytest.approx(theirs.standard_error, rel=0.06)
    assert classify(path / "b", limit=9, metrics={"mean": mean}).metrics["mean"].n == 9
    assert classify(path / "b", rows=LABELS[::-1], metrics={"mean": mean}).metrics == run.metrics


def test_a_resume_with_nothing_new_neither_resamples_nor_writes_but_an_edit_does(path):
    calls = []
    metrics = {"m": lambda results: calls.append(1) or mean(results)}
    first, before = classify(path, metrics=metrics).metrics, snapshot(path)
    calls.clear()
    assert classify(path, metrics=metrics).metrics == classify(path).metrics == first
    assert len(calls) < 9 and snapshot(path) == before
    assert classify(path, metrics={"m": len}).metrics["m"].value == 90
    assert classify(path, metrics={}).metrics == {} and "worked out" not in repr(
        evalckpt.open_run(path)
    )


@pytest.mark.parametrize(
    "change",
    [
        {"rows": LABELS[1:]},
        {"rows": [*LABELS[1:], LABELS[0] | {"passage": "edited"}]},
        {"only": [3], "rerun": True},
        {"repeats": 2},
        {"skill": 2, "on_change": "restart"},
        {"scorers": {"s": lambda row, output: 1}},
    ],
)
def test_a_metric_is_never_shown_once_its_results_have_changed(path, change):
    run = classify(path, metrics={"mean": mean})
    assert run.filter(lambda result: result.key < 5).metrics == {}
    classify(path, **change)
    changed = evalckpt.open_run(path)
    assert changed.metrics == {} and "changed since mean was worked out" in repr(changed)
    assert "skill" not in change or changed.revisions[0].metrics == run.metrics


def test_the_last_shard_works_them_out_and_a_merge_keeps_them(path):
    assert classify(path / "a", shard=(0, 2), metrics={"mean": mean}).metrics == {}
    run = classify(path / "a", shard=(1, 2), metrics={"mean": mean})
    assert main(["merge", str(path / "b"), str(path / "a")]) == 0
    assert evalckpt.open_run(path / "b").metrics == run.metrics and run.metrics["mean"].n == 90


@pytest.mark.parametrize(
    "function", [lambda _: 1 / 0, lambda _: math.nan, lambda _: "1", lambda _: None]
)
def test_a_metric_that_fails_says_so_and_costs_nothing(path, function):
    run = classify(path, metrics={"bad": function, "mean": mean})
    assert run.metrics["bad"].value is None and "The metric bad failed" in repr(run)
    assert run.state == "complete" and run.metrics["mean"].low


@pytest.mark.parametrize("metrics", [[mean], {"m": 1}, {1: mean}, {"m": lambda a, b: 1}])
def test_what_is_no_metric_is_refused_before_any_call(path, metrics):
    with pytest.raises(evalckpt.BadInput):
        classify(path, metrics=metrics)
    assert not path.exists()


def test_a_paired_bootstrap_agrees_with_scipy_with_or_without_the_code(path):
    a, b = (
        classify(path / str(n), n, metrics={"m": Metric(mean, lower_is_better=True)})
        for n in (2, 9)
    )
    given = evalckpt.compare(a, b, metrics={"given": mean})
    ours, stored = given.metrics["given"], given.metrics["m"]
    pairs = [[result.output for result in run.values()] for run in (a, b)]
    theirs = stats.bootstrap(
        pairs, lambda x, y: np.mean(y) - np.mean(x), paired=True, method="percentile", rng=0
    )
    assert (ours.low, ours.high) == pytest.approx(tuple(theirs.confidence_interval), abs=0.025)
    assert (stored.low, stored.high, stored.test) == (ours.low, ours.high, "paired bootstrap")
    assert ours.gain > 0 > stored.gain and ours.beyond_chance
    assert [line[:10] for line in given.regressions()] == ["m is worse"]


def test_clustered_errors_are_those_of_statsmodels(path):
    scorers = {
        "yes": lambda row, _: row["passage"] % 3 == 0 or row["id"] % 7 == 0,
        "size": lambda row, _: row["passage"] ** 2 + row["label"],
    }
    run = classify(path, rows=LABELS[:-2], scorers=scorers)
    groups = [result.input["passage"] for result in run.values()]
    for name, ours in run.summary(cluster="passage").items():
        values = np.array([result.scores[name] for result in run.values()], float)
        fit = sm.OLS(values, np.ones(len(values))).fit(
            cov_type="cluster", cov_kwds={"groups": groups}, use_t=True
        )
        assert ours.stderr == pytest.approx(fit.bse[0]) and ours.stderr > run.summary()[name].stderr
    assert (ours.low, ours.high) == pytest.approx(tuple(fit.conf_int()[0]))
    assert run.summary(cluster="id")["yes"].low == pytest.approx(run.summary()["yes"].low)
    assert run.summary(by="label", cluster="passage")[0]["yes"].n == 30
    with pytest.raises(evalckpt.BadInput, match="No result has a field 'pasage'"):
        run.summary(cluster="pasage")


def test_the_share_that_is_right_every_time_counts_examples_with_all_their_repeats(path):
    def task(n):
        return 1 / 0 if (n, evalckpt.current().repeat) == (4, 1) else evalckpt.current().repeat < n

    run = evalckpt.evaluate(
        path, range(5), task, scorers={"ok": lambda _, output: output}, repeats=3
    )
    assert run.summary()["ok"].pass_all == 1 / 4 and "right every time 0.2500" in repr(run)


def test_holm_and_welch_are_those_of_statsmodels_and_scipy():
    random = Random(0)
    assert estimates.t_test(60, 9000) == pytest.approx(0, abs=1e-290)
    for _ in range(12):
        p_values = [random.random() ** 4 for _ in range(random.randint(1, 8))]
        theirs = np.flatnonzero(multipletests(p_values, method="holm")[0])
        assert estimates.beyond_chance(dict(enumerate(p_values))) == set(theirs)
    a, b = ([random.gauss(0.3, spread) for _ in range(n)] for n, spread in ((40, 1), (25, 3)))
    parts = [(stats.sem(side), len(side)) for side in (a, b)]
    theirs = stats.ttest_ind(a, np.negative(b), equal_var=False).pvalue
    assert estimates.welch_test(np.mean(a) + np.mean(b), parts) == pytest.approx(theirs)
    a, b = [1, 2, 3], [-1, 4, 9]
    theirs = stats.ttest_ind(a, np.negative(b), equal_var=False).pvalue
    assert estimates.welch_test(6, [(stats.sem(a), 3), (stats.sem(b), 3)]) == pytest.approx(theirs)


@pytest.mark.parametrize("degrees", [1, 1.01, 1.5, 2.94, 7.3, 250.5, 1e6 + 0.5])
def test_degrees_of_freedom_are_not_rounded(degrees):
    for t in (0, 1e-9, 0.5, -1.7, 1.8, 2.7, 9, 30, 1e200):
        assert estimates.t_test(t, degrees) == pytest.approx(2 * stats.t.sf(abs(t), degrees))


def test_clustered_intervals_cover_the_truth():
    random, covered = Random(0), 0
    for _ in range(600):
        samples, rates = Samples(int), [random.betavariate(1.4, 0.6) for _ in range(15)]
        samples.add(range(120), [random.random() < rates[key // 8] for key in range(120)])
        samples.scored = 120
        score = summarise(samples, Counts(120, 120, 0, 0), False, {k: k // 8 for k in range(120)})
        covered += score.low <= 0.7 <= score.high
    assert 0.925 <= covered / 600 <= 0.985


def test_bootstrap_intervals_cover_the_truth_and_the_paired_test_keeps_its_level():
    random, covered, alarms = np.random.default_rng(0), 0, 0
    for _ in range(400):
        a = random.normal(1, 1, 80)
        b, draws = a + random.normal(0, 0.3, 80), random.integers(0, 80, (400, 80))
        x, y = (StoredMetric(side.mean(), 80, side[draws].mean(1).tolist()) for side in (a, b))
        low, high, _ = spread(x.resamples)
        covered += low <= 1 <= high
        alarms += differences.of_metrics(x, y, 80, True).p_value < 0.05
    assert 0.91 <= covered / 400 <= 0.98 and 0.02 <= alarms / 400 <= 0.08


def test_the_difference_that_would_have_shown_is_found_about_four_times_in_five():
    random = Random(0)

    def trial(shift):
        b = {n: random.gauss(shift, 1) for n in range(100)}
        return differences.judged({0: differences.of_scores(dict.fromkeys(b, 0), b, False, False)})[
            0
        ]

    size = np.mean([trial(0).detectable for _ in range(20)])
    assert 0.74 <= np.mean([trial(size).beyond_chance for _ in range(400)]) <= 0.87
