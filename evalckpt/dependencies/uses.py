"""Finds how a piece of code uses the names around it: what it reads, writes and calls.

A chain is a name with the attributes and items taken from it, such as `args.model` or
`PROMPTS["system"]`.
"""

import ast
import dis
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from evalckpt.dependencies.outline import Definition, dotted, why_dropped, why_setting_is_dropped

# What code does with a chain. `LOOK_UP` is a read by key that raises if the key is missing.
READ, CALL, WRITE, LOOK_UP = "read", "call", "write", "look up"
# Where a chain's first name is bound. `OUTER` means a global or a closure variable.
OUTER, PARAMETER, LOCAL, IMPORTED, SUPER = "outer", "parameter", "local", "imported", "super"


class Access(NamedTuple):
    """One link of a chain: `.name`, or `[key]` if `name` is None."""

    name: str | None
    key: ast.expr | None = None


class Use(NamedTuple):
    """A chain, and what the code does with the value at its end."""

    root: str  # for an import, the module's name, with a leading dot for each relative level
    accesses: tuple[Access, ...] = ()
    role: str = READ
    scope: str = OUTER
    call: ast.Call | None = None
    arguments: tuple[tuple[int | str | None, "Use"], ...] = ()  # the chains passed to the call


@dataclass
class Uses:
    """Everything that one piece of code uses."""

    chains: list[Use] = field(default_factory=list)
    attributes: set[str] = field(default_factory=set)  # accessed on objects that no chain leads to
    counters: set[str] = field(default_factory=set)  # attributes that `+=` changes, on any object
    dropped: list[tuple[str, str]] = field(default_factory=list)  # (name, why) in dropped code
    locals: dict[str, ast.expr] = field(default_factory=dict)  # the locals that are assigned once
    memos: list[str] = field(default_factory=list)  # names under which it may keep its result
    may_store_items: bool = False  # whether code without source assigns items, to any container


_Scope = dict[str, list[Any]]  # what each name is bound to: chains, expressions or None


