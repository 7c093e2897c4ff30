"""A model at any OpenAI-compatible chat endpoint: as a ready task, and for agents and judges."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from evalckpt.analysis.plain import members
from evalckpt.calls.owners import request_owner
from evalckpt.calls.providers import Answer
from evalckpt.datasets.fields import field_of
from evalckpt.dependencies.fingerprints import Declared
from evalckpt.errors import BadInput
from evalckpt.models.chat_request import ChatRequest
from evalckpt.models.endpoint import OPTIONS, STREAMING, Body, Endpoint, text_of
from evalckpt.models.images import BadImage, Image, as_image, has_image_suffix
from evalckpt.models.prompt_values import PromptValues
from evalckpt.models.prompts import JinjaPrompt, Prompt
from evalckpt.recording.http_errors import EndpointError
from evalckpt.recording.prices import as_price
from evalckpt.records.conversation import Message
from evalckpt.store.values import Output
from evalckpt.text import tell

_NOTED = ("refusal", "reasoning_content", "reasoning", "tool_calls", "function_call")


def _as_json(value: Any) -> Any:
    """Convert what JSON has no form for, such as the SDK's messages and a frame's arrays."""
    if hasattr(value, "model_dump") and not isinstance(value, type):
        return value.model_dump(mode="json", exclude_none=True)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(
        f"JSON has no form for a {type(value).__qualname__}. Write it as the API has it. To send "
        'an image, make the content a list, such as ["What is this?", image]'
    )


def _image_part(item: Any) -> Any:
    """Return the API's part for an image, or for a part that has an image in place of its URL."""
    if image := as_image(item):
        return image.part()
    source = item.get("image_url") if isinstance(item, Mapping) else None
    url = source.get("url") if isinstance(source, Mapping) else None
    if not isinstance(url, str) and (image := as_image(url)):
        return {**item, "image_url": {**item["image_url"], "url": image.url()}}
    return None


def _with_image_parts(message: Any) -> Any:
    """Turn content such as `["What is this?", image]` into the API's parts."""
    content = message.get("content") if isinstance(message, Mapping) else None
    if not isinstance(content, list | tuple) or not any(images := list(map(_image_part, content))):
        return message
    texts = ({"type": "text", "text": one} if isinstance(one, str) else one for one in content)
    return {**message, "content": [a or b for a, b in zip(images, texts, strict=True)]}


def _flattened(given: Mapping[str, Any], key_name: str) -> dict[str, Any]:
    """Return the settings with those of `extra_body` among them, as the SDK sends them."""
    settings = dict(given)
    settings |= settings.pop("extra_body", None) or {}
    if "api_key" in settings:
        raise BadInput(f"The key is read from the environment. Set {key_name}.")
    if refused := settings.keys() & {"n", "messages"}:
        raise BadInput(f"{min(refused)} cannot be set: one request is one reply. See repeats=.")
    return settings


def _as_message(answer: Answer, body: Body) -> Message:
    if body.get("logprobs"):
        return {**answer.value, "logprobs": answer.details.get("logprobs")}
    return dict(answer.value)


