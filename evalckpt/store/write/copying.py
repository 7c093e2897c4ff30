"""Copies of saved records, for inherited steps and scores, imported outputs and merges.

A copy keeps the `usage` of its original, so it reads the same. It has nothing `spent`, because the
original has been paid for already.
`unpaid_copy`, `inherited_step` and `score_for` need no store, so a worker can call them.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from msgspec.structs import replace

from evalckpt.records.schema import (
    Attempt,
    ResultEntry,
    ScoreEntry,
    ScoreRecord,
    StepEntry,
    StepRecord,
)
from evalckpt.store.blobs import Blobs
from evalckpt.store.read.rules import Rules
from evalckpt.store.write.journal import Journal

R = TypeVar("R", bound=ResultEntry | ScoreRecord | StepEntry)


def unpaid_copy(record: R, **changes: Any) -> R:
    """Return a copy of a result, score or step that has spent nothing, with the given changes."""
    # A result or a score whose `spent` is missing counts with its whole `usage`.
    needs_explicit_zero = bool(record.usage) and not isinstance(record, StepEntry)
    return replace(record, spent={} if needs_explicit_zero else None, **changes)


def inherited_step(step: StepRecord, template: StepEntry) -> StepRecord:
    """Return a copy of a step for the attempt that replays it.

    `template` has the fields that all steps of that attempt share.
    """
    return unpaid_copy(
        step,
        identity=template.identity,
        key=template.key,
        hash=template.hash,
        generation=template.generation,
        scorer=template.scorer,
        given=template.given,
        scorer_name=template.scorer_name,
        id="",
        batched=False,
        replayed=True,
    )


def read_score(rules: Rules, output: ResultEntry, entry: ScoreEntry) -> ScoreRecord:
    """Return the record of a score. A plain score is rebuilt from its entry in the index."""
    if entry.position:
        record: ScoreRecord = rules.read(entry.position)
        return record
    record = ScoreRecord(
        output.id, output.key, entry.name, entry.scorer, entry.value, output.repeat
    )
    record.whole, record.generation = entry.whole, entry.generation
    record.set_reading(entry.reading)
    return record


def score_for(output: ResultEntry, score: ScoreRecord, whole: str, **changes: Any) -> ScoreRecord:
    """Return a copy of a score for another, equal output.

    `whole` is the hash of the whole example that the score was given for.
    """
    stored_whole = "" if whole == (output.whole or output.hash) else whole
    return unpaid_copy(score, of=output.id, whole=stored_whole, **changes)


class RecordCopier:
    """Appends copies of records to a run, each after the blobs that the record needs."""

    def __init__(self, journal: Journal, blobs: Blobs) -> None:
        self._journal = journal
        self._blobs = blobs
        self._copied_seconds = 0.0

    def append(self, record: Any, read_blob: Callable[[str], bytes], **changes: Any) -> None:
        """Append an unpaid copy. `read_blob` is asked for the blobs that this run lacks."""
        copy = unpaid_copy(record, **changes)
        for field in ("blobs", "input_blobs"):
            self.copy_blobs(getattr(copy, field, None), read_blob)
        self._journal.append(copy)
        if isinstance(copy, ResultEntry):
            self._copied_seconds += copy.seconds - copy.replayed_seconds

    def copy_blobs(self, names: list[str] | None, read_blob: Callable[[str], bytes]) -> None:
        for name in names or ():
            if not self._blobs.is_stored(name):
                self._journal.store_blob(name, read_blob(name))

    def cancel_seconds(self, identity: str) -> None:
        """Subtract the time of the results copied so far from the run's total.

        A result has only one field for its time, which is both shown and added up.
        """
        if self._copied_seconds:
            seconds, self._copied_seconds = -self._copied_seconds, 0.0
            self._journal.append(Attempt(identity, "", "", seconds=seconds, keep_steps=True))
