"""`Until`, the question that ends a run once it is answered."""

import math
import os
from dataclasses import dataclass
from numbers import Real
from typing import Any

from evalckpt.analysis.run import Run
from evalckpt.analysis.scale import until_option
from evalckpt.errors import BadInput
from evalckpt.fs import PathLike


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def as_range(name: str, span: Any) -> tuple[float, float]:
    is_pair = isinstance(span, tuple | list) and len(span) == 2
    if not (is_pair and all(map(_is_number, span)) and span[0] < span[1]):
        raise BadInput(f"{name} must be the lowest and the highest score, not {span!r:.60}.")
    return float(span[0]), float(span[1])


@dataclass(frozen=True, kw_only=True, eq=False)
class Until:
    """A question for `until=`. The run takes examples in a random order until it is answered.

    Args:
        against: A baseline: a `Run`, the path of a run or of one of its revisions, or an exported
            table. The run ends when it is shown to be better or worse.
        tolerance: With `against`, also end when the run is shown to be at most this much worse.
        within: End when the 95% interval of the mean reaches at most this far to either side.
        best: In a sweep, drop each run once it is beaten, and end when one is left.
        score: The score to go by. By default it is the first.
        range: The lowest and the highest possible score. A yes/no score or a `Judge` needs none.
    """

    against: Run | PathLike | None = None
    tolerance: float | None = None
    within: float | None = None
    best: bool = False
    score: str | None = None
    range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        self._check_question()
        if self.score is not None and not (isinstance(self.score, str) and self.score):
            raise BadInput(
                f"{until_option('score')} must be a score's name, not {self.score!r:.60}."
            )
        if self.range is not None:
            object.__setattr__(self, "range", as_range(until_option("range"), self.range))
        for name, value in (("tolerance", self.tolerance), ("within", self.within)):
            if value is None:
                continue
            if not _is_number(value) or value < 0 or (name == "within" and not value):
                least = "above 0" if name == "within" else "of 0 or more"
                raise BadInput(f"{until_option(name)} must be a number {least}, not {value!r:.60}.")
            object.__setattr__(self, name, float(value))
        if self.range:  # Otherwise the range is known only with the scorer.
            self._check_within_range(self.range)

    def _check_within_range(self, span: tuple[float, float]) -> None:
        low, high = span
        for name, value in (("tolerance", self.tolerance), ("within", self.within)):
            if value is not None and value >= high - low:
                raise BadInput(
                    f"{until_option(name, f'{value:g}', f'{value:g}')} is as wide as the score's "
                    f"whole range, {low:g} to {high:g}. It is in the score's units, so 3 points of "
                    f"a yes/no score are 0.03. Any other score needs {until_option('range')}."
                )

    def _check_question(self) -> None:
        against = self.against
        choices = [until_option(name) for name in ("against", "within", "best")]
        if not isinstance(self.best, bool):
            raise BadInput(f"{until_option('best')} must be True or False, not {self.best!r:.60}.")
        if self.tolerance is not None and against is None:
            raise BadInput(
                f"{until_option('tolerance')} needs a baseline: {until_option('against')}."
            )
        if (against is not None) + (self.within is not None) + self.best != 1:
            raise BadInput(f"Ask exactly one question: {', '.join(choices[:2])} or {choices[2]}.")
        is_path = isinstance(against, str | os.PathLike) and bool(os.fspath(against))
        if not (against is None or isinstance(against, Run) or is_path):
            raise BadInput(
                f"{until_option('against')} must be a Run or a path, not {against!r:.60}."
            )


def as_until(name: str, value: Any) -> Until:
    if not isinstance(value, Until):
        raise BadInput(
            f"{name} must be an evalckpt.Until, such as Until(within=0.03), not {value!r:.60}."
        )
    return value
