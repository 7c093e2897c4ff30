"""One writer's files: its sequence file, a copy of its control records, and its blob pack."""

import sys
import time
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import Any
from zlib import crc32

from msgspec.structs import replace

from evalckpt.errors import EvalckptError, StorageError
from evalckpt.fs import system
from evalckpt.log.files import Files, WriterId
from evalckpt.log.writer import PACK_SUFFIX, SequenceWriter, open_writer
from evalckpt.records import schema
from evalckpt.records.schema import BlobRecord, Dataset, End, Header, Record, ScoreRecord
from evalckpt.store.blobs import compress
from evalckpt.store.folder import BLOBS, COPIES, LOG
from evalckpt.store.ids import Ids
from evalckpt.store.index.directory import AnyKey
from evalckpt.store.index.index import Index
from evalckpt.store.read.dataset import Columns, add_fields
from evalckpt.version import VERSION

_CHUNKS_AT_ONCE = 128


def _git_commit() -> str | None:
    import subprocess

    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "rev-parse", "--verify", "--quiet", "HEAD"]
        return subprocess.run(command, capture_output=True, text=True, timeout=2).stdout.strip()
    return None


def _about() -> dict[str, Any]:
    """Return facts about this process. They are for people, and `host` also for lock checks."""
    return {
        "evalckpt": VERSION,
        "python": sys.version.split()[0],
        "host": system.host_name(),
        "time": round(time.time(), 3),
        "git": _git_commit() or None,
    }


