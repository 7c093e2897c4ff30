"""The task and the scorers: how each is called, and how its value is stored."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any

from evalckpt.calls.context import Current
from evalckpt.limits.reservations import CostEstimator
from evalckpt.records.decoding import reopen
from evalckpt.records.encoding import NOTHING, Packed, pack
from evalckpt.records.schema import ResultEntry
from evalckpt.runner.job.caller import Caller
from evalckpt.runner.job.retry import CircuitBreaker
from evalckpt.runner.job.step_log import StepLog
from evalckpt.runner.plan.planner import Job
from evalckpt.store.checkpointer import PerExampleCheckpointer
from evalckpt.store.examples import clone
from evalckpt.store.rows import member_of
from evalckpt.store.values import Verdict, as_verdict, is_cut_off
from evalckpt.store.write.outcomes import Outcome

_YES_OR_NO = Verdict(False), Verdict(True)


class Callee(ABC):
    """The task, or one scorer."""

    takes_lists = False

    def __init__(
        self,
        function: Callable[..., Any],
        max_errors: int | None,
        steps: StepLog,
        estimator: CostEstimator,
    ) -> None:
        self.name = steps.name  # "" for the task
        self.function = function
        self.steps = steps
        self.estimator = estimator
        self.files = steps.files
        self.breaker = CircuitBreaker(max_errors, is_scorer=bool(self.name))
        self.scope = steps.scope
        # Both are handed to each attempt's `Current`.
        self.open_steps: Callable[[Current], Any] | None = steps.open_steps
        self.note_file: Callable[..., None] | None = self.files.note if self.files else None

    def size_of(self, job: Job) -> int:
        """How many examples one call is for."""
        return 1

    def shrink(self, job: Job, size: int) -> None:  # noqa: B027
        """Make the call for only the first `size` examples."""

    @abstractmethod
    def call(self, caller: Caller, job: Job, output: Packed) -> Awaitable[Any]: ...

    @abstractmethod
    def stored_form(self, returned: Any, context: Current) -> Any: ...


class TaskCallee(Callee):
    inputs: list[str] | None

    def argument(self, job: Job) -> Any:
        """Return a copy of what the task is given, which the task may change."""
        if self.inputs is None:
            return job.copy(job.example)
        return clone({name: member_of(job.example, name) for name in self.inputs})

    def call(self, caller: Caller, job: Job, output: Packed) -> Awaitable[Any]:
        return caller.call_task(job, self.function, self.argument(job))

    def stored_form(self, returned: Any, context: Current) -> Packed:
        return pack(returned if type(returned) is str else context._unwrap(returned), "output")

    async def save(
        self,
        checkpointer: PerExampleCheckpointer,
        caller: Caller,
        job: Job,
        outcome: Outcome,
        context: Current,
    ) -> ResultEntry:
        if context.metadata:
            outcome.metadata = pack(dict(context.metadata), "metadata", True)
            outcome.cut_off = is_cut_off(context.metadata)
        if outcome.step_summary and outcome.step_summary.cut_off:
            outcome.cut_off = True
        output = outcome.value or NOTHING
        if output.blobs or outcome.metadata.blobs:
            await caller.block(checkpointer._recorder.store_blobs, output, outcome.metadata)
        return checkpointer._save_result(job, job.row, outcome)


class ScorerCallee(Callee):
    def call(self, caller: Caller, job: Job, output: Packed) -> Awaitable[Any]:
        # The output is read from its stored form, so a scorer sees the same value after a resume.
        value = output.text or reopen(output)
        return caller.call(job, self.function, job.copy(job.example), value)

    def stored_form(self, returned: Any, context: Current) -> Verdict:
        if type(returned) is bool:
            return _YES_OR_NO[returned]
        verdict = as_verdict(returned)
        context.add_usage(verdict.usage)
        return verdict
