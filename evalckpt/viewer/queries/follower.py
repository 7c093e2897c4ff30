"""Keeps a run's figures and scans up to date, between requests and in a thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from evalckpt.errors import EvalckptError
from evalckpt.store.read import live
from evalckpt.store.read.run_reader import RunReader
from evalckpt.store.unlogged import UnloggedSteps
from evalckpt.viewer.queries.figures import RunWithSlowFigures, SlowFigures
from evalckpt.viewer.queries.listing import Listing
from evalckpt.viewer.queries.scans import Cache, Scan, Scans

_SCAN_SECONDS = 0.1  # A request spends this long on the scans that it needs, before it answers.


class Follower:
    """Has the run as it was last read. Hold `exclusive` to use any of the attributes."""

    def __init__(self, reader: RunReader) -> None:
        self._reader, self._slow = reader, SlowFigures()
        self._lock, self._turnstile = threading.Lock(), threading.Lock()
        self._wanted: list[Scan] = []  # the scans that the last request needs
        self._is_scanning = self._is_closed = self._has_news = False
        self.view = reader.view()
        self._seen = self.view.version
        self._unlogged = UnloggedSteps(self.view.storage)
        self._unlogged.refresh()
        self._rebuild(None)
        with self.exclusive():
            self._scan(self.scans.standing)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Keep every other thread from using the run."""
        # A waiting request holds `_turnstile`, so the scan thread cannot retake the lock first.
        with self._turnstile:
            self._lock.acquire()
        try:
            yield
        finally:
            self._lock.release()

    def _rebuild(self, changed_rows: list[int] | None, have_keys_moved: bool = False) -> None:
        """Compute the figures of `view`, and have the scans read the rows that changed, or all."""
        self._unlogged.attach_to(self.view)
        self.run = RunWithSlowFigures(self.view, self._slow)
        side = self.side = self.run.side()
        if changed_rows is None:
            self.scans, self._wanted = Scans(side), []
        else:
            self.scans.mark(side, side.layout.places_of(changed_rows), have_keys_moved)
        self.listing, self.cache = Listing(side, self.scans), Cache()
        live.unload_records(self.view)

    def refresh(self, recomputes: bool) -> bool:
        with self.exclusive():
            view, stepped = self._reader.view(), self._unlogged.refresh()
            if has_changed := (seen := view.version) != self._seen or recomputes:
                before, after = self.side.result_table, view.result_table
                changed = after.changed_since(before.cursor)
                needs_full_scan = (
                    len(after) < len(before) or len(changed) == len(after) or not view.width
                )
                have_keys_moved = after.cursor.stored is not before.cursor.stored
                self.view, self._seen, self._has_news = view, seen, True
                self._rebuild(None if needs_full_scan else changed, have_keys_moved)
            elif self.run.figures and self.run.figures is not self._slow.latest:
                self._has_news = True
                self._rebuild([])
            if stepped:
                self._has_news = True
                places = sorted({*map(self.view.place_of, stepped)} - {-1})
                self._unlogged.attach_to(self.view)
                self.scans.mark(self.side, places, have_keys_moved=False)
            self._scan(self._scans_by_priority() if has_changed or stepped else [])
            has_news, self._has_news = self._has_news, False
            return has_news

    @property
    def is_busy(self) -> bool:
        return self._has_news or self.run.is_behind or self._unfinished_scan() is not None

    def close(self) -> None:
        self._is_closed = True

    def prioritise(self, scans: list[Scan]) -> None:
        """Put the scans that a request needs first, and advance them for a moment."""
        self._wanted = scans
        self._has_news |= any(not scan.is_done for scan in self.scans.standing)
        self._scan(scans)
        self._has_news |= any(not scan.is_done for scan in scans)  # The page must ask again.

    def _scans_by_priority(self) -> list[Scan]:
        """Last come the scans that only another tab may be waiting for."""
        scans = self.scans
        return [scans.progress, *self._wanted, *scans.standing, *scans.recently_demanded()]

    def _unfinished_scan(self) -> Scan | None:
        return next((scan for scan in self._scans_by_priority() if not scan.is_done), None)

    def _scan(self, scans: list[Scan]) -> None:
        """Advance these scans for a moment, which in most runs is enough to finish them."""
        deadline = monotonic() + _SCAN_SECONDS
        for scan in scans:
            while not scan.is_done and monotonic() < deadline:
                scan.step(self.side)
        self._start_background_work()

    def _start_background_work(self) -> None:
        self._slow.read_if_due(self.view)
        if not self._is_scanning and self._unfinished_scan():
            self._is_scanning = True
            threading.Thread(None, self._scan_in_background, "evalckpt-scan", daemon=True).start()

    def _scan_in_background(self) -> None:
        while True:
            with self.exclusive():
                self._is_scanning = False
                if self._is_closed or not (scan := self._unfinished_scan()):
                    return
                try:
                    scan.step(self.side)
                except EvalckptError:  # The storage has failed. The next refresh tries again.
                    return
                self._is_scanning = self._has_news = True
