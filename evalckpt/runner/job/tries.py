"""The one loop of tries, for tasks and scorers. It gives an outcome, which its caller records."""

from abc import ABC, abstractmethod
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
from evalckpt.runner.job.steps import ENDED, Steps
from evalckpt.runner.plan.planner import GUILTY_DEATHS, Job
from evalckpt.runner.stop import Stop
from evalckpt.store.values import describe
from evalckpt.store.write.recorder import Outcome, Recorder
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
        self,
        name: str,
        function: Callable[..., Any],
        max_errors: int | None,
        files: FileTracker | None,
    ) -> None:
        self.name = name  # "" for the task
        self.function = function
        self.files = files  # None where a version stands in for them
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

    async def settle(
        self, callee: Callee, caller: Caller, job: Job, output: Packed
    ) -> tuple[Outcome, Current] | None:
        """The last try's outcome and context, or None if the run stops before there is one."""
        gate, is_task = self._gate, not callee.name
        tries, pause = 0, 0.0
        while (not pause and gate.is_open()) or await gate.wait(caller, pause):
            outcome, context, error, has_returned = await self._try(callee, caller, job, output)
            if error is None:
                if callee.breaker.awaits_success:
                    callee.breaker.success()
                job.deaths_alone = 0  # Whatever kills the process, it was not this call.
                return outcome, context
            tries += not isinstance(error, WorkerDied)
            # If the function returned something unusable, asking again cannot help.
            wait = None if has_returned else retry.pause_after(error, tries, self._retries)
            is_blameless = self._is_blameless(error, job) or caller.is_closing
            if wait is None and not is_blameless:
                self._fail(callee, job, outcome, error)
                return outcome, context
            outcome.keep_steps = outcome.keep_steps or is_blameless or not is_task
            self._recorder.record_attempt(job, outcome)
            if ends_the_program(error) or caller.is_closing:
                raise error
            if outcome.keep_steps and is_task and not is_blameless:
                await caller.block(self._recorder.sync)  # Steps are replayed from the storage.
            pause = 0 if is_blameless else wait or 0
        return None

    async def _try(
        self, callee: Callee, caller: Caller, job: Job, output: Packed
    ) -> tuple[Outcome, Current, BaseException | None, bool]:
        """One call. Also gives what it raised, and whether it had returned by then."""
        files, outcome, error, has_returned = callee.files, Outcome(), None, False
        context = Current(job.id.key, job.repeat, None, files and (files, job))
        if is_task := not callee.name:
            # The first step sets up its state from this, so that a task with none pays nothing.
            context._steps = self._recorder, self._gate, files, job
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
            steps, context._steps = context._steps, ENDED
            if type(steps) is Steps:
                outcome.keep_steps = steps.end(error, isinstance(error, TimedOut))
        if files:
            del files.in_flight[id(job)]
            if files.has_seen_files and not (
                error and (ends_the_program(error) or caller.is_closing)
            ):
                if files.has_unrecorded:
                    await caller.block(files.record)
                outcome.files = files.files_of(job)
        if context._charges:
            outcome.usage, outcome.spent = context._settle()
        return outcome, context, error, has_returned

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
