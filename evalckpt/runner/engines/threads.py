"""Runs jobs on a pool of threads, each of which works as `CallingThread` does."""

import contextvars
import threading
from queue import SimpleQueue

from evalckpt.runner.arguments import Arguments
from evalckpt.runner.engines.calling_thread import CallingThread
from evalckpt.runner.plan.planner import Job


class Threads(CallingThread):
    is_inline = False

    def _set_up(self, arguments: Arguments) -> None:
        self._waiting: SimpleQueue[Job | None] = SimpleQueue()
        self._started = 0

    def submit(self, job: Job) -> None:
        self._waiting.put(job)
        if self._started < self.workers:
            self._started += 1
            run = contextvars.copy_context().run
            threading.Thread(target=run, args=(self._serve,), name="evalckpt", daemon=True).start()

    def _serve(self) -> None:
        while job := self._waiting.get():
            self.finished.put((job, self.do(job)))

    def close(self) -> None:
        for _ in range(self._started):
            self._waiting.put(None)
