"""The index: every intact record of a run, found by reading the log or a snapshot of it.

Records that concern the whole run are always in memory. For the records of one example, the
directory knows where they lie, and they are loaded when they are first asked for. They are out of
memory if a snapshot covers them, if they belong to another shard, or if their job has finished.
"""

import threading
import weakref
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, compress, filterfalse, repeat
from operator import is_
from typing import Any, TypeVar

import msgspec

from evalckpt.errors import Damaged
from evalckpt.fs import Storage
from evalckpt.log.files import Files, WriterId
from evalckpt.log.prefixes import Prefix, check_prefixes
from evalckpt.log.reader import UNFINISHED, Bookmark, Damage, Lines, LogReader
from evalckpt.log.writer import PACK_SUFFIX
from evalckpt.records import objects, schema
from evalckpt.records.schema import Chunk, FileRecord, Header, Key, ResultEntry, StepEntry
from evalckpt.store.blobs import Blobs
from evalckpt.store.examples import Shard, Slot, in_shard, slot_of
from evalckpt.store.folder import BLOBS, COPIES, LOG, too_new
from evalckpt.store.index.directory import AnyKey, Chunks, DictDirectory, Directory
from evalckpt.store.index.file_table import FileTable
from evalckpt.store.index.label_files import LabelFiles
from evalckpt.store.index.slots import ADDERS, SlotEntries
from evalckpt.store.index.snapshot import GeneralRecord, LogState, Snapshot, read_snapshot
from evalckpt.store.index.table import ResultTable
from evalckpt.store.index.totals import COUNTERS, Totals

S = TypeVar("S")
Lost = dict[tuple[WriterId, str], Damage]  # by the writer and the blob's name
Writers = Container[WriterId | None]

# By kind of record, the functions that add one to the totals and to the entries.
_HANDLERS: dict[type, tuple[Any, Any]] = {kind: (COUNTERS[kind], ADDERS[kind]) for kind in ADDERS}
_COUNT_STEP = COUNTERS[StepEntry]
# After loading this many keys plus a tenth of all, loading the rest at once is quicker.
_FEW_KEYS = 1000


