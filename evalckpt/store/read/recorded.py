"""Finds saved results whose attempts made requests, for a check against the record."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from evalckpt.errors import Damaged
from evalckpt.records.schema import NULL, OutputEntry, ResultEntry, ScoreRecord, StepRecord
from evalckpt.store.examples import ExampleId, slot_of
from evalckpt.store.read.dataset import RecordedDataset
from evalckpt.store.read.result import joined_pieces
from evalckpt.store.read.rules import Rules
from evalckpt.store.read.steps import Nested, of_result, of_score


class RecordedAttempt(NamedTuple):
    """The attempt of the task that made an output, or that of a scorer which scored it."""

    example: ExampleId
    entry: ResultEntry
    score: ScoreRecord | None
    steps: Nested

    @property
    def requests(self) -> list[StepRecord]:
        return [record for record, _ in self.steps if record.model or record.messages != NULL]

    def sent(self, rules: Rules, member: str) -> dict[str, list[Any]]:
        """Return each request's "messages" or "settings", by call."""
        slot = slot_of(self.entry.key, self.entry.repeat)
        return joined_pieces(rules, slot, self.requests, member)


def recorded_attempts(rules: Rules, name: str) -> Iterator[RecordedAttempt | None]:
    """Yield, for each example in turn, an attempt that made requests, or None if it has none."""
    if not rules.index.totals.has_requests:
        return
    for example in RecordedDataset(rules.index):
        try:
            attempt = _attempt(rules, example, name)
        except Damaged:
            attempt = None
        yield attempt if attempt and attempt.requests else None


def _attempt(rules: Rules, example: ExampleId, name: str) -> RecordedAttempt | None:
    """Return the attempt, unless the record lacks a part of it, such as a refused request."""
    entry = rules.entry(example.key, example.hash)
    if type(entry) is not OutputEntry or entry.outage or not rules.are_intact(entry.blobs):
        return None
    if not name:
        is_whole = not rules.read(entry.position).unsaved
        return RecordedAttempt(example, entry, None, of_result(rules, entry)) if is_whole else None
    found = rules.score_entries(entry, example.whole).get(name)
    if found is None or found.failed or found.outage or not found.position:
        return None
    score = rules.read(found.position)
    if score.unsaved:
        return None
    return RecordedAttempt(example, entry, score, of_score(rules, entry, score, found.position))
