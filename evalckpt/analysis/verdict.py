"""What a comparison comes to: one plain sentence, and the reasons for which a gate fails."""

import math
from collections.abc import Mapping, Sequence

from evalckpt.analysis.differences import Difference
from evalckpt.analysis.overview import figure, points
from evalckpt.errors import BadInput
from evalckpt.text import brief

Tolerance = float | Mapping[str, float]  # for all scores, or by name, with "" for the others
Named = Sequence[tuple[str, Difference]]

_MOST_NAMED = 3


def _figures(one: Difference) -> str:
    return f"{figure(one.b, one.is_share)} against {figure(one.a, one.is_share)}"


def _listed(some: Named) -> str:
    parts = [f"{brief(name)} ({_figures(one)})" for name, one in some[:_MOST_NAMED]]
    parts += [f"{len(some) - _MOST_NAMED:,} more"] if len(some) > _MOST_NAMED else []
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def sentence(a: str, b: str, differences: Named) -> str:
    """Of the differences that are beyond chance, or else of the first."""
    measured = [(name, one) for name, one in differences if one.n]
    if not measured:
        return f"{a} and {b} have no scored example in common, so neither can be called better."
    real = [(name, one) for name, one in measured if one.beyond_chance]
    ways = {
        "better": [pair for pair in real if pair[1].gain > 0],
        "worse": [pair for pair in real if pair[1].gain < 0],
    }
    if claims := [f"{way} than {a} on {_listed(some)}" for way, some in ways.items() if some]:
        return f"{b} is {' but '.join(claims)}, and that is beyond chance."
    name, first = measured[0]
    way = "ahead of" if first.gain > 0 else "behind" if first.gain else "level with"
    others = ", nor is any other difference" if measured[1:] else ""
    if first.detectable is not None:
        sight = f"a difference of about {points(first.detectable, first.is_share)} would have shown"
    elif first.gain or first.is_share or first.n < 2:
        sight = "there is too little here to show any"
    else:
        sight = "no example differs"
    standing = f"{b} is {way} {a} on {brief(name)} ({_figures(first)})"
    chance = "but that is not beyond chance" if first.gain else "so neither is better beyond chance"
    return f"{standing}, {chance}{others if first.gain else ''}; {sight}."


def allowances(tolerance: Tolerance, names: Sequence[str]) -> dict[str, float]:
    given = dict(tolerance) if isinstance(tolerance, Mapping) else {"": tolerance}
    for name, amount in given.items():
        if name and name not in names:
            raise BadInput(f"There is no score {name!r:.60}. There are: {brief(', '.join(names))}.")
        if not (isinstance(amount, int | float) and 0 <= amount < math.inf):
            raise BadInput(f"A tolerance is a loss of 0 or more, such as 0.02, not {amount!r:.60}.")
    return {name: given.get(name, given.get("", 0)) for name in names}


def loss(name: str, one: Difference, allowed: float) -> list[str]:
    """A line, if it is worse beyond chance and by more than is allowed."""
    if not one.beyond_chance or -one.gain <= allowed or math.isclose(-one.gain, allowed):
        return []
    more = f", where {points(allowed, one.is_share)} would pass" if allowed else ""
    return [f"{brief(name)} is worse by {points(one.gain, one.is_share)} ({_figures(one)}){more}."]
