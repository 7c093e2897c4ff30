"""Recovery: every sound record of a run.

What concerns the whole run is always in memory. The records of one example are either there too,
or the directory says where they lie, and they are read when they are first asked for. They start
out so if a snapshot covers them, or if they are another shard's.
"""

import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec

from evalckpt.errors import Damaged
from evalckpt.fs import Storage
from evalckpt.log.files import Files, WriterId
from evalckpt.log.prefixes import check_prefixes
from evalckpt.log.reader import Bookmark, Damage, Lines, LogReader
from evalckpt.records import objects, schema
from evalckpt.records.schema import Chunk, FileRecord, Head, Header, StepHead
from evalckpt.store.blobs import Blobs
from evalckpt.store.examples import Shard, Slot, in_shard, slot_of
from evalckpt.store.folder import BLOBS, COPIES, LOG, too_new
from evalckpt.store.read.chunks import Chunks
from evalckpt.store.read.directory import AnyKey, Directory
from evalckpt.store.read.files import FileTable
from evalckpt.store.read.power_cuts import Lost, unplaced_blobs, unsynced_blobs
from evalckpt.store.read.sheet import Sheet
from evalckpt.store.read.slots import ADDERS, Slots
from evalckpt.store.read.snapshot import Overall, read_snapshot
from evalckpt.store.read.totals import COUNTERS, Totals

S = TypeVar("S")

_STEPS = (StepHead, schema.RequestHead)
_FEW_KEYS = 1000  # After so many and a tenth of all, reading the rest in order is quicker.
_UNFILED_RECORDS = 20_000  # of other shards


