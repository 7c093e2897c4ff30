"""What the runs of a suite share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from queue import SimpleQueue

from evalckpt.runner.job.limits import Purse
from evalckpt.runner.job.seats import Seats
from evalckpt.runner.progress import SuiteProgress
from evalckpt.runner.stop import Signals, Stop


@dataclass
class Commons:
    stop: Stop
    signals: Signals
    purse: Purse | None
    progress: SuiteProgress
    seats: Seats = field(default_factory=Seats)
    scoring_seats: Seats = field(default_factory=Seats)  # beside a task that takes lists
    errands: SimpleQueue[Callable[[], object]] = field(
        default_factory=SimpleQueue
    )  # for the caller's thread
    _has_callback_failed: bool = False

    def call_back(self, call: Callable[[], object], is_apart: bool) -> None:
        """`on_result` runs on the caller's thread, and an error of its own ends the whole suite."""
        if is_apart:
            self.errands.put(lambda: self.call_back(call, False))
        elif not self._has_callback_failed:
            try:
                call()
            except Exception as error:
                self._has_callback_failed = True
                self.stop.request(error)
