"""Hashing a step's arguments when some are opaque: code, clients, locks and the like.

An opaque value has no stored form, so a description is hashed in its place. The description must
be the same in the next process, and must tell two objects of one class apart:

- A function is described by its name, its code and the values that it closes over.
- A class is described by its name and its members, and a pydantic model by its schema.
- Any other object is described by its class and its settings, without credentials.

An object keeps the description that it had when it was first seen. A replayed step does not repeat
its side effects, so a counter inside a client must not change the hash of the next step.
"""

import copyreg
import inspect
import sys
import typing
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import suppress
from functools import lru_cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from evalckpt.dependencies import members, operational, source
from evalckpt.dependencies.fingerprints import Declared
from evalckpt.dependencies.origins import looks_volatile
from evalckpt.dependencies.project import is_installed, namespace_of
from evalckpt.records import objects
from evalckpt.records.encoding import TAG, Encoder, digest_tree
from evalckpt.records.secrets import HIDDEN, is_secret_value
from evalckpt.records.tags import form_of

_LEVELS = 4  # How many objects deep a description goes: a resource, its client, the client's URL.
_MAX_ITEMS = 1000  # A larger table in a library's object, such as a vocabulary, counts by size.
_LOGIN_NAMES = ("auth", "cookies")  # These hold credentials in the sessions of HTTP libraries.
_SCALAR_VALUES: dict[type, Callable[[Any], Any]] = {
    str: str.__str__,
    int: int.__index__,
    float: float.__float__,
    bytes: lambda value: bytes(memoryview(value)),
}

# The hash of each live object's first description, by the object's id and the levels described.
_first_seen: dict[tuple[int, int], str] = {}


