"""Taking over the outputs of an imported run, for the examples that `evaluate` is given.

Another tool's examples have fields of their own, so their hashes match none of the user's. An
output is therefore copied to a row that can be seen to be the same question. From then on it is an
ordinary result of that row, and an edit to the row is noticed as any other is.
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
from evalckpt.records.schema import Head, Header, Key, OutputHead
from evalckpt.store.examples import ExampleId, slot_of
from evalckpt.store.read.rules import Rules
from evalckpt.store.rows import DatasetPass
from evalckpt.store.write.copying import RecordCopier
from evalckpt.store.write.journal import Journal
from evalckpt.text import brief, keyword

INSPECT = "Inspect"  # Its examples say which field the model was given, and which is the target.
_SHORTEST_QUOTE = 20  # A shorter text may stand inside a prompt by chance.


def _fields(row: Any) -> Mapping[Any, Any]:
    if (family := objects.family_of(type(row))) not in (None, "enum"):
        row = objects.fields_of(row, str(family))
    return row if isinstance(row, Mapping) else {"": row}


def _texts(value: Any, depth: int = 0) -> Iterator[str]:
    """Its strings and numbers, as text, since a CSV file holds nothing else."""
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
class Orphan:
    """An imported example, with its outputs by repeat."""

    fields: Mapping[Any, Any]
    heads: dict[int, Head] = field(default_factory=dict)
    owner: Key | None = None  # the row that it has gone to


class Adopter:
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
        headers = (header for _, header in self._rules.index.steering(Header))
        return any(header.imported == INSPECT for header in headers)

    @cached_property
    def _by_key(self) -> dict[str, Orphan]:
        """1 and "1" are taken for one key, as tools and files differ in that."""
        rules, found = self._rules, {}
        for slot in list(rules.index.all.heads):
            for head in rules.index.chain(slot):
                if type(head) is not OutputHead or head.identity not in rules.header.adopts:
                    continue
                if (name := str(head.key)) not in found:
                    try:
                        example = unpack(rules.read(head.position).input, rules.read_blob)
                    except Damaged:
                        continue
                    found[name] = Orphan(_fields(example or {}))
                found[name].heads[head.repeat] = head
        return found

    @cached_property
    def _by_text(self) -> dict[str, list[Orphan]]:
        found = defaultdict(list)
        for orphan in self._by_key.values():
            found[max(self._asked(orphan), key=len, default="")].append(orphan)
        return found

    def _asked(self, orphan: Orphan) -> list[str]:
        fields = orphan.fields
        return list(_texts(fields.get("input") if self._is_from_inspect else fields))

    def _shared(self, rows: DatasetPass, orphan: Orphan, row: Any) -> dict[Any, bool]:
        """For each field that both have, whether they agree in it."""
        ours, theirs = _fields(row), orphan.fields
        names = (ours.keys() & theirs.keys()) - {rows.key_field, "id"}
        return {name: _are_equal(ours[name], theirs[name]) for name in names}

    def _is_same_question(self, rows: DatasetPass, orphan: Orphan, row: Any, by_key: bool) -> bool:
        """Equal keys need only be borne out. Without them, the texts must leave no doubt."""
        shared, fields = self._shared(rows, orphan, row), _fields(row)
        given = {name: fields.get(name) for name in rows.inputs or fields if name != rows.key_field}
        seen = given.keys() & {"input", "choices"} if self._is_from_inspect else given
        shared = {name: agrees for name, agrees in shared.items() if name in seen}
        if not all(shared.values()):
            return False
        asked, texts = self._asked(orphan), list(_texts(given))
        if not by_key:
            return {*asked} <= {*texts} or {*texts} <= {*asked}
        # A table with only keys and outputs says nothing of its questions.
        if self._trusts_keys or not asked or (shared and not self._is_from_inspect):
            return True
        longest = max(texts, key=len, default="")
        is_quoted = len(longest) >= _SHORTEST_QUOTE and any(longest in text for text in asked)
        return is_quoted or longest in asked or max(asked, key=len) in texts

    def _has_same_target(self, rows: DatasetPass, orphan: Orphan, row: Any) -> bool:
        target = orphan.fields.get("target") if self._is_from_inspect else None
        is_there = set(filter(None, _texts(target))) <= set(_texts(_fields(row)))
        return is_there and all(self._shared(rows, orphan, row).values())

    def _match(self, rows: DatasetPass, example: ExampleId, row: Any) -> Orphan | None:
        named = self._by_key.get(str(example.key))
        texts = filter(None, _texts(_fields(row)))
        quoted = (orphan for text in texts for orphan in self._by_text.get(text, ()))
        for orphan in chain([named] if named else [], quoted):
            is_free = orphan.owner in (None, example.key)
            if is_free and self._is_same_question(rows, orphan, row, orphan is named):
                orphan.owner = example.key
                return orphan
        return None

    def check(self, rows: DatasetPass) -> None:
        """Refuse a dataset for which everything would be paid again."""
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
        """Give the row its imported outputs, where it has never had a result of its own."""
        rules, orphan = self._rules, self._match(rows, example, row)
        for repeat, head in orphan.heads.items() if orphan else ():
            slot = slot_of(example.key, repeat)
            is_new = not rules.history(slot) and not rules.floor(slot)
            if (
                orphan
                and is_new
                and repeat < (repeats or repeat + 1)
                and rules.are_sound(head.blobs)
            ):
                self._copy(head, example, row, self._has_same_target(rows, orphan, row), loose)

    def _copy(self, head: Head, example: ExampleId, row: Any, is_scored: bool, loose: bool) -> None:
        rules, packed = self._rules, pack(row, "the example", True)
        record = rules.read(head.position)
        record.id, record.identity, record.loose = self._new_id(), rules.stamp, loose
        record.key, record.hash, record.whole = example.key, example.hash, example.stored_whole
        record.input, record.input_blobs = Raw(packed.json), self._store_blobs(packed)
        if not is_scored:
            record.scores = record.explanations = None
        self._copier.append(record, rules.read_blob)
        self._copier.cancel_seconds(rules.stamp)
        self.adopted += 1
