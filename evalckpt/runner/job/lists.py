"""A task that takes a list of examples. Each output is saved by itself, and scored elsewhere."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from evalckpt.records.encoding import NOTHING, Packed, pack
from evalckpt.records.schema import Usage
from evalckpt.runner.job import retry
from evalckpt.runner.job.callees import Callee, TaskCallee
from evalckpt.runner.job.calls import Caller, ends_the_program
from evalckpt.runner.job.context import Current
from evalckpt.runner.job.tries import Tries
from evalckpt.runner.plan.planner import Job
from evalckpt.runner.stop import Stop
from evalckpt.store.values import Output, add_usage, as_usage, describe
from evalckpt.store.write.outcomes import Outcome
from evalckpt.store.write.recorder import Recorder

# The run stops when this many examples, each called alone, have raised the very same error in a
# row. It is twice as many once a call has worked.
SAME_FAILURES = 8


class Group(Job):
    """The jobs of one call. It goes by the name of the first."""

    members: list[Job] = []
    hand_on: Any = None  # takes each of them when the task is done with it


def group_of(members: list[Job]) -> Group:
    first = members[0]
    group = Group(first.id, first.repeat, first.generation, members=members)
    if len(members) == 1:
        group.deaths, group.deaths_alone = first.deaths, first.deaths_alone
    return group


def as_list(returned: Any, size: int, context: Current) -> list[Any]:
    """A list of another length cannot be matched to the examples, so none of it is used."""
    if isinstance(returned, str | bytes | Mapping | set) or not isinstance(returned, Iterable):
        found = f"a {type(returned).__name__}"
    elif hasattr(returned, "columns"):
        found = "a table"
    elif len(outputs := list(returned)) != size:
        found = f"{len(outputs):,} for a list of {size:,}"
    else:
        for output in outputs:  # A `Chat`'s reply brings its usage along to its own example.
            if isinstance(output, Output):
                context._hand_over(as_usage(output.usage))
        return outputs
    raise retry.Advised(
        f"With batch_size, the task must return a list with one output for each example, in their "
        f"order, but it gave {found}. In place of one that failed, put its exception.",
        retry=False,
    )


class _ListCallee(Callee):
    """What the call raises is its value, since whose failure that is has yet to be found out."""

    def __init__(self, task: TaskCallee) -> None:
        super().__init__("", task.function, None, task.keeper)
        self._task, self.make_shelf = task, None
        if files := self.files:
            self.note_file = lambda path, signature, group: files.note(
                path, signature, *group.members
            )

    def size_of(self, job: Any) -> int:
        return len(job.members)

    def cut_down(self, job: Any, size: int) -> None:
        job.members = job.members[:size]

    async def call(self, caller: Caller, job: Any, output: Packed) -> Any:
        job.example = [member.example for member in job.members]
        for member in job.members:
            member.began = member.began or job.began
        try:
            return await caller.call_task(job, self.function, [*map(self._task.given, job.members)])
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
    """Whole numbers stay whole."""
    return {
        name: n // size + (number < n % size) if type(n) is int else n / size
        for name, n in usage.items()
    }


class Lists:
    def __init__(
        self, recorder: Recorder, tries: Tries, task: TaskCallee, stop: Stop, has_limit: bool
    ) -> None:
        self._recorder = recorder
        self._tries = tries
        self._task = task
        self._callee = _ListCallee(task)
        self._stop = stop
        self._stops_early = not has_limit  # `max_errors` replaces the rule
        self._last_error, self._same_errors, self._has_worked = "", 0, False

    async def perform(self, group: Group, caller: Caller) -> None:
        left = {id(job): job for job in group.members}

        def hand_on(job: Job) -> None:
            group.hand_on(left.pop(id(job)))

        try:
            for job in group.members:  # first, so that a failure costs no call
                job.row = pack(job.example, "the example", True)
                if job.row.blobs:
                    await caller.block(self._recorder.store_blobs, job.row)
            await self._work(group.members, caller, hand_on)
        finally:
            for job in list(left.values()):
                hand_on(job)

    def _next(self, waiting: list[list[Job]]) -> list[Job]:
        """After a lone failure, one from elsewhere in the list shows whether any can succeed."""
        largest = max(waiting, key=len)
        if self._same_errors and len(largest) > 1:
            middle = len(largest) // 2
            waiting[:] = [some for some in waiting if some is not largest]
            waiting += filter(None, (largest[middle + 1 :], largest[:middle]))
            return largest[middle : middle + 1]
        return waiting.pop()

    async def _work(self, jobs: list[Job], caller: Caller, hand_on: Callable[[Job], None]) -> None:
        waiting, again, due = [jobs], list[Job](), 0.0
        is_due_first = False  # A call that raises may mean an outage, which a pause can ride out.
        while waiting or again:
            jobs, pause = again, max(0, due - time.monotonic())
            if waiting and not is_due_first:
                jobs, pause = self._next(waiting), 0
            else:
                again, is_due_first = [], False
            if (settled := await self._call(jobs, caller, pause)) is None:
                return
            whole, context = settled
            if rest := jobs[len(context._job.members) :]:  # The budget had no room for them.
                jobs = context._job.members
                waiting.append(rest)
            error = whole.value if isinstance(whole.value, BaseException) else None
            if error is not None and jobs[1:] and not retry.is_fatal(error):
                self._recorder.record_attempt(jobs[0], whole, "", is_blameless=True)
                waiting += [jobs[len(jobs) // 2 :], jobs[: len(jobs) // 2]]
                continue
            if error is None:
                self._note_success(whole.value or [])
            jobs = jobs if error is None else jobs[:1]
            for number, job in enumerate(jobs):
                wait = await self._settle(job, number, len(jobs), whole, context, caller)
                if wait is not None:
                    again.append(job)
                    due, is_due_first = max(due, time.monotonic() + wait), error is not None
                    continue
                if error is not None:
                    self._note_failure(error, job)
                hand_on(job)

    async def _call(
        self, jobs: list[Job], caller: Caller, pause: float
    ) -> tuple[Outcome, Current] | None:
        recorder, follows_death = self._recorder, self._recorder.follows_death
        for job in jobs if follows_death else ():
            recorder.record_flight(job, began=True, alone=job.is_suspect)
        if follows_death and not recorder.survives_kills:
            await caller.block(recorder.sync)
        settled = await self._tries.settle(self._callee, caller, group_of(jobs), NOTHING, pause)
        for job in jobs if follows_death else ():
            recorder.record_flight(job, began=False)
        return settled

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

    async def _settle(
        self, job: Job, number: int, size: int, whole: Outcome, context: Current, caller: Caller
    ) -> float | None:
        """Record one example's part of a call. Gives the pause before its next try, if any."""
        task, own = self._task, Current(job.id.key, job.repeat, metadata=dict(context.metadata))
        outcome = Outcome(error=whole.error, started=whole.started, set_aside=whole.set_aside)
        outcome.seconds = round(whole.seconds / size, 6)
        value = whole.value[number] if type(whole.value) is list else whole.value
        error, has_returned = value if isinstance(value, BaseException) else None, False
        if error is None and whole.error is None:
            try:
                outcome.value = task.stored_form(value, own)
            except Exception as raised:
                error, has_returned = raised, True
        usage = own._settle()[1]
        add_usage(usage, _part_of(whole.spent or {}, number, size))
        outcome.usage = outcome.spent = usage or None
        outcome.files = task.files.settle(job) if task.files else None
        if outcome.value is not None:
            task.breaker.success()
        elif error is not None:
            wait = await self._tries.after(error, has_returned, task, caller, job, outcome)
            if wait is not None:
                return wait
        job.head = await task.record(self._recorder, caller, job, outcome, own)
        job.output, job.scorers = outcome.value, job.scorers if outcome.error is None else ()
        return None
