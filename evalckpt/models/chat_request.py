"""One request of a `Chat`, as a saved call. It is known by its whole body."""

import json
from functools import partial
from typing import Any

from evalckpt.calls.admission import while_throttled
from evalckpt.calls.call import Call
from evalckpt.calls.context import IS_BARE_THREAD, STEP_PATH
from evalckpt.calls.errors import AttemptEnded
from evalckpt.calls.owners import request_owner, steps_for_chat
from evalckpt.calls.providers import Answer, Provider, outside_a_task
from evalckpt.calls.saved_call import saved_call
from evalckpt.calls.usage import Charge, charges_inside
from evalckpt.models.endpoint import Body, Endpoint, without_options
from evalckpt.models.openai_batches import OpenAIBatches
from evalckpt.recording.model_request import ModelRequest
from evalckpt.records.decoding import reopen
from evalckpt.records.encoding import Packed, digest, pack
from evalckpt.records.schema import Usage
from evalckpt.store.values import Output, is_cut_off
from evalckpt.text import encodable


class ChatRequest(ModelRequest):
    name = "chat"

    def __init__(self, endpoint: Endpoint, body: Body, needs_batch: bool, is_async: bool) -> None:
        self.model = str(body.get("model"))
        self.needs_batch = needs_batch
        self._endpoint = endpoint
        self._body = body
        self._is_async = is_async
        self._send = endpoint.asend if is_async else endpoint.send
        self._charge = Charge((), {}, {})

    def ask(self) -> Any:
        """Return the `Answer`, or an awaitable for it if the request is async."""
        steps = steps_for_chat()
        if self.needs_batch and not (steps and steps.is_saving):
            raise outside_a_task()
        if not steps:
            return self._send(self._body, {}, lambda usage: None, iter)
        body = without_options(self._body)
        hashes = [digest(message, "a message") for message in body.pop("messages")]
        # Settings are hashed as text, since the model sees the order within a schema or a tool.
        settings = {name: json.dumps(value) for name, value in body.items()}
        self.arguments = digest([settings, "".join(hashes)])
        self.join_attempt(steps, self._body["messages"], hashes, body)
        try:
            return saved_call(steps, self)
        except AttemptEnded:
            if not IS_BARE_THREAD.get():
                raise
        return self.ask()  # It was not sent, and now belongs to no attempt.

    def is_async(self) -> bool:
        return self._is_async

    def make(self) -> Any:
        steps, call = self.steps, STEP_PATH.get()[-1]
        on_usage: Any = partial(self.charge, call)
        pauses = partial(while_throttled, steps, call)
        return self._send(self._body, steps.scope.options.prices, on_usage, pauses)

    def for_batch(self) -> tuple[Provider, Any]:
        batches = OpenAIBatches(self._endpoint, self.model, self.steps.scope.options.prices)
        return batches, batches.payload_of(self._body)

    def pack(self, returned: Answer) -> tuple[Packed, Packed]:
        self.is_cut_off = is_cut_off(returned.details)
        self.served = encodable(str(returned.details.get("model") or ""))
        return pack(returned.value, "the reply"), pack(returned.details, "the reply")

    def result(self, call: Call, value: Packed, metadata: Packed, is_replay: bool) -> Answer:
        self.share_messages(call)
        self._charge = charges_inside(self.steps.context._charges, (*call.outer, call))[-1]
        return Answer(reopen(value), reopen(metadata), dict(self._charge.usage))

    def as_output(self, value: Any, usage: Usage, metadata: dict[str, Any]) -> Output:
        """Wrap an answer whose usage is counted already.

        A task that reads the output's usage may report it again by hand, which must add nothing.
        What a task reports without having read it comes from another client, and does count.
        """
        if request_owner() is None:
            return Output(value, usage=usage, metadata=metadata)
        watched = _WatchedOutput(value, usage=usage, metadata=metadata)
        object.__setattr__(watched, "charge", self._charge)
        return watched


class _WatchedOutput(Output):
    """An `Output` that marks its charge as offered when its usage is read. Copies are plain."""

    __slots__ = ("charge",)
    charge: Charge

    def __getattribute__(self, name: str) -> Any:
        if name in ("usage", "__dict__") and hasattr(self, "charge") and not self.charge.offered:
            self.charge.offered = dict(self.charge.usage)
        return super().__getattribute__(name)

    def __repr__(self) -> str:
        """Printing a reply does not count as reading its usage."""
        return repr(Output(**object.__getattribute__(self, "__dict__")))

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Output, usage=self.usage, metadata=self.metadata), (self.value,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Output) and vars(self) == vars(other)


_WatchedOutput.__name__ = _WatchedOutput.__qualname__ = "Output"  # as it is hashed and printed
_WatchedOutput.__module__ = Output.__module__
