"""The snapshot's file: the directory, the result table and all else that the log adds up to.

A snapshot only saves time, and the log remains the only truth. A snapshot that is damaged, or that
does not match the log, is ignored. The file is a series of parts, each with a size and a checksum.
"""

import struct
import sys
from array import array
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple
from zlib import crc32

import msgspec

from evalckpt.errors import StorageError
from evalckpt.fs import Storage
from evalckpt.log.files import POSITION_BYTES, WriterId
from evalckpt.log.reader import Bookmark, Damage
from evalckpt.records.schema import UNDECODABLE, ControlRecord, FileRecord
from evalckpt.store.folder import SNAPSHOT
from evalckpt.store.ids import Ids, PackedChunk
from evalckpt.store.index.directory import Directory
from evalckpt.store.index.table import STALE, ResultTable, Shape
from evalckpt.store.index.totals import StoredTotals
from evalckpt.version import VERSION

# Raise the number with any change to this file's form, or to what records are taken to mean.
_KIND = f"evalckpt {VERSION} snapshot 5 {sys.byteorder}\n".encode()
_SIZE, _CHECKSUM = struct.Struct("<Q"), struct.Struct("<I")
_READ_BYTES = 1 << 20
_SLICE_ITEMS = 1 << 15  # Copying this many items holds the GIL for well under a millisecond.

GeneralRecord = tuple[WriterId, ControlRecord | FileRecord]


class LogState(msgspec.Struct):
    """How much of the log a snapshot covers, and the small facts that were found there."""

    bookmarks: list[Bookmark]  # in the order by which positions number the files
    chunks: dict[str, tuple[int, int]]  # each chunk's position and example count
    invalid: list[Damage]
    totals: StoredTotals


class Snapshot(NamedTuple):
    state: LogState
    records: list[GeneralRecord]  # the records that concern the whole run
    loose: dict[WriterId, Ids]  # the examples that each writer saved outside the recorded dataset
    directory: Directory
    table: ResultTable


class _Start(msgspec.Struct):
    state: LogState
    rules_hash: str
    dataset_hash: str
    file_records: int
    number_columns: int
    bucket_sizes: dict[int, int]


def _columns(directory: Directory, table: ResultTable) -> list[Any]:
    by_row = table.codes, table.positions, *table.numbers
    by_key = table.spans, table.filled_at, table.example_hashes, table.places
    return [directory.links, *by_row, *by_key, table.keys, table.order]


class SnapshotWriter:
    """Writes a snapshot of one moment while other threads go on adding records and rows.

    Make it under the index's lock, where it notes little more than each column's length. `write`
    needs no lock. It copies the columns up to those lengths, and then lists the keys whose rows
    have been written in the meantime, which a reader computes again.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        state, self._records, self._loose, directory, table = snapshot
        self._directory, self._table = directory, table
        self._keys, self._links = len(directory.newest), directory.records
        self._changes = len(table.changes)
        self._columns = [(column, len(column)) for column in _columns(directory, table)]
        self._bucket_sizes = {number: len(bucket) for number, bucket in directory.buckets.items()}
        about = table.rules_hash, table.dataset_hash, table.file_records, len(table.numbers)
        self._start = msgspec.json.encode(_Start(state, *about, self._bucket_sizes))

    def write(self, file: BinaryIO) -> None:
        def write_part(size: int, pieces: Iterable[Any]) -> None:
            file.write(_SIZE.pack(size))
            checksum = 0
            for piece in pieces:
                file.write(piece)
                checksum = crc32(piece, checksum)
            file.write(_CHECKSUM.pack(checksum))

        def write_lines(values: Iterable[Any]) -> None:
            lines = [msgspec.json.encode(value) + b"\n" for value in values]
            write_part(sum(map(len, lines)), lines)

        file.write(_KIND)
        write_part(len(self._start), [self._start])
        write_lines(self._records)
        write_lines(
            (writer, chunk) for writer, ids in self._loose.items() for chunk in ids.packed()
        )
        buckets, sizes = self._directory.buckets, self._bucket_sizes
        write_part(sum(sizes.values()), (buckets[n][:size] for n, size in sizes.items()))
        write_part(self._keys * self._directory.newest.itemsize, self._newest_links())
        for column, length in self._columns:
            write_part(length * getattr(column, "itemsize", 1), _slices(column, length))
        changes = self._table.changes[self._changes :]
        write_part(len(changes) * changes.itemsize, [changes])
        write_lines(self._table.shapes[:])

    def _newest_links(self) -> Iterator["array[int]"]:
        """Yield each key's newest link as it was at the moment of the snapshot."""
        for links in _slices(self._directory.newest, self._keys):
            if max(links) > self._links:
                for index in [i for i, link in enumerate(links) if link > self._links]:
                    while links[index] > self._links:
                        links[index] = self._directory.follow(links[index])[1]
            yield links


