"""The workers of a suite, which its runs share. A job holds a seat for as long as it works."""

import threading
from collections.abc import Awaitable, Callable
from typing import Any

from evalckpt.runner.job.calls import Caller
from evalckpt.runner.plan.planner import Job

Perform = Callable[[Job, Caller], Awaitable[Any]]


class Seats:
    """Jobs are seated in the order in which they asked, so an earlier run is never starved."""

    def __init__(self) -> None:
        self.size = 1
        self._taken = 0
        self._waiting: dict[threading.Event, int] = {}  # with how many seats each needs
        self._lock = threading.Lock()

    @property
    def has_queue(self) -> bool:
        return bool(self._waiting)

    def around(self, perform: Perform) -> Perform:
        async def seated(job: Job, caller: Caller) -> Any:
            # A job that may be what kills the process runs alone, so that no other is blamed.
            turn, seats = threading.Event(), self.size if job.is_suspect else 1
            with self._lock:
                self._waiting[turn] = seats
                self._seat()
            try:
                if not turn.is_set():
                    await caller.block(turn.wait)
                return await perform(job, caller)
            finally:
                with self._lock:
                    if self._waiting.pop(turn, None) is None:
                        self._taken -= seats
                    turn.set()  # If the wait was cancelled, its thread is still there.
                    self._seat()

        return seated

    def _seat(self) -> None:
        while self._waiting:
            turn, seats = next(iter(self._waiting.items()))
            if self._taken + seats > self.size:
                return
            del self._waiting[turn]
            self._taken += seats
            turn.set()
