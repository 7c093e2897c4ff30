"""Amazon Bedrock's Converse API."""

import re
from typing import Any

from evalckpt.recording.apis.anthropic import FINISH_REASONS, parsed_input
from evalckpt.recording.apis.base import Api, Json, Reply, Turn, as_text, tokens
from evalckpt.records.conversation import Message


def _turn(role: str, content: list[Json]) -> Turn:
    turn = Turn(role)
    for block in content:
        if "text" in block or "json" in block:
            turn.add_text(as_text(block.get("text", block.get("json"))))
        elif use := block.get("toolUse"):
            turn.add_call(use.get("toolUseId"), use.get("name"), use.get("input"))
        elif result := block.get("toolResult"):
            turn.add_result(result.get("toolUseId"), _turn("tool", result["content"]).content)
        elif thought := block.get("reasoningContent"):
            turn.add_thought(thought.get("reasoningText", {}).get("text", ""))
        elif (image := block.get("image")) and "bytes" in image["source"]:
            turn.add_image(f"data:image/{image['format']};base64,{image['source']['bytes']}")
        elif "cachePoint" not in block:
            turn.add_other(block)
    return turn


def _messages(body: Json) -> list[Message]:
    turns = [_turn("system", body["system"])] if body.get("system") else []
    turns += (_turn(message["role"], message["content"]) for message in body.get("messages", ()))
    return [message for turn in turns for message in turn.messages]


def _read(reply: Json) -> Reply:
    given = reply.get("usage") or {}
    cached, written = (given.get(f"cache{kind}InputTokens") or 0 for kind in ("Read", "Write"))
    prompt = given["inputTokens"] + cached + written if given else None
    usage = tokens(prompt, given.get("outputTokens"), cached=cached, written=written)
    reason: Any = reply.get("stopReason")
    message = _turn("assistant", reply["output"]["message"]["content"]).message
    return Reply(message, usage, FINISH_REASONS.get(reason, reason))


def _join(events: list[Json]) -> Json:
    reply: Json = {}
    blocks: dict[int, Json] = {}
    for event in events:
        reply |= event.get("messageStop", {}) | event.get("metadata", {})
        if start := event.get("contentBlockStart"):
            blocks[start["contentBlockIndex"]] = {n: dict(v) for n, v in start["start"].items()}
        elif change := event.get("contentBlockDelta"):
            block = blocks.setdefault(change.get("contentBlockIndex", 0), {})
            delta = change["delta"]
            if "text" in delta:
                _append(block, "text", delta)
            elif "toolUse" in delta:
                _append(block["toolUse"], "input", delta["toolUse"])
            elif "reasoningContent" in delta:
                thought = block.setdefault("reasoningContent", {"reasoningText": {}})
                _append(thought["reasoningText"], "text", delta["reasoningContent"])
    for use in filter(None, (block.get("toolUse") for block in blocks.values())):
        use["input"] = parsed_input(use.get("input", ""))
    return reply | {"output": {"message": {"content": list(filter(None, blocks.values()))}}}


def _append(whole: Json, name: str, delta: Json) -> None:
    whole[name] = whole.get(name, "") + delta.get(name, "")


def _answers(event: Json) -> dict[Any, Any]:
    return {0: True} if "messageStop" in event else {}


_PATH = "/model/(?P<model>[^/]+)/converse"
_CONVERSE = Api("converse", re.compile(f"{_PATH}$"), set(), _messages, _read, _join, _answers)
APIS = _CONVERSE, _CONVERSE._replace(name="converse stream", path=re.compile(f"{_PATH}-stream$"))
