"""Dataset files, read as people really save them.

A value is kept as it is written: nothing in a CSV file becomes a number or a gap. What is
broken or could be read in two ways is an error that names the file and the line.
"""

import io
import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from evalckpt.errors import BadInput
from evalckpt.extras import require
from evalckpt.fs import PathLike, StorageOptions, read_file
from evalckpt.integrations.datasets import delimited, json_rows
from evalckpt.integrations.datasets.encodings import decode_text
from evalckpt.integrations.fields import resolve

_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[{\["\]])')


@dataclass
class DataFile:
    label: str
    rows: list[Any]
    lines: list[int] | None  # where each row begins, in a format that has lines

    def place(self, row: int) -> str:
        return f"{self.label}, " + (f"line {self.lines[row]}" if self.lines else f"row {row + 1}")

    def require(self, names: Iterable[str], user: str) -> list[str]:
        """The file's own spelling of fields that every row must have a value for."""
        fields = dict.fromkeys(name for row in self.rows if isinstance(row, dict) for name in row)
        try:
            found = [resolve(name, fields) for name in names]
        except BadInput as error:
            raise BadInput(f"{self.label} lacks what {user} names. {error}") from None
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


def _parquet(data: bytes, label: str) -> list[Any]:
    parquet = require("pyarrow.parquet", "A Parquet dataset")
    try:
        table = parquet.ParquetFile(io.BytesIO(data)).read()
    except (OSError, ValueError, NotImplementedError) as error:
        raise BadInput(f"{label} is not a sound Parquet file: {error}") from error
    index = [name for name in table.column_names if name.startswith("__index_level_")]
    return list(table.drop_columns(index).to_pylist())


def read_data_file(
    path: PathLike, encoding: str | None = None, options: StorageOptions = None
) -> DataFile:
    label, data = read_file(path, options)
    if data.startswith(b"\x1f\x8b"):
        import gzip

        try:
            data = gzip.decompress(data)
        except (OSError, EOFError, zlib.error) as error:
            raise BadInput(f"{label} is a damaged gzip file: {error}. Get it again.") from error
    suffix = label.lower().removesuffix(".gz").rpartition(".")[2]
    if suffix == "parquet" or (data.startswith(b"PAR1") and data.endswith(b"PAR1")):
        return DataFile(label, _parquet(data, label), None)
    if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise BadInput(f"{label} is a workbook or an archive. Save its table as CSV.")
    text = decode_text(data, label, encoding)
    is_json = suffix in ("json", "jsonl", "ndjson")
    if is_json or (suffix not in ("csv", "tsv") and _JSON_START.match(text)):
        return DataFile(label, *json_rows.parse(text, label, suffix))
    return DataFile(label, *delimited.parse(text, label, "\t" if suffix == "tsv" else ","))


def read_dataset(
    path: PathLike, *, encoding: str | None = None, storage_options: StorageOptions = None
) -> list[Any]:
    """The rows of a JSON Lines, JSON, CSV, TSV or Parquet file (also gzipped) at a path or URL."""
    return read_data_file(path, encoding, storage_options).rows
