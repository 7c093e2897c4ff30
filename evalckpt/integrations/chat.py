"""A ready task for any OpenAI-compatible chat endpoint."""

import json
import os
import re
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from evalckpt.analysis.plain import to_text
from evalckpt.errors import BadInput
from evalckpt.extras import require
from evalckpt.inspection.makeup import Declared
from evalckpt.integrations.fields import field_of
from evalckpt.records.secrets import scrub
from evalckpt.runner.job.context import ACTIVE
from evalckpt.runner.job.retry import Advised
from evalckpt.store.values import Output, as_usage

_FIELD = re.compile(r"\{\{|\}\}|\{(\w(?:[\w .-]*\w)?)\}")
_LONGEST_WAIT_SECONDS = 900
# With these, no text is the model's real answer, and asking again would only pay twice.
_SILENT_ENDINGS = ("length", "content_filter", "tool_calls")
_making = threading.Lock()


def _fill(template: str, example: Any) -> str:
    """`{name}` is a field. Other braces, as in JSON, are text, and doubled ones stand for one."""
    doubles = "{{" in template

    def replacement(match: re.Match[str]) -> str:
        if match[1]:
            return to_text(field_of(example, match[1]))
        return match[0][0] if doubles else match[0]

    return _FIELD.sub(replacement, template)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    from email.utils import parsedate_to_datetime

    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            return max(0.0, float(headers[name]) * unit)
    with suppress(KeyError, ValueError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None


class EndpointError(Advised):
    """The endpoint gave no answer."""


class Chat(Declared):
    """A task that fills `prompt` from the example, and returns the model's reply.

    The model, the prompts and `sampling` (`temperature`, `max_tokens`, anything that the server
    takes) are part of a run's identity. The address and the key are not. The key is read from
    the environment variable `api_key_env`. Each call makes one request, so pass `retries=` to
    `evaluate`, which then waits as long as the server asks.
    """

    def __init__(
        self,
        model: str,
        prompt: str,
        *,
        system: str | None = None,
        base_url: str | None = None,
        api_key_env: str = "OPENAI_API_KEY",
        **sampling: Any,
    ) -> None:
        if "api_key" in sampling:
            raise BadInput(f"The key is read from the environment. Set {api_key_env}.")
        if refused := sampling.keys() & {"n", "stream", "messages"}:
            raise BadInput(f"{min(refused)} cannot be set: one example is one reply. See repeats=.")
        if base_url is not None and not re.match(r"https?://[^/@]+(/|$)", base_url):
            raise BadInput(
                "The base URL must look like http://localhost:8000/v1, with no password in it."
            )
        self._model, self._prompt, self._system = model, prompt, system
        self._base_url, self._key_name = base_url, api_key_env
        self._sampling = {name: value for name, value in sampling.items() if value is not None}
        self._client: Any = None

    def settings(self) -> dict[str, Any]:
        system = {} if self._system is None else {"system": self._system}
        return {"model": self._model, "prompt": self._prompt, **system, **self._sampling}

    @property
    def fields(self) -> list[str]:
        """The fields that the prompts name, to pass as `inputs=`."""
        names = _FIELD.findall(f"{self._system or ''}\n{self._prompt}")
        return list(dict.fromkeys(filter(None, names)))

    def messages(self, example: Any) -> list[dict[str, str]]:
        templates = {"system": self._system, "user": self._prompt}
        return [
            {"role": role, "content": _fill(template, example)}
            for role, template in templates.items()
            if template is not None
        ]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_client": None}  # Each worker process makes its own.

    def connect(self) -> Any:
        """Makes no request. Raises if none could succeed."""
        with _making:
            if self._client is None:
                openai = require("openai", "A model endpoint")
                key = os.environ.get(self._key_name, "").strip()
                address = self._base_url or os.environ.get("OPENAI_BASE_URL") or None
                if not key and not address:
                    raise BadInput(
                        f"Set {self._key_name}, or give the base URL of your own server."
                    )
                # The client wants a key even for a server that does not.
                self._client = openai.OpenAI(
                    api_key=key or "unset", base_url=address, max_retries=0
                )
            return self._client

    def _request(self, client: Any, example: Any) -> str:
        body, context = dict(self._sampling), ACTIVE.get(None)
        if context and type(body.get("seed")) is int:
            body["seed"] += context.repeat  # Otherwise every repeat would be the same sample.
        if "max_tokens" in body and str(client.base_url.host).endswith("openai.com"):
            body["max_completion_tokens"] = body.pop("max_tokens")  # Its newer models insist.
        reply = client.chat.completions.with_raw_response.create(
            model=self._model, messages=self.messages(example), extra_body=body
        )
        return str(reply.text)

    def __call__(self, example: Any) -> Output:
        try:
            client = self.connect()
        except (BadInput, ImportError) as error:
            raise EndpointError(str(error), fatal=True) from None
        openai = require("openai", "A model endpoint")
        try:
            return _output(self._request(client, example), client.api_key)
        except BadInput as error:
            raise EndpointError(str(error), retry=False) from None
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


def _output(text: str, key: str) -> Output:
    usage: dict[str, float] = {}
    try:
        reply = json.loads(text)
        # Servers list many kinds of token that were not used.
        usage = {k: n for k, n in as_usage(reply.get("usage")).items() if n or "." not in k}
        choice = reply["choices"][0]
        message, ending = choice["message"], choice.get("finish_reason")
        content = message.get("content") or message.get("refusal") or message.get("content")
        if isinstance(content, list):
            content = "".join(part["text"] for part in content if part.get("type") == "text")
    except (ValueError, LookupError, TypeError, AttributeError):
        problem = "no choices"
    else:
        if isinstance(content, str) or ending in _SILENT_ENDINGS:
            extras = ("refusal", "reasoning_content", "reasoning", "tool_calls")
            metadata = {name: message[name] for name in extras if message.get(name)}
            metadata |= {"logprobs": choice["logprobs"]} if choice.get("logprobs") else {}
            metadata |= {"finish_reason": ending, "model": reply.get("model")}
            return Output(content or "", usage=usage, metadata=metadata)
        problem = "no content"
    if context := ACTIVE.get(None):
        context.add_usage(usage)
    raise EndpointError(f"The reply has {problem}: {scrub(text, [key])[:500]}")