class Index:
    """Every intact record of one run. A thread holds `lock` while it changes the index."""

    def __init__(
        self, storage: Storage, shard: Shard | None = None, reads_only: bool = False
    ) -> None:
        """With `shard`, only that shard's entries are kept.

        An index that `reads_only` loads a snapshot like any other, but cannot be saved as one.
        """
        objects.look_again_for_classes()
        self.storage, self.shard = storage, shard
        self.files = Files(storage)
        index = weakref.proxy(self)  # Without a reference cycle, a dropped run is freed at once.
        self.blobs = Blobs(storage, lambda name: index.blob_records(name))
        self.chunks = Chunks(self.files, keeps=shard is None)
        self.user_files = FileTable()
        self.label_files = LabelFiles(storage)
        self.totals = Totals()
        self.directory = DictDirectory() if reads_only else Directory()
        self.table = ResultTable()  # A `Resolver` brings the table up to date.
        self.file_records: dict[tuple[WriterId, int], GeneralRecord] = {}
        self.lost: Lost = {}  # the blobs that a power cut destroyed
        self.lock = threading.RLock()
        self.added = 0  # how many records are newer than the last snapshot
        self.is_inconsistent = False  # whether an error may have left the index unlike the log
        self._slots = SlotEntries(set())
        # The keys whose records are in memory, each with its number if that has been looked up.
        self._loaded: dict[AnyKey, int | None] = {}
        self._has_all = shard is None  # whether every key that has records is loaded
        self._loads = 0
        # The last key of another shard that was looked up, and its entries.
        self._foreign: tuple[AnyKey, SlotEntries] | None = None
        self._control_records: dict[tuple[WriterId, int], schema.ControlRecord] = {}
        self._readers = [LogReader(self.files, COPIES), LogReader(self.files, LOG)]
        self._invalid: list[Damage] = []

    # Reading the log

    def refresh(self, skip: WriterId | None = None) -> bool:
        """Read what all writers except `skip` have added, and return whether there was anything."""
        changed = not (self.files.numbered or self.added) and self._restore()
        with self.changing():
            for reader in self._readers:
                for writer, lines in reader.read(skip):
                    self.add(writer, lines)
                    changed = changed or bool(lines)
            if changed:
                self._check_last_blobs(skip)
        self.label_files.refresh()
        return changed

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Hold the lock, and mark the index as inconsistent if the block is cut short."""
        with self.lock:
            try:
                yield
            except BaseException:
                self.is_inconsistent = True
                raise

    def add(self, writer: WriterId, lines: Lines) -> None:
        """Decode lines that a writer has appended, and add their records."""
        decode, add = schema.decode_entry, self.add_record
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
        """Add one record. `is_own` says that this process wrote it. A dry run has no positions."""
        self.added += 1
        if (handlers := _HANDLERS.get(type(record))) is None:
            return self._add_general(writer, record, position)
        count, add = handlers
        if (number := self._loaded.get(record.key)) is None:
            (number,) = self.directory.add_keys([key := record.key])
            if self._has_all:
                self._loaded[key] = number
            elif is_own or key in self._loaded or _is_of(key, self.shard):
                self._load(key, number)
            else:
                add, self._foreign = None, None
        if count is _COUNT_STEP and record.id and record.spent:
            self._spend_once(record)
        count(self.totals, writer, record)
        if add:
            add(self._slots, writer, record, position)
        if position:
            self.directory.add_record(number, position)

    def _spend_once(self, step: StepEntry) -> None:
        """Cancel a step's cost if another shard has already saved the same reply from a batch."""
        others = self.of(step.key).steps_like(step).get(slot_of(step.key, step.repeat), ())
        if any(other.id == step.id for other in others):
            step.spent = None

    def _add_general(self, writer: WriterId, record: Any, position: int) -> None:
        """Add a record that concerns the whole run."""
        if type(record) is FileRecord:
            self.user_files.add(writer, record)
            self.file_records[writer, record.order] = writer, record
        elif type(record) is Chunk:
            try:
                self.chunks.add(record, position)
            except schema.UNDECODABLE as error:
                self._report(position, f"not a valid chunk: {error}")
        else:
            if type(record) is Header:
                self._check_versions(record)
            self._control_records.setdefault((writer, record.order), record)

    def _reject(self, position: int, line: bytes, error: Exception) -> None:
        """Deal with a line whose checksum holds but which is not a valid record."""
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
        """Find the blobs that a power cut destroyed, and forget the records that need them."""
        synced = {*self.ends(), own}
        lost = unsynced_blobs(self.totals, self.blobs, synced)
        lost |= unplaced_blobs(self.files, self._readers[1], self.directory, synced)
        if lost != self.lost:
            self.lost, self._slots = lost, SlotEntries(set(lost))
            self._loaded, self._has_all, self._foreign = {}, False, None

    # The snapshot

    def _restore(self) -> bool:
        """Load the snapshot if it matches the log, and return whether it did."""
        snapshot = read_snapshot(self.storage)
        if snapshot is None or not self._fits(snapshot.state):
            return False
        state, records, loose, self.directory, self.table = snapshot
        for bookmark in state.bookmarks:
            base = self.files.add(bookmark.name, bookmark.writer)
            for reader in self._readers if bookmark.prefix.size else ():
                reader.resume(bookmark, base)
        for writer, record in records:
            self._add_general(writer, record, 0)
        self.chunks.places, self._invalid = state.chunks, state.invalid
        self.totals.restore(state.totals)
        self.totals.loose.update(loose)
        self._has_all = False
        return True

    def _fits(self, state: LogState) -> bool:
        """Return whether the log's files still begin with the bytes that a snapshot covers."""
        read = [bookmark for bookmark in state.bookmarks if bookmark.prefix.size]
        if not all(reader.can_resume(read) for reader in self._readers):
            return False
        kept = check_prefixes(self.storage, {bookmark.name: bookmark.prefix for bookmark in read})
        self.files.kept = kept or {}
        return kept is not None

    def snapshot(self, written: dict[str, int]) -> Snapshot:
        """Return the contents of a snapshot. Hold the lock until a `SnapshotWriter` has them.

        `written` says how many lines this process has appended in each folder.
        """
        files = self.files.numbered[:]
        bookmarks, last = [], {name: number for number, (name, _) in enumerate(files)}
        for number, (name, writer) in enumerate(files):
            prefix = self.files.prefixes[name] if last[name] == number else Prefix()
            bookmark = Bookmark(name, writer, prefix, prefix.size)
            bookmark.number = written.get(name.partition("/")[0], 0)
            for reader in self._readers:
                reader.fill_in(bookmark)
            bookmarks.append(bookmark)
        state = LogState(bookmarks, self.chunks.places, self._invalid, self.totals.stored())
        records: list[GeneralRecord] = [
            (w, record) for (w, _), record in self._control_records.items()
        ]
        records += self.file_records.values()
        loose = {writer: ids.copy() for writer, ids in self.totals.loose.items()}
        return Snapshot(state, records, loose, self.directory, self.table)

    # The records of single examples

    def of(self, key: Any) -> SlotEntries:
        """Return entries that include all records of this key, or of this slot's key.

        A finished example's entries may be unloaded at any moment, so hold the lock to read them.
        """
        if not self._has_all:
            key = key[0] if type(key) is tuple else key
            if key not in self._loaded:
                return self._look_up(key)
        return self._slots

    @property
    def all(self) -> SlotEntries:
        """Entries that include the records of every key."""
        self.load_all()
        return self._slots

    @property
    def loaded_entries(self) -> SlotEntries:
        """The entries in memory. A key with a result for its first repeat there is fully loaded."""
        return self._slots

    def blob_records(self, name: str) -> list[schema.BlobRecord]:
        with self.lock:
            return self.of(name.encode()).blobs.get(name.encode(), [])

    def numbers(self, keys: list[Any]) -> list[int]:
        """Return the numbers of these keys in the directory, adding the keys that are unknown."""
        known: list[Any] = list(map(self._loaded.get, keys))
        if None not in known:
            return known
        others = iter(self.directory.add_keys(compress(keys, map(is_, known, repeat(None)))))
        return [next(others) if number is None else number for number in known]

    def expect(self, key: Key, number: int) -> None:
        """Note the number of a key that is about to get records, which saves hashing it again."""
        if not self.directory.newest[number]:
            self._loaded[key] = number

    def load_all(self) -> None:
        with self.lock:
            if not self._has_all:
                # Some records of loaded keys may not have reached the storage yet.
                numbers = (number for number in self._loaded.copy().values() if number is not None)
                held = set(chain.from_iterable(map(self.directory.positions, numbers)))
                batches = self.directory.all_positions()
                if held:
                    batches = (list(filterfalse(held.__contains__, some)) for some in batches)
                found: dict[AnyKey, int | None] = {}
                self._slots.add_all(self._read(batches, found))
                self._loaded |= found
                self._has_all, self._loads = True, 0

    def unload(self, keys: list[AnyKey], records: int) -> None:
        """Drop these keys' entries from memory, unless a key has a record that is not saved yet.

        Only the directory's first `records` records are known to be readable from the storage.
        """
        with self.lock:
            self._has_all, self._foreign = False, None
            loaded, newest, dropped = self._loaded, self.directory.newest, []
            for key in keys:
                if (number := loaded.get(key)) is not None and newest[number] <= records:
                    del loaded[key]
                    dropped.append(key)
            self._slots.drop(dropped)

    def unload_all(self, most: int) -> None:
        """Drop every key's entries if more than `most` keys are loaded. This is for readers."""
        with self.lock:
            if len(self._loaded) > most:
                self._slots, self._loaded = SlotEntries(set(self.lost)), {}
                self._has_all, self._foreign, self._loads = False, None, 0

    def _look_up(self, key: AnyKey) -> SlotEntries:
        with self.lock:
            if key in self._loaded:  # Another thread has just loaded the key.
                return self._slots
            if self._foreign and self._foreign[0] == key:
                return self._foreign[1]
            if (number := self.directory.number(key)) < 0:
                return self._slots
            if self.shard and type(key) is not bytes and not _is_of(key, self.shard):
                # A shard keeps only the last key that it has read of the other shards.
                self._foreign = key, self._read([self.directory.positions(number)], {})
                return self._foreign[1]
            self._load(key, number)
            return self._slots

    def _load(self, key: AnyKey, number: int) -> None:
        if self.directory.newest[number] and key not in self._loaded:
            self._loads += 1
            if not self.shard and self._loads > _FEW_KEYS + len(self.directory.newest) // 10:
                self.load_all()
            else:
                self._slots.add_all(self._read([self.directory.positions(number)], {}))
        self._loaded[key] = number

    def _read(self, batches: Iterable[list[int]], found: dict[AnyKey, int | None]) -> SlotEntries:
        """Read the records of keys that are not loaded, and add those keys to `found`.

        The records go into new entries, so that an error leaves no key half loaded.
        """
        slots, writer_of, loaded = SlotEntries(set(self.lost)), self.files.writer, self._loaded
        for positions in batches:
            records = map(schema.decode_entry, self.files.lines(positions, may_be_kept=True))
            for position, record in zip(positions, records, strict=True):
                if record.key not in loaded:
                    found[record.key] = None
                    ADDERS[type(record)](slots, writer_of(position), record, position)
        return slots

    def loaded_results(self) -> Iterable[ResultEntry]:
        """Return each loaded slot's newest result. Results that are not durable are all loaded."""
        return self._slots.results.values()

    def chain(self, slot: Slot) -> Iterator[ResultEntry]:
        """Yield a slot's outputs and errors, the newest first."""
        with self.lock:
            entry = self.of(slot).results.get(slot)
        while entry is not None:
            yield entry
            entry = entry.older

    def steps(self, slot: Slot) -> list[StepEntry]:
        with self.lock:
            return self.of(slot).steps.get(slot, [])

    def order(self, position: int) -> tuple[WriterId, int]:
        """Return a sort key for a record: by writer, and then by place in the writer's file."""
        return self.files.writer(position), position

    def read(self, position: int) -> Any:
        """Read the full record at a position."""
        try:
            return schema.decode_full(self.files.line(position))
        except schema.UNDECODABLE as error:
            name, offset, _ = self.files.locate(position)
            raise Damaged(f"The record at byte {offset:,} of {name} is invalid: {error}") from error

    # The whole run

    def damage(self) -> tuple[list[Damage], list[Damage]]:
        """Return the damaged places, and the torn tails."""
        log_first = self._readers[::-1]
        damaged = [damage for reader in log_first for damage in reader.damaged]
        damaged += sorted(self._invalid, key=lambda damage: (damage.file, damage.offset))
        torn = [tail for reader in log_first for tail in reader.torn]
        damaged += self.blobs.damaged + self.label_files.damaged
        return damaged, torn + list(self.lost.values()) + self.label_files.torn

    def writers(self) -> list[WriterId]:
        read = {writer for reader in self._readers for writer in reader.names}
        return sorted(read | {writer for writer, _ in self._control_records})

    def file_names(self, writer: WriterId) -> list[str]:
        """Return the names of the files that a writer may have left unsynced."""
        packs = {f"{BLOBS}/{blob.file}" for blob in self.totals.unsynced.get(writer, ())}
        return [
            *packs,
            *(name for reader in self._readers for name in reader.names.get(writer, ())),
        ]

    def control_records(self, kind: type[S]) -> list[tuple[WriterId, S]]:
        """Return the control records of one kind with their writers, oldest first."""
        ordered = sorted(self._control_records.items(), key=lambda item: item[0])
        return [(writer, record) for (writer, _), record in ordered if isinstance(record, kind)]

    def identities_with_work(self) -> set[str]:
        """Return the identities that have a saved step or a final result."""
        stamps = self.totals.stamps.values()
        return {stamp[: schema.IDENTITY_DIGITS] for some in stamps for stamp in some}

    def ends(self) -> dict[WriterId, schema.End]:
        """Return the end record of each writer that closed the run."""
        return dict(self.control_records(schema.End))


