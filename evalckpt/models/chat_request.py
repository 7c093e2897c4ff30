"""One request of a `Chat`, as a saved call. It is known by its whole body."""

import json
from functools import partial
from typing import Any

from evalckpt.calls.attempt_steps import active_steps
from evalckpt.calls.context import ACTIVE, STEP_PATH, Call, Charge
from evalckpt.calls.providers import Answer, Provider, outside_a_task
from evalckpt.calls.saved_call import Adapter, saved_call
from evalckpt.models.endpoint import Body, Endpoint, without_options
from evalckpt.models.openai_batches import OpenAIBatches
from evalckpt.records.conversation import Conversation
from evalckpt.records.decoding import reopen
from evalckpt.records.encoding import Packed, digest, pack
from evalckpt.records.schema import Usage
from evalckpt.store.values import Output, is_cut_off


class ChatRequest(Adapter):
    name = "chat"
    is_request = True

    def __init__(self, endpoint: Endpoint, body: Body, needs_batch: bool, is_async: bool) -> None:
        self.model = str(body.get("model"))
        self.needs_batch = needs_batch
        self._endpoint = endpoint
        self._body = body
        self._is_async = is_async
        self._charge = Charge((), {})

    def ask(self) -> Any:
        """Return the `Answer`, or an awaitable for it if the request is async."""
        if (steps := active_steps()) is None:
            if self.needs_batch:
                raise outside_a_task()
            return self.make()
        body = without_options(self._body)
        self._hashes = [digest(message, "a message") for message in body.pop("messages")]
        # Settings are hashed as text, since the model sees the order within a schema or a tool.
        settings = {name: json.dumps(value) for name, value in body.items()}
        self.arguments = digest([settings, "".join(self._hashes)])
        self.function = steps.scope.salted("request")
        self._context = steps.context
        self._conversation: Conversation = steps.adapter_state.setdefault("chat", Conversation())
        return saved_call(steps, self)

    def is_async(self) -> bool:
        return self._is_async

    def make(self) -> Any:
        send = self._endpoint.asend if self._is_async else self._endpoint.send
        return send(self._body, self._add_usage)

    def _add_usage(self, usage: Usage) -> None:
        """Count a reply as soon as it comes. It is paid for even if it turns out to be unusable."""
        if context := ACTIVE.get(None):
            self._charge = Charge(STEP_PATH.get(), dict(usage))
            context._charges.append(self._charge)

    def for_batch(self) -> tuple[Provider, Any]:
        batches = OpenAIBatches(self._endpoint, self.model)
        return batches, batches.payload_of(self._body)

    def pack(self, returned: Answer) -> tuple[Packed, Packed]:
        self.is_cut_off = is_cut_off(returned.details)
        return pack(returned.value, "the reply"), pack(returned.details, "the reply")

    def pack_request(self) -> Packed:
        return pack(self._conversation.pieces(self._body["messages"], self._hashes), "the messages")

    def result(self, call: Call, value: Packed, metadata: Packed, is_replay: bool) -> Answer:
        self._conversation.add(call.id, self._hashes)
        self._charge = self._context._charges_inside((*call.outer, call))[-1]
        return Answer(reopen(value), reopen(metadata), dict(self._charge.usage))

    def as_output(self, value: Any, usage: Usage, metadata: dict[str, Any]) -> Output:
        """Wrap an answer whose usage is counted already.

        A task that reads the output's usage may report it again by hand, which must add nothing.
        What a task reports without having read it comes from another client, and does count.
        """
        if ACTIVE.get(None) is None:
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

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Output, usage=self.usage, metadata=self.metadata), (self.value,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Output) and vars(self) == vars(other)


_WatchedOutput.__name__ = _WatchedOutput.__qualname__ = "Output"  # as it is hashed and printed
_WatchedOutput.__module__ = Output.__module__
