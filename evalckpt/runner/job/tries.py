"""The one loop of tries, for tasks and scorers. It gives an outcome, which its caller records."""

import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable
from time import perf_counter, time
from typing import Any

from evalckpt.records.encoding import Packed
from evalckpt.records.schema import Error
from evalckpt.runner.job import retry
from evalckpt.runner.job.calls import Abandoned, Caller, TimedOut, WorkerDied, ends_the_program
from evalckpt.runner.job.context import ACTIVE, Current
from evalckpt.runner.job.files import FileTracker
from evalckpt.runner.job.gate import Gate
from evalckpt.runner.job.keeper import Keeper
from evalckpt.runner.job.steps import ENDED, end_steps
from evalckpt.runner.plan.planner import GUILTY_DEATHS, Job
from evalckpt.runner.stop import Stop
from evalckpt.store.values import describe
from evalckpt.store.write.recorder import Outcome, Recorder, Trail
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


class Callee(ABC):
    """The task, or one scorer."""

    def __init__(
        self, name: str, function: Callable[..., Any], max_errors: int | None, keeper: Keeper
    ) -> None:
        self.name = name  # "" for the task
        self.function = function
        self.keeper = keeper
        self.make_shelf = keeper.shelf
        self.files = keeper.files  # None where a version stands in for them
        self.note_file = keeper.files.note if keeper.files else None
        self.breaker = retry.Breaker(max_errors, is_scorer=bool(name))

    @abstractmethod
    def call(self, caller: Caller, job: Job, output: Packed) -> Awaitable[Any]: ...

    @abstractmethod
    def stored_form(self, returned: Any, context: Current) -> Any: ...


class Tries:
    def __init__(
        self, recorder: Recorder, gate: Gate, stop: Stop, retries: int, notify: Notify
    ) -> None:
        self._recorder = recorder
        self._gate = gate
        self._stop = stop
        self._retries = retries
        self._notify = notify
        self.calls: Counter[str] = Counter()  # how many were replayed, and how many made
        self._counting = threading.Lock()

    async def settle(
        self, callee: Callee, caller: Caller, job: Job, output: Packed
    ) -> tuple[Outcome, Current] | None:
        """The last try's outcome and context, or None if the run stops before there is one."""
        gate, files, tries, pause = self._gate, callee.files, 0, 0.0
        while (not pause and gate.is_open()) or await gate.wait(caller, pause):
            outcome, error, has_returned, make_shelf = Outcome(), None, False, callee.make_shelf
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
                outcome.trail = self._end_steps(context, error)
            if files:
                del files.in_flight[id(job)]
                if files.has_seen_files:
                    outcome.files = await self._files_of(files, caller, job, error)
            if context._charges:
                outcome.usage, outcome.spent = context._settle()
            if error is None:
                if callee.breaker.awaits_success:
                    callee.breaker.success()
                job.deaths_alone = 0  # Whatever kills the process, it was not this call.
                return outcome, context
            tries += not isinstance(error, WorkerDied)
            # If the function returned something unusable, asking again cannot help.
            wait = None if has_returned else retry.pause_after(error, tries, self._retries)
            if (next_pause := await self._after(error, wait, callee, caller, job, outcome)) is None:
                return outcome, context
            pause = next_pause
        return None

    def count_call(self) -> None:
        """A task with no steps is itself the call."""
        with self._counting:
            self.calls["made"] += 1

    def _end_steps(self, context: Current, error: BaseException | None) -> Trail | None:
        if trail := end_steps(context, error, isinstance(error, TimedOut)):
            with self._counting:
                self.calls.update(replayed=trail.replayed, made=trail.made)
        return trail

    async def _files_of(
        self, files: FileTracker, caller: Caller, job: Job, error: BaseException | None
    ) -> dict[str, str] | None:
        if error and (ends_the_program(error) or caller.is_closing):
            return None
        return await caller.block(files.settle, job) if files.has_unrecorded else files.settle(job)

    async def _after(
        self,
        error: BaseException,
        wait: float | None,
        callee: Callee,
        caller: Caller,
        job: Job,
        outcome: Outcome,
    ) -> float | None:
        """Deal with a failed try. Gives the pause before the next, or None if it is the last."""
        recorder, trail = self._recorder, outcome.trail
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
