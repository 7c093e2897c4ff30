"""Where records lie in the log, so that they can be read when they are needed.

`Directory` finds the records of a key, and `Chunks` finds the chunks of datasets.
"""

import struct
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from hashlib import blake2s
from typing import Any

from evalckpt.log.files import POSITION_BYTES, Files
from evalckpt.records import schema
from evalckpt.records.schema import Chunk, Key
from evalckpt.store.examples import ExampleId
from evalckpt.store.ids import decode_ids

AnyKey = Key | bytes  # A blob's records are filed under its name, as bytes.

LINK_BYTES = POSITION_BYTES + 4
_LINKS_AT_ONCE = 4096
_BUCKETS = 1 << 13
_SPLIT = struct.Struct("<8sH").unpack_from  # splits a hash: 8 bytes to store, 2 to pick a bucket
_ENTRY = struct.Struct("<8sI")  # the stored part of a key's hash, and the key's number


def _as_bytes(key: Any) -> bytes:
    if type(key) is str:
        return b"s" + key.encode("utf-8", "surrogatepass")
    return b"b" + key if type(key) is bytes else b"i%x" % key


class Directory:
    """A hash table from each key to a linked list of its records' positions, in flat bytes.

    A dict of a million keys takes a second to build and over 100 MB, whereas these bytes are loaded
    from a snapshot as they are. A key is recognised by 77 bits of its hash. Keys are numbered from
    0 and links from 1, in the order in which they are added. Only `newest` is ever overwritten.
    """

    def __init__(self) -> None:
        self.buckets: dict[int, bytearray] = defaultdict(bytearray)
        self.newest = array("I")  # by the key's number: its last link, or 0
        self.links = bytearray()  # each holds a record's position, and the key's previous link

    @property
    def records(self) -> int:
        return len(self.links) // LINK_BYTES

    def number(self, key: AnyKey) -> int:
        """Return a key's number, or -1 if the key is unknown."""
        kept, which = _SPLIT(blake2s(_as_bytes(key)).digest())
        bucket = self.buckets.get(which % _BUCKETS, b"")
        at = bucket.find(kept)
        return -1 if at < 0 else int(_ENTRY.unpack_from(bucket, at)[1])

    def add_keys(self, keys: Iterable[AnyKey]) -> list[int]:
        """Return the numbers of these keys, adding the keys that are unknown."""
        found: list[int] = []
        buckets, newest = self.buckets, self.newest
        for key in keys:
            kept, which = _SPLIT(blake2s(_as_bytes(key)).digest())
            bucket = buckets[which % _BUCKETS]
            if (at := bucket.find(kept)) >= 0:
                found.append(_ENTRY.unpack_from(bucket, at)[1])
            else:
                found.append(number := len(newest))
                newest.append(0)
                bucket += _ENTRY.pack(kept, number)
        return found

    def add_record(self, number: int, position: int) -> None:
        self.links += (position << 32 | self.newest[number]).to_bytes(LINK_BYTES, "little")
        self.newest[number] = len(self.links) // LINK_BYTES

    def follow(self, link: int) -> tuple[int, int]:
        """Return a link's position, and the previous link of the same key."""
        data = self.links[(link - 1) * LINK_BYTES : link * LINK_BYTES]
        return divmod(int.from_bytes(data, "little"), 1 << 32)

    def positions(self, number: int) -> list[int]:
        """Return the positions of a key's records, in the order in which they were added."""
        link, found = self.newest[number] if number >= 0 else 0, []
        while link:
            position, link = self.follow(link)
            found.append(position)
        return found[::-1]

    def all_positions(self) -> Iterator[list[int]]:
        """Yield the positions of all records, a few thousand at a time."""
        step, from_bytes = _LINKS_AT_ONCE * LINK_BYTES, int.from_bytes
        for start in range(0, len(self.links), step):
            data = bytes(self.links[start : start + step])
            yield [
                from_bytes(data[at : at + POSITION_BYTES], "little")
                for at in range(4, len(data), LINK_BYTES)
            ]


class DictDirectory(Directory):
    """A directory for a reader that has no snapshot and so holds every key in memory anyway.

    A dict numbers keys several times faster than the hash table does, but cannot be saved.
    """

    def __init__(self) -> None:
        super().__init__()
        self._numbers: dict[AnyKey, int] = {}

    def number(self, key: AnyKey) -> int:
        return self._numbers.get(key, -1)

    def add_keys(self, keys: Iterable[AnyKey]) -> list[int]:
        found = []
        for key in keys:
            found.append(number := self._numbers.setdefault(key, len(self.newest)))
            if number == len(self.newest):
                self.newest.append(0)
        return found


class Chunks:
    """The chunks of a run's datasets, by name. A chunk not kept in memory is read from the log."""

    def __init__(self, files: Files, keeps: bool) -> None:
        self.places: dict[str, tuple[int, int]] = {}  # each chunk's position and example count
        self._files = files
        self._keeps = keeps
        self._kept: dict[str, Chunk] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.places

    def add(self, chunk: Chunk, position: int) -> None:
        if chunk.id not in self.places:
            examples = schema.decode_chunk(chunk.examples)
            size = len(examples.keys)
            if not size == len(examples.hashes) == len(examples.wholes or examples.keys):
                raise ValueError("its lists differ in length")
            self.places[chunk.id] = position, size
            if self._keeps or not position:
                self._kept[chunk.id] = chunk

    def record(self, name: str) -> Chunk:
        chunk: Chunk = self._kept.get(name) or schema.decode_entry(
            self._files.lines([self.places[name][0]], may_be_kept=True)[0]
        )
        return chunk

    def ids(self, name: str) -> list[ExampleId]:
        """Return a chunk's examples, or an empty list if the chunk is lost."""
        return decode_ids(self.record(name).examples) if name in self.places else []
