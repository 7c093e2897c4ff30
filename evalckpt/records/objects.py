"""Instances of users' classes: enums, dataclasses, named tuples, pydantic and pyglove objects.

An instance is stored as its class's name and its fields. It is rebuilt only if that class is
loaded already and is still of the same family; otherwise the fields come back as plain data.
"""

import dataclasses
import enum
import sys
from functools import lru_cache
from typing import Any

FAMILIES = frozenset({"enum", "dataclass", "namedtuple", "pydantic", "pyglove"})

_seen: dict[str, type] = {}


def _derives(cls: type, module: str, name: str) -> bool:
    base = getattr(sys.modules.get(module), name, None)
    return base is not None and issubclass(cls, base)


def family_of(cls: type) -> str | None:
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
    name = f"{cls.__module__}:{cls.__qualname__}"
    _seen[name] = cls
    return name


def fields_of(value: Any, family: str, with_cached: bool = False) -> Any:
    if family == "enum":
        return value.value
    if family == "pydantic":
        declared = value.__dict__ if with_cached else type(value).model_fields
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
    """What equality needs beyond the fields."""
    if family != "pydantic":
        return None
    return [sorted(value.model_fields_set), value.__pydantic_private__]


@lru_cache(256)
def _local_class(module: str, qualname: str) -> type | None:
    """A class defined inside a function is reachable only through its bases."""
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
    _local_class.cache_clear()


def _loaded_class(name: str) -> type | None:
    module, _, qualname = name.partition(":")
    found: Any = sys.modules.get(module)
    if found is not None and "<locals>" in qualname:
        return _seen.get(name) or _local_class(module, qualname)
    for part in qualname.split("."):
        # Not getattr: a module's __getattr__ may import.
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else _seen.get(name)


def rebuild(family: str, name: str, fields: Any, state: Any) -> Any:
    cls: Any = _loaded_class(name)
    if cls is None or family_of(cls) != family:
        return fields
    try:
        return _instance(cls, family, fields, state)
    except Exception:  # The class has changed since, and the data matters more.
        return fields


def _instance(cls: Any, family: str, fields: Any, state: Any) -> Any:
    if family == "enum":
        return cls(fields)
    if family == "pyglove":
        return cls.partial(**fields)
    if family == "namedtuple":
        return cls(**fields)
    # Validators and __post_init__ have run once already; a second time could change the value.
    value = object.__new__(cls)
    if family == "pydantic":
        extra = {k: v for k, v in fields.items() if k not in cls.model_fields}
        allowed = cls.model_config.get("extra") == "allow"
        own = {k: v for k, v in fields.items() if not (allowed and k in extra)}
        expected = set(cls.model_fields)
        members = {
            "__dict__": own,
            "__pydantic_extra__": extra if allowed else None,
            "__pydantic_fields_set__": set(state[0]),
            "__pydantic_private__": state[1],
        }
        fits = expected <= set(fields)
    else:
        members = fields
        declared = dataclasses.fields(cls)
        fits = {f.name for f in declared if f.init} <= set(fields) <= {f.name for f in declared}
    if not fits:
        return fields
    for member, content in members.items():
        object.__setattr__(value, member, content)
    return value
