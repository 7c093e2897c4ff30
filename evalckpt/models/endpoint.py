"""Sends a request to an OpenAI-compatible endpoint, and reads the reply."""

import json
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from evalckpt.calls.errors import TIME_LIMIT, TimedOut
from evalckpt.calls.providers import Answer
from evalckpt.calls.saved_call import check_still_wanted
from evalckpt.errors import BadInput
from evalckpt.extras import require
from evalckpt.models.http_errors import EndpointError, error_from_reply
from evalckpt.models.prices import Price, cost_of
from evalckpt.models.throttle import throttled_request
from evalckpt.records.schema import MONEY, Usage
from evalckpt.records.secrets import scrub
from evalckpt.store.values import as_usage

# With these endings or members, a reply without text is a real answer, and is not retried.
_SILENT_ENDINGS = ("length", "content_filter", "tool_calls", "function_call")
_SILENT_ANSWERS = ("tool_calls", "function_call", "reasoning", "reasoning_content", "audio")
_BROKEN_ENDING = re.compile("error|abort|cancel|interrupt|insufficient_system_resource")
_RENAMING = re.compile(
    r"max_tokens.{0,200}(not supported|max_completion_tokens. instead)", re.DOTALL
)
OPTIONS = ("extra_headers", "extra_query")  # sent with a request, but not part of its body
_CONNECT_SECONDS = 10.0
_EARLY_SECONDS = 0.02  # A request is closed this long before its attempt times out.
_OPENAI = "https://api.openai.com/v1"
_clients_lock = threading.Lock()
_refuse_max_tokens: set[tuple[Any, str]] = set()  # (address, model) pairs that have refused it

Body = dict[str, Any]
OnUsage = Callable[[Usage], None]


def text_of(message: Mapping[str, Any]) -> Any:
    """Return the content, or else the refusal. With neither, keep the content's "" or None."""
    content = message.get("content") or message.get("refusal") or message.get("content")
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part.get("type") == "text")
    return content


def without_options(body: Body) -> Body:
    return {name: value for name, value in body.items() if name not in (*OPTIONS, "timeout")}


