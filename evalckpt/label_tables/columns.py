"""Decides what each column of a table of labels holds.

The table may be an export of the run with a column added. What the export wrote, and above all the
scorer's own values, must never be taken for labels unless the user names that column.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from evalckpt import text
from evalckpt.analysis.export import STOPPED_EARLY_COLUMN
from evalckpt.analysis.history import is_score_of
from evalckpt.analysis.label_checks import LABEL_CHECK
from evalckpt.analysis.plain import members
from evalckpt.analysis.run import Run, view_of
from evalckpt.analysis.table import is_group
from evalckpt.datasets import DataFile
from evalckpt.datasets.fields import matching, resolve
from evalckpt.errors import BadInput
from evalckpt.label_tables.values import is_blank, may_be_label

_GENERIC_NAMES = ("label", "labels", "score", "value")
_NOTES = ("note", "notes", "comment", "comments")
_UNNAMED = re.compile(r"(column|unnamed:) \d+|index|row|#", re.IGNORECASE)


@dataclass
class LabelColumns:
    key: str
    repeat: str | None
    run: str | None
    check: str | None
    outputs: dict[str, str]  # the export's name for each column that holds a part of the output
    labels: dict[str, list[str]]  # the columns of each score
    notes: dict[str, list[str]]  # the columns with each score's notes, the first choice first
    unused: list[str]  # the columns that the user added, and that were not read


def _first_of(names: Iterable[str], fields: list[str]) -> str | None:
    return next((resolve(name, fields) for name in names if matching(name, fields)), None)


def _parts(column: str) -> tuple[str, str]:
    """Split a column's name as an export builds it: into its group, and the name in the group."""
    group, _, member = column.partition(".")
    return re.sub(r"[\s-]+", "_", group.strip().lower()), member.strip()


def _is_exported(column: str) -> bool:
    group, _ = _parts(column)
    return is_group(group) or group in (STOPPED_EARLY_COLUMN, LABEL_CHECK)


def _looks_like_labels(file: DataFile, column: str) -> bool:
    """Whether most of a column's cells can be labels. A few that cannot are then errors."""
    cells = [row[column] for row in file.rows if not is_blank(row.get(column))]
    return bool(cells) and sum(map(may_be_label, cells)) >= len(cells) / 2


class _Finder:
    def __init__(self, file: DataFile, run: Run, taken: list[str | None]) -> None:
        self._file, self._run = file, run
        self._scores = list(run.summary())
        self.columns = [column for column in file.fields if column not in taken]

    def _score(self, name: str) -> str:
        """Return the run's spelling of a score's name, or the name itself for a new score."""
        return _first_of([name], self._scores) or name

    def _is_given_by_a_scorer(self, score: str) -> bool:
        view = view_of(self._run)
        scorers = [name for scoring in view.scorings() for name in scoring.header.scorers]
        return is_score_of(score, scorers) or (
            score in self._scores and score not in view.label_only_scores
        )

    def _columns_by_name(self) -> dict[str, str]:
        """Return the score of each column whose name says that it has labels for that score."""
        found = {}
        for column in self.columns:
            group, member = _parts(column)
            if matching(column, self._scores):
                found[column] = self._score(column)
            elif group == "label" and member:
                found[column] = self._score(member)
        for column in self.columns:
            group, member = _parts(column)
            score = self._score(member) if group == "score" else ""
            if score and score not in found.values() and not self._is_given_by_a_scorer(score):
                found[column] = score
        return found

    def _columns_by_content(self) -> list[str]:
        """Return the other columns whose cells look like labels."""
        first = next((result for result in self._run.values() if result.status == "done"), None)
        inputs, named = list(members(first and first.input) or ()), self._columns_by_name()
        return [
            column
            for column in self.columns
            if column not in named
            and _looks_like_labels(self._file, column)
            and (
                column.lower() in _GENERIC_NAMES
                or not (
                    _is_exported(column) or _UNNAMED.fullmatch(column) or matching(column, inputs)
                )
            )
        ]

    def find(self, score: str | None, column: str | None) -> dict[str, str]:
        """Return the score of each column that is to be read."""
        if column:
            column = resolve(column, self.columns)
            group, member = _parts(column)
            name = score or (member if group in ("score", "label") else "")
            return {column: self._score(name) if name else self._default_score(column)}
        named, others = self._columns_by_name(), self._columns_by_content()
        if not score:
            return named | {one: self._default_score(one) for one in others}
        score = self._score(score)
        own = [one for one, its_score in named.items() if its_score == score]
        if any(_parts(one)[0] != "label" for one in own):
            return dict.fromkeys(own, score)
        # An export has `label.<score>` once there are labels, and the user may add a column to it.
        added = matching(score, others) or others
        if len(added) > 1:
            raise BadInput(
                f"{self._file.label} has several columns that may hold the labels: "
                f"{text.brief(', '.join(added), 200)}. Name one with --from."
            )
        return dict.fromkeys(own + added, score)

    def _default_score(self, column: str) -> str:
        """Return the score that a column is for if no option says so."""
        if column.lower() not in _GENERIC_NAMES or matching(column, self._scores):
            return self._score(column)
        if len(self._scores) == 1:
            return self._scores[0]
        raise BadInput(
            f"{self._file.label} has labels in the column {column!r}. Say which score they are for "
            f"with --score. The run's scores: {text.brief(', '.join(self._scores) or 'none', 200)}."
        )

    def nothing_found(self) -> BadInput:
        exported = [one for one in self.columns if _parts(one)[0] == "score" and _parts(one)[1]]
        name = _parts(exported[0])[1] if exported else next(iter(self._scores), "correct")
        message = (
            f"{self._file.label} has no column of labels. Add a column label.{name}, and fill it "
            "with yes, no or a number."
        )
        if exported:
            message += (
                f" The column {exported[0]} holds what the scorer gave. If a person has checked "
                f"every row of it, take it as labels with --from {exported[0]}."
            )
        return BadInput(message)


def find_columns(file: DataFile, run: Run, score: str | None, column: str | None) -> LabelColumns:
    """Find the columns to read. `score` and `column` are the options `--score` and `--from`."""
    fields = file.fields
    if not (key := _first_of(("key", "id", "example"), fields)):
        raise BadInput(
            f"{file.label} needs a column named key, with each example's key. Its columns: "
            f"{text.brief(', '.join(fields) or 'none', 200)}."
        )
    repeat, note = _first_of(["repeat"], fields), _first_of(_NOTES, fields)
    finder = _Finder(file, run, [key, repeat, note])
    if not (scores := finder.find(score, column)):
        raise finder.nothing_found()
    labels: dict[str, list[str]] = {}
    for name, its_score in scores.items():
        labels.setdefault(its_score, []).append(name)
    notes = {
        name: [*filter(None, [note, _first_of([f"label_note.{name}"], fields)])] for name in labels
    }
    outputs = {
        name: ".".join(filter(None, _parts(name))) for name in fields if _parts(name)[0] == "output"
    }
    unused = [one for one in finder.columns if one not in scores and not _is_exported(one)]
    its_run, check = _first_of(["run"], fields), _first_of([LABEL_CHECK], fields)
    return LabelColumns(key, repeat, its_run, check, outputs, labels, notes, unused)
