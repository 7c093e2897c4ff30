"""Groups a run's results by a field, for the `by` and `cluster` of a summary."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from evalckpt.analysis import table
from evalckpt.analysis.plain import to_text
from evalckpt.errors import BadInput
from evalckpt.records.schema import Key, ResultEntry
from evalckpt.store.read.bulk import Values, Wanted, values_of
from evalckpt.store.read.result import Result
from evalckpt.store.read.view import View

# A field of the input, a column, or a function of a result.
Field = str | Callable[[Result], Hashable]


@dataclass(frozen=True)
class Grouping:
    """Some rows of a run, with the means to read their fields."""

    view: View
    entries: list[ResultEntry]
    read: Callable[[Wanted], Iterator[list[Values]]]
    has_outputs: bool  # Until a run has outputs, a field that no row has may still appear.

    def groups(self, by: Field) -> dict[Any, list[ResultEntry]]:
        """Return the rows that have each value of the field."""
        if callable(by):
            return self._grouped(map(by, map(self.view.result, self.entries)))
        for column in table.columns_meant_by(str(by)):
            groups = self._grouped(self._column(column))
            if set(groups) != {None}:
                return groups
        if not self.has_outputs:
            return groups
        columns = table.Columns(["input", "output", "metadata"])
        first = next(self.view.result(entry) for entry in self.entries if entry.position)
        names = ", ".join(columns.slice([values_of(first, columns.wanted)]).columns)
        raise BadInput(f"No result has a field {by!r:.60}. The first one has: {names}.")

    def clusters(self, by: Field) -> dict[Key, int]:
        """Number each example's cluster. An example with no value forms its own cluster."""
        groups = self.groups(by)
        alone = {entry.key: -1 - n for n, entry in enumerate(groups.pop(None, ()))}
        return alone | {entry.key: n for n, rows in enumerate(groups.values()) for entry in rows}

    def _column(self, name: str) -> Iterator[Any]:
        slices = table.Columns([name]).slices(self.read)
        values = (value for one in slices for value in one.column(name))
        for entry, value in zip(self.entries, values, strict=True):
            if value is None and not entry.position and name.startswith("input."):
                value = self.view.recorded_fields(entry).get(name.removeprefix("input."))
            yield value

    def _grouped(self, values: Iterable[Any]) -> dict[Any, list[ResultEntry]]:
        groups = defaultdict(list)
        for entry, value in zip(self.entries, values, strict=True):
            if isinstance(value, float) and value != value:
                value = None  # No two NaNs are equal.
            groups[value if isinstance(value, Hashable) else to_text(value)].append(entry)
        return dict(groups)