class Journal:
    """Appends one writer's records to the log, and adds them to the index.

    The files are created with the first record, so a resume with nothing to do leaves no trace. In
    a dry run, records go only to the index.
    """

    def __init__(self, index: Index, *headers: Header, dry_run: bool = False) -> None:
        self.writer = WriterId.after(max((writer.epoch for writer in index.writers()), default=0))
        self.log: SequenceWriter | None = None
        self.refusal: EvalckptError | None = None
        self._copies: SequenceWriter | None = None
        self._pack: SequenceWriter | None = None
        self._packs = Files(index.storage)
        self._index = index
        self._headers = headers
        self._dry_run = dry_run
        self._order = self._files = 0
        self._stored_blobs: list[AnyKey] = []  # the blobs whose index entries are still in memory
        # Batches of keys to unload, each with how many records the log and the directory had then.
        self._unloading: deque[tuple[list[AnyKey], int, int]] = deque()
        self._has_begun = self._closed = False
        self._lock = index.lock  # Whoever holds the lock sees an index that matches the log.

    def begin(self) -> None:
        """Create the files and write the headers, unless that has been done."""
        with self._lock:
            if self._order:
                return
            if not self._dry_run:
                self.log = self.log or open_writer(self._index.files, LOG, self.writer)
                self._copies = open_writer(self._index.files, COPIES, self.writer)
            self._order = 1
            about = {} if self._dry_run else _about()
            self.append_control(
                *(replace(h, about=h.about if h.payer else about) for h in self._headers)
            )
            self._has_begun = True

    def append(self, record: Record, awaited: bool = False) -> Any:
        """Append a record, and return its index entry. The record is durable after `sync`."""
        body = schema.encode(record)
        if not self._has_begun:
            self.begin()
        entry = record if type(record) is ScoreRecord else schema.entry_of(record)
        with self._lock:
            try:
                position = 0 if self.log is None else self.log.append(body, awaited)
                self._index.add_record(self.writer, entry, position, True)
            except BaseException:
                self._index.is_inconsistent = True
                raise
        return entry

    def store_blob(self, name: str, data: bytes) -> None:
        """Store a large value. It becomes durable before any line that is appended later."""
        blobs, packed = self._index.blobs, compress(data)
        checksum = crc32(packed)
        with self._lock:
            self.begin()
            if self.log is None or name in blobs.intact:
                return
            if self._closed or self.failure:
                raise self.failure or StorageError("The run has been closed. Open it again.")
            if self._pack is None:
                self._pack = open_writer(self._packs, BLOBS, self.writer, PACK_SUFFIX)
                self.log.follows = self._pack
            file, offset, _ = self._packs.locate(self._pack.append(packed))
            record = BlobRecord(name, file.partition("/")[2], offset, len(packed), checksum)
            # A bucket gets a blob before the line that names it.
            if self._index.storage.can_append:
                record.unsynced = self._pack.appended - self._pack.saved
            self.append(record)
            blobs.intact.add(name)
            self._stored_blobs.append(record.key)

    def unload_when_saved(self, keys: Iterable[AnyKey]) -> None:
        """Have the index drop these keys' entries once their records can be read from storage."""
        if self.log is None:
            return
        with self._lock:
            batch, self._stored_blobs = [*keys, *self._stored_blobs], []
            self._unloading.append((batch, self.log.appended, self._index.directory.records))
            while self._unloading and self._unloading[0][1] <= self.log.saved:
                batch, _, records = self._unloading.popleft()
                self._index.unload(batch, records)

    def record_dataset(self, ids: Ids, columns: Columns, ended: bool, replaces: bool) -> None:
        """Record a dataset, together with the chunks that the run does not have yet."""
        names, new = ids.chunk_names(), []
        for number, name in enumerate(names):
            if name not in self._index.chunks:
                new.append(chunk := ids.chunk(number))
                add_fields(chunk, number, columns)
            if len(new) == _CHUNKS_AT_ONCE:
                self.append_control(*new)
                new = []
        self.append_control(*new, Dataset(0, names, len(ids), ended, replaces))

    def append_file(self, record: schema.FileRecord) -> None:
        """Write a `file` record to both files like a control record, but without waiting."""
        with self._index.changing():
            self.begin()
            self._files += 1
            record = replace(record, order=self._files)
            if self._copies:
                self._copies.append(schema.encode(record))
            self.append(record)

    def append_control(self, *records: schema.ControlRecord | schema.Chunk) -> None:
        """Write control records to both files, and wait until both copies are durable."""
        with self._index.changing():
            self.begin()
            bodies = []
            for record in records:
                if not isinstance(record, schema.Chunk):
                    record.order, self._order = self._order - 1, self._order + 1
                bodies.append(schema.encode(record))
            positions = [0] * len(bodies)
            for log in (self.log, self._copies):
                if log:
                    positions = list(map(log.append, bodies))
                    log.sync()
            self._index.add(self.writer, list(zip(positions, bodies, strict=True)))

    def written(self) -> dict[str, int]:
        """Bring the files' prefixes up to date, and return how many lines each folder has had."""
        logs = {LOG: self.log, COPIES: self._copies}
        for log in filter(None, logs.values()):
            log.update_prefix()
        return {folder: log.appended for folder, log in logs.items() if log}

    def sync_all(self) -> None:
        for log in (self.log, self._copies):
            if log:
                log.sync()

    @property
    def failure(self) -> EvalckptError | None:
        return self.log.failure if self.log else None

    @property
    def is_open(self) -> bool:
        return not self._closed and self.failure is None

    def fail(self, error: EvalckptError) -> None:
        """Refuse new work after a write failed elsewhere. Work in flight is still saved."""
        self.refusal = self.refusal or error

    def check(self) -> None:
        """Raise an error unless a result could be saved, and wait if the log lags behind."""
        self.begin()
        if self.log and not self.log.keeps_up():
            self.log.sync()
        if failure := self.failure or self.refusal:
            raise failure

    def sync(self) -> None:
        if self.log:
            self.log.sync()

    def abandon(self) -> None:
        for log in (self.log, self._copies, self._pack):
            if log:
                log.abandon()

    def close(self, end: End | None) -> None:
        """Close the files. Without an end record, the next writer assumes that this one crashed."""
        self._closed = True
        with ExitStack() as files:
            for log in (self._pack, self._copies, self.log):
                if log:
                    files.callback(log.close)
            # A failed write may have left a readable record in the copy alone. With no end record,
            # the next writer syncs the copy before it relies on that record.
            if end is None or self.failure or (self._copies and self._copies.failure):
                return
            if self._order or end.finished:
                self.sync()  # An end record promises that all earlier records are durable.
                self.append_control(end)
