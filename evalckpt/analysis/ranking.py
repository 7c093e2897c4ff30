"""Ranks runs in a table of models by tasks: each cell's value, each row's mean, and the best."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from evalckpt.analysis import differences, estimates, stopped
from evalckpt.analysis.differences import Difference
from evalckpt.analysis.plain import to_text
from evalckpt.analysis.run import Run, rows_of, view_of
from evalckpt.analysis.run_summary import RunSummary, flat, opened, summary_of
from evalckpt.analysis.strays import NO_VALUE, stray_positions
from evalckpt.analysis.summary import ScoreSummary, collect
from evalckpt.errors import BadInput
from evalckpt.records.schema import Key, StoredMetric
from evalckpt.store.read.decisions import last_decision
from evalckpt.store.read.metrics import stored_metrics
from evalckpt.store.sampling import sample_rank
from evalckpt.text import brief, count

UNFINISHED, FAILURES, OTHER_EXAMPLES = "unfinished", "has failures", "other examples"
STOPPED_EARLY = "stopped early"
_DEFAULT_FIELDS = ("model", "task")  # These may be missing, as in a suite of one model or task.

TestData = dict[Key, float] | StoredMetric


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
    outcome: str | None = None  # what `until` decided about the figure that the cell shows
    has_won: bool = False  # whether it was the best in a search, which may have had fewer runs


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
    is_fraction: bool  # whether every run's value is between 0 and 1


def _labels(entries: Sequence[RankedRun], name: str) -> list[str] | None:
    """Each run's value for a config field, or None if no run has that default field."""
    configs = [flat(entry.run_summary.config) for entry in entries]
    dotted = f"config.{name.removeprefix('config.')}"
    values = [{n: v for n, v in c.items() if f"{n}.".startswith(f"{dotted}.")} for c in configs]
    if any(values):
        return [", ".join(map(to_text, some.values())) or NO_VALUE for some in values]
    if name in _DEFAULT_FIELDS:
        return None
    known = ", ".join(dict.fromkeys(n.removeprefix("config.") for c in configs for n in c))
    raise BadInput(f"No run has {name!r:.60} in its config. They have: {brief(known, 200)}.")


def _row_labels(entries: Sequence[RankedRun], name: str, has_columns: bool) -> list[str]:
    """Each run's row. In a table of one column, a run with no config goes by its name."""
    labels = _labels(entries, name)
    if has_columns:
        return labels or [NO_VALUE] * len(entries)
    return [
        labels[n] if labels and entry.run_summary.config else entry.name
        for n, entry in enumerate(entries)
    ]


def _without_strays(
    entries: list[RankedRun], rows: str, columns: str
) -> tuple[list[RankedRun], list[RankedRun]]:
    """Return the runs that have a place in the table, and those that have none."""
    if not (across := _labels(entries, columns)):
        return entries, []
    positions = list(zip(_row_labels(entries, rows, has_columns=True), across, strict=True))
    strays, pairs = stray_positions(positions), list(zip(entries, positions, strict=True))
    return [e for e, at in pairs if at not in strays], [e for e, at in pairs if at in strays]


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


def _is_random_part(part: RankedRun, whole: RankedRun) -> bool:
    """Whether `until` stopped a run on a random part of the examples that another run has tried.

    Up to the decision, both must have tried the same examples, which `limit` or `only` may prevent.
    """
    if not part.run_summary.stopped_early or part.run_summary.dataset != whole.run_summary.dataset:
        return False
    views = [view_of(opened(entry.run)) for entry in (part, whole)]
    if (decision := last_decision(views[0])) is None:
        return False
    last = sample_rank(decision.last_key)
    in_part, in_whole = (
        {row.key for row in view.rows if row.position and sample_rank(row.key) <= last}
        for view in views
    )
    return in_part == in_whole


def _drop_partial_wins(cells: list[Cell]) -> None:
    """Show the outcome "best" only for a run that has beaten all others in its column."""
    winners = [cell for cell in cells if cell.has_won]
    for cell in winners:
        decision = cell.entry.run_summary.decision
        if winners[1:] or (decision and len(decision.rivals) < len(cells) - 1):
            cell.outcome = None


