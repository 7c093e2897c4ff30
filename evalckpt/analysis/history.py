"""A run's history: a row for each revision, and for each set of scorers that a revision has had."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Any, NamedTuple

from evalckpt import text
from evalckpt.analysis.decision import Decision
from evalckpt.analysis.metrics import MetricValue
from evalckpt.analysis.overview import Overview, Shown, costs, number
from evalckpt.analysis.plain import to_text
from evalckpt.analysis.summary import ScoreSummary
from evalckpt.analysis.unfinished import is_partial, marked, partial_notes
from evalckpt.extras import require
from evalckpt.records.decoding import decode
from evalckpt.records.schema import MONEY, Usage
from evalckpt.store.read.revisions import Revision, scoring_id
from evalckpt.store.read.starts import Calls, Start
from evalckpt.store.read.view import Counts, View
from evalckpt.store.read.view_differences import changed_scorers, scorer_differences

if TYPE_CHECKING:
    import pandas

_MAX_SCORES = 3
_RESCORED_MARK = "*"


@dataclass(frozen=True)
class HistoryRow:
    """One revision under one set of scorers. A value that was not recorded is `None`."""

    revision: str  # such as "2", or "2.1" if the revision has had several sets of scorers
    path: str
    present: bool
    date: datetime | None  # of the first start, in UTC
    commit: str | None  # git's HEAD at the first start
    note: str | None
    changes: list[str]
    counts: Counts
    means: dict[str, float | None]  # the scores' means and the metrics' values
    stderrs: dict[str, float | None]
    rescored: list[str]  # the scores whose scorer has changed since the last row with that score
    paid: Usage | None
    paid_calls: int | None
    replayed: Usage | None  # what the replayed calls cost when they were first made
    replayed_calls: int | None
    decision: Decision | None = None  # why `until` stopped it
    stopped_early: bool = False  # true also if the decision is out of date


class Figures(NamedTuple):
    """The counts, scores and metrics of one revision."""

    view: View
    counts: Counts
    summary: dict[str, ScoreSummary]
    metrics: dict[str, MetricValue]
    decision: Decision | None
    stopped_early: bool


def is_score_of(score: str, scorers: Sequence[str]) -> bool:
    return any(f"{score}.".startswith(f"{name}.") for name in scorers)


def _date(starts: list[Start]) -> datetime | None:
    time = starts[0].header.about.get("time") if starts else None
    is_valid = isinstance(time, int | float) and 0 <= time < 1e11
    return datetime.fromtimestamp(time, timezone.utc) if time and is_valid else None


def _note(custom: Any) -> str:
    """Return `custom["note"]` if there is one, and otherwise all of `custom` as text."""
    value = decode(custom)
    note = value.get("note") if isinstance(value, dict) else None
    # An array has no truth value, so the note is tested as text.
    if note is not None and (shown := to_text(note)):
        return shown
    return "" if value is None or (type(value) is dict and not value) else to_text(value)


def _notes(scoring: Revision, starts: list[Start]) -> str | None:
    """Join the notes of a scoring's starts. A later start adds one only if `custom` changed."""
    customs, before = list[Any](), None
    for start in starts:
        is_own = scoring_id(start.header) == scoring_id(scoring.header)
        if is_own and (not customs or start.header.custom != before):
            customs.append(start.header.custom)
        before = start.header.custom
    notes = dict.fromkeys(map(_note, customs or [scoring.header.custom]))
    return "; ".join(filter(None, notes)) or None


def _rows(whole: View, figures_at: Callable[[Revision], Figures]) -> Iterator[HistoryRow]:
    scorings, starts, calls = whole.scorings(), whole.starts(), whole.calls_by_payer()
    before: View | None = None
    last_with: dict[str, View] = {}  # the last row that has each scorer
    for scoring in scorings:
        is_only = sum(other.number == scoring.number for other in scorings) == 1
        named = scoring._replace(scoring=0) if is_only else scoring
        view, counts, summary, metrics, decision, stopped_early = figures_at(named)
        own = [start for start in starts if scoring_id(start.header) == scoring_id(scoring.header)]
        total, spending = Calls(), whole.spending_of([scoring])
        for start in own:
            total.add(calls.get(start.payer, Calls()))
        changes = view.changes() if scoring.scoring == 1 else []
        changes += scorer_differences(before, view) if before else []
        scorers = [
            name
            for name in view.header.scorers
            if name in last_with and name in changed_scorers(last_with[name], view)
        ]
        commit = own[0].header.about.get("git") if own else None
        yield HistoryRow(
            named.name,
            whole.label_of(named),
            scoring.last_writer is None,
            _date(own),
            commit if isinstance(commit, str) else None,
            _notes(scoring, starts),
            changes,
            counts,
            {n: s.mean for n, s in summary.items()} | {n: m.value for n, m in metrics.items()},
            {n: s.stderr for n, s in summary.items()} | {n: m.stderr for n, m in metrics.items()},
            [name for name in summary if is_score_of(name, scorers)],
            None if spending is None else spending.total(),
            total.paid if own else None,
            total.replayed_usage if own else None,
            total.replayed if own else None,
            decision,
            stopped_early,
        )
        before = view
        last_with |= dict.fromkeys(view.header.scorers, view)


