"""The snapshot's file: what the first bytes of a run's sequence files came to.

It is derived, and never a second truth. Whatever is wrong with it, it is passed over.
"""

import struct
import sys
from array import array
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple
from zlib import crc32

import msgspec

from evalckpt.errors import StorageError
from evalckpt.fs import Storage
from evalckpt.log.files import WriterId
from evalckpt.log.reader import Bookmark, Damage
from evalckpt.records.schema import UNDECODABLE, FileRecord, Steering
from evalckpt.store.folder import SNAPSHOT
from evalckpt.store.read.directory import Directory
from evalckpt.store.read.sheet import Shape, Sheet
from evalckpt.store.read.totals import StoredTotals
from evalckpt.version import VERSION

# Raise the number with any change to this file's form, or to what records are taken to mean.
_KIND = f"evalckpt {VERSION} snapshot 1 {sys.byteorder}\n".encode()
_FRAME = struct.Struct("<QI")  # a part's size and checksum
_BLOCK = 1 << 20


class Overall(msgspec.Struct):
    """All but the columns."""

    bookmarks: list[Bookmark]  # in the order by which positions number the files
    steering: list[tuple[WriterId, Steering]]
    user_files: list[tuple[WriterId, FileRecord]]
    chunks: dict[str, tuple[int, int]]  # each one's position and size
    invalid: list[Damage]
    totals: StoredTotals


class _Columns(msgspec.Struct):
    contents: Overall
    shapes: list[Shape]
    context: str
    records: int
    numbers: int
    buckets: dict[int, int]  # their sizes


class Snapshot(NamedTuple):
    contents: Overall
    directory: Directory
    sheet: Sheet


def _arrays(directory: Directory, sheet: Sheet) -> list[Any]:
    of_sheet = sheet.codes, sheet.positions, sheet.places, *sheet.numbers
    return [directory.newest, directory.links, *of_sheet]


def prepare(snapshot: Snapshot) -> Callable[[BinaryIO], None]:
    """Gives what writes it. Until that is done, the directory and the sheet must not change."""
    contents, directory, sheet = snapshot
    sizes = {number: len(bucket) for number, bucket in directory.buckets.items()}
    about = sheet.shapes, sheet.context, sheet.records, len(sheet.numbers), sizes
    json = msgspec.json.encode(_Columns(contents, *about))

    def write(file: BinaryIO) -> None:
        file.write(_KIND)
        single = ([array] for array in (json, *_arrays(directory, sheet)))
        for pieces in (*single, directory.buckets.values()):
            size = checksum = 0
            for piece in pieces:
                size, checksum = size + memoryview(piece).nbytes, crc32(piece, checksum)
            file.write(_FRAME.pack(size, checksum))
            file.writelines(pieces)

    return write


class _Parts:
    """Reads the file in blocks, so that no column is ever in memory twice."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._is_whole = storage.has_slow_requests
        self._held = memoryview(storage.read(SNAPSHOT, 0, None if self._is_whole else _BLOCK))
        self._offset, self._checksum = len(self._held), 0

    def take(self, size: int) -> bytes:
        while len(self._held) < size:
            more = b"" if self._is_whole else self._storage.read(SNAPSHOT, self._offset, _BLOCK)
            if not more:
                raise ValueError("It is cut short.")
            self._held, self._offset = (
                memoryview(bytes(self._held) + more),
                self._offset + len(more),
            )
        data, self._held = bytes(self._held[:size]), self._held[size:]
        self._checksum = crc32(data, self._checksum)
        return data

    def fill(self, *targets: Any, sizes: list[int] | None = None) -> None:
        """Read the next part into one target, or into several of known sizes."""
        total, checksum = _FRAME.unpack(self.take(_FRAME.size))
        self._checksum = 0
        for target, size in zip(targets, [total] if sizes is None else sizes, strict=True):
            add = target.frombytes if isinstance(target, array) else target.extend
            for start in range(0, size, _BLOCK):
                add(self.take(min(_BLOCK, size - start)))
        if self._checksum != checksum:
            raise ValueError("It is damaged.")


def read_snapshot(storage: Storage, fits: Callable[[Overall], bool]) -> Snapshot | None:
    try:
        parts, json = _Parts(storage), bytearray()
        if parts.take(len(_KIND)) != _KIND:
            return None
        parts.fill(json)
        columns = msgspec.json.decode(json, type=_Columns)
        directory, sheet = Directory(), Sheet(columns.shapes)
        sheet.context, sheet.records = columns.context, columns.records
        sheet.numbers = [array("d") for _ in range(columns.numbers)]
        for target in _arrays(directory, sheet):
            parts.fill(target)
        directory.buckets.update((number, bytearray()) for number in columns.buckets)
        parts.fill(*directory.buckets.values(), sizes=list(columns.buckets.values()))
    except (FileNotFoundError, StorageError, *UNDECODABLE):
        return None
    return Snapshot(columns.contents, directory, sheet) if fits(columns.contents) else None
