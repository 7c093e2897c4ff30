"""Finds the expression that created a value, to recognise volatile values such as `T = time()`.

A volatile value differs at each start, so its expression is fingerprinted in its place.
"""

import ast
import datetime as dt
import re
import sys
import time
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple
from uuid import UUID

from evalckpt.dependencies.outline import DEF_AND_CLASS, dotted
from evalckpt.dependencies.project import absolute_name, is_installed, namespace_of
from evalckpt.dependencies.source import parse, sources_of

GLOBAL, LOCAL, MEMBER = "global", "local", "member"  # the ways in which a name can be bound

_VOLATILE_FUNCTIONS = (
    "time time_ns monotonic perf_counter process_time now utcnow today ctime asctime getpid "
    "getppid uuid1 uuid4 urandom token_hex token_urlsafe mkdtemp mkstemp gettempdir "
    "TemporaryDirectory NamedTemporaryFile gethostname getuser get_ident"
).split()
_VOLATILE_CALL = re.compile(
    rf"(.*\.)?({'|'.join(_VOLATILE_FUNCTIONS)})|(time\.)?strftime|platform\.node"
)
_RANDOM = re.compile(r"(.*\.)?random\.(random|randint|randrange|getrandbits|choices?|uniform)")
_MAKES_RECORD = re.compile(
    r"(.*\.)?([A-Z]\w*|dict|replace|update|partial|add_argument|set_defaults)"
)
_LITERAL = re.compile(r"""(["']:|(: \w+)? =) r?("[^"]*"|'[^']*'|[\d.]+)(,|}|$)""")
_IMPORTED_AT = time.time()

Namespace = dict[str, Any]


class _Binding(NamedTuple):
    """An expression that is assigned to a name."""

    kind: str
    name: str
    expression: Any
    scope: Any = None  # for a local, the function that it belongs to


def _assigned(target: Any, value: Any, kind: str, scope: Any) -> Iterator[_Binding]:
    if type(target) is ast.Name:
        yield _Binding(kind, target.id, value, scope)
    elif type(target) is ast.Attribute:
        yield _Binding(MEMBER, target.attr, value)
    elif type(target) is ast.Subscript and type(target.slice) is ast.Constant:
        yield _Binding(MEMBER, str(target.slice.value), value)
    elif type(target) is ast.Tuple:
        values = value.elts if type(value) is ast.Tuple else [value] * len(target.elts)
        for item, its_value in zip(target.elts, values, strict=False):
            yield from _assigned(item, its_value, kind, scope)


def _bindings_in(node: Any, kind: str, scope: Any, line: int) -> Iterator[_Binding]:
    """Yield the bindings made by the statements that span a line."""
    if type(node) in (ast.Assign, ast.AnnAssign) and node.value:
        for target in node.targets if type(node) is ast.Assign else [node.target]:
            yield from _assigned(target, node.value, kind, scope)
    elif type(node) is ast.withitem:
        yield from _assigned(node.optional_vars, node.context_expr, kind, scope)
    elif type(node) is ast.Dict:
        pairs = zip(node.keys, node.values, strict=True)
        yield from (_Binding(MEMBER, str(k.value), v) for k, v in pairs if type(k) is ast.Constant)
    elif type(node) is ast.Call and _MAKES_RECORD.fullmatch(dotted(node.func)):
        flags = [str(argument.value) for argument in node.args if type(argument) is ast.Constant]
        for keyword in node.keywords:
            is_flag = keyword.arg == "default" and flags
            name = flags[-1].lstrip("-").replace("-", "_") if is_flag else keyword.arg
            yield _Binding(MEMBER, name or "", keyword.value)
    elif type(node) in DEF_AND_CLASS:
        is_global = any(type(statement) is ast.Global for statement in node.body)
        kind, scope = MEMBER if type(node) is ast.ClassDef else GLOBAL if is_global else LOCAL, node
    for child in ast.iter_child_nodes(node):
        first = getattr(child, "lineno", 0)
        if not first or first <= line <= child.end_lineno:  # type: ignore[attr-defined]
            yield from _bindings_in(child, kind, scope, line)


@lru_cache(4096)
def _bindings(text: str, kind: str, name: str) -> list[_Binding]:
    """The bindings of a name in a source text. Only lines that mention the name are searched."""
    found: dict[Any, _Binding] = {}
    flag = f"--{name.replace('_', '-')}"
    for number, line in enumerate(text.split("\n") if name else (), 1):
        before, is_there, after = line.partition(name)
        may_bind = is_there and ("=" in after or after[1:2] == ":" or before.endswith(" as "))
        # Skip plain literals: they are the same at each start, and most values come from one.
        if (may_bind and not _LITERAL.match(after)) or flag in line:
            bindings = _bindings_in(parse(text), GLOBAL, None, number)
            found.update((b.expression, b) for b in bindings if b[:2] == (kind, name))
    return list(found.values())


