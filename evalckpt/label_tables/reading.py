"""Goes through the rows of a table, and decides which labels they give."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from evalckpt.analysis.export import inert, without_guard
from evalckpt.analysis.label_checks import is_for_judge, is_for_output, was_exported
from evalckpt.analysis.run import Run, view_of
from evalckpt.datasets import DataFile
from evalckpt.datasets.cells import is_gap
from evalckpt.errors import BadInput
from evalckpt.formats.spreadsheets import is_saved_as
from evalckpt.label_tables.columns import LabelColumns
from evalckpt.label_tables.keys import ResultFinder
from evalckpt.label_tables.outputs import shows_output
from evalckpt.label_tables.values import ValueReader, is_blank
from evalckpt.records.schema import Key, ScoreValue
from evalckpt.store.labels import NewLabel
from evalckpt.store.read.result import Result

Row = dict[Any, Any]


@dataclass
class TableLabels:
    by_score: dict[str, list[NewLabel]]
    outdated: list[int] = field(default_factory=list)  # rows whose output or judge has changed
    only_notes: list[int] = field(default_factory=list)  # rows that have a note but no label
    # By score, the keys of rows that still have the exported label, which has been changed since.
    superseded: dict[str, list[Key]] = field(default_factory=lambda: defaultdict(list))


class _Reader:
    def __init__(self, file: DataFile, run: Run, columns: LabelColumns, removes: bool) -> None:
        self._file, self._columns, self._removes, self._view = file, columns, removes, view_of(run)
        self._finder, self._cells = ResultFinder(file, run, columns), ValueReader(self._view)
        self._first: dict[tuple[str, Key, int], tuple[ScoreValue, int]] = {}
        self.found = TableLabels({name: [] for name in columns.labels})

    def read(self, number: int, row: Row) -> None:
        if not (values := dict(self._values(row))):
            if any(self._typed_note(row, score) for score in self._columns.labels):
                self.found.only_notes.append(number)
            return
        result = self._finder.result(row)
        if not self._is_current(row, result, values):
            self.found.outdated.append(number)
            return
        if result.status != "done":
            raise BadInput(
                f"labels the example {result.key!r:.80}, which has no output: its status is "
                f"{result.status}. Empty that cell."
            )
        for score, value in values.items():
            other, first = self._first.setdefault(
                (score, result.key, result.repeat), (value, number)
            )
            if other != value:
                raise BadInput(
                    f"gives the example {result.key!r:.80} another label for {score} than "
                    f"{self._file.line(first)} does. Keep one of the two."
                )
            if first == number:
                self._add(row, result, score, value)

    def _add(self, row: Row, result: Result, score: str, value: ScoreValue) -> None:
        if value != result.labels.get(score) and was_exported(self._check(row), score, value):
            self.found.superseded[score].append(result.key)
            return
        note, value = self._note(row, score, result, value), None if self._removes else value
        label = NewLabel(result.key, result.repeat, value, note, result.output_hash)
        self.found.by_score[score].append(label)

    def _check(self, row: Row) -> str:
        cell = row.get(self._columns.check)
        return "" if is_blank(cell) else str(cell).strip().lower()

    def _is_current(self, row: Row, result: Result, scores: Iterable[str]) -> bool:
        """Whether a row is for the present output and judges, as far as the table tells."""
        if check := self._check(row):
            view, entry = self._view, self._view.entries_of(result.key)[result.repeat]
            return is_for_output(check, view, entry) and all(
                is_for_judge(check, view, entry, score) for score in scores
            )
        cells = {name: row.get(column) for column, name in self._columns.outputs.items()}
        return not cells or shows_output(cells, result, self._view)

    def _values(self, row: Row) -> Iterator[tuple[str, ScoreValue]]:
        """Yield each score that a row labels, with `None` if it takes the label back."""
        for score, columns in self._columns.labels.items():
            filled = [column for column in columns if not is_blank(row.get(column))]
            values = [self._cells.value(row[column], column, score) for column in filled]
            if len(set(values)) > 1:
                raise BadInput(f"has different labels in {' and '.join(filled)}. Empty one cell.")
            if values:
                yield score, values[0]

    def _typed_note(self, row: Row, score: str) -> str:
        cells = (row.get(column) for column in self._columns.notes[score])
        texts = (without_guard(str(cell)) for cell in cells if not is_gap(cell))
        return next(filter(str.strip, texts), "")

    def _note(self, row: Row, score: str, result: Result, value: ScoreValue) -> str:
        """Return a row's note. An unchanged label keeps its note if the row has no new one."""
        note, present = self._typed_note(row, score), result.label_notes.get(score, "")
        is_old = was_exported(self._check(row), score, note) or is_saved_as(inert(present), note)
        is_kept = result.labels.get(score) == value and (is_old or not note)
        return present if is_kept else note.strip()


def _check_run(file: DataFile, run: Run, column: str) -> None:
    """Refuse a folder's export, unless all its rows are of this run."""
    names = {without_guard(str(row[column])) for row in file.rows if not is_gap(row.get(column))}
    if len(names := names - {""}) > 1:
        raise BadInput(f"{file.label} has rows of several runs. Keep only those of {run.path}.")
    storage = view_of(run).storage
    paths = [f"/{path}".replace("\\", "/").rstrip("/") for path in (storage.address, storage.label)]
    for name in names - {run.path}:
        if not any(path.endswith(f"/{name}") for path in paths):
            raise BadInput(
                f"{file.label} has rows of the run {name!r:.80}, not of {run.path}. If the labels "
                f"are for {run.path} all the same, delete the column {column}."
            )


def read_labels(file: DataFile, run: Run, columns: LabelColumns, removes: bool) -> TableLabels:
    """Return a table's labels, or raise for its first bad row. `removes` takes them all back."""
    if columns.run:
        _check_run(file, run, columns.run)
    reader = _Reader(file, run, columns, removes)
    for number, row in enumerate(file.rows):
        try:
            reader.read(number, row)
        except BadInput as error:
            raise BadInput(f"{file.place(number)} {error} No label was saved.") from None
    return reader.found
