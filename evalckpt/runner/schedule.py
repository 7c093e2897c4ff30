"""The run loop, which feeds jobs to an engine from the calling thread and handles their results."""

from collections import deque
from collections.abc import Callable, Iterator
from queue import Empty

from evalckpt.limits.stop import Stop
from evalckpt.records.schema import ResultEntry
from evalckpt.runner.engines.base import Engine
from evalckpt.runner.job.batch_queue import BatchQueue
from evalckpt.runner.plan.planner import Job
from evalckpt.runner.progress import Progress
from evalckpt.runner.stopping import Pacer
from evalckpt.store.examples import ExampleId
from evalckpt.store.read.result import Result
from evalckpt.store.write.recorder import Recorder

_TICK_SECONDS = 0.05


class Scheduler:
    """Feeds an engine, and passes finished jobs to the result table, the bar and `on_result`."""

    def __init__(
        self,
        recorder: Recorder,
        engine: Engine,
        batches: BatchQueue,
        stop: Stop,
        progress: Progress,
        on_result: Callable[[Result], object] | None,
        pacer: Pacer | None = None,
    ) -> None:
        self.has_skipped = False  # whether a stop has left a job undone
        self.has_fed = False  # whether there was any job
        self.has_submitted_all = False  # except for suspects, and jobs that return from a batch
        self._recorder = recorder
        self._engine = engine
        self._batches = batches
        self._stop = stop
        self._progress = progress
        self._on_result = on_result
        self._pacer = pacer
        self._in_flight = 0
        # Results for `on_result`, each with the number of records that must be durable first, and
        # its example if that example has no other job left.
        self._unsynced: deque[tuple[int, Result, ExampleId | None]] = deque()

    def run(self, jobs: Iterator[Job]) -> None:
        """Run all jobs. Those suspected of causing crashes run last, one at a time."""
        suspects: list[Job] = []
        if self._pacer:
            self._feed_until_decided(jobs, self._pacer)
        else:
            self._feed(self._without_suspects(jobs, suspects), self._engine.capacity)
        self._feed(iter(sorted(suspects, key=lambda job: job.crashes_alone)), 1)
        while self._continue_from_batches():
            pass
        self.has_skipped = self.has_skipped or bool(self._batches.waiting)

    def _continue_from_batches(self) -> bool:
        """Wait for batches, and run the jobs that they let go on. Return whether there were any."""
        if not self._batches.waiting or self._stop.cause is not None:
            return False
        if ready := self._batches.next_jobs(self._tick):
            self._feed(iter(ready), self._engine.capacity)
        return bool(ready)

    def _feed_until_decided(self, jobs: Iterator[Job], pacer: Pacer) -> None:
        engine = self._engine
        # No job is queued behind a worker, where it would begin before the last result is judged.
        capacity = engine.capacity if engine.takes_lists else engine.workers
        self._feed(self._paced(jobs, pacer), capacity)
        self.has_submitted_all = True

    def _paced(self, jobs: Iterator[Job], pacer: Pacer) -> Iterator[Job]:
        """Yield each job once it may begin. A job that is suspected of crashing runs alone."""
        has_open_batches = bool(self._recorder.batches.open())
        for job in jobs:
            is_needed = pacer.offer(job) and self._wait_for_turn(job, pacer)
            if is_needed or (has_open_batches and pacer.is_paid_for(job)):
                if job.is_suspect:
                    self._collect(0)
                if pacer.is_decided and not pacer.is_paid_for(job):
                    continue
                pacer.began(job)
                yield job
                if job.is_suspect:
                    self._collect(0)
            elif pacer.is_decided:
                if not has_open_batches:
                    return
            elif pacer.offer(job):  # An earlier example cannot be settled in this start.
                self.has_skipped = True
                return
        pacer.offer(None)

    def _wait_for_turn(self, job: Job, pacer: Pacer) -> bool:
        """Wait until a job may begin. Return False if it is not needed, or would wait forever."""
        while not pacer.is_decided:
            if self._batches.waiting:
                pacer.uses_batches = True
            if pacer.may_begin(job, self._engine.workers):
                return True
            if self._stop.is_overdue or self._recorder.failure:
                return False
            if self._in_flight:
                self._engine.flush()
                self._collect(self._in_flight - 1)
            elif self._stop.cause is not None or not self._continue_from_batches():
                return False
        return False

    def _tick(self) -> None:
        self._progress.refresh()
        self._deliver()

    def _without_suspects(self, jobs: Iterator[Job], suspects: list[Job]) -> Iterator[Job]:
        for job in jobs:
            if not (job.crashes and job.is_suspect):
                yield job
            else:
                suspects.append(job)
        self.has_submitted_all = True

    def _feed(self, jobs: Iterator[Job], capacity: int) -> None:
        stop, engine, batches = self._stop, self._engine, self._batches
        skips_queue = engine.is_inline and not self._on_result
        keep_snapshot = self._recorder.keep_snapshot
        try:
            for job in jobs:
                if stop.cause is not None:
                    self.has_skipped = True
                    break
                self.has_fed = True
                if skips_queue:
                    if (entry := engine.do(job)) is not None:
                        self._finished(job, entry)
                else:
                    self._in_flight += 1
                    engine.submit(job)
                    self._collect(capacity - 1)
                if batches.has_full_batch:
                    batches.submit(only_full=True)
                if stop.interrupted:
                    break
                keep_snapshot()
        except Exception:
            self._collect(0)  # The dataset raised, but its earlier rows are good.
            raise
        self._collect(0)

    def _collect(self, most: int) -> None:
        """Handle the finished jobs, and wait until at most `most` jobs are in flight."""
        engine, finished = self._engine, self._engine.finished
        if not most:
            engine.flush()
        while self._in_flight > most or not finished.empty() or engine.is_full:
            try:
                job, entry = finished.get(True, _TICK_SECONDS)
            except Empty:
                if failure := self._recorder.failure:  # Nothing more could be saved.
                    self._stop.request(failure)
                if failure or self._stop.is_overdue:
                    return
            else:
                self._in_flight -= 1
                if entry is not None:
                    self._finished(job, entry)
            if self._unsynced:
                self._deliver()

    def _finished(self, job: Job, entry: ResultEntry) -> None:
        recorder = self._recorder
        if job.unfinished:
            job.unfinished.discard(job.repeat)
        if self._progress.is_shown:
            self._progress.add(recorder.resolver.fill_slot(job.id, job.repeat))
        finished = None if job.unfinished else job.id
        if self._pacer:
            self._pacer.finished(job)
        if not self._on_result:
            if finished:
                recorder.finish_example(finished)
        else:
            result = Result(recorder.rules, entry, job.id.whole)
            self._unsynced.append((recorder.record_counts()[0], result, finished))
            # Otherwise this result would be held back until the next job has ended.
            if self._engine.is_inline and recorder.survives_kills:
                recorder.sync()

    def _deliver(self) -> None:
        """Call `on_result` with each result whose records have become durable."""
        _, saved = self._recorder.record_counts()
        while self._on_result and self._unsynced and self._unsynced[0][0] <= saved:
            _, result, finished = self._unsynced.popleft()
            try:
                self._on_result(result)
            except Exception as error:
                self._on_result = None
                self._stop.request(error)
            if finished:
                self._recorder.finish_example(finished)

    def deliver_rest(self) -> None:
        if self._unsynced and not self._recorder.failure:
            self._recorder.sync()
        self._deliver()
