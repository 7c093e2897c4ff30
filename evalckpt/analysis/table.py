"""Results as rows of named columns, decoding only what is asked for."""

import datetime as dt
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from evalckpt.analysis.plain import members
from evalckpt.errors import BadInput, Damaged
from evalckpt.extras import require
from evalckpt.store.read.result import Result, read_fields
from evalckpt.text import encodable, warn

Row = dict[str, Any]
Kinds = dict[str, set[type]]  # the types that each column holds

_SINGLE: dict[str, Callable[[Result], Any]] = {
    "key": lambda result: result.key,
    "repeat": lambda result: result.repeat,
    "status": lambda result: result.status,
    "error": lambda result: result.error and str(result.error),
    "seconds": lambda result: result.seconds,
    "started": lambda result: result.started,
}
_FAMILIES: dict[str, Callable[[Result], Mapping[str, Any]]] = {
    "score": lambda result: result.scores,
    "score_error": lambda result: {name: str(e) for name, e in result.score_errors.items()},
    "explanation": lambda result: result.explanations,
    "usage": lambda result: result.usage,
}
_VALUES = ("input", "output", "metadata")
_DEFAULT = "key repeat status input output score error score_error seconds usage".split()


class Huge:
    """Stands for the type of an integer that no 64-bit column holds exactly."""


def _native(value: Any) -> Any:
    """numpy's numbers as Python's, so that they make columns of numbers."""
    is_numpy = type(value).__module__ == "numpy"
    return value.item() if is_numpy and not value.shape and value.dtype.kind in "biuf" else value


class Columns:
    """A choice of columns. `input` stands for every `input.<field>`, and so on."""

    def __init__(self, names: Sequence[str] | None) -> None:
        self._names = _DEFAULT if names is None else [names] if isinstance(names, str) else names
        self._wanted: dict[str, set[str] | None] = {}
        for name in self._names:
            group, dot, member = str(name).partition(".")
            if group not in (*_FAMILIES, *_VALUES) and name not in _SINGLE:
                raise BadInput(
                    f"There is no column {name!r:.60}. There are {', '.join(_SINGLE)}, and "
                    f"<group> or <group>.<name> for {', '.join((*_VALUES, *_FAMILIES))}."
                )
            chosen = self._wanted.setdefault(group, set())
            self._wanted[group] = chosen | {member} if dot and chosen is not None else None

    def row(self, result: Result) -> Row:
        row: Row = {}
        damage = None
        for group, chosen in self._wanted.items():
            if group in _SINGLE:
                row[group] = _SINGLE[group](result)
                continue
            try:
                value = read_fields(result, group, chosen) if group in _VALUES else None
            except Damaged as error:
                damage, value = error, None
            spread = members(value) if group in _VALUES else _FAMILIES[group](result)
            if spread is not None:
                for name, member in spread.items():
                    if chosen is None or name in chosen:
                        row[f"{group}.{encodable(name)}"] = _native(member)
            elif chosen is None and value is not None:
                row[group] = _native(value)
        if damage:
            if "status" not in row:
                raise damage
            row["status"] = "damaged"
            if "error" in row:
                row["error"] = f"Damaged: {damage}"
        return row

    def survey(self, rows: Iterable[Row]) -> Kinds:
        """Every column that the rows have, in order, with the types of its values."""
        seen: Kinds = defaultdict(set)
        for row in rows:
            for name, value in row.items():
                kind = type(value)
                seen[name].add(Huge if kind is int and abs(value) >> 63 else kind)
        ordered: Kinds = {}
        for name in self._names:
            found = [column for column in seen if column == name or column.startswith(f"{name}.")]
            if not found and name not in (*_FAMILIES, "metadata"):
                found = [name]
                if "." in name:
                    warn(f"No result has {name!r}, so that column is empty.")
            ordered.update((column, seen[column] - {type(None)}) for column in found)
        return ordered


def to_frame(results: Iterable[Result], names: Sequence[str] | None) -> Any:
    pandas = require("pandas", "to_pandas()")
    columns = Columns(names)
    rows = [columns.row(result) for result in results]
    series = {}
    for name, kinds in columns.survey(rows).items():
        values = [row.get(name) for row in rows]
        series[name] = pandas.Series(values, dtype=_dtype(name, kinds, values))
    return pandas.DataFrame(series)


def is_float_column(name: str, kinds: set[type]) -> bool:
    return name == "seconds" or name.startswith("score.") or kinds in ({float}, {int, float})


def _dtype(name: str, kinds: set[type], values: list[Any]) -> str | None:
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
    # Arrow's strings, which pandas uses where it can, hold no lone surrogate.
    if kinds == {str} and all(v is None or encodable(v) == v for v in values):
        return None
    return "object"


def columns_meant_by(field: str) -> list[str]:
    """What a bare field name may mean, the likeliest first."""
    names = [f"input.{field}"]
    if field in (*_SINGLE, "input", "output") or field.split(".")[0] in (*_FAMILIES, *_VALUES):
        names.append(field)
    return [*names, f"metadata.{field}"]
