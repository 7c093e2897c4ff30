"""Recognises a `Chat` whose prompts are filled just as version 1 filled them.

Version 1 left a piece such as `{x[0]}` in the prompt as text. Today that piece is an index into the
field `x`, and the `Chat` has other settings because of that. If no example has such a field, the
piece is still text, so the run's saved outputs still hold.
"""

import re
from collections.abc import Iterable
from copy import copy
from typing import Any

from evalckpt.dependencies.fingerprints import Declared

_START_OF_INDEX = re.compile(r"(\{\w(?:[\w .-]*\w)?)\[")
_TOKEN = re.compile(r"\{\{|\}\}|\{(\w(?:[\w .-]*\w)?)\}")


def with_fields_marked(template: str) -> str:
    """Return a template as version 1 read it, with each field's name between two NULs."""
    has_doubles = "{{" in template
    return _TOKEN.sub(
        lambda m: f"\0{m[1]}\0" if m[1] else m[0][: 1 if has_doubles else 2], template
    )


def chat_without_indexes(task: Any, field_names: Iterable[tuple[str, ...]]) -> Declared | None:
    """Return a copy of a `Chat` that takes its unused indexes for text.

    `field_names` has the names of each example's fields. The copy gives its settings and fields as
    version 1 had them, and must not be called. The result is None if the task is not a `Chat`, or
    if the copy would name the same fields as the task.
    """
    texts = getattr(task, "_texts", {})
    indexed = {name: text for name, text in texts.items() if _START_OF_INDEX.search(text or "")}
    if not indexed or task._is_jinja:
        return None
    plain, shapes = copy(task), set(field_names)
    for name, text in indexed.items():
        prompt = getattr(task, f"_{name}")
        as_text = type(prompt)(_START_OF_INDEX.sub(r"\1(", text))  # Only a bracket opens an index.
        if all(prompt.fields(names) == as_text.fields(names) for names in shapes):
            setattr(plain, f"_{name}", as_text)
    return None if plain.fields == task.fields else plain
