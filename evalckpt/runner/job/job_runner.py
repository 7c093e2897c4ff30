"""One job from start to end: call the task, save its output, score it, and save the scores."""

import time
from collections.abc import Awaitable, Callable
from typing import Any

from evalckpt.calls.scope import StepScope
from evalckpt.dependencies.subjects import Inspection
from evalckpt.limits.limiter import Limits, WorkerSemaphore
from evalckpt.limits.reservations import CostEstimator, Kind
from evalckpt.records.encoding import NOTHING, Packed
from evalckpt.records.schema import OutputEntry, ResultEntry
from evalckpt.runner.arguments import Arguments
from evalckpt.runner.files.tracker import FileTracker
from evalckpt.runner.job.attempts import Attempts
from evalckpt.runner.job.callees import ScorerCallee, TaskCallee
from evalckpt.runner.job.caller import Caller
from evalckpt.runner.job.step_log import StepLog
from evalckpt.runner.job.step_search import StepSearch
from evalckpt.runner.plan.planner import Job
from evalckpt.store.checkpointer import PerExampleCheckpointer

RunJob = Callable[[Any, Caller], Awaitable[ResultEntry | None]]
# If the last writer died before its first output, then for this long each in-flight record is
# uploaded to a bucket before its job begins. Otherwise the record might die with the process.
_CAUTIOUS_SECONDS = 5.0


class JobRunner:
    """`run` is one coroutine for all engines. On a thread it is never suspended."""

    def __init__(
        self,
        checkpointer: PerExampleCheckpointer,
        arguments: Arguments,
        inspection: Inspection,
        trackers: dict[str, FileTracker],
        limits: Limits,
        attempts: Attempts,
        search: StepSearch,
        note: Callable[[str], None],
    ) -> None:
        self._checkpointer = checkpointer
        self._recorder = recorder = checkpointer._recorder
        self._limits = limits
        self._attempts = attempts
        self._is_update = bool(recorder.rules.header.replays)
        logs = {}
        called = ["", *arguments.named_scorers]
        for name in ["", *recorder.rules.header.scorers]:
            inspector = inspection.step_inspector(called.index(name)) if name in called else None
            salt = recorder.scorer_salts.get(name, "")
            scope = StepScope(limits, inspector, arguments.call_options, salt)
            logs[name] = StepLog(checkpointer, search, name, scope, trackers.get(name), note)
        self._step_logs = logs
        # A run keeps its earlier scorers if none are given. Their scores can still be inherited.
        self._absent_scorers = tuple(name for name in logs if name not in called)
        max_errors = arguments.max_errors
        self.task = TaskCallee(arguments.task, max_errors, logs[""], self._estimator(""))
        self.task.inputs = arguments.input_names
        self._scorers = {
            name: ScorerCallee(scorer._explained, max_errors, logs[name], self._estimator(name))
            for name, scorer in arguments.named_scorers.items()
        }
        self._cautious_until = time.monotonic() + _CAUTIOUS_SECONDS * recorder.follows_early_crash
        # In-flight records double the number of records, so they are written only after a crash.
        self.run: RunJob = self._run_with_flight_records if recorder.follows_crash else self._run

    def _estimator(self, name: str) -> CostEstimator:
        has_paid = self._step_logs[name].has_own_costs
        # In a suite, a new run must not begin if the other runs have used up the budget.
        is_new = not name and not self._recorder.has_saved_work
        return CostEstimator(Kind.SCORER if name else Kind.TASK, may_cost=has_paid or is_new)

    def within_limits(self, run: RunJob, workers: WorkerSemaphore | None, is_list: bool) -> RunJob:
        """Wrap `run`, so that each job reserves a suite's worker and the budget to finish."""
        limits = self._limits
        if workers is None and not limits.has_call_limits:
            return run

        async def run_within_limits(job: Job, caller: Caller) -> ResultEntry | None:
            # A job that may be crashing the process takes all workers, so no other is blamed.
            size = workers.size if workers and job.is_suspect else 1
            reservation = limits.for_job(id(job), not (is_list or job.entry), workers, size)
            if not await self._attempts.wait_to_begin(caller, job, Kind.JOB, reservation):
                return None
            entry = None
            try:
                entry = await run(job, caller)
            finally:
                limits.settle_job(reservation, bool(job.began) and type(entry) is OutputEntry)
            return entry

        return run_within_limits

    async def _run_with_flight_records(self, job: Job, caller: Caller) -> ResultEntry | None:
        recorder = self._recorder
        if not (job.entry or await self._attempts.wait_to_begin(caller, job, Kind.TASK, None)):
            return None
        recorder.record_in_flight(job, began=True, alone=job.is_suspect)
        if not recorder.survives_kills and (job.crashes or time.monotonic() < self._cautious_until):
            await caller.block(recorder.sync)
        entry = await self._run(job, caller)
        recorder.record_in_flight(job, began=False)
        return entry

    async def _run(self, job: Job, caller: Caller) -> ResultEntry | None:
        """Return the job's result, or None if it waits for a batch or the run stops first."""
        recorder, entry, run_attempts = self._recorder, job.entry, self._attempts.run
        if entry is not None:
            output = job.output or await caller.block(self._restore, job, entry)
        else:
            job.row = row = recorder.pack_example(job.example)
            if row.is_flat and type(job.example) is dict:
                job.copy = dict
            if row.blobs:  # before the task, so that a failure to store costs no call
                await caller.block(recorder.store_blobs, row)
            if (last := await run_attempts(self.task, caller, job, NOTHING)) is None:
                return None
            outcome, context = last
            job.entry = entry = await self.task.save(
                self._checkpointer, caller, job, outcome, context
            )
            if outcome.error is not None:
                return entry
            job.output = output = outcome.value
        if self._is_update:
            await caller.block(self._inherit_scores, job, entry, output)
        left: tuple[str, ...] = ()
        for name in job.scorers:
            if last := await run_attempts(self._scorers[name], caller, job, output):
                self._checkpointer._save_score(job, entry, name, last[0])
            else:  # The other scorers go on, so that all judges' requests share one batch.
                left += (name,)
        job.scorers = left
        return None if left else entry

    def _inherit_scores(self, job: Job, entry: ResultEntry, output: Packed) -> None:
        """An output that has come out the same in an update keeps the scores that it had."""
        names = job.scorers
        if job.began and type(entry) is OutputEntry:
            names += self._absent_scorers
        kept = [name for name in names if self._step_logs[name].inherit_score(job, entry, output)]
        job.scorers = tuple(name for name in job.scorers if name not in kept)

    def _restore(self, job: Job, entry: ResultEntry) -> Packed:
        """Read a saved output for the scorers, and save the example if the log lacks it."""
        rules = self._recorder.rules
        if job.lacks_input:
            self._recorder.record_example(job.id, self._recorder.pack_example(job.example))
            job.lacks_input = False
        if not job.scorers:
            return NOTHING
        blobs = {name: rules.read_blob(name) for name in entry.blobs or ()}
        return Packed(bytes(rules.read(entry.position).output), blobs)
