"""Tables as files: JSON Lines, CSV and Parquet. Streamed, and in place only once whole."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, BinaryIO

import msgspec

from evalckpt.analysis.plain import to_plain, to_text
from evalckpt.analysis.table import Columns, Kinds, Row, is_float_column
from evalckpt.errors import BadInput
from evalckpt.extras import require
from evalckpt.fs import PathLike, Storage, StorageOptions, open_parent
from evalckpt.records.schema import one_line
from evalckpt.store.folder import BLOBS, COPIES, LOG
from evalckpt.store.read.result import Result

_BATCH_BYTES = 16 << 20
# What a spreadsheet would run. A plain signed number is harmless, and stays a number.
_FORMULA = re.compile(r"(?![+-][\d.,]+\Z)(\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r])")


def suffix_of(path: PathLike) -> str:
    return str(path).rpartition(".")[2].lower()


def is_page(path: PathLike) -> bool:
    return suffix_of(path) in ("html", "htm")


def is_markdown(path: PathLike) -> bool:
    return suffix_of(path) in ("md", "markdown")


def writing(
    path: PathLike, options: StorageOptions, *runs: Storage
) -> AbstractContextManager[BinaryIO]:
    """Opens an export's file, unless it would pass for part of one of the runs."""
    folder, name = open_parent(path, options)
    if any(folder.address == f"{run.address}/{n}" for run in runs for n in (LOG, COPIES, BLOBS)):
        raise BadInput(f"{folder.label} holds the run's own records. Export to another folder.")
    return folder.writing(name)


def write_table(
    results: Callable[[], Iterator[Result]],
    names: Sequence[str] | None,
    suffix: str,
    target: AbstractContextManager[BinaryIO],
) -> None:
    """Goes through the results twice: a table's columns must be known before its first row."""
    if suffix not in _WRITERS:
        raise BadInput(
            f"Cannot tell the format from {suffix!r:.60}. End the file's name with .jsonl, .csv, "
            ".parquet or .html."
        )
    if suffix == "parquet":
        require("pyarrow.parquet", "A Parquet export")
    columns = Columns(names)
    kinds = columns.survey(map(columns.row, results()))
    with target as file:
        _WRITERS[suffix](file, kinds, map(columns.row, results()))


def _write_jsonl(file: BinaryIO, kinds: Kinds, rows: Iterator[Row]) -> None:
    import jsonlines

    with jsonlines.Writer(file, dumps=lambda row: one_line(msgspec.json.encode(row))) as writer:
        for row in rows:
            writer.write({name: to_plain(row.get(name)) for name in kinds})


def _speller(name: str, kinds: set[type]) -> Callable[[Any], str]:
    if name == "key" and len(kinds) > 1:  # 1 and "1" are two keys.
        return lambda key: msgspec.json.encode(key).decode()
    return to_text


def inert(text: str) -> str:
    return ("'" if _FORMULA.match(text) else "") + text.replace("\0", "\\x00")


def _write_csv(file: BinaryIO, kinds: Kinds, rows: Iterator[Row]) -> None:
    text = io.TextIOWrapper(file, "utf-8", newline="")
    try:
        writer = csv.writer(text)
        writer.writerow(kinds)
        spellers = {name: _speller(name, held) for name, held in kinds.items()}
        for row in rows:
            writer.writerow(
                value if value is None or type(value) in (bool, float) else inert(spell(value))
                for name, spell in spellers.items()
                for value in [row.get(name)]
            )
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


def _write_parquet(file: BinaryIO, kinds: Kinds, rows: Iterator[Row]) -> None:
    import pyarrow
    import pyarrow.parquet

    columns = {name: _arrow_column(pyarrow, name, held) for name, held in kinds.items()}
    schema = pyarrow.schema((name, kind) for name, (kind, _) in columns.items())
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        while True:
            batch, size = [], 0
            for row in rows:
                cells: list[Any] = [
                    None if (value := row.get(name)) is None else convert(value)
                    for name, (_, convert) in columns.items()
                ]
                batch.append(cells)
                size += sum(len(cell) if type(cell) in (str, bytes) else 32 for cell in cells)
                if size > _BATCH_BYTES:
                    break
            if not batch:
                return
            writer.write_table(pyarrow.table(list(zip(*batch, strict=True)), schema=schema))


_WRITERS = {
    "jsonl": _write_jsonl,
    "ndjson": _write_jsonl,
    "csv": _write_csv,
    "parquet": _write_parquet,
}
