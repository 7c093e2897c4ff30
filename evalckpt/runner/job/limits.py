"""The budget and the rate, which every call must pass: a try, a step or a request.

What a call will cost is known only afterwards. So calls of one kind are taken to cost what the
earlier ones did, and the first of each kind runs alone. A call's cost is what it reports itself,
without that of the steps inside it.
"""

import math
import threading
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from time import monotonic

from evalckpt.records.schema import Usage
from evalckpt.runner.arguments import Arguments
from evalckpt.runner.job.budget import Budget
from evalckpt.runner.job.calls import Halted
from evalckpt.runner.job.pace import REQUESTS, Pace
from evalckpt.runner.stop import Stop
from evalckpt.store.values import add_usage
from evalckpt.store.write.recorder import Recorder
from evalckpt.text import warn

TASK, SCORER, STEP, REQUEST = "task", "scorer", "step", "request"
_PAUSE = 0.01


@dataclass(eq=False)
class Meter:
    """What the calls of one kind have cost."""

    sort: str = STEP
    model: str = ""
    may_pay: bool = True  # what to assume until one has finished
    has_steps: bool = False
    is_async: bool = False
    finished: int = 0
    in_flight: int = 0
    requests: float = 1  # that the last one made
    totals: Usage = field(default_factory=dict)
    payers: Counter[str] = field(default_factory=Counter)  # how many examples, for each total

    def estimate(self, size: int = 1) -> Usage:
        """Calls that cost nothing, as from a cache, do not lower it."""
        return {name: total * size / self.payers[name] for name, total in self.totals.items()}

    def learn(self, cost: Usage, size: int) -> None:
        self.finished += 1
        paid = {name: n for name, n in cost.items() if n > 0}
        add_usage(self.totals, paid)
        self.payers.update(dict.fromkeys(paid, size))


@dataclass(eq=False)
class Ticket:
    """One call, from when it asks to begin."""

    meter: Meter
    size: int = 1  # how many examples it is for. The budget may lower that.
    job: int | None = None  # for a task's try, the id of its job
    collects: bool = False  # whether its example has requests in batches, which are paid for
    expected: Usage | None = None  # set while it is in flight


class Purse:
    """The part of the limits that the runs of a suite share."""

    def __init__(self, budget: Budget | None, rate: Mapping[str, float]) -> None:
        self.budget = budget
        self.pace = Pace(rate)
        self.lock = threading.RLock()
        self.submitting = threading.Lock()  # held from judging a batch's size to promising its cost
        self.ahead: Usage = defaultdict(int)  # what the calls in flight are expected to cost
        self.first_try: Ticket | None = None  # of some run, whose cost nothing can be guessed from


