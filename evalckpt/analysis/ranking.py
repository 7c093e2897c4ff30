"""Ranks runs in a table of models by tasks: each cell's value, each row's mean, and the best."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from evalckpt.analysis import differences, estimates
from evalckpt.analysis.differences import Difference
from evalckpt.analysis.plain import to_text
from evalckpt.analysis.run import Run, rows_of
from evalckpt.analysis.run_summary import RunSummary, flat, opened, summary_of
from evalckpt.analysis.summary import ScoreSummary, collect
from evalckpt.errors import BadInput
from evalckpt.records.schema import Key, StoredMetric
from evalckpt.store.read.metrics import stored_metrics
from evalckpt.text import brief, count

UNFINISHED, FAILURES, OTHER_EXAMPLES = "unfinished", "has failures", "other examples"
_DEFAULT_FIELDS = ("model", "task")  # These may be missing, as in a suite of one model or task.


class RankedRun(NamedTuple):
    """A run in the table, with its summary."""

    name: str  # the run's path, relative to the root folder
    run: Run
    run_summary: RunSummary


@dataclass
class Cell:
    """One run's value in the table."""

    entry: RankedRun
    value: float | None = None
    stderr: float | None = None
    yes: int | None = None  # for a yes/no score
    n: int = 0
    marks: list[str] = field(default_factory=list)  # caveats, such as `UNFINISHED`
    why_missing: str = ""  # why the run has no pass@k or maj@k
    is_comparable: bool = False  # whether it covers the same examples as the rest of its column


@dataclass
class Row:
    """One row of the table, usually a model, with its mean over the columns."""

    label: str
    cells: dict[str, Cell]
    mean: float | None = None
    stderr: float | None = None
    is_best: bool = False  # best, or statistically tied with the best
    p_value: float | None = None  # against the best row, before the correction for multiple tests


class Measure(NamedTuple):
    """How an example's repeats are combined: by their "mean", by "pass" at k or by "maj" at k."""

    kind: str
    k: int = 0  # 0 until it is chosen for a column

    def __str__(self) -> str:
        return self.kind if self.kind == "mean" else f"{self.kind}@{self.k or 'k'}"


def _as_measure(given: object) -> Measure:
    if given == "mean":
        return Measure("mean")
    if not (match := re.fullmatch(r"(pass|maj)@(?:k|([1-9][0-9]{0,8}))", str(given).lower())):
        raise BadInput(
            f"There is no measure {given!r:.60}. There are mean, pass@k and maj@k, where k may be "
            "a number, as in maj@8."
        )
    return Measure(match[1], int(match[2] or 0))


class Column(NamedTuple):
    """The score that one column shows."""

    score: str
    lower_is_better: bool
    is_share: bool
    measure: Measure


def _labels(entries: Sequence[RankedRun], name: str) -> list[str] | None:
    """Each run's value for a config field, or None if no run has that default field."""
    configs = [flat(entry.run_summary.config) for entry in entries]
    dotted = f"config.{name.removeprefix('config.')}"
    values = [{n: v for n, v in c.items() if f"{n}.".startswith(f"{dotted}.")} for c in configs]
    if any(values):
        return [", ".join(map(to_text, some.values())) or "-" for some in values]
    if name in _DEFAULT_FIELDS:
        return None
    known = ", ".join(dict.fromkeys(n.removeprefix("config.") for c in configs for n in c))
    raise BadInput(f"No run has {name!r:.60} in its config. They have: {brief(known, 200)}.")


def _unique_row_labels(
    entries: Sequence[RankedRun], rows: list[str], columns: list[str]
) -> list[str]:
    """Extend the labels of rows where two runs would share a cell.

    The differing settings are tried first, then the runs' folders, and then their names.
    """
    configs = [{n: to_text(v) for n, v in flat(e.run_summary.config).items()} for e in entries]
    sharing = defaultdict(list)
    for row, column, config in zip(rows, columns, configs, strict=True):
        sharing[row, column].append(config)
    names = dict.fromkeys(name for config in configs for name in config)
    varied = [n for n in names if any(len({c.get(n) for c in s}) > 1 for s in sharing.values())]
    settings = [
        ", ".join(f"{n.removeprefix('config.')}={brief(c[n], 200)}" for n in varied if n in c)
        for c in configs
    ]
    folders = [entry.name.rpartition("/")[0] for entry in entries]
    crowded = {row for (row, _), some in sharing.items() if some[1:]}
    for extras in (settings, folders, [entry.name for entry in entries]):
        pairs = zip(rows, extras, strict=True)
        labels = [f"{row}, {extra}" if extra and row in crowded else row for row, extra in pairs]
        if len(set(zip(labels, columns, strict=True))) == len(entries):
            break
    return labels


