"""Runs a task that takes a list of examples. Each output is saved, and then scored, by itself."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from evalckpt.calls.context import Current
from evalckpt.calls.errors import Advised
from evalckpt.limits.stop import Stop
from evalckpt.records.encoding import NOTHING, Packed
from evalckpt.records.schema import Usage
from evalckpt.runner.job import retry
from evalckpt.runner.job.attempts import Attempts
from evalckpt.runner.job.callees import Callee, TaskCallee
from evalckpt.runner.job.caller import Caller, ends_the_program
from evalckpt.runner.plan.planner import Job
from evalckpt.store.checkpointer import PerExampleCheckpointer
from evalckpt.store.values import Output, add_usage, as_usage, describe
from evalckpt.store.write.outcomes import Outcome

# The run stops when this many examples in a row, each called alone, have raised the same error.
# The limit doubles once any call has succeeded.
SAME_FAILURES = 8


class Group(Job):
    """The jobs of one call of the task. The group has the id of its first job."""

    members: list[Job] = []
    on_done: Any = None  # to be called with each job as soon as its result is saved


def group_of(members: list[Job]) -> Group:
    first = members[0]
    group = Group(first.id, first.repeat, first.generation, members=members)
    if len(members) == 1:
        group.crashes, group.crashes_alone = first.crashes, first.crashes_alone
    return group


def as_list(returned: Any, size: int, context: Current) -> list[Any]:
    """Return the outputs as a list, or raise if they cannot be matched to the examples."""
    if isinstance(returned, str | bytes | Mapping | set) or not isinstance(returned, Iterable):
        found = f"a {type(returned).__name__}"
    elif hasattr(returned, "columns"):
        found = "a table"
    elif len(outputs := list(returned)) != size:
        found = f"{len(outputs):,} for a list of {size:,}"
    else:
        for output in outputs:  # The usage of a `Chat`'s reply is counted with the reply's example.
            if isinstance(output, Output):
                context._move_out(as_usage(output.usage))
        return outputs
    raise Advised(
        f"With batch_size, the task must return a list with one output for each example, in their "
        f"order, but it gave {found}. For a failed example, put its exception in the list.",
        retry=False,
    )


class _ListCallee(Callee):
    """Returns an error as its value, because the example that has caused it is not yet known."""

    takes_lists = True

    def __init__(self, task: TaskCallee) -> None:
        super().__init__(task.function, None, task.steps, task.estimator)
        self._task, self.open_steps = task, None
        if files := self.files:
            self.note_file = lambda path, signature, group: files.note(
                path, signature, *group.members
            )

    def size_of(self, job: Any) -> int:
        return len(job.members)

    def shrink(self, job: Any, size: int) -> None:
        job.members = job.members[:size]

    async def call(self, caller: Caller, job: Any, output: Packed) -> Any:
        job.example = [member.example for member in job.members]
        for member in job.members:
            member.began = member.began or job.began
        try:
            return await caller.call_task(
                job, self.function, [*map(self._task.argument, job.members)]
            )
        except BaseException as error:
            if ends_the_program(error) or caller.is_closing:
                raise
            return error

    def stored_form(self, returned: Any, context: Current) -> list[Any] | BaseException:
        try:
            value = context._unwrap(returned)
            is_error = isinstance(value, BaseException)
            return value if is_error else as_list(value, len(context._job.members), context)
        except Exception as error:
            return error


def _part_of(usage: Usage, number: int, size: int) -> Usage:
    """Return one example's even share of a call's usage. Whole numbers stay whole."""
    return {
        name: n // size + (number < n % size) if type(n) is int else n / size
        for name, n in usage.items()
    }


class ListRunner:
    """If a call raises, its list is split in halves until the failing examples are alone."""

    def __init__(
        self,
        checkpointer: PerExampleCheckpointer,
        attempts: Attempts,
        task: TaskCallee,
        stop: Stop,
        has_max_errors: bool,
    ) -> None:
        self._checkpointer, self._recorder = checkpointer, checkpointer._recorder
        self._attempts = attempts
        self._task = task
        self._callee = _ListCallee(task)
        self._stop = stop
        self._stops_early = not has_max_errors  # `max_errors` replaces `SAME_FAILURES`
        self._last_error, self._same_errors, self._has_worked = "", 0, False

    async def run(self, group: Group, caller: Caller) -> None:
        for job in group.members:  # before the task, so that a failure to store costs no call
            job.row = self._recorder.pack_example(job.example)
            if job.row.blobs:
                await caller.block(self._recorder.store_blobs, job.row)
        await self._work(group.members, caller, group.on_done)

    def _next(self, waiting: list[list[Job]]) -> list[Job]:
        """Pick the next list. After a single example has failed, try a distant one alone.

        That shows early whether every example fails in the same way.
        """
        largest = max(waiting, key=len)
        if self._same_errors and len(largest) > 1:
            middle = len(largest) // 2
            waiting[:] = [some for some in waiting if some is not largest]
            waiting += filter(None, (largest[middle + 1 :], largest[:middle]))
            return largest[middle : middle + 1]
        return waiting.pop()

    async def _work(self, jobs: list[Job], caller: Caller, on_done: Callable[[Job], None]) -> None:
        waiting, again, due = [jobs], list[Job](), 0.0
        is_due_first = False  # A retry after an error comes first, as its pause may end an outage.
        while waiting or again:
            jobs, pause = again, max(0, due - time.monotonic())
            if waiting and not is_due_first:
                jobs, pause = self._next(waiting), 0
            else:
                again, is_due_first = [], False
            if (last := await self._call(jobs, caller, pause)) is None:
                return
            shared, context = last
            if rest := jobs[len(context._job.members) :]:  # The budget had no room for them.
                jobs = context._job.members
                waiting.append(rest)
            error = shared.value if isinstance(shared.value, BaseException) else None
            if error is not None and jobs[1:] and not retry.is_fatal(error):
                self._recorder.record_attempt(jobs[0], shared, "", is_blameless=True)
                waiting += [jobs[len(jobs) // 2 :], jobs[: len(jobs) // 2]]
                continue
            if error is None and not shared.outage:
                self._note_success(shared.value or [])
            jobs = jobs if error is None else jobs[:1]
            for number, job in enumerate(jobs):
                wait = await self._save_one(job, number, len(jobs), shared, context, caller)
                if wait is not None:
                    again.append(job)
                    due, is_due_first = max(due, time.monotonic() + wait), error is not None
                    continue
                if error is not None:
                    self._note_failure(error, job)
                on_done(job)

    async def _call(
        self, jobs: list[Job], caller: Caller, pause: float
    ) -> tuple[Outcome, Current] | None:
        recorder, follows_crash = self._recorder, self._recorder.follows_crash
        for job in jobs if follows_crash else ():
            recorder.record_in_flight(job, began=True, alone=job.is_suspect)
        if follows_crash and not recorder.survives_kills:
            await caller.block(recorder.sync)
        last = await self._attempts.run(self._callee, caller, group_of(jobs), NOTHING, pause)
        for job in jobs if follows_crash else ():
            recorder.record_in_flight(job, began=False)
        return last

    def _note_success(self, outputs: list[Any]) -> None:
        self._same_errors, self._has_worked = 0, True
        if not all(isinstance(output, BaseException) for output in outputs):
            self._task.breaker.success()  # before the list's failures are counted

    def _note_failure(self, raised: BaseException, job: Job) -> None:
        if job.failed_before or retry.has_given_up(raised):
            return
        error = describe(raised, self._recorder.secrets)
        self._same_errors = self._same_errors * (str(error) == self._last_error) + 1
        self._last_error = str(error)
        if self._stops_early and self._same_errors >= SAME_FAILURES * (1 + self._has_worked):
            why = f"in the task, {self._same_errors} examples failed alike, each called alone"
            self._stop.request(retry.stopped(why, error))

    async def _save_one(
        self, job: Job, number: int, size: int, shared: Outcome, context: Current, caller: Caller
    ) -> float | None:
        """Save one example's part of a call, or return the pause before its next attempt."""
        task, own = self._task, Current(job.id.key, job.repeat, metadata=dict(context.metadata))
        outcome = Outcome(error=shared.error, started=shared.started, set_aside=shared.set_aside)
        outcome.seconds = round(shared.seconds / size, 6)
        value = shared.value[number] if type(shared.value) is list else shared.value
        error, has_returned = value if isinstance(value, BaseException) else None, False
        if error is None and shared.error is None:
            try:
                outcome.value = task.stored_form(value, own)
            except Exception as raised:
                error, has_returned = raised, True
        usage, spent = own._take_usage()
        add_usage(usage := usage or {}, _part_of(shared.usage or {}, number, size))
        add_usage(spent, _part_of(shared.spent or {}, number, size))
        outcome.usage, outcome.spent = usage or None, spent
        outcome.files = task.files.settle(job) if task.files else None
        # An outage marks the whole list, unless the task has returned an exception for the examples
        # that it hit. A `GiveUp` is not such an exception, since it blames the model.
        outputs = shared.value if type(shared.value) is list else []
        errors = (output for output in outputs if isinstance(output, BaseException))
        if shared.outage and all(map(retry.has_given_up, errors)):
            outcome.outage = shared.outage
        if outcome.value is not None and outcome.outage:
            self._attempts.failures.count_outage(task, job, outcome)
        elif outcome.value is not None:
            task.breaker.success()
        elif error is not None:
            after_error = self._attempts.failures.after_error
            wait = await after_error(error, has_returned, task, caller, job, outcome)
            if wait is not None:
                return wait
        job.entry = await task.save(self._checkpointer, caller, job, outcome, own)
        job.output, job.scorers = outcome.value, job.scorers if outcome.error is None else ()
        return None
