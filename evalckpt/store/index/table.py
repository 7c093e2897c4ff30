"""The result table: each slot's status, scores and record position, in flat columns.

Counts and summaries need nothing else, so they never decode a record. Rows are stored by key, in no
particular order, which lets them outlast changes to the dataset. `Rows` is a selection of them:
the whole dataset in its order, or the part that a filter has picked.
"""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from hashlib import blake2b
from itertools import chain, count
from typing import Any, NamedTuple

from msgspec import Struct

from evalckpt.log.files import POSITION_BYTES
from evalckpt.records.schema import ScoreValue

STALE = 0xFFFFFFFF  # in `ResultTable.filled_at`: the key's rows must be computed again
_NUMBER_TYPES: dict[Any, Any] = {"int": int, "float": float}
_EXACT = 1 << 53  # A float holds any integer up to this.


class Shape(Struct, frozen=True, omit_defaults=True):
    """All of a row except its position and its numeric scores. Many rows share one shape."""

    status: str
    # Pairs of name and value. The value "int" or "float" stands for the row's next number.
    scores: tuple[tuple[str, bool | int | str | None], ...] = ()
    answered: tuple[str, ...] = ()  # the scorers that gave a verdict
    score_errors: int = 0
    gave_up: bool = False
    cut_off: bool = False
    retried: bool = False
    has_outage: bool = False  # whether the output or a score was made while a request failed
    is_earlier: bool = False  # whether the output was made with settings that have changed since
    has_input: bool = False  # whether the output's record also holds the example
    has_files: bool = False  # whether the row depends on files that belong to its example alone
    is_settled: bool = False  # whether a resume has nothing to do or to check for the row
    # Each of the next five lists the ready scorers that:
    no_answers: tuple[str, ...] = ()  # found no answer in the output
    fallbacks: tuple[str, ...] = ()  # read an answer that no statement marked
    conflicts: tuple[str, ...] = ()  # found two different answers
    bad_targets: tuple[str, ...] = ()  # could not use the example's target
    order_decided: tuple[str, ...] = ()  # gave another verdict when two outputs changed places
    # In a run with repeats, the scorers that read an answer which can vote. The row stores the
    # `answer_number` of each such answer after the numbers of its scores.
    voters: tuple[str, ...] = ()
    labelled: tuple[str, ...] = ()  # the scores that are labels. Only a `LabelledRow` has any.

    @property
    def has_numbers(self) -> bool:
        return any(isinstance(value, str) for _, value in self.scores)


def split_scores(scores: dict[str, ScoreValue]) -> tuple[tuple[Any, ...], list[float]]:
    """Split scores into the part that a shape holds and the numbers that the row holds."""
    shared: list[tuple[str, Any]] = []
    numbers: list[float] = []
    for name, value in scores.items():
        if type(value) is float or (type(value) is int and abs(value) <= _EXACT):
            shared.append((name, type(value).__name__))
            numbers.append(value)
        else:
            shared.append((name, value))
    return tuple(shared), numbers


def answer_number(answer: str) -> float:
    """Return a hash of an answer that fits in a column of numbers. A vote needs no more."""
    return int.from_bytes(blake2b(answer.encode(), digest_size=6).digest(), "big")


class LabelledRow(NamedTuple):
    """A row with its labels applied. The table's columns hold only what the scorers gave."""

    key_number: int
    code: int
    numbers: list[float]
    labels: tuple[Any, ...]  # the `Label` of each labelled score


