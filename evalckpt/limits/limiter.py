"""Puts the limits together: every job, attempt, step and batch reserves and settles here."""

import threading
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping

from evalckpt.errors import BadInput
from evalckpt.limits.budget import Budget, BudgetUsedUp, RoomToFinish
from evalckpt.limits.rate import REQUESTS, RateLimit
from evalckpt.limits.reservations import (
    POLL_SECONDS,
    CostEstimator,
    Kind,
    Limit,
    Reservation,
    open_batch_reservation,
)
from evalckpt.limits.stop import Stop
from evalckpt.records.schema import MONEY, BatchRecord, Usage
from evalckpt.store.examples import Shard
from evalckpt.store.values import add_usage
from evalckpt.text import brief, keyword, warn


class Halted(BaseException):
    """A call is not made now: the budget is used up, the run is stopping, or it needs a batch.

    The attempt that it unwinds has no result, even if the user's code catches it.
    """


class WorkerSemaphore(Limit):
    """The workers that the runs of a suite share. A job reserves them until it ends.

    Jobs get workers in the order in which they asked, so an earlier run is never starved.
    """

    def __init__(self) -> None:
        self.size = 1
        self._taken = 0
        self._queue: dict[Reservation, None] = {}

    @property
    def has_queue(self) -> bool:
        return bool(self._queue)

    def try_reserve(self, reservation: Reservation) -> float:
        self._queue.setdefault(reservation)
        free = self.size - self._taken
        for waiting in self._queue:
            free -= waiting.size
            if free < 0:
                return min(0.001 * len(self._queue), 0.05)  # A long queue polls less often.
            if waiting is reservation:
                break
        self.leave_queue(reservation)
        self._taken += reservation.size
        return 0

    def settle(self, reservation: Reservation, cost: Usage) -> None:
        self._taken -= reservation.size

    def leave_queue(self, reservation: Reservation) -> None:
        self._queue.pop(reservation, None)


class _SlowStart(Limit):
    """While the cost of similar calls is unknown, lets n + 1 run at once if n have finished."""

    def __init__(self, names: set[str]) -> None:
        self._names = names  # the kinds of usage that are limited

    def try_reserve(self, reservation: Reservation) -> float:
        estimator = reservation.estimator
        has_cost = not self._names.isdisjoint(estimator.totals)
        if has_cost or (estimator.finished and estimator.has_steps) or not reservation.can_queue:
            return 0
        return POLL_SECONDS if estimator.in_flight > estimator.finished else 0


class SharedLimits:
    """The budget and the rate of one run, or of all the runs of a suite."""

    def __init__(
        self,
        budget: Mapping[str, float] | None = None,
        rate: Mapping[str, float] | None = None,
        shard: Shard | None = None,
        runs: int = 1,
    ) -> None:
        shards = shard[1] if shard else 1
        self.lock = threading.RLock()
        self.budget = Budget(budget, shard) if budget else None
        self.rate = RateLimit({n: most / shards for n, most in rate.items()}) if rate else None
        self.reported: set[str] = set()  # the names of all usage that has been seen
        names = {*(budget or ()), *(name for name in rate or () if name != REQUESTS)}
        limits = (_SlowStart(names) if names else None, self.budget, self.rate)
        self.for_calls: list[Limit] = [limit for limit in limits if limit is not None]
        # By the address of their run. A run with an entry has had its earlier spending counted.
        self._open_batches: dict[str, list[Reservation]] = {}
        self.collecting_runs: set[str] = set()  # the runs that are waiting for an open batch
        self._runs = runs
        self._served_runs: set[str] = set()  # the runs that have taken their share, or have ended

    def take_share(self, run: str) -> float:
        """Return the part of the free budget that a run may hold for a batch's ceiling.

        A ceiling is far above the real cost, so one run could otherwise hold the whole budget.
        """
        self._served_runs.add(run)
        return 1 / (1 + max(self._runs - len(self._served_runs), 0))

    def end_run(self, run: str) -> None:
        self._served_runs.add(run)
        self.collecting_runs.discard(run)

    def add_run(self, run: str, spent: Usage) -> None:
        """Count what a run had spent before this start, unless that is counted already."""
        with self.lock:
            if self.budget and run not in self._open_batches:
                self._open_batches[run] = []
                self.budget.add_spent(spent)
                self.reported.update(spent)

    def reserve_open_batches(
        self, run: str, batches: Collection[BatchRecord], sizes: Mapping[str, int]
    ) -> None:
        """Reserve for a run's open batches, in place of what was reserved for them before.

        `batches` includes the closed ones. `sizes` counts each open batch's requests, by its name.
        """
        if (budget := self.budget) is None:
            return
        reservations = [
            open_batch_reservation(batches, batch, sizes[batch.name])
            for batch in batches
            if batch.name in sizes
        ]
        with self.lock:
            for old in self._open_batches.get(run, ()):
                budget.settle(old, {})
            for new in reservations:
                budget.reserve(new)
            self._open_batches[run] = reservations


