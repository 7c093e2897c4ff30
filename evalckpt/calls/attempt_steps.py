"""The steps of one attempt: their ids, their nesting, and what happens when one is halted."""

import threading
from collections.abc import Iterator
from contextvars import ContextVar
from functools import lru_cache
from time import perf_counter
from typing import Any, NoReturn

from evalckpt.calls.cache import StepCache
from evalckpt.calls.context import ACTIVE, STEP_PATH, Call, Current, outside_attempt
from evalckpt.calls.errors import AttemptEnded, TimedOut
from evalckpt.calls.providers import BatchRequest
from evalckpt.dependencies.step_fingerprints import StepFingerprint, StepInspector
from evalckpt.limits.limiter import Halted, Limits
from evalckpt.limits.reservations import POLL_SECONDS, CostEstimator, Kind
from evalckpt.records.encoding import TAG, digest, digest_tree
from evalckpt.store.write.outcomes import StepSummary
from evalckpt.text import encodable

# A call that a halted task has left running may be waiting for that task, and then never ends.
_LEFT_RUNNING_SECONDS = 120
_NOT_INSPECTED = StepFingerprint("", "")
_open_steps_lock = threading.Lock()
# The summary of the attempt for which `Halted` has been raised in this thread or asyncio task.
_HALT_SEEN: ContextVar[StepSummary | None] = ContextVar("evalckpt_halt_seen", default=None)


@lru_cache(256)
def _salted(salt: str, fingerprint: str) -> str:
    return digest(salt + fingerprint)[:16]


class StepScope:
    """What the steps of all attempts of the task, or of one scorer, have in common."""

    def __init__(
        self, limits: Limits, inspector: StepInspector | None, cache_salt: str = ""
    ) -> None:
        self.limits = limits
        self._inspector = inspector  # None where a `version` stands in for the code
        self._cache_salt = cache_salt  # keeps the steps of different scorers apart

    def fingerprint(self, function: Any, arguments: Any) -> StepFingerprint:
        """Return the fingerprint of a user's function, without the salt."""
        if self._inspector is None:
            return _NOT_INSPECTED
        return outside_attempt(self._inspector.fingerprint, function, arguments)

    def salted(self, fingerprint: str) -> str:
        """Add the cache salt. An empty fingerprint stays empty: its step cannot be inherited."""
        return fingerprint and _salted(self._cache_salt, fingerprint)


