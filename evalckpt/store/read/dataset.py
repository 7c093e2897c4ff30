"""The dataset as the log has it: examples' keys and hashes, in chunks named by their content."""

import struct
from bisect import bisect_right
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from itertools import accumulate, chain
from typing import Any

import msgspec

from evalckpt.log.files import WriterId
from evalckpt.records.schema import UNDECODABLE, Chunk, ChunkFields, Dataset, Key
from evalckpt.store.examples import ExampleId, id_of
from evalckpt.store.ids import CHUNK_SIZE, Ids
from evalckpt.store.index.index import Index

Columns = Mapping[str, list[Any]]  # the values of fields, in the order of a dataset
Known = dict[Key, ExampleId]

_MOST_REORDERED = 10_000_000  # A longer order would put its record over the size limit.


def _sequence_format(size: int) -> str:
    return f"<{size}{'H' if size <= 1 << 16 else 'I'}"


def add_fields(chunk: Chunk, number: int, columns: Columns) -> None:
    """Store a chunk's part of the columns in it. `number` is the chunk's place in its dataset."""
    fields = {}
    for name, values in columns.items():
        codes: dict[tuple[type, Any], int] = {}  # The type keeps 1 and True apart.
        some = values[number * CHUNK_SIZE : (number + 1) * CHUNK_SIZE]
        numbers = [codes.setdefault((type(value), value), len(codes)) for value in some]
        fields[name] = [value for _, value in codes], numbers
    if fields:
        chunk.fields = msgspec.Raw(msgspec.json.encode(fields))


def _fields_in(index: Index, chunk: str) -> list[dict[str, Any]]:
    """Return the fields of each example of a chunk, or an empty list if the chunk has none."""
    with suppress(*UNDECODABLE, IndexError):
        fields = msgspec.json.decode(index.chunks.record(chunk).fields, type=ChunkFields)
        columns = [[values[n] for n in numbers] for values, numbers in fields.values()]
        return [dict(zip(fields, row, strict=True)) for row in zip(*columns, strict=False)]
    return []


def overlay(ids: Iterable[ExampleId], older: Known) -> Known:
    """Return an unfinished pass's examples, followed by older ones that it did not reach."""
    merged = {one.key: one for one in ids}
    merged.update((key, one) for key, one in older.items() if key not in merged)
    return merged


