"""The statistics of labels: Cohen's kappa, and a judge's mean corrected by people's labels."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from evalckpt.analysis.estimates import mean_of, t_interval
from evalckpt.analysis.summary import Fields

FEWEST_LABELS = 10

_MAX_P_VALUE = 1e-4
_NEARLY_ALL = 0.9


@dataclass(frozen=True)
class Corrected(Fields):
    """An estimate of the mean that a score would have if people labelled every result."""

    mean: float
    stderr: float | None  # None with fewer than two examples
    n: int  # how many labelled examples the estimate rests on
    low: float | None  # with `high`, the 95% confidence interval
    high: float | None


def cohens_kappa(pairs: Sequence[tuple[float, float]]) -> float | None:
    """Unweighted kappa. It is undefined if both sides only ever give one and the same value."""
    n, agreed = len(pairs), sum(a == b for a, b in pairs)
    first, second = Counter(a for a, _ in pairs), Counter(b for _, b in pairs)
    by_chance = sum(times * second[value] for value, times in first.items())
    return (agreed * n - by_chance) / (n * n - by_chance) if by_chance < n * n else None


def is_random_sample(in_order: int, labelled: int, examples: int) -> bool:
    """Whether labels on the first `in_order` examples of the sample order were given in that order.

    Someone who labels many chosen examples may cover the first few by chance. That chance must be
    very small, unless nearly all examples are covered, when the choice cannot matter much.
    """
    if in_order < FEWEST_LABELS:
        return False
    log_chance = _log_permutations(labelled, in_order) - _log_permutations(examples, in_order)
    return log_chance <= math.log(_MAX_P_VALUE) or in_order >= _NEARLY_ALL * examples


def _log_permutations(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(n - k + 1)


def _squares(values: Sequence[float], centre: float) -> float:
    return math.fsum((value - centre) ** 2 for value in values)


def corrected_mean(
    pairs: Sequence[tuple[float, float]],
    judged_mean: float,
    examples: int,
    span: tuple[float, float] = (0, 1),
    known: Sequence[float] = (),
) -> Corrected:
    """Prediction-powered inference, with the judge's weight tuned (PPI++, Angelopoulos et al.).

    `pairs` has the label and the judge's value for a random sample of `examples` examples, on all
    of which the judge's mean is `judged_mean`. `span` has the lowest and the highest score. `known`
    has the scores of further examples, which count in the mean and need no correction.
    """
    (least, most), n, total = span, len(pairs), examples + len(known)
    # Working in units of the span keeps the squares of very large scores finite.
    unit = most - least or abs(most) or 1
    labels, judged = ([(pair[side] - least) / unit for pair in pairs] for side in (0, 1))
    others = [(value - least) / unit for value in known]
    label_mean, sample_mean = mean_of(labels), mean_of(judged)
    scaled = list(zip(labels, judged, strict=True))
    products = math.fsum((y - label_mean) * (f - sample_mean) for y, f in scaled)
    weight = min(max(products / _squares(judged, sample_mean), 0), 1) if len(set(judged)) > 1 else 0
    residuals = [y - weight * f for y, f in scaled]
    estimated_mean = mean_of(residuals) + weight * (judged_mean - least) / unit
    mean = (estimated_mean * examples + math.fsum(others)) / total

    # A few labels may all agree with a judge that is sometimes wrong. Adding 1, the square of the
    # largest possible error, keeps the interval from shrinking to nothing. With at least 2, the
    # interval reaches 3/n when no error was seen, as the rule of three asks.
    degrees = n - 1 - bool(weight)
    residual_variance = max(_squares(residuals, mean_of(residuals)) + 1, 2) / degrees
    label_variance = (_squares(labels, label_mean) + 1) / (n - 1) + (estimated_mean - mean) ** 2
    # As in any summary, the examples are themselves a sample, which is the first term.
    variance = (label_variance * examples + _squares(others, mean)) / total**2
    variance += (examples / total) ** 2 * (1 / n - 1 / examples) * residual_variance

    estimate, stderr = least + mean * unit, math.sqrt(variance) * unit
    if least == most:  # One value tells nothing of where the scale ends.
        return Corrected(estimate, stderr, n, *t_interval(estimate, stderr, degrees + 1))
    estimate = min(max(estimate, least), most)
    low, high = t_interval(estimate, stderr, degrees + 1)
    return Corrected(estimate, stderr, n, float(max(low, least)), float(min(high, most)))
