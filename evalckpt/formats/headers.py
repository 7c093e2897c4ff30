"""Tells whether a table's first row names its columns, or is an example like the other rows."""

import re
from collections.abc import Sequence
from itertools import pairwise
from statistics import median

_NUMBER = re.compile(r"[-+$]?\d[\d,. ]*%?")
_SENTENCE_WORDS, _SENTENCE_CHARACTERS = 6, 40
_USUAL_NAME = re.compile(
    r"(?!(the|an?) )(.{0,20}[ _-])?"
    r"(id|key|question|answer|prompt|input|output|target|label|text)s?",
    re.IGNORECASE,
)
_SENTENCE_ENDS = tuple(".?!\u3002\uff1f\uff01")


def _is_a_series(cells: Sequence[str]) -> bool:
    """Tell whether the cells are numbers that name columns: pandas' 0, 1, 2, or years."""
    numbers = [int(cell) for cell in cells if cell.isascii() and cell.isdigit() and len(cell) < 5]
    is_counted = numbers[:1] == [0] and numbers == list(range(len(list(filter(None, cells)))))
    are_years = len(numbers) > 1 and all(1800 < a < b < 2200 for a, b in pairwise(numbers))
    return is_counted or are_years


def _is_long(cell: str) -> bool:
    return len(cell.split()) >= _SENTENCE_WORDS or len(cell) >= _SENTENCE_CHARACTERS


def _is_letter(cell: str) -> bool:
    return len(cell) == 1 and cell.isupper()


def _is_as_long(cell: str, column: Sequence[str]) -> bool:
    return bool(column) and _is_long(cell) and median(map(len, column)) >= len(cell) / 3


def _are_sentences(column: Sequence[str]) -> bool:
    return len(column) > 1 and all(cell.endswith(_SENTENCE_ENDS) for cell in column)


def _is_like(cell: str, column: Sequence[str]) -> bool:
    """Tell whether a cell has the form of the data below it, and not only its length."""
    if _NUMBER.fullmatch(cell):
        return sum(bool(_NUMBER.fullmatch(other)) for other in column) >= len(column) / 2
    if not column:
        return False
    if _is_letter(cell):
        return all(map(_is_letter, column))
    is_question = cell.endswith(("?", "\uff1f")) and all(c[-1] == cell[-1] for c in column)
    is_label = column.count(cell) > 0 and len(set(column)) <= max(len(column) / 3, 2)
    return is_question or is_label or (cell.endswith(_SENTENCE_ENDS) and _is_as_long(cell, column))


def _is_unlike(cell: str, column: Sequence[str]) -> bool:
    """Tell whether a cell is a word or two above a column of numbers, letters or sentences."""
    forms = (_NUMBER.fullmatch, _is_letter, _is_long, lambda text: text.endswith(_SENTENCE_ENDS))
    is_name = bool(column) and len(cell.split()) < 4 and cell[0].isalpha()
    return is_name and any(not form(cell) and all(map(form, column)) for form in forms)


def example_like(first: Sequence[str], others: Sequence[Sequence[str]]) -> str | None:
    """Return a cell of the first row that looks like the data in its column, if there is one.

    Cells that look like column names are evidence of a header, and can outweigh one long name.
    """
    first = [cell.strip() for cell in first]
    rows = [row for row in ([cell.strip() for cell in row] for row in others) if row != first]
    is_series = _is_a_series(first)
    alike, long, names, unlike = [], [], 0, 0
    for number, cell in enumerate(first):
        column = [row[number] for row in rows if row[number : number + 1] and row[number]]
        if not cell or (is_series and cell.isdigit()):
            continue
        if _is_like(cell, column):
            alike.append(cell)
        elif _is_as_long(cell, column) and not _are_sentences(column):
            long.append(cell)
        elif _USUAL_NAME.fullmatch(cell):
            names += 1
        else:
            unlike += _is_unlike(cell, column)
    if len(alike) > names:
        return alike[0]
    return long[0] if long and not names + unlike else None
