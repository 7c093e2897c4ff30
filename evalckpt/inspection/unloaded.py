"""A module that a function imports. It may not be loaded yet, so its source is read instead."""

import ast
import sys
from importlib.machinery import PathFinder
from typing import Any

from evalckpt.inspection import outline
from evalckpt.inspection.findings import Findings
from evalckpt.inspection.project import absolute_name, namespace_of
from evalckpt.inspection.source import parse, text_of
from evalckpt.inspection.uses import IMPORTED, OUTER, WRITE, Use, uses_in

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def _find(module: str) -> tuple[str | None, Any]:
    """A module's file, and the folders of its submodules. Nothing is imported."""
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
    # A namespace package's own list would look for its parent among the loaded modules.
    inside = spec.submodule_search_locations
    return spec.origin, inside and list(inside)


def _names_in(node: ast.AST) -> set[str]:
    return {inner.id for inner in ast.walk(node) if type(inner) is ast.Name}


def _shapes(statement: ast.stmt, name: str, tree: ast.Module) -> bool:
    """Whether a statement at the top of a module makes the name's value, or changes it."""
    if isinstance(statement, _DEFINITIONS):
        decorators = {n for decorator in statement.decorator_list for n in _names_in(decorator)}
        registers = [s for s in tree.body if isinstance(s, _DEFINITIONS) and s.name in decorators]
        is_registered = name in decorators or any(name in _names_in(s) for s in registers)
        is_function = any(getattr(s, "name", None) == name for s in tree.body)
        return statement.name == name or (is_registered and not is_function)
    if isinstance(statement, ast.If) and "__name__" in _names_in(statement.test):
        return False
    is_call = isinstance(statement, ast.Expr | ast.For)
    return name in _names_in(statement) | {
        getattr(n, "name", "") for n in ast.walk(statement)
    } and any(
        use.root == name and (use.role == WRITE or (is_call and use.steps and use.call))
        for use in uses_in([statement]).chains
    )


class Unloaded:
    def __init__(self, findings: Findings) -> None:
        self._found = findings
        self._seen: set[tuple[str, ...]] = set()

    def follow(self, module: str, names: list[str]) -> bool:
        """Follow `module.name.name`. Returns whether the module is the project's."""
        path, folders = _find(module)
        place = path or (folders and f"{next(iter(folders))}/__init__.py")
        if not place or not self._found.project.has_module(module, place):
            self._found.library(module)
            return False
        if (module, *names) not in self._seen:
            self._seen.add((module, *names))
            tree = parse(text_of(path) if path and path.endswith(".py") else "")
            package = module if folders else module.rpartition(".")[0]
            made = [getattr(s, "name", None) or getattr(s, "targets", [None])[0] for s in tree.body]
            everything = [name if type(name) is str else getattr(name, "id", "") for name in made]
            for name in names[:1] or filter(None, everything):
                self._name(module, package, tree, str(path), [name, *names[1:]])
        return True

    def _name(
        self, module: str, package: str, tree: ast.Module, path: str, names: list[str]
    ) -> None:
        name, rest = names[0], names[1:]
        statements = [statement for statement in tree.body if _shapes(statement, name, tree)]
        outside = [
            node for s in tree.body if not isinstance(s, _DEFINITIONS) for node in ast.walk(s)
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
        if not (
            statements := [s for s in statements if not isinstance(s, ast.Import | ast.ImportFrom)]
        ):
            return
        label = f"{module}.{name} in {self._found.project.name_of(path)}"
        # Where both sides had it loaded, its live values are compared, which is more exact.
        loaded = "/loaded" if module in sys.modules else ""
        self._found.add(f"import {module}.{name}", label, outline.hash_of(statements)[:16] + loaded)
        uses = uses_in(statements)
        self._found.attributes |= uses.attributes
        arguments = [given for call in uses.chains for _, given in call.arguments]
        for use in uses.chains + arguments:
            self._use(module, package, use)

    def _use(self, module: str, package: str, use: Use) -> None:
        names = [step.name or "" for step in use.steps]
        self._found.attributes.update(names)
        if {use.root, *names} & {"environ", "getenv"}:
            keys = [step.key for step in use.steps] + (use.call.args[:1] if use.call else [])
            for key in keys:
                if isinstance(key, ast.Constant) and isinstance(key.value, str):
                    self._found.variable(key.value)
        names = [*names, ""][: [*names, ""].index("")]
        if use.scope == IMPORTED:
            self.follow(absolute_name(use.root, package), names)
        elif use.scope == OUTER:
            self.follow(module, [use.root, *names])
