"""Reads a table that `export` wrote as a run, so that one small file can be a baseline.

The rows are saved in a temporary run, so every rule about scores holds for them unchanged. Nothing
is written beside the file.
"""

import math
import os
import re
import shutil
import tempfile
import unicodedata
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import msgspec

from evalckpt.analysis.export import (
    STOPPED_EARLY_COLUMN,
    TABLE_SUFFIXES,
    inert,
    suffix_of,
    without_guard,
)
from evalckpt.analysis.run import Run, open_run
from evalckpt.dependencies.fingerprints import Dependencies
from evalckpt.dependencies.project import Project
from evalckpt.errors import BadInput
from evalckpt.formats import delimited, json_rows
from evalckpt.formats.encodings import decode_text
from evalckpt.formats.spreadsheets import BLANK_CELLS, MAYBE_THOUSANDS, as_yes_or_no
from evalckpt.formats.unpacking import Allowance, parquet_rows, refuse_lfs_pointer
from evalckpt.fs import PathLike, StorageOptions, open_storage, read_file
from evalckpt.records.encoding import pack
from evalckpt.records.schema import Error, Key, ScoreValue
from evalckpt.store.checkpointer import PerExampleCheckpointer
from evalckpt.store.examples import ExampleId, as_key
from evalckpt.store.folder import is_run
from evalckpt.store.ids import Ids
from evalckpt.store.labels import NewLabel, checked_labels, save_labels
from evalckpt.store.read.run_reader import RunReader
from evalckpt.store.read.view import View
from evalckpt.store.settings.reconciliation import Settings
from evalckpt.store.values import as_verdict
from evalckpt.store.write.outcomes import Assignment, Outcome
from evalckpt.text import brief

_INTEGER = re.compile(r"0|-?[1-9]\d{0,76}")
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d+)?")
_STATUSES = {"done": "done", "failed": "failed", "damaged": "failed", "pending": "pending"}
_AGAIN = "Write it again with: evalckpt export RUN FILE --columns key,status,score"


@dataclass
class _Row:
    key: Key
    repeat: int
    status: str
    scores: dict[str, ScoreValue]
    error: str
    input: Any
    output: Any
    labels: dict[str, ScoreValue]  # Where there is a label, `scores` has what the scorer gave.


class ExportedRun(Run):
    """A run that was read from a table. It has no scorers, metrics or hashes of examples."""

    def __init__(self, label: str, rows: list[_Row], config: Any, stopped_early: bool) -> None:
        self._selection = None
        self._stopped_early = stopped_early
        self._label, self._table, self._config = label, rows, config

    @property
    def path(self) -> str:
        return self._label

    @property
    def config(self) -> Any:
        return dict(self._config)

    @cached_property
    def _view(self) -> View:  # type: ignore[override]
        folder = tempfile.mkdtemp(prefix="evalckpt-table-")
        storage = open_storage(folder)
        weakref.finalize(storage, shutil.rmtree, folder, ignore_errors=True)
        storage.label = self._label
        repeats = 1 + max(row.repeat for row in self._table)
        settings = Settings(Project(), self._config, Dependencies(), repeats=repeats)
        checkpointer = PerExampleCheckpointer._open(storage, settings)
        ids = {row.key: ExampleId(row.key, "", "") for row in self._table}
        try:
            checkpointer._recorder.record_dataset(Ids(ids.values()), {}, ended=True, replaces=True)
            for row in self._table:
                if row.status != "pending":
                    _save(checkpointer, Assignment(ids[row.key], row.repeat), row)
        finally:
            checkpointer._recorder.finish()
        view = RunReader(storage).view()
        for name in {name: None for row in self._table for name in row.labels}:
            labels = [
                NewLabel(r.key, r.repeat, r.labels[name]) for r in self._table if name in r.labels
            ]
            save_labels(view, checked_labels(view, name, labels, warns=False))
        return view.with_latest_labels()


def _save(checkpointer: PerExampleCheckpointer, slot: Assignment, row: _Row) -> None:
    if row.status == "done":
        outcome, verdict = Outcome(pack(row.output, "output", True)), as_verdict(row.scores)
    else:
        kind, _, message = (row.error or "Error").partition(": ")
        outcome, verdict = Outcome(error=Error(kind, message, "")), None
        # Of all failures, only giving up has scores: "no" for each yes/no score.
        outcome.gave_up = kind == "GiveUp" or any(v is not None for v in row.scores.values())
    checkpointer._save_result(slot, pack(row.input, "input", True), outcome, verdict)


def spellings(key: Key) -> set[str]:
    """The texts that a key may have become in a table, or in a spreadsheet that saved it again."""
    text = str(key)
    found = {
        text,
        text.strip(),
        inert(text),
        without_guard(text),
        msgspec.json.encode(key).decode(),
    }
    found.update(unicodedata.normalize(form, text) for form in ("NFC", "NFD"))
    if text.lower() in ("true", "false"):
        found.add(text.upper())
    if isinstance(key, str) and len(text) < 80:
        with suppress(ValueError):
            found.add(repr(float(text)).removesuffix(".0"))
            found.add(str(int(text)))
    return found


