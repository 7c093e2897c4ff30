"""Anthropic's Messages API, also as Vertex AI and Bedrock offer it."""

import json
import re
from contextlib import suppress
from typing import Any

from evalckpt.recording.apis.base import Api, Json, Reply, Turn, as_list, reported_usage, tokens
from evalckpt.records.conversation import Message

FINISH_REASONS = {
    **dict.fromkeys(["end_turn", "stop_sequence"], "stop"),
    **dict.fromkeys(["max_tokens", "model_context_window_exceeded"], "length"),
    **dict.fromkeys(["refusal", "content_filtered", "guardrail_intervened"], "content_filter"),
    "tool_use": "tool_calls",
}


def _turn(role: str, content: Any) -> Turn:
    turn = Turn(role)
    for block in as_list(content):
        kind = "text" if isinstance(block, str) else block.get("type")
        if kind == "text":
            turn.add_text(block if isinstance(block, str) else block["text"])
        elif kind == "thinking":
            turn.add_thought(block["thinking"])
        elif kind == "tool_use":
            turn.add_call(block.get("id"), block.get("name"), block.get("input"))
        elif kind == "tool_result":
            turn.add_result(block.get("tool_use_id"), _turn("tool", block.get("content")).content)
        elif kind == "image" and (source := block["source"]).keys() & {"url", "data"}:
            turn.add_image(
                source.get("url") or f"data:{source['media_type']};base64,{source['data']}"
            )
        else:
            turn.add_other(block)
    return turn


def _messages(body: Json) -> list[Message]:
    turns = [_turn("system", body["system"])] if body.get("system") else []
    turns += (_turn(message["role"], message["content"]) for message in body["messages"])
    return [message for turn in turns for message in turn.messages]


def _read(reply: Json) -> Reply:
    given = {name: n for name, n in (reply.get("usage") or {}).items() if n is not None}
    cached, written = (given.get(f"cache_{kind}_input_tokens", 0) for kind in ("read", "creation"))
    prompt = given["input_tokens"] + cached + written if "input_tokens" in given else None
    usage = tokens(prompt, given.get("output_tokens"), cached=cached, written=written)
    for_an_hour = given.get("cache_creation", {}).get("ephemeral_1h_input_tokens")
    usage |= reported_usage({"prompt_tokens_details.cache_write_1h_tokens": for_an_hour})
    reason: Any = reply.get("stop_reason")
    message = _turn("assistant", reply["content"]).message
    return Reply(message, usage, FINISH_REASONS.get(reason, reason), reply.get("model"))


def parsed_input(text: str) -> Any:
    """Return a tool's streamed input. It stays text if the token limit has cut it off."""
    with suppress(ValueError):
        return json.loads(text or "{}")
    return text


def _join(events: list[Json]) -> Json:
    reply: Json = next(dict(e["message"]) for e in events if e.get("type") == "message_start")
    usage, blocks = dict(reply.get("usage") or {}), dict[int, Json]()
    for event in events:
        kind, delta = event.get("type"), event.get("delta") or {}
        if kind == "content_block_start":
            blocks[event["index"]] = dict(event["content_block"])
        elif kind == "content_block_delta":
            block = blocks[event["index"]]
            for name in delta.keys() & {"text", "thinking", "partial_json"}:
                block[name] = block.get(name, "") + delta[name]
        elif kind == "message_delta":
            reply |= delta
            usage |= {name: n for name, n in (event.get("usage") or {}).items() if n is not None}
    for block in blocks.values():
        if "partial_json" in block:
            block["input"] = parsed_input(block.pop("partial_json"))
    return reply | {"content": list(blocks.values()), "usage": usage}


def _answers(event: Json) -> dict[Any, Any]:
    is_whole = event.get("type") == "message_delta" and event["delta"].get("stop_reason")
    return {0: True} if is_whole else {}


_MESSAGES = Api(
    "messages",
    re.compile("/messages$"),
    {"model", "messages"},
    _messages,
    _read,
    _join,
    _answers,
    lambda event: event.get("type") == "message_stop",
)
_IN_CLOUDS = _MESSAGES._replace(
    path=re.compile("/models?/(?P<model>[^/]+)(:rawPredict|:streamRawPredict|/invoke)$"),
    members={"anthropic_version", "messages"},
)
# Bedrock is asked for a stream by the path alone, so the name must tell the two apart.
_BEDROCK_STREAM = _IN_CLOUDS._replace(
    name="messages stream", path=re.compile("/model/(?P<model>[^/]+)/invoke-with-response-stream$")
)
APIS = _MESSAGES, _IN_CLOUDS, _BEDROCK_STREAM
