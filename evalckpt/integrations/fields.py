"""Finding the field that someone means, or the value at a path such as `choices.text[0]`."""

import math
import re
from collections.abc import Iterable
from typing import Any

from evalckpt.analysis.plain import members
from evalckpt.errors import BadInput

_LINK = re.compile(r"\[(-?\d{1,9})\]|\[[\"']?([^\]\"']+)[\"']?\]|\.([^.\[]+)")


def _loosely(name: object) -> str:
    return re.sub(r"[\s_-]+", " ", str(name)).strip().casefold()


def _fits(name: str, fields: list[str]) -> list[str]:
    return [name] if name in fields else [f for f in fields if _loosely(f) == _loosely(name)]


def resolve(name: str, fields: Iterable[str]) -> str:
    """The field of that name, or the only one that differs from it in case or spacing."""
    fits = _fits(name, known := list(fields))
    if len(fits) > 1:
        raise BadInput(f"The field {name!r} could be any of {fits}. Spell it exactly.")
    if not fits:
        raise BadInput(f"There is no field {name!r}. The fields are {known[:30]}.")
    return fits[0]


def root_of(path: str, fields: Iterable[str]) -> str:
    """The start of a path that names a field. A field's own name may have dots in it."""
    known = list(fields)
    ends = [len(path), *(mark.start() for mark in reversed(list(re.finditer(r"[.\[]", path))))]
    return next((path[:end] for end in ends if _fits(path[:end], known)), path[: ends[-1]])


def has_root(path: str, fields: Iterable[str]) -> bool:
    return bool(_fits(root_of(path, known := list(fields)), known))


def as_list(value: Any) -> list[Any] | None:
    """Also an array, as pandas reads a list from Parquet."""
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    is_array = bool(getattr(value, "shape", None)) and hasattr(value, "tolist")
    is_listed = isinstance(value, list | tuple) and members(value) is None
    return value.tolist() if is_array else list(value) if is_listed else None


def is_gap(value: Any) -> bool:
    """pandas spells one as NaN, or as NA."""
    is_nan = isinstance(value, float) and math.isnan(value)
    return value is None or is_nan or type(value).__name__ == "NAType"


def _follow(value: Any, link: str, path: str) -> Any:
    """A name goes into each item of a list."""
    if (items := as_list(value)) is not None:
        if not re.fullmatch(r"-?\d+", link):
            return [_follow(item, link, path) for item in items]
        if not -len(items) <= int(link) < len(items):
            raise BadInput(f"{path} is past the end of a list of {len(items)}, counted from 0.")
        return items[int(link)]
    if (fields := members(value)) is None:
        raise BadInput(f"{path} leads to {value!r:.40}, which has no member {link!r}.")
    return fields[resolve(link, fields)]


def field_of(example: Any, path: str) -> Any:
    fields = members(example) or {}
    root = path if path in fields else root_of(path, fields)
    value = fields[resolve(root, fields)]
    for link in _LINK.findall(path, len(root)):
        value = None if is_gap(value) else _follow(value, "".join(link), path)
    if is_gap(value):
        raise BadInput(f"The field {path!r} has no value in this example.")
    return value