def _largest_k(summary: ScoreSummary | None, measure: Measure) -> int:
    """The largest k for which a score has the measure, or 0 if there is no such k."""
    if summary is None or summary.yes is None or (measure.kind == "maj" and not summary.majority):
        return 0
    return max(summary.pass_at_k, default=1)


def _shared_k(run_summaries: list[RunSummary], score: str, measure: Measure) -> int:
    """Return the largest k that a column's finished runs with repeats all have.

    If there are no such runs, the unfinished runs decide, and then those without repeats.
    """
    ks = [(_largest_k(s.summary.get(score), measure), s.counts.pending) for s in run_summaries]
    finished = [k for k, pending in ks if k > 1 and not pending]
    return min(finished or [k for k, _ in ks if k > 1], default=max(k for k, _ in ks))


def _why_missing(summary: ScoreSummary | None, measure: Measure) -> str:
    """Say why a score does not have the measure, or return "" if it does."""
    if summary is None or summary.yes is None:
        return "it has no such yes/no score"
    if not summary.pass_at_k and measure != ("pass", 1):
        return "it has no repeats"
    if not (largest := _largest_k(summary, measure)):
        return (
            "its answers are not stored. Only Match stores them, with any method but contains. A "
            "run from an earlier release stores them when it is resumed"
        )
    return f"an example has only {count(largest, 'scored repeat')}" if largest < measure.k else ""


def _by_example(cell: Cell, score: str, measure: Measure) -> dict[Key, float]:
    samples = collect(*rows_of(opened(cell.entry.run)))[score]
    if measure.kind == "mean":
        return samples.means()
    return samples.passes(measure.k) if measure.kind == "pass" else samples.majorities(measure.k)


def _fill_at_k(cell: Cell, score: str, measure: Measure) -> None:
    """Put pass@k or maj@k in a cell, in place of the mean."""
    cell.value = cell.stderr = cell.yes = None
    cell.why_missing = _why_missing(cell.entry.run_summary.summary.get(score), measure)
    if not cell.why_missing:
        values = list(_by_example(cell, score, measure).values())
        (cell.value, cell.stderr), cell.n = estimates.mean_and_stderr(values), len(values)


def _fill_column(cells: list[Cell], wanted: str | None, measure: Measure) -> Column:
    """Fill in a column's cells. By default it shows the score that most of its runs list first."""
    run_summaries = [cell.entry.run_summary for cell in cells]
    firsts = Counter(name for s in run_summaries for name in [*s.summary, *s.metrics][:1])
    score = wanted or max(firsts, key=firsts.__getitem__, default="")
    datasets = Counter(s.dataset for s in run_summaries)
    usual = max(run_summaries, key=lambda s: (datasets[s.dataset], s.tried[0]))
    lower_is_better, is_at_k = False, measure.kind != "mean"
    if is_at_k and not measure.k:
        measure = measure._replace(k=_shared_k(run_summaries, score, measure))
    for cell, run_summary in zip(cells, run_summaries, strict=True):
        unscored = 0
        if summary := run_summary.summary.get(score):
            cell.value, cell.stderr = summary.mean, summary.stderr
            cell.yes, cell.n = summary.yes, summary.n
            unscored = summary.unscored
            lower_is_better |= score in run_summary.lower_is_better
        elif metric := run_summary.metrics.get(score):
            cell.value, cell.stderr, cell.n = metric.value, metric.stderr, metric.n
            lower_is_better |= metric.lower_is_better
        if is_at_k:
            _fill_at_k(cell, score, measure)
        counts = run_summary.counts
        marks = {
            UNFINISHED: counts.pending
            or counts.total is None
            or (unscored and run_summary.state != "complete"),
            FAILURES: (summary.failed if summary else counts.failed)
            or (unscored and run_summary.has_errors),
            OTHER_EXAMPLES: run_summary.dataset != usual.dataset,
        }
        cell.marks = [mark for mark, applies in marks.items() if applies]
        cell.is_comparable = cell.value is not None and run_summary.tried == usual.tried
    is_share = is_at_k or all(cell.yes is not None for cell in cells if cell.value is not None)
    return Column(score, lower_is_better, is_share, measure)


def _test_data(cell: Cell, column: Column) -> dict[Key, float] | StoredMetric:
    """What a paired test needs: a score's value for each example, or a metric's resamples."""
    if column.score in cell.entry.run_summary.summary:
        return _by_example(cell, column.score, column.measure)
    return stored_metrics(*rows_of(opened(cell.entry.run)))[column.score]