class Chat(Declared):
    """A model. As a task, it fills `prompt` from the example and returns the reply.

    Inside a task or a scorer, each of its requests is a step, and its usage is counted.

    The model, the prompts and `sampling` (`temperature`, `max_tokens`, anything that the server
    takes) are part of a run's identity. The address and the key are not. The key is read from
    the environment variable `api_key_env`. Each call makes one request, so pass `retries=` to
    `evaluate`, which then waits as long as the server asks.

    `price` is in dollars for a million tokens: `{"input": 2, "output": 8}`, and `"cached"` if that
    differs. With `batch`, requests go through the provider's batch API. With `stream`, replies
    outside a batch are streamed, so that the connection is never idle. All three may change between
    starts.

    With `jinja`, the prompts are Jinja templates. `extra_body`, `extra_headers` and `extra_query`
    are as in OpenAI's SDK.

    A field that holds an image is sent as an image, at its place in the prompt.
    """

    _has_prompts = True
    _image_folders: tuple[str, ...] = ()  # where a relative path is tried before the working folder
    _has_advised = False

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
        stream: bool = False,
        jinja: bool = False,
        **sampling: Any,
    ) -> None:
        if base_url is not None and not re.match(r"https?://[^/@]+(/|$)", base_url):
            raise BadInput(
                "The base URL must look like http://localhost:8000/v1, with no password in it."
            )
        self._model, self._texts = model, {"prompt": prompt, "system": system}
        kind = JinjaPrompt if jinja else Prompt
        self._prompt, self._system = (None if t is None else kind(t) for t in (prompt, system))
        self._uses_batches, self._is_jinja = batch, jinja
        options = {name: sampling.pop(name) for name in OPTIONS if name in sampling}
        self._endpoint = Endpoint(base_url, api_key_env, as_price(price), options)
        sampling = _flattened(sampling, api_key_env)
        self._streaming = {"stream": stream} | {
            name: sampling.pop(name) for name in STREAMING if name in sampling
        }
        self._sampling = {name: value for name, value in sampling.items() if value is not None}

    def settings(self) -> dict[str, Any]:
        given: dict[str, Any] = {n: text for n, text in self._texts.items() if text is not None}
        if self._is_jinja or any(one.was_filled_otherwise for one in self._prompts):
            given["template"] = "Jinja" if self._is_jinja else "with paths, letters and LaTeX"
        return {"model": self._model, **given, **self._sampling}

    @property
    def _prompts(self) -> list[Prompt | JinjaPrompt]:
        return [one for one in (self._system, self._prompt) if one is not None]

    def _fields_among(self, known: list[str] | None) -> list[str]:
        names = [name for one in self._prompts for name in one.fields(known)]
        return list(dict.fromkeys(names + ["messages"] * (self._prompt is None)))

    @property
    def fields(self) -> list[str]:
        """The fields that the prompts name, to pass as `inputs=`."""
        return self._fields_among(None)

    def messages(self, example: Any) -> list[Message]:
        """Return the conversation that is sent for an example.

        With no prompt, the example is itself the conversation, or has it in its field `messages`.
        """
        if self._prompt is not None:
            return self._with_system(
                [{"role": "user", "content": self._content(self._prompt, example)}], example
            )
        is_conversation = isinstance(example, str | list | tuple)
        return self._with_system(
            example if is_conversation else field_of(example, "messages"), example
        )

    def _content(self, prompt: Prompt | JinjaPrompt, example: Any) -> Any:
        values = PromptValues()
        return values.content(prompt.fill(example, values), self._image_folders)

    def _images_for(self, example: Any) -> Iterator[Image]:
        """Yield the images in the prompts, without reading them. Raise if a prompt has a fault."""
        for prompt in self._prompts:
            values = PromptValues()
            yield from values.images_in(prompt.fill(example, values))

    def _check_images(self, example: Any, is_strict: bool = False) -> None:
        """Raise if an image is missing or invalid. With `is_strict`, raise for any bad prompt."""
        try:
            images = list(self._images_for(example))
        except BadInput as error:
            if is_strict or isinstance(error, BadImage):
                raise
            return
        for image in images:
            image.check(self._image_folders)
        if not (images or self._has_advised):
            self._advise_on_paths(members(example) or {})

    def _advise_on_paths(self, fields: Mapping[str, Any]) -> None:
        """Say once that a field is sent as text, if it might have been meant as an image."""
        for name, value in fields.items():
            if has_image_suffix(value) and any(
                os.path.isfile(os.path.join(folder, value)) for folder in (*self._image_folders, "")
            ):
                texts = "".join(filter(None, self._texts.values()))
                if name in self._fields_among(list(fields)) and "as_text" not in texts:
                    self._has_advised = True
                    how = f"{{{{ {name} | image }}}}" if self._is_jinja else f"{{{name}:image}}"
                    tell(f"The field {name!r} is sent as text. To send its image, write {how}.")

    def _files_for(self, example: Any) -> list[str]:
        with suppress(BadInput):
            paths = [image.path(self._image_folders) for image in self._images_for(example)]
            return [os.path.abspath(path) for path in paths if path]
        return []

    def _prompt_differs_from_format2(self, example: Any) -> bool:
        values = PromptValues()
        for prompt in self._prompts:
            with suppress(BadInput):  # A judge's prompt also has fields that the example lacks.
                prompt.fill(example, values, is_lenient=True)
        return values.differs_from_format2

    def _with_system(self, given: Any, example: Any) -> list[Message]:
        """Put the system prompt first. With no example to fill it from, it is used as it is."""
        if isinstance(given, Mapping) or not isinstance(given, Iterable):
            raise BadInput(f"A conversation is a list of messages, or a text, not {given!r:.60}.")
        messages = [{"role": "user", "content": given}] if isinstance(given, str) else list(given)
        has_own = any(isinstance(m, Mapping) and m.get("role") == "system" for m in messages[:1])
        if self._system is None or has_own:
            return messages
        system = self._texts["system"] if example is None else self._content(self._system, example)
        return [{"role": "system", "content": system}, *messages]

    def connect(self) -> Any:
        """Return the SDK's client, without sending anything. Raise if no request could succeed."""
        return self._endpoint.connect()

    def _body(self, messages: list[Message], settings: Mapping[str, Any]) -> Body:
        """Build the request's body. It is a copy, so the caller may go on changing `messages`."""
        settings = _flattened(settings, self._endpoint.key_name)
        body = {"model": self._model, "messages": messages, **self._sampling}
        body |= self._streaming | settings
        if (context := request_owner()) and type(body.get("seed")) is int:
            body["seed"] += context.repeat  # Otherwise every repeat would be the same sample.
        form: Any = body.get("response_format")
        if hasattr(form, "model_json_schema"):
            schema = {"name": form.__name__, "schema": form.model_json_schema()}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        try:
            body["messages"] = list(map(_with_image_parts, messages))
            body = json.loads(json.dumps(body, default=_as_json, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise EndpointError(
                f"The request cannot be sent: {str(error).rstrip('.')}.", retry=False
            ) from None
        if not messages or not all(type(m) is dict and "role" in m for m in body["messages"]):
            raise EndpointError(
                'A conversation needs messages such as {"role": "user", "content": "Hello"}, not '
                f"{body['messages']!r:.80}.",
                retry=False,
            )
        for message in body["messages"]:
            message.pop("logprobs", None)  # `complete` adds it, and a server would refuse it.
        return {name: value for name, value in body.items() if value is not None}

    def _request(self, body: Body, is_async: bool = False) -> ChatRequest:
        return ChatRequest(self._endpoint, body, self._uses_batches, is_async)

    def _answer(self, messages: list[Message]) -> Answer:
        """Like `complete`, but with the reply's details, such as why it ended."""
        answer: Answer = self._request(self._body(self._with_system(messages, None), {})).ask()
        return answer

    def complete(self, messages: Iterable[Any], **settings: Any) -> Message:
        """The assistant's next message, as a plain dict that can be appended to `messages`.

        `settings`, such as `tools` or `response_format`, override the `Chat`'s own. With
        `logprobs=True`, the message has a member `logprobs`, which is never sent back.
        """
        body = self._body(self._with_system(messages, None), settings)
        return _as_message(self._request(body).ask(), body)

    async def acomplete(self, messages: Iterable[Any], **settings: Any) -> Message:
        """The async form of `complete`."""
        body = self._body(self._with_system(messages, None), settings)
        return _as_message(await self._request(body, is_async=True).ask(), body)

    def __call__(self, example: Any) -> Output:
        try:
            body = self._body(self.messages(example), {})
        except BadInput as error:
            raise EndpointError(str(error), retry=False) from None
        request = self._request(body)
        message, details, usage = request.ask()
        metadata = {name: message[name] for name in _NOTED if name in message} | details
        return request.as_output(text_of(message) or "", usage, metadata)
