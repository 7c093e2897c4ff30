"""When a writer takes a snapshot: at its end, and often enough that a kill leaves a recent one."""

import threading
from contextlib import suppress
from time import monotonic

from evalckpt.errors import Damaged, StorageError
from evalckpt.store.folder import SNAPSHOT
from evalckpt.store.read.headers import current_header
from evalckpt.store.read.index import Index
from evalckpt.store.read.resolver import Resolver
from evalckpt.store.read.rules import Rules
from evalckpt.store.read.snapshot import Snapshot, prepare
from evalckpt.store.write.journal import Journal

LEAST_RECORDS = 1000  # Fewer are read again in no time.
LEAST_SECONDS = 5.0
_PATIENCE = 50  # It waits so many times as long as the work took that each snapshot repeats.


class Snapshots:
    def __init__(self, index: Index, journal: Journal) -> None:
        self._index = index
        self._journal = journal
        self._due = monotonic() + LEAST_SECONDS
        self._taking = threading.Lock()

    def take_if_due(self) -> None:
        if self._index.added >= LEAST_RECORDS and monotonic() >= self._due:
            self.take()

    def take(self) -> None:
        """Nothing depends on it, so it may fail."""
        if not self._taking.acquire(blocking=False):
            return
        try:
            with suppress(StorageError, Damaged):
                self._take()
        finally:
            self._due = max(self._due, monotonic() + LEAST_SECONDS)
            self._taking.release()

    def _take(self) -> None:
        index, journal = self._index, self._journal
        with index.lock:
            if not index.added or index.is_spoiled or journal.failure or journal.refusal:
                return
            began, before = monotonic(), index.sheet
            sheet = Resolver(Rules(index, current_header(index))).lasting_sheet()
            if before is None or sheet is before:
                began = monotonic()  # No row has been worked out a second time.
            write = prepare(Snapshot(index.contents(journal.written()), index.directory, sheet))
            index.added = 0
        journal.sync_all()
        with index.storage.writing(SNAPSHOT) as file:
            write(file)
        self._due = monotonic() + _PATIENCE * (monotonic() - began)
