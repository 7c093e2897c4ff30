"""Whether a failed try is worth another, when, and when the whole run should give up."""

import random

from evalckpt.errors import EvalckptError, RunStopped, Unstorable
from evalckpt.records.schema import Error
from evalckpt.text import brief, count

FIRST_PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 30.0
FAILURES_AT_START = 20  # with no success at all
FAILURES_IN_A_ROW = 100

_jitter = random.SystemRandom()  # The shared generator is the task's to seed.


class Advised(EvalckptError):
    """A task's failure that knows what to do about itself."""

    def __init__(
        self, message: str, *, retry: bool = True, after: float | None = None, fatal: bool = False
    ) -> None:
        super().__init__(message)
        self.retry = retry and not fatal
        self.after = after  # seconds that the server asked for
        self.fatal = fatal  # whether every other example would fail in the same way


def pause_after(error: BaseException, tries: int, retries: int) -> float | None:
    """Seconds until the next try, or None if there is to be none."""
    advice = getattr(error, "advice", error)  # from another process
    if tries > retries or isinstance(advice, Unstorable):
        return None
    if isinstance(advice, Advised) and not advice.retry:
        return None
    longest = min(FIRST_PAUSE_SECONDS * 2 ** min(tries - 1, 20), LONGEST_PAUSE_SECONDS)
    if isinstance(advice, Advised) and advice.after is not None:
        return advice.after + _jitter.uniform(0, longest / 2)
    return _jitter.uniform(longest / 2, longest)


def is_fatal(error: BaseException) -> bool:
    advice = getattr(error, "advice", error)
    return isinstance(advice, Advised) and advice.fatal


def stopped(why: str, error: Error) -> RunStopped:
    return RunStopped(
        f"Stopped early: {why}. The last error was\n  {brief(str(error), 600)}\n"
        "What had finished is saved. Mend the cause and run again; max_errors sets how many "
        "failures to bear."
    )


class Breaker:
    """Counts failures, and says when there have been too many."""

    def __init__(self, max_errors: int | None) -> None:
        self._max_errors = max_errors
        self._failures = self._in_a_row = 0
        self._any_success = False

    def success(self) -> None:
        self._in_a_row, self._any_success = 0, True

    def failure(self, failed_before: bool) -> str | None:
        """Returns why to stop, if it is time to."""
        self._failures += 1
        if self._max_errors is not None:
            reached = self._failures >= self._max_errors
            return f"{count(self._failures, 'example')} failed" if reached else None
        # Examples that always fail come first in a resume, and must not block the rest.
        self._in_a_row += not failed_before
        if self._in_a_row >= (FAILURES_IN_A_ROW if self._any_success else FAILURES_AT_START):
            return f"{self._in_a_row} examples failed in a row"
        return None
