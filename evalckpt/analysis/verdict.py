"""Puts a comparison into words, as a verdict of one sentence."""

from collections.abc import Sequence

from evalckpt.analysis.differences import Difference
from evalckpt.analysis.overview import figure, interval, points
from evalckpt.text import brief

NamedDifferences = Sequence[tuple[str, Difference]]

_MAX_NAMED = 3


def figures(diff: Difference) -> str:
    def against(a: float | None, b: float | None) -> str:
        return f"{figure(b, diff.is_share)} against {figure(a, diff.is_share)}"

    if diff.without_labels:
        return f"{against(diff.a, diff.b)} with labels, but {against(*diff.without_labels)} without"
    return against(diff.a, diff.b)


def first_few(names: Sequence[str]) -> str:
    """List names for a sentence, such as "a, b, c and 2 more"."""
    parts = list(names[:_MAX_NAMED])
    parts += [f"{len(names) - _MAX_NAMED:,} more"] if len(names) > _MAX_NAMED else []
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def _listed(differences: NamedDifferences) -> str:
    return first_few([f"{brief(name)} ({figures(diff)})" for name, diff in differences])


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
    judgement = _judgement(a, b, measured)
    return f"The scorers differ on {_listed(rescored)}; leaving that out, {judgement}"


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
    name, first = min(measured, key=lambda pair: not pair[1].is_stopping_test)
    way = "ahead of" if first.gain > 0 else "behind" if first.gain else "level with"
    others = ", nor is any other difference" if measured[1:] else ""
    if first.stopped_early and first.test is None:
        return f"{b} is {way} {a} on {brief(name)} ({figures(first)}), which was not tested."
    if first.stopped_early:
        span = interval(first.low, first.high, "+")
        sensitivity = f"the sequential test puts the difference at {span}"
    elif first.detectable is not None:
        sensitivity = (
            f"a difference of about {points(first.detectable, first.is_share)} would have shown"
        )
    elif first.gain or first.is_share or first.n < 2:
        sensitivity = "there are too few examples to detect a difference"
    else:
        sensitivity = "no example differs"
    position = f"{b} is {way} {a} on {brief(name)} ({figures(first)})"
    chance = "but that is not beyond chance" if first.gain else "so neither is better beyond chance"
    return f"{position}, {chance}{others if first.gain else ''}; {sensitivity}."
