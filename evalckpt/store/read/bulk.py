"""Reading the values of many results at once, for exports and data frames.

Most outputs are plain JSON, and their line has everything except the scores, which the result table
has. Such lines are fetched many at a time, and each is decoded once. Any other row is read through
its `Result`.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from itertools import count
from typing import Any

import msgspec

from evalckpt.errors import Damaged
from evalckpt.records.schema import UNDECODABLE, Key, Moment, ResultEntry
from evalckpt.store.index.table import Rows
from evalckpt.store.read.result import Result, read_fields
from evalckpt.store.read.view import View

# The members of `Values` to read, each with its fields or `None` for all.
Wanted = Mapping[str, Collection[str] | None]

_STEPS = ("steps", "score_steps")
LABEL_MEMBERS = ("raw_score", "label", "label_note")
_ROWS_AT_ONCE = 512
_BLOB_BYTES_AT_ONCE = 8 << 20


class Values(msgspec.Struct, gc=False):
    """The values that a table can show for one result. `seconds` is valid only with `started`."""

    key: Key
    repeat: int = 0
    input: Any = None
    output: Any = None
    metadata: Any = None
    usage: dict[str, int | float] | None = None
    seconds: float = 0.0
    started: Moment | None = None
    # An output's line does not have the following members.
    status: str = "done"
    error: str | None = None
    score: Any = None
    raw_score: Any = None  # only of the scores that have labels anywhere in the run
    label: Any = None
    label_note: Any = None
    score_error: Any = None
    explanation: Any = None
    # A record's own `steps` has only call ids. The unused name keeps msgspec from decoding it here.
    steps: Any = msgspec.field(default=None, name="decoded steps")
    score_steps: Any = None
    run: str | None = None  # with `config`, only in a table of many runs
    config: Any = None
    is_json: bool = True  # whether the values are known to be strict JSON
    damage: Any = None


_decode = msgspec.json.Decoder(Values).decode


def _stored_value(result: Result, name: str, fields: Collection[str] | None) -> Any:
    """Read a value that may have a damaged blob. Steps are given as dicts."""
    if name == "steps":
        return list(map(vars, result.steps))
    if name == "score_steps":
        return {scorer: list(map(vars, steps)) for scorer, steps in result.score_steps.items()}
    return read_fields(result, name, fields)


def values_of(result: Result, wanted: Wanted) -> Values:
    """Read the wanted values of one result."""
    values = Values(result.key, result.repeat, status=result.status, is_json=False)
    for name, fields in wanted.items():
        if name in ("input", "output", "metadata", *_STEPS):
            try:
                setattr(values, name, _stored_value(result, name, fields))
            except Damaged as error:
                values.damage = error
        elif name in ("seconds", "started") and result.started:
            values.seconds, values.started = result.seconds or 0.0, result.started.timestamp()
        elif name == "error":
            values.error = str(result.error) if result.error else None
        elif name == "score":
            values.score = result.scores
        elif name == "score_error":
            values.score_error = {scorer: str(e) for scorer, e in result.score_errors.items()}
        elif name == "explanation":
            values.explanation = result.explanations
        elif name == "usage":
            values.usage = result.usage
    return values


def read_values(
    view: View, result_table: Rows, entry_at: Callable[[int], ResultEntry], wanted: Wanted
) -> Iterator[list[Values]]:
    """Yield the values of the rows in order, a few megabytes at a time."""
    batches = _read_batches(view, result_table, entry_at, wanted)
    names = sorted({label.score for label in view.labels()})
    if not names or wanted.keys().isdisjoint(LABEL_MEMBERS):
        yield from batches
        return
    rows, scored = count(), [name for name in names if name not in view.label_only_scores]
    for batch in batches:
        for values, row in zip(batch, rows, strict=False):
            labels = result_table.labels_of(row)
            raw = values.score or result_table.scores_of(row)
            raw = raw | {label.score: label.raw_value for label in labels}
            values.raw_score = {name: raw.get(name) for name in scored}
            values.label = dict.fromkeys(names) | {label.score: label.value for label in labels}
            values.label_note = {label.score: label.note for label in labels if label.note}
        yield batch


def _read_batches(
    view: View, result_table: Rows, entry_at: Callable[[int], ResultEntry], wanted: Wanted
) -> Iterator[list[Values]]:
    index = view.rules.index
    needs_results = any(name in wanted for name in ("explanation", *_STEPS))
    is_plain = [
        shape.has_input and not shape.score_errors and not needs_results
        for shape in result_table.shapes
    ]
    scores = [None if shape.has_numbers else dict(shape.scores) for shape in result_table.shapes]
    for start in range(0, len(result_table), _ROWS_AT_ONCE):
        rows = range(start, min(start + _ROWS_AT_ONCE, len(result_table)))
        codes = result_table.codes_of(rows)
        plain = [row for row in rows if is_plain[codes[row - start]]]
        lines: dict[int, bytes] = {}
        with suppress(Damaged):  # The damaged row reports the error itself, below.
            lines.update(
                zip(plain, index.files.lines(result_table.positions_of(plain)), strict=True)
            )
        batch: list[Values] = []
        limit = index.blobs.bytes_read + _BLOB_BYTES_AT_ONCE
        for row in rows:
            line, values = lines.get(row), None
            # The line must have no tagged value. Looking for the single byte `$` first is quicker.
            if line and (0x24 not in line or b'"$"' not in line):
                try:
                    values = _decode(line)
                except UNDECODABLE:
                    values = None
            if values and values.input is not None:
                values.score = scores[codes[row - start]] or result_table.scores_of(row)
                batch.append(values)
                continue
            batch.append(values_of(view.result(entry_at(row)), wanted))
            if index.blobs.bytes_read > limit:
                yield batch
                batch, limit = [], index.blobs.bytes_read + _BLOB_BYTES_AT_ONCE
        if batch:
            yield batch
