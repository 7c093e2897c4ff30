"""Searches a library's object for the project's code and for models, without running any code.

What is found is named after itself, and not after its place in the object. A library's internals
differ between versions and processes, and grow as it works.
"""

import re
import sys
import typing
from collections import defaultdict, deque
from collections.abc import Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from evalckpt.dependencies import local_models, members, operational
from evalckpt.dependencies.fingerprints import HTTP_LIBRARIES
from evalckpt.dependencies.project import Project, namespace_of

_MAX_VALUES = 100_000
_MAX_ITEMS = 1000  # A larger container holds data, such as a vocabulary.
_MAX_NAMESAKES = 50
_SKIPPED_PACKAGES = HTTP_LIBRARIES | {
    *"httpcore httpcore2 botocore evalckpt opentelemetry logfire langsmith langfuse".split(),
    *"distributed tqdm rich IPython ipykernel _pytest".split(),
}
# An attribute with such a name holds what earlier calls have left.
_ACCUMULATED = re.compile(r"(^|_)(history|caches?|cached|traces?|checkpointer|usage)($|_)")
_RANDOM_KEY = re.compile(r"[0-9a-f]{8}")
_SEQUENCES = (list, tuple, deque)


class Found(NamedTuple):
    """A function, class or object of the project, or a model, inside a library's object."""

    value: Any
    name: str  # the same at each start
    word: str  # for messages
    is_tool: bool  # whether its docstring and annotations seem to reach a model


class _Place(NamedTuple):
    value: Any
    word: str = ""  # the last attribute on the way
    is_in_tool: bool = False
    is_in_set: bool = False
    is_in_module: bool = False  # whether it is a submodule, which the outer module's weights cover


def is_searched(kind: type) -> bool:
    """Whether a class comes from a library whose objects may hold the project's code or a model."""
    package = local_models.class_names(kind)[0][0]
    return package not in sys.stdlib_module_names and package not in _SKIPPED_PACKAGES


def has_library_base(kind: type, project: Project) -> bool:
    bases = (base for base in members.bases_of(kind) if not project.has_class(base))
    return members.is_framework_class(kind, project) and any(map(is_searched, bases))


def is_signature(value: Any) -> bool:
    """Whether the value is a DSPy signature. DSPy copies the project's into its own classes."""
    is_class = issubclass(type(value), type)
    return is_class and ("dspy", "Signature") in local_models.class_names(value)[1:]


