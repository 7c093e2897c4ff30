"""Splits a request into named parts, and describes how two requests differ."""

import difflib
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from evalckpt.text import brief

Parts = dict[str, str]  # texts, by the name that messages show
# A mask hides the parts of a line that should not count as a difference, such as dates.
Masks = Sequence[Callable[[str], str]]

_ID = re.compile(r"(^|[._])id$")
_MOST_LINES, _MOST_PARTS, _WIDTH = 6, 4, 120


def flattened(value: Any, name: str) -> Parts:
    """Return the texts and numbers in a value of JSON's types, by their paths."""
    if isinstance(value, dict) and value:
        inner = ((f"{name}.{key}" if name else str(key), one) for key, one in value.items())
    elif isinstance(value, list) and value:
        inner = ((f"{name}[{number}]", one) for number, one in enumerate(value))
    else:
        return {name: value if isinstance(value, str) else json.dumps(value)}
    return {path: text for key, one in inner for path, text in flattened(one, key).items()}


def request_parts(model: str, settings: Any, messages: Sequence[Any]) -> Parts:
    parts = {"model": model} | (flattened(settings, "") if settings else {})
    parts["model"], roles = model, Counter[str]()
    for message in messages:
        role = str(message.get("role"))
        roles[role] += 1
        name = f"{role} message" + f" {roles[role]}" * (roles[role] > 1)
        rest = {key: one for key, one in message.items() if key not in ("role", "content") and one}
        parts |= flattened(message.get("content") or "", name) | (
            flattened(rest, name) if rest else {}
        )
    # The ids of tool calls say nothing, and some libraries make them up.
    return {
        name: text for name, text in parts.items() if not ("message" in name and _ID.search(name))
    }


def differing(old: Parts, new: Parts) -> list[str]:
    """Return the names of the parts that differ."""
    return [name for name in {**old, **new} if old.get(name) != new.get(name)]


def describe(
    before: Parts, after: Parts, names: Sequence[str], prefix: str = "", masks: Masks = ()
) -> Iterator[str]:
    """Yield lines such as `model: gpt-4o -> gpt-4o-mini`, or a prompt's changed lines.

    Lines are compared through the first of `masks` that leaves a difference, or else the last.
    """
    for name in names[:_MOST_PARTS]:
        old, new = (side.get(name, "(not set)") for side in (before, after))
        label = prefix + brief(name)
        if "\n" not in old + new and len(old) + len(new) <= _WIDTH:
            yield f"{label}: {_shown(old)} -> {_shown(new)}"
            continue
        yield f"{label}:"
        lines = list(_changed_lines(old.split("\n"), new.split("\n"), masks))
        yield from lines[:_MOST_LINES]
        if len(lines) > _MOST_LINES:
            yield f"  and {len(lines) - _MOST_LINES:,} more lines"
    if len(names) > _MOST_PARTS:
        yield f"and {len(names) - _MOST_PARTS:,} more differences"


def _shown(text: str) -> str:
    return brief(text if text and text == " ".join(text.split()) else repr(text), _WIDTH)


def _changed_lines(old: list[str], new: list[str], masks: Masks) -> Iterator[str]:
    before, after = old, new
    for mask in masks:
        before, after = (list(map(mask, side)) for side in (old, new))
        if before != after:
            break
    for kind, a, a_end, b, b_end in difflib.SequenceMatcher(None, before, after).get_opcodes():
        if kind != "equal":
            removed, added = old[a:a_end], new[b:b_end]
            # A long line is shown from shortly before the place where it begins to differ.
            pairs = enumerate(zip("".join(removed[:1]), "".join(added[:1]), strict=False))
            common = min(len("".join(removed[:1])), len("".join(added[:1])))
            start = next((place for place, (x, y) in pairs if x != y), common) - 30
            for sign, lines in (("-", removed), ("+", added)):
                for number, line in enumerate(lines):
                    is_cut = not number and start > 20
                    yield f"  {sign} {_shown(f'...{line[start:]}' if is_cut else line)}"
