"""What a walk through a task has found so far, and what it has yet to visit."""

import os
from collections import deque
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

from evalckpt.inspection import harmless
from evalckpt.inspection.makeup import ROOTS, Makeup, is_ignored
from evalckpt.inspection.members import is_data
from evalckpt.inspection.origins import GLOBAL, MEMBER, Origins
from evalckpt.inspection.project import Project, library_version, namespace_of
from evalckpt.records.encoding import digest
from evalckpt.records.secrets import is_secret_value, texts_in

WRITTEN = "the task writes it"
SCALARS = (str, int, float, bool, bytes, type(None))


class Spot(NamedTuple):
    """A value, and the way by which it was reached."""

    value: Any
    key: str  # That way, the same at each start. It is empty for a literal, or a library's.
    name: str = ""  # for people
    where: str = ""  # the file that it lives in
    word: str = ""  # the last name on the way, by which harmless values are known
    kind: str = MEMBER
    homes: tuple[dict[str, Any], ...] = ()  # the modules that may have made it
    holders: tuple[int, ...] = ()  # the ids of the objects that it was found in
    line: int = 0  # for a closure's variable, a line inside the function that made it
    wrappers: int = 0  # how many have been taken off it

    def member(self, value: Any, word: str, spelling: str) -> "Spot":
        name, holders = (self.name or "self") + spelling, (*self.holders, id(self.value))
        key = self.key and self.key + spelling
        return Spot(value, key, name, self.where, word, MEMBER, self.homes, holders)

    def item(self, value: Any, key: Any) -> "Spot":
        is_text = type(key) is str
        return self.member(
            value, key if is_text else self.word, f'["{key}"]' if is_text else f"[{key}]"
        )

    @property
    def label(self) -> str:
        return f"{self.name} in {self.where}" if self.where else self.name


class Reading(NamedTuple):
    """A value that counts whole."""

    spot: Spot
    is_looked_up: bool  # whether entries are only taken by key, so that a new one changes nothing
    is_described: bool  # whether docstrings and annotations reach the model, as a tool's do
    is_callee: bool


class Visit(NamedTuple):
    """A function to read, with the values that are known to be passed to it."""

    function: Any
    spot: Spot
    given: dict[str, Spot]
    skipped: Any = None  # what a decorator wraps, which has a visit of its own


@dataclass
class Shared:
    """What the task and the scorers of one run have in common, from one pass to the next."""

    project: Project
    keys: list[str]  # credentials, which may stand inside texts of any name
    origins: Origins = field(default_factory=Origins)
    # State: the members that code assigns, the containers it changes, the attributes it counts in.
    places: set[tuple[int, Any]] = field(default_factory=set)
    containers: set[int] = field(default_factory=set)
    counters: set[str] = field(default_factory=set)
    analyses: dict[Any, Any] = field(default_factory=dict)
    hashes: dict[int, Any] = field(default_factory=dict)
    passed_over: set[Any] = field(default_factory=set)  # texts and numbers
    reached: dict[int, Any] = field(default_factory=dict)  # objects and closures' cells, by id
    is_for_steps: bool = False

    def note_reached(self, value: Any) -> None:
        if not self.is_for_steps and type(value) not in SCALARS:
            self.reached[id(value)] = value

    def may_pass_over(self, value: Any) -> bool:
        """An address that a try has made, or a time that it read, may be what a step is about."""
        if type(value) not in (str, int, float):
            return True
        if not self.is_for_steps:
            self.passed_over.add(value)
        return value in self.passed_over

    @property
    def state_size(self) -> int:
        return len(self.places) + len(self.containers) + len(self.counters)


