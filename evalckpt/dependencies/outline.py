"""Hashes a function's outline: its syntax tree without comments, types, logging and addresses.

None of those can change an output, so editing them must not change the fingerprint.
"""

import ast
import re
from collections.abc import Iterable
from functools import partial
from typing import Any

from evalckpt.dependencies.operational import UNKNOWN, why_operational, without_location
from evalckpt.records.encoding import digest

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
DEF_AND_CLASS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)

_IGNORED_FIELDS = frozenset({"ctx", "kind", "type_comment", "type_params", "returns", "annotation"})
_LOGGING = re.compile(
    r"print|((time|asyncio)\.)?sleep|warnings\.warn|tqdm\.write|traceback\.print_exc|wandb\.log"
    r"|(\w+\.)*_*(\w+_)?(log|logger|logging)\.(debug|info|warn|warning|error|exception|critical|log)",
    re.IGNORECASE,
)
_LOG_FILE = re.compile("(?<![a-z])(logs?|logfile|trace|audit)(?![a-z])", re.IGNORECASE)
_PLAIN_CALLS = re.compile(
    r"(.*\.)?(len|str|repr|int|float|round|min|max|sum|type|format|join|get|dumps|strip|time|now"
    r"|current|random|uniform|perf_counter|monotonic|getpid|isoformat|strftime|write|dump|flush|print)"
)


def dotted(node: ast.AST) -> str:
    """Return `a.b.c` as text. A call or other expression before the first dot is left out."""
    if isinstance(node, ast.Attribute):
        return f"{dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def open_mode(call: ast.Call) -> str:
    """The mode of `open(path, mode)` or `path.open(mode)`."""
    modes = [*call.args[:2], *(k.value for k in call.keywords if k.arg == "mode")]
    texts = [m.value for m in modes if isinstance(m, ast.Constant) and isinstance(m.value, str)]
    return next((text for text in texts if re.fullmatch("[rwaxbt+]{1,3}", text)), "r")


def _has_no_side_effects(nodes: Iterable[ast.AST]) -> bool:
    """Whether the nodes only compute and print values, as the arguments of a log call do."""
    return not any(
        isinstance(inner, ast.NamedExpr | ast.Await | ast.Yield | ast.YieldFrom)
        or (isinstance(inner, ast.Call) and not _PLAIN_CALLS.fullmatch(dotted(inner.func)))
        for node in nodes
        for inner in ast.walk(node)
    )


def _is_logging(call: ast.AST) -> bool:
    if not isinstance(call, ast.Call) or not _LOGGING.fullmatch(dotted(call.func)):
        return False
    files = [dotted(keyword.value) for keyword in call.keywords if keyword.arg == "file"]
    return set(files) <= {"sys.stderr", "sys.stdout"} and _has_no_side_effects(call.args)


def _appends_to_a_log(node: ast.With) -> bool:
    call = node.items[0].context_expr
    if node.items[1:] or not isinstance(call, ast.Call) or not dotted(call.func).endswith("open"):
        return False
    is_plain = all(isinstance(statement, ast.Expr) for statement in node.body)
    is_log = _LOG_FILE.search(ast.unparse(call))  # Any other file may be a program to run.
    return bool(is_log) and "a" in open_mode(call) and is_plain and _has_no_side_effects(node.body)


def why_setting_is_dropped(name: object, value: ast.AST) -> str | None:
    """Why `name=value` in a call, or `name: value` in a dict, is operational, if it is."""
    given = value.value if isinstance(value, ast.Constant) else UNKNOWN
    return why_operational(name, given, partial(hash_of, value)) if isinstance(name, str) else None


def why_dropped(node: Any) -> str | None:
    """Why a statement or a keyword argument cannot change an output, if it cannot."""
    kind = type(node)
    if kind is ast.Expr:
        if type(node.value) is ast.Constant:
            return "a comment"
        call = node.value.value if type(node.value) is ast.Await else node.value
        return "logging or waiting" if _is_logging(call) else None
    if kind is ast.keyword:
        return why_setting_is_dropped(node.arg, node.value)
    if kind is ast.If and all(map(why_dropped, node.body + node.orelse)):
        return "logging or waiting" if _has_no_side_effects([node.test]) else None
    if kind is ast.With and _appends_to_a_log(node):
        return "logging or waiting"
    return "a comment" if kind is ast.Pass else None


def _dump(node: Any) -> Any:
    """Convert a syntax tree to nested lists, without the nodes that cannot change an output."""
    kind = type(node)
    if kind is ast.Name:
        return node.id
    if kind is list:
        return [_dump(item) for item in node if not why_dropped(item)]
    if kind is ast.Constant:
        value = node.value
        if type(value) is int:
            return hex(value)
        return ascii(without_location(value) if type(value) is str else value)
    if not issubclass(kind, ast.AST):
        return ascii(node)
    if kind is ast.JoinedStr:
        return ["f", *(_dump(v) for v in node.values if getattr(v, "value", None) != "")]
    if kind is ast.AnnAssign and node.value:
        return _dump(ast.Assign([node.target], node.value))
    if kind is ast.Assign and type(node.value) is ast.Constant:
        name = dotted(node.targets[0])
        if why_setting_is_dropped(name.rpartition(".")[2], node.value):
            return name
    if (kind is ast.ClassDef and node.bases) or getattr(node, "decorator_list", None):
        # The definition may be a schema or a tool, whose docstring and types are a prompt.
        types = filter(None, (getattr(inner, "annotation", None) for inner in ast.walk(node)))
        words = (ast.get_docstring(node) or "").split()
        return [
            node.name,
            words,
            _dump([*types, *node.decorator_list]),
            _dump(node.body),
            _dump(getattr(node, "bases", None) or getattr(node, "args", None)),
        ]
    if kind is ast.Dict:
        pairs = zip(node.keys, node.values, strict=True)
        return [
            [_dump(key), _dump(value)]
            for key, value in pairs
            if not why_setting_is_dropped(getattr(key, "value", None), value)
        ]
    # Empty fields are left out: newer Pythons add fields, which older syntax leaves empty.
    dumped = [(n, _dump(getattr(node, n, None))) for n in node._fields if n not in _IGNORED_FIELDS]
    return [kind.__name__, [pair for pair in dumped if pair[1] not in ("None", [])]]


def hash_of(node: Any) -> str:
    """Hash a syntax tree. The result is the same on every Python version."""
    return digest(repr(_dump(node)))


def hash_of_function(node: Definition) -> str:
    """Hash the parameter names and the body. Decorators and defaults are followed as values."""
    arguments = node.args
    names = [*arguments.posonlyargs, *arguments.args, arguments.vararg, *arguments.kwonlyargs]
    return hash_of([[name and name.arg for name in [*names, arguments.kwarg]], node.body])
