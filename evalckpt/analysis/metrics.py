"""Metrics: values over a whole run, such as macro-F1, with intervals from a seeded bootstrap."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from random import Random
from typing import Any

from evalckpt.analysis import estimates
from evalckpt.analysis.summary import Fields
from evalckpt.errors import BadInput
from evalckpt.records.schema import Key, OutputEntry, ResultEntry, StoredMetric
from evalckpt.store.read.metrics import key_order
from evalckpt.store.read.result import Result
from evalckpt.store.read.view import View
from evalckpt.store.values import as_verdict
from evalckpt.text import encodable

MetricFunction = Callable[[list[Result]], Any]
Resamples = list[float | None]

_MAX_RESAMPLES, _MIN_RESAMPLES = 1000, 200
_MAX_DRAWS = 2_000_000  # A larger run gets fewer resamples, down to the minimum.
_MIN_USABLE = 0.9  # An interval needs this fraction of the resamples to give a number.


@dataclass(frozen=True)
class Metric:
    """A function of a run's list of results, with options.

    `resamples` is the number of bootstrap resamples. By default it depends on the size of the run,
    and with 0 the metric has no interval.
    """

    function: MetricFunction
    _: KW_ONLY
    lower_is_better: bool = False
    resamples: int | None = None

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise BadInput(
                f"A metric is a function of a list of results, not {self.function!r:.60}."
            )
        if not (
            self.resamples is None
            or (type(self.resamples) is int and 0 <= self.resamples <= 100_000)
        ):
            raise BadInput(f"resamples must be from 0 to 100,000, not {self.resamples!r:.60}.")

    def __call__(self, results: list[Result]) -> Any:
        return self.function(results)

    def _resamples_for(self, size: int) -> int:
        default = max(_MIN_RESAMPLES, min(_MAX_RESAMPLES, _MAX_DRAWS // size))
        if size < 2:
            return 0
        return default if self.resamples is None else self.resamples


@dataclass(frozen=True)
class MetricValue(Fields):
    """A metric's value for one run, with its bootstrap interval."""

    value: float | None  # None if the function failed
    low: float | None  # the 95% interval
    high: float | None
    stderr: float | None
    n: int  # the number of results that the function was given
    lower_is_better: bool = False
    error: str | None = None


def as_metrics(given: Any) -> dict[str, Metric]:
    """Check the `metrics` argument, and wrap each plain function in a `Metric`."""
    if not isinstance(given, Mapping):
        raise BadInput(f'metrics must be a dict such as {{"macro_f1": f}}, not {given!r:.60}.')
    for name in given:
        if not isinstance(name, str) or not name or encodable(name) != name:
            raise BadInput(f"A metric's name must be text, not {name!r:.60}.")
    return {name: one if isinstance(one, Metric) else Metric(one) for name, one in given.items()}


class _CachingResult(Result):
    """A result that decodes each value once, since a bootstrap reads it a thousand times."""

    @cached_property
    def input(self) -> Any:
        return super().input

    @cached_property
    def output(self) -> Any:
        return super().output

    @cached_property
    def scores(self) -> Any:
        return super().scores

    @cached_property
    def metadata(self) -> Any:
        return super().metadata


class Finished:
    """The results that have an output, on which metrics are computed."""

    def __init__(self, view: View, rows: Sequence[ResultEntry]) -> None:
        done = (entry for entry in rows if type(entry) is OutputEntry)
        self.results: list[Result] = [_CachingResult(view.rules, e, view.whole(e)) for e in done]
        by_key: dict[Key, list[Result]] = defaultdict(list)
        for result in self.results:
            by_key[result.key].append(result)
        # Sorted, so that runs with the same keys get the same draws and their resamples are paired.
        self._examples = [by_key[key] for key in sorted(by_key, key=key_order)]

    def value(self, metric: Metric) -> float:
        return _number(metric(list(self.results)))

    def resamples(self, metric: Metric) -> Iterator[float | None]:
        """Yield the metric on each bootstrap resample. An example is drawn with all its repeats."""
        size, random = len(self._examples), Random(0)
        for _ in range(metric._resamples_for(size)):
            drawn = [result for one in random.choices(self._examples, k=size) for result in one]
            try:
                yield _number(metric(drawn))
            except Exception:  # AUC, for one, fails if only one class was drawn.
                yield None

    def count_resamples(self, metric: Metric) -> int:
        return metric._resamples_for(len(self._examples))


def _number(returned: Any) -> float:
    given = getattr(returned, "score", returned)  # sacreBLEU returns an object.
    try:
        return float(as_verdict(given).value)  # type: ignore[arg-type]
    except (BadInput, TypeError):
        raise BadInput(
            f"The function returned {given!r:.60}, which is not a finite number."
        ) from None


def spread(resamples: Resamples) -> tuple[float, float, float] | None:
    """The percentile interval's two ends and the standard error, or None if too few are usable."""
    values = sorted(value for value in resamples if value is not None)
    if len(values) < max(2, _MIN_USABLE * len(resamples)):
        return None
    stderr = (estimates.mean_and_stderr(values)[1] or 0) * math.sqrt(len(values))
    return estimates.quantile(values, 0.025), estimates.quantile(values, 0.975), stderr


def value_of(stored: StoredMetric) -> MetricValue:
    low, high, stderr = spread(stored.resamples) or (None, None, None)
    rest = stored.n, stored.lower_is_better, stored.error or None
    return MetricValue(stored.value, low, high, stderr, *rest)
