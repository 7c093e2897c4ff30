"""The interface that every limit has, and the estimator that all limits use.

A call's cost is known only when the call has ended. So a call reserves an estimate before it
begins, and settles its real cost afterwards.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from evalckpt.records.schema import BatchRecord, Usage
from evalckpt.store.values import add_usage

POLL_SECONDS = 0.01  # how soon a call asks again, if its limit cannot tell when there will be room


class Kind(Enum):
    """What a reservation is for."""

    JOB = auto()  # the task and the scorers of one slot, together
    TASK = auto()  # one attempt of the task
    SCORER = auto()  # one attempt of a scorer
    STEP = auto()  # a user's function, called through `step`
    REQUEST = auto()  # one request to a model
    BATCH = auto()  # many requests that go to a provider together


@dataclass(eq=False)
class CostEstimator:
    """Expects a call to cost the mean of what similar calls have cost.

    The cost of a call excludes the steps inside it, which have estimators of their own.
    """

    kind: Kind
    model: str = ""
    may_cost: bool = True  # what to assume until a call has finished
    has_steps: bool = False  # whether these calls have made steps
    is_recorded: bool = False  # whether these are requests that the user's own client makes
    wraps_requests: bool = False  # whether these calls have made such requests
    is_async: bool = False  # whether these calls have returned awaitables
    finished: int = 0
    in_flight: int = 0
    requests: float = 1  # how many requests the last call made
    totals: Usage = field(default_factory=dict)
    _sizes: Counter[str] = field(default_factory=Counter)  # how many examples each total paid for

    def estimate(self, size: float = 1) -> Usage:
        return {name: total * size / self._sizes[name] for name, total in self.totals.items()}

    def learn(self, cost: Usage, size: int = 1) -> None:
        """Add a finished call. Free calls, such as cache hits, do not lower the estimate."""
        self.finished += 1
        paid = {name: amount for name, amount in cost.items() if amount > 0}
        add_usage(self.totals, paid)
        self._sizes.update(dict.fromkeys(paid, size))


def batch_estimator(batches: Iterable[BatchRecord], service: str) -> CostEstimator:
    """An estimator that has learnt from the batches that one service has answered."""
    estimator = CostEstimator(Kind.BATCH)
    for batch in batches:
        if batch.service == service and batch.answered:
            estimator.learn(batch.spent or {}, batch.answered)
    return estimator


@dataclass(eq=False)
class Reservation:
    """One call's claim on its limits, from asking to begin until its cost is settled."""

    estimator: CostEstimator
    limits: Sequence["Limit"]
    wanted_size: int = 1  # examples in a list, requests in a batch, or workers for a job
    job: int | None = None  # the id of the job that the cost belongs to
    is_prepaid: bool = False  # whether the call may only be collecting the answer of a batch
    has_unowned_costs: bool = False  # whether it may have costs that its estimator never learns
    can_queue: bool = True  # False if waiting would block the calls that are ahead in the queue
    size: int = 1  # what was granted. The budget may grant less than `wanted_size`.
    worker_requests: int = 0  # requests that the call made in a worker, where no limit saw them
    is_held: bool = False
    ceiling: Usage | None = None  # the most that a batch may cost, while no mean cost is known
    is_limited_by_ceiling: bool = False  # whether the ceilings made the batch smaller

    def estimate(self) -> Usage:
        return self.estimator.estimate(self.size) if self.ceiling is None else self.ceiling


def open_batch_reservation(
    batches: Iterable[BatchRecord], batch: BatchRecord, size: int
) -> Reservation:
    """What to count for `size` of the requests in a batch that has yet to be collected."""
    reservation = Reservation(batch_estimator(batches, batch.service), [], size=size)
    if batch.ceiling and not reservation.estimator.finished:
        reservation.ceiling = {name: n * size / batch.size for name, n in batch.ceiling.items()}
    return reservation


class Limit(ABC):
    """One reason for a call to wait. `Limits` calls these methods with its lock held."""

    @abstractmethod
    def try_reserve(self, reservation: Reservation) -> float:
        """Reserve and return 0, or return the seconds to wait before asking again."""

    def settle(self, reservation: Reservation, cost: Usage) -> None:  # noqa: B027
        """Give back what was reserved, and count the real cost in its place."""

    def leave_queue(self, reservation: Reservation) -> None:  # noqa: B027
        """Forget the place of a call that has stopped waiting for this limit."""
