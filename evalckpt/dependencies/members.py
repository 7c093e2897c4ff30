"""Looks into objects and classes without running any of their code."""

import collections
import datetime as dt
import inspect
import re
import string
import sys
import typing
from collections.abc import Collection
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from pathlib import PurePath
from types import FunctionType, MappingProxyType, MemberDescriptorType
from typing import Any
from uuid import UUID

from evalckpt.dependencies.project import Project

ABSENT: Any = object()  # stands for a name or attribute that does not exist
HASHED_AS_TEXT = (Decimal, Fraction, UUID, complex, range, slice, dt.date, dt.time, dt.timedelta)
SEQUENCES = (list, tuple, collections.deque)
MAPPINGS = (dict, MappingProxyType)
_PLAIN_BASES = frozenset({"builtins", "abc", "typing", "enum", "collections", "pydantic"})


def class_members(cls: type) -> Any:
    return type.__getattribute__(cls, "__dict__")


def bases_of(cls: type) -> tuple[type, ...]:
    bases: tuple[type, ...] = type.__getattribute__(cls, "__mro__")
    return bases


def inherited(bases: tuple[type, ...], name: str) -> Any:
    """The member of the first class in `bases` that defines it, or `ABSENT`."""
    return next((class_members(b)[name] for b in bases if name in class_members(b)), ABSENT)


def own_attributes(value: Any) -> dict[str, Any]:
    """An instance's attributes, from its `__dict__`, its slots and pydantic's extra fields."""
    found, bases = {}, bases_of(type(value))
    with suppress(AttributeError, TypeError):
        if not isinstance(inherited(bases, "__dict__"), property):
            found.update(object.__getattribute__(value, "__dict__"))
    for base in bases:
        for name, slot in class_members(base).items():
            if type(slot) is MemberDescriptorType and name != "__dict__":
                with suppress(AttributeError):
                    found[name] = slot.__get__(value)
    for name in ("__pydantic_extra__", "__pydantic_private__"):
        found.update(found.get(name) or {})
    if issubclass(type(value), tuple):
        found.update(zip(fields_of(type(value)), tuple.__iter__(value), strict=False))
    return {
        name: member
        for name, member in found.items()
        if type(name) is str
        and not name.startswith("__")
        and type(inherited(bases, name)) is not cached_property
    }


def closure_of(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet bound
            found[name] = cell.cell_contents
    return found


def wrapped_by(value: Any) -> Any:
    """A decorator's `__wrapped__`, read directly since a proxy's `__getattr__` can do anything."""
    if not callable(value) or issubclass(type(value), type):
        return None
    try:
        return object.__getattribute__(value, "__dict__").get("__wrapped__")
    except (AttributeError, TypeError):
        return None


def fields_of(cls: type) -> dict[str, Any]:
    """The fields that a dataclass, a pydantic model, a named tuple or the like declares."""
    for name in ("__pydantic_fields__", "model_fields", "__dataclass_fields__"):
        if type(fields := inherited(bases_of(cls), name)) is dict:
            return fields
    for name in ("_fields", "__struct_fields__", "__attrs_attrs__"):
        if issubclass(type(names := inherited(bases_of(cls), name)), tuple):
            return {str(getattr(field, "name", field)): None for field in names}
    return {}


def is_framework_class(cls: type, project: Project) -> bool:
    """Whether a library's base class may call any of its methods, as a DSPy module's does."""
    modules = [
        class_members(b).get("__module__") for b in bases_of(cls) if not project.has_class(b)
    ]
    return any(type(m) is str and m.partition(".")[0] not in _PLAIN_BASES for m in modules)


def outline_of_type(annotation: Any, project: Project) -> Any:
    """Convert an annotation to plain data, keeping the project's classes so they are followed."""
    if arguments := typing.get_args(annotation):
        origin = getattr(typing.get_origin(annotation), "__name__", "")
        parts = [outline_of_type(argument, project) for argument in arguments]
        return [origin.replace("UnionType", "Union"), *parts]
    if issubclass(type(annotation), type) and not project.has_class(annotation):
        return annotation.__name__
    return getattr(annotation, "__forward_arg__", annotation)


def annotations_of(owner: Any) -> dict[str, Any]:
    """The annotations, or none if evaluating them fails, as it can from Python 3.14 on."""
    with suppress(Exception):
        return dict(inspect.get_annotations(owner))
    return {}


def is_from(kind: type, module: str, *names: str) -> bool:
    """Whether `kind` derives from one of a module's classes. The module is never imported."""
    classes = [getattr(sys.modules.get(module), "__dict__", {}).get(name) for name in names]
    return any(isinstance(cls, type) and issubclass(kind, cls) for cls in classes)


def is_data(kind: type) -> bool:
    """Whether values of this type are plain data, which is hashed by content."""
    if kind is str or kind is int or kind is dict:
        return True
    simple = (str, bytes, bytearray, int, float, type(None), set, frozenset, PurePath, re.Pattern)
    return (
        issubclass(kind, (*simple, string.Template, *HASHED_AS_TEXT, *SEQUENCES, *MAPPINGS))
        or is_from(kind, "numpy", "ndarray", "generic")
        or is_from(kind, "pandas", "DataFrame", "Series", "Index")
    )


def is_exception(value: Any) -> bool:
    """Whether a value is an exception or an exception class.

    A container of exceptions says how to fail or what to retry, and not what to answer.
    """
    return issubclass(value if issubclass(type(value), type) else type(value), BaseException)


def items_of(mapping: Any) -> Collection[tuple[Any, Any]]:
    """A mapping's items, without calling a method of the user's subclass."""
    return dict.items(mapping) if issubclass(type(mapping), dict) else mapping.items()
