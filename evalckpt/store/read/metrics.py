"""Finding a run's stored metrics, which count only while the run has the same results."""

from hashlib import sha256
from typing import Any

import msgspec

from evalckpt.records.schema import Key, MetricsRecord, OutputEntry, ResultEntry, StoredMetric
from evalckpt.store.read.view import View


def key_order(key: Key) -> tuple[bool, Key]:
    """Return a sort key that orders both integer and string keys."""
    return type(key) is str, key


def _finished(rows: list[ResultEntry]) -> list[ResultEntry]:
    entries = [entry for entry in rows if type(entry) is OutputEntry]
    return sorted(entries, key=lambda entry: key_order(entry.key))


def _facts(view: View, entry: ResultEntry, with_labels: bool = True) -> list[Any]:
    scores = view.scores(entry) if with_labels else view.raw_scores(entry)
    return [str(entry.key), entry.repeat, view.whole(entry), sorted(scores.items())]


def basis_of(view: View, rows: list[ResultEntry], with_labels: bool = True) -> str:
    """Return a hash of everything that a metric is given. A record's id stands for its content."""
    found = sha256()
    for entry in _finished(rows):
        found.update(msgspec.json.encode([entry.id, *_facts(view, entry, with_labels)]))
    return found.hexdigest()[:24]


def _records(view: View) -> list[MetricsRecord]:
    last, records = view.last_writer, view.rules.index.control_records(MetricsRecord)
    return [record for writer, record in records if last is None or writer <= last]


def stored_metrics(view: View, rows: list[ResultEntry] | None = None) -> dict[str, StoredMetric]:
    """Return the stored metrics that were computed from exactly these rows, or all rows."""
    records = _records(view)
    if not records or not records[-1].metrics:
        return {}
    basis = basis_of(view, view.rows if rows is None else rows)
    return next((record.metrics for record in reversed(records) if record.basis == basis), {})


def last_metric_names(view: View) -> list[str]:
    """Return the names of the metrics that were stored last, even if they are stale."""
    return [name for record in _records(view)[-1:] for name in record.metrics]


def have_same_results(a: View, b: View) -> bool:
    """Return whether two runs have equal outputs and scores, whatever their record ids."""

    def content(view: View, entry: ResultEntry) -> list[Any]:
        record = view.rules.read(entry.position)
        return [*_facts(view, entry), record.output, record.metadata, record.started]

    first, second = _finished(a.rows), _finished(b.rows)
    pairs = zip(first, second, strict=True)
    return len(first) == len(second) and all(content(a, x) == content(b, y) for x, y in pairs)
