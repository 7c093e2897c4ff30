"""Version 1's fingerprint of a function's code, which is `<source hash>/<bytecode hash>`.

The source hash is the same on every Python version, but the source may be absent, or edited
since it was loaded. The bytecode hash is always there. Two fingerprints match if either
of their hashes does.
"""

import __future__

import ast
import copy
import linecache
import warnings
from functools import lru_cache
from types import CodeType
from typing import Any

from evalckpt.dependencies.bytecode import bytecode_hash, constant_text
from evalckpt.records.encoding import digest
from evalckpt.records.secrets import is_secret_name

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_IGNORED_FIELDS = frozenset({"ctx", "kind", "type_comment", "type_params", "returns"})


def fingerprint(code: CodeType, namespace: dict[str, Any]) -> str:
    loaded = bytecode_hash(code)
    for node in _definitions(code, namespace):
        compiled = _compile(node, code)
        if compiled is not None and bytecode_hash(compiled) == loaded:
            return f"{digest(repr(_outline(node)))}/{loaded}"
    return f"/{loaded}"


@lru_cache(8)
def _parse(source: str) -> list[_Definition]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return []
    return [node for node in ast.walk(tree) if isinstance(node, _Definition)]


def _definitions(code: CodeType, namespace: dict[str, Any]) -> list[_Definition]:
    linecache.checkcache(code.co_filename)
    source = "".join(linecache.getlines(code.co_filename, namespace))
    named = [node for node in _parse(source) if getattr(node, "name", "<lambda>") == code.co_name]
    return sorted(named, key=lambda node: abs(node.lineno - code.co_firstlineno))


def _compile(node: _Definition, loaded: CodeType) -> CodeType | None:
    """Compile a definition on its own, inside a function that has its free variables."""
    module: Any = ast.parse(f"def _({', '.join(loaded.co_freevars)}): pass")
    inner: Any = copy.copy(node)
    if isinstance(node, ast.Lambda):
        inner = ast.copy_location(ast.Expr(node), node)
    else:
        inner.name = "__definition__"  # Its real name would turn recursive calls into closures.
    module.body[0].body = [inner]
    flags = loaded.co_flags & __future__.annotations.compiler_flag
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            outer = compile(module, "<task>", "exec", flags, dont_inherit=True).co_consts[0]
    except (SyntaxError, ValueError):
        return None
    return [constant for constant in outer.co_consts if isinstance(constant, CodeType)][-1]


def _outline(node: _Definition) -> Any:
    """Dump a definition without its name, decorators and defaults. Defaults count as values."""
    arguments = copy.copy(node.args)
    arguments.defaults, arguments.kw_defaults = [], []
    return [_dump(arguments), _dump(node.body)]


def _is_comment(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _dump(node: Any) -> Any:
    """Like `ast.dump`, without what differs between Python versions or means nothing."""
    if isinstance(node, list):
        return [_dump(item) for item in node if not _is_comment(item)]
    if isinstance(node, ast.Constant):
        return constant_text(node.value)
    if not isinstance(node, ast.AST):
        return ascii(node)
    if isinstance(node, ast.JoinedStr):
        return ["f", *(_dump(v) for v in node.values if getattr(v, "value", None) != "")]
    if isinstance(node, ast.arg):
        return node.arg
    if _is_credential(node):
        return "a credential"
    fields = [
        (name, _dump(value))
        for name, value in sorted(ast.iter_fields(node))
        if value not in (None, []) and name not in _IGNORED_FIELDS
    ]
    return [type(node).__name__, fields]


def _is_credential(node: ast.AST) -> bool:
    """Whether the node is an argument or an assignment such as `api_key="..."`."""
    if not isinstance(getattr(node, "value", None), ast.Constant):
        return False
    if isinstance(node, ast.Assign):
        return is_secret_name(getattr(node.targets[0], "id", None))
    return isinstance(node, ast.keyword) and is_secret_name(node.arg)
