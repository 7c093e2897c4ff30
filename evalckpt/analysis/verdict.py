"""Puts a comparison into words: a one-sentence verdict, and the reasons why a gate fails."""

import math
from collections.abc import Mapping, Sequence

from evalckpt.analysis.differences import Difference
from evalckpt.analysis.overview import figure, points
from evalckpt.errors import BadInput
from evalckpt.text import brief

Tolerance = float | Mapping[str, float]  # for all scores, or by name with "" as the default
NamedDifferences = Sequence[tuple[str, Difference]]

_MAX_NAMED = 3


def _figures(diff: Difference) -> str:
    return f"{figure(diff.b, diff.is_share)} against {figure(diff.a, diff.is_share)}"


def _listed(differences: NamedDifferences) -> str:
    parts = [f"{brief(name)} ({_figures(diff)})" for name, diff in differences[:_MAX_NAMED]]
    parts += [f"{len(differences) - _MAX_NAMED:,} more"] if len(differences) > _MAX_NAMED else []
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def verdict_sentence(a: str, b: str, differences: NamedDifferences) -> str:
    """Say which run is better. Scores from different scorers are left out of the verdict."""
    measured = [(name, diff) for name, diff in differences if diff.n and not diff.rescored]
    rescored = [(name, diff) for name, diff in differences if diff.n and diff.rescored]
    if not (measured or rescored):
        return f"{a} and {b} have no scored example in common, so neither can be called better."
    if not rescored:
        return _judgement(a, b, measured)
    if not measured:
        return (
            f"{b} and {a} were scored by different scorers on {_listed(rescored)}, so neither can "
            "be called better."
        )
    judgement = _judgement(a, b, measured).removesuffix(".")
    return f"{judgement}; that leaves out {_listed(rescored)}, where the scorers differ."


def _judgement(a: str, b: str, measured: NamedDifferences) -> str:
    """Describe the differences that are beyond chance or, if there are none, the first one."""
    significant = [(name, diff) for name, diff in measured if diff.beyond_chance]
    ways = {
        "better": [pair for pair in significant if pair[1].gain > 0],
        "worse": [pair for pair in significant if pair[1].gain < 0],
    }
    if claims := [
        f"{way} than {a} on {_listed(differences)}"
        for way, differences in ways.items()
        if differences
    ]:
        return f"{b} is {' but '.join(claims)}, and that is beyond chance."
    name, first = measured[0]
    way = "ahead of" if first.gain > 0 else "behind" if first.gain else "level with"
    others = ", nor is any other difference" if measured[1:] else ""
    if first.detectable is not None:
        sensitivity = (
            f"a difference of about {points(first.detectable, first.is_share)} would have shown"
        )
    elif first.gain or first.is_share or first.n < 2:
        sensitivity = "there are too few examples to detect a difference"
    else:
        sensitivity = "no example differs"
    position = f"{b} is {way} {a} on {brief(name)} ({_figures(first)})"
    chance = "but that is not beyond chance" if first.gain else "so neither is better beyond chance"
    return f"{position}, {chance}{others if first.gain else ''}; {sensitivity}."


def tolerance_by_name(tolerance: Tolerance, names: Sequence[str]) -> dict[str, float]:
    """Check a tolerance, and return the loss that is allowed for each of the names."""
    given = dict(tolerance) if isinstance(tolerance, Mapping) else {"": tolerance}
    for name, amount in given.items():
        if name and name not in names:
            raise BadInput(f"There is no score {name!r:.60}. There are: {brief(', '.join(names))}.")
        if not (isinstance(amount, int | float) and 0 <= amount < math.inf):
            raise BadInput(f"A tolerance is a loss of 0 or more, such as 0.02, not {amount!r:.60}.")
    return {name: given.get(name, given.get("", 0)) for name in names}


def regression(name: str, diff: Difference, allowed: float) -> list[str]:
    """One line if the score is worse beyond chance and by more than is allowed, or else none."""
    if not diff.beyond_chance or -diff.gain <= allowed or math.isclose(-diff.gain, allowed):
        return []
    more = f", where {points(allowed, diff.is_share)} would pass" if allowed else ""
    more += ", but the scorers differ" if diff.rescored else ""
    return [
        f"{brief(name)} is worse by {points(diff.gain, diff.is_share)} ({_figures(diff)}){more}."
    ]
