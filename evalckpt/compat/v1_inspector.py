"""Version 1's inspection, which saw the code in a function's module and the constants it reads."""

import dis
import enum
import functools
import inspect
import re
import string
from dataclasses import dataclass, field
from decimal import Decimal
from types import FunctionType, MethodType
from typing import Any

from evalckpt.compat import v1_code
from evalckpt.compat.v1_values import digest_without_secrets
from evalckpt.dependencies.fingerprints import SETTINGS, VERSION, Declared, Dependencies
from evalckpt.dependencies.uses import with_nested
from evalckpt.records.encoding import digest
from evalckpt.records.secrets import is_secret_name, is_secret_value

_URL = re.compile(r"[a-z][a-z0-9+.-]*://\S*", re.IGNORECASE)
_SCALARS = (str, float, int, bytes, complex, Decimal, enum.Enum, type(None))


@dataclass
class Fingerprints:
    """The hashes of what a function depends on, by readable name."""

    parts: dict[str, str] = field(default_factory=dict)
    switches: dict[str, str] = field(default_factory=dict)  # integers, flags and URLs

    def combined(self) -> str:
        """Join all the hashes into one fingerprint, with the two halves that `matches` compares."""
        everything = {**self.parts, **self.switches}
        halves = [(name, value.split("/")) for name, value in sorted(everything.items())]
        portable = digest([[name, half[0] or half[-1]] for name, half in halves])
        loaded = digest([[name, half[-1]] for name, half in halves])
        return f"{portable[:12]}/{loaded[:12]}"


def fingerprints_of(found: Dependencies) -> Fingerprints:
    """Inspect a task or a scorer again, given what today's inspection found."""
    if VERSION in found.parts:
        return Fingerprints({VERSION: found.parts[VERSION]})
    if found.function is None:  # a user's own loop
        return Fingerprints()
    inspector = _Inspector()
    inspector.callable("", found.function)
    return inspector.finish()


def _is_constant(value: Any, depth: int = 0) -> bool:
    if isinstance(value, tuple | frozenset):
        return depth < 20 and all(_is_constant(item, depth + 1) for item in value)
    return isinstance(value, _SCALARS)


def _wrapped(value: Any) -> Any:
    """Return what a decorator wraps, without running a proxy's `__getattr__`."""
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    return inspect.getattr_static(value, "__wrapped__", None) if callable(value) else None


def _innermost(value: Any) -> Any:
    for _ in range(50):
        inner = value.func if isinstance(value, functools.partial) else _wrapped(value)
        if isinstance(value, MethodType):
            inner = value.__func__
        if inner is None:
            break
        value = inner
    return value


def _is_library(function: Any) -> bool:
    path = function.__code__.co_filename if isinstance(function, FunctionType) else ""
    return not path or bool(re.search(r"-packages[/\\]|[/\\]lib[/\\]python3|^<frozen", path))