class _UseFinder:
    """Visits a syntax tree and collects its uses. `_on_X` handles the nodes of type `ast.X`."""

    def __init__(self, class_name: str) -> None:
        self.found = Uses()
        self._class_name = class_name.lstrip("_")
        self._scopes: tuple[_Scope, ...] = ()
        self._pending: list[tuple[Use, tuple[_Scope, ...], list[Any] | None]] = []
        self._outer_names: set[str] = set()
        self._try_depth = 0

    def _mangled(self, name: str) -> str:
        is_private = name.startswith("__") and not name.endswith("__") and self._class_name
        return f"_{self._class_name}{name}" if is_private else name

    def _chain(self, node: Any) -> Use | None:
        """Return the expression as a chain.

        If it is not one, visit its children and return None.
        """
        accesses: list[Access] = []
        while True:
            kind = type(node)
            if kind is ast.Attribute:
                accesses.append(Access(self._mangled(node.attr)))
            elif kind is ast.Subscript:
                accesses.append(Access(None, node.slice))
                self.visit(node.slice)
            elif kind is ast.Name:
                return Use(node.id, tuple(reversed(accesses)))
            elif kind is ast.Call and (name := getattr(node.func, "id", "")) in (
                "super",
                "getattr",
            ):
                if name == "super":
                    return Use("", tuple(reversed(accesses)), scope=SUPER)
                if not node.args[1:] or type(node.args[1]) is not ast.Constant:
                    break
                accesses.append(Access(str(node.args[1].value)))
                self.visit(node.args[2:])
                node = node.args[0]
                continue
            else:
                break
            node = node.value
        self.found.attributes.update(access.name for access in accesses if access.name)
        self._visit_other(node)
        return None

    def _note(self, use: Use | None, alias: list[Any] | None = None, **changes: Any) -> None:
        """Queue a use. Its scope is resolved in `finish`, once all bindings are known."""
        if use is not None:
            self._pending.append((use._replace(**changes) if changes else use, self._scopes, alias))

    def _bind(self, name: str, value: Any = None) -> list[Any] | None:
        """Record an assignment. Returns all of a local's bindings, or None for an outer name."""
        if name in self._outer_names or not self._scopes:
            self._note(Use(name, role=WRITE))
            return None
        self._scopes[-1].setdefault(name, []).append(value)
        return self._scopes[-1][name]

    def _drop(self, node: ast.AST, why: str) -> None:
        self.found.dropped += [(n.id, why) for n in ast.walk(node) if type(n) is ast.Name]

    def visit(self, node: Any) -> None:
        kind = type(node)
        if kind is list:
            for item in node:
                if why := why_dropped(item):
                    self._drop(item, why)
                else:
                    self.visit(item)
        elif kind is ast.Name and type(node.ctx) is not ast.Load:
            self._bind(node.id)
        elif kind in (ast.Name, ast.Attribute, ast.Subscript):
            # A missing key would raise, so entries that are never looked up do not matter.
            role = LOOK_UP if kind is ast.Subscript and not self._try_depth else READ
            self._note(self._chain(node), role=role if type(node.ctx) is ast.Load else WRITE)
        elif kind is ast.Call and getattr(node.func, "id", "") == "getattr":
            self._note(self._chain(node))
        elif kind is not ast.Constant and isinstance(node, ast.AST):
            self._visit_other(node)

    def _visit_other(self, node: Any) -> None:
        if special := getattr(self, f"_on_{type(node).__name__}", None):
            special(node)
        else:
            self._visit_fields(node)

    def _visit_fields(self, node: Any) -> None:
        if isinstance(node, ast.ExceptHandler | ast.MatchAs | ast.MatchStar) and node.name:
            self._bind(node.name)
        for name in node._fields:
            self.visit(getattr(node, name, None))

    def _on_Call(self, node: ast.Call) -> None:
        arguments: list[tuple[int | str | None, Use]] = []
        is_starred = False
        for position, value in enumerate(node.args):
            is_starred = is_starred or type(value) is ast.Starred
            if use := self._chain(value):
                arguments.append((None if is_starred else position, use))
        for keyword in node.keywords:
            if why := why_dropped(keyword):
                self._drop(keyword, why)
            elif use := self._chain(keyword.value):
                arguments.append((keyword.arg, use))
        callee = self._chain(node.func) or Use("", scope=LOCAL)
        self._note(callee, role=CALL, call=node, arguments=tuple(arguments))

    def _on_Compare(self, node: ast.Compare) -> None:
        if type(node.ops[0]) in (ast.In, ast.NotIn) and type(node.left) is ast.Constant:
            asked = ast.Attribute(node.comparators[0], "__contains__", ast.Load())
            self._on_Call(ast.Call(asked, [node.left], []))
            self.visit(node.comparators[1:])
        else:
            self._visit_fields(node)

    def _on_Dict(self, node: ast.Dict) -> None:
        for key, value in zip(node.keys, node.values, strict=True):
            if why := why_setting_is_dropped(getattr(key, "value", None), value):
                self._drop(value, why)
            else:
                self.visit([key, value])

    def _on_Assign(self, node: Any) -> None:
        targets = getattr(node, "targets", None) or [node.target]
        if node.value is None:
            return
        if targets[1:] or type(targets[0]) is not ast.Name:
            self.visit([node.value, *targets])
            return
        use = self._chain(node.value)
        self._note(use, self._bind(targets[0].id, (use, self._scopes) if use else node.value))

    _on_AnnAssign = _on_Assign

    def _on_AugAssign(self, node: ast.AugAssign) -> None:
        if type(node.target) is ast.Attribute:
            self.found.counters.add(self._mangled(node.target.attr))
        self._visit_fields(node)

    def _on_Global(self, node: Any) -> None:
        self._outer_names.update(n for n in node.names if not any(n in s for s in self._scopes))

    _on_Nonlocal = _on_Global

    def _on_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            module = alias.name if alias.asname else alias.name.partition(".")[0]
            self._bind(alias.asname or module, (Use(module, scope=IMPORTED), ()))

    def _on_ImportFrom(self, node: ast.ImportFrom) -> None:
        for alias in node.names:
            use = Use("." * node.level + (node.module or ""), (Access(alias.name),), scope=IMPORTED)
            self._bind(alias.asname or alias.name, (use, ()))

    def _on_Try(self, node: Any) -> None:
        self._try_depth += 1
        self._visit_fields(node)
        self._try_depth -= 1

    def _in_scope(self, names: list[str], *nodes: Any) -> _Scope:
        scope: _Scope = {name: [None] for name in names}
        self._scopes += (scope,)
        for node in nodes:
            self.visit(node)
        self._scopes = self._scopes[:-1]
        return scope

    def body(self, node: Definition) -> _Scope:
        return self._in_scope(parameters_of(node), node.body)

    def _on_Lambda(self, node: Any) -> None:
        self.visit([*node.args.defaults, *node.args.kw_defaults])
        if type(node) is not ast.Lambda:
            self.visit(node.decorator_list)
            self._bind(node.name)
        self.body(node)

    _on_FunctionDef = _on_AsyncFunctionDef = _on_Lambda

    def _on_ListComp(self, node: Any) -> None:
        self.visit(node.generators[0].iter)
        loops = [[g.target, g.ifs, g.iter if n else None] for n, g in enumerate(node.generators)]
        self._in_scope([], loops, [getattr(node, name, None) for name in ("elt", "key", "value")])

    _on_SetComp = _on_DictComp = _on_GeneratorExp = _on_ListComp

    def _resolved(self, use: Use, scopes: tuple[_Scope, ...], top: _Scope, depth: int = 0) -> Use:
        """Fill in a use's scope, and replace a local that is only an alias by its chain."""
        scope = next((s for s in reversed(scopes) if use.root in s), None)
        if scope is None or use.scope != OUTER:
            return use
        first, *others = scope[use.root]
        imports = [b for b in (first, *others) if type(b) is tuple and b[0].scope == IMPORTED]
        if imports or (type(first) is tuple and not others and depth < 9):
            chain, its_scopes = imports[0] if imports else first
            start = self._resolved(chain, its_scopes, top, depth + 1)
            return use._replace(
                root=start.root, accesses=start.accesses + use.accesses, scope=start.scope
            )
        return use._replace(scope=PARAMETER if scope is top and first is None else LOCAL)

    def finish(self, top: _Scope) -> Uses:
        for use, scopes, alias in self._pending:
            if alias is None or alias[1:]:  # A pure alias is covered by its own uses.
                given = tuple((n, self._resolved(a, scopes, top)) for n, a in use.arguments)
                use = self._resolved(use, scopes, top)
                self.found.chains.append(use._replace(arguments=given) if given else use)
        once = {name: bound[0] for name, bound in top.items() if len(bound) == 1}
        self.found.locals = {name: e for name, e in once.items() if isinstance(e, ast.expr)}
        return self.found


