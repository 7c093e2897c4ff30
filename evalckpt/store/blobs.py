"""Reading large values, each of which is named by its SHA-256.

A writer appends its blobs to a pack, and records in its log where each one lies.
"""

import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256

from evalckpt.compat import format1
from evalckpt.errors import Damaged
from evalckpt.extras import zstd
from evalckpt.fs import Storage
from evalckpt.log.ahead import read_ahead
from evalckpt.log.reader import Damage
from evalckpt.records.encoding import MAX_BYTES
from evalckpt.records.schema import BlobRecord
from evalckpt.store.folder import BLOBS

_NAME = re.compile("[0-9a-f]{64}")
_MISSING, _ALTERED = "the blob is missing", "the blob is altered"


def compress(data: bytes) -> bytes:
    """Compress a blob. On prose this is a quarter faster than level 1, and a sixth larger."""
    setting = zstd().CompressionParameter
    options = {setting.compression_level: 1, setting.min_match: 7, setting.hash_log: 10}
    packed: bytes = zstd().compress(data, options=options)
    return packed


class Blobs:
    """Reads and checks a run's blobs. `places` gives the `blob` records for a name."""

    def __init__(self, storage: Storage, places: Callable[[str], Sequence[BlobRecord]]) -> None:
        self.intact: set[str] = set()  # the blobs that are known to be intact
        self.bytes_read = 0
        self._storage = storage
        self._places = places
        self._damaged: dict[str, Damage] = {}

    @property
    def damaged(self) -> list[Damage]:
        """The damaged blobs that have been found so far."""
        return sorted(self._damaged.values(), key=lambda damage: (damage.file, damage.offset))

    def packed(self, place: BlobRecord) -> bytes | Damage:
        """Return the compressed bytes at one place, or the damage if they were altered."""
        file = f"{BLOBS}/{place.file}"
        try:
            data = self._storage.read(file, place.offset, place.size)
        except FileNotFoundError:
            return Damage(file, place.offset, _MISSING)
        return data if zlib.crc32(data) == place.crc else Damage(file, place.offset, _ALTERED)

    def _load(self, name: str, unpacks: bool = True) -> bytes | Damage:
        """Return a blob's content or its damage. Without `unpacks`, only check the checksum."""
        file = f"{BLOBS}/{name}"
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            return Damage(file, 0, "not a blob's name")
        damage = Damage(file, 0, _MISSING)
        for place in self._places(name):
            if isinstance(packed := self.packed(place), Damage):
                damage = packed
            elif not unpacks:
                return b""
            elif (data := _checked(name, _decompressed(packed))) is not None:
                return data
            else:
                damage = Damage(f"{BLOBS}/{place.file}", place.offset, _ALTERED)
        try:
            data = _checked(name, format1.read_blob(self._storage, file))
        except FileNotFoundError:
            return damage
        return Damage(file, 0, _ALTERED) if data is None else data

    def read(self, name: str) -> bytes:
        data = self._load(name)
        if isinstance(data, Damage):
            self._damaged[str(name)] = data
            raise Damaged(
                f"{self._storage.label}/{data.file}: {data.reason}. "
                "Resume the run to make it again."
            )
        self.bytes_read += len(data)
        return data

    def is_intact(self, name: str) -> bool:
        if name not in self.intact and name not in self._damaged:
            if isinstance(found := self._load(name, unpacks=False), Damage):
                self._damaged[name] = found
            else:
                self.intact.add(name)
        return name in self.intact

    def are_intact(self, names: list[str] | None) -> bool:
        return not names or all(map(self.is_intact, names))

    def is_stored(self, name: str) -> bool:
        """Return whether the run has an intact copy. An unknown name costs no request."""
        return name in self.intact or (bool(self._places(name)) and self.is_intact(name))

    def check(self, names: Iterable[str]) -> None:
        """Check many blobs in parallel, and remember which are intact."""
        unknown = set(names) - self.intact - self._damaged.keys()
        if unknown:
            for _ in read_ahead(self.is_intact, sorted(unknown)):
                pass


def _decompressed(packed: bytes) -> bytes | None:
    stream = zstd().ZstdDecompressor()
    try:
        data: bytes = stream.decompress(packed, MAX_BYTES + 1)
    except zstd().ZstdError:
        return None
    return data if stream.eof else None


def _checked(name: str, data: bytes | None) -> bytes | None:
    """Return the data only if its hash is the blob's name."""
    return data if data is not None and sha256(data).hexdigest() == name else None
