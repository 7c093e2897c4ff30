"""Appending lines to a sequence file. A background thread makes many lines durable at once."""

import os
import threading
from abc import ABC, abstractmethod
from collections import deque
from time import monotonic
from weakref import WeakSet

from evalckpt.errors import EvalckptError, StorageError, Unstorable
from evalckpt.fs.system import after_fork, wait_for
from evalckpt.log.files import LENGTH_BITS, Files, WriterId
from evalckpt.log.lines import MAX_LINE, frame

MAX_UNSAVED_BYTES = 32 << 20
MAX_UNSAVED_SECONDS = 2.0
SYNC_SECONDS = 0.05  # how long lines may gather before a sync that no one is waiting for
PART_SECONDS = 1.0
PART_BYTES = 4 << 20
PACK_SUFFIX = "zst"
_LINES_SUMMED_AT_ONCE = 64  # One checksum of many lines is far quicker than one for each.
_MAX_BODY = MAX_LINE - 64


class SequenceWriter(ABC):
    """Appends lines from any thread. Lines with a number below `saved` are durable."""

    gather_seconds: float

    def __init__(self, is_pack: bool) -> None:
        """With `is_pack`, the file holds the given bytes as they are, and not as lines."""
        # The blob pack, whose bytes must be durable before this file's lines are.
        self.follows: SequenceWriter | None = None
        self._is_pack = is_pack
        self.appended = 0
        self.saved = 0
        self.last_saved_position = self._last_position = -1
        self.failure: EvalckptError | None = None
        self._unsaved_bytes = 0
        self._unsaved_since: float | None = None  # when the oldest unsaved line was appended
        self._process = os.getpid()
        self._closed = False
        self._lock = threading.Lock()
        self._waiters: deque[tuple[int, threading.Lock]] = deque()
        self._work = threading.Event()
        self._hurry = threading.Event()
        self._ended = threading.Event()  # set once the file is closed or has failed
        _writers.add(self)
        threading.Thread(target=self._run, name="evalckpt-flush", daemon=True).start()

    @abstractmethod
    def _write(self, line: bytes, awaited: bool) -> int:
        """Write or queue a line while the lock is held, and return its position."""

    @abstractmethod
    def _flush(self) -> int:
        """Make lines durable without holding the lock. Return how many lines are durable."""

    def update_prefix(self) -> None:  # noqa: B027
        """Make the file's `Prefix` cover all that has been appended."""

    def _release(self) -> None:  # noqa: B027
        """Close the file."""

    def append(self, body: bytes, awaited: bool = False) -> int:
        """Append a record and return its position. The record is durable only after `sync`.

        `awaited` promises that `sync` comes next, so the write may be shared with other lines. A
        position in a pack has no length.
        """
        if len(body) + self._unsaved_bytes > MAX_UNSAVED_BYTES:
            self._make_room(body)
        with self._lock:
            if self.failure or self._closed:
                raise self.failure or StorageError("The run has been closed. Open it again.")
            line = body if self._is_pack else frame(self.appended, body)
            try:
                self._last_position = position = self._write(line, awaited)
                self.appended += 1
            except BaseException as error:
                # Half a line may be in the file, so nothing can follow it.
                self._fail(error)
                raise
            self._unsaved_bytes += len(line)
            if self._unsaved_since is None:
                self._unsaved_since = monotonic()
                self._work.set()
        return position

    def _make_room(self, body: bytes) -> None:
        """Refuse a record that is too large, or else wait for the unsaved lines."""
        if len(body) > _MAX_BODY and not self._is_pack:
            raise Unstorable(
                f"A record of {len(body):,} bytes is over the limit of {MAX_LINE >> 20} MiB. "
                "Keep keys, config and notes smaller."
            )
        self.sync()

    def sync(self) -> None:
        """Wait until all that has been appended is durable."""
        with self._lock:
            target = self.appended
            if self.saved >= target:
                return
            if self.failure:
                raise self.failure
            if not self._waiters:
                self._hurry.set()
            # Each waiter has its own lock, so a flush wakes only those whose lines it saved.
            waiter = threading.Lock()
            waiter.acquire()
            self._waiters.append((target, waiter))
        wait_for(lambda seconds: waiter.acquire(timeout=seconds))
        if self.failure and self.saved < target:
            raise self.failure

    def keeps_up(self) -> bool:
        """Return whether new work may begin without a `sync`, as little is unsaved."""
        since = self._unsaved_since
        return not self.failure and (since is None or monotonic() - since < MAX_UNSAVED_SECONDS)

    def close(self) -> None:
        if self._closed or os.getpid() != self._process:
            return
        try:
            self.sync()
        finally:
            with self._lock:
                self._closed = True
                self._work.set()
                self._hurry.set()
        if not self.failure:
            wait_for(self._ended.wait)
            if self.failure:
                raise self.failure

    def abandon(self) -> None:
        """Stop waiting for the storage. Every present and later wait raises an error."""
        with self._lock:
            self._fail(StorageError("The run was left while the storage did not answer."))

    def _fail(self, error: BaseException) -> None:
        if not isinstance(error, EvalckptError):
            error = StorageError(f"A write was cut short by {error!r}. Run again to resume.")
        self.failure = self.failure or error
        self._work.set()
        self._ended.set()
        while self._waiters:
            self._waiters.popleft()[1].release()

    def _run(self) -> None:
        for work in (self._flush_until_closed, self._release):
            try:
                work()
            except BaseException as error:
                # After a failed sync the system may drop the bytes and report success next time.
                with self._lock:
                    self._fail(error)
        self._ended.set()

    def _flush_until_closed(self) -> None:
        while self._work.wait() and not self.failure:
            self._hurry.wait(self.gather_seconds)
            if self.saved < self.appended and not self.failure:
                self._flush_once()
            with self._lock:
                if not self._waiters and not self._closed:
                    self._hurry.clear()
                if self.saved == self.appended and not self.failure:
                    self._unsaved_since = None
                    if self._closed:
                        return
                    self._work.clear()

    def _flush_once(self) -> None:
        with self._lock:
            started, size, last = monotonic(), self._unsaved_bytes, self._last_position
        saved = self._flush()
        with self._lock:
            self.saved, self.last_saved_position = saved, last
            self._unsaved_bytes -= size
            self._unsaved_since = started
            while self._waiters and self._waiters[0][0] <= saved:
                self._waiters.popleft()[1].release()


