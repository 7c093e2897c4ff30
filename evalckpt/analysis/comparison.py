"""Compares two runs: whether each difference is significant, and which examples cause it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

from evalckpt.analysis import (
    differences,
    export,
    gate,
    label_messages,
    overview,
    stopped,
)
from evalckpt.analysis.differences import Difference
from evalckpt.analysis.estimates import mean_of
from evalckpt.analysis.exported import ExportedRun, with_keys_like
from evalckpt.analysis.gate import GateResult, Tolerance
from evalckpt.analysis.history import is_score_of
from evalckpt.analysis.metrics import Finished, Metric
from evalckpt.analysis.overview import Overview, Shown, interval, key_list, number
from evalckpt.analysis.request_changes import Rows, request_changes
from evalckpt.analysis.run import Run, rows_of
from evalckpt.analysis.run_summary import opened
from evalckpt.analysis.summary import Samples, collect
from evalckpt.analysis.unfinished import marked
from evalckpt.analysis.verdict import verdict_sentence
from evalckpt.errors import BadInput
from evalckpt.fs import PathLike, StorageOptions
from evalckpt.records.schema import Key, OutputEntry, ResultEntry, StoredMetric, Usage
from evalckpt.store.read.metrics import stored_metrics
from evalckpt.store.read.rules import has_given_up
from evalckpt.store.read.view import View
from evalckpt.store.read.view_differences import (
    changed_scorers,
    settings_differences,
    surely_changed_scorers,
)
from evalckpt.text import brief, count

if TYPE_CHECKING:
    from evalckpt.analysis.report.model import Report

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


def table_row(name: str, diff: Difference, is_partial: bool, is_metric: bool) -> list[str]:
    """The cells under `TABLE_HEADING` for one score or metric."""
    p_value = "-" if diff.p_value is None else f"{diff.p_value:.2g} ({diff.test})"
    figures = [marked(number(mean), is_partial) for mean in (diff.a, diff.b)]
    figures.append(number(diff.difference, "+"))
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


def _with_give_ups_as_yes(side: Rows, score: str, failed: float | None) -> dict[Key, list[float]]:
    """Return each example's values of a yes/no score for which "yes" is the worse value."""
    view, rows = side
    others = collect(view, [entry for entry in rows if not has_given_up(entry)], failed).get(score)
    values = others.by_example() if others else {}
    for entry in filter(has_given_up, rows):
        values.setdefault(entry.key, []).append(True)
    return values


def _means(values: Mapping[Key, list[float]]) -> dict[Key, float]:
    return {key: mean_of(some) for key, some in values.items() if some}


def _counts_give_ups_as_yes(side: Rows, score: str, samples: Samples, is_lower: bool) -> bool:
    return is_lower and bool(samples.given_up) and score not in side[0].header.scales


def _raw_means(
    side: Rows, score: str, samples: Samples, is_lower: bool, failed: float | None
) -> dict[Key, float]:
    """Return each example's mean with the scorer's values in place of the labels."""
    view, rows = side
    if _counts_give_ups_as_yes(side, score, samples, is_lower):
        values = _with_give_ups_as_yes(side, score, failed)
    else:
        values = samples.by_example()
    for label in view.select(rows).labels():
        if label.score == score:
            values[label.key].remove(label.value)
            values[label.key] += [] if label.raw_value is None else [label.raw_value]
    return _means(values)


def _with_raw_figures(diff: Difference, a: dict[Key, float], b: dict[Key, float]) -> Difference:
    """Add the means without labels, if those differ by another amount."""
    if not (keys := [key for key in a if key in b]):
        return diff
    first, second = (mean_of([side[key] for key in keys]) for side in (a, b))
    is_same = math.isclose(second - first, diff.difference or 0, abs_tol=1e-12)
    return diff if is_same else replace(diff, without_labels=(first, second))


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


