"""Computing the rows of the result table from records.

`Resolver._row` is the only place where a row is computed. A key's rows are computed again when the
key has had new records or its example has been edited, and all rows are when the rules change.
"""

from array import array
from collections.abc import Iterable, Sequence
from functools import cached_property
from hashlib import blake2s, sha256
from itertools import compress, count, filterfalse, islice
from operator import ne
from typing import Any

import msgspec

from evalckpt.log.files import WriterId
from evalckpt.records.schema import Head, Key, OutputHead
from evalckpt.store.examples import ExampleId
from evalckpt.store.ids import CHUNK_SIZE
from evalckpt.store.read.dataset import RecordedDataset
from evalckpt.store.read.result import STATUS, Pending, flatten
from evalckpt.store.read.rules import Rules, has_given_up
from evalckpt.store.read.table import STALE, ResultTable, Rows, Shape, split_scores

_MOST_REMEMBERED = 20_000


def _hash_of(value: Any) -> str:
    return sha256(msgspec.json.encode(value)).hexdigest()


def _example_hash(example: ExampleId) -> int:
    return int.from_bytes(blake2s((example.hash + example.whole).encode()).digest()[:8], "little")


class Resolver:
    """Keeps a result table up to date under one set of rules.

    The table is the index's own, which snapshots save. With `last_writer`, it is a separate table
    of the dataset as that writer left it.
    """

    def __init__(self, rules: Rules, last_writer: WriterId | None = None) -> None:
        self.rules, self._index = rules, rules.index
        # How many rows each example has, or `None` if each has as many as were saved for it.
        self.width = rules.header.repeats or (None if rules.index.totals.has_repeats else 1)
        self._last_writer = last_writer
        self._edited: dict[Key, str] = {}  # examples that changed outside the task's inputs
        self._remembered: dict[tuple[int, str, bool, bool], tuple[int, list[float], Any]] = {}

    @cached_property
    def dataset(self) -> RecordedDataset:
        return RecordedDataset(self._index, self._last_writer)

    @cached_property
    def table(self) -> ResultTable:
        index, rules_hash = self._index, _hash_of([self.rules.makeup(), self.width])
        if self._last_writer or index.is_spoiled:
            return ResultTable(rules_hash)
        if index.table.rules_hash != rules_hash:
            index.table = ResultTable(rules_hash)
        return index.table

    # The record that answers a slot

    def head(self, example: ExampleId, repeat: int) -> Head:
        key = example.key
        head = self.rules.head((key, repeat) if repeat else key, example.hash)
        if head is None:
            return Pending(0, "", key, example.hash, repeat, example.whole)
        if head.whole != example.whole:
            self._edited[key] = example.whole
        return head

    def heads(self) -> list[Head]:
        """Return the record that answers each slot of the dataset. This loads every record."""
        self._index.load_all()
        return [self.head(one, r) for one in self.dataset for r in range(self._repeats(one.key))]

    def whole(self, head: Head) -> str:
        """Return the hash of a record's whole example, as the dataset has the example."""
        return self._edited.get(head.key, head.whole)

    def _repeats(self, key: Key) -> int:
        return self.width or self._index.of(key).repeats.get(key, 1)

    # One row

    def _row(self, example: ExampleId, repeat: int) -> tuple[int, int, Sequence[float]]:
        """Compute a slot's row: the code of its shape, its record's position, and its numbers."""
        rules, key = self.rules, example.key
        slot = (key, repeat) if repeat else key
        head, entries = rules.head(slot, example.hash), self._index.of(key)
        traits = None
        # The shape of a plain output depends on little but its scores, which many outputs share.
        if (
            type(head) is OutputHead
            and head.whole == example.whole
            and not (head.scores or head.blobs or head.input_blobs or key in entries.examples)
            and not (rules.has_rescores or self._index.totals.has_own_files)
        ):
            traits = id(head.marks), head.identity, rules.is_retried(head), rules.is_cut_off(head)
            if known := self._remembered.get(traits):
                return known[0], head.position, known[1]
        has_files = self._index.totals.has_own_files and bool(rules.files_read(slot))
        shape, numbers = self._shape(head, example.whole, has_files)
        code = self.table.code_of(shape)
        if head is None:
            return code, 0, numbers
        if traits and len(self._remembered) < _MOST_REMEMBERED:
            # The scores are kept alive so that no other object can take their id.
            self._remembered[traits] = code, numbers, head.marks
        return code, head.position, numbers

    def _shape(self, head: Head | None, whole: str, has_files: bool) -> tuple[Shape, list[float]]:
        rules = self.rules
        if head is None:
            return Shape("pending", has_files=has_files), []
        if type(head) is not OutputHead:
            return Shape(STATUS[type(head)], gave_up=has_given_up(head), has_files=has_files), []
        marks, holder = rules.marks(head, whole), rules.input_record(head, whole)
        scores, numbers = split_scores(flatten(head, marks, whole))
        answered = tuple(name for name, mark in marks.items() if not mark.failed)
        needs_check = holder is None or bool(head.blobs or holder.input_blobs or has_files)
        return Shape(
            "done",
            scores,
            answered,
            tuple(name for name, mark in marks.items() if mark.no_answer),
            len(marks) - len(answered),
            cut_off=rules.is_cut_off(head),
            retried=rules.is_retried(head),
            is_earlier=head.identity != rules.stamp,
            has_input=holder is not None and holder.position == head.position,
            has_files=has_files,
            is_settled=not needs_check and len(answered) == len(rules.header.scorers),
        ), numbers

    # Writing rows

    def fill(self, example: ExampleId, repeat: int | None = None) -> int:
        """Compute an example's rows, or only that of one repeat. Return its first row's number."""
        with self._index.lock:
            return self._fill(example, self._index.number(example.key), repeat)

    def _fill(self, example: ExampleId, number: int, only: int | None = None) -> int:
        table, repeats = self.table, self.width or self._repeats(example.key)
        if number >= len(table.spans):
            table.grow(len(self._index.directory.newest))
        table.changes.append(number)
        table.filled_at[number] = STALE  # in case of an interrupt
        if table.spans[number] & 0xFFFFFFFF != repeats:
            table.dataset_hash = ""
            table.allocate([number], repeats)
        first = table.spans[number] >> 32
        for repeat in range(repeats) if only is None else [only]:
            table.put(first + repeat, *self._row(example, repeat))
        if only is None:
            table.example_hashes[number] = _example_hash(example)
            table.filled_at[number] = self._index.directory.newest[number]
        return first

    def _dataset_hash(self) -> str:
        # Any record may add rows to a dataset with gaps, or to one with no set number of repeats.
        is_fixed = self.width and not self.dataset.has_gaps
        return _hash_of([self.dataset.makeup(), is_fixed or self._index.directory.records])

    def lay_out(self, fills: bool = False) -> None:
        """Put the rows in the order of the dataset, and mark those of edited examples as stale.

        With `fills`, stale rows are computed on the way. Without, no record is read.
        """
        table, directory = self.table, self._index.directory
        with self._index.lock:
            table.grow(len(directory.newest))
            self._mark_rows_with_files()
            if table.dataset_hash == (dataset_hash := self._dataset_hash()):
                return
            keys, order, examples = array("I"), array("I"), iter(self.dataset)
            while some := list(islice(examples, CHUNK_SIZE)):
                numbers = self._index.numbers([example.key for example in some])
                table.grow(len(directory.newest))
                table.allocate(list(filterfalse(table.spans.__getitem__, numbers)), self.width or 1)
                has_records = map(directory.newest.__getitem__, numbers)
                for example, number in compress(zip(some, numbers, strict=True), has_records):
                    if not self._is_current(example, number):
                        table.filled_at[number] = STALE
                        if fills:
                            self._fill(example, number)
                keys.extend(numbers)
                if self.width == 1:
                    order.extend([table.spans[number] >> 32 for number in numbers])
                else:
                    order.extend(row for number in numbers for row in table.rows_of(number))
            places = array("i", [-1]) * len(directory.newest)
            for place, number in enumerate(keys):
                places[number] = place
            table.keys, table.order, table.places = keys, order, places
            table.dataset_hash = dataset_hash

    def _is_current(self, example: ExampleId, number: int) -> bool:
        has_no_new_records = self.table.filled_at[number] == self._index.directory.newest[number]
        return has_no_new_records and self.table.example_hashes[number] == _example_hash(example)

    def _mark_rows_with_files(self) -> None:
        """Mark the rows that depend on users' files as stale if there are new `file` records."""
        table, file_records = self.table, len(self._index.file_records)
        if table.file_records != file_records and any(shape.has_files for shape in table.shapes):
            for number in range(len(table.spans)):
                if any(table.shapes[table.codes[row]].has_files for row in table.rows_of(number)):
                    table.filled_at[number] = STALE
        table.file_records = file_records

    def _stale_places(self) -> list[int]:
        filled_at, places = self.table.filled_at, self.table.places
        newest = self._index.directory.newest
        stale = () if filled_at == newest else compress(count(), map(ne, filled_at, newest))
        return sorted(places[n] for n in stale if n < len(places) and places[n] >= 0)

    def update(self) -> Rows:
        """Bring the table up to date, and return the rows of the whole dataset."""
        with self._index.lock:
            self.lay_out(fills=True)
            table, stale = self.table, self._stale_places()
            for place, example in zip(stale, self.dataset.at(stale), strict=True):
                self._fill(example, table.keys[place])
            return Rows(table, table.order)

    # Finding rows

    def select(self, heads: Iterable[Head]) -> Rows:
        """Return the rows of these records' slots. The table must be up to date."""
        spans, number_of = self.table.spans, self._index.number
        return Rows(self.table, [(spans[number_of(h.key)] >> 32) + h.repeat for h in heads])

    def place_of(self, key: Key) -> int:
        """Return a key's place in the laid-out dataset, or -1 if the dataset lacks the key."""
        number, places = self._index.directory.number(key), self.table.places
        return places[number] if 0 <= number < len(places) else -1

    def settled_places(self) -> bytearray:
        """Return, for each place of the laid-out dataset, whether a resume can skip the example."""
        table = self.table
        is_settled = [shape.is_settled for shape in table.shapes]
        flags = bytearray(map(is_settled.__getitem__, map(table.codes.__getitem__, table.order)))
        if self.width and self.width > 1:
            flags = bytearray(map(all, zip(*[iter(flags)] * self.width, strict=True)))
        for place in self._stale_places():
            flags[place] = False
        return flags

    def settled_rows(self, example: ExampleId) -> range | None:
        """Return an example's rows if a resume can skip the example. No record is read."""
        table, number = self.table, self._index.directory.number(example.key)
        if not (0 <= number < len(table.spans) and self._is_current(example, number)):
            return None
        rows = table.rows_of(number)
        return rows if all(table.shapes[table.codes[row]].is_settled for row in rows) else None

    def places_with_records(self, places: Iterable[int]) -> list[int]:
        """Return those places of the laid-out dataset whose examples have any record."""
        newest, keys = self._index.directory.newest, self.table.keys
        return [place for place in places if newest[keys[place]]]

    def expect(self, example: ExampleId, place: int) -> None:
        """Tell the index that work begins on the example at a place of the laid-out dataset."""
        self._index.expect(example.key, self.table.keys[place])
