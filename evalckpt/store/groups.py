"""Collecting the fields of a dataset that have few distinct values, such as a subject.

They are recorded with the dataset, so that examples which have not run can be grouped by them.
"""

import math
from collections.abc import Mapping
from operator import methodcaller
from typing import Any

from evalckpt.records import objects
from evalckpt.records.example_credentials import is_credential
from evalckpt.text import encodable

_MOST_VALUES = 500
_LONGEST_VALUE = 100
_MOST_FIELDS = 16


def _is_label(value: Any) -> bool:
    if type(value) is str:
        return len(value) <= _LONGEST_VALUE and encodable(value) == value
    is_number = type(value) in (int, float) and abs(value) < 1 << 63 and math.isfinite(value)
    return is_number or value is None or type(value) is bool


def _fields_of(row: Any) -> Mapping[Any, Any]:
    family = objects.family_of(type(row))
    row = objects.fields_of(row, str(family)) if family not in (None, "enum") else row
    return row if isinstance(row, Mapping) else {}


def _extend(column: list[Any], seen: dict[Any, Any], values: list[Any]) -> bool:
    """Add values to a column. Return false if a value is not a label, or too many differ."""
    is_text = set(map(type, values)) == {str}
    for value in dict.fromkeys(values) if is_text else values:
        if type(value) is not str or value not in seen:
            if not _is_label(value) or len(seen) >= _MOST_VALUES:
                return False
            seen[value] = value
    column += map(seen.__getitem__, values) if is_text else values  # Equal strings share memory.
    return True


class Groups:
    """Collects fields from rows in turn, and drops a field once it has too many distinct values."""

    def __init__(self) -> None:
        self.is_open = True  # whether any field is left
        self._columns: dict[str, list[Any]] | None = None
        self._seen: dict[str, dict[Any, Any]] = {}

    def add(self, rows: list[Any]) -> None:
        if set(map(type, rows)) != {dict}:
            rows = [row if type(row) is dict else _fields_of(row) for row in rows]
        if self._columns is None:
            self._columns = {name: [] for name in rows[0] if type(name) is str and _is_label(name)}
            self._seen = {name: {} for name in self._columns}
        for name, column in list(self._columns.items()):
            if not _extend(column, self._seen[name], list(map(methodcaller("get", name), rows))):
                del self._columns[name]
        self.is_open = bool(self._columns)

    def columns(self) -> dict[str, list[Any]]:
        """Return the values of the fields that have the fewest distinct values."""
        found = [
            (len(self._seen[name]), name, column) for name, column in (self._columns or {}).items()
        ]
        return {
            name: column
            for kinds, name, column in sorted(found)[:_MOST_FIELDS]
            if kinds < len(column) and not any(is_credential(name, v) for v in self._seen[name])
        }
