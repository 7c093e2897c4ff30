"""Turning results into named columns, decoding only the values that are asked for."""

import datetime as dt
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

from evalckpt.analysis.plain import members
from evalckpt.errors import BadInput
from evalckpt.extras import require
from evalckpt.store.read.bulk import LABEL_MEMBERS, Values, Wanted
from evalckpt.text import encodable, warn

Kinds = dict[str, set[type]]  # the types that each column holds
Reader = Callable[[Wanted], Iterator[list[Values]]]

_SINGLE = ("key", "repeat", "status", "error", "seconds", "started", "steps")
_FAMILIES = ("score", *LABEL_MEMBERS, "score_error", "explanation", "usage", "score_steps")
_VALUES = ("input", "output", "metadata")
_DEFAULT = [*"key repeat status input output score".split(), *LABEL_MEMBERS]
_DEFAULT += "error score_error seconds usage".split()
_NO_FIELDS = {str, int, float, bool, list, type(None)}
_NOTHING: dict[Any, Any] = {}
_BARE: Any = None  # stands for a field's name where a value has no fields


class Huge:
    """Stands for the type of an integer that does not fit in 64 bits."""


class Slice(NamedTuple):
    """Some consecutive rows of a table, by column."""

    size: int
    columns: dict[str, list[Any]]
    odd: list[int]  # the rows whose values may not be strict JSON

    def column(self, name: str) -> list[Any]:
        return self.columns.get(name) or [None] * self.size


def _native(value: Any) -> Any:
    """Convert a numpy number to a Python number, so that its column is numeric."""
    is_numpy = type(value).__module__ == "numpy"
    return value.item() if is_numpy and not value.shape and value.dtype.kind in "biuf" else value


def _single(name: str, rows: list[Values]) -> list[Any]:
    if name == "seconds":
        return [None if row.started is None else row.seconds for row in rows]
    values = list(map(attrgetter(name), rows))
    if name == "started":
        return [v if v is None else dt.datetime.fromtimestamp(v, dt.timezone.utc) for v in values]
    return values


def _spread(group: str, chosen: set[str] | None, rows: list[Values]) -> dict[str, list[Any]]:
    """Return a column for each field of the values, and one for values that have no fields."""
    values = list(map(attrgetter(group), rows))
    spreads: list[Mapping[Any, Any]]
    if group in LABEL_MEMBERS and not any(values):
        return {}
    if group in (*_FAMILIES, "config"):
        spreads = [value or _NOTHING for value in values]
    elif set(map(type, values)) <= _NO_FIELDS:
        return {group: values} if chosen is None and values.count(None) < len(values) else {}
    else:
        spreads = [
            value
            if row.is_json and value and type(value) is dict
            else members(value) or (_NOTHING if value is None else {_BARE: value})
            for row, value in zip(rows, values, strict=True)
        ]
    return {
        group if name is _BARE else f"{group}.{encodable(name)}": [s.get(name) for s in spreads]
        for name in dict.fromkeys(chain.from_iterable(spreads))
        if chosen is None or name in chosen
    }


def is_group(name: str) -> bool:
    """Whether a table of results may have a column of this name, or columns `<name>.<member>`."""
    return name in ("run", "config", *_SINGLE, *_VALUES, *_FAMILIES)


