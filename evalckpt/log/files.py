"""The names of sequence files, and the positions of lines within them."""

import os
import re
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from evalckpt.errors import Damaged
from evalckpt.fs import Storage
from evalckpt.log.lines import is_whole
from evalckpt.log.prefixes import WHOLE_READ_BYTES, Prefix

# A position is one integer (file, offset, length), since a run holds millions of them.
LENGTH_BITS = 27
_OFFSET_BITS = 44
POSITION_BYTES = 12
_FILE_SHIFT = _OFFSET_BITS + LENGTH_BITS
_LENGTH_MASK = (1 << LENGTH_BITS) - 1
_CACHE_BYTES = 64 << 20
_SPAN_BYTES = 1 << 20  # Lines within this many bytes are read together,
_GAP_BYTES = 64 << 10  # unless the gap between two of them is larger than this.

_NAME = re.compile(r"(\d{8,18})-([0-9a-f]{12})")


class WriterId(NamedTuple):
    """Names one writer. Writers are ordered by epoch and then by id, never by a clock."""

    epoch: int
    id: str

    @classmethod
    def after(cls, epoch: int) -> "WriterId":
        return cls(epoch + 1, os.urandom(6).hex())

    @classmethod
    def of(cls, name: str) -> "WriterId | None":
        """Return the writer of the sequence file with this name, or `None` for another file."""
        match = _NAME.match(name)
        return cls(int(match[1]), match[2]) if match and name.endswith(".jsonl") else None

    def file_name(self, part: int | None = None, suffix: str = "jsonl") -> str:
        number = "" if part is None else f".{part:08d}"
        return f"{self.epoch:08d}-{self.id}{number}.{suffix}"


class Files:
    """Numbers a run's sequence files, and reads single lines back by position."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.sizes: dict[str, int] = {}
        self.extent: dict[str, int] | None = None  # if set, the only files to read, and how far
        self.numbered: list[tuple[str, WriterId]] = []
        self.prefixes: dict[str, Prefix] = {}  # the checksums of what was read or written
        self.kept: dict[str, bytes] = {}  # a small run's files, as they were on opening
        self._lock = threading.Lock()
        self._cache: OrderedDict[str, bytes] = OrderedDict()

    def add(self, name: str, writer: WriterId) -> int:
        """Number a file. Its positions are the result `+ (offset << LENGTH_BITS) + length`."""
        with self._lock:
            self.prefixes.setdefault(name, Prefix())
            self.numbered.append((name, writer))
            return (len(self.numbered) - 1) << _FILE_SHIFT

    def writer(self, position: int) -> WriterId:
        return self.numbered[position >> _FILE_SHIFT][1]

    def locate(self, position: int) -> tuple[str, int, int]:
        """Return the file name, the offset and the length that a position stands for."""
        rest, length = divmod(position, 1 << LENGTH_BITS)
        number, offset = divmod(rest, 1 << _OFFSET_BITS)
        return self.numbered[number][0], offset, length

    def line(self, position: int) -> bytes:
        """Read the line at a position, and check its checksum."""
        line = self._read(*self.locate(position))
        if not is_whole(line):
            raise self._changed(position)
        return line

    def lines(self, positions: Sequence[int], may_be_kept: bool = False) -> list[bytes]:
        """Read and check many lines in few reads. With `may_be_kept`, `kept` is tried first."""
        found: dict[int, bytes] = {}
        for span in _spans(sorted(positions)):
            name, start, _ = self.locate(span[0])
            origin = span[0] >> LENGTH_BITS
            size = (span[-1] >> LENGTH_BITS) - origin + (span[-1] & _LENGTH_MASK)
            data = self.kept.get(name, b"")[start : start + size] if may_be_kept else b""
            if len(data) < size:
                data = self._read(name, start, size)
            for position in span:
                offset = (position >> LENGTH_BITS) - origin
                found[position] = line = data[offset : offset + (position & _LENGTH_MASK)]
                if not is_whole(line):
                    raise self._changed(position)
        return list(map(found.__getitem__, positions))

    def blocks(self, overlap: int) -> Iterator[bytes]:
        """Yield the bytes of all files, unchecked. Blocks overlap by `overlap` bytes."""
        for name in dict(self.numbered):
            for start in range(0, self.prefixes[name].size, WHOLE_READ_BYTES):
                size = min(WHOLE_READ_BYTES + overlap, self.prefixes[name].size - start)
                data = self.kept.get(name, b"")[start : start + size]
                yield data if len(data) == size else self._read(name, start, size)

    def _changed(self, position: int) -> Damaged:
        name, offset, _ = self.locate(position)
        return Damaged(
            f"The record at byte {offset:,} of {self.storage.label}/{name} has changed since "
            "the run was opened. Open the run again."
        )

    def _read(self, name: str, start: int, size: int) -> bytes:
        try:
            if not self.storage.has_slow_requests or self.sizes.get(name, 0) > WHOLE_READ_BYTES:
                return self.storage.read(name, start, size)
            return self._whole(name, start + size)[start : start + size]
        except FileNotFoundError:
            return b""

    def _whole(self, name: str, least: int) -> bytes:
        """Return a whole remote file from a cache, since a request costs more than its bytes."""
        with self._lock:
            if len(self._cache.get(name, b"")) >= least > 0:  # The cached copy may be too short.
                self._cache.move_to_end(name)
                return self._cache[name]
        data = self.storage.read(name)
        with self._lock:
            self._cache[name] = data
            while sum(map(len, self._cache.values())) > _CACHE_BYTES:
                self._cache.popitem(last=False)
        return data


def _spans(positions: list[int]) -> Iterator[list[int]]:
    """Split rising positions into groups that lie close together in one file."""
    gap, reach = _GAP_BYTES << LENGTH_BITS, _SPAN_BYTES << LENGTH_BITS
    span: list[int] = []
    for position in positions:
        if span and (position - span[-1] > gap or position - span[0] > reach):
            yield span
            span = []
        span.append(position)
    if span:
        yield span
