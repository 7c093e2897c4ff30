"""Tells whether a table's first row names its columns, or is an example like the other rows."""

import re
from collections.abc import Sequence
from itertools import pairwise
from statistics import median

_NUMBER = re.compile(r"[-+$]?\d[\d,. ]*%?")
_SENTENCE_WORDS, _SENTENCE_CHARACTERS = 6, 40


def _is_a_series(cells: Sequence[str]) -> bool:
    """Tell whether the cells are numbers that name columns: pandas' 0, 1, 2, or years."""
    numbers = [int(cell) for cell in cells if cell.isascii() and cell.isdigit() and len(cell) < 5]
    is_counted = numbers[:1] == [0] and numbers == list(range(len(list(filter(None, cells)))))
    are_years = len(numbers) > 1 and all(1800 < a < b < 2200 for a, b in pairwise(numbers))
    return is_counted or are_years


def _is_like(cell: str, column: Sequence[str]) -> bool:
    if _NUMBER.fullmatch(cell):
        return sum(bool(_NUMBER.fullmatch(other)) for other in column) >= len(column) / 2
    if not column:
        return False
    if len(cell) == 1 and cell.isupper():  # an option's letter
        return all(len(other) == 1 and other.isupper() for other in column)
    is_long = len(cell.split()) >= _SENTENCE_WORDS or len(cell) >= _SENTENCE_CHARACTERS
    is_question = cell.endswith(("?", "\uff1f")) and all(c[-1] == cell[-1] for c in column)
    is_label = column.count(cell) > 0 and len(set(column)) <= max(len(column) / 3, 2)
    return is_question or is_label or (is_long and median(map(len, column)) >= len(cell) / 3)


def example_like(first: Sequence[str], others: Sequence[Sequence[str]]) -> str | None:
    """Return a cell of the first row that looks like the data in its column, if there is one."""
    first = [cell.strip() for cell in first]
    rows = [row for row in ([cell.strip() for cell in row] for row in others) if row != first]
    is_series = _is_a_series(first)
    for number, cell in enumerate(first):
        column = [row[number] for row in rows if row[number : number + 1] and row[number]]
        if cell and not (is_series and cell.isdigit()) and _is_like(cell, column):
            return cell
    return None
