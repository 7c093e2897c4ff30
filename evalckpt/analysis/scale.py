"""Turns results into the numbers that `until` tests, where 0 is the worst score and 1 the best."""

from collections.abc import Callable, Sequence

from evalckpt.analysis.estimates import mean_of
from evalckpt.analysis.history import is_score_of
from evalckpt.errors import BadInput
from evalckpt.records.schema import Key
from evalckpt.store.read.decisions import SlotResult
from evalckpt.text import ON_COMMAND_LINE

_MOST_WITHOUT_THE_SCORE = 20  # If this many outputs lack the score, its name must be misspelt.


def until_option(name: str, in_python: str = "", as_flag: str = "") -> str:
    """Spell a setting of `Until` as the reader would type it."""
    if ON_COMMAND_LINE.get():
        return f"--until-{name} {as_flag}".strip()
    return f"Until({name}={in_python})"


class Scale:
    """Turns results into numbers from 0 (worst) to 1 (best).

    If `score` names a scorer that returns a dict, `score` is replaced by the dict's first member.
    """

    def __init__(
        self, score: str, span: tuple[float, float] | None, is_lower_better: Callable[[str], bool]
    ) -> None:
        self.score = score
        self.range = span or (0.0, 1.0)
        self.width = self.range[1] - self.range[0]
        self._is_yes_or_no = span is None
        self._is_lower_better = is_lower_better
        self._has_seen_score = False
        self._lacking = 0
        self._other_names: list[str] = []

    def value(self, key: Key, result: SlotResult, run: str = "This run") -> float | None:
        """Return a result's scaled score, or `None` if it has none."""
        if not self._has_seen_score:
            self._find_score(list(result.scores))
        value = result.scores.get(self.score)
        if value is None or value != value:
            return None
        low, high = self.range
        if not (value in (0, 1) if self._is_yes_or_no else low <= value <= high):
            problem = (
                "is neither 0 nor 1" if self._is_yes_or_no else f"is not in {low:g} to {high:g}"
            )
            raise BadInput(
                f"{run} has {value!r} for {self.score!r} in the example {key!r:.60}, which "
                f"{problem}. Give the lowest and the highest score that are possible: "
                f"{until_option('range', '(low, high)', 'LOW HIGH')}. No finished work is lost."
            )
        scaled = (value - low) / self.width
        return 1 - scaled if self._is_lower_better(self.score) else scaled

    def unscaled(self, scaled: float) -> float:
        """Return a scaled value in the score's own units."""
        share = 1 - scaled if self._is_lower_better(self.score) else scaled
        return self.range[0] + share * self.width

    def values(self, key: Key, results: Sequence[SlotResult]) -> list[float | None]:
        return [self.value(key, result) for result in results]

    def baseline_values(
        self, key: Key, results: Sequence[SlotResult], run: str = "The baseline"
    ) -> list[float | None]:
        """Like `values`, but a give-up is the worst score, and not a missing one."""
        return [0.0 if one.status == "gave up" else self.value(key, one, run) for one in results]

    def scaled_tolerance(self, tolerance: float | None) -> float | None:
        return None if tolerance is None else tolerance / self.width

    def expect_score(self) -> None:
        """Take `score` as the exact name of a score, however many results lack it."""
        self._has_seen_score = True

    def _find_score(self, names: list[str]) -> None:
        if found := [name for name in names if is_score_of(name, [self.score])]:
            self.score = self.score if self.score in found else found[0]
            self._has_seen_score = True
        elif any(name.partition(".")[0] == self.score.partition(".")[0] for name in names):
            self._lacking, self._other_names = self._lacking + 1, names
            if self._lacking >= _MOST_WITHOUT_THE_SCORE:
                self.check_name()

    def check_name(self) -> None:
        """Raise if the scorer has given other scores, but never this one."""
        if self._lacking and not self._has_seen_score:
            raise BadInput(
                f"No result has the score {self.score!r}. Name one of "
                f"{', '.join(self._other_names):.200} in {until_option('score')}."
            )


def mean_with(values: Sequence[float | None], missing: float) -> float:
    """Return the mean of an example's repeats, where a repeat with no score counts as `missing`."""
    return mean_of([missing if value is None else value for value in values])
