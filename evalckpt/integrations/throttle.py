"""Slowing all callers of a model when its server says 429, and speeding up again.

There is no limit until the first refusal. The rate then starts at what the server has taken in the
last second, and grows quickly until the next. From there on it falls a little at each refusal and
creeps up between them. Refusals in a row mean that a window is full, so they pause all callers for
longer and longer, and leave the rate alone.
"""

import math
import threading
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from time import monotonic

from evalckpt.fs import system
from evalckpt.integrations.refusals import EndpointError
from evalckpt.runner.job.pace import LONGEST_PAUSE, REQUESTS, Pace

PATIENCE_SECONDS = 65.0  # how long a success shows that the server works. Limits go by the minute.
_STUBBORN = 5  # A request is itself at fault once it alone has been refused this often.
_FIRST_RATE, _LEAST_RATE = 4.0, 0.2  # requests a second
_BACK_OFF, _SHARP_BACK_OFF, _GROWTH = 0.93, 0.8, 0.003
_FIRST_HOLD_SECONDS, _LONGEST_HOLD_SECONDS = 0.1, 2.0


class Throttle:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.pace = Pace({})
        self.active: set[Turn] = set()  # waiting or sent
        self.last_refused: Turn | None = None
        self.succeeded_at = self._slowed_at = -math.inf
        self._rate = self._hold = 0.0
        self._is_searching = True
        self._streak = 0  # sent since the last refusal
        self._accepted: deque[float] = deque(maxlen=4096)  # when, of all that were not refused

    def _set(self, rate: float) -> None:
        self._rate = max(rate, _LEAST_RATE)
        self.pace = self.pace if self.pace.per_minute else Pace({REQUESTS: 1})
        self.pace.per_minute[REQUESTS] = self._rate * 60

    def sent(self, moment: float, has_waited: bool) -> None:
        self._accepted.append(moment)
        self._streak += 1
        if has_waited and self._rate and self._streak > 1:
            growth = min(_GROWTH * max(1, self._streak / 50) ** 2, 0.1)
            self._set(self._rate + (1 if self._is_searching else self._rate * growth))

    def refused(self, sent_at: float, after: float | None) -> None:
        now = monotonic()
        if sent_at in self._accepted:
            self._accepted.remove(sent_at)
        if sent_at > self._slowed_at:  # The others of a burst say nothing new.
            passed = sum(self._slowed_at < moment < sent_at for moment in self._accepted)
            if now - self._slowed_at > PATIENCE_SECONDS:
                self._rate, self._is_searching = 0.0, True
            taken = max(sum(now - moment < 1 for moment in self._accepted), _FIRST_RATE)
            if self._is_searching:
                self._is_searching = not (self._rate and passed)
                self._set(
                    min(self._rate or taken, taken) * (1 if self._is_searching else _BACK_OFF)
                )
            elif passed:
                # A rate that the callers could not keep up with has grown unchecked.
                self._rate = min(self._rate, taken + 1) if passed > taken else self._rate
                self._set(self._rate * (_BACK_OFF if passed > 3 else _SHARP_BACK_OFF))
            self._hold = min(max(self._hold * 1.5, _FIRST_HOLD_SECONDS), _LONGEST_HOLD_SECONDS)
            self._hold *= not passed
            self._slowed_at, self._streak = now, 0
        self.pace.hold_until(now + (after or self._hold))


class Turn:
    """One request. A refusal costs its example no retry while other requests succeed."""

    def __init__(self, throttle: Throttle) -> None:
        self._throttle = throttle
        self._refusal: EndpointError | None = None
        self._rivals: list[tuple[Turn, float]] = []  # those in flight when it was refused
        self._sent_at = self._refused_at = self._not_before = 0.0
        self._times_passed = 0
        self._has_waited = self._is_in_flight = False

    def _may_ask_again(self) -> bool | None:
        """None until the requests that were in flight beside it have shown whether any succeeds."""
        throttle = self._throttle
        if monotonic() - throttle.succeeded_at < PATIENCE_SECONDS:
            others = (turn for turn in throttle.active if turn._times_passed < _STUBBORN)
            return self._times_passed < _STUBBORN or any(others)
        is_open = any(turn._is_in_flight and turn._sent_at == at for turn, at in self._rivals)
        return None if is_open else False

    def _pause(self) -> float:
        with self._throttle.lock:
            if self._refusal and not (verdict := self._may_ask_again()):
                self._throttle.pace.leave(self)
                if verdict is False:
                    raise self._refusal
                return 0.02
            if (early := self._not_before - monotonic()) > 0:
                return min(early, LONGEST_PAUSE)
            return self._throttle.pace.take(self, {REQUESTS: 1})

    def waits(self) -> Iterator[float]:
        """The pauses to make before it is sent. Raises its refusal if that is to stand."""
        self._has_waited = False
        while pause := self._pause():
            self._has_waited = True
            yield pause

    def _note(self, refusal: EndpointError) -> None:
        throttle = self._throttle
        is_alone = throttle.last_refused is self
        has_been_passed = self._refused_at < throttle.succeeded_at or self._times_passed >= 2
        self._times_passed = self._times_passed + has_been_passed if is_alone else 0
        self._refusal, self._refused_at, throttle.last_refused = refusal, monotonic(), self
        self._rivals = [(turn, turn._sent_at) for turn in throttle.active if turn is not self]
        if self._times_passed < 2:
            throttle.refused(self._sent_at, refusal.after)
        else:  # It says more of this request than of the rate.
            self._not_before = monotonic() + (refusal.after or 0.1 * self._times_passed)

    @contextmanager
    def sending(self) -> Iterator[None]:
        """A refusal does not come out of the block, and the caller goes back to `waits`."""
        throttle = self._throttle
        with throttle.lock:
            self._is_in_flight, self._sent_at = True, monotonic()
            throttle.sent(self._sent_at, self._has_waited)
        try:
            yield
        except EndpointError as refusal:
            if refusal.status != 429 or not refusal.retry:
                raise
            with throttle.lock:
                self._note(refusal)
        else:
            throttle.succeeded_at = monotonic()
        finally:
            self._is_in_flight = False


_throttles: dict[Hashable, Throttle] = {}
system.after_fork(_throttles.clear)


@contextmanager
def turn_at(model: Hashable) -> Iterator[Turn]:
    """All of a process's `Chat`s for one model at one address share a throttle."""
    throttle = _throttles.get(model) or _throttles.setdefault(model, Throttle())
    turn = Turn(throttle)
    with throttle.lock:
        throttle.active.add(turn)
    try:
        yield turn
    finally:
        with throttle.lock:
            throttle.active.remove(turn)
            throttle.pace.leave(turn)
            turn._rivals = []
