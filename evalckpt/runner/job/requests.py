"""A request to a model as a step. It is known by its whole body, and its messages are kept."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn

from msgspec import Raw

from evalckpt.inspection.steps import StepPrint
from evalckpt.records.decoding import reopen
from evalckpt.records.encoding import NOTHING, Packed, digest, pack
from evalckpt.records.schema import RequestRecord, StepHead, Usage
from evalckpt.runner.job.context import ACTIVE, STEP_PATH, Call, Charge
from evalckpt.runner.job.opens import unwatched
from evalckpt.runner.job.providers import Answer, Provider, Wanted
from evalckpt.runner.job.retry import Advised
from evalckpt.runner.job.steps import Steps, active_steps
from evalckpt.store.examples import clone
from evalckpt.store.values import Output, is_cut_off

NAME, BATCH_NAME = "chat", "batch"


def _steps_for_a_batch() -> Steps:
    if (steps := active_steps()) is None:
        raise Advised(
            "A request can wait for a batch only inside a task or a scorer that evaluate() runs "
            "for one example. In a thread that the task starts, run the function with "
            "contextvars.copy_context().run.",
            fatal=True,
        )
    return steps


def _wait_for_a_batch(
    steps: Steps, call: Call, asker: str, provider: Provider, payload: Any, messages: Packed
) -> NoReturn:
    """`asker` is the fingerprint of what makes the request, without what reads its answer."""
    if (refusal := steps.shelf.refusals.get(call.id)) is not None:
        with steps.inside(call):
            raise refusal
    blank = steps.shelf.blank
    record = RequestRecord(*(getattr(blank, name) for name in StepHead.__struct_fields__))
    record.call, record.name, record.function, record.model = call.id, call.name, asker, call.model
    record.id, record.retried = steps.shelf.ticket_of(call.id, asker), blank.retried
    if messages.json != NOTHING.json:
        record.messages, record.blobs = Raw(messages.json), list(messages.blobs) or None
    steps.halt(Wanted(record, messages.blobs, payload, provider))


def through_a_batch(
    request: Any, provider_for: Callable[[str, str], Provider], submit: Any, collect: Any
) -> Any:
    """An edit to `collect` alone still finds the batch that `submit` has sent."""
    steps = _steps_for_a_batch()
    with unwatched():
        asker = steps.shelf.fingerprint(submit, request).function
        provider = provider_for(asker, steps.shelf.plain_fingerprint(collect, ()).function)
    fingerprint = StepPrint(provider.function_of(asker), "")
    call = steps.begin(BATCH_NAME, digest(request, "The request"), fingerprint)
    call.is_request = True
    if not (record := steps.replay(call)):
        _wait_for_a_batch(steps, call, asker, provider, clone(request), NOTHING)
    steps.context.metadata.update(steps.value_of(record.metadata) or {})
    return steps.value_of(record.output)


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
        call.is_request, call.model = True, str(body.get("model"))
        if record := steps.replay(call, self._pieces):
            self._charge = steps.context._inside(call.path)[-1]
            values = map(steps.value_of, (record.output, record.metadata))
            self.answer = Answer(next(values), next(values), dict(record.usage or {}))
            steps.conversation.add(call.id, self._hashes)

    def _pieces(self) -> Packed:
        assert self._steps is not None
        return pack(self._steps.conversation.pieces(self._messages, self._hashes), "the messages")

    @property
    def is_for_a_batch(self) -> bool:
        """Whether an earlier start has submitted it, so that sending it would pay twice."""
        if self._steps is None:
            return False
        shelf, call = self._steps.shelf, self._call
        return bool(shelf.ticket_of(call.id, call.function)) or call.id in shelf.refusals

    def waits_for_others(self) -> Iterator[float]:
        return self._steps.waits_for_others(self._call) if self._steps else iter(())

    def wait_for_a_batch(self, provider: Provider, payload: Any) -> NoReturn:
        steps = self._steps or _steps_for_a_batch()
        _wait_for_a_batch(steps, self._call, self._call.function, provider, payload, self._pieces())

    @contextmanager
    def sending(self) -> Iterator[None]:
        """An error in here leaves the try's earlier steps to be replayed."""
        with self._steps.inside(self._call) if self._steps else nullcontext():
            yield

    def waits(self, is_async: bool) -> Iterator[float]:
        """The pauses that the run's limits ask for."""
        return self._steps.waits(self._call, is_async) if self._steps else iter(())

    def check(self) -> None:
        """For one that has waited. Raises if it is no longer to be sent."""
        if self._steps:
            self._steps.check()

    def charge(self, usage: Usage) -> None:
        """While it is being sent. A reply that is no answer has been paid for too."""
        if self._steps:
            self._charge = Charge(STEP_PATH.get(), dict(usage))
            self._steps.context._charges.append(self._charge)
        elif context := ACTIVE.get(None):  # A task that takes a list has no steps.
            self._charge = Charge((), dict(usage))
            context._charges.append(self._charge)

    def settle(self, answer: Answer) -> Answer:
        if steps := self._steps:
            message, details = pack(answer.value, "the reply"), pack(answer.details, "the reply")
            self._call.is_cut_off = is_cut_off(answer.details)
            steps.save(self._call, message, details, self._pieces())
            steps.conversation.add(self._call.id, self._hashes)
            answer = answer._replace(value=reopen(message))
        return answer

    def as_output(self, value: Any, usage: Usage, metadata: dict[str, Any]) -> Output:
        """The usage is counted already, but a task that looks at it may pass it on by hand.

        What a task adds without having looked is another client's, and counts besides.
        """
        if ACTIVE.get(None) is None:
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
