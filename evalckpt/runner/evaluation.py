"""One call of `evaluate`, from opening the run to closing it."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

from evalckpt.analysis.run import Run
from evalckpt.errors import RunStopped
from evalckpt.fs import PathLike, open_storage
from evalckpt.records.schema import End
from evalckpt.runner.arguments import Arguments, is_async
from evalckpt.runner.engines import pools
from evalckpt.runner.engines.lanes import Lane, LoopLane, background_loop, drive
from evalckpt.runner.job.perform import Work
from evalckpt.runner.plan.planner import Job, Planner, finished_reruns
from evalckpt.runner.plan.source import Source
from evalckpt.runner.progress import Progress
from evalckpt.runner.schedule import Scheduler
from evalckpt.runner.stop import Signals, Stop
from evalckpt.store.read.discovery import is_being_written
from evalckpt.store.read.identity import current_header, is_same
from evalckpt.store.read.rules import Rules
from evalckpt.store.read.view import View
from evalckpt.store.write.recorder import Recorder
from evalckpt.text import count, printable, tell

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


class Evaluation:
    def __init__(
        self, path: PathLike, examples: Any, options: Arguments, launch: Any = None
    ) -> None:
        self.stop = Stop()
        self.signals = Signals(self.stop)
        self._storage = open_storage(path, options.storage_options)
        self._examples = examples
        self._options = options
        self._settings = options.settings(launch)
        self._loop: AbstractEventLoop | None = None

    def run(self, loop: "AbstractEventLoop | None" = None) -> Run:
        """With `loop`, async functions run there, and this must be on another thread."""
        options, self._loop = self._options, loop
        with self._breakable(patient=False):
            source = Source(self._examples, options)
            writer = Recorder(self._storage, self._settings, options.shard, options.dry_run)
        try:
            self._go(writer, source)
        except BaseException as error:
            self._close(writer, source, error)
            if self.stop.interrupted:
                tell(f"Interrupted. Finished work is saved in {self._storage.label}. {self._hint}")
                if isinstance(error, Exception) and self.stop.cause:
                    raise self.stop.cause from error
            raise
        self._close(writer, source, None)
        return self._result(writer)

    @property
    def _hint(self) -> str:
        if self._settings.launch is None:
            return "To resume, run the same code again."
        from shlex import quote

        return f"To resume: evalckpt resume {quote(self._storage.label)}"

    def _breakable(self, patient: bool = True) -> Any:
        return self.signals.breakable(patient) if self._loop is None else nullcontext()

    def _go(self, writer: Recorder, source: Source) -> None:
        options, label = self._options, self._storage.label
        planner = Planner(writer.rules, options.scorers, options.retry_errors)
        progress = Progress(writer.rules, planner, options.progress)
        with self._breakable(patient=False):
            jobs = source.jobs(writer, planner)
            if options.dry_run:
                for _ in () if source.is_planned else jobs:
                    pass
                print(printable(f"Dry run of {label}: {planner.describe()}."))
                return
        if writer.index.heads or writer.index.steps:
            progress.say(f"Resuming {label}: {self._outlook(writer, source, planner)}.")
        progress.start(planner.selected if source.is_planned else None)
        with closing(progress):
            self._work(writer, jobs, progress)

    def _outlook(self, writer: Recorder, source: Source, planner: Planner) -> str:
        if source.is_planned:
            outlook = planner.describe()
        else:
            done = Run(View(writer.rules)).counts.done
            outlook = f"{count(done, 'output')} to reuse, unless the stream brings them edited"
            outlook += "; its other examples will run"
        if damaged := writer.index.recovery(0).damaged:
            outlook += f"; skipped damage in {count(len(damaged), 'place')}"
        return outlook

    def _work(self, writer: Recorder, jobs: Iterator[Job], progress: Progress) -> None:
        options, stop = self._options, self.stop
        with ExitStack() as stack:
            remote, workers = None, options.workers or 1
            if options.executor is not None:
                from evalckpt.runner.engines.executor import Remote

                remote = stack.enter_context(closing(Remote(options, stop)))
                workers = options.workers or remote.size
            work = Work(writer, options, stop, remote, progress.error)
            on_result = options.on_result
            if on_result:
                on_result = partial(self._call_back, Lane(None, self._loop))
            scheduler = Scheduler(writer, self._pool(work, workers), stop, progress, on_result)
            try:
                with self._breakable():
                    scheduler.run(jobs)
            except BaseException as error:
                stop.request(error)
            scheduler.deliver_rest()
        # Too many failures at the very end have stopped nothing.
        stopped_nothing = not (work.has_skipped or scheduler.has_skipped)
        if stop.cause is not None and not (isinstance(stop.cause, RunStopped) and stopped_nothing):
            raise stop.cause

    def _call_back(self, lane: Lane, result: Any) -> None:
        callback: Any = self._options.on_result
        drive(lane.call(callback, result))

    def _pool(self, work: Work, workers: int) -> pools.Pool:
        options, stop = self._options, self.stop
        if options.executor is None and is_async(options.task):
            loop = self._loop or background_loop()
            return pools.EventLoop(work, LoopLane(options.timeout), stop, workers, loop)
        lane = Lane(options.timeout, self._loop)
        if workers == 1 and self._loop is None and options.executor is None:
            return pools.CallingThread(work, lane, stop)
        return pools.Threads(work, lane, stop, workers)

    def _close(self, writer: Recorder, source: Source, error: BaseException | None) -> None:
        if error is not None:
            self.stop.request(error)  # for work that has been given up on
        end = None
        try:
            # A task that calls exit() has killed the process, as far as a resume can tell.
            died = isinstance(error, SystemExit) and not self.stop.interrupted
            if not died and not writer.journal.failure:
                source.record(writer)
                rules = writer.rules
                finished = finished_reruns(rules, writer.known) if rules.open_reruns else []
                end = End(0, finished, stopped=error is not None)
        finally:
            writer.close(end)

    def _result(self, writer: Recorder) -> Run:
        rules, index = writer.rules, writer.index
        if self._options.shard and index.refresh(skip=writer.journal.writer):
            rules = Rules(index, rules.header)
            if not is_same(current_header(index), rules.header):
                warnings.warn(
                    f"Another writer has started {self._storage.label} with different settings. "
                    "The results are kept apart, and readers now see that writer's. Start every "
                    "shard with the same config and task.",
                    stacklevel=4,
                )
        return Run(View(rules), own=writer.journal.writer, is_live=is_being_written(index))
