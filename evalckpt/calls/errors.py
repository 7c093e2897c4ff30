"""The ways in which a call can end without a value, and the time limit that it runs under."""

import time
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from evalckpt.calls.call import Call
from evalckpt.errors import EvalckptError


class Advised(EvalckptError):
    """A failed call that says whether and when to try again.

    Its name is stored with the error, and shown in results.
    """

    status = 0  # the HTTP status, if the call was a request and had a reply
    reason = "no usable reply"  # why it failed if it has no status, in words that quote no server

    def __init__(
        self, message: str, *, retry: bool = True, after: float | None = None, fatal: bool = False
    ) -> None:
        super().__init__(message)
        self.retry = retry and not fatal
        self.after = after  # the seconds that the server asked us to wait
        self.fatal = fatal  # whether every other example would fail in the same way

    @property
    def is_outage(self) -> bool:
        """Whether the fault lies with the server or the account, and not with this one call."""
        return self.retry or self.fatal or self.status == 429 or self.status >= 500

    @property
    def cause(self) -> str:
        return f"HTTP {self.status}" if self.status else self.reason


class UnusableReply(Advised):
    """The replies of some `calls` cannot be used. The next start makes only those calls again.

    It is not retried, since each retry is paid for and is likely to get the same reply.
    """

    def __init__(self, message: str, calls: Sequence[Call] = ()) -> None:
        super().__init__(message, retry=False)
        self.calls = calls

    def __reduce__(self) -> tuple[Any, ...]:
        # A `Call` may hold locks and an event loop, which cannot be pickled.
        return UnusableReply, self.args, {**vars(self), "calls": ()}


class AttemptEnded(BaseException):
    """Unwinds a task that is still running after its timeout, so that it pays for no more calls."""


class NotSent(Exception):
    """Stands in for `Halted` where that would end a thread which other code is waiting for."""

    def __init__(self) -> None:
        super().__init__("The request was not sent, as the run is offline or is stopping.")


class TimedOut(TimeoutError):
    """The run's `timeout` has passed. A `TimeoutError` that the task raises is a different case."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"The call timed out after {seconds:g} s.")


TimedOut.__name__ = TimedOut.__qualname__ = "TimeoutError"  # as results and reports name it


class TimeLimit(NamedTuple):
    seconds: float
    until: float

    @property
    def left(self) -> float:
        return self.until - time.monotonic()


# A thread cannot be cancelled, so a request reads the limit and closes its own connection in time.
TIME_LIMIT: ContextVar[TimeLimit | None] = ContextVar("evalckpt_time_limit", default=None)


def causes_of(error: BaseException) -> dict[int, BaseException]:
    """Return an error, its causes and, for a group, its members, recursively, by their ids."""
    waiting: list[BaseException | None] = [error]
    seen = {}
    while waiting:
        if (cause := waiting.pop()) is not None and id(cause) not in seen:
            seen[id(cause)] = cause
            waiting += [cause.__cause__, cause.__context__, *getattr(cause, "exceptions", ())]
    return seen
