"""Reads a table's cell as a list or a dict, even if JSON, pandas or numpy wrote it out as text.

Rows keep such cells as text. They are read only where a list is wanted, so a formula that looks
like a list is never changed, and neither is an example's hash.
"""

import ast
import json
import math
import re
from contextlib import suppress
from typing import Any

from evalckpt.analysis.plain import members

_STRING = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_TOKEN = re.compile(rf"{_STRING}|[\w.+<>-]+|\S")
_CONSTANTS = {"nan": "None", "<NA>": "None", "null": "None"}
_NUMPY_CALL = re.compile(r"(np\.)?array|np\.(str_|bool_?|u?int\d+|float\d+)")
_PARSE_ERRORS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


def as_list(value: Any) -> list[Any] | None:
    """Return the items of a list, tuple, set or array, or None for any other value."""
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    is_array = bool(getattr(value, "shape", None)) and hasattr(value, "tolist")
    is_listed = isinstance(value, list | tuple) and members(value) is None
    return value.tolist() if is_array else list(value) if is_listed else None


def is_gap(value: Any) -> bool:
    """Tell whether a value is missing: None, or the NaN or NA that pandas uses."""
    is_nan = isinstance(value, float) and math.isnan(value)
    return value is None or is_nan or type(value).__name__ == "NAType"


def _with_commas(text: str) -> str:
    """Add the commas that numpy leaves out. Python would join `'a' 'b'` into one string."""
    tokens: list[str] = []
    for token in _TOKEN.findall(text):
        if tokens and tokens[-1] not in "[{(,:=" and token not in "]})(,:=":
            tokens.append(",")
        tokens.append(_CONSTANTS.get(token, token))
    return " ".join(tokens)


def _value(node: ast.expr | None) -> Any:
    if isinstance(node, ast.Call) and node.args and _NUMPY_CALL.fullmatch(ast.unparse(node.func)):
        return _value(node.args[0])
    if isinstance(node, ast.List | ast.Tuple):
        return [_value(item) for item in node.elts]
    if isinstance(node, ast.Dict):
        return dict(zip(map(_value, node.keys), map(_value, node.values), strict=True))
    if node is None or isinstance(node, ast.Set) or (value := ast.literal_eval(node)) is ...:
        raise ValueError("not a value that a table's writer gives")
    return value


def parse_cell(value: Any) -> Any:
    """Return the list or dict that a text spells out. Any other value is returned unchanged."""
    if not isinstance(value, str) or not (text := value.strip()).startswith(("[", "{", "array([")):
        return value
    with suppress(*_PARSE_ERRORS):
        return json.loads(text)
    if re.search(r"\\[^\\'\"nrtxuU]", text.replace("\\\\", "")):  # LaTeX, and not an escape
        return value
    with suppress(*_PARSE_ERRORS):
        parsed = _value(ast.parse(_with_commas(text), mode="eval").body)
        return parsed if text[-1] == {"[": "]", "{": "}", "a": ")"}[text[0]] else value
    return value


def items_in(value: Any, *, numbers: bool = False) -> list[Any] | None:
    """Return the items of a list, or of a text that spells out a list of quoted texts.

    A text such as `[1, 2]` may be an interval or a vector, so it is a list only with `numbers`.
    """
    if not isinstance(value, str):
        return as_list(value)
    if not isinstance(items := parse_cell(value), list):
        return None
    kinds = {type(item) for item in items if not is_gap(item)}
    return items if kinds and kinds <= ({str, int, float} if numbers else {str}) else None
