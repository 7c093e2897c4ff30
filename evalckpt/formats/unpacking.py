"""Unpacks gzip and Parquet files, within a limit on how much a small file may grow.

A file is measured before it is unpacked into memory, so a refusal is quick and takes little memory.
"""

import io
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from evalckpt.errors import BadInput
from evalckpt.extras import require

FREE_BYTES = 256 << 20  # Any dataset may unpack to this much,
MAX_RATIO = 200  # and to this many times the size of its files on top. Text shrinks 3 to 30 times.
_BYTES_PER_CELL = 8  # Even an empty cell of a table becomes a pointer in a Python row.
_MAX_BATCH_ROWS = 65_536


def refuse_lfs_pointer(data: bytes, label: str) -> None:
    """Raise `BadInput` if a checkout has only Git LFS's pointer in place of the file."""
    if data.startswith(b"version https://git-lfs."):
        raise BadInput(f"{label} is a Git LFS pointer. Get the file itself with: git lfs pull")


class Allowance:
    """How much the files of one dataset may unpack to. `ceiling` holds however large they are."""

    def __init__(self, ceiling: int | None = None) -> None:
        self._ceiling = ceiling
        self._earned = FREE_BYTES
        self._used = 0

    def add_stored(self, size: int) -> None:
        """Raise the limit for this many bytes that were read as they are stored."""
        self._earned += MAX_RATIO * size

    @property
    def limit(self) -> int:
        return min(self._earned, self._ceiling or self._earned)

    def use(self, size: int, label: str) -> None:
        """Count unpacked bytes of the file `label`, and refuse the file if they are too many."""
        self._used += size
        if self._ceiling and self._used > self._ceiling:
            raise BadInput(
                f"{label} unpacks to more than the limit of {self._ceiling >> 20:,} MiB. Split it."
            )
        if self._used > self._earned:
            raise BadInput(
                f"{label} unpacks to more than the limit of {FREE_BYTES >> 20} MiB plus "
                f"{MAX_RATIO} times its size. If the file is what you meant, save it as "
                "uncompressed JSON Lines or CSV."
            )


def gunzip(data: bytes, label: str, allowance: Allowance) -> bytes:
    """Return the content of a gzip file. The limit grows as the file is read."""
    import gzip

    stored, counted = io.BytesIO(data), 0
    try:
        with gzip.open(stored) as file:
            while block := file.read(1 << 20):
                allowance.add_stored(stored.tell() - counted)
                counted = stored.tell()
                allowance.use(len(block), label)
        return gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise BadInput(f"{label} is a damaged gzip file: {error}. Get it again.") from error


def parquet_rows(data: bytes, label: str, allowance: Allowance) -> list[Any]:
    """Return the rows of a Parquet file, without the index that pandas may have added."""
    parquet = require("pyarrow.parquet", "A Parquet dataset")
    try:
        _measure_parquet(parquet, data, label, allowance)
        table = parquet.ParquetFile(io.BytesIO(data)).read()
    except BadInput:
        raise
    except (OSError, ValueError, NotImplementedError) as error:
        raise BadInput(f"{label} is not a sound Parquet file: {error}") from error
    index = [name for name in table.column_names if name.startswith("__index_level_")]
    return list(table.drop_columns(index).to_pylist())


def _measure_parquet(parquet: Any, data: bytes, label: str, allowance: Allowance) -> None:
    metadata = parquet.read_metadata(io.BytesIO(data))
    texts: dict[str, list[Any]] = defaultdict(list)  # each text column's chunks
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            cells = _BYTES_PER_CELL * chunk.num_values
            allowance.use(max(chunk.total_uncompressed_size, cells), label)
            if chunk.physical_type.endswith("BYTE_ARRAY"):
                texts[chunk.path_in_schema].append(chunk)
    # A text that repeats is stored once, so the metadata understates these columns.
    for chunks in texts.values():
        counted = sum(chunk.total_uncompressed_size for chunk in chunks)
        for size in _batch_sizes(parquet, data, chunks, allowance.limit):
            allowance.use(max(0, size - counted), label)
            counted = max(0, counted - size)


def _batch_sizes(parquet: Any, data: bytes, chunks: list[Any], limit: int) -> Iterator[int]:
    """Yield the unpacked sizes of the parts of one text column, holding one part at a time."""
    columns = [chunks[0].path_in_schema]
    encodings = {name for chunk in chunks for name in chunk.encodings}
    if chunks[0].physical_type == "BYTE_ARRAY" and not any("DELTA" in name for name in encodings):
        if not any("DICTIONARY" in name for name in encodings):
            return
        file, rows = parquet.ParquetFile(io.BytesIO(data), read_dictionary=columns), _MAX_BATCH_ROWS
    else:
        # No text is longer than its chunk, so this many rows fit within the limit.
        longest = max(chunk.total_uncompressed_size for chunk in chunks) or 1
        file, rows = parquet.ParquetFile(io.BytesIO(data)), min(limit // longest, _MAX_BATCH_ROWS)
    for group in range(file.num_row_groups):
        for batch in file.iter_batches(rows or 1, [group], columns):
            yield sum(map(_expanded_size, batch.columns))


def _expanded_size(array: Any) -> int:
    """Return the bytes of an Arrow array, counting a dictionary's entry at each use."""
    types, compute = (require(f"pyarrow.{n}", "A Parquet dataset") for n in ("types", "compute"))
    if types.is_dictionary(array.type):
        lengths = compute.binary_length(array.dictionary).take(array.indices)
        return int(compute.sum(lengths).as_py() or 0)
    if types.is_struct(array.type):
        return sum(map(_expanded_size, array.flatten()))
    if types.is_nested(array.type):
        return _expanded_size(array.values)
    return int(array.nbytes)
