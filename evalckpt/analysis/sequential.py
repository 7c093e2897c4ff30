"""A paired test that stays valid however often it is looked at, and the interval that it implies.

It is the betting test of Waudby-Smith and Ramdas (2024). Its *evidence* is the wealth of gamblers
who bet on each difference. If the bets are fair, the chance that this wealth ever reaches 1/p is at
most p. That holds only if the differences are given in the order in which they were drawn, and not
in the order in which they finished. All differences must be scaled to lie between -1 and 1.
"""

from collections.abc import Sequence

from evalckpt.analysis.estimates import ALPHA

_BETS = (0.05, 0.1, 0.2, 0.35, 0.55, 0.8)  # the share of its wealth that each gambler bets
_MOST_WEALTH = 1e300  # Floats overflow soon after this.

# The evidence that decides one side of a two-sided test.
DECISIVE = 2 / ALPHA


class BettingTest:
    """Gathers evidence that the true mean of the differences is above `bound`."""

    def __init__(self, bound: float = 0.0) -> None:
        self.evidence = 1.0  # the most that there has been so far
        self._bound = bound
        self._scale = max(1.0, 1 + bound)  # so that no bet can lose more than its stake
        self._wealth = [1.0] * len(_BETS)

    def add(self, difference: float) -> None:
        if gain := (difference - self._bound) / self._scale:
            self._wealth = [
                min(_MOST_WEALTH, wealth * (1 + bet * gain))
                for wealth, bet in zip(self._wealth, _BETS, strict=True)
            ]
            self.evidence = max(self.evidence, sum(self._wealth) / len(_BETS))


def evidence_above(bound: float, differences: Sequence[float]) -> float:
    test = BettingTest(bound)
    for difference in differences:
        test.add(difference)
    return test.evidence


def p_value_of_gain(differences: Sequence[float]) -> float:
    """The two-sided p-value for the claim that the true mean is above 0."""
    return min(1.0, 2 / evidence_above(0, differences))


def _lower_bound(differences: Sequence[float]) -> float:
    """The highest bound that the true mean has been shown to exceed, or -1."""
    low, high = -1.0, 1.0
    for _ in range(20):
        middle = (low + high) / 2
        is_exceeded = evidence_above(middle, differences) >= DECISIVE
        low, high = (middle, high) if is_exceeded else (low, middle)
    return low


def confidence_sequence(least: Sequence[float], most: Sequence[float]) -> tuple[float, float]:
    """A 95% interval for the true mean, which holds wherever the examples were stopped.

    `least` and `most` have the lowest and the highest value that each difference may have.
    """
    return _lower_bound(least), -_lower_bound([-difference for difference in most])
