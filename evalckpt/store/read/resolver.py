"""From a run's records to its rows: as heads, or as a sheet.

A sheet is kept with the index and in its snapshot. While all that concerns the whole run stays the
same, only the rows of examples with new records are worked out again.
"""

from collections.abc import Iterable
from functools import cached_property
from hashlib import sha256
from itertools import islice
from typing import Any

import msgspec

from evalckpt.log.files import WriterId
from evalckpt.records.schema import Head, Key, OutputHead
from evalckpt.store.examples import ExampleId, slot_of
from evalckpt.store.ids import CHUNK_SIZE
from evalckpt.store.read.dataset import RecordedDataset
from evalckpt.store.read.result import STATUS, Pending, flatten
from evalckpt.store.read.rules import Rules, has_given_up
from evalckpt.store.read.sheet import Shape, Sheet, split_scores

_MOST_REMEMBERED = 20_000


class Resolver:
    def __init__(self, rules: Rules, last_writer: WriterId | None = None) -> None:
        self.dataset = RecordedDataset(rules.index, last_writer)
        # How many rows each example has. `None` where that is however many were saved.
        self.width = rules.header.repeats or (None if rules.index.totals.has_repeats else 1)
        self._rules, self._index = rules, rules.index
        self._edited: dict[Key, str] = {}  # examples changed outside the task's inputs

    def head(self, example: ExampleId, repeat: int) -> Head:
        key = example.key
        head = self._rules.head((key, repeat) if repeat else key, example.hash)
        if head is None:
            return Pending(0, "", key, example.hash, repeat, example.whole)
        if head.whole != example.whole:
            self._edited[key] = example.whole
        return head

    def _repeats(self, key: Key) -> range:
        return range(self.width or self._index.of(key).repeats.get(key, 1))

    def rows(self) -> list[Head]:
        self._index.load_all()
        return [self.head(one, repeat) for one in self.dataset for repeat in self._repeats(one.key)]

    def whole(self, head: Head) -> str:
        """The hash of a row's whole example, as the dataset has it now."""
        return self._edited.get(head.key, head.whole)

    def sheet_of(self, rows: Iterable[Head]) -> Sheet:
        filler = _Filler(self._rules, Sheet())
        for row, head in enumerate(rows):
            filler.put(row, head, self.whole(head))
        return filler.sheet

    @cached_property
    def _context(self) -> str:
        return sha256(
            msgspec.json.encode([self._rules.makeup(), self.dataset.makeup()])
        ).hexdigest()

    def kept_sheet(self) -> Sheet | None:
        """The index's own, if it is of these settings. Examples may have had records since."""
        sheet, index = self._index.sheet, self._index
        if sheet is None or sheet.context != self._context or index.is_spoiled:
            return None
        index.file_records()
        has_fixed_rows = self.width and not self.dataset.has_gaps
        return sheet if has_fixed_rows or sheet.records == index.directory.records else None

    def stale_places(self, sheet: Sheet) -> list[int]:
        """Of the examples that have had records since the sheet was made."""
        places, changed = sheet.places, self._index.directory.changed_since(sheet.records)
        return sorted(places[n] for n in changed if n < len(places) and places[n] >= 0)

    def updated_sheet(self) -> Sheet | None:
        with self._index.changing():
            if (sheet := self.kept_sheet()) is None:
                return None
            filler, width = _Filler(self._rules, sheet), self.width or 1
            stale, sheet.records = self.stale_places(sheet), self._index.directory.records
            if not stale:
                return sheet
            sheet.forget_groups()
            for place, example in zip(stale, self.dataset.at(stale), strict=True):
                for repeat in range(width):
                    filler.put(place * width + repeat, self.head(example, repeat), example.whole)
            return sheet

    def lasting_sheet(self) -> Sheet:
        """Like `updated_sheet`, but it is made anew if need be."""
        index, directory = self._index, self._index.directory
        with index.changing():
            if (sheet := self.updated_sheet()) is not None:
                return sheet
            index.sheet, sheet, numbers = None, Sheet(), index.file_records()
            if not index.shard:
                index.load_all()
            filler, examples, place = _Filler(self._rules, sheet), iter(self.dataset), 0
            while some := list(islice(examples, CHUNK_SIZE)):
                others = iter(directory.numbers(one.key for one in some if one.key not in numbers))
                sheet.places.extend([-1] * (len(directory.newest) - len(sheet.places)))
                for example in some:
                    number = numbers[example.key] if example.key in numbers else next(others)
                    sheet.places[number], place = place, place + 1
                    if directory.newest[number]:
                        for repeat in self._repeats(example.key):
                            filler.put(len(sheet.codes), self.head(example, repeat), example.whole)
                    else:
                        filler.add_pending(self.width or 1)
            sheet.context, sheet.records, index.sheet = self._context, directory.records, sheet
            return sheet

    def place_of(self, sheet: Sheet, key: Key) -> int:
        """In the dataset, or -1."""
        number = self._index.directory.number(key)
        return sheet.places[number] if 0 <= number < len(sheet.places) else -1


class _Filler:
    def __init__(self, rules: Rules, sheet: Sheet) -> None:
        self.sheet = sheet
        self._rules = rules
        self._pending = sheet.code_of(Shape("pending"))
        # Most outputs have nothing of their own but their marks, which many of them share.
        self._known: dict[tuple[int, str, bool, bool], tuple[int, list[float], Any]] = {}
        totals = rules.index.totals
        self._may_remember = not (rules.has_rescores or rules._first_chats or totals.has_own_files)

    def add_pending(self, rows: int) -> None:
        self.sheet.add_without_records(self._pending, rows)

    def put(self, row: int, head: Head, whole: str) -> None:
        if type(head) is Pending:
            return self.sheet.put(row, self._pending, 0, ())
        slots, key, same = self._rules.index.of(head.key), head.key, None
        if (
            type(head) is OutputHead
            and self._may_remember
            and head.whole == whole
            and not (head.scores or head.blobs or head.input_blobs or key in slots.examples)
        ):
            is_only_try = not (slots.attempts or head.older) and slots.heads.get(key) is head
            is_retried = head.retried if is_only_try else self._rules.is_retried(head)
            same = id(head.marks), head.identity, is_retried, head.cut_off
            if known := self._known.get(same):
                return self.sheet.put(row, known[0], head.position, known[1])
        shape, numbers = self._shape(head, whole)
        code = self.sheet.code_of(shape)
        if same and len(self._known) < _MOST_REMEMBERED:
            self._known[same] = code, numbers, head.marks  # Held, the marks keep their id.
        self.sheet.put(row, code, head.position, numbers)

    def _shape(self, head: Head, whole: str) -> tuple[Shape, list[float]]:
        rules = self._rules
        if type(head) is not OutputHead:
            return Shape(STATUS[type(head)], gave_up=has_given_up(head)), []
        marks, holder = rules.marks(head, whole), rules.input_record(head, whole)
        scores, numbers = split_scores(flatten(head, marks, whole))
        answered = tuple(name for name, mark in marks.items() if not mark.failed)
        has_files = rules.index.totals.has_own_files and rules.files_read(
            slot_of(head.key, head.repeat)
        )
        is_plain = holder is not None and not (head.blobs or holder.input_blobs or has_files)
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
            is_settled=is_plain and len(answered) == len(rules.header.scorers),
        ), numbers
