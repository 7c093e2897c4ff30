"""Compares two runs: whether each difference is significant, and which examples cause it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

from evalckpt.analysis import differences, export, overview
from evalckpt.analysis.differences import Difference
from evalckpt.analysis.history import is_score_of
from evalckpt.analysis.metrics import Finished, Metric
from evalckpt.analysis.overview import Overview, Shown, interval, number
from evalckpt.analysis.request_changes import Rows, request_changes
from evalckpt.analysis.run import Run, rows_of
from evalckpt.analysis.run_summary import opened
from evalckpt.analysis.summary import collect
from evalckpt.analysis.verdict import Tolerance, regression, tolerance_by_name, verdict_sentence
from evalckpt.errors import BadInput
from evalckpt.fs import PathLike, StorageOptions
from evalckpt.records.schema import ErrorEntry, Key, OutputEntry, ResultEntry, StoredMetric, Usage
from evalckpt.store.read.metrics import stored_metrics
from evalckpt.store.read.rules import is_final
from evalckpt.store.read.view import (
    View,
    changed_scorers,
    settings_differences,
    surely_changed_scorers,
)
from evalckpt.text import brief, count

if TYPE_CHECKING:
    from evalckpt.analysis.report.model import Report

_SHOWN_KEYS = 8
TABLE_HEADING = ["score", "a", "b", "b - a", "95% interval", "p", "better", "worse", "n"]


class CompareOptions(NamedTuple):
    """What to compare, and how."""

    failed: float | None = None  # the score of a failed example; None leaves it out
    metrics: Mapping[str, Metric] = {}
    lower_is_better: Sequence[str] = ()  # in addition to the names that the runs declare
    only: Sequence[str] = ()  # the scores and metrics to compare; empty means all

    def wants(self, name: str) -> bool:
        """Whether to compare a score.

        A scorer `s` and its dict's member `s.x` select each other.
        """
        pairs = [(f"{name}.", f"{one}.") for one in self.only]
        return not pairs or any(a.startswith(b) or b.startswith(a) for a, b in pairs)


def _key_list(keys: list[Key]) -> str:
    shown = ", ".join(brief(repr(key), 30) for key in keys[:_SHOWN_KEYS])
    return shown + (f" and {len(keys) - _SHOWN_KEYS:,} more" if len(keys) > _SHOWN_KEYS else "")


def table_row(name: str, diff: Difference) -> list[str]:
    """The cells under `TABLE_HEADING` for one score or metric."""
    p_value = "-" if diff.p_value is None else f"{diff.p_value:.2g} ({diff.test})"
    figures = [number(diff.a), number(diff.b), number(diff.difference, "+")]
    is_metric = "bootstrap" in (diff.test or "")
    sizes = ["-" if is_metric else f"{len(keys):,}" for keys in (diff.better, diff.worse)]
    return [name, *figures, interval(diff.low, diff.high, "+"), p_value, *sizes, f"{diff.n:,}"]


def _done_keys(rows: list[ResultEntry]) -> set[Key]:
    return {entry.key for entry in rows if type(entry) is OutputEntry}


def _metric_differences(a: Rows, b: Rows, given: Mapping[str, Metric]) -> dict[str, Difference]:
    """Compare the stored metrics, and compute `given` on the examples that both runs finished."""
    done_a, done_b = _done_keys(a[1]), _done_keys(b[1])
    both = done_a & done_b
    first, second = stored_metrics(*a), stored_metrics(*b)
    size = min(len(done_a), len(done_b))
    found = {
        name: differences.of_metrics(first[name], second[name], size, done_a == done_b)
        for name in first
        if name in second
    }
    if given and both:
        sides = [Finished(view, [e for e in rows if e.key in both]) for view, rows in (a, b)]
        for name, metric in given.items():
            x, y = (
                StoredMetric(s.value(metric), 0, list(s.resamples(metric)), metric.lower_is_better)
                for s in sides
            )
            found[name] = differences.of_metrics(x, y, len(both), True)
    return dict.fromkeys(given, Difference(0)) | found


def _shortfalls(a: Rows, b: Rows) -> tuple[list[Key], list[Key], dict[str, list[Key]]]:
    """Among the examples that `a` finished, return those that `b` failed, lacks or has not scored.

    The unscored examples are grouped by scorer.
    """
    (view_a, rows_a), (view_b, rows_b) = a, b
    theirs = {(entry.key, entry.repeat): entry for entry in rows_b}
    keys = {entry.key for entry in rows_b}
    failed, lacking = dict[Key, None](), dict[Key, None]()
    unscored: dict[str, dict[Key, None]] = {}
    for entry in filter(is_final, rows_a):
        other = theirs.get((entry.key, entry.repeat))
        if other is None and entry.key in keys:
            continue  # b has fewer repeats.
        if other is None or not is_final(other):
            has_failed = other is not None and (type(other) is ErrorEntry or other.outage)
            (failed if has_failed else lacking)[entry.key] = None
        elif type(entry) is type(other) is OutputEntry:
            scores = view_b.score_entries(other).items()
            answered = {name for name, score in scores if score.has_verdict and not score.outage}
            for name, score in view_a.score_entries(entry).items():
                if score.has_verdict and name not in answered and name in view_b.header.scorers:
                    unscored.setdefault(name, {})[entry.key] = None
    return list(failed), list(lacking), {name: list(keys) for name, keys in unscored.items()}


def _paid(view: View) -> Usage | None:
    spending = view.own_spending()
    return None if spending is None else spending.total()


def _cost_notes(paid: Mapping[str, Usage | None]) -> list[str]:
    if not any(paid.values()):
        return []
    amounts = (
        "an unknown amount" if usage is None else overview.costs(None, usage) or "nothing"
        for usage in paid.values()
    )
    return [f"{side} paid {amount}." for side, amount in zip(paid, amounts, strict=True)]


def _paths_with_same_scorers(a: View, b: View) -> tuple[str, str] | None:
    """Return the latest scoring of each side such that both have the same scorers, as paths."""
    if (a.storage.address, a.header.identity) == (b.storage.address, b.header.identity):
        return None
    first, second = (
        [view.at(one) for one in view.scorings() if one.header.identity == view.header.identity]
        for view in (a, b)
    )
    pairs = ((x, y) for y in reversed(second) for x in reversed(first))
    for x, y in pairs:
        has_all = set(changed_scorers(a, b)) <= x.header.scorers.keys() & y.header.scorers.keys()
        if has_all and not changed_scorers(x, y):
            return x.label, y.label
    return None


class Comparison(Shown):
    """How run `b` differs from run `a`, on the examples that both have.

    `scores` and `metrics` map each name that both runs have to its `Difference`. `only_in_a` and
    `only_in_b` list the keys that only one run has, and `edited` those whose example differs.
    `config` describes the differences in settings, and `paid` has what each side's own revision
    has spent, under "a" and "b".
    """

    def __init__(self, a: Run, b: Run, options: CompareOptions) -> None:
        failed, metrics, lower, _ = options
        self.a, self.b = a, b
        runs = opened(a), opened(b)
        sides = (view_a, rows_a), (view_b, rows_b) = rows_of(runs[0]), rows_of(runs[1])
        self._progress = [run._progress() for run in runs]
        hashes_a = {entry.key: view_a.whole(entry) for entry in rows_a}
        hashes_b = {entry.key: view_b.whole(entry) for entry in rows_b}
        shared = [key for key in hashes_a if key in hashes_b]
        self.only_in_a = [key for key in hashes_a if key not in hashes_b]
        self.only_in_b = [key for key in hashes_b if key not in hashes_a]
        self.edited = [
            key for key in shared if hashes_a[key] and hashes_b[key] not in ("", hashes_a[key])
        ]
        self.config = settings_differences(view_a, view_b)
        first, second = (
            {
                name: samples
                for name, samples in collect(*side, failed).items()
                if options.wants(name)
            }
            for side in sides
        )
        self.scores: dict[str, Difference] = {}
        for name in filter(second.__contains__, first):
            means = first[name].means()
            self.scores[name] = differences.of_scores(
                {key: means[key] for key in shared if key in means},
                second[name].means(),
                first[name].is_binary and second[name].is_binary,
                name in lower or view_a.is_lower_better(name) or view_b.is_lower_better(name),
            )
        self._rescored = surely_changed_scorers(view_a, view_b)
        self._maybe_rescored = changed_scorers(view_a, view_b)
        for name, diff in self.scores.items():
            self.scores[name] = replace(diff, rescored=is_score_of(name, self._rescored))
        self.metrics = {
            n: d for n, d in _metric_differences(*sides, metrics).items() if options.wants(n)
        }
        for name in self.metrics.keys() & lower:
            self.metrics[name] = replace(self.metrics[name], lower_is_better=True)
        correct_for_multiple_tests(self)
        self._shared = len(shared)
        self._options = options
        self._unmatched = sorted(first.keys() ^ second.keys())
        self._unmatched += sorted((a.metrics.keys() ^ b.metrics.keys()) - metrics.keys())
        self.paid = {"a": _paid(view_a), "b": _paid(view_b)}
        self._paths_with_same_scorers = (
            _paths_with_same_scorers(view_a, view_b) if self._rescored else None
        )
        self._shortfalls = _shortfalls(*sides)
        self._missing_in_b = [name for name in first if first[name].size and name not in second]
        self._missing_in_b += [
            name
            for name, metric in a.metrics.items()
            if options.wants(name)
            and metric.value is not None
            and not self.metrics.get(name, Difference(0)).n
        ]

    def _differences(self) -> list[tuple[str, Difference]]:
        return [*self.scores.items(), *self.metrics.items()]

    @cached_property
    def requests(self) -> list[str]:
        """Lines that say how the requests to models differ, such as a prompt's edited lines."""
        a, b = (rows_of(opened(run)) for run in (self.a, self.b))
        return request_changes(a, b, self._rescored, self.config)

    @property
    def verdict(self) -> str:
        """One sentence that says which run is better, and whether that is beyond chance."""
        return verdict_sentence(self.a.path, self.b.path, self._differences())

    def regressions(self, tolerance: Tolerance = 0) -> list[str]:
        """The reasons why a CI gate should fail, one line each. Empty if it should pass.

        `tolerance` is the loss to accept: one number for all scores, or a dict by name.
        """
        allowed = tolerance_by_name(tolerance, [name for name, _ in self._differences()])
        lines = [
            line for n, diff in self._differences() for line in regression(n, diff, allowed[n])
        ]
        failed, lacking, unscored = self._shortfalls
        losses = {"has failed": failed, "lacks": lacking}
        losses |= {
            f"has no {brief(name)} for": keys
            for name, keys in unscored.items()
            if self._options.wants(name)
        }
        lines += [
            f"b {what} {count(len(keys), 'example')} that a finished: {_key_list(keys)}."
            for what, keys in losses.items()
            if keys
        ]
        lines += [f"b has no {brief(name)}, which a has." for name in self._missing_in_b]
        if not lines and not any(diff.n for _, diff in self._differences()):
            lines.append("No score could be compared.")
        return lines

    @property
    def notes(self) -> list[str]:
        """What a reader should know before trusting the figures."""
        notes = []
        if self.only_in_a or self.only_in_b:
            notes.append(
                f"The runs cover different examples: {self._shared:,} are in both, "
                f"{len(self.only_in_a):,} only in a and {len(self.only_in_b):,} only in b. "
                + (
                    "Only those in both are compared."
                    if self._shared
                    else "Use the same key= in both."
                )
            )
        if self.edited:
            notes.append(
                f"Under the same key, {count(len(self.edited), 'example')} had other content in "
                f"b: {_key_list(self.edited)}."
            )
        notes += [
            f"{name} leaves out {count(self._shared - score.n, 'example')} that one of the "
            "runs has no score for (failed, pending or unscored)."
            for name, score in self.scores.items()
            if score.n < self._shared
        ]
        if self._rescored:
            notes.append(f"The runs used different scorers for: {', '.join(self._rescored)}.")
        if unknown := [name for name in self._maybe_rescored if name not in self._rescored]:
            notes.append(
                "One run is from the first release, so it is unknown whether the scorers are the "
                f"same for: {', '.join(unknown)}."
            )
        if self._paths_with_same_scorers:
            notes.append(
                f"The same scorers have scored {' and '.join(self._paths_with_same_scorers)}."
            )
        if self._unmatched:
            notes.append(f"Only one of the runs has: {', '.join(self._unmatched)}.")
        for side, run in (("a", self.a), ("b", self.b)):
            if earlier := run.earlier_outputs:
                notes.append(f"{side} has {count(earlier, 'output')} from earlier settings.")
        return notes

    def export(self, path: PathLike, *, storage_options: StorageOptions = None) -> None:
        """Write an `.html` report with the outputs side by side, or Markdown (`.md`)."""
        write(self, path, storage_options, [])

    def _report(self, leading: Sequence[str] = (), name: str = "") -> "Report":
        from evalckpt.analysis.report.model import PairedResults, Report

        sides = [opened(run)._side(self._options.failed, True) for run in (self.a, self.b)]
        paired = PairedResults(self.verdict, self.scores, self.metrics, self.edited)
        return Report(
            with_leading_notes(leading, self._overview(with_keys=False)), sides, paired, name
        )

    def _write_page(self, file: BinaryIO, leading: Sequence[str]) -> None:
        from evalckpt.analysis.report import write_page

        write_page(file, self._report(leading))

    def _overview(self, with_keys: bool = True) -> Overview:
        table = [TABLE_HEADING, *(table_row(name, diff) for name, diff in self._differences())]
        notes = [self.verdict]
        notes += [
            f"{s}: {r.path}, {progress}"
            for s, r, progress in zip("ab", (self.a, self.b), self._progress, strict=True)
        ]
        notes += _cost_notes(self.paid)
        changes = [*self.config, *(f"scorer: {brief(name)} (changed)" for name in self._rescored)]
        notes += [f"changed: {line}" for line in changes] or ["The settings are the same."]
        notes += self.requests
        for name, s in self.scores.items() if with_keys else ():
            ways = {"got better": s.better, "got worse": s.worse}
            if s.rescored:
                ways = {"is scored better": s.better, "is scored worse": s.worse}
            notes += [f"{name} {way} on: {_key_list(keys)}" for way, keys in ways.items() if keys]
        notes += overview.directions([n for n, diff in self._differences() if diff.lower_is_better])
        title = f"{self.b.path} against {self.a.path}"
        return Overview(title, table if table[1:] else [], notes + self.notes)


def correct_for_multiple_tests(*comparisons: Comparison) -> None:
    """Mark each difference as beyond chance or not, correcting for all the tests together."""
    tables = [table for one in comparisons for table in (one.scores, one.metrics)]
    numbered = {(n, name): one for n, table in enumerate(tables) for name, one in table.items()}
    for (n, name), one in differences.judged(numbered).items():
        tables[n][name] = one


def with_leading_notes(lines: Sequence[str], shown: Overview) -> Overview:
    return shown._replace(notes=[*lines, *shown.notes])


def write(
    compared: Any, path: PathLike, storage_options: StorageOptions, leading: list[str]
) -> None:
    """Export a comparison of runs or of suites, with the `leading` lines before its notes."""
    if not (export.is_page(path) or export.is_markdown(path)):
        raise BadInput(
            f"A comparison is written as HTML or Markdown. End {path} with .html or .md."
        )
    with export.writing(path, storage_options) as file:
        if export.is_page(path):
            compared._write_page(file, leading)
        else:
            file.write(
                overview.as_markdown(with_leading_notes(leading, compared._overview())).encode()
            )
