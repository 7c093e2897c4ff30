"""`saved_call`: replay a call if it is saved, and otherwise make it within the limits and save it.

`step`, `Chat` and `Batch` each describe their calls with an `Adapter`.
"""

import inspect
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from evalckpt.calls.attempt_steps import AttemptSteps, active_steps, saved_ids
from evalckpt.calls.cache import NO_HISTORY, SavedStep, add_request, pending_step
from evalckpt.calls.context import STEP_PATH, Call, Charge, outside_attempt
from evalckpt.calls.errors import AttemptEnded
from evalckpt.calls.providers import BatchRequest, Provider
from evalckpt.errors import StorageError
from evalckpt.limits.limiter import Halted
from evalckpt.limits.reservations import Kind
from evalckpt.records.encoding import NOTHING, Packed
from evalckpt.records.schema import StepRecord, Usage
from evalckpt.store.values import add_usage
from evalckpt.store.write.copying import inherited_step
from evalckpt.store.write.inbox import PendingStep


class Adapter(ABC):
    """Describes one call to `saved_call`, and converts its result to and from the stored form."""

    name: str
    arguments: str  # the hash of everything that is passed or sent
    function: str  # the fingerprint of the code that makes the call and reads its answer
    reader = ""  # names the set of files that the call depends on
    model = ""
    is_request = False  # False for a user's function
    needs_batch = False
    is_cut_off = False  # whether a token limit has ended the reply. `pack` sets it.

    def make(self) -> Any:
        """Make a call that needs no batch. If this returns an awaitable, so does `saved_call`."""
        raise NotImplementedError

    def pack(self, returned: Any) -> tuple[Packed, Packed]:
        """Return the value and the metadata to save, given what `make` has returned."""
        raise NotImplementedError

    @abstractmethod
    def result(self, call: Call, value: Packed, metadata: Packed, is_replay: bool) -> Any:
        """Return what the caller gets. It is built from the stored form, also the first time."""

    def is_async(self) -> bool:
        """Whether `make` is known to return an awaitable, and to pay for nothing before that."""
        return False

    def pack_request(self) -> Packed:
        """Return what was sent, if that is worth storing for people to read."""
        return NOTHING

    @property
    def sender(self) -> str:
        """The fingerprint of the code that submits a request, but not of the answer's reader."""
        return self.function

    def for_batch(self) -> tuple[Provider, Any]:
        """Return the provider and the payload with which a request can go into a batch."""
        raise NotImplementedError


def saved_call(steps: AttemptSteps, adapter: Adapter) -> Any:
    """Return the call's saved result, or make the call and save its result first."""
    call = steps.begin(
        adapter.name, adapter.arguments, adapter.function, adapter.reader, adapter.is_request
    )
    try:
        has_history = steps.cache.history is not NO_HISTORY
        if has_history and (saved := outside_attempt(steps.cache.get, call.id, call.function)):
            return _replay(steps, call, adapter, saved)
        steps.cache.writer.wait_until_ready()
    except StorageError as error:
        _halt_for_storage(steps, call, error)
        raise

    with _Running(steps, call):
        if not call.is_request:
            steps.check_may_pay(call)
        if not _waits_when_awaited(steps, call, adapter):
            for pause in _admit(steps, call, adapter, is_async=False):
                time.sleep(pause)
        returned = adapter.make()
        if type(returned) is not str and inspect.isawaitable(returned):
            return _save_when_done(steps, call, adapter, returned)
        return _save(steps, call, adapter, returned, was_awaited=False)


async def _save_when_done(
    steps: AttemptSteps, call: Call, adapter: Adapter, pending: Awaitable[Any]
) -> Any:
    import asyncio

    call.loop = asyncio.get_running_loop()
    with _Running(steps, call):
        try:
            for pause in _admit(steps, call, adapter, is_async=True):
                await asyncio.sleep(pause)
        except BaseException:
            if inspect.iscoroutine(pending):
                pending.close()  # Otherwise Python warns that it was never awaited.
            raise
        if call.reservation and not call.is_request:
            call.reservation.estimator.is_async = True
        return _save(steps, call, adapter, await pending, was_awaited=True)


