"""Follows what is inside the libraries' objects that a walk has reached: code and models.

This is a second stage, with keys and state of its own, so it changes no fingerprint of the walk.
Each piece of code gets a separate walk. Its fingerprints are then the same whatever else a
library's object has come to hold.
"""

import sys
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import CodeType, FunctionType
from typing import Any

from evalckpt.dependencies import calls, classes, local_models, members, search
from evalckpt.dependencies.findings import Findings, Reference, Shared
from evalckpt.dependencies.fingerprints import CODE, Dependencies, is_ignored
from evalckpt.dependencies.project import namespace_of
from evalckpt.dependencies.uses import CALL, WRITE
from evalckpt.dependencies.walk import FAILED, Walk
from evalckpt.records.encoding import digest

_MAX_WALKS = 500
# Settings that a library keeps for the whole process: their name, their module and their global.
_GLOBAL_SETTINGS = {
    "dspy": ("dspy.settings", "dspy.dsp.utils.settings", "main_thread_config"),
    "llama_index": ("llama_index's Settings", "llama_index.core.settings", "Settings"),
}


class Contents:
    """What libraries' objects held at the start of a run. Steps reuse it, as a search is slow."""

    def __init__(self, outer: Shared) -> None:
        # A copy, so that what the code inside objects writes is not state for the first stage.
        self.shared = replace(
            outer,
            places=set(outer.places),
            containers=set(outer.containers),
            counters=set(outer.counters),
            excluded=set(outer.excluded),
            hashes={},
            reached={},
            contents=None,
        )
        self._caches: dict[int, tuple[Any, dict[str, Any]]] = {}

    def add_to(self, walks: Sequence[Findings]) -> None:
        """Add what is inside the objects that these finished walks have reached."""
        shared = self.shared
        while True:
            state_size = shared.state_size
            stages = [_Stage(self, shared, found) for found in walks]
            if shared.state_size == state_size:
                break
        changed = {name for stage in stages for name in stage.changed_names()}
        for stage in stages:
            stage.finish(changed)

    def add_to_step(self, found: Findings, shared: Shared) -> None:
        stage = _Stage(self, shared, found)
        stage.finish(set(stage.changed_names()))

    def cache_for(self, value: Any, shared: Shared) -> dict[str, Any]:
        """Return the cache for an object. It is kept only for objects that the start reached."""
        if shared.is_for_steps:
            return self._caches.get(id(value), (value, {}))[1]
        return self._caches.setdefault(id(value), (value, {}))[1]


