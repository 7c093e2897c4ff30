"""Fingerprints a step's function, to tell whether a saved step is still valid after an edit.

The fingerprint is taken when the step is called. It therefore covers the values that the attempt
has put into the function's closure or object, and the code among the step's arguments. A value is
left out only if it was found to be state or harmless at the start of the run.
"""

from collections import ChainMap, deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from evalckpt.dependencies import file_hashes, opaque
from evalckpt.dependencies.findings import SCALARS, EarlierFindings, Findings, Reference, Shared
from evalckpt.dependencies.fingerprints import CODE, is_ignored, portable
from evalckpt.dependencies.members import closure_of, own_attributes
from evalckpt.dependencies.operational import Rulebook, why_operational
from evalckpt.dependencies.walk import FAILED, Walk
from evalckpt.records.encoding import digest
from evalckpt.records.objects import family_of
from evalckpt.records.tags import form_of

ANY_FILE = "*"  # The `reader` of a step whose function may use a file that other code has cached.
_EMPTY = CellType()
_MAX_DEPTH = 12


class StepFingerprint(NamedTuple):
    """The fingerprint of one step."""

    function: str  # empty if the inspection failed
    reader: str  # Names the function's code. Steps with one reader share the files that they read.
    # Returns `function` as format 2 had it, without what is inside libraries' objects.
    earlier: Callable[[], str] = str


class _IgnoringSet(set[Any]):
    """A set that ignores additions.

    A value that a step's function writes must not become state, since the next step may depend
    on that value.
    """

    def add(self, _: Any) -> None:
        pass


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable is not bound yet.
        return _EMPTY


def _for_steps(start: Shared) -> Shared:
    places, containers = _IgnoringSet(start.places), _IgnoringSet(start.containers)
    return replace(
        start, places=places, containers=containers, counters=_IgnoringSet(), is_for_steps=True
    )


def _for_one_step(shared: Shared) -> Shared:
    """The hashes of large values are not kept, since the attempt may change those values."""
    hashes: Any = ChainMap({}, shared.hashes)
    return replace(shared, hashes=hashes)