class ResultTable:
    """The columns. Zeros in them describe a key that has no records, whose rows are pending."""

    def __init__(self, rules_hash: str = "") -> None:
        self.width: int | None = None  # how many rows each key has, set by `Resolver`
        self.rules_hash = rules_hash  # Rows that were computed by other rules are of no use.
        self.file_records = 0  # how many `file` records the rows have been checked against
        self.shapes = [Shape("pending")]
        self._codes = {shape: code for code, shape in enumerate(self.shapes)}
        # By row:
        self.codes = array("I")  # the number of its shape
        self.positions = bytearray()  # the position of its output or error
        self.numbers: list[array[float]] = []  # its first numeric score, its second, and so on
        # By the number that the directory gives a key:
        self.spans = array("Q")  # its first row in the upper half, and its row count in the lower
        self.filled_at = array("I")  # its newest link in the directory when its rows were computed
        self.example_hashes = array("Q")  # a hash of the example that its rows were computed for
        self.places = array("i")  # its place in the dataset, or -1
        # The layout of the dataset that has the hash `dataset_hash`. A new layout has new arrays.
        self.dataset_hash = ""
        self.keys = array("I")  # by place, the key's number
        self.order = array("I")  # the rows of all examples, in order
        # The number of each key whose rows have been written since the table was made or loaded.
        self.changes = array("I")
        # By key, the rows as labels make them, and what they were computed from. Never saved.
        self.labelled: dict[Any, tuple[Any, dict[int, LabelledRow]]] = {}

    def code_of(self, shape: Shape) -> int:
        if shape not in self._codes:
            self.shapes.append(shape)
            self._codes[shape] = len(self.shapes) - 1
        return self._codes[shape]

    def restore_shapes(self, shapes: list[Shape]) -> None:
        self.shapes, self._codes = shapes, {shape: code for code, shape in enumerate(shapes)}

    def grow(self, keys: int) -> None:
        """Make room in the columns for this many keys."""
        for column in (self.spans, self.filled_at, self.example_hashes):
            _pad(column, keys)

    def rows_of(self, number: int) -> range:
        span = self.spans[number]
        return range(span >> 32, (span >> 32) + (span & 0xFFFFFFFF))

    def allocate(self, numbers: Sequence[int], count: int) -> None:
        """Give each of these keys `count` new pending rows, in place of any that it had."""
        spans, span = self.spans, len(self.codes) << 32 | count
        self.changes.extend(numbers)
        _pad(self.codes, len(self.codes) + len(numbers) * count)
        self.positions += bytes(len(self.codes) * POSITION_BYTES - len(self.positions))
        for number in numbers:
            spans[number] = span
            span += count << 32

    def put(self, row: int, code: int, position: int, numbers: Sequence[float]) -> None:
        self.codes[row] = code
        start = row * POSITION_BYTES
        self.positions[start : start + POSITION_BYTES] = position.to_bytes(POSITION_BYTES, "little")
        if numbers:
            self.numbers += [array("d") for _ in range(len(numbers) - len(self.numbers))]
            for column, number in zip(self.numbers, numbers, strict=False):
                if len(column) <= row:
                    _pad(column, min(row + 1024, len(self.codes)))
                column[row] = number


def _pad(column: "array[Any]", size: int) -> None:
    column.frombytes(bytes(column.itemsize * max(size - len(column), 0)))


class Group(NamedTuple):
    """The rows of a selection that have one shape."""

    shape: Shape
    rows: Sequence[int]


class Cursor(NamedTuple):
    """A moment in a table's history. It is meaningful only to the reader that gave it."""

    table: ResultTable
    changes: int  # the length of `table.changes`
    stored: Sequence[int]  # the table's number for each row of the selection
    labelled: dict[int, LabelledRow]


