"""Stores and rebuilds enums, dataclasses, named tuples, and pydantic and pyglove objects.

An instance is stored as the name of its class and its fields. It is rebuilt only if that class is
loaded already and still fits the fields. Otherwise the decoder returns the fields as plain data.
"""

import dataclasses
import enum
import sys
from functools import lru_cache
from typing import Any

from evalckpt.records.secrets import is_secret_name

FAMILIES = frozenset({"enum", "dataclass", "namedtuple", "pydantic", "pyglove"})

_classes_by_name: dict[str, type] = {}


def _derives(cls: type, module: str, name: str) -> bool:
    base = getattr(sys.modules.get(module), name, None)
    return base is not None and issubclass(cls, base)


def family_of(cls: type) -> str | None:
    """Return which of `FAMILIES` a class belongs to, if any."""
    if issubclass(cls, enum.Enum):
        return "enum"
    if _derives(cls, "pydantic.main", "BaseModel"):
        return "pydantic"
    if _derives(cls, "pyglove", "Object"):
        return "pyglove"
    if dataclasses.is_dataclass(cls):
        return "dataclass"
    return "namedtuple" if issubclass(cls, tuple) and hasattr(cls, "_fields") else None


def class_name(cls: type) -> str:
    """Return the name under which a class is stored, and remember the class under that name."""
    name = f"{cls.__module__}:{cls.__qualname__}"
    _classes_by_name[name] = cls
    return name


def fields_of(value: Any, family: str) -> Any:
    if family == "enum":
        return value.value
    if family == "pydantic":
        declared = type(value).model_fields
        own = {name: member for name, member in value.__dict__.items() if name in declared}
        return {**own, **(value.__pydantic_extra__ or {})}
    if family == "pyglove":
        absent = sys.modules["pyglove"].MISSING_VALUE
        return {k: v for k, v in value.sym_items() if not isinstance(v, type(absent))}
    if family == "dataclass":
        names = [field.name for field in dataclasses.fields(value)]
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return dict(zip(value._fields, value, strict=True))


def state_of(value: Any, family: str) -> Any:
    """Return what is stored of a pydantic object beside its fields.

    That is the names of the fields that were set, the private attributes and, only where there are
    any, the ways in which the object departs from its class.
    """
    if family != "pydantic":
        return None
    state = [sorted(value.model_fields_set), value.__pydantic_private__]
    departures = _departures(value)
    return [*state, departures] if departures else state


def _departures(value: Any) -> dict[str, Any]:
    cls = type(value)
    found = {
        # litellm deletes the fields that a reply does not use.
        "absent": [name for name in cls.model_fields if name not in value.__dict__],
        # openai attaches `_request_id` without declaring it.
        "attached": {
            name: member
            for name, member in value.__dict__.items()
            if name not in cls.model_fields
            and type(member) in (str, int, float, bool, type(None))
            and not hasattr(cls, name)  # A cached property is worked out again.
            and not is_secret_name(name)
        },
        # A class such as `Reply[Answer]` exists only once some code has asked for it.
        "generic": (origin := cls.__pydantic_generic_metadata__["origin"]) and class_name(origin),
    }
    return {name: departure for name, departure in found.items() if departure}


@lru_cache(256)
def _local_class(module: str, qualname: str) -> type | None:
    """Find a class that was defined inside a function, by searching all subclasses of `object`."""
    found: type | None = None
    visited: set[int] = set()
    waiting: list[type] = [object]
    cls: type
    while waiting:
        for cls in type.__subclasses__(waiting.pop()):
            if id(cls) not in visited:
                visited.add(id(cls))
                waiting.append(cls)
                if cls.__qualname__ == qualname and cls.__module__ == module:
                    found = cls
    return found


def look_again_for_classes() -> None:
    """Forget earlier searches for local classes, since more may have been defined."""
    _local_class.cache_clear()


def _loaded_class(name: str) -> type | None:
    module, _, qualname = name.partition(":")
    found: Any = sys.modules.get(module)
    if found is not None and "<locals>" in qualname:
        return _classes_by_name.get(name) or _local_class(module, qualname)
    for part in qualname.split("."):
        # Not getattr: a module's __getattr__ may import.
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else _classes_by_name.get(name)


class CannotRebuild(Exception):
    """An instance cannot be made from its stored fields. The message says why, and what to do."""


def rebuild(family: str, name: str, fields: Any, state: Any) -> Any:
    """Return the instance that was stored, or raise `CannotRebuild`."""
    departures = state[2] if family == "pydantic" and _has_departures(state) else {}
    cls: Any = _loaded_class(name)
    if cls is None and "generic" in departures:
        cls = _loaded_class(departures["generic"])
    if cls is None:
        module = name.partition(":")[0]
        raise CannotRebuild(
            f"its class {name:.200} is not loaded, and reading imports nothing. Import "
            f"{module:.100} or define the class before the run starts."
        )
    try:
        if family_of(cls) != family:
            raise TypeError(f"it is not a {family} class")
        if family == "pydantic":
            return _pydantic_instance(cls, fields, state, departures)
        if family == "dataclass":
            return _dataclass_instance(cls, fields)
        if family == "enum":
            return cls(fields)
        return cls.partial(**fields) if family == "pyglove" else cls(**fields)
    except Exception as error:  # The constructors are users' code.
        raise CannotRebuild(
            f"it does not fit the class {name:.200} ({error!s:.200}). Return plain data, or "
            "call evalckpt.register_type for the class."
        ) from error


def _has_departures(state: Any) -> bool:
    return type(state) is list and len(state) > 2 and type(state[2]) is dict


def _pydantic_instance(cls: Any, fields: Any, state: Any, departures: dict[str, Any]) -> Any:
    if missing := cls.model_fields.keys() - fields.keys() - set(departures.get("absent", ())):
        raise TypeError(f"it has no {min(missing)!r}")
    extra = None
    if cls.model_config.get("extra") == "allow":
        extra = {name: member for name, member in fields.items() if name not in cls.model_fields}
        fields = {name: member for name, member in fields.items() if name not in extra}
    attributes = {
        "__dict__": fields | departures.get("attached", {}),
        "__pydantic_extra__": extra,
        "__pydantic_fields_set__": set(state[0]),
        "__pydantic_private__": state[1],
    }
    return _with_attributes(cls, attributes)


def _dataclass_instance(cls: Any, fields: Any) -> Any:
    declared = dataclasses.fields(cls)
    if missing := {field.name for field in declared if field.init} - fields.keys():
        raise TypeError(f"it has no {min(missing)!r}")
    if unknown := fields.keys() - {field.name for field in declared}:
        raise TypeError(f"the class has no {min(unknown)!r}")
    return _with_attributes(cls, fields)


def _with_attributes(cls: Any, attributes: dict[str, Any]) -> Any:
    # Validators and __post_init__ have run once already; a second time could change the value.
    value = object.__new__(cls)
    for name, member in attributes.items():
        object.__setattr__(value, name, member)
    return value
