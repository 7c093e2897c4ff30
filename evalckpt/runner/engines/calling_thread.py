"""Jobs in the thread that called `evaluate`, one at a time. Every wait blocks that thread."""

import inspect
import threading
import time
from collections.abc import Awaitable, Callable
from queue import Empty, SimpleQueue
from typing import Any

from evalckpt.records.schema import Head
from evalckpt.runner.engines.base import Engine, background_loop, contained, start_thread
from evalckpt.runner.job.calls import Cancelled, Function, T, TimedOut
from evalckpt.runner.plan.planner import Job


def call_and_wait(function: Function, args: Any, timeout: float | None, loop: Any = None) -> Any:
    """Call a plain or async function. With a timeout, it runs on a thread that can be left."""
    if timeout is None:
        returned = function(*args)
        if type(returned) is str or type(returned) is bool or not inspect.isawaitable(returned):
            return returned
        return _wait_on_loop(returned, loop, None, 0)
    deadline = time.monotonic() + timeout
    ending: SimpleQueue[tuple[Any, Any]] = SimpleQueue()
    start_thread(function, args, ending.put)
    try:
        returned, error = ending.get(timeout=timeout)
    except Empty:
        raise TimedOut(timeout) from None
    if error is not None:
        raise error
    if inspect.isawaitable(returned):
        return _wait_on_loop(returned, loop, deadline - time.monotonic(), timeout)
    return returned


def _wait_on_loop(pending: Awaitable[Any], loop: Any, left: float | None, timeout: float) -> Any:
    import asyncio

    future = asyncio.run_coroutine_threadsafe(contained(pending), loop or background_loop())
    finished = threading.Event()
    future.add_done_callback(lambda _: finished.set())
    try:
        if not finished.wait(left):
            raise TimedOut(timeout)
        if future.cancelled():
            raise Cancelled("The call was cancelled.")
        return future.result()
    finally:
        future.cancel()


class CallingThread(Engine):
    is_inline = True

    def submit(self, job: Job) -> None:
        self.finished.put((job, self.do(job)))

    def do(self, job: Job) -> Head | None:
        """A job is a coroutine, but nothing here suspends it, so one `send` runs it to its end."""
        try:
            self._perform(job, self).send(None)
        except StopIteration as finished:
            head: Head | None = finished.value
            return head
        except BaseException as error:
            self._stop_for(error)
        return None

    async def call(self, job: Job, function: Function, *args: Any) -> Any:
        return call_and_wait(function, args, self._timeout, self._loop)

    call_task = call

    async def block(self, function: Callable[..., T], *args: Any) -> T:
        return function(*args)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)
