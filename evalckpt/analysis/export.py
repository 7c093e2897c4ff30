"""Exporting results as JSON Lines, CSV or Parquet. A file appears only once it is complete."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import chain, islice
from typing import Any, BinaryIO

import msgspec

from evalckpt.analysis.label_checks import LABEL_CHECK, label_check
from evalckpt.analysis.plain import to_plain, to_text
from evalckpt.analysis.table import Columns, Kinds, Reader, Slice, is_float_column, survey
from evalckpt.errors import BadInput
from evalckpt.extras import require
from evalckpt.fs import PathLike, Storage, StorageOptions, open_parent
from evalckpt.records.schema import one_line
from evalckpt.store.folder import RECORD_FOLDERS
from evalckpt.store.read.bulk import Values
from evalckpt.store.read.view import View

TABLE_SUFFIXES = ("jsonl", "ndjson", "csv", "parquet")
STOPPED_EARLY_COLUMN = "stopped_early"

_BATCH_BYTES = 16 << 20
# Text that a spreadsheet would run as a formula. A plain signed number is harmless.
_FORMULA = re.compile(r"(?![+-][\d.,]+\Z)(\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r])")


def suffix_of(path: PathLike) -> str:
    return str(path).rpartition(".")[2].lower()


def is_page(path: PathLike) -> bool:
    return suffix_of(path) in ("html", "htm")


def is_markdown(path: PathLike) -> bool:
    return suffix_of(path) in ("md", "markdown")


def is_named_like_records(path: PathLike, options: StorageOptions) -> bool:
    """Whether a file's folder has the name of a folder in which runs keep their records."""
    return open_parent(path, options)[0].address.rpartition("/")[2] in RECORD_FOLDERS


def writing(
    path: PathLike, options: StorageOptions, *runs: Storage
) -> AbstractContextManager[BinaryIO]:
    """Open an export's file, unless it would lie among the records of one of the runs."""
    folder, name = open_parent(path, options)
    if any(folder.address == f"{run.address}/{n}" for run in runs for n in RECORD_FOLDERS):
        raise BadInput(f"{folder.label} holds the run's own records. Export to another folder.")
    return folder.writing(name)


class ExportColumns(Columns):
    """The chosen columns and, if `until` stopped a run, one that tells `compare` so.

    `stopped` has the names of those runs. In the table of a single run, the name is `None`.
    """

    def __init__(
        self, names: Sequence[str] | None, stopped: Collection[str | None], has_runs: bool = False
    ) -> None:
        super().__init__(names, has_runs)
        self._stopped = stopped
        # These tell `compare` which scores are labels. A run with no labels has no such columns.
        for group in ("raw_score", "label"):
            if "score" in self.wanted and group not in self.wanted:
                self.wanted[group], self._names = self.wanted["score"], [*self._names, group]

    def slice(self, rows: list[Values]) -> Slice:
        one = super().slice(rows)
        if self._stopped:
            one.columns[STOPPED_EARLY_COLUMN] = [row.run in self._stopped for row in rows]
        return one

    def arrange(self, seen: Kinds, warns: bool = True) -> Kinds:
        kinds = super().arrange(seen, warns)
        return kinds | {STOPPED_EARLY_COLUMN: {bool}} if self._stopped else kinds


class RunColumns(ExportColumns):
    """The columns of one run's export, with `label_check` if the table is likely to be labelled."""

    def __init__(
        self, names: Sequence[str] | None, view: View, is_stopped: bool, is_sample: bool
    ) -> None:
        super().__init__(names, [None] if is_stopped else [])
        self._view = view
        shows_labels = "label" in self.wanted and bool(view.labels())
        self._has_check = "key" in self.wanted and (is_sample or shows_labels)

    def slice(self, rows: list[Values]) -> Slice:
        one, view = super().slice(rows), self._view
        if self._has_check:
            entries = (view.entries_of(row.key)[row.repeat] for row in rows)
            one.columns[LABEL_CHECK] = [label_check(view, entry) for entry in entries]
        return one

    def arrange(self, seen: Kinds, warns: bool = True) -> Kinds:
        kinds = super().arrange(seen, warns)
        return kinds | {LABEL_CHECK: {str}} if self._has_check else kinds


class _Widened(Exception):
    """Raised when a later row has a column or a type that the file has no place for."""


