"""Turns Ctrl-C and SIGTERM into a stop of every run that the main thread has begun."""

import _thread
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from evalckpt.fs import system
from evalckpt.limits.stop import GRACE_SECONDS, Stop
from evalckpt.text import tell

# The runs that the main thread has begun and not yet ended, the innermost last.
_listening: list["Signals"] = []


class _Handler:
    """Handles one signal for all listening runs, in place of the `previous` handler."""

    def __init__(self, previous: Any) -> None:
        self.previous = previous
        self.users = 0

    def __call__(self, number: int, frame: Any) -> None:
        if not (runs := _listening[:]):
            self._pass_on(number, frame)
            return
        innermost = runs[-1]
        is_first = not innermost._stop.interrupted
        is_from_timer, innermost._has_signalled_itself = innermost._has_signalled_itself, False
        cause = KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
        if not is_from_timer:
            for run in runs:
                run._interrupt(number, self.previous, cause)
        # Only the innermost run knows whether the main thread is in the middle of saving.
        if innermost._is_breakable and not (is_first and innermost._is_patient):
            # The signal may have come inside any `except`, whose error has nothing to do with it.
            raise innermost._stop.cause or cause from None

    def _pass_on(self, number: int, frame: Any) -> None:
        """Act as the previous handler, if ours has outlived its runs."""
        if callable(self.previous):
            self.previous(number, frame)
        else:
            signal.signal(number, self.previous)
            signal.raise_signal(number)


def _restore_handlers() -> None:
    """A forked child has none of its parent's runs, so it gets the program's own handlers."""
    _listening.clear()
    for number in system.STOP_SIGNALS:
        if isinstance(handler := signal.getsignal(number), _Handler):
            signal.signal(number, handler.previous)


system.restore_signals_after_fork(_restore_handlers)


class Signals:
    """Turns Ctrl-C and SIGTERM into a stop, for a run that the main thread has begun.

    Runs may overlap and end in any order. One signal stops them all.
    """

    def __init__(self, stop: Stop) -> None:
        self._stop = stop
        self._received: int | None = None  # the first signal
        self._displaced: Any = None  # the handler that would have had that signal
        self._is_breakable = False
        self._is_patient = True
        self._has_signalled_itself = False

    @contextmanager
    def handled(self) -> Iterator[None]:
        """Handle the signals inside the block. A handler that the program sets meanwhile stays."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        handlers: dict[int, _Handler] = {}
        _listening.append(self)
        try:
            for number in system.STOP_SIGNALS:
                if (current := signal.getsignal(number)) not in (None, signal.SIG_IGN):
                    handler = current if isinstance(current, _Handler) else _Handler(current)
                    handler.users += 1
                    handlers[number] = handler
                    signal.signal(number, handler)
            yield
        finally:
            self._release(handlers)

    def _release(self, handlers: dict[int, _Handler]) -> None:
        if self in _listening:  # It is not in a forked child.
            _listening.remove(self)
        for number, handler in handlers.items():
            handler.users -= 1
            previous = handler.previous
            if not handler.users and signal.getsignal(number) is handler:
                signal.signal(number, previous)
        displaced = self._displaced
        is_programs = callable(displaced) and displaced is not signal.default_int_handler
        if is_programs and not self.others_are_stopping:
            displaced(self._received, None)  # All runs have saved their work by now.

    @property
    def others_are_stopping(self) -> bool:
        """Whether a signal has stopped this run, and also another that has not ended yet."""
        others = (run for run in _listening if run is not self)
        return self._received is not None and any(run._received for run in others)

    @contextmanager
    def breakable(self, patient: bool = True) -> Iterator[None]:
        """Let a signal raise in the main thread, which may be stuck in users' code.

        If `patient`, the exception is raised only after the grace period, or at a second signal.
        """
        self._is_breakable, self._is_patient = True, patient
        try:
            yield
        finally:
            self._is_breakable, self._is_patient = False, True

    def _interrupt(self, number: int, displaced: Any, cause: BaseException) -> None:
        is_first = not self._stop.interrupted
        if self._received is None:
            self._received, self._displaced = number, displaced
        self._stop.interrupt(cause)
        if is_first and self._is_patient:
            _thread.start_new_thread(self._wait_out_grace, (number, self._is_innermost))

    @property
    def _is_innermost(self) -> bool:
        return _listening[-1:] == [self]

    def _wait_out_grace(self, number: int, should_tell: bool) -> None:
        if should_tell:
            tell(
                f"\nStopping: calls in flight have {GRACE_SECONDS:.0f} s to finish. "
                "Interrupt again to leave at once."
            )
        while not self._stop.is_overdue:
            time.sleep(0.05)
        if self._is_breakable and self._is_innermost:
            self._has_signalled_itself = True
            system.signal_main_thread(number)