class Rows:
    """A selection of a table's rows. Its methods number them from 0, in the selection's order."""

    def __init__(
        self,
        table: ResultTable,
        stored: Sequence[int],
        labelled: dict[int, LabelledRow] | None = None,
    ) -> None:
        """`labelled` has the rows that labels change, by the table's number for them."""
        self.shapes = table.shapes
        self._table = table
        self._stored = stored  # the table's number for each row
        self._labelled = labelled or {}
        self.cursor = Cursor(table, len(table.changes), stored, self._labelled)

    def __len__(self) -> int:
        return len(self._stored)

    def part(self, rows: Iterable[int]) -> "Rows":
        """Return the selection of some of these rows."""
        return Rows(self._table, list(map(self._stored.__getitem__, rows)), self._labelled)

    def changed_since(self, cursor: Cursor) -> list[int]:
        """Return the rows that may differ from those of the selection that gave the cursor.

        A row is listed if its key has had new records, if its labels have changed, or if it belongs
        to another slot than before. After a change of settings or a rerun, every row is listed.
        """
        table, before = self._table, cursor.stored
        if cursor.table is not table:
            return list(range(len(self)))
        old, new = cursor.labelled, self._labelled
        keys = {*table.changes[cursor.changes :]}
        relabelled = [one for n, one in (old | new).items() if old.get(n) != new.get(n)]
        keys.update(one.key_number for one in relabelled)
        if before is self._stored is table.order and (width := table.width):
            places = sorted(table.places[key] for key in keys if key < len(table.places))
            return [p * width + repeat for p in places if p >= 0 for repeat in range(width)]
        written = set(chain.from_iterable(map(table.rows_of, keys)))
        return [
            row
            for row, stored in enumerate(self._stored)
            if stored in written or row >= len(before) or before[row] != stored
        ]

    def codes_of(self, rows: range) -> list[int]:
        """Return the index into `shapes` of each of these rows."""
        return list(self._codes(self._stored[rows.start : rows.stop]))

    def _codes(self, stored: Sequence[int]) -> Iterator[int]:
        codes = map(self._table.codes.__getitem__, stored)
        return map(self._labelled_codes.get, stored, codes) if self._labelled else codes

    @cached_property
    def _labelled_codes(self) -> dict[int, int]:
        return {stored: row.code for stored, row in self._labelled.items()}

    def _numbers(self, group: Group, column: int) -> Iterator[float]:
        stored = map(self._stored.__getitem__, group.rows)
        if group.shape.labelled:
            return (self._labelled[one].numbers[column] for one in stored)
        return map(self._table.numbers[column].__getitem__, stored)

    def labels(self) -> list[Any]:
        """Return the `Label`s of these rows, in the order of the rows."""
        if not self._labelled:
            return []
        if self._stored is self._table.order:
            rows = sorted(self._labelled.items(), key=self._place)
            return [label for _, row in rows for label in row.labels]
        found = filter(None, map(self._labelled.get, self._stored))
        return [label for row in found for label in row.labels]

    def _place(self, item: tuple[int, LabelledRow]) -> tuple[int, int]:
        return self._table.places[item[1].key_number], item[0]

    def labels_of(self, row: int) -> tuple[Any, ...]:
        """Return the `Label`s of one row."""
        found = self._labelled.get(self._stored[row])
        return found.labels if found else ()

    def positions_of(self, rows: Iterable[int]) -> list[int]:
        data, size, from_bytes = self._table.positions, POSITION_BYTES, int.from_bytes
        stored = map(self._stored.__getitem__, rows)
        return [from_bytes(data[row * size : (row + 1) * size], "little") for row in stored]

    @cached_property
    def groups(self) -> list[Group]:
        """The rows grouped by shape, in the order of each shape's first row."""
        found = [array("I") for _ in self.shapes]
        for row, code in enumerate(self._codes(self._stored)):
            found[code].append(row)
        groups = (Group(*pair) for pair in zip(self.shapes, found, strict=False) if pair[1])
        return sorted(groups, key=lambda group: group.rows[0])

    def count(self, flag: str) -> int:
        """Return how many rows have a shape in which this attribute is true."""
        return sum(len(rows) for shape, rows in self.groups if getattr(shape, flag))

    def count_by_scorer(self, member: str) -> dict[str, int]:
        """Return how many rows name each scorer in a member of the shape, such as `no_answers`."""
        found: Counter[str] = Counter()
        for shape, rows in self.groups:
            found.update(dict.fromkeys(getattr(shape, member), len(rows)))
        return dict(found)

    def flagged_by(self, scorer: str, member: str) -> list[int]:
        """Return the rows that name a scorer in a member of the shape."""
        return sorted(chain(*(rows for s, rows in self.groups if scorer in getattr(s, member))))

    def with_status(self, status: str) -> Iterator[int]:
        """Yield the rows that have a status, group by group and so in no particular order."""
        return chain(*(rows for shape, rows in self.groups if shape.status == status))

    def with_errors(self) -> list[int]:
        """Return the rows whose task failed, followed by the rows where a scorer failed."""
        unscored = chain(*(rows for shape, rows in self.groups if shape.score_errors))
        return sorted(self.with_status("failed")) + sorted(unscored)

    def to_try_again(self) -> Iterator[int]:
        """Yield the rows whose task or scorer failed or met an outage. Giving up is no failure."""
        for shape, rows in self.groups:
            has_failed = shape.status == "failed" and not shape.gave_up
            if has_failed or shape.score_errors or shape.has_outage:
                yield from rows

    def scores(self, group: Group) -> Iterator[tuple[str, list[Any]]]:
        """Yield each score's name and values. A single value applies to all rows of the group."""
        columns = count()
        for name, value in group.shape.scores:
            if isinstance(value, str):
                numbers = self._numbers(group, next(columns))
                yield name, list(numbers if value == "float" else map(int, numbers))
            else:
                yield name, [value]

    def answers(self, group: Group, scorer: str) -> Iterator[float]:
        """Yield the `answer_number` of each row. The scorer must be among the group's `voters`."""
        before = sum(isinstance(value, str) for _, value in group.shape.scores)
        return self._numbers(group, before + group.shape.voters.index(scorer))

    def scores_of(self, row: int) -> dict[str, ScoreValue]:
        stored = self._stored[row]
        if labelled := self._labelled.get(stored):
            code, numbers = labelled.code, iter(labelled.numbers)
        else:
            code, numbers = self._table.codes[stored], (c[stored] for c in self._table.numbers)
        return {
            name: _NUMBER_TYPES[value](next(numbers)) if isinstance(value, str) else value
            for name, value in self.shapes[code].scores
        }