class _Inspector:
    def __init__(self) -> None:
        self._found = Fingerprints()
        self._visited: dict[tuple[int, int], Any] = {}
        self._followed_modules: set[str] = set()
        self._reads: list[tuple[object, str, Any]] = []  # place, name, value
        self._assigned: set[object] = set()

    def finish(self) -> Fingerprints:
        for place, name, value in self._reads:
            if place not in self._assigned:
                self._constant(name, value)
        return self._found

    def _add(self, into: dict[str, str], name: str, fingerprint: str) -> None:
        unique, number = name, 1
        while into.setdefault(unique, fingerprint) != fingerprint:
            number += 1
            unique = f"{name} ({number})"

    def _constant(self, name: str, value: Any) -> None:
        if isinstance(value, string.Template):
            value = value.template
        elif isinstance(value, re.Pattern):
            value = (value.pattern, int(value.flags))
        if not _is_constant(value):
            return
        if not isinstance(value, enum.Enum):
            # A subclass, such as numpy's float64, counts by its value.
            if isinstance(value, str):
                value = str.__str__(value)
            elif isinstance(value, float):
                value = float(value)
        is_switch = value is None or type(value) in (int, bool)
        if is_switch or (type(value) is str and _URL.fullmatch(value)):
            self._add(self._found.switches, name, digest_without_secrets(value))
        else:
            self._add(self._found.parts, name, digest_without_secrets(value))

    def callable(self, name: str, value: Any, owner: Any = None) -> None:
        """Follow the task itself, or a callable that the task was given."""
        inner = _innermost(value)
        if not isinstance(inner, FunctionType | type):
            inner = inspect.getattr_static(type(inner), "__call__", None)
        if not name or not _is_library(inner):
            self._followed_modules.add(getattr(inner, "__module__", ""))
        self._follow(name, value, owner)

    def _follow(self, name: str, value: Any, owner: Any = None) -> None:
        if (id(value), id(owner)) in self._visited:
            return
        self._visited[id(value), id(owner)] = value  # Kept alive, so that its id is not reused.
        if issubclass(type(value), Declared):
            self._add(self._found.parts, name or SETTINGS, digest_without_secrets(value.settings()))
        elif isinstance(value, functools.partial):
            for position, argument in enumerate(value.args, 1):
                self._argument(f"{position}", argument)
            for keyword, argument in sorted(value.keywords.items()):
                self._argument(keyword, argument)
            self._follow(name, value.func)
        elif isinstance(value, MethodType):
            self._follow(name, value.__func__, value.__self__)
        elif (wrapped := _wrapped(value)) is not None:
            if isinstance(value, FunctionType) and not _is_library(value):
                self._function(f"the decorator of {name or 'the task'}", value, None, wrapped)
            self._follow(name, wrapped, owner)
        elif isinstance(value, FunctionType) and value.__module__ in self._followed_modules:
            self._function(name, value, owner)
        elif isinstance(
            call := inspect.getattr_static(type(value), "__call__", None), FunctionType
        ):
            self._follow(name, call, value)
        else:
            label = getattr(value, "__qualname__", type(value).__qualname__)
            self._add(self._found.parts, name or "code", digest(str(label)))
            if inspect.isbuiltin(value) and isinstance(value.__self__, str):  # "{}".format
                self._constant(f"{name} text".strip(), value.__self__)

    def _argument(self, name: str, value: Any) -> None:
        if is_secret_name(name) or is_secret_value(value):
            return
        if callable(value) and not isinstance(value, type):
            self.callable(f"argument {name}", value)
        else:
            self._add(self._found.parts, f"argument {name}", digest_without_secrets(value))

    def _function(self, name: str, function: FunctionType, owner: Any, skip: Any = None) -> None:
        body, namespace = function.__code__, function.__globals__
        label = f"code of {name}" if name else "code"
        self._add(self._found.parts, label, v1_code.fingerprint(body, namespace))
        positional = reversed(body.co_varnames[: body.co_argcount])
        defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
        for parameter, value in {**defaults, **(function.__kwdefaults__ or {})}.items():
            if _is_constant(value) or callable(value):  # A mutable default is a cache.
                self._argument(parameter, value)

        uses: dict[str, dict[str, None]] = {}  # the names that each operation takes, in order
        for nested in with_nested(body):
            for step in dis.get_instructions(nested):
                if isinstance(step.argval, str):
                    uses.setdefault(step.opname, {})[step.argval] = None
        attributes = [*uses.get("LOAD_ATTR", ()), *uses.get("LOAD_METHOD", ())]
        attributes.sort()
        self._assigned.update((id(namespace), n) for n in uses.get("STORE_GLOBAL", ()))
        for variable in sorted({*uses.get("LOAD_GLOBAL", ()), *uses.get("LOAD_NAME", ())}):
            if variable in namespace and not variable.startswith(("__", "@")):
                self._read((id(namespace), variable), variable, namespace[variable], attributes)
        for variable, cell in zip(body.co_freevars, function.__closure__ or (), strict=True):
            if variable in uses.get("STORE_DEREF", ()):
                self._assigned.add(id(cell))
            try:
                value = cell.cell_contents
            except ValueError:  # not yet bound
                continue
            if isinstance(_innermost(value), FunctionType) and value is not skip:
                self.callable(variable, value)
            elif value is not skip:
                self._read(id(cell), variable, value, attributes)
        if owner is not None:
            self._assigned.update((id(owner), n) for n in uses.get("STORE_ATTR", ()))
            self._members("self", owner, attributes, with_values=True)

    def _read(self, place: object, name: str, value: Any, attributes: list[str]) -> None:
        if is_secret_name(name.rpartition(".")[2]) or is_secret_value(value):
            return
        if issubclass(type(value), functools.partial | Declared) or isinstance(
            _innermost(value), FunctionType
        ):
            self._follow(name, value)
        elif (
            value if isinstance(value, type) else type(value)
        ).__module__ in self._followed_modules:
            entry = "__init__" if isinstance(value, type) else "__call__"
            self._members(name, value, [entry, *attributes], isinstance(value, type))
            self._reads.append((place, name, value))
        else:
            self._reads.append((place, name, value))

    def _members(self, name: str, owner: Any, attributes: list[str], with_values: bool) -> None:
        """Follow the methods that may be called on an object, and the values that may be read."""
        for attribute in attributes:
            member = inspect.getattr_static(owner, attribute, _ABSENT)
            if inspect.ismemberdescriptor(member) and not isinstance(owner, type):
                member = getattr(owner, attribute, _ABSENT)
            if isinstance(member, property):
                member = member.fget
            if isinstance(inner := _innermost(member), FunctionType):
                if inner.__module__ in self._followed_modules:
                    self._follow(
                        f"{name}.{attribute}", member, owner if with_values else type(owner)
                    )
            elif with_values and member is not _ABSENT and not attribute.startswith("__"):
                self._read((id(owner), attribute), f"{name}.{attribute}", member, [])


_ABSENT = object()
