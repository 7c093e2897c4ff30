"""Reads dataset files in the forms in which people save them.

A value is kept as it is written: no cell of a CSV file becomes a number or None. A file that is
broken or could be read in two ways raises an error that names the file and the line.
"""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from evalckpt.datasets import delimited, json_rows
from evalckpt.datasets.encodings import decode_text
from evalckpt.datasets.fields import resolve
from evalckpt.datasets.unpacking import Allowance, gunzip, parquet_rows
from evalckpt.errors import BadInput
from evalckpt.fs import PathLike, Storage, StorageOptions, open_storage, read_file

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[{\["\]])')


@dataclass
class DataFile:
    """The rows of a file or a folder, with the place of each row for error messages."""

    label: str
    rows: list[Any]
    lines: list[int] | None  # where each row begins, in a format that has lines
    places: list[str] = field(default_factory=list)  # each row's file and line, for a folder

    def place(self, row: int) -> str:
        if self.places:
            return self.places[row]
        return f"{self.label}, " + (f"line {self.lines[row]}" if self.lines else f"row {row + 1}")

    @cached_property
    def fields(self) -> list[str]:
        return list({name: None for row in self.rows if isinstance(row, dict) for name in row})

    def require(self, names: Iterable[str], user: str, advice: str = "") -> list[str]:
        """Check that every row has these fields, and return them as the file spells them."""
        try:
            found = [resolve(name, self.fields) for name in names]
        except BadInput as error:
            raise BadInput(f"{self.label} lacks what {user} names. {error}{advice}") from None
        for number, row in enumerate(self.rows):
            for name in found:
                # One of a prompt's fields may well be empty, but not all of them.
                if (
                    not isinstance(row, dict)
                    or row.get(name) is None
                    or all(row.get(n) == "" for n in found)
                ):
                    raise BadInput(
                        f"{self.place(number)} has no {name!r}, which {user} names. Give the "
                        "row that field, or remove the row."
                    )
        return found


def _as_names(columns: Iterable[str]) -> list[str]:
    names = columns.split(",") if isinstance(columns, str) else list(columns)
    names = [name.strip() if isinstance(name, str) else "" for name in names]
    if not names or not all(names) or len(set(names)) < len(names):
        raise BadInput(f"columns must be a list of different names, not {columns!r:.80}.")
    return names


def _named(file: DataFile, names: list[str] | None) -> DataFile:
    """Turn rows that are lists into dicts with these names. A dict row must have the names."""
    if not names:
        return file
    for number, row in enumerate(file.rows):
        if type(row) is list and len(row) == len(names):
            file.rows[number] = dict(zip(names, row, strict=True))
        elif not (type(row) is dict and row.keys() >= set(names)):
            raise BadInput(
                f"{file.place(number)} does not have the columns that were named. They are for a "
                "table with no header."
            )
    return file


def read_data_file(
    path: PathLike,
    encoding: str | None = None,
    options: StorageOptions = None,
    columns: Iterable[str] | None = None,
) -> DataFile:
    """Read a file, or all data files under a folder. A folder's URL must end with a slash."""
    names, place = None if columns is None else _as_names(columns), os.fspath(path)
    if not (place.endswith("/") or os.path.isdir(os.path.expanduser(place))):
        return parse_data_file(*read_file(path, options), encoding, names, Allowance())
    folder = open_storage(path, options)
    whole, allowance = DataFile(folder.label, [], None), Allowance()
    for name in _files_under(folder, ""):
        file = parse_data_file(
            f"{folder.label.rstrip('/')}/{name}", folder.read(name), encoding, names, allowance
        )
        whole.places += map(file.place, range(len(file.rows)))
        whole.rows += (
            {**r, "file": r.get("file", name)} if type(r) is dict else r for r in file.rows
        )
    if not whole.rows:
        raise BadInput(f"There is no file with rows under {folder.label}. Check the path.")
    return whole


def _files_under(folder: Storage, inner: str) -> Iterator[str]:
    listing = folder.list(inner.rstrip("/"))
    for name in sorted(name for name in (*listing.files, *listing.folders) if name[0] != "."):
        if name not in listing.files:
            yield from _files_under(folder, f"{inner}{name}/")
        elif name.lower().removesuffix(".gz").endswith(_SUFFIXES):
            yield inner + name


def parse_data_file(
    label: str, data: bytes, encoding: str | None, names: list[str] | None, allowance: Allowance
) -> DataFile:
    """Return the rows in a file's bytes. `names` are the columns of a table with no header."""
    if data.startswith(b"\x1f\x8b"):
        data = gunzip(data, label, allowance)
    else:
        allowance.add_stored(len(data))
    suffix = label.lower().removesuffix(".gz").rpartition(".")[2]
    if suffix == "parquet" or (data.startswith(b"PAR1") and data.endswith(b"PAR1")):
        return _named(DataFile(label, parquet_rows(data, label, allowance), None), names)
    if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise BadInput(f"{label} is a workbook or an archive. Save its table as CSV.")
    text = decode_text(data, label, encoding)
    is_json = suffix in ("json", "jsonl", "ndjson")
    if is_json or (suffix not in ("csv", "tsv") and _JSON_START.match(text)):
        file = DataFile(label, *json_rows.parse(text, label, suffix))
        questions = json_rows.by_question(file.rows, label)
        return _named(DataFile(label, questions, None) if questions else file, names)
    return DataFile(label, *delimited.parse(text, label, "\t" if suffix == "tsv" else ",", names))


def read_dataset(
    path: PathLike,
    *,
    encoding: str | None = None,
    columns: Iterable[str] | None = None,
    storage_options: StorageOptions = None,
) -> list[Any]:
    """Return the rows of a JSON Lines, JSON, CSV, TSV or Parquet file at a path or URL.

    The file may be gzipped. For a folder, the rows of all such files under it are returned, and
    each row gets a `file` field. `columns` names the columns of a table that has no header.

    Compressed files may unpack to at most 256 MiB plus 200 times their size.
    """
    return read_data_file(path, encoding, storage_options, columns).rows
