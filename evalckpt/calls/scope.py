"""`StepScope`: what the steps of all attempts of the task, or of one scorer, have in common."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import ref

from evalckpt.calls.cache import RunLog
from evalckpt.calls.context import outside_attempt
from evalckpt.calls.outages import Outages
from evalckpt.dependencies.step_fingerprints import StepFingerprint, StepInspector
from evalckpt.limits.limiter import Limits
from evalckpt.records.encoding import digest
from evalckpt.store.write.outcomes import StepSummary

_NOT_INSPECTED = StepFingerprint("", "")


class CallOptions(NamedTuple):
    """The keywords of `evaluate` that bear on single calls."""

    record: bool = True
    offline: bool = False
    prices: Mapping[str, dict[str, float]] = {}


@lru_cache(256)
def salted(salt: str, fingerprint: str) -> str:
    return fingerprint and digest(salt + fingerprint)[:16]


_task_scopes: list["ref[StepScope]"] = []  # of every start in this process, the latest last


class StepScope:
    log: RunLog
    is_run_open: Callable[[], bool] | None = None  # None if the scope belongs to no run

    def __init__(
        self,
        limits: Limits,
        inspector: StepInspector | None,
        options: CallOptions,
        cache_salt: str = "",
    ) -> None:
        self.limits = limits
        self.options = options
        self.shared_outages = Outages()  # of requests that belong to no attempt
        self.has_unowned_costs = False  # whether such a request has been paid for
        self.not_sent = 0  # the requests that were refused on threads which may serve any example
        # The fewest times that an attempt with no outage has sent its commonest request.
        self.usual_samples = 0
        self._inspector = inspector  # None where a `version` stands in for the code
        self._cache_salt = cache_salt  # keeps the steps of different scorers apart

    def with_unowned(
        self, summary: StepSummary | None, not_sent: int, outages: int
    ) -> StepSummary | None:
        """Add to an attempt's summary what has happened meanwhile to requests of no one attempt.

        Any of those may have been for this one. The two counts are from the attempt's beginning.
        """
        if summary is None and self.not_sent != not_sent:
            return StepSummary(is_halted=True, needs_model=self.options.offline)
        if outage := self.shared_outages.describe(outages):
            summary = summary or StepSummary()
            summary.outage = summary.outage or outage
        return summary

    def take_over_threads(self) -> None:
        """Have this scope count the requests on threads that were started in runs now ended."""
        _task_scopes[:] = [*(one for one in _task_scopes if one()), ref(self)]

    def or_successor(self) -> "StepScope | None":
        """Return this scope, or if its run has ended, that of the latest run that is working."""
        for scope in (self, *(one() for one in _task_scopes[::-1])):
            if scope and scope.is_run_open and scope.is_run_open():
                return scope
        return None if self.is_run_open else self

    def fingerprint(self, function: Any, arguments: Any) -> StepFingerprint:
        """Return the fingerprint of a user's function, without the salt."""
        if self._inspector is None:
            return _NOT_INSPECTED
        return outside_attempt(self._inspector.fingerprint, function, arguments)

    def salted(self, fingerprint: str) -> str:
        """Add the cache salt. An empty fingerprint stays empty: its step cannot be inherited."""
        return salted(self._cache_salt, fingerprint)
