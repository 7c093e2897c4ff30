"""Evaluates a simple expression, such as a key or a path, without running the user's code."""

import ast
import os
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

from evalckpt.dependencies import members
from evalckpt.dependencies.outline import dotted
from evalckpt.dependencies.project import namespace_of

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Path": Path,
    "str": str,
    "join": os.path.join,
    "dirname": os.path.dirname,
    "abspath": os.path.abspath,
}
_METHODS = ("resolve", "absolute", "with_name", "with_suffix", "joinpath", "upper", "lower")


def constant(node: Any, look_up: Callable[[str], Any]) -> Any:
    """Return the expression's value if it is a known string, integer or path, and otherwise None.

    `look_up` returns a name's value, or the expression that is assigned to the name.
    """
    try:
        value = _value(node, look_up, 0)
    except (LookupError, TypeError, ValueError, OSError):
        return None
    return value if _is_simple(value) else None


def _is_simple(value: Any) -> bool:
    return type(value) in (str, int) or type(value).__module__.startswith("pathlib")


def _value(node: Any, look_up: Callable[[str], Any], depth: int) -> Any:
    """Evaluate an expression. Raises `LookupError` if its value cannot be known."""

    def simple(inner: Any) -> Any:
        if not _is_simple(value := _value(inner, look_up, depth + 1)):
            raise LookupError
        return value

    kind = type(node) if depth < 20 else None
    if kind is ast.Constant:
        return node.value
    if kind is ast.Name:
        found = look_up(node.id)
        return _value(found, look_up, depth + 1) if issubclass(type(found), ast.expr) else found
    if kind is ast.Attribute:
        owner = _value(node.value, look_up, depth + 1)
        if issubclass(type(owner), PurePath) and node.attr == "parent":
            return owner.parent
        return (namespace_of(owner) or members.own_attributes(owner))[node.attr]
    if kind is ast.Subscript and type(owner := _value(node.value, look_up, depth + 1)) is dict:
        return owner[simple(node.slice)]
    if kind is ast.JoinedStr:
        return "".join(str(simple(part)) for part in node.values)
    if kind is ast.FormattedValue and node.conversion < 0 and not node.format_spec:
        return simple(node.value)
    if kind is ast.BinOp and type(node.op) in (ast.Add, ast.Div):
        left, right = simple(node.left), simple(node.right)
        return left + right if type(node.op) is ast.Add else PurePath.joinpath(Path(left), right)
    if kind is ast.Call and not node.keywords:
        owner, _, name = dotted(node.func).rpartition(".")
        if name in _FUNCTIONS and (name != "join" or owner.endswith("path")):
            return _FUNCTIONS[name](*map(simple, node.args))
        if name in _METHODS and hasattr(owner := simple(node.func.value), name):
            return getattr(owner, name)(*map(simple, node.args))
    raise LookupError
