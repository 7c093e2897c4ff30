"""Finds the best of several runs by dropping each one as soon as another has beaten it.

The runs advance in step through the sample order. Each ordered pair has a betting test, which is
decided when its evidence reaches `runs / ALPHA`. The best run has `runs - 1` rivals, so the chance
that any of them ever beats it is below `ALPHA`. If all runs are equally good, the chance that all
but one are beaten is at most `ALPHA` too.
"""

import math
from collections.abc import Iterable, Mapping
from itertools import permutations
from typing import NamedTuple

from evalckpt.analysis.estimates import ALPHA
from evalckpt.analysis.sequential import BettingTest


class Defeat(NamedTuple):
    n: int  # how many examples had been taken
    by: str  # the run with the most evidence of being better


class Elimination:
    """Takes the scores of one example at a time. The order of `runs` makes no difference."""

    def __init__(self, runs: Iterable[str]) -> None:
        self.remaining = sorted(runs)
        self.beaten: dict[str, Defeat] = {}
        self.n = 0  # how many examples have been taken
        self._decisive = len(self.remaining) / ALPHA
        self._tests = {pair: BettingTest() for pair in permutations(self.remaining, 2)}

    @property
    def best(self) -> str | None:
        """The only run that is left, once all others are beaten."""
        return self.remaining[0] if self.beaten and len(self.remaining) == 1 else None

    def examples_to_next_defeat(self) -> float:
        """Estimate how many more examples it takes to drop a run, from the evidence so far."""
        most = max(test.evidence for test in self._tests.values())
        return self.n * (math.log(self._decisive, most) - 1) if most > 1 else math.inf

    def add(self, scores: Mapping[str, float]) -> None:
        """Take the next example's score in each remaining run, from 0 (worst) to 1 (best)."""
        self.n += 1
        wins = []
        for (winner, loser), test in self._tests.items():
            test.add(scores[winner] - scores[loser])
            if test.evidence >= self._decisive:
                wins.append((-test.evidence, winner, loser))
        if not wins:
            return
        # Runs might beat each other in a circle, so ignore a win by a run that was just dropped.
        for _, winner, loser in sorted(wins):
            if winner not in self.beaten and loser not in self.beaten:
                self.beaten[loser] = Defeat(self.n, winner)
                self.remaining.remove(loser)
        self._tests = {pair: self._tests[pair] for pair in permutations(self.remaining, 2)}
