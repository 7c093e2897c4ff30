"""The column `label_check`, which ties an exported row to the output and labels that it showed.

A cell is a list of short hashes: of the output, of each judge's scale and baseline output, and of
each label and note. It begins with a letter, so that a spreadsheet does not take it for a number.
"""

from contextlib import suppress

from evalckpt.errors import Damaged
from evalckpt.records.encoding import digest
from evalckpt.records.schema import OutputEntry, ResultEntry, ScoreValue
from evalckpt.store.read.labels import compared_with, content_hash
from evalckpt.store.read.view import View

LABEL_CHECK = "label_check"


def _of_output(view: View, entry: ResultEntry) -> str:
    if type(entry) is OutputEntry:
        with suppress(Damaged):
            return f"x{digest([content_hash(view.rules, entry), entry.hash]):.12}"
    return "x"


def _of_judge_name(score: str) -> str:
    return f"j{digest(score):.4}"


def _of_judge(view: View, entry: ResultEntry, score: str) -> str:
    other = compared_with(view.rules, entry, view.whole(entry), score)
    meaning = [view.header.scales.get(score), other.against or other.baseline]
    return f"{_of_judge_name(score)}{digest(meaning):.6}"


def _of_label(score: str, value: ScoreValue | str) -> str:
    number_or_note = value if value is None or isinstance(value, str) else float(value)
    return digest([score, number_or_note])[:6]


def label_check(view: View, entry: ResultEntry) -> str:
    result = view.result(entry)
    given = [*result.labels.items(), *result.label_notes.items()]
    judges = [_of_judge(view, entry, score) for score in view.header.judges]
    return "-".join([_of_output(view, entry), *judges, *(_of_label(*one) for one in given)])


def is_for_output(check: str, view: View, entry: ResultEntry) -> bool:
    """Whether a cell was exported with the output, and the task's inputs, that a result has now."""
    return check.partition("-")[0] == _of_output(view, entry)


def is_for_judge(check: str, view: View, entry: ResultEntry, score: str) -> bool:
    """Whether a score has the same scale and baseline output as when a cell was exported."""
    if score not in view.header.judges:
        return True
    exported = [part for part in check.split("-") if part.startswith(_of_judge_name(score))]
    if not exported:  # The judge is newer than the export, so its baseline cannot have been seen.
        return score not in view.header.baselines
    return _of_judge(view, entry, score) in exported


def was_exported(check: str, score: str, value: ScoreValue | str) -> bool:
    """Whether a cell was exported with this label, or with this note, for a score."""
    return _of_label(score, value) in check.split("-")[1:]