class Columns:
    """A choice of columns, in which a group such as `input` stands for every `input.<field>`.

    A table that `has_runs` holds many runs. It always has the column `run`, and may have `config`.
    """

    def __init__(self, names: Sequence[str] | None, has_runs: bool = False) -> None:
        self._names = _DEFAULT if names is None else [names] if isinstance(names, str) else names
        self._single, groups = list(_SINGLE), [*_VALUES, *_FAMILIES]
        if has_runs:
            self._single, groups = ["run", *_SINGLE], ["config", *groups]
            labels = ["run", "config"] if names is None else [] if "run" in self._names else ["run"]
            self._names = [*labels, *self._names]
        self.wanted: dict[str, set[str] | None] = {}
        for name in self._names:
            group, dot, member = str(name).partition(".")
            if group not in groups and name not in self._single:
                raise BadInput(
                    f"There is no column {name!r:.60}. There are {', '.join(self._single)}, and "
                    f"<group> or <group>.<name> for {', '.join(groups)}."
                )
            chosen = self.wanted.setdefault(group, set())
            self.wanted[group] = chosen | {member} if dot and chosen is not None else None

    def slice(self, rows: list[Values]) -> Slice:
        odd = [number for number, row in enumerate(rows) if not row.is_json]
        for row in (rows[number] for number in odd if rows[number].damage):
            if "status" not in self.wanted:
                raise row.damage
            row.status, row.error = "damaged", f"Damaged: {row.damage}"
        columns: dict[str, list[Any]] = {}
        for group, chosen in self.wanted.items():
            columns |= (
                {group: _single(group, rows)}
                if group in self._single
                else _spread(group, chosen, rows)
            )
        for column in columns.values():
            for number in odd:
                column[number] = _native(column[number])
        return Slice(len(rows), columns, odd)

    def slices(self, read: Reader) -> Iterator[Slice]:
        return map(self.slice, read(self.wanted))

    def arrange(self, seen: Kinds, warns: bool = True) -> Kinds:
        """Return the table's columns in order, given all the columns that its slices have."""
        ordered: Kinds = {}
        for name in self._names:
            found = [column for column in seen if column == name or column.startswith(f"{name}.")]
            if not found and name not in (*_FAMILIES, "metadata", "config"):
                found = [name]
                if "." in name and warns:
                    warn(f"No result has {name!r}, so that column is empty.")
            ordered.update((column, set(seen.get(column, ()))) for column in found)
        return ordered


def survey(seen: Kinds, slices: Iterable[Slice]) -> Kinds:
    """Add the slices' columns to `seen`, each with the types of its values."""
    for one in slices:
        for name, values in one.columns.items():
            kinds = set(map(type, values)) - {type(None)}
            if int in kinds:
                kinds.remove(int)
                kinds |= {Huge if abs(v) >> 63 else int for v in values if type(v) is int}
            seen.setdefault(name, set()).update(kinds)
    return seen


def to_frame(read: Reader, columns: Columns) -> Any:
    pandas = require("pandas", "to_pandas()")
    slices, series = list(columns.slices(read)), {}
    for name, kinds in columns.arrange(survey({}, slices)).items():
        values = list(chain.from_iterable(one.column(name) for one in slices))
        odd = (one.columns[name][row] for one in slices if name in one.columns for row in one.odd)
        series[name] = pandas.Series(values, dtype=_dtype(name, kinds, values, odd))
    return pandas.DataFrame(series)


def is_float_column(name: str, kinds: set[type]) -> bool:
    is_score = name.startswith(("score.", "raw_score.", "label."))
    return name == "seconds" or is_score or kinds in ({float}, {int, float})


def _dtype(name: str, kinds: set[type], values: list[Any], odd: Iterable[Any]) -> str | None:
    if name == "status":
        return "category"
    if name == "started":
        return "datetime64[us, UTC]"
    if kinds in ({bool}, {int}):
        full, gappy = ("bool", "boolean") if bool in kinds else ("int64", "Int64")
        return gappy if None in values else full
    if is_float_column(name, kinds):
        return "float64"
    if kinds and all(issubclass(kind, dt.datetime | dt.timedelta) for kind in kinds):
        return None  # pandas finds the unit and the zone, or keeps objects where they differ.
    # pandas prefers Arrow's strings, which cannot hold a lone surrogate.
    if kinds == {str} and all(v is None or encodable(v) == v for v in odd):
        return None
    return "object"


def columns_meant_by(field: str) -> list[str]:
    """Return the columns that a bare field name may mean, the likeliest first."""
    names = [f"input.{field}"]
    if field == "steps":  # The column is a list, which cannot be grouped by.
        return [*names, f"metadata.{field}"]
    if field in (*_SINGLE, "input", "output") or field.split(".")[0] in (*_FAMILIES, *_VALUES):
        names.append(field)
    return [*names, f"metadata.{field}"]
