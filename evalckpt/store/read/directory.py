"""Where the records of each key lie in the log, in a few bytes for each record.

A dict of a million keys takes a second to build, and over 100 MB. This is flat bytes, which are
read from a snapshot as they are. It knows a key by 78 bits of its hash.
"""

from array import array
from collections.abc import Iterator
from hashlib import sha256

from evalckpt.log.files import POSITION_BYTES
from evalckpt.records.schema import Key

AnyKey = Key | bytes  # A blob's records are filed under its name, as bytes.

_LINK_BYTES = POSITION_BYTES + 4
_LINKS_AT_ONCE = 4096


def _hash_of(key: AnyKey) -> bytes:
    if type(key) is str:
        return sha256(b"s" + key.encode("utf-8", "surrogatepass")).digest()
    return sha256(b"b" + key if isinstance(key, bytes) else b"i%x" % key).digest()  # type: ignore[str-format]


class Directory:
    """Keys are numbered from 0, and links from 1, in the order in which they are added."""

    def __init__(self) -> None:
        self.buckets: dict[int, bytearray] = {}  # eight bytes of a key's hash, then its number
        self.newest = array("I")  # by the key's number: its last link, or 0
        self.links = bytearray()  # a record's position, and the link before it of the same key

    @property
    def records(self) -> int:
        return len(self.links) // _LINK_BYTES

    def number(self, key: AnyKey, adds: bool = False) -> int:
        """-1 for a key that it lacks."""
        hashed = _hash_of(key)
        start, which = hashed[:8], hashed[8] << 6 | hashed[9] >> 2
        bucket = self.buckets.get(which)
        if bucket is not None and (at := bucket.find(start)) >= 0:
            return int.from_bytes(bucket[at + 8 : at + 12], "little")
        if not adds:
            return -1
        if bucket is None:
            bucket = self.buckets[which] = bytearray()
        number = len(self.newest)
        self.newest.append(0)
        bucket += start + number.to_bytes(4, "little")
        return number

    def add(self, keys: list[AnyKey], positions: list[int]) -> dict[AnyKey, int]:
        """Gives the numbers of these keys."""
        numbers = {key: self.number(key, True) for key in dict.fromkeys(keys)}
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