class AttemptSteps:
    """Keeps track of the saved calls that one attempt makes, on any number of threads."""

    def __init__(self, context: Current, scope: StepScope, cache: StepCache) -> None:
        self.context = context
        self.scope = scope
        self.cache = cache
        self.summary = StepSummary(given=cache.template.given)
        self.adapter_state: dict[str, Any] = {}  # for what an adapter keeps from call to call
        self._calls: list[Call] = []
        self._occurrences: dict[str, int] = {}
        self._free_ids: dict[str, list[str]] = {}  # the ids of failed calls, by their prefix
        self._errors: list[tuple[Call, BaseException]] = []
        self._batched_arguments: set[str] = set()
        self._is_unwinding = False  # whether `Halted` has reached the user's code

    def begin(
        self, name: str, arguments: str, function: str, reader: str, is_request: bool
    ) -> Call:
        """Give a call its id, which is the same in every attempt that makes the same calls."""
        outer = STEP_PATH.get()
        outer_ids = [outer[-1].id] if outer else []
        if name.isascii():  # the same hash as below, without the general encoder
            prefix = digest_tree([{TAG: "tuple", "v": outer_ids}, name, arguments])
        else:
            prefix = digest([tuple(outer_ids), name, arguments])
        with self.cache.lock:
            if self.cache.is_closed:
                raise AttemptEnded
            if self._free_ids and self._free_ids.get(prefix):
                call_id = self._free_ids[prefix].pop(0)
            else:
                number = self._occurrences[prefix] = self._occurrences.get(prefix, 0) + 1
                call_id = f"{prefix}-{number}"
            began = perf_counter()
            call = Call(call_id, encodable(name), outer, function, reader, is_request, began)
            self._calls.append(call)
            if outer:
                outer[-1].inside.append(call)
        if reservation := outer[-1].reservation if outer else self.context._reservation:
            reservation.estimator.has_steps = True
        if self._is_unwinding and _HALT_SEEN.get() is self.summary:
            self.halt(call)  # The user's code has caught `Halted`, and is going on without a value.
        return call

    def estimator(self, call: Call, model: str) -> CostEstimator:
        key = self.cache.template.scorer, len(call.outer), model, call.reader or call.name
        return self.scope.limits.estimator(
            key, Kind.REQUEST if call.is_request else Kind.STEP, model
        )

    def note_error(self, call: Call, error: BaseException) -> None:
        self._errors.append((call, error))
        if call.reservation:
            self.scope.limits.release(call.reservation)
        if not (call.inside or call.is_halted or call.is_saved):
            self._free_id(call)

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
        raise Halted

    def wait_for_other_calls(self, call: Call) -> Iterator[float]:
        """Yield pauses until the calls beside a halted one are saved, since they are paid for."""
        # Do not wait for another call of an enclosing step's function. Such a call has paid for
        # nothing yet, and may be waiting for a lock that the halted code holds.
        enclosing = {outer.reader or outer.name for outer in call.outer}
        yield 0  # so that the calls that were started together have begun
        while not self.cache.is_closed and any(
            _is_being_paid_for(other) and (other.reader or other.name) not in enclosing
            for other in self._calls[:]
        ):
            yield POLL_SECONDS

    def wait_for_calls_left_running(self) -> Iterator[float]:
        """Yield pauses until the calls that a halted task has left running are saved."""
        stop, until = self.scope.limits.stop, perf_counter() + _LEFT_RUNNING_SECONDS
        while perf_counter() < until and not (stop.is_overdue or self.cache.is_closed):
            running = filter(_is_being_paid_for, self._calls[:])
            if not any(call.loop is None or call.loop.is_running() for call in running):
                return
            yield POLL_SECONDS

    def add_batch_request(self, request: BatchRequest, arguments: str) -> None:
        """Have the request submitted when the attempt has ended, unless it only repeats one.

        After a halt, a request that equals an earlier one is assumed to be the user's retry, and
        is dropped. If it was meant as a second sample, the next attempt asks for it again.
        """
        with self.cache.lock:
            if not (self._is_unwinding and arguments in self._batched_arguments):
                self._batched_arguments.add(arguments)
                self.summary.batch_requests.append(request)

    # The end

    def end(self, error: BaseException | None) -> StepSummary:
        """Take no more steps, and decide which of them the next attempt may replay."""
        with self.cache.lock:
            self.cache.is_closed = True
        summary, calls = self.summary, self._calls
        if self.scope.limits.has_call_limits:
            for call in calls:
                if call.reservation:
                    self.scope.limits.release(call.reservation)
        summary.calls = saved_ids([call for call in calls if not call.outer])
        if summary.batch_requests:
            summary.asked = [call.id for call in calls]
            summary.has_cut_calls_short |= any(not (c.is_saved or c.is_halted) for c in calls)
        if error is not None:
            self._choose_steps_to_keep(error)
        return summary

    def _choose_steps_to_keep(self, error: BaseException) -> None:
        """Keep the steps if the error came from inside one.

        If other code raised, a step's value may be the cause, and a replay would fail for ever.
        """
        causes = _causes_of(error)
        failed = [call for call, raised in self._errors if id(raised) in causes]
        self.summary.keep_steps = bool(failed)
        if isinstance(error, TimedOut):
            was_cancelled = any(not isinstance(raised, Exception) for _, raised in self._errors)
            is_running = any(call.is_in_flight for call in self._calls)
            self.summary.keep_steps |= was_cancelled or is_running
            return
        # For the same reason, drop the replies inside a step whose own code raised.
        for call in failed:
            if not any(inner in failed for inner in call.inside):
                self.summary.drops += [one.id for one in _saved(call.inside) if one.is_request]


def _is_being_paid_for(call: Call) -> bool:
    """Whether a call is running, and is not waiting for a limit or for the calls inside it."""
    is_admitted = not call.reservation or call.reservation.is_held or call.is_request
    return call.is_in_flight and is_admitted and not (call.inside or call.is_halted)


def _saved(calls: list[Call]) -> list[Call]:
    """Return the saved calls. Replace each unfinished call by the saved calls inside it."""
    return [one for call in calls for one in ([call] if call.is_saved else _saved(call.inside))]


def saved_ids(calls: list[Call]) -> list[str]:
    return [call.id for call in _saved(calls)]


def _causes_of(error: BaseException) -> set[int]:
    """Return the ids of an error, its causes and, for a group, its members, recursively."""
    waiting: list[BaseException | None] = [error]
    seen = set()
    while waiting:
        if (cause := waiting.pop()) is not None and id(cause) not in seen:
            seen.add(id(cause))
            waiting += [cause.__cause__, cause.__context__, *getattr(cause, "exceptions", ())]
    return seen


def active_steps() -> AttemptSteps | None:
    """Return the steps of the caller's attempt, or None where calls are not saved."""
    context = ACTIVE.get(None)
    if context is None or context._open_steps is None:
        return None
    if context._steps is None and not context._has_ended:  # Many attempts make no step.
        opened = outside_attempt(context._open_steps, context)
        with _open_steps_lock:
            context._steps = context._steps or opened
    steps: AttemptSteps = context._steps
    if context._has_ended:
        raise AttemptEnded
    return steps


def stop_saving() -> None:
    """Refuse the active attempt's further steps. Call this before its code is cancelled."""
    if (context := ACTIVE.get(None)) is not None:
        context._has_ended = True
        if steps := context._steps:
            steps.cache.is_closed = True


def end_steps(context: Current, error: BaseException | None) -> StepSummary | None:
    """End an attempt, and return the summary of its steps if it had any."""
    context._has_ended = True
    steps, context._steps = context._steps, None  # This breaks a reference cycle.
    summary: StepSummary | None = steps.end(error) if steps else context._summary
    return summary