def write_table(
    read: Reader,
    columns: Columns,
    suffix: str,
    target: Callable[[], AbstractContextManager[BinaryIO]],
) -> None:
    """Stream a table to a file.

    The columns must be known before the first row is written, so they are taken from the first
    rows. If a later row does not fit them, the file is started again.
    """
    if suffix not in _WRITERS:
        raise BadInput(
            f"Cannot tell the format from {suffix!r:.60}. End the file's name with .jsonl, .csv, "
            ".parquet or .html."
        )
    if suffix == "parquet":
        require("pyarrow.parquet", "A Parquet export")
    slices = columns.slices(read)
    first = list(islice(slices, 1))
    seen = survey({}, first)
    kinds = columns.arrange(seen, warns=False)

    def alike() -> Iterator[Slice]:
        for one in chain(first, slices):
            found = columns.arrange(survey(seen, [one]), warns=False)
            # The error column is always text, even if the first rows had no error.
            if found | {"error": set()} != kinds | {"error": set()}:
                raise _Widened
            yield one

    try:
        with target() as file:
            _WRITERS[suffix](file, kinds, alike())
        columns.arrange(seen)
    except _Widened:
        kinds = columns.arrange(survey(seen, slices))
        with target() as file:
            _WRITERS[suffix](file, kinds, columns.slices(read))


def _converted(one: Slice, name: str, convert: Callable[[Any], Any], is_ready: bool) -> list[Any]:
    """Return a column's converted values. With `is_ready`, plain JSON values are kept as is."""
    values = one.column(name)
    for row in one.odd if is_ready else range(one.size):
        if values[row] is not None:
            values[row] = convert(values[row])
    return values


def _write_jsonl(file: BinaryIO, kinds: Kinds, slices: Iterator[Slice]) -> None:
    encode = msgspec.json.Encoder().encode_lines
    for one in slices:
        columns = [_converted(one, name, to_plain, name != "started") for name in kinds]
        rows = [dict(zip(kinds, row, strict=True)) for row in zip(*columns, strict=True)]
        file.write(one_line(encode(rows or [{}] * one.size)))


def _speller(name: str, kinds: set[type]) -> Callable[[Any], str]:
    if name == "key" and len(kinds) > 1:  # 1 and "1" are two keys.
        return lambda key: msgspec.json.encode(key).decode()
    return to_text


def inert(text: str) -> str:
    """Return text that a spreadsheet will not run as a formula."""
    return ("'" if _FORMULA.match(text) else "") + text.replace("\0", "\\x00")


def without_guard(cell: str) -> str:
    """Remove the apostrophe that `inert` puts before a formula."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell


def _cells(one: Slice, name: str, kinds: set[type]) -> list[Any]:
    if kinds and kinds <= {bool, int, float}:
        return one.column(name)
    if kinds == {str}:
        return [text and inert(text) for text in _converted(one, name, to_text, True)]
    spell = _speller(name, kinds)
    return _converted(
        one, name, lambda v: v if type(v) in (bool, float) else inert(spell(v)), False
    )


def _write_csv(file: BinaryIO, kinds: Kinds, slices: Iterator[Slice]) -> None:
    text = io.TextIOWrapper(file, "utf-8", newline="")
    try:
        writer = csv.writer(text)
        writer.writerow(kinds)
        for one in slices:
            writer.writerows(zip(*(_cells(one, *column) for column in kinds.items()), strict=True))
    finally:
        text.detach()


def _arrow_column(arrow: Any, name: str, kinds: set[type]) -> tuple[Any, Callable[[Any], Any]]:
    if kinds == {bool}:
        return arrow.bool_(), bool
    if kinds == {int}:
        return arrow.int64(), int
    if is_float_column(name, kinds):
        return arrow.float64(), float
    if kinds == {bytes}:
        return arrow.binary(), bytes
    if name == "started":
        return arrow.timestamp("us", "UTC"), lambda moment: moment
    return arrow.string(), _speller(name, kinds)


def _write_parquet(file: BinaryIO, kinds: Kinds, slices: Iterator[Slice]) -> None:
    import pyarrow
    import pyarrow.parquet

    columns = {name: _arrow_column(pyarrow, name, held) for name, held in kinds.items()}
    schema = pyarrow.schema((name, kind) for name, (kind, _) in columns.items())
    is_ready = {
        name: kinds[name] in ({str}, {float}) or convert in (bool, int)
        for name, (_, convert) in columns.items()
    }
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        held: list[Any] = []
        size = 0
        for one in slices:
            cells = [
                _converted(one, n, convert, is_ready[n]) for n, (_, convert) in columns.items()
            ]
            held.append(pyarrow.table(cells, schema=schema))
            if (size := size + held[-1].nbytes) > _BATCH_BYTES:
                writer.write_table(pyarrow.concat_tables(held))
                held, size = [], 0
        if held:
            writer.write_table(pyarrow.concat_tables(held))


_WRITERS = {
    "jsonl": _write_jsonl,
    "ndjson": _write_jsonl,
    "csv": _write_csv,
    "parquet": _write_parquet,
}
