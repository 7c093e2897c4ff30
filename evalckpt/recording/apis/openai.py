"""OpenAI's chat, completions and embeddings, which most other servers offer too."""

import re
from copy import deepcopy
from typing import Any

from evalckpt.recording.apis.base import (
    Api,
    Json,
    Reply,
    embeddings,
    prompts,
    reported_usage,
)
from evalckpt.records.conversation import Message

_AZURE = r"(/deployments/(?P<model>[^/]+))?"
_SENT_WHOLE = ("role", "id", "type", "name", "channel")  # Some servers repeat these in every chunk.


def assistant_message(given: Json) -> Message:
    """Leave out empty members. Sent back, an empty list of tool calls or a null is refused."""
    message = {"role": "assistant", "content": None if given.get("tool_calls") else ""}
    return message | {name: member for name, member in given.items() if member}


def _read(reply: Json) -> Reply:
    choice = reply["choices"][0]
    message = assistant_message(
        choice["message"] if "message" in choice else {"content": choice["text"]}
    )
    usage = reported_usage(reply.get("usage"))
    return Reply(
        message, usage, choice.get("finish_reason"), reply.get("model"), reply.get("service_tier")
    )


def _add_delta(whole: Json, delta: Json) -> None:
    for name, piece in delta.items():
        known = whole.get(name)
        if name == "tool_calls":
            _add_tool_calls(whole.setdefault(name, []), piece or [])
        elif name == "content" and piece and list in (type(known), type(piece)):
            whole[name] = _joined_parts(known, piece)
        elif type(piece) is dict:
            _add_delta(whole.setdefault(name, {}), piece)
        elif known and type(known) is type(piece) and name not in _SENT_WHOLE:
            whole[name] = known + piece if isinstance(piece, str | list) else piece
        elif piece or (piece is not None and name not in whole):
            whole[name] = piece


def _as_parts(content: Any) -> list[Json]:
    is_text = content and isinstance(content, str)
    return [{"type": "text", "text": content}] if is_text else content or []


def _joined_parts(known: Any, piece: Any) -> list[Json]:
    """Add to content that is a list of parts. Mistral streams thoughts so, and then plain text."""
    parts = _as_parts(known)
    for part in _as_parts(piece):
        kind = part.get("type")
        if not (parts and kind in ("text", "thinking") and parts[-1].get("type") == kind):
            parts.append(deepcopy(part))
        elif type(part[kind]) is list:
            parts[-1][kind] = _joined_parts(parts[-1][kind], part[kind])
        else:
            parts[-1][kind] += part[kind]
    return parts


def _add_logprobs(whole: Json, piece: Json) -> None:
    for name, tokens in piece.items():
        if type(tokens) is list:
            whole[name] = whole.get(name) or []
            whole[name] += tokens
        else:
            whole.setdefault(name, tokens)


def _add_tool_calls(calls: list[Json], deltas: list[Json]) -> None:
    for delta in deltas:
        index = delta.get("index")
        call = next((c for c in reversed(calls) if c.get("index") == index), None)
        if call is None or (delta.get("id") and call.get("id") not in (None, "", delta["id"])):
            calls.append(call := {})
        _add_delta(call, delta)


def _join(events: list[Json]) -> Json:
    """Only the first of several choices is put together, since a transcript shows one."""
    reply: Json = {}
    message: Json = {}
    logprobs: Json = {}
    finish_reason: Any = None
    for event in events:
        reply |= {name: member for name, member in event.items() if member}
        if usage := (event.get("x_groq") or {}).get("usage"):
            reply["usage"] = usage
        for choice in event.get("choices") or ():
            if not choice.get("index"):
                delta = choice.get("delta") or choice.get("message")
                _add_delta(message, delta or {"content": choice.get("text")})
                _add_logprobs(logprobs, choice.get("logprobs") or {})
                finish_reason = choice.get("finish_reason") or finish_reason
    for call in message.get("tool_calls", ()):
        call.pop("index", None)
    first = {"message": message, "finish_reason": finish_reason, "logprobs": logprobs}
    return reply | {"choices": [first] * bool(reply.get("choices"))}


def _answers(event: Json) -> dict[Any, Any]:
    return {one.get("index") or 0: one.get("finish_reason") for one in event.get("choices") or ()}


def _read_embeddings(reply: Json) -> Reply:
    usage = reply.get("usage") or {}
    vectors = [one["embedding"] for one in reply["data"]]
    return embeddings(
        vectors, usage.get("prompt_tokens", usage.get("total_tokens")), reply.get("model")
    )


CHAT = Api(
    "chat completions",
    re.compile(_AZURE + "/chat/completions$"),
    {"messages"},
    lambda body: [{"role": message["role"]} | message for message in body["messages"]],
    _read,
    _join,
    _answers,
)
COMPLETIONS = Api(
    "completions",
    re.compile(_AZURE + "/completions$"),
    {"model", "prompt"},
    lambda body: prompts(body["prompt"]),
    _read,
    _join,
    _answers,
    step_name="completion",
)
EMBEDDINGS = Api(
    "embeddings",
    re.compile(_AZURE + "/embeddings$"),
    {"model", "input"},
    lambda body: prompts(body["input"]),
    _read_embeddings,
    step_name="embeddings",
)
