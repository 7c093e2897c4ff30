"""Reads dataset files in the forms in which people save them.

A value is kept as it is written: no cell of a CSV file becomes a number or None. A file that is
broken or could be read in two ways raises an error that names the file and the line.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from evalckpt.datasets.fields import resolve
from evalckpt.datasets.passages import questions_of, squad_questions
from evalckpt.errors import BadInput
from evalckpt.formats import delimited, json_rows, yaml_rows
from evalckpt.formats.encodings import decode_text
from evalckpt.formats.unpacking import Allowance, gunzip, parquet_rows, refuse_lfs_pointer
from evalckpt.fs import PathLike, Storage, StorageOptions, open_storage, read_file
from evalckpt.text import warn

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_JSON = ("json", "jsonl", "ndjson")
_YAML = ("yaml", "yml")
_OTHER_FORMATS = (
    "xml html htm md toml ini py pdf arrow feather orc avro pkl pickle npy npz pt h5 db sqlite tar "
    "tgz bz2 xz zst"
).split()
_OTHER_START = re.compile(
    rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|ARROW1|%PDF-|SQLite format|<\?xml|(?i:<!doctype|<html)"
)
_PLAIN_NAME = re.compile(r"\w[\w .()-]*")
_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[{\["\]])')


@dataclass
class DataFile:
    """The rows of a file or a folder, with the place of each row for error messages."""

    label: str
    rows: list[Any]
    lines: list[int] | None  # where each row begins, in a format that has lines
    places: list[str] = field(default_factory=list)  # each row's file and line, for a folder
    were_passages: bool = False  # whether passages other than SQuAD's were split into questions

    def line(self, row: int) -> str:
        """Name a row's place, without the file's name if there is only one file."""
        if self.places:
            return self.places[row]
        return f"line {self.lines[row]}" if self.lines else f"row {row + 1}"

    def place(self, row: int) -> str:
        return self.line(row) if self.places else f"{self.label}, {self.line(row)}"

    @cached_property
    def fields(self) -> list[str]:
        return list({name: None for row in self.rows if isinstance(row, dict) for name in row})

    def require(self, names: Iterable[str], user: str, advice: str = "") -> list[str]:
        """Check that every row has these fields, and return them as the file spells them."""
        try:
            found = [resolve(name, self.fields) for name in names]
        except BadInput as error:
            if self.were_passages:
                advice += " Each row is one question. For whole passages, use --no-split-questions."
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
    split_questions: bool = True,
) -> DataFile:
    """Read a file, or all data files under a folder. A folder's URL must end with a slash."""
    names, place = None if columns is None else _as_names(columns), os.fspath(path)
    settings = encoding, names, Allowance(), split_questions
    if not (place.endswith("/") or os.path.isdir(os.path.expanduser(place))):
        label, data = read_file(path, options)
        return parse_data_file(label, data, *settings)
    folder = open_storage(path, options)
    whole = DataFile(folder.label, [], None)
    for name, data in _data_files(folder):
        file = parse_data_file(f"{folder.label.rstrip('/')}/{name}", data, *settings)
        whole.places += map(file.place, range(len(file.rows)))
        whole.rows += (
            {**r, "file": r.get("file", name)} if type(r) is dict else r for r in file.rows
        )
        whole.were_passages |= file.were_passages
    if not whole.rows:
        raise BadInput(f"There is no file with rows under {folder.label}. Check the path.")
    return whole


def _suffix(name: str) -> str:
    return name.lower().removesuffix(".gz").rpartition(".")[2]


def _files_under(folder: Storage, inner: str) -> Iterator[str]:
    listing = folder.list(inner.rstrip("/"))
    for name in sorted(name for name in (*listing.files, *listing.folders) if name[0] != "."):
        if name in listing.files:
            yield inner + name
        else:
            yield from _files_under(folder, f"{inner}{name}/")


def _data_files(folder: Storage) -> Iterator[tuple[str, bytes]]:
    """Yield a folder's data files. YAML and text files count only if there are no others."""
    names = list(_files_under(folder, ""))
    usual = [name for name in names if name.lower().removesuffix(".gz").endswith(_SUFFIXES)]
    for name in usual or (name for name in names if _suffix(name) in (*_YAML, "txt")):
        data = folder.read(name)
        if _suffix(name) != "txt" or data.lstrip().startswith(b"{"):  # RACE's files are JSON.
            yield name, data


