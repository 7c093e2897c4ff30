"""Reads rows from JSON Lines and from the usual shapes of JSON, whatever the file is called."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from evalckpt.errors import BadInput

Rows = tuple[list[Any], list[int] | None]

_SPACE = re.compile(r"[\s\ufeff]*")
_BETWEEN = re.compile(r"[\s\ufeff,]*")


def _without_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if fields.setdefault(name, value) is not value:
            raise ValueError(f"the field {name!r:.60} stands twice in one object")
    return fields


_decoder = json.JSONDecoder(object_pairs_hook=_without_duplicate_keys)


def read_lines(text: str, loads: Callable[[Any], Any]) -> Iterator[tuple[int, Any]]:
    """Return the number and the value of each line that is not blank.

    A bad line raises `jsonlines.InvalidLineError`. `loads` is required because jsonlines would
    otherwise use orjson where that is installed, which refuses NaN and rounds large integers.
    """
    import jsonlines

    # Not splitlines: a JSON string may hold U+2028.
    lines = text.split("\n")
    numbers = (number for number, line in enumerate(lines, 1) if line.strip())
    values = jsonlines.Reader(lines, loads=loads).iter(allow_none=True, skip_empty=True)
    return zip(numbers, values, strict=True)


def _skip(space: re.Pattern[str], text: str, position: int) -> int:
    match = space.match(text, position)
    return match.end() if match else position


def _values(text: str, label: str, position: int, stop: int) -> tuple[list[Any], list[int]]:
    """Return the JSON values between two positions, and the line on which each value begins."""
    values, lines, line, counted = [], [], 1, 0
    while (position := _skip(_BETWEEN, text, position)) < stop:
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = _decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise _syntax_error(text, label, error, position, line) from None
        values.append(value)
        lines.append(line)
    return values, lines


def _syntax_error(text: str, label: str, error: Exception, start: int, line: int) -> BadInput:
    reason = "it is nested too deep" if isinstance(error, RecursionError) else str(error)
    if isinstance(error, json.JSONDecodeError):
        reason = error.msg.removesuffix(" at").removesuffix(" starting")
        # The parser notices a row that is cut short only on the next line.
        is_one_line = text.count("\n", start, _end_of_text(text, error.pos)) == 0
        line = line if is_one_line else error.lineno
    return BadInput(f"{label}, line {line} is not valid JSON ({reason}). Mend or remove the row.")


def _end_of_text(text: str, position: int) -> int:
    return len(text[:position].rstrip())


def unwrapped(document: dict[str, Any], label: str) -> list[Any]:
    """Return the rows of a file that is a single JSON object."""
    values = list(document.values())
    if {"columns", "data"} <= document.keys() <= {"columns", "data", "index"}:  # pandas' "split"
        try:
            return [dict(zip(document["columns"], row, strict=True)) for row in document["data"]]
        except (TypeError, ValueError):
            raise BadInput(f"{label} has rows that do not fit its columns.") from None
    tables = [n for n, v in document.items() if type(v) is list and v and type(v[0]) is dict]
    if len(tables) > 1:
        raise BadInput(f"{label} holds several lists of rows: {tables}. Save one as its own file.")
    if tables:
        return list(document[tables[0]])
    if values and all(type(v) is list and len(v) == len(values[0]) for v in values):
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if values and all(type(value) is dict for value in values):
        numbers = list(values[0])  # pandas' default: a column maps row numbers to cells.
        if all(n.isdigit() for n in numbers) and all(list(v) == numbers for v in values):
            return [{name: cells[n] for name, cells in document.items()} for n in numbers]
        return [row if "id" in row else {"id": name, **row} for name, row in document.items()]
    return [document]


def parse(text: str, label: str, suffix: str, is_row: Callable[[Any], bool]) -> Rows:
    """Return the rows, and their line numbers if the layout has a place for each row.

    A file of one object is a table, unless `is_row` says that the object is a row itself.
    """
    if "\n" not in text:
        text = text.replace("\r", "\n")
    try:
        numbered = list(read_lines(text, _decoder.decode))
        values, lines = [value for _, value in numbered], [number for number, _ in numbered]
    except (ValueError, RecursionError):  # It may be indented JSON, or have commas between rows.
        values, lines = _values(text, label, 0, len(text))
    if len(values) != 1:
        return values, lines
    if type(values[0]) is list:
        return _values(text, label, _skip(_SPACE, text, 0) + 1, text.rindex("]"))
    if type(values[0]) is dict and suffix not in ("jsonl", "ndjson") and not is_row(values[0]):
        return unwrapped(values[0], label), None
    return values, lines
