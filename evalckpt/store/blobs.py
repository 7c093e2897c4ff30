"""Large values, named by their SHA-256.

Each writer appends its own to a pack, and says in its log where they lie.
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
    packed: bytes = zstd().compress(data, 1)
    return packed


class Blobs:
    def __init__(self, storage: Storage, places: Callable[[str], Sequence[BlobRecord]]) -> None:
        self.sound: set[str] = set()  # those that are known to be
        self.bytes_read = 0
        self._storage = storage
        self._places = places
        self._damaged: dict[str, Damage] = {}

    @property
    def damaged(self) -> list[Damage]:
        """What has been met so far."""
        return sorted(self._damaged.values(), key=lambda damage: (damage.file, damage.offset))

    def packed(self, place: BlobRecord) -> bytes | Damage:
        """The bytes at one place, if they are those that were written."""
        file = f"{BLOBS}/{place.file}"
        try:
            data = self._storage.read(file, place.offset, place.size)
        except FileNotFoundError:
            return Damage(file, place.offset, _MISSING)
        return data if zlib.crc32(data) == place.crc else Damage(file, place.offset, _ALTERED)

    def _load(self, name: str, unpacks: bool = True) -> bytes | Damage:
        """The content, or what is wrong with it."""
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

    def is_sound(self, name: str) -> bool:
        if name not in self.sound and name not in self._damaged:
            if isinstance(found := self._load(name, unpacks=False), Damage):
                self._damaged[name] = found
            else:
                self.sound.add(name)
        return name in self.sound

    def are_sound(self, names: list[str] | None) -> bool:
        return not names or all(map(self.is_sound, names))

    def is_stored(self, name: str) -> bool:
        """Whether a writer need not store it. One that no record knows of costs no request."""
        return name in self.sound or (bool(self._places(name)) and self.is_sound(name))

    def check(self, names: Iterable[str]) -> None:
        """Like `is_sound`, for many at once."""
        unknown = set(names) - self.sound - self._damaged.keys()
        if unknown:
            for _ in read_ahead(self.is_sound, sorted(unknown)):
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
