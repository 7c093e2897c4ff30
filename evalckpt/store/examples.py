"""Naming examples by key, repeat and shard, and copying examples for users' code."""

import copy
import operator
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

from msgspec import Struct

from evalckpt.errors import BadInput
from evalckpt.records.objects import family_of
from evalckpt.records.schema import ExampleEntry, Key, ResultEntry
from evalckpt.records.tags import form_of
from evalckpt.text import encodable

Shard = tuple[int, int]
# One repeat of one example. The first repeat is the bare key, which saves memory.
Slot = Key | tuple[Key, int]

_ATOMS = frozenset({str, int, float, bool, bytes, type(None)})
LONGEST_KEY = 16_000


class ExampleId(Struct, frozen=True, gc=False):
    """An example's key, its input hash, and the hash of the whole example.

    The input hash covers what the task is given. Both hashes are empty for an output that was saved
    with no input.
    """

    key: Key
    hash: str
    whole: str

    @property
    def stored_whole(self) -> str:
        """The hash of the whole example as records have it: empty if it equals the input hash."""
        return "" if self.whole == self.hash else self.whole


def id_of(record: ResultEntry | ExampleEntry) -> ExampleId:
    """Return the example that a record was made for."""
    return ExampleId(record.key, record.hash, record.whole or record.hash)


def slot_of(key: Key, repeat: int) -> Slot:
    return (key, repeat) if repeat else key


def key_of(slot: Slot) -> Key:
    return slot[0] if isinstance(slot, tuple) else slot


def as_key(key: Any, where: str = "The key") -> Key:
    if isinstance(key, str):
        text = str.__str__(key)
        if len(text) <= LONGEST_KEY and encodable(text) == text:
            return text
        raise BadInput(f"{where} is over {LONGEST_KEY:,} characters, or not valid Unicode.")
    if not isinstance(key, bool) and hasattr(key, "__index__"):
        if abs(number := operator.index(key)) < 1 << 256:
            return number
        raise BadInput(f"{where} is too large an integer. Use a str.")
    raise BadInput(f"{where} is {key!r:.60}, but a key must be a str or an int.")


def as_shard(shard: Any) -> Shard | None:
    if shard is None:
        return None
    if isinstance(shard, Sequence) and [type(n) for n in shard] == [int, int]:
        index, count = shard
        if 0 <= index < count:
            return index, count
    raise BadInput(f"shard must be (index, count) with 0 <= index < count, not {shard!r:.60}.")


def lock_name_of(shard: Shard | None) -> str:
    return f"shard-{shard[0]}-of-{shard[1]}" if shard else "all"


def in_shard(key: Key, shard: Shard | None) -> bool:
    if shard is None:
        return True
    spelled = f"s{key}" if isinstance(key, str) else f"i{key}"
    return int.from_bytes(sha256(spelled.encode()).digest()[:8], "big") % shard[1] == shard[0]


def clone(value: Any) -> Any:
    """Return a copy that user code may change freely. Parts that cannot be copied are shared."""
    kind = type(value)
    if kind in _ATOMS:
        return value
    if kind is dict and {*map(type, value.values())} <= _ATOMS:
        return value.copy()
    try:
        return _clone(value, {})
    except RecursionError:
        return value


def _clone(value: Any, made: dict[int, Any]) -> Any:
    kind = type(value)
    if kind in _ATOMS or id(value) in made:
        return made.get(id(value), value)
    if kind is dict:
        fields = made[id(value)] = {}
        fields.update((name, _clone(member, made)) for name, member in value.items())
    elif kind is list:
        items = made[id(value)] = []
        items.extend(_clone(item, made) for item in value)
    elif form_of(kind) or family_of(kind):
        try:
            made[id(value)] = copy.deepcopy(value)
        except Exception:  # A user's class may raise any error when it is copied.
            return value
    return made.get(id(value), value)
