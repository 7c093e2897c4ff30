"""Recognises a function that keeps its result in memory, and so may not read a file again."""

from functools import lru_cache
from types import FunctionType
from typing import Any

from evalckpt.dependencies import members
from evalckpt.dependencies.findings import Findings, Visit
from evalckpt.dependencies.fingerprints import Cache
from evalckpt.dependencies.members import ABSENT
from evalckpt.dependencies.project import namespace_of

_MAX_WRAPPERS = 10
_LRU_CACHE: Any = type(lru_cache(lambda: None))


def note_decorator(found: Findings, wrapper: Any, function: Any) -> None:
    """Record `function` as a cache if `wrapper` is what `functools.cache` made of it."""
    if type(wrapper) is _LRU_CACHE:
        for _ in range(_MAX_WRAPPERS):
            inner = members.wrapped_by(function)
            function = function if inner is None else inner
        if type(function) is FunctionType:
            is_empty = not wrapper.cache_info().currsize
            found.dependencies.caches.append(Cache(function, is_empty, wrapper.cache_clear))


def note_memos(found: Findings, visit: Visit, memos: list[str]) -> None:
    """Record the function as a cache if it may keep its result somewhere that outlives a call.

    `memos` has the dotted names that the function both tests and assigns.
    """
    held = [value for memo in memos if (value := _value_of(visit, memo)) is not ABSENT]
    if held:
        is_empty = all(v is None or (type(v) in (dict, list, str) and not v) for v in held)
        found.dependencies.caches.append(Cache(visit.function, is_empty, None))


def _value_of(visit: Visit, memo: str) -> Any:
    root, *names = memo.split(".")
    function, code = visit.function, visit.function.__code__
    if root in visit.given and names:
        value = visit.given[root].value
    elif root in code.co_freevars:
        value = members.closure_of(function).get(root, ABSENT)
    else:
        is_local = root in (*code.co_varnames, *code.co_cellvars)
        value = ABSENT if is_local else function.__globals__.get(root, ABSENT)
    for name in names if value is not ABSENT else ():
        value = (namespace_of(value) or members.own_attributes(value)).get(name)
    return value
