"""The ids of a dataset's examples in order, held in the chunks in which the log records them."""

from collections.abc import Iterable, Iterator
from hashlib import sha256
from itertools import chain

import msgspec

from evalckpt.extras import zstd
from evalckpt.records.schema import Chunk, ChunkExamples, Key, decode_chunk
from evalckpt.store.examples import ExampleId

CHUNK_SIZE = 1024
_PLAIN_CHUNKS = 32  # Later chunks are compressed, since a million ids as objects take 130 MB.

PackedChunk = tuple[str, bytes]  # a chunk's name, and its compressed JSON


def _ids_of(examples: ChunkExamples) -> list[ExampleId]:
    hashes = wholes = examples.hashes
    if examples.wholes:
        wholes = [whole or same for whole, same in zip(examples.wholes, hashes, strict=True)]
    return list(map(ExampleId, examples.keys, hashes, wholes))


def decode_ids(json: bytes | msgspec.Raw) -> list[ExampleId]:
    return _ids_of(decode_chunk(json))


def _columns_of(ids: list[ExampleId]) -> ChunkExamples:
    examples = ChunkExamples([one.key for one in ids], [one.hash for one in ids])
    if [one.whole for one in ids] != examples.hashes:
        examples.wholes = [one.stored_whole for one in ids]
    return examples


def _name_of(json: bytes) -> str:
    return sha256(json).hexdigest()[:24]


class Ids:
    """A list of example ids that only grows. It is quickest when it is read in order."""

    def __init__(self, ids: Iterable[ExampleId] = ()) -> None:
        self._names: list[str] = []
        self._full: list[list[ExampleId] | bytes] = []
        self._rest: list[ExampleId] = []
        self._last: tuple[int, list[ExampleId]] = -1, []
        for one in ids:
            self.append(one)

    def append(self, one: ExampleId) -> None:
        self._rest.append(one)
        if len(self._rest) == CHUNK_SIZE:
            self._add(_columns_of(self._rest))
            self._rest = []

    def extend(self, keys: list[Key], hashes: list[str]) -> None:
        """Append examples whose input hash is also the hash of the whole example."""
        if self._rest or len(keys) != CHUNK_SIZE:
            for one in map(ExampleId, keys, hashes, hashes):
                self.append(one)
        else:
            self._add(ChunkExamples(keys, hashes))

    def _add(self, examples: ChunkExamples) -> None:
        json, is_plain = msgspec.json.encode(examples), len(self._full) < _PLAIN_CHUNKS
        self._names.append(_name_of(json))
        self._full.append(_ids_of(examples) if is_plain else zstd().compress(json, 1))

    def _chunk(self, number: int) -> list[ExampleId]:
        held = self._full[number] if number < len(self._full) else self._rest
        if not isinstance(held, bytes):
            return held
        if (last := self._last)[0] != number:
            self._last = last = number, decode_ids(zstd().decompress(held))
        return last[1]

    def __len__(self) -> int:
        return len(self._full) * CHUNK_SIZE + len(self._rest)

    def __getitem__(self, number: int) -> ExampleId:
        return self._chunk(number // CHUNK_SIZE)[number % CHUNK_SIZE]

    def pick(self, numbers: Iterable[int]) -> Iterator[ExampleId]:
        """Yield the ids at these places. The list must not grow meanwhile."""
        start, ids = 0, self._chunk(0)
        for number in numbers:
            if not start <= number < start + CHUNK_SIZE:
                start, ids = number - number % CHUNK_SIZE, self._chunk(number // CHUNK_SIZE)
            yield ids[number - start]

    def __iter__(self) -> Iterator[ExampleId]:
        return chain.from_iterable(map(self._chunk, range(len(self._full) + 1)))

    def _json(self, number: int) -> bytes:
        if number < len(self._full) and isinstance(held := self._full[number], bytes):
            return bytes(zstd().decompress(held))
        return msgspec.json.encode(_columns_of(self._chunk(number)))

    def copy(self) -> "Ids":
        other = Ids()
        other._names, other._full, other._rest = self._names[:], self._full[:], self._rest[:]
        return other

    def packed(self) -> Iterator[PackedChunk]:
        """Yield the full chunks in compressed form, and then the rest as a chunk with no name."""
        for number, held in enumerate([*self._full, self._rest]):
            name = self._names[number] if held is not self._rest else ""
            yield name, held if isinstance(held, bytes) else zstd().compress(self._json(number), 1)

    @classmethod
    def from_packed(cls, chunks: list[PackedChunk]) -> "Ids":
        """Rebuild a list from the chunks that `packed` gave."""
        ids, (*full, (_, rest)) = cls(), chunks
        ids._names, ids._full = [name for name, _ in full], [data for _, data in full]
        ids._rest = decode_ids(zstd().decompress(rest))
        return ids

    def chunk_names(self) -> list[str]:
        return self._names + ([_name_of(self._json(len(self._full)))] if self._rest else [])

    def chunk(self, number: int) -> Chunk:
        """Return the record of the chunk with this number."""
        json = self._json(number)
        return Chunk(_name_of(json), msgspec.Raw(json))
