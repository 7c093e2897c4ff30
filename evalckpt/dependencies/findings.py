"""The working state of a walk: what has been found, and what is still queued."""

import os
from collections import deque
from dataclasses import dataclass, field
from functools import cached_property
from types import ModuleType
from typing import Any, NamedTuple

from evalckpt.dependencies import operational
from evalckpt.dependencies.fingerprints import INSIDE, ROOTS, Dependencies, is_ignored
from evalckpt.dependencies.members import is_data, is_from
from evalckpt.dependencies.origins import GLOBAL, MEMBER, Origins
from evalckpt.dependencies.project import Project, library_version, namespace_of
from evalckpt.dependencies.variation import Variation
from evalckpt.records.encoding import digest
from evalckpt.records.secrets import is_secret_value, texts_in

WRITTEN = "the task writes it"
SCALARS = (str, int, float, bool, bytes, type(None))
_TORCH_STATE = ("training", "name_or_path", "hf_device_map", "_hf_hook")


class Reference(NamedTuple):
    """A reference to a value: the value, and the path by which the walk reached it."""

    value: Any
    key: str  # The path, the same at each start. Empty for a literal or a library's value.
    name: str = ""  # shown in messages
    where: str = ""  # the file that defines the value
    word: str = ""  # the last name in the path, by which operational values are recognised
    kind: str = MEMBER
    homes: tuple[dict[str, Any], ...] = ()  # the globals of the modules that may have created it
    holders: tuple[int, ...] = ()  # the ids of the objects that contain it
    line: int = 0  # for a closure variable, a line inside the function that created it
    wrappers: int = 0  # how many decorators and partials have been unwrapped

    def member(self, value: Any, word: str, spelling: str) -> "Reference":
        """A reference to an attribute or item of this value. `spelling` extends the path."""
        name, holders = (self.name or "self") + spelling, (*self.holders, id(self.value))
        key = self.key and self.key + spelling
        return Reference(value, key, name, self.where, word, MEMBER, self.homes, holders)

    def item(self, value: Any, key: Any) -> "Reference":
        is_text = type(key) is str
        return self.member(
            value, key if is_text else self.word, f'["{key}"]' if is_text else f"[{key}]"
        )

    @property
    def label(self) -> str:
        return f"{self.name} in {self.where}" if self.where else self.name


class Reading(NamedTuple):
    """A queued value that is to be fingerprinted whole."""

    ref: Reference
    is_looked_up: bool  # whether entries are only read by key, so adding one changes nothing
    is_described: bool  # whether docstrings and annotations reach the model, as a tool's do
    is_callee: bool


class Visit(NamedTuple):
    """A queued function, with the arguments that are known to be passed to it."""

    function: Any
    ref: Reference
    given: dict[str, Reference]
    wrapped: Any = None  # the function that this decorator wraps, which is visited separately


@dataclass
class Shared:
    """What the walks of a run's task and scorers share, and keep from one pass to the next."""

    project: Project
    keys: list[str]  # credentials, which may be embedded in any string
    origins: Origins = field(default_factory=Origins)
    # State is what the code writes, and is excluded from fingerprints. It has three forms:
    places: set[tuple[int, Any]] = field(default_factory=set)  # assigned: (holder's id, name)
    containers: set[int] = field(default_factory=set)  # the ids of mutated containers
    counters: set[str] = field(default_factory=set)  # attributes that `+=` changes, on any object
    analyses: dict[Any, Any] = field(default_factory=dict)  # by code and file, and then by rules
    hashes: dict[int, Any] = field(default_factory=dict)  # of large values, cached by id
    excluded: set[Any] = field(default_factory=set)  # strings and numbers excluded at the start
    reached: dict[int, Any] = field(default_factory=dict)  # objects and closure cells, by id
    is_for_steps: bool = False
    contents: Any = None  # the `Contents` of libraries' objects, once the walks have ended

    @cached_property
    def variation(self) -> Variation:
        return Variation(self.project)

    def note_reached(self, value: Any) -> None:
        if not self.is_for_steps and type(value) not in SCALARS:
            self.reached[id(value)] = value

    def may_exclude(self, value: Any) -> bool:
        """Whether a value that looks operational may be excluded.

        For a step, a string or number is excluded only if it was excluded at the start of the run.
        A URL that an attempt built, or a time that it read, may be what the step is about.
        """
        if type(value) not in (str, int, float):
            return True
        if not self.is_for_steps:
            self.excluded.add(value)
        return value in self.excluded

    @property
    def state_size(self) -> int:
        return len(self.places) + len(self.containers) + len(self.counters)


