"""Computing a run's metrics once its results are saved, and storing them."""

import time
from collections.abc import Callable, Mapping
from itertools import islice

from evalckpt.analysis.metrics import Finished, Metric
from evalckpt.limits.stop import Stop
from evalckpt.records.schema import StoredMetric
from evalckpt.store.read.metrics import basis_of, last_metric_names, stored_metrics
from evalckpt.store.values import describe
from evalckpt.store.write.recorder import Recorder
from evalckpt.text import brief, duration

# A metric counts as unchanged if it gives the stored value and this many stored resamples.
# That catches any edit that matters, wherever in the user's code it was made.
_PROBES = 5
_WORTH_SAYING_SECONDS = 10


class Measurer:
    """Computes metrics with their bootstrap resamples, and records them if they have changed."""

    def __init__(self, recorder: Recorder, stop: Stop, say: Callable[[str], None]) -> None:
        self._recorder = recorder
        self._stop = stop
        self._say = say

    def measure(self, metrics: Mapping[str, Metric], is_a_shard: bool) -> None:
        """Compute and store the metrics. In a sharded run, only the last shard to end does."""
        self._recorder.sync()
        view = self._recorder.view().with_latest_labels()
        if is_a_shard and not all(entry.position for entry in view.rows):
            return
        stored = stored_metrics(view, view.rows)
        finished = Finished(view, view.rows if metrics else [])
        found = {
            name: self._measured(name, metric, finished, stored.get(name))
            for name, metric in metrics.items()
            if finished.results
        }
        if found != stored or (not metrics and last_metric_names(view)):
            self._recorder.record_metrics(basis_of(view, view.rows), found)

    def _measured(
        self, name: str, metric: Metric, finished: Finished, old: StoredMetric | None
    ) -> StoredMetric:
        new = StoredMetric(None, len(finished.results), [], bool(metric.lower_is_better))
        try:
            new.value = finished.value(metric)
        except Exception as error:
            new.error = brief(str(describe(error, self._recorder.secrets)), 1000)
            self._say(f"The metric {name!r} failed: {brief(new.error, 300)}")
            return new
        began, size, resamples = (
            time.monotonic(),
            finished.count_resamples(metric),
            finished.resamples(metric),
        )
        new.resamples += islice(resamples, _PROBES)
        if old and (old.value, len(old.resamples), old.resamples[:_PROBES]) == (
            new.value,
            size,
            new.resamples,
        ):
            new.resamples = old.resamples
            return new
        if (seconds := (time.monotonic() - began) * size / _PROBES) > _WORTH_SAYING_SECONDS:
            self._say(
                f"The results are saved. The interval of {name!r} takes about {duration(seconds)}; "
                "Metric(function, resamples=...) sets how many times it is called."
            )
        for value in resamples:
            if self._stop.interrupted and self._stop.cause:
                raise self._stop.cause
            new.resamples.append(value)
        return new