class Findings:
    def __init__(self, shared: Shared, attributes: set[str], ignore: list[str]) -> None:
        self.shared = shared
        self.project = shared.project
        self.makeup = Makeup(ignore=ignore)
        self.visits: deque[Visit] = deque()
        self.readings: deque[Reading] = deque()
        self.formulas: list[tuple[Any, dict[str, Any], Spot]] = []  # to read in place of values
        # Those that are taken from objects which cannot be told. Any object may be meant.
        self.attributes = attributes
        self.not_taken: set[str] = set()  # what was left out, as `attributes` lacked it then
        self.wants_values = True
        self.home: dict[str, Any] | None = None  # the module of the first function
        self._read: set[tuple[Any, ...]] = set()
        self._first_keys: dict[int, tuple[str, Any]] = {}

    def add(self, key: str, label: str, fingerprint: str) -> None:
        if not key:
            return
        if key not in ROOTS and is_ignored(label, self.makeup.ignore):
            self.makeup.passed_over[label] = "it is ignored"
            return
        short = key if key in ROOTS else digest(key)[:10]
        self.makeup.parts.setdefault(short, fingerprint)
        self.makeup.labels.setdefault(short, label)
        if not (label.startswith("code of ") or key.startswith("import ")):
            self.makeup.in_memory.add(short)

    def read(
        self,
        spot: Spot,
        is_looked_up: bool = False,
        is_described: bool = False,
        is_callee: bool = False,
    ) -> None:
        reading = Reading(spot, is_looked_up, is_described, is_callee)
        if (
            spot.key
            and id(spot.value) not in spot.holders
            and (spot.key, *reading[1:]) not in self._read
        ):
            self._read.add((spot.key, *reading[1:]))
            self.readings.append(reading)

    def may_be_taken(self, attribute: str) -> bool:
        if attribute not in self.attributes:
            self.not_taken.add(attribute)
        return attribute in self.attributes

    def in_module(self, module: Spot, name: str) -> Spot | None:
        """A global of one of the project's modules, unless it is state."""
        namespace = namespace_of(module.value)
        home = self.shared.origins.home_of(namespace, name)[0]
        spot = module.member(namespace.get(name), name, f".{name}")._replace(holders=())
        spot = spot._replace(where=self.project.file_of(home), kind=GLOBAL, homes=(namespace, home))
        if (id(namespace), name) in self.shared.places:
            self.pass_over(spot.label, WRITTEN)
            return None
        return spot if name in namespace else None

    def is_passed_over(self, spot: Spot) -> bool:
        value, kind = spot.value, type(spot.value)
        self.shared.note_reached(value)
        why = harmless.why_harmless(spot.word, value)
        if is_secret_value(value):
            why = harmless.CREDENTIAL
        elif id(value) in self.shared.containers:
            why = WRITTEN
        elif not is_data(kind) and not callable(value) and kind is not ModuleType:
            is_pacer = harmless.is_pacer(spot.word) or harmless.is_pacer(kind.__name__)
            why = "it paces or reports the work" if is_pacer else why
        if why and not self.shared.may_pass_over(value):
            return False
        if why and spot.key:
            self.pass_over(spot.label, why, value)
        return bool(why)

    def first_key(self, spot: Spot) -> str:
        """An object is followed once, under the key by which it was first reached."""
        return self._first_keys.setdefault(id(spot.value), (spot.key, spot.value))[0]

    def pass_over(self, label: str, why: str, value: Any = None) -> None:
        self.makeup.passed_over.setdefault(label, why)
        if why == harmless.CREDENTIAL:
            self.makeup.secrets += texts_in(value)
        elif type(value) in (int, bool, float) and why != "a rank":
            self.makeup.switches.setdefault(label.partition(" in ")[0], digest(value)[:8])

    def cannot_see(self, label: str, why: str, is_loud: bool = False) -> None:
        if not is_ignored(label, self.makeup.ignore):
            self.makeup.unseen.setdefault(label, why)
            self.makeup.loud += [f"{label} is not followed: {why}."] * is_loud

    def variable(self, name: str) -> None:
        value = os.environ.get(name)
        if why := harmless.why_variable_is_harmless(name):
            self.shared.may_pass_over(value)
            self.pass_over(f"${name}", why, value)
        else:
            text = self.project.name_of(value) if value and os.path.isabs(value) else value
            self.add(f"${name}", f"${name}", f"{digest(value)[:16]}/{digest(text)[:16]}")

    def library(self, module: object) -> None:
        name = str(module).partition(".")[0]
        if name not in self.makeup.libraries:
            self.makeup.libraries[name] = library_version(name) or ""