class _Running:
    """Marks the code in the block as running inside a step."""

    __slots__ = ("_call", "_steps", "_token")

    def __init__(self, steps: AttemptSteps, call: Call) -> None:
        self._steps, self._call = steps, call

    def __enter__(self) -> None:
        self._token = STEP_PATH.set((*self._call.outer, self._call))
        self._call.is_in_flight = True

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._steps.note_error(self._call, error)
        self._call.is_in_flight = False
        STEP_PATH.reset(self._token)


# Before a new call


def _waits_when_awaited(steps: AttemptSteps, call: Call, adapter: Adapter) -> bool:
    """Whether to wait for the limits in the awaitable, where waiting does not block a loop."""
    if call.is_request:
        return adapter.is_async()
    if not steps.scope.limits.has_call_limits:
        return False
    return steps.estimator(call, adapter.model).is_async or adapter.is_async()


def _is_on_event_loop() -> bool:
    with suppress(KeyError, RuntimeError):
        return bool(sys.modules["asyncio"].get_running_loop())
    return False


def _admit(steps: AttemptSteps, call: Call, adapter: Adapter, is_async: bool) -> Iterator[float]:
    """Yield the pauses before the call may begin. Raise `Halted` if it is not to be made now."""
    limits = steps.scope.limits
    if call.is_request and _request_from_batch(steps, call, adapter):
        can_wait = is_async
    else:
        steps.check_may_pay(call)
        if call.reservation or not limits.has_call_limits:
            return
        can_wait = is_async or not _is_on_event_loop()
        estimator = steps.estimator(call, adapter.model)
        call.reservation = reservation = limits.for_call(estimator, id(steps.context._job))
        reservation.can_queue = can_wait
        reservation.is_prepaid = steps.cache.history.has_batch_requests and not call.is_request
        with suppress(Halted):
            for pause in limits.reserve(reservation):
                yield pause
                steps.check_may_pay(call)
            steps.check_may_pay(call)
            return
    steps.mark_halted(call)
    if can_wait:
        yield from steps.wait_for_other_calls(call)
    steps.halt(call)


def _request_from_batch(steps: AttemptSteps, call: Call, adapter: Adapter) -> bool:
    """Ask for the answer from a batch, if the request needs a batch or is in one already."""
    cache = steps.cache
    if (error := cache.history.batch_errors.get(call.id)) is not None:
        raise error
    request_id = cache.request_id(call.id, adapter.sender)
    if not (request_id or adapter.needs_batch):
        return False
    step = PendingStep(_new_record(steps, call, adapter))
    step.record.id, step.record.function = request_id, adapter.sender
    add_request(step, adapter.pack_request())
    steps.add_batch_request(BatchRequest(step, *adapter.for_batch()), adapter.arguments)
    return True


def check_still_wanted() -> None:
    """Raise if a request that an adapter has held back, as after a 429, is not to be sent."""
    if (steps := active_steps()) is not None:
        call = STEP_PATH.get()[-1]
        steps.check_may_pay(call)
        if steps.scope.limits.is_stopping(Kind.REQUEST):
            steps.halt(call)


def _halt_for_storage(steps: AttemptSteps, call: Call, error: StorageError) -> None:
    """Stop the run, even if the user's code catches the error and returns something."""
    steps.scope.limits.stop.request(error)
    with suppress(AttemptEnded):
        steps.begin_unwinding(call)


# Saving


def _new_record(steps: AttemptSteps, call: Call, adapter: Adapter) -> StepRecord:
    return replace(
        steps.cache.template,
        call=call.id,
        name=call.name,
        function=call.function,
        reader=call.reader,
        model=adapter.model,
    )


