"""Reads CSV and TSV. It finds the separator and the header, and keeps every cell as text."""

import csv
import io
import re
from collections import Counter
from itertools import pairwise
from typing import Any, NamedTuple

from evalckpt.errors import BadInput
from evalckpt.formats.headers import example_like
from evalckpt.text import count, keyword, warn

_SEPARATORS = ",;\t|"
_HINT = re.compile(r'"?sep=(.)"?[^\S\r\n]*(?=[\r\n])')  # Excel's first line
_SAMPLE_ROWS = 200


class Line(NamedTuple):
    number: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def _split(text: str, separator: str, most: int | None = None, **dialect: Any) -> list[Line]:
    """Return the rows that are not blank. A `csv.Error` gets the line as its second argument."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, **dialect)
    lines, number = [], 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                lines.append(Line(number, cells))
                if len(lines) == most:
                    break
            number = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(str(error), number) from None
    return lines


def _header_at(lines: list[Line]) -> int:
    """Return the index of the first row that names the columns. Any rows above it are a title."""
    usual = Counter(line.filled for line in lines[1:_SAMPLE_ROWS]).most_common(1)
    blank_below = [b.number > a.number + 1 for a, b in pairwise(lines[:6])]
    for number, line in enumerate(lines[:-1]):
        # pandas leaves its index, the first column, unnamed.
        named = line.filled + (not line.cells[0].strip())
        is_padded = not all(cell.strip() for cell in line.cells[1:])
        is_narrow = named < usual[0][0] and len(lines) > number + 2
        if named > 1 and not (is_narrow and (is_padded or any(blank_below[number:]))):
            return number
    return 0


def _is_spaced(text: str, separator: str) -> bool:
    """Whether a space follows each separator, as in a file typed by hand."""
    lines = _split(text, separator, _SAMPLE_ROWS)
    rows = [
        [cell[0] == " " for cell in line.cells[1:] if cell] for line in lines[_header_at(lines) :]
    ]
    return bool(rows) and all(rows[0]) and all(any(spaces) for spaces in rows if spaces)


def _fit(text: str, separator: str) -> tuple[float, int]:
    """Score a separator: by the share of rows as wide as the header, then by an early header."""
    try:
        lines = _split(text, separator, _SAMPLE_ROWS, skipinitialspace=True)
    except csv.Error:
        return 0, 0
    start = _header_at(lines)
    width = len(lines[start].cells) if lines else 0
    even = sum(len(line.cells) == width for line in lines[start:])
    if width < 2 or (start and even < 0.8 * (len(lines) - start)):
        return 0, 0
    return even / len(lines), -start


def _fit_to(text: str, separator: str, width: int) -> float:
    """Return the share of rows that a separator splits into `width` cells."""
    try:
        lines = _split(text, separator, _SAMPLE_ROWS, skipinitialspace=True)
    except csv.Error:
        return 0
    return sum(len(line.cells) == width for line in lines) / (len(lines) or 1)


def _lines(text: str, label: str, usual: str, width: int | None) -> list[Line]:
    if hint := _HINT.match(text):
        separator, text = hint[1], text[hint.end() :]
    elif width:
        separator = max(usual + _SEPARATORS, key=lambda candidate: _fit_to(text, candidate, width))
    else:
        separator = max(usual + _SEPARATORS, key=lambda candidate: _fit(text, candidate))
    try:
        return _split(text, separator, strict=True, skipinitialspace=_is_spaced(text, separator))
    except csv.Error as error:
        if separator == "\t" and "\0" not in text:  # Many tools write TSV with no quoting.
            return _split(text, separator, quoting=csv.QUOTE_NONE)
        reason, number = error.args
        raise BadInput(
            f"{label}, line {number} is not valid CSV ({reason}). Close its quotes, and double "
            "each quote inside a cell."
        ) from None


def _names(header: Line, body: list[Line], label: str) -> dict[int, str]:
    names: dict[int, str] = {}
    taken: set[str] = set()
    for column, cell in enumerate(header.cells):
        name = cell.strip()
        if name in taken:
            raise BadInput(f"{label}, line {header.number} has two columns {name!r}. Rename one.")
        if name or any("".join(line.cells[column : column + 1]).strip() for line in body):
            names[column] = name or f"column {column + 1}"
            taken.add(names[column])
    return names


def _find_header(lines: list[Line], label: str) -> tuple[Line, list[Line]]:
    start = _header_at(lines)
    header, body = lines[start], lines[start + 1 :]
    if cell := example_like(header.cells, [line.cells for line in body[:_SAMPLE_ROWS]]):
        names = [f"name{number + 1}" for number in range(min(len(header.cells), 3))]
        raise BadInput(
            f"{label}, line {header.number} looks like an example and not like a header: it has "
            f"{cell!r:.60}. Name the file's {count(len(header.cells), 'column')} with "
            f"{keyword('columns', f'{names}', ','.join(names))}. If that line is the header, give "
            "its own names."
        )
    if start:
        warn(f"{label}: took line {header.number} as the header, and all above it as a title.")
    return header, body


def _with_columns(lines: list[Line], label: str, columns: list[str]) -> tuple[list[Any], list[int]]:
    if [cell.strip().casefold() for cell in lines[0].cells] == [c.casefold() for c in columns]:
        lines = lines[1:]
    for line in lines:
        if len(line.cells) < len(columns) or "".join(line.cells[len(columns) :]).strip():
            raise BadInput(
                f"{label}, line {line.number} has {count(len(line.cells), 'cell')}, but "
                f"{count(len(columns), 'column')} were named. Name each, or mend the row."
            )
    rows = [dict(zip(columns, line.cells, strict=False)) for line in lines]
    return rows, [line.number for line in lines]


def parse(
    text: str, label: str, usual: str, columns: list[str] | None
) -> tuple[list[Any], list[int]]:
    """Return the rows and their line numbers. `usual` is the separator that wins a tie."""
    limit = csv.field_size_limit(max(len(text), csv.field_size_limit()))
    try:
        lines = _lines(text, label, usual, len(columns) if columns else None)
    finally:
        csv.field_size_limit(limit)
    if not lines:
        return [], []
    if columns:
        return _with_columns(lines, label, columns)
    header, body = _find_header(lines, label)
    names = _names(header, body, label)
    width = max(names) + 1
    for line in body:
        if len(line.cells) < width or "".join(line.cells[len(header.cells) :]).strip():
            raise BadInput(
                f"{label}, line {line.number} has {len(line.cells)} cells, but the header on line "
                f"{header.number} has {width}. Add the missing cells, or quote those that hold "
                "the separator."
            )
    rows = [{name: line.cells[column] for column, name in names.items()} for line in body]
    return rows, [line.number for line in body]
