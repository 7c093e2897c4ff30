"""The project's classes: the members that count, their fields, and what describes them."""

import dataclasses
import enum
from types import FunctionType
from typing import Any

from evalckpt.inspection import calls, members
from evalckpt.inspection.findings import Findings, Spot
from evalckpt.inspection.makeup import CODE
from evalckpt.inspection.members import bases_of, class_members
from evalckpt.inspection.project import is_installed
from evalckpt.records.encoding import digest

_BUILDERS = frozenset({"__init__", "__new__", "__post_init__", "model_post_init"})
_NOT_BEHAVIOUR = frozenset({"__del__", "__repr__", "__annotate__", "__annotate_func__", "__hash__"})
_UNSET = ("NoneType", "_MISSING_TYPE", "PydanticUndefinedType", "mappingproxy")


def read_members(found: Findings, spot: Spot, cls: type, is_described: bool = False) -> None:
    """Of an instance or of the class itself, those that some code may use."""
    if not found.project.has_class(cls):
        return
    is_class, is_open = spot.value is cls, members.is_framework_class(cls, found.project)
    bases, implicit, seen = bases_of(cls), [], set()
    for number, base in enumerate(bases):
        for name, member in list(class_members(base).items()) * found.project.has_class(base):
            # What built an instance has done its work, and shows in its attributes.
            is_spent = name in _BUILDERS and not is_class
            if is_spent or name in _NOT_BEHAVIOUR or _is_generated(name, member):
                continue
            is_special = name.startswith("__") or name in _BUILDERS or _is_validator(base, name)
            is_offered = is_open and not name.startswith("_")
            is_implicit = (
                is_special or is_offered if calls.is_function(member) else is_offered and is_class
            )
            implicit += [name] * is_implicit
            if is_implicit or (not name.startswith("__") and found.may_be_taken(name)):
                # The first of a name is found as Python would. `super()` may reach the others.
                holder = spot._replace(key=f"{spot.key}^{number}") if name in seen else spot
                among = bases[number:] if name in seen else None
                if taken := calls.attribute(found, holder, name, among):
                    found.read(taken, is_described=is_described)
            seen.add(name)
    found.add(f"{spot.key}()", spot.label or CODE, digest(sorted(implicit)))


def read_class(found: Findings, spot: Spot, is_described: bool) -> None:
    cls, project = spot.value, found.project
    if not project.has_class(cls):
        found.library(class_members(cls).get("__module__", "builtins"))
        found.add(spot.key, spot.label, digest(cls.__name__))
        return
    first = found.first_key(spot)
    found.add(spot.key, spot.label, digest(first))
    if first != spot.key:
        found.read(spot._replace(key=first, holders=()), is_described=is_described)
        return
    facts = {name: _facts(found, field) for name, field in members.fields_of(cls).items()}
    if issubclass(cls, enum.Enum):
        named = class_members(cls)["_member_map_"].items()
        facts = {name: members.own_attributes(member)["_value_"] for name, member in named}
    is_schema = any(hasattr(field, "annotation") for field in members.fields_of(cls).values())
    is_described = is_described or is_schema or issubclass(cls, dict)
    found.read(spot.member(facts, "", ".fields"), is_described=is_described)
    if is_described or members.is_framework_class(cls, project):
        describe(found, spot)
    read_members(found, spot, cls)


def _facts(found: Findings, field: Any) -> Any:
    """A field's default, and for pydantic all that its schema says, since that is a prompt."""
    names = "default default_factory metadata description alias examples json_schema_extra"
    facts = [getattr(field, name, None) for name in names.split()]
    facts = [fact for fact in facts if type(fact).__name__ not in _UNSET]
    if hasattr(field, "annotation"):
        facts.append(members.outline_of_type(field.annotation, found.project))
    return facts[0] if len(facts) == 1 else facts


def describe(found: Findings, spot: Spot) -> None:
    """The name, docstring and annotations of a function or class that a model is told about."""
    value = spot.value.function if type(spot.value) is calls.Method else spot.value
    if type(value) is FunctionType or issubclass(type(value), type):
        text = value.__doc__ if type(value) is FunctionType else class_members(value).get("__doc__")
        is_made_up = str(text).startswith(f"{value.__name__}(")  # by `dataclass`
        annotations = members.annotations_of(value).items()
        types = [[name, members.outline_of_type(kind, found.project)] for name, kind in annotations]
        # As words, since Python 3.13 takes the indentation out of docstrings.
        facts = [value.__name__, [] if is_made_up else str(text).split(), types]
        found.read(spot.member(facts, "", ".__doc__"), is_described=True)


def _is_generated(name: str, member: Any) -> bool:
    """Whether a dataclass, a named tuple or a library made this special method."""
    function = member.__func__ if type(member) in (classmethod, staticmethod) else member
    function = members.wrapped_by(function) or function
    if type(function) is not FunctionType or not name.startswith("__"):
        return False
    path = function.__code__.co_filename
    return path.startswith(("<string", "<attrs")) or is_installed(path)


def _is_validator(cls: type, name: str) -> bool:
    marked = class_members(cls).get("__pydantic_decorators__")
    groups = [getattr(marked, field.name) for field in dataclasses.fields(marked)] if marked else []
    return any(name in group for group in groups if type(group) is dict)
