"""Computing the rows of the result table from records.

`Resolver._row` is the only place where a row is computed. A key's rows are computed again when the
key has had new records or its example has been edited, and all rows are when the rules change.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from hashlib import sha256
from itertools import compress, count, filterfalse, islice
from operator import attrgetter, ne
from typing import Any
from zlib import crc32

import msgspec

from evalckpt.log.files import WriterId
from evalckpt.records.schema import NO_READING, Key, LabelRecord, OutputEntry, Reading, ResultEntry
from evalckpt.store.examples import ExampleId, key_of, slot_of
from evalckpt.store.ids import CHUNK_SIZE
from evalckpt.store.index.table import (
    STALE,
    LabelledRow,
    ResultTable,
    Rows,
    Shape,
    answer_number,
    split_scores,
)
from evalckpt.store.read.dataset import RecordedDataset
from evalckpt.store.read.labels import describe_labels, valid_labels, with_labels
from evalckpt.store.read.rules import STATUS, Pending, Rules, flatten, has_given_up

_MOST_REMEMBERED = 20_000
_KEY = attrgetter("key")


def _hash_of(value: Any) -> str:
    return sha256(msgspec.json.encode(value)).hexdigest()


def _example_hash(example: ExampleId) -> int:
    hashes = (example.hash + example.whole).encode()
    return crc32(hashes) << 32 | crc32(hashes[::-1])  # CRCs will do, as the input is hashes.


def _findings(readings: dict[str, Reading]) -> dict[str, Any]:
    """Return the members of a shape that say what the ready scorers found."""
    pairs = readings.items()
    return {
        "no_answers": tuple(name for name, reading in pairs if reading.no_answer),
        "fallbacks": tuple(name for name, reading in pairs if reading.fallback),
        "conflicts": tuple(name for name, reading in pairs if reading.conflict),
        "bad_targets": tuple(name for name, reading in pairs if reading.bad_target),
        "order_decided": tuple(name for name, reading in pairs if reading.order_decided),
    }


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
        self.edited: dict[Key, str] = {}  # examples that changed outside the task's inputs
        self._may_remember = self._is_laid_out = False
        self._labelled: dict[int, LabelledRow] = {}
        # Rows that `_row` has computed, by the few traits that a plain output's row depends on.
        self._remembered: dict[tuple[int, str, bool, bool], tuple[int, list[float], Any]] = {}

    @cached_property
    def dataset(self) -> RecordedDataset:
        return RecordedDataset(self._index, self._last_writer)

    @cached_property
    def table(self) -> ResultTable:
        index, rules_hash = self._index, _hash_of([self.rules.summary(), self.width])
        if self._last_writer or index.is_inconsistent:
            return ResultTable(rules_hash)
        if index.table.rules_hash != rules_hash:
            index.table = ResultTable(rules_hash)
        return index.table

    # The record that answers a slot

    def entry(self, example: ExampleId, repeat: int) -> ResultEntry:
        key = example.key
        entry = self.rules.entry((key, repeat) if repeat else key, example.hash)
        if entry is None:
            return Pending(0, "", key, example.hash, repeat, example.whole)
        if entry.whole != example.whole:
            self.edited[key] = example.whole
        return entry

    def entries(self) -> list[ResultEntry]:
        """Return the record that answers each slot of the dataset. This loads every record."""
        self._index.load_all()
        return [self.entry(one, r) for one in self.dataset for r in range(self._repeats(one.key))]

    def entries_of(self, key: Key) -> list[ResultEntry]:
        """Return the record that answers each repeat of one example of the laid-out dataset."""
        if (place := self.place_of(key)) < 0:
            return []
        example = next(self.dataset.at([place]))
        return [self.entry(example, repeat) for repeat in range(self._repeats(key))]

    def whole(self, entry: ResultEntry) -> str:
        """Return the hash of a record's whole example, as the dataset has the example."""
        return self.edited.get(entry.key, entry.whole)

    def _repeats(self, key: Key) -> int:
        return self.width or self._index.of(key).repeats.get(key, 1)

    # One row

    def _row(self, example: ExampleId, repeat: int) -> tuple[int, int, list[float]]:
        """Compute a slot's row: the code of its shape, its record's position, and its numbers."""
        rules, key = self.rules, example.key
        slot = (key, repeat) if repeat else key
        entry, traits = rules.entry(slot, example.hash), None
        # The shape of a plain output depends on little but its scores, which many outputs share.
        if (
            self._may_remember
            and type(entry) is OutputEntry
            and entry.whole == example.whole
            and not (
                entry.scores
                or entry.outage
                or entry.blobs
                or entry.input_blobs
                or key in self._index.of(key).examples
            )
        ):
            traits = id(entry.score_entries), entry.identity, rules.is_retried(entry), entry.cut_off
            if known := self._remembered.get(traits):
                return known[0], entry.position, known[1]
        has_files = self._index.totals.has_own_files and bool(rules.files_read(slot))
        shape, numbers = self._shape(entry, example.whole, has_files, {})
        code = self.table.code_of(shape)
        if entry is None:
            return code, 0, numbers
        if traits and len(self._remembered) < _MOST_REMEMBERED:
            # The scores are kept alive so that no other object can take their id.
            self._remembered[traits] = code, numbers, entry.score_entries
        return code, entry.position, numbers

    def _shape(
        self,
        entry: ResultEntry | None,
        whole: str,
        has_files: bool,
        labels: dict[str, LabelRecord],
    ) -> tuple[Shape, list[float]]:
        rules = self.rules
        if entry is None:
            return Shape("pending", has_files=has_files), []
        if type(entry) is not OutputEntry:
            return Shape(STATUS[type(entry)], gave_up=has_given_up(entry), has_files=has_files), []
        score_entries, holder = rules.score_entries(entry, whole), rules.input_record(entry, whole)
        scores, numbers = split_scores(with_labels(flatten(entry, score_entries, whole), labels))
        answered = tuple(name for name, score in score_entries.items() if not score.failed)
        has_outage = bool(entry.outage) or any(score.outage for score in score_entries.values())
        needs_check = holder is None or bool(entry.blobs or holder.input_blobs or has_files)
        readings = {n: s.reading for n, s in score_entries.items() if s.reading is not NO_READING}
        if votes := readings and self.width != 1 and [n for n, r in readings.items() if r.answer]:
            numbers += [answer_number(readings[name].answer) for name in votes]
        return Shape(
            "done",
            scores,
            answered,
            len(score_entries) - len(answered),
            cut_off=rules.is_cut_off(entry),
            retried=rules.is_retried(entry),
            has_outage=has_outage,
            is_earlier=entry.identity != rules.stamp,
            has_input=holder is not None and holder.position == entry.position,
            has_files=has_files,
            is_settled=not (needs_check or has_outage)
            and len(answered) == len(rules.header.scorers),
            voters=tuple(votes or ()),
            labelled=tuple(labels),
            **(_findings(readings) if readings else {}),
        ), numbers

    # Writing rows

    def fill(self, examples: list[ExampleId]) -> None:
        """Compute the rows of these examples."""
        with self._index.changing():
            if not self._is_laid_out:  # The examples may differ from those of the last layout.
                self.table.dataset_hash = ""
            self._fill(examples, self._index.numbers(list(map(_KEY, examples))))

    def fill_slot(self, example: ExampleId, repeat: int) -> int:
        """Compute one slot's row, and return the row's number in the table."""
        with self._index.lock:
            (number,) = self._index.numbers([example.key])
            self._prepare([number])
            self.table.filled_at[number] = STALE  # The key's other rows may be out of date.
            row = self.table.rows_of(number)[repeat]
            self.table.put(row, *self._row(example, repeat))
            self._update_labelled_rows(example)
            return row

    def _prepare(self, numbers: Sequence[int]) -> None:
        """Get ready to write the rows of the keys with these numbers."""
        rules, table = self.rules, self.table
        table.grow(len(self._index.directory.newest))
        table.allocate(
            list(dict.fromkeys(filterfalse(table.spans.__getitem__, numbers))), self.width or 1
        )
        table.changes.extend(numbers)
        has_files = self._index.totals.has_own_files
        self._may_remember = not (has_files or rules.has_rescores or rules.format1_chat_writers)

    def _fill(self, examples: Iterable[ExampleId], numbers: Sequence[int]) -> None:
        self._prepare(numbers)
        table, index, remembered = self.table, self._index, self._remembered
        spans, newest, entries = table.spans, index.directory.newest, index.loaded_entries
        is_simple = self._may_remember and self.width == 1 and not self.rules.has_reruns
        results = entries.results if is_simple else {}
        for example, number in zip(examples, numbers, strict=True):
            # Nearly every example has one plain output, and `_row` has computed a row just like it.
            entry = results.get(example.key)
            if (
                type(entry) is OutputEntry
                and entry.hash == example.hash
                and entry.whole == example.whole
                and not (entry.older or entry.scores or entry.blobs or entry.input_blobs)
                and not entry.outage
                and not (example.key in entries.examples or example.key in entries.attempts)
                and (
                    known := remembered.get(
                        (id(entry.score_entries), entry.identity, entry.retried, entry.cut_off)
                    )
                )
            ):
                table.put(spans[number] >> 32, known[0], entry.position, known[1])
            else:
                for repeat, row in enumerate(self._rows_for(example, number)):
                    table.put(row, *self._row(example, repeat))
            table.example_hashes[number] = _example_hash(example)
            table.filled_at[number] = newest[number]

    def _rows_for(self, example: ExampleId, number: int) -> range:
        """Return a key's rows, after giving it new ones if its number of repeats has changed."""
        if len(self.table.rows_of(number)) != (repeats := self._repeats(example.key)):
            self.table.dataset_hash = ""
            self.table.allocate([number], repeats)
        return self.table.rows_of(number)

    def _dataset_hash(self) -> str:
        # Any record may add rows to a dataset with gaps, or to one with no set number of repeats.
        is_fixed = self.width and not self.dataset.has_gaps
        return _hash_of([self.dataset.summary(), is_fixed or self._index.directory.records])

    def lay_out(self, fills: bool = False) -> None:
        """Put the rows in the order of the dataset, and mark those of edited examples as stale.

        With `fills`, stale rows are computed on the way. Without, no record is read.
        """
        table, directory = self.table, self._index.directory
        with self._index.changing():
            table.grow(len(directory.newest))
            self._mark_rows_with_files()
            self._is_laid_out = True
            if table.dataset_hash == (dataset_hash := self._dataset_hash()):
                return
            keys, order, examples = array("I"), array("I"), iter(self.dataset)
            while some := list(islice(examples, CHUNK_SIZE)):
                numbers = self._index.numbers(list(map(_KEY, some)))
                table.grow(len(directory.newest))
                table.allocate(list(filterfalse(table.spans.__getitem__, numbers)), self.width or 1)
                stale = self._mark_stale(some, numbers)
                if fills and stale:
                    self._fill([some[i] for i in stale], [numbers[i] for i in stale])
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

    def _mark_stale(self, examples: list[ExampleId], numbers: list[int]) -> list[int]:
        """Mark the examples that were edited or have new records, and return their indexes."""
        with_records = compress(count(), map(self._index.directory.newest.__getitem__, numbers))
        filled_at = self.table.filled_at
        stale = [
            i
            for i in with_records
            if not (filled_at[numbers[i]] and self._is_current(examples[i], numbers[i]))
        ]
        for index in stale:
            filled_at[numbers[index]] = STALE
        return stale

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
        with self._index.changing():
            self.lay_out(fills=True)
            table, stale = self.table, self._stale_places()
            if stale:
                self._fill(self.dataset.at(stale), [table.keys[place] for place in stale])
            table.width, self._labelled = self.width, self._labelled_rows()
            return Rows(table, table.order, self._labelled)

    # Labels

    @cached_property
    def _labels_by_key(self) -> dict[Key, list[frozenset[LabelRecord]]]:
        found = defaultdict(list)
        for slot, labels in self.rules.labels.items():
            found[key_of(slot)].append(labels)
        return dict(found)

    def _labelled_rows(self) -> dict[int, LabelledRow]:
        """Return the rows that labels change. The table must be up to date.

        A key's rows are computed again only if it has new labels or records, or has been edited.
        """
        table, stale = self.table, dict[int, Any]()
        known, table.labelled = table.labelled, {}
        for key, labels in self._labels_by_key.items():
            if (place := self.place_of(key)) >= 0:
                columns = table.spans, table.filled_at, table.example_hashes
                basis = [labels, table.file_records, *(c[table.keys[place]] for c in columns)]
                if key in known and known[key][0] == basis:
                    table.labelled[key] = known[key]
                else:
                    stale[place] = basis
        places = sorted(stale)
        for place, example in zip(places, self.dataset.at(places), strict=True):
            table.labelled[example.key] = stale[place], self._labelled_rows_of(example)
        return {stored: row for _, rows in table.labelled.values() for stored, row in rows.items()}

    def _labelled_rows_of(self, example: ExampleId) -> dict[int, LabelledRow]:
        """Return those rows of an example that labels change, by the table's number for them."""
        rules, whole, found = self.rules, example.whole, {}
        number = self._index.directory.number(example.key)
        for repeat, row in enumerate(self.table.rows_of(number)):
            entry = rules.entry(slot_of(example.key, repeat), example.hash)
            if entry and (labels := valid_labels(rules, entry, whole)):
                shape, numbers = self._shape(entry, whole, False, labels)
                scores = flatten(entry, rules.score_entries(entry, whole), whole)
                described = tuple(describe_labels(rules, entry, whole, scores, labels))
                found[row] = LabelledRow(number, self.table.code_of(shape), numbers, described)
        return found

    def _update_labelled_rows(self, example: ExampleId) -> None:
        """Compute an example's labelled rows for `rows`, while a writer is at work."""
        if self.rules.labels and example.key in self._labels_by_key:
            with self._index.lock:
                self._labelled.update(self._labelled_rows_of(example))

    def rows(self, stored: Sequence[int]) -> Rows:
        """Return rows that `fill_slot`, `settled_places` or `settled_rows` has found finished."""
        return Rows(self.table, stored, self._labelled)

    # Finding rows

    def select(self, entries: list[ResultEntry]) -> Rows:
        """Return the rows of these records' slots. The table must be up to date."""
        spans, numbers = self.table.spans, self._index.numbers([entry.key for entry in entries])
        pairs = zip(entries, numbers, strict=True)
        stored = [(spans[number] >> 32) + entry.repeat for entry, number in pairs]
        return Rows(self.table, stored, self._labelled)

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
        labelled = sorted(p for p in map(self.place_of, self._labels_by_key) if p >= 0 and flags[p])
        for example in self.dataset.at(labelled):
            self._update_labelled_rows(example)
        return flags

    def settled_rows(self, example: ExampleId) -> range | None:
        """Return an example's rows if a resume can skip the example. No record is read."""
        table, number = self.table, self._index.directory.number(example.key)
        if not (0 <= number < len(table.spans) and self._is_current(example, number)):
            return None
        rows = table.rows_of(number)
        if not all(table.shapes[table.codes[row]].is_settled for row in rows):
            return None
        self._update_labelled_rows(example)
        return rows

    def places_with_records(self, places: Iterable[int]) -> list[int]:
        """Return those places of the laid-out dataset whose examples have any record."""
        newest, keys = self._index.directory.newest, self.table.keys
        return [place for place in places if newest[keys[place]]]

    def expect(self, key: Key, place: int) -> None:
        """Tell the index that work begins on the example at a place of the laid-out dataset."""
        self._index.expect(key, self.table.keys[place])
