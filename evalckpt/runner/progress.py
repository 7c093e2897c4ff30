"""The notes and the progress bar that a run shows on stderr."""

import sys
import threading
import time
from array import array
from collections.abc import Sequence
from typing import Any

from evalckpt.analysis.history import is_score_of
from evalckpt.analysis.overview import number
from evalckpt.analysis.run_notes import batch_state
from evalckpt.records.schema import MONEY, Error
from evalckpt.runner.job.failures import OUTAGE
from evalckpt.runner.plan.planner import Job, Planner
from evalckpt.store.write.recorder import Recorder
from evalckpt.text import amount, brief, count, tell

RESUMING = "Resuming"  # the first word of the note on what a start has left to do
_SHOWN_SCORES = 3
_SHOWN_ERRORS = 5


def _is_watched() -> bool:
    try:
        return sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")
    except (AttributeError, ValueError):
        return False


def _new_bar(total: int | None, restored: int, figures: Sequence[str] = ()) -> Any:
    from evalckpt.runner.bar import Bar

    return Bar(total, restored, figures)


class Display:
    """Shows notes and a bar. `wanted` is `True` for both and `False` for neither.

    With `None`, notes are shown, and the bar only in a terminal or a notebook.
    """

    def __init__(self, wanted: bool | None) -> None:
        self.is_shown = _is_watched() if wanted is None else bool(wanted)
        self._is_silent = wanted is not None and not wanted
        self._bar: Any = None
        self._noted: dict[str, object] = {}

    def note(self, message: str) -> None:
        """Say something that may come up many times, on any thread, only once."""
        if self._noted.setdefault(message, mark := object()) is mark:
            self.say(message)

    def say(self, message: str) -> None:
        if self._bar is not None:
            with self._bar.external_write_mode(sys.stderr):
                tell(message)
        elif not self._is_silent:
            tell(message)


class SuiteProgress(Display):
    """One bar for a whole suite. Runs that have not begun are assumed to be of mean size."""

    def __init__(self, runs: int, wanted: bool | None) -> None:
        super().__init__(wanted)
        self._runs, self._ended = runs, 0
        self._sizes: list[int | None] = []
        self._tallies: dict[str, tuple[int, float, int]] = {}  # by run: failed, cost, open batches
        self._lock = threading.RLock()

    def begin_run(self, size: int | None, restored: int) -> None:
        with self._lock:
            self._sizes.append(size)
            sizes = [one for one in self._sizes if one is not None]
            total = round(sum(sizes) * self._runs / len(sizes)) if sizes == self._sizes else None
            if self._bar is None:
                self._bar = _new_bar(total, restored)
            else:  # Restored results must not count towards the speed.
                self._bar.total, self._bar.n = total, self._bar.n + restored
                self._bar.initial += restored
                self._bar.last_print_n += restored

    def advance(self, run: str, more: int, tally: tuple[int, float, int] | None) -> None:
        with self._lock:
            if tally:
                self._tallies[run] = tally
                self._describe()
            if self._bar is not None and more:
                self._bar.update(more)
            elif self._bar is not None:
                self._bar.refresh()

    def end_run(self) -> None:
        with self._lock:
            self._ended += 1
            self._describe()

    def _describe(self) -> None:
        failed, cost, batches = map(sum, zip((0, 0, 0), *self._tallies.values(), strict=True))
        parts = [f"{self._ended:,} of {count(self._runs, 'run')}", f"{failed:,} failed"]
        if cost:
            parts.append(amount(cost, MONEY))
        if batches:
            parts.append(f"batches open: {batches:,}")
        if self._bar is not None:
            self._bar.figures = parts

    def close(self) -> None:
        with self._lock:
            if self._bar is not None:
                self._bar.close()
                self._bar = None


