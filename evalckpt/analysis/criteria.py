"""The criteria by which `until` stops one run. Each is given the examples in the sample order.

An example is one observation: the mean of its repeats, as `Scale` gives them. A result with no
score counts as the worst score, so it never makes this run look better.
"""

import math
from collections.abc import Sequence

from evalckpt.analysis.estimates import wilson_reach
from evalckpt.analysis.scale import mean_with
from evalckpt.analysis.sequential import DECISIVE, BettingTest


class Criterion:
    """Takes examples until `outcome` is set."""

    def __init__(self) -> None:
        self.outcome: str | None = None
        self.n = 0
        self.failures = 0

    def _take(self, values: Sequence[float | None]) -> float:
        self.n += 1
        self.failures += sum(value is None for value in values)
        return mean_with(values, 0)


class PairedCriterion(Criterion):
    """Tests whether a run is better or worse than a baseline, or no worse by a scaled tolerance."""

    def __init__(self, tolerance: float | None = None) -> None:
        super().__init__()
        self._better, self._worse = BettingTest(), BettingTest()
        self._no_worse = None if tolerance is None else BettingTest(-tolerance)

    def add(self, values: Sequence[float | None], baseline: Sequence[float | None]) -> None:
        """Take one example's repeats in both runs. A baseline's give-up must be given as 0."""
        if all(value is None for value in (*values, *baseline)):
            return
        own = self._take(values)
        gain = own - mean_with(baseline, 1)
        self._better.add(gain)
        self._worse.add(mean_with(baseline, 0) - own)
        if self._no_worse:
            self._no_worse.add(gain)
        tests = {"better": self._better, "worse": self._worse, "no worse": self._no_worse}
        decided = (name for name, test in tests.items() if test and test.evidence >= DECISIVE)
        self.outcome = self.outcome or next(decided, None)


class PrecisionCriterion(Criterion):
    """Ends when the 95% interval of the mean reaches at most `within`, scaled, to either side."""

    def __init__(self, within: float) -> None:
        super().__init__()
        self.mean, self.reach = 0.0, math.inf
        self._within = within
        self._sum = self._squares = 0.0

    def add(self, values: Sequence[float | None]) -> None:
        value = self._take(values)
        self._sum, self._squares = self._sum + value, self._squares + value * value
        self.mean = self._sum / self.n
        variance = max(0.0, self._squares / self.n - self.mean**2)
        self.reach = wilson_reach(self.mean, variance, self.n)
        if self.reach <= self._within:
            self.outcome = "precise"
