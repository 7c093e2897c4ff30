"""When a writer saves a snapshot: at its end, and often enough that a kill leaves a recent one."""

import threading
from contextlib import suppress
from math import inf
from time import monotonic

from evalckpt.errors import Damaged, StorageError
from evalckpt.store.folder import SNAPSHOT
from evalckpt.store.index.index import Index
from evalckpt.store.index.snapshot import SnapshotWriter
from evalckpt.store.read.headers import current_header
from evalckpt.store.read.resolver import Resolver
from evalckpt.store.read.rules import Rules
from evalckpt.store.write.journal import Journal

LEAST_RECORDS = 1000  # Fewer new records than this are quick to parse, and need no snapshot.
LEAST_SECONDS = 5.0
_PATIENCE = 50  # The pause after a snapshot is at least this many times as long as the snapshot.
_POLL_SECONDS = 0.1


class Snapshots:
    """Saves one writer's snapshots. While the writer works, they are saved in the background."""

    def __init__(self, index: Index, journal: Journal) -> None:
        self._index = index
        self._journal = journal
        self._due = monotonic() + LEAST_SECONDS
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None
        self._is_closed = self._is_abandoned = False

    def take_if_due(self) -> None:
        """Start a snapshot on a new thread if one is due. This never waits for the snapshot."""
        if self._index.added >= LEAST_RECORDS and monotonic() >= self._due:
            with self._starting:
                if not self._is_closed and monotonic() >= self._due:
                    self._due = inf
                    self._thread = threading.Thread(
                        None, self._run, "evalckpt-snapshot", daemon=True
                    )
                    with suppress(RuntimeError):  # The system has no thread to spare.
                        self._thread.start()

    def _run(self) -> None:
        began = monotonic()
        self.take()
        self._due = monotonic() + max(LEAST_SECONDS, _PATIENCE * (monotonic() - began))

    def take(self, is_last: bool = False) -> None:
        """Save a snapshot. A failure is ignored, because nothing depends on a snapshot.

        Only the last snapshot computes stale rows first. An earlier one leaves them to its reader.
        """
        index, journal = self._index, self._journal
        with suppress(StorageError, Damaged):
            with index.lock:
                if index.is_inconsistent or journal.failure or journal.refusal:
                    return
                if is_last:
                    Resolver(Rules(index, current_header(index))).update()
                writer = SnapshotWriter(index.snapshot(journal.written()))
                index.added = 0
            journal.sync_all()
            with index.storage.writing(SNAPSHOT) as file:
                writer.write(file)

    def close(self) -> None:
        """Wait for the snapshot that is being saved in the background, and start no other."""
        with self._starting:
            self._is_closed = True
        while self._thread and self._thread.is_alive() and not self._is_abandoned:
            self._thread.join(_POLL_SECONDS)

    @property
    def is_behind(self) -> bool:
        """Whether there are new records, or a background snapshot may have left stale rows."""
        return bool(self._index.added or self._thread)

    def abandon(self) -> None:
        """Make `close` return although the storage does not answer. Any thread may call this."""
        self._is_abandoned = True
