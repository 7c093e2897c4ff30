"""What follows a failed attempt: another attempt, a saved error, or a stop of the run."""

from collections.abc import Callable

from evalckpt.calls.errors import Advised
from evalckpt.limits.stop import Stop
from evalckpt.records.schema import Error
from evalckpt.runner.job import retry
from evalckpt.runner.job.callees import Callee
from evalckpt.runner.job.caller import Abandoned, Caller, WorkerDied, ends_the_program
from evalckpt.runner.plan.planner import Job
from evalckpt.store.values import describe
from evalckpt.store.write.outcomes import Outcome
from evalckpt.store.write.recorder import Recorder
from evalckpt.text import keyword, task_or_scorer

OUTAGE = "Outage"  # the type under which a result that came during one is reported
OnError = Callable[[str, Job, Error], None]


class ProcessDied(Advised):
    def __init__(self) -> None:
        super().__init__(
            "The process died each time this example ran, also when it ran alone. It is set "
            f"aside; {keyword('rerun', 'True')} with {keyword('only', '[its key]', 'KEY')} tries "
            "it again.",
            retry=False,
        )


class FailureHandler:
    """Records failed attempts, and counts errors and outages towards the error limit."""

    def __init__(self, recorder: Recorder, stop: Stop, retries: int, on_error: OnError) -> None:
        self._recorder = recorder
        self._stop = stop
        self._retries = retries
        self._on_error = on_error

    def count_outage(self, callee: Callee, job: Job, outcome: Outcome) -> None:
        """Count a value that was returned despite an outage towards the error limit."""
        self._count_failure(callee, job, Error(OUTAGE, outcome.outage, ""), is_fatal=False)

    async def after_error(
        self,
        error: BaseException,
        has_returned: bool,
        callee: Callee,
        caller: Caller,
        job: Job,
        outcome: Outcome,
    ) -> float | None:
        """Handle a failed attempt. Return the pause before the next, or None if it was the last."""
        recorder, summary = self._recorder, outcome.step_summary
        failures = job.count_failure(callee.name, not isinstance(error, WorkerDied))
        # If the function returned something that cannot be stored, asking again cannot help.
        wait = None if has_returned else retry.pause_after(error, failures, self._retries)
        is_blameless = self._is_blameless(error, job) or caller.is_closing
        if retry.has_given_up(error) and not (caller.is_closing or outcome.outage):
            outcome.error = describe(error, recorder.secrets)
            outcome.gave_up = outcome.set_aside = True
            callee.breaker.success()  # The model has failed, but the run is healthy.
            return None
        if wait is None and not is_blameless:
            self._fail(callee, job, outcome, error)
            # An error record cannot name dropped or reported steps, and a failed score's record
            # discards no steps at all. So an extra attempt record, with no cost, does that.
            if summary and (
                summary.drops or summary.reported or (callee.name and not summary.keep_steps)
            ):
                recorder.record_attempt(job, Outcome(step_summary=summary), callee.name)
            return None
        recorder.record_attempt(job, outcome, callee.name, is_blameless)
        if ends_the_program(error) or caller.is_closing:
            raise error
        if summary and self._stop.cause is None and not recorder.survives_kills:
            await caller.block(recorder.sync)  # The next attempt reads its steps from the storage.
        return 0 if is_blameless else wait or 0

    def _is_blameless(self, error: BaseException, job: Job) -> bool:
        """Whether the error says nothing about the example, which then stays pending."""
        if isinstance(error, WorkerDied):
            job.count_crash(alone=job.is_suspect)
        if refusal := self._recorder.refusal:
            self._stop.request(refusal)
        # An error after an interrupt is probably its effect: a child process got the signal too.
        is_run_over = self._stop.interrupted or refusal is not None or ends_the_program(error)
        return is_run_over or isinstance(error, Abandoned | WorkerDied)

    def _fail(self, callee: Callee, job: Job, outcome: Outcome, raised: BaseException) -> None:
        outcome.error = error = describe(raised, self._recorder.secrets)
        outcome.set_aside, job.crashes_alone = isinstance(raised, ProcessDied), 0
        self._count_failure(callee, job, error, retry.is_fatal(raised))

    def _count_failure(self, callee: Callee, job: Job, error: Error, is_fatal: bool) -> None:
        who = task_or_scorer(callee.name)
        self._on_error(f"The {who}", job, error)
        why = callee.breaker.failure(failed_before=callee.name in job.failed_before)
        if is_fatal:
            why = "no example can succeed like this"
        if why:
            self._stop.request(retry.stopped(f"in the {who}, {why}", error))