def with_keys_like(run: Run, keys: Iterable[Key]) -> Run:
    """Respell a table's keys as `keys` has them, since a table may not tell 7 from "7" or "007".

    Any other run is returned as it is.
    """
    if not isinstance(run, ExportedRun):
        return run
    own, theirs = {row.key for row in run._table}, set(keys)
    if not own - theirs:
        return run
    meanings = defaultdict(list)
    for key in theirs - own:
        for text in spellings(key):
            meanings[text].append(key)
    new = {}
    for key in own - theirs:
        candidates = meanings.get(str(key), [])
        candidates = [one for one in candidates if str(one) == str(key)] or candidates
        if len(candidates) == 1:
            new[key] = candidates[0]
    uses = Counter(new.values())
    if not (new := {old: key for old, key in new.items() if uses[key] == 1}):
        return run
    rows = [replace(row, key=new.get(row.key, row.key)) for row in run._table]
    return ExportedRun(run.path, rows, run._config, run._stopped_early)


def _is_blank(value: Any) -> bool:
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def _keys(cells: list[Any], places: list[str], is_csv: bool) -> list[Key]:
    """Undo what `export` does to keys: in a column of both integers and texts, each is JSON."""
    is_empty = all(cell == "" for cell in cells)
    for cell, place in zip(cells, places, strict=True):
        if cell is None or is_empty:
            raise BadInput(f"{place} has no key. Give it one, or remove the row.")
    if all(isinstance(cell, str) for cell in cells):
        integers = sum(bool(_INTEGER.fullmatch(cell)) for cell in cells)
        quoted = sum(cell.startswith('"') for cell in cells)
        if integers and (quoted or is_csv) and integers + quoted == len(cells):
            with suppress(msgspec.DecodeError):
                cells = [msgspec.json.decode(cell) for cell in cells]
    cells = [int(cell) if type(cell) is float and cell.is_integer() else cell for cell in cells]
    return [as_key(cell, f"The key of {place}") for cell, place in zip(cells, places, strict=True)]


def _scores(cells: list[Any], places: list[str], column: str) -> list[ScoreValue]:
    """Read a column of scores. A comma is a decimal comma if some cell leaves no doubt of that."""
    commas = [c for c in cells if isinstance(c, str) and _DECIMAL_COMMA.fullmatch(c.strip())]
    has_decimal_commas = not all(MAYBE_THOUSANDS.fullmatch(cell.strip()) for cell in commas)

    def score(cell: Any, place: str) -> ScoreValue:
        value = cell
        if isinstance(cell, str):
            word = cell.strip().lower()
            if word in BLANK_CELLS:
                return None
            if (yes_or_no := as_yes_or_no(word)) is not None:
                return yes_or_no
            with suppress(ValueError):
                value = float(word.replace(",", ".") if has_decimal_commas else word)
        if _is_blank(value):
            return None
        if isinstance(value, int | float) and abs(value) < 1e308:
            return value
        raise BadInput(
            f"{place} has {cell!r:.60} for {column}. A score is a number with a decimal point, "
            "true, false or empty. Correct the row, or export the run again."
        )

    return list(map(score, cells, places))


def _group(record: dict[str, Any], name: str) -> Any:
    """Put together a value, such as the input, that has a column for each of its fields."""
    prefix = f"{name}."
    fields = {
        column.removeprefix(prefix): value
        for column, value in record.items()
        if column.startswith(prefix) and not _is_blank(value)
    }
    return fields or (None if _is_blank(record.get(name)) else record[name])


def _records(label: str, data: bytes) -> tuple[list[dict[str, Any]], list[str]]:
    """Return the file's rows by column name, and the place of each row for error messages."""
    suffix, lines = suffix_of(label), None
    refuse_lfs_pointer(data, label)
    if data.startswith(b"PK\3\4"):
        raise BadInput(f"{label} is a workbook or an archive. Save its table as CSV.")
    if suffix == "parquet":
        (allowance := Allowance()).add_stored(len(data))
        rows = parquet_rows(data, label, allowance)
    elif suffix == "csv":
        rows, lines = delimited.parse(decode_text(data, label, None), label, ",", None)
        rows = [{name: without_guard(cell) for name, cell in row.items()} for row in rows]
    else:
        rows, lines = json_rows.parse(decode_text(data, label, None), label, suffix, bool)
    if not rows or not all(isinstance(row, dict) for row in rows):
        raise BadInput(f"{label} has no rows of results. {_AGAIN}")

    def usual_name(column: str) -> str:
        group, dot, member = column.partition(".")
        return group.strip().lower() + dot + member

    numbers = [f"line {n}" for n in lines] if lines else [f"row {n + 1}" for n in range(len(rows))]
    records = [{usual_name(column): value for column, value in row.items()} for row in rows]
    return records, [f"{label}, {number}" for number in numbers]


