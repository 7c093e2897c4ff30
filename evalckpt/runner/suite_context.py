"""The state that the runs of a suite share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from queue import SimpleQueue

from evalckpt.limits.limiter import SharedLimits, WorkerSemaphore
from evalckpt.limits.stop import Stop
from evalckpt.runner.progress import SuiteProgress
from evalckpt.runner.signals import Signals


@dataclass
class SuiteContext:
    stop: Stop
    signals: Signals
    limits: SharedLimits
    progress: SuiteProgress
    root: str  # the suite's folder, as messages name it
    workers: WorkerSemaphore = field(default_factory=WorkerSemaphore)
    # A task that takes lists is scored on other workers than those that call it.
    scoring_workers: WorkerSemaphore = field(default_factory=WorkerSemaphore)
    # Functions that the runs' threads need called on the caller's thread.
    callbacks: SimpleQueue[Callable[[], object]] = field(default_factory=SimpleQueue)
    _has_callback_failed: bool = False

    def call_back(self, call: Callable[[], object], is_on_own_thread: bool) -> None:
        """Call `on_result` on the caller's thread. If it raises, the whole suite stops."""
        if is_on_own_thread:
            self.callbacks.put(lambda: self.call_back(call, False))
        elif not self._has_callback_failed:
            try:
                call()
            except Exception as error:
                self._has_callback_failed = True
                self.stop.request(error)
