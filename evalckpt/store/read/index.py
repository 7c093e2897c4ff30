"""Recovery: every sound record of a run, folded into memory as heads and positions."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar, get_args

import msgspec

from evalckpt.errors import Damaged
from evalckpt.fs import Storage
from evalckpt.log.files import Files, WriterId
from evalckpt.log.reader import Damage, Lines, LogReader
from evalckpt.records import objects, schema
from evalckpt.records.schema import (
    Attempt,
    Chunk,
    ChunkExamples,
    ErrorHead,
    ExampleHead,
    Flight,
    Head,
    Header,
    Key,
    Mark,
    OutputHead,
    ScoreRecord,
    StepHead,
    Usage,
)
from evalckpt.store.blobs import Blobs
from evalckpt.store.folder import COPIES, LOG, too_new

S = TypeVar("S")
Slot = Key | tuple[Key, int]  # One repeat of one example; the first is the bare key.
IDENTITY_DIGITS = 16  # A record's identity may go on with ".<variant>".

decode_chunk = msgspec.json.Decoder(ChunkExamples).decode


def slot_of(key: Key, repeat: int) -> Slot:
    return (key, repeat) if repeat else key


def add_usage(total: Usage, usage: Usage | None) -> None:
    for name, amount in (usage or {}).items():
        total[name] = total.get(name, 0) + amount


@dataclass(frozen=True)
class Recovery:
    """What a recovery pass found. Torn tails are normal after a crash; damage is not."""

    restored: int
    damaged: list[Damage]
    torn: list[Damage]


class Index:
    def __init__(self, storage: Storage) -> None:
        objects.look_again_for_classes()
        self.storage = storage
        self.files = Files(storage)
        self.blobs = Blobs(storage)
        self.heads: dict[Slot, Head] = {}  # the newest, linked to the older ones
        self.repeats: dict[Key, int] = {}  # where above 1
        self.examples: dict[Key, list[ExampleHead]] = {}
        self.steps: dict[Slot, list[StepHead]] = {}
        self.flights: dict[Slot, dict[WriterId, Flight]] = {}  # work that began and never ended
        self.loose: dict[WriterId, list[Head | ExampleHead]] = defaultdict(list)
        self.chunks: dict[str, msgspec.Raw] = {}
        self.identities: dict[WriterId, str] = {}  # as its outputs and steps give it
        # By the id of the writer that paid, so that a merge can tell copies from other work.
        self.usage: dict[str, Usage] = defaultdict(dict)
        self.seconds: dict[str, float] = defaultdict(float)
        self.has_blobs = self.has_score_errors = False
        self._steering: dict[tuple[WriterId, int], schema.Steering] = {}
        self._readers = [LogReader(self.files, COPIES), LogReader(self.files, LOG)]
        self._invalid: list[Damage] = []
        self._stamper: WriterId | None = None  # who wrote the last output, and under what identity
        self._stamp = ""
        self._strings: dict[str, str] = {}
        self._marks: dict[tuple[Any, ...], Mark] = {}

    def refresh(self, skip: WriterId | None = None) -> bool:
        """Read what has been added since the last time, and say whether anything has."""
        changed = False
        for reader in self._readers:
            for writer, lines in reader.read(skip):
                self.add(writer, lines)
                changed = changed or bool(lines)
        return changed

    def recovery(self, restored: int) -> Recovery:
        log_first = self._readers[::-1]
        damaged = [damage for reader in log_first for damage in reader.damaged]
        torn = [tail for reader in log_first for tail in reader.torn]
        return Recovery(restored, damaged + self._invalid + self.blobs.damaged, torn)

    def writers(self) -> list[WriterId]:
        return sorted({writer for reader in self._readers for writer in reader.names})

    def file_names(self, writer: WriterId) -> list[str]:
        return [name for reader in self._readers for name in reader.names.get(writer, ())]

    def steering(self, kind: type[S]) -> list[tuple[WriterId, S]]:
        """The steering records of one kind, oldest first."""
        ordered = sorted(self._steering.items(), key=lambda item: item[0])
        return [(writer, record) for (writer, _), record in ordered if isinstance(record, kind)]

    def ends(self) -> dict[WriterId, schema.End]:
        """The writers that closed the run. Any other has died, or is still at work."""
        return dict(self.steering(schema.End))

    def chain(self, slot: Slot) -> Iterator[Head]:
        head = self.heads.get(slot)
        while head is not None:
            yield head
            head = head.older

    def read(self, position: int) -> Any:
        """The whole record at a position."""
        try:
            return schema.decode_full(self.files.line(position))
        except schema.UNDECODABLE as error:
            name, offset, _ = self.files.locate(position)
            raise Damaged(f"The record at byte {offset:,} of {name} is invalid: {error}") from error

    def add(self, writer: WriterId, lines: Lines) -> None:
        decode = schema.decode_head
        for position, line in lines:
            try:
                record = decode(line)
            except schema.UNDECODABLE as error:
                self._reject(position, line, error)
                continue
            ADDERS[type(record)](self, writer, record, position)

    def _reject(self, position: int, line: bytes, error: Exception) -> None:
        """A line with a sound checksum that is no record of ours."""
        try:
            envelope = msgspec.json.decode(line, type=schema.Envelope)
        except schema.UNDECODABLE:
            pass
        else:
            self._check_versions(envelope)
            if envelope.kind.startswith(schema.SKIPPABLE):
                return
            if envelope.kind not in schema.KINDS:
                raise too_new(self.storage, f"a record of the kind {envelope.kind!r:.60}")
        self._report(position, f"not a valid record: {error}")

    def _report(self, position: int, reason: str) -> None:
        name, offset, _ = self.files.locate(position)
        self._invalid.append(Damage(name, offset, reason[:200]))

    def _check_versions(self, record: Header | schema.Envelope) -> None:
        if record.format > schema.FORMAT:
            raise too_new(self.storage, f"format {record.format}")
        if record.fingerprints > schema.FINGERPRINTS:
            raise too_new(self.storage, f"fingerprints of version {record.fingerprints}")

    def _add_head(self, writer: WriterId, head: Head, position: int) -> None:
        key = head.key
        slot: Slot = key
        if head.repeat:
            slot = (key, head.repeat)
            self.repeats[key] = max(self.repeats.get(key, 0), head.repeat + 1)
        identity = head.identity
        if identity == self._stamp and writer is self._stamper:
            head.identity = self._stamp  # One string serves them all.
        elif type(head) is OutputHead:
            self._stamper, self._stamp = writer, identity
            self.identities[writer] = identity
        head.position = position
        if (older := self.heads.setdefault(slot, head)) is not head:
            head.older, self.heads[slot] = older, head
        self.seconds[writer.id] += head.seconds
        head.seconds = 0.0
        if head.usage:
            add_usage(self.usage[writer.id], head.usage if head.spent is None else head.spent)
            head.usage = head.spent = None
        if head.blobs or head.input_blobs:
            self.has_blobs = True
        if head.loose:
            self.loose[writer].append(head)
        if self.steps and not getattr(head, "keep_steps", False):
            self._drop_steps(slot, head)

    def _drop_steps(self, slot: Slot, ended: Head | Attempt) -> None:
        """Steps end with their attempt. Those of other settings are kept for a return to them."""
        identity = ended.identity[:IDENTITY_DIGITS]
        kept = [
            step
            for step in self.steps.pop(slot, ())
            if step.hash != ended.hash or not step.identity.startswith(identity)
        ]
        if kept:
            self.steps[slot] = kept

    def _add_score(self, writer: WriterId, score: ScoreRecord, position: int) -> None:
        if score.usage:
            add_usage(self.usage[writer.id], score.usage)
        head = self.heads.get((score.key, score.repeat) if score.repeat else score.key)
        while head is not None and head.id != score.of:
            head = head.older
        if head is None:
            return  # Its output was lost.
        if score.error is not None:
            self.has_score_errors = True
        elif not (score.explanations or score.usage):
            position = 0
            if type(score.value) is bool and head.marks is None and not score.whole:
                # Most marks are one of a few, and sharing them halves a large run's memory.
                shared = (score.name, score.scorer, score.generation, score.value)
                if mark := self._marks.get(shared):
                    head.marks = mark
                else:
                    head.marks = self._marks[shared] = self._mark(score, 0, None)
                return
        head.marks = self._mark(score, position, head.marks)

    def _mark(self, score: ScoreRecord, position: int, older: Mark | None) -> Mark:
        return Mark(
            self._strings.setdefault(score.name, score.name),
            self._strings.setdefault(score.scorer, score.scorer),
            score.whole,
            score.generation,
            score.value,
            score.error is not None,
            score.set_aside,
            position,
            older,
        )

    def _add_steering(self, writer: WriterId, record: schema.Steering, position: int) -> None:
        if isinstance(record, Header):
            self._check_versions(record)
        self._steering.setdefault((writer, record.order), record)

    def _add_chunk(self, writer: WriterId, chunk: Chunk, position: int) -> None:
        if chunk.id in self.chunks:
            return
        try:
            examples = decode_chunk(chunk.examples)
            keys = examples.keys
            if not len(keys) == len(examples.hashes) == len(examples.wholes or keys):
                raise ValueError("its lists differ in length")
        except schema.UNDECODABLE as error:
            self._report(position, f"not a valid chunk: {error}")
        else:
            self.chunks[chunk.id] = chunk.examples

    def _add_example(self, writer: WriterId, example: ExampleHead, position: int) -> None:
        example.position = position
        self.examples.setdefault(example.key, []).append(example)
        if example.loose:
            self.loose[writer].append(example)
        for repeat, output in example.binds:
            for head in self.chain(slot_of(example.key, repeat)):
                if head.id == output and not head.hash:
                    head.hash = example.hash

    def _add_progress(
        self, writer: WriterId, record: StepHead | Attempt | Flight, position: int
    ) -> None:
        slot = slot_of(record.key, record.repeat)
        if isinstance(record, Flight):
            if record.began:
                self.flights.setdefault(slot, {})[writer] = record
            else:
                self.flights.pop(slot, None)
            return
        if isinstance(record, StepHead):
            add_usage(self.usage[writer.id], record.spent)
            record.position = position
            self.steps.setdefault(slot, []).append(record)
            self.identities[writer] = record.identity
            self.flights.pop(slot, None)  # An example that gets further is no killer.
        else:
            add_usage(self.usage[record.payer or writer.id], record.spent)
            self.seconds[record.payer or writer.id] += record.seconds
            if not record.keep_steps:
                self._drop_steps(slot, record)


# By kind, what takes a record into an index, given its writer and its position.
ADDERS: dict[type, Callable[[Index, WriterId, Any, int], None]] = {
    **dict.fromkeys((OutputHead, ErrorHead), Index._add_head),
    **dict.fromkeys((StepHead, Attempt, Flight), Index._add_progress),
    **dict.fromkeys(get_args(schema.Steering), Index._add_steering),
    ScoreRecord: Index._add_score,
    Chunk: Index._add_chunk,
    ExampleHead: Index._add_example,
}
