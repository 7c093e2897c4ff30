"""The fingerprint of a step's function, which says whether an edit has left the step the same.

It is taken as the step is called, and so also covers what the try has put into the function: the
variables of a closure, and the attributes of an object. These count with the values that they
have then. Only what was state or harmless at the start of the run is passed over.
"""

from collections import ChainMap, deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from evalckpt.inspection import files, opaque
from evalckpt.inspection.findings import SCALARS, Findings, Shared, Spot
from evalckpt.inspection.harmless import why_harmless
from evalckpt.inspection.makeup import CODE, Makeup, is_ignored, portable
from evalckpt.inspection.members import closure_of, own_attributes
from evalckpt.inspection.walk import FAILED, Walk
from evalckpt.records.encoding import digest
from evalckpt.records.objects import family_of
from evalckpt.records.tags import form_of

ANY_FILE = "*"  # the reader of a step whose function may keep what other code has read
_EMPTY = CellType()
_DEEPEST = 12


class StepPrint(NamedTuple):
    function: str  # empty if it cannot be told
    reader: str  # the same for all steps of one function, which may share what they have read


class _Closed(set[Any]):
    """What a step's function writes is not thereby state: the next step may well depend on it."""

    def add(self, _: Any) -> None:
        pass


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable is not bound yet.
        return _EMPTY


class _RetainingFindings(Findings):
    """Keeps every value that was read alive until the walk ends.

    The walk finds cycles by id. If a temporary value were freed, the next could take over its id
    and be skipped, and the fingerprint would differ from one process to the next.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._retained: list[Spot] = []

    def read(self, ref: Spot, *args: Any, **kwargs: Any) -> None:
        self._retained.append(ref)
        super().read(ref, *args, **kwargs)


class StepInspector:
    """For the task's steps, or one scorer's. `start` gives what the run's inspection found."""

    def __init__(self, start: Callable[[], Shared], ignore: list[str]) -> None:
        self._start = start
        self._ignore = ignore
        self._prints: dict[tuple[Any, ...], StepPrint] = {}
        self._hashes: dict[tuple[str, str], str] = {}

    @cached_property
    def _shared(self) -> Shared:
        start = self._start()
        places, containers = _Closed(start.places), _Closed(start.containers)
        return replace(
            start, places=places, containers=containers, counters=_Closed(), is_for_steps=True
        )

    def fingerprint(self, function: Any, arguments: Any) -> StepPrint:
        kinds: set[type] = set()
        self._add_classes(arguments, kinds, set())
        classes, passed = self._code_among(arguments, kinds) if kinds else (kinds, [])
        function, data = self._without_data(function)
        lasting = self._lasting_parts(function)
        key: tuple[Any, ...] = (*(lasting or ()), frozenset(classes))
        for value in passed:
            parts = self._lasting_parts(value)
            lasting, key = lasting and parts, (*key, tuple(parts or ()))
        taken = self._prints.get(key) or self._take(function, classes, passed)
        if lasting:
            self._prints[key] = taken
        # A walk does not look into a library's object, whose settings may have been edited.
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
        """A closure without the plain data that the try has put in it, and that data.

        What is left is mostly the same at each call, and so is walked only once.
        """
        if type(function) is not FunctionType or not function.__closure__:
            return function, {}
        values, cells, data = closure_of(function), [], {}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__, strict=True):
            value = values.get(name)
            if self._has_lasted(cell) or not self._is_new_data(value, _DEEPEST):
                cells.append(cell)
                continue
            cells.append(_EMPTY)
            is_harmless = type(value) in SCALARS and why_harmless(name, value)
            if not (is_harmless and self._shared.may_pass_over(value)):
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

    def _lasting_parts(self, function: Any) -> list[Any] | None:
        """What tells the function from others, if all of that was there at the start."""
        parts: list[Any] = [function]
        code: Any = None
        if type(function) is MethodType:
            parts, code = [function.__self__], function.__func__
        elif type(function) is FunctionType and id(function) not in self._shared.reached:
            cells = function.__closure__ or ()
            parts = [cell if self._has_lasted(cell) else _contents(cell) for cell in cells]
            parts += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
            code = function.__code__
        return [code, *map(id, parts)] if all(map(self._has_lasted, parts)) else None

    def _has_lasted(self, value: Any) -> bool:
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
            is_record = is_in_record or form_of(kind) or family_of(kind)
            if is_record and self._shared.project.has_class(kind):
                members += own_attributes(value).values()
                is_in_record = True
        for member in members:
            if type(member) is not str:
                self._add_classes(member, classes, seen, is_in_record)

    def _walk(self, function: Any, classes: set[type], passed: list[Any]) -> Makeup:
        # A large value that the try has made may be another one at the next step.
        hashes: Any = ChainMap({}, self._shared.hashes)
        shared, attributes = replace(self._shared, hashes=hashes), set[str]()
        while True:
            # Stored steps that have no opaque argument must keep their fingerprints.
            found = (_RetainingFindings if passed else Findings)(shared, attributes, self._ignore)
            for cls in sorted(classes, key=lambda cls: cls.__qualname__):
                found.read(Spot(cls, f"class {cls.__qualname__}", cls.__name__))
            for number, value in enumerate(passed):
                name = value.__name__ if isinstance(value, type | FunctionType) else "an argument"
                found.read(Spot(value, f"argument {number}", name), is_described=True)
            Walk(found).run(function)
            if attributes.isdisjoint(found.not_taken):
                return found.makeup

    def _take(self, function: Any, classes: set[type], passed: list[Any]) -> StepPrint:
        makeup = self._walk(function, classes, passed)
        parts = portable(makeup.parts)
        reader = ANY_FILE if makeup.readers else digest(parts.get(CODE))[:8]
        if any(why.startswith(FAILED) for why in makeup.unseen.values()):
            return StepPrint("", reader)
        names = {self._shared.project.name_of(path): path for path in makeup.files}
        read = {
            name: self._content(path)
            for name, path in names.items()
            if not (is_ignored(name, self._ignore) or files.looks_like_scratch(name))
            and not files.is_foreign(path, self._shared.project)
        }
        return StepPrint(digest([parts, read]), reader)

    def _content(self, path: str) -> str:
        place = path, files.signature_of(path)
        return self._hashes.get(place) or self._hashes.setdefault(place, files.content_hash(path))
