"""The recorded dataset: keys and hashes in order, in chunks named by their content."""

from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from hashlib import sha256
from itertools import chain
from typing import Any

import msgspec

from evalckpt.log.files import WriterId
from evalckpt.records.schema import (
    UNDECODABLE,
    Chunk,
    ChunkExamples,
    ChunkFields,
    Dataset,
    ExampleHead,
    Head,
    Key,
)
from evalckpt.store.examples import ExampleId
from evalckpt.store.read.index import Index, decode_chunk

CHUNK_SIZE = 1024

Columns = Mapping[str, list[Any]]  # the values of fields, in the order of a dataset
Known = dict[Key, ExampleId]


def to_chunks(ids: list[ExampleId]) -> list[Chunk]:
    chunks = []
    for start in range(0, len(ids), CHUNK_SIZE):
        some = ids[start : start + CHUNK_SIZE]
        examples = ChunkExamples([one.key for one in some], [one.hash for one in some])
        if [one.whole for one in some] != examples.hashes:
            examples.wholes = [one.stored_whole for one in some]
        json = msgspec.json.encode(examples)
        chunks.append(Chunk(sha256(json).hexdigest()[:24], msgspec.Raw(json)))
    return chunks


def add_fields(chunk: Chunk, number: int, columns: Columns) -> None:
    """To the chunk with this number in its dataset."""
    fields = {}
    for name, values in columns.items():
        codes: dict[tuple[type, Any], int] = {}  # 1 and True are two values.
        some = values[number * CHUNK_SIZE : (number + 1) * CHUNK_SIZE]
        numbers = [codes.setdefault((type(value), value), len(codes)) for value in some]
        fields[name] = [value for _, value in codes], numbers
    if fields:
        chunk.fields = msgspec.Raw(msgspec.json.encode(fields))


def overlay(ids: Iterable[ExampleId], older: Known) -> Known:
    """An unfinished pass saw the start of the dataset, and says nothing about the rest."""
    merged = {one.key: one for one in ids}
    merged.update((key, one) for key, one in older.items() if key not in merged)
    return merged


def _id_of(record: Head | ExampleHead) -> ExampleId:
    return ExampleId(record.key, record.hash, record.whole or record.hash)


class RecordedDataset:
    """The last whole dataset, with what later writers have seen laid over it."""

    def __init__(self, index: Index, last_writer: WriterId | None = None) -> None:
        self._index = index
        self._layers: list[Dataset | list[Head | ExampleHead]] = []
        self.ended = False
        records: dict[WriterId, list[Dataset]] = {writer: [] for writer in index.loose}
        for writer, record in index.steering(Dataset):
            records.setdefault(writer, []).append(record)
        for writer in sorted(w for w in records if last_writer is None or w <= last_writer):
            if writer in index.loose:
                self._layers.append(index.loose[writer])
            for record in records[writer]:
                if record.replaces and self._is_whole(record):
                    self._layers.clear()
                self._layers.append(record)
                self.ended = self.ended or record.ended
        datasets = [layer for layer in self._layers if isinstance(layer, Dataset)]
        self._has_gaps = not datasets or not all(map(self._is_whole, datasets))
        self.least_size = datasets[-1].size if datasets else 0

    def _is_whole(self, record: Dataset) -> bool:
        return all(chunk in self._index.chunks for chunk in record.chunks)

    def _chunk(self, name: str) -> Iterable[ExampleId]:
        if name not in self._index.chunks:
            return ()
        examples = decode_chunk(self._index.chunks[name])
        hashes = wholes = examples.hashes
        if examples.wholes:
            wholes = [whole or same for whole, same in zip(examples.wholes, hashes, strict=True)]
        return map(ExampleId, examples.keys, hashes, wholes)

    def _ids(self, record: Dataset) -> Iterator[ExampleId]:
        return chain.from_iterable(map(self._chunk, dict.fromkeys(record.chunks)))

    def fields(self, wanted: Container[Key]) -> dict[ExampleId, dict[str, Any]]:
        """What is on record of these examples, which may never have run."""
        found: dict[ExampleId, dict[str, Any]] = {}
        for name, json in self._index.chunk_fields.items():
            with suppress(*UNDECODABLE, IndexError):  # It has none, as in the first release.
                fields = msgspec.json.decode(json, type=ChunkFields).items()
                for place, one in enumerate(self._chunk(name)):
                    if one.key in wanted:
                        found[one] = {n: values[numbers[place]] for n, (values, numbers) in fields}
        return found

    def chunk_names(self) -> list[str] | None:
        """Where the dataset is one sound record and nothing more."""
        if len(self._layers) == 1 and isinstance(self._layers[0], Dataset) and not self._has_gaps:
            return self._layers[0].chunks
        return None

    def __iter__(self) -> Iterator[ExampleId]:
        if self.chunk_names() is not None and isinstance(self._layers[0], Dataset):
            return self._ids(self._layers[0])  # The usual case, a chunk at a time.
        return iter(self.by_key().values())

    def by_key(self) -> Known:
        known: Known = {}
        for layer in self._layers:
            if isinstance(layer, Dataset):
                known = overlay(self._ids(layer), known)
            else:
                known.update((record.key, _id_of(record)) for record in layer)
        if self._has_gaps:
            # A lost record must not hide results, so each speaks for its own example.
            heads = [head for slot in self._index.heads for head in self._index.chain(slot)]
            heads.sort(key=lambda head: self._index.order(head.position))
            for key, head in {head.key: head for head in heads}.items():
                known.setdefault(key, _id_of(head))
        return known