class Findings:
    """The dependencies that one walk has found, and its queues of work.

    `is_inside` says that the walk starts inside a library's object.
    """

    def __init__(
        self, shared: Shared, attributes: set[str], ignore: list[str], is_inside: bool = False
    ) -> None:
        self.shared = shared
        self.is_inside = is_inside
        self.holders: list[Reference] = []  # libraries' objects, which are searched afterwards
        self.project = shared.project
        self.dependencies = Dependencies(ignore=ignore)
        self.visits: deque[Visit] = deque()
        self.readings: deque[Reading] = deque()
        # Followed in place of values that differ at each start, such as `time()`.
        self.expressions: list[tuple[Any, dict[str, Any], Reference]] = []
        # Attribute names accessed on unknown objects, and so possibly on any object.
        self.attributes = attributes
        # The names that were skipped because `attributes` did not have them yet.
        self.skipped_attributes: set[str] = set()
        self.hashes_large_values = True
        self.home: dict[str, Any] | None = None  # the globals of the first function visited
        self._read: set[tuple[Any, ...]] = set()
        self._first_keys: dict[int, tuple[str, Any]] = {}
        self._retained: list[Reference] = []

    def add(self, key: str, label: str, fingerprint: str) -> None:
        """Record a dependency, unless it has no key or the user ignores it."""
        if not key or (self.is_inside and key in ROOTS):
            return
        if key not in ROOTS and is_ignored(label, self.dependencies.ignore):
            self.dependencies.excluded[label] = "it is ignored"
            return
        prefix = INSIDE if self.is_inside else ""
        short = key if key in ROOTS else prefix + digest(key)[:10]
        self.dependencies.parts.setdefault(short, fingerprint)
        self.dependencies.labels.setdefault(short, label)
        if not (label.startswith("code of ") or key.startswith("import ")):
            self.dependencies.in_memory.add(short)

    def read(
        self,
        ref: Reference,
        is_looked_up: bool = False,
        is_described: bool = False,
        is_callee: bool = False,
    ) -> None:
        """Queue a value to be fingerprinted whole, unless it is a repeat or contains itself."""
        reading = Reading(ref, is_looked_up, is_described, is_callee)
        self.retain(ref)
        if (
            ref.key
            and id(ref.value) not in ref.holders
            and (ref.key, *reading[1:]) not in self._read
        ):
            self._read.add((ref.key, *reading[1:]))
            self.readings.append(reading)

    def inside(self, shared: Shared, attributes: set[str]) -> "Findings":
        """Return new findings, for a walk that starts inside an object which this one reached."""
        found = type(self)(shared, attributes, self.dependencies.ignore, is_inside=True)
        found.home = self.home
        return found

    def retain(self, ref: Reference) -> None:
        """Keep a value alive until the walk ends.

        Cycles are found by id. If a temporary value were freed, the next could take over its id and
        be skipped, and the walk would differ from one process to the next.
        """
        self._retained.append(ref)

    def is_library_state(self, owner: Any, name: str) -> bool:
        """Whether a library's base class keeps its mode, location or history under this name."""
        if name in _TORCH_STATE:
            return is_from(type(owner), "torch.nn", "Module")
        return name == "history" and is_from(type(owner), "dspy", "Module", "BaseLM")

    def may_be_accessed(self, attribute: str) -> bool:
        """Whether code accesses this attribute on an unknown object, as far as is known yet."""
        if attribute not in self.attributes:
            self.skipped_attributes.add(attribute)
        return attribute in self.attributes

    def in_module(self, module: Reference, name: str) -> Reference | None:
        """Return a global of one of the project's modules, or None if it is state or missing."""
        namespace = namespace_of(module.value)
        home = self.shared.origins.home_of(namespace, name)[0]
        ref = module.member(namespace.get(name), name, f".{name}")._replace(holders=())
        ref = ref._replace(where=self.project.file_of(home), kind=GLOBAL, homes=(namespace, home))
        if (id(namespace), name) in self.shared.places:
            self.exclude(ref.label, WRITTEN)
            return None
        return ref if name in namespace else None

    def is_excluded(self, ref: Reference) -> bool:
        """Whether a value is a credential, state or operational. If so, the reason is recorded."""
        value, kind = ref.value, type(ref.value)
        self.shared.note_reached(value)
        why = operational.why_operational(ref.word, value)
        if is_secret_value(value):
            why = operational.CREDENTIAL
        elif id(value) in self.shared.containers:
            why = WRITTEN
        elif not is_data(kind) and not callable(value) and kind is not ModuleType:
            names = ref.word, kind.__name__
            if any(map(operational.is_limiter_or_logger, names)):
                why = "it only limits the rate or logs"
        if why and not self.shared.may_exclude(value):
            return False
        if not why:
            self._note_if_incidental(ref.label, ref.word, value)
        if why and ref.key:
            self.exclude(ref.label, why, value)
        return bool(why)

    def _note_if_incidental(self, label: str, name: str, value: Any) -> None:
        if not self.shared.is_for_steps and operational.may_be_incidental(name, value):
            self.dependencies.incidental.add(label)

    def first_key(self, ref: Reference) -> str:
        """The key under which the object was first reached. Each object is followed only once."""
        return self._first_keys.setdefault(id(ref.value), (ref.key, ref.value))[0]

    def exclude(self, label: str, why: str, value: Any = None) -> None:
        """Record why a value is excluded. A number or flag is hashed, so a change gets a note."""
        self.dependencies.excluded.setdefault(label, why)
        if why == operational.CREDENTIAL:
            self.dependencies.secrets += texts_in(value)
        elif type(value) in (int, bool, float) and why != "a rank":
            self.dependencies.switches.setdefault(label.partition(" in ")[0], digest(value)[:8])

    def note_unfollowed(self, label: str, why: str, is_loud: bool = False) -> None:
        """Record something that cannot be followed. If `is_loud`, each start warns of it."""
        if not is_ignored(label, self.dependencies.ignore):
            self.dependencies.unfollowed.setdefault(label, why)
            if is_loud:
                self.dependencies.loud.append(f"{label} is not followed: {why}.")

    def note_opaque(self, name: str, kind: type | None = None) -> None:
        """Record something that cannot be seen into, so that a start after an edit can name it."""
        label = f"{name or 'the function itself'} ({kind.__name__})" if kind else name
        known = self.dependencies.opaque_objects
        if not (label in known or is_ignored(name, self.dependencies.ignore)):
            known.append(label)

    def add_variable(self, name: str) -> None:
        """Record an environment variable as a dependency, unless it is operational."""
        value = os.environ.get(name)
        if why := operational.why_variable_is_operational(name):
            self.shared.may_exclude(value)
            self.exclude(f"${name}", why, value)
        else:
            self._note_if_incidental(f"${name}", name, value)
            text = self.project.name_of(value) if value and os.path.isabs(value) else value
            self.add(f"${name}", f"${name}", f"{digest(value)[:16]}/{digest(text)[:16]}")

    def note_library(self, module: object) -> None:
        name = str(module).partition(".")[0]
        if name not in self.dependencies.libraries:
            self.dependencies.libraries[name] = library_version(name) or ""


class EarlierFindings(Findings):
    """Finds what the release that wrote format 2 found, to compare with what it has stored."""

    def retain(self, ref: Reference) -> None:
        pass

    def is_library_state(self, owner: Any, name: str) -> bool:
        return False
