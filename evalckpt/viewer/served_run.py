"""One run that the page shows: kept up to date, and opened again if it is replaced."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from evalckpt.analysis.baseline import is_out_of_reach
from evalckpt.analysis.overview import state_text
from evalckpt.errors import NotARun, StorageError
from evalckpt.fs import Storage
from evalckpt.store.labels import NewLabel
from evalckpt.store.read.decisions import last_decision
from evalckpt.store.read.run_reader import RunReader
from evalckpt.viewer.changes import Change, Throttle, new_version, seconds_between_checks
from evalckpt.viewer.followed_run import FollowedRun
from evalckpt.viewer.queries import RunQueries

_UNCHECKED_BASELINE = (
    "The baseline lies outside the viewed folder, so the viewer has not checked whether it has "
    "changed since the run stopped early. `evalckpt status` checks that."
)


class ServedRun(FollowedRun):
    """Gives a run's queries to one request at a time, since a reader is not thread-safe.

    The run is opened on first use. It is checked for changes only while a page asks about it.
    """

    def __init__(self, storage: Storage, revision: str | None, name: str) -> None:
        super().__init__(storage, watches_inbox=True)
        self._revision, self._name = revision, name
        self._lock, self._throttle = threading.Lock(), Throttle()
        self._queries: RunQueries | None = None
        self._version = new_version()

    def version(self) -> str:
        """A text that changes whenever the run does. This does not wait for a slow request."""
        if self._lock.acquire(blocking=False):
            try:
                self._refresh_if_due()
            finally:
                self._lock.release()
        return self._version

    @contextmanager
    def reading(self) -> Iterator[RunQueries]:
        """Lend the queries. Raises `NotARun` with the reason if the run does not open."""
        with self._lock:
            self._refresh_if_due()
            yield self._opened()

    def heading(self) -> str:
        """The report's heading, with the run's state under its title."""
        with self.reading() as queries:
            notes = [f"State: {state_text(self.state)}."]
            with queries.viewing() as view:
                if (decision := last_decision(view)) and is_out_of_reach(view, decision):
                    notes.append(_UNCHECKED_BASELINE)
            return queries.heading(notes)

    def label(self, score: str, label: NewLabel) -> None:
        """Label the output that the run has now, and return once the label is durable."""
        with self._lock:
            self._refresh()
            try:
                self._opened().label(score, label)
            except StorageError as error:
                raise StorageError(
                    f"The label was not saved. If {self.storage.label} is read-only, label a copy "
                    f"of it. {error}"
                ) from error
            self._refresh(at_least=Change.GROWN)

    def close(self) -> None:
        with self._lock:
            self._close()

    def _opened(self) -> RunQueries:
        if self._queries is None:
            raise NotARun(self.problem or f"{self.storage.label} was closed. Try again.")
        return self._queries

    def _close(self) -> None:
        if self._queries:
            self._queries.close()
        self._queries = None

    def _refresh_if_due(self) -> None:
        if self._throttle.is_due(seconds_between_checks(self.storage)):
            self._refresh()

    def _refresh(self, at_least: Change = Change.NONE) -> None:
        with self._throttle.timing():
            if self.update(max(self.check(), at_least)):
                self._version = new_version()

    def _read(self, change: Change) -> bool:
        if self._queries is None:
            self._queries = RunQueries(RunReader(self.storage, self._revision), name=self._name)
            has_changed = True
        elif change is not Change.NONE or self._queries.is_busy:
            has_changed = self._queries.refresh(recomputes=change is Change.BASELINE_CHANGED)
        else:
            return False
        with self._queries.viewing() as view:
            self._watcher.watch_baseline(view)
            before, self.state = self.state, view.state()
        return has_changed or before != self.state