class Progress(Display):
    """The bar of a single run, with figures that are summed from the result table's rows."""

    def __init__(self, recorder: Recorder, planner: Planner, wanted: bool | None) -> None:
        super().__init__(wanted)
        self._recorder = recorder
        self._uncounted = array("I")  # rows of the result table that the figures do not include yet
        self._counted = 0  # how many rows the figures include
        self._shown = 0  # how many rows the bar has advanced by
        if self.is_shown:
            planner.kept_rows = self._uncounted
        self._drawn = 0.0
        self._failed = self._given_up = 0
        self._graded: set[str] = set()  # the scores that have other values than yes and no
        self._sums: dict[str, list[float]] = {}
        self._errors: set[tuple[str, str]] = set()

    def start(self, total: int | None) -> None:
        if self.is_shown:
            self._bar = _new_bar(total, self._new_rows(), self._figures())

    def _new_rows(self) -> int:
        """Return how many rows have been finished or restored since the last call."""
        before, self._shown = self._shown, self._counted + len(self._uncounted)
        return self._shown - before

    def _count(self) -> None:
        """Add the rows that have been finished or restored to the figures."""
        if not self._uncounted:
            return
        rows = self._recorder.resolver.rows(self._uncounted[:])
        del self._uncounted[:]
        self._counted += len(rows)
        self._given_up += rows.count("gave_up")
        for group in rows.groups:
            if group.shape.status == "failed":
                self._failed += len(group.rows)
            for name, values in rows.scores(group):
                self._count_scores(name, values, len(group.rows))

    def _count_scores(self, name: str, values: list[Any], rows: int) -> None:
        """Add one score of some rows. `values` has each row's value, or one for all."""
        if values[0] is not None:
            tally = self._sums.setdefault(name, [0, 0])
            tally[0] += sum(values) * (rows // len(values))
            tally[1] += rows
            if not set(values) <= {0, 1}:
                self._graded.add(name)

    def _figures(self) -> list[str]:
        """Return the figures beside the bar. A narrow terminal shows only the first ones."""
        self._count()
        means, lower = [], self._recorder.rules.header.lower_is_better
        for name, (total, rows) in list(self._sums.items())[:_SHOWN_SCORES]:
            given_up = 0 if name in self._graded else self._given_up
            total += given_up if is_score_of(name, lower) else 0
            means.append(f"{brief(name, 24)} {number(total / (rows + given_up))}")
        parts, spending = [f"{self._failed:,} failed"], self._recorder.spending
        if (cost := spending.total().get(MONEY)) is not None:
            more = " and more" if spending.unpriced_models() else ""
            parts.append(amount(cost, MONEY) + more)
        if batches := self._recorder.batches.open():
            which = "batch" if len(batches) == 1 else f"{len(batches):,} batches, the oldest"
            parts.append(f"{which} {batch_state(batches[0])}")
        return parts + means

    def refresh(self) -> None:
        """Redraw the bar while the run is only waiting."""
        if self._bar is not None and time.monotonic() - self._drawn > 0.5:
            self._drawn = time.monotonic()
            self._bar.figures = self._figures()
            self._bar.refresh()

    def add(self, row: int) -> None:
        """Show that a row of the result table is finished."""
        if self._bar is None:
            return
        self._uncounted.append(row)
        if time.monotonic() - self._drawn > 0.05:
            self._drawn = time.monotonic()
            self._bar.figures = self._figures()
        self._bar.update(self._new_rows())  # This includes the restored rows of a stream.

    def error(self, who: str, job: Job, error: Error) -> None:
        """Show the first error of each kind at once, since the user may want to stop."""
        if (who, error.type) not in self._errors and len(self._errors) < _SHOWN_ERRORS:
            self._errors.add((who, error.type))
            how = "went on after an error" if error.type == OUTAGE else "failed"
            self.say(f"{who} {how} on key {job.id.key!r:.60}: {brief(str(error), 300)}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.update(self._new_rows())
            self._bar.figures = self._figures()
            self._bar.close()
            self._bar = None


class MemberProgress(Progress):
    """The progress of one run in a suite, which is shown on the suite's bar."""

    def __init__(self, recorder: Recorder, planner: Planner, suite: SuiteProgress) -> None:
        super().__init__(recorder, planner, suite.is_shown)
        self._suite = suite
        self._label = recorder.storage.label

    def say(self, message: str) -> None:
        self._suite.say(message if self._label in message else f"{self._label}: {message}")

    def start(self, total: int | None) -> None:
        if self.is_shown:
            self._suite.begin_run(total, self._new_rows())

    def _advance(self, more: int, seconds: float) -> None:
        """Advance the suite's bar, with fresh figures if the last are `seconds` old."""
        tally = None
        if time.monotonic() - self._drawn >= seconds:
            self._drawn, recorder = time.monotonic(), self._recorder
            self._count()
            tally = (
                self._failed,
                recorder.spending.total().get(MONEY, 0),
                len(recorder.batches.open()),
            )
        if self.is_shown and (more or tally):
            self._suite.advance(self._label, more, tally)

    def refresh(self) -> None:
        self._advance(0, 0.5)

    def add(self, row: int) -> None:
        self._uncounted.append(row)
        self._advance(self._new_rows(), 0.05)

    def close(self) -> None:
        self._advance(self._new_rows(), 0)
