"""Slows all callers of a model when its server answers 429, and speeds them up again.

There is no limit until the first 429. The rate then starts at what the server accepted in the last
second, and grows quickly until the next 429. After that it falls a little at each 429, and grows
slowly in between. Consecutive 429s mean that the server's window is full, so they pause all callers
for longer each time, and leave the rate unchanged.
"""

import math
import threading
from collections import deque
from collections.abc import Iterator
from time import monotonic

from evalckpt.fs import system
from evalckpt.limits.rate import LONGEST_PAUSE, REQUESTS, Pace
from evalckpt.recording.http_errors import EndpointError

# A 429 uses up no retry if any request has succeeded this recently. Limits are usually per minute.
PATIENCE_SECONDS = 65.0
# A request that is refused this often, while others succeed, is itself at fault.
_MAX_LONE_REFUSALS = 5
_FIRST_RATE, _MIN_RATE = 4.0, 0.2  # requests a second
_BACK_OFF, _SHARP_BACK_OFF, _GROWTH = 0.93, 0.8, 0.003
_FIRST_HOLD_SECONDS, _LONGEST_HOLD_SECONDS = 0.1, 2.0


class Throttle:
    """The adaptive request rate for one model at one URL. Call its methods under `lock`."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.pace = Pace({})
        self.active: set[ThrottledRequest] = set()  # waiting or sent
        self.last_refused: ThrottledRequest | None = None
        self.succeeded_at = self._slowed_at = -math.inf
        self._rate = self._hold = 0.0
        self._is_slow_start = True  # the phase of quick growth, as in TCP
        self._streak = 0  # requests sent since the last 429
        self._accepted: deque[float] = deque(maxlen=4096)  # send times, of those not refused

    def _set_rate(self, rate: float) -> None:
        self._rate = max(rate, _MIN_RATE)
        self.pace = self.pace if self.pace.per_minute else Pace({REQUESTS: 1})
        self.pace.per_minute[REQUESTS] = self._rate * 60

    def sent(self, moment: float, has_waited: bool) -> None:
        """Record a request, and raise the rate if the request had to wait for it."""
        self._accepted.append(moment)
        self._streak += 1
        if has_waited and self._rate and self._streak > 1:
            growth = min(_GROWTH * max(1, self._streak / 50) ** 2, 0.1)
            self._set_rate(self._rate + (1 if self._is_slow_start else self._rate * growth))

    def refused(self, sent_at: float, after: float | None) -> None:
        """Record a 429, and lower the rate or pause all callers."""
        now = monotonic()
        if sent_at in self._accepted:
            self._accepted.remove(sent_at)
        if sent_at > self._slowed_at:  # Only the first 429 of a burst counts.
            accepted = sum(self._slowed_at < moment < sent_at for moment in self._accepted)
            if now - self._slowed_at > PATIENCE_SECONDS:
                self._rate, self._is_slow_start = 0.0, True
            recent_rate = max(sum(now - moment < 1 for moment in self._accepted), _FIRST_RATE)
            if self._is_slow_start:
                self._is_slow_start = not (self._rate and accepted)
                self._set_rate(
                    min(self._rate or recent_rate, recent_rate)
                    * (1 if self._is_slow_start else _BACK_OFF)
                )
            elif accepted:
                # If callers were slower than the rate, it has grown far above what was tested.
                self._rate = (
                    min(self._rate, recent_rate + 1) if accepted > recent_rate else self._rate
                )
                self._set_rate(self._rate * (_BACK_OFF if accepted > 3 else _SHARP_BACK_OFF))
            self._hold = min(max(self._hold * 1.5, _FIRST_HOLD_SECONDS), _LONGEST_HOLD_SECONDS)
            if accepted:
                self._hold = 0.0
            self._slowed_at, self._streak = now, 0
        self.pace.hold_until(now + (after or self._hold))


_throttles: dict[tuple[str, str], Throttle] = {}  # by host and model
system.after_fork(_throttles.clear)


class ThrottledRequest:
    """One request, which must `leave` at its end. Its throttle is shared by the whole process.

    A request that cannot wait without blocking the others passes False for `can_queue`.
    """

    def __init__(self, url: str, model: str, can_queue: bool = True) -> None:
        name = "".join(url.split("/", 3)[2:3]), model
        self._throttle = throttle = _throttles.get(name) or _throttles.setdefault(name, Throttle())
        self._can_queue = can_queue
        self._refusal: EndpointError | None = None
        # The other requests at the time of the last 429, each with its send time.
        self._concurrent: list[tuple[ThrottledRequest, float]] = []
        self._sent_at = self._refused_at = self._not_before = 0.0
        self._lone_refusals = 0
        self._has_waited = self._is_in_flight = False
        with throttle.lock:
            throttle.active.add(self)

    def _may_retry(self) -> bool | None:
        """Whether to send again. None while that depends on requests that are still in flight."""
        throttle = self._throttle
        if monotonic() - throttle.succeeded_at < PATIENCE_SECONDS:
            others = (
                request
                for request in throttle.active
                if request._lone_refusals < _MAX_LONE_REFUSALS
            )
            return self._lone_refusals < _MAX_LONE_REFUSALS or any(others)
        is_open = any(
            request._is_in_flight and request._sent_at == at for request, at in self._concurrent
        )
        return None if is_open else False

    def _pause(self) -> float:
        """The seconds to wait before asking again, or 0 if the request may be sent."""
        with self._throttle.lock:
            if self._refusal and not (may_retry := self._may_retry()):
                self._throttle.pace.leave(self)
                if may_retry is False:
                    raise self._refusal
                return 0.02
            if (early := self._not_before - monotonic()) > 0:
                return min(early, LONGEST_PAUSE)
            return self._throttle.pace.take(self if self._can_queue else None, {REQUESTS: 1})

    def waits(self) -> Iterator[float]:
        """Yield the pauses to make before sending.

        Raises the last 429 if it is not to be retried.
        """
        self._has_waited = False
        while pause := self._pause():
            self._has_waited = True
            yield pause

    def _record_refusal(self, refusal: EndpointError) -> None:
        throttle = self._throttle
        is_alone = throttle.last_refused is self
        others_succeeded = self._refused_at < throttle.succeeded_at or self._lone_refusals >= 2
        self._lone_refusals = self._lone_refusals + others_succeeded if is_alone else 0
        self._refusal, self._refused_at, throttle.last_refused = refusal, monotonic(), self
        self._concurrent = [
            (request, request._sent_at) for request in throttle.active if request is not self
        ]
        if self._lone_refusals < 2:
            throttle.refused(self._sent_at, refusal.after)
        else:  # The fault lies with this request, so the others are not slowed.
            self._not_before = monotonic() + (refusal.after or 0.1 * self._lone_refusals)

    def note_sent(self) -> None:
        with self._throttle.lock:
            self._is_in_flight, self._sent_at = True, monotonic()
            self._throttle.sent(self._sent_at, self._has_waited)

    def note_success(self) -> None:
        self._throttle.succeeded_at, self._is_in_flight = monotonic(), False

    def note_error(self, error: EndpointError) -> bool:
        """Return whether the error is a 429, after which a `Chat` goes back to `waits`."""
        with self._throttle.lock:
            if is_throttled := error.status == 429 and error.retry:
                self._record_refusal(error)
            self._is_in_flight = False
        return is_throttled

    def leave(self) -> None:
        with self._throttle.lock:
            self._throttle.active.discard(self)
            self._throttle.pace.leave(self)
            self._concurrent, self._is_in_flight = [], False
