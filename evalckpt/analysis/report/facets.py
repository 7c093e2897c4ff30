"""Facets, which are input fields with few values, and the scores for each value of one."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from evalckpt.analysis import differences
from evalckpt.analysis.overview import figure, number, score_text
from evalckpt.analysis.plain import members, to_text
from evalckpt.analysis.report.model import Report
from evalckpt.analysis.summary import collect_from, summarise
from evalckpt.errors import EvalckptError
from evalckpt.records.schema import Key
from evalckpt.store.read.result import read_fields
from evalckpt.store.read.view import count_rows
from evalckpt.text import brief

_MAX_VALUES = 100
_MAX_FIELDS = 12
_LONGEST_VALUE = 100
_SAMPLE = 1000  # New fields are looked for only in this many examples.
_MAX_SCORES = 8  # in a breakdown


def fields_of(example: Any, prefix: str = "") -> dict[str, Any]:
    """An example's fields, and those nested one level inside them, by their dotted names."""
    found = {}
    for name, value in (members(example) or {}).items():
        if not prefix and type(value) is not str and members(value):
            found.update(fields_of(value, f"{name}."))
        elif value is not None:
            found[prefix + name] = value
    return found


def _natural_order(value: str) -> tuple[int, str]:
    return len(value) if value.isdigit() else _LONGEST_VALUE + 1, value


class Facets:
    """Each example's value of the fields that have had only a few short values so far."""

    def __init__(self) -> None:
        self._codes: dict[str, dict[str, int]] = {}  # by field, a number from 1 for each value
        self._columns: dict[str, bytearray] = {}  # by field, each example's code, or 0
        self._dropped: set[str] = set()

    def wanted(self, place: int) -> set[str] | None:
        """The fields that must be read of the example at a place, or `None` for all."""
        if place < _SAMPLE:
            return None
        return {one for name in self._codes for one in (name, name.partition(".")[0])}

    def put(self, place: int, fields: Mapping[str, Any]) -> None:
        """Record an example's fields, in place of any that were recorded for it."""
        for name, column in self._columns.items():
            if name not in fields and place < len(column):
                column[place] = 0
        for name, value in fields.items():
            if name not in self._codes:
                if name in self._dropped or place >= _SAMPLE:
                    continue
                self._codes[name], self._columns[name] = {}, bytearray()
            codes, column = self._codes[name], self._columns[name]
            text = to_text(value) if isinstance(value, str | int | float) else None
            is_short = text is not None and len(text) <= _LONGEST_VALUE
            if is_short and (code := codes.setdefault(str(text), len(codes) + 1)) <= _MAX_VALUES:
                if place >= len(column):
                    column += bytes(place + 1 - len(column))
                column[place] = code
            else:
                self._dropped.add(name)
                del self._codes[name], self._columns[name]

    def names(self) -> list[str]:
        """The fields that are worth a breakdown, those with the fewest values first."""
        sizes = {}
        for name, column in self._columns.items():
            size = sum(code in column for code in self._codes[name].values())
            if 1 < size <= max(2, (len(column) - column.count(0)) // 2):
                sizes[name] = size
        return sorted(sizes, key=sizes.__getitem__)[:_MAX_FIELDS]

    def groups(self, name: str) -> dict[str, Sequence[int]]:
        """The places of the examples that have each value of a field."""
        codes = self._codes[name]
        places = [array("I") for _ in range(len(codes) + 1)]
        for place, code in enumerate(self._columns[name]):
            places[code].append(place)
        ordered = sorted(codes, key=_natural_order)
        return {value: places[codes[value]] for value in ordered if places[codes[value]]}


def _fields(report: Report, key: Key, names: set[str] | None) -> dict[str, Any]:
    for side in reversed(report.sides):
        for entry in side.entries.get(key, ())[:1]:
            with suppress(EvalckptError):  # The page shows the example as damaged.
                example = read_fields(side.view.result(entry), "input", names)
                if found := fields_of(example) or side.view.recorded_fields(entry):
                    return found
    return {}


def facets_of(report: Report) -> dict[str, dict[str, Sequence[int]]]:
    """The groups of each facet. Reading stops early if no field has few values."""
    facets = Facets()
    for place, key in enumerate(report.keys):
        if (names := facets.wanted(place)) == set():
            break
        facets.put(place, _fields(report, key, names))
    return {name: facets.groups(name) for name in facets.names()}


def _figures(report: Report, places: Sequence[int]) -> Iterator[str]:
    """Yield each score's value on some of the examples, computed as for the whole run."""
    if report.paired:
        keys = [report.keys[place] for place in places]
        for name, whole in list(report.paired.scores.items())[:_MAX_SCORES]:
            a, b = (side.means[name] for side in report.sides)
            diff = differences.of_scores(
                {k: a[k] for k in keys if k in a}, b, whole.is_share, False
            )
            yield f"{figure(diff.a, diff.is_share)} → {figure(diff.b, diff.is_share)}"
        return
    (side,) = report.sides
    rows = side.layout.all_rows_of(places)
    part = side.result_table.part(rows)
    samples = collect_from(side.view, part, lambda row: side.layout.place_of(rows[row]), None)
    counts = count_rows(part, len(rows))
    for name, is_share in list(report.scores.items())[:_MAX_SCORES]:
        score = summarise(samples[name], counts, side.view.has_repeats) if name in samples else None
        yield "-" if score is None else score_text(score) if is_share else number(score.mean)


def breakdown(report: Report, field: str, groups: Mapping[str, Sequence[int]]) -> list[list[str]]:
    """A table of the scores for each value of a field."""
    names = list(report.paired.scores if report.paired else report.scores)[:_MAX_SCORES]
    rows = [[value, f"{len(some):,}", *_figures(report, some)] for value, some in groups.items()]
    return [[brief(cell, 200) for cell in row] for row in [[field, "examples", *names], *rows]]
