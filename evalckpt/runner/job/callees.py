"""The task and the scorers: how each is called, and what becomes of its value."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any

from evalckpt.records.decoding import reopen
from evalckpt.records.encoding import NOTHING, Packed, pack
from evalckpt.records.schema import Head
from evalckpt.runner.job import retry
from evalckpt.runner.job.calls import Caller
from evalckpt.runner.job.context import Current
from evalckpt.runner.job.keeper import Keeper
from evalckpt.runner.plan.planner import Job
from evalckpt.store.examples import clone
from evalckpt.store.rows import member_of
from evalckpt.store.values import Verdict, as_verdict, is_cut_off
from evalckpt.store.write.outcomes import Outcome
from evalckpt.store.write.recorder import Recorder

_YES_OR_NO = Verdict(False), Verdict(True)


class Callee(ABC):
    """The task, or one scorer."""

    def __init__(
        self, name: str, function: Callable[..., Any], max_errors: int | None, keeper: Keeper
    ) -> None:
        self.name = name  # "" for the task
        self.function = function
        self.keeper = keeper
        self.make_shelf: Any = keeper.shelf  # None where there can be no steps
        self.files = keeper.files  # None where a version stands in for them
        self.note_file: Callable[..., None] | None = keeper.files.note if keeper.files else None
        self.breaker = retry.Breaker(max_errors, is_scorer=bool(name))

    def size_of(self, job: Job) -> int:
        """For how many examples a call is made."""
        return 1

    def cut_down(self, job: Job, size: int) -> None:  # noqa: B027
        """Make the call for only so many of them."""

    @abstractmethod
    def call(self, caller: Caller, job: Job, output: Packed) -> Awaitable[Any]: ...

    @abstractmethod
    def stored_form(self, returned: Any, context: Current) -> Any: ...


class TaskCallee(Callee):
    inputs: list[str] | None

    def given(self, job: Job) -> Any:
        if self.inputs is None:
            return job.copy(job.example)
        return clone({name: member_of(job.example, name) for name in self.inputs})

    def call(self, caller: Caller, job: Job, output: Packed) -> Awaitable[Any]:
        return caller.call_task(job, self.function, self.given(job))

    def stored_form(self, returned: Any, context: Current) -> Packed:
        return pack(returned if type(returned) is str else context._unwrap(returned), "output")

    async def record(
        self, recorder: Recorder, caller: Caller, job: Job, outcome: Outcome, context: Current
    ) -> Head:
        if context.metadata:
            outcome.metadata = pack(dict(context.metadata), "metadata", True)
            outcome.cut_off = is_cut_off(context.metadata)
        if outcome.trail and outcome.trail.cut_off:
            outcome.cut_off = True
        output = outcome.value or NOTHING
        if output.blobs or outcome.metadata.blobs:
            await caller.block(recorder.store_blobs, output, outcome.metadata)
        return recorder.record_result(job, job.row, outcome)


class ScorerCallee(Callee):
    def call(self, caller: Caller, job: Job, output: Packed) -> Awaitable[Any]:
        # From its stored form, so that a scorer sees the same output, fresh or restored.
        value = output.text or reopen(output)
        return caller.call(job, self.function, job.copy(job.example), value)

    def stored_form(self, returned: Any, context: Current) -> Verdict:
        if type(returned) is bool:
            return _YES_OR_NO[returned]
        verdict = as_verdict(returned)
        context.add_usage(verdict.usage)
        return verdict
