"""Converts values to JSON's types or to text, for other tools. The conversion is one-way."""

import datetime as dt
import io
import math
from base64 import b64encode
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from evalckpt.records import objects
from evalckpt.records.tags import REGISTERED, form_of
from evalckpt.text import encodable

_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


def members(value: Any) -> Mapping[str, Any] | None:
    """The fields of a dict or an object, if it has some and all their names are strings."""
    if type(value) is not dict:
        family = objects.family_of(type(value))
        if family not in (None, "enum"):
            value = objects.fields_of(value, str(family))
        elif not isinstance(value, Mapping):
            return None
    return value if value and all(type(name) is str for name in value) else None


def to_plain(value: Any) -> Any:
    """Convert any value to one that `json.dumps` accepts."""
    kind = type(value)
    if kind is str:
        return encodable(value)
    if value is None or kind is bool:
        return value
    if kind is int:
        return value if value.bit_length() < 14_000 else hex(value)  # Python's limit on digits
    if kind is float:
        return value if math.isfinite(value) else _NOT_FINITE[repr(value)]
    if family := objects.family_of(kind):
        return to_plain(objects.fields_of(value, family))
    if isinstance(value, Mapping):
        named = {to_text(name): to_plain(member) for name, member in value.items()}
        # Keys such as 1 and "1" collide in JSON, so such a dict becomes a list of pairs.
        return named if len(named) == len(value) else to_plain(list(value.items()))
    if isinstance(value, list | tuple | deque):
        return [to_plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(to_plain, value), key=to_text)
    return _leaf(value)


def _leaf(value: Any) -> Any:
    if isinstance(value, bytes | bytearray):
        return b64encode(value).decode()
    if isinstance(value, dt.date | dt.time):
        return value.isoformat()
    form = form_of(type(value))
    if form and form.tag.startswith(REGISTERED):
        return to_plain(form.reduce(value))
    if (
        form
        and form.tag in ("array", "scalar")
        and type(items := value.tolist()) is not type(value)
    ):
        return to_plain(items)
    if form and form.tag == "image":
        with suppress(OSError, ValueError):  # PNG lacks some modes.
            value.save(png := io.BytesIO(), "PNG")
            return f"data:image/png;base64,{b64encode(png.getvalue()).decode()}"
        return f"<{value.mode} image, {value.width} x {value.height}>"
    return encodable(str(value))


def to_text(value: Any) -> str:
    """Return a string unchanged, and any other value as JSON."""
    plain = to_plain(value)
    return plain if type(plain) is str else msgspec.json.encode(plain).decode()
