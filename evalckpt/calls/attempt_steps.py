"""The steps of one attempt: their ids, their nesting, and what happens when one is halted."""

from collections import Counter
from collections.abc import Sequence
from contextvars import ContextVar
from time import perf_counter
from typing import Any, NoReturn

from evalckpt.calls.cache import NEW_CALL, StepCache
from evalckpt.calls.call import Call, Interval, Path, covered_seconds, saved_calls, saved_ids
from evalckpt.calls.context import IS_BARE_THREAD, STEP_PATH, Current
from evalckpt.calls.errors import AttemptEnded, NotSent, TimedOut, UnusableReply, causes_of
from evalckpt.calls.outages import Outages
from evalckpt.calls.providers import BatchRequest
from evalckpt.calls.scope import StepScope
from evalckpt.calls.usage import ManualReports
from evalckpt.limits.limiter import Halted
from evalckpt.limits.reservations import CostEstimator, Kind, Reservation
from evalckpt.records.encoding import TAG, digest, digest_tree
from evalckpt.records.schema import StepRecord
from evalckpt.store.write.outcomes import StepSummary
from evalckpt.text import encodable

# A thread that gets `NotSent` this often for one request may be retrying for ever, and is halted.
_MOST_NOT_SENT = 10
# The summary of the attempt for which `Halted` has been raised in this thread or asyncio task.
_HALT_SEEN: ContextVar[StepSummary | None] = ContextVar("evalckpt_halt_seen", default=None)


def refuse_call() -> NoReturn:
    """Unwind code whose attempt has ended. If it catches this, its steps must not be saved late."""
    for outer in STEP_PATH.get():
        outer.is_halted = True
    raise AttemptEnded


def _id_prefix(outer_ids: list[str], name: str, arguments: str) -> str:
    if name.isascii():  # the same hash as below, without the general encoder
        return digest_tree([{TAG: "tuple", "v": outer_ids}, name, arguments])
    return digest([tuple(outer_ids), name, arguments])


