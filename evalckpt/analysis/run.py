"""`Run`, the mapping from key to result through which users read a run."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain, product
from typing import TYPE_CHECKING, Any, overload

from evalckpt.analysis import export, label_messages, overview, run_notes, step_table, table
from evalckpt.analysis.agreement import Agreement, agreement_of
from evalckpt.analysis.baseline import valid_decision
from evalckpt.analysis.decision import Decision, decision_from
from evalckpt.analysis.grouping import Field, Grouping
from evalckpt.analysis.history import Figures, History
from evalckpt.analysis.metrics import MetricValue, value_of
from evalckpt.analysis.population import Population
from evalckpt.analysis.summary import ScoreSummary, collect_from, summarise
from evalckpt.analysis.unfinished import is_partial, partial_notes, withdrawn_notes
from evalckpt.analysis.wins import Wins, wins_by_scorer
from evalckpt.errors import BadInput
from evalckpt.fs import PathLike, StorageOptions
from evalckpt.records.decoding import decode
from evalckpt.records.schema import Key, ResultEntry, Usage
from evalckpt.store.index.table import Rows
from evalckpt.store.read.bulk import Values, Wanted, read_values
from evalckpt.store.read.decisions import last_decision
from evalckpt.store.read.labels import labelled_slots
from evalckpt.store.read.metrics import last_metric_names, stored_metrics
from evalckpt.store.read.result import Result
from evalckpt.store.read.revisions import Revision, locate
from evalckpt.store.read.run_reader import RunReader
from evalckpt.store.read.view import Counts, Recovery, View, count_rows
from evalckpt.store.sampling import sample_rank

if TYPE_CHECKING:
    import pandas

    from evalckpt.analysis.report.model import Report, Side

Summary = dict[str, ScoreSummary]


class Run(overview.Shown, Mapping[Key, Result]):
    """A mapping from each example's key to the result of its first repeat, in dataset order.

    It shows the run as it was when it was opened, and reads outputs only when they are asked for.
    `open_run` and `evaluate` return one.
    """

    _is_sample = False

    def __init__(self, view: View, rows: list[ResultEntry] | None = None) -> None:
        self._view = view
        self._selection = rows

    @property
    def _rows(self) -> list[ResultEntry]:
        """The record of each row. This loads every record, so prefer `_result_table`."""
        return self._view.rows if self._selection is None else self._selection

    @cached_property
    def _result_table(self) -> Rows:
        return (
            self._view.result_table
            if self._selection is None
            else self._view.select(self._selection)
        )

    @property
    def _can_look_up(self) -> bool:
        return self._selection is None and self._view.can_look_up

    def _show_latest_labels(self) -> None:
        """Take in the labels that the run has now, and forget every figure computed so far."""
        view = self._view.with_latest_labels()
        for name in list(vars(self)):
            if isinstance(getattr(type(self), name, None), cached_property):
                del vars(self)[name]
        self._view = view

    def _entry_at(self, row: int) -> ResultEntry:
        return self._view.entry_at(row) if self._selection is None else self._selection[row]

    def _result(self, entry: ResultEntry) -> Result:
        return self._view.result(entry)

    def _result_at(self, row: int) -> Result:
        return self._result(self._entry_at(row))

    @cached_property
    def _first(self) -> dict[Key, ResultEntry]:
        first: dict[Key, ResultEntry] = {}
        for entry in self._rows:
            first.setdefault(entry.key, entry)
        return first

    def __getitem__(self, key: Key) -> Result:
        if self._can_look_up and type(key) in (str, int):
            return self._result(self._view.look_up(key))
        return self._result(self._first[key])

    def __iter__(self) -> Iterator[Key]:
        return self._view.keys() if self._can_look_up else iter(self._first)

    def __len__(self) -> int:
        return (
            len(self._result_table) // (self._view.width or 1)
            if self._can_look_up
            else len(self._first)
        )

    def results(self) -> Iterator[Result]:
        """Yield the result of every repeat of every example, including pending ones."""
        return map(self._result, self._rows)

    def filter(self, predicate: Callable[[Result], object]) -> "Run":
        """Return a run of the results that match. Pass it as `only=` to select just those."""
        return Run(self._view, [entry for entry in self._rows if predicate(self._result(entry))])

    def sample(self, n: int) -> "Run":
        """Return a run of `n` random examples that have an output, in the sample order.

        They are the ones to label for `agreement`, and a larger sample begins with a smaller one.
        """
        if isinstance(n, bool) or not hasattr(n, "__index__") or n < 1:
            raise BadInput(f"The size of a sample must be a whole number from 1, not {n!r:.60}.")
        done = self._result_table.with_status("done")
        keys = [key for key, _ in self._slots()]
        first = heapq.nsmallest(n, {keys[row] for row in done}, sample_rank)
        chosen: dict[Key, list[ResultEntry]] = {key: [] for key in first}
        for row, key in enumerate(keys):
            if key in chosen:
                chosen[key].append(self._entry_at(row))
        sample = Run(self._view, list(chain(*chosen.values())))
        sample._is_sample = True
        return sample

    def _slots(self) -> Iterator[tuple[Key, int]]:
        """Yield each row's key and repeat, if possible without loading any record."""
        if self._can_look_up:
            return product(self._view.keys(), range(self._view.width or 1))
        return ((entry.key, entry.repeat) for entry in self._rows)

    @property
    def path(self) -> str:
        """The run's path or URL, followed by `@N` or `@N.M` for a numbered revision."""
        return self._view.label

    @cached_property
    def revisions(self) -> list["Run"]:
        """The run under each config and task that it has had, in the order of first use."""
        return [Run(self._view.at(revision)) for revision in self._view.revisions()]

    def history(self) -> History:
        """Return a table of the revisions and of the edits to scorers, with scores and costs."""
        return History(self._view, self._figures_at)

    def _figures_at(self, revision: Revision) -> Figures:
        view = self._view
        is_same = revision.header == view.header and revision.last_writer == view.last_writer
        run = self if is_same and self._selection is None else Run(view.at(revision))
        return Figures(
            run._view, run.counts, run.summary(), run.metrics, run.decision, run._stopped_early
        )

    def _history_overview(self) -> overview.Overview | None:
        """The history for `status` and the report, or `None` if it is one row with no note."""
        return self.history()._overview() if self._view.has_history() else None

    @property
    def changes(self) -> list[str]:
        """How the config and the task differ from those of the revision before."""
        return self._view.changes()

    @property
    def config(self) -> Any:
        """The config as it was given, without credentials."""
        return decode(self._view.header.config)

    @property
    def custom(self) -> Any:
        """The value that was given as `custom`."""
        return decode(self._view.header.custom)

    @cached_property
    def counts(self) -> Counts:
        """How many results are done, failed and pending, and how many there are in all."""
        total = self._view.total if self._selection is None else len(self._selection)
        return count_rows(self._result_table, total)

    @property
    def recovery(self) -> Recovery:
        """How many outputs were restored, and what damage was found."""
        return Recovery(self._view.restored, *self._view.damage())

    @property
    def usage(self) -> Usage:
        """Everything that the run has spent, including failed attempts, reruns and scorers."""
        return self._view.spending.total()

    @property
    def usage_by(self) -> dict[str, Any]:
        """`usage` split up: the task's under `"task"`, and each scorer's under `"scorer"`.

        What requests to models spent is also under `"model"`, by name. A model with no known
        price has no `"usd"`.
        """
        return self._view.spending.split()

    @property
    def seconds(self) -> float:
        """The total time of all the run's task calls."""
        return self._view.seconds()

    @property
    def earlier_outputs(self) -> int:
        """How many outputs were kept from earlier settings."""
        return self._result_table.count("is_earlier")

    @property
    def retried_outputs(self) -> int:
        """How many outputs came only after a failed attempt."""
        return self._result_table.count("retried")

    @property
    def outages(self) -> int:
        """How many results were made although a request had failed. A resume tries them again."""
        return self._result_table.count("has_outage")

    @property
    def cut_off(self) -> int:
        """How many outputs had their last reply ended by the token limit."""
        return self._result_table.count("cut_off")

    @property
    def no_answers(self) -> dict[str, int]:
        """How many outputs state no answer, by the name of each `Match` scorer."""
        return self._result_table.count_by_scorer("no_answers")

    @property
    def fallbacks(self) -> dict[str, int]:
        """How many verdicts rest on an answer that no statement marked, by `Match` scorer."""
        return self._result_table.count_by_scorer("fallbacks")

    @property
    def conflicts(self) -> dict[str, int]:
        """How many outputs state two different answers, by `Match` scorer."""
        return self._result_table.count_by_scorer("conflicts")

    @property
    def bad_targets(self) -> dict[str, list[Key]]:
        """The keys of the examples that are unscored for a malformed target, by `Match` scorer."""
        rows = self._result_table
        return {
            name: list(
                {self._entry_at(row).key: None for row in rows.flagged_by(name, "bad_targets")}
            )
            for name in rows.count_by_scorer("bad_targets")
        }

    @property
    def wins(self) -> dict[str, Wins]:
        """The wins, ties and losses, by the name of each `Judge` that has a baseline."""
        if not self._view.header.baselines:
            return {}
        return wins_by_scorer(self._view, self._result_table, self._example_of_row())

    @property
    def state(self) -> str:
        """`"running"`, `"complete"`, `"partial"`, `"interrupted"` or `"unknown"`.

        A partial run was narrowed by `limit`, `sample`, `only` or `shard`, or ended by `until`. The
        state is unknown if a writer on another machine may be at work.
        """
        return self._view.state()

    @cached_property
    def metrics(self) -> dict[str, MetricValue]:
        """The stored metrics by name. This is empty if the results have changed since."""
        stored = stored_metrics(self._view, self._selection)
        return {name: value_of(metric) for name, metric in stored.items()}

    @cached_property
    def decision(self) -> Decision | None:
        """What `until` decided. It is `None` if nothing was, or if the results have changed."""
        stored = valid_decision(self._view) if self._selection is None else None
        return decision_from(stored) if stored else None

    @cached_property
    def _stopped_early(self) -> bool:
        """Whether `until` ended the run, and the run has not been finished since."""
        view = self._view
        if not (self.decision or last_decision(view)):
            return False
        return is_partial(count_rows(view.result_table, view.total), not view.is_complete())

    @property
    def _is_partial(self) -> bool:
        return is_partial(self.counts, self._stopped_early)

    @overload
    def summary(
        self, by: None = None, failed: float | None = None, *, cluster: Field | None = None
    ) -> Summary: ...

    @overload
    def summary(
        self, by: Field, failed: float | None = None, *, cluster: Field | None = None
    ) -> dict[Any, Summary]: ...

    def summary(self, by: Any = None, failed: float | None = None, *, cluster: Any = None) -> Any:
        """Return each score's mean and uncertainty, by score name.

        Failed examples are left out of the mean, unless `failed` gives them a score. With `by` (a
        field of the input, a column, or a function of a result), the result has one summary for
        each of its values. Examples that share a value of `cluster`, such as the questions about
        one passage, are not treated as independent.
        """
        clusters = None if cluster is None else self._grouping().clusters(cluster)
        if by is None:
            return self._summary(failed, clusters)
        groups = self._grouping().groups(by).items()
        return {value: Run(self._view, rows)._summary(failed, clusters) for value, rows in groups}

    def _summary(self, failed: float | None, clusters: dict[Key, int] | None) -> Summary:
        if failed is None and clusters is None:
            return dict(self._usual_summary)
        return self._summarise(failed, clusters)

    @cached_property
    def _usual_summary(self) -> Summary:
        return self._summarise(None, None)

    def _example_of_row(self, needs_keys: bool = False) -> Callable[[int], Key]:
        """Return a function that gives a row's key. Without `needs_keys`, it may give a number."""
        if needs_keys or not self._can_look_up:
            rows = self._rows
            return lambda row: rows[row].key
        width = self._view.width or 1
        return lambda row: row // width

    def _summarise(self, failed: float | None, clusters: dict[Key, int] | None) -> Summary:
        view, key_of = self._view, self._example_of_row(needs_keys=clusters is not None)
        samples = collect_from(view, self._result_table, key_of, failed)
        return {
            n: summarise(s, self.counts, view.has_repeats, clusters) for n, s in samples.items()
        }

    def _grouping(self) -> Grouping:
        return Grouping(self._view, self._rows, self._read, bool(self.counts.done))

    def _read(self, wanted: Wanted) -> Iterator[list[Values]]:
        return read_values(self._view, self._result_table, self._entry_at, wanted)

    def agreement(self, score: str | None = None) -> Agreement:
        """Compare a score's labels with what its scorer gave. The default is the first with labels.

        If the labels include a random sample, `corrected` estimates what people would have scored.
        """
        summary = self.summary()
        labelled = sorted({name for _, _, name in labelled_slots(self._view.rules)})
        name = next(chain(self._agreements, labelled, summary), None) if score is None else score
        if not isinstance(name, str) or name not in (*summary, *labelled):
            names = ", ".join(summary) or "none"
            raise BadInput(f"{self.path} has no score {score!r:.60}. Its scores: {names:.300}.")
        return self._agreements.get(name) or self._agreement(name)

    def _population(self) -> Population:
        is_whole = len(self._result_table) == len(self._view.result_table)
        whole = None if is_whole else Run(self._view)._population()
        return Population(self._view, self._result_table, self._slots, self._read, whole)

    def _agreement(self, score: str) -> Agreement:
        return agreement_of(self._population(), score, self.summary().get(score))

    @cached_property
    def _agreements(self) -> dict[str, Agreement]:
        summary = self.summary() if self._view.rules.labels else {}
        return {name: self._agreement(name) for name, score in summary.items() if score.labels}

    def _agreement_notes(self) -> list[str]:
        return [note for one in self._agreements.values() for note in one.notes]

    def errors(self) -> dict[str, list[Result]]:
        """Return the failed results by type of error, the commonest first.

        A scorer's errors are listed as `<type> in scorer <name>`.
        """
        return {kind: list(map(self._result_at, rows)) for kind, rows in self._error_rows().items()}

    def _error_kinds(self, row: int) -> Sequence[str]:
        return error_kinds(self._result_at(row))

    def _error_rows(self) -> dict[str, list[int]]:
        kinds = defaultdict(list)
        for row in self._result_table.with_errors():
            for kind in self._error_kinds(row):
                kinds[kind].append(row)
        return dict(sorted(kinds.items(), key=lambda item: -len(item[1])))

    def to_pandas(self, columns: Sequence[str] | None = None) -> "pandas.DataFrame":
        """Return a DataFrame with one row for each repeat. Only these `columns` are decoded."""
        frame: pandas.DataFrame = table.to_frame(self._read, table.Columns(columns))
        return frame

    def steps_to_pandas(self) -> "pandas.DataFrame":
        """Return a DataFrame with one row for each saved call of the task and of the scorers."""
        frame: pandas.DataFrame = step_table.to_frame(step_table.step_rows(self.results()))
        return frame

    def export(
        self,
        path: PathLike,
        *,
        columns: Sequence[str] | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        """Write a `.jsonl`, `.csv` or `.parquet` table, or an `.html` report."""
        target = partial(export.writing, path, storage_options, self._view.storage)
        if export.is_page(path):
            from evalckpt.analysis.report import write_page

            with target() as file:
                write_page(file, self._report())
        else:
            chosen = export.RunColumns(columns, self._view, self._stopped_early, self._is_sample)
            export.write_table(self._read, chosen, export.suffix_of(path), target)

    def _side(self, failed: float | None = None, is_compared: bool = False) -> "Side":
        from evalckpt.analysis.report.model import Layout, Side

        settings = {"config": self.config, "custom": self.custom}
        view = self._view
        spending = view.own_spending() if is_compared or view.revision else view.spending
        tables = (
            [overview.Overview("Cost", overview.usage_table(spending.split()), [])]
            if spending
            else []
        )
        if history := self._history_overview():
            tables.append(history._replace(title="Revisions"))
        result_table, width = self._result_table, view.width if self._selection is None else None
        layout = Layout(len(result_table), width, self._entry_at)
        return Side(
            self.path,
            view,
            result_table,
            layout,
            lambda: self._rows,
            collect_from(view, result_table, layout.place_of, failed),
            self.summary(failed=failed),
            self.metrics,
            settings,
            [one for one in tables if one.table],
            self._is_partial,
        )

    def _report(self, name: str = "") -> "Report":
        from evalckpt.analysis.report.model import Report

        return Report(self._report_overview(), [self._side()], name=name)

    def _report_overview(self) -> overview.Overview:
        # The page's filters count examples, so its title must say if it counts repeats.
        progress = self._progress("repeats" if self._view.has_repeats else "")
        return self._overview()._replace(title=f"{self.path}: {progress}")

    def _progress(self, unit: str = "") -> str:
        words, size = overview.progress(self.counts, unit), len(self._view.result_table)
        is_whole = len(self._result_table) == size
        return (
            words
            if is_whole
            else f"a selection of {len(self._result_table):,} of its {size:,} results; {words}"
        )

    def _metric_notes(self) -> list[str]:
        if self._selection is not None:
            return []
        return run_notes.absent_metrics(self.metrics, last_metric_names(self._view))

    @property
    def _is_withdrawn(self) -> bool:
        """Whether `until` stopped the run, by a decision that no longer holds."""
        is_undecided = self._selection is None and self._stopped_early and not self.decision
        return is_undecided and self.state != "running"

    def _overview(self) -> overview.Overview:
        summary, rows = self.summary(), self._result_table
        notes = [str(self.decision)] if self.decision else []
        notes += withdrawn_notes(["The run"] if self._is_withdrawn else [])
        if any(score.n for score in summary.values()) or self.metrics:
            notes += partial_notes([("The run", self.counts, self._stopped_early)])
        notes += (f"{name}: {wins}" for name, wins in self.wins.items())
        lower = [name for name in summary if self._view.is_lower_better(name)]
        notes += overview.pass_rates(summary, lower)
        notes += run_notes.commonest_errors(self._error_rows(), self._result_at)
        notes += run_notes.outages(rows, self._result_at)
        notes += self._metric_notes()
        notes += overview.directions(
            lower + [n for n, m in self.metrics.items() if m.lower_is_better]
        )
        notes += run_notes.missing_answers(rows)
        notes += run_notes.unsure_answers(rows, self._result_at)
        notes += run_notes.bad_targets(self.bad_targets, rows, self._result_at)
        notes += label_messages.summary_notes(self._view, summary, rows.labels())
        notes += self._agreement_notes()
        notes += label_messages.unused_notes(self._view) if self._selection is None else ()
        notes += run_notes.retries(rows, bool(lower))
        notes += [f"changed: {line}" for line in self.changes] if self._view.revision else []
        notes += run_notes.staleness(self.earlier_outputs, len(self._view.damage()[0]))
        notes += map(run_notes.changed_model, self._view.rules.changed_models().items())
        notes += run_notes.spending(self._view.spending, self.seconds)
        notes += run_notes.batches(self._view.open_batches())
        scores = overview.score_table(summary, self.metrics, self._is_partial)
        return overview.Overview(f"{self.path}: {self._progress()}", scores, notes)


def error_kinds(result: Result) -> list[str]:
    """Return the names under which `Run.errors` lists a result."""
    own = [result.error.type if result.error else "Error"] if result.status == "failed" else []
    return own + [f"{error.type} in scorer {name}" for name, error in result.score_errors.items()]


def open_run(path: PathLike, *, storage_options: StorageOptions = None) -> Run:
    """Open a run for reading, even while it is being written. Nothing is changed.

    A path that ends in `@2` opens the run's second revision, and `@2.1` opens that revision with
    the first scorers that it had.
    """
    return Run(RunReader(*locate(path, storage_options)).view())


def view_of(run: Run) -> View:
    """Return a run's view. Like the next two functions, this is internal to the package."""
    return run._view


def select(run: Run) -> Rows:
    """Return a run's rows of the result table."""
    return run._result_table


def rows_of(run: Run) -> tuple[View, list[ResultEntry]]:
    """Return a run's view, and the record of each row that the run has selected."""
    return run._view, run._rows
