"""Presents a ranking: in a terminal, in a notebook, as a data frame or as a file."""

import csv
import io
import re
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO

from evalckpt import text
from evalckpt.analysis import export, overview, unfinished
from evalckpt.analysis.history import is_score_of
from evalckpt.analysis.label_messages import label_counts
from evalckpt.analysis.overview import Overview, Shown, figure
from evalckpt.analysis.ranking import (
    FAILURES,
    OTHER_EXAMPLES,
    STOPPED_EARLY,
    UNFINISHED,
    Cell,
    Column,
    RankedRun,
    Ranking,
    Row,
)
from evalckpt.analysis.run_summary import opened
from evalckpt.analysis.stopped import NO_TEST
from evalckpt.analysis.winner import winner_sentence
from evalckpt.dependencies.fingerprints import changed_parts
from evalckpt.errors import BadInput
from evalckpt.extras import require
from evalckpt.fs import PathLike, StorageOptions

if TYPE_CHECKING:
    import pandas

_SYMBOLS = {
    UNFINISHED: unfinished.PARTIAL_MARK,
    STOPPED_EARLY: unfinished.PARTIAL_MARK,
    FAILURES: "!",
    OTHER_EXAMPLES: "?",
}
_MEANINGS = {
    UNFINISHED: f"The run is unfinished. {unfinished.PEEKING}",
    STOPPED_EARLY: f"The run stopped early. {unfinished.STOPPING_BIAS}",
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
    `verdict` says who won, or why nobody can be said to have won.
    """

    def __init__(
        self, root: str, fields: tuple[str, str], ranking: Ranking, unreadable: list[str]
    ) -> None:
        self.best = [line.label for line in ranking.lines if line.is_best]
        self._root = root
        self._heading, self._column_field = fields
        self._ranking = ranking
        self._unreadable = unreadable
        self._is_share = all(column.is_share for column in ranking.columns.values())
        self.verdict = winner_sentence(ranking, self._is_share)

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
                mean += "".join(dict.fromkeys(_SYMBOLS[mark] for mark in _marks(line)))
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
        notes += self._sequential_notes() + self._mean_notes() + self._winner_notes()
        lower = [name for name, column in ranking.columns.items() if column.lower_is_better]
        notes += self._measure_notes() + self._unsure_notes() + self._scorer_notes()
        notes += self._label_notes() + self._withdrawn_notes()
        return notes + overview.directions(lower) + self._stray_notes() + self._unreadable

    def _entries(self) -> list[RankedRun]:
        return [cell.entry for line in self._ranking.lines for cell in line.cells.values()]

    def _withdrawn_notes(self) -> list[str]:
        entries = self._entries()
        return unfinished.withdrawn_notes([e.name for e in entries if e.run_summary.is_withdrawn])

    def _stray_notes(self) -> list[str]:
        if not (names := [entry.name for entry in self._ranking.strays]):
            return []
        verb, its = ("are", "their configs have") if names[1:] else ("is", "its config has")
        return [
            f"{text.brief(', '.join(names), 400)} {verb} left out of the table, since {its} no "
            f"{self._column_field} that the table's runs have."
        ]

    def _sequential_notes(self) -> list[str]:
        """Say how the runs that stopped early were tested."""
        ranking = self._ranking
        if ranking.untestable:
            names = text.brief(", ".join(ranking.untestable), 200)
            return [f"No row is starred, since there is no test of {names}. {NO_TEST}"]
        if ranking.lacks_rivals:
            return [
                "No row is starred, since the runs have not yet reached the same examples. Resume "
                "them, with a larger budget if that is what stopped them."
            ]
        if not ranking.is_sequential:
            return []
        note = "A run that stopped early gets the sequential test, and a beaten run has no star."
        if len(ranking.columns) > 1:
            note = (
                "Runs that stopped early get the sequential test, column by column. A row has no "
                "star if it is behind in some column and ahead in none."
            )
        return [note]

    def _mean_notes(self) -> list[str]:
        """Say why a mean is missing, or why it may mislead."""
        ranking, notes = self._ranking, []
        if not ranking.has_one_direction:
            return ["There is no mean, since lower is better in only some of the columns."]
        if ranking.has_unlike_scales:
            names = ", ".join(name for name, c in ranking.columns.items() if not c.is_fraction)
            return [
                "There is no mean, since the columns have unlike scales: all run from 0 to 1 "
                f"except {text.brief(names, 200)}. To rank the rows, give every score that scale."
            ]
        if any(line.mean is None for line in ranking.lines):
            notes.append("A row has a mean only if it has every column, on that column's examples.")
            notes += self._lone_column_notes()
        if self.best and len(ranking.columns) > 1 and not self._is_share:
            notes.append(
                "The mean and the stars assume that the columns have the same scale. If they do "
                "not, the column with the widest scale counts most."
            )
        return notes

    def _lone_column_notes(self) -> list[str]:
        """Name the runs that are alone in a column, and so keep the other rows from a mean."""
        lines, found = self._ranking.lines, []
        for name in self._ranking.columns if lines[1:] else ():
            first, *others = (line.cells[name] for line in lines if name in line.cells)
            found += [] if others else [f"{first.entry.name} in {name}"]
        return [f"Alone in its column: {text.brief(', '.join(found), 400)}."] if found else []

    def _winner_notes(self) -> list[str]:
        """Name the winners of separate searches, if a column has several."""
        notes = []
        for name in self._ranking.columns:
            cells = [line.cells[name] for line in self._ranking.lines if name in line.cells]
            if (winners := [cell.entry.name for cell in cells if cell.has_won])[1:]:
                notes.append(
                    f"{text.brief(', '.join(winners), 300)} were each the best only in a separate "
                    "search. To choose among them, put them in one sweep or suite."
                )
        return notes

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

    def _label_notes(self) -> list[str]:
        """Name the runs whose figure includes labels, with how many."""
        found = [
            f"{cell.entry.name} has {label_counts(score)}"
            for line in self._ranking.lines
            for name, cell in line.cells.items()
            if (score := cell.entry.run_summary.summary.get(self._ranking.columns[name].score))
            and score.labels
        ]
        return (
            [f"Some figures include labels: {text.brief(', '.join(found), 400)}."] if found else []
        )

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

    def _title(self) -> str:
        scores = dict.fromkeys(
            f"{column.score} {column.measure}" if column.measure.k else column.score
            for column in self._ranking.columns.values()
        )
        return f"{self._root}: {text.brief(', '.join(filter(None, scores)), 200) or 'no scores'}"

    def _overview(self) -> Overview:
        # Without the prefix, the verdict would begin with a name, as a row of the table does.
        return Overview(self._title(), self._grid(), [f"Verdict: {self.verdict}", *self._notes()])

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

    def _front_html(self) -> str:
        """The front page of the report and of the viewer. The mean is beside the row's name."""
        from evalckpt.analysis.report.elements import front_html, table_html

        table = [[name, mean, stderr, *cells] for name, *cells, mean, stderr in self._grid()]
        links = {
            (row, column): line.cells[name].entry.name
            for row, line in enumerate(self._ranking.lines, 1)
            for column, name in enumerate(self._ranking.columns, 3)
            if name in line.cells
        }
        html = front_html(Overview(self._title(), table, self._notes()), self.verdict, links)
        if strays := [entry.name for entry in self._ranking.strays]:
            links = {(row, 0): name for row, name in enumerate(strays, 1)}
            html += table_html([["left out of the table"], *([name] for name in strays)], links)
        return html

    def _write_page(self, file: BinaryIO) -> None:
        from evalckpt.analysis.report import write_suite

        entries = self._entries() + self._ranking.strays
        entries.sort(key=lambda entry: entry.run_summary.counts.done)
        reports = [partial(_report_of, entry) for entry in entries]
        write_suite(file, self._title(), self._front_html(), reports)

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
    about = {"measure": str(column.measure), "marks": cell.marks, "decision": cell.outcome}
    return {"path": cell.entry.run_summary.path, **figures, **about}