def _p_value(parts: list[Difference]) -> float | None:
    """The p-value of the mean, over tasks, of each task's paired difference."""
    if len(parts) == 1 and parts[0].p_value is not None:
        return parts[0].p_value
    if any(part.stderr is None for part in parts):
        return None
    total = math.fsum(part.difference or 0 for part in parts)
    if any(part.stderr for part in parts):
        return estimates.welch_test(total, [(part.stderr or 0, part.n) for part in parts])
    changed = (sum(len(part[way]) for part in parts) for way in ("better", "worse"))
    return estimates.mcnemar_test(*changed)


class Ranking:
    """The numbers behind a `Leaderboard`. `lines` has the rows, best first."""

    def __init__(
        self,
        runs: Sequence[tuple[str, Run]],
        rows: str,
        columns: str,
        score: str | None,
        measure: str,
    ) -> None:
        wanted = _as_measure(measure)
        entries = [RankedRun(name, run, summary_of(run)) for name, run in runs]
        known = dict.fromkeys(
            n for e in entries for n in [*e.run_summary.summary, *e.run_summary.metrics]
        )
        if not entries or (score is not None and score not in known):
            problem = f"No run has {score!r:.60}. They have: {brief(', '.join(known), 200)}."
            raise BadInput(problem if entries else "There is no run to make a table of.")
        across = _labels(entries, columns)
        down = _labels(entries, rows) or (
            ["-"] * len(entries) if across else [e.name for e in entries]
        )
        across = across or [score or next(iter(known), "score")] * len(entries)
        lines: dict[str, Row] = {}
        by_column: dict[str, list[Cell]] = defaultdict(list)
        for entry, row, column in zip(
            entries, _unique_row_labels(entries, down, across), across, strict=True
        ):
            cell = lines.setdefault(row, Row(row, {})).cells[column] = Cell(entry)
            by_column[column].append(cell)
        self.columns = {
            name: _fill_column(cells, score, wanted) for name, cells in by_column.items()
        }
        every_cell = [cell for cells in by_column.values() for cell in cells]
        if all(cell.why_missing for cell in every_cell):
            first = every_cell[0]
            raise BadInput(
                f"No run has {wanted}. {first.entry.name} lacks it because {first.why_missing}."
            )
        directions = {column.lower_is_better for column in self.columns.values()}
        self.has_one_direction, self.lower_is_better = len(directions) == 1, directions == {True}
        for line in lines.values() if self.has_one_direction else ():
            self._average(line)
        sign = 1 if self.lower_is_better else -1
        self.lines = sorted(
            lines.values(), key=lambda one: (one.mean is None, sign * (one.mean or 0))
        )
        self._test_against_best([line for line in self.lines if line.mean is not None])

    def _average(self, line: Row) -> None:
        cells = [cell for cell in line.cells.values() if cell.is_comparable]
        if len(cells) == len(self.columns):
            line.mean = estimates.mean_of([cell.value or 0 for cell in cells])
            if all(cell.stderr is not None for cell in cells):
                line.stderr = math.hypot(*(cell.stderr or 0 for cell in cells)) / len(cells)

    def _test_against_best(self, ranked: list[Row]) -> None:
        """Set each row's `p_value` and `is_best`. Only two runs are in memory at a time."""
        parts: list[list[Difference]] = [[] for _ in ranked[1:]]
        for name, column in self.columns.items() if parts else ():
            best = _test_data(top := ranked[0].cells[name], column)
            for line, row_parts in zip(ranked[1:], parts, strict=True):
                other = _test_data(cell := line.cells[name], column)
                if isinstance(best, dict) and isinstance(other, dict):
                    row_parts.append(differences.of_scores(best, other, column.is_share, False))
                elif isinstance(best, StoredMetric) and isinstance(other, StoredMetric):
                    are_paired = not (
                        top.entry.run_summary.counts.failed or cell.entry.run_summary.counts.failed
                    )
                    row_parts.append(
                        differences.of_metrics(
                            best, other, top.entry.run_summary.tried[0], are_paired
                        )
                    )
                else:
                    row_parts.append(Difference(0))
        for line, row_parts in zip(ranked[1:], parts, strict=True):
            line.p_value = _p_value(row_parts)
        tested = {line.label: line.p_value for line in ranked if line.p_value is not None}
        behind = estimates.beyond_chance(tested)
        for line in ranked:
            line.is_best = line.label not in behind
