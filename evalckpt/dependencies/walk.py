"""Walks the code that a task can reach, following each chain of names such as `args.model`."""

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

from evalckpt.dependencies import caches, calls, members, source, value_fingerprints
from evalckpt.dependencies.calls import Arguments
from evalckpt.dependencies.findings import WRITTEN, Findings, Reference, Visit
from evalckpt.dependencies.fingerprints import CODE
from evalckpt.dependencies.frames import Frame
from evalckpt.dependencies.lazy_imports import LazyImports
from evalckpt.dependencies.members import ABSENT, MAPPINGS, is_data
from evalckpt.dependencies.operational import rulebook
from evalckpt.dependencies.origins import GLOBAL
from evalckpt.dependencies.outline import dotted, open_mode
from evalckpt.dependencies.project import absolute_name, namespace_of
from evalckpt.dependencies.uses import (
    CALL,
    IMPORTED,
    LOOK_UP,
    OUTER,
    PARAMETER,
    READ,
    SUPER,
    WRITE,
    Access,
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
_FILE_READERS = re.compile(r"open|read_\w+|load(_\w+|txt)?|from_file")
_NAME_LIKE = re.compile(r"[\w./-]+")
_MAX_VISITS = 40  # of one function, with different arguments


class Walk:
    """One pass over everything that a function can reach, recorded in a `Findings`.

    Each chain is followed through the live objects for as long as that runs none of the user's
    code. The value at which a chain ends is fingerprinted whole.
    """

    def __init__(self, findings: Findings) -> None:
        self._found = findings
        self._shared = findings.shared
        self._lazy_imports = LazyImports(findings)
        self._visited: dict[int, set[Any]] = collections.defaultdict(set)
        self._imports: list[tuple[Frame, Use]] = []

    def run(self, function: Any) -> None:
        """Start at `function`, and work until no function or value is left in the queues."""
        found, script = self._found, namespace_of(sys.modules.get("__main__"))
        with self._guarded(CODE):
            calls.call(found, Reference(function, CODE, homes=(script,)), [])
        while found.readings or found.visits or found.expressions or self._imports:
            if found.readings:
                reading = found.readings.popleft()
                with self._guarded(reading.ref.label):
                    value_fingerprints.read(found, reading)
            elif found.visits:
                visit = found.visits.popleft()
                with self._guarded(visit.ref.label):
                    self._visit(visit)
            elif found.expressions:
                expression, namespace, ref = found.expressions.pop()
                self._follow_uses(
                    Frame(found, ref.key, ref.label, namespace, uses_in([expression]))
                )
            else:
                # Imports inside functions come last, so that every other value gets the same key
                # whether or not the imported module is loaded yet.
                frame, use = self._imports.pop(0)
                with self._guarded(frame.label):
                    self._follow_use(frame, use, is_loaded=True)

    @contextmanager
    def _guarded(self, label: str) -> Iterator[None]:
        """Turn an exception into a warning, so that an odd object cannot stop a run's start."""
        try:
            yield
        except Exception as error:
            why = f"{FAILED} {type(error).__name__}"
            self._found.note_unfollowed(label or CODE, why, is_loud=True)

    def _visit(self, visit: Visit) -> None:
        """Fingerprint a function's code, and follow its uses with the arguments that are known."""
        function, ref, given, _ = visit
        found, code, namespace = self._found, function.__code__, function.__globals__
        analyses = self._shared.analyses.setdefault((code, code.co_filename), {})
        if (rules := (rulebook().is_for_scorer, rulebook().is_earlier)) not in analyses:
            analyses[rules] = source.analyse(code, source.text_of(code.co_filename, namespace))
        fingerprint, uses, has_source = analyses[rules]
        found.home = found.home or namespace
        for cell in function.__closure__ or ():
            self._shared.note_reached(cell)
        label = CODE if ref.key == CODE else f"code of {self._name_of(function, ref)}"
        found.add(ref.key, label, fingerprint)
        found.dependencies.codes.update(with_nested(code))
        caches.note_memos(found, visit, uses.memos)
        if not has_source:
            found.note_unfollowed(label, "it has no source, so only its bytecode is known")
        # Record which references share an object, since an edit may split one object into two.
        objects = [argument for argument in given.values() if argument.key]
        if function.__closure__:
            objects.insert(0, ref)
        for obj in objects:
            if not is_data(type(obj.value)) or issubclass(type(obj.value), MAPPINGS):
                found.add(f"{obj.key}=", obj.label or label, digest(found.first_key(obj))[:8])
        visited = self._visited[id(function)]
        if len(visited) >= _MAX_VISITS:
            for argument in given.values():
                self._found.read(argument)
            visit = visit._replace(given={})
        arguments = tuple((n, id(g.value) if g.key else g.value) for n, g in visit.given.items())
        if arguments not in visited:
            visited.add(arguments)
            self._follow_uses(Frame(found, found.first_key(ref), label, namespace, uses, visit))

    def _name_of(self, function: FunctionType, ref: Reference) -> str:
        """The name that messages give a function, such as `ask in llm.py`."""
        name, namespace = ref.name, function.__globals__
        if (
            ref.kind == GLOBAL
            and namespace is not self._found.home
            and "<" not in function.__qualname__
        ):
            name = f"{namespace.get('__name__')}.{function.__qualname__}"
        where = self._found.project.file_of(namespace)
        return f"{name or 'the task'} in {where}" if where else name

    def _follow_uses(self, frame: Frame) -> None:
        self._found.attributes |= frame.uses.attributes
        for use in frame.uses.chains:
            with self._guarded(f"{use.root} in {frame.label}"):
                self._follow_use(frame, use)
        for name, why in frame.uses.dropped:
            value = frame.namespace.get(name, ABSENT)
            if is_data(type(value)) and (ref := frame.outer(name)):
                # Called for its side effect: a credential is noted, to keep it out of errors.
                self._found.is_excluded(ref)
                self._found.exclude(ref.label, why)

    def _start(
        self, frame: Frame, use: Use, is_loaded: bool
    ) -> tuple[Reference | None, list[Access]]:
        """Return the value at which a chain starts, if known, and the accesses left to follow."""
        accesses = list(use.accesses)
        if use.scope == OUTER:
            return frame.outer(use.root), accesses
        if use.scope == PARAMETER:
            return frame.parameter(use.root), accesses
        if use.scope == SUPER and accesses and (member := frame.inherited(accesses[0].name or "")):
            return member, accesses[1:]
        if use.scope == IMPORTED:
            name = absolute_name(use.root, frame.namespace.get("__package__"))
            names = list(takewhile(bool, (access.name or "" for access in accesses)))
            if not is_loaded and self._lazy_imports.follow(name, names):
                self._imports.append((frame, use._replace(arguments=())))
            elif name in sys.modules:
                return Reference(
                    sys.modules[name], f"{frame.key}>import {name}", name, word=name
                ), accesses
        return None, accesses

    def _follow_use(self, frame: Frame, use: Use, is_loaded: bool = False) -> Reference | None:
        """Follow a chain, then read, write or call its target as the use's role says.

        Returns the target, or None if the chain cannot be followed to its end. A use with an empty
        role is only resolved.
        """
        if use.role == WRITE and not use.accesses:
            self._shared.places.add(frame.place_of(use.root))
            return None
        ref, accesses = self._start(frame, use, is_loaded)
        started = ref is not None
        while ref and accesses and not self._found.is_excluded(ref):
            following = self._follow_access(frame, ref, accesses, use)
            ref, accesses = following, accesses[1:] if following else accesses
        self._found.attributes.update(access.name for access in accesses if access.name)
        if use.role == WRITE and accesses[started:] and accesses[-1].name in frame.uses.counters:
            self._shared.counters.add(str(accesses[-1].name))  # The object is unknown.
        ref = None if accesses else ref
        if use.role == CALL:
            self._call(frame, use, ref, is_loaded)
        elif ref and use.role in (READ, LOOK_UP):
            self._read(frame, ref)
        return ref

    def _can_read(self, frame: Frame, ref: Reference) -> bool:
        """Whether a value can be fingerprinted whole. If it cannot, the reason is recorded."""
        if ref.value is os.environ or ref.value is os.getenv:
            frame.follow_likely_variables()
        elif frame.uses.may_store_items and issubclass(type(ref.value), list | dict):
            self._found.note_unfollowed(ref.label, "code that has no source may write it")
        else:
            return True
        return False

    def _read(self, frame: Frame, ref: Reference, is_looked_up: bool = False) -> None:
        if self._can_read(frame, ref):
            self._found.read(ref, is_looked_up)

    def _follow_access(
        self, frame: Frame, ref: Reference, accesses: list[Access], use: Use
    ) -> Reference | None:
        """Follow the first access. Returns None if the chain cannot be followed further."""
        value, kind, (name, key_node) = ref.value, type(ref.value), accesses[0]
        is_last = not accesses[1:]
        is_getter = name in ("get", "__contains__", "pop", "setdefault") and is_last
        is_mapping = value is os.environ or issubclass(kind, MAPPINGS)
        if is_getter and is_mapping and use.call and use.call.args:
            as_item = use._replace(role=WRITE if name in _MUTATORS else READ)
            if entry := self._follow_item(frame, ref, use.call.args[0], accesses, as_item):
                self._found.read(entry)
            return None
        if name is None:
            return self._follow_item(frame, ref, key_node, accesses, use)
        namespace = namespace_of(value)
        if is_last and use.role == WRITE:
            self._shared.places.add((id(namespace or value), name))
        elif issubclass(kind, ModuleType):
            return self._in_module(frame, ref, name)
        elif (
            name in _MUTATORS
            and issubclass(kind, _MUTABLE)
            and not self._project_defines(kind, name)
        ):
            self._shared.containers.add(id(value))
        elif (
            issubclass(kind, dict)
            and self._project_defines(kind, "__getattr__")
            and dict.__contains__(value, name)
        ):
            return ref.member(dict.__getitem__(value, name), name, f".{name}")
        elif self._project_defines(value if issubclass(kind, type) else kind, name) or (
            name in members.own_attributes(value) and self._can_follow_attributes(value)
        ):
            return calls.attribute(self._found, ref, name)
        elif name != "__class__":
            self._read(frame, ref)  # A library's method may use the whole object.
        return ref.member(kind, "", ".__class__") if name == "__class__" else None

    def _project_defines(self, cls: type, name: str) -> bool:
        """Whether the class's member of this name is defined by the project, not by a library."""
        base = next((b for b in members.bases_of(cls) if name in members.class_members(b)), None)
        return base is not None and name != "__doc__" and self._found.project.has_class(base)

    def _can_follow_attributes(self, value: Any) -> bool:
        """Whether the object's attributes are followed one by one, as a library's are not."""
        kind = type(value)
        is_plain = kind.__name__.endswith("Namespace") or kind is FunctionType
        return is_plain or bool(members.fields_of(kind)) or self._found.project.has_class(kind)

    def _in_module(self, frame: Frame, ref: Reference, name: str) -> Reference | None:
        namespace = namespace_of(ref.value)
        if not self._found.project.has_namespace(namespace):
            self._found.note_library(namespace.get("__name__"))
            if ref.value is sys and name == "argv":
                self._found.note_unfollowed(frame.label, "it reads sys.argv")
            return Reference(namespace[name], "") if name in namespace else None
        return self._found.in_module(ref, name)

    def _follow_item(
        self, frame: Frame, ref: Reference, node: Any, accesses: list[Access], use: Use
    ) -> Reference | None:
        """Follow `value[key]`, where `node` is the key's expression."""
        value, kind, key = ref.value, type(ref.value), frame.constant(node)
        is_known = type(key) in (str, int)
        if value is os.environ:
            if not is_known:
                frame.follow_likely_variables()
            elif use.role == WRITE and not use.call:
                self._shared.places.add((id(value), key))
            elif (id(value), key) not in self._shared.places:
                self._found.add_variable(str(key))
            return None
        later = [access.name for access in accesses[1:] if access.name]
        is_mutated = use.role == CALL and len(later) == 1 and later[0] in _MUTATORS
        is_changed = is_mutated or (use.role == WRITE and not later)
        if (
            is_known
            and issubclass(kind, MAPPINGS)
            and not self._project_defines(kind, "__getitem__")
        ):
            get = dict.get if issubclass(kind, dict) else kind.get
            entry = ref.item(get(value, key, ABSENT), key)
            if is_changed and (not accesses[1:] or entry.value is ABSENT):
                self._shared.places.add((id(value), key))
            if (id(value), key) not in self._shared.places:
                return entry
            self._found.exclude(entry.label, WRITTEN)
        elif is_changed and is_data(kind):
            self._shared.containers.add(id(value))
        elif type(key) is int and kind in (list, tuple) and -len(value) <= key < len(value):
            return ref.item(value[key], key)
        else:
            self._read(frame, ref, use.role in (LOOK_UP, CALL) and not accesses[0].name)
        return None

    def _call(self, frame: Frame, use: Use, callee: Reference | None, is_loaded: bool) -> None:
        """Follow a call: into the callee if it is known, and otherwise only to the arguments."""
        call: Any = use.call
        given: Arguments = []
        waiting = len(self._imports)
        for place, argument in use.arguments:
            if ref := self._follow_use(frame, argument._replace(role=""), is_loaded):
                given.append((place, ref))
        if len(self._imports) > waiting and not rulebook().is_earlier:
            # An argument comes from an import, so follow the call again when that is resolved.
            self._imports.append((frame, use))
            rulebook().differs = True
        first = frame.constant(call.args[0]) if call.args else None
        function = callee and callee.value
        self._note_file(frame, call, first)
        if function is os.getenv and type(first) is str:
            self._found.add_variable(first)
        elif function is os.getenv:
            frame.follow_likely_variables()
        elif function is importlib.import_module and type(first) is str:
            self._follow_use(frame, Use(first, scope=IMPORTED))
        elif function is importlib.import_module:
            self._found.note_unfollowed(frame.label, "it computes a module's name at run time")
        elif callee is None and use.scope == OUTER and not use.accesses:
            self._call_builtin(frame, use.root, given)
        if callee and callee.key and not self._found.is_excluded(callee):
            # The callee may use a string literal as a dict key or an environment variable's name.
            for place, node in [*enumerate(call.args), *((k.arg, k.value) for k in call.keywords)]:
                if type(text := getattr(node, "value", None)) is str and _NAME_LIKE.fullmatch(text):
                    given.append((place, Reference(text, "")))
            calls.call(self._found, callee, given)
        else:
            readable = [(place, ref) for place, ref in given if self._can_read(frame, ref)]
            calls.read_arguments(self._found, readable)

    def _call_builtin(self, frame: Frame, name: str, given: Arguments) -> None:
        """Handle the builtins that reach code or values by a name computed at run time."""
        if name in ("eval", "exec"):
            self._found.note_unfollowed(frame.label, "it calls eval or exec")
        elif name == "setattr" and given and given[0][0] == 0:
            self._shared.containers.add(id(given[0][1].value))
        elif name == "getattr":  # Any method may be the one that is fetched.
            for _, ref in given[:1]:
                bases = filter(self._found.project.has_class, members.bases_of(type(ref.value)))
                self._found.attributes.update(n for b in bases for n in members.class_members(b))
        elif name == "globals":  # Any function of the module may be fetched, but hardly `main`.
            for other, value in sorted(frame.namespace.items()):
                is_own = type(value) is FunctionType and value.__globals__ is frame.namespace
                if is_own and other != "main" and (found := frame.outer(other)):
                    self._found.read(found)

    def _note_file(self, frame: Frame, call: ast.Call, first: Any) -> None:
        """Note a file that the call visibly reads, since a cache or native code may hide the read.

        If the path is unknown and the function may cache what it reads, note the function instead.
        """
        name = dotted(call.func).rpartition(".")[2]
        if _FILE_READERS.fullmatch(name) and not (
            name == "open" and open_mode(call).strip("bt") != "r"
        ):
            receiver = frame.constant(getattr(call.func, "value", None))
            path = first if receiver is None else receiver
            if path is not None and type(path) is not int and os.path.isfile(path):
                self._found.dependencies.files.append(os.path.abspath(path))
                if frame.visit:
                    self._found.dependencies.openers.add(frame.visit.function.__code__)
            elif frame.visit and (
                frame.visit.ref.wrappers or any(u.role == WRITE for u in frame.uses.chains)
            ):
                self._found.dependencies.readers.add(frame.visit.function.__code__)