def _by_question(file: DataFile) -> DataFile:
    """Return a row for each question if all rows are passages, or else the file as it is."""
    if squad := squad_questions(file.rows, file.label):
        return DataFile(file.label, squad, None)
    split = DataFile(file.label, [], None, were_passages=True)
    for number, row in enumerate(file.rows):
        if number == 0 and type(row) is dict and list(row) == ["header"]:  # as MRQA's files begin
            continue
        if (questions := questions_of(row)) is None:
            if split.rows:
                warn(
                    f"{file.place(number)} is not a passage with questions, as the rows above it "
                    "are, so all rows were kept whole. To split the passages, correct that row."
                )
            return file
        split.rows += questions
        split.places += (f"{file.place(number)}, question {n + 1}" for n in range(len(questions)))
    return split if split.rows else file


def _unknown_format(label: str) -> BadInput:
    return BadInput(
        f"{label} is not JSON Lines, JSON, YAML, CSV, TSV or Parquet. Save it as one of these, or "
        "give it the suffix of its format."
    )


def _table(text: str, label: str, suffix: str, names: list[str] | None) -> DataFile:
    """Read CSV or TSV.

    Any text parses as a table of one column. So a file with an unknown suffix needs several
    columns, or a header that looks like a name.
    """
    is_unknown = suffix not in ("csv", "tsv", "txt") and not names
    if is_unknown and suffix in _OTHER_FORMATS:
        raise _unknown_format(label)
    file = DataFile(label, *delimited.parse(text, label, "\t" if suffix == "tsv" else ",", names))
    if is_unknown and len(file.fields) == 1 and not _PLAIN_NAME.fullmatch(file.fields[0]):
        raise _unknown_format(label)
    return file


def _yaml(text: str, label: str, is_row: Callable[[Any], bool]) -> DataFile:
    """Read YAML. If the file is valid JSON, it needs no extra and is read as JSON."""
    if _JSON_START.match(text):
        with suppress(BadInput):
            return DataFile(label, *json_rows.parse(text, label, "json", is_row))
    return DataFile(label, *yaml_rows.parse(text, label, is_row))


def parse_data_file(
    label: str,
    data: bytes,
    encoding: str | None,
    names: list[str] | None,
    allowance: Allowance,
    split_questions: bool,
) -> DataFile:
    """Return the rows in a file's bytes. `names` are the columns of a table with no header."""
    if data.startswith(b"\x1f\x8b"):
        data = gunzip(data, label, allowance)
    else:
        allowance.add_stored(len(data))
    suffix = _suffix(label)

    def is_row(document: Any) -> bool:
        return split_questions and bool(questions_of(document))

    refuse_lfs_pointer(data, label)
    if suffix == "parquet" or (data.startswith(b"PAR1") and data.endswith(b"PAR1")):
        file = DataFile(label, parquet_rows(data, label, allowance), None)
    elif data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise BadInput(f"{label} is a workbook or an archive. Save its table as CSV.")
    elif (_OTHER_START.match(data) and not names) or (suffix in _OTHER_FORMATS and b"\0" in data):
        raise _unknown_format(label)
    else:
        text = decode_text(data, label, encoding)
        if suffix in _YAML:
            file = _yaml(text, label, is_row)
        elif suffix in _JSON or (suffix not in ("csv", "tsv", "toml") and _JSON_START.match(text)):
            file = DataFile(label, *json_rows.parse(text, label, suffix, is_row))
        else:
            return _table(text, label, suffix, names)
    return _named(_by_question(file) if split_questions else file, names)


def read_dataset(
    path: PathLike,
    *,
    encoding: str | None = None,
    columns: Iterable[str] | None = None,
    split_questions: bool | None = None,
    storage_options: StorageOptions = None,
) -> list[Any]:
    """Return the rows of a JSON Lines, JSON, YAML, CSV, TSV or Parquet file at a path or URL.

    The file may be gzipped. For a folder, the rows of all such files under it are returned, and
    each row gets a `file` field. `columns` names the columns of a table that has no header.
    Passages that hold lists of questions give a row for each question, unless `split_questions`
    is false.

    Compressed files may unpack to at most 256 MiB plus 200 times their size.
    """
    file = read_data_file(path, encoding, storage_options, columns, split_questions is not False)
    if file.were_passages and split_questions is None:
        warn(
            f"{file.label} holds passages, and gave a row for each of their questions. To keep "
            "whole passages, as a run that was started on them needs, pass split_questions=False. "
            "split_questions=True silences this warning."
        )
    return file.rows
