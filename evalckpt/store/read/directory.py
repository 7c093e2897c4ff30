"""Where the records of each key lie in the log, in a few bytes for each record.

A dict of a million keys takes a second to build, and over 100 MB. This is flat bytes, which are
read from a snapshot as they are. It knows a key by 77 bits of its hash.
"""

import struct
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from hashlib import sha256
from typing import Any

from evalckpt.log.files import POSITION_BYTES
from evalckpt.records.schema import Key

AnyKey = Key | bytes  # A blob's records are filed under its name, as bytes.

_LINK_BYTES = POSITION_BYTES + 4
_LINKS_AT_ONCE = 4096
_BUCKETS = 1 << 13
_SPLIT = struct.Struct("<8sH").unpack_from  # a hash, into what is kept and what picks the bucket
_ENTRY = struct.Struct("<8sI")  # what is kept of a key's hash, and its number


def _spelled(key: Any) -> bytes:
    if type(key) is str:
        return b"s" + key.encode("utf-8", "surrogatepass")
    return b"b" + key if type(key) is bytes else b"i%x" % key


class Directory:
    """Keys are numbered from 0, and links from 1, in the order in which they are added."""

    def __init__(self) -> None:
        self.buckets: dict[int, bytearray] = defaultdict(bytearray)
        self.newest = array("I")  # by the key's number: its last link, or 0
        self.links = bytearray()  # a record's position, and the link before it of the same key

    @property
    def records(self) -> int:
        return len(self.links) // _LINK_BYTES

    def number(self, key: AnyKey) -> int:
        """-1 for a key that it lacks."""
        start, which = _SPLIT(sha256(_spelled(key)).digest())
        bucket = self.buckets.get(which % _BUCKETS, b"")
        at = bucket.find(start)
        return -1 if at < 0 else int(_ENTRY.unpack_from(bucket, at)[1])

    def numbers(self, keys: Iterable[AnyKey]) -> list[int]:
        """Those that it lacks are added."""
        found: list[int] = []
        buckets, newest, unpack, pack = self.buckets, self.newest, _ENTRY.unpack_from, _ENTRY.pack
        for start, which in [_SPLIT(sha256(key).digest()) for key in map(_spelled, keys)]:
            bucket = buckets[which % _BUCKETS]
            if (at := bucket.find(start)) >= 0:
                found.append(unpack(bucket, at)[1])
            else:
                found.append(number := len(newest))
                bucket += pack(start, number)
                newest.append(0)
        return found

    def add(self, keys: list[AnyKey], positions: list[int]) -> dict[AnyKey, int]:
        """Gives the numbers of these keys."""
        numbers = dict.fromkeys(keys, 0)
        numbers.update(zip(numbers, self.numbers(numbers), strict=True))
        newest, links, link = self.newest, self.links, self.records
        for number, position in zip(map(numbers.__getitem__, keys), positions, strict=True):
            links += (position << 32 | newest[number]).to_bytes(_LINK_BYTES, "little")
            newest[number] = link = link + 1
        return numbers

    def _link(self, link: int) -> tuple[int, int]:
        data = self.links[(link - 1) * _LINK_BYTES : link * _LINK_BYTES]
        return divmod(int.from_bytes(data, "little"), 1 << 32)

    def positions(self, key: AnyKey) -> list[int]:
        """In the order in which they were added."""
        number, found = self.number(key), []
        link = self.newest[number] if number >= 0 else 0
        while link:
            position, link = self._link(link)
            found.append(position)
        return found[::-1]

    def all_positions(self) -> Iterator[list[int]]:
        step, from_bytes = _LINKS_AT_ONCE * _LINK_BYTES, int.from_bytes
        for start in range(0, len(self.links), step):
            data = bytes(self.links[start : start + step])
            yield [
                from_bytes(data[at : at + POSITION_BYTES], "little")
                for at in range(4, len(data), _LINK_BYTES)
            ]

    def changed_since(self, records: int) -> list[int]:
        """The numbers of the keys that have gained records since it had so many."""
        if records == self.records:
            return []
        return [number for number, link in enumerate(self.newest) if link > records]
