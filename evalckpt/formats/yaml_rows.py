"""Reads rows from YAML. A value such as `no`, `007` or `1.10` stays the text that was written."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from evalckpt.errors import BadInput
from evalckpt.extras import require
from evalckpt.formats.json_rows import Rows, unwrapped

_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}


def _scalar(text: str) -> Any:
    """Return a null, a boolean, or a number that is written back the same. The rest is text."""
    if text in _WORDS:
        return _WORDS[text]
    with suppress(ValueError):
        if text[-1].isdigit() and json.dumps(number := json.loads(text)) == text:
            return number
    return text


def _value(node: Any, label: str, seen: set[int]) -> Any:
    place = f"{label}, line {node.start_mark.line + 1}"
    if id(node) in seen:  # With aliases, a small file could expand until memory runs out.
        raise BadInput(f"{place} is used again through an alias. Write the value out each time.")
    seen.add(id(node))
    if node.id == "scalar":
        return node.value if node.style else _scalar(node.value)
    if node.id == "sequence":
        return [_value(item, label, seen) for item in node.value]
    fields = {}
    for name, member in node.value:
        if name.id != "scalar" or name.value in fields:
            raise BadInput(f"{place} has a field whose name is repeated or is not text. Rename it.")
        fields[name.value] = _value(member, label, seen)
    return fields


def parse(text: str, label: str, is_row: Callable[[Any], bool]) -> Rows:
    """Return the rows of a list, of a mapping that holds them, or of a series of documents."""
    yaml = require("yaml", "A YAML dataset", "pyyaml")
    seen: set[int] = set()
    try:
        nodes = [node for node in yaml.compose_all(text, yaml.BaseLoader) if node.value != ""]
        is_list = len(nodes) == 1 and nodes[0].id == "sequence"
        nodes = nodes[0].value if is_list else nodes
        rows = [_value(node, label, seen) for node in nodes]
    except RecursionError:
        raise BadInput(f"{label} is nested too deep. Mend the file.") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{label}, line {mark.line + 1}" if mark else label
        reason = getattr(error, "problem", None) or getattr(error, "reason", error)
        raise BadInput(f"{place} is not valid YAML ({reason}). Mend the file.") from None
    if len(rows) == 1 and not is_list and not is_row(rows[0]):
        if type(rows[0]) is not dict:
            raise BadInput(f"{label} holds one value and no rows. Write its rows as a list.")
        return unwrapped(rows[0], label), None
    return rows, [node.start_mark.line + 1 for node in nodes]