class _Stage:
    """The second stage of one walk."""

    def __init__(self, contents: Contents, shared: Shared, outer: Findings) -> None:
        self._contents, self._shared, self._outer = contents, shared, outer
        self._own = self._new_findings(set())
        self._walks: list[Findings] = []
        self._models: dict[int, Reference] = {}
        self._holders = deque([*outer.holders, *self._global_settings()])
        self._followed: set[int] = set()
        # A function or class that is defined inside the task's code can be in a library's object
        # only because an earlier call left it there.
        constants = (one for code in outer.dependencies.codes for one in code.co_consts)
        self._nested = {one for one in constants if type(one) is CodeType}
        searched = set()
        while self._holders:
            ref = self._holders.popleft()
            if id(ref.value) not in searched and not is_ignored(ref.label, self._ignore):
                searched.add(id(ref.value))
                try:
                    self._search(ref)
                except Exception as error:
                    self._note_failure(ref, error)

    @property
    def _ignore(self) -> list[str]:
        return self._outer.dependencies.ignore

    def _new_findings(self, attributes: set[str]) -> Findings:
        return self._outer.inside(self._shared, attributes)

    def _note_failure(self, ref: Reference, error: Exception) -> None:
        why = f"{FAILED} {type(error).__name__}"
        self._own.note_unfollowed(f"the inside of {ref.label or CODE}", why, is_loud=True)

    def _global_settings(self) -> Iterator[Reference]:
        for library, (name, module, variable) in _GLOBAL_SETTINGS.items():
            value = namespace_of(sys.modules.get(module)).get(variable)
            if value is not None and library in self._outer.dependencies.libraries:
                self._own.note_opaque(name)
                yield Reference(value, name, name)

    def _search(self, holder: Reference) -> None:
        if local_models.is_known(type(holder.value)):
            self._models.setdefault(id(holder.value), holder)
        cache = self._contents.cache_for(holder.value, self._shared)
        if "found" not in cache:
            cache["found"] = search.Search(self._shared.project).run(holder.value)
        for value, name, word, is_tool in cache["found"]:
            shown = f"{holder.name}.{word}" if holder.name else word
            ref = Reference(value, f"{holder.key}~{name}", shown, holder.where, homes=holder.homes)
            if id(value) in self._followed or is_ignored(ref.label, self._ignore):
                continue
            self._followed.add(id(value))
            if local_models.is_known(type(value)):
                self._models.setdefault(id(value), ref)
                if not self._shared.project.has_class(type(value)):
                    continue
            if self._is_left_over(value):
                continue
            if len(self._walks) < _MAX_WALKS:
                self._follow(ref, is_tool)
            else:
                self._own.note_unfollowed(holder.label, "it holds too much code", is_loud=True)

    def _is_left_over(self, value: Any) -> bool:
        if type(value) is FunctionType:
            return value.__code__ in self._nested
        cls = value if issubclass(type(value), type) else type(value)
        if "<locals>" in cls.__qualname__:
            return any(code.co_name == cls.__name__ for code in self._nested)
        return False

    def _follow(self, ref: Reference, is_tool: bool) -> None:
        attributes = set(self._outer.attributes)
        while True:
            found = self._new_findings(attributes)
            self._queue(found, ref, is_tool)
            Walk(found).run(None)
            if attributes.isdisjoint(found.skipped_attributes):
                break
        self._walks.append(found)
        self._holders += found.holders

    def _queue(self, found: Findings, ref: Reference, is_tool: bool) -> None:
        value, kind, project = ref.value, type(ref.value), found.project
        if search.is_signature(value):
            classes.read_signature(found, ref)
            if not project.has_class(value):
                return
        if issubclass(kind, type) or not project.has_class(kind):
            found.read(ref, is_described=is_tool)
            return
        if found.is_excluded(ref):
            return
        # A record, or an object that the task constructs, may be the result of an earlier call.
        # Only its class counts.
        constructor = members.inherited(members.bases_of(kind), "__init__")
        is_result = getattr(constructor, "__code__", None) in self._outer.dependencies.codes or (
            (members.fields_of(kind) or members.is_data(kind))
            and not (callable(value) or search.has_library_base(kind, project))
        )
        if is_result or members.fields_of(kind):
            found.read(ref._replace(value=kind, key=f"{ref.key}.__class__"))
        if is_result:
            return
        classes.read_members(found, ref, kind)
        for base in filter(project.has_class, members.bases_of(kind)):
            for name, member in list(members.class_members(base).items()):
                # A library may call any method, even a private one such as a tool's `_run`.
                is_method = calls.is_function(member) and not name.startswith("__")
                if is_method and (method := calls.attribute(found, ref, name)):
                    found.read(method, is_described=is_tool)

    def changed_names(self) -> Iterator[str]:
        """Yield the attributes that the code sets on other objects, and the `SWITCHES` it calls."""
        walks = [self._outer, *self._walks] if self._models else []
        for code in {code for found in walks for code in found.dependencies.codes}:
            for analysis in list(self._shared.analyses.get((code, code.co_filename), {}).values()):
                _, uses, _ = analysis
                for use in uses.chains:
                    name = use.accesses[-1].name if use.accesses else None
                    is_own = use.root == "self" and len(use.accesses) == 1
                    is_switch = use.role == CALL and name in local_models.SWITCHES
                    if name and ((use.role == WRITE and not is_own) or is_switch):
                        yield name

    def finish(self, changed: set[str]) -> None:
        """Fingerprint the models, and add everything to the dependencies of the walk."""
        covered: set[int] = set()
        for ref in self._models.values():
            if id(ref.value) not in covered:
                try:
                    covered.update(map(id, self._add_model(ref, changed)))
                except Exception as error:
                    self._note_failure(ref, error)
        if any("from_pretrained" in found.attributes for found in (self._outer, *self._walks)):
            self._own.note_opaque("what it loads with from_pretrained")
        for found in (self._own, *self._walks):
            _merge(self._outer.dependencies, found.dependencies)

    def _add_model(self, ref: Reference, changed: set[str]) -> list[Any]:
        cache = self._contents.cache_for(ref.value, self._shared)
        model = local_models.Model(ref.value, changed, cache)
        for name, value, condition in model.facts():
            fact = ref.member(None, name, f".{name}")
            self._own.add(f"{fact.key} {digest(condition)}", fact.label, digest(value)[:16])
        if not model.has_read_all_weights:
            self._own.note_unfollowed(ref.label, "some of its weights cannot be read")
            self._own.note_opaque(ref.label, type(ref.value))
        return model.parts


def _merge(whole: Dependencies, inside: Dependencies) -> None:
    whole.parts |= inside.parts
    whole.labels |= inside.labels
    whole.in_memory |= inside.in_memory
    whole.codes |= inside.codes
    whole.readers |= inside.readers
    whole.caches += inside.caches
    whole.openers |= inside.openers
    whole.incidental |= inside.incidental
    whole.files += inside.files
    whole.secrets += inside.secrets
    whole.switches = inside.switches | whole.switches
    whole.libraries = inside.libraries | whole.libraries
    whole.excluded = inside.excluded | whole.excluded
    whole.unfollowed = inside.unfollowed | whole.unfollowed
    whole.loud = list(dict.fromkeys(whole.loud + inside.loud))
    whole.opaque_objects = list(dict.fromkeys(whole.opaque_objects + inside.opaque_objects))