@lru_cache(256)
def _imports(text: str) -> dict[str, tuple[str, str]]:
    """Map each name bound by `from ... import` to its module and its name in that module."""
    return {
        alias.asname or alias.name: ("." * statement.level + (statement.module or ""), alias.name)
        for statement in parse(text).body
        if type(statement) is ast.ImportFrom
        for alias in statement.names
    }


class Origins:
    """Searches modules' sources for where values were created, and caches the answers."""

    def __init__(self) -> None:
        self._sources: dict[int, tuple[str, ...]] = {}
        self._volatile: dict[ast.expr, bool] = {}

    def _sources_of(self, namespace: Namespace) -> tuple[str, ...]:
        if id(namespace) not in self._sources:
            self._sources[id(namespace)] = tuple(sources_of(namespace))
        return self._sources[id(namespace)]

    def home_of(self, namespace: Namespace, name: str) -> tuple[Namespace, str]:
        """The globals of the project module that a global was imported from, and its name there."""
        for _ in range(5):  # A package may re-export a name from one of its modules.
            imports = (_imports(text).get(name) for text in self._sources_of(namespace))
            module, original = next(filter(None, imports), ("", ""))
            module = module and absolute_name(module, namespace.get("__package__"))
            home = namespace_of(sys.modules.get(module))
            if original not in home or is_installed(str(home.get("__file__"))):
                break
            namespace, name = home, original
        return namespace, name

    def volatile_expression(
        self, namespaces: Iterable[Namespace], kind: str, name: str, value: Any, line: int
    ) -> tuple[ast.expr, Namespace] | None:
        """Return the expression that created a value, with its module's globals, if it is volatile.

        For a local, `line` is any line inside the function that the local belongs to.
        """
        for namespace in {id(one): one for one in namespaces}.values():
            home, its_name = self.home_of(namespace, name) if kind == GLOBAL else (namespace, name)
            expressions = [
                binding.expression
                for text in self._sources_of(home)
                for binding in _bindings(text, kind, its_name)
                if kind != LOCAL or binding.scope.lineno <= line <= binding.scope.end_lineno
            ]
            for expression in reversed(expressions):
                if self._is_volatile(expression, home):
                    # The name may be bound in two places, and this value may come from a literal.
                    return None if self._has_literal(home, its_name, value) else (expression, home)
        return None

    def _has_literal(self, namespace: Namespace, name: str, value: Any) -> bool:
        """Whether the source assigns exactly this value to the name as a literal."""
        if type(value) not in (str, int, float) or len(str(value)) > 200:
            return False
        target = rf"""\b{re.escape(name)}["']?\]?\s*(:\s*\w+\s*)?"""
        given = rf"""{target}[:=]\s*["']?{re.escape(str(value))}(?![\w.])"""
        return any(re.search(given, text) for text in self._sources_of(namespace))

    def _is_volatile(self, expression: ast.expr, namespace: Namespace) -> bool:
        if expression not in self._volatile:
            self._volatile[expression] = False  # in case the expression refers to itself
            nodes = ast.walk(expression)
            self._volatile[expression] = any(
                self._is_volatile_node(node, namespace) for node in nodes
            )
        return self._volatile[expression]

    def _is_volatile_node(self, node: ast.AST, namespace: Namespace) -> bool:
        if isinstance(node, ast.Name):
            kinds = (LOCAL, GLOBAL)
            return any(
                self.volatile_expression([namespace], k, node.id, node, node.lineno) for k in kinds
            )
        called = dotted(node.func) if isinstance(node, ast.Call) else ""
        if isinstance(node, ast.keyword) and node.arg == "default_factory":
            called = dotted(node.value)
        if _RANDOM.fullmatch(called):
            return not any("seed" in text for text in self._sources_of(namespace))
        return bool(_VOLATILE_CALL.fullmatch(called))


def looks_volatile(value: Any) -> bool:
    """Guess from the value alone: a random UUID, or a time close to this process's start."""
    if type(value) is UUID:
        return value.version in (1, 4)
    if type(value) is dt.datetime and value.year > 2000:
        value = value.timestamp()
    return type(value) is float and _IMPORTED_AT - 600 < value <= time.time()
