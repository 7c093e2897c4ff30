"""Stops a run for an error or a signal, giving calls in flight a grace period to finish."""

import _thread
import time
from collections.abc import Callable

GRACE_SECONDS = 5.0
LAST_SAVE_SECONDS = 2.0  # how long the storage is waited for after a second interrupt


class Stop:
    """Records whether a run is stopping, and why. It has no locks, as a signal handler uses it."""

    def __init__(self) -> None:
        self.cause: BaseException | None = None  # Once it is set, no new job calls the task.
        self.interrupted = False
        self.abandon_storage: Callable[[], None] = lambda: None
        self._deadline = float("inf")
        self._followers: tuple[Stop, ...] = ()  # the stops of a suite's active runs

    def add_follower(self, other: "Stop") -> None:
        """Pass every stop on to `other`, including a stop that has begun already."""
        self._followers += (other,)
        if self.cause is not None and other.cause is None:
            (other.interrupt if self.interrupted else other.request)(self.cause)

    def remove_follower(self, other: "Stop") -> None:
        self._followers = tuple(one for one in self._followers if one is not other)

    def request(self, cause: BaseException) -> None:
        """Begin no new work. Calls in flight are waited for, since they are paid for."""
        if self.cause is None:
            self.cause = cause
        for follower in self._followers:
            follower.request(cause)

    def interrupt(self, cause: BaseException) -> None:
        """Stop, giving calls in flight a grace period. A second interrupt ends that period."""
        if self.interrupted:
            self._deadline = 0
            _thread.start_new_thread(self._abandon_after_last_save, ())
        else:
            self.cause, self.interrupted = cause, True
            self._deadline = time.monotonic() + GRACE_SECONDS
        for follower in self._followers:
            follower.interrupt(cause)

    def _abandon_after_last_save(self) -> None:
        time.sleep(LAST_SAVE_SECONDS)
        self.abandon_storage()

    @property
    def is_overdue(self) -> bool:
        return self.interrupted and time.monotonic() >= self._deadline
