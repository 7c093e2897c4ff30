"""The values that go into and come out of a step: hashing arguments, and storing the result."""

import dataclasses
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from evalckpt.errors import Unstorable
from evalckpt.inspection.opaque import ArgumentEncoder
from evalckpt.records import objects
from evalckpt.records.decoding import reopen
from evalckpt.records.encoding import TAG, Packed, digest, digest_tree, pack
from evalckpt.records.tags import form_of
from evalckpt.runner.job.context import outside_attempt
from evalckpt.text import warn

_MAX_TEXT_LENGTH = 1 << 20
_MAX_ITEMS = 1000


def hash_arguments(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """Return the hash by which a step's arguments are known.

    For arguments that can be stored it equals `digest([*args, kwargs])`.
    """
    arguments = [*args, kwargs]
    try:
        return digest_tree(arguments) if _is_plain_json(arguments) else digest(arguments)
    except (UnicodeEncodeError, RecursionError, Unstorable):
        pass  # The encoder below deals with each of these.
    try:
        # Describing a function reads its source, which is not a file that the task has read.
        return digest_tree(outside_attempt(ArgumentEncoder().encode, arguments, "its arguments"))
    except Unstorable as error:
        raise Unstorable(
            f"Step {name!r:.60}: {error} Or let the function close over that value."
        ) from None


def _is_plain_json(arguments: list[Any]) -> bool:
    """Tell whether the arguments are small, and are already in their canonical form."""
    items = arguments.copy()
    for item in items:  # The members of containers are appended along the way.
        kind = type(item)
        if kind is str:
            if len(item) > _MAX_TEXT_LENGTH:
                return False
        elif kind is dict or kind is list:
            if item:
                if len(items) + len(item) > _MAX_ITEMS or (kind is dict and _needs_tag(item)):
                    return False
                items += item.values() if kind is dict else item
        elif kind is int:
            if item.bit_length() > 63:
                return False
        elif item is not None and kind is not bool:
            return False
    return True


def _needs_tag(mapping: dict[Any, Any]) -> bool:
    return TAG in mapping or "#" in mapping or set(map(type, mapping)) != {str}


def pack_value(name: str, returned: Any) -> tuple[Packed, Any]:
    """Return the stored form of what a step's function returned, and the value for the caller.

    The caller gets the value as read from its stored form, so that a replay gives the same.
    """
    label = f"The value of step {name!r:.60}"
    packed = pack(returned, label)
    if packed.text is not None:
        return packed, returned
    if not packed.is_flat and (lost := next(_unstored_attributes(returned, ""), None)):
        warn(f"{label}{lost} is left out, since it is not a field. Declare it as a field.")
    return packed, reopen(packed, label)


def replayed_value(name: str, value: Packed) -> Any:
    """Return the value of a saved step for the caller."""
    return outside_attempt(reopen, value, f"The value of step {name!r:.60}")


def _unstored_attributes(value: Any, path: str) -> Iterator[str]:
    """Yield the path of each public attribute that a dataclass instance has beside its fields."""
    kind = type(value)
    members: Iterable[tuple[Any, Any]]
    if kind is dict:
        members = value.items()
    elif kind is list or kind is tuple:
        members = enumerate(value)
    elif dataclasses.is_dataclass(kind) and not form_of(kind):
        fields = objects.fields_of(value, "dataclass")
        members = fields.items()
        for name in getattr(value, "__dict__", {}).keys() - fields.keys():
            if not name.startswith("_") and type(getattr(kind, name, None)) is not cached_property:
                yield f"{path}[{name!r}]"
    else:
        return
    for key, member in members:
        if type(member) not in (str, int, float):
            yield from _unstored_attributes(member, f"{path}[{key!r:.60}]")
