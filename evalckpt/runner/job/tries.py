"""The one loop of tries, for tasks and scorers. It gives an outcome, which its caller records."""

import threading
from collections import Counter
from collections.abc import Callable
from time import perf_counter, time

from evalckpt.records.encoding import Packed
from evalckpt.records.schema import Error
from evalckpt.runner.job import retry
from evalckpt.runner.job.callees import Callee
from evalckpt.runner.job.calls import Abandoned, Caller, TimedOut, WorkerDied, ends_the_program
from evalckpt.runner.job.context import ACTIVE, Current
from evalckpt.runner.job.desk import Desk
from evalckpt.runner.job.files import FileTracker
from evalckpt.runner.job.gate import Gate
from evalckpt.runner.job.limits import Ticket
from evalckpt.runner.job.steps import ENDED, end_steps
from evalckpt.runner.plan.planner import GUILTY_DEATHS, Job
from evalckpt.runner.stop import Stop
from evalckpt.store.values import Output, add_usage, as_usage, describe
from evalckpt.store.write.outcomes import Outcome, Trail
from evalckpt.store.write.recorder import Recorder
from evalckpt.text import keyword

Notify = Callable[[str, Job, Error], None]


class ProcessDied(retry.Advised):
    def __init__(self) -> None:
        super().__init__(
            "The process died each time this example ran, also when it ran alone. It is set "
            f"aside; {keyword('rerun', 'True')} with {keyword('only', '[its key]', 'KEY')} tries "
            "it again.",
            retry=False,
        )


