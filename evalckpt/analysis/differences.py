"""Measures how one score or metric differs between two runs, and whether that is beyond chance."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from evalckpt.analysis import estimates
from evalckpt.analysis.metrics import spread
from evalckpt.analysis.summary import Fields
from evalckpt.records.schema import Key, StoredMetric

K = TypeVar("K")
_ROUNDING = 1e-12  # Values within this relative distance count as equal.


@dataclass(frozen=True)
class Difference(Fields):
    """How one score or metric differs, on the examples that have it in both runs.

    An example's repeats are averaged first. `n` is the number of examples, and `a` and `b` are the
    two runs' values.
    """

    n: int
    a: float | None = None
    b: float | None = None
    difference: float | None = None  # b - a
    stderr: float | None = None
    low: float | None = None  # the paired 95% interval
    high: float | None = None
    p_value: float | None = None
    test: str | None = None
    better: list[Key] = field(default_factory=list, repr=False)  # the keys that improved in b
    worse: list[Key] = field(default_factory=list, repr=False)
    lower_is_better: bool = False
    is_share: bool = False  # whether the score is a yes/no score
    rescored: bool = False  # whether different scorers gave the two runs' scores
    stopped_early: bool = False  # whether `until` stopped either run, which rules out a fixed test
    is_stopping_test: bool = False  # whether this test stopped the run, and so is not corrected
    # `a` and `b` as the scorers gave them, if labels have changed the difference.
    without_labels: tuple[float, float] | None = None
    # These two are corrected for the other tests in the same comparison:
    beyond_chance: bool = False
    detectable: float | None = None  # the smallest difference that the test finds with 80% power

    @property
    def gain(self) -> float:
        """The difference, signed so that it is positive if b is better."""
        return (self.difference or 0) * (-1 if self.lower_is_better else 1)


def _change(before: float, after: float) -> float:
    return 0 if math.isclose(before, after, rel_tol=_ROUNDING) else after - before


def of_scores(
    a: Mapping[Key, float], b: Mapping[Key, float], is_share: bool, lower_is_better: bool
) -> Difference:
    """Compare a score, given each run's mean for each example. Keys keep the order of `a`."""
    keys = [key for key in a if key in b]
    if not keys:
        return Difference(0, lower_is_better=lower_is_better)
    before, after = ([side[key] for key in keys] for side in (a, b))
    changes = list(map(_change, before, after))
    higher = [key for key, change in zip(keys, changes, strict=True) if change > 0]
    lower = [key for key, change in zip(keys, changes, strict=True) if change < 0]
    mean, stderr = estimates.mean_and_stderr(changes)
    low = high = p_value = test = None
    if stderr:
        low, high = estimates.t_interval(mean, stderr, len(keys))
        p_value, test = estimates.t_test(mean / stderr, len(keys) - 1), "paired t"
    elif mean:  # Every example changed by the same amount, and a t test needs variance.
        p_value, test = estimates.mcnemar_test(len(higher), len(lower)), "sign"
    if is_share and {*before, *after} <= {0, 1}:
        p_value, test = estimates.mcnemar_test(len(higher), len(lower)), "McNemar"
        if low is None or high is None:
            # Every pair changed equally, but some fraction of unseen examples might not.
            unfollowed = estimates.wilson_interval(0, len(keys))[1]
            low, high = mean - unfollowed * (1 + mean), mean + unfollowed * (1 - mean)
        low, high = max(low, -1.0), min(high, 1.0)
    figures = estimates.mean_of(before), estimates.mean_of(after), mean, stderr, low, high
    better, worse = (lower, higher) if lower_is_better else (higher, lower)
    return Difference(len(keys), *figures, p_value, test, better, worse, lower_is_better, is_share)


def of_metrics(a: StoredMetric, b: StoredMetric, examples: int, are_paired: bool) -> Difference:
    """Compare a metric by its stored resamples, which are paired if the examples are the same."""
    lower_is_better = a.lower_is_better or b.lower_is_better
    if a.value is None or b.value is None:
        return Difference(0, a.value, b.value, lower_is_better=lower_is_better)
    change = _change(a.value, b.value)
    untested = Difference(examples, a.value, b.value, change, lower_is_better=lower_is_better)
    pairs = zip(a.resamples, b.resamples if are_paired else reversed(b.resamples), strict=False)
    changes = [None if x is None or y is None else _change(x, y) for x, y in pairs]
    if not (found := spread(changes)):
        return untested
    low, high, stderr = found
    usable = [one for one in changes if one is not None]
    on_other_side = min(sum(one <= 0 for one in usable), sum(one >= 0 for one in usable))
    p_value = min(1, 2 * (on_other_side + 1) / (len(usable) + 1))
    # Counting resamples cannot give a p-value as small as a suite's many tests need, so use the
    # normal approximation.
    if not on_other_side:
        p_value = min(p_value, estimates.normal_test(change / stderr) if stderr else 0)
    # With few examples, no resampling can be stronger evidence than a sign test.
    p_value = max(p_value, 2.0 ** (1 - min(examples, 1000)))
    test = "paired bootstrap" if are_paired else "bootstrap"
    return replace(untested, stderr=stderr, low=low, high=high, p_value=p_value, test=test)


def _detectable(diff: Difference, tests: int) -> float | None:
    if diff.stopped_early:
        return None
    size = estimates.detectable(diff.stderr, diff.n, tests) if diff.stderr and diff.n > 1 else None
    if not diff.is_share:
        return size
    size = max(size or 0, estimates.fewest_detectable(tests) / diff.n)
    return size if size <= 1 else None


def judged(differences: Mapping[K, Difference]) -> dict[K, Difference]:
    """Set `beyond_chance` and `detectable` on each difference, correcting for multiple tests."""
    p_values = {name: d.p_value for name, d in differences.items() if d.p_value is not None}
    significant, tests = estimates.beyond_chance(p_values), max(1, len(p_values))
    planned = {name for name in p_values if differences[name].is_stopping_test}
    significant |= {name for name in planned if p_values[name] <= estimates.ALPHA}
    return {
        name: replace(
            diff,
            beyond_chance=name in significant and bool(diff.gain),
            detectable=_detectable(diff, tests),
        )
        for name, diff in differences.items()
    }
