"""A model at any OpenAI-compatible chat endpoint: as a ready task, and for agents and judges."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from evalckpt.analysis.plain import to_text
from evalckpt.errors import BadInput
from evalckpt.inspection.makeup import Declared
from evalckpt.integrations.endpoint import Body, Endpoint, text_of
from evalckpt.integrations.fields import field_of
from evalckpt.integrations.openai_batches import OpenAIBatches
from evalckpt.integrations.prices import as_price
from evalckpt.integrations.refusals import EndpointError
from evalckpt.records.conversation import Message
from evalckpt.runner.job.calls import Halted, pause_for
from evalckpt.runner.job.context import ACTIVE
from evalckpt.runner.job.providers import Answer
from evalckpt.runner.job.requests import RequestStep
from evalckpt.store.values import Output

_FIELD = re.compile(r"\{\{|\}\}|\{(\w(?:[\w .-]*\w)?)\}")
_NOTED = ("refusal", "reasoning_content", "reasoning", "tool_calls")


def _fill(template: str, example: Any) -> str:
    """`{name}` is a field. Other braces, as in JSON, are text, and doubled ones stand for one."""
    doubles = "{{" in template

    def replacement(match: re.Match[str]) -> str:
        if match[1]:
            return to_text(field_of(example, match[1]))
        return match[0][0] if doubles else match[0]

    return _FIELD.sub(replacement, template)


def _as_json(value: Any) -> Any:
    """For what JSON has no form for, such as the SDK's own messages and a frame's arrays."""
    if hasattr(value, "model_dump") and not isinstance(value, type):
        return value.model_dump(mode="json", exclude_none=True)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(
        f"JSON has no form for a {type(value).__qualname__}. Write it as the API has it; an image "
        'is {"type": "image_url", "image_url": {"url": "data:image/png;base64,..."}}'
    )


def _refuse_unless_settings(settings: Mapping[str, Any], key_name: str) -> None:
    if "api_key" in settings:
        raise BadInput(f"The key is read from the environment. Set {key_name}.")
    if refused := settings.keys() & {"n", "stream", "messages"}:
        raise BadInput(f"{min(refused)} cannot be set: one request is one reply. See repeats=.")


class Chat(Declared):
    """A model. As a task, it fills `prompt` from the example and returns the reply.

    Inside a task or a scorer, each of its requests is a step, and its usage is counted.

    The model, the prompts and `sampling` (`temperature`, `max_tokens`, anything that the server
    takes) are part of a run's identity. The address and the key are not. The key is read from
    the environment variable `api_key_env`. Each call makes one request, so pass `retries=` to
    `evaluate`, which then waits as long as the server asks.

    `price` is in dollars for a million tokens: `{"input": 2, "output": 8}`, and `"cached"` if that
    differs. With `batch`, requests go through the provider's batch API. Neither is identity.
    """

    def __init__(
        self,
        model: str,
        prompt: str | None = None,
        *,
        system: str | None = None,
        base_url: str | None = None,
        api_key_env: str = "OPENAI_API_KEY",
        price: Mapping[str, float] | None = None,
        batch: bool = False,
        **sampling: Any,
    ) -> None:
        _refuse_unless_settings(sampling, api_key_env)
        if base_url is not None and not re.match(r"https?://[^/@]+(/|$)", base_url):
            raise BadInput(
                "The base URL must look like http://localhost:8000/v1, with no password in it."
            )
        self._model, self._prompt, self._system = model, prompt, system
        self._endpoint = Endpoint(base_url, api_key_env, as_price(price))
        self._uses_batches = batch
        self._sampling = {name: value for name, value in sampling.items() if value is not None}

    def settings(self) -> dict[str, Any]:
        texts = {"prompt": self._prompt, "system": self._system}
        given = {name: text for name, text in texts.items() if text is not None}
        return {"model": self._model, **given, **self._sampling}

    @property
    def fields(self) -> list[str]:
        """The fields that the prompts name, to pass as `inputs=`."""
        names = _FIELD.findall(f"{self._system or ''}\n{self._prompt or '{messages}'}")
        return list(dict.fromkeys(filter(None, names)))

    def messages(self, example: Any) -> list[Message]:
        """With no prompt, the example is a conversation, or has one in its field `messages`."""
        if self._prompt is not None:
            return self._with_system(_fill(self._prompt, example), example)
        is_conversation = isinstance(example, str | list | tuple)
        return self._with_system(
            example if is_conversation else field_of(example, "messages"), example
        )

    def _with_system(self, given: Any, example: Any) -> list[Message]:
        """With no example, the system prompt is taken as it stands."""
        if isinstance(given, Mapping) or not isinstance(given, Iterable):
            raise BadInput(f"A conversation is a list of messages, or a text, not {given!r:.60}.")
        messages = [{"role": "user", "content": given}] if isinstance(given, str) else list(given)
        has_own = any(isinstance(m, Mapping) and m.get("role") == "system" for m in messages[:1])
        if self._system is None or has_own:
            return messages
        system = self._system if example is None else _fill(self._system, example)
        return [{"role": "system", "content": system}, *messages]

    def connect(self) -> Any:
        """Makes no request. Raises if none could succeed."""
        return self._endpoint.connect()

    def _body(self, messages: list[Message], settings: Mapping[str, Any]) -> Body:
        """A copy in JSON's own types, which later changes to the conversation leave alone."""
        _refuse_unless_settings(settings, self._endpoint.key_name)
        body = {"model": self._model, "messages": messages, **self._sampling, **settings}
        if (context := ACTIVE.get(None)) and type(body.get("seed")) is int:
            body["seed"] += context.repeat  # Otherwise every repeat would be the same sample.
        form: Any = body.get("response_format")
        if hasattr(form, "model_json_schema"):
            schema = {"name": form.__name__, "schema": form.model_json_schema()}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        try:
            body = json.loads(json.dumps(body, default=_as_json, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise EndpointError(f"The request cannot be sent: {error}.", retry=False) from None
        if not messages or not all(type(m) is dict and "role" in m for m in body["messages"]):
            raise EndpointError(
                'A conversation needs messages such as {"role": "user", "content": "Hello"}, not '
                f"{body['messages']!r:.80}.",
                retry=False,
            )
        return {name: value for name, value in body.items() if value is not None}

    def _is_for_a_batch(self, request: RequestStep) -> bool:
        return self._uses_batches or request.is_for_a_batch

    def _wait_for_a_batch(self, request: RequestStep, body: Body) -> NoReturn:
        batches = OpenAIBatches(self._endpoint, str(body["model"]))
        request.wait_for_a_batch(batches, batches.payload_of(body))

    def _ask(self, body: Body) -> tuple[Answer, RequestStep]:
        if (request := RequestStep(body)).answer is not None:
            return request.answer, request
        if self._is_for_a_batch(request):
            self._wait_for_a_batch(request, body)
        with request.sending():
            return request.settle(self._endpoint.send(body, request)), request

    def complete(self, messages: Iterable[Any], **settings: Any) -> Message:
        """The assistant's next message, as a plain dict that can be appended to `messages`.

        `settings`, such as `tools` or `response_format`, are laid over the `Chat`'s own.
        """
        body = self._body(self._with_system(messages, None), settings)
        return dict(self._ask(body)[0].value)

    async def acomplete(self, messages: Iterable[Any], **settings: Any) -> Message:
        """`complete`, awaited."""
        body = self._body(self._with_system(messages, None), settings)
        if (request := RequestStep(body)).answer is not None:
            return dict(request.answer.value)
        if self._is_for_a_batch(request):
            try:
                self._wait_for_a_batch(request, body)
            except Halted:
                await pause_for(request.waits_for_others())
                raise
        with request.sending():
            return dict(request.settle(await self._endpoint.asend(body, request)).value)

    def __call__(self, example: Any) -> Output:
        try:
            body = self._body(self.messages(example), {})
        except BadInput as error:
            raise EndpointError(str(error), retry=False) from None
        (message, details, usage), request = self._ask(body)
        metadata = {name: message[name] for name in _NOTED if name in message} | details
        return request.as_output(text_of(message) or "", usage, metadata)
