"""Where jobs run: in the calling thread, on threads, or on an event loop."""

import contextvars
import threading
from abc import ABC, abstractmethod
from collections import deque
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from evalckpt.records.schema import Head
from evalckpt.runner.engines.lanes import Escaped, Lane, LoopLane, drive
from evalckpt.runner.job.perform import Work
from evalckpt.runner.plan.planner import Job
from evalckpt.runner.stop import Stop

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

Outcome = tuple[Job, Head | None]


class Pool(ABC):
    """Every job that is submitted comes out of `finished`, unless the pool is closed first."""

    def __init__(self, work: Work, lane: Lane, stop: Stop, workers: int) -> None:
        self.finished: SimpleQueue[Outcome] = SimpleQueue()
        self.capacity = 2 * workers  # A worker that finishes finds its next job waiting.
        self._work = work
        self._lane = lane
        self._stop = stop
        self._workers = workers

    @abstractmethod
    def submit(self, job: Job) -> None: ...

    def close(self) -> None:  # noqa: B027
        """Give up on the jobs in flight."""

    def _escaped(self, error: BaseException) -> None:
        if isinstance(error, Escaped) and error.__cause__:
            error = error.__cause__
        if not isinstance(error, KeyboardInterrupt):
            self._stop.request(error)
        elif not self._stop.interrupted:
            self._stop.interrupt(error)

    def do(self, job: Job) -> Head | None:
        """In the thread that calls this."""
        try:
            return drive(self._work.do(job, self._lane))
        except BaseException as error:
            self._escaped(error)
            return None


class CallingThread(Pool):
    def __init__(self, work: Work, lane: Lane, stop: Stop) -> None:
        super().__init__(work, lane, stop, 1)
        self.capacity = 1

    def submit(self, job: Job) -> None:
        self.finished.put((job, self.do(job)))


class Threads(Pool):
    def __init__(self, work: Work, lane: Lane, stop: Stop, workers: int) -> None:
        super().__init__(work, lane, stop, workers)
        self._waiting: SimpleQueue[Job | None] = SimpleQueue()
        self._started = 0

    def submit(self, job: Job) -> None:
        self._waiting.put(job)
        if self._started < self._workers:
            self._started += 1
            run = contextvars.copy_context().run
            threading.Thread(target=run, args=(self._serve,), name="evalckpt", daemon=True).start()

    def _serve(self) -> None:
        while job := self._waiting.get():
            self.finished.put((job, self.do(job)))

    def close(self) -> None:
        for _ in range(self._started):
            self._waiting.put(None)


class EventLoop(Pool):
    _lane: LoopLane

    def __init__(
        self, work: Work, lane: LoopLane, stop: Stop, workers: int, loop: "AbstractEventLoop"
    ) -> None:
        super().__init__(work, lane, stop, workers)
        self._loop = loop
        self._waiting: deque[Job] = deque()
        self._tasks: set[Any] = set()
        self._serving = 0
        self._lock = threading.Lock()

    def submit(self, job: Job) -> None:
        with self._lock:
            self._waiting.append(job)
            if self._serving == self._workers:
                return
            self._serving += 1
        self._loop.call_soon_threadsafe(self._start)

    def _start(self) -> None:
        task = self._loop.create_task(self._serve())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _serve(self) -> None:
        while True:
            with self._lock:
                if not self._waiting or self._lane.is_closing:
                    self._serving -= 1
                    return
                job = self._waiting.popleft()
            head = None
            try:
                head = await self._work.do(job, self._lane)
            except BaseException as error:
                if self._lane.is_closing:
                    return
                self._escaped(error)
            self.finished.put((job, head))

    def close(self) -> None:
        self._lane.is_closing = True
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(lambda: [task.cancel() for task in list(self._tasks)])
