"""Decides how many requests go into the next batch, within the provider's limits and the budget.

A provider does not say how large its queue is. The batches that it has turned away are in the log,
so a later start knows what an earlier one found out, and does not upload the same batch again.
"""

import math
from collections.abc import Iterable
from itertools import islice

from evalckpt.calls.providers import BatchRequest, Provider
from evalckpt.limits.limiter import Limits
from evalckpt.limits.reservations import Reservation, batch_estimator
from evalckpt.records.schema import BatchRecord

# The states of a batch that the provider's queue had no room for.
QUEUE_FULL = "queue full"  # Other batches were in the queue, so the same size may fit later.
TOO_LARGE = "too large"
_SUCCESSES_BEFORE_GROWTH = 3


class BatchSizer:
    """Sizes the batches of one service, from its earlier batches in one run."""

    def __init__(self, provider: Provider, batches: Iterable[BatchRecord]) -> None:
        self._provider = provider
        self._history = sorted(
            (batch for batch in batches if batch.service == provider.service),
            key=lambda batch: batch.time,
        )

    def _was_queue_full_last_time(self) -> bool:
        return bool(self._history) and self._history[-1].state == QUEUE_FULL

    def state_after_refusal(self, batch: BatchRecord, has_open_batch: bool) -> str:
        """Return the state for a batch that did not fit into the provider's queue.

        `QUEUE_FULL` waits once for other batches to end. `TOO_LARGE` halves the next batch.
        """
        earlier = [other for other in self._history if other.name != batch.name]
        has_waited = batch.size > 1 and earlier and earlier[-1].state == QUEUE_FULL
        is_crowded = not has_waited and (has_open_batch or self._provider.is_busy())
        return QUEUE_FULL if is_crowded else TOO_LARGE

    def _queue_limit(self) -> int | None:
        """Return the most requests that the queue seems to take, or None if it has no known limit.

        The limit grows again, because someone else's work may have been filling the queue.
        """
        limit, successes, was_blocked = None, 0, False
        for batch in self._history:
            if batch.state == TOO_LARGE:
                limit, successes, was_blocked = math.ceil(batch.size / 2), 0, batch.size == 1
            elif batch.state == QUEUE_FULL:
                limit = limit or self._provider.most_requests
            elif was_blocked and batch.id:
                limit, was_blocked = None, False
            elif limit and batch.answered and batch.size >= limit:
                successes += 1
                limit *= 2 if successes >= _SUCCESSES_BEFORE_GROWTH else 1
        return limit

    def most_requests(self, unsent: list[BatchRequest], has_open_batch: bool) -> int:
        """Return how many requests the provider would take now.

        Once its queue has been full, only one batch is open at a time.
        """
        provider, limit = self._provider, self._queue_limit()
        if limit and (has_open_batch or (self._was_queue_full_last_time() and provider.is_busy())):
            return 0
        size = total_bytes = 0
        for request in islice(unsent, min(limit or len(unsent), provider.most_requests)):
            total_bytes += provider.size_of(request.payload)
            if size and total_bytes > provider.most_bytes:
                break
            size += 1
        return size

    def reserve(
        self, limits: Limits, run: str, requests: list[BatchRequest], has_open_batch: bool
    ) -> Reservation | None:
        """Reserve for as many of the requests as the budget allows, or return None to wait.

        Until a batch has been answered, each request counts at the most that it may cost. If that
        is unknown or too much, a single request goes first.
        """
        estimator = batch_estimator(self._history, self._provider.service)
        reservation, shared = limits.for_batch(estimator, len(requests)), limits.shared
        budget = None if estimator.finished else shared.budget
        ceilings = [request.ceiling for request in requests] if budget else []
        with shared.lock:
            if budget:
                budget.fit(reservation, ceilings, shared.take_share(run))
                if has_open_batch and (
                    reservation.ceiling is None or reservation.is_limited_by_ceiling
                ):
                    return None  # The open batch will tell what a request really costs.
            if limits.try_reserve(reservation):
                return None
            shared.collecting_runs.add(run)
            return reservation
