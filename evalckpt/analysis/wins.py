"""The wins, ties and losses of a run whose judge compares it with a baseline."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from evalckpt.analysis.estimates import ALPHA, mcnemar_test
from evalckpt.analysis.summary import Fields, collect_from
from evalckpt.records.schema import Key
from evalckpt.store.index.table import Rows
from evalckpt.store.read.view import View
from evalckpt.text import brief, count

WIN, TIE, LOSS = 1.0, 0.5, 0.0


@dataclass(frozen=True)
class Wins(Fields):
    """How a run has fared against a baseline. Each example counts once, whatever its repeats."""

    against: str
    wins: int
    ties: int
    losses: int
    p_value: float  # of the two-sided sign test of wins against losses
    compared: int  # how many outputs have a verdict
    order_decided: int  # how many of those are ties because the verdict changed with the order
    failed: int  # how many results count as losses because the task failed or gave up

    def __str__(self) -> str:
        if self.p_value >= ALPHA:
            finding = "That could be chance"
        else:
            finding = f"This run is {'better' if self.wins > self.losses else 'worse'}"
        losses = "1 loss" if self.losses == 1 else f"{self.losses:,} losses"
        p_value = "p < 0.0001" if self.p_value < 1e-4 else f"p = {self.p_value:.2g}"
        failed = f" The losses include {count(self.failed, 'failure')} of the task."
        return (
            f"{count(self.wins, 'win')}, {count(self.ties, 'tie')} and {losses} against "
            f"{brief(self.against, 200)}. {finding} (sign test, {p_value}). "
            f"In {self.order_decided:,} of {count(self.compared, 'comparison')} the verdict "
            "changed when the outputs were swapped, which counts as a tie."
            + (failed if self.failed else "")
        )


def wins_by_scorer(view: View, result_table: Rows, key_of: Callable[[int], Key]) -> dict[str, Wins]:
    """Return the figures of each scorer that has a baseline. `key_of` gives a row's example."""
    samples = collect_from(view, result_table, key_of, None)
    order_decided, found = result_table.count_by_scorer("order_decided"), {}
    for name, against in view.header.baselines.items():
        scores = samples[name]
        signs = Counter((mean > TIE) - (mean < TIE) for mean in scores.means().values())
        found[name] = Wins(
            against,
            signs[1],
            signs[0],
            signs[-1],
            mcnemar_test(signs[1], signs[-1]),  # McNemar's exact test is the sign test.
            scores.scored,
            order_decided.get(name, 0),
            scores.size - scores.scored,
        )
    return found
