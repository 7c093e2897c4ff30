"""`step`: saves a call of any function, which is known by its name and its arguments."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, TypeVar, cast

from evalckpt.calls.adapter import Adapter
from evalckpt.calls.attempt_steps import AttemptSteps
from evalckpt.calls.call import Call
from evalckpt.calls.context import outside_attempt
from evalckpt.calls.owners import active_steps
from evalckpt.calls.saved_call import saved_call
from evalckpt.dependencies.opaque import ArgumentEncoder
from evalckpt.errors import BadInput, Unstorable
from evalckpt.records import objects
from evalckpt.records.decoding import reopen
from evalckpt.records.encoding import NOTHING, TAG, Packed, digest, digest_tree, pack
from evalckpt.records.tags import form_of
from evalckpt.text import warn

T = TypeVar("T")


def step(name: str, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call `function(*args, **kwargs)` and save its value, to return after a crash or an edit.

    Await it if the function is async. Outside a task or a scorer it only calls the function.
    """
    if not isinstance(name, str) or not callable(function):
        raise BadInput("step takes a name, a function, and then the function's arguments.")
    if (steps := active_steps()) is None:
        return function(*args, **kwargs)
    return cast(T, saved_call(steps, _FunctionCall(steps, name, function, args, kwargs)))


class _FunctionCall(Adapter):
    """A call of a user's function. Its changes to `current().metadata` are saved and replayed."""

    def __init__(
        self, steps: AttemptSteps, name: str, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> None:
        self.name = name
        self.arguments = hash_arguments(name, args, kwargs)
        self._scope = steps.scope
        fingerprint, self.reader, self._earlier = steps.scope.fingerprint(function, [args, kwargs])
        self.function = steps.scope.salted(fingerprint)
        self._context = steps.context
        self._function, self._args, self._kwargs = function, args, kwargs
        self._metadata_before: dict[str, str] = {}

    def earlier_function(self) -> str:
        return self._scope.salted(outside_attempt(self._earlier))

    def _metadata_hashes(self) -> dict[str, str]:
        metadata = list(self._context.metadata.items())
        return {name: digest(value, "", lenient=True) for name, value in metadata}

    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self._function)

    def make(self) -> Any:
        if self._context.metadata:
            self._metadata_before = self._metadata_hashes()
        return self._function(*self._args, **self._kwargs)

    def pack(self, returned: Any) -> tuple[Packed, Packed]:
        context = self._context
        value, self._value = pack_value(self.name, context._unwrap(returned))
        if not context.metadata:
            return value, NOTHING
        changed = {
            name: context.metadata[name]
            for name, content in self._metadata_hashes().items()
            if self._metadata_before.get(name) != content
        }
        return value, pack(changed, "metadata", lenient=True) if changed else NOTHING

    def result(self, call: Call, value: Packed, metadata: Packed, is_replay: bool) -> Any:
        if not is_replay:
            return self._value
        self._context.metadata.update(reopen(metadata) or {})
        return replayed_value(self.name, value)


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