def _save(
    steps: AttemptSteps,
    call: Call,
    adapter: Adapter,
    returned: Any,
    was_awaited: bool,
) -> Any:
    value, metadata = adapter.pack(returned)
    steps.check_may_save(call)
    record = _new_record(steps, call, adapter)
    record.seconds = round(time.perf_counter() - call.began, 6)
    record.awaited = was_awaited and not call.is_request  # Only `step` replays by this.
    if call.inside:
        record.inside = saved_ids(call.inside) or None
    if call.reader and steps.summary.files:
        record.files = dict(steps.summary.files)
    record.cut_off = adapter.is_cut_off
    step = pending_step(record, value, metadata)
    add_request(step, adapter.pack_request())
    if call.read:
        step.read = sorted(call.read)
    try:
        outside_attempt(steps.cache.put, step, partial(_count_saved, steps, call, adapter))
    except StorageError as error:
        _halt_for_storage(steps, call, error)
        raise
    return adapter.result(call, value, metadata, False)


def _count_saved(steps: AttemptSteps, call: Call, adapter: Adapter, record: StepRecord) -> None:
    """Give the record its usage, and settle the call's cost."""
    context, summary, limits = steps.context, steps.summary, steps.scope.limits
    if context._charges:
        path = (*call.outer, call)
        record.usage, spent = context._take_usage(path)
        offered: Usage = {}
        for charge in context._charges_inside(path):
            add_usage(offered, {name: n for name, n in (charge.offered or {}).items() if n})
        record.spent, record.offered = spent or None, offered or None
    call.is_saved = True
    if not record.inside:
        summary.made += 1
        summary.miss_reasons.append(steps.cache.miss_reason(call.id))
    if record.model:
        summary.cut_off = record.cut_off
    if limits.has_call_limits:
        estimator = steps.estimator(call, adapter.model)
        reservation = call.reservation or limits.for_call(estimator, id(context._job))
        limits.settle(reservation, record.spent or {}, has_finished=True)


# Replaying


def _replay(steps: AttemptSteps, call: Call, adapter: Adapter, saved: SavedStep) -> Any:
    record = saved.records[0]
    if saved.inherited_from:
        _save_copies(steps, adapter, saved)
    for outer in call.outer:
        outer.read.update(saved.read)
    charge = Charge((*call.outer, call), record.usage or {}, True, dict(record.offered or {}))
    steps.context._charges.append(charge)
    with steps.cache.lock:
        call.is_saved = True
        _count_replayed(steps, saved)
    value = Packed(bytes(record.output), saved.blobs)
    metadata = Packed(bytes(record.metadata), saved.blobs)
    result = adapter.result(call, value, metadata, True)
    is_awaited = adapter.is_async() if call.is_request else record.awaited
    return _as_awaitable(result) if is_awaited else result


def _save_copies(steps: AttemptSteps, adapter: Adapter, saved: SavedStep) -> None:
    """Save an inherited step again, so that each revision can be read and merged by itself."""
    copies = [
        PendingStep(
            inherited_step(record, steps.cache.template), inherited_from=saved.inherited_from
        )
        for record in saved.records
    ]
    add_request(copies[0], adapter.pack_request())  # Its stored messages may cite other steps.
    for copy in reversed(copies):  # In the log, inner steps come before their outer step.
        outside_attempt(steps.cache.put, copy)


def _count_replayed(steps: AttemptSteps, saved: SavedStep) -> None:
    summary = steps.summary
    innermost = [record for record in saved.records if not record.inside]
    # The answer of a batch reaches its attempt as a replay, but it is a call that was paid for.
    collected = 0 if saved.inherited_from else sum(record.batched for record in innermost)
    summary.replayed += len(innermost) - collected
    summary.made += collected
    summary.collected += collected
    summary.retried |= saved.records[0].retried
    summary.files |= saved.records[0].files or {}
    for record in saved.records:
        if record.model:
            summary.cut_off = record.cut_off


async def _as_awaitable(value: Any) -> Any:
    return value
