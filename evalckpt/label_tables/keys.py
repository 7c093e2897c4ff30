"""Finds the result that a row of a table names by its key and repeat."""

import re
from collections import Counter, defaultdict
from functools import cached_property
from typing import Any

import msgspec

from evalckpt.analysis.export import without_guard
from evalckpt.analysis.exported import spellings
from evalckpt.analysis.plain import to_text
from evalckpt.analysis.run import Run, view_of
from evalckpt.datasets import DataFile
from evalckpt.datasets.cells import is_gap
from evalckpt.errors import BadInput
from evalckpt.formats.spreadsheets import as_decimal
from evalckpt.label_tables.columns import LabelColumns
from evalckpt.label_tables.values import is_blank
from evalckpt.records.schema import Key
from evalckpt.store.labels import default_repeat
from evalckpt.store.read.result import Result

_WHOLE_NUMBER = re.compile(r"\+?(-?\d{1,76})(?:[.,]0*)?", re.ASCII)


class _Keys:
    """Finds the example that a cell names, though a spreadsheet turns "007" into 7 or 7.0."""

    def __init__(self, run: Run, has_types: bool) -> None:
        self._run, self._view, self._has_types = run, view_of(run), has_types

    @cached_property
    def _by_spelling(self) -> dict[str, list[Key]]:
        found = defaultdict(list)
        for key in self._run:
            for spelling in spellings(key):
                found[spelling].append(key)
        return found

    def exactly(self, cell: Any) -> Key | None:
        """Return the key that an export would have written as this cell."""
        text = cell if isinstance(cell, str) else to_text(cell)
        guesses: list[Key] = [without_guard(text), text]
        if (number := _WHOLE_NUMBER.fullmatch(text)) and str(int(number[1])) == text:
            # Where keys are of both types, a CSV export quotes the texts.
            is_text = self._has_types and isinstance(cell, str)
            guesses.insert(len(guesses) if is_text else 0, int(text))
        if re.fullmatch(r'"([^"\\\x00-\x1f]|\\["\\])*"', text):
            guesses.append(msgspec.json.decode(text))
        return next((key for key in guesses if self._view.entries_of(key)), None)

    def loosely(self, cell: Any) -> list[Key]:
        """Return every key that may have become this cell."""
        text = to_text(cell).strip()
        forms = [text, text.removeprefix("'")]
        if number := _WHOLE_NUMBER.fullmatch(text):
            forms.append(str(int(number[1])))
        elif as_decimal(text) is not None:
            forms.append(text.replace(",", "."))
        return next(filter(None, map(self._by_spelling.get, forms)), [])


class ResultFinder:
    def __init__(self, file: DataFile, run: Run, columns: LabelColumns) -> None:
        self._run, self._columns, self._view = run, columns, view_of(run)
        has_types = not all(isinstance(cell, str) for row in file.rows for cell in row.values())
        self._keys = _Keys(run, has_types)
        self._uses = Counter(map(self._slot_cells, file.rows))

    def _key(self, row: dict[Any, Any]) -> Key:
        cell = row.get(self._columns.key)
        if (key := self._keys.exactly(cell)) is None and (is_gap(cell) or not str(cell).strip()):
            raise BadInput("has no key. Give it one, or remove the row.")
        # A key that appears twice may be two keys, such as 7 and 007, that have become alike.
        if key is not None and self._uses[self._slot_cells(row)] == 1:
            return key
        found = self._keys.loosely(cell)
        if found[1:]:
            raise BadInput(
                f"has the key {cell!r:.80}, which could be any of {found!r:.200}. A spreadsheet "
                "may have changed the keys. Import that column as text."
            )
        if key is None and not found:
            raise BadInput(
                f"has the key {cell!r:.80}, but {self._run.path} has no such example. Its first "
                f"key is {next(self._view.keys(), None)!r:.80}. Correct or remove the row."
            )
        return found[0] if key is None else key

    def _slot_cells(self, row: dict[Any, Any]) -> str:
        return repr([row.get(self._columns.key), row.get(self._columns.repeat)])

    def result(self, row: dict[Any, Any]) -> Result:
        key, cell = self._key(row), row.get(self._columns.repeat)
        entries = self._view.entries_of(key)
        if is_blank(cell):
            if entries[1:] and self._uses[self._slot_cells(row)] > 1:
                raise BadInput(
                    f"is one of several rows for the example {key!r:.80}. Say which output each "
                    "is for in a column named repeat, counting from 0."
                )
            cell = default_repeat(entries)
        if (repeat := as_decimal(str(cell))) not in range(len(entries)):
            raise BadInput(
                f"has the repeat {cell!r:.60}, but those of the example {key!r:.80} go from 0 to "
                f"{len(entries) - 1}. Correct or remove the row."
            )
        return self._view.result(entries[int(repeat or 0)])
