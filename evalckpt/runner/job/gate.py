"""The one gate before every paid call."""

import time

from evalckpt.runner.job.calls import Caller
from evalckpt.runner.stop import Stop
from evalckpt.store.write.recorder import Recorder


class Gate:
    """It is shut while a result could not be saved, and for good once the run is stopping."""

    def __init__(self, recorder: Recorder, stop: Stop) -> None:
        self.has_refused = False
        self._recorder = recorder
        self._stop = stop

    def is_open(self) -> bool:
        """Whether `wait` would return `True` at once. Most calls need no more than this."""
        return self._stop.cause is None and self._recorder.is_ready()

    async def wait(self, caller: Caller, pause: float = 0) -> bool:
        """Wait for the pause and for the storage. Returns whether the call may be made."""
        until = time.monotonic() + pause
        while self._stop.cause is None and (left := until - time.monotonic()) > 0:
            await caller.sleep(min(left, 0.1))
        if self._stop.cause is None:
            await caller.block(self._recorder.wait_until_ready)
        if self._stop.cause is not None:
            self.has_refused = True
            return False
        return True

    def pass_step(self) -> None:
        """A step is part of a call in flight, which may finish although the run is stopping."""
        self._recorder.wait_until_ready()
