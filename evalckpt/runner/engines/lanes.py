"""How work calls users' functions and waits: on a thread of its own, or on an event loop."""

import contextvars
import inspect
import math
import os
import threading
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

from evalckpt.runner.arguments import is_async

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

T = TypeVar("T")
Function = Callable[..., Any]

_NOT_CALLED: Any = object()
_loops: list[tuple[threading.Thread, "AbstractEventLoop"]] = []
_loops_lock = threading.Lock()
os.register_at_fork(after_in_child=_loops.clear)


class TimedOut(TimeoutError):
    """Ours, as opposed to one that the task raised."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"The call timed out after {seconds:g} s.")


TimedOut.__name__ = TimedOut.__qualname__ = "TimeoutError"  # as results and reports name it


class Cancelled(Exception):
    """A call was cancelled by something other than the run."""


class Escaped(BaseException):
    """Carries a `KeyboardInterrupt` or `SystemExit` past asyncio, whose loop they would end."""


def background_loop() -> "AbstractEventLoop":
    """A loop that outlives each run, since async clients stay bound to their first."""
    import asyncio

    with _loops_lock:
        for thread, loop in _loops:
            if thread is not threading.current_thread():  # An async task may call evaluate.
                return loop
        loop = asyncio.new_event_loop()
        thread = threading.Thread(target=loop.run_forever, name="evalckpt-loop", daemon=True)
        thread.start()
        _loops.append((thread, loop))
        return loop


def drive(work: Coroutine[Any, Any, T]) -> T:
    """Run work on a `Lane`, which never suspends it."""
    try:
        work.send(None)
    except StopIteration as finished:
        value: T = finished.value
        return value
    raise AssertionError("Work on a blocking lane was suspended.")


async def _contained(pending: Awaitable[T]) -> T:
    try:
        return await pending
    except (KeyboardInterrupt, SystemExit) as error:
        raise Escaped from error


def _in_thread(function: Function, args: tuple[Any, ...], done: Callable[[Any], None]) -> None:
    """A daemon, unlike a pool's thread, cannot keep the process from exiting if it hangs."""

    def run() -> None:
        outcome: tuple[Any, BaseException | None]
        try:
            outcome = function(*args), None
        except BaseException as error:
            outcome = None, error
        done(outcome)

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=(run,), name="evalckpt-call", daemon=True).start()


class Lane:
    """Blocks the thread that it is on."""

    def __init__(self, timeout: float | None, loop: "AbstractEventLoop | None" = None) -> None:
        self._timeout = timeout
        self._loop = loop

    async def call(self, function: Function, *args: Any) -> Any:
        """Call a task or a scorer, plain or async, within the timeout."""
        if self._timeout is None:
            returned = function(*args)
            if type(returned) is str or type(returned) is bool or not inspect.isawaitable(returned):
                return returned
            return self._wait_on_loop(returned, None)
        deadline = time.monotonic() + self._timeout
        outcome: SimpleQueue[tuple[Any, Any]] = SimpleQueue()
        _in_thread(function, args, outcome.put)
        try:
            returned, error = outcome.get(timeout=self._timeout)
        except Empty:
            raise TimedOut(self._timeout) from None
        if error is not None:
            raise error
        if inspect.isawaitable(returned):
            return self._wait_on_loop(returned, deadline - time.monotonic())
        return returned

    def _wait_on_loop(self, pending: Awaitable[Any], seconds: float | None) -> Any:
        import asyncio

        future = asyncio.run_coroutine_threadsafe(
            _contained(pending), self._loop or background_loop()
        )
        finished = threading.Event()
        future.add_done_callback(lambda _: finished.set())
        try:
            if not finished.wait(seconds):
                raise TimedOut(self._timeout or 0)
            if future.cancelled():
                raise Cancelled("The call was cancelled.")
            return future.result()
        finally:
            future.cancel()

    async def block(self, function: Callable[..., T], *args: Any) -> T:
        """Call something of ours that waits for storage."""
        return function(*args)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


class LoopLane(Lane):
    """Shares an event loop with other work, and so never blocks it for long."""

    _QUICK_SECONDS = 0.001
    _SLOW_SECONDS = 0.1
    _QUICK_CALLS = 8

    def __init__(self, timeout: float | None) -> None:
        super().__init__(timeout)
        self.is_closing = False
        self._is_async: dict[int, bool] = {}
        self._quick_calls: dict[int, float] = defaultdict(float)  # in a row, by function

    async def call(self, function: Function, *args: Any) -> Any:
        import asyncio

        try:
            if self._timeout is None:
                return await self._call(function, args)
            task = asyncio.ensure_future(_contained(self._call(function, args)))
            try:
                # Not wait_for, which would wait for a task that ignores being cancelled.
                if not (await asyncio.wait([task], timeout=self._timeout))[0]:
                    raise TimedOut(self._timeout)
                return task.result()
            finally:
                task.cancel()
        except asyncio.CancelledError as error:
            if self.is_closing:
                raise
            raise Cancelled("The call was cancelled.") from error

    async def _call(self, function: Function, args: tuple[Any, ...]) -> Any:
        name = id(function)
        if name not in self._is_async:
            self._is_async[name] = is_async(function)
        if self._is_async[name]:
            return await function(*args)
        returned = _NOT_CALLED
        # A thread costs more than most scorers do, so one that has proved quick runs here.
        if self._timeout is None and self._quick_calls[name] >= self._QUICK_CALLS:
            try:
                returned = self._timed(function, args)
            except RuntimeError:  # It may want a loop of its own, which only a thread allows.
                self._quick_calls[name] = -math.inf
        if returned is _NOT_CALLED:
            returned = await self.block(self._timed, function, args)
        if type(returned) is not bool and inspect.isawaitable(returned):
            return await returned
        return returned

    def _timed(self, function: Function, args: tuple[Any, ...]) -> Any:
        started = time.perf_counter()
        try:
            return function(*args)
        finally:
            seconds = time.perf_counter() - started
            if seconds > self._SLOW_SECONDS:  # such as a judge that only some outputs need
                self._quick_calls[id(function)] = -math.inf
            else:
                quick = self._quick_calls[id(function)] + 1
                self._quick_calls[id(function)] = (
                    quick if seconds < self._QUICK_SECONDS else min(quick, 0)
                )

    async def block(self, function: Callable[..., T], *args: Any) -> T:
        import asyncio

        loop = asyncio.get_running_loop()
        future = loop.create_future()

        def settle(outcome: Any) -> None:
            if not future.done():
                future.set_result(outcome)

        def deliver(outcome: Any) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(settle, outcome)

        _in_thread(function, args, deliver)
        returned: T
        returned, error = await future
        if error is not None:
            raise error
        return returned

    async def sleep(self, seconds: float) -> None:
        import asyncio

        await asyncio.sleep(seconds)
