"""Finds a field by a loosely spelled name, or a value by a path such as `choices.text[0]`."""

import re
from collections.abc import Iterable
from typing import Any

from evalckpt.analysis.plain import members
from evalckpt.datasets.cells import as_list, is_gap, parse_cell
from evalckpt.errors import BadInput

_LINK = re.compile(r"\[(-?\d{1,9})\]|\[[\"']?([^\]\"']+)[\"']?\]|\.([^.\[]+)")


def _normalized(name: object) -> str:
    return re.sub(r"[\s_-]+", " ", str(name)).strip().casefold()


def matching(name: str, fields: list[str]) -> list[str]:
    return [name] if name in fields else [f for f in fields if _normalized(f) == _normalized(name)]


def resolve(name: str, fields: Iterable[str]) -> str:
    """Return the field called `name`, or the only field that differs in case or spacing."""
    fits = matching(name, known := list(fields))
    if len(fits) > 1:
        raise BadInput(f"The field {name!r} could be any of {fits}. Spell it exactly.")
    if not fits:
        raise BadInput(f"There is no field {name!r}. The fields are {known[:30]}.")
    return fits[0]


def root_of(path: str, fields: Iterable[str]) -> str:
    """Return the longest start of `path` that names a field. A field's name may contain dots."""
    known = list(fields)
    ends = [len(path), *(mark.start() for mark in reversed(list(re.finditer(r"[.\[]", path))))]
    return next((path[:end] for end in ends if matching(path[:end], known)), path[: ends[-1]])


def has_root(path: str, fields: Iterable[str]) -> bool:
    return bool(matching(root_of(path, known := list(fields)), known))


def _follow(value: Any, link: str, path: str) -> Any:
    """Follow one index or name of a path. A name applied to a list is applied to each item."""
    if (items := as_list(value := parse_cell(value))) is not None:
        if not re.fullmatch(r"-?\d+", link):
            return [_follow(item, link, path) for item in items]
        if not -len(items) <= int(link) < len(items):
            raise BadInput(f"{path} is past the end of a list of {len(items)}, counted from 0.")
        return items[int(link)]
    if (fields := members(value)) is None:
        raise BadInput(f"{path} leads to {value!r:.40}, which has no member {link!r}.")
    return fields[resolve(link, fields)]


def field_of(example: Any, path: str) -> Any:
    """Return the value at `path` in an example. A missing value is an error."""
    fields = members(example) or {}
    root = path if path in fields else root_of(path, fields)
    value = fields[resolve(root, fields)]
    for link in _LINK.findall(path, len(root)):
        value = None if is_gap(value) else _follow(value, "".join(link), path)
    if is_gap(value):
        raise BadInput(f"The field {path!r} has no value in this example.")
    return value
