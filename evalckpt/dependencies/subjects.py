"""The entry point of inspection, which finds the dependencies of a run's task and scorers."""

import gc
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from evalckpt.dependencies.contents import Contents
from evalckpt.dependencies.findings import WRITTEN, EarlierFindings, Findings, Shared
from evalckpt.dependencies.fingerprints import (
    CODE,
    INSIDE,
    NEWLY_COUNTED,
    ROOTS,
    Dependencies,
    changed_dependencies,
    portable,
    version_part,
)
from evalckpt.dependencies.operational import Rulebook
from evalckpt.dependencies.project import Project
from evalckpt.dependencies.step_fingerprints import StepInspector
from evalckpt.dependencies.walk import Walk
from evalckpt.errors import BadInput
from evalckpt.records.encoding import digest

# The keys of the values that runs in this process have changed, by the fingerprint of the code of
# the task or scorer that depends on them.
_changed_by_runs: dict[str, set[str]] = defaultdict(set)


class Subject(NamedTuple):
    """A function to inspect, with the user's options for it."""

    function: Callable[..., Any]
    version: object = None
    watch: Sequence[str] = ()
    ignore: Sequence[str] = ()
    is_scorer: bool = False


def as_names(keyword: str, given: Any) -> list[str]:
    """Check the argument of a keyword such as `ignore`, and return it as a list of strings."""
    names = [given] if isinstance(given, str | os.PathLike) else () if given is None else given
    names = list(names) if isinstance(names, Iterable) else [names]
    if not all(isinstance(name, str | os.PathLike) and os.fspath(name) for name in names):
        raise BadInput(f"{keyword} must be a list of names or paths, not {given!r:.60}.")
    return [os.fsdecode(name) for name in names]


def as_watched(given: Any) -> list[str]:
    paths = as_names("watch", given)
    for path in paths:
        if not os.path.exists(os.path.expanduser(path)):
            raise BadInput(f"There is no file or folder {path} to watch. It must be on a disk.")
    return [os.path.abspath(os.path.expanduser(path)) for path in paths]


