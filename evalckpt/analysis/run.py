"""A run as people read it: a mapping from key to result."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, overload

from evalckpt.analysis import export, overview, table
from evalckpt.analysis.plain import to_text
from evalckpt.analysis.summary import ScoreSummary, collect, earlier_outputs, summarise
from evalckpt.errors import BadInput
from evalckpt.fs import PathLike, Storage, StorageOptions, open_storage
from evalckpt.log.files import WriterId
from evalckpt.records.decoding import decode
from evalckpt.records.schema import ErrorHead, Head, Key, OutputHead, Usage
from evalckpt.store.folder import require_run
from evalckpt.store.read.discovery import is_being_written
from evalckpt.store.read.identity import current_header
from evalckpt.store.read.index import Index, Recovery, add_usage
from evalckpt.store.read.result import Result
from evalckpt.store.read.rules import Rules
from evalckpt.store.read.view import Counts, View, count_rows

if TYPE_CHECKING:
    import pandas

Summary = dict[str, ScoreSummary]


class Run(overview.Shown, Mapping[Key, Result]):
    """Each example's first repeat, in dataset order, as they were when the run was opened.

    It holds positions, not outputs. Make one with `open_run` or `evaluate`.
    """

    def __init__(
        self,
        view: View,
        rows: list[Head] | None = None,
        own: WriterId | None = None,
        is_live: bool | None = False,
    ) -> None:
        self._is_live = is_live
        self._view = view
        self._index = view.rules.index
        self._rows = view.rows if rows is None else rows
        self._own = own  # the writer whose results are fresh rather than restored

    @cached_property
    def _first(self) -> dict[Key, Head]:
        first: dict[Key, Head] = {}
        for head in self._rows:
            first.setdefault(head.key, head)
        return first

    def _result(self, head: Head) -> Result:
        return Result(self._view.rules, head, self._view.whole(head))

    def _subset(self, rows: list[Head]) -> "Run":
        return Run(self._view, rows, self._own, self._is_live)

    def __getitem__(self, key: Key) -> Result:
        return self._result(self._first[key])

    def __iter__(self) -> Iterator[Key]:
        return iter(self._first)

    def __len__(self) -> int:
        return len(self._first)

    def results(self) -> Iterator[Result]:
        """Every repeat of every example, pending ones too."""
        return map(self._result, self._rows)

    def filter(self, predicate: Callable[[Result], object]) -> "Run":
        """The repeats that match. As `only=` it selects just those."""
        return self._subset([head for head in self._rows if predicate(self._result(head))])

    @property
    def path(self) -> str:
        return self._index.storage.label

    @property
    def config(self) -> Any:
        """As it was given, without credentials."""
        return decode(self._view.rules.header.config)

    @property
    def custom(self) -> Any:
        return decode(self._view.rules.header.custom)

    @cached_property
    def counts(self) -> Counts:
        whole = self._rows is self._view.rows
        return count_rows(self._rows, self._view.total if whole else len(self._rows))

    @cached_property
    def _restored(self) -> int:
        outputs = [head for head in self._view.rows if type(head) is OutputHead]
        if self._own:
            outputs = [h for h in outputs if self._index.files.writer(h.position) != self._own]
        return len(outputs)

    @property
    def recovery(self) -> Recovery:
        return self._index.recovery(self._restored)

    @property
    def usage(self) -> Usage:
        """All that the run has spent: failed and replaced tries, steps and scorers too."""
        total: Usage = {}
        for usage in self._index.usage.values():
            add_usage(total, usage)
        return total

    @property
    def seconds(self) -> float:
        """The time of all its task calls, added up."""
        return math.fsum(self._index.seconds.values())

    @property
    def earlier_outputs(self) -> int:
        """How many outputs were kept from earlier settings."""
        return earlier_outputs(self._view, self._rows)

    @property
    def state(self) -> str:
        """`"running"`, `"complete"`, `"partial"` (by `limit`, `only` or `shard`),
        `"interrupted"`, or `"unknown"` where a writer on another machine may be at work."""
        if self._is_live:
            return "running"
        if self._view.is_complete():
            return "complete"
        if self._is_live is None:
            return "unknown"
        last = max(self._index.writers(), default=None)
        end = self._index.ends().get(last) if last else None
        return "partial" if end and not end.stopped else "interrupted"

    @overload
    def summary(self, by: None = None, failed: float | None = None) -> Summary: ...

    @overload
    def summary(
        self, by: str | Callable[[Result], Hashable], failed: float | None = None
    ) -> dict[Any, Summary]: ...

    def summary(self, by: Any = None, failed: float | None = None) -> Any:
        """Each score's mean, by name. Failed examples are outside it, or score `failed`.

        With `by` (a field of the input, a column, or a function of a result), there is one
        summary for each of its values.
        """
        if by is not None:
            groups = self._groups(by).items()
            return {value: self._subset(rows).summary(None, failed) for value, rows in groups}
        samples = collect(self._view, self._rows, failed)
        has_repeats = self._view.has_repeats
        return {name: summarise(s, self.counts, has_repeats) for name, s in samples.items()}

    def _groups(self, by: Any) -> dict[Any, list[Head]]:
        for value_of in [by] if callable(by) else table.readers_of(str(by)):
            groups = defaultdict(list)
            for head in self._rows:
                value = value_of(self._result(head))
                if isinstance(value, float) and value != value:
                    value = None  # No two NaNs are equal.
                groups[value if isinstance(value, Hashable) else to_text(value)].append(head)
            if callable(by) or set(groups) != {None} or not self.counts.done:
                return dict(groups)
        sample = next(self._result(head) for head in self._rows if head.position)
        names = ", ".join(table.Columns(["input", "output", "metadata"]).row(sample))
        raise BadInput(f"No result has a field {by!r:.60}. The first one has: {names}.")

    def errors(self) -> dict[str, list[Result]]:
        """Failed results by kind of error, the commonest first. A scorer's kinds name it."""
        kinds = defaultdict(list)
        for head in self._view.with_errors(self._rows):
            result = self._result(head)  # It loads its record, so fresh ones are handed out.
            if type(head) is ErrorHead:
                kinds[result.error.type if result.error else "Error"].append(self._result(head))
            for name, error in result.score_errors.items():
                kinds[f"{error.type} in scorer {name}"].append(self._result(head))
        return dict(sorted(kinds.items(), key=lambda item: -len(item[1])))

    def to_pandas(self, columns: Sequence[str] | None = None) -> "pandas.DataFrame":
        """One row for each repeat. Only the columns asked for are decoded."""
        frame: pandas.DataFrame = table.to_frame(self.results(), columns)
        return frame

    def export(
        self,
        path: PathLike,
        *,
        columns: Sequence[str] | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        """Write a `.jsonl`, `.csv` or `.parquet` table, or an `.html` report."""
        target = export.writing(path, storage_options, self._index.storage)
        if export.is_page(path):
            from evalckpt.analysis.report import run_page

            with target as file:
                file.write(run_page(self))
        else:
            export.write_table(self.results, columns, export.suffix_of(path), target)

    def _overview(self) -> overview.Overview:
        return overview.of_run(self)


def run_of(index: Index) -> Run:
    """The run as it is now. Only what the index has not seen yet is read."""
    index.refresh()
    # A writer that has let go of its lock may have written its last records just before.
    while (is_live := is_being_written(index)) is False and index.refresh():
        pass
    return Run(View(Rules(index, current_header(index))), is_live=is_live)


def index_of(storage: Storage) -> Index:
    require_run(storage)
    return Index(storage)


def open_run(path: PathLike, *, storage_options: StorageOptions = None) -> Run:
    """Read a run, also while it is being written. Nothing is changed."""
    return run_of(index_of(open_storage(path, storage_options)))


def view_of(run: Run) -> tuple[View, list[Head]]:
    """For the package's own use: a run's view, and those of its rows that the run has."""
    return run._view, run._rows