class StepInspector:
    """Fingerprints the steps of the task, or of one scorer.

    `start` returns what the inspection found at the start of the run.
    """

    def __init__(
        self, start: Callable[[], Shared], ignore: list[str], is_scorer: bool = False
    ) -> None:
        self._start = start
        self._rulebook = Rulebook(is_scorer)
        self._ignore = ignore
        self._fingerprints: dict[tuple[Any, ...], StepFingerprint] = {}
        self._hashes: dict[tuple[str, str], str] = {}

    @cached_property
    def _shared(self) -> Shared:
        return _for_steps(self._start())

    @cached_property
    def _shared_inside(self) -> Shared:
        return _for_steps(self._shared.contents.shared)

    def fingerprint(self, function: Any, arguments: Any) -> StepFingerprint:
        """Return a step's fingerprint. It is cached if all its code existed at the run's start."""
        with self._rulebook.applied():
            taken = self._fingerprint(function, arguments, Findings)
        return taken._replace(earlier=partial(self._earlier_fingerprint, function, arguments))

    def _earlier_fingerprint(self, function: Any, arguments: Any) -> str:
        with Rulebook(is_earlier=True).applied():
            return self._fingerprint(function, arguments, EarlierFindings).function

    def _fingerprint(self, function: Any, arguments: Any, kind: type[Findings]) -> StepFingerprint:
        kinds: set[type] = set()
        self._add_classes(arguments, kinds, set())
        classes, passed = self._code_among(arguments, kinds) if kinds else (kinds, [])
        function, data = self._without_data(function)
        lasting = self._cache_key(function)
        key: tuple[Any, ...] = (kind, *(lasting or ()), frozenset(classes))
        for value in passed:
            parts = self._cache_key(value)
            lasting, key = lasting and parts, (*key, tuple(parts or ()))
        taken = self._fingerprints.get(key) or self._compute(function, classes, passed, kind)
        if lasting:
            self._fingerprints[key] = taken
        # A walk does not see the settings of a library's client, which may have been edited.
        if passed and (foreign := list(filter(self._is_library_object, passed))):
            data["the arguments"] = opaque.current_hash(foreign)
        if data and taken.function:
            return taken._replace(function=digest([taken.function, data], lenient=True))
        return taken

    def _code_among(self, arguments: Any, kinds: set[type]) -> tuple[set[type], list[Any]]:
        """Return the project's classes among `kinds`, and the arguments that are opaque."""
        classes = set(filter(self._shared.project.has_class, kinds))
        is_stored_whole = all(kind is not deque and form_of(kind) for kind in kinds)
        return classes, [] if is_stored_whole else opaque.opaque_values(arguments)

    def _is_library_object(self, value: Any) -> bool:
        is_code = isinstance(value, type | FunctionType | ModuleType)
        return not is_code and not self._shared.project.has_class(type(value))

    def _without_data(self, function: Any) -> tuple[Any, dict[str, Any]]:
        """Split a closure into the plain data that the attempt has put in it, and the rest.

        The rest is usually the same at each call, so it is walked only once.
        """
        if type(function) is not FunctionType or not function.__closure__:
            return function, {}
        values, cells, data = closure_of(function), [], {}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__, strict=True):
            value = values.get(name)
            if self._existed_at_start(cell) or not self._is_new_data(value, _MAX_DEPTH):
                cells.append(cell)
                continue
            cells.append(_EMPTY)
            is_operational = type(value) in SCALARS and why_operational(name, value)
            if not (is_operational and self._shared.may_exclude(value)):
                data[name] = value
        bare = FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, tuple(cells)
        )
        bare.__kwdefaults__, bare.__dict__ = function.__kwdefaults__, vars(function)
        return bare, data

    def _is_new_data(self, value: Any, depth: int) -> bool:
        if type(value) in SCALARS:
            return True
        if type(value) not in (list, tuple, dict) or id(value) in self._shared.reached or not depth:
            return False
        members = [*value, *value.values()] if type(value) is dict else value
        return all(self._is_new_data(member, depth - 1) for member in members)

    def _cache_key(self, function: Any) -> list[Any] | None:
        """Return a cache key for the function, or None if it holds anything made during the run."""
        parts: list[Any] = [function]
        code: Any = None
        if type(function) is MethodType:
            parts, code = [function.__self__], function.__func__
        elif type(function) is FunctionType and id(function) not in self._shared.reached:
            cells = function.__closure__ or ()
            parts = [cell if self._existed_at_start(cell) else _contents(cell) for cell in cells]
            parts += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
            code = function.__code__
        return [code, *map(id, parts)] if all(map(self._existed_at_start, parts)) else None

    def _existed_at_start(self, value: Any) -> bool:
        return value is _EMPTY or id(value) in self._shared.reached

    def _add_classes(
        self, value: Any, classes: set[type], seen: set[int], is_in_record: bool = False
    ) -> None:
        """Collect the classes of the arguments, since the function may call their methods."""
        kind = type(value)
        if kind in SCALARS or id(value) in seen:
            return
        seen.add(id(value))
        if kind is list or kind is tuple or kind is dict:
            members = value.values() if kind is dict else value
        else:
            classes.add(kind)
            members = [*value] if isinstance(value, list | tuple | set | frozenset) else []
            members += value.values() if isinstance(value, Mapping) else ()
            # The attributes of an opaque argument are left to the walk, which is cached.
            is_in_record = is_in_record or bool(form_of(kind) or family_of(kind))
            if is_in_record and self._shared.project.has_class(kind):
                members += own_attributes(value).values()
        for member in members:
            if type(member) is not str:
                self._add_classes(member, classes, seen, is_in_record)

    def _walk(
        self, function: Any, classes: set[type], passed: list[Any], kind: type[Findings]
    ) -> Findings:
        shared, attributes = _for_one_step(self._shared), set[str]()
        if kind is EarlierFindings:  # The start's hashes of large values follow the present rules.
            shared.hashes = {}
        while True:
            found = kind(shared, attributes, self._ignore)
            for cls in sorted(classes, key=lambda cls: cls.__qualname__):
                found.read(Reference(cls, f"class {cls.__qualname__}", cls.__name__))
            for number, value in enumerate(passed):
                name = value.__name__ if isinstance(value, type | FunctionType) else "an argument"
                found.read(Reference(value, f"argument {number}", name), is_described=True)
            Walk(found).run(function)
            if attributes.isdisjoint(found.skipped_attributes):
                return found

    def _compute(
        self, function: Any, classes: set[type], passed: list[Any], kind: type[Findings]
    ) -> StepFingerprint:
        found = self._walk(function, classes, passed, kind)
        if kind is not EarlierFindings:
            self._shared.contents.add_to_step(found, _for_one_step(self._shared_inside))
        dependencies = found.dependencies
        parts = portable(dependencies.parts)
        reader = ANY_FILE if dependencies.readers else digest(parts.get(CODE))[:8]
        if any(why.startswith(FAILED) for why in dependencies.unfollowed.values()):
            return StepFingerprint("", reader)
        names = {self._shared.project.name_of(path): path for path in dependencies.files}
        read = {
            name: self._file_hash(path)
            for name, path in names.items()
            if not (is_ignored(name, self._ignore) or file_hashes.looks_like_scratch(name))
            and not file_hashes.is_foreign(path, self._shared.project)
        }
        return StepFingerprint(digest([parts, read]), reader)

    def _file_hash(self, path: str) -> str:
        place = path, file_hashes.signature_of(path)
        return self._hashes.get(place) or self._hashes.setdefault(
            place, file_hashes.content_hash(path)
        )
