"""Notices cheaply that a run has changed, and limits how often that is checked."""

import enum
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from evalckpt.analysis.baseline import baseline_path
from evalckpt.errors import EvalckptError
from evalckpt.fs import Storage
from evalckpt.records.schema import StoredDecision
from evalckpt.store.folder import INBOX, LABELS, LOG
from evalckpt.store.read.decisions import last_decision
from evalckpt.store.read.revisions import locate
from evalckpt.store.read.view import View

_DISK_SECONDS = 0.25
_BUCKET_SECONDS = 0.8
_BUCKET_SEARCH_SECONDS = 5.0  # A search of a folder makes several requests for each run.
_QUIET_SECONDS = 300.0  # After this long with no record, a writer elsewhere may have been killed.


def new_version() -> str:
    """A name for what the page should show now. The page redraws when the name changes."""
    return os.urandom(8).hex()


def seconds_between_checks(storage: Storage) -> float:
    return _BUCKET_SECONDS if storage.has_slow_requests else _DISK_SECONDS


def seconds_between_searches(folder: Storage) -> float:
    return _BUCKET_SEARCH_SECONDS if folder.has_slow_requests else _DISK_SECONDS


class Throttle:
    """Spaces out a repeated job, by `factor` times as long as it took, up to `most_seconds`."""

    def __init__(self, factor: float = 1, most_seconds: float = 1) -> None:
        self._factor, self._most_seconds = factor, most_seconds
        self._ended, self._pause = -math.inf, 0.0

    def is_due(self, least_seconds: float) -> bool:
        return time.monotonic() - self._ended >= max(least_seconds, self._pause)

    @contextmanager
    def timing(self) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self._ended = time.monotonic()
            self._pause = min(self._factor * (self._ended - began), self._most_seconds)


class Change(enum.IntEnum):
    NONE = enum.auto()
    MAY_HAVE_STOPPED = enum.auto()  # A kill changes no file, so the reader must probe the lock.
    GROWN = enum.auto()  # An open reader can take in what is new.
    BASELINE_CHANGED = enum.auto()  # The decision of `until` must be checked again.
    REPLACED = enum.auto()  # A file is gone or shorter, so the run must be opened again.


def _sizes(storage: Storage, folder: str) -> dict[str, int]:
    return {name: n for name, n in storage.list(folder).files.items() if not name.startswith(".")}


class RunWatcher:
    """Compares the names and sizes of a run's files with those of the last check."""

    def __init__(self, storage: Storage, watches_inbox: bool) -> None:
        self._storage, self._watches_inbox = storage, watches_inbox
        self._sizes: dict[str, dict[str, int]] = {}
        self._changed_at = time.monotonic()
        self._decision: StoredDecision | None = None
        self._baseline_files: object = None

    def expects_records(self, state: str) -> bool:
        is_quiet = time.monotonic() - self._changed_at > _QUIET_SECONDS
        return state == "running" or (state == "unknown" and not is_quiet)

    def watch_baseline(self, view: View) -> None:
        """Also watch what the view's decision compared with. Call this before checking that."""
        if (decision := last_decision(view)) != self._decision:
            self._decision = decision
            self._baseline_files = self._list_baseline()

    def check(self, state: str) -> Change:
        """Call this before reading the run, so that nothing written in between is missed."""
        change = self._compare(LOG)
        if self._watches_inbox and state == "unknown":  # A running run is read at each check.
            # The driver removes the steps that it has logged, which does not replace the run.
            change = max(change, min(self._compare(INBOX), Change.GROWN))
        if change is not Change.NONE:
            self._changed_at = time.monotonic()
        stop = Change.MAY_HAVE_STOPPED if state == "running" else Change.NONE
        return max(change, stop, self._compare(LABELS), self._compare_baseline())

    def _compare(self, folder: str) -> Change:
        before = self._sizes.get(folder)
        now = self._sizes[folder] = _sizes(self._storage, folder)
        if before is None or any(now.get(name, -1) < size for name, size in before.items()):
            return Change.REPLACED
        return Change.NONE if before == now else Change.GROWN

    def _compare_baseline(self) -> Change:
        before, self._baseline_files = self._baseline_files, self._list_baseline()
        return Change.NONE if before == self._baseline_files else Change.BASELINE_CHANGED

    def _list_baseline(self) -> object:
        """A value that changes when the baseline's files do, or `None` if they cannot be seen."""
        decision = self._decision
        path = baseline_path(self._storage, decision) if decision else ""
        if not (decision and path and self._storage.may_follow(path)):
            return None
        with suppress(EvalckptError, OSError):
            if decision.baseline_is_table:
                return (found := os.stat(path)).st_size, found.st_mtime_ns
            folder = locate(path, None, self._storage.confine)[0]
            return _sizes(folder, LOG), _sizes(folder, LABELS)
        return None
