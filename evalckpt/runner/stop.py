"""Stopping a run: the first cause, the grace for calls in flight, and signals."""

import _thread
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from evalckpt.fs import system
from evalckpt.text import tell

GRACE_SECONDS = 5.0
LAST_SAVE_SECONDS = 2.0  # how long the storage is waited for after a second interrupt


class Stop:
    """Plain attributes and no locks, since a signal handler sets them."""

    def __init__(self) -> None:
        self.cause: BaseException | None = None  # Once it is set, no new call is made.
        self.interrupted = False
        self.abandon_storage: Callable[[], None] = lambda: None
        self._deadline = float("inf")
        self._followers: tuple[Stop, ...] = ()  # those of a suite's runs

    def lead(self, other: "Stop") -> None:
        self._followers += (other,)
        if self.cause is not None and other.cause is None:
            (other.interrupt if self.interrupted else other.request)(self.cause)

    def let_go(self, other: "Stop") -> None:
        self._followers = tuple(one for one in self._followers if one is not other)

    def request(self, cause: BaseException) -> None:
        """Calls in flight are waited for: they are paid for already."""
        if self.cause is None:
            self.cause = cause
        for follower in self._followers:
            follower.request(cause)

    def interrupt(self, cause: BaseException) -> None:
        """Calls in flight get a short grace. A second interrupt leaves them at once."""
        if self.interrupted:
            self._deadline = 0
            _thread.start_new_thread(self._leave, ())
        else:
            self.cause, self.interrupted = cause, True
            self._deadline = time.monotonic() + GRACE_SECONDS
        for follower in self._followers:
            follower.interrupt(cause)

    def _leave(self) -> None:
        time.sleep(LAST_SAVE_SECONDS)
        self.abandon_storage()

    @property
    def is_overdue(self) -> bool:
        return self.interrupted and time.monotonic() >= self._deadline


class Signals:
    """Turns Ctrl-C and SIGTERM into a stop. Only the main thread can."""

    def __init__(self, stop: Stop) -> None:
        self._stop = stop
        self._process = os.getpid()
        self._previous: dict[int, Any] = {}
        self._received: int | None = None
        self._is_breakable = False
        self._is_patient = True
        self._has_signalled_itself = False

    @contextmanager
    def handled(self) -> Iterator[None]:
        number: int
        if threading.current_thread() is threading.main_thread():
            for number in system.STOP_SIGNALS:
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._previous[number] = signal.signal(number, self._handle)
        try:
            yield
        finally:
            for number, handler in self._previous.items():
                signal.signal(number, handler)
            handler = self._previous.get(self._received or 0)
            if callable(handler) and handler is not signal.default_int_handler:
                handler(self._received, None)  # The program's own, now that all is saved.

    @contextmanager
    def breakable(self, patient: bool = True) -> Iterator[None]:
        """Lets a signal raise in the main thread, which may be stuck in users' code.

        If `patient`, it raises only once the grace is over, or at a second signal.
        """
        self._is_breakable, self._is_patient = True, patient
        try:
            yield
        finally:
            self._is_breakable, self._is_patient = False, True

    def _handle(self, number: int, frame: Any) -> None:
        if os.getpid() != self._process:  # A forked child has inherited this handler.
            signal.signal(number, self._previous[number])
            signal.raise_signal(number)
            return
        first = not self._stop.interrupted
        self._received = self._received or number
        cause = KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
        if not self._has_signalled_itself:
            self._stop.interrupt(cause)
        self._has_signalled_itself = False
        if first and self._is_patient:
            _thread.start_new_thread(self._wait_out_grace, (number,))
        elif self._is_breakable:
            # The signal may have come inside any `except`, whose error has nothing to do with it.
            raise self._stop.cause or cause from None

    def _wait_out_grace(self, number: int) -> None:
        tell(
            f"\nStopping: calls in flight have {GRACE_SECONDS:.0f} s to finish. "
            "Interrupt again to leave at once."
        )
        while not self._stop.is_overdue:
            time.sleep(0.05)
        if self._is_breakable:
            self._has_signalled_itself = True
            system.signal_main_thread(number)
