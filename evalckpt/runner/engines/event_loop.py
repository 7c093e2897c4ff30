"""Runs the jobs of an async task on an event loop. Nothing may block the loop for long."""

import inspect
import math
import re
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

from evalckpt.calls.errors import TIME_LIMIT, TimedOut, TimeLimit
from evalckpt.runner.arguments import Arguments
from evalckpt.runner.engines.base import Engine, background_loop, start_thread, wrapping_exits
from evalckpt.runner.job.caller import Cancelled, Function, T
from evalckpt.runner.plan.planner import Job

_QUICK_SECONDS = 0.001
_SLOW_SECONDS = 0.1
_QUICK_CALLS = 8
_NOT_CALLED: Any = object()
# How asyncio, and libraries built on it, refuse to start a loop where one is running.
_NESTED_LOOP = re.compile("running event loop|loop is (already )?running|Already running asyncio")


def is_async(function: Any) -> bool:
    """Whether a function is declared async. Any other function may still return an awaitable."""
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        inspect.getattr_static(type(function), "__call__", None)
    )


async def on_a_thread(function: Callable[..., T], *args: Any) -> T:
    import asyncio

    loop = asyncio.get_running_loop()
    future = loop.create_future()

    def settle(ending: Any) -> None:
        if not future.done():
            future.set_result(ending)

    def deliver(ending: Any) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(settle, ending)

    start_thread(function, args, deliver)
    returned: T
    returned, error = await future
    if error is not None:
        raise error
    return returned


async def _within(seconds: float, pending: Any) -> Any:
    import asyncio

    token = TIME_LIMIT.set(TimeLimit(seconds, time.monotonic() + seconds))
    task = asyncio.ensure_future(wrapping_exits(pending))
    TIME_LIMIT.reset(token)
    try:
        # Not wait_for, which would wait for a task that ignores being cancelled.
        if not (await asyncio.wait([task], timeout=seconds))[0]:
            raise TimedOut(seconds)
        return task.result()
    finally:
        task.cancel()


class EventLoop(Engine):
    block = staticmethod(on_a_thread)

    def _set_up(self, arguments: Arguments) -> None:
        import asyncio

        self._cancelled = asyncio.CancelledError
        self._running_loop = self._loop or background_loop()
        self._waiting: deque[Job] = deque()
        self._tasks: set[Any] = set()
        self._serving = 0
        self._lock = threading.Lock()
        self._is_async: dict[int, bool] = {}
        self._quick_calls: dict[int, float] = defaultdict(float)  # how many in a row, by function

    def submit(self, job: Job) -> None:
        with self._lock:
            self._waiting.append(job)
            if self._serving == self.workers:
                return
            self._serving += 1
        self._running_loop.call_soon_threadsafe(self._start)

    def _start(self) -> None:
        task = self._running_loop.create_task(self._serve())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _serve(self) -> None:
        while True:
            with self._lock:
                if not self._waiting or self.is_closing:
                    self._serving -= 1
                    return
                job = self._waiting.popleft()
            entry = None
            try:
                entry = await self._run_job(job, self)
            except BaseException as error:
                if self.is_closing:
                    return
                self._stop_for(error)
            self.finished.put((job, entry))

    def close(self) -> None:
        self.is_closing = True
        if not (loop := self._running_loop).is_closed():
            loop.call_soon_threadsafe(lambda: [task.cancel() for task in list(self._tasks)])

    async def call(self, job: Job, function: Function, *args: Any) -> Any:
        if (name := id(function)) not in self._is_async:
            self._is_async[name] = is_async(function)
        try:
            pending = function(*args) if self._is_async[name] else self._call_plain(function, args)
            return await (pending if self._timeout is None else _within(self._timeout, pending))
        except self._cancelled as error:
            if self.is_closing:
                raise
            raise Cancelled("The call was cancelled.") from error

    call_task = call

    async def _call_plain(self, function: Function, args: tuple[Any, ...]) -> Any:
        name = id(function)
        returned = _NOT_CALLED
        # A thread costs more than most scorers do, so one that has been quick runs on the loop.
        if self._timeout is None and self._quick_calls[name] >= _QUICK_CALLS:
            try:
                returned = self._timed(function, args)
            except RuntimeError as error:
                if not _NESTED_LOOP.search(str(error)):
                    raise
                # The scorer starts a loop of its own, so call it again on a thread.
                self._quick_calls[name] = -math.inf
        if returned is _NOT_CALLED:
            returned = await on_a_thread(self._timed, function, args)
        if type(returned) is not bool and inspect.isawaitable(returned):
            return await returned
        return returned

    def _timed(self, function: Function, args: tuple[Any, ...]) -> Any:
        name, started = id(function), time.perf_counter()
        try:
            return function(*args)
        finally:
            seconds, quick = time.perf_counter() - started, self._quick_calls[name] + 1
            if seconds > _SLOW_SECONDS:  # such as a scorer that asks a model only now and then
                quick = -math.inf
            self._quick_calls[name] = quick if seconds < _QUICK_SECONDS else min(quick, 0)

    async def sleep(self, seconds: float) -> None:
        import asyncio

        await asyncio.sleep(seconds)