def _repeats(cells: list[Any], keys: list[Key], places: list[str]) -> list[int]:
    """Number each example's rows. Without a `repeat` column, they count in the file's order."""
    counts, first, found = Counter[Key](), dict[tuple[Key, int], str](), []
    for cell, key, place in zip(cells, keys, places, strict=True):
        text = str(counts[key] if cell is None else cell).strip().removesuffix(".0")
        if not re.fullmatch(r"\d{1,4}", text):
            raise BadInput(f"{place} has the repeat {cell!r:.60}, but repeats count from 0.")
        if (earlier := first.setdefault((key, int(text)), place)) != place:
            raise BadInput(
                f"{earlier} and {place} have the same key {key!r:.80} and the same repeat. A "
                f"spreadsheet may have changed the keys. {_AGAIN}"
            )
        counts[key] += 1
        found.append(int(text))
    return found


def _run(label: str, records: list[dict[str, Any]], places: list[str], is_csv: bool) -> ExportedRun:
    keys = _keys([record.get("key") for record in records], places, is_csv)
    repeats = _repeats([record.get("repeat") for record in records], keys, places)
    columns = {column: None for record in records for column in record}
    scores, raw_scores = (
        {
            column.removeprefix(prefix): _scores([r.get(column) for r in records], places, column)
            for column in columns
            if column.startswith(prefix)
        }
        for prefix in ("score.", "raw_score.")
    )
    # In a table of several runs, a score of the other runs is an empty column for this one.
    scores = {name: cells for name, cells in scores.items() if cells.count(None) < len(cells)}
    from_labels = {
        name
        for name, cells in scores.items()
        if all(value is None for value in raw_scores.get(name, ()))
        and all(
            cell is None or not _is_blank(record.get(f"label.{name}"))
            for cell, record in zip(cells, records, strict=True)
        )
    }
    rows = []
    for number, record in enumerate(records):
        own = {name: cells[number] for name, cells in scores.items()}
        error = "" if _is_blank(record.get("error")) else str(record["error"])
        status = "failed" if error or all(value is None for value in own.values()) else "done"
        if "status" in columns:
            status = _STATUSES.get(str(record.get("status")).strip().lower(), "")
            if not status:
                raise BadInput(
                    f"{places[number]} has the status {record.get('status')!r:.60}, but a status "
                    "is done, failed or pending. Correct or remove the row."
                )
        values = _group(record, "input"), _group(record, "output")
        labels = {
            name: value
            for name, value in own.items()
            if status == "done" and not _is_blank(record.get(f"label.{name}"))
        }
        for name in own.keys() & raw_scores.keys() & labels.keys():
            own[name] = raw_scores[name][number]
        own = {name: value for name, value in own.items() if name not in from_labels}
        rows.append(_Row(keys[number], repeats[number], status, own, error, *values, labels))
    config = _group(records[0], "config")
    marks = _scores(
        [record.get(STOPPED_EARLY_COLUMN) for record in records], places, STOPPED_EARLY_COLUMN
    )
    return ExportedRun(label, rows, config if isinstance(config, dict) else {}, any(marks))


def is_table(path: PathLike, options: StorageOptions = None) -> bool:
    """Whether a path names an exported table. A run's folder may have such a name too."""
    if suffix_of(path) not in TABLE_SUFFIXES:
        return False
    if "://" not in str(path):
        return not os.path.isdir(os.path.expanduser(path))
    return str(path).startswith("http") or not is_run(open_storage(path, options))


def read_table(path: PathLike, options: StorageOptions = None) -> tuple[str, list[ExportedRun]]:
    """Return a table's label and its runs.

    The runs of a folder's export have the paths `<label>/<run>`. Otherwise the path is the label.
    """
    label, data = read_file(path, options)
    records, places = _records(label, data)
    columns = list({column: None for record in records for column in record})
    if "key" not in columns or not any(column.startswith("score.") for column in columns):
        raise BadInput(
            f"{label} needs the column key and a column such as score.correct, but it has: "
            f"{brief(', '.join(columns))}. {_AGAIN}"
        )
    groups: dict[str, list[int]] = defaultdict(list)
    for number, record in enumerate(records):
        groups[f"{label}/{record.get('run')}" if "run" in columns else label].append(number)
    return label, [
        _run(name, [records[n] for n in own], [places[n] for n in own], suffix_of(label) == "csv")
        for name, own in groups.items()
    ]


def open_baseline(path: PathLike, options: StorageOptions = None) -> Run:
    """Open a run, a revision such as `RUN@1`, or the exported table of one run."""
    if not is_table(path, options):
        return open_run(path, storage_options=options)
    label, runs = read_table(path, options)
    if runs[1:]:
        raise BadInput(
            f"{label} holds {len(runs):,} runs, but `until` takes one run as its baseline, also in "
            "a sweep. Export only that run."
        )
    return runs[0]
