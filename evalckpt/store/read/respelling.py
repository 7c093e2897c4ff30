"""Knowing an example again when its hash has changed although it has not.

That happens when pandas spells a gap or a time zone otherwise, when fingerprints of version 1 saw
a value otherwise, and when an output was saved for the whole example and `inputs` is now given.
The example then keeps the id that the run has for it.
"""

import datetime as dt
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice, product
from typing import Any

from evalckpt.compat import v1_values
from evalckpt.errors import EvalckptError
from evalckpt.records.encoding import digest
from evalckpt.records.schema import IDENTITY_DIGITS, Header, OutputHead
from evalckpt.store.examples import ExampleId
from evalckpt.store.read.dataset import Known
from evalckpt.store.read.result import Result
from evalckpt.store.read.rules import Rules
from evalckpt.store.rows import DatasetPass, member_of

_MOST_SPELLINGS = 64


def _digest(value: Any) -> str:
    return digest(value, lenient=True)


def _spellings_of_cell(value: Any) -> list[Any]:
    if value is None or (type(value) is float and math.isnan(value)):
        return [None, math.nan]
    if type(value).__name__ == "Timestamp" and value.tzinfo is not None:
        from zoneinfo import ZoneInfo

        if name := getattr(value.tzinfo, "zone", None):  # pytz's, whose name was never hashed
            return [value, value.tz_convert(ZoneInfo(name))]
        return [value, value.tz_convert(dt.timezone(value.utcoffset()))]
    return [value]


def _spellings_of_row(row: dict[Any, Any]) -> Iterator[dict[Any, Any]]:
    choices = list(map(_spellings_of_cell, row.values()))
    for cells in ([choice[-1] for choice in choices], *islice(product(*choices), _MOST_SPELLINGS)):
        yield dict(zip(row, cells, strict=True))


class Respeller:
    def __init__(self, rules: Rules, known: Known, rows: DatasetPass, is_loop: bool) -> None:
        self._rules = rules
        self._known = dict(known)
        self._rows = rows
        self._is_loop = is_loop
        headers = rules.index.steering(Header)
        self._loops = {writer for writer, header in headers if header.task is None}

    def _input_hash(self, row: Any, hash_of: Callable[[Any], str] = _digest) -> str:
        inputs = self._rows.inputs
        return hash_of({n: member_of(row, n) for n in inputs} if inputs else row)

    def _saved(self, example: ExampleId, content: str) -> ExampleId | None:
        """What the run has under the key that the example would have with this hash."""
        key = (
            example.key if self._rows.has_keys else str(example.key).replace(example.hash, content)
        )
        return self._known.get(key)

    def respell(self, example: ExampleId, row: Any) -> ExampleId:
        if self._known.get(example.key) == example or (
            self._rows.has_keys and example.key not in self._known
        ):
            return example
        for spelled in _spellings_of_row(row) if self._rows.is_frame else [row]:
            for hash_of in (_digest, v1_values.digest):
                content = self._input_hash(spelled, hash_of)
                if (saved := self._saved(example, content)) and saved.hash == content:
                    if saved.whole == hash_of(spelled):
                        return saved
                    example = ExampleId(saved.key, content, example.whole)
        return self._answered_whole(example) if self._rows.inputs else example

    def _answered_whole(self, example: ExampleId) -> ExampleId:
        saved, rules = self._saved(example, example.whole), self._rules
        head = saved and rules.head(saved.key, saved.hash)
        if not saved or type(head) is not OutputHead or head.hash != head.whole:
            return example
        # This task itself may have used the other fields. For other code, the user says it did not.
        is_kept = head.identity[:IDENTITY_DIGITS] != rules.header.identity
        if self._is_loop or is_kept or rules.index.files.writer(head.position) in self._loops:
            with suppress(EvalckptError, LookupError, AttributeError):
                if (
                    head.whole == example.whole
                    or self._input_hash(Result(rules, head, head.whole).input) == example.hash
                ):
                    return ExampleId(saved.key, saved.hash, example.whole)
        return example