def _is_of(key: AnyKey, shard: Shard | None) -> bool:
    return shard is None or (not isinstance(key, bytes) and in_shard(key, shard))


def unsynced_blobs(totals: Totals, blobs: Blobs, synced: Writers) -> Lost:
    """Return the blobs whose bytes did not reach the disk before a power cut.

    A record that names such a blob was never acknowledged, so it is void and does not count as
    damage. Writers in `synced` are not checked: they closed the run, or are this process.
    """
    return {
        (writer, blob.name): Damage(f"{BLOBS}/{blob.file}", blob.offset, UNFINISHED)
        for writer, last in totals.unsynced.items()
        for blob in (() if writer in synced else last)
        if isinstance(blobs.packed(blob), Damage)
    }


def unplaced_blobs(files: Files, log: LogReader, directory: Directory, synced: Writers) -> Lost:
    """Return the blobs whose `blob` record a power cut garbled. Only damaged logs are searched."""
    damaged = {damage.file for damage in log.damaged}
    writers = {
        w for w, names in log.names.items() if w not in synced and damaged.intersection(names)
    }
    stored = files.storage.list(BLOBS).files if writers else {}
    packs = {w: pack for w in writers if (pack := w.file_name(None, PACK_SUFFIX)) in stored}
    if not packs:
        return {}
    lost = {}
    for positions in directory.all_positions():
        theirs = [position for position in positions if files.writer(position) in packs]
        for position, line in zip(theirs, files.lines(theirs), strict=True):
            writer, record = files.writer(position), schema.decode_entry(line)
            named = (getattr(record, member, None) for member in ("blobs", "input_blobs"))
            for name in (name for names in named for name in names or () if name not in stored):
                # A later writer's copy of the blob must not revive a result that was replaced.
                copies = directory.positions(directory.number(name.encode()))
                if all(files.writer(copy) > writer for copy in copies):
                    lost[writer, name] = Damage(f"{BLOBS}/{packs[writer]}", 0, UNFINISHED)
    return lost
