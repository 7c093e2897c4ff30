"""How an API is described, and the one shape into which its messages and usage are put.

That shape is the one of OpenAI's chat API, which `Chat` uses too.
"""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from evalckpt.records.conversation import Message
from evalckpt.records.schema import Usage
from evalckpt.store.values import as_usage

Json = dict[str, Any]


class Reply(NamedTuple):
    message: Message
    usage: Usage  # empty if the server gave none
    finish_reason: Any  # "length" if the token limit ended it
    model: Any = None
    service_tier: Any = None


class Api(NamedTuple):
    """One kind of request. Its functions may raise if they are given something else."""

    name: str
    path: re.Pattern[str]  # matches the end of the URL's path, and may have a group `model`
    members: set[str]  # what the request's body must have. A model in the path counts as one.
    messages: Callable[[Json], list[Message]]  # of a request
    read: Callable[[Json], Reply]  # of a whole reply
    join: Callable[[list[Json]], Json] = lambda events: events[-1]  # makes that from a stream
    # For each answer that an event adds to, by index: whether it is now whole. Usage may follow.
    answers: Callable[[Json], dict[Any, Any]] = lambda event: {}
    is_last: Callable[[Json], Any] = lambda event: False  # whether nothing follows an event
    step_name: str = "chat"
    streams_by_default: bool = False


def reported_usage(given: Any) -> Usage:
    """Flatten usage that has OpenAI's names, without the kinds of token that were not used."""
    return {name: n for name, n in as_usage(given).items() if n or "." not in name}


def tokens(
    prompt: Any, completion: Any, *, cached: Any = 0, written: Any = 0, reasoning: Any = 0
) -> Usage:
    """Return usage by OpenAI's names. `prompt` includes what was read from a cache or written."""
    if prompt is None and completion is None:
        return {}
    prompt, completion = prompt or 0, completion or 0
    return reported_usage(
        {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached, "cache_write_tokens": written},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }
    )


def finish_reason(given: Any, names: dict[str, str], message: Message) -> Any:
    """Return a reason by OpenAI's name for it, if there is one."""
    reason = names.get(given, given)
    return "tool_calls" if reason == "stop" and "tool_calls" in message else reason


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def prompts(given: Any) -> list[Message]:
    """Return the messages for a prompt or a list of prompts. A list of token ids is one prompt."""
    is_tokens = isinstance(given, list) and all(type(one) is int for one in given)
    return [
        {"role": "user", "content": as_text(p)} for p in ([given] if is_tokens else as_list(given))
    ]


def embeddings(vectors: list[Any], prompt_tokens: Any, model: Any = None) -> Reply:
    """The vectors themselves are kept only in the exact reply."""
    message = {"role": "assistant", "content": f"[embeddings: {len(vectors)}]"}
    return Reply(message, tokens(prompt_tokens, None), "stop", model)


class Turn:
    """Collects the parts of one turn, and gives them as messages."""

    def __init__(self, role: str) -> None:
        self._role = role
        self._parts: list[Json] = []
        self._thoughts: list[str] = []
        self._calls: list[Json] = []
        self._results: list[Message] = []

    def add_text(self, text: str) -> None:
        if self._role == "assistant" and self._parts and self._parts[-1]["type"] == "text":
            self._parts[-1]["text"] += text  # A reply's text is cut at citations and in streams.
        else:
            self._parts.append({"type": "text", "text": text})

    def add_image(self, url: str) -> None:
        self._parts.append({"type": "image_url", "image_url": {"url": url}})

    def add_other(self, part: Json) -> None:
        self._parts.append({"type": next(iter(part), "unknown")} | part)

    def add_thought(self, text: str) -> None:
        self._thoughts.append(text)

    def add_call(self, call_id: Any, name: Any, arguments: Any) -> None:
        function = {"name": name, "arguments": as_text({} if arguments is None else arguments)}
        self._calls.append({"id": call_id or "", "type": "function", "function": function})

    def add_result(self, call_id: Any, content: Any) -> None:
        self._results.append({"role": "tool", "tool_call_id": call_id or "", "content": content})

    @property
    def content(self) -> Any:
        if len(self._parts) == 1 and self._parts[0]["type"] == "text":
            return self._parts[0]["text"]
        return self._parts or (None if self._calls else "")

    @property
    def message(self) -> Message:
        message = {"role": self._role, "content": self.content}
        if thoughts := "".join(self._thoughts):
            message["reasoning_content"] = thoughts
        if self._calls:
            message["tool_calls"] = self._calls
        return message

    @property
    def messages(self) -> list[Message]:
        """Each tool's result is a message of its own."""
        has_more = self._parts or self._calls or self._thoughts or not self._results
        return [*self._results, self.message] if has_more else self._results