def _mark_other_labels(cells: list[Cell], score: str) -> None:
    """If only labels give a score, runs are comparable only where the same examples have labels."""
    summaries = [cell.entry.run_summary.summary.get(score) for cell in cells]
    if not any(one and 0 < one.labels == one.n and one.not_applicable for one in summaries):
        return
    scored = [cell for cell in cells if cell.value is not None]
    keys = [frozenset(_by_example(cell, score, Measure("mean"))) for cell in scored]
    usual = max(keys, key=lambda some: (keys.count(some), len(some)), default=None)
    for cell, own in zip(scored, keys, strict=True):
        if own != usual:
            cell.is_comparable = False
            cell.marks += [] if OTHER_EXAMPLES in cell.marks else [OTHER_EXAMPLES]


def _fill_column(cells: list[Cell], wanted: str | None, measure: Measure) -> Column:
    """Fill in a column's cells. By default it shows the score that most of its runs list first."""
    run_summaries = [cell.entry.run_summary for cell in cells]
    firsts = Counter(name for s in run_summaries for name in [*s.summary, *s.metrics][:1])
    score = wanted or max(firsts, key=firsts.__getitem__, default="")
    datasets = Counter(s.dataset for s in run_summaries)
    usual = max(run_summaries, key=lambda s: (datasets[s.dataset], s.tried[0]))
    usual_entry = next(cell.entry for cell in cells if cell.entry.run_summary is usual)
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
        is_unfinished = (
            counts.pending or counts.total is None or (unscored and run_summary.state != "complete")
        )
        marks = {
            UNFINISHED: is_unfinished and not run_summary.stopped_early,
            STOPPED_EARLY: is_unfinished and run_summary.stopped_early,
            FAILURES: (summary.failed if summary else counts.failed)
            or (unscored and run_summary.has_errors),
            OTHER_EXAMPLES: run_summary.dataset != usual.dataset,
        }
        cell.marks = [mark for mark, applies in marks.items() if applies]
        cell.is_comparable = cell.value is not None and (
            run_summary.tried == usual.tried or _is_random_part(cell.entry, usual_entry)
        )
        decision = run_summary.decision if run_summary.stopped_early else None
        if decision and decision.score == score and not is_at_k:
            cell.outcome, cell.has_won = decision.outcome, decision.outcome == "best"
    _drop_partial_wins(cells)
    _mark_other_labels(cells, score)
    is_share = is_at_k or all(cell.yes is not None for cell in cells if cell.value is not None)
    for cell in () if is_share else cells:
        # A run that only gave up looks like one with a yes/no score, but this score is a number.
        if not cell.entry.run_summary.counts.done:
            cell.value, cell.stderr, cell.yes, cell.is_comparable = None, None, None, False
    is_fraction = all(0 <= (cell.value or 0) <= 1 for cell in cells)
    return Column(score, lower_is_better, is_share, measure, is_fraction)


def _test_data(cell: Cell, column: Column) -> TestData:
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


def _has_stopped(line: Row) -> bool:
    return any(cell.entry.run_summary.stopped_early for cell in line.cells.values())


def _is_beaten(line: Row) -> bool:
    cells = line.cells.values()
    return any(c.outcome == "beaten" for c in cells) and not any(c.has_won for c in cells)


def _is_partial(cell: Cell) -> bool:
    return UNFINISHED in cell.marks or STOPPED_EARLY in cell.marks


def _has_no_claim(cell: Cell) -> bool:
    """Whether a run is unfinished and has won nothing, or is finished and was beaten."""
    decision = cell.entry.run_summary.decision
    outcome = decision.outcome if decision else None
    return outcome not in ("best", "better") if _is_partial(cell) else outcome == "beaten"


def _is_left_unfinished(line: Row) -> bool:
    """Whether a row that has no mean might get one when it is resumed, and is not yet beaten."""
    return not _is_beaten(line) and any(map(_is_partial, line.cells.values()))


def _difference(top: Cell, cell: Cell, column: Column, best: TestData) -> Difference:
    """How a cell differs from the top row's cell, whose test data is `best`."""
    other, facts = _test_data(cell, column), (top.entry.run_summary, cell.entry.run_summary)
    is_stopped = any(one.stopped_early for one in facts)
    if isinstance(best, dict) and isinstance(other, dict):
        fixed = differences.of_scores(best, other, column.is_share, column.lower_is_better)
        if not is_stopped:
            return fixed
        score = column.score if column.measure.kind == "mean" else None
        runs = opened(top.entry.run), opened(cell.entry.run)
        return stopped.retested(fixed, score, runs, (best, other), wants_interval=False)
    if isinstance(best, StoredMetric) and isinstance(other, StoredMetric) and not is_stopped:
        are_paired = not any(one.counts.failed for one in facts)
        return differences.of_metrics(best, other, facts[0].tried[0], are_paired)
    return Difference(0, stopped_early=is_stopped)