class Search:
    """One search, breadth first."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._found: list[_Place] = []
        self._texts: list[str] = []

    def run(self, holder: Any) -> list[Found]:
        queue, in_sets = deque(self._inside(_Place(holder))), deque[_Place]()
        seen = {id(holder): holder}  # Keeping a value stops its id being reused.
        room = _MAX_VALUES
        while queue or in_sets:
            # Sets come last, so that their order cannot affect the order of anything else.
            place = (queue or in_sets).popleft()
            if type(place.value) is str:
                self._texts.append(place.value[:2000])
            elif id(place.value) not in seen:
                seen[id(place.value)] = place.value
                for inner in self._visit(place):
                    if (room := room - 1) < 0:
                        break
                    (in_sets if inner.is_in_set else queue).append(inner)
        return list(self._named())

    def _visit(self, place: _Place) -> Iterator[_Place]:
        value, kind, project = place.value, type(place.value), self._project
        if value is None or kind in (int, float, bool) or members.is_exception(value):
            return
        if kind is FunctionType:
            is_found = project.has_namespace(value.__globals__)
            is_entered = not is_found
        elif kind is MethodType:
            function = value.__func__
            is_found = type(function) is FunctionType and project.has_namespace(
                function.__globals__
            )
            is_entered = not is_found
        elif issubclass(kind, type):
            is_found = project.has_class(value) or is_signature(value)
            is_entered = not project.has_class(value)
        elif any(map(operational.is_limiter_or_logger, (place.word, kind.__name__))):
            return
        elif project.has_class(kind):
            is_found, is_entered = True, has_library_base(kind, project)
        else:
            is_part = place.is_in_module and _is_torch_module(kind)
            is_found, is_entered = local_models.is_model(kind) and not is_part, True
        if is_found:
            self._found.append(place)
        if is_entered:
            yield from self._inside(place)

    def _inside(self, place: _Place) -> Iterator[_Place]:
        value, kind = place.value, type(place.value)
        if base := next((b for b in (*_SEQUENCES, set, frozenset) if issubclass(kind, b)), None):
            place = place._replace(is_in_set=place.is_in_set or base not in _SEQUENCES)
            items = list(base.__iter__(value)) if base.__len__(value) <= _MAX_ITEMS else []
            yield from (place._replace(value=item) for item in items)
        elif issubclass(kind, members.MAPPINGS):
            yield from (place._replace(value=item) for item in _values_of(value))
        else:
            is_in_tool = place.is_in_tool or "tool" in kind.__name__.lower()
            is_in_module = _is_torch_module(kind)
            for name, member in _members_of(value).items():
                is_empty = issubclass(type(member), dict) and not dict.__len__(member)
                if not (is_empty or _ACCUMULATED.search(name)):
                    is_part = is_in_module and name == "_modules"
                    yield _Place(member, name, is_in_tool, place.is_in_set, is_part)

    def _named(self) -> Iterator[Found]:
        groups: dict[str, list[_Place]] = defaultdict(list)
        for place in self._found:
            groups[_name_of(place.value)].append(place)
        texts = " ".join(" ".join(self._texts).split())
        for name, group in sorted(groups.items()):
            if len(group) > 1:  # Values with one name are told apart by order, which a set lacks.
                group = [place for place in group if not place.is_in_set]
            group.sort(key=lambda place: _line_of(place.value))
            for number, (value, word, is_in_tool, *_) in enumerate(group[:_MAX_NAMESAKES]):
                function = value.__func__ if type(value) is MethodType else value
                text = function.__doc__ if type(function) is FunctionType else None
                summary = " ".join(str(text or "").strip().partition("\n")[0].split())
                is_tool = is_in_tool or bool(summary and summary in texts)
                is_named = not local_models.is_model(type(value)) and not is_signature(value)
                word = name.rpartition(".")[2].removesuffix("()") if is_named else word.strip("_")
                yield Found(value, f"{name} {number}/{len(group)}", word, is_tool)


def _is_torch_module(kind: type) -> bool:
    return members.is_from(kind, "torch.nn", "Module")


def _values_of(mapping: Any) -> list[Any]:
    """Return a mapping's values in an order that is the same in each process.

    The keys may have been added in the order of a set, or may be random ids. Under "trace", DSPy
    keeps its earlier calls.
    """
    if len(items := members.items_of(mapping)) > _MAX_ITEMS:
        return []
    pairs = [pair for pair in list(items) if type(pair[0]) is not str or pair[0] != "trace"]
    if all(type(key) is str and not _RANDOM_KEY.search(key) for key, _ in pairs):
        pairs.sort(key=lambda pair: pair[0])
    return [value for _, value in pairs]


def _members_of(value: Any) -> dict[str, Any]:
    kind = type(value)
    if kind is FunctionType:
        defaults = {"defaults": [value.__defaults__, value.__kwdefaults__]}
        return {**members.closure_of(value), **vars(value), **defaults}
    if kind is MethodType:
        return {"function": value.__func__, "self": value.__self__}
    if issubclass(kind, partial):
        return {"function": value.func, "arguments": [value.args, value.keywords]}
    if issubclass(kind, type):  # A class that a library has made may have the project's types.
        module = namespace_of(sys.modules.get(members.class_members(value).get("__module__")))
        fields = {} if module.get(value.__name__) is value else members.fields_of(value)
        return {"fields": [getattr(field, "annotation", None) for field in fields.values()]}
    if kind.__module__ in ("typing", "types") and (arguments := typing.get_args(value)):
        return {"arguments": arguments}
    if ("vllm", "LLM") in local_models.class_names(kind):  # Its engine changes as it works.
        return {}
    if is_searched(kind) or kind.__name__ == "SimpleNamespace" or members.wrapped_by(value):
        return members.own_attributes(value) | {"wrapped": members.wrapped_by(value)}
    return {}


def _name_of(value: Any) -> str:
    """Name a value without its module, whose name depends on how the script is started."""
    value = value.__func__ if type(value) is MethodType else value
    if type(value) is FunctionType or issubclass(type(value), type):
        return str(value.__qualname__)
    is_model = local_models.is_model(type(value)) and is_searched(type(value))
    if is_model and _is_torch_module(type(value)):  # Another checkpoint may have another class.
        return "a model"
    if ("transformers", "PreTrainedTokenizerBase") in local_models.class_names(type(value)):
        return "a tokenizer"
    return f"{type(value).__qualname__}()"


def _line_of(value: Any) -> int:
    return value.__code__.co_firstlineno if type(value) is FunctionType else 0
