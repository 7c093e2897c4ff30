"""The index entries of single examples: what stays in memory of their records.

Writers that worked side by side may be read in any order, so no record replaces another here.
`Rules` decides which records count.
"""

from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from evalckpt.log.files import WriterId
from evalckpt.records.schema import (
    NO_READING,
    Attempt,
    BlobRecord,
    ErrorEntry,
    ExampleEntry,
    InFlight,
    Key,
    OutputEntry,
    Reading,
    RequestEntry,
    ResultEntry,
    ScoreEntry,
    ScoreRecord,
    StepEntry,
)
from evalckpt.store.examples import Slot, slot_of

_MOST_SHARED_SCORES = _MOST_SHARED_READINGS = 20_000
_TABLES = "results repeats examples steps requests attempts last_finishers blobs _early".split()


class SlotEntries:
    """The index entries of some or all keys, by slot or by key."""

    def __init__(self, lost: set[tuple[WriterId, str]]) -> None:
        """`lost` has the blobs that a power cut destroyed. Records that need them are left out."""
        # Each slot's newest result, which is linked to the older ones.
        self.results: dict[Slot, ResultEntry] = {}
        self.repeats: dict[Key, int] = {}  # the number of repeats, for keys that have several
        self.examples: dict[Key, list[ExampleEntry]] = {}
        self.steps: dict[Slot, list[StepEntry]] = {}
        self.requests: dict[Slot, list[RequestEntry]] = {}
        # The attempts that failed, voided steps or reported their usage, with their positions.
        self.attempts: dict[Slot, list[tuple[Attempt, int]]] = {}
        # The last writer that ended its work on each slot.
        self.last_finishers: dict[Slot, WriterId] = {}
        self.blobs: dict[bytes, list[BlobRecord]] = {}
        self._lost = lost
        # Scores and examples that name an output not read yet, by the output's key and id.
        self._early: dict[tuple[Key, int], list[tuple[WriterId, Any, int]]] = {}
        self._strings: dict[str, str] = {}
        self._score_entries: dict[tuple[Any, ...], ScoreEntry] = {}
        self._readings: dict[Reading, Reading] = {}

    def chain(self, slot: Slot) -> Iterator[ResultEntry]:
        entry = self.results.get(slot)
        while entry is not None:
            yield entry
            entry = entry.older

    def add_all(self, other: "SlotEntries") -> None:
        """Add the entries of other keys."""
        for name in _TABLES:
            getattr(self, name).update(getattr(other, name))

    def drop(self, keys: list[Any]) -> None:
        """Remove the entries of these keys, which may also be blobs' names as bytes."""
        slots = keys[:]
        for key in keys if self.repeats else ():
            slots += [(key, repeat) for repeat in range(1, self.repeats.pop(key, 1))]
        tables: list[dict[Any, Any]] = [self.results, self.examples, self.steps, self.requests]
        for table in (*tables, self.attempts, self.last_finishers, self.blobs):
            for slot in slots if table else ():
                table.pop(slot, None)

    def _is_lost(self, writer: WriterId, *blobs: list[str] | None) -> bool:
        return any((writer, name) in self._lost for names in blobs for name in names or ())

    def _add_result(self, writer: WriterId, entry: ResultEntry, position: int) -> None:
        key = entry.key
        slot: Slot = key
        if entry.repeat:
            slot = (key, entry.repeat)
            self.repeats[key] = max(self.repeats.get(key, 0), entry.repeat + 1)
        entry.identity = self._strings.setdefault(entry.identity, entry.identity)
        entry.position, entry.seconds, entry.usage, entry.spent = position, 0.0, None, None
        if not entry.whole:
            entry.whole = entry.hash
        if self._lost and self._is_lost(writer, entry.blobs, entry.input_blobs):
            return
        if (older := self.results.setdefault(slot, entry)) is not entry:
            entry.older, self.results[slot] = older, entry
        if self._early:
            for early_writer, record, early_position in self._early.pop((key, entry.id), ()):
                if type(record) is ScoreRecord:
                    self._add_score(early_writer, record, early_position)
                else:
                    self._bind(early_writer, record)

    def _add_score(self, writer: WriterId, score: ScoreRecord, position: int) -> None:
        entry = self.results.get((score.key, score.repeat) if score.repeat else score.key)
        while entry is not None and entry.id != score.of:
            entry = entry.older
        if entry is None:
            self._early.setdefault((score.key, score.of), []).append((writer, score, position))
            return
        rest = entry.score_entries
        has_more = score.error or score.explanations or score.usage or score.files or score.steps
        if not (has_more or score.outage):
            position = 0
            if type(score.value) is bool and not score.whole and score.reading is NO_READING:
                # Most outputs have one of a few sets of scores. Sharing them halves the memory.
                same = (score.name, score.scorer, score.generation, score.value, writer, id(rest))
                if (shared := self._score_entries.get(same)) is None:
                    shared = self._score_entry(writer, score, 0, rest)
                    if shared.older is rest and len(self._score_entries) < _MOST_SHARED_SCORES:
                        # This keeps `rest` alive, so its id is not reused.
                        self._score_entries[same] = shared
                entry.score_entries = shared
                return
        entry.score_entries = self._score_entry(writer, score, position, rest)

    def _score_entry(
        self, writer: WriterId, score: ScoreRecord, position: int, rest: ScoreEntry | None
    ) -> ScoreEntry:
        """Return the linked scores `rest` with a new score inserted in the order of writers."""
        if rest is not None and rest.writer > writer:
            return replace(rest, older=self._score_entry(writer, score, position, rest.older))
        return ScoreEntry(
            self._strings.setdefault(score.name, score.name),
            self._strings.setdefault(score.scorer, score.scorer),
            score.whole,
            score.generation,
            score.value,
            score.error is not None,
            score.set_aside,
            position,
            score.files,
            writer,
            rest,
            self._shared_reading(score.reading),
            score.outage,
        )

    def _shared_reading(self, reading: Reading) -> Reading:
        """Return an equal reading that is in memory already, since answers recur."""
        if reading is NO_READING:
            return reading
        if len(self._readings) >= _MOST_SHARED_READINGS:
            self._readings.clear()
        return self._readings.setdefault(reading, reading)

    def _add_example(self, writer: WriterId, example: ExampleEntry, position: int) -> None:
        example.position = position
        if not self._is_lost(writer, example.input_blobs):
            self.examples.setdefault(example.key, []).append(example)
        self._bind(writer, example)

    def _bind(self, writer: WriterId, example: ExampleEntry) -> None:
        """Give an example's input hash to the outputs that were saved with no input."""
        for repeat, output in example.binds:
            entries = [
                entry for entry in self.chain(slot_of(example.key, repeat)) if entry.id == output
            ]
            if not entries:
                self._early.setdefault((example.key, output), []).append((writer, example, 0))
            elif not entries[0].hash:
                entries[0].hash = example.hash

    def _add_step(self, writer: WriterId, step: StepEntry, position: int) -> None:
        step.position, step.usage, step.spent = position, None, None
        step.served = ""
        step.identity = self._strings.setdefault(step.identity, step.identity)
        if not (self._lost and self._is_lost(writer, step.blobs)):
            self.steps_like(step).setdefault(slot_of(step.key, step.repeat), []).append(step)

    def steps_like(self, step: StepEntry) -> dict[Slot, list[Any]]:
        """Return the table in which this step, or this request, belongs."""
        return self.requests if type(step) is RequestEntry else self.steps

    def _add_attempt(self, writer: WriterId, attempt: Attempt, position: int) -> None:
        if attempt.failed or attempt.drops or attempt.reported or not attempt.keep_steps:
            slot = slot_of(attempt.key, attempt.repeat)
            self.attempts.setdefault(slot, []).append((attempt, position))

    def _add_flight(self, writer: WriterId, flight: InFlight, position: int) -> None:
        if not flight.began:
            slot = slot_of(flight.key, flight.repeat)
            self.last_finishers[slot] = max(self.last_finishers.get(slot, writer), writer)

    def _add_blob(self, writer: WriterId, blob: BlobRecord, position: int) -> None:
        if (writer, blob.name) not in self._lost:
            self.blobs.setdefault(blob.key, []).append(blob)


# By kind of record, the method that adds one, given its writer and its position.
ADDERS: dict[type, Callable[[SlotEntries, WriterId, Any, int], None]] = {
    **dict.fromkeys((OutputEntry, ErrorEntry), SlotEntries._add_result),
    **dict.fromkeys((StepEntry, RequestEntry), SlotEntries._add_step),
    ScoreRecord: SlotEntries._add_score,
    ExampleEntry: SlotEntries._add_example,
    Attempt: SlotEntries._add_attempt,
    InFlight: SlotEntries._add_flight,
    BlobRecord: SlotEntries._add_blob,
}