class ArgumentEncoder(Encoder):
    """Gives the canonical form of values, with a description in place of each opaque one."""

    def __init__(self, levels: int = _LEVELS, is_current: bool = False) -> None:
        # What lies inside an opaque value is never refused, and its credentials are left out.
        is_inside = levels < _LEVELS
        super().__init__(canonical=True, lenient=is_inside, secrets=[] if is_inside else None)
        self.opaque: list[tuple[str, Any]] = []  # each with the hash of its description
        self._levels = levels
        self._is_current = is_current  # whether to describe objects afresh

    def _dict(self, value: dict[Any, Any], depth: int) -> Any:
        return super()._dict(value.copy(), depth)  # Another thread may be using a shared client.

    def _tagged(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if form_of(kind) or objects.family_of(kind) or _hides_data(kind):
            return super()._tagged(value, depth)
        if is_secret_value(value):
            return HIDDEN
        if (parts := _parts_of(value)) is not None:
            tree = self._member(None, parts, depth + 1)
            return {TAG: "parts", "class": kind.__name__, "v": tree}
        description = self._hash_of(value) if self._levels else kind.__name__
        self.opaque.append((description, value))
        return {TAG: "opaque", "v": description}

    def _hash_of(self, value: Any) -> str:
        key = id(value), self._levels
        if key in _first_seen and not self._is_current:
            return _first_seen[key]
        inner = ArgumentEncoder(self._levels - 1, self._is_current)
        hashed = digest_tree(inner.encode(_description(value), ""))
        if self._is_current:
            return hashed
        try:
            weakref.finalize(value, _first_seen.pop, key, None)
        except TypeError:  # Without a weak reference, another object might take over the id.
            return hashed
        return _first_seen.setdefault(key, hashed)


def opaque_values(arguments: Any) -> list[Any]:
    """Return the opaque values among the arguments, in an order that is the same in any process."""
    encoder = ArgumentEncoder()
    encoder.encode(arguments, "its arguments")
    return [value for _, value in sorted(encoder.opaque, key=lambda pair: pair[0])]


def current_hash(value: Any) -> str:
    """Return the hash of a value's description as it is at this moment."""
    return digest_tree(ArgumentEncoder(is_current=True).encode(value, "its arguments"))


def _is_from_library(cls: type) -> bool:
    name = str(cls.__module__)
    path = namespace_of(sys.modules.get(name)).get("__file__")
    if type(path) is str:
        return is_installed(path)
    return name.partition(".")[0] in sys.stdlib_module_names


def _hides_data(kind: type) -> bool:
    """Tell whether instances hold data that no description shows, as streams and tensors do."""
    if issubclass(kind, (type, Mapping, list, tuple, deque, set, frozenset, *_SCALAR_VALUES)):
        return False
    if issubclass(kind, Iterator) or hasattr(kind, "__anext__") or hasattr(kind, "__await__"):
        return True
    is_table = hasattr(kind, "__array__") or (
        issubclass(kind, Sized) and hasattr(kind, "__getitem__")
    )
    return is_table and _is_from_library(kind)


def _parts_of(value: Any) -> Any:
    """Return what a container, a bound method or an annotation is made of, or else None."""
    kind = type(value)
    if kind is MethodType:
        return [value.__func__, value.__self__]
    if kind is BuiltinFunctionType:
        owner = None if isinstance(value.__self__, ModuleType) else value.__self__
        return [value.__module__, value.__qualname__, owner]
    if issubclass(kind, partial):
        return [value.func, value.args, value.keywords]
    if not issubclass(kind, type) and (origin := typing.get_origin(value)):
        return [origin, typing.get_args(value)]
    if issubclass(kind, Mapping):
        return dict(value)
    if issubclass(kind, list | tuple | deque):
        return list(value)
    if issubclass(kind, set | frozenset):
        return set(value)
    for base, plain in _SCALAR_VALUES.items():
        if issubclass(kind, base):
            return plain(value)
    return None


def _description(value: Any) -> list[Any]:
    kind = type(value)
    if issubclass(kind, ModuleType):
        return ["module", namespace_of(value).get("__name__")]
    if issubclass(kind, type):
        return ["class", value.__qualname__, _class_description(value)]
    if kind is FunctionType:
        return ["function", value.__qualname__, _function_description(value)]
    if kind in (classmethod, staticmethod):
        return ["method", value.__func__]
    if issubclass(kind, Declared):
        return ["object", kind.__qualname__, value.settings(), value._functions()]
    return ["object", kind.__qualname__, _pickled_state(value) or _settings(value)]


def _function_description(function: FunctionType) -> list[Any]:
    code = function.__code__
    # The name of one of the project's modules changes with how its file is started.
    origin = function.__module__ if is_installed(code.co_filename) else _code_hash(code)
    held = members.closure_of(function) | (function.__kwdefaults__ or {})
    return [origin, _without_incidentals(held), function.__defaults__]


@lru_cache(1024)
def _code_hash(code: CodeType) -> str:
    """Hash the source's outline, which ignores comments, or the bytecode if there is no source."""
    outline, loaded, *_ = source.analyse(code, source.text_of(code.co_filename))[0].split("/")
    return outline or loaded


def _class_description(cls: Any) -> Any:
    # The step may return an instance, and a class made at run time cannot be found by its name.
    objects.class_name(cls)
    if objects.family_of(cls) == "pydantic":
        with suppress(Exception):  # A field may be of a type that has no schema.
            return cls.model_json_schema()
    if _is_from_library(cls):
        return cls.__module__
    public = {name: member for name, member in vars(cls).items() if not name.startswith("_")}
    return [_without_incidentals(public), members.annotations_of(cls), cls.__bases__]


def _pickled_state(value: Any) -> Any:
    """Return what the class itself says defines the object, such as a logger's name, if it does.

    This reaches state that is kept in C, such as a pattern's text.
    """
    kind = type(value)
    reduce: Any = copyreg.dispatch_table.get(kind, kind.__reduce__)
    if reduce is not object.__reduce__:
        with suppress(Exception):  # Many classes define the method only to refuse.
            reduced = reduce(value)
            return reduced if isinstance(reduced, str) else reduced[1:3]
    return None


def _settings(value: Any) -> dict[str, Any]:
    """Return the attributes that say how an object was set up.

    A library keeps connections and caches in private attributes. So of those, only the ones that
    are named after a parameter of the constructor count, such as `_configured_base_url`.
    """
    kind: Any = type(value)
    attributes = members.own_attributes(value)
    if _is_from_library(kind):
        if operational.is_limiter_or_logger(kind.__name__):  # Its count says only how busy it is.
            return {}
        if kind.__eq__ is not object.__eq__ and kind.__str__ is not object.__str__:
            return {"text": str(value)}  # a value with a spelling, such as a URL
        endings = tuple(f"_{parameter}" for parameter in _constructor_parameters(kind))
        attributes = {
            name: len(member) if type(member) in (dict, list) and _is_large(member) else member
            for name, member in attributes.items()
            if not name.startswith("_") or name.endswith(endings)
        }
    return _without_incidentals(attributes)


def _is_large(table: Sized) -> bool:
    return len(table) > _MAX_ITEMS


@lru_cache(256)
def _constructor_parameters(cls: type) -> set[str]:
    names: set[str] = set()
    for base in cls.__mro__:
        constructor = inspect.unwrap(vars(base).get("__init__", object.__init__))
        if type(constructor) is FunctionType:
            code = constructor.__code__
            names.update(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    return names


def _without_incidentals(named: dict[str, Any]) -> dict[str, Any]:
    """Leave out credentials, and the times and random ids that differ at each start."""
    return {
        name: value
        for name, value in named.items()
        if operational.why_operational(name, value) != operational.CREDENTIAL
        and name.rpartition("_")[2] not in _LOGIN_NAMES
        and not looks_volatile(value)
    }
