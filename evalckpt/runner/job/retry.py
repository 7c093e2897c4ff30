"""Decides whether and when to retry a failed attempt, and when to stop the whole run."""

import random

from evalckpt.calls.errors import Advised
from evalckpt.errors import GiveUp, RunStopped, Unstorable
from evalckpt.records.schema import Error
from evalckpt.store.values import DescribedError
from evalckpt.text import brief, count, keyword

FIRST_PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 30.0
FAILURES_AT_START = 20  # with no success at all
FAILURES_IN_A_ROW = 100

_jitter = random.SystemRandom()  # The task may have seeded the shared generator.


def _advice(error: BaseException) -> BaseException | None:
    """Return the error to decide by. For an error from a worker, that is its cause."""
    return error.__cause__ if isinstance(error, DescribedError) else error


def has_given_up(error: BaseException | None) -> bool:
    """Whether the error is a `GiveUp`, also inside an exception group or from a worker."""
    advice = error and _advice(error)
    return isinstance(advice, GiveUp) or any(map(has_given_up, getattr(advice, "exceptions", ())))


def pause_after(error: BaseException, failures: int, retries: int) -> float | None:
    """Return the seconds until the next attempt, or None if there is to be none."""
    advice = _advice(error)
    if failures > retries or isinstance(advice, Unstorable):
        return None
    if isinstance(advice, Advised) and not advice.retry:
        return None
    longest = min(FIRST_PAUSE_SECONDS * 2 ** min(failures - 1, 20), LONGEST_PAUSE_SECONDS)
    if isinstance(advice, Advised) and advice.after is not None:
        return advice.after + _jitter.uniform(0, longest / 2)
    return _jitter.uniform(longest / 2, longest)


def is_fatal(error: BaseException) -> bool:
    advice = _advice(error)
    return isinstance(advice, Advised) and advice.fatal


def stopped(why: str, error: Error) -> RunStopped:
    return RunStopped(
        f"Stopped early: {why}. The last error was\n  {brief(str(error), 600)}\n"
        f"What had finished is saved. Fix the cause and run again; {keyword('max_errors')} sets "
        "how many failures are allowed."
    )


class CircuitBreaker:
    """Counts the failures of a task or of one scorer, and says when there have been too many.

    `max_errors` does not stop a scorer that works now and then, since the outputs are saved anyway.
    """

    def __init__(self, max_errors: int | None, is_scorer: bool) -> None:
        self._max_errors = max_errors
        self._is_scorer = is_scorer
        self._failures = self._in_a_row = 0
        self._any_success = False
        self.awaits_success = True  # whether `success` would change anything

    def success(self) -> None:
        self._in_a_row, self._any_success, self.awaits_success = 0, True, False

    def failure(self, failed_before: bool) -> str | None:
        """Count a failure, and return the reason to stop if it is time to."""
        self._failures += 1
        self.awaits_success = True
        # Examples that always fail come first in a resume, and must not block the rest.
        self._in_a_row += not failed_before
        if self._max_errors is not None and not (self._is_scorer and self._any_success):
            reached = self._in_a_row if self._is_scorer else self._failures
            return f"{count(reached, 'example')} failed" if reached >= self._max_errors else None
        limit = FAILURES_IN_A_ROW if self._any_success else FAILURES_AT_START
        if self._in_a_row >= max(limit, self._max_errors or 0):
            return f"{self._in_a_row} examples failed in a row"
        return None
