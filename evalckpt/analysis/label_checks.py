"""The column `label_check`, which ties an exported row to the output and labels that it showed.

A cell is a short hash of the output, followed by one of each label and of each note. It begins with
a letter, so that a spreadsheet does not take it for a number.
"""

from contextlib import suppress

from evalckpt.errors import Damaged
from evalckpt.records.encoding import digest
from evalckpt.records.schema import ScoreValue
from evalckpt.store.read.result import Result

LABEL_CHECK = "label_check"


def _of_output(result: Result) -> str:
    with suppress(Damaged):
        return f"x{result.output_hash or '':.12}"
    return "x"


def _of_label(score: str, value: ScoreValue | str) -> str:
    number_or_note = value if value is None or isinstance(value, str) else float(value)
    return digest([score, number_or_note])[:6]


def label_check(result: Result) -> str:
    given = [*result.labels.items(), *result.label_notes.items()]
    return "-".join([_of_output(result), *(_of_label(*one) for one in given)])


def is_for_output(check: str, result: Result) -> bool:
    """Whether a cell was exported with the output, and the task's inputs, that a result has now."""
    return check.partition("-")[0] == _of_output(result)


def was_exported(check: str, score: str, value: ScoreValue | str) -> bool:
    """Whether a cell was exported with this label, or with this note, for a score."""
    return _of_label(score, value) in check.split("-")[1:]
