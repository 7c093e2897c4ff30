"""Going through the code that a task can reach, and following each chain of names that it uses."""

import ast
import collections
import importlib
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from types import FunctionType, ModuleType
from typing import Any

from evalckpt.inspection import calls, members, source, values
from evalckpt.inspection.calls import Given
from evalckpt.inspection.findings import WRITTEN, Findings, Spot, Visit
from evalckpt.inspection.frames import Frame
from evalckpt.inspection.makeup import CODE
from evalckpt.inspection.members import ABSENT, MAPPINGS, is_data
from evalckpt.inspection.origins import GLOBAL
from evalckpt.inspection.outline import dotted, open_mode
from evalckpt.inspection.project import absolute_name, namespace_of
from evalckpt.inspection.unloaded import Unloaded
from evalckpt.inspection.uses import (
    CALL,
    IMPORTED,
    LOOK_UP,
    OUTER,
    PARAMETER,
    READ,
    SUPER,
    WRITE,
    Link,
    Use,
    uses_in,
    with_nested,
)
from evalckpt.records.encoding import digest

FAILED = "inspecting it raised"
_MUTATORS = frozenset(
    "append appendleft extend extendleft insert add update setdefault pop popleft popitem remove "
    "discard clear sort reverse subtract move_to_end rotate".split()
)
_MUTABLE = (list, dict, set, collections.deque, bytearray)
_READERS = re.compile(r"open|read_\w+|load(_\w+|txt)?|from_file")
_NAME = re.compile(r"[\w./-]+")
_MOST_VISITS = 40  # of one function, each with other arguments


