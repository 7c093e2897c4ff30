"""Presents a ranking: in a terminal, in a notebook, as a data frame or as a file."""

import csv
import io
import re
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO

from evalckpt import text
from evalckpt.analysis import export, overview
from evalckpt.analysis.history import is_score_of
from evalckpt.analysis.overview import Overview, Shown, figure
from evalckpt.analysis.ranking import (
    FAILURES,
    OTHER_EXAMPLES,
    UNFINISHED,
    Cell,
    Column,
    RankedRun,
    Ranking,
    Row,
)
from evalckpt.analysis.run_summary import opened
from evalckpt.dependencies.fingerprints import changed_parts
from evalckpt.errors import BadInput
from evalckpt.extras import require
from evalckpt.fs import PathLike, StorageOptions

if TYPE_CHECKING:
    import pandas

_SYMBOLS = {UNFINISHED: "~", FAILURES: "!", OTHER_EXAMPLES: "?"}
_MEANINGS = {
    UNFINISHED: "The run is unfinished.",
    FAILURES: "Some examples or scorers failed, and are left out.",
    OTHER_EXAMPLES: "The run has different examples from the rest of its column.",
}
_MAX_COLUMNS_WITH_COUNTS = 4
_LATEX = {"\\": "textbackslash", "~": "textasciitilde", "^": "textasciicircum", "<": "textless"}
_LATEX |= {">": "textgreater", "|": "textbar", "±": "textpm"}


def _latex(words: str) -> str:
    """Escape text for a cell of a LaTeX table."""

    def escaped(match: re.Match[str]) -> str:
        char = match[0]
        if char in _LATEX:
            return f"\\{_LATEX[char]}{{}}"
        return f"{{{char}}}" if char in "[]*" else f"\\{char}"

    return re.sub(r"[\\~^<>|±&%$#_{}\[\]*]", escaped, text.printable(" ".join(words.split())))


def _marks(line: Row) -> list[str]:
    return [mark for mark in _SYMBOLS if any(mark in cell.marks for cell in line.cells.values())]


