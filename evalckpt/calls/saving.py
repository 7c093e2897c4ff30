"""Saves a call that has finished, and settles its cost."""

import time
from contextlib import suppress
from functools import partial
from typing import Any

from evalckpt.calls.adapter import Adapter
from evalckpt.calls.attempt_steps import AttemptSteps
from evalckpt.calls.cache import NEW_CALL, add_reply, add_request, pending_step
from evalckpt.calls.call import Call, covered_seconds, saved_ids
from evalckpt.calls.context import IS_BARE_THREAD, outside_attempt
from evalckpt.calls.errors import AttemptEnded
from evalckpt.calls.usage import charges_inside, take_usage
from evalckpt.errors import StorageError
from evalckpt.records.encoding import Packed
from evalckpt.records.schema import StepRecord, Usage
from evalckpt.store.values import add_usage
from evalckpt.store.write.inbox import PendingStep


def halt_for_storage(steps: AttemptSteps, call: Call, error: StorageError) -> None:
    """Stop the run, even if the user's code catches the error and returns something."""
    steps.scope.limits.stop.request(error)
    with suppress(AttemptEnded):
        steps.begin_unwinding(call)


def save(
    steps: AttemptSteps, call: Call, adapter: Adapter, returned: Any, was_awaited: bool
) -> tuple[Packed, Packed]:
    """Save what a call has returned, and return its stored value and metadata."""
    value, metadata = adapter.pack(returned)
    if not steps.is_saving:
        steps.count_unsaved(call)
        return value, metadata
    steps.check_may_save(call)
    if call.inside and steps.outages.inside(call):  # Its value may stand in for a missing reply.
        steps.leave_unsaved(call)
        return value, metadata
    step = pending_step(_record(steps, call, adapter, was_awaited), value, metadata)
    if call.is_request:
        add_request(step, adapter.pack_request())
        add_reply(step, adapter.pack_reply())
    if call.read:
        step.read = sorted(call.read)
    try:
        outside_attempt(steps.cache.put, step, partial(_count_saved, steps, call, adapter))
    except AttemptEnded:
        # A function that was cancelled, or lost an inner step, may have returned half a value.
        if call.is_request or not (was_awaited or call.inside):
            outside_attempt(_save_late, steps, call, adapter, step)
        # On a thread or asyncio task that outlives the attempt, another example may need the reply.
        if not (call.is_request and (IS_BARE_THREAD.get() or steps.context._has_returned)):
            raise
    except StorageError as error:
        halt_for_storage(steps, call, error)
        raise
    return value, metadata


def _record(steps: AttemptSteps, call: Call, adapter: Adapter, was_awaited: bool) -> StepRecord:
    record, seconds = steps.cache.new_record(call), time.perf_counter() - call.began
    if call.replayed:
        seconds += covered_seconds(call.replayed)
    record.seconds, record.ended = seconds * 1e6 // 1 / 1e6, time.time() * 1e3 // 1 / 1e3
    record.awaited = was_awaited and not call.is_request  # Only `step` replays by this.
    if call.inside:
        record.inside = saved_ids(call.inside) or None
    if call.reader and steps.summary.files:
        record.files = dict(steps.summary.files)
    record.cut_off, record.served = adapter.is_cut_off, adapter.served
    return record


def _add_usage(steps: AttemptSteps, call: Call, adapter: Adapter, record: StepRecord) -> None:
    """Give the record the usage that arose inside the call."""
    charges, path = steps.context._charges, (*call.outer, call)
    record.usage, spent = take_usage(charges, path, True)
    offered: Usage = {}
    for charge in charges_inside(charges, path):
        add_usage(call.recorded, charge.recorded)
        add_usage(offered, {name: n for name, n in (charge.offered or {}).items() if n})
    call.usage, record.spent, record.offered = record.usage or {}, spent or None, offered or None
    if not adapter.is_recorded:
        record.recorded = call.recorded or None
    if call.model and not record.usage:
        record.spent = {}  # This says that the cost is unknown.


def _count_saved(steps: AttemptSteps, call: Call, adapter: Adapter, record: StepRecord) -> None:
    summary, limits = steps.summary, steps.scope.limits
    if steps.context._charges:
        _add_usage(steps, call, adapter, record)
    call.is_saved = True
    if not record.inside:
        steps.manual_reports.finished.append(call)
        summary.made += 1
        summary.miss_reasons.append(call.miss_reason or NEW_CALL)
    if call.is_request:
        steps.outages.note_success(call)
        summary.cut_off = record.cut_off
    if limits.has_call_limits:
        reservation = call.reservation or steps.reservation(steps.estimator(call))
        is_unknown = adapter.is_recorded and not record.usage
        cost = reservation.estimate() if is_unknown else record.spent or {}
        limits.settle(reservation, cost, has_finished=True)


def _save_late(steps: AttemptSteps, call: Call, adapter: Adapter, step: PendingStep) -> None:
    """Keep a value that came after its attempt had ended, and count it in place of the estimate."""
    record, scope = step.record, steps.scope
    with steps.cache.lock:
        _add_usage(steps, call, adapter, record)
        estimate, call.is_saved = call.estimate, True
    if record.spent and estimate:
        refund = {name: -amount for name, amount in estimate.items()}
        scope.log.spend(call.model, refund)
        scope.limits.add_spent(refund)
    if call.reservation:
        scope.limits.settle(call.reservation, record.spent or {}, has_finished=True)
    if not steps.cache.writer.append_late(step) and record.spent is not None:
        scope.log.spend(call.model, record.spent)
