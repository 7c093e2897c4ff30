"""Reads a cell of a table as a label."""

from collections import defaultdict
from functools import cached_property
from typing import Any, NamedTuple

from evalckpt.analysis.export import without_guard
from evalckpt.datasets.cells import is_gap
from evalckpt.errors import BadInput
from evalckpt.formats.spreadsheets import BLANK_CELLS, MAYBE_THOUSANDS, as_decimal, as_yes_or_no
from evalckpt.records.schema import ScoreValue
from evalckpt.store.read.view import View

_REMOVE = "remove"
_VERDICTS = {"pass": True, "fail": False, "correct": True, "incorrect": False}
_VERDICTS |= {"right": True, "wrong": False}


def is_blank(cell: Any) -> bool:
    return is_gap(cell) or (isinstance(cell, str) and cell.strip().lower() in BLANK_CELLS)


class _Meanings(NamedTuple):
    """What a cell may mean, before its score is known."""

    yes_or_no: bool | None
    verdict: bool | None  # from a word such as "pass"
    number: float | None
    removes: bool | None


def _text_of(cell: Any) -> str:
    return without_guard(str(cell)).strip()


def _meanings(text: str) -> _Meanings:
    word = text.lower()
    return _Meanings(
        as_yes_or_no(text), _VERDICTS.get(word), as_decimal(text), word == _REMOVE or None
    )


def may_be_label(cell: Any) -> bool:
    return any(meaning is not None for meaning in _meanings(_text_of(cell)))


class ValueReader:
    """Reads cells by the kind of value that a run's scorers give."""

    def __init__(self, view: View) -> None:
        self._view = view

    def value(self, cell: Any, column: str, score: str) -> ScoreValue:
        """Return a cell's label, or `None` if the cell takes a label back."""
        word, verdict, number, removes = _meanings(text := _text_of(cell))
        if removes:
            return None
        # For a score such as `toxic`, it is unclear whether "pass" means yes or no.
        if word is None and not self._view.is_lower_better(score):
            word = verdict
        kinds, scale = self._kinds.get(score, set()), self._view.header.scales.get(score)
        if word is not None and (score in self._view.yes_or_no_scores or not kinds - {bool}):
            return word
        if kinds == {bool}:
            if number in (0, 1):
                return bool(number)
            wanted = "yes or no"
        elif MAYBE_THOUSANDS.fullmatch(text):
            wanted = "a number with a decimal point, since this comma may separate thousands"
        elif scale and (number is None or not scale[0] <= number <= scale[1]):
            wanted = f"a number from {scale[0]:g} to {scale[1]:g}"
        elif number is not None:
            return int(number) if number.is_integer() and abs(number) < 2**53 else number
        else:
            wanted = "a number" if kinds else "yes, no or a number"
        raise BadInput(
            f"has {cell!r:.60} in the column {column}. Write {wanted}. An empty cell gives no "
            f"label, and the word {_REMOVE} takes one back."
        )

    @cached_property
    def _kinds(self) -> dict[str, set[type]]:
        """The types of the values that the scorers have given, by score."""
        found = defaultdict(set)
        table = self._view.result_table
        for group in table.groups:
            for name, values in table.scores(group):
                if name not in group.shape.labelled:
                    found[name].add(type(values[0]))
        for label in self._view.labels():
            found[label.score].add(type(label.raw_value))
        return {name: kinds - {type(None)} for name, kinds in found.items()}
