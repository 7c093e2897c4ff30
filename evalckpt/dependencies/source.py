"""Finds a loaded function's source, and from it the function's fingerprint and uses.

The source is used only if it compiles to the loaded code, since the file may have been edited after
it was imported.
"""

import __future__

import ast
import linecache
import warnings
from collections.abc import Iterator, Mapping
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from evalckpt.dependencies import outline
from evalckpt.dependencies.bytecode import bytecode_hash
from evalckpt.dependencies.outline import Definition
from evalckpt.dependencies.uses import Uses, uses_in_bytecode, uses_in_function, with_nested
from evalckpt.records.encoding import digest


class Analysis(NamedTuple):
    """What is known about a function from its code alone."""

    fingerprint: str
    uses: Uses
    has_source: bool


@lru_cache(256)
def parse(text: str) -> ast.Module:
    """Parse source text. Text that is not valid Python gives an empty module."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


@lru_cache(256)
def _compiled(text: str, flags: int) -> dict[str, list[CodeType]]:
    """The code of every function in a file, by name."""
    found: dict[str, list[CodeType]] = {}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT  # as a notebook does
            module = compile(parse(text), "<source>", "exec", flags, dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError):
        return found
    for code in with_nested(module):
        found.setdefault(code.co_name, []).append(code)
    return found


def text_of(path: str, namespace: dict[str, Any] | None = None) -> str:
    """A source file's current text, or "" if it cannot be found."""
    linecache.checkcache(path)
    return "".join(linecache.getlines(path, namespace))


def sources_of(namespace: Mapping[str, Any]) -> list[str]:
    """A module's source, or the cells of a notebook."""
    cells, path = namespace.get("_ih"), namespace.get("__file__")  # `_ih` is IPython's.
    return cells if type(cells) is list else [text_of(path)] if type(path) is str else []


def _first_line(node: Any) -> int:
    return int(min([node.lineno, *(d.lineno for d in getattr(node, "decorator_list", ()))]))


def _definitions(node: ast.AST, line: int, class_name: str) -> Iterator[tuple[Definition, str]]:
    """Yield the functions that begin on a line, innermost first, each with its class's name."""
    for child in ast.iter_child_nodes(node):
        last = getattr(child, "end_lineno", None)
        if last is not None and (last < line or _first_line(child) > line):
            continue
        yield from _definitions(
            child, line, child.name if type(child) is ast.ClassDef else class_name
        )
        if isinstance(child, Definition) and _first_line(child) == line:
            yield child, class_name


def _matching_code(code: CodeType, text: str) -> CodeType | None:
    """Compile the text, and return the function in it that is equivalent to `code`."""
    named = _compiled(text, code.co_flags & __future__.annotations.compiler_flag).get(
        code.co_name, []
    )
    if code in named:
        return code
    # Lines may have moved, and a notebook compiles each statement by itself.
    wanted = bytecode_hash(code)
    named = sorted(named, key=lambda other: abs(other.co_firstlineno - code.co_firstlineno))
    return next((other for other in named if bytecode_hash(other) == wanted), None)


def _is_lambda_of(node: Any, code: CodeType) -> bool:
    """Tell lambdas on one line apart, by compiling each with the same free variables."""
    wrapper = f"lambda {', '.join(code.co_freevars)}: ({ast.unparse(node)})"
    return any(
        bytecode_hash(c) == bytecode_hash(code)
        for c in _compiled(wrapper, 0).get("<lambda>", [])[1:2]
    )


def _loaded_hash(code: CodeType) -> str:
    """Hash a code object. The result depends on the Python version."""

    def constant(value: Any) -> Any:
        if type(value) is frozenset:
            return sorted(map(ascii, value))
        if type(value) is CodeType:
            return _loaded_hash(value)
        return hex(value) if type(value) is int else ascii(value)

    names = code.co_names, code.co_varnames, code.co_freevars
    return digest(repr((code.co_code, names, list(map(constant, code.co_consts)))))[:12]


def analyse(code: CodeType, text: str) -> Analysis:
    """Analyse a function, given the text of its file.

    The fingerprint is `<hash of the outline>/<hash of the loaded code>`. The first hash is the same
    on every Python. The second allows a comparison when one side has no source. A function without
    source has no first hash, but has a third, which ignores the docstring.
    """
    if match := _matching_code(code, text):
        found = list(_definitions(parse(text), match.co_firstlineno, ""))
        found = [(n, c) for n, c in found if getattr(n, "name", "<lambda>") == code.co_name]
        for node, class_name in found:
            if len(found) == 1 or _is_lambda_of(node, match):
                fingerprint = f"{outline.hash_of_function(node)[:16]}/{_loaded_hash(code)}"
                return Analysis(fingerprint, uses_in_function(node, class_name), True)
    fingerprint = f"/{_loaded_hash(code)}/{bytecode_hash(code)[:12]}"
    return Analysis(fingerprint, uses_in_bytecode(code), False)
