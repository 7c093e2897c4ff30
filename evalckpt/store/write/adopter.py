"""Copies the outputs of an imported run to the examples that `evaluate` is given.

Another tool's examples have other fields, so their hashes match none of the user's rows. An output
is therefore copied to a row whose text shows that it is the same question. The copy is an ordinary
result of that row, so a later edit to the row is noticed as usual.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

from msgspec import Raw

from evalckpt.errors import BadInput, Damaged
from evalckpt.records import objects
from evalckpt.records.decoding import unpack
from evalckpt.records.encoding import Packed, pack
from evalckpt.records.example_credentials import ExampleCredentials
from evalckpt.records.schema import Header, Key, OutputEntry, ResultEntry
from evalckpt.store.examples import ExampleId, slot_of
from evalckpt.store.read.rules import Rules
from evalckpt.store.rows import DatasetPass
from evalckpt.store.write.copying import RecordCopier
from evalckpt.store.write.journal import Journal
from evalckpt.text import brief, keyword

INSPECT = "Inspect"  # Inspect's examples say which field is the input and which is the target.
_SHORTEST_QUOTE = 20  # A shorter text may occur in a prompt by chance.


def _fields(row: Any) -> Mapping[Any, Any]:
    if (family := objects.family_of(type(row))) not in (None, "enum"):
        row = objects.fields_of(row, str(family))
    return row if isinstance(row, Mapping) else {"": row}


def _texts(value: Any, depth: int = 0) -> Iterator[str]:
    """Yield a value's strings and numbers, all as text, since a CSV file holds only text."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str | int | float):
        yield str(value).strip()
    elif isinstance(value, Mapping | list | tuple) and depth < 8:
        members = value.items() if isinstance(value, Mapping) else enumerate(value)
        for name, member in members:
            if name != "role":
                yield from _texts(member, depth + 1)


def _are_equal(a: Any, b: Any) -> bool:
    first, second = (list(filter(None, _texts(value))) for value in (a, b))
    return sorted(first) == sorted(second) if isinstance(a, Mapping) else first == second


@dataclass
class ImportedExample:
    """An imported example, with its outputs by repeat."""

    fields: Mapping[Any, Any]
    outputs: dict[int, ResultEntry] = field(default_factory=dict)
    owner: Key | None = None  # the key of the user's row that it was matched to


