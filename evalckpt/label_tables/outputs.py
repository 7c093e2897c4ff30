"""Compares the output that a row of a table shows with the output that a run has."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from evalckpt.analysis.export import inert
from evalckpt.analysis.plain import to_text
from evalckpt.analysis.table import Columns
from evalckpt.datasets.cells import is_gap
from evalckpt.errors import Damaged
from evalckpt.formats.spreadsheets import is_saved_as
from evalckpt.store.read.bulk import values_of
from evalckpt.store.read.result import Result
from evalckpt.store.read.view import View

Cells = Mapping[str, Any]  # a row's cells, by the export's name for each column of the output
Texts = list[tuple[str, str]]  # for each such cell, the text of an export and the table's own text


def _texts(cells: Cells, result: Result) -> Texts:
    export = Columns(["output"])
    columns = export.slice([values_of(result, export.wanted)]).columns
    # If the table has none of the output's columns, compare the whole output.
    if columns and not cells.keys() & columns.keys():
        cells, columns = {"output": cells.get("output")}, {"output": [result.output]}
    pairs = ((columns.get(name, [None])[0], cell) for name, cell in cells.items())
    return [
        ("" if value is None else to_text(value), "" if cell is None else to_text(cell))
        for value, cell in pairs
        if not (is_gap(value) and is_gap(cell))
    ]


def _is_exact(texts: Texts) -> bool:
    return all(cell in (written, inert(written)) for written, cell in texts)


def _may_be_reformatted(texts: Texts) -> bool:
    return all(written == cell or is_saved_as(inert(written), cell) for written, cell in texts)


def shows_output(cells: Cells, result: Result, view: View) -> bool:
    """Whether a row shows a result's output, though a spreadsheet may have turned 007 into 7.

    Such a row is not accepted if it may as well show another output that the example has had.
    """
    if result.status != "done":
        return False
    if _is_exact(texts := _texts(cells, result)):
        return True
    for other in view.stored_outputs(result.key, result.repeat):
        with suppress(Damaged):
            if (others := _texts(cells, other)) != texts and _may_be_reformatted(others):
                return False
    return _may_be_reformatted(texts)
