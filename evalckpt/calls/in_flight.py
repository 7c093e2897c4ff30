"""Waits for the calls that are in flight when an attempt is halted, as they are paid for."""

from collections.abc import Iterator
from time import perf_counter

from evalckpt.calls.attempt_steps import AttemptSteps
from evalckpt.calls.call import Call
from evalckpt.limits.reservations import POLL_SECONDS

# A call that a halted task has left running may be waiting for that task, and then never ends.
_LEFT_RUNNING_SECONDS = 120
_UNREAD_SECONDS = 0.2  # After this long without a read, a stream is not waited for.


def wait_for_other_calls(steps: AttemptSteps, call: Call) -> Iterator[float]:
    """Yield pauses until the calls beside a halted one are saved, since they are paid for."""
    # Do not wait for another call of an enclosing step's function. Such a call has paid for
    # nothing yet, and may be waiting for a lock that the halted code holds.
    enclosing = {outer.reader or outer.name for outer in call.outer}
    yield 0  # so that the calls that were started together have begun
    began = perf_counter()
    while not steps.cache.is_closed and any(
        _is_being_paid_for(other)
        and (other.reader or other.name) not in enclosing
        and not _is_unread_stream(other, began)
        for other in steps.calls[:]
    ):
        yield POLL_SECONDS


def wait_for_calls_left_running(steps: AttemptSteps) -> Iterator[float]:
    """Yield pauses until the calls that a halted task has left running are saved."""
    stop, began = steps.scope.limits.stop, perf_counter()
    until = began + _LEFT_RUNNING_SECONDS
    while perf_counter() < until and not (stop.is_overdue or steps.cache.is_closed):
        running = [
            call
            for call in steps.calls[:]
            if _is_being_paid_for(call) and not _is_unread_stream(call, began)
        ]
        if not any(call.loop is None or call.loop.is_running() for call in running):
            return
        yield POLL_SECONDS


def _is_being_paid_for(call: Call) -> bool:
    """Whether a call is running, and is not waiting for a limit or for the calls inside it."""
    is_admitted = not call.reservation or call.reservation.is_held or call.is_request
    return call.is_in_flight and is_admitted and not (call.inside or call.is_halted)


def _is_unread_stream(call: Call, waiting_since: float) -> bool:
    """Whether nobody seems to be reading a stream. Its reader may be the code that is waiting."""
    if call.unread_since is None:
        return False
    return perf_counter() - max(call.unread_since, waiting_since) > _UNREAD_SECONDS