_writers: WeakSet[SequenceWriter] = WeakSet()


def _refuse_writes_of_child() -> None:
    """A forked child shares its parent's open files, and would damage them by appending."""
    for writer in _writers:
        writer._lock = threading.Lock()  # A thread that the child lacks may have held it.
        writer.failure = StorageError(
            "A forked process cannot write to a run that its parent has opened. Return the value "
            "to the parent and save it there, or open the run in each process with its own shard."
        )


after_fork(_refuse_writes_of_child)


class FileWriter(SequenceWriter):
    """Writes one file on a disk. A line reaches the system at once, so it survives a kill."""

    gather_seconds = SYNC_SECONDS

    def __init__(self, files: Files, folder: str, writer: WriterId, suffix: str) -> None:
        name = f"{folder}/{writer.file_name(None, suffix)}"
        self._file = files.storage.create(name)
        self._end = files.add(name, writer)
        self._prefix = files.prefixes[name]
        self._unsummed: list[bytes] = []  # lines that the prefix does not cover yet
        self._queued: list[bytes] = []
        super().__init__(suffix == PACK_SUFFIX)

    def _write(self, line: bytes, awaited: bool) -> int:
        position = self._end
        self._end += len(line) << LENGTH_BITS
        if not self._is_pack:
            position += len(line) - 1
            self._unsummed.append(line)
            if len(self._unsummed) == _LINES_SUMMED_AT_ONCE:
                self._add_to_prefix()
        if awaited or self._queued:
            # A write releases the GIL with the lock held, which makes other threads queue up.
            self._queued.append(line)
        else:
            self._file.write(line)
        return position

    def _add_to_prefix(self) -> None:
        lines, self._unsummed = self._unsummed, []
        self._prefix.add(b"".join(lines))

    def update_prefix(self) -> None:
        with self._lock:
            self._add_to_prefix()

    def _flush(self) -> int:
        with self._lock:
            appended, lines = self.appended, self._queued[:]
        if lines:
            self._file.write(b"".join(lines))
            with self._lock:
                del self._queued[: len(lines)]  # Only now may a line be written directly.
        if self.follows:
            self.follows.sync()
        self._file.sync()
        return appended

    def _release(self) -> None:
        self._file.close()


class SeriesWriter(SequenceWriter):
    """Uploads a series of immutable parts in order, for storage that cannot append."""

    gather_seconds = PART_SECONDS

    def __init__(self, files: Files, folder: str, writer: WriterId, suffix: str) -> None:
        self._files = files
        self._suffix = suffix
        self._folder = folder
        self._writer = writer
        self._count = 0
        self._full: list[tuple[str, bytearray]] = []
        self._begin_part()
        super().__init__(suffix == PACK_SUFFIX)

    def _begin_part(self) -> None:
        self._name = f"{self._folder}/{self._writer.file_name(self._count, self._suffix)}"
        self._base = self._files.add(self._name, self._writer)
        self._part = bytearray()
        self._count += 1

    def _end_part(self) -> None:
        if self._part:
            self._full.append((self._name, self._part))
            self._begin_part()

    def _write(self, line: bytes, awaited: bool) -> int:
        position = self._base + (len(self._part) << LENGTH_BITS)
        self._part += line
        if not self._is_pack:
            position += len(line) - 1
            self._files.prefixes[self._name].add(line)
        if len(self._part) >= PART_BYTES:
            self._end_part()
            self._hurry.set()
        return position

    def _flush(self) -> int:
        with self._lock:
            self._end_part()
            parts, self._full, appended = self._full, [], self.appended
        if self.follows:
            self.follows.sync()
        for name, part in parts:
            self._files.storage.put(name, bytes(part))
        return appended


def open_writer(
    files: Files, folder: str, writer: WriterId, suffix: str = "jsonl"
) -> SequenceWriter:
    return (FileWriter if files.storage.can_append else SeriesWriter)(files, folder, writer, suffix)
