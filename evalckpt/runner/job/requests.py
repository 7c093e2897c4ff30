"""A request to a model as a step. It is known by its whole body, and its messages are kept."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

from evalckpt.records.conversation import Message
from evalckpt.records.decoding import reopen
from evalckpt.records.encoding import Packed, digest, pack
from evalckpt.records.schema import Usage
from evalckpt.runner.job.context import STEP_PATH, Charge
from evalckpt.runner.job.steps import active_steps
from evalckpt.store.values import Output

NAME = "chat"


class Answer(NamedTuple):
    message: Message
    details: dict[str, Any]  # such as why it ended
    usage: Usage


class RequestStep:
    """If it has no `answer` from the start, its maker sends it and calls `settle`."""

    def __init__(self, body: Mapping[str, Any]) -> None:
        self.answer: Answer | None = None
        self._charge = Charge((), {})
        self._steps = steps = active_steps()
        if steps is None:
            return
        self._messages = body["messages"]
        self._hashes = [digest(message, "a message") for message in self._messages]
        # The order within a schema or a tool is one that the model sees.
        settings = {name: json.dumps(value) for name, value in body.items() if name != "messages"}
        arguments = digest([settings, "".join(self._hashes)])
        self._call = call = steps.begin(NAME, arguments, steps.shelf.request_fingerprint())
        call.is_request = True
        if record := steps.replay(call, self._pieces):
            self._charge = steps.context._inside(call.path)[-1]
            values = map(steps.value_of, (record.output, record.metadata))
            self.answer = Answer(next(values), next(values), dict(record.usage or {}))
            steps.conversation.add(call.id, self._hashes)

    def _pieces(self) -> Packed:
        assert self._steps is not None
        return pack(self._steps.conversation.pieces(self._messages, self._hashes), "the messages")

    @contextmanager
    def sending(self) -> Iterator[None]:
        """An error in here leaves the try's earlier steps to be replayed."""
        with self._steps.inside(self._call) if self._steps else nullcontext():
            yield

    def charge(self, usage: Usage) -> None:
        """While it is being sent. A reply that is no answer has been paid for too."""
        if self._steps:
            self._charge = Charge(STEP_PATH.get(), dict(usage))
            self._steps.context._charges.append(self._charge)

    def settle(self, answer: Answer) -> Answer:
        if steps := self._steps:
            message, details = pack(answer.message, "the reply"), pack(answer.details, "the reply")
            steps.save(self._call, message, details, self._pieces())
            steps.conversation.add(self._call.id, self._hashes)
            answer = answer._replace(message=reopen(message))
        return answer

    def as_output(self, value: Any, usage: Usage, metadata: dict[str, Any]) -> Output:
        """The usage is counted already, but a task that looks at it may pass it on by hand.

        What a task adds without having looked is another client's, and counts besides.
        """
        if self._steps is None:
            return Output(value, usage=usage, metadata=metadata)
        watched = _Watched(value, usage=usage, metadata=metadata)
        object.__setattr__(watched, "charge", self._charge)
        return watched


class _Watched(Output):
    """An `Output` that says when its usage is looked at. Its copies are plain ones."""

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


_Watched.__name__ = _Watched.__qualname__ = "Output"  # as it is hashed, stored and printed
_Watched.__module__ = Output.__module__
