"""`Decision`: what a run that was given `until` has found out."""

import math
from dataclasses import dataclass, field, fields

from evalckpt.records.schema import StoredDecision
from evalckpt.text import amount, brief, count, duration


@dataclass(frozen=True)
class Decision:
    """The answer to the question that `until` asked. `str` gives it as one sentence.

    Two decisions are equal if they differ only in what was in flight when they were made.
    """

    outcome: str  # "better", "worse", "no worse", "precise", "best" or "beaten"
    score: str
    n: int  # how many examples the decision rests on
    total: int  # how many it could have taken
    calls: int = field(default=0, compare=False)  # calls of the task, with those in flight
    range: tuple[float, float] = (0.0, 1.0)
    tolerance: float | None = None
    against: str | None = None  # the baseline, or the run that beat this one
    within: float | None = None
    mean: float | None = None  # of the `n` examples, if the question was `within`
    failures: int = 0  # results with no score among the `n`, which counted as the worst score
    rivals: tuple[str, ...] = ()  # the runs among which this one is the best
    rival_failures: int = 0  # the `failures` of those runs
    earlier_outputs: int = 0  # outputs among the `n` that were kept from earlier settings
    calls_saved: int = field(default=0, compare=False)
    usd_saved: float | None = field(default=None, compare=False)  # an estimate, like the next
    seconds_saved: float | None = field(default=None, compare=False)  # of the task's calls

    def __str__(self) -> str:
        sentence = f"{self._finding()}, decided after {self.n:,} of {count(self.total, 'example')}"
        if self.calls_saved:
            costs = [amount(self.usd_saved, "usd")] if self.usd_saved else []
            if self.seconds_saved and self.seconds_saved >= 1:
                costs.append(f"{duration(self.seconds_saved)} of call time")
            sentence += f", which saved {self.calls_saved:,} of "
            sentence += count(self.calls + self.calls_saved, "call")
            sentence += f" (about {' and '.join(costs)})" if costs else ""
        repeats = (self.calls + self.calls_saved) // (self.total or 1)
        if (unused := self.calls - self.n * repeats) > 0:
            sentence += f"; it also keeps {count(unused, 'result')} that the decision did not use, "
            sentence += "such as calls in flight"
        if self.failures:
            sentence += f"; {count(self.failures, 'failed or unscored result')} counted as the "
            sentence += "worst score"
        if self.rival_failures:
            sentence += (
                f"; its rivals had {count(self.rival_failures, 'failed or unscored result')}"
            )
            sentence += ", which counted against them"
        if self.earlier_outputs:
            sentence += f"; it rests on {count(self.earlier_outputs, 'output')} kept from earlier "
            sentence += "settings, which the present code and config did not make"
        return f"{sentence}."

    def _finding(self) -> str:
        score, other = repr(self.score), self.against
        if self.outcome == "precise":
            # The mean is given to one more decimal place than the first digit of `within`.
            places = max(0, 1 - math.floor(math.log10(self.within or 1)))
            mean = f"{self.mean:,.{places}f}"
            return f"The mean of {score} is known to within {self.within:g}, at {mean}"
        if self.outcome == "no worse":
            return f"On {score}, this run is no worse than {other}, within {self.tolerance:g}"
        if self.outcome == "best":
            rivals = brief(", ".join(self.rivals), 600)
            return f"On {score}, this run is the best, ahead of {rivals}"
        if self.outcome == "beaten":
            return f"On {score}, this run is beaten" + (f" by {other}" if other else "")
        return f"On {score}, this run is {self.outcome} than {other}"


def decision_from(stored: StoredDecision) -> Decision:
    return Decision(**{one.name: getattr(stored, one.name) for one in fields(Decision)})
