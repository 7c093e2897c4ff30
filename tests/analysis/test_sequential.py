"""Seeded simulations of how often a decision that stops early is wrong."""

import heapq
import statistics
import time
from itertools import permutations
from random import Random
from types import SimpleNamespace

import pytest

import evalckpt
from evalckpt.analysis.criteria import PairedCriterion, PrecisionCriterion
from evalckpt.analysis.sequential import (
    DECISIVE,
    BettingTest,
    confidence_sequence,
    p_value_of_gain,
)
from evalckpt.runner import stopping
from evalckpt.runner.arguments import Arguments
from evalckpt.runner.plan.planner import Job
from evalckpt.store.examples import ExampleId
from evalckpt.store.read.decisions import PENDING, SlotResult
from tests.rigs import gsm8k
from tests.rigs.elimination import eliminate


def coins(random, chance, size):
    return [float(random.random() < chance) for _ in range(size)]


def outcome_of(pairs, tolerance=None):
    criterion = PairedCriterion(tolerance)
    for own, other in pairs:
        if criterion.outcome is None:
            criterion.add([own], [other])
    return criterion.outcome


def test_the_evidence_is_the_mean_wealth_of_the_gamblers_at_its_highest():
    test = BettingTest()
    for difference in (1, 0, 1, -1):
        test.add(difference)
    highest = statistics.mean((1 + bet) ** 2 for bet in (0.05, 0.1, 0.2, 0.35, 0.55, 0.8))
    assert test.evidence == pytest.approx(highest)
    assert p_value_of_gain([1] * 9) < 0.05 < p_value_of_gain([1] * 8) < p_value_of_gain([-1] * 8)


def test_no_evidence_gives_no_verdict_and_endless_evidence_does_not_overflow():
    assert p_value_of_gain([]) == p_value_of_gain([0] * 50) == 1
    assert confidence_sequence([], []) == (-1, 1)
    assert 0 < p_value_of_gain([1] * 3000) < 1e-100


def test_the_interval_covers_the_truth_when_the_run_stops_at_its_first_verdict():
    random, covered = Random(0), 0
    for _ in range(60):
        differences, test = [], BettingTest()
        while test.evidence < DECISIVE:
            differences.append((random.random() < 0.7) - (random.random() < 0.4))
            test.add(differences[-1])
        low, high = confidence_sequence(differences, differences)
        assert low >= 0  # It agrees with the verdict.
        covered += low <= 0.3 <= high
    assert covered >= 57


def test_equal_runs_give_at_most_five_percent_of_false_winners():
    random = Random(0)
    trials = (
        zip(coins(random, 0.5, 400), coins(random, 0.5, 400), strict=True) for _ in range(300)
    )
    assert 0 < sum(outcome_of(pairs) is not None for pairs in trials) <= 15


def test_a_run_that_is_worse_by_the_tolerance_is_seldom_called_no_worse():
    random = Random(0)
    trials = (
        zip(coins(random, 0.5, 250), coins(random, 0.6, 250), strict=True) for _ in range(300)
    )
    assert 0 < sum(outcome_of(pairs, 0.1) in ("no worse", "better") for pairs in trials) <= 15


@pytest.mark.parametrize("chance", [0.5, 0.85, 0.95])
def test_within_is_right_about_95_times_in_100(chance):
    random, covered = Random(0), 0
    for _ in range(400):
        criterion, right = PrecisionCriterion(0.08), 0
        while criterion.outcome is None:
            right += (value := random.random() < chance)
            criterion.add([value])
        covered += abs(right / criterion.n - chance) <= 0.08
    assert covered / 400 >= 0.92


class Paired:
    """The part of a stopping rule that the pacer uses."""

    def __init__(self, baseline):
        self.criterion, self.baseline = PairedCriterion(), baseline

    def decide_from_saved(self, saved):
        assert not list(saved)

    def take(self, example, results):
        self.criterion.add([results[0].scores["correct"]], [self.baseline[example.key]])

    @property
    def is_decided(self):
        return self.criterion.outcome is not None


