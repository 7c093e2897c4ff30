"""The one gate before every paid call."""

import time

from evalckpt.runner.job.calls import Caller, Halted
from evalckpt.runner.job.limits import Limits, Ticket
from evalckpt.runner.stop import Stop
from evalckpt.store.write.recorder import Recorder


class Gate:
    """It is shut while a result could not be saved, and for good once the run is stopping."""

    def __init__(self, recorder: Recorder, stop: Stop, limits: Limits | None) -> None:
        self.has_refused = False
        self.limits = limits
        self._recorder = recorder
        self._stop = stop

    def is_open(self) -> bool:
        """Whether `wait` would return `True` at once. Most calls need no more than this."""
        return self._stop.cause is None and self._recorder.is_ready() and not self.limits

    def is_stopping(self, ticket: Ticket | None = None) -> bool:
        return self.limits.is_stopping(ticket) if self.limits else self._stop.cause is not None

    async def wait(self, caller: Caller, pause: float = 0, ticket: Ticket | None = None) -> bool:
        """Wait for the pause, the storage and the limits. Returns whether the call may be made."""
        until = time.monotonic() + pause
        while not self.is_stopping(ticket) and (left := until - time.monotonic()) > 0:
            await caller.sleep(min(left, 0.1))
        try:
            if not (self.is_stopping(ticket) or self._recorder.is_ready()):
                await caller.block(self._recorder.wait_until_ready)
            if self.is_stopping(ticket):
                raise Halted
            for seconds in self.limits.waits(ticket) if self.limits and ticket else ():
                await caller.sleep(seconds)
        except Halted:
            self.has_refused = True
            return False
        return True

    def pass_step(self) -> None:
        """A step is part of a call in flight, which may finish although the run is stopping."""
        self._recorder.wait_until_ready()