def _calls_and_cost(calls: int | None, usage: Usage | None) -> str:
    """Format calls and their cost. If the cost in money is known, other usage is left out."""
    if usage is None:
        return "?"
    cost = costs(None, {MONEY: usage[MONEY]} if usage.get(MONEY) else usage)
    return ", ".join(filter(None, [text.count(calls, "call") if calls else "", cost]))


def _cells(row: HistoryRow, scores: list[str], note: str) -> list[tuple[str, str]]:
    """Return a row's cells, each with the heading of its column."""
    marks = dict.fromkeys(row.rescored, _RESCORED_MARK)
    means = {name: number(row.means.get(name)) + marks.get(name, "") for name in scores}
    return [
        ("revision", f"{row.path} (present)" if row.present else row.path),
        ("date", f"{row.date.astimezone():%Y-%m-%d %H:%M}" if row.date else ""),
        ("commit", (row.commit or "")[:7]),
        ("done", f"{row.counts.done:,}"),
        *(
            (name, marked(mean, is_partial(row.counts, row.stopped_early)))
            for name, mean in means.items()
        ),
        ("paid", _calls_and_cost(row.paid_calls, row.paid)),
        ("replayed", _calls_and_cost(row.replayed_calls, row.replayed or {})),
        ("note", note),
        ("changed", "; ".join(row.changes)),
    ]


def _empty_cell(heading: str) -> str:
    return "" if heading == "changed" else "-"


class History(Shown, list[HistoryRow]):
    """A list of a run's revisions, with a row for each set of scorers that a revision has had."""

    def __init__(self, view: View, figures_at: Callable[[Revision], Figures]) -> None:
        super().__init__(_rows(view, figures_at))
        self._path = view.storage.label

    def _overview(self) -> Overview:
        # The newest scores come first, since there may be no room for all.
        names = list(dict.fromkeys(name for row in reversed(self) for name in row.means))
        shown, hidden = names[:_MAX_SCORES], names[_MAX_SCORES:]
        own_notes = text.briefs([row.note or "" for row in self], 200)
        rows = [_cells(row, shown, note) for row, note in zip(self, own_notes, strict=True)]
        columns = zip(*rows, strict=True)
        filled = [
            [column[0][0], *(cell or _empty_cell(heading) for heading, cell in column)]
            for column in columns
            if any(cell for _, cell in column)
        ]
        notes = []
        if any(name in shown for row in self for name in row.rescored):
            notes.append(
                f"{_RESCORED_MARK} The scorer has changed, so this score is not comparable with "
                "the one above it."
            )
        if shown:
            notes += partial_notes([(row.path, row.counts, row.stopped_early) for row in self])
        notes += [f"{row.path}: {row.decision}" for row in self if row.decision and not row.present]
        if any(row.paid is None for row in self):
            notes.append("? The run was merged, and did not record what this revision paid.")
        if hidden:
            notes.append(f"Also scored: {text.brief(', '.join(hidden), 200)}.")
        revisions = len({row.revision.partition(".")[0] for row in self})
        title = f"{self._path}: {text.count(revisions, 'revision')}"
        return Overview(title, [list(row) for row in zip(*filled, strict=True)], notes)

    def to_pandas(self) -> "pandas.DataFrame":
        """The history as a DataFrame, with usage in columns such as `paid.usd` and `replayed.usd`.

        Each score and metric has the columns `score.<name>` and `stderr.<name>`.
        """
        units = dict.fromkeys(n for row in self for n in (row.paid or {}) | (row.replayed or {}))
        plain = "revision path present date commit note paid_calls replayed_calls".split()
        rows = []
        for row in self:
            cells = {name: getattr(row, name) for name in plain} | vars(row.counts)
            cells |= {"changes": "; ".join(row.changes), "rescored": bool(row.rescored)}
            cells |= {"decision": row.decision.outcome} if row.decision else {}
            for kind, usage in (("paid", row.paid), ("replayed", row.replayed)):
                cells |= (
                    {f"{kind}.{n}": usage.get(n, 0) for n in units} if usage is not None else {}
                )
            for name, mean in row.means.items():
                cells |= {f"score.{name}": mean, f"stderr.{name}": row.stderrs[name]}
            rows.append(cells)
        frame: pandas.DataFrame = require("pandas", "to_pandas()").DataFrame(rows)
        return frame