def parameters_of(node: Definition) -> list[str]:
    given = node.args
    every = [*given.posonlyargs, *given.args, *given.kwonlyargs, given.vararg, given.kwarg]
    return [parameter.arg for parameter in every if parameter]


def uses_in_function(node: Definition, class_name: str) -> Uses:
    finder = _UseFinder(class_name)
    uses = finder.finish(finder.body(node))
    if any(use.role == WRITE for use in uses.chains):
        uses.memos = _memos_in(node)
    return uses


def _memos_in(function: Definition) -> list[str]:
    """The names, such as `CACHE` or `self.text`, that the code both tests and assigns."""
    asked, assigned = set[str](), set[str]()
    for node in ast.walk(function):
        if type(node) is ast.If:
            asked.update(map(dotted, ast.walk(node.test)))
        elif type(node) is ast.Assign:
            targets = (t.value if type(t) is ast.Subscript else t for t in node.targets)
            assigned.update(map(dotted, targets))
        elif type(node) is ast.Call and (called := dotted(node.func)).endswith(".get"):
            asked.add(called.removesuffix(".get"))
    return sorted((asked & assigned) - {""})


def uses_in(nodes: list[Any]) -> Uses:
    """The uses in module-level statements or expressions."""
    finder = _UseFinder("")
    finder.visit(nodes)
    return finder.finish({})


def with_nested(code: CodeType) -> Iterator[CodeType]:
    """Yield a code object and all the code objects nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


def uses_in_bytecode(code: CodeType) -> Uses:
    """The uses in a function without source: chains of attributes and constant keys."""
    found = Uses()
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    for nested in with_nested(code):
        instructions = [
            instruction
            for instruction in dis.get_instructions(nested)
            if instruction.opname != "EXTENDED_ARG"
        ]
        found.may_store_items |= any(
            instruction.opname == "STORE_SUBSCR" for instruction in instructions
        )
        for number, instruction in enumerate(instructions):
            verb, _, place = instruction.opname.partition("_")
            # From Python 3.13, one instruction may name two variables.
            name = instruction.argval[-1] if "LOAD_FAST" in place else instruction.argval
            is_outer = place in ("GLOBAL", "NAME") or (
                place == "DEREF" and name in code.co_freevars
            )
            is_parameter = place.startswith(("FAST", "DEREF")) and name in parameters
            if place in ("ATTR", "METHOD", "SUPER_ATTR"):
                found.attributes.add(name)
            elif is_outer and verb == "STORE":
                found.chains.append(Use(name, role=WRITE))
            elif (is_outer or is_parameter) and "LOAD" in instruction.opname and name[0] != "@":
                use = Use(name, scope=OUTER if is_outer else PARAMETER)
                found.chains.append(_extend_chain(use, instructions[number + 1 : number + 12]))
    return found


def _extend_chain(use: Use, following: list[dis.Instruction]) -> Use:
    """Extend a chain with the accesses that the following instructions make."""
    while following:
        instruction, *following = following
        after = following[0] if following else instruction
        if (
            instruction.opname in ("COPY", "DUP_TOP") and after.opname == "LOAD_ATTR"
        ):  # `x.name += 1`
            return use._replace(accesses=(*use.accesses, Access(after.argval)), role=WRITE)
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
            use = use._replace(accesses=(*use.accesses, Access(instruction.argval)))
            if instruction.opname == "STORE_ATTR":
                return use._replace(role=WRITE)
        elif instruction.opname == "LOAD_CONST" and (
            after.opname == "BINARY_SUBSCR" or after.argrepr == "[]"
        ):
            use = use._replace(
                accesses=(*use.accesses, Access(None, ast.Constant(instruction.argval)))
            )
            following = following[1:]
        else:
            break
    return use
