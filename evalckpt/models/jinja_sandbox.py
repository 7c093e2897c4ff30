"""Jinja's sandbox, with limits on the work that one prompt may take.

Jinja's own sandbox keeps a template from reaching Python, but not from looping for hours or
filling the memory. Importing this module imports Jinja.
"""

import re
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextvars import ContextVar
from functools import wraps
from typing import Any

from jinja2 import StrictUndefined, Template, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

MAX_ITERATIONS = 1_000_000  # of all loops together
MAX_SIZE = 50_000_000  # the characters or items of the prompt, and of each value on the way
MAX_SECONDS = 5  # of processor time, for recursion and whatever else the counts miss
_MAX_BITS = 100_000  # generous, since Python refuses to print far smaller integers
_SEQUENCES = (str, bytes, list, tuple)
# The filters, methods and functions that take the size of their result as an argument.
_PADDING = frozenset("batch center expandtabs indent ljust rjust slice to_bytes zfill".split())
_WIDTH = re.compile(r"(?:%(?:\([^()]*\))?|:[^{}\d]{0,4})[-+ #]*(\d*)(?:\.(\d+))?")


class TooMuchWork(Exception):
    """A template has passed a limit, which the message names."""


class _Work:
    """What one rendering has used so far."""

    def __init__(self) -> None:
        self.iterations = 0
        self.deadline = time.thread_time() + MAX_SECONDS


# It is unset while a template is compiled, so that Jinja gives up on working out constants there.
_WORK: ContextVar[_Work] = ContextVar("evalckpt_template_work")


def _check_time() -> None:
    if time.thread_time() > _WORK.get().deadline:
        raise TooMuchWork(f"it takes more than the limit of {MAX_SECONDS} s of processor time")


def _check_size(size: int) -> None:
    if size > MAX_SIZE:
        raise TooMuchWork(f"it makes a value beyond the limit of {MAX_SIZE:,} characters or items")


def _size_of(value: Any, known: dict[int, int]) -> int:
    """Return roughly how long a value is when printed. `known` has containers' sizes by id."""
    if isinstance(value, str | bytes):
        return len(value) or 1
    if not isinstance(value, list | tuple | dict):
        return 1
    if id(value) not in known:
        known[id(value)] = 1  # in case it contains itself
        members = [*value, *value.values()] if isinstance(value, dict) else value
        known[id(value)] += sum(_size_of(member, known) for member in members)
    return known[id(value)]


def _printable(value: Any) -> Any:
    """Return a value that is about to be printed, unless its text would be too long."""
    if type(value) is not str:
        _check_size(_size_of(value, {}))
    return value


def _counted(items: Iterable[Any]) -> Iterator[Any]:
    work = _WORK.get()
    for item in items:
        work.iterations += 1
        if work.iterations > MAX_ITERATIONS:
            raise TooMuchWork(f"its loops pass the limit of {MAX_ITERATIONS:,} iterations")
        if not work.iterations % 16:
            _check_time()
        yield item


def _joined(pieces: Iterable[str]) -> str:
    kept, size = [], 0
    for piece in pieces:
        size += len(piece)
        _check_size(size)
        kept.append(piece)
    return "".join(kept)


def _expected_size(name: str, subject: Any, arguments: list[Any]) -> int:
    """Estimate the result of a filter or method that can return far more than it is given."""
    largest = max((abs(value) for value in arguments if type(value) is int), default=0)
    texts = [value for value in arguments if isinstance(value, str)]
    if name in _PADDING:
        is_repeated = name in ("indent", "expandtabs") and isinstance(subject, str)
        repeats = subject.count("\n" if name == "indent" else "\t") + 1 if is_repeated else 1
        return max([largest, *map(len, texts)]) * repeats
    if name == "join" and isinstance(subject, Sized):
        return _size_of(subject, {}) + len(subject) * sum(map(len, texts))
    if name == "replace" and isinstance(subject, str) and len(texts) == 2:
        return min(subject.count(texts[0]), largest or MAX_SIZE) * len(texts[1])
    if name in ("format", "format_map") and isinstance(subject, str):
        widths = [int(digits[:12] or 0) for pair in _WIDTH.findall(subject) for digits in pair]
        takes_widths = "*" in subject or "}}" in subject  # as in "%*d" and "{:{}}"
        return sum(widths) + _size_of(arguments, {}) + (largest if takes_widths else 0)
    if name == "generate_lorem_ipsum":
        return largest * max(largest, 1000)
    if name in ("string", "pprint", "tojson"):
        return _size_of(subject, {})
    return 0


def _checked_result(value: Any) -> Any:
    if isinstance(value, _SEQUENCES):
        _check_size(len(value))
    return value


