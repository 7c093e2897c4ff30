"""The majority vote over an example's repeats, which is known as maj@k."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache
from math import comb

# A repeat votes with one of these or, if its answer is wrong, with that answer's hash (>= 0).
RIGHT, NO_VOTE = -1.0, -2.0
_MOST_POOLED = 32  # Averaging over every choice among more repeats than this would be slow.


def majority_at_k(votes: Sequence[float], k: int) -> float:
    """Return the chance that the right answer wins among k of the votes, drawn without replacement.

    A tie counts as the share of the tied answers that is right. With no vote at all, nothing wins.
    """
    pool = votes[: max(k, _MOST_POOLED)]
    right = pool.count(RIGHT)
    if right in (0, len(pool)):
        return float(right > 0)
    counts = Counter(pool)
    wrong = sorted(n for vote, n in counts.items() if vote not in (RIGHT, NO_VOTE))
    return _chance_of_winning(len(pool), right, tuple(wrong), k)


@lru_cache(maxsize=1 << 14)
def _chance_of_winning(size: int, right: int, wrong: tuple[int, ...], k: int) -> float:
    """`wrong` has each wrong answer's count of votes. The rest of `size` are without an answer."""
    wins = 0.0
    for drawn in range(max(1, k - (size - right)), min(right, k) + 1):  # of the right votes
        rivals = [count for count in wrong if count >= drawn]
        other_votes = size - right - sum(rivals)
        # Count the draws in which no rival beats the right answer, by (votes drawn, rivals tied).
        ways = {(0, 0): 1}
        for count in rivals:
            before, ways = ways, defaultdict(int)
            for (used, ties), number in before.items():
                for more in range(max(0, count - (size - k)), min(drawn, k - drawn - used) + 1):
                    ways[used + more, ties + (more == drawn)] += number * comb(count, more)
        for (used, ties), number in ways.items():
            draws = comb(right, drawn) * number * comb(other_votes, k - drawn - used)
            wins += draws / (comb(size, k) * (ties + 1))
    return min(round(wins, 14), 1.0)  # A sure win must be exactly 1.