class Leaderboard(Shown):
    """A table of runs, such as models by tasks, with the best row first.

    `best` lists the labels of the best row and of the rows that are statistically tied with it.
    """

    def __init__(self, root: str, rows: str, ranking: Ranking, unreadable: list[str]) -> None:
        self.best = [line.label for line in ranking.lines if line.is_best]
        self._root = root
        self._heading = rows
        self._ranking = ranking
        self._unreadable = unreadable
        self._is_share = all(column.is_share for column in ranking.columns.values())

    def _cell(self, cell: Cell | None, is_share: bool) -> str:
        if cell is None:
            return "-"
        words = figure(cell.value, is_share)
        is_count = cell.yes is not None and abs(cell.yes / cell.n - (cell.value or 0)) < 1e-12
        if is_count and len(self._ranking.columns) <= _MAX_COLUMNS_WITH_COUNTS:
            words += f" ({cell.yes:,} of {cell.n:,})"
        return f"{words} {''.join(_SYMBOLS[mark] for mark in cell.marks)}".rstrip()

    def _grid(self) -> list[list[str]]:
        columns = self._ranking.columns
        grid = [[self._heading, *columns, "mean", "stderr"]]
        for line in self._ranking.lines:
            cells = [self._cell(line.cells.get(name), c.is_share) for name, c in columns.items()]
            mean = figure(line.mean, self._is_share)
            if line.mean is not None:
                mean += " *" if line.is_best else " "
                mean += "".join(_SYMBOLS[mark] for mark in _marks(line))
            grid.append([line.label, *cells, mean.rstrip(), figure(line.stderr, self._is_share)])
        return grid

    def _notes(self) -> list[str]:
        ranking, notes = self._ranking, []
        if self.best:
            tests = sum(line.p_value is not None for line in ranking.lines)
            corrected = f", corrected for {tests:,} tests" if tests > 1 else ""
            notes.append(f"* Best, or statistically tied with the best{corrected}.")
        used = {mark for line in ranking.lines for mark in _marks(line)}
        notes += [
            f"{symbol} {_MEANINGS[mark]}" for mark, symbol in _SYMBOLS.items() if mark in used
        ]
        if not ranking.has_one_direction:
            notes.append("There is no mean, since lower is better in only some of the columns.")
        elif any(line.mean is None for line in ranking.lines):
            notes.append("A row has a mean only if it has every column, on that column's examples.")
        lower = [name for name, column in ranking.columns.items() if column.lower_is_better]
        notes += self._measure_notes() + self._unsure_notes() + self._scorer_notes()
        return notes + overview.directions(lower) + self._unreadable

    def _measure_notes(self) -> list[str]:
        """Give each column's k if they differ, and say why any run lacks the measure."""
        columns, notes = self._ranking.columns, []
        ks = {name: column.measure.k for name, column in columns.items() if column.measure.k}
        if len(set(ks.values())) > 1:
            notes.append(f"k is {', '.join(f'{k:,} for {name}' for name, k in ks.items())}.")
        for line in self._ranking.lines:
            notes += [
                f"{cell.entry.name} lacks {columns[name].measure} because {cell.why_missing}."
                for name, cell in line.cells.items()
                if cell.why_missing
            ]
        return notes

    def _scorer_notes(self) -> list[str]:
        """Name the columns whose runs were scored by different scorers."""
        mixed = []
        for name, column in self._ranking.columns.items():
            scorers = [
                parts
                for line in self._ranking.lines
                if name in line.cells
                for scorer, parts in line.cells[name].entry.run_summary.scorer_parts.items()
                if is_score_of(column.score, [scorer])
            ]
            if any(changed_parts(scorers[0], other) for other in scorers[1:]):
                mixed.append(name)
        names = text.brief(", ".join(mixed), 200)
        return [f"The runs of {names} were scored by different scorers."] if mixed else []

    def _unsure_notes(self) -> list[str]:
        """Name the run with the largest share of unsure readings, if any run has one."""
        found = []
        for line in self._ranking.lines:
            for name, cell in line.cells.items():
                facts, score = cell.entry.run_summary, self._ranking.columns[name].score
                unsure = facts.fallbacks.get(score, 0), facts.conflicts.get(score, 0)
                if any(unsure):
                    found.append((sum(unsure) / facts.counts.done, cell.entry.name, unsure))
        if not found:
            return []
        _, name, unsure = max(found)
        return [
            f"Some answers were hard to read, most often in {name}: "
            f"{overview.unsure_readings(*unsure)}. See `evalckpt status`."
        ]

    def _overview(self) -> Overview:
        scores = dict.fromkeys(
            f"{column.score} {column.measure}" if column.measure.k else column.score
            for column in self._ranking.columns.values()
        )
        title = f"{self._root}: {text.brief(', '.join(filter(None, scores)), 200) or 'no scores'}"
        return Overview(title, self._grid(), self._notes())

    def _as_json(self) -> list[dict[str, Any]]:
        columns = self._ranking.columns
        return [
            {"name": line.label, "mean": line.mean, "stderr": line.stderr, "best": line.is_best}
            | {"p_value": line.p_value}
            | {
                "cells": {
                    name: _cell_as_json(cell, columns[name]) for name, cell in line.cells.items()
                }
            }
            for line in self._ranking.lines
        ]

    def _numbers(self, line: Row) -> list[float | None]:
        cells = map(line.cells.get, self._ranking.columns)
        return [*(cell.value if cell else None for cell in cells), line.mean, line.stderr]

    def to_pandas(self) -> "pandas.DataFrame":
        """The table as a DataFrame, with a column for each task and then `mean` and `stderr`.

        `attrs["best"]` lists the best rows, and `attrs["marks"]` has the caveats on each cell.
        """
        pandas, lines = require("pandas", "to_pandas()"), self._ranking.lines
        frame: pandas.DataFrame = pandas.DataFrame(  # type: ignore[name-defined]
            list(map(self._numbers, lines)),
            pandas.Index([line.label for line in lines], name=self._heading),
            [*self._ranking.columns, "mean", "stderr"],
            "float64",
        )
        frame.attrs["best"] = list(self.best)
        frame.attrs["marks"] = {
            line.label: {name: cell.marks for name, cell in line.cells.items() if cell.marks}
            for line in lines
        }
        return frame  # type: ignore[no-any-return]

    def _as_csv(self) -> str:
        writer = csv.writer(file := io.StringIO())
        names = [self._heading, *self._ranking.columns, "mean", "stderr", "best", "marks"]
        writer.writerow(map(export.inert, names))
        for line in self._ranking.lines:
            marks = "; ".join(f"{n}: {m}" for n, cell in line.cells.items() for m in cell.marks)
            row = [export.inert(line.label), *self._numbers(line), line.is_best]
            writer.writerow([*row, export.inert(marks)])
        return file.getvalue()

    def _as_latex(self) -> str:
        heading, *body = (" & ".join(map(_latex, row)) + r" \\" for row in self._grid())
        width = len(self._ranking.columns) + 2
        notes = [
            rf"\multicolumn{{{width + 1}}}{{l}}{{\footnotesize {_latex(note)}}} \\"
            for note in self._notes()
        ]
        lines = [rf"\begin{{tabular}}{{l{'r' * width}}}", r"\hline", heading, r"\hline", *body]
        return "\n".join([*lines, r"\hline", *notes, r"\end{tabular}", ""])

    def _write_page(self, file: BinaryIO) -> None:
        from evalckpt.analysis.report import write_suite

        entries = {
            (row, column): line.cells[name].entry
            for row, line in enumerate(self._ranking.lines, 1)
            for column, name in enumerate(self._ranking.columns, 1)
            if name in line.cells
        }
        ordered = sorted(entries.values(), key=lambda entry: entry.run_summary.counts.done)
        reports = [partial(_report_of, entry) for entry in ordered]
        write_suite(file, self._overview(), {at: one.name for at, one in entries.items()}, reports)

    def export(self, path: PathLike, *, storage_options: StorageOptions = None) -> None:
        """Write Markdown (`.md`), LaTeX (`.tex`), `.csv`, or an `.html` report of every run."""
        suffix = export.suffix_of(path)
        if export.is_page(path):
            with export.writing(path, storage_options) as file:
                return self._write_page(file)
        if export.is_markdown(path):
            content = overview.as_markdown(self._overview())
        elif suffix in ("csv", "tex"):
            content = self._as_csv() if suffix == "csv" else self._as_latex()
        else:
            raise BadInput(
                f"End the table's name with .md, .tex, .csv or .html, not {suffix!r:.60}."
            )
        with export.writing(path, storage_options) as file:
            file.write(text.encodable(content).encode())


def _report_of(entry: RankedRun) -> Any:
    return opened(entry.run)._report(entry.name)


def _cell_as_json(cell: Cell, column: Column) -> dict[str, Any]:
    figures = {"value": cell.value, "stderr": cell.stderr, "yes": cell.yes, "n": cell.n}
    about = {"measure": str(column.measure), "marks": cell.marks}
    return {"path": cell.entry.run_summary.path, **figures, **about}
