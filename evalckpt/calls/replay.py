"""Counts a saved step as part of the attempt that replays it."""

from evalckpt.calls.adapter import Adapter
from evalckpt.calls.attempt_steps import AttemptSteps
from evalckpt.calls.cache import SavedStep, add_request
from evalckpt.calls.call import Call
from evalckpt.calls.context import outside_attempt
from evalckpt.calls.usage import Charge
from evalckpt.records.schema import NULL
from evalckpt.store.write.copying import inherited_step
from evalckpt.store.write.inbox import PendingStep


def replay(steps: AttemptSteps, call: Call, adapter: Adapter, saved: SavedStep) -> None:
    record = saved.records[0]
    if saved.inherited_from:
        _save_copies(steps, adapter, saved)
    for outer in call.outer:
        outer.read.update(saved.read)
    call.usage, call.was_reported = record.usage or {}, saved.was_reported
    call.recorded = call.usage if record.reply != NULL else record.recorded or {}
    charge = Charge((*call.outer, call), dict(call.usage), {}, recorded=dict(call.recorded))
    charge.offered = dict(record.offered or {})
    steps.context._charges.append(charge)
    with steps.cache.lock:
        call.is_saved = True
        steps.manual_reports.finished.append(call)
        _count(steps, call, saved)
        _count_time(steps, call, saved)


def _save_copies(steps: AttemptSteps, adapter: Adapter, saved: SavedStep) -> None:
    """Save an inherited step again, so that each revision can be read and merged by itself."""
    copies = [
        PendingStep(
            inherited_step(record, steps.cache.template), inherited_from=saved.inherited_from
        )
        for record in saved.records
    ]
    copies[-1].blobs = dict(saved.blobs)  # The blobs may come from another run.
    for copy in copies:
        copy.record.reported = saved.was_reported
    add_request(copies[0], adapter.pack_request())  # Its stored messages may cite other steps.
    for copy in reversed(copies):  # In the log, inner steps come before their outer step.
        outside_attempt(steps.cache.put, copy)


def _count(steps: AttemptSteps, call: Call, saved: SavedStep) -> None:
    summary = steps.summary
    innermost = [record for record in saved.records if not record.inside]
    # The answer of a batch reaches its attempt as a replay, but it is a call that was paid for.
    collected = 0 if saved.inherited_from else sum(record.batched for record in innermost)
    summary.replayed += len(innermost) - collected
    summary.made += collected
    summary.collected += collected
    summary.retried |= saved.records[0].retried
    summary.files |= saved.records[0].files or {}
    for record in saved.records:
        if record.model:
            summary.cut_off = record.cut_off
            steps.replayed_requests.append((record.model, call, saved.records))


def _count_time(steps: AttemptSteps, call: Call, saved: SavedStep) -> None:
    """Let the attempt and the steps around the call show the time that the call first took."""
    record = saved.records[0]
    if record.seconds and (record.ended or not record.batched):
        # A step of an earlier format has no `ended`, and is taken to have run by itself.
        ended = record.ended or min([0, *(began for began, _ in steps.replayed)])
        interval = ended - record.seconds, ended
        steps.replayed.append(interval)
        for outer in call.outer:
            outer.replayed = [*(outer.replayed or ()), interval]
