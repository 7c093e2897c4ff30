"""Decides whether and when a call that cannot be replayed may be made."""

import sys
from collections.abc import Iterator
from contextlib import suppress

from evalckpt.calls.adapter import Adapter
from evalckpt.calls.attempt_steps import AttemptSteps
from evalckpt.calls.cache import add_request
from evalckpt.calls.call import Call
from evalckpt.calls.in_flight import wait_for_other_calls
from evalckpt.calls.providers import BatchRequest
from evalckpt.limits.limiter import Halted
from evalckpt.limits.reservations import Kind
from evalckpt.store.write.inbox import PendingStep


def waits_when_awaited(steps: AttemptSteps, call: Call, adapter: Adapter) -> bool:
    """Whether to wait for the limits in the awaitable, where waiting does not block a loop."""
    if call.is_request:
        return adapter.is_async()
    if not (steps.scope.limits.has_call_limits or steps.scope.options.offline):
        return False
    return steps.estimator(call).is_async or adapter.is_async()


def may_block(is_async: bool) -> bool:
    """Whether the caller can wait for other calls without stopping the loop that they run on."""
    if not is_async and (asyncio := sys.modules.get("asyncio")):
        return asyncio._get_running_loop() is None
    return True


def admit(steps: AttemptSteps, call: Call, adapter: Adapter, is_async: bool) -> Iterator[float]:
    """Yield the pauses before the call may begin. Raise `Halted` if it is not to be made now."""
    limits, can_wait = steps.scope.limits, is_async
    # A step that only wraps other steps may run offline, since those are checked in their turn.
    if steps.scope.options.offline and call.id not in steps.cache.history.outer_calls:
        steps.halt_offline(call)
    elif not (call.is_request and _request_from_batch(steps, call, adapter)):
        steps.check_may_pay(call)
        if call.reservation or not limits.has_call_limits:
            call.is_admitted = True
            return
        can_wait, estimator = may_block(is_async), steps.estimator(call)
        if adapter.is_recorded:
            estimator.is_recorded = True
            steps.mark_as_making_requests(call)
        call.reservation = reservation = steps.reservation(estimator)
        reservation.can_queue = can_wait
        reservation.is_prepaid = steps.cache.history.has_batch_requests and not call.is_request
        with suppress(Halted):
            for pause in limits.reserve(reservation):
                yield pause
                steps.check_may_pay(call)
            steps.check_may_pay(call)
            call.is_admitted = True
            return
    steps.mark_halted(call)
    if can_wait:
        yield from wait_for_other_calls(steps, call)
    steps.halt(call)


def _request_from_batch(steps: AttemptSteps, call: Call, adapter: Adapter) -> bool:
    """Ask for the answer from a batch, if the request needs a batch or is in one already."""
    cache = steps.cache
    if (error := cache.history.batch_errors.get(call.id)) is not None:
        raise error
    request_id = cache.request_id(call.id, adapter.sender)
    if not (request_id or adapter.needs_batch):
        return False
    step = PendingStep(cache.new_record(call))
    step.record.id, step.record.function = request_id, adapter.sender
    add_request(step, adapter.pack_request())
    steps.add_batch_request(BatchRequest(step, *adapter.for_batch()), call)
    return True


def while_throttled(steps: AttemptSteps, call: Call, pauses: Iterator[float]) -> Iterator[float]:
    """Yield the throttle's pauses, as after a 429. Raise if the attempt or run stops meanwhile."""
    for pause in pauses:
        call.is_admitted = False
        yield pause
        if steps.is_saving:
            steps.check_may_pay(call)
            if steps.scope.limits.is_stopping(Kind.REQUEST):
                steps.halt(call)
    call.is_admitted = True
