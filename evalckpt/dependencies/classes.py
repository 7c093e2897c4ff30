"""Fingerprints the project's classes: their used members, their fields and their descriptions."""

import dataclasses
import enum
from types import FunctionType
from typing import Any

from evalckpt.dependencies import calls, members
from evalckpt.dependencies.findings import Findings, Reference
from evalckpt.dependencies.fingerprints import CODE
from evalckpt.dependencies.members import bases_of, class_members
from evalckpt.dependencies.project import Project, is_installed, library_version
from evalckpt.dependencies.uses import with_nested
from evalckpt.records.encoding import digest

_CONSTRUCTORS = frozenset({"__init__", "__new__", "__post_init__", "model_post_init"})
_NOT_BEHAVIOUR = frozenset({"__del__", "__repr__", "__annotate__", "__annotate_func__", "__hash__"})
_UNSET = ("NoneType", "_MISSING_TYPE", "PydanticUndefinedType", "mappingproxy")


def read_members(found: Findings, ref: Reference, cls: type, is_described: bool = False) -> None:
    """Queue the members of a project class, or of its instance, that some code may use."""
    if not found.project.has_class(cls):
        return
    is_class, is_framework = ref.value is cls, members.is_framework_class(cls, found.project)
    bases, implicit, seen = bases_of(cls), [], set()
    for number, base in enumerate(bases):
        if not found.project.has_class(base):
            continue
        for name, member in list(class_members(base).items()):
            # An instance's constructor has already run, and its effect shows in the attributes.
            has_run = name in _CONSTRUCTORS and not is_class
            if has_run or name in _NOT_BEHAVIOUR or _is_generated(name, member):
                continue
            # An implicit member is used by Python or a framework, with no code naming it.
            is_special = name.startswith("__") or name in _CONSTRUCTORS or _is_validator(base, name)
            framework_may_use = is_framework and not name.startswith("_")
            if calls.is_function(member):
                is_implicit = is_special or framework_may_use
            else:
                is_implicit = framework_may_use and is_class
            if is_implicit:
                implicit.append(name)
            if is_implicit or (not name.startswith("__") and found.may_be_accessed(name)):
                # Normal lookup finds the first definition, and `super()` may reach the others.
                holder = ref._replace(key=f"{ref.key}^{number}") if name in seen else ref
                among = bases[number:] if name in seen else None
                if taken := calls.attribute(found, holder, name, among):
                    found.read(taken, is_described=is_described)
            seen.add(name)
    found.add(f"{ref.key}()", ref.label or CODE, digest(sorted(implicit)))


def read_class(found: Findings, ref: Reference, is_described: bool) -> None:
    """Fingerprint a class: a library's by its name, the project's by its fields and members."""
    cls, project = ref.value, found.project
    if not project.has_class(cls):
        found.note_library(class_members(cls).get("__module__", "builtins"))
        found.add(ref.key, ref.label, digest(cls.__name__))
        return
    first = found.first_key(ref)
    found.add(ref.key, ref.label, digest(first))
    if first != ref.key:
        found.read(ref._replace(key=first, holders=()), is_described=is_described)
        return
    facts = {name: _field_facts(found, field) for name, field in members.fields_of(cls).items()}
    if issubclass(cls, enum.Enum):
        named = class_members(cls)["_member_map_"].items()
        facts = {name: members.own_attributes(member)["_value_"] for name, member in named}
    is_schema = any(hasattr(field, "annotation") for field in members.fields_of(cls).values())
    is_described = is_described or is_schema or issubclass(cls, dict)
    found.read(ref.member(facts, "", ".fields"), is_described=is_described)
    if is_described or members.is_framework_class(cls, project):
        describe(found, ref)
    read_members(found, ref, cls)


def read_signature(found: Findings, ref: Reference) -> None:
    """Fingerprint the instructions and the fields of one of DSPy's signatures."""
    fields = {name: _field_facts(found, one) for name, one in members.fields_of(ref.value).items()}
    facts = [" ".join(str(class_members(ref.value).get("__doc__")).split()), fields]
    # DSPy adds words of its own, which another version may change.
    found.read(ref._replace(value=facts, key=f"{ref.key} {library_version('dspy')}"))


def names_used_by(cls: type, project: Project) -> set[str]:
    """The names that the project's part of a class declares, or that its methods mention."""
    names: set[str] = set()
    for base in filter(project.has_class, bases_of(cls)):
        names.update(members.annotations_of(base))
        for member in class_members(base).values():
            function = members.wrapped_by(member) or member
            if type(function) is FunctionType:
                names.update(n for code in with_nested(function.__code__) for n in code.co_names)
    return names


def _field_facts(found: Findings, field: Any) -> Any:
    """A field's default and, for pydantic, all of its schema, since the schema is a prompt."""
    names = "default default_factory metadata description alias examples json_schema_extra"
    facts = [getattr(field, name, None) for name in names.split()]
    facts = [fact for fact in facts if type(fact).__name__ not in _UNSET]
    if hasattr(field, "annotation"):
        facts.append(members.outline_of_type(field.annotation, found.project))
    return facts[0] if len(facts) == 1 else facts


def describe(found: Findings, ref: Reference) -> None:
    """Fingerprint what a model is told of a function or class: name, docstring and annotations."""
    value = ref.value.function if type(ref.value) is calls.Method else ref.value
    if type(value) is FunctionType or issubclass(type(value), type):
        text = value.__doc__ if type(value) is FunctionType else class_members(value).get("__doc__")
        # `dataclass` generates a docstring. From Python 3.15 it is a descriptor, and not text.
        is_generated = not isinstance(text, str | None) or str(text).startswith(
            f"{value.__name__}("
        )
        annotations = members.annotations_of(value).items()
        types = [[name, members.outline_of_type(kind, found.project)] for name, kind in annotations]
        # The docstring is split into words, since Python 3.13 strips its indentation.
        facts = [value.__name__, [] if is_generated else str(text).split(), types]
        found.read(ref.member(facts, "", ".__doc__"), is_described=True)


def _is_generated(name: str, member: Any) -> bool:
    """Whether this special method was generated by a dataclass, a named tuple or a library."""
    function = member.__func__ if type(member) in (classmethod, staticmethod) else member
    function = members.wrapped_by(function) or function
    if type(function) is not FunctionType or not name.startswith("__"):
        return False
    path = function.__code__.co_filename
    return path.startswith(("<string", "<attrs")) or is_installed(path)


def _is_validator(cls: type, name: str) -> bool:
    """Whether pydantic has registered the method, for instance as a validator."""
    marked = class_members(cls).get("__pydantic_decorators__")
    groups = [getattr(marked, field.name) for field in dataclasses.fields(marked)] if marked else []
    return any(name in group for group in groups if type(group) is dict)
