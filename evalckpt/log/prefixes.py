"""Checksums over the start of a file, which show that it is unchanged without parsing its lines."""

from collections.abc import Mapping
from zlib import crc32

from msgspec import Struct

from evalckpt.fs import Storage
from evalckpt.log.ahead import read_ahead

WHOLE_READ_BYTES = 8 << 20  # A remote file up to this size is fetched in one request.
_STRETCH = WHOLE_READ_BYTES
_BLOCK = 1 << 18  # A block of this size is still in the processor's cache when it is checked.
_KEPT_BYTES = 16 << 20
_DISK_THREADS = 4


class Prefix(Struct):
    """The checksums of a file's first `size` bytes, in stretches to check in parallel."""

    size: int = 0
    full: list[int] = []  # the checksums of the whole stretches
    rest: int = 0  # the checksum of the bytes after the whole stretches

    def add(self, data: bytes | memoryview) -> None:
        while len(data) >= (room := _STRETCH - self.size % _STRETCH):
            data = memoryview(data)
            self.full.append(crc32(data[:room], self.rest))
            data, self.rest, self.size = data[room:], 0, self.size + room
        self.rest = crc32(data, self.rest)
        self.size += len(data)


def check_prefixes(storage: Storage, prefixes: Mapping[str, Prefix]) -> dict[str, bytes] | None:
    """Return `None` unless every file still begins with its prefix.

    Otherwise return the prefixes' bytes by file name, or empty bytes if their total is large.
    """
    is_small = sum(prefix.size for prefix in prefixes.values()) <= _KEPT_BYTES
    block = _STRETCH if storage.has_slow_requests or is_small else _BLOCK
    stretches = [
        (name, number * _STRETCH, min(prefix.size, (number + 1) * _STRETCH), checksum)
        for name, prefix in prefixes.items()
        for number, checksum in enumerate([*prefix.full, prefix.rest])
    ]

    def check(stretch: tuple[str, int, int, int]) -> bytes | None:
        (name, start, stop, wanted), found, data = stretch, 0, b""
        for offset in range(start, stop, block):
            try:
                data = storage.read(name, offset, min(block, stop - offset))
            except FileNotFoundError:
                return None
            found = crc32(data, found)
        return None if found != wanted else data if is_small else b""

    if storage.has_slow_requests:
        checked = read_ahead(check, stretches)
    else:
        checked = map(check, stretches) if is_small else read_ahead(check, stretches, _DISK_THREADS)
    kept = dict.fromkeys(prefixes, b"")
    for (name, *_), data in zip(stretches, checked, strict=True):
        if data is None:
            return None
        kept[name] += data
    return kept
