"""Large values: one gzip file for each content, named by its SHA-256."""

import re
import zlib
from collections.abc import Iterable, Mapping
from hashlib import sha256

from evalckpt.errors import Damaged
from evalckpt.fs import Storage
from evalckpt.log.reader import Damage, read_ahead
from evalckpt.records.encoding import MAX_BYTES
from evalckpt.store.folder import BLOBS

_NAME = re.compile("[0-9a-f]{64}")
_GZIP = 31


class Blobs:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._sound: set[str] = set()
        self._durable: set[str] = set()
        self._damaged: dict[str, Damage] = {}

    @property
    def damaged(self) -> list[Damage]:
        """What has been met so far."""
        return list(self._damaged.values())

    def _load(self, name: str) -> bytes | str:
        """The content, or what is wrong with it."""
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            return "not a blob's name"
        try:
            stream = zlib.decompressobj(_GZIP)
            data = stream.decompress(self._storage.read(f"{BLOBS}/{name}"), MAX_BYTES + 1)
        except FileNotFoundError:
            return "the blob is missing"
        except zlib.error:
            return "the blob is altered"
        return data if stream.eof and sha256(data).hexdigest() == name else "the blob is altered"

    def read(self, name: str) -> bytes:
        data = self._load(name)
        if isinstance(data, str):
            self._damaged[str(name)] = Damage(f"{BLOBS}/{name}", 0, data)
            raise Damaged(
                f"{self._storage.label}/{BLOBS}/{name}: {data}. Resume the run to make it again."
            )
        return data

    def is_sound(self, name: str) -> bool:
        if name not in self._sound and name not in self._damaged:
            data = self._load(name)
            if isinstance(data, str):
                self._damaged[name] = Damage(f"{BLOBS}/{name}", 0, data)
            else:
                self._sound.add(name)
        return name in self._sound

    def are_sound(self, names: list[str] | None) -> bool:
        return not names or all(map(self.is_sound, names))

    def check(self, names: Iterable[str]) -> None:
        """Like `is_sound`, for many at once."""
        unknown = set(names) - self._sound - self._damaged.keys()
        if unknown:
            for _ in read_ahead(self.is_sound, sorted(unknown)):
                pass

    def copy(self, source: "Blobs", names: Iterable[str]) -> None:
        for name in set(names) - self._durable:
            self.put({name: source.read(name)})

    def put(self, blobs: Mapping[str, bytes]) -> None:
        """Returns once each is durable. One that is there is checked, and replaced if damaged."""
        for name, data in blobs.items():
            if name in self._durable:
                continue
            if name in self._sound or isinstance(self._load(name), bytes):
                self._storage.settle(BLOBS)  # Its writer may have died before this sync.
            else:
                stream = zlib.compressobj(1, wbits=_GZIP)
                self._storage.put(f"{BLOBS}/{name}", stream.compress(data) + stream.flush())
            self._durable.add(name)
            self._sound.add(name)
