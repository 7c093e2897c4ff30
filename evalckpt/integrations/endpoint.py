"""One request to an OpenAI-compatible endpoint: its clients, its sending and its reply."""

import json
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

from evalckpt.errors import BadInput
from evalckpt.extras import require
from evalckpt.integrations.prices import Price, cost_of
from evalckpt.integrations.refusals import EndpointError, refusal_of
from evalckpt.integrations.throttle import turn_at
from evalckpt.records.schema import MONEY, Usage
from evalckpt.records.secrets import scrub
from evalckpt.runner.job.providers import Answer
from evalckpt.runner.job.requests import RequestStep
from evalckpt.store.values import as_usage

# With these, no text is the model's real answer, and asking again would only pay twice.
_SILENT_ENDINGS = ("length", "content_filter", "tool_calls")
_OPENAI = "https://api.openai.com/v1"
_making = threading.Lock()

Body = dict[str, Any]


def text_of(message: Mapping[str, Any]) -> Any:
    content = message.get("content") or message.get("refusal") or message.get("content")
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part.get("type") == "text")
    return content


class Endpoint:
    def __init__(self, base_url: str | None, key_name: str, price: Price | None) -> None:
        self.key_name = key_name
        self._base_url = base_url
        self._price = price
        self._clients: dict[Any, Any] = {}  # an async one for each loop, a plain one under None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_clients": {}}  # Each worker process makes its own.

    @property
    def _address(self) -> str | None:
        return self._base_url or os.environ.get("OPENAI_BASE_URL") or None

    @property
    def _key(self) -> str:
        return os.environ.get(self.key_name, "").strip()

    @property
    def place(self) -> tuple[Any, ...]:
        """The same for endpoints that can stand in for each other."""
        return self._address, self.key_name, *(self._price or {}).items()

    def connect(self, loop: Any = None) -> Any:
        """Makes no request. Raises if none could succeed."""
        with _making:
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
                    api_key=self._key or "unset", base_url=self._address, max_retries=0
                )
            return self._clients[loop]

    @contextmanager
    def client(self, loop: Any = None) -> Iterator[Any]:
        """What its requests raise comes out as an `EndpointError`."""
        try:
            client = self.connect(loop)
        except (BadInput, ImportError) as error:
            raise EndpointError(str(error), fatal=True) from None
        openai = require("openai", "A model endpoint")
        try:
            yield client
        except openai.APIStatusError as error:
            text, headers = scrub(error.response.text, [client.api_key]), error.response.headers
            raise refusal_of(error.status_code, error.code, text, headers, self.key_name) from None
        except openai.APIConnectionError as error:
            cause = scrub(str(error.__cause__ or error), [client.api_key])
            raise EndpointError(f"No answer from {client.base_url}: {cause}") from None

    def as_sent(self, body: Body) -> Body:
        body, host = dict(body), (self._address or _OPENAI).split("/")[2:3]
        if "max_tokens" in body and "".join(host).partition(":")[0].endswith("openai.com"):
            body["max_completion_tokens"] = body.pop("max_tokens")  # Its newer models insist.
        return body

    def _post(self, client: Any, body: Body) -> Any:
        rest = self.as_sent(body)
        return client.chat.completions.with_raw_response.create(
            model=rest.pop("model"), messages=rest.pop("messages"), extra_body=rest
        )

    def send(self, body: Body, request: RequestStep) -> Answer:
        with turn_at((self._address, self.key_name, str(body["model"]))) as turn:
            while True:
                for pause in chain(request.waits(is_async=False), turn.waits()):
                    time.sleep(pause)
                    request.check()
                with turn.sending(), self.client() as client:
                    return self.read(self._post(client, body).text, body["model"], request.charge)

    async def asend(self, body: Body, request: RequestStep) -> Answer:
        import asyncio

        with turn_at((self._address, self.key_name, str(body["model"]))) as turn:
            while True:
                for pause in chain(request.waits(is_async=True), turn.waits()):
                    await asyncio.sleep(pause)
                    request.check()
                with turn.sending(), self.client(asyncio.get_running_loop()) as client:
                    reply = await self._post(client, body)
                    return self.read(reply.text, body["model"], request.charge)

    def _usage(self, reply: Any, model: str, in_batch: bool) -> Usage:
        # Servers list many kinds of token that were not used.
        usage = {k: n for k, n in as_usage(reply.get("usage")).items() if n or "." not in k}
        names, url = [reply.get("model"), model], self._address or _OPENAI
        cost = cost_of(usage, self._price, names, url, in_batch)
        return usage if cost is None else usage | {MONEY: cost}

    def read(
        self, text: str, model: str, charge: Callable[[Usage], None], in_batch: bool = False
    ) -> Answer:
        try:
            reply = json.loads(text)
            charge(usage := self._usage(reply, model, in_batch))
            choice = reply["choices"][0]
            given, ending = choice["message"], choice.get("finish_reason")
            has_answer = isinstance(text_of(given), str) or given.get("tool_calls")
        except (ValueError, LookupError, TypeError, AttributeError):
            problem = "no choices"
        else:
            if has_answer or ending in _SILENT_ENDINGS:
                # Sent back in a later request, an empty list of tool calls or a null is refused.
                message = {"role": "assistant", "content": None if given.get("tool_calls") else ""}
                message |= {name: member for name, member in given.items() if member}
                details = {"logprobs": choice["logprobs"]} if choice.get("logprobs") else {}
                details |= {"finish_reason": ending, "model": reply.get("model")}
                return Answer(message, details, usage)
            problem = "no content"
        raise EndpointError(f"The reply has {problem}: {scrub(text, [self._key])[:500]}")
