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
        self._in_flight = 0
        # Results for `on_result`, each with the number of records that must be durable first, and
        # its example if that example has no other job left.
        self._unsynced: deque[tuple[int, Result, ExampleId | None]] = deque()

    def run(self, jobs: Iterator[Job]) -> None:
        """Run all jobs. Those suspected of causing crashes run last, one at a time."""
        suspects: list[Job] = []
        self._feed(self._without_suspects(jobs, suspects), self._engine.capacity)
        self._feed(iter(sorted(suspects, key=lambda job: job.crashes_alone)), 1)
        while self._batches.waiting and self._stop.cause is None:
            if not (ready := self._batches.next_jobs(self._tick)):
                break
            self._feed(iter(ready), self._engine.capacity)
        self.has_skipped = self.has_skipped or bool(self._batches.waiting)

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
