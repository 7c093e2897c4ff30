"""Lays out chat messages as turns, in the formats of OpenAI's two APIs, Anthropic and Inspect."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from evalckpt.analysis.plain import members, to_plain, to_text

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "human", "ai", "model")
_TEXTS = ("text", "input_text", "output_text", "summary_text")
_THOUGHTS = ("thinking", "reasoning", "redacted_thinking")
_CALLS = ("tool_use", "server_tool_use", "function_call", "function")
_RESULTS = ("tool_result", "function_call_output")
_PICTURES = ("image", "image_url", "input_image")
_BLOCKS = (*_TEXTS, *_THOUGHTS, *_CALLS, *_RESULTS, *_PICTURES)
# Fields of a message that are not listed under "more".
_HIDDEN_FIELDS = {"role", "content", "id", "type", "name", "tool_call_id", "status", "function"}


@dataclass
class Box:
    """Content with a heading, such as a turn, a tool call or an error."""

    kind: str  # a CSS class, which must never be a user's text
    heading: str
    content: Any
    note: str = ""
    is_code: bool = False


class Parts(list[Any]):
    """Values that are shown one below the other, without numbering."""


def _kind(value: Any) -> Any:
    kind = (members(value) or {}).get("type")
    return kind if isinstance(kind, str) else None


def _is_message(value: Any) -> bool:
    fields = members(value) or {}
    return isinstance(fields.get("role"), str) and not fields.keys().isdisjoint(
        ("content", "tool_calls")
    )


def _call(call: Any) -> Box:
    fields = members(call) or {"arguments": call}
    function = members(fields.get("function")) or fields
    arguments = function.get("arguments", function.get("input", ""))
    if not isinstance(arguments, str):  # A text stays as it is, since parsing changes numbers.
        arguments = json.dumps(to_plain(arguments), ensure_ascii=False, indent=1)
    name = function.get("name") or fields.get("function") or "a tool"
    return Box(
        "call",
        f"calls {to_text(name)}",
        arguments,
        _first_field(fields, "call_id", "id"),
        is_code=True,
    )


def _first_field(fields: Mapping[str, Any], *names: str) -> str:
    return next((to_text(fields[name]) for name in names if fields.get(name)), "")


def _block(block: Any) -> Any:
    """Lay out one block of a message's content."""
    fields, kind = members(block) or {}, _kind(block)
    if kind in _TEXTS and "text" in fields:
        return fields["text"]
    if kind in _THOUGHTS:
        found = next(
            filter(None, map(fields.get, ("thinking", "reasoning", "summary"))), "(withheld)"
        )
        return Box("reasoning", "reasoning", _content(found))
    if kind in _CALLS and not fields.keys().isdisjoint(("arguments", "input", "id")):
        return _call(block)
    if kind in _RESULTS:
        css_class, heading = (
            ("error", "tool error") if fields.get("is_error") else ("result", "tool result")
        )
        content = _content(fields.get("content", fields.get("output")))
        return Box(css_class, heading, content, _first_field(fields, "tool_use_id", "call_id"))
    if kind in _PICTURES:
        source = next(filter(None, map(fields.get, ("image_url", "source", "image"))), "")
        inner = members(source) or {}
        return inner.get("url") or inner.get("data") or source
    return Parts([turn(block)]) if _is_message(block) else _unknown_block(fields) or block


def _unknown_block(fields: Mapping[str, Any]) -> Box | None:
    """Show a block of an unknown type with all its fields."""
    rest = {name: value for name, value in fields.items() if name != "type"}
    return Box("other", to_text(fields["type"]), rest) if "type" in fields else None


def _content(content: Any) -> Any:
    return Parts(map(_block, content)) if isinstance(content, list | tuple) else content


def _parts(fields: Mapping[str, Any]) -> Iterator[Any]:
    rest = {name: value for name, value in fields.items() if name not in _HIDDEN_FIELDS}
    for name in ("reasoning", "reasoning_content"):
        if thoughts := rest.pop(name, None):
            yield Box("reasoning", "reasoning", thoughts)
    if (content := fields.get("content")) is not None:
        yield _content(content)
    if refusal := rest.pop("refusal", None):
        yield Box("error", "refusal", refusal)
    if isinstance(rest.get("tool_calls"), list):
        yield from map(_call, rest.pop("tool_calls"))
    if call := rest.pop("function_call", None):
        yield _call(call)
    rest = {name: v for name, v in rest.items() if not (v is None or (type(v) is list and not v))}
    if rest:
        yield Box("other", "more", rest)


def turn(message: Any, note: str = "") -> Box:
    fields = members(message) or {"content": message}
    role = to_text(fields.get("role", "assistant"))
    name = _first_field(fields, "name", "function")
    note = note or _first_field(fields, "tool_call_id")
    return Box(
        f"turn {role if role in _ROLES else ''}",
        f"{role} ({name})" if name else role,
        Parts(_parts(fields)),
        note,
    )


def as_conversation(value: Any) -> Parts | None:
    """Lay out a message, or a list of messages or content blocks. Returns None for other values."""
    if _is_message(value):
        return Parts([turn(value)])
    if (
        isinstance(value, list | tuple)
        and value
        and all(_is_message(one) or _kind(one) in _BLOCKS for one in value)
    ):
        return Parts(turn(one) if _is_message(one) else _block(one) for one in value)
    return None
