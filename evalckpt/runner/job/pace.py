"""Spreading calls evenly over time."""

import math
from collections.abc import Hashable, Mapping
from itertools import count
from time import monotonic

REQUESTS = "requests"
LONGEST_PAUSE = 0.2  # so that whoever waits soon hears of a stop
_LATE_SECONDS = 0.02  # A caller that overslept by less does not hold up the next.


class Pace:
    """Callers take turns in the order in which they came. Its owner holds a lock around it."""

    def __init__(self, per_minute: Mapping[str, float]) -> None:
        self.per_minute = dict(per_minute)
        self._due = dict.fromkeys(per_minute, 0.0)  # when the next call may begin
        self._queue: dict[Hashable, int] = {}
        self._numbers = count()
        self.gap = math.inf  # the seconds that the last call took up

    def _seconds(self, amounts: Mapping[str, float]) -> dict[str, float]:
        return {n: amounts[n] * 60 / most for n, most in self.per_minute.items() if amounts.get(n)}

    def take(self, caller: Hashable | None, amounts: Mapping[str, float]) -> float:
        """0 if the call may begin, or else how long to pause before asking again.

        A caller of None does not queue, since those before it might need its thread to move up.
        """
        if not (seconds := self._seconds(amounts)):
            self.leave(caller)
            return 0
        now, place = monotonic(), 0
        if caller is not None:
            if caller not in self._queue:
                self._queue[caller] = next(self._numbers)
            place = min(self._queue[caller] - next(iter(self._queue.values())), len(self._queue))
        early = max(self._due[name] for name in seconds) - now
        if early > 0 or place:
            pause = max(early, 0) + max(place - 1, 0) * max(seconds.values()) / 2
            return min(max(pause, 0.001), LONGEST_PAUSE)
        self.leave(caller)
        self.gap = max(seconds.values())
        for name, taken in seconds.items():
            due = self._due[name]
            self._due[name] = (due if now - due < _LATE_SECONDS else now) + taken
        return 0

    @property
    def has_queue(self) -> bool:
        return bool(self._queue)

    def leave(self, caller: Hashable | None) -> None:
        self._queue.pop(caller, None)

    def correct(self, amounts: Mapping[str, float]) -> None:
        """By how much a call has used more than was expected, or less."""
        for name, seconds in self._seconds(amounts).items():
            self._due[name] += seconds

    def hold_until(self, moment: float) -> None:
        self._due = {name: max(due, moment) for name, due in self._due.items()}
