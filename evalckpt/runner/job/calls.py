"""What a job asks of the engine that it runs on, and the ways in which a call can end."""

import time
from collections.abc import Awaitable, Callable, Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, TypeVar

from evalckpt.runner.plan.planner import Job

T = TypeVar("T")
Function = Callable[..., Any]


class TimeLimit(NamedTuple):
    seconds: float
    until: float

    @property
    def left(self) -> float:
        return self.until - time.monotonic()


# That of a plain call, which cannot be cancelled, so that a request in it can close itself.
TIME_LIMIT: ContextVar[TimeLimit | None] = ContextVar("evalckpt_time_limit", default=None)


class Caller(Protocol):
    is_closing: bool  # whether the engine has given up on the jobs in flight

    def call(self, job: Job, function: Function, *args: Any) -> Awaitable[Any]:
        """Call users' code, plain or async, within the timeout."""

    def call_task(self, job: Job, function: Function, *args: Any) -> Awaitable[Any]:
        """The same, but on the executor if there is one."""

    async def block(self, function: Callable[..., T], *args: Any) -> T:
        """Call something of ours that waits for storage."""

    async def sleep(self, seconds: float) -> None: ...


class TimedOut(TimeoutError):
    """Ours, as opposed to one that the task raised."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"The call timed out after {seconds:g} s.")


TimedOut.__name__ = TimedOut.__qualname__ = "TimeoutError"  # as results and reports name it


class Cancelled(Exception):
    """A call was cancelled by something other than the run."""


class Abandoned(Exception):
    """A call ended through no fault of its example, which stays pending."""


class WorkerDied(Exception):
    """A pool's worker died with the call in flight. This example may or may not be the cause."""


class Halted(BaseException):
    """Unwinds a try whose next call is not made now: it is over the budget, or is for a batch."""


class Escaped(BaseException):
    """Carries a `KeyboardInterrupt` or `SystemExit` past asyncio, whose loop they would end."""


def ends_the_program(error: BaseException) -> bool:
    """Any other `BaseException`, such as a Rust panic, is one example's failure."""
    grouped = getattr(error, "exceptions", ()) if not isinstance(error, Exception) else ()
    is_exit = isinstance(error, KeyboardInterrupt | SystemExit | Escaped)
    return is_exit or any(map(ends_the_program, grouped))


async def pause_for(pauses: Iterable[float]) -> None:
    import asyncio

    for seconds in pauses:
        await asyncio.sleep(seconds)
