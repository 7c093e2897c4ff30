"""`compare`, for two runs or for two suites, whose runs are paired by name or by task."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, BinaryIO, overload

from evalckpt.analysis.catalogue import Runs, scan
from evalckpt.analysis.comparison import (
    TABLE_HEADING,
    CompareOptions,
    Comparison,
    correct_for_multiple_tests,
    with_leading_notes,
    write,
)
from evalckpt.analysis.differences import Difference
from evalckpt.analysis.exported import ExportedRun, is_table, read_table
from evalckpt.analysis.gate import GateResult, Tolerance, tolerance_by_name
from evalckpt.analysis.metrics import MetricFunction, as_metrics
from evalckpt.analysis.overview import Overview, Shown
from evalckpt.analysis.plain import to_text
from evalckpt.analysis.run import Run
from evalckpt.analysis.run_summary import flat
from evalckpt.analysis.verdict import verdict_sentence
from evalckpt.errors import BadInput
from evalckpt.fs import PathLike, StorageOptions
from evalckpt.store.folder import MARKERS, is_run
from evalckpt.store.read.revisions import locate
from evalckpt.store.read.run_reader import RunReader
from evalckpt.text import brief

Metrics = Mapping[str, MetricFunction] | None


def _label(run: Run, *fields: str) -> str:
    config = flat(run.config)
    return ", ".join(to_text(config[f"config.{n}"]) for n in fields if f"config.{n}" in config)


def _pairs(a: Runs, b: Runs) -> dict[str, tuple[Run, Run]]:
    """Pair the runs by folder name, or else by model and task, or else by task alone.

    The last is for comparing a new model with an old one.
    """
    namings: list[Callable[[Runs, Run], str]] = [
        lambda runs, run: runs._name(run.path),
        lambda _, run: _label(run, "model", "task"),
        lambda _, run: _label(run, "task"),
    ]
    for naming in namings:
        first, second = ({naming(runs, run): run for run in runs} for runs in (a, b))
        names = Counter(naming(runs, run) for runs in (a, b) for run in runs)
        if pairs := {
            n: (first[n], second[n]) for n in first if n and n in second and names[n] == 2
        }:
            return pairs
    return {}


def _outcome(diff: Difference) -> str:
    if diff.rescored:
        return "scorers differ"
    return ("better" if diff.gain > 0 else "worse") if diff.beyond_chance else ""


class SuiteComparison(Shown):
    """How the runs of suite `b` differ from those of suite `a`.

    `runs` maps the name of each pair of runs to its `Comparison`. The correction for multiple tests
    covers all the pairs together.
    """

    def __init__(self, a: Runs, b: Runs, options: CompareOptions) -> None:
        self.a, self.b = a, b
        pairs = _pairs(a, b)
        self.runs = {name: Comparison(*pair, options) for name, pair in pairs.items()}
        correct_for_multiple_tests(*self.runs.values())
        paired = {id(run) for pair in pairs.values() for run in pair}
        self.only_in_a, self.only_in_b = (
            [runs._name(run.path) for run in runs if id(run) not in paired] for runs in (a, b)
        )

    def _differences(self) -> list[tuple[str, Difference]]:
        pairs = self.runs.items()
        return [
            (f"{n} of {run}", diff)
            for run, comparison in pairs
            for n, diff in comparison._differences()
        ]

    @property
    def verdict(self) -> str:
        """One sentence on the differences beyond chance or, failing that, on the nearest one."""
        nearest = sorted(
            self._differences(), key=lambda pair: 1 if (p := pair[1].p_value) is None else p
        )
        return verdict_sentence(self.a._root, self.b._root, nearest)

    @property
    def notes(self) -> list[str]:
        """What a reader should know before trusting the figures."""
        notes = [f"{name}: {note}" for name, one in self.runs.items() for note in one.notes]
        for side, runs, alone in (("a", self.a, self.only_in_a), ("b", self.b, self.only_in_b)):
            notes += [f"Only {side} has: {', '.join(alone)}."] if alone else []
            notes += [f"{side}: {problem}" for problem in runs._problems()]
        return notes

    def regressions(self, tolerance: Tolerance = 0, *, strict: bool = False) -> list[str]:
        """The reasons why a CI gate should fail, as in `Comparison.regressions`."""
        return self._gate(tolerance, strict).failures

    def _gate(self, tolerance: Tolerance, strict: bool) -> GateResult:
        names = [name for one in self.runs.values() for name, _ in one._differences()]
        allowed = tolerance_by_name(tolerance, list(dict.fromkeys(names)))
        result = GateResult([], [])
        for run, one in self.runs.items():
            own = {name: allowed[name] for name, _ in one._differences()}
            result.add(one._gate(own, strict), f"{run}: ")
        result.failures.extend(f"b lacks the run {name}." for name in self.only_in_a)
        result.failures.extend(self.a._problems() + self.b._problems())
        return result

    def export(self, path: PathLike, *, storage_options: StorageOptions = None) -> None:
        """Write an `.html` report or Markdown (`.md`)."""
        write(self, path, storage_options, [])

    def _write_page(self, file: BinaryIO, leading: Sequence[str]) -> None:
        from evalckpt.analysis.report import write_suite
        from evalckpt.analysis.report.elements import front_html

        front = with_leading_notes(leading, self._overview())
        links = {(number, 0): row[0] for number, row in enumerate(front.table) if number}
        ordered = sorted(self.runs.items(), key=lambda item: item[1].b.counts.done)
        reports = [partial(one._report, (), name) for name, one in ordered]
        write_suite(file, front.title, front_html(front, self.verdict, links), reports)

    def _overview(self) -> Overview:
        table = [
            [
                run,
                *comparison._row(name, diff),
                _outcome(diff),
            ]
            for run, comparison in self.runs.items()
            for name, diff in comparison._differences()
        ]
        heading = [["run", *TABLE_HEADING, "beyond chance"]] if table else []
        title = f"{self.b._root} against {self.a._root}"
        return Overview(title, heading + table, [self.verdict, *self.notes])


def open_any(path: PathLike, storage_options: StorageOptions = None) -> Run | Runs:
    """Open a run or, if the path is a folder of runs, all the runs under it."""
    storage, revision = locate(path, storage_options)
    if not is_run(storage) and ((runs := scan(storage, MARKERS)) or runs.unreadable):
        return runs
    return Run(RunReader(storage, revision).view())


def open_side(path: PathLike, storage_options: StorageOptions = None) -> Run | Runs:
    """Open one side of a comparison: a run, a folder of runs, or the exported table of either."""
    if not is_table(path, storage_options):
        return open_any(path, storage_options)
    label, runs = read_table(path, storage_options)
    return runs[0] if runs[0].path == label else Runs(label, runs, {})


def compare_any(
    a: Run | Runs, b: Run | Runs, options: CompareOptions
) -> Comparison | SuiteComparison:
    """Compare two runs or two suites, after checking the score names in the options."""
    if isinstance(a, Runs) != isinstance(b, Runs):
        raise BadInput(
            "A run cannot be compared with a folder of runs. Give two runs, or two folders."
        )
    runs = [run for side in (a, b) for run in (side if isinstance(side, Runs) else [side])]
    if options.metrics and any(isinstance(run, ExportedRun) for run in runs):
        raise BadInput(
            "A metric cannot be computed from an exported table, which does not keep the types of "
            "inputs and outputs. Compare the runs themselves, or leave the metric out."
        )
    if named := [*options.only, *options.lower_is_better]:
        known = dict.fromkeys(
            [*(n for run in runs for n in [*run.summary(), *run.metrics]), *options.metrics]
        )
        if unknown := [n for n in named if not any(map(CompareOptions(only=[n]).wants, known))]:
            raise BadInput(
                f"There is no score {unknown[0]!r:.60}. There are: {brief(', '.join(known))}."
            )
    if isinstance(a, Runs) and isinstance(b, Runs):
        return SuiteComparison(a, b, options)
    return Comparison(runs[0], runs[1], options)


@overload
def compare(
    a: Runs, b: Runs | PathLike, *, failed: float | None = None, metrics: Metrics = None
) -> SuiteComparison: ...


@overload
def compare(
    a: Run | PathLike, b: Run | PathLike, *, failed: float | None = None, metrics: Metrics = None
) -> Comparison: ...


def compare(a: Any, b: Any, *, failed: float | None = None, metrics: Metrics = None) -> Any:
    """Pair the examples of two runs by key, and test how `b` differs from `a`.

    Failed examples are left out, unless `failed` gives them a score. `metrics` are functions of a
    list of results, which are compared by a paired bootstrap. Two folders of runs are compared run
    by run. Either side may be a table that `export` wrote.
    """
    first, second = (one if isinstance(one, Run | Runs) else open_side(one) for one in (a, b))
    return compare_any(
        first, second, CompareOptions(failed, {} if metrics is None else as_metrics(metrics))
    )
