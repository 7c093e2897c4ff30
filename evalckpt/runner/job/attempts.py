"""The one loop of attempts, for the task and the scorers. Its caller saves the outcome."""

import threading
from collections import Counter
from collections.abc import Callable
from time import monotonic, perf_counter, time

from evalckpt.calls.context import ACTIVE, Current
from evalckpt.calls.errors import TimedOut
from evalckpt.calls.in_flight import wait_for_calls_left_running
from evalckpt.calls.owners import end_steps
from evalckpt.limits.limiter import Halted, Limits
from evalckpt.limits.reservations import Kind, Reservation
from evalckpt.records.encoding import Packed
from evalckpt.runner.files.tracker import FileTracker
from evalckpt.runner.job import retry
from evalckpt.runner.job.batch_queue import BatchQueue
from evalckpt.runner.job.callees import Callee
from evalckpt.runner.job.caller import Abandoned, Caller, ends_the_program
from evalckpt.runner.job.failures import FailureHandler, OnError, ProcessDied
from evalckpt.runner.plan.planner import CRASHES_TO_SET_ASIDE, Job
from evalckpt.store.values import Output, add_usage, as_usage
from evalckpt.store.write.outcomes import Outcome, StepSummary
from evalckpt.store.write.recorder import Recorder
from evalckpt.text import count, keyword


class CallCounts:
    """How many calls this start has replayed and made, and why it could not replay more."""

    def __init__(self) -> None:
        self.replayed = self.made = 0
        self.offline = 0  # the results that were left unfinished because they need a model
        self._reasons: Counter[str] = Counter()
        self._lock = threading.Lock()

    def add(self, replayed: int, made: int, reasons: list[str]) -> None:
        with self._lock:
            self.replayed += replayed
            self.made += made
            for reason in reasons:
                self._reasons[reason] += 1

    def add_offline(self, job: Job, size: int) -> None:
        with self._lock:
            self.offline += 0 if job.needs_model else size
            job.needs_model = True

    def describe(self, is_update: bool) -> list[str]:
        lines = []
        if is_update and self._reasons:
            reasons = (f"{n:,} ({reason})" for reason, n in self._reasons.most_common())
            lines.append(f"Not replayed: {', '.join(reasons)}.")
        if self.replayed or (self.made and is_update):
            lines.append(f"{count(self.replayed, 'call')} replayed, {self.made:,} made.")
        if self.offline:
            verb = "needs" if self.offline == 1 else "need"
            lines.append(
                f"{count(self.offline, 'result')} {verb} a model, or another call that is not "
                f"saved. To finish, run again without {keyword('offline', 'True')}."
            )
        return lines


