"""The budget: a cap on what a whole run or suite spends."""

import math
from collections.abc import Iterable, Mapping

from evalckpt.errors import RunStopped
from evalckpt.limits.reservations import POLL_SECONDS, CostEstimator, Kind, Limit, Reservation
from evalckpt.records.schema import Usage
from evalckpt.store.examples import Shard
from evalckpt.store.read.costs import ShardSpending
from evalckpt.store.values import add_usage
from evalckpt.text import amount, keyword

_ROUNDING = 1e-9  # Ten calls of 0.1 have used up a budget of 1.


class BudgetUsedUp(Exception):
    """The budget has no room for a call, and waiting for the calls in flight would not help."""

    def __init__(self, error: RunStopped, has_open_batches: bool, is_provisional: bool) -> None:
        self.error = error  # what to tell the user
        self.has_open_batches = has_open_batches  # whether paid batches are yet to be collected
        self.is_provisional = is_provisional  # whether only those batches' ceilings fill it


def _shards_part(whole: float, shards: int, spent_by_others: Iterable[float]) -> float:
    """Divide a cap equally, after taking out the shards that have spent more than their part."""
    for spent in sorted(spent_by_others, reverse=True):
        if spent > whole / shards:
            whole, shards = whole - spent, shards - 1
    return max(0, whole / shards)


