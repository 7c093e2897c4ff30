"""The front page of a folder of runs, which a thread keeps up to date while a page asks for it."""

import threading
from collections.abc import Callable, Iterable
from time import monotonic

from evalckpt import text
from evalckpt.analysis import overview
from evalckpt.analysis.catalogue import Runs, find_folders, relative_name
from evalckpt.analysis.report.elements import front_html, table_html
from evalckpt.analysis.run import Run
from evalckpt.analysis.run_summary import UnloadedRun
from evalckpt.analysis.unfinished import marked
from evalckpt.fs import Storage
from evalckpt.records.schema import MONEY
from evalckpt.store.folder import MARKERS
from evalckpt.store.read.run_reader import RunReader
from evalckpt.viewer.changes import (
    Change,
    Throttle,
    new_version,
    seconds_between_checks,
    seconds_between_searches,
)
from evalckpt.viewer.followed_run import FollowedRun, problem_of

_SCAN_WAIT_SECONDS = 0.5  # how long a request waits for a scan, before it takes the page as it is
# Beyond this, finished runs are unloaded, and reopened for significance tests.
_MOST_LOADED_RESULTS = 200_000
_SLOW_RESULTS = 50_000  # Ranking a larger run takes long enough to notice.
_CELL_NAMES = ("state", "progress", "cost", "score")


def message_html(title: str, message: str) -> str:
    """A page that has only a message."""
    return front_html(overview.Overview(title, [], [message]), "", {})


def _first_score(run: Run) -> str:
    for name, score in run.summary().items():
        return f"{text.brief(name)}: {marked(overview.score_text(score), run._is_partial)}"
    return "-"


class _ListedRun(FollowedRun):
    """A run's figures for the front page. `cells` are known sooner than `run`, which is ranked."""

    def __init__(self, storage: Storage, on_cells: Callable[[int], None]) -> None:
        """`on_cells` is called with the number of results whenever `cells` have been read."""
        super().__init__(storage, watches_inbox=False)
        self.run: UnloadedRun | None = None
        self.cells = ["-"] * len(_CELL_NAMES)
        self._on_cells = on_cells
        self._reader: RunReader | None = None

    def _read(self, change: Change) -> bool:
        if change is Change.NONE and self.run is not None:
            return False
        self._reader = self._reader or RunReader(self.storage)
        view = self._reader.view()
        if change is Change.MAY_HAVE_STOPPED and view.state() == self.state:
            return False
        self._watcher.watch_baseline(view)
        run = Run(view)
        cost = text.amount(run.usage[MONEY], MONEY) if MONEY in run.usage else "-"
        self.state = run.state
        self.cells = [self.state, overview.progress(run.counts), cost, _first_score(run)]
        self._on_cells(len(view.result_table))
        self.run = UnloadedRun(run)
        self.run.keep_loaded(view)
        return True

    def _close(self) -> None:
        self.run = self._reader = None

    def unload(self) -> None:
        self._reader = None
        if self.run is not None:
            self.run.unload()


class ServedFolder:
    """The leaderboard of the runs under `root`. Only the scanning thread touches the runs."""

    def __init__(self, root: Storage, empty_message: str) -> None:
        self.has_become_a_run = False
        self._root, self._empty_message = root, empty_message
        self._runs: dict[str, _ListedRun] = {}
        self._not_begun: list[str] = []
        # Searching the whole folder costs more than following the runs that are at work.
        self._searches, self._scans = Throttle(factor=20, most_seconds=60), Throttle()
        self._lock = threading.Lock()
        self._scanner: threading.Thread | None = None
        self._is_drawn, self._previewed_at = False, monotonic()
        self._html, self._version = message_html(root.label, "Looking for runs…"), new_version()

    def heading(self) -> str:
        self._scan_if_due()
        return self._html

    def version(self) -> str:
        self._scan_if_due()
        return self._version

    def _scan_if_due(self) -> None:
        with self._lock:
            is_busy = self._scanner and self._scanner.is_alive()
            if is_busy or not self._scans.is_due(seconds_between_checks(self._root)):
                return
            scanner = self._scanner = threading.Thread(target=self._scan, daemon=True)
            scanner.start()
        scanner.join(_SCAN_WAIT_SECONDS)

    def _show(self, html: str) -> None:
        if html != self._html:
            self._html, self._version = html, new_version()

    def _scan(self) -> None:
        with self._scans.timing():
            try:
                if self._update() or not self._is_drawn:
                    self._show(self._draw())
                    self._is_drawn = True
            except Exception as error:
                self._show(message_html(self._root.label, problem_of(error)))
                self._is_drawn = False

    def _update(self) -> bool:
        """Bring the runs up to date, and return whether anything has changed."""
        before = list(self._runs), self._not_begun
        if self._searches.is_due(seconds_between_searches(self._root)):
            with self._searches.timing():
                self._search()
                changes = {one: one.check() for one in self._runs.values()}
        else:
            changes = {one: one.check() for one in self._runs.values() if one.is_live}
        has_changed, loaded = before != (list(self._runs), self._not_begun), 0
        for one in self._runs.values():
            if one in changes:
                has_changed |= one.update(changes[one])
            loaded += 0 if one.run is None else one.run.counts.total or one.run.counts.done
            if loaded > _MOST_LOADED_RESULTS and not one.is_live:
                one.unload()
        return has_changed

    def _search(self) -> None:
        folders, self._not_begun = find_folders(self._root, MARKERS)
        if folders[:1] == [self._root]:
            self.has_become_a_run = True
            return
        is_first = not self._runs
        self._runs = {
            f.label: self._runs.get(f.label) or _ListedRun(f, self._preview_if_due) for f in folders
        }
        if self._runs and is_first and not self._is_drawn:
            self._preview()

    def _preview_if_due(self, results: int) -> None:
        is_due = results > _SLOW_RESULTS or monotonic() - self._previewed_at > _SCAN_WAIT_SECONDS
        if is_due and not self._is_drawn:
            self._preview()

    def _preview(self) -> None:
        """Show what has been read so far, so that each run can be opened before the ranking."""
        note = f"Reading the scores of {text.count(len(self._runs), 'run')}…"
        self._show(message_html(self._root.label, note) + self._table_html(self._runs.values()))
        self._previewed_at = monotonic()

    def _draw(self) -> str:
        listed = self._runs.values()
        unreadable = {one.storage.label: one.problem for one in listed if one.problem}
        opened = [one.run for one in listed if one.run is not None]
        runs = Runs(self._root.label, opened, unreadable, self._not_begun)
        unfinished = [one for one in listed if one.run is not None and one.state != "complete"]
        return runs._front_html(self._empty_message) + self._table_html(unfinished)

    def _table_html(self, listed: Iterable[_ListedRun]) -> str:
        """A table of the progress that a leaderboard does not show."""
        rows = [[relative_name(self._root.label, one.storage.label), *one.cells] for one in listed]
        links = {(number, 0): row[0] for number, row in enumerate(rows, 1)}
        return table_html([["run", *_CELL_NAMES], *rows], links) if rows else ""
