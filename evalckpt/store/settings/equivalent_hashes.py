"""Recognises an unchanged example whose hash has changed, and gives it the id that the run has.

An example can have an equivalent hash for three reasons: another version of pandas represents a
missing value or a time zone differently, the run has hashes from an earlier release, or the output
was saved for the whole example and `inputs` has been given since. Earlier releases also hashed
an example with its credentials, which may have been changed since.
"""

import datetime as dt
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice, product
from typing import Any

from evalckpt.compat import v1_values
from evalckpt.errors import EvalckptError
from evalckpt.records.encoding import digest
from evalckpt.records.example_credentials import ExampleCredentials
from evalckpt.records.schema import IDENTITY_DIGITS, Header, Key, OutputEntry
from evalckpt.store.examples import ExampleId
from evalckpt.store.read.dataset import Known
from evalckpt.store.read.result import Result
from evalckpt.store.read.rules import Rules
from evalckpt.store.rows import DatasetPass, member_of

_MAX_EQUIVALENT_ROWS = 64


def _digest(value: Any) -> str:
    return digest(value, lenient=True, credentials=ExampleCredentials())


def _digest_with_credentials(value: Any) -> str:
    return digest(value, lenient=True)


def _equivalent_cells(value: Any) -> list[Any]:
    if value is None or (type(value) is float and math.isnan(value)):
        return [None, math.nan]
    if type(value).__name__ == "Timestamp" and value.tzinfo is not None:
        from zoneinfo import ZoneInfo

        if name := getattr(value.tzinfo, "zone", None):  # A pytz zone's name was never hashed.
            return [value, value.tz_convert(ZoneInfo(name))]
        return [value, value.tz_convert(dt.timezone(value.utcoffset()))]
    return [value]


def _equivalent_rows(row: dict[Any, Any]) -> Iterator[dict[Any, Any]]:
    choices = list(map(_equivalent_cells, row.values()))
    for cells in (
        [choice[-1] for choice in choices],
        *islice(product(*choices), _MAX_EQUIVALENT_ROWS),
    ):
        yield dict(zip(row, cells, strict=True))


class EquivalentHashes:
    """Tries the equivalent hashes of each row whose own hash the run does not have."""

    def __init__(self, rules: Rules, known: Known, rows: DatasetPass, is_loop: bool) -> None:
        self._rules = rules
        self._known = dict(known)
        self._rows = rows
        self._is_loop = is_loop
        self._taken: set[Key] = set()  # the saved keys that have been matched to a row already
        headers = rules.index.control_records(Header)
        self._loop_writers = {writer for writer, header in headers if header.task is None}

    def _input_hash(self, row: Any, hash_of: Callable[[Any], str] = _digest) -> str:
        inputs = self._rows.inputs
        return hash_of({n: member_of(row, n) for n in inputs} if inputs else row)

    def _saved_id(self, example: ExampleId, input_hash: str) -> ExampleId | None:
        """Return the run's id for the key that the example would have with this input hash."""
        key = (
            example.key
            if self._rows.has_keys
            else str(example.key).replace(example.hash, input_hash)
        )
        return self._known.get(key)

    def known_id(self, example: ExampleId, row: Any) -> ExampleId:
        """Return the id that the run has for this row, or `example` if the row is new or edited."""
        if self._known.get(example.key) == example or (
            self._rows.has_keys and example.key not in self._known
        ):
            if self._rows.credentials.found:
                self._taken.add(example.key)
            return example
        if not self._rows.credentials.found:
            return self._match(example, row, (_digest, v1_values.digest))
        found = self._match(example, row, (_digest, _digest_with_credentials, v1_values.digest))
        if self._known.get(found.key) != found or found.key in self._taken:
            found = self._match_stored(example) or (example if found.key in self._taken else found)
        self._taken.add(found.key)
        return found

    def _rehashed(self, saved: ExampleId) -> ExampleId | None:
        """Return the id that a saved example would get today, which leaves out its credentials."""
        for entry in self._rules.index.chain(saved.key):
            with suppress(EvalckptError, LookupError, AttributeError):
                if entry.hash == saved.hash:
                    stored = Result(self._rules, entry, saved.whole).input
                    if self._was_given_alike(saved, stored):
                        return ExampleId(saved.key, self._input_hash(stored), _digest(stored))
        return None

    def _was_given_alike(self, saved: ExampleId, stored: Any) -> bool:
        """Whether the saved hash covers the fields that the task is given now, and no others."""
        if self._rows.inputs is None:
            return saved.hash == saved.whole
        hashes = _digest, _digest_with_credentials, v1_values.digest
        if any(self._input_hash(stored, hash_of) == saved.hash for hash_of in hashes):
            return True
        # An old hash covered the credential, so it cannot be recomputed if the record hides that.
        is_hidden = _digest(stored) == _digest_with_credentials(stored)
        return is_hidden and saved.hash != saved.whole and _digest(stored) != saved.whole

    @cached_property
    def _by_stored_input(self) -> dict[str, list[ExampleId]]:
        """The rehashed ids of the examples that no row has, by their input hash."""
        present = {one.key for one in self._rows.ids} if self._rows.is_sequence else ()
        found = defaultdict(list)
        for saved in self._known.values():
            if saved.key not in present and (rehashed := self._rehashed(saved)):
                found[rehashed.hash].append(rehashed)
        return found

    def _match_stored(self, example: ExampleId) -> ExampleId | None:
        """Match a saved example that differs only in its credentials."""
        if example.key in self._known:
            candidates = [self._rehashed(self._known[example.key])]
        else:
            candidates = [*self._by_stored_input.get(example.hash, ())]
        for rehashed in candidates:
            if rehashed and rehashed.hash == example.hash and rehashed.key not in self._taken:
                saved = self._known[rehashed.key]
                is_same = rehashed.whole == example.whole
                return saved if is_same else ExampleId(saved.key, saved.hash, example.whole)
        return None

    def _match(
        self, example: ExampleId, row: Any, hashes: tuple[Callable[[Any], str], ...]
    ) -> ExampleId:
        for equivalent in _equivalent_rows(row) if self._rows.is_frame else [row]:
            for hash_of in hashes:
                input_hash = self._input_hash(equivalent, hash_of)
                if (saved := self._saved_id(example, input_hash)) and saved.hash == input_hash:
                    if saved.whole == hash_of(equivalent):
                        return saved
                    example = ExampleId(saved.key, input_hash, example.whole)
        return self._match_whole_example(example) if self._rows.inputs else example

    def _match_whole_example(self, example: ExampleId) -> ExampleId:
        """Match an output that was saved for the whole example, before `inputs` was given."""
        saved, rules = self._saved_id(example, example.whole), self._rules
        entry = saved and rules.entry(saved.key, saved.hash)
        if not saved or type(entry) is not OutputEntry or entry.hash != entry.whole:
            return example
        # If this very task made the output, it may have used the fields outside `inputs`. For the
        # output of a loop or of kept settings, `inputs` is the user's word that they were not used.
        is_kept = entry.identity[:IDENTITY_DIGITS] != rules.header.identity
        if (
            self._is_loop
            or is_kept
            or rules.index.files.writer(entry.position) in self._loop_writers
        ):
            with suppress(EvalckptError, LookupError, AttributeError):
                if (
                    entry.whole == example.whole
                    or self._input_hash(Result(rules, entry, entry.whole).input) == example.hash
                ):
                    return ExampleId(saved.key, saved.hash, example.whole)
        return example