class Limits:
    def __init__(self, purse: Purse, recorder: Recorder, stop: Stop) -> None:
        self.budget = budget = purse.budget
        self.submitting = purse.submitting
        self.cause: BaseException | None = None  # the stop that the budget has asked for
        self.put_off: BaseException | None = None  # one that waits for batches which are paid for
        self._purse, self._pace, self._lock, self._ahead = (
            purse,
            purse.pace,
            purse.lock,
            purse.ahead,
        )
        self._stop = stop
        self._run = recorder.storage.address
        self._names = {
            *(budget.caps if budget else ()),
            *(self._pace.per_minute.keys() - {REQUESTS}),
        }
        self._meters: dict[Hashable, Meter] = {}
        self._spent: Usage = {}  # by this run, since this start
        self._jobs: set[int] = set()  # in flight
        self._jobs_done = 0
        self._last_try = Ticket(Meter()), 0.0  # with steps, and when it began
        self._reported: set[str] = set()
        self._has_called = self._has_checked = False
        with self._lock:
            if budget:
                budget.admit(self._run, recorder.spent_by_shard(), {})
                budget.add(dict.fromkeys(recorder.spending.total(), 0))  # Other shards' names.

    def promise(self, usage: Usage) -> None:
        with self._lock:
            if self.budget:
                self.budget.promise(self._run, usage)

    def meter(self, kind: Hashable, like: Meter) -> Meter:
        return self._meters.setdefault(kind, like)

    def is_stopping(self, ticket: Ticket | None) -> bool:
        """When only the budget is used up, outputs that it has paid for still get free scores."""
        cause = self._stop.cause
        is_exempt = ticket is not None and ticket.meter.sort != TASK and cause is self.cause
        return cause is not None and not is_exempt

    def waits(self, ticket: Ticket, can_queue: bool = True) -> Iterator[float]:
        """The pauses to make before the call. Raises `Halted` if it is not to be made."""
        try:
            while pause := self._ask(ticket, can_queue):
                yield pause
                if self.is_stopping(ticket):
                    raise Halted
        finally:
            with self._lock:
                self._pace.leave(ticket)

    def _ask(self, ticket: Ticket, can_queue: bool) -> float:
        with self._lock:
            meter = ticket.meter
            size = int(min(ticket.size, self._room(meter))) if ticket.size > 1 else 1
            expected = meter.estimate(size)
            if (can_queue and self._is_learning(meter)) or not self._fits(ticket, expected):
                self._pace.leave(ticket)
                return _PAUSE
            expected[REQUESTS] = meter.requests * self._is_request(meter)
            if not expected[REQUESTS] and (pause := self._hold_back(ticket)):
                self._pace.leave(ticket)
                return pause
            if pause := self._pace.take(ticket if can_queue else None, expected):
                return pause
            ticket.size, ticket.expected, meter.in_flight = size, expected, meter.in_flight + 1
            add_usage(self._ahead, expected)
            self._jobs.update([ticket.job] if ticket.job else ())
            if meter.sort == TASK and not meter.finished:
                self._purse.first_try = ticket
            return 0

    def _hold_back(self, ticket: Ticket) -> float:
        """A try waits here while steps queue for the rate, since inside it the timeout would run.

        The try before it is given a moment to reach the queue.
        """
        meter, (last, began) = ticket.meter, self._last_try
        if not (self._pace.per_minute and meter.has_steps and meter.sort in (TASK, SCORER)):
            return 0
        moment = min(_PAUSE, self._pace.gap / 2)
        if self._pace.has_queue or (last.expected is not None and monotonic() - began < moment):
            return max(moment, 0.001)
        self._last_try = ticket, monotonic()
        return 0

    def _is_learning(self, meter: Meter) -> bool:
        """While no cost has shown, only one more may run than have finished."""
        is_known = not self._names.isdisjoint(meter.totals) or (meter.finished and meter.has_steps)
        return bool(self._names) and not is_known and meter.in_flight > meter.finished

    def _is_request(self, meter: Meter) -> bool:
        """Where calls report usage, those that report none, such as a tool's, are no requests."""
        if meter.totals or meter.sort == REQUEST:
            return True
        is_tool = meter.sort == STEP and meter.finished and self._reported
        return not (meter.has_steps or meter.sort == SCORER or is_tool)

    def _fits(self, ticket: Ticket, expected: Usage) -> bool:
        """A try waits to see what those in flight cost. A step cannot, as they may wait for it."""
        meter, budget = ticket.meter, self.budget
        if budget is None:
            return True
        is_unknown = meter.may_pay and not meter.finished and not ticket.collects
        first = self._purse.first_try
        is_first_elsewhere = first and first.meter is not meter and first.expected is not None
        if meter.sort == TASK and not meter.finished and is_first_elsewhere:
            return False
        for name in budget.caps:
            if expected.get(name) or is_unknown:
                is_short = not budget.left(name, self._ahead[name])
                if not budget.left(name) or (is_short and meter.sort in (STEP, REQUEST)):
                    if budget.promised.get(name):
                        self.put_off = budget.used_up(name)
                    else:
                        self.stop_for(budget.used_up(name))
                    raise Halted
                if is_short:
                    return False
            # Jobs that have begun should have enough left to finish.
            if ticket.job and self._jobs and ticket.job not in self._jobs:
                each = self._spent.get(name, 0) / self._jobs_done if self._jobs_done else math.inf
                if not budget.left(name, each * len(self._jobs)):
                    return False
        return True

    def stop_for(self, cause: BaseException) -> None:
        self.cause = self.cause or cause
        self._stop.request(self.cause)

    def _room(self, meter: Meter) -> float:
        """For how many examples a call may be. The first is for one, to show the cost."""
        if self.budget is None:
            return math.inf
        return max(1, self.budget.room(meter.estimate(), self._ahead)) if meter.finished else 1

    def finish(self, ticket: Ticket, cost: Usage, has_worked: bool, requests: int = 0) -> None:
        """`requests` counts those that it made out of sight, in a worker."""
        with self._lock:
            expected, meter, ticket.expected = ticket.expected, ticket.meter, None
            if expected is None:
                return
            meter.in_flight -= 1
            add_usage(self._ahead, {name: -n for name, n in expected.items()})
            actual = cost | {REQUESTS: requests or expected[REQUESTS]}
            self._pace.correct(
                {n: actual.get(n, 0) - expected.get(n, 0) for n in actual | expected}
            )
            if has_worked:
                meter.learn(cost, ticket.size)
                meter.requests = requests or meter.requests
                self._has_called |= meter.sort != SCORER and not meter.has_steps
            self.count(cost, meter.model if has_worked else "")

    def count(self, cost: Usage, model: str = "") -> None:
        with self._lock:
            self._reported.update(cost)
            self._has_called |= bool(cost)
            if self.budget:
                self.budget.add(cost)
                add_usage(self._spent, cost)
                if problem := self.budget.unpriced(model, cost):
                    self.stop_for(problem)

    def end_job(self, job: int, has_new_output: bool) -> None:
        with self._lock:
            if has_new_output and self._has_called and not self._has_checked:
                self._has_checked = True
                self._check_names()
            self._jobs_done += job in self._jobs
            self._jobs.discard(job)

    def _check_names(self) -> None:
        if self.budget and (problem := self.budget.unreported()):
            self.stop_for(problem)
        elif names := sorted(self._pace.per_minute.keys() - self._reported - {REQUESTS}):
            warn(f"The rate is on {names[0]!r:.60}, which the first result has not reported.")


def purse_for(arguments: Arguments) -> Purse | None:
    """Each of n shards has an nth of the rate, as of the budget."""
    if not (arguments.budget or arguments.rate):
        return None
    shards = arguments.shard[1] if arguments.shard else 1
    rate = {name: most / shards for name, most in (arguments.rate or {}).items()}
    return Purse(Budget(arguments.budget, arguments.shard) if arguments.budget else None, rate)
