"""Requests that belong to no single example. They are counted, but not saved or replayed.

The budget never halts such a request, because the replies before it would be lost. It holds back
the next attempt instead.
"""

from evalckpt.calls.attempt_steps import AttemptSteps
from evalckpt.calls.cache import NO_HISTORY, StepCache
from evalckpt.calls.call import Call, Path
from evalckpt.calls.context import Current
from evalckpt.calls.errors import Advised
from evalckpt.calls.usage import take_usage
from evalckpt.limits.reservations import CostEstimator, Reservation
from evalckpt.records.schema import StepRecord, Usage
from evalckpt.store.values import add_usage


class _UnsavedSteps(AttemptSteps):
    is_saving = False
    _whose: str

    def __init__(self, context: Current) -> None:
        cache = StepCache(StepRecord("", "", "", ""), NO_HISTORY, context._scope.log)
        super().__init__(context, context._scope, cache)

    def reservation(self, estimator: CostEstimator) -> Reservation:
        return self.scope.limits.for_rate(estimator)

    def count_unsaved(self, call: Call) -> None:
        _, spent = take_usage(self.context._charges, (*call.outer, call), True)
        self.scope.log.spend(call.model, spent)
        self.scope.log.note(
            f"Requests {self._whose} belong to no single example. They count towards the cost and "
            "the limits, but are not saved or replayed."
        )
        if call.reservation:
            self.scope.limits.release(call.reservation)
        self.outages.note_success(call)
        self._settle(spent)

    def _settle(self, spent: Usage) -> None:
        raise NotImplementedError


class ListSteps(_UnsavedSteps):
    """The requests of a task that takes a list. Their cost is settled with the whole call's."""

    _whose = "of a task that takes a list"

    def _settle(self, spent: Usage) -> None:
        with self.cache.lock:
            if not self.cache.is_closed:
                self.summary.made += 1
                add_usage(self.summary.unsettled, spent)
                return
        self.scope.limits.add_spent(spent)


class UnownedSteps(_UnsavedSteps):
    """One request on a thread, or in an asyncio task, that has outlived its attempt."""

    _whose = "on a thread or in an asyncio task that outlives its example"

    def __init__(self, ended: Current) -> None:
        super().__init__(Current(ended.key, ended.repeat, _scope=ended._scope))
        self.outages = self.scope.shared_outages

    def outer_path(self) -> Path:
        return ()

    def halt_offline(self, call: Call) -> None:
        """Raise an ordinary error, since `Halted` would end a thread that other examples need."""
        self.scope.not_sent += 1
        error = Advised("The run is offline, so this request was not sent.")
        error.reason = "the run was offline"
        raise error

    def _settle(self, spent: Usage) -> None:
        self.scope.has_unowned_costs = True
        self.scope.limits.add_spent(spent)
