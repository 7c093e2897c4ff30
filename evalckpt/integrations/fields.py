"""Finding the field that someone means."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from evalckpt.analysis.plain import members
from evalckpt.errors import BadInput


def _loosely(name: object) -> str:
    return re.sub(r"[\s_-]+", " ", str(name)).strip().casefold()


def resolve(name: str, fields: Iterable[str]) -> str:
    """The field of that name, or the only one that differs from it in case or spacing."""
    known = list(fields)
    fits = [name] if name in known else [f for f in known if _loosely(f) == _loosely(name)]
    if len(fits) > 1:
        raise BadInput(f"The field {name!r} could be any of {fits}. Spell it exactly.")
    if not fits:
        raise BadInput(f"There is no field {name!r}. The fields are {known[:30]}.")
    return fits[0]


def field_of(example: Any, name: str) -> Any:
    fields: Mapping[str, Any] = members(example) or {}
    value = fields[resolve(name, fields)]
    if value is None or (
        isinstance(value, float) and math.isnan(value)
    ):  # pandas spells a gap as NaN.
        raise BadInput(f"The field {name!r} has no value in this example.")
    return value
