"""The run loop: it keeps a pool fed from the calling thread, and passes on what finishes."""

from collections import deque
from collections.abc import Callable, Iterator
from queue import Empty

from evalckpt.records.schema import Head
from evalckpt.runner.engines.pools import CallingThread, Pool
from evalckpt.runner.plan.planner import SUSPECT_DEATHS, Job
from evalckpt.runner.progress import Progress
from evalckpt.runner.stop import Stop
from evalckpt.store.read.result import Result
from evalckpt.store.write.recorder import Recorder

_TICK_SECONDS = 0.05


class Scheduler:
    def __init__(
        self,
        writer: Recorder,
        pool: Pool,
        stop: Stop,
        progress: Progress,
        on_result: Callable[[Result], object] | None,
    ) -> None:
        self.has_skipped = False  # whether a stop has left a job undone
        self._writer = writer
        self._pool = pool
        self._stop = stop
        self._progress = progress
        self._on_result = on_result
        self._in_flight = 0
        self._unsynced: deque[tuple[int, Result]] = deque()  # with the records that each awaits

    def run(self, jobs: Iterator[Job]) -> None:
        suspects: list[Job] = []
        try:
            self._feed(self._without_suspects(jobs, suspects), self._pool.capacity)
            self._feed(iter(sorted(suspects, key=lambda job: job.deaths_alone)), 1)
        finally:
            self._pool.close()

    def _without_suspects(self, jobs: Iterator[Job], suspects: list[Job]) -> Iterator[Job]:
        for job in jobs:
            if job.deaths < SUSPECT_DEATHS:
                yield job
            else:
                suspects.append(job)

    def _feed(self, jobs: Iterator[Job], capacity: int) -> None:
        stop, submit, do = self._stop, self._pool.submit, self._pool.do
        # Whether a job is over when it has been started, and no one asks for its result.
        is_simple = isinstance(self._pool, CallingThread)
        is_simple = is_simple and not (self._progress.is_shown or self._on_result)
        try:
            for job in jobs:
                if stop.cause is not None:
                    self.has_skipped = True
                    break
                if is_simple:
                    do(job)
                else:
                    self._in_flight += 1
                    submit(job)
                    self._collect(capacity - 1)
                if stop.interrupted:
                    break
        except Exception:
            self._collect(0)  # The dataset raised, but its earlier rows are good.
            raise
        self._collect(0)

    def _collect(self, most: int) -> None:
        """Take in what has finished, and wait until at most `most` jobs are in flight."""
        finished = self._pool.finished
        while self._in_flight > most or not finished.empty():
            try:
                job, head = finished.get(True, _TICK_SECONDS)
            except Empty:
                if failure := self._writer.journal.failure:  # Nothing more could be saved.
                    self._stop.request(failure)
                if failure or self._stop.is_overdue:
                    return
            else:
                self._in_flight -= 1
                if head is not None and (self._progress.is_shown or self._on_result):
                    self._finished(job, head)
            if self._unsynced:
                self._deliver()

    def _finished(self, job: Job, head: Head) -> None:
        journal, whole = self._writer.journal, job.whole or job.hash
        self._progress.add(head, whole)
        if self._on_result and journal.log:
            self._unsynced.append((journal.log.appended, Result(self._writer.rules, head, whole)))
            # The next call would hold this result back for as long as it takes.
            if isinstance(self._pool, CallingThread) and journal.appends_at_once:
                journal.sync()

    def _deliver(self) -> None:
        log = self._writer.journal.log
        while log and self._on_result and self._unsynced and self._unsynced[0][0] <= log.saved:
            try:
                self._on_result(self._unsynced.popleft()[1])
            except Exception as error:
                self._on_result = None
                self._stop.request(error)

    def deliver_rest(self) -> None:
        if self._unsynced and not self._writer.journal.failure:
            self._writer.journal.sync()
        self._deliver()
