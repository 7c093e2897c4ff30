"""A run's rows in columns: all that counts and summaries need, in 16 bytes for each row."""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

from msgspec import Struct

from evalckpt.log.files import POSITION_BYTES
from evalckpt.records.schema import ScoreValue

_NUMBERS: dict[Any, Any] = {"int": int, "float": float}
_EXACT = 1 << 53  # A float holds any integer up to this.


class Shape(Struct, frozen=True, omit_defaults=True):
    """What many rows have in common."""

    status: str
    # By name. "int" or "float" stands for the next of the row's own numbers.
    scores: tuple[tuple[str, bool | int | str | None], ...] = ()
    answered: tuple[str, ...] = ()  # the scorers that gave a verdict
    no_answers: tuple[str, ...] = ()
    score_errors: int = 0
    gave_up: bool = False
    cut_off: bool = False
    retried: bool = False
    is_earlier: bool = False  # whether it was made with settings that have changed since
    has_input: bool = False  # whether its own record is the one that holds the example
    is_settled: bool = False  # whether a resume has nothing to do or to check for it

    @property
    def has_numbers(self) -> bool:
        return any(isinstance(value, str) for _, value in self.scores)


class Alike(NamedTuple):
    shape: Shape
    rows: Sequence[int]


def split_scores(scores: dict[str, ScoreValue]) -> tuple[tuple[Any, ...], list[float]]:
    """Scores as a shape has them, and the numbers that it leaves to the row."""
    shared: list[tuple[str, Any]] = []
    numbers: list[float] = []
    for name, value in scores.items():
        if type(value) is float or (type(value) is int and abs(value) <= _EXACT):
            shared.append((name, type(value).__name__))
            numbers.append(value)
        else:
            shared.append((name, value))
    return tuple(shared), numbers


class Sheet:
    def __init__(self, shapes: Iterable[Shape] = ()) -> None:
        self.shapes = list(shapes)
        self.codes = array("I")  # by row, the number of its shape
        self.positions = bytearray()  # by row, that of its output or error
        self.numbers: list[array[float]] = []  # the rows' first numbers, their second, and so on
        # A sheet that is kept from one opening to the next also says what it was made from:
        self.context = ""  # the hash of all that is no record of one example
        self.records = 0  # how many of the directory's records it has taken in
        self.places = array("i")  # by a key's number, its place in the dataset, or -1
        self._codes = {shape: code for code, shape in enumerate(self.shapes)}

    def __len__(self) -> int:
        return len(self.codes)

    def code_of(self, shape: Shape) -> int:
        code = self._codes.setdefault(shape, len(self.shapes))
        if code == len(self.shapes):
            self.shapes.append(shape)
        return code

    def put(self, row: int, code: int, position: int, numbers: Sequence[float]) -> None:
        """Replace a row, or add the next one."""
        data = position.to_bytes(POSITION_BYTES, "little")
        if row == len(self.codes):
            self.codes.append(code)
            self.positions += data
        else:
            self.codes[row] = code
            self.positions[row * POSITION_BYTES : (row + 1) * POSITION_BYTES] = data
        if numbers:
            self.numbers += [array("d") for _ in range(len(numbers) - len(self.numbers))]
            for column, number in zip(self.numbers, numbers, strict=False):
                column.frombytes(bytes(column.itemsize * max(row + 1 - len(column), 0)))
                column[row] = number

    def add_without_records(self, code: int, rows: int) -> None:
        self.codes.fromlist([code] * rows)
        self.positions += bytes(POSITION_BYTES * rows)

    def positions_of(self, rows: Iterable[int]) -> list[int]:
        data, size, from_bytes = self.positions, POSITION_BYTES, int.from_bytes
        return [from_bytes(data[row * size : (row + 1) * size], "little") for row in rows]

    def grouped(self, rows: Iterable[int]) -> list[Alike]:
        """Rising rows by their shape, in the order of each shape's first row."""
        found, codes = [array("I") for _ in self.shapes], self.codes
        for row in rows:
            found[codes[row]].append(row)
        groups = (Alike(*pair) for pair in zip(self.shapes, found, strict=True) if pair[1])
        return sorted(groups, key=lambda group: group.rows[0])

    @cached_property
    def groups(self) -> list[Alike]:
        return self.grouped(range(len(self)))

    def forget_groups(self) -> None:
        vars(self).pop("groups", None)

    def count(self, flag: str) -> int:
        """How many rows have a shape of which this is true."""
        return sum(len(rows) for shape, rows in self.groups if getattr(shape, flag))

    def no_answers(self) -> dict[str, int]:
        """By scorer, how many outputs state no answer that it can read."""
        found: Counter[str] = Counter()
        for shape, rows in self.groups:
            found.update(dict.fromkeys(shape.no_answers, len(rows)))
        return dict(found)

    def with_errors(self) -> list[int]:
        """The rows whose task failed, then those of which a scorer did."""
        failed = chain(*(rows for shape, rows in self.groups if shape.status == "failed"))
        return sorted(failed) + sorted(
            chain(*(r for shape, r in self.groups if shape.score_errors))
        )

    def scores(self, group: Alike) -> Iterator[tuple[str, list[Any]]]:
        """Each score that the rows have, with their values. One value stands for all rows."""
        columns = iter(self.numbers)
        for name, value in group.shape.scores:
            if isinstance(value, str):
                column = next(columns)
                numbers = [column[row] for row in group.rows]
                yield name, numbers if value == "float" else list(map(int, numbers))
            else:
                yield name, [value]

    def scores_of(self, row: int) -> dict[str, ScoreValue]:
        columns = iter(self.numbers)
        return {
            name: _NUMBERS[value](next(columns)[row]) if isinstance(value, str) else value
            for name, value in self.shapes[self.codes[row]].scores
        }
