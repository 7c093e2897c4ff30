"""What a job asks of the engine that it runs on, and the errors that an engine can raise."""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeVar

from evalckpt.runner.plan.planner import Job

T = TypeVar("T")
Function = Callable[..., Any]


class Caller(Protocol):
    """Calls users' code and waits, in the way that suits a thread or an event loop."""

    is_closing: bool  # whether the engine has given up on the jobs in flight

    def call(self, job: Job, function: Function, *args: Any) -> Awaitable[Any]:
        """Call users' code, plain or async, within the timeout."""

    def call_task(self, job: Job, function: Function, *args: Any) -> Awaitable[Any]:
        """Like `call`, but on the executor if the run has one."""

    async def block(self, function: Callable[..., T], *args: Any) -> T:
        """Call a function of evalckpt's that may wait for the storage."""

    async def sleep(self, seconds: float) -> None: ...


class Cancelled(Exception):
    """A call was cancelled by something other than the run."""


class Abandoned(Exception):
    """A call ended through no fault of its example, which stays pending."""


class WorkerDied(Exception):
    """A pool's worker died with the call in flight. This example may or may not be the cause."""


class WrappedExit(BaseException):
    """Carries a `KeyboardInterrupt` or `SystemExit` past asyncio, which would stop its loop."""


def ends_the_program(error: BaseException) -> bool:
    """Any other `BaseException`, such as a Rust panic, is only one example's failure."""
    grouped = getattr(error, "exceptions", ()) if not isinstance(error, Exception) else ()
    is_exit = isinstance(error, KeyboardInterrupt | SystemExit | WrappedExit)
    return is_exit or any(map(ends_the_program, grouped))
