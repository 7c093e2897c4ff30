"""A run's report, without the figures that would make a request wait for every record."""

import threading
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import NamedTuple

from evalckpt.analysis.decision import Decision
from evalckpt.analysis.metrics import MetricValue
from evalckpt.analysis.overview import Overview
from evalckpt.analysis.report.model import Report, Side
from evalckpt.analysis.run import Run
from evalckpt.store.read.decisions import has_decision_records
from evalckpt.store.read.metrics import last_metric_names
from evalckpt.store.read.view import View
from evalckpt.viewer.followed_run import problem_of

_FEW_ROWS = 5000  # Loading every record of such a run takes too little time to notice.
_PAUSE_FACTOR = 4  # The pause after a reading is at least this many times as long as the reading.
_SECONDS_AFTER_FAILURE = 5.0
_SUBJECT = "the metrics, revisions, early stop and agreement"


class _Figures(NamedTuple):
    view: View | None  # the view that they were read for
    metrics: dict[str, MetricValue]
    decision: Decision | None
    history: Overview | None
    agreement_notes: list[str]
    problem: str = ""  # why the last reading failed


def _needs_every_record(view: View) -> bool:
    has_metrics_or_decision = last_metric_names(view) or has_decision_records(view.rules)
    return bool(view.has_history() or has_metrics_or_decision or view.rules.labels)


class SlowFigures:
    """A large run's metrics, decision, history and agreement, read by a thread's own reader."""

    def __init__(self) -> None:
        self.latest = _Figures(None, {}, None, None, [])
        self._next_reading = 0.0

    def are_behind(self, view: View) -> bool:
        return self.apply_to(view) and self.latest.view is not view

    @staticmethod
    def apply_to(view: View) -> bool:
        return len(view.result_table) > _FEW_ROWS and _needs_every_record(view)

    def read_if_due(self, view: View) -> None:
        if not (self.are_behind(view) and monotonic() >= self._next_reading):
            return
        self._next_reading, began, reopen = float("inf"), monotonic(), view.bookmark()

        def read() -> None:
            try:
                run = Run(reopen())
                history, notes = run._history_overview(), run._agreement_notes()
                self.latest = _Figures(view, run.metrics, run.decision, history, notes)
            except Exception as error:  # The page shows the problem until a later try succeeds.
                if (problem := problem_of(error)) != self.latest.problem:
                    self.latest = self.latest._replace(problem=problem)
            least = _SECONDS_AFTER_FAILURE if self.latest.problem else 0
            self._next_reading = monotonic() + max(least, _PAUSE_FACTOR * (monotonic() - began))

        threading.Thread(None, read, "evalckpt-figures", daemon=True).start()


class RunWithSlowFigures(Run):
    """A run that takes what is slow to compute from work that was done in the background."""

    def __init__(self, view: View, slow: SlowFigures) -> None:
        super().__init__(view)
        self.figures = slow.latest if slow.apply_to(view) else None
        self._kinds: Mapping[int, Sequence[str]] = {}
        if self.figures:
            # The history and the agreement stay in view while they are read again.
            is_current = self.figures.view is view
            self.metrics = self.figures.metrics if is_current else {}
            self.decision = self.figures.decision if is_current else None

    @property
    def is_behind(self) -> bool:
        return self.figures is not None and self.figures.view is not self._view

    @property
    def delay_note(self) -> str:
        """Why some figures are missing, or "" if none are."""
        if self.figures and self.figures.problem:
            return f"Cannot compute {_SUBJECT}: {self.figures.problem}"
        return f"Still computing {_SUBJECT}." if self.is_behind else ""

    @property
    def _is_withdrawn(self) -> bool:
        return not self.is_behind and super()._is_withdrawn

    def _history_overview(self) -> Overview | None:
        return self.figures.history if self.figures else super()._history_overview()

    def _agreement_notes(self) -> list[str]:
        return self.figures.agreement_notes if self.figures else super()._agreement_notes()

    def _metric_notes(self) -> list[str]:
        return [] if self.is_behind else super()._metric_notes()

    def _error_kinds(self, row: int) -> Sequence[str]:
        return self._kinds.get(row, ())

    def side(self) -> Side:
        return self._side()

    def report(self, side: Side, name: str, error_kinds: Mapping[int, Sequence[str]]) -> Report:
        """The report, whose notes count only the errors of the rows in `error_kinds`."""
        self._kinds = error_kinds
        return Report(self._report_overview(), [side], name=name)
