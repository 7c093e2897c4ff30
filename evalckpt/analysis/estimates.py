"""Means, 95% intervals and significance tests, written out so that a summary needs no scipy."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

K = TypeVar("K")

ALPHA = 0.05

_Z = 1.959963984540054  # the normal distribution's 97.5% quantile
_BLOCK = 1 << 16  # `math.dist` makes three copies of the values that it is given.
_MAX_FRACTION_STEPS = 10_000
_SERIES_DEGREES = 200  # Above this, the series for the t quantile is accurate to 1e-10.


def mean_of(values: Sequence[float]) -> float:
    """The mean, which does not depend on the order of the values."""
    try:
        return math.fsum(values) / len(values)
    except OverflowError:
        return math.fsum(value / len(values) for value in values)


def mean_and_stderr(values: Sequence[float]) -> tuple[float, float | None]:
    n, mean = len(values), mean_of(values)
    if n < 2:
        return mean, None
    blocks = (values[start : start + _BLOCK] for start in range(0, n, _BLOCK))
    distance = math.hypot(*(math.dist(block, [mean] * len(block)) for block in blocks))
    return mean, distance / math.sqrt(n * (n - 1))


def rate_and_stderr(yes: int, n: int) -> tuple[float, float | None]:
    """What `mean_and_stderr` gives for `n` values, of which `yes` are 1 and the others are 0."""
    return yes / n, math.sqrt(yes * (n - yes) / (n - 1)) / n if n > 1 else None


def wilson_interval(rate: float, n: float) -> tuple[float, float]:
    """Wilson's 95% interval. Unlike mean ± 1.96 standard errors, it has a width at 0% and 100%."""
    pull = _Z * _Z / n
    centre = (rate + pull / 2) / (1 + pull)
    half = _Z * math.sqrt(rate * (1 - rate) / n + pull / (4 * n)) / (1 + pull)
    return 0.0 if rate == 0 else centre - half, 1.0 if rate == 1 else centre + half


def _beta_fraction(a: float, b: float, x: float) -> float:
    """The continued fraction of the incomplete beta function, by Lentz's method."""
    upper, lower, value = 1.0, 0.0, 1.0
    for step in range(1, _MAX_FRACTION_STEPS):
        m, is_odd = divmod(step, 2)
        factor = -(a + m) * (a + b + m) if is_odd else m * (b - m)
        term = factor * x / ((a + step - 1) * (a + step))
        upper, lower = 1 + term / upper or 1e-300, 1 / (1 + term * lower or 1e-300)
        value *= upper * lower
        if is_odd and abs(upper * lower - 1) < 1e-15:
            break
    return 1 / value


def wilson_reach(mean: float, variance: float, n: int) -> float:
    """The distance from a mean of values from 0 to 1 to the farther end of Wilson's interval."""
    pull = _Z * _Z / n
    return (abs(mean - 0.5) * pull + _Z * math.sqrt(variance / n + pull / (4 * n))) / (1 + pull)


def t_test(t: float, degrees: float) -> float:
    """The two-sided p-value of Student's t. The degrees of freedom need not be whole."""
    ratio, half = t * t / degrees, degrees / 2
    if ratio in (0, math.inf):
        return 0.0 if ratio else 1.0
    x, rest = 1 / (1 + ratio), ratio / (1 + ratio)
    log_beta = math.lgamma(half) + math.lgamma(0.5) - math.lgamma(half + 0.5)
    factor = math.exp(math.log(rest) / 2 - half * math.log1p(ratio) - log_beta)
    if x < (half + 1) / (half + 2.5):  # Each form converges quickly on its own side.
        return factor * _beta_fraction(half, 0.5, x) / half
    return 1 - 2 * factor * _beta_fraction(0.5, half, rest)


def t_interval(mean: float, stderr: float, n: int) -> tuple[float, float]:
    half = _t_quantile(n - 1) * stderr
    return mean - half, mean + half


def _t_quantile(degrees: int) -> float:
    if degrees > _SERIES_DEGREES:
        terms = [
            (_Z**3 + _Z) / 4,
            (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
            (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
        ]
        return _Z + math.fsum(term / degrees**power for power, term in enumerate(terms, 1))
    low, high = _Z, 13.0
    for _ in range(45):
        middle = (low + high) / 2
        low, high = (middle, high) if t_test(middle, degrees) > 0.05 else (low, middle)
    return low


def mcnemar_test(better: int, worse: int) -> float:
    """The exact two-sided p-value: could a fair coin have split the changed examples this way?"""
    n = better + worse
    whole = math.lgamma(n + 1) - n * math.log(2)
    tail = math.fsum(
        math.exp(whole - math.lgamma(k + 1) - math.lgamma(n - k + 1))
        for k in range(min(better, worse) + 1)
    )
    return min(1.0, 2 * tail)


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a correct one."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def clustered_stderr(clusters: Sequence[Sequence[float]]) -> float | None:
    """The standard error of the overall mean, when values in a cluster may be correlated."""
    if len(clusters) < 2:
        return None
    mean = mean_of([value for cluster in clusters for value in cluster])
    spread = math.hypot(*(math.fsum(value - mean for value in cluster) for cluster in clusters))
    return spread * math.sqrt(len(clusters) / (len(clusters) - 1)) / sum(map(len, clusters))


def few_clusters_factor(clusters: int) -> float:
    """The factor that shrinks the effective sample size for few clusters (Korn and Graubard)."""
    return (_Z / _t_quantile(clusters - 1)) ** 2


def normal_test(z: float) -> float:
    return math.erfc(abs(z) / math.sqrt(2))


def welch_test(total: float, parts: Sequence[tuple[float, int]]) -> float:
    """Welch's p-value for a sum of independent means. `parts` has each one's stderr and size."""
    stderr = math.hypot(*(error for error, _ in parts))
    degrees = 1 / math.fsum((error / stderr) ** 4 / (n - 1) for error, n in parts if error)
    return t_test(total / stderr, degrees)


def beyond_chance(p_values: Mapping[K, float]) -> set[K]:
    """The tests that are significant by Holm's method, at a family-wise error rate of 5%."""
    found: set[K] = set()
    for name in sorted(p_values, key=p_values.__getitem__):
        if p_values[name] * (len(p_values) - len(found)) >= ALPHA:
            break
        found.add(name)
    return found


def detectable(stderr: float, n: int, tests: int) -> float:
    """The true difference that is found with 80% power, if it is one of `tests` tests."""
    from statistics import NormalDist

    z_of = NormalDist().inv_cdf
    return (z_of(1 - ALPHA / 2 / tests) + z_of(0.8)) * stderr * _t_quantile(n - 1) / _Z


def fewest_detectable(tests: int) -> float:
    """How many examples must be expected to change, all in one direction, for 80% power."""
    needed = math.floor(math.log2(2 * tests / ALPHA)) + 1
    return needed + 0.84 * math.sqrt(needed)


def quantile(ordered: Sequence[float], share: float) -> float:
    """A quantile of sorted values, by linear interpolation."""
    below, rest = divmod(share * (len(ordered) - 1), 1)
    low, high = ordered[int(below)], ordered[int(below) + bool(rest)]
    return low if low == high else low * (1 - rest) + high * rest
