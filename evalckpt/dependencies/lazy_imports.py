"""Follows an import inside a function by reading source, as the module may not be loaded yet."""

import ast
import sys
from importlib.machinery import PathFinder
from itertools import takewhile
from typing import Any

from evalckpt.dependencies import outline
from evalckpt.dependencies.findings import Findings
from evalckpt.dependencies.outline import DEF_AND_CLASS
from evalckpt.dependencies.project import absolute_name, namespace_of
from evalckpt.dependencies.source import parse, text_of
from evalckpt.dependencies.uses import IMPORTED, OUTER, WRITE, Use, uses_in


def _find(module: str) -> tuple[str | None, Any]:
    """Return a module's file and the folders of its submodules, without importing anything."""
    if loaded := namespace_of(sys.modules.get(module)):
        return loaded.get("__file__"), loaded.get("__path__")
    parent, _, last = module.rpartition(".")
    folders = list(_find(parent)[1] or ()) if parent else None
    spec = PathFinder.find_spec(last, folders) if last else None
    if spec is None and not parent:  # An editable install has a finder of its own.
        finders = [f for f in sys.meta_path if "editable" in str(getattr(f, "__module__", ""))]
        spec = next(filter(None, (finder.find_spec(module, None) for finder in finders)), None)
    if spec is None:
        return None, None
    # Copied, since a namespace package's live list looks for its parent in `sys.modules`.
    inside = spec.submodule_search_locations
    return spec.origin, inside and list(inside)


def _names_in(node: ast.AST) -> set[str]:
    return {inner.id for inner in ast.walk(node) if type(inner) is ast.Name}


def _affects(statement: ast.stmt, name: str, tree: ast.Module) -> bool:
    """Whether a module-level statement creates the name's value or changes it."""
    if isinstance(statement, DEF_AND_CLASS):
        decorators = {n for decorator in statement.decorator_list for n in _names_in(decorator)}
        registers = [s for s in tree.body if isinstance(s, DEF_AND_CLASS) and s.name in decorators]
        is_registered = name in decorators or any(name in _names_in(s) for s in registers)
        is_function = any(getattr(s, "name", None) == name for s in tree.body)
        return statement.name == name or (is_registered and not is_function)
    if isinstance(statement, ast.If) and "__name__" in _names_in(statement.test):
        return False
    is_call = isinstance(statement, ast.Expr | ast.For)
    defined = {getattr(node, "name", "") for node in ast.walk(statement)}
    if name not in _names_in(statement) | defined:
        return False
    return any(
        use.root == name and (use.role == WRITE or (is_call and use.accesses and use.call))
        for use in uses_in([statement]).chains
    )


class LazyImports:
    """Fingerprints the module-level statements that a function's own imports lead to."""

    def __init__(self, findings: Findings) -> None:
        self._found = findings
        self._seen: set[tuple[str, ...]] = set()

    def follow(self, module: str, names: list[str]) -> bool:
        """Follow `module.name.name`. Returns whether the module belongs to the project."""
        path, folders = _find(module)
        place = path or (folders and f"{next(iter(folders))}/__init__.py")
        if not place or not self._found.project.has_module(module, place):
            self._found.note_library(module)
            return False
        if (module, *names) not in self._seen:
            self._seen.add((module, *names))
            tree = parse(text_of(path) if path and path.endswith(".py") else "")
            package = module if folders else module.rpartition(".")[0]
            made = [getattr(s, "name", None) or getattr(s, "targets", [None])[0] for s in tree.body]
            everything = [name if type(name) is str else getattr(name, "id", "") for name in made]
            for name in names[:1] or filter(None, everything):
                self._follow_name(module, package, tree, str(path), [name, *names[1:]])
        return True

    def _follow_name(
        self, module: str, package: str, tree: ast.Module, path: str, names: list[str]
    ) -> None:
        """Fingerprint the statements that affect `names[0]`, and follow what they use."""
        name, rest = names[0], names[1:]
        statements = [statement for statement in tree.body if _affects(statement, name, tree)]
        outside = [
            node for s in tree.body if not isinstance(s, DEF_AND_CLASS) for node in ast.walk(s)
        ]
        for node in outside:
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                if (
                    isinstance(node, ast.Import)
                    and (alias.asname or alias.name.partition(".")[0]) == name
                ):
                    self.follow(alias.name if alias.asname else name, rest)
                elif isinstance(node, ast.ImportFrom) and (alias.asname or alias.name) in (
                    name,
                    "*",
                ):
                    source = absolute_name("." * node.level + (node.module or ""), package)
                    self.follow(source, [name if alias.name == "*" else alias.name, *rest])
        if module == package and any(_find(f"{module}.{name}")):
            self.follow(f"{module}.{name}", rest)
        statements = [s for s in statements if not isinstance(s, ast.Import | ast.ImportFrom)]
        if not statements:
            return
        label = f"{module}.{name} in {self._found.project.name_of(path)}"
        # If both starts had the module loaded, the "/loaded" spelling matches. Its live values are
        # then compared instead, which is more exact.
        loaded = "/loaded" if module in sys.modules else ""
        self._found.add(f"import {module}.{name}", label, outline.hash_of(statements)[:16] + loaded)
        uses = uses_in(statements)
        self._found.attributes |= uses.attributes
        arguments = [given for call in uses.chains for _, given in call.arguments]
        for use in uses.chains + arguments:
            self._follow_use(module, package, use)

    def _follow_use(self, module: str, package: str, use: Use) -> None:
        names = [access.name or "" for access in use.accesses]
        self._found.attributes.update(names)
        if {use.root, *names} & {"environ", "getenv"}:
            keys = [access.key for access in use.accesses] + (use.call.args[:1] if use.call else [])
            for key in keys:
                if isinstance(key, ast.Constant) and isinstance(key.value, str):
                    self._found.add_variable(key.value)
        names = list(takewhile(bool, names))  # up to the first subscript
        if use.scope == IMPORTED:
            self.follow(absolute_name(use.root, package), names)
        elif use.scope == OUTER:
            self.follow(module, [use.root, *names])