class Attempts:
    """Calls the task or a scorer until it succeeds or has no retries left."""

    def __init__(
        self,
        recorder: Recorder,
        limits: Limits,
        batches: BatchQueue,
        retries: int,
        on_error: OnError,
    ) -> None:
        self.counts = CallCounts()
        self.failures = FailureHandler(recorder, limits.stop, retries, on_error)
        self.has_left_work = False  # whether a stop or the budget has kept a call from being made
        # With `until`, this says whether a job that has not begun is no longer needed.
        self.is_withdrawn: Callable[[Job], bool] | None = None
        self._recorder = recorder
        self._limits, self._stop = limits, limits.stop
        self._batches = batches
        self._is_update = bool(recorder.rules.header.replays)

    async def wait_to_begin(
        self,
        caller: Caller,
        job: Job,
        kind: Kind,
        reservation: Reservation | None,
        pause: float = 0,
    ) -> bool:
        """Wait for a retry's pause, the storage and the limits. Return whether to go ahead."""
        limits, until = self._limits, monotonic() + pause
        while not limits.is_stopping(kind) and (left := until - monotonic()) > 0:
            await caller.sleep(min(left, 0.1))
        try:
            if not (limits.is_stopping(kind) or self._recorder.is_ready()):
                await caller.block(self._recorder.wait_until_ready)
            if limits.is_stopping(kind):
                raise Halted
            if self.is_withdrawn and self.is_withdrawn(job):
                return False
            for seconds in limits.reserve(reservation) if reservation else ():
                await caller.sleep(seconds)
                if self.is_withdrawn and self.is_withdrawn(job):
                    return False
        except Halted:
            self.has_left_work = True
            return False
        return True

    async def run(
        self, callee: Callee, caller: Caller, job: Job, output: Packed, pause: float = 0
    ) -> tuple[Outcome, Current] | None:
        """Return the last attempt's outcome and context.

        Return None if there is nothing to save: the job waits for a batch, or the run is stopping.
        """
        stop, files, scope, reservation = self._stop, callee.files, callee.scope, None
        if scope.options.offline and callee.steps.may_pay_unrecorded(job):
            self.counts.add_offline(job, callee.size_of(job))
            return None
        while True:
            if self._limits.has_call_limits:
                reservation = self._reservation(callee, job)
            may_wait = pause or reservation or self.is_withdrawn or stop.cause is not None
            if may_wait or not self._recorder.is_ready():
                kind = callee.estimator.kind
                if not await self.wait_to_begin(caller, job, kind, reservation, pause):
                    return None
                if reservation:
                    callee.shrink(job, reservation.size)

            outcome, error, has_returned = Outcome(), None, False
            context = Current(
                job.id.key,
                job.repeat,
                callee.open_steps,
                job,
                output,
                callee.note_file,
                reservation,
                scope,
            )
            if is_task := not callee.name:
                outcome.started, clock = time() * 1e3 // 1 / 1e3, perf_counter()
                job.began = job.began or outcome.started
            if files:
                files.in_flight[id(job)] = job
            token = ACTIVE.set(context)
            not_sent, outages = scope.not_sent, scope.shared_outages.noted
            try:
                if job.crashes_alone >= CRASHES_TO_SET_ASIDE:
                    raise ProcessDied
                returned = await callee.call(caller, job, output)
                if stop.interrupted and stop.is_overdue:
                    raise Abandoned  # The code may have returned only by catching the interrupt.
                has_returned = True
                outcome.value = callee.stored_form(returned, context)
            except BaseException as raised:
                error = raised
            ACTIVE.reset(token)
            if is_task:
                outcome.seconds = (perf_counter() - clock) * 1e6 // 1 / 1e6

            if error and context._steps and isinstance(error, Halted):
                for seconds in wait_for_calls_left_running(context._steps):
                    await caller.sleep(seconds)
            context._has_ended = True
            if context._steps or context._summary:
                outcome.step_summary = end_steps(context, error)
            if scope.not_sent != not_sent or scope.shared_outages.noted != outages:
                outcome.step_summary = scope.with_unowned(outcome.step_summary, not_sent, outages)
            summary = outcome.step_summary
            context._has_returned = error is None and not (summary and summary.is_halted)
            if files:
                del files.in_flight[id(job)]
                if files.has_seen_files or outcome.step_summary:
                    await self._record_files(files, caller, job, outcome, error)
            if context._charges:
                outcome.usage, outcome.spent = context._take_usage(error is None)
            if reservation:
                self._settle(reservation, outcome, error)
            if summary:
                outcome.outage = summary.outage
                if summary.starts_again and not (error and ends_the_program(error)):
                    await self._discard_conversation(callee, caller, job, outcome)
                    continue
                if summary.is_halted and not (error and ends_the_program(error)):
                    error, outcome.value = self._after_halt(callee, job, outcome, summary), None
                    if error is None:
                        return None
                if job.awaited or job.refusals:
                    self._batches.forget(job, callee.name)
                self.counts.add(summary.replayed, summary.made, summary.miss_reasons)
            elif self._is_update and is_task:
                self.counts.add(0, callee.size_of(job), [])

            if error is None:
                if outcome.outage and not callee.takes_lists:
                    self.failures.count_outage(callee, job, outcome)
                elif callee.breaker.awaits_success:
                    callee.breaker.success()
                job.crashes_alone = 0  # Whatever crashes the process, it was not this call.
                return outcome, context
            wait = await self.failures.after_error(
                error, has_returned, callee, caller, job, outcome
            )
            if wait is None:
                return outcome, context
            pause = wait

    def _reservation(self, callee: Callee, job: Job) -> Reservation:
        reservation = self._limits.for_call(callee.estimator, id(job), callee.size_of(job))
        reservation.is_prepaid = self._recorder.batches.has_requests(job.id.key, job.repeat)
        reservation.has_unowned_costs = callee.scope.has_unowned_costs
        return reservation

    def _settle(
        self, reservation: Reservation, outcome: Outcome, error: BaseException | None
    ) -> None:
        summary = outcome.step_summary
        if isinstance(error, TimedOut) and not (summary or outcome.spent):
            # The call goes on by itself, and will probably be billed.
            outcome.usage = outcome.spent = reservation.estimate() or None
        cost = dict(outcome.spent or {})
        if summary:
            add_usage(cost, summary.unsettled)
            reservation.worker_requests = summary.made if summary.is_from_worker else 0
        for output in outcome.value if type(outcome.value) is list else ():
            if isinstance(output, Output):
                add_usage(cost, as_usage(output.usage))
        waits_for_batch = bool(summary and summary.batch_requests)
        has_finished = error is None or waits_for_batch or retry.has_given_up(error)
        self._limits.settle(reservation, cost, has_finished)

    def _after_halt(
        self, callee: Callee, job: Job, outcome: Outcome, summary: StepSummary
    ) -> BaseException | None:
        """Leave the job pending, or have it wait for a batch. Return an error if it cannot."""
        if summary.needs_model:
            self.counts.add_offline(job, callee.size_of(job))
        elif not summary.batch_requests:
            self.has_left_work = True
        elif error := self._batches.add(job, callee.name, summary):
            return error
        self.counts.add(0, summary.made - summary.collected, summary.miss_reasons)
        if outcome.spent:
            self._recorder.record_attempt(job, outcome, callee.name, is_blameless=True)
        return None

    async def _discard_conversation(
        self, callee: Callee, caller: Caller, job: Job, outcome: Outcome
    ) -> None:
        """Record that the next attempt must not replay what the provider has forgotten."""
        callee.steps.note("A provider no longer has a saved conversation, which starts again.")
        job.count_failure(callee.name, has_failed=False)
        self._recorder.record_attempt(job, outcome, callee.name)
        if not self._recorder.survives_kills:
            await caller.block(self._recorder.sync)

    async def _record_files(
        self,
        files: FileTracker,
        caller: Caller,
        job: Job,
        outcome: Outcome,
        error: BaseException | None,
    ) -> None:
        """Record the files that have been opened, and give the outcome those of its example."""
        if outcome.step_summary and outcome.step_summary.files:
            files.add_to(job, outcome.step_summary.files)
        if error and (ends_the_program(error) or caller.is_closing):
            return
        if files.has_unrecorded:
            outcome.files = await caller.block(files.settle, job)
        else:
            outcome.files = files.settle(job)