class Tries:
    def __init__(
        self, recorder: Recorder, gate: Gate, desk: Desk, stop: Stop, retries: int, notify: Notify
    ) -> None:
        self.calls: Counter[str] = Counter()  # how many were replayed, and how many made
        self._recorder = recorder
        self._gate = gate
        self._desk = desk
        self._stop = stop
        self._retries = retries
        self._notify = notify
        self._is_update = bool(recorder.rules.header.replays)
        self._counting = threading.Lock()

    async def settle(
        self, callee: Callee, caller: Caller, job: Job, output: Packed, pause: float = 0
    ) -> tuple[Outcome, Current] | None:
        """The last try's outcome and context. None if the job is parked, or the run stops first."""
        gate, files, make_shelf = self._gate, callee.files, callee.make_shelf
        ticket = (
            callee.keeper.ticket(job, callee.size_of(job), bool(make_shelf))
            if gate.limits
            else None
        )
        while (not pause and gate.is_open()) or await gate.wait(caller, pause, ticket):
            outcome, error, has_returned = Outcome(), None, False
            if ticket:
                callee.cut_down(job, ticket.size)
            context = Current(job.id.key, job.repeat, make_shelf, job, output, callee.note_file)
            if is_task := not callee.name:
                outcome.started, clock = time() * 1e3 // 1 / 1e3, perf_counter()
                job.began = job.began or outcome.started
            if files:
                files.in_flight[id(job)] = job
            token = ACTIVE.set(context)
            try:
                if job.deaths_alone >= GUILTY_DEATHS:
                    raise ProcessDied
                returned = await callee.call(caller, job, output)
                has_returned = True
                outcome.value = callee.stored_form(returned, context)
            except BaseException as raised:
                error = raised
            ACTIVE.reset(token)
            if is_task:
                outcome.seconds = (perf_counter() - clock) * 1e6 // 1 / 1e6
            if error is None and context._steps is make_shelf:
                context._steps = ENDED
            else:
                outcome.trail = end_steps(context, error, isinstance(error, TimedOut))
            if files:
                del files.in_flight[id(job)]
                if files.has_seen_files:
                    outcome.files = await self._files_of(files, caller, job, error)
            if context._charges:
                outcome.usage, outcome.spent = context._settle()
            if ticket:
                self._pay(ticket, outcome, error)
            if (trail := outcome.trail) and not (error and ends_the_program(error)):
                if trail.is_halted:
                    if not (astray := self._put_aside(callee, job, outcome, trail)):
                        return None
                    error, outcome.value = astray, None
                self._desk.forget(job, callee.name)
            if trail or (self._is_update and is_task):
                self._count(trail or Trail(made=callee.size_of(job)))
            if error is None:
                if callee.breaker.awaits_success:
                    callee.breaker.success()
                job.deaths_alone = 0  # Whatever kills the process, it was not this call.
                return outcome, context
            wait = await self.after(error, has_returned, callee, caller, job, outcome)
            if wait is None:
                return outcome, context
            pause = wait
        return None

    def _count(self, trail: Trail) -> None:
        with self._counting:
            self.calls.update(replayed=trail.replayed, made=trail.made)

    def _pay(self, ticket: Ticket, outcome: Outcome, error: BaseException | None) -> None:
        cost, trail = dict(outcome.spent or {}), outcome.trail or Trail()
        add_usage(cost, trail.unmetered)
        for output in outcome.value if type(outcome.value) is list else ():
            add_usage(cost, as_usage(output.usage) if isinstance(output, Output) else None)
        has_worked = error is None or bool(trail.parked) or retry.has_given_up(error)
        requests = trail.made if trail.unmetered is not None else 0
        if self._gate.limits:
            self._gate.limits.finish(ticket, cost, has_worked, requests)

    def _put_aside(
        self, callee: Callee, job: Job, outcome: Outcome, trail: Trail
    ) -> BaseException | None:
        """For a try that met the budget, or waits for a batch. What it returned is no result.

        Gives an error if the job would wait for ever.
        """
        if trail.parked and (astray := self._desk.park(job, callee.name, trail)):
            return astray
        self._gate.has_refused = self._gate.has_refused or not trail.parked
        self._count(Trail(made=trail.made - trail.collected))
        if outcome.spent:
            self._recorder.record_attempt(job, outcome, callee.name, is_blameless=True)
        return None

    async def _files_of(
        self, files: FileTracker, caller: Caller, job: Job, error: BaseException | None
    ) -> dict[str, str] | None:
        if error and (ends_the_program(error) or caller.is_closing):
            return None
        return await caller.block(files.settle, job) if files.has_unrecorded else files.settle(job)

    async def after(
        self,
        error: BaseException,
        has_returned: bool,
        callee: Callee,
        caller: Caller,
        job: Job,
        outcome: Outcome,
    ) -> float | None:
        """Deal with a failed try. Gives the pause before the next, or None if it is the last."""
        recorder, trail = self._recorder, outcome.trail
        tries = job.count_try(callee.name, not isinstance(error, WorkerDied))
        # If the function returned something unusable, asking again cannot help.
        wait = None if has_returned else retry.pause_after(error, tries, self._retries)
        is_blameless = self._is_blameless(error, job) or caller.is_closing
        if retry.has_given_up(error) and not caller.is_closing:
            outcome.error = describe(error, recorder.secrets)
            outcome.gave_up = outcome.set_aside = True
            callee.breaker.success()  # It is the model that failed, and not the run.
            return None
        if wait is None and not is_blameless:
            self._fail(callee, job, outcome, error)
            # What the result's own record cannot say of the steps, a record of no cost does.
            if trail and (trail.drops or (callee.name and not trail.keep_steps)):
                recorder.record_attempt(job, Outcome(trail=trail), callee.name)
            return None
        recorder.record_attempt(job, outcome, callee.name, is_blameless)
        if ends_the_program(error) or caller.is_closing:
            raise error
        if trail and self._stop.cause is None and not recorder.survives_kills:
            await caller.block(recorder.sync)  # Steps are replayed from the storage.
        return 0 if is_blameless else wait or 0

    def _is_blameless(self, error: BaseException, job: Job) -> bool:
        """Whether the error says nothing about the example, and so is no result."""
        if isinstance(error, WorkerDied):
            job.count_death(alone=job.is_suspect)
        if refusal := self._recorder.refusal:
            self._stop.request(refusal)
        # After an interrupt, an error is likely its effect: a child process got the signal too.
        is_run_over = self._stop.interrupted or refusal is not None or ends_the_program(error)
        return is_run_over or isinstance(error, Abandoned | WorkerDied)

    def _fail(self, callee: Callee, job: Job, outcome: Outcome, raised: BaseException) -> None:
        outcome.error = error = describe(raised, self._recorder.secrets)
        outcome.set_aside, job.deaths_alone = isinstance(raised, ProcessDied), 0
        who = f"scorer {callee.name!r}" if callee.name else "task"
        self._notify(f"The {who}", job, error)
        why = callee.breaker.failure(failed_before=callee.name in job.failed_before)
        if retry.is_fatal(raised):
            why = "no example can succeed like this"
        if why:
            self._stop.request(retry.stopped(f"in the {who}, {why}", error))