def _views_with_same_scorers(a: View, b: View) -> tuple[View, View] | None:
    """Return the latest scoring of each side such that both have the same scorers."""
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
            return x, y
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
        if isinstance(a, ExportedRun):
            a = with_keys_like(a, opened(b))
        if isinstance(b, ExportedRun):
            b = with_keys_like(b, opened(a))
        self.a, self.b = a, b
        self._tables = [run.path for run in (a, b) if isinstance(run, ExportedRun)]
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
        self.config = [] if self._tables else settings_differences(view_a, view_b)
        first, second = (
            {
                name: samples
                for name, samples in collect(*side, failed).items()
                if options.wants(name)
            }
            for side in sides
        )
        self.scores: dict[str, Difference] = {}
        self._on_all_examples: dict[str, Difference] = {}  # for a score that `until` decided
        self._give_ups_are_yes: list[str] = []
        is_stopped = any(run._stopped_early for run in runs)
        for name in filter(second.__contains__, first):
            is_lower_better = name in lower or any(view.is_lower_better(name) for view, _ in sides)
            means_a, means_b = (
                _means(_with_give_ups_as_yes(side, name, failed))
                if _counts_give_ups_as_yes(side, name, samples, is_lower_better)
                else samples.means()
                for side, samples in zip(sides, (first[name], second[name]), strict=True)
            )
            has_give_ups = first[name].given_up or second[name].given_up
            if is_lower_better and has_give_ups and name not in view_b.header.scales:
                self._give_ups_are_yes.append(name)
            both = {key: means_a[key] for key in shared if key in means_a}, means_b
            is_share = first[name].is_binary and second[name].is_binary
            self.scores[name] = differences.of_scores(*both, is_share, is_lower_better)
            if is_stopped:
                fixed = self.scores[name]
                self.scores[name] = stopped.retested(fixed, name, runs, both)
                if self.scores[name].is_stopping_test:
                    on_all = stopped.on_all_examples(fixed, name, runs, both, wants_interval=False)
                    self._on_all_examples |= differences.judged({name: on_all})
        self._rescored = surely_changed_scorers(view_a, view_b)
        self._maybe_rescored = changed_scorers(view_a, view_b)
        for name, diff in self.scores.items():
            if first[name].labels or second[name].labels:
                raw = (
                    _raw_means(side, name, samples[name], diff.lower_is_better, failed)
                    for side, samples in zip(sides, (first, second), strict=True)
                )
                diff = _with_raw_figures(diff, *raw)
            self.scores[name] = replace(diff, rescored=is_score_of(name, self._rescored))
        self.metrics = {
            n: stopped.without_test(d) if is_stopped else d
            for n, d in _metric_differences(*sides, metrics).items()
            if options.wants(n)
        }
        for name in self.metrics.keys() & lower:
            self.metrics[name] = replace(self.metrics[name], lower_is_better=True)
        correct_for_multiple_tests(self)
        # If the same outputs got other scores, the scorer has changed, even where no fingerprint
        # shows it, as when a user's own loop saves the scores.
        for name, diff in self.scores.items():
            is_cost = diff.lower_is_better and not diff.is_share  # such as a latency
            is_suspect = diff.beyond_chance and not (is_cost or diff.rescored or self.edited)
            if is_suspect and (first[name].labels or second[name].labels):
                is_suspect = not gate.have_same_raw_scores(*sides, name)
            if is_suspect and gate.have_same_outputs(*sides, name):
                self.scores[name] = replace(diff, rescored=True)
        self._shared = len(shared)
        self._options = options
        self._unmatched = sorted(first.keys() ^ second.keys())
        self._unmatched += sorted((a.metrics.keys() ^ b.metrics.keys()) - metrics.keys())
        self.paid = {
            side: None if isinstance(run, ExportedRun) else _paid(view)
            for side, run, view in (("a", a, view_a), ("b", b, view_b))
        }
        views = _views_with_same_scorers(view_a, view_b) if self._rescored else None
        self._paths_with_same_scorers = [view.label for view in views or ()]
        self._values = {
            name: {*first[name].values, *second[name].values, *view_b.header.scales.get(name, ())}
            for name in self.scores
        }
        counts_giving_up = [
            name
            for name, diff in self.scores.items()
            if gate.counts_giving_up(view_b, name, diff, failed)
        ]
        self._decision = stopped.decision_against(runs[1], runs[0], self.scores)
        self._shortfalls = gate.shortfalls(*sides, counts_giving_up)
        self._from_labels = view_a.label_only_scores | view_b.label_only_scores
        self._label_notes = [
            label_messages.comparison_note(name, first[name], second[name])
            for name in self.scores
            if first[name].labels or second[name].labels
        ]
        self._one_sided_labels = {
            name: label_messages.one_sided_note(name, first[name], second[name])
            for name, diff in self.scores.items()
            if diff.without_labels and not (first[name].labels and second[name].labels)
        }
        self._missing_in_b = [
            name
            for name in first
            if first[name].size and name not in second and name not in view_a.label_only_scores
        ]
        self._missing_in_b += [
            name
            for name, metric in a.metrics.items()
            if options.wants(name)
            and metric.value is not None
            and not isinstance(b, ExportedRun)
            and not self.metrics.get(name, Difference(0)).n
        ]

    def _differences(self) -> list[tuple[str, Difference]]:
        return [*self.scores.items(), *self.metrics.items()]

    @cached_property
    def requests(self) -> list[str]:
        """Lines that say how the requests to models differ, such as a prompt's edited lines."""
        if self._tables:
            return []
        a, b = (rows_of(opened(run)) for run in (self.a, self.b))
        return request_changes(a, b, self._rescored, self.config)

    @property
    def verdict(self) -> str:
        """Which run is better, whether that is beyond chance, and whether only one has labels."""
        sentence = verdict_sentence(self.a.path, self.b.path, self._differences())
        return " ".join([sentence, *self._one_sided_labels.values()])

    def regressions(self, tolerance: Tolerance = 0, *, strict: bool = False) -> list[str]:
        """The reasons why a CI gate should fail, one line each. Empty if it should pass.

        `tolerance` is the loss to accept: one number for all scores, or a dict by name. With
        `strict`, the gate passes only if b is shown to have lost no more than that.
        """
        return self._gate(tolerance, strict).failures

    def _gate(self, tolerance: Tolerance, strict: bool) -> GateResult:
        allowed = gate.tolerance_by_name(tolerance, [name for name, _ in self._differences()])
        result = GateResult([], [])

        def add(name: str, found: GateResult) -> None:
            if note := self._one_sided_labels.get(name):
                failures = [f"{reason} {note}" for reason in found.failures]
                found = GateResult(failures, [*found.remarks, note])
            result.add(found)

        if changed := [name for name in self.scores if self._has_other_scorer(name)]:
            way_out = "Score both runs with the same scorers"
            if self._paths_with_same_scorers:
                way_out = f"Compare {' with '.join(self._paths_with_same_scorers)} instead"
            result.failures.append(
                f"The scorers differ for {brief(', '.join(changed))}, so b cannot be judged on "
                f"that. {way_out}, or name other scores with --score."
            )
        decision, (lost, why_lacking) = self._decision, self._unexcused_shortfalls()
        result.failures.extend(why_lacking)
        scores = {name: diff for name, diff in self.scores.items() if name not in changed}
        if decision and (name := decision.score) in scores:
            tests = scores.pop(name), self._on_all_examples[name]
            add(name, gate.check_decision(decision, *tests, allowed[name], strict))
            if strict and (scores or self.metrics):
                result.remarks.append(
                    "Only that score was checked strictly, since the run stopped on it."
                )
        for name, diff in [*scores.items(), *self.metrics.items()]:
            if decision:
                add(name, gate.check_after_stop(name, diff, allowed[name], False))
            elif self.a._stopped_early:
                add(name, gate.check_after_stop(name, diff, allowed[name], strict, "a"))
            else:
                values = self._values[name] if diff is scores.get(name) else ()
                add(name, gate.check_difference(name, diff, allowed[name], strict, values))
        for name, diff in self.scores.items():
            result.remarks.extend(gate.oversized_tolerance_remarks(name, diff, allowed[name]))
        if edited := [n for n, diff in self.scores.items() if diff.rescored and n not in changed]:
            result.remarks.append(
                f"The scorer of {brief(', '.join(edited))} was edited, but gives the same scores."
            )
        result.failures.extend(gate.shortfall_lines(lost, list(self.scores)))
        result.failures.extend(f"b has no {brief(n)}, which a has." for n in self._missing_in_b)
        if not result.failures and not any(diff.n for _, diff in self._differences()):
            result.failures.append("No score could be compared.")
        return result

    def _unexcused_shortfalls(self) -> tuple[gate.Shortfalls, list[str]]:
        """Return the shortfalls that no decision of b excuses, and a line that says why."""
        lost = self._shortfalls
        if not self._decision:
            return lost, [gate.NO_DECISION] if lost.pending and self.b._stopped_early else []
        b = opened(self.b)
        lost = lost.with_pending(stopped.keys_awaiting_scores(b))
        if stopped.lacks_only_later_examples(b, lost.pending + lost.absent):
            return lost._replace(pending=[]), []
        return lost, [gate.NOT_RANDOM]

    def _has_other_scorer(self, name: str) -> bool:
        """Whether a score's scorer differs, and is not seen to score the same outputs alike."""
        if not (diff := self.scores[name]).rescored:
            return False
        a, b = (rows_of(opened(run)) for run in (self.a, self.b))
        is_alike = not (diff.better or diff.worse)
        if a[0].labels(name) or b[0].labels(name):
            is_alike = gate.have_same_raw_scores(a, b, name)
        if is_alike and gate.have_same_outputs(a, b, name):
            return False
        views = _views_with_same_scorers(a[0], b[0]) if is_score_of(name, self._rescored) else None
        if not views:
            return True

        def means(view: View) -> dict[Key, float] | None:
            samples = collect(view, view.rows).get(name)
            return samples.means() if samples else None

        return means(views[0]) != means(a[0]) or means(views[1]) != means(b[0])

    @property
    def notes(self) -> list[str]:
        """What a reader should know before trusting the figures."""
        notes = stopped.comparison_notes([self.a, self.b], self._differences())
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
                f"b: {key_list(self.edited)}."
            )
        notes += [
            f"{name} leaves out {count(self._shared - score.n, 'example')} that one of the "
            "runs has no score for (failed, pending or "
            f"{'unlabelled' if name in self._from_labels else 'unscored'})."
            for name, score in self.scores.items()
            if score.n < self._shared and not score.is_stopping_test
        ]
        notes += self._label_notes
        if names := ", ".join(self._give_ups_are_yes):
            notes.append(f'Giving up counts as "yes" for {names}, since lower is better.')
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
        if self._tables:
            notes.append(
                "An exported table has no metrics, and does not tell whether the settings, the "
                "scorers or the examples have changed."
            )
        if self._tables[1:] and not self._options.lower_is_better:
            notes.append("Both sides are tables, so higher is taken to be better for every score.")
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

    def _row(self, name: str, diff: Difference) -> list[str]:
        is_partial = any(run._is_partial for run in (self.a, self.b))
        return table_row(name, diff, is_partial, diff is self.metrics.get(name))

    def _overview(self, with_keys: bool = True) -> Overview:
        table = [TABLE_HEADING, *(self._row(name, diff) for name, diff in self._differences())]
        notes = [self.verdict]
        notes += [
            f"{s}: {r.path}, {progress}"
            for s, r, progress in zip("ab", (self.a, self.b), self._progress, strict=True)
        ]
        notes += _cost_notes(self.paid)
        changes = [*self.config, *(f"scorer: {brief(name)} (changed)" for name in self._rescored)]
        notes += [f"changed: {line}" for line in changes]
        notes += [] if changes or self._tables else ["The settings are the same."]
        notes += self.requests
        for name, s in self.scores.items() if with_keys else ():
            ways = {"got better": s.better, "got worse": s.worse}
            if s.rescored:
                ways = {"is scored better": s.better, "is scored worse": s.worse}
            notes += [f"{name} {way} on: {key_list(keys)}" for way, keys in ways.items() if keys]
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