def _installed_package(function: Any) -> str | None:
    """Return the package that defines a function, unless it is evalckpt or the standard library.

    A task may be installed with its project. That package then counts as the user's own code.
    """
    while isinstance(function, partial | MethodType):
        function = function.func if isinstance(function, partial) else function.__func__
    while type(function) is FunctionType and "__wrapped__" in vars(function):
        function = vars(function)["__wrapped__"]
    is_function = type(function) is FunctionType
    module = str((function if is_function else type(function)).__module__)
    top = module.partition(".")[0]
    if top == "evalckpt" or top in sys.stdlib_module_names:
        return None
    return top if is_function else module


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Pause the garbage collector, which would waste time on the many nodes of syntax trees."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Inspection:
    """Inspects all the functions of one run together.

    A value that any of the functions writes is state, and is a dependency of none of them.
    """

    def __init__(self, subjects: Sequence[Subject], project: Project, secrets: list[str]) -> None:
        project.packages.update(filter(None, (_installed_package(s.function) for s in subjects)))
        self._subjects = subjects
        # A dummy key such as "ollama" may also be a word in a prompt, so it is not hidden.
        self.shared = Shared(project, [s for s in secrets if s[6:] and not s.isalpha()])
        self._attributes: list[set[str]] = [set() for _ in subjects]
        self._rulebooks = {is_scorer: Rulebook(is_scorer) for is_scorer in (False, True)}
        self.all_dependencies = list(map(_finalise, subjects, self._walk()))
        self._at_start = [dict(dependencies.parts) for dependencies in self.all_dependencies]
        for number, dependencies in enumerate(self.all_dependencies):
            dependencies.earlier_parts = partial(self._earlier_parts, number)
        if any(rulebook.differs for rulebook in self._rulebooks.values()):
            self._note_newly_counted()

    def _note_newly_counted(self) -> None:
        """Add the `NEWLY_COUNTED` key, which tells whether work saved in format 2 still holds."""
        walks = zip(self._subjects, self.all_dependencies, self._earlier_walk(), strict=True)
        for subject, now, before in walks:
            added = [
                part
                for key, part in portable(now.parts).items()
                if key not in before.parts and not key.startswith(INSIDE)
            ]
            counted = sorted([*added, *self._rulebooks[subject.is_scorer].counted])
            if now.codes and counted:
                now.parts[NEWLY_COUNTED + digest(counted)[:16]] = "1"
                now.switches = before.switches | now.switches

    @_without_collecting()
    def _walk(self) -> list[Dependencies]:
        found = self._walk_until_settled(Findings)
        pairs = zip(self._subjects, found, strict=True)
        contents = Contents(self.shared)
        contents.add_to([findings for subject, findings in pairs if subject.version is None])
        self.shared.contents = contents
        return [findings.dependencies for findings in found]

    def _earlier_parts(self, number: int) -> dict[str, str]:
        return self._earlier_walk()[number].parts

    def _earlier_walk(self) -> list[Dependencies]:
        earlier = self.aside()
        earlier.shared.excluded = self.shared.excluded  # Steps' earlier fingerprints need these.
        earlier._attributes = [set() for _ in self._subjects]
        earlier._rulebooks = dict.fromkeys(self._rulebooks, Rulebook(is_earlier=True))
        return [found.dependencies for found in earlier._walk_until_settled(EarlierFindings)]

    def _walk_until_settled(self, kind: type[Findings]) -> list[Findings]:
        """Walk all the functions again and again, until a pass learns nothing new.

        A pass learns what is state, and which attributes are read from objects that it could not
        identify.
        """
        while True:
            state_size, found = self.shared.state_size, []
            for subject, attributes in zip(self._subjects, self._attributes, strict=True):
                found.append(findings := kind(self.shared, attributes, list(subject.ignore)))
                findings.hashes_large_values = subject.version is None
                with self._rulebooks[subject.is_scorer].applied():
                    Walk(findings).run(subject.function)
            is_settled = all(f.attributes.isdisjoint(f.skipped_attributes) for f in found)
            if is_settled and self.shared.state_size == state_size:
                return found

    def step_inspector(self, number: int) -> StepInspector | None:
        """Return an inspector for one subject's steps, or None if the subject has a version."""
        subject = self._subjects[number]
        if subject.version is not None:
            return None
        return StepInspector(lambda: self.shared, list(subject.ignore), subject.is_scorer)

    def aside(self) -> "Inspection":
        """Return a copy that can walk during the run, while steps are using this inspection."""
        duplicate = copy(self)
        duplicate.shared = Shared(self.shared.project, self.shared.keys)
        duplicate._attributes = [set(names) for names in self._attributes]
        return duplicate

    def learn_state(self) -> None:
        """Mark every value that the run has changed as state, even if no write was seen in code.

        A notebook's next run would otherwise take the change for an edit.
        """
        if any(subject.version is None for subject in self._subjects):
            for before, dependencies in zip(self._at_start, self._walk(), strict=True):
                changed = set(changed_dependencies(before, dependencies.parts)) - set(ROOTS)
                if in_memory := changed & dependencies.in_memory:
                    _changed_by_runs[before.get(CODE, "")] |= in_memory


def _finalise(subject: Subject, dependencies: Dependencies) -> Dependencies:
    if subject.version is not None:  # Credentials must still be kept out of error messages.
        dependencies = Dependencies(
            version_part(subject.version), ignore=dependencies.ignore, secrets=dependencies.secrets
        )
    if dependencies.parts.keys().isdisjoint(ROOTS):
        dependencies.parts[CODE] = "unknown"
    for key in (
        _changed_by_runs.get(dependencies.parts.get(CODE, "none"), set())
        & dependencies.parts.keys()
    ):
        del dependencies.parts[key]
        dependencies.excluded[dependencies.labels.pop(key)] = WRITTEN
    followed = set(dependencies.labels.values())
    dependencies.excluded = {
        n: why for n, why in dependencies.excluded.items() if n not in followed
    }
    dependencies.libraries = {
        name: version for name, version in dependencies.libraries.items() if version
    }
    dependencies.watch = list(subject.watch)
    dependencies.function = subject.function
    return dependencies


def written_and_read(writers: Sequence[Any], readers: Sequence[Any]) -> list[str]:
    """Return the labels of the values, such as globals, that `writers` set and `readers` read."""
    subjects = list(map(Subject, readers))
    alone = Inspection(subjects, Project(), [])
    both = Inspection([*subjects, *(Subject(one, 0) for one in writers)], Project(), [])
    # A reader may be defined inside a writer, so leave out what the readers themselves write.
    own = alone.shared.containers | {holder for holder, _ in alone.shared.places}
    if both.shared.containers <= own and both.shared.places <= alone.shared.places:
        return []
    pairs = zip(alone.all_dependencies, both.all_dependencies, strict=False)
    return [label for a, b in pairs for key, label in a.labels.items() if key not in b.parts]
