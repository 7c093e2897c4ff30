"""Says which fields of the examples have changed, if most of a run must therefore be redone."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from evalckpt.errors import Damaged
from evalckpt.records import objects
from evalckpt.records.encoding import digest
from evalckpt.records.example_credentials import ExampleCredentials
from evalckpt.records.schema import OutputEntry
from evalckpt.store.examples import ExampleId
from evalckpt.store.read.dataset import Known
from evalckpt.store.read.result import Result
from evalckpt.store.read.rules import Rules
from evalckpt.store.rows import DatasetPass
from evalckpt.text import brief, keyword

_SAMPLE = 64  # how many saved outputs are looked at
_MOST_SEARCHED = 4096  # A large run with few outputs is not searched for them all.
_DEPTH = 3

Hashes = dict[str, str]  # of an example's fields, by their dotted names


def _hashes(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, str]]:
    if (family := objects.family_of(type(value))) not in (None, "enum"):
        value = objects.fields_of(value, str(family))
    if isinstance(value, Mapping) and value and depth < _DEPTH:
        for key, member in ExampleCredentials().hide(dict(value)).items():
            yield from _hashes(member, f"{name}.{key}" if name else str(key), depth + 1)
    elif name:
        yield name, digest(value, lenient=True, credentials=ExampleCredentials())


class EditedFields:
    """Compares rows with the examples that the run had, before the new dataset is recorded."""

    def __init__(self, rules: Rules, before: Known, rows: DatasetPass) -> None:
        self._rules = rules
        self._before = before
        self._rows = rows

    def in_sequence(self) -> str:
        """Return a note if most saved outputs are for examples that were edited, or else ""."""
        rows, before = self._rows, list(self._before.values())
        now = {one.key: (number, one.hash) for number, one in enumerate(rows.ids)}

        def edited_row(place: int) -> int | None:
            """Return the number of an earlier example's row now, if the example was edited."""
            old = before[place]
            if old.key in now:
                return now[old.key][0] if now[old.key][1] != old.hash else None
            # Without keys, an edited example is a new one in the place of one that is gone.
            has_successor = not rows.has_keys and place < len(now)
            return place if has_successor and rows.ids[place].key not in self._before else None

        if all(edited_row(place) is None for place in range(len(before))):
            return ""  # No record is read if examples were only added, removed or moved.
        done = self._sample_with_outputs(before)
        edited = {n: before[place] for place in done if (n := edited_row(place)) is not None}
        if 2 * len(edited) <= len(done):
            return ""
        numbers = sorted(edited)
        pairs = zip(numbers, rows.rows(numbers), strict=True)
        fields = self._describe([(edited[number], row) for number, (_, row) in pairs])
        return fields and f"Most finished examples will run again, because {fields}"

    def in_first_row(self, example: ExampleId, row: Any) -> str:
        """Return a note if a stream's first row was edited. The others cannot be known yet."""
        old = self._before.get(example.key)
        if old is None and not self._rows.has_keys:
            old = next(iter(self._before.values()), None)
        if old is None or old.hash == example.hash or not self._has_output(old):
            return ""
        fields = self._describe([(old, row)])
        return fields and f"The first example will run again, and so may the rest, because {fields}"

    def _has_output(self, example: ExampleId) -> bool:
        return bool(example.hash) and (
            type(self._rules.entry(example.key, example.hash)) is OutputEntry
        )

    def _sample_with_outputs(self, before: list[ExampleId]) -> list[int]:
        """Return some places that have outputs, spread evenly over all such places."""
        for size in (_SAMPLE, _MOST_SEARCHED):
            places = range(0, len(before), 1 + len(before) // size)
            done = [place for place in places if self._has_output(before[place])]
            if 2 * len(done) > len(places):
                break
        return done[:: 1 + len(done) // _SAMPLE]

    def _given(self, row: Any) -> Hashes:
        inputs = self._rows.inputs
        return {
            name: content
            for name, content in _hashes(row)
            if inputs is None or any(f"{name}.".startswith(f"{one}.") for one in inputs)
        }

    def _describe(self, pairs: list[tuple[ExampleId, Any]]) -> str:
        compared: list[tuple[Hashes, Hashes]] = []
        for old, row in pairs:
            with suppress(Damaged):
                entry = self._rules.entry(old.key, old.hash)
                if entry and (saved := Result(self._rules, entry, old.whole).input) is not None:
                    compared.append((self._given(saved), self._given(row)))
        changes = Counter(n for a, b in compared for n in a | b if a.get(n) != b.get(n))
        names = [name for name, times in changes.most_common() if 2 * times > len(compared)]
        # Rows without keys may also have moved, and then any field seems to have changed. So prefer
        # the fields that had the same value in every saved row.
        shared = [name for name in names if len({a.get(name) for a, _ in compared}) == 1]
        names = (not self._rows.has_keys and shared) or names or list(changes)
        if not names:
            return ""
        shown = brief(", ".join(map(repr, names)), 200)
        subject = f"the fields {shown} have" if names[1:] else f"the field {shown} has"
        return (
            f"{subject} changed. If the outputs do not depend on that, stop and undo the change: "
            "the saved outputs then count again. A field that is left out of "
            f"{keyword('inputs', '[...]')} can change without a call of the task."
        )
