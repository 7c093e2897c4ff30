"""Google's Gemini API, also as Vertex AI offers it."""

import re
from typing import Any

from evalckpt.recording.apis.base import (
    Api,
    Json,
    Reply,
    Turn,
    as_list,
    as_text,
    embeddings,
    finish_reason,
    reported_usage,
    tokens,
)
from evalckpt.records.conversation import Message

_FINISH_REASONS = {"STOP": "stop", "MAX_TOKENS": "length", "SAFETY": "content_filter"}


def _member(holder: Json, name: str) -> Any:
    """The API takes each name in camel case and in snake case."""
    return holder.get(name, holder.get(re.sub("[A-Z]", lambda m: f"_{m[0].lower()}", name)))


def _turn(role: str, content: Json) -> Turn:
    turn = Turn(role)
    for part in as_list(content.get("parts")):
        if part.get("text") is not None:
            (turn.add_thought if part.get("thought") else turn.add_text)(part["text"])
        elif call := _member(part, "functionCall"):
            turn.add_call(call.get("id"), call.get("name"), call.get("args"))
        elif result := _member(part, "functionResponse"):
            turn.add_result(result.get("id"), as_text(result.get("response")))
        elif (data := _member(part, "inlineData")) and "image/" in _member(data, "mimeType"):
            turn.add_image(f"data:{_member(data, 'mimeType')};base64,{data['data']}")
        else:
            turn.add_other(part)
    return turn


def _messages(body: Json) -> list[Message]:
    system = _member(body, "systemInstruction")
    turns = [_turn("system", system)] if system else []
    for content in as_list(body["contents"]):
        turns.append(_turn("assistant" if content.get("role") == "model" else "user", content))
    return [message for turn in turns for message in turn.messages]


def _is_blocked(reply: Json) -> bool:
    return bool((reply.get("promptFeedback") or {}).get("blockReason"))


def _read(reply: Json) -> Reply:
    candidate = {"finishReason": "SAFETY"} if _is_blocked(reply) else reply["candidates"][0]
    given, usage = reply.get("usageMetadata") or {}, {}
    if "promptTokenCount" in given:
        thoughts = given.get("thoughtsTokenCount", 0)
        usage = tokens(
            given["promptTokenCount"] + given.get("toolUsePromptTokenCount", 0),
            given.get("candidatesTokenCount", 0) + thoughts,
            cached=given.get("cachedContentTokenCount"),
            reasoning=thoughts,
        )
    for kind in given.get("promptTokensDetails") or ():
        if kind.get("modality") == "AUDIO":
            usage |= reported_usage({"prompt_tokens_details.audio_tokens": kind.get("tokenCount")})
    content: Any = candidate.get("content") or {}
    message = _turn("assistant", content).message
    reason = finish_reason(candidate.get("finishReason"), _FINISH_REASONS, message)
    return Reply(message, usage, reason, reply.get("modelVersion"))


def _join(events: list[Json]) -> Json:
    """Every event has the usage so far, so the last one counts."""
    reply: Json = {}
    first: Json = {}
    parts: list[Json] = []
    for event in events:
        reply |= event
        for candidate in event.get("candidates") or ():
            if not candidate.get("index"):
                first |= candidate
                parts += (candidate.get("content") or {}).get("parts") or ()
    return reply | {"candidates": [first | {"content": {"parts": parts}}] if first else []}


def _answers(event: Json) -> dict[Any, Any]:
    return {one.get("index", 0): one.get("finishReason") for one in event.get("candidates") or ()}


def _embedded(body: Json) -> list[Message]:
    return [_turn("user", one["content"]).message for one in body.get("requests", [body])]


def _read_embeddings(reply: Json) -> Reply:
    vectors = reply.get("embeddings") or [reply["embedding"]]
    return embeddings(vectors, (reply.get("usageMetadata") or {}).get("promptTokenCount"))


def _path(method: str) -> re.Pattern[str]:
    return re.compile(f"/(?P<model>[^/]+):{method}$")


_GENERATE = Api(
    "gemini", _path("generateContent"), {"contents"}, _messages, _read, _join, _answers, _is_blocked
)
APIS = (
    _GENERATE,
    _GENERATE._replace(
        name="gemini stream", path=_path("streamGenerateContent"), streams_by_default=True
    ),
    Api(
        "gemini embeddings",
        _path("(embedContent|batchEmbedContents)"),
        set(),
        _embedded,
        _read_embeddings,
        step_name="embeddings",
    ),
)
