"""Resolves the names in a function that is being walked to their values."""

import ast
import builtins
import re
from dataclasses import dataclass
from typing import Any

from evalckpt.dependencies import calls, members
from evalckpt.dependencies.constants import constant
from evalckpt.dependencies.findings import WRITTEN, Findings, Reference, Visit
from evalckpt.dependencies.members import ABSENT
from evalckpt.dependencies.origins import GLOBAL, LOCAL
from evalckpt.dependencies.uses import Uses, with_nested

_VARIABLE_NAME = re.compile("[A-Z][A-Z0-9_]+")


@dataclass
class Frame:
    """The scope of one function. Without a `visit`, the scope of a module-level expression."""

    found: Findings
    key: str
    label: str
    namespace: dict[str, Any]
    uses: Uses
    visit: Visit | None = None

    def place_of(self, name: str) -> tuple[int, str]:
        """The entry of `Shared.places` that assigning to a global or closure variable makes."""
        function = self.visit and self.visit.function
        if function and name in (names := function.__code__.co_freevars):
            return id(function.__closure__[names.index(name)]), name
        return id(self.namespace), name

    def outer(self, name: str) -> Reference | None:
        """Resolve a global or closure variable.

        Returns None for state, a builtin or an unbound name.
        """
        found, namespace, visit = self.found, self.namespace, self.visit
        ref = Reference(ABSENT, f"{self.key}>{name}", name, word=name, homes=(namespace,))
        if visit and name in visit.function.__code__.co_freevars:
            value, home = members.closure_of(visit.function).get(name, ABSENT), namespace
            if value is not visit.wrapped or value is None:
                line = visit.function.__code__.co_firstlineno
                ref = ref._replace(value=value, kind=LOCAL, line=line)
        else:
            home, _ = found.shared.origins.home_of(namespace, name)
            shown = name if namespace is found.home else f"{namespace.get('__name__')}.{name}"
            ref = ref._replace(value=namespace.get(name, ABSENT), kind=GLOBAL, name=shown)
        if ref.value is ABSENT or name[:2] == "__" or ref.value is vars(builtins).get(name, ABSENT):
            return None
        ref = ref._replace(where=found.project.file_of(home), homes=(namespace, home))
        if self.place_of(name) in found.shared.places:
            found.exclude(ref.label, WRITTEN)
            return None
        return ref

    def parameter(self, name: str) -> Reference | None:
        """Resolve a parameter to the argument that the call is known to pass, or to its default."""
        if self.visit is None or name in self.visit.given:
            return self.visit and self.visit.given[name]
        function = self.visit.function
        positional = reversed(function.__code__.co_varnames[: function.__code__.co_argcount])
        defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
        defaults |= function.__kwdefaults__ or {}
        if name not in defaults:
            return None
        where = self.found.project.file_of(self.namespace)
        return Reference(defaults[name], f"{self.key}({name})", f"argument {name}", where, name)

    def inherited(self, name: str) -> Reference | None:
        """Resolve `super().name`, if the object is known."""
        if self.visit is None:
            return None
        function = self.visit.function
        owner = self.visit.given.get(next(iter(function.__code__.co_varnames), ""))
        if owner is None:
            return None
        is_class = issubclass(type(owner.value), type)
        bases = members.bases_of(owner.value if is_class else type(owner.value))
        if (cls := members.closure_of(function).get("__class__")) not in bases:
            return None
        member = calls.attribute(self.found, owner, name, bases[bases.index(cls) + 1 :])
        return member and member._replace(key=f"{self.key}>super.{name}")

    def constant(self, node: Any) -> Any:
        """The value of a simple expression in this scope, or None if it cannot be known."""
        return node.value if type(node) is ast.Constant else constant(node, self._look_up)

    def _look_up(self, name: str) -> Any:
        if self.visit and name in self.visit.given:
            return self.visit.given[name].value
        codes = with_nested(self.visit.function.__code__) if self.visit else ()
        if any(name in (*code.co_varnames, *code.co_cellvars) for code in codes):
            return self.uses.locals[name]
        if name == "__file__":
            return self.namespace[name]
        if (ref := self.outer(name)) is None:
            raise LookupError
        return ref.value

    def follow_likely_variables(self) -> None:
        """Depend on every environment variable that the function's constants seem to name.

        This is for code that computes a variable's name at run time, such as in a loop.
        """
        self.found.note_unfollowed(self.label, "it works out a name for a variable as it runs")
        codes = with_nested(self.visit.function.__code__) if self.visit else ()
        held = [c for code in codes for c in code.co_consts]
        held += [self.namespace.get(use.root) for use in self.uses.chains]
        for value in held:
            for name in value if type(value) in (list, tuple, set, frozenset, dict) else [value]:
                if type(name) is str and _VARIABLE_NAME.fullmatch(name):
                    self.found.add_variable(name)
