"""Recognises a request to a model, and describes it as a saved call."""

import json
import re
from hashlib import sha256
from typing import Any, NamedTuple

from evalckpt.calls.attempt_steps import AttemptSteps
from evalckpt.calls.cache import SavedStep
from evalckpt.recording.apis import apis_at
from evalckpt.recording.apis.base import Api, Json, Reply
from evalckpt.recording.model_request import ModelRequest
from evalckpt.recording.replies import PARSE_ERRORS
from evalckpt.records.conversation import Message
from evalckpt.records.decoding import reopen
from evalckpt.records.encoding import Packed, pack, pack_json
from evalckpt.records.secrets import without_signatures
from evalckpt.text import encodable

# The members of a body, in any API, that are stored as messages and not as settings.
_MESSAGE_MEMBERS = frozenset(
    "messages input instructions prompt images system contents content requests "
    "systemInstruction system_instruction".split()
)
_as_json = json.JSONEncoder(check_circular=False).encode
_CALL_ID = re.compile(r'(?<=[iI]d": ")[^"\\]{8,}(?=")')
_FORMAT = re.compile(r"[?&]alt=(\w+)")  # Gemini is told by the query how to write its stream.


class SavedReply(NamedTuple):
    """All that is kept of a response."""

    content_type: str
    body: bytes

    @property
    def headers(self) -> dict[str, str]:
        kind = {"content-type": self.content_type} if self.content_type else {}
        return kind | {"content-length": str(len(self.body))}


def saved_reply(step: SavedStep) -> SavedReply:
    content_type, body = reopen(Packed(bytes(step.records[0].reply), step.blobs))
    return SavedReply(content_type, body.encode() if isinstance(body, str) else body)


class RecordedRequest(ModelRequest):
    is_recorded = True

    def __init__(self, api: Api, url: str, model: str, body: Json) -> None:
        self.api = api
        self.address = url.partition("?")[0]
        self._kind = " ".join([api.name, *_FORMAT.findall(url)])
        self.name = api.step_name
        self.model = encodable(model)
        self.body = body

    @classmethod
    def recognise(cls, url: str, data: Any) -> "RecordedRequest | None":
        """Return the request that is posted to a URL, if it is for a model."""
        apis = apis_at(url.partition("?")[0])
        if not apis or not isinstance(data, bytes | bytearray | str):
            return None
        try:
            body = json.loads(data)
            for api, in_path in apis:
                model = in_path or body.get("model")
                if api.members <= body.keys() | ({"model"} if in_path else set()):
                    return cls(api, url, model if isinstance(model, str) else "", body)
        except PARSE_ERRORS:
            pass
        return None

    def describe(self, steps: AttemptSteps) -> None:
        try:
            messages = self.api.messages(self.body)
        except PARSE_ERRORS:  # The reply is worth saving even without a transcript.
            messages = []
        texts = list(map(_as_json, messages))
        for number, text in enumerate(texts):
            if (hidden := without_signatures(text)) is not text:
                messages[number] = json.loads(hidden)
        settings = {name: one for name, one in self.body.items() if name not in _MESSAGE_MEMBERS}
        self.join_attempt(steps, messages, texts, settings)
        # Only the top level is sorted, since the model sees the order within a schema or a tool.
        text = _as_json([self._kind, self.model, sorted(self.body.items())])
        self.arguments = sha256(_with_numbered_calls(text, messages).encode()).hexdigest()[:24]

    @property
    def asks_for_stream(self) -> bool:
        return bool(self.body.get("stream", self.api.streams_by_default))

    @property
    def answers(self) -> int:
        """How many answers a stream will bring."""
        settings, prompt = self.body.get("generationConfig"), self.body.get("prompt")
        each = settings.get("candidateCount") if type(settings) is dict else self.body.get("n")
        prompts = (
            len(prompt) if type(prompt) is list and prompt and type(prompt[0]) is not int else 1
        )
        return prompts * (each if type(each) is int and each > 0 else 1)

    def pack(self, returned: tuple[Reply, SavedReply]) -> tuple[Packed, Packed]:
        reply, self._exact = returned
        self.is_cut_off = reply.finish_reason == "length"
        self.served = encodable(reply.model) if isinstance(reply.model, str) else ""
        details = {"finish_reason": reply.finish_reason, "model": reply.model}
        return pack_json(reply.message, "the reply"), pack_json(details, "the reply")

    def pack_reply(self) -> Packed:
        content_type, body = self._exact
        try:
            return pack_json([content_type, body.decode()], "the reply")
        except UnicodeDecodeError:
            return pack([content_type, body], "the reply")


def _with_numbered_calls(text: str, messages: list[Message]) -> str:
    """Number the ids of tool calls. Some libraries make up a random id where a reply has none."""
    numbers: dict[str, str] = {}
    for message in messages:
        calls = message.get("tool_calls")
        for call in calls if type(calls) is list else ():
            if type(call) is dict and type(call.get("id")) is str:
                numbers.setdefault(call["id"], f"call {len(numbers)}")
    return _CALL_ID.sub(lambda m: numbers.get(m[0], m[0]), text) if numbers else text
