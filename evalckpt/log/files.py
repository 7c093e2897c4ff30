"""The names of sequence files, and positions within them."""

import os
import re
import threading
from collections import OrderedDict
from typing import NamedTuple

from evalckpt.errors import Damaged
from evalckpt.fs import Storage
from evalckpt.log.lines import is_whole

# A position is one integer (file, offset, length), since a run holds millions of them.
LENGTH_BITS = 27
_OFFSET_BITS = 44
_CACHE_BYTES = 64 << 20
WHOLE_READ_BYTES = 8 << 20  # A remote file up to this size is fetched in one request.

_NAME = re.compile(r"(\d{8,18})-([0-9a-f]{12})")


class WriterId(NamedTuple):
    """Writers are ordered by epoch, then by id. No clock takes part."""

    epoch: int
    id: str

    @classmethod
    def after(cls, epoch: int) -> "WriterId":
        return cls(epoch + 1, os.urandom(6).hex())

    @classmethod
    def of(cls, name: str) -> "WriterId | None":
        match = _NAME.match(name)
        return cls(int(match[1]), match[2]) if match and name.endswith(".jsonl") else None

    def file_name(self, part: int | None = None) -> str:
        suffix = "" if part is None else f".{part:08d}"
        return f"{self.epoch:08d}-{self.id}{suffix}.jsonl"


class Files:
    """Numbers a run's sequence files, and reads single lines back by position."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.sizes: dict[str, int] = {}
        self.extent: dict[str, int] | None = None  # If set, only so much of these files is read.
        self._files: list[tuple[str, WriterId]] = []
        self._lock = threading.Lock()
        self._cache: OrderedDict[str, bytes] = OrderedDict()

    def add(self, name: str, writer: WriterId) -> int:
        """Returns the base of the file's positions: `base + (offset << LENGTH_BITS) + length`."""
        with self._lock:
            self._files.append((name, writer))
            return (len(self._files) - 1) << (_OFFSET_BITS + LENGTH_BITS)

    def writer(self, position: int) -> WriterId:
        return self._files[position >> (_OFFSET_BITS + LENGTH_BITS)][1]

    def locate(self, position: int) -> tuple[str, int, int]:
        rest, length = divmod(position, 1 << LENGTH_BITS)
        number, offset = divmod(rest, 1 << _OFFSET_BITS)
        return self._files[number][0], offset, length

    def line(self, position: int) -> bytes:
        name, offset, length = self.locate(position)
        try:
            if not self.storage.has_slow_requests or self.sizes.get(name, 0) > WHOLE_READ_BYTES:
                line = self.storage.read(name, offset, length)
            else:
                line = self._whole(name)[offset : offset + length]
        except FileNotFoundError:
            line = b""
        if not is_whole(line):
            raise Damaged(
                f"The record at byte {offset:,} of {self.storage.label}/{name} has changed since "
                "the run was opened. Open the run again."
            )
        return line

    def _whole(self, name: str) -> bytes:
        """Neighbouring records are read together, and a request costs more than its bytes."""
        with self._lock:
            if name in self._cache:
                self._cache.move_to_end(name)
                return self._cache[name]
        data = self.storage.read(name)
        with self._lock:
            self._cache[name] = data
            while sum(map(len, self._cache.values())) > _CACHE_BYTES:
                self._cache.popitem(last=False)
        return data