class RecordedDataset:
    """The last complete dataset, updated with the examples that later writers have seen.

    With `last_writer`, the records of writers after that one are ignored.
    """

    def __init__(self, index: Index, last_writer: WriterId | None = None) -> None:
        self._index = index
        # A writer's id stands for its loose examples: those that no dataset record had yet.
        self._layers: list[Dataset | WriterId] = []
        self.ended = False
        self._is_past = last_writer is not None
        loose = index.totals.loose
        records: dict[WriterId, list[Dataset]] = {writer: [] for writer in loose}
        for writer, record in index.control_records(Dataset):
            records.setdefault(writer, []).append(record)
        for writer in sorted(w for w in records if last_writer is None or w <= last_writer):
            if writer in loose:
                self._layers.append(writer)
            for record in records[writer]:
                if record.replaces and self._is_whole(record):
                    self._layers.clear()
                self._layers.append(record)
                self.ended = self.ended or record.ended
        self._records = [layer for layer in self._layers if isinstance(layer, Dataset)]
        self.has_gaps = not self._records or not all(map(self._is_whole, self._records))
        self.least_size = self._records[-1].size if self._records else 0
        self._chunk = lru_cache(1)(index.chunks.ids)
        self._chunk_fields = lru_cache(1)(partial(_fields_in, index))

    def _is_whole(self, record: Dataset) -> bool:
        return all(chunk in self._index.chunks for chunk in record.chunks)

    def _chunked(self, record: Dataset) -> Iterator[ExampleId]:
        return chain.from_iterable(map(self._chunk, dict.fromkeys(record.chunks)))

    def _ids(self, record: Dataset) -> Iterable[ExampleId]:
        if not record.sequence:
            return self._chunked(record)
        ids = list(self._chunked(record))
        with suppress(struct.error):
            places = struct.unpack(_sequence_format(len(ids)), record.sequence)
            if sorted(places) == list(range(len(ids))):
                return map(ids.__getitem__, places)
        return ids

    def reordering(self, ids: Ids) -> tuple[list[str], bytes] | None:
        """If `ids` only reorders the last dataset, return that dataset's chunks and the order."""
        if self.has_gaps or not self.least_size == len(ids) <= _MOST_REORDERED:
            return None
        last = self._records[-1]
        known = {one: place for place, one in enumerate(self._chunked(last))}
        places = [known.get(one, -1) for one in ids]
        if len(known) != len(ids) or -1 in places:
            return None
        is_in_order = places == sorted(places)
        return last.chunks, b"" if is_in_order else struct.pack(_sequence_format(len(ids)), *places)

    def summary(self) -> list[Any]:
        """Return a summary of the records. Without gaps, equal summaries mean equal datasets."""
        loose = self._index.totals.loose
        return [
            [layer.chunks, layer.sequence]
            if isinstance(layer, Dataset)
            else [layer, len(loose[layer])]
            for layer in self._layers
        ]

    def fields(self, wanted: Container[Key]) -> dict[ExampleId, dict[str, Any]]:
        """Return the recorded fields of these examples, which may never have run."""
        return {
            one: fields
            for name in self._index.chunks.places
            if (rows := self._chunk_fields(name))
            for one, fields in zip(self._chunk(name), rows, strict=False)
            if one.key in wanted
        }

    def fields_at(self, place: int) -> dict[str, Any]:
        """Return the recorded fields of one example. The dataset must have `chunk_names`."""
        names, starts = self._starts or ([], [])
        number = bisect_right(starts, place) - 1
        rows, offset = self._chunk_fields(names[number]), place - starts[number]
        return rows[offset] if offset < len(rows) else {}

    def chunk_names(self) -> list[str] | None:
        """Return the chunks' names if the dataset is exactly those chunks in their order."""
        if len(self._layers) == 1 and not self.has_gaps and not self._records[0].sequence:
            return self._records[0].chunks
        return None

    def __iter__(self) -> Iterator[ExampleId]:
        if self.chunk_names() is not None:
            return self._chunked(self._records[0])  # The usual case, a chunk at a time.
        return iter(self.by_key().values())

    @cached_property
    def _starts(self) -> tuple[list[str], list[int]] | None:
        if (names := self.chunk_names()) is None:
            return None
        names, places = list(dict.fromkeys(names)), self._index.chunks.places
        return names, list(accumulate((places[name][1] for name in names), initial=0))

    @cached_property
    def _listed(self) -> list[ExampleId]:
        return list(self)

    def at(self, places: Iterable[int]) -> Iterator[ExampleId]:
        """Yield the examples at these places. Rising places are quickest."""
        start, ids = 0, self._listed if self._starts is None else []
        for place in places:
            if self._starts and not start <= place < start + len(ids):
                names, starts = self._starts
                number = bisect_right(starts, place) - 1
                start, ids = starts[number], self._chunk(names[number])
            yield ids[place - start]

    def by_key(self) -> Known:
        """Return every example by its key, in dataset order."""
        known: Known = {}
        index = self._index
        for layer in self._layers:
            if isinstance(layer, Dataset):
                known = overlay(self._ids(layer), known)
            else:
                known.update((example.key, example) for example in index.totals.loose[layer])
        if self._is_past:
            known.update(
                (key, self._bound(one)) for key, one in list(known.items()) if not one.hash
            )
        if self.has_gaps:
            # A lost chunk must not hide results, so each result adds its own example.
            slots = index.all
            entries = [entry for slot in slots.results for entry in slots.chain(slot)]
            entries.sort(key=lambda entry: index.order(entry.position))
            for key, entry in {entry.key: entry for entry in entries}.items():
                known.setdefault(key, id_of(entry))
        return known

    def _bound(self, example: ExampleId) -> ExampleId:
        """Return the example that a later writer gave to an output that was saved with no input."""
        records = self._index.of(example.key).examples.get(example.key, ())
        return next((id_of(record) for record in records if record.binds), example)
