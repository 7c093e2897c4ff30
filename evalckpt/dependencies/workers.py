"""Checks that an executor's worker has the code and values that the driver has inspected.

A task is usually sent as a name, which the worker looks up in its own copy of the project. That
copy may be older than the driver's, or lack what the driver has set since importing it. So both
sides walk the task's live objects, and the worker compares the fingerprints. A difference does not
count if the value came with the task, or if the worker has set the value itself.
"""

import ast
import enum
import importlib
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from evalckpt.dependencies.contents import Contents
from evalckpt.dependencies.findings import SCALARS, Findings, Reference, Shared
from evalckpt.dependencies.fingerprints import CODE, Dependencies, matches
from evalckpt.dependencies.members import ABSENT, MAPPINGS, SEQUENCES, own_attributes
from evalckpt.dependencies.origins import MEMBER
from evalckpt.dependencies.project import Project, namespace_of
from evalckpt.dependencies.source import parse, sources_of
from evalckpt.dependencies.subjects import Inspection, Subject
from evalckpt.dependencies.walk import Walk
from evalckpt.records.secrets import environment_secrets

_IMPORT = "import "  # begins the key of source that was read for an import inside a function
_SETTERS = frozenset({"update", "setdefault", "append", "extend", "add"})
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_MOST_EARLIER = 50


class Part(NamedTuple):
    """One dependency of the task, as the driver has it."""

    label: str
    fingerprint: str
    earlier: tuple[str, ...]  # what the driver had at its earlier starts
    is_volatile: bool  # whether the driver's walk also lists its label as excluded
    is_initialised: bool  # whether the pool's initializer sets it
    is_default: bool  # whether the driver has left it unset, and a worker may be meant to set it


class Expected(NamedTuple):
    """What the driver tells a worker of the task."""

    parts: dict[str, Part]  # by key
    folder: str
    modules: dict[str, str]  # the project's loaded modules, each with the relative path to `folder`
    packages: set[str]
    imports: set[str]  # the loaded modules that the task imports inside its functions


class _Findings(Findings):
    """Also keeps each dependency's whole key, and the reference to its value."""

    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self.parts: dict[str, tuple[str, str]] = {}  # key: label and fingerprint
        self.refs: dict[str, Reference] = {}
        self.inner: list[Any] = []  # of the walks inside libraries' objects

    def inside(self, shared: Shared, attributes: set[str]) -> Findings:
        self.inner.append(found := super().inside(shared, attributes))
        return found

    def add(self, key: str, label: str, fingerprint: str, *args: Any, **keywords: Any) -> None:
        super().add(key, label, fingerprint, *args, **keywords)
        # A key that ends in "=" says which references share an object, which pickling may change.
        if key and not key.endswith("=") and not (self.is_inside and key == CODE):
            self.parts.setdefault(key, (label, fingerprint))

    def read(self, ref: Reference, *args: Any, **keywords: Any) -> None:
        self.refs.setdefault(ref.key, ref)
        super().read(ref, *args, **keywords)


def _walk(task: Any, project: Project, ignore: list[str], others: Iterable[Any] = ()) -> _Findings:
    """Walk the task. What one of the `others` writes is left out, like what the task writes."""
    subjects = [Subject(task, ignore=ignore), *(Subject(other, 0) for other in others)]
    shared = Inspection(subjects, project, environment_secrets()).shared
    attributes: set[str] = set()
    while True:
        Walk(found := _Findings(shared, attributes, ignore)).run(task)
        if attributes.isdisjoint(found.skipped_attributes):
            break
    Contents(shared).add_to([found])
    parts: dict[str, tuple[str, str]] = {}
    refs: dict[str, Reference] = {}
    for walked in (*found.inner, found):  # A later pass knows more of what is state.
        parts |= walked.parts
        refs |= walked.refs
    found.parts, found.refs = parts, refs
    return found


def _module_of(key: str) -> str:
    return key.removeprefix(_IMPORT).rpartition(".")[0]


@lru_cache(64)
def _literals(text: str) -> dict[Any, list[Any]]:
    """Return the literals that importing a module assigns, by name."""
    found: dict[Any, list[Any]] = defaultdict(list)
    for name, expression in _first_values(parse(text)):
        with suppress(ValueError, TypeError):
            found[name] += [ast.literal_eval(expression)]
    return found