class Walk:
    def __init__(self, findings: Findings) -> None:
        self._found = findings
        self._shared = findings.shared
        self._unloaded = Unloaded(findings)
        self._visited: dict[int, set[Any]] = collections.defaultdict(set)
        self._imports: list[tuple[Frame, Use]] = []

    def run(self, function: Any) -> None:
        found, script = self._found, namespace_of(sys.modules.get("__main__"))
        with self._guarded(CODE):
            calls.call(found, Spot(function, CODE, homes=(script,)), [])
        while found.readings or found.visits or found.formulas or self._imports:
            if found.readings:
                reading = found.readings.popleft()
                with self._guarded(reading.spot.label):
                    values.read(found, reading)
            elif found.visits:
                visit = found.visits.popleft()
                with self._guarded(visit.spot.label):
                    self._visit(visit)
            elif found.formulas:
                expression, namespace, spot = found.formulas.pop()
                self._read_all(Frame(found, spot.key, spot.label, namespace, uses_in([expression])))
            else:  # These come last, so that all else is reached the same way, loaded or not.
                frame, use = self._imports.pop(0)
                with self._guarded(frame.label):
                    self._use(frame, use, is_loaded=True)

    @contextmanager
    def _guarded(self, label: str) -> Iterator[None]:
        """An odd object must not keep a run from starting, but its user is told."""
        try:
            yield
        except Exception as error:
            why = f"{FAILED} {type(error).__name__}"
            self._found.cannot_see(label or CODE, why, is_loud=True)

    def _visit(self, visit: Visit) -> None:
        function, spot, given, _ = visit
        found, code, namespace = self._found, function.__code__, function.__globals__
        if (place := (code, code.co_filename)) not in self._shared.analyses:
            self._shared.analyses[place] = source.analyse(
                code, source.text_of(code.co_filename, namespace)
            )
        fingerprint, uses, has_source = self._shared.analyses[place]
        found.home = found.home or namespace
        for cell in function.__closure__ or ():
            self._shared.note_reached(cell)
        label = CODE if spot.key == CODE else f"code of {self._name_of(function, spot)}"
        found.add(spot.key, label, fingerprint)
        found.makeup.codes.update(with_nested(code))
        if not has_source:
            found.cannot_see(label, "it has no source, so only its bytecode is known")
        # What was one object under two names may since have become two.
        for one in [spot] * bool(function.__closure__) + [g for g in given.values() if g.key]:
            if not is_data(type(one.value)) or issubclass(type(one.value), MAPPINGS):
                found.add(f"{one.key}=", one.label or label, digest(found.first_key(one))[:8])
        visited = self._visited[id(function)]
        if len(visited) >= _MOST_VISITS:
            for argument in given.values():
                self._found.read(argument)
            visit = visit._replace(given={})
        arguments = tuple((n, id(g.value) if g.key else g.value) for n, g in visit.given.items())
        if arguments not in visited:
            visited.add(arguments)
            self._read_all(Frame(found, found.first_key(spot), label, namespace, uses, visit))

    def _name_of(self, function: FunctionType, spot: Spot) -> str:
        name, namespace = spot.name, function.__globals__
        if (
            spot.kind == GLOBAL
            and namespace is not self._found.home
            and "<" not in function.__qualname__
        ):
            name = f"{namespace.get('__name__')}.{function.__qualname__}"
        where = self._found.project.file_of(namespace)
        return f"{name or 'the task'} in {where}" if where else name

    def _read_all(self, frame: Frame) -> None:
        self._found.attributes |= frame.uses.attributes
        for use in frame.uses.chains:
            with self._guarded(f"{use.root} in {frame.label}"):
                self._use(frame, use)
        for name, why in frame.uses.dropped:
            value = frame.namespace.get(name, ABSENT)
            if is_data(type(value)) and (spot := frame.outer(name)):
                self._found.is_passed_over(spot)  # It may be a credential, to keep out of errors.
                self._found.pass_over(spot.label, why)

    def _start(self, frame: Frame, use: Use, is_loaded: bool) -> tuple[Spot | None, list[Link]]:
        """Where a chain begins, and the steps that are left."""
        steps = list(use.steps)
        if use.scope == OUTER:
            return frame.outer(use.root), steps
        if use.scope == PARAMETER:
            return frame.parameter(use.root), steps
        if use.scope == SUPER and steps and (member := frame.inherited(steps[0].name or "")):
            return member, steps[1:]
        if use.scope == IMPORTED:
            name = absolute_name(use.root, frame.namespace.get("__package__"))
            names = list(takewhile(bool, (step.name or "" for step in steps)))
            if not is_loaded and self._unloaded.follow(name, names):
                self._imports.append((frame, use._replace(arguments=())))
            elif name in sys.modules:
                return Spot(sys.modules[name], f"{frame.key}>import {name}", name, word=name), steps
        return None, steps

    def _use(self, frame: Frame, use: Use, is_loaded: bool = False) -> Spot | None:
        """For a chain with no role, returns where it leads. Any other is done with here."""
        if use.role == WRITE and not use.steps:
            self._shared.places.add(frame.place_of(use.root))
            return None
        spot, steps = self._start(frame, use, is_loaded)
        started = spot is not None
        while spot and steps and not self._found.is_passed_over(spot):
            following = self._step(frame, spot, steps, use)
            spot, steps = following, steps[1:] if following else steps
        self._found.attributes.update(step.name for step in steps if step.name)
        if use.role == WRITE and steps[started:] and steps[-1].name in frame.uses.counters:
            self._shared.counters.add(str(steps[-1].name))  # on an object that cannot be told
        spot = None if steps else spot
        if use.role == CALL:
            self._call(frame, use, spot)
        elif spot and use.role in (READ, LOOK_UP):
            self._read(frame, spot)
        return spot

    def _can_read(self, frame: Frame, spot: Spot) -> bool:
        if spot.value is os.environ or spot.value is os.getenv:
            frame.follow_likely_variables()
        elif frame.uses.may_store_items and issubclass(type(spot.value), list | dict):
            self._found.cannot_see(spot.label, "code that has no source may write it")
        else:
            return True
        return False

    def _read(self, frame: Frame, spot: Spot, is_looked_up: bool = False) -> None:
        if self._can_read(frame, spot):
            self._found.read(spot, is_looked_up)

    def _step(self, frame: Frame, spot: Spot, steps: list[Link], use: Use) -> Spot | None:
        """One step along a chain. None if the chain cannot be followed further."""
        value, kind, (name, key_node) = spot.value, type(spot.value), steps[0]
        is_last = not steps[1:]
        is_getter = name in ("get", "__contains__", "pop", "setdefault") and is_last
        is_mapping = value is os.environ or issubclass(kind, MAPPINGS)
        if is_getter and is_mapping and use.call and use.call.args:
            as_item = use._replace(role=WRITE if name in _MUTATORS else READ)
            if entry := self._item(frame, spot, use.call.args[0], steps, as_item):
                self._found.read(entry)
            return None
        if name is None:
            return self._item(frame, spot, key_node, steps, use)
        namespace = namespace_of(value)
        if is_last and use.role == WRITE:
            self._shared.places.add((id(namespace or value), name))
        elif issubclass(kind, ModuleType):
            return self._in_module(frame, spot, name)
        elif name in _MUTATORS and issubclass(kind, _MUTABLE) and not self._has_own(kind, name):
            self._shared.containers.add(id(value))
        elif (
            issubclass(kind, dict)
            and self._has_own(kind, "__getattr__")
            and dict.__contains__(value, name)
        ):
            return spot.member(dict.__getitem__(value, name), name, f".{name}")
        elif self._has_own(value if issubclass(kind, type) else kind, name) or (
            name in members.own_attributes(value) and self._is_open(value)
        ):
            return calls.attribute(self._found, spot, name)
        elif name != "__class__":
            self._read(frame, spot)  # A library's method may use all of it.
        return spot.member(kind, "", ".__class__") if name == "__class__" else None

    def _has_own(self, cls: type, name: str) -> bool:
        """Whether the project's own code defines the member that a class has under this name."""
        base = next((b for b in members.bases_of(cls) if name in members.class_members(b)), None)
        return base is not None and name != "__doc__" and self._found.project.has_class(base)

    def _is_open(self, value: Any) -> bool:
        kind = type(value)
        is_plain = kind.__name__.endswith("Namespace") or kind is FunctionType
        return is_plain or bool(members.fields_of(kind)) or self._found.project.has_class(kind)

    def _in_module(self, frame: Frame, spot: Spot, name: str) -> Spot | None:
        namespace = namespace_of(spot.value)
        if not self._found.project.has_namespace(namespace):
            self._found.library(namespace.get("__name__"))
            if spot.value is sys and name == "argv":
                self._found.cannot_see(frame.label, "it reads sys.argv")
            return Spot(namespace[name], "") if name in namespace else None
        return self._found.in_module(spot, name)

    def _item(
        self, frame: Frame, spot: Spot, node: Any, steps: list[Link], use: Use
    ) -> Spot | None:
        value, kind, key = spot.value, type(spot.value), frame.constant(node)
        is_known = type(key) in (str, int)
        if value is os.environ:
            if not is_known:
                frame.follow_likely_variables()
            elif use.role == WRITE and not use.call:
                self._shared.places.add((id(value), key))
            elif (id(value), key) not in self._shared.places:
                self._found.variable(str(key))
            return None
        later = [step.name for step in steps[1:] if step.name]
        is_mutated = use.role == CALL and len(later) == 1 and later[0] in _MUTATORS
        is_changed = is_mutated or (use.role == WRITE and not later)
        if is_known and issubclass(kind, MAPPINGS) and not self._has_own(kind, "__getitem__"):
            get = dict.get if issubclass(kind, dict) else kind.get
            entry = spot.item(get(value, key, ABSENT), key)
            if is_changed and (not steps[1:] or entry.value is ABSENT):
                self._shared.places.add((id(value), key))
            if (id(value), key) not in self._shared.places:
                return entry
            self._found.pass_over(entry.label, WRITTEN)
        elif is_changed and is_data(kind):
            self._shared.containers.add(id(value))
        elif type(key) is int and kind in (list, tuple) and -len(value) <= key < len(value):
            return spot.item(value[key], key)
        else:
            self._read(frame, spot, use.role in (LOOK_UP, CALL) and not steps[0].name)
        return None

    def _call(self, frame: Frame, use: Use, callee: Spot | None) -> None:
        call: Any = use.call
        given: Given = []
        for place, argument in use.arguments:
            if spot := self._use(frame, argument._replace(role="")):
                given.append((place, spot))
        first = frame.constant(call.args[0]) if call.args else None
        function = callee and callee.value
        self._note_file(frame, call, first)
        if function is os.getenv and type(first) is str:
            self._found.variable(first)
        elif function is os.getenv:
            frame.follow_likely_variables()
        elif function is importlib.import_module and type(first) is str:
            self._use(frame, Use(first, scope=IMPORTED))
        elif function is importlib.import_module:
            self._found.cannot_see(frame.label, "it works out a name for a module as it runs")
        elif callee is None and use.scope == OUTER and not use.steps:
            self._builtin(frame, use.root, given)
        if callee and callee.key and not self._found.is_passed_over(callee):
            # A literal may be a key or a variable's name in the function that is called.
            for place, node in [*enumerate(call.args), *((k.arg, k.value) for k in call.keywords)]:
                if type(text := getattr(node, "value", None)) is str and _NAME.fullmatch(text):
                    given.append((place, Spot(text, "")))
            calls.call(self._found, callee, given)
        else:
            readable = [(place, spot) for place, spot in given if self._can_read(frame, spot)]
            calls.spill(self._found, readable)

    def _builtin(self, frame: Frame, name: str, given: Given) -> None:
        if name in ("eval", "exec"):
            self._found.cannot_see(frame.label, "it runs text as code")
        elif name == "setattr" and given and given[0][0] == 0:
            self._shared.containers.add(id(given[0][1].value))
        elif name == "getattr":  # Any method may be meant.
            for _, spot in given[:1]:
                bases = filter(self._found.project.has_class, members.bases_of(type(spot.value)))
                self._found.attributes.update(n for b in bases for n in members.class_members(b))
        elif name == "globals":  # Any function may be meant, but hardly the script's main one.
            for other, value in sorted(frame.namespace.items()):
                is_own = type(value) is FunctionType and value.__globals__ is frame.namespace
                if is_own and other != "main" and (found := frame.outer(other)):
                    self._found.read(found)

    def _note_file(self, frame: Frame, call: ast.Call, first: Any) -> None:
        """A cache, or native code, may hide the reading of a file that the code plainly names."""
        name = dotted(call.func).rpartition(".")[2]
        if _READERS.fullmatch(name) and not (name == "open" and open_mode(call).strip("bt") != "r"):
            receiver = frame.constant(getattr(call.func, "value", None))
            path = first if receiver is None else receiver
            if path is not None and type(path) is not int and os.path.isfile(path):
                self._found.makeup.files.append(os.path.abspath(path))
            elif frame.visit and (
                frame.visit.spot.wrappers or any(u.role == WRITE for u in frame.uses.chains)
            ):
                self._found.makeup.readers.add(frame.visit.function.__code__)