class Index:
    def __init__(self, storage: Storage, shard: Shard | None = None) -> None:
        objects.look_again_for_classes()
        self.storage, self.shard = storage, shard
        self.files = Files(storage)
        index = weakref.proxy(self)  # With no circle, a run's memory is freed as it is dropped.
        self.blobs = Blobs(storage, lambda name: index.of(name.encode()).blobs.get(name, ()))
        self.chunks = Chunks(self.files, keeps=shard is None)
        self.user_files = FileTable()
        self.totals = Totals()
        self.directory = Directory()
        self.sheet: Sheet | None = None  # as it was last worked out
        self.lost: Lost = {}  # blobs that a power cut took
        self.lock = threading.RLock()
        self.added = 0  # how many records no snapshot covers
        self.is_spoiled = False  # whether an interrupt may have left it unlike the log
        self._slots = Slots(set())
        self._loaded: set[AnyKey] | None = set() if shard else None  # `None` for all keys
        self._loads = 0
        self._visitor: tuple[AnyKey, Slots] | None = None  # the last key asked for of another shard
        self._has_unheld = False  # whether some of the unfiled records are not in memory either
        self._unfiled: tuple[list[AnyKey], list[int]] = [], []  # not yet in the directory
        self._steering: dict[tuple[WriterId, int], schema.Steering] = {}
        self._readers = [LogReader(self.files, COPIES), LogReader(self.files, LOG)]
        self._invalid: list[Damage] = []

    # Reading the log

    def refresh(self, skip: WriterId | None = None) -> bool:
        """Read what has been added since the last time, and say whether anything has."""
        changed = not (self.files.numbered or self.added) and self._restore()
        with self.changing():
            for reader in self._readers:
                for writer, lines in reader.read(skip):
                    self.add(writer, lines)
                    changed = changed or bool(lines)
                    if self.shard and len(self._unfiled[0]) > _UNFILED_RECORDS:
                        self.file_records()
            if changed:
                self._check_last_blobs(skip)
        return changed

    @contextmanager
    def changing(self) -> Iterator[None]:
        with self.lock:
            try:
                yield
            except BaseException:
                self.is_spoiled = True
                raise

    def add(self, writer: WriterId, lines: Lines) -> None:
        decode, add = schema.decode_head, self.add_record
        for position, line in lines:
            try:
                record = decode(line)
            except schema.UNDECODABLE as error:
                self._reject(position, line, error)
                continue
            add(writer, record, position)

    def add_record(
        self, writer: WriterId, record: Any, position: int, is_own: bool = False
    ) -> None:
        """The position is 0 in a dry run."""
        self.added += 1
        kind = type(record)
        if (adder := ADDERS.get(kind)) is None:
            return self._add_general(writer, record, position)
        key, loaded = record.key, self._loaded
        is_held = loaded is None or key in loaded
        if not is_held and (is_own or not self.shard or _is_of(key, self.shard)):
            self._load(key)
            is_held = True
        if kind in _STEPS and record.id and record.spent:
            slots = self.of(key)  # Two shards may both have collected one batch.
            others = slots.steps_like(record).get(slot_of(record.key, record.repeat), ())
            if any(other.id == record.id for other in others):
                record.spent = None
        COUNTERS[kind](self.totals, writer, record)
        if is_held:
            adder(self._slots, writer, record, position)
        else:
            self._has_unheld, self._visitor = True, None
        if position:
            self._unfiled[0].append(key)
            self._unfiled[1].append(position)

    def _add_general(self, writer: WriterId, record: Any, position: int) -> None:
        if type(record) is FileRecord:
            self.user_files.add(writer, record)
        elif type(record) is Chunk:
            try:
                self.chunks.add(record, position)
            except schema.UNDECODABLE as error:
                self._report(position, f"not a valid chunk: {error}")
        else:
            if type(record) is Header:
                self._check_versions(record)
            self._steering.setdefault((writer, record.order), record)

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

    def _check_last_blobs(self, own: WriterId | None) -> None:
        def filed() -> Directory:
            self.file_records()
            return self.directory

        sure = {*self.ends(), own}
        lost = unsynced_blobs(self.totals, self.blobs, sure)
        lost |= unplaced_blobs(self.files, self._readers[1], filed, sure)
        if lost != self.lost:
            self.file_records()
            self.lost, self._slots, self._loaded = lost, Slots(set(lost)), set()
            self._visitor = None

    # The snapshot

    def _restore(self) -> bool:
        snapshot = read_snapshot(self.storage, self._fits)
        if snapshot is None:
            return False
        contents, self.directory, self.sheet = snapshot
        for bookmark in contents.bookmarks:
            base = self.files.add(bookmark.name, bookmark.writer)
            for reader in self._readers if bookmark.prefix.size else ():
                reader.resume(bookmark, base)
        for writer, record in (*contents.steering, *contents.user_files):
            self._add_general(writer, record, 0)
        self.chunks.places, self._invalid = contents.chunks, contents.invalid
        self.totals.restore(contents.totals)
        self._loaded = set()
        return True

    def _fits(self, contents: Overall) -> bool:
        """Whether the files still begin with the very bytes that a snapshot was made from."""
        read = [bookmark for bookmark in contents.bookmarks if bookmark.prefix.size]
        if not all(reader.can_resume(read) for reader in self._readers):
            return False
        kept = check_prefixes(self.storage, {bookmark.name: bookmark.prefix for bookmark in read})
        self.files.kept = kept or {}
        return kept is not None

    def contents(self, written: dict[str, int]) -> Overall:
        """For a snapshot. `written` says how many lines this process has put in each folder."""
        bookmarks, last = [], {name: n for n, (name, _) in enumerate(self.files.numbered)}
        for number, (name, writer) in enumerate(self.files.numbered):
            prefix = self.files.prefixes[name]
            prefix = prefix if last[name] == number else type(prefix)()
            bookmark = Bookmark(name, writer, prefix, prefix.size)
            bookmark.number = written.get(name.partition("/")[0], 0)
            for reader in self._readers:
                reader.fill_in(bookmark)
            bookmarks.append(bookmark)
        steering = [(writer, record) for (writer, _), record in self._steering.items()]
        files, totals = self.user_files.records(), self.totals.stored()
        return Overall(bookmarks, steering, files, self.chunks.places, self._invalid, totals)

    def file_records(self) -> dict[AnyKey, int]:
        """Bring the directory up to date. Gives the numbers of the keys that had new records."""
        with self.changing():
            unfiled, self._unfiled, self._has_unheld = self._unfiled, ([], []), False
            return self.directory.add(*unfiled)

    # The records of single examples

    def of(self, key: Any) -> Slots:
        """Tables that hold all the records of this key, or of this slot's."""
        if (loaded := self._loaded) is not None:
            key = key[0] if type(key) is tuple else key
            if key not in loaded:
                if self.shard and type(key) is not bytes and not _is_of(key, self.shard):
                    return self._visit(key)
                self._load(key)
        return self._slots

    @property
    def all(self) -> Slots:
        """Tables that hold the records of every key."""
        self.load_all()
        return self._slots

    def load_all(self) -> None:
        with self.lock:
            if (loaded := self._loaded) is not None:
                if self._has_unheld:
                    self.file_records()
                self._slots.take_over(self._read(self.directory.all_positions(), loaded))
                self._loaded = None

    def _positions(self, key: AnyKey) -> list[int]:
        if self._has_unheld:
            self.file_records()
        return self.directory.positions(key)

    def _load(self, key: AnyKey) -> None:
        with self.lock:
            if self._loaded is None or key in self._loaded:
                return
            if positions := self._positions(key):
                self._loads += 1
                if not self.shard and self._loads > _FEW_KEYS + len(self.directory.newest) // 10:
                    return self.load_all()
                self._slots.take_over(self._read([positions]))
            self._loaded.add(key)

    def _visit(self, key: AnyKey) -> Slots:
        """A shard does not keep what it reads of the others."""
        with self.lock:
            if self._visitor is None or self._visitor[0] != key:
                self._visitor = key, self._read([self._positions(key)])
            return self._visitor[1]

    def _read(self, batches: Iterable[list[int]], but: Any = ()) -> Slots:
        """Into tables of their own, so that an error leaves no key half read."""
        slots, writer_of = Slots(set(self.lost)), self.files.writer
        for positions in batches:
            records = map(schema.decode_head, self.files.lines(positions, may_be_kept=True))
            for position, record in zip(positions, records, strict=True):
                if record.key not in but:
                    ADDERS[type(record)](slots, writer_of(position), record, position)
        return slots

    def held_heads(self) -> Iterable[Head]:
        """The newest of each slot that is in memory, as all are that this process has written."""
        return self._slots.heads.values()

    def chain(self, slot: Slot) -> Iterator[Head]:
        return self.of(slot).chain(slot)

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

    # The whole run

    def damage(self) -> tuple[list[Damage], list[Damage]]:
        """What is damaged, and the torn tails."""
        log_first = self._readers[::-1]
        damaged = [damage for reader in log_first for damage in reader.damaged]
        damaged += sorted(self._invalid, key=lambda damage: (damage.file, damage.offset))
        torn = [tail for reader in log_first for tail in reader.torn]
        return damaged + self.blobs.damaged, torn + list(self.lost.values())

    def writers(self) -> list[WriterId]:
        read = {writer for reader in self._readers for writer in reader.names}
        return sorted(read | {writer for writer, _ in self._steering})

    def file_names(self, writer: WriterId) -> list[str]:
        """Of those that it may have left unsynced."""
        packs = {f"{BLOBS}/{blob.file}" for blob in self.totals.unsynced.get(writer, ())}
        return [
            *packs,
            *(name for reader in self._readers for name in reader.names.get(writer, ())),
        ]

    def steering(self, kind: type[S]) -> list[tuple[WriterId, S]]:
        """The steering records of one kind, oldest first."""
        ordered = sorted(self._steering.items(), key=lambda item: item[0])
        return [(writer, record) for (writer, _), record in ordered if isinstance(record, kind)]

    def identities_with_work(self) -> set[str]:
        stamps = self.totals.stamps.values()
        return {stamp[: schema.IDENTITY_DIGITS] for some in stamps for stamp in some}

    def ends(self) -> dict[WriterId, schema.End]:
        """The writers that closed the run. Any other has died, or is still at work."""
        return dict(self.steering(schema.End))


def _is_of(key: AnyKey, shard: Shard) -> bool:
    return not isinstance(key, bytes) and in_shard(key, shard)