def _first_values(node: ast.AST) -> Iterator[tuple[Any, ast.expr]]:
    """Yield the variables, entries and attributes that an import sets, each with its expression."""
    if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            values = getattr(node.value, "elts", []) if hasattr(target, "elts") else [node.value]
            for one, value in zip(getattr(target, "elts", [target]), values, strict=False):
                yield getattr(one, "id", None) or getattr(one, "attr", None), value
    elif isinstance(node, ast.Dict):
        yield from zip((getattr(key, "value", None) for key in node.keys), node.values, strict=True)
    elif isinstance(node, ast.keyword):
        yield node.arg, node.value
    is_main_part = isinstance(node, ast.If) and "__main__" in ast.dump(node.test)
    is_run_later = isinstance(node, _FUNCTIONS) and getattr(node, "name", "") != "__init__"
    for child in () if is_main_part or is_run_later else ast.iter_child_nodes(node):
        yield from _first_values(child)


def _is_as_written(ref: Reference) -> bool:
    """Whether a value is still the literal that its module's source gives it."""
    kind = type(ref.value)
    if kind not in SCALARS and (kind not in (dict, list) or ref.value):
        return False
    texts = (text for namespace in ref.homes for text in sources_of(namespace))
    return any(ref.value in _literals(text).get(ref.word, ()) for text in texts)


def _targets(node: ast.AST) -> Iterator[Any]:
    """Yield the names by which a statement or expression sets something outside its function."""
    if isinstance(node, ast.Global):
        yield from node.names
    elif isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
        if isinstance(node, ast.Subscript):
            yield getattr(node.slice, "value", None)
            yield getattr(node.value, "id", None) or getattr(node.value, "attr", None)
        elif getattr(node.value, "id", None) != "self":
            yield node.attr
    elif isinstance(node, ast.Attribute) and node.attr in _SETTERS:
        yield getattr(node.value, "id", None) or getattr(node.value, "attr", None)
    elif isinstance(node, ast.Call) and getattr(node.func, "id", None) == "setattr":
        yield from (getattr(argument, "value", None) for argument in node.args[1:2])


@lru_cache(64)
def _set_by_functions(text: str) -> frozenset[Any]:
    functions = (node for node in ast.walk(parse(text)) if isinstance(node, _FUNCTIONS))
    return frozenset(name for f in functions for node in ast.walk(f) for name in _targets(node))


def _is_default(key: str, ref: Reference | None) -> bool:
    """Whether the driver has left a value unset, although some function can set it."""
    if ref is None:
        return key.startswith("$") and key[1:] not in os.environ
    namespaces = [*ref.homes, namespace_of(sys.modules.get("__main__"))]
    names = re.findall(r"\w+", ref.name)
    texts = (text for namespace in namespaces for text in sources_of(namespace))
    has_setter = any(not _set_by_functions(text).isdisjoint(names) for text in texts)
    return has_setter and (ref.value is ABSENT or _is_as_written(ref))


def _project_modules(project: Project) -> dict[str, str]:
    found = {}
    for name, module in list(sys.modules.items()):
        path = namespace_of(module).get("__file__")
        if type(path) is str and "__" not in name and project.has_module(name, path):
            with suppress(ValueError):  # It is on another drive.
                found[name] = os.path.relpath(project.folder, os.path.dirname(path))
    return dict(sorted(found.items(), key=lambda item: len(item[1])))


_sent_before: dict[str, dict[str, None]] = defaultdict(dict)  # in a driver: fingerprints, by label


def expect(task: Any, inspected: Dependencies, initializer: Any) -> Expected:
    """Describe a task for its workers. `inspected` is what the run depends on for that task."""
    ignore, project = inspected.ignore, Project()
    found = _walk(task, project, ignore)
    kept = _walk(task, project, ignore, [initializer]).parts if initializer else found.parts
    counted, parts = set(inspected.labels.values()), {}
    for key, (label, fingerprint) in found.parts.items():
        if label in counted:
            before, ref = _sent_before[label], found.refs.get(key)
            earlier = tuple(other for other in before if other != fingerprint)[-_MOST_EARLIER:]
            is_volatile = label in found.dependencies.excluded
            is_initialised = kept.get(key) != (label, fingerprint)
            parts[key] = Part(
                label, fingerprint, earlier, is_volatile, is_initialised, _is_default(key, ref)
            )
    for part in parts.values():
        _sent_before[part.label][part.fingerprint] = None
    imports = {_module_of(key) for key in found.parts if key.startswith(_IMPORT)}
    modules = _project_modules(project)
    return Expected(parts, project.folder, modules, project.packages, imports & modules.keys())


# The rest runs in the workers.

_agreed: dict[str, list[str]] = defaultdict(list)  # the fingerprints that matched here, by label
# By label: the id of the outermost object that held the value when it last matched.
_roots: dict[str, int] = {}
# By the key of an import inside a function: the hash of its source, and the module's `_spec_of`.
_imported: dict[str, tuple[str, Any]] = {}


