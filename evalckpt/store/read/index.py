"""Recovery: every sound record of a run, kept in memory as heads and positions.

Writers at work side by side are read in any order, so no record removes another writer's here.
`Rules` settles what counts.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, get_args

import msgspec
from msgspec.structs import replace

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
    FileRecord,
    Flight,
    Head,
    Header,
    Key,
    Mark,
    OutputHead,
    RequestHead,
    ScoreRecord,
    StepHead,
)
from evalckpt.store.blobs import Blobs
from evalckpt.store.examples import Slot, slot_of
from evalckpt.store.folder import COPIES, LOG, too_new
from evalckpt.store.read.files import FileTable
from evalckpt.store.read.spending import TASK, Share, Spending, share_of

S = TypeVar("S")

decode_chunk = msgspec.json.Decoder(ChunkExamples).decode


class Index:
    def __init__(self, storage: Storage) -> None:
        objects.look_again_for_classes()
        self.storage = storage
        self.files = Files(storage)
        self.blobs = Blobs(storage)
        self.user_files = FileTable()
        self.heads: dict[Slot, Head] = {}  # the newest, linked to the older ones
        self.repeats: dict[Key, int] = {}  # where above 1
        self.examples: dict[Key, list[ExampleHead]] = {}
        self.steps: dict[Slot, list[StepHead]] = {}
        self.requests: dict[Slot, list[RequestHead]] = {}
        self.attempts: dict[Slot, list[tuple[Attempt, int]]] = {}  # that failed or voided steps
        self.flights: dict[Slot, dict[WriterId, Flight]] = {}  # work that began and never ended
        self.landings: dict[Slot, WriterId] = {}  # the last writer whose flight ended
        self.loose: dict[WriterId, list[Head | ExampleHead]] = defaultdict(list)
        self.chunks: dict[str, msgspec.Raw] = {}
        self.chunk_fields: dict[str, msgspec.Raw] = {}
        self.stamps: dict[WriterId, dict[str, None]] = defaultdict(dict)  # on work worth keeping
        self.spending = Spending()
        self.seconds: dict[str, float] = defaultdict(float)  # by payer too
        self.has_blobs = self.has_score_errors = self.has_give_ups = False
        self.highest_generation = 0  # of any score or step
        # Scores and examples that name an output which has not been read yet, by its id.
        self._early: dict[int, list[tuple[WriterId, Any, int]]] = {}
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

    def damage(self) -> tuple[list[Damage], list[Damage]]:
        """What is damaged, and the torn tails."""
        log_first = self._readers[::-1]
        damaged = [damage for reader in log_first for damage in reader.damaged]
        torn = [tail for reader in log_first for tail in reader.torn]
        return damaged + self._invalid + self.blobs.damaged, torn

    def writers(self) -> list[WriterId]:
        read = {writer for reader in self._readers for writer in reader.names}
        return sorted(read | {writer for writer, _ in self._steering})

    def file_names(self, writer: WriterId) -> list[str]:
        return [name for reader in self._readers for name in reader.names.get(writer, ())]

    def steering(self, kind: type[S]) -> list[tuple[WriterId, S]]:
        """The steering records of one kind, oldest first."""
        ordered = sorted(self._steering.items(), key=lambda item: item[0])
        return [(writer, record) for (writer, _), record in ordered if isinstance(record, kind)]

    def identities_with_work(self) -> set[str]:
        return {s[: schema.IDENTITY_DIGITS] for stamps in self.stamps.values() for s in stamps}

    def ends(self) -> dict[WriterId, schema.End]:
        """The writers that closed the run. Any other has died, or is still at work."""
        return dict(self.steering(schema.End))

    def chain(self, slot: Slot) -> Iterator[Head]:
        head = self.heads.get(slot)
        while head is not None:
            yield head
            head = head.older

    def order(self, position: int) -> tuple[WriterId, int]:
        """Sorts records as the format does: by writer, and then by place in the file."""
        return self.files.writer(position), position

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
            self.stamps[writer][identity] = None
        if type(head) is ErrorHead and head.gave_up:
            self.has_give_ups, self.stamps[writer][identity] = True, None
        head.position = position
        if not head.whole:
            head.whole = head.hash
        if (older := self.heads.setdefault(slot, head)) is not head:
            head.older, self.heads[slot] = older, head
        self.seconds[writer.id] += head.seconds
        head.seconds = 0.0
        if head.usage:
            self.spending.add(writer.id, TASK, head.usage if head.spent is None else head.spent)
            head.usage = head.spent = None
        if head.blobs or head.input_blobs:
            self.has_blobs = True
        if head.loose:
            self.loose[writer].append(head)
        if self._early:
            for early_writer, record, early_position in self._early.pop(head.id, ()):
                if type(record) is ScoreRecord:
                    self._add_score(early_writer, record, early_position, is_counted=True)
                else:
                    self._bind(early_writer, record, early_position)

    def _add_score(
        self, writer: WriterId, score: ScoreRecord, position: int, is_counted: bool = False
    ) -> None:
        if score.usage and not is_counted:
            spent = score.usage if score.spent is None else score.spent
            self.spending.add(writer.id, Share(score.name), spent)
        if score.generation > self.highest_generation:
            self.highest_generation = score.generation
        head = self.heads.get((score.key, score.repeat) if score.repeat else score.key)
        while head is not None and head.id != score.of:
            head = head.older
        if head is None:
            self._early.setdefault(score.of, []).append((writer, score, position))
            return
        if score.error is not None:
            self.has_score_errors = True
        elif not (score.explanations or score.usage or score.files or score.steps):
            position = 0
            if type(score.value) is bool and head.marks is None and not score.whole:
                # Most marks are one of a few, and sharing them halves a large run's memory.
                shared = (score.name, score.scorer, score.generation, score.value, writer.id)
                if mark := self._marks.get(shared):
                    head.marks = mark
                else:
                    head.marks = self._marks[shared] = self._mark(writer, score, 0, None)
                return
        head.marks = self._mark(writer, score, position, head.marks)

    def _mark(self, writer: WriterId, score: ScoreRecord, position: int, rest: Mark | None) -> Mark:
        """The marks `rest`, with the score among them at its writer's place."""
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
            self.chunks[chunk.id], self.chunk_fields[chunk.id] = chunk.examples, chunk.fields

    def _add_example(self, writer: WriterId, example: ExampleHead, position: int) -> None:
        example.position = position
        self.examples.setdefault(example.key, []).append(example)
        if example.loose:
            self.loose[writer].append(example)
        self._bind(writer, example, position)

    def _bind(self, writer: WriterId, example: ExampleHead, position: int) -> None:
        for repeat, output in example.binds:
            heads = [head for head in self.chain(slot_of(example.key, repeat)) if head.id == output]
            if not heads:
                self._early.setdefault(output, []).append((writer, example, position))
            elif not heads[0].hash:
                heads[0].hash = example.hash

    def _add_step(self, writer: WriterId, step: StepHead, position: int) -> None:
        table: Any = self.requests if type(step) is RequestHead else self.steps
        others = table.setdefault(slot_of(step.key, step.repeat), [])
        # Two shards may both have collected one batch.
        if step.spent and not (step.id and any(other.id == step.id for other in others)):
            self.spending.add(
                writer.id, share_of(step.scorer_name, step.model, step.spent), step.spent
            )
        step.position, step.usage, step.spent = position, None, None
        step.identity = self._strings.setdefault(step.identity, step.identity)
        others.append(step)
        self.stamps[writer][step.identity] = None
        self.highest_generation = max(self.highest_generation, step.generation)

    def _add_attempt(self, writer: WriterId, attempt: Attempt, position: int) -> None:
        share = share_of(attempt.scorer_name, attempt.model, attempt.spent or {})
        self.spending.add(attempt.payer or writer.id, share, attempt.spent)
        self.seconds[attempt.payer or writer.id] += attempt.seconds
        if attempt.failed or attempt.drops or not attempt.keep_steps:
            slot = slot_of(attempt.key, attempt.repeat)
            self.attempts.setdefault(slot, []).append((attempt, position))

    def _add_flight(self, writer: WriterId, flight: Flight, position: int) -> None:
        slot = slot_of(flight.key, flight.repeat)
        flights = self.flights.setdefault(slot, {})
        flights[writer] = flight
        if not flight.began:
            self.landings[slot] = max(self.landings.get(slot, writer), writer)
            del flights[writer]
            if not flights:
                del self.flights[slot]


# By kind, what takes a record into an index, given its writer and its position.
ADDERS: dict[type, Callable[[Index, WriterId, Any, int], None]] = {
    **dict.fromkeys((OutputHead, ErrorHead), Index._add_head),
    **dict.fromkeys(get_args(schema.Steering), Index._add_steering),
    ScoreRecord: Index._add_score,
    **dict.fromkeys((StepHead, RequestHead), Index._add_step),
    Attempt: Index._add_attempt,
    Flight: Index._add_flight,
    FileRecord: lambda index, writer, record, _: index.user_files.add(writer, record),
    Chunk: Index._add_chunk,
    ExampleHead: Index._add_example,
}
