"""Ollama's own API."""

import re

from evalckpt.recording.apis.base import (
    Api,
    Json,
    Reply,
    Turn,
    embeddings,
    finish_reason,
    prompts,
    tokens,
)
from evalckpt.records.conversation import Message


def _message(given: Json) -> Message:
    turn = Turn(given.get("role") or "assistant")
    if given.get("content"):
        turn.add_text(given["content"])
    turn.add_thought(given.get("thinking") or "")
    for image in given.get("images") or ():  # The API does not say what kind of image it is.
        turn.add_image(f"data:image/{'jpeg' if image.startswith('/9j/') else 'png'};base64,{image}")
    for call in given.get("tool_calls") or ():
        turn.add_call(call.get("id"), call["function"]["name"], call["function"].get("arguments"))
    return turn.message


def _prompt(body: Json) -> list[Message]:
    system = [{"role": "system", "content": body["system"]}] if body.get("system") else []
    return [*system, _message(body | {"role": "user", "content": body["prompt"]})]


def _written(reply: Json) -> Json:
    """A chat's reply has a message, and a completion's has only its text."""
    message: Json = reply.get("message") or reply | {"content": reply["response"]}
    return message


def _read(reply: Json) -> Reply:
    if not reply["done"]:
        raise ValueError("It is only a part of a reply.")
    usage = tokens(reply.get("prompt_eval_count"), reply.get("eval_count"))
    message = _message(_written(reply))
    reason = finish_reason(reply.get("done_reason"), {}, message)
    return Reply(message, usage, reason, reply.get("model"))


def _join(events: list[Json]) -> Json:
    pieces = [_written(event) for event in events if event.keys() & {"message", "response"}]
    message: Json = {n: "".join(p.get(n) or "" for p in pieces) for n in ("content", "thinking")}
    message["tool_calls"] = [call for piece in pieces for call in piece.get("tool_calls") or ()]
    return events[-1] | {"message": message}


def _read_embeddings(reply: Json) -> Reply:
    vectors = reply.get("embeddings") or [reply["embedding"]]
    return embeddings(vectors, reply.get("prompt_eval_count"), reply.get("model"))


_CHAT = Api(
    "ollama chat",
    re.compile("/api/chat$"),
    {"model", "messages"},
    lambda body: list(map(_message, body["messages"])),
    _read,
    _join,
    is_last=lambda event: event.get("done"),
    streams_by_default=True,
)
_EMBED = Api(
    "ollama embeddings",
    re.compile("/api/embed$"),
    {"model", "input"},
    lambda body: prompts(body.get("input", body.get("prompt"))),
    _read_embeddings,
    step_name="embeddings",
)
APIS = (
    _CHAT,
    _CHAT._replace(
        name="ollama generate",
        path=re.compile("/api/generate$"),
        members={"model", "prompt"},
        messages=_prompt,
        step_name="completion",
    ),
    _EMBED,
    _EMBED._replace(path=re.compile("/api/embeddings$"), members={"model", "prompt"}),
)