def _has_lost(parts: list[Difference]) -> bool:
    """Whether `until` has decided against a row in some column, and for it in none."""
    gains = [part.gain for part in parts if part.is_stopping_test and _is_significant(part)]
    return bool(gains) and max(gains) < 0


def _is_significant(part: Difference, tests: int = 1) -> bool:
    return part.p_value is not None and part.p_value * tests <= estimates.ALPHA


def _sequential_p_value(parts: list[Difference]) -> float | None:
    """The p-value for being behind in some column. It is 1 for a row that is ahead in any."""
    if any(part.gain > 0 and _is_significant(part) for part in parts):
        return 1.0
    if len(parts) == 1:
        return parts[0].p_value
    behind = [part.p_value for part in parts if part.gain < 0 and part.p_value is not None]
    return min(1.0, len(parts) * min(behind, default=1.0))


class Ranking:
    """The numbers behind a `Leaderboard`. `lines` has the rows, best first.

    `strays` has the runs that are left out, since they fit no column.
    """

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
        entries, self.strays = _without_strays(entries, rows, columns)
        across = _labels(entries, columns)
        down = _row_labels(entries, rows, has_columns=bool(across))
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
        self.has_unlike_scales = len({column.is_fraction for column in self.columns.values()}) > 1
        for line in lines.values() if self.has_one_direction and not self.has_unlike_scales else ():
            self._average(line)
        sign = 1 if self.lower_is_better else -1
        self.lines = sorted(
            lines.values(), key=lambda one: (one.mean is None, sign * (one.mean or 0))
        )
        self.is_sequential = False  # whether any row was tested as one that stopped early
        self.untestable: dict[str, None] = {}  # the columns that have no test, for that reason
        ranked = [line for line in self.lines if line.mean is not None]
        if any(map(_has_stopped, ranked)):
            ranked = self.lines[: len(ranked)] = self._ordered_by_test(ranked)
        # A run that is first only because its rivals have no mean is not shown to be the best.
        self.lacks_rivals = (
            bool(ranked)
            and all(map(_has_no_claim, ranked[0].cells.values()))
            and any(map(_is_left_unfinished, self.lines[len(ranked) :]))
        )
        self._test_against_best(ranked)

    def _average(self, line: Row) -> None:
        cells = [cell for cell in line.cells.values() if cell.is_comparable]
        if len(cells) == len(self.columns):
            line.mean = estimates.mean_of([cell.value or 0 for cell in cells])
            if all(cell.stderr is not None for cell in cells):
                line.stderr = math.hypot(*(cell.stderr or 0 for cell in cells)) / len(cells)

    def _differences(self, top: Row, others: list[Row]) -> list[list[Difference]]:
        """How each row differs from `top`, by column. Only two runs are in memory at a time."""
        parts: list[list[Difference]] = [[] for _ in others]
        for name, column in self.columns.items() if others else ():
            best = _test_data(top.cells[name], column)
            for line, row_parts in zip(others, parts, strict=True):
                row_parts.append(_difference(top.cells[name], line.cells[name], column, best))
        return parts

    def _ordered_by_test(self, ranked: list[Row]) -> list[Row]:
        """Reorder the rows, since the means of runs of different lengths can mislead."""
        top, *others = sorted(ranked, key=_is_beaten)
        for line, parts in zip(others, self._differences(top, others), strict=True):
            gains = [part.gain for part in parts if _is_significant(part, len(parts))]
            if gains and min(gains) > 0 and not _is_beaten(line):
                return [line, top, *(other for other in others if other is not line)]
        return [top, *others]

    def _test_against_best(self, ranked: list[Row]) -> None:
        """Set each row's `p_value` and `is_best`."""
        if not ranked:
            return
        top, *others = ranked
        lost = {line.label for line in ranked if _is_beaten(line)}
        for line, parts in zip(others, self._differences(top, others), strict=True):
            if not any(part.stopped_early for part in parts):
                line.p_value = _p_value(parts)
                continue
            self.is_sequential = True
            line.p_value = _sequential_p_value(parts)
            lost |= {line.label} if _has_lost(parts) else set()
            for name, part in zip(self.columns, parts, strict=True):
                self.untestable |= {name: None} if part.stopped_early and not part.test else {}
        tested = {line.label: line.p_value for line in ranked if line.p_value is not None}
        has_stars = not (self.untestable or self.lacks_rivals)
        behind = estimates.beyond_chance(tested) | lost
        for line in ranked:
            line.is_best = has_stars and line.label not in behind