class AttemptSteps:
    """Keeps track of the saved calls that one attempt makes, on any number of threads."""

    is_saving = True

    def __init__(self, context: Current, scope: StepScope, cache: StepCache) -> None:
        self.context = context
        self.scope = scope
        self.cache = cache
        self.summary = StepSummary(given=cache.template.given)
        self.adapter_state: dict[str, Any] = {}  # for what an adapter keeps from call to call
        self.outages = Outages()
        self.manual_reports = ManualReports()
        self.replayed: list[Interval] = []  # when the replayed steps were first made
        # Each replayed request's model, the replayed call that it came with, and that call's steps.
        self.replayed_requests: list[tuple[str, Call, list[StepRecord]]] = []
        self.calls: list[Call] = []  # in the order in which they began
        self._occurrences: dict[str, int] = {}
        self._free_ids: dict[str, list[str]] = {}  # the ids of failed calls, by their prefix
        self._errors: list[tuple[Call, BaseException]] = []
        self._batched_arguments: set[str] = set()
        self._not_sent: Counter[str] | None = None  # by the hash of the request
        self._is_unwinding = False  # whether `Halted` has reached the user's code

    def outer_path(self) -> Path:
        """Return the steps that the calling code is inside."""
        return STEP_PATH.get()

    def begin(
        self, name: str, arguments: str, function: str, reader: str, is_request: bool, model: str
    ) -> Call:
        """Give a call its id, which is the same in every attempt that makes the same calls."""
        outer = self.outer_path()
        prefix = _id_prefix([outer[-1].id] if outer else [], name, arguments)
        with self.cache.lock:
            if self.cache.is_closed:
                refuse_call()
            if self._free_ids and self._free_ids.get(prefix):
                call_id = self._free_ids[prefix].pop(0)
            else:
                number = self._occurrences[prefix] = self._occurrences.get(prefix, 0) + 1
                call_id = f"{prefix}-{number}"
            name, began = encodable(name), perf_counter()
            call = Call(call_id, name, outer, function, reader, is_request, began, arguments, model)
            self.calls.append(call)
            if outer:
                outer[-1].inside.append(call)
        if outer and is_request:
            call.content = _id_prefix([], name, arguments) + call_id.removeprefix(prefix)
        if reservation := outer[-1].reservation if outer else self.context._reservation:
            reservation.estimator.has_steps = True
        if self._is_unwinding and _HALT_SEEN.get() is self.summary:
            self.halt(call)  # The user's code has caught `Halted`, and is going on without a value.
        return call

    def mark_as_making_requests(self, call: Call) -> None:
        """Tell the limits that the attempt and the outer steps contain a recorded request."""
        for reservation in (self.context._reservation, *(one.reservation for one in call.outer)):
            if reservation:
                reservation.estimator.wraps_requests = True

    def estimator(self, call: Call) -> CostEstimator:
        key = self.cache.template.scorer, len(call.outer), call.model, call.reader or call.name
        return self.scope.limits.estimator(
            key, Kind.REQUEST if call.is_request else Kind.STEP, call.model
        )

    def reservation(self, estimator: CostEstimator) -> Reservation:
        return self.scope.limits.for_call(estimator, id(self.context._job))

    def count_unsaved(self, call: Call) -> None:
        """Count a finished call's cost. A subclass with `is_saving` off does this, not a save."""
        raise NotImplementedError

    def note_error(self, call: Call, error: BaseException) -> None:
        self._errors.append((call, error))
        if call.is_request:
            self.outages.note_failure(call, error)
        if isinstance(error, TimeoutError) or not isinstance(error, Exception | Halted):
            self.count_at_estimate(call)
        self.leave_unsaved(call)

    def leave_unsaved(self, call: Call) -> None:
        if call.reservation:
            self.scope.limits.release(call.reservation)
        if not (call.is_halted or call.is_saved or saved_calls(call.inside)):
            self._free_id(call)

    def count_at_estimate(self, call: Call) -> bool:
        """Count a call that was given up on, since it is probably billed all the same.

        Return whether there is an estimate. Only a run with a budget or a rate keeps any.
        """
        reservation = call.reservation
        with self.cache.lock:
            may_cost = call.is_admitted and not (call.inside or call.is_saved)
            if not (may_cost and reservation and reservation.is_held and call.estimate is None):
                return False
            call.estimate = estimate = reservation.estimate()
        self.scope.limits.settle(reservation, estimate, has_finished=False)
        if estimate:
            self.scope.log.spend(call.model, estimate)
        return bool(estimate)

    def _free_id(self, call: Call) -> None:
        """Pass a failed call's id on to its retry, so that a replay finds the value at once."""
        history, (prefix, _, number) = self.cache.history, call.id.rpartition("-")
        following = f"{prefix}-{int(number) + 1}"
        # A batch's error stays with its id, and a retry may already be saved under the next id.
        if call.id not in history.batch_errors and all(c != following for c, _ in history.saved):
            with self.cache.lock:
                self._free_ids.setdefault(prefix, []).append(call.id)

    # Halting

    def check_may_pay(self, call: Call) -> None:
        """Raise if the attempt has ended or is unwinding from a halt.

        Code that has caught `Halted` lacks a value, so its next call's arguments may be wrong.
        """
        if self.cache.is_closed:
            raise AttemptEnded
        if self._is_unwinding:
            self.summary.has_cut_calls_short = True
            self.halt(call)

    def check_may_save(self, call: Call) -> None:
        """Raise if the user's function may have returned only because it caught an interruption.

        A call that merely ran beside a halted one has been paid for, and is saved.
        """
        stop = self.scope.limits.stop
        if call.is_halted or (stop.interrupted and stop.is_overdue and not call.is_request):
            self.halt(call)

    def mark_halted(self, call: Call) -> None:
        """From now on the attempt has no result, and the steps around `call` are not saved."""
        with self.cache.lock:
            if self.cache.is_closed:
                raise AttemptEnded
            self.summary.is_halted = True
            for one in (*call.outer, call):
                one.is_halted = True

    def begin_unwinding(self, call: Call) -> None:
        self.mark_halted(call)
        self._is_unwinding = True
        _HALT_SEEN.set(self.summary)

    def halt(self, call: Call) -> NoReturn:
        self.begin_unwinding(call)
        if IS_BARE_THREAD.get():
            not_sent = self._not_sent = self._not_sent or Counter()
            not_sent[call.arguments] += 1
            self.scope.not_sent += 1
            if not_sent[call.arguments] <= _MOST_NOT_SENT:
                raise NotSent
        raise Halted

    def halt_offline(self, call: Call) -> None:
        """Have the attempt end without a result, as the call would have to be paid for."""
        self.summary.needs_model = True

    def start_again(self, call: Call) -> None:
        """Discard the conversation with this call's model and halt, if any of it was replayed.

        The next attempt then sends all of those requests again. Other steps are kept.
        """
        replayed = [entry for entry in self.replayed_requests if entry[0] == call.model]
        if not replayed:
            return
        made = [one for one in self.calls[:] if one.is_saved and one.model == call.model]
        self._drop([*made, *(one for _, one, _ in replayed)])
        self.summary.starts_again = True
        self.halt(call)

    def _drop(self, calls: Sequence[Call]) -> None:
        """Let the next attempt replay all steps but these, and those around and inside them."""
        for one in calls:
            self.summary.drops += [step.id for step in (*one.outer, one)]
        for _, one, records in self.replayed_requests:
            self.summary.drops += [step.call for step in records] if one in calls else []
        self.summary.keep_steps = True

    def add_batch_request(self, request: BatchRequest, call: Call) -> None:
        """Have the request submitted when the attempt has ended, unless it only repeats one.

        After a halt, a request that equals an earlier one is assumed to be the user's retry, and
        is dropped. If it was meant as a second sample, the next attempt asks for it again.
        """
        with self.cache.lock:
            if not (self._is_unwinding and call.arguments in self._batched_arguments):
                self._batched_arguments.add(call.arguments)
                self.summary.batch_requests.append(request)
                if not request.step.record.id:
                    self.summary.miss_reasons.append(call.miss_reason or NEW_CALL)

    # The end

    def end(self, error: BaseException | None) -> StepSummary:
        """Take no more steps, and decide which of them the next attempt may replay."""
        with self.cache.lock:
            self.cache.is_closed = True
        summary, calls = self.summary, self.calls
        for call in calls:
            # A stream that was dropped half read has a cost, even if there is no estimate of it.
            is_dropped = call.unread_since is not None
            if call.is_in_flight and not self.count_at_estimate(call) and is_dropped:
                self.scope.log.spend(call.model, {})
        if self.scope.limits.has_call_limits:
            for call in calls:
                if call.reservation:
                    self.scope.limits.release(call.reservation)
        summary.calls = saved_ids([call for call in calls if not call.outer])
        if requests := [call for call in calls if call.is_request]:
            self._count_requests(requests, is_complete=error is None and not summary.is_halted)
        if self.replayed:
            summary.replayed_seconds = round(covered_seconds(self.replayed), 6)
        if summary.batch_requests:
            summary.asked = [call.id for call in calls]
            summary.has_cut_calls_short |= any(not (c.is_saved or c.is_halted) for c in calls)
        if error is not None or summary.is_halted:
            summary.reported = [s.id for c in calls if c.is_reported for s in (*c.outer, c)]
        if error is not None and not summary.starts_again:
            self._choose_steps_to_keep(error)
        return summary

    def _count_requests(self, requests: list[Call], is_complete: bool) -> None:
        scope, outages = self.scope, self.outages
        answered = [call.arguments for call in requests if call.is_saved]
        self.summary.unsaved = len(requests) - len(answered)
        if outages.noted:
            outages.note_lost_samples(Counter(answered), scope.usual_samples)
            self.summary.outage = outages.describe()
        elif is_complete and answered and scope.usual_samples != 1:
            samples = max(Counter(answered).values())
            scope.usual_samples = min(scope.usual_samples or samples, samples)

    def _choose_steps_to_keep(self, error: BaseException) -> None:
        """Keep the steps if the error came from inside one.

        If other code raised, a step's value may be the cause, and a replay would fail for ever.
        """
        if isinstance(error, UnusableReply):
            self._drop(error.calls)
            return
        causes = causes_of(error)
        failed = [call for call, raised in self._errors if id(raised) in causes]
        # For a failed request an SDK raises its own error, which does not have ours as a cause.
        failed += [call for call, _ in self._errors if self._may_have_raised(call)]
        self.summary.keep_steps = bool(failed)
        if isinstance(error, TimedOut):
            was_cancelled = any(not isinstance(raised, Exception) for _, raised in self._errors)
            is_running = any(call.is_in_flight for call in self.calls)
            self.summary.keep_steps |= was_cancelled or is_running
            return
        # For the same reason, drop the replies inside a step whose own code raised.
        for call in failed:
            if not any(inner in failed for inner in call.inside):
                self.summary.drops += [one.id for one in saved_calls(call.inside) if one.is_request]

    def _may_have_raised(self, call: Call) -> bool:
        return call.is_request and (call is self.calls[-1] or self.outages.includes(call))
