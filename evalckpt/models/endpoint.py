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

from evalckpt.calls.admission import may_block
from evalckpt.calls.errors import TIME_LIMIT, TimedOut
from evalckpt.calls.providers import Answer
from evalckpt.errors import BadInput
from evalckpt.extras import require
from evalckpt.models.streamed_reply import StreamedReply
from evalckpt.recording.apis.base import reported_usage
from evalckpt.recording.apis.openai import assistant_message
from evalckpt.recording.http_errors import (
    EndpointError,
    error_from_reply,
    error_in,
    is_broken_ending,
)
from evalckpt.recording.model_request import IS_SENDING
from evalckpt.recording.prices import Price, with_cost
from evalckpt.recording.throttle import ThrottledRequest
from evalckpt.records.schema import Usage
from evalckpt.records.secrets import scrub

# With these endings or members, a reply without text is a real answer, and is not retried.
_SILENT_ENDINGS = ("length", "content_filter", "tool_calls", "function_call")
_SILENT_ANSWERS = ("tool_calls", "function_call", "reasoning", "reasoning_content", "audio")
_RENAMING = re.compile(
    r"max_tokens.{0,200}(not supported|max_completion_tokens. instead)", re.DOTALL
)
OPTIONS = ("extra_headers", "extra_query")  # sent with a request, but not part of its body
STREAMING = ("stream", "stream_options")  # These say how a reply is delivered, not what it is.
_CONNECT_SECONDS = 10.0
_EARLY_SECONDS = 0.02  # A request is closed this long before its attempt times out.
_OPENAI = "https://api.openai.com/v1"
_clients_lock = threading.Lock()
_refuse_max_tokens: set[tuple[Any, str]] = set()  # (address, model) pairs that have refused it
_refuse_stream_options: set[tuple[Any, str]] = set()

Body = dict[str, Any]
OnUsage = Callable[[Usage], None]
Prices = Mapping[str, Price]
Pauses = Callable[[Iterator[float]], Iterator[float]]  # may raise instead of yielding a pause


def text_of(message: Mapping[str, Any]) -> Any:
    """Return the content, or else the refusal. With neither, keep the content's "" or None."""
    content = message.get("content") or message.get("refusal") or message.get("content")
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part.get("type") == "text")
    return content


def without_options(body: Body) -> Body:
    left_out = (*OPTIONS, *STREAMING, "timeout")
    return {name: value for name, value in body.items() if name not in left_out}


def _check_time_limit() -> None:
    if (limit := TIME_LIMIT.get()) and limit.left < 2 * _EARLY_SECONDS:
        raise TimedOut(limit.seconds) from None


def _received(post: Callable[[], Any], body: Body) -> str:
    """Send a request, and return the text of the whole reply."""
    if not body.get("stream"):
        return str(post().text)
    with post() as response:
        reply = StreamedReply(response.headers.get("content-type", ""))
        with reply.receiving():
            for chunk in response.iter_bytes():
                if not reply.add(chunk):
                    break
    return reply.text()


