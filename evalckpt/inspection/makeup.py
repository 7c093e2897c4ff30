"""What inspection finds, and how two findings are compared."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from evalckpt.records.encoding import digest

# Every makeup has one of these parts, which says what kind of thing it stands for.
CODE, SETTINGS, VERSION = ROOTS = "code", "settings", "version"


class Declared(ABC):
    """A callable of ours that says what it depends on, so that an upgrade is no change."""

    _uses_batches = False  # whether it spends its time waiting for a provider

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Credentials among them are left out of the hash, as in any config."""

    def _check(self, example: Any) -> None:  # noqa: B027
        """Raise `BadInput` for an example that it could never work with."""

    def _fields_among(self, known: list[str] | None) -> list[str]:
        """The fields of an example that it names."""
        return []

    def _functions(self) -> dict[str, Any]:
        """Users' code that it calls, by name."""
        return {}


@dataclass
class Makeup:
    """A part's key stands for the way by which it is reached, and its label is for people."""

    parts: dict[str, str] = field(default_factory=dict)  # key: fingerprint
    labels: dict[str, str] = field(default_factory=dict)  # key: label
    switches: dict[str, str] = field(default_factory=dict)  # label: hash, of what only gets a note
    libraries: dict[str, str] = field(default_factory=dict)  # name: version
    files: list[str] = field(default_factory=list)  # that the code can be seen to read
    watch: list[str] = field(default_factory=list)
    ignore: list[str] = field(default_factory=list)
    passed_over: dict[str, str] = field(default_factory=dict)  # label: why
    unseen: dict[str, str] = field(default_factory=dict)  # label: why
    in_memory: set[str] = field(default_factory=set)  # the keys of values, which a run can change
    loud: list[str] = field(default_factory=list)  # gaps to tell of at each start
    secrets: list[str] = field(default_factory=list)
    codes: set[CodeType] = field(default_factory=set)  # all the code that was reached
    readers: set[CodeType] = field(default_factory=set)  # code that may keep what it has read
    function: Any = None  # the task or scorer; None for a user's own loop

    @property
    def follows_files(self) -> bool:
        return VERSION not in self.parts and (SETTINGS not in self.parts or bool(self.codes))


def version_part(version: object) -> dict[str, str]:
    return {VERSION: digest(version, "version")}


def matches(a: str, b: str) -> bool:
    """A fingerprint may have several spellings, joined by "/". One in common is enough."""
    return any(x and x == y for x, y in zip(a.split("/"), b.split("/"), strict=False))


def portable(parts: Mapping[str, str]) -> dict[str, str]:
    """Each part in the spelling that is the same on every Python, where it has one."""
    return {key: part.split("/")[0] or part for key, part in parts.items()}


def changed_parts(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """The keys of those that differ.

    A part that only one side has is no change. An edit that brings a part in also changes the
    part that leads to it, so otherwise it was only ignored, not yet loaded or taken for state.
    """
    changed = [key for key, value in new.items() if key in old and not matches(old[key], value)]
    return changed + [root for root in ROOTS if root in new and root not in old]


def is_ignored(label: str, ignore: Collection[str]) -> bool:
    """`ignore` has names as messages print them. A name covers its members, or a folder's files."""
    short = label.removeprefix("code of ").removeprefix("argument ")
    bare = short.partition(" in ")[0]
    return any(
        name in (label, short, bare, label.partition(" in ")[0])
        or bare.startswith((f"{name}.", f"{name}[", f"{name.rstrip('/')}/"))
        for name in ignore
    )
