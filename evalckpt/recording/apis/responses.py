"""OpenAI's Responses API."""

import re
from typing import Any

from evalckpt.recording.apis.base import (
    Api,
    Json,
    Reply,
    Turn,
    as_list,
    finish_reason,
    reported_usage,
    tokens,
)
from evalckpt.records.conversation import Message

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_FINISH_REASONS = {"max_output_tokens": "length"}


def _with_content(turn: Turn, content: Any) -> Turn:
    for part in as_list(content):
        if isinstance(part, str):
            turn.add_text(part)
        elif "text" in part or "refusal" in part:
            turn.add_text(part.get("text") or part.get("refusal") or "")
        elif part.get("image_url"):
            turn.add_image(part["image_url"])
        else:
            turn.add_other(part)
    return turn


def _add_output(turn: Turn, item: Json) -> None:
    """Add one of the items that together make up the assistant's turn."""
    kind = item.get("type", "message")
    if kind == "message":
        _with_content(turn, item.get("content"))
    elif kind == "reasoning":
        for part in item.get("content") or item.get("summary") or ():
            turn.add_thought(part["text"])
    elif kind in ("function_call", "custom_tool_call"):
        turn.add_call(
            item.get("call_id"), item.get("name"), item.get("arguments", item.get("input"))
        )
    else:
        turn.add_other(item)


def _messages(body: Json) -> list[Message]:
    turns, assistant = list[Turn](), None
    if body.get("instructions"):
        turns.append(_with_content(Turn("system"), body["instructions"]))
    for item in as_list(body.get("input")):
        item = {"role": "user", "content": item} if isinstance(item, str) else item
        if str(item.get("type")).endswith("_output"):
            turns.append(Turn("tool"))
            turns[-1].add_result(
                item.get("call_id"), _with_content(Turn("tool"), item.get("output")).content
            )
        elif item.get("role", "assistant") != "assistant":
            turns.append(_with_content(Turn(item["role"]), item.get("content")))
        else:
            if not turns or turns[-1] is not assistant:
                turns.append(assistant := Turn("assistant"))
            _add_output(turns[-1], item)
    return [message for turn in turns for message in turn.messages]


def _read(reply: Json) -> Reply:
    if (status := reply.get("status")) in ("queued", "in_progress"):
        raise ValueError("The answer will be fetched by another request.")
    turn, usage = Turn("assistant"), reply.get("usage") or {}
    for item in reply["output"]:
        _add_output(turn, item)
    reason: Any = (reply.get("incomplete_details") or {}).get("reason")
    counted = tokens(
        usage.get("input_tokens"),
        usage.get("output_tokens"),
        cached=(usage.get("input_tokens_details") or {}).get("cached_tokens"),
        written=(usage.get("input_tokens_details") or {}).get("cache_write_tokens"),
        reasoning=(usage.get("output_tokens_details") or {}).get("reasoning_tokens"),
    )
    counted |= reported_usage({name: usage.get(name) for name in ("total_tokens", "cost")})
    if reason is None:
        reason = "error" if status in ("failed", "cancelled") else "stop"
    reason = finish_reason(reason, _FINISH_REASONS, turn.message)
    return Reply(turn.message, counted, reason, reply.get("model"), reply.get("service_tier"))


def _join(events: list[Json]) -> Json:
    reply: Json = next(e["response"] for e in reversed(events) if e.get("type") in _LAST_EVENTS)
    items = [e["item"] for e in events if e.get("type") == "response.output_item.done"]
    return reply | {"output": reply.get("output") or items}


RESPONSES = Api(
    "responses",
    re.compile("/responses$"),
    {"model", "input"},
    _messages,
    _read,
    _join,
    is_last=lambda event: event.get("type") in _LAST_EVENTS,
)