class Endpoint:
    def __init__(
        self, base_url: str | None, key_name: str, price: Price | None, options: dict[str, Any]
    ) -> None:
        self._options = options
        self.key_name = key_name
        self._base_url = base_url
        self._price = price
        self._clients: dict[Any, Any] = {}  # an async client for each loop; None has the plain one

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_clients": {}}  # Each worker process makes its own.

    @property
    def _address(self) -> str | None:
        return self._base_url or os.environ.get("OPENAI_BASE_URL") or None

    @property
    def _key(self) -> str:
        return os.environ.get(self.key_name, "").strip()

    @property
    def _secrets(self) -> list[str]:
        return [self._key, *map(str, (self._options.get("extra_headers") or {}).values())]

    @property
    def batch_group(self) -> tuple[Any, ...]:
        """A key that is equal for endpoints whose requests can share a batch."""
        return self._address, self.key_name, repr(self._options), repr(self._price)

    def connect(self, loop: Any = None) -> Any:
        """Return the SDK's client, without sending anything. Raise if no request could succeed."""
        with _clients_lock:
            if loop not in self._clients:
                openai = require("openai", "A model endpoint")
                if not self._key and not self._address:
                    raise BadInput(f"Set {self.key_name}, or give the base URL of your own server.")
                self._clients = {
                    k: c for k, c in self._clients.items() if not (k and k.is_closed())
                }
                kind = openai.OpenAI if loop is None else openai.AsyncOpenAI
                # The client wants a key even for a server that does not.
                self._clients[loop] = kind(
                    api_key=self._key or "unset",
                    base_url=self._address,
                    max_retries=0,
                    default_headers=self._options.get("extra_headers"),
                    default_query=self._options.get("extra_query"),
                )
            return self._clients[loop]

    @contextmanager
    def client(self, loop: Any = None) -> Iterator[Any]:
        """Yield the SDK's client, and turn the errors of its requests into `EndpointError`."""
        try:
            client = self.connect(loop)
        except (BadInput, ImportError) as error:
            raise EndpointError(str(error), fatal=True) from None
        openai = require("openai", "A model endpoint")
        try:
            yield client
        except openai.APIStatusError as error:
            text, headers = scrub(error.response.text, self._secrets), error.response.headers
            raise error_from_reply(error.status_code, text, headers, self.key_name) from None
        except openai.APIConnectionError as error:
            if (limit := TIME_LIMIT.get()) and limit.left < 2 * _EARLY_SECONDS:
                raise TimedOut(limit.seconds) from None
            cause = scrub(str(error.__cause__ or error), self._secrets)
            raise EndpointError(f"No answer from {client.base_url}: {cause}") from None

    def renames_max_tokens(self, model: str) -> bool:
        """Reasoning models take only `max_completion_tokens`, many servers only `max_tokens`."""
        host = "".join((self._address or _OPENAI).split("/")[2:3]).partition(":")[0]
        return host.endswith("openai.com") or (self._address, model) in _refuse_max_tokens

    def note_max_tokens_refusal(self, error: BaseException, model: str) -> bool:
        """Return whether the error refuses `max_tokens`. If so, later requests rename it."""
        if is_refused := getattr(error, "status", 0) == 400 and bool(_RENAMING.search(str(error))):
            _refuse_max_tokens.add((self._address, model))
        return is_refused

    def as_sent(self, body: Body) -> Body:
        sent = without_options(body)
        if "max_tokens" in sent and self.renames_max_tokens(str(body["model"])):
            sent.setdefault("max_completion_tokens", sent.pop("max_tokens"))
        return sent

    @contextmanager
    def _posting(self, body: Body, loop: Any = None) -> Iterator[Callable[[], Any]]:
        """Yield the function that posts the request.

        A refusal of `max_tokens` is swallowed, so that the caller's loop sends the request again.
        The reply is waited for as long as it takes, unless the attempt has a timeout.
        """
        rest, model = self.as_sent(body), str(body["model"])
        limits = [body["timeout"]] if "timeout" in body else []
        if limit := TIME_LIMIT.get():
            limits.append(max(limit.left - _EARLY_SECONDS, 0.001))
        seconds = min(limits, default=None)
        try:
            with self.client(loop) as client:
                timeout = require("openai", "A model endpoint").Timeout(
                    seconds, connect=min(seconds or _CONNECT_SECONDS, _CONNECT_SECONDS)
                )
                yield partial(
                    client.chat.completions.with_raw_response.create,
                    model=rest.pop("model"),
                    messages=rest.pop("messages"),
                    extra_body=rest,
                    timeout=timeout,
                    **{name: body[name] for name in OPTIONS if name in body},
                )
        except EndpointError as error:
            if not ("max_tokens" in rest and self.note_max_tokens_refusal(error, model)):
                raise

    def send(self, body: Body, on_usage: OnUsage) -> Answer:
        with throttled_request((self._address, self.key_name, str(body["model"]))) as turn:
            while True:
                for pause in turn.waits():
                    time.sleep(pause)
                    check_still_wanted()
                with turn.sending(), self._posting(body) as post:
                    return self.read(post().text, body["model"], on_usage)

    async def asend(self, body: Body, on_usage: OnUsage) -> Answer:
        import asyncio

        with throttled_request((self._address, self.key_name, str(body["model"]))) as turn:
            while True:
                for pause in turn.waits():
                    await asyncio.sleep(pause)
                    check_still_wanted()
                with turn.sending(), self._posting(body, asyncio.get_running_loop()) as post:
                    return self.read((await post()).text, body["model"], on_usage)

    def _usage(self, reply: Any, model: str, in_batch: bool) -> Usage:
        # Servers list many kinds of token that were not used.
        usage = {k: n for k, n in as_usage(reply.get("usage")).items() if n or "." not in k}
        names, url = [reply.get("model"), model], self._address or _OPENAI
        cost = cost_of(
            usage, self._price, names, url, in_batch, str(reply.get("service_tier") or "")
        )
        return usage if cost is None else usage | {MONEY: cost}

    def _raise_any_error(self, reply: Any) -> None:
        """Raise an error in the body, where a gateway reports one after it has sent 200."""
        for holder in (reply, *(reply.get("choices") or [])[:1]):
            if error := holder.get("error"):
                code = error.get("code") if isinstance(error, dict) else None
                status = code if type(code) is int and 400 <= code < 600 else 502
                text = scrub(json.dumps({"error": error}), self._secrets)
                raise error_from_reply(status, text, {}, self.key_name)

    def read(self, text: str, model: str, on_usage: OnUsage, in_batch: bool = False) -> Answer:
        try:
            reply = json.loads(text)
            on_usage(usage := self._usage(reply, model, in_batch))
            self._raise_any_error(reply)
            choice = reply["choices"][0]
            given, ending = choice["message"], choice.get("finish_reason")
            has_answer = isinstance(text_of(given), str) or any(map(given.get, _SILENT_ANSWERS))
        except (ValueError, LookupError, TypeError, AttributeError):
            problem = "has no choices"
        else:
            problem = "has no content"
            if _BROKEN_ENDING.search(str(ending).lower()):
                problem = f"was broken off ({ending})"
            elif has_answer or ending in _SILENT_ENDINGS:
                # Sent back in a later request, an empty list of tool calls or a null is refused.
                message = {"role": "assistant", "content": None if given.get("tool_calls") else ""}
                message |= {name: member for name, member in given.items() if member}
                details = {"logprobs": choice["logprobs"]} if choice.get("logprobs") else {}
                details |= {"finish_reason": ending, "model": reply.get("model")}
                return Answer(message, details, usage)
        raise EndpointError(f"The reply {problem}: {scrub(text, self._secrets)[:500]}")
