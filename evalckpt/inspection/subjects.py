"""Inspecting the task and the scorers of one run."""

import gc
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from evalckpt.errors import BadInput
from evalckpt.inspection.findings import Findings, Shared
from evalckpt.inspection.first.inspector import first_makeup
from evalckpt.inspection.makeup import CODE, ROOTS, Makeup, version_part
from evalckpt.inspection.project import Project
from evalckpt.inspection.walk import Walk


class Subject(NamedTuple):
    function: Callable[..., Any]
    version: object = None
    watch: Sequence[str] = ()
    ignore: Sequence[str] = ()


def as_names(keyword: str, given: Any) -> list[str]:
    """For `watch` and `ignore`."""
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
    """A task may be installed with its project, whose package then counts as the user's own."""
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
    """Syntax trees are many small objects and no garbage, so the collector only loses time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collecting()
def inspect_all(subjects: Sequence[Subject], project: Project, secrets: list[str]) -> list[Makeup]:
    """What one of them writes is state for all, so they are inspected together.

    A pass learns what is state, and which attributes are taken from objects that it cannot tell.
    Passes are made until one learns nothing new.
    """
    project.packages.update(filter(None, (_installed_package(s.function) for s in subjects)))
    # A placeholder such as "ollama" may well be a word of a prompt too.
    shared = Shared(project, [s for s in secrets if s[6:] and not s.isalpha()])
    attributes: list[set[str]] = [set() for _ in subjects]
    while True:
        state_size, found = shared.state_size, []
        for subject, its_attributes in zip(subjects, attributes, strict=True):
            found.append(findings := Findings(shared, its_attributes, list(subject.ignore)))
            findings.wants_values = subject.version is None
            Walk(findings).run(subject.function)
        if shared.state_size == state_size and all(
            f.attributes.isdisjoint(f.not_taken) for f in found
        ):
            return [_finished(s, f.makeup) for s, f in zip(subjects, found, strict=True)]


def _finished(subject: Subject, makeup: Makeup) -> Makeup:
    if subject.version is not None:  # Its credentials are to be kept out of errors all the same.
        makeup = Makeup(version_part(subject.version), ignore=makeup.ignore, secrets=makeup.secrets)
    if makeup.parts.keys().isdisjoint(ROOTS):
        makeup.parts[CODE] = "unknown"
    followed = set(makeup.labels.values())
    makeup.passed_over = {n: why for n, why in makeup.passed_over.items() if n not in followed}
    makeup.libraries = {name: version for name, version in makeup.libraries.items() if version}
    makeup.watch = list(subject.watch)
    makeup.as_first = partial(first_makeup, subject.function, subject.version)
    return makeup
