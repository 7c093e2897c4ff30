"""One call of `evaluate`, from opening the run to closing it."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from evalckpt.analysis.decision import decision_from
from evalckpt.analysis.run import Run
from evalckpt.dependencies.project import Project
from evalckpt.errors import RunStopped
from evalckpt.fs import open_storage
from evalckpt.fs.system import quoted
from evalckpt.limits.limiter import Limits, SharedLimits
from evalckpt.limits.stop import Stop
from evalckpt.recording.hooks import recording
from evalckpt.runner.arguments import Arguments
from evalckpt.runner.check.checker import RecordChecker
from evalckpt.runner.dry_run import describe_all, forecast
from evalckpt.runner.engines.choice import engine_for
from evalckpt.runner.engines.threads import call_and_wait
from evalckpt.runner.files.caches import clear_outdated_entries, refresh_caches
from evalckpt.runner.files.open_hooks import watching_opens
from evalckpt.runner.files.tracker import FileTracker, trackers_for
from evalckpt.runner.job.attempts import Attempts
from evalckpt.runner.job.batch_queue import BatchQueue
from evalckpt.runner.job.job_runner import JobRunner
from evalckpt.runner.job.reuse import Reuse, open_runs
from evalckpt.runner.job.step_log import empty_inbox
from evalckpt.runner.job.step_search import StepSearch
from evalckpt.runner.plan.planner import Job, Planner
from evalckpt.runner.plan.source import Source
from evalckpt.runner.progress import RESUMING, Display, MemberProgress, Progress
from evalckpt.runner.save_metrics import Measurer
from evalckpt.runner.schedule import Scheduler
from evalckpt.runner.signals import Signals
from evalckpt.runner.single_rules import rule_for
from evalckpt.runner.stopping import Pacer, StoppingRule, retry_advice, save_decision
from evalckpt.runner.suite_context import SuiteContext
from evalckpt.store.checkpointer import PerExampleCheckpointer
from evalckpt.store.folder import is_run
from evalckpt.store.read.result import Result
from evalckpt.store.read.saved_steps import RunSteps
from evalckpt.store.read.view import View
from evalckpt.store.rows import Place
from evalckpt.store.write.recorder import Recorder
from evalckpt.text import ON_COMMAND_LINE, count, print_out, tell

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


_MAY_END_SOONER = "the run ends sooner if its question is answered"
_ANSWERED = "the saved results answer the question, so there is nothing to run"


class Start(NamedTuple):
    """All that is needed to start one run."""

    arguments: Arguments
    launch: Any = None  # what `evalckpt resume` needs to start the run again
    place: Place | None = None  # says how messages name a row
    may_overlap: bool = True  # with the other runs of a suite
    rule: StoppingRule | None = None  # answers `until`, if the run cannot do that by itself


class Evaluation:
    """Opens a run, does the work that is left, and closes it. A suite passes `suite`."""

    def __init__(self, start: Start, suite: SuiteContext | None = None) -> None:
        arguments, launch, place, may_overlap, self._rule = start
        self.stop = Stop()
        self.signals = suite.signals if suite else Signals(self.stop)
        # A single worker has nothing to overlap with, so its run stays on the caller's thread.
        self.is_on_own_thread = bool(suite and may_overlap and arguments.has_workers_to_spare)
        self._suite = suite
        self._scheduler: Scheduler | None = None
        self._pacer: Pacer | None = None
        self._storage = open_storage(arguments.path, arguments.storage_options)
        self._arguments = arguments
        self._place = place
        self._started, project = time.time(), Project()
        clear_outdated_entries()
        self._inspection = arguments.inspect(project)
        refresh_caches(self._inspection.all_dependencies, project)
        self._settings = arguments.settings(project, self._inspection, launch)
        scorers = self._settings.scorers or {}
        self._all_dependencies = {"": self._settings.task} | {
            name: pair[0] for name, pair in scorers.items()
        }
        self._has_worked = self._has_unfinished_rerun = False
        self._reused: list[RunSteps] | None = None
        self._loop: AbstractEventLoop | None = None

    @property
    def has_submitted_all(self) -> bool:
        return (
            bool(self._scheduler and self._scheduler.has_submitted_all)
            or self.stop.cause is not None
        )

    def learn_state_so_far(self) -> None:
        """Find what the task writes, so that the next run does not take it for a setting."""
        if self._scheduler and self._scheduler.has_fed:
            with suppress(RuntimeError):  # A container has changed while it was being read.
                self._inspection.aside().learn_state()

    def run(self) -> Run:
        with self.signals.handled():
            run = self.run_with(None)
            if self.stop.interrupted and self.stop.cause:  # The signal came during the closing.
                raise self.stop.cause
        return run

    def run_with(self, loop: "AbstractEventLoop | None") -> Run:
        """Run the evaluation. Async functions run on `loop`, which must be another thread's."""
        arguments, self._loop = self._arguments, loop
        with self._breakable(patient=False):
            ignore = [
                name
                for dependencies in self._all_dependencies.values()
                for name in dependencies.ignore
            ]
            self._rule = self._rule or rule_for(arguments)
            source = Source(arguments, self._place, ignore)
            say = (self._suite.progress if self._suite else Display(arguments.progress)).say
            if arguments.reuse and not is_run(self._storage):  # Fail before creating the run.
                self._reused = self._open_reused(say)
            self._settings.checker = RecordChecker(
                arguments, self._all_dependencies, source.rows, loop, say
            )
            checkpointer = PerExampleCheckpointer._open(
                self._storage, self._settings, arguments.shard, arguments.dry_run, source.rows
            )
        recorder = checkpointer._recorder
        self.stop.abandon_storage = recorder.abandon
        try:
            try:
                self._plan_and_work(checkpointer, source)
            except BaseException as error:
                self.stop.request(error)  # so that abandoned jobs make no more calls
                self._close(recorder, source, error)
                raise
            self._close(recorder, source, None)
        except BaseException as error:
            if self.stop.interrupted:
                self._say_what_is_saved(recorder)
                if isinstance(error, Exception) and self.stop.cause:
                    raise self.stop.cause from error
            raise
        run = Run(recorder.view().with_latest_labels())
        # The command prints the whole summary, and a suite has a table of its runs.
        if arguments.progress is not False and not (self._suite or ON_COMMAND_LINE.get()):
            for note in run._agreement_notes():
                say(note)
        return run

    def _open_reused(self, say: Callable[[str], None]) -> list[RunSteps]:
        arguments = self._arguments
        return open_runs(arguments.reused_paths, arguments.storage_options, self._storage, say)

    def _breakable(self, patient: bool = True) -> Any:
        is_on_main = self._loop is None and not self.is_on_own_thread
        return self.signals.breakable(patient) if is_on_main else nullcontext()

    def _plan_and_work(self, checkpointer: PerExampleCheckpointer, source: Source) -> None:
        recorder = checkpointer._recorder
        arguments, label = self._arguments, self._storage.label
        planner = Planner(recorder.rules, arguments.named_scorers, arguments.retry_errors)
        suite = self._suite
        progress = (
            MemberProgress(recorder, planner, suite.progress)
            if suite
            else Progress(recorder, planner, arguments.progress)
        )
        with self._breakable(patient=False):
            trackers = trackers_for(recorder, self._all_dependencies, self._started)
            if not arguments.dry_run:
                empty_inbox(recorder, trackers.get(""), arguments.shard)
            jobs = source.jobs(recorder, planner, self._all_dependencies, progress.say)
            if rule := self._rule:
                examples = rule.begin(recorder.view(), source.selected_examples(), progress.say)
                self._pacer = Pacer(rule, recorder, arguments, examples)
            is_decided = bool(self._pacer and self._pacer.is_decided)
            # A finished run must still open if the runs that it reused are gone.
            has_work = not source.is_planned or any(planner.calls_left().values())
            if self._reused is None and has_work and not is_decided:
                self._reused = self._open_reused(progress.say)
            if arguments.dry_run:
                for _ in () if source.is_planned else jobs:
                    pass
                lines = [*describe_all(self._all_dependencies, recorder), *recorder.notes]
                plan = _ANSWERED if is_decided else planner.describe()
                lines += () if is_decided else forecast(recorder, planner, arguments)
                if rule and not is_decided:
                    plan += f"; {_MAY_END_SOONER}"
                print_out("\n".join([*lines, f"Dry run of {label}: {plan}."]))
                return
        for gap in dict.fromkeys(
            gap for dependencies in self._all_dependencies.values() for gap in dependencies.loud
        ):
            progress.say(gap)
        if recorder.has_saved_work:
            if adopted := recorder.adopter.adopted:
                progress.say(f"Took over {count(adopted, 'imported output')}.")
            if is_decided:
                progress.say(f"{RESUMING} {label}: {_ANSWERED}.")
            elif not (suite and source.is_planned) or any(planner.calls_left().values()):
                progress.say(
                    f"{RESUMING} {label}: {self._describe_plan(recorder, source, planner)}."
                )
            for note in recorder.notes:
                progress.say(note)
        progress.start(planner.selected if source.is_planned else None)
        requests = recording(progress.note) if arguments.record else nullcontext()
        with closing(progress), watching_opens(list(trackers.values())), requests:
            self._work(checkpointer, trackers, jobs, progress)
        with self._breakable(patient=False):
            self._conclude(recorder, source, progress.say)
        if arguments.metrics is not None:
            with self._breakable(patient=False):
                measurer = Measurer(recorder, self.stop, progress.say)
                source.record(recorder)
                measurer.measure(arguments.named_metrics, arguments.shard is not None)

    def _conclude(self, recorder: Recorder, source: Source, say: Callable[[str], None]) -> None:
        """Store and tell the answer to `until`. A run that was finished without it has none."""
        arguments, pacer = self._arguments, self._pacer
        if pacer is None:
            if not arguments.selects_a_part:
                save_decision(recorder, None)
            return
        if pacer.error:
            raise pacer.error
        decision = pacer.rule.conclude(recorder.view())
        save_decision(recorder, decision, pacer.examples)
        name = f"{self._storage.label}: " if self._suite else ""
        if decision is None:
            if pacer.has_run_out:
                say(name + pacer.rule.describe_undecided())
            return
        selected = source.selected_examples()
        recorder.decided_keys = {example.key for example in selected}
        say(f"{name}{decision_from(decision)}")
        for advice in retry_advice(recorder.view(), selected, decision):
            say(advice)

    def _describe_plan(self, recorder: Recorder, source: Source, planner: Planner) -> str:
        if source.is_planned:
            plan = planner.describe()
        else:
            done = View(recorder.rules).restored
            plan = f"{count(done, 'output')} to reuse, unless the stream brings them edited"
            plan += "; its other examples will run"
        if source.continues_rerun:
            plan += "; this finishes an interrupted rerun, and does not begin it again"
        if self._pacer:
            plan += f"; {_MAY_END_SOONER}"
        if damaged := len(recorder.damage()[0]):
            plan += f"; skipped damage in {count(damaged, 'place')}"
        return plan

    def _work(
        self,
        checkpointer: PerExampleCheckpointer,
        trackers: dict[str, FileTracker],
        jobs: Iterator[Job],
        progress: Progress,
    ) -> None:
        arguments, stop, recorder = self._arguments, self.stop, checkpointer._recorder
        suite = self._suite
        if suite:
            shared = suite.limits
        else:
            shared = SharedLimits(arguments.budget, arguments.rate, arguments.shard)
        shared.add_run(self._storage.address, recorder.spent_by_shard())
        limits = Limits(shared, stop, reported=recorder.spending.total())
        batches = BatchQueue(recorder, limits, progress.say, arguments.wait)
        attempts = Attempts(recorder, limits, batches, arguments.retries, progress.error)
        header = recorder.rules.header
        reuse = Reuse([] if arguments.rerun else self._reused or [], header)
        redone = [""] if arguments.rerun else []
        redone += arguments.named_scorers if arguments.rerun or arguments.rescore else ()
        search = StepSearch(recorder, reuse, self._all_dependencies, redone)
        runner = JobRunner(
            checkpointer,
            arguments,
            self._inspection,
            trackers,
            limits,
            attempts,
            search,
            progress.note,
        )
        engine = engine_for(
            arguments,
            self._settings.task,
            checkpointer,
            runner,
            attempts,
            stop,
            self._loop,
            suite if self.is_on_own_thread else None,
        )
        if pacer := self._pacer:
            attempts.is_withdrawn, limits.is_decided = pacer.is_withdrawn, lambda: pacer.is_decided
        on_result = arguments.on_result and self._call_back
        scheduler = Scheduler(recorder, engine, batches, stop, progress, on_result, pacer)
        self._scheduler = scheduler
        try:
            with self._breakable():
                scheduler.run(jobs)
            if limits.delayed_stop:
                stop.request(limits.delayed_stop)
        except BaseException as error:
            stop.request(error)
        shared.end_run(self._storage.address)
        self._has_worked = scheduler.has_fed
        engine.close()  # outside `_breakable`, so that no signal can cut it short
        scheduler.deliver_rest()
        is_update = bool(header.replays or header.is_update)
        for line in (*attempts.counts.describe(is_update), *reuse.describe()):
            progress.close()
            progress.say(line)
        # If the error limit is reached by the very last jobs, the run has not stopped early.
        stopped_nothing = not (attempts.has_left_work or scheduler.has_skipped)
        # A limit that is reached after the decision is not an early stop either.
        stopped_nothing = stopped_nothing or bool(pacer and pacer.is_decided)
        if stop.cause is not None and not (isinstance(stop.cause, RunStopped) and stopped_nothing):
            raise stop.cause
        if batches.waiting:
            # The same command must then continue the rerun, even if only its scores are pending.
            self._has_unfinished_rerun = bool(arguments.rerun or arguments.rescore)
            progress.close()
            progress.say(f"{batches.describe_waiting()} {self._how_to('collect')}")

    def _call_back(self, result: Result) -> None:
        callback: Any = self._arguments.on_result
        call = partial(call_and_wait, callback, [result], None, self._loop)
        if self._suite is None:
            call()
        else:
            self._suite.call_back(call, self.is_on_own_thread)

    def _close(self, recorder: Recorder, source: Source, error: BaseException | None) -> None:
        # A task that calls exit() has killed the process, as far as a resume can tell.
        died, has_synced = isinstance(error, SystemExit) and not self.stop.interrupted, False
        try:
            if not died and not recorder.failure:
                source.record(recorder)
                recorder.sync()  # A signal during this wait still counts as a stop.
                has_synced = True
        finally:
            stopped = error is not None or self.stop.interrupted or self._has_unfinished_rerun
            recorder.finish(stopped=stopped, died=not has_synced)
        if self._has_worked:
            with suppress(RuntimeError) if self.is_on_own_thread else nullcontext():
                self._inspection.learn_state()

    def _say_what_is_saved(self, recorder: Recorder) -> None:
        label = self._storage.label
        saved = f"Finished work is saved in {label}."
        if unsaved := recorder.unsaved_outputs():
            saved = f"{count(unsaved, 'finished output')} could not be saved in {label}, and will "
            saved += "be made again. The rest is saved."
        if self._suite:  # The suite says how to resume.
            return tell(saved) if unsaved else None
        tell(f"Interrupted. {saved} {self._how_to('resume')}")

    def _how_to(self, verb: str) -> str:
        if self._settings.launch is None:
            return f"To {verb}, run the same code again."
        path = self._suite.root if self._suite else self._storage.label
        return f"To {verb}: evalckpt resume {quoted(path)}"
