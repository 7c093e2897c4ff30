"""From a value that is called to the functions that will run, with their known arguments."""

import inspect
import sys
from dataclasses import dataclass
from functools import cached_property, partial, partialmethod
from types import FunctionType, MethodType
from typing import Any

from evalckpt.inspection.findings import WRITTEN, Findings, Spot, Visit
from evalckpt.inspection.makeup import Declared
from evalckpt.inspection.members import (
    bases_of,
    class_members,
    closure_of,
    inherited,
    own_attributes,
    wrapped_by,
)
from evalckpt.inspection.origins import MEMBER
from evalckpt.inspection.project import namespace_of

Given = list[tuple[int | str | None, Spot]]  # arguments, by position or keyword where known

_MOST_WRAPPERS = 30
_DESCRIBED = ("tools", "functions", "response_format")  # Their docstrings reach the model.


@dataclass(eq=False)
class Method:
    """A function with the object that it was taken from."""

    function: Any
    owner: Spot


def is_function(value: Any) -> bool:
    kinds = (Method, FunctionType, MethodType, partial, partialmethod, classmethod, staticmethod)
    return issubclass(type(value), kinds) or wrapped_by(value) is not None


def attribute(
    found: Findings, spot: Spot, name: str, bases: tuple[type, ...] | None = None
) -> Spot | None:
    """What `spot.name` gives. None if it is state, or a property, which then gets a visit."""
    owner, shared = spot.value, found.shared
    is_class = issubclass(type(owner), type)
    own = own_attributes(owner) if bases is None and not is_class else {}
    bases = bases or bases_of(owner if is_class else type(owner))
    member = spot.member(own[name] if name in own else inherited(bases, name), name, f".{name}")
    value, kind = member.value, type(member.value)
    if name in shared.counters and kind in (int, float):
        shared.places.add((id(owner), name))
    if any((id(holder), name) in shared.places for holder in (owner, *bases)):
        found.pass_over(member.label, WRITTEN)
        return None
    home = namespace_of(sys.modules.get(class_members(bases[0]).get("__module__")))
    member = member._replace(homes=(*spot.homes, home))
    if name in own:
        return member
    member = member._replace(where=found.project.file_of(home) or member.where)
    if issubclass(kind, property | cached_property):
        getter = value.func if issubclass(kind, cached_property) else value.fget
        call(found, member._replace(value=getter), [] if is_class else [(0, spot)])
        return None
    if kind is staticmethod:
        return member._replace(value=value.__func__)
    if kind is classmethod:
        cls = spot if is_class else spot._replace(value=type(owner), key=f"{spot.key}.__class__")
        return member._replace(value=Method(value.__func__, cls))
    is_method = kind in (FunctionType, partialmethod) or wrapped_by(value) is not None
    return member._replace(value=Method(value, spot)) if is_method and not is_class else member


def call(found: Findings, spot: Spot, given: Given) -> None:
    value, kind = spot.value, type(spot.value)
    inner = spot._replace(wrappers=spot.wrappers + 1)
    if spot.wrappers > _MOST_WRAPPERS:
        found.cannot_see(spot.label, "it is wrapped too deep")
    elif kind is Method:
        call(found, inner._replace(value=value.function), _after([value.owner], given))
    elif kind is MethodType:
        owner = spot.member(value.__self__, "", ".self")._replace(name=spot.name or "self")
        call(found, inner._replace(value=value.__func__), _after([owner], given))
    elif issubclass(kind, partial | partialmethod):
        own = [argument for _, argument in given[:1]] if kind is partialmethod else []
        first = own + [_bound(spot, str(n), value) for n, value in enumerate(value.args, 1)]
        named: Given = [(n, _bound(spot, n, value)) for n, value in sorted(value.keywords.items())]
        call(found, inner._replace(value=value.func), named + _after(first, given[len(own) :]))
    elif kind is FunctionType and found.project.has_namespace(value.__globals__):
        _visit(found, spot, given)
    elif (wrapped := wrapped_by(value)) is not None:  # by a library's decorator
        call(found, inner._replace(value=wrapped), given)
        if kind is FunctionType and "dispatch" in vars(value):  # `functools.singledispatch`
            found.read(spot.member(list(value.registry.values()), "", ".registry"))
    elif method := _own_call_method(found, spot):
        owner = spot._replace(key=f"{spot.key}.self", name=spot.name or "self")
        call(found, inner._replace(value=Method(method, owner)), given)
    else:
        found.read(spot, is_callee=True)
        spill(found, given)


def spill(found: Findings, given: Given) -> None:
    """Arguments that go where they cannot be followed count whole."""
    for name, argument in given:
        found.read(argument, is_described=name in _DESCRIBED)


def _own_call_method(found: Findings, spot: Spot) -> Any:
    kind = type(spot.value)
    method = inherited(bases_of(kind), "__call__")
    is_own = type(method) is FunctionType and found.project.has_namespace(method.__globals__)
    return method if is_own and not issubclass(kind, type | Declared) else None


def _bound(spot: Spot, name: str, value: Any) -> Spot:
    key = f"{spot.key}({name})"
    return Spot(value, key, f"argument {name}", spot.where, name, homes=spot.homes)


def _after(first: list[Spot], given: Given) -> Given:
    moved: Given = [(n + len(first) if isinstance(n, int) else n, spot) for n, spot in given]
    return [*enumerate(first), *moved]


def _decorated(function: FunctionType) -> Any:
    """What a wrapper wraps, also if it does not say so but passes `*args` on."""
    wrapped = wrapped_by(function)
    if wrapped is not None or not function.__code__.co_flags & inspect.CO_VARARGS:
        return wrapped
    held = [value for value in closure_of(function).values() if is_function(value)]
    return held[0] if len(held) == 1 and held[0] is not function else None


def _visit(found: Findings, spot: Spot, given: Given) -> None:
    code, inside = spot.value.__code__, _decorated(spot.value)
    if inside is not None:
        call(found, spot._replace(value=inside, wrappers=spot.wrappers + 1), given)
        name = f"the decorator of {spot.name or 'the task'}"
        spot = spot._replace(key=f"{spot.key}@{spot.wrappers}", name=name, kind=MEMBER)
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    bound = {}
    for place, argument in given:
        name = names[place] if isinstance(place, int) and place < code.co_argcount else str(place)
        if name in names:
            bound[name] = argument._replace(word=name) if argument.word.isdigit() else argument
        elif inside is None:
            spill(found, [(place, argument)])
    found.visits.append(Visit(spot.value, spot, bound, inside))
