"""Values that differ at each start, known by the line that made them: `STAMP = time.time()`."""

import ast
import datetime as dt
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any
from uuid import UUID

from evalckpt.inspection.outline import dotted
from evalckpt.inspection.project import namespace_of
from evalckpt.inspection.source import parse, text_of

GLOBAL, LOCAL, MEMBER = "global", "local", "member"

_SOURCES = (
    r"time|time_ns|monotonic|perf_counter|process_time|now|utcnow|today|ctime|asctime|getpid|getppid"
    r"|uuid1|uuid4|urandom|token_hex|token_urlsafe|mkdtemp|mkstemp|gettempdir|TemporaryDirectory"
    r"|NamedTemporaryFile|gethostname|getuser|get_ident"
)
_FRESH = re.compile(rf"(.*\.)?({_SOURCES})|(time\.)?strftime|platform\.node")
_RANDOM = re.compile(r"(.*\.)?random\.(random|randint|randrange|getrandbits|choices?|uniform)")
_MENTIONS = re.compile(rf"\b({_SOURCES}|strftime|random|platform)\b")
_IMPORTED_AT = time.time()

Bindings = dict[tuple[str, str], list[Any]]  # by kind and name: expressions, or (module, name)


def _assigned(target: Any, value: Any, kind: str) -> Iterator[tuple[str, str, Any]]:
    if type(target) is ast.Name:
        yield kind, target.id, value
    elif type(target) is ast.Attribute:
        yield MEMBER, target.attr, value
    elif type(target) is ast.Subscript and type(target.slice) is ast.Constant:
        yield MEMBER, str(target.slice.value), value
    elif type(target) is ast.Tuple:
        values = value.elts if type(value) is ast.Tuple else [value] * len(target.elts)
        for item, its_value in zip(target.elts, values, strict=False):
            yield from _assigned(item, its_value, kind)


def _bindings_in(node: Any, kind: str) -> Iterator[tuple[str, str, Any]]:
    if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            yield from _assigned(target, node.value, kind)
    elif type(node) is ast.withitem:
        yield from _assigned(node.optional_vars, node.context_expr, kind)
    elif type(node) is ast.ImportFrom:
        yield from ((kind, a.asname or a.name, (node.module, a.name)) for a in node.names)
    elif type(node) is ast.Dict:
        pairs = zip(node.keys, node.values, strict=True)
        yield from ((MEMBER, str(k.value), v) for k, v in pairs if type(k) is ast.Constant)
    elif type(node) is ast.Call:
        flags = [str(a.value) for a in node.args if type(a) is ast.Constant]
        for keyword in node.keywords:
            is_flag = keyword.arg == "default" and flags  # of `add_argument`
            name = flags[-1].lstrip("-").replace("-", "_") if is_flag else keyword.arg
            yield MEMBER, name or "", keyword.value
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        is_global = any(type(statement) is ast.Global for statement in node.body)
        kind = MEMBER if type(node) is ast.ClassDef else GLOBAL if is_global else LOCAL
    for child in ast.iter_child_nodes(node):
        yield from _bindings_in(child, kind)


@lru_cache(256)
def _bindings(texts: tuple[str, ...]) -> Bindings:
    found: Bindings = defaultdict(list)
    for text in texts:
        for kind, name, value in _bindings_in(parse(text), GLOBAL):
            found[kind, name].append(value)
    return found


class Origins:
    def __init__(self) -> None:
        self._texts: dict[int, tuple[str, ...]] = {}

    def _texts_of(self, namespace: dict[str, Any]) -> tuple[str, ...]:
        if id(namespace) not in self._texts:
            cells, path = (
                namespace.get("_ih"),
                namespace.get("__file__"),
            )  # IPython keeps its cells.
            texts = cells if type(cells) is list else [text_of(path)] if type(path) is str else []
            self._texts[id(namespace)] = tuple(texts)
        return self._texts[id(namespace)]

    def formula(
        self, namespaces: Iterable[dict[str, Any]], kind: str, name: str, value: Any, depth: int = 0
    ) -> tuple[ast.expr, dict[str, Any]] | None:
        """The expression that made a value, with its module, if it gives another at each start."""
        for namespace in namespaces if depth < 5 else ():
            texts = self._texts_of(namespace)
            imports = re.compile(rf"import [\w, ]*\b{re.escape(name)}\b|import \(")
            if not any(_MENTIONS.search(t) or (name in t and imports.search(t)) for t in texts):
                continue
            bound = _bindings(texts).get((kind, name), [])
            if any(type(e) is ast.Constant and e.value == value for e in bound):
                return None
            for expression in reversed(bound):
                if type(expression) is tuple:
                    home = namespace_of(sys.modules.get(expression[0]))
                    return self.formula([home], GLOBAL, expression[1], value, depth + 1)
                if self._is_fresh(expression, namespace, kind, name, depth):
                    return expression, namespace
        return None

    def _is_fresh(
        self, expression: ast.expr, namespace: dict[str, Any], kind: str, own: str, depth: int
    ) -> bool:
        is_seeded = any("seed" in text for text in self._texts_of(namespace))
        for node in ast.walk(expression):
            called = dotted(node.func) if isinstance(node, ast.Call) else ""
            if isinstance(node, ast.keyword) and node.arg == "default_factory":
                called = dotted(node.value)
            if _FRESH.fullmatch(called) or (_RANDOM.fullmatch(called) and not is_seeded):
                return True
            if type(node) is ast.Name and (node.id != own or kind == MEMBER):
                kinds = [GLOBAL] if kind == GLOBAL else [GLOBAL, LOCAL]
                if any(self.formula([namespace], k, node.id, node, depth + 2) for k in kinds):
                    return True
        return False


def looks_fresh(value: Any) -> bool:
    """For a value whose origin cannot be found: a random UUID, or a time since this start."""
    if type(value) is UUID:
        return value.version in (1, 4)
    if type(value) is dt.datetime and value.year > 2000:
        value = value.timestamp()
    return type(value) is float and _IMPORTED_AT - 600 < value <= time.time()