def _spec_of(key: str) -> Any:
    """Return the module's spec, which a reload replaces, or None if the module is not loaded."""
    return namespace_of(sys.modules.get(_module_of(key))).get("__spec__")


def note_imports() -> None:
    """Remember the modules that a call has just imported, since their files may change later."""
    for key, (content, spec) in list(_imported.items()):
        if spec is None:
            _imported[key] = content, _spec_of(key)


def _is_old_import(key: str, part: Part, fingerprint: str) -> bool:
    """Whether the source differs from the driver's, or from what it was when it was loaded here."""
    content, spec = fingerprint.partition("/")[0], _spec_of(key)
    loaded_content, earlier_spec = _imported.get(key, (content, None))
    if spec is None or spec is not earlier_spec:
        loaded_content = content
        _imported[key] = content, spec
    return loaded_content != part.fingerprint.partition("/")[0]


def _project_here(expected: Expected) -> Project:
    """Return the driver's project at the place where this worker has it, installed or not."""
    project = Project()
    project.folder = expected.folder
    project.packages.update(expected.packages, expected.modules)
    for name, to_folder in expected.modules.items():
        if type(path := namespace_of(sys.modules.get(name)).get("__file__")) is str:
            project.folder = os.path.abspath(os.path.join(os.path.dirname(path), to_folder))
            break
    return project


def _is_copy(value: Any) -> bool:
    """Whether an unpickled object was made from the pickle, and not looked up by its name."""
    if not issubclass(type(value), type):
        return not issubclass(type(value), FunctionType | ModuleType | enum.Enum)
    found: Any = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is not value


def _came_with_the_task(key: str, refs: Mapping[str, Reference], copies: Mapping[int, Any]) -> bool:
    if key.endswith("()") and (ref := refs.get(key[:-2])):  # the special methods of its class
        return id(ref.value if issubclass(type(ref.value), type) else type(ref.value)) in copies
    if (ref := refs.get(key)) is None:
        return False
    if ref.kind != MEMBER:  # A function that was pickled whole brings its globals and its closure.
        return id(ref.homes[0]) in copies
    if not ref.holders or ref.holders[-1] not in copies:
        return False
    holder = copies[ref.holders[-1]]
    is_whole = issubclass(type(holder), (type, *MAPPINGS, *SEQUENCES)) or id(type(holder)) in copies
    return is_whole or ref.word in own_attributes(holder)


def _root_of(ref: Reference) -> int:
    return ref.holders[0] if ref.holders else id(ref.value)


def _is_set_by_this_worker(part: Part, fingerprint: str, ref: Reference | None) -> bool:
    agreed = _agreed[part.label]
    if any(matches(fingerprint, other) for other in (*part.earlier, *agreed)):
        return False  # The worker still has a value that a driver had at an earlier start.
    # An object that has matched, and that no reload has replaced, was changed by earlier calls.
    is_same_object = ref is not None and _roots.get(part.label) == _root_of(ref)
    if part.is_initialised or (is_same_object and agreed[-1:] == [part.fingerprint]):
        return True
    return part.is_default and not (ref and _is_as_written(ref))


def differences(
    expected: Expected, task: Any, ignore: list[str], unpickled: list[Any]
) -> list[str]:
    """Return the labels of what differs here. `unpickled` has the objects in the task's pickle."""
    for name in sorted(expected.imports):  # Only a loaded module's values can be compared.
        with suppress(Exception):  # If a call needs the module, it will raise the same error.
            importlib.import_module(name)
    copies = {id(one): one for one in unpickled if _is_copy(one)}
    found, labels = _walk(task, _project_here(expected), ignore), []
    for key, part in expected.parts.items():
        if key not in found.parts:  # It is state here, or is reached only through a difference.
            continue
        (label, fingerprint), ref = found.parts[key], found.refs.get(key)
        is_code = label == CODE or label.startswith("code of ")
        if key.startswith(_IMPORT):
            is_loaded_by_driver = _module_of(key) in expected.imports
            differs = not is_loaded_by_driver and _is_old_import(key, part, fingerprint)
        elif matches(fingerprint, part.fingerprint):
            differs, agreed = False, _agreed[part.label]
            agreed[:] = [*agreed[-_MOST_EARLIER:], part.fingerprint]
            _roots[part.label] = _root_of(ref) if ref else 0
        elif is_code:
            differs = not part.is_initialised
        else:
            differs = not (
                _came_with_the_task(key, found.refs, copies)
                or part.is_volatile != (label in found.dependencies.excluded)
                or _is_set_by_this_worker(part, fingerprint, ref)
            )
        if differs:
            labels.append("the task's code" if part.label == CODE else part.label)
    return sorted(set(labels))
