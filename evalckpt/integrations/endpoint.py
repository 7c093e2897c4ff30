"""One request to an OpenAI-compatible endpoint: its clients, its reply, and how it can fail."""

import json
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from evalckpt.errors import BadInput
from evalckpt.extras import require
from evalckpt.records.schema import Usage
from evalckpt.records.secrets import scrub
from evalckpt.runner.job.requests import Answer
from evalckpt.runner.job.retry import Advised
from evalckpt.store.values import as_usage

_LONGEST_WAIT_SECONDS = 900
# With these, no text is the model's real answer, and asking again would only pay twice.
_SILENT_ENDINGS = ("length", "content_filter", "tool_calls")
_making = threading.Lock()

Body = dict[str, Any]
Charge = Callable[[Usage], None]


class EndpointError(Advised):
    """The endpoint gave no answer."""


def _retry_after(headers: Mapping[str, str]) -> float | None:
    from email.utils import parsedate_to_datetime

    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            return max(0.0, float(headers[name]) * unit)
    with suppress(KeyError, ValueError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None


def text_of(message: Mapping[str, Any]) -> Any:
    content = message.get("content") or message.get("refusal") or message.get("content")
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part.get("type") == "text")
    return content


def read_reply(text: str, key: str, charge: Charge) -> Answer:
    try:
        reply = json.loads(text)
        # Servers list many kinds of token that were not used.
        usage = {k: n for k, n in as_usage(reply.get("usage")).items() if n or "." not in k}
        charge(usage)
        choice = reply["choices"][0]
        given, ending = choice["message"], choice.get("finish_reason")
        has_answer = isinstance(text_of(given), str) or given.get("tool_calls")
    except (ValueError, LookupError, TypeError, AttributeError):
        problem = "no choices"
    else:
        if has_answer or ending in _SILENT_ENDINGS:
            # Sent back in a later request, an empty list of tool calls or a bare null is refused.
            message = {"role": "assistant", "content": None if given.get("tool_calls") else ""}
            message |= {name: member for name, member in given.items() if member}
            details = {"logprobs": choice["logprobs"]} if choice.get("logprobs") else {}
            details |= {"finish_reason": ending, "model": reply.get("model")}
            return Answer(message, details, usage)
        problem = "no content"
    raise EndpointError(f"The reply has {problem}: {scrub(text, [key])[:500]}")


class Endpoint:
    def __init__(self, base_url: str | None, key_name: str) -> None:
        self._base_url, self._key_name = base_url, key_name
        self._clients: dict[Any, Any] = {}  # an async one for each loop, a plain one under None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_clients": {}}  # Each worker process makes its own.

    def connect(self, loop: Any = None) -> Any:
        """Makes no request. Raises if none could succeed."""
        with _making:
            if loop not in self._clients:
                openai = require("openai", "A model endpoint")
                key = os.environ.get(self._key_name, "").strip()
                address = self._base_url or os.environ.get("OPENAI_BASE_URL") or None
                if not key and not address:
                    raise BadInput(
                        f"Set {self._key_name}, or give the base URL of your own server."
                    )
                self._clients = {
                    k: c for k, c in self._clients.items() if not (k and k.is_closed())
                }
                kind = openai.OpenAI if loop is None else openai.AsyncOpenAI
                # The client wants a key even for a server that does not.
                self._clients[loop] = kind(api_key=key or "unset", base_url=address, max_retries=0)
            return self._clients[loop]

    def send(self, body: Body, charge: Charge) -> Answer:
        with self._client(None) as client:
            return read_reply(self._post(client, body).text, client.api_key, charge)

    async def asend(self, body: Body, charge: Charge) -> Answer:
        import asyncio

        with self._client(asyncio.get_running_loop()) as client:
            return read_reply((await self._post(client, body)).text, client.api_key, charge)

    def _post(self, client: Any, body: Body) -> Any:
        rest = dict(body)
        if "max_tokens" in rest and str(client.base_url.host).endswith("openai.com"):
            rest["max_completion_tokens"] = rest.pop("max_tokens")  # Its newer models insist.
        return client.chat.completions.with_raw_response.create(
            model=rest.pop("model"), messages=rest.pop("messages"), extra_body=rest
        )

    @contextmanager
    def _client(self, loop: Any) -> Iterator[Any]:
        """What its requests raise comes out as an `EndpointError`."""
        try:
            client = self.connect(loop)
        except (BadInput, ImportError) as error:
            raise EndpointError(str(error), fatal=True) from None
        openai = require("openai", "A model endpoint")
        try:
            yield client
        except openai.APIStatusError as error:
            raise self._refusal(error, client.api_key) from None
        except openai.APIConnectionError as error:
            cause = scrub(str(error.__cause__ or error), [client.api_key])
            raise EndpointError(f"No answer from {client.base_url}: {cause}") from None

    def _refusal(self, error: Any, key: str) -> EndpointError:
        status, after = error.status_code, _retry_after(error.response.headers)
        message = f"HTTP {status}: {scrub(error.response.text, [key])[:1000]}"
        hopeless = {
            401: f"Check {self._key_name}.",
            402: "Check the account's credit.",
            404: "Check the model's name, and the base URL, which usually ends in /v1.",
        }
        if advice := hopeless.get(402 if error.code == "insufficient_quota" else status):
            return EndpointError(f"{advice} {message}", fatal=True)
        passing = status in (408, 409, 429) or status >= 500
        return EndpointError(
            message, retry=passing and (after or 0) <= _LONGEST_WAIT_SECONDS, after=after
        )
