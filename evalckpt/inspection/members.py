"""Looking into objects and classes without running any of their code."""

import inspect
import typing
from contextlib import suppress
from functools import cached_property
from types import MemberDescriptorType
from typing import Any

from evalckpt.inspection.project import Project

ABSENT: Any = object()
_PLAIN_BASES = frozenset({"builtins", "abc", "typing", "enum", "collections", "pydantic"})


def class_members(cls: type) -> Any:
    return type.__getattribute__(cls, "__dict__")


def bases_of(cls: type) -> tuple[type, ...]:
    bases: tuple[type, ...] = type.__getattribute__(cls, "__mro__")
    return bases


def inherited(bases: tuple[type, ...], name: str) -> Any:
    return next((class_members(b)[name] for b in bases if name in class_members(b)), ABSENT)


def own_attributes(value: Any) -> dict[str, Any]:
    """An instance's own, from its dict, its slots and pydantic's extras."""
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


def fields_of(cls: type) -> dict[str, Any]:
    """Those that a dataclass, a pydantic model, a named tuple or the like declares."""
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
    """An annotation as plain data. The project's classes stay, to be followed."""
    if arguments := typing.get_args(annotation):
        origin = getattr(typing.get_origin(annotation), "__name__", "")
        parts = [outline_of_type(argument, project) for argument in arguments]
        return [origin.replace("UnionType", "Union"), *parts]
    if isinstance(annotation, type) and not project.has_class(annotation):
        return annotation.__name__
    return getattr(annotation, "__forward_arg__", annotation)


def annotations_of(owner: Any) -> dict[str, Any]:
    """From Python 3.14 they are worked out on demand, and one may name what does not exist."""
    with suppress(Exception):
        return dict(inspect.get_annotations(owner))
    return {}