async def _areceived(post: Callable[[], Any], body: Body) -> str:
    if not body.get("stream"):
        return str((await post()).text)
    async with post() as response:
        reply = StreamedReply(response.headers.get("content-type", ""))
        with reply.receiving():
            async for chunk in response.iter_bytes():
                if not reply.add(chunk):
                    break
    return reply.text()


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
            _check_time_limit()
            cause = scrub(str(error.__cause__ or error), self._secrets)
            failure = EndpointError(f"No answer from {client.base_url}: {cause}")
            failure.reason = type(error).__name__
            raise failure from None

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

    def _streaming(self, body: Body) -> Body:
        """Return the members that ask for a stream. Most servers give its usage only if asked."""
        if not body.get("stream"):
            return {}
        if (self._address, str(body["model"])) in _refuse_stream_options:
            return {"stream": True}
        options = {"include_usage": True, **body.get("stream_options", {})}
        return {"stream": True, "stream_options": options}

    def _note_stream_options_refusal(self, error: EndpointError, model: str) -> bool:
        if is_refused := error.status in (400, 422) and "stream_options" in str(error):
            _refuse_stream_options.add((self._address, model))
        return is_refused

    @contextmanager
    def _posting(self, body: Body, loop: Any = None) -> Iterator[Callable[[], Any]]:
        """Yield the function that posts the request.

        A refusal of `max_tokens` or `stream_options` is swallowed, so that the caller's loop sends
        the request again. The reply is waited for as long as it takes, unless the attempt has a
        timeout.
        """
        rest, model = self.as_sent(body) | self._streaming(body), str(body["model"])
        limits = [body["timeout"]] if "timeout" in body else []
        if limit := TIME_LIMIT.get():
            limits.append(max(limit.left - _EARLY_SECONDS, 0.001))
        seconds = min(limits, default=None)
        try:
            with self.client(loop) as client:
                timeout = require("openai", "A model endpoint").Timeout(
                    seconds, connect=min(seconds or _CONNECT_SECONDS, _CONNECT_SECONDS)
                )
                way = "with_streaming_response" if "stream" in rest else "with_raw_response"
                yield partial(
                    getattr(client.chat.completions, way).create,
                    model=rest.pop("model"),
                    messages=rest.pop("messages"),
                    extra_body=rest,
                    timeout=timeout,
                    **{name: body[name] for name in OPTIONS if name in body},
                )
        except EndpointError as error:
            if "stream" in rest and error.retry:  # The time limit may be what has cut the stream.
                _check_time_limit()
            if not (
                ("max_tokens" in rest and self.note_max_tokens_refusal(error, model))
                or ("stream_options" in rest and self._note_stream_options_refusal(error, model))
            ):
                raise

    @contextmanager
    def _turn(self, body: Body, is_async: bool) -> Iterator[ThrottledRequest]:
        turn = ThrottledRequest(self._address or _OPENAI, str(body["model"]), may_block(is_async))
        token = IS_SENDING.set(True)
        try:
            yield turn
        finally:
            IS_SENDING.reset(token)
            turn.leave()

    @contextmanager
    def _sending(self, turn: ThrottledRequest) -> Iterator[None]:
        """Swallow a 429, so that the caller's loop waits and sends the request again."""
        turn.note_sent()
        try:
            yield
        except EndpointError as error:
            if not turn.note_error(error):
                raise
        else:
            turn.note_success()

    def send(self, body: Body, prices: Prices, on_usage: OnUsage, pauses: Pauses) -> Answer:
        with self._turn(body, is_async=False) as turn:
            while True:
                for pause in pauses(turn.waits()):
                    time.sleep(pause)
                with self._sending(turn), self._posting(body) as post:
                    return self.read(_received(post, body), body["model"], prices, on_usage)

    async def asend(self, body: Body, prices: Prices, on_usage: OnUsage, pauses: Pauses) -> Answer:
        import asyncio

        with self._turn(body, is_async=True) as turn:
            while True:
                for pause in pauses(turn.waits()):
                    await asyncio.sleep(pause)
                with self._sending(turn), self._posting(body, asyncio.get_running_loop()) as post:
                    return self.read(await _areceived(post, body), body["model"], prices, on_usage)

    def read(
        self, text: str, model: str, prices: Prices, on_usage: OnUsage, in_batch: bool = False
    ) -> Answer:
        try:
            reply = json.loads(text)
            reply = reply[0] if type(reply) is list else reply  # as Gemini's errors are
            usage, names = reported_usage(reply.get("usage")), [reply.get("model"), model]
            url, tier = self._address or _OPENAI, reply.get("service_tier")
            on_usage(usage := with_cost(usage, self._price, prices, names, url, tier, in_batch))
            if error := error_in(reply, self.key_name, self._secrets):
                raise error
            choice = reply["choices"][0]
            given, ending = choice["message"], choice.get("finish_reason")
            has_answer = isinstance(text_of(given), str) or any(map(given.get, _SILENT_ANSWERS))
        except (ValueError, LookupError, TypeError, AttributeError):
            problem = "has no choices"
        else:
            problem = "has no content"
            if is_broken_ending(ending):
                problem = f"was broken off ({ending})"
            elif has_answer or ending in _SILENT_ENDINGS:
                details = {"logprobs": choice["logprobs"]} if choice.get("logprobs") else {}
                details |= {"finish_reason": ending, "model": reply.get("model")}
                return Answer(assistant_message(given), details, usage)
        raise EndpointError(f"The reply {problem}: {scrub(text, self._secrets)[:500]}")
