"""What a walk through a task has found so far, and what it has yet to visit."""

import os
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from evalckpt.inspection import harmless
from evalckpt.inspection.makeup import ROOTS, Makeup, is_ignored
from evalckpt.inspection.origins import MEMBER, Origins
from evalckpt.inspection.project import Project, library_version
from evalckpt.records.encoding import digest
from evalckpt.records.secrets import texts_in

WRITTEN = "the task writes it"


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

    @property
    def state_size(self) -> int:
        return len(self.places) + len(self.containers) + len(self.counters)


class Findings:
    def __init__(self, shared: Shared, attributes: set[str], ignore: list[str]) -> None:
        self.shared = shared
        self.project = shared.project
        self.makeup = Makeup(ignore=ignore)
        self.visits: deque[Visit] = deque()
        self.formulas: list[tuple[Any, dict[str, Any], Spot]] = []  # to read in place of values
        # Those that are taken from objects which cannot be told. Any object may be meant.
        self.attributes = attributes
        self.wants_values = True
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

    def first_key(self, spot: Spot) -> str:
        """An object is followed once, under the key by which it was first reached."""
        return self._first_keys.setdefault(id(spot.value), (spot.key, spot.value))[0]

    def pass_over(self, label: str, why: str, value: Any = None) -> None:
        self.makeup.passed_over.setdefault(label, why)
        if why == harmless.CREDENTIAL:
            self.makeup.secrets += texts_in(value)
        elif type(value) in (int, bool, float):
            self.makeup.switches.setdefault(label.partition(" in ")[0], digest(value)[:8])

    def cannot_see(self, label: str, why: str) -> None:
        self.makeup.unseen.setdefault(label, why)

    def variable(self, name: str) -> None:
        value = os.environ.get(name)
        if why := harmless.why_variable_is_harmless(name):
            self.pass_over(f"${name}", why, value)
        else:
            text = (
                value and self.project.name_of(value) if (value or "").startswith(os.sep) else value
            )
            self.add(f"${name}", f"${name}", f"{digest(value)[:16]}/{digest(text)[:16]}")

    def library(self, module: object) -> None:
        name = str(module).partition(".")[0]
        if name not in self.makeup.libraries:
            self.makeup.libraries[name] = library_version(name) or ""
