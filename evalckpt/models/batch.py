"""`Batch`: any provider's batch API, or any job queue, with nothing submitted twice."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from datetime import datetime, timezone
from typing import Any

from evalckpt.calls.adapter import Adapter
from evalckpt.calls.attempt_steps import AttemptSteps
from evalckpt.calls.call import Call
from evalckpt.calls.context import outside_attempt
from evalckpt.calls.errors import Advised
from evalckpt.calls.owners import active_steps
from evalckpt.calls.providers import Answer, BatchStatus, Provider, Refusal, outside_a_task
from evalckpt.calls.saved_call import saved_call
from evalckpt.calls.scope import salted
from evalckpt.dependencies.fingerprints import Declared
from evalckpt.errors import BadInput, RunStopped
from evalckpt.records.decoding import reopen
from evalckpt.records.encoding import Packed, digest, pack
from evalckpt.records.schema import BatchRecord
from evalckpt.store.examples import clone
from evalckpt.store.values import Output, as_usage
from evalckpt.text import count

Submit = Callable[[dict[str, Any]], str]
Collect = Callable[[str], Mapping[str, Any] | None]
Find = Callable[[list[str]], str | None]


class Batch(Declared):
    """A task, or something for a task or a scorer to call, whose answers come in batches.

    Args:
        submit: Takes `{request_id: request}`, where a request is what the `Batch` was called with,
            and returns the provider's id for the batch. It must not retry by itself. It raises
            `NotAccepted` if the provider has certainly not taken the batch, as after a 429.
        collect: Takes that id. It returns `None` until the batch has ended, and then
            `{request_id: output}`. An exception as an output fails that request, and a request
            that is left out is submitted again.
        find: Takes the request ids of a batch whose id was lost. It returns that id, or `None` if
            the provider lacks the batch. Without it, the run stops and says what to check.
        lost: What you have found out after such a stop: `{name: id}`, or `{name: None}`.
        max_requests: The most requests in one batch.
        max_bytes: The largest size of one batch, with its requests as JSON.
    """

    _uses_batches = True

    def __init__(
        self,
        submit: Submit,
        collect: Collect,
        *,
        find: Find | None = None,
        lost: Mapping[str, str | None] | None = None,
        max_requests: int = 10_000,
        max_bytes: int = 100_000_000,
    ) -> None:
        functions = [submit, collect, *([] if find is None else [find])]
        if not all(callable(f) and not inspect.iscoroutinefunction(f) for f in functions):
            raise BadInput("Batch takes plain functions: submit(requests) and collect(batch_id).")
        if not all(type(most) is int and most > 0 for most in (max_requests, max_bytes)):
            raise BadInput("max_requests and max_bytes must be whole numbers, at least 1.")
        self._queue = _UserProvider(submit, collect, find, dict(lost or {}))
        self._queue.most_requests, self._queue.most_bytes = max_requests, max_bytes

    def settings(self) -> dict[str, Any]:
        return {}

    def _functions(self) -> dict[str, Any]:
        return {"submit": self._queue.submit_all, "collect": self._queue.collect}

    def __call__(self, request: Any) -> Any:
        if (steps := active_steps()) is None:
            raise outside_a_task()
        return saved_call(steps, _BatchCall(steps, self._queue, request))


class _BatchCall(Adapter):
    """A request that is never made directly. Its saved answer comes from the batch queue."""

    name = "batch"
    is_request = needs_batch = True

    def __init__(self, steps: AttemptSteps, queue: "_UserProvider", request: Any) -> None:
        scope = steps.scope
        submit = scope.fingerprint(queue.submit_all, request)
        collect = scope.fingerprint(queue.collect, ())
        self._scope, self._earlier = scope, (submit.earlier, collect.earlier)
        self._submit = submit.function
        self._sender = scope.salted(submit.function)
        self._queue = queue.for_code(self._sender, collect.function)
        self.function = self._queue.step_fingerprint(self._sender)
        self.arguments = digest(request, "The request")
        self._request = request
        self._context = steps.context

    @property
    def sender(self) -> str:
        """After an edit to `collect` alone, the batch that `submit` has sent is still found."""
        return self._sender

    def function_under(self, salt: str) -> str:
        return self._queue.step_fingerprint(salted(salt, self._submit))

    def earlier_function(self) -> str:
        submit, collect = map(outside_attempt, self._earlier)
        sender = self._scope.salted(submit)
        return self._queue.for_code(sender, collect).step_fingerprint(sender)

    def for_batch(self) -> tuple[Provider, Any]:
        return self._queue, clone(self._request)

    def result(self, call: Call, value: Packed, metadata: Packed, is_replay: bool) -> Any:
        self._context.metadata.update(reopen(metadata) or {})
        return reopen(value)


class _UserProvider(Provider):
    """The user's functions as a provider."""

    def __init__(
        self, submit: Submit, collect: Collect, find: Find | None, lost: dict[str, str | None]
    ) -> None:
        self.service = str(getattr(submit, "__qualname__", type(submit).__name__))
        self.group = os.urandom(8)
        self.submit_all, self.collect = submit, collect
        self._find = find
        self._lost = lost
        self._collector = ""  # the fingerprint of `collect`

    def for_code(self, sender: str, collector: str) -> "_UserProvider":
        """Return a copy for these fingerprints. `Batch` objects with equal code share batches."""
        queue = copy(self)
        queue._collector = collector
        if sender and collector:
            queue.group = sender, collector
        return queue

    def step_fingerprint(self, sender: str) -> str:
        return sender and self._collector and digest([sender, self._collector])[:16]

    def size_of(self, payload: Any) -> int:
        packed = pack(payload, "the request")
        return len(packed.json) + sum(map(len, packed.blobs.values()))

    def submit(self, name: str, prepared: dict[str, Any]) -> str:
        batch_id = self.submit_all(prepared)
        if type(batch_id) not in (str, int) or batch_id == "":
            raise TypeError(f"submit must return the batch's id as text, not {batch_id!r:.80}")
        return str(batch_id)

    def find(self, batch: BatchRecord, request_ids: list[str]) -> str | None:
        if batch.name in self._lost:
            return self._lost[batch.name]
        if self._find is not None:
            found = self._find(request_ids)
            return None if found is None else str(found)
        when = datetime.fromtimestamp(batch.time, timezone.utc).strftime("%Y-%m-%d %H:%M:%S")
        raise RunStopped(
            f"A batch of {count(batch.size, 'request')} was being submitted at {when} UTC, and its "
            "id never came back. Nothing is submitted again until it is known whether the provider "
            "has it. Look there for a batch of that size and time, whose first request id is "
            f"{request_ids[0]}. Then run again with\n"
            f'  Batch(..., lost={{"{batch.name}": "its id"}})  if it is there, or\n'
            f'  Batch(..., lost={{"{batch.name}": None}})  if it is not.'
        )

    def poll(self, batch: BatchRecord) -> BatchStatus:
        batch_id = batch.id
        outputs: object = self.collect(batch_id)
        if outputs is None:
            return BatchStatus("waiting")
        if not isinstance(outputs, Mapping):
            raise Advised(
                f"collect must return None or {{request_id: output}}, not {outputs!r:.60}.",
                retry=False,
            )
        if not outputs and batch_id not in self._lost:
            raise RunStopped(
                f"collect gave no output at all for the batch {batch_id!r:.100}. While it is at "
                "work, collect must return None. If it has truly ended with nothing, have it all "
                f"submitted again with Batch(..., lost={{{batch_id!r:.100}: None}})."
            )
        return BatchStatus("ended", _replies(outputs), len(outputs))


def _replies(outputs: Mapping[Any, Any]) -> Iterator[tuple[str, Answer | Refusal]]:
    for request_id, output in outputs.items():
        if isinstance(output, Output):
            usage = as_usage(output.usage)
            if isinstance(output.value, Exception):
                yield str(request_id), Refusal(output.value, usage)
            else:
                yield str(request_id), Answer(output.value, dict(output.metadata or {}), usage)
        else:
            is_error = isinstance(output, Exception)
            yield str(request_id), Refusal(output) if is_error else Answer(output, {}, {})
