"""Runs jobs in the thread that called `evaluate`, or on a pool of threads. Every wait blocks."""

import contextvars
import inspect
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from evalckpt.calls.errors import TIME_LIMIT, TimedOut, TimeLimit
from evalckpt.calls.owners import stop_saving
from evalckpt.fs.system import wait_for
from evalckpt.records.schema import ResultEntry
from evalckpt.runner.arguments import Arguments
from evalckpt.runner.engines.base import Engine, background_loop, start_thread, wrapping_exits
from evalckpt.runner.job.caller import Cancelled, Function, T
from evalckpt.runner.plan.planner import Job


def call_and_wait(function: Function, args: Any, timeout: float | None, loop: Any = None) -> Any:
    """Call a plain or async function. With a timeout, it runs on a thread that can be abandoned."""
    if timeout is None:
        return _result_of(function(*args), loop, None, 0)
    deadline = time.monotonic() + timeout
    ending: list[Any] = []
    has_ended = threading.Event()

    def end(outcome: tuple[Any, Any]) -> None:
        ending.extend(outcome)
        has_ended.set()

    token = TIME_LIMIT.set(TimeLimit(timeout, deadline))
    start_thread(function, args, end)
    TIME_LIMIT.reset(token)
    if not wait_for(has_ended.wait, timeout):
        raise TimedOut(timeout)
    returned, error = ending
    if error is not None:
        raise error
    return _result_of(returned, loop, deadline - time.monotonic(), timeout)


def _result_of(returned: Any, loop: Any, left: float | None, timeout: float) -> Any:
    """Return the value as it is. If it is awaitable, wait for its result on an event loop."""
    if not inspect.isawaitable(returned):
        return returned
    import asyncio

    future = asyncio.run_coroutine_threadsafe(wrapping_exits(returned), loop or background_loop())
    finished = threading.Event()
    future.add_done_callback(lambda _: finished.set())
    try:
        if not wait_for(finished.wait, left):
            raise TimedOut(timeout)
        if future.cancelled():
            raise Cancelled("The call was cancelled.")
        return future.result()
    finally:
        if not future.done():
            stop_saving()  # The code may catch the cancellation, and return half a value.
            future.cancel()


class CallingThread(Engine):
    is_inline = True

    def submit(self, job: Job) -> None:
        self.finished.put((job, self.do(job)))

    def do(self, job: Job) -> ResultEntry | None:
        """A job is a coroutine, but nothing here suspends it, so one `send` runs it to its end."""
        try:
            self._run_job(job, self).send(None)
        except StopIteration as finished:
            entry: ResultEntry | None = finished.value
            return entry
        except BaseException as error:
            self._stop_for(error)
        return None

    async def call(self, job: Job, function: Function, *args: Any) -> Any:
        if self._timeout is not None:
            return call_and_wait(function, args, self._timeout, self._loop)
        returned = function(*args)
        # The usual types skip `inspect.isawaitable`, which is slow.
        if type(returned) is str or type(returned) is bool:
            return returned
        return _result_of(returned, self._loop, None, 0)

    call_task = call

    async def block(self, function: Callable[..., T], *args: Any) -> T:
        return function(*args)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


class Threads(CallingThread):
    is_inline = False

    def _set_up(self, arguments: Arguments) -> None:
        self._waiting: SimpleQueue[Job | None] = SimpleQueue()
        self._started = 0

    def submit(self, job: Job) -> None:
        self._waiting.put(job)
        if self._started < self.workers:
            self._started += 1
            run = contextvars.copy_context().run
            threading.Thread(target=run, args=(self._serve,), name="evalckpt", daemon=True).start()

    def _serve(self) -> None:
        while job := self._waiting.get():
            self.finished.put((job, self.do(job)))

    def close(self) -> None:
        for _ in range(self._started):
            self._waiting.put(None)
