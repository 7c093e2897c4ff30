"""`saved_call`: replay a call if it is saved, and otherwise make it within the limits and save it.

A call has three stages: `begin_call`, `admit` and `save`. `saved_call` runs them in order. The
reply to a recorded request may go on arriving after the request has returned, so there the
stages are run one by one.
"""

import inspect
import time
from collections.abc import Awaitable
from typing import Any

from evalckpt.calls.adapter import Adapter
from evalckpt.calls.admission import admit, waits_when_awaited
from evalckpt.calls.attempt_steps import AttemptSteps
from evalckpt.calls.cache import NO_HISTORY, SavedStep
from evalckpt.calls.call import Call
from evalckpt.calls.context import STEP_PATH, outside_attempt
from evalckpt.calls.replay import replay
from evalckpt.calls.saving import halt_for_storage, save
from evalckpt.errors import StorageError
from evalckpt.records.encoding import Packed


def begin_call(steps: AttemptSteps, adapter: Adapter) -> tuple[Call, SavedStep | None]:
    """Give a call its id. If the call is saved, count it as replayed and return its step too."""
    call = steps.begin(
        adapter.name,
        adapter.arguments,
        adapter.function,
        adapter.reader,
        adapter.is_request,
        adapter.model,
    )
    try:
        has_history = steps.cache.history is not NO_HISTORY
        if has_history and (saved := outside_attempt(steps.cache.get, call, adapter)):
            replay(steps, call, adapter, saved)
            return call, saved
        if has_history:
            call.miss_reason = outside_attempt(steps.cache.miss_reason, call, adapter)
        if steps.is_saving:
            steps.cache.writer.wait_until_ready()
    except StorageError as error:
        halt_for_storage(steps, call, error)
        raise
    return call, None


def saved_call(steps: AttemptSteps, adapter: Adapter) -> Any:
    """Return the call's saved result, or make the call and save its result first."""
    call, saved = begin_call(steps, adapter)
    if saved:
        return _saved_result(call, adapter, saved)
    with _Running(steps, call):
        if not call.is_request:
            steps.check_may_pay(call)
        if not waits_when_awaited(steps, call, adapter):
            for pause in admit(steps, call, adapter, is_async=False):
                time.sleep(pause)
        returned = adapter.make()
        if type(returned) is not str and inspect.isawaitable(returned):
            return _save_when_done(steps, call, adapter, returned)
        return adapter.result(call, *save(steps, call, adapter, returned, False), False)


async def _save_when_done(
    steps: AttemptSteps, call: Call, adapter: Adapter, pending: Awaitable[Any]
) -> Any:
    import asyncio

    call.loop = asyncio.get_running_loop()
    with _Running(steps, call):
        try:
            for pause in admit(steps, call, adapter, is_async=True):
                await asyncio.sleep(pause)
        except BaseException:
            if inspect.iscoroutine(pending):
                pending.close()  # Otherwise Python warns that it was never awaited.
            raise
        if call.reservation and not call.is_request:
            call.reservation.estimator.is_async = True
        return adapter.result(call, *save(steps, call, adapter, await pending, True), False)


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


def _saved_result(call: Call, adapter: Adapter, saved: SavedStep) -> Any:
    record = saved.records[0]
    value = Packed(bytes(record.output), saved.blobs)
    metadata = Packed(bytes(record.metadata), saved.blobs)
    result = adapter.result(call, value, metadata, True)
    is_awaited = adapter.is_async() if call.is_request else record.awaited
    return _as_awaitable(result) if is_awaited else result


async def _as_awaitable(value: Any) -> Any:
    return value