def order_of_finishing(scores, workers):
    """Simulate the clock of a pool of workers, where a wrong answer takes five times as long."""
    free, ends = [0.0] * workers, []
    for number, score in enumerate(scores):
        ends.append((free[0] + (1 if score else 5), number))
        heapq.heapreplace(free, ends[-1][0])
    return [number for _, number in sorted(ends)]


def test_256_workers_and_slow_wrong_answers_name_no_more_false_winners(monkeypatch):
    random, size, saved, winners, naive_winners = Random(0), 300, {}, 0, 0
    monkeypatch.setattr(stopping, "results_of", lambda _, one, __: [saved.get(one.key, PENDING)])
    jobs = [Job(ExampleId(number, "", ""), 0, 0, False, ()) for number in range(size)]
    recorder, arguments = SimpleNamespace(rules=None), Arguments("", [], str)
    for _ in range(80):
        own, baseline = coins(random, 0.5, size), coins(random, 0.5, size)
        saved.clear()
        pacer = stopping.Pacer(Paired(baseline), recorder, arguments, [job.id for job in jobs])
        for job in jobs:
            pacer.began(job)
        pacer.offer(None)
        for number in (order := order_of_finishing(own, 256)):
            saved[number] = SlotResult("done", {"correct": own[number]})
            pacer.finished(jobs[number])
        assert pacer.rule.criterion.outcome == outcome_of(zip(own, baseline, strict=True))
        winners += pacer.is_decided
        naive_winners += outcome_of((own[n], baseline[n]) for n in order) is not None
    assert winners <= 4 and naive_winners > 65


def test_a_real_run_with_256_workers_decides_as_one_worker_does(tmp_path, no_syncs):
    def evaluate(name, chance, pause=0, **keywords):
        def task(number):
            is_right = Random(f"{chance} {number}").random() < chance
            time.sleep(pause * (1 if is_right else 5))
            return is_right

        scorers = {"correct": lambda example, output: output}
        return evalckpt.evaluate(
            tmp_path / name, range(400), task, scorers=scorers, key=int, version=1, **keywords
        )

    until = evalckpt.Until(against=evaluate("baseline", 0.7))
    one = evaluate("one", 0.5, until=until)
    many = evaluate("many", 0.5, 0.02, until=until, workers=256)
    assert one.decision == many.decision and one.decision.outcome == "worse"
    assert many.decision.calls > one.decision.calls == one.decision.n


@pytest.mark.parametrize(("runs", "trials"), [(2, 200), (4, 100), (8, 30)])
def test_the_best_is_kept_even_if_its_rivals_are_as_good(runs, trials):
    random, names, lost, winners = Random(0), list("abcdefghij")[:runs], 0, 0
    for _ in range(trials):
        rows = ({name: random.random() < 0.5 for name in names} for _ in range(150))
        elimination, _ = eliminate(names, rows)
        lost, winners = lost + ("a" in elimination.beaten), winners + bool(elimination.best)
    assert lost <= 0.05 * trials and winners <= 0.05 * trials


def test_the_order_of_the_runs_changes_no_defeat():
    random, chances = Random(0), {"a": 0.9, "b": 0.5, "c": 0.1}
    rows = [{name: random.random() < p for name, p in chances.items()} for _ in range(200)]
    first, *others = (eliminate(names, rows)[0] for names in permutations(chances))
    assert first.best == "a" and all(other.beaten == first.beaten for other in others)


def test_the_best_of_gsm8ks_four_models_is_found_in_about_300_calls():
    random, models = Random(0), list(gsm8k.PUBLISHED)
    rows = [{m: row[m]["is_correct"] for m in models} for row in gsm8k.published().rows]
    found = [eliminate(models, random.sample(rows, 600)) for _ in range(150)]
    assert sum(elimination.best == "175b_verification" for elimination, _ in found) >= 0.95 * 150
    assert statistics.median(calls for _, calls in found) <= 1.2 * 287
