"""Resolves a called value to the functions that will run, and binds their known arguments."""

import inspect
import sys
from dataclasses import dataclass
from functools import cached_property, partial, partialmethod
from types import FunctionType, MethodType
from typing import Any

from evalckpt.dependencies import caches
from evalckpt.dependencies.findings import WRITTEN, Findings, Reference, Visit
from evalckpt.dependencies.fingerprints import Declared
from evalckpt.dependencies.members import (
    bases_of,
    class_members,
    closure_of,
    inherited,
    own_attributes,
    wrapped_by,
)
from evalckpt.dependencies.origins import MEMBER
from evalckpt.dependencies.project import namespace_of

Arguments = list[tuple[int | str | None, Reference]]  # each with its position or keyword, if known

_MAX_WRAPPERS = 30
# The docstrings of functions and classes passed under these keywords reach the model.
_SCHEMA_KEYWORDS = ("tools", "functions", "response_format")


@dataclass(eq=False)
class Method:
    """A function with the object that it is bound to."""

    function: Any
    owner: Reference


def is_function(value: Any) -> bool:
    kinds = (Method, FunctionType, MethodType, partial, partialmethod, classmethod, staticmethod)
    return issubclass(type(value), kinds) or wrapped_by(value) is not None


def attribute(
    found: Findings, ref: Reference, name: str, bases: tuple[type, ...] | None = None
) -> Reference | None:
    """Resolve an attribute as Python would, looking only in `bases` if they are given.

    Returns None if the attribute is state, or is a property, whose getter is then queued.
    """
    owner, shared = ref.value, found.shared
    is_class = issubclass(type(owner), type)
    own = own_attributes(owner) if bases is None and not is_class else {}
    bases = bases or bases_of(owner if is_class else type(owner))
    member = ref.member(own[name] if name in own else inherited(bases, name), name, f".{name}")
    value, kind = member.value, type(member.value)
    if name in shared.counters and kind in (int, float):
        shared.places.add((id(owner), name))
    is_written = any((id(holder), name) in shared.places for holder in (owner, *bases))
    if is_written or found.is_library_state(owner, name):
        found.exclude(member.label, WRITTEN)
        return None
    home = namespace_of(sys.modules.get(class_members(bases[0]).get("__module__")))
    member = member._replace(homes=(*ref.homes, home))
    if name in own:
        return member
    member = member._replace(where=found.project.file_of(home) or member.where)
    if issubclass(kind, property | cached_property):
        getter = value.func if issubclass(kind, cached_property) else value.fget
        call(found, member._replace(value=getter), [] if is_class else [(0, ref)])
        return None
    if kind is staticmethod:
        return member._replace(value=value.__func__)
    if kind is classmethod:
        cls = ref if is_class else ref._replace(value=type(owner), key=f"{ref.key}.__class__")
        return member._replace(value=Method(value.__func__, cls))
    is_method = kind in (FunctionType, partialmethod) or wrapped_by(value) is not None
    return member._replace(value=Method(value, ref)) if is_method and not is_class else member


def call(found: Findings, ref: Reference, given: Arguments) -> None:
    """Unwrap methods, partials and decorators, and queue the functions that a call will run."""
    value, kind = ref.value, type(ref.value)
    inner = ref._replace(wrappers=ref.wrappers + 1)
    found.retain(ref)
    if ref.wrappers > _MAX_WRAPPERS:
        found.note_unfollowed(ref.label, "it has too many layers of wrappers")
    elif kind is Method:
        call(found, inner._replace(value=value.function), _prepend([value.owner], given))
    elif kind is MethodType:
        owner = ref.member(value.__self__, "", ".self")._replace(name=ref.name or "self")
        call(found, inner._replace(value=value.__func__), _prepend([owner], given))
    elif issubclass(kind, partial | partialmethod):
        own = [argument for _, argument in given[:1]] if kind is partialmethod else []
        first = own + [
            _partial_argument(ref, str(n), value) for n, value in enumerate(value.args, 1)
        ]
        named: Arguments = [
            (n, _partial_argument(ref, n, value)) for n, value in sorted(value.keywords.items())
        ]
        call(found, inner._replace(value=value.func), named + _prepend(first, given[len(own) :]))
    elif kind is FunctionType and found.project.has_namespace(value.__globals__):
        _queue_visit(found, ref, given)
    elif (wrapped := wrapped_by(value)) is not None:  # by a library's decorator
        caches.note_decorator(found, value, wrapped)
        call(found, inner._replace(value=wrapped), given)
        if kind is FunctionType and "dispatch" in vars(value):  # `functools.singledispatch`
            found.read(ref.member(list(value.registry.values()), "", ".registry"))
    elif method := _project_call_method(found, ref):
        owner = ref._replace(key=f"{ref.key}.self", name=ref.name or "self")
        call(found, inner._replace(value=Method(method, owner)), given)
    else:
        found.read(ref, is_callee=True)
        read_arguments(found, given)


def read_arguments(found: Findings, given: Arguments) -> None:
    """Fingerprint the arguments whole, for a callee that cannot be followed."""
    for name, argument in given:
        found.read(argument, is_described=name in _SCHEMA_KEYWORDS)


def _project_call_method(found: Findings, ref: Reference) -> Any:
    """The object's `__call__`, if the project defines it."""
    kind = type(ref.value)
    method = inherited(bases_of(kind), "__call__")
    is_own = type(method) is FunctionType and found.project.has_namespace(method.__globals__)
    return method if is_own and not issubclass(kind, type | Declared) else None


def _partial_argument(ref: Reference, name: str, value: Any) -> Reference:
    key = f"{ref.key}({name})"
    return Reference(value, key, f"argument {name}", ref.where, name, homes=ref.homes)


def _prepend(first: list[Reference], given: Arguments) -> Arguments:
    """Put positional arguments in front of `given`, shifting its positions."""
    moved: Arguments = [(n + len(first) if isinstance(n, int) else n, ref) for n, ref in given]
    return [*enumerate(first), *moved]


def _decorated(function: FunctionType) -> Any:
    """The function that a wrapper wraps: its `__wrapped__`, or the one it passes `*args` to."""
    wrapped = wrapped_by(function)
    if wrapped is not None or not function.__code__.co_flags & inspect.CO_VARARGS:
        return wrapped
    held = [value for value in closure_of(function).values() if is_function(value)]
    return held[0] if len(held) == 1 and held[0] is not function else None


def _queue_visit(found: Findings, ref: Reference, given: Arguments) -> None:
    code, inside = ref.value.__code__, _decorated(ref.value)
    if inside is not None:
        call(found, ref._replace(value=inside, wrappers=ref.wrappers + 1), given)
        name = f"the decorator of {ref.name or 'the task'}"
        ref = ref._replace(key=f"{ref.key}@{ref.wrappers}", name=name, kind=MEMBER)
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    bound = {}
    for place, argument in given:
        name = names[place] if isinstance(place, int) and place < code.co_argcount else str(place)
        if name in names:
            bound[name] = argument._replace(word=name) if argument.word.isdigit() else argument
        elif inside is None:
            read_arguments(found, [(place, argument)])
    found.visits.append(Visit(ref.value, ref, bound, inside))
