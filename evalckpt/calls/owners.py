"""Finds the attempt that a call belongs to, and opens and closes that attempt's steps."""

import threading

from evalckpt.calls.attempt_steps import AttemptSteps, refuse_call
from evalckpt.calls.context import ACTIVE, IS_BARE_THREAD, STARTED_BY, Current, outside_attempt
from evalckpt.calls.unsaved import ListSteps, UnownedSteps
from evalckpt.store.write.outcomes import StepSummary

CALL_THREAD = "evalckpt-call"  # the name of a thread that exists for one call of users' code
_opening = threading.Lock()


def _steps_of(context: Current) -> AttemptSteps | None:
    """Return an attempt's steps, which are opened on first use, or None if it has ended."""
    if context._steps is None and not context._has_ended:
        opened = outside_attempt(context._open_steps or ListSteps, context)
        with _opening:
            context._steps = context._steps or opened
    steps: AttemptSteps = context._steps
    return None if context._has_ended else steps


def active_steps() -> AttemptSteps | None:
    """Return the steps of the caller's attempt, or None where calls are not saved."""
    context = ACTIVE.get(None)
    if context is None or context._open_steps is None:
        return None
    return _steps_of(context) or refuse_call()


def _is_abandoned(context: Current) -> bool:
    """Whether the caller's code works only for an attempt that has ended without waiting for it.

    That is a call that has timed out, or a job that a halted attempt had put into a pool.
    """
    is_in_pool = STARTED_BY.get() is context and not IS_BARE_THREAD.get()
    return threading.current_thread().name == CALL_THREAD or (is_in_pool and context._was_halted)


def request_owner() -> Current | None:
    """Return the attempt that the caller runs in, or that has started the caller's thread."""
    context = ACTIVE.get(None) or STARTED_BY.get()
    if context is None or context._scope is None:
        return None
    if not context._has_ended or _is_abandoned(context):
        return context
    # The thread may have outlived its whole run, and be serving the next start or another run.
    if (scope := context._scope.or_successor()) is context._scope:
        return context
    return scope and Current(context.key, context.repeat, _scope=scope, _has_ended=True)


def steps_for_request(context: Current) -> AttemptSteps:
    """Return the steps that a request to a model goes through, given its `request_owner`."""
    if steps := _steps_of(context):
        return steps
    if _is_abandoned(context):
        refuse_call()
    # A thread or an asyncio task that outlives the attempt may be serving other examples by now.
    return UnownedSteps(context)


def steps_for_chat() -> AttemptSteps | None:
    """Return the steps that a `Chat`'s request goes through, or None outside any task.

    Code that a failed or halted attempt has left running is refused, as it is by `step`.
    """
    context = ACTIVE.get(None)
    if context and not context._has_returned and (steps := active_steps()):
        return steps
    owner = request_owner()
    return steps_for_request(owner) if owner else None


def stop_saving() -> None:
    """Refuse the active attempt's further steps. Call this before its code is cancelled."""
    if (context := ACTIVE.get(None)) is not None:
        context._has_ended = True
        if steps := context._steps:
            steps.cache.is_closed = True


def end_steps(context: Current, error: BaseException | None) -> StepSummary | None:
    """End an attempt, and return the summary of its steps if it had any."""
    context._was_halted = bool(context._steps and context._steps.summary.is_halted)
    context._has_ended = True
    steps, context._steps = context._steps, None  # This breaks a reference cycle.
    summary: StepSummary | None = steps.end(error) if steps else context._summary
    return summary