def _slices(column: Any, length: int) -> Iterator[Any]:
    for start in range(0, length, _SLICE_ITEMS):
        yield column[start : min(start + _SLICE_ITEMS, length)]


class _PartReader:
    """Reads the file in blocks, so that no column is ever in memory twice."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._reads_once = storage.has_slow_requests
        self._held = memoryview(
            storage.read(SNAPSHOT, 0, None if self._reads_once else _READ_BYTES)
        )
        self._offset = len(self._held)

    def take(self, size: int) -> Iterator[memoryview]:
        """Yield the next `size` bytes in pieces."""
        while size:
            if not self._held and not self._reads_once:
                self._held = memoryview(self._storage.read(SNAPSHOT, self._offset, _READ_BYTES))
                self._offset += len(self._held)
            if not self._held:
                raise ValueError("The snapshot is cut short.")
            piece, self._held = self._held[:size], self._held[size:]
            size -= len(piece)
            yield piece

    def _number(self, form: struct.Struct) -> int:
        return int(form.unpack(b"".join(self.take(form.size)))[0])

    def fill(self, *targets: Any, sizes: Iterable[int] | None = None) -> None:
        """Read the next part into one array or bytearray, or into several of the given sizes."""
        total, checksum = self._number(_SIZE), 0
        for target, size in zip(targets, [total] if sizes is None else sizes, strict=True):
            add = target.frombytes if isinstance(target, array) else target.extend
            for start in range(0, size, _READ_BYTES):
                data = b"".join(self.take(min(_READ_BYTES, size - start)))
                checksum = crc32(data, checksum)
                add(data)
        if self._number(_CHECKSUM) != checksum:
            raise ValueError("The snapshot is damaged.")

    def lines(self, kind: Any) -> list[Any]:
        """Decode the next part as JSON Lines."""
        self.fill(data := bytearray())
        return msgspec.json.Decoder(kind).decode_lines(data)


def read_snapshot(storage: Storage) -> Snapshot | None:
    """Return a run's snapshot if it has an intact one. The caller must check it against the log."""
    try:
        parts = _PartReader(storage)
        return _read(parts) if b"".join(parts.take(len(_KIND))) == _KIND else None
    except (FileNotFoundError, StorageError, *UNDECODABLE):
        return None


def _read(parts: _PartReader) -> Snapshot:
    (start,) = parts.lines(_Start)
    records, chunks = parts.lines(GeneralRecord), dict[WriterId, list[PackedChunk]]()
    for writer, chunk in parts.lines(tuple[WriterId, PackedChunk]):
        chunks.setdefault(writer, []).append(chunk)
    directory, table = Directory(), ResultTable(start.rules_hash)
    table.dataset_hash, table.file_records = start.dataset_hash, start.file_records
    table.numbers = [array("d") for _ in range(start.number_columns)]
    directory.buckets.update((number, bytearray()) for number in start.bucket_sizes)
    parts.fill(*directory.buckets.values(), sizes=start.bucket_sizes.values())
    changes = array("I")
    for column in (directory.newest, *_columns(directory, table), changes):
        parts.fill(column)
    table.restore_shapes(parts.lines(Shape))
    rows = len(table.positions) // POSITION_BYTES
    for number in changes:
        if number < len(table.spans):
            table.filled_at[number] = STALE
            if table.rows_of(number).stop > rows:  # These rows were added after the snapshot began.
                table.spans[number] = 0
    loose = {writer: Ids.from_packed(some) for writer, some in chunks.items()}
    return Snapshot(start.state, records, loose, directory, table)
