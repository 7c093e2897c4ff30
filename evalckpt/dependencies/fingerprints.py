"""The dependencies that inspection finds for a task or a scorer, and how to compare them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from evalckpt.records.encoding import digest

# Every task or scorer has one of these keys: it is code, a `Declared`, or has a version.
CODE, SETTINGS, VERSION = ROOTS = "code", "settings", "version"
# The key of a number that rises with each change which only a check against the record has found.
OBSERVED = "observed"
INSIDE = "+"  # begins the key of a dependency that was found inside a library's object
# Begins a key that ends in a hash of the values which count now, but were left out in format 2.
# Only keys that both sides have are compared, so a different hash is never reported as a change.
NEWLY_COUNTED = "#counted "
# A client of these libraries sends what it is given, and holds no model or prompt.
HTTP_LIBRARIES = frozenset({"aiohttp", "httpx", "httpx2", "requests", "urllib3"})


class Declared(ABC):
    """A task or scorer of evalckpt's own, such as `Chat`, that lists its settings itself.

    Its code is not inspected, so upgrading evalckpt does not count as a change.
    """

    _uses_batches = False  # whether it spends its time waiting for a provider
    _has_prompts = False  # whether it fills prompts, and so may read an example's images
    _scale: tuple[float, float] | None = None  # a scorer's lowest and highest score, if not yes/no
    _baseline_label = ""  # the run whose outputs a scorer compares with
    _baseline_hash: str | None = None  # for a judge, the hash of those outputs, or ""

    @staticmethod
    def has_prompts(value: Any) -> bool:
        return issubclass(type(value), Declared) and value._has_prompts

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Return the settings that results depend on. Credentials are left out of their hash."""

    def _for_start(
        self, path: Any, inputs: list[str] | None, storage_options: Any, will_call: bool
    ) -> Any:
        """Return the scorer to use for one start of the run at `path`."""
        return self

    def _check_dataset(self, examples: Iterable[Any]) -> None:  # noqa: B027
        """Raise `BadInput` if this scorer could use none of the examples with these ids."""

    def _check(self, example: Any) -> str:
        """Say why this callable cannot use an example, or raise `BadInput` to refuse the run."""
        return ""

    def _fields_among(self, known: list[str] | None) -> list[str]:
        """Return the fields that it reads from an example, given the `known` fields, if any."""
        return []

    def _files_for(self, example: Any) -> list[str]:
        """Return the absolute paths of the files that it would read for an example."""
        return []

    def _prompt_differs_from_format2(self, example: Any) -> bool:
        """Whether the releases that wrote formats 1 and 2 gave this example another prompt."""
        return False

    def _functions(self) -> dict[str, Any]:
        """Return the user's functions that it calls, by name."""
        return {}


class Cache(NamedTuple):
    """A function that keeps its results in memory."""

    function: Any
    is_empty: bool
    clear: Callable[[], None] | None  # None for a cache of the user's own making


@dataclass
class Dependencies:
    """The functions, values and files that one task or scorer depends on.

    A dependency's key is a hash of the path by which the code reaches it. Its label is the name
    that messages show.
    """

    parts: dict[str, str] = field(default_factory=dict)  # key: fingerprint
    labels: dict[str, str] = field(default_factory=dict)  # key: label
    switches: dict[str, str] = field(default_factory=dict)  # label: hash; a change is only noted
    libraries: dict[str, str] = field(default_factory=dict)  # name: version
    files: list[str] = field(default_factory=list)  # files that the code is seen to read
    watch: list[str] = field(default_factory=list)
    ignore: list[str] = field(default_factory=list)
    excluded: dict[str, str] = field(default_factory=dict)  # label: why
    unfollowed: dict[str, str] = field(default_factory=dict)  # label: why
    in_memory: set[str] = field(default_factory=set)  # keys of values that a run can change
    loud: list[str] = field(default_factory=list)  # what could not be seen, to report at start
    secrets: list[str] = field(default_factory=list)
    codes: set[CodeType] = field(default_factory=set)  # all the code that was reached
    readers: set[CodeType] = field(default_factory=set)  # code that may cache a file's content
    openers: set[CodeType] = field(default_factory=set)  # code that opens one of `files` by name
    caches: list[Cache] = field(default_factory=list)
    incidental: set[str] = field(default_factory=set)  # labels of values that may not matter
    opaque_objects: list[str] = field(default_factory=list)  # libraries' objects that it uses
    declared: list[Declared] = field(default_factory=list)  # each `Chat`, `Match` etc. it uses
    function: Any = None  # the task or scorer; None for a user's own loop
    # Returns the parts as the release that wrote format 2 found them. It walks the code again.
    earlier_parts: Callable[[], dict[str, str]] = dict

    @property
    def is_opaque(self) -> bool:
        """Whether the code reaches something that cannot be seen into."""
        return bool(self.unfollowed or self.libraries.keys() - HTTP_LIBRARIES)

    @property
    def follows_files(self) -> bool:
        may_read = bool(self.codes) or any(map(Declared.has_prompts, self.declared))
        return VERSION not in self.parts and (SETTINGS not in self.parts or may_read)


def version_part(version: object) -> dict[str, str]:
    return {VERSION: digest(version, "version")}


def matches(a: str, b: str) -> bool:
    """Whether two fingerprints share a hash. A fingerprint may have several, joined by "/"."""
    return any(x and x == y for x, y in zip(a.split("/"), b.split("/"), strict=False))


def portable(parts: Mapping[str, str]) -> dict[str, str]:
    """Reduce each fingerprint to its hash that is the same on every Python, if it has one."""
    return {key: part.split("/")[0] or part for key, part in parts.items()}


def changed_dependencies(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """Return the keys of the dependencies that differ.

    A dependency that only one side has is not a change. An edit that adds a dependency also changes
    the code that uses it. If that code is unchanged, the dependency was only ignored, not yet
    imported, or taken for state.
    """
    changed = [key for key, value in new.items() if key in old and not matches(old[key], value)]
    return changed + [root for root in ROOTS if root in new and root not in old]


def changed_parts(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """Compare two stored tasks or scorers. `OBSERVED` on only one side is a change too."""
    is_on_one_side = (OBSERVED in old) != (OBSERVED in new)
    return changed_dependencies(old, new) + [OBSERVED] * is_on_one_side


def is_ignored(label: str, ignore: Collection[str]) -> bool:
    """Whether `ignore` covers the dependency with this label.

    `ignore` has names as messages print them. A name also covers an object's members and a
    folder's files.
    """
    short = label.removeprefix("code of ").removeprefix("argument ")
    bare = short.partition(" in ")[0]
    return any(
        name in (label, short, bare, label.partition(" in ")[0])
        or bare.startswith((f"{name}.", f"{name}[", f"{name.rstrip('/')}/"))
        for name in ignore
    )