class Budget(Limit):
    """Caps total usage. Each of n shards gets an nth, so shards need not talk to each other.

    A shard can be over its part, as after a change of the shard count. The others then get less.
    """

    def __init__(self, caps: Mapping[str, float], shard: Shard | None) -> None:
        self._shards = shard[1] if shard else 1
        self._whole_caps = caps
        self.caps = {name: cap / self._shards for name, cap in caps.items()}
        self.remark = ""  # a sentence for the error, about spending that the user may not expect
        self._spent_by_others: list[Usage] = [{} for _ in range(self._shards - 1)]
        self._spent: Usage = {}
        self._reserved: dict[
            Reservation, tuple[Usage, Usage]
        ] = {}  # each amount, and its total below
        # The sums of `_reserved`. Calls settle soon, so they can be waited for. Batches take hours.
        self._for_calls: Usage = {}
        self._for_batches: Usage = {}
        self._for_ceilings: Usage = {}  # for batches that will probably cost far less
        # For the calls around recorded requests, which report more than the requests show.
        self._for_wrappers: Usage = {}
        self._first_attempts: set[Reservation] = set()  # in flight, of tasks with no estimate yet

    def add_spent(self, usage: Usage) -> None:
        add_usage(self._spent, usage)
        if isinstance(usage, ShardSpending):
            for total, spent in zip(self._spent_by_others, usage.of_others, strict=True):
                add_usage(total, spent)
            for name, whole in self._whole_caps.items():
                others = (total.get(name, 0) for total in self._spent_by_others)
                self.caps[name] = _shards_part(whole, self._shards, others)

    def left(self, name: str, reserved: float = 0) -> float:
        """What remains after the open batches and a further `reserved` amount. At least 0."""
        cap = self.caps[name]
        left = cap - self._spent.get(name, 0) - self._for_batches.get(name, 0) - reserved
        left -= self._for_ceilings.get(name, 0)
        return left if left > cap * _ROUNDING else 0

    def _free(self, name: str, estimator: CostEstimator) -> float:
        """What a new call may use. A request does not compete with the calls around it."""
        wrappers = 0 if estimator.is_recorded else self._for_wrappers.get(name, 0)
        return self.left(name, self._for_calls.get(name, 0) + wrappers)

    def try_reserve(self, reservation: Reservation) -> float:
        estimator = reservation.estimator
        # In a suite, one run at a time finds out what its task costs.
        is_first = estimator.kind is Kind.TASK and not estimator.finished
        if is_first and any(other.estimator is not estimator for other in self._first_attempts):
            return POLL_SECONDS
        if reservation.size > 1 and reservation.ceiling is None:
            reservation.size = self._affordable_size(reservation)
        expected = reservation.estimate()
        is_unknown = estimator.may_cost and not estimator.finished and not reservation.is_prepaid
        for name in self.caps:
            will_cost = expected.get(name) or reservation.has_unowned_costs
            # A call of unknown cost may only add a request to a batch, so ceilings do not block it.
            may_be_free = is_unknown and not will_cost and estimator.kind is not Kind.REQUEST
            if may_be_free and self._is_provisional(name):
                continue
            if (will_cost or is_unknown) and not self._free(name, estimator):
                # A step must not wait for the calls in flight, since they may be waiting for it.
                if not self.left(name) or estimator.kind in (Kind.STEP, Kind.REQUEST):
                    raise self._used_up(name)
                return POLL_SECONDS
        self.reserve(reservation)
        return 0

    def _is_provisional(self, name: str) -> bool:
        """Whether nothing is left, but something would be without the ceilings of open batches."""
        return not self.left(name) and bool(self.left(name, -self._for_ceilings.get(name, 0)))

    def fit(self, reservation: Reservation, ceilings: Iterable[Usage], share: float) -> None:
        """Size a batch to the requests that `share` of the free budget is sure to pay for."""
        room = {name: self._free(name, reservation.estimator) * share for name in self.caps}
        size, total = 0, dict.fromkeys(room, 0.0)
        for ceiling in ceilings:
            more = {name: n + ceiling.get(name, math.inf) for name, n in total.items()}
            if any(more[name] > room[name] * (1 + _ROUNDING) for name in room):
                break
            size, total = size + 1, more
        if size:
            reservation.is_limited_by_ceiling = size < reservation.wanted_size
            reservation.wanted_size, reservation.ceiling = size, total

    def _affordable_size(self, reservation: Reservation) -> int:
        """How many examples the budget can pay for, rounded up. It is 1 until a cost is known."""
        if not reservation.estimator.finished:
            return 1
        size = reservation.size
        for name, each in reservation.estimator.estimate().items():
            if name in self.caps:
                free = self._free(name, reservation.estimator)
                size = min(size, math.ceil(free / each * (1 - _ROUNDING)))
        return max(size, 1)

    def _total_for(self, reservation: Reservation) -> Usage:
        if reservation.estimator.kind is Kind.BATCH:
            return self._for_batches if reservation.ceiling is None else self._for_ceilings
        return self._for_wrappers if reservation.estimator.wraps_requests else self._for_calls

    def reserve(self, reservation: Reservation) -> None:
        """Reserve whether or not there is room, as for a batch that is already submitted."""
        self._reserved[reservation] = reservation.estimate(), self._total_for(reservation)
        expected, total = self._reserved[reservation]
        add_usage(total, expected)
        if reservation.estimator.kind is Kind.TASK and not reservation.estimator.finished:
            self._first_attempts.add(reservation)

    def settle(self, reservation: Reservation, cost: Usage) -> None:
        expected, total = self._reserved.pop(reservation, ({}, {}))
        add_usage(total, {name: -n for name, n in expected.items()})
        self._first_attempts.discard(reservation)
        self.add_spent(cost)

    def _used_up(self, name: str) -> BudgetUsedUp:
        whose = "The budget" if self._shards == 1 else "This shard's part of the budget"
        state, first = "is used up", ""
        if is_provisional := self._is_provisional(name):
            state = "is held by open batches, which count at the most that they may cost"
            first = "once they have ended, or "
        error = RunStopped(
            f"{whose}, {amount(self.caps[name], name)}, {state}. {self.remark}What had finished "
            f"is saved. To go on, run again {first}with a higher {keyword('budget').rstrip('=')}."
        )
        for_batches = self._for_batches.get(name, 0) + self._for_ceilings.get(name, 0)
        return BudgetUsedUp(error, for_batches > self.caps[name] * _ROUNDING, is_provisional)


class RoomToFinish(Limit):
    """Holds back a new job while the jobs in flight may need all that is left of the budget."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget

    def try_reserve(self, reservation: Reservation) -> float:
        jobs = reservation.estimator
        if not jobs.in_flight:
            return 0
        if not jobs.finished:
            return POLL_SECONDS
        needed = jobs.estimate(jobs.in_flight)
        has_room = all(self._budget.left(name, needed.get(name, 0)) for name in self._budget.caps)
        return 0 if has_room else POLL_SECONDS