def _limited_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = 1 if hasattr(function, "jinja_pass_arg") else 0  # Jinja passes its context first.

    @wraps(function)
    def limited(*args: Any, **kwargs: Any) -> Any:
        _check_time()
        subject, *arguments = args[first:]
        if name == "join" and isinstance(subject, Iterator):
            subject = list(_counted(subject))
        values = [*arguments, *kwargs.values()]
        if name == "round" and values and isinstance(values[0], int):
            _check_integer("**", 10, abs(values[0]))
        _check_size(_expected_size(name, subject, values))
        return _checked_result(function(*args[:first], subject, *arguments, **kwargs))

    return limited


def _filtered(node: nodes.Node, name: str, *arguments: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(node, name, list(arguments), [], None, None, lineno=node.lineno)


def _as_shown(node: nodes.Expr) -> nodes.Filter:
    return _filtered(node, "_shown", nodes.Const(node.name if type(node) is nodes.Name else ""))


class _AddChecks(NodeTransformer):
    """Routes loops and `~` through filters, since the sandbox has no hook for either.

    Values that are printed or joined also go through a filter, which can replace images.
    """

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        self.generic_visit(node)
        node.nodes = [n if type(n) is nodes.TemplateData else _as_shown(n) for n in node.nodes]
        return node

    def visit_Filter(self, node: nodes.Filter) -> nodes.Node:
        self.generic_visit(node)
        if node.name == "join" and node.node and len(node.args) < 2 and not node.kwargs:
            node.node = _filtered(node.node, "_each_shown")
        return node

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = _filtered(node.iter, "_counted")
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        operands = nodes.List(node.nodes, lineno=node.lineno)
        return _filtered(_filtered(operands, "_shown_unless_text"), "join")


class Sandbox(ImmutableSandboxedEnvironment):
    """Compiles templates that `render` can fill within the limits.

    `shown` is called with each value that is about to become text, and with the variable's name
    if there is one. Its result is used in place of the value.
    """

    intercepted_binops = frozenset({"*", "**", "+", "%"})
    concat = staticmethod(_joined)

    def __init__(self, filters: dict[str, Callable[..., Any]], shown: Callable[..., Any]) -> None:
        super().__init__(undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
        self.filters = {
            name: _limited_filter(name, function)
            for name, function in (self.filters | filters).items()
        }
        self.filters["_counted"] = _counted
        self.filters["_shown"] = lambda value, name: shown(_printable(value), name)
        self.filters["_each_shown"] = lambda items: [
            shown(_printable(item)) for item in _counted(items)
        ]
        # `~` may be building a path, so a text stays a text there.
        self.filters["_shown_unless_text"] = lambda items: [
            item if isinstance(item, str) else shown(_printable(item)) for item in items
        ]

    def limited_template(self, source: str) -> Template:
        tree = _AddChecks().visit(self.parse(source))
        return self.from_string(tree.set_environment(self))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        _check_time()
        if isinstance(left, int) and isinstance(right, int):
            _check_integer(operator, left, right)
        elif operator == "*":
            times, repeated = (left, right) if isinstance(left, int) else (right, left)
            if isinstance(times, int) and isinstance(repeated, _SEQUENCES):
                _check_size(times * _size_of(repeated, {}))
        elif operator == "%":
            values = list(right) if isinstance(right, tuple) else [right]
            _check_size(_expected_size("format", left, values))
        return _checked_result(super().call_binop(context, operator, left, right))

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _check_time()
        method = getattr(function, "__wrapped__", function)  # The sandbox wraps `str.format`.
        name, subject = getattr(method, "__name__", ""), getattr(method, "__self__", None)
        if name == "join" and isinstance(subject, str) and len(args) == 1:
            args = (args[0] if isinstance(args[0], Sized) else list(_counted(args[0])),)
            _check_size(_expected_size(name, args[0], [subject]))
        else:
            _check_size(_expected_size(name, subject, [*args, *kwargs.values()]))
        return _checked_result(super().call(context, function, *args, **kwargs))


def _check_integer(operator: str, left: int, right: int) -> None:
    if operator == "**":
        bits = (abs(left).bit_length() - 1) * right if left else 0
    else:
        bits = left.bit_length() + right.bit_length()
    if bits > _MAX_BITS:
        raise TooMuchWork(f"it makes an integer beyond the limit of {_MAX_BITS:,} bits")


def render(template: Template, values: dict[str, Any]) -> str:
    """Fill a template of a `Sandbox`, or raise `TooMuchWork`."""
    token = _WORK.set(_Work())
    try:
        return template.render(values)
    except RecursionError:
        raise TooMuchWork("it calls itself beyond Python's limit on recursion") from None
    finally:
        _WORK.reset(token)
