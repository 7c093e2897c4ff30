"""The rate limit, which spreads calls evenly over time."""

import math
from collections.abc import Hashable, Mapping
from itertools import count
from time import monotonic

from evalckpt.limits.reservations import POLL_SECONDS, CostEstimator, Kind, Limit, Reservation
from evalckpt.records.schema import Usage

REQUESTS = "requests"
LONGEST_PAUSE = 0.2  # A waiting call wakes this often, to notice that the run is stopping.
_LATE_SECONDS = 0.02  # A caller that oversleeps by less than this does not delay the next.


class Pace:
    """Lets callers through at a steady rate, first come first served. It has no lock of its own."""

    def __init__(self, per_minute: Mapping[str, float]) -> None:
        self.per_minute = dict(per_minute)
        self.gap = math.inf  # the seconds between the last call and the next
        self._due = dict.fromkeys(per_minute, 0.0)  # when the next call may begin
        self._queue: dict[Hashable, int] = {}
        self._numbers = count()

    def _seconds(self, amounts: Mapping[str, float]) -> dict[str, float]:
        return {n: amounts[n] * 60 / most for n, most in self.per_minute.items() if amounts.get(n)}

    def take(self, caller: Hashable | None, amounts: Mapping[str, float]) -> float:
        """Return 0 if the call may begin, or else the seconds to wait before asking again.

        A `caller` of None does not queue, because the callers ahead may need its thread.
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
        """Move the next call's time, given each real amount minus the amount that was expected."""
        for name, seconds in self._seconds(amounts).items():
            self._due[name] += seconds

    def hold_until(self, moment: float) -> None:
        self._due = {name: max(due, moment) for name, due in self._due.items()}


class RateLimit(Limit):
    """The `rate` of a run or a suite."""

    def __init__(self, per_minute: Mapping[str, float]) -> None:
        self.names = set(per_minute)
        self._pace = Pace(per_minute)
        self._reserved: dict[Reservation, Usage] = {}
        self._has_seen_usage = False
        self._last_attempt: Reservation | None = None  # the latest attempt that makes steps
        self._last_attempt_began = 0.0

    def try_reserve(self, reservation: Reservation) -> float:
        estimator, expected = reservation.estimator, reservation.estimate()
        expected[REQUESTS] = estimator.requests if self._counts_as_request(estimator) else 0
        if not expected[REQUESTS] and (pause := self._wait_for_queued_steps(reservation)):
            self._pace.leave(reservation)
            return pause
        if pause := self._pace.take(reservation if reservation.can_queue else None, expected):
            return pause
        self._reserved[reservation] = expected
        return 0

    def _counts_as_request(self, estimator: CostEstimator) -> bool:
        """Once some calls report usage, a step that reports none is taken for a free tool."""
        if estimator.wraps_requests:
            return False
        if estimator.totals or estimator.kind is Kind.REQUEST:
            return True
        is_tool = estimator.kind is Kind.STEP and estimator.finished and self._has_seen_usage
        return not (estimator.has_steps or estimator.kind is Kind.SCORER or is_tool)

    def _wait_for_queued_steps(self, reservation: Reservation) -> float:
        """Hold back a new attempt while steps are queueing, so that its timeout does not run yet.

        The previous attempt gets a moment to bring its first step to the queue.
        """
        estimator, last = reservation.estimator, self._last_attempt
        if not (estimator.has_steps and estimator.kind in (Kind.TASK, Kind.SCORER)):
            return 0
        moment = min(POLL_SECONDS, self._pace.gap / 2)
        has_just_begun = last and last.is_held and monotonic() - self._last_attempt_began < moment
        if self._pace.has_queue or has_just_begun:
            return max(moment, 0.001)
        self._last_attempt, self._last_attempt_began = reservation, monotonic()
        return 0

    def settle(self, reservation: Reservation, cost: Usage) -> None:
        expected = self._reserved.pop(reservation, {})
        used = cost | {REQUESTS: reservation.worker_requests or expected.get(REQUESTS, 0)}
        self._pace.correct({n: used.get(n, 0) - expected.get(n, 0) for n in used | expected})
        self._has_seen_usage |= bool(cost)

    def leave_queue(self, reservation: Reservation) -> None:
        self._pace.leave(reservation)
