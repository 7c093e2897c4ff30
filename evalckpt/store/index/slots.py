"""The index entries of single examples: what stays in memory of their records.

Writers that worked side by side may be read in any order, so no record replaces another here.
`Rules` decides which records count.
"""

from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from evalckpt.log.files import WriterId
from evalckpt.records.schema import (
    Attempt,
    BlobRecord,
    ErrorHead,
    ExampleHead,
    Flight,
    Head,
    Key,
    Mark,
    OutputHead,
    RequestHead,
    ScoreRecord,
    StepHead,
)
from evalckpt.store.examples import Slot, slot_of

_MOST_SHARED_MARKS = 20_000
_TABLES = "heads repeats examples steps requests attempts landings blobs _early".split()


class Slots:
    """The index entries of some or all keys, by slot or by key."""

    def __init__(self, lost: set[tuple[WriterId, str]]) -> None:
        """`lost` has the blobs that a power cut destroyed. Records that need them are left out."""
        self.heads: dict[Slot, Head] = {}  # the newest result, which is linked to the older ones
        self.repeats: dict[Key, int] = {}  # the number of repeats, for keys that have several
        self.examples: dict[Key, list[ExampleHead]] = {}
        self.steps: dict[Slot, list[StepHead]] = {}
        self.requests: dict[Slot, list[RequestHead]] = {}
        # The attempts that failed or voided steps, with their positions.
        self.attempts: dict[Slot, list[tuple[Attempt, int]]] = {}
        self.landings: dict[Slot, WriterId] = {}  # the last writer that ended its work on the slot
        self.blobs: dict[bytes, list[BlobRecord]] = {}
        self._lost = lost
        # Scores and examples that name an output which has not been read yet, by key and its id.
        self._early: dict[tuple[Key, int], list[tuple[WriterId, Any, int]]] = {}
        self._strings: dict[str, str] = {}
        self._marks: dict[tuple[Any, ...], Mark] = {}

    def chain(self, slot: Slot) -> Iterator[Head]:
        head = self.heads.get(slot)
        while head is not None:
            yield head
            head = head.older

    def add_all(self, other: "Slots") -> None:
        """Add the entries of other keys."""
        for name in _TABLES:
            getattr(self, name).update(getattr(other, name))

    def drop(self, keys: list[Any]) -> None:
        """Remove the entries of these keys, which may also be blobs' names as bytes."""
        slots = keys[:]
        for key in keys if self.repeats else ():
            slots += [(key, repeat) for repeat in range(1, self.repeats.pop(key, 1))]
        tables: list[dict[Any, Any]] = [self.heads, self.examples, self.steps, self.requests]
        for table in (*tables, self.attempts, self.landings, self.blobs):
            for slot in slots if table else ():
                table.pop(slot, None)

    def _is_lost(self, writer: WriterId, *blobs: list[str] | None) -> bool:
        return any((writer, name) in self._lost for names in blobs for name in names or ())

    def _add_head(self, writer: WriterId, head: Head, position: int) -> None:
        key = head.key
        slot: Slot = key
        if head.repeat:
            slot = (key, head.repeat)
            self.repeats[key] = max(self.repeats.get(key, 0), head.repeat + 1)
        head.identity = self._strings.setdefault(head.identity, head.identity)
        head.position, head.seconds, head.usage, head.spent = position, 0.0, None, None
        if not head.whole:
            head.whole = head.hash
        if self._lost and self._is_lost(writer, head.blobs, head.input_blobs):
            return
        if (older := self.heads.setdefault(slot, head)) is not head:
            head.older, self.heads[slot] = older, head
        if self._early:
            for early_writer, record, early_position in self._early.pop((key, head.id), ()):
                if type(record) is ScoreRecord:
                    self._add_score(early_writer, record, early_position)
                else:
                    self._bind(early_writer, record)

    def _add_score(self, writer: WriterId, score: ScoreRecord, position: int) -> None:
        head = self.heads.get((score.key, score.repeat) if score.repeat else score.key)
        while head is not None and head.id != score.of:
            head = head.older
        if head is None:
            self._early.setdefault((score.key, score.of), []).append((writer, score, position))
            return
        rest = head.marks
        if not (score.error or score.explanations or score.usage or score.files or score.steps):
            position = 0
            if type(score.value) is bool and not (score.whole or score.no_answer):
                # Most outputs have one of a few sets of scores. Sharing them halves the memory.
                same = (score.name, score.scorer, score.generation, score.value, writer, id(rest))
                if (mark := self._marks.get(same)) is None:
                    mark = self._mark(writer, score, 0, rest)
                    if mark.older is rest and len(self._marks) < _MOST_SHARED_MARKS:
                        # This keeps `rest` alive, so its id is not reused.
                        self._marks[same] = mark
                head.marks = mark
                return
        head.marks = self._mark(writer, score, position, rest)

    def _mark(self, writer: WriterId, score: ScoreRecord, position: int, rest: Mark | None) -> Mark:
        """Return the linked scores `rest` with a new score inserted in the order of writers."""
        if rest is not None and rest.writer > writer:
            return replace(rest, older=self._mark(writer, score, position, rest.older))
        return Mark(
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
            score.no_answer,
        )

    def _add_example(self, writer: WriterId, example: ExampleHead, position: int) -> None:
        example.position = position
        if not self._is_lost(writer, example.input_blobs):
            self.examples.setdefault(example.key, []).append(example)
        self._bind(writer, example)

    def _bind(self, writer: WriterId, example: ExampleHead) -> None:
        """Give an example's input hash to the outputs that were saved with no input."""
        for repeat, output in example.binds:
            heads = [head for head in self.chain(slot_of(example.key, repeat)) if head.id == output]
            if not heads:
                self._early.setdefault((example.key, output), []).append((writer, example, 0))
            elif not heads[0].hash:
                heads[0].hash = example.hash

    def _add_step(self, writer: WriterId, step: StepHead, position: int) -> None:
        step.position, step.usage, step.spent = position, None, None
        step.identity = self._strings.setdefault(step.identity, step.identity)
        if not (self._lost and self._is_lost(writer, step.blobs)):
            self.steps_like(step).setdefault(slot_of(step.key, step.repeat), []).append(step)

    def steps_like(self, step: StepHead) -> dict[Slot, list[Any]]:
        """Return the table in which this step, or this request, belongs."""
        return self.requests if type(step) is RequestHead else self.steps

    def _add_attempt(self, writer: WriterId, attempt: Attempt, position: int) -> None:
        if attempt.failed or attempt.drops or not attempt.keep_steps:
            slot = slot_of(attempt.key, attempt.repeat)
            self.attempts.setdefault(slot, []).append((attempt, position))

    def _add_flight(self, writer: WriterId, flight: Flight, position: int) -> None:
        if not flight.began:
            slot = slot_of(flight.key, flight.repeat)
            self.landings[slot] = max(self.landings.get(slot, writer), writer)

    def _add_blob(self, writer: WriterId, blob: BlobRecord, position: int) -> None:
        if (writer, blob.name) not in self._lost:
            self.blobs.setdefault(blob.key, []).append(blob)


# By kind of record, the method that adds one, given its writer and its position.
ADDERS: dict[type, Callable[[Slots, WriterId, Any, int], None]] = {
    **dict.fromkeys((OutputHead, ErrorHead), Slots._add_head),
    **dict.fromkeys((StepHead, RequestHead), Slots._add_step),
    ScoreRecord: Slots._add_score,
    ExampleHead: Slots._add_example,
    Attempt: Slots._add_attempt,
    Flight: Slots._add_flight,
    BlobRecord: Slots._add_blob,
}