class Limits:
    """Decides when the calls of one run may begin, and stops the run at its budget."""

    def __init__(self, shared: SharedLimits, stop: Stop, reported: Iterable[str] = ()) -> None:
        self.shared = shared
        self.stop = stop
        self.has_call_limits = bool(shared.for_calls)
        # The run is over its budget, but it stops only once its paid batches are collected.
        self.delayed_stop: BaseException | None = None
        # Once `until` has decided, a task that still waits to make its first call makes none.
        self.is_decided: Callable[[], bool] = lambda: False
        self._tasks_without_calls: set[int | None] = set()  # the ids of their jobs
        self._budget_stop: BaseException | None = None
        self._estimators: dict[Hashable, CostEstimator] = {}
        self._job_estimator = CostEstimator(Kind.JOB)
        self._job_costs: dict[int, Usage] = {}  # of the jobs in flight, by id
        self._has_paid_calls = self._has_checked_names = False
        self._unpriced = ""  # a model whose recorded requests have had no cost
        self._has_other_money = False  # whether money was reported, other than by such requests
        shared.reported.update(reported)

    # Making reservations

    def estimator(self, key: Hashable, kind: Kind, model: str) -> CostEstimator:
        """The estimator that all steps with this key share."""
        found = self._estimators.get(key)
        return found or self._estimators.setdefault(key, CostEstimator(kind, model))

    def for_call(self, estimator: CostEstimator, job: int | None, size: int = 1) -> Reservation:
        return Reservation(estimator, self.shared.for_calls, size, job)

    def for_rate(self, estimator: CostEstimator) -> Reservation:
        return Reservation(estimator, [self.shared.rate] if self.shared.rate else [])

    def for_batch(self, estimator: CostEstimator, size: int) -> Reservation:
        return Reservation(estimator, [self.shared.budget] if self.shared.budget else [], size)

    def for_job(
        self, job: int, calls_task: bool, workers: WorkerSemaphore | None, size: int
    ) -> Reservation:
        """A job needs `size` workers. If it `calls_task`, it also needs the budget to finish."""
        limits: list[Limit] = []
        if self.shared.budget and calls_task:
            limits.append(RoomToFinish(self.shared.budget))
        if workers:
            limits.append(workers)
        estimator = self._job_estimator if calls_task else CostEstimator(Kind.JOB)
        return Reservation(estimator, limits, size, job)

    # Reserving

    def is_stopping(self, kind: Kind) -> bool:
        """At the budget only the task is stopped, so that paid outputs still get free scores."""
        cause = self.stop.cause
        return cause is not None and (kind is Kind.TASK or cause is not self._budget_stop)

    def reserve(self, reservation: Reservation) -> Iterator[float]:
        """Yield the seconds to sleep until the call may begin. Raise `Halted` if it may not."""
        try:
            while pause := self.try_reserve(reservation):
                yield pause
                if self.is_stopping(reservation.estimator.kind):
                    raise Halted
                if reservation.job in self._tasks_without_calls and self.is_decided():
                    raise Halted
        except BudgetUsedUp as used_up:
            if used_up.has_open_batches:
                self.delayed_stop = used_up.error
            else:
                self.stop_at_budget(used_up.error)
            raise Halted from None
        finally:
            with self.shared.lock:
                for limit in reservation.limits:
                    limit.leave_queue(reservation)

    def try_reserve(self, reservation: Reservation) -> float:
        """Reserve with all the limits and return 0, or with none and return the seconds to wait."""
        limits = reservation.limits
        with self.shared.lock:
            reservation.size = reservation.wanted_size
            for number, limit in enumerate(limits):
                if pause := limit.try_reserve(reservation):
                    for granted in limits[:number]:
                        granted.settle(reservation, {})
                    for not_asked in limits[number + 1 :]:
                        not_asked.leave_queue(reservation)
                    return pause
            reservation.is_held = True
            reservation.estimator.in_flight += 1
            if reservation.estimator is self._job_estimator and reservation.job:
                self._job_costs[reservation.job] = {}
            elif reservation.estimator.kind is Kind.TASK:
                self._tasks_without_calls.add(reservation.job)
            elif not reservation.estimator.has_steps:
                self._tasks_without_calls.discard(reservation.job)
        return 0

    def stop_at_budget(self, cause: BaseException) -> None:
        self._budget_stop = self._budget_stop or cause
        self.stop.request(self._budget_stop)

    # Settling

    def release(self, reservation: Reservation) -> None:
        """Give back the reservation of a call that has not finished, and count no cost for it."""
        if reservation.is_held:
            self.settle(reservation, {}, has_finished=False)

    def settle(self, reservation: Reservation, cost: Usage, has_finished: bool) -> None:
        """Count a call's real cost. Only a call that `has_finished` changes the estimate."""
        estimator = reservation.estimator
        with self.shared.lock:
            estimator.in_flight -= reservation.is_held
            reservation.is_held = False
            if estimator.kind is Kind.TASK:
                self._tasks_without_calls.discard(reservation.job)
            for limit in reservation.limits:
                limit.settle(reservation, cost)
            if has_finished:
                estimator.learn(cost, 1 if estimator.kind is Kind.JOB else reservation.size)
                estimator.requests = reservation.worker_requests or estimator.requests
            if estimator.kind is not Kind.JOB:
                self._note_cost(reservation, cost, has_finished)

    def add_spent(self, cost: Usage) -> None:
        """Count a cost for which nothing is reserved."""
        with self.shared.lock:
            self.shared.reported.update(cost)
            if self.shared.budget:
                self.shared.budget.add_spent(cost)

    def settle_job(self, reservation: Reservation, has_new_output: bool) -> None:
        with self.shared.lock:
            self.settle(reservation, self._job_costs.pop(reservation.job or 0, {}), True)
            if has_new_output and self._has_paid_calls and not self._has_checked_names:
                self._has_checked_names = True
                self._check_names()
            elif has_new_output:
                self._check_prices()

    def _note_cost(self, reservation: Reservation, cost: Usage, has_finished: bool) -> None:
        estimator, budget = reservation.estimator, self.shared.budget
        self.shared.reported.update(cost)
        if reservation.job in self._job_costs:
            add_usage(self._job_costs[reservation.job], cost)
        is_innermost = estimator.kind is not Kind.SCORER and not estimator.has_steps
        self._has_paid_calls |= bool(cost) or (has_finished and is_innermost)
        self._has_other_money |= MONEY in cost and not estimator.is_recorded
        if has_finished and estimator.model and budget and MONEY in budget.caps.keys() - cost:
            if estimator.is_recorded:
                self._unpriced = estimator.model
            elif cost:
                self.stop_at_budget(_unknown_price(estimator.model, is_recorded=False))
            else:
                self.stop_at_budget(_no_usage(estimator.model))

    def _check_prices(self) -> None:
        """Stop if a recorded request had no cost, unless the user's code works out costs itself."""
        if self._unpriced and not self._has_other_money:
            self.stop_at_budget(_unknown_price(self._unpriced, is_recorded=True))

    def _check_names(self) -> None:
        """Notice a limit on a kind of usage that no call reports, such as a misspelled one."""
        budget, rate, reported = self.shared.budget, self.shared.rate, self.shared.reported
        self._check_prices()
        if budget and (names := [name for name in budget.caps if name not in reported]):
            self.stop_at_budget(_never_reported(names[0], reported))
        elif rate and (names := sorted(rate.names - reported - {REQUESTS})):
            warn(f"The rate is on {names[0]!r:.60}, which the first result has not reported.")


def _never_reported(name: str, reported: set[str]) -> BadInput:
    known = ", ".join(map(brief, sorted(reported)))
    advice = (
        "Leave recording on, give Chat a price=, or report it" if name == MONEY else "Report it"
    )
    return BadInput(
        f"The budget is on {name!r:.60}, but the first result came and nothing has "
        f"reported that{f', only {known}' if known else ''}. The result is saved. {advice} "
        "with current().add_usage(), or choose another name."
    )


def _no_usage(model: str) -> BadInput:
    return BadInput(
        f"The budget is on {MONEY!r}, but a reply from {model!r:.80} had no usage, so its cost is "
        "unknown. What had finished is saved. Resume if that was an accident, such as a stream "
        "that broke off. If the server never reports usage, leave out the budget."
    )


def _unknown_price(model: str, is_recorded: bool) -> BadInput:
    advice = f"Give the model's {keyword('price').rstrip('=')}, or"
    if is_recorded:
        advice = f"If its replies are streamed, ask for their usage. Give {keyword('prices')}, or"
    return BadInput(
        f"The budget is on {MONEY!r}, but the cost of a request to {model!r:.80} is unknown. "
        f"What had finished is saved. {advice} install the price table with: "
        "pip install genai-prices"
    )