class Adopter:
    """Matches the user's rows to imported examples. `adopted` counts the outputs copied."""

    def __init__(
        self,
        rules: Rules,
        journal: Journal,
        new_id: Callable[[], int],
        store_blobs: Callable[[Packed], list[str] | None],
        trusts_keys: bool,
    ) -> None:
        self.adopted = 0
        self._trusts_keys = trusts_keys
        self._rules = rules
        self._copier = RecordCopier(journal, rules.index.blobs)
        self._new_id = new_id
        self._store_blobs = store_blobs

    @cached_property
    def _is_from_inspect(self) -> bool:
        headers = (header for _, header in self._rules.index.control_records(Header))
        return any(header.imported == INSPECT for header in headers)

    @cached_property
    def _by_key(self) -> dict[str, ImportedExample]:
        """The imported examples by key. Keys are text, since tools differ on 1 and "1"."""
        rules, found = self._rules, {}
        for slot in list(rules.index.all.results):
            for entry in rules.index.chain(slot):
                if type(entry) is not OutputEntry or entry.identity not in rules.header.adopts:
                    continue
                if (name := str(entry.key)) not in found:
                    try:
                        example = unpack(rules.read(entry.position).input, rules.read_blob)
                    except Damaged:
                        continue
                    found[name] = ImportedExample(_fields(example or {}))
                found[name].outputs[entry.repeat] = entry
        return found

    @cached_property
    def _by_text(self) -> dict[str, list[ImportedExample]]:
        found = defaultdict(list)
        for imported in self._by_key.values():
            found[max(self._question_texts(imported), key=len, default="")].append(imported)
        return found

    def _question_texts(self, imported: ImportedExample) -> list[str]:
        fields = imported.fields
        return list(_texts(fields.get("input") if self._is_from_inspect else fields))

    def _agreement(self, rows: DatasetPass, imported: ImportedExample, row: Any) -> dict[Any, bool]:
        """For each field that the row and the imported example share, whether the values agree."""
        ours, theirs = _fields(row), imported.fields
        names = (ours.keys() & theirs.keys()) - {rows.key_field, "id"}
        return {name: _are_equal(ours[name], theirs[name]) for name in names}

    def _is_same_question(
        self, rows: DatasetPass, imported: ImportedExample, row: Any, by_key: bool
    ) -> bool:
        """Whether a row asks the same as an imported example.

        If the keys are equal, some agreement in the texts is enough. Otherwise one side must have
        all the texts of the other.
        """
        shared, fields = self._agreement(rows, imported, row), _fields(row)
        given = {name: fields.get(name) for name in rows.inputs or fields if name != rows.key_field}
        seen = given.keys() & {"input", "choices"} if self._is_from_inspect else given
        shared = {name: agrees for name, agrees in shared.items() if name in seen}
        if not all(shared.values()):
            return False
        asked, texts = self._question_texts(imported), list(_texts(given))
        if not by_key:
            return {*asked} <= {*texts} or {*texts} <= {*asked}
        # A table with only keys and outputs says nothing of its questions.
        if self._trusts_keys or not asked or (shared and not self._is_from_inspect):
            return True
        longest = max(texts, key=len, default="")
        is_quoted = len(longest) >= _SHORTEST_QUOTE and any(longest in text for text in asked)
        return is_quoted or longest in asked or max(asked, key=len) in texts

    def _has_same_target(self, rows: DatasetPass, imported: ImportedExample, row: Any) -> bool:
        target = imported.fields.get("target") if self._is_from_inspect else None
        is_there = set(filter(None, _texts(target))) <= set(_texts(_fields(row)))
        return is_there and all(self._agreement(rows, imported, row).values())

    def _match(self, rows: DatasetPass, example: ExampleId, row: Any) -> ImportedExample | None:
        named = self._by_key.get(str(example.key))
        texts = filter(None, _texts(_fields(row)))
        quoted = (imported for text in texts for imported in self._by_text.get(text, ()))
        for imported in chain([named] if named else [], quoted):
            is_free = imported.owner in (None, example.key)
            if is_free and self._is_same_question(rows, imported, row, imported is named):
                imported.owner = example.key
                return imported
        return None

    def check(self, rows: DatasetPass) -> None:
        """Refuse a dataset that matches no imported example, since all would be paid for again."""
        if not (rows.is_sequence and rows.ids and self._by_key):
            return
        if not any(self._match(rows, example, row) for example, row in rows.rows()):
            key, first = next(iter(self._by_key.items()))
            raise BadInput(
                f"None of the examples is one of those that were imported into "
                f"{self._rules.index.storage.label}, whose first has the key {key!r:.40} and is "
                f"{brief(repr(dict(first.fields)), 200)}. The run is untouched. Give the same "
                f"questions, with {keyword('key')} for the field with those keys, or use a new "
                f"path. {keyword('on_change', repr('keep'), 'keep')} goes by the keys alone."
            )

    def offer(
        self, rows: DatasetPass, example: ExampleId, row: Any, repeats: int | None, loose: bool
    ) -> None:
        """Copy the row's imported outputs to those of its repeats that have never had a result."""
        rules, imported = self._rules, self._match(rows, example, row)
        if imported is None:
            return
        for repeat, entry in imported.outputs.items():
            slot = slot_of(example.key, repeat)
            is_new = not rules.history(slot) and not rules.highest_min_generation(slot)
            is_wanted = not repeats or repeat < repeats
            if is_new and is_wanted and rules.are_intact(entry.blobs):
                self._copy(entry, example, row, self._has_same_target(rows, imported, row), loose)

    def _copy(
        self, entry: ResultEntry, example: ExampleId, row: Any, keeps_scores: bool, loose: bool
    ) -> None:
        rules, packed = self._rules, pack(row, "the example", True, ExampleCredentials())
        record = rules.read(entry.position)
        record.id, record.identity, record.loose = self._new_id(), rules.stamp, loose
        record.key, record.hash, record.whole = example.key, example.hash, example.stored_whole
        record.input, record.input_blobs = Raw(packed.json), self._store_blobs(packed)
        if not keeps_scores:
            record.scores = record.explanations = None
        self._copier.append(record, rules.read_blob)
        self._copier.cancel_seconds(rules.stamp)
        self.adopted += 1
