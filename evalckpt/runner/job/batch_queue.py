"""The batch queue: jobs that wait for a provider's batch, and the batches that they wait for.

An attempt that needs an answer from a batch is halted, and its job waits here. When nothing else
can run, the requests are submitted. Their answers are saved as steps, and the job is run again.

Nothing is submitted twice, because a batch and its requests are saved before the provider hears of
them. If a saved batch lacks the provider's id, the batch is looked for at the provider.
"""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from evalckpt.calls.errors import Advised
from evalckpt.calls.providers import (
    BatchRequest,
    BatchStatus,
    NotAccepted,
    Provider,
    QueueFull,
    Refusal,
)
from evalckpt.errors import RunStopped, StorageError
from evalckpt.limits.budget import BudgetUsedUp
from evalckpt.limits.limiter import Limits
from evalckpt.limits.reservations import Reservation
from evalckpt.records.encoding import Packed
from evalckpt.records.schema import BatchRecord, RequestRecord
from evalckpt.runner.job.batch_errors import MOST_FAILURES, BatchErrors
from evalckpt.runner.job.batch_replies import ReplySaver
from evalckpt.runner.job.batch_sizes import TOO_LARGE, BatchSizer
from evalckpt.runner.plan.planner import Job
from evalckpt.store.read.costs import batch_of
from evalckpt.store.write.outcomes import StepSummary
from evalckpt.store.write.recorder import Recorder
from evalckpt.text import brief, count

FIRST_POLL_SECONDS = 1.0
LAST_POLL_SECONDS = 60.0
UPLOAD_CHECK_SECONDS = 900.0  # how long a provider may take to check an uploaded file
_POLL_GROWTH = 1.5
_MOST_UNUSED_ROUNDS = 3
_SUBMITTING, _NEVER_SUBMITTED = "submitting", "never submitted"
_NOT_SUBMITTED = "A batch could not be submitted"
_REQUEST_CHANGED = (
    "now makes a request that differs from the one in its open batch. If its request differs at "
    "each start, it is paid for each time: put what varies, such as a random choice, in a step()."
)
_FIRST_BATCH_LIMITED = (
    "The first batch has only the requests that the budget covers at their highest cost. The "
    "others follow once the real cost is known. With a lower max_tokens, more would fit."
)


@dataclass(eq=False)
class _WaitingJob:
    job: Job
    # Each request with the name of the scorer that made it, or "" for the task.
    requests: dict[BatchRequest, str] = field(default_factory=dict)


class BatchQueue:
    """Any thread may call `add` and `forget`. The other methods are for the scheduler's thread."""

    def __init__(
        self, recorder: Recorder, limits: Limits, say: Callable[[str], None], may_wait: bool
    ) -> None:
        self.waiting: dict[int, _WaitingJob] = {}  # by the id of the job
        self.has_full_batch = False
        self._recorder, self._batches = recorder, recorder.batches
        self._limits, self._stop = limits, limits.stop
        self._say = say
        self._errors = BatchErrors(recorder, limits.stop, say)
        self._run = recorder.storage.address
        self._may_wait = may_wait
        self._not_before: dict[str, float] = {}  # by service: the earliest time to submit again
        self._blocked: set[str] = set()  # services that take no more until an open batch has ended
        self._lock = threading.Lock()
        self._owners: dict[BatchRequest, _WaitingJob] = {}
        self._unsent: dict[Hashable, list[BatchRequest]] = defaultdict(list)  # by provider group
        self._sent: dict[str, dict[str, BatchRequest]] = defaultdict(dict)  # by batch and request
        self._providers: dict[tuple[str, str], Provider] = {}  # by service and fingerprint
        self._first_searches: dict[str, float] = {}  # when each lost batch was first looked for
        self._ready: list[Job] = []
        self._batches.close_answered()
        self._reserve_open_batches()

    # Jobs

    def add(self, job: Job, name: str, summary: StepSummary) -> BaseException | None:
        """Make a job wait for its requests. Return an error if it would wait for ever."""
        answered = (job.awaited or {}).pop(name, None)
        is_unused = bool(answered and answered.isdisjoint(summary.asked))
        job.unused_rounds = job.unused_rounds + 1 if is_unused else 0
        # A branch of the task that the halt has cut short may just not have got that far.
        if job.unused_rounds > (_MOST_UNUSED_ROUNDS if summary.has_cut_calls_short else 0):
            return Advised(
                "Its request differs each time that it runs, so no batch can ever answer it. Put "
                "what varies, such as the time or a random choice, in a step().",
                retry=False,
            )
        with self._lock:
            waiting = self.waiting.setdefault(id(job), _WaitingJob(job))
            for request in summary.batch_requests:
                provider, record = request.provider, request.step.record
                waiting.requests[request], self._owners[request] = name, waiting
                if record.function:
                    self._providers[provider.service, record.function] = provider
                if record.id:
                    self._sent[batch_of(record.id)][record.id] = request
                    self._limits.shared.collecting_runs.add(self._run)
                else:
                    unsent = self._unsent[provider.group]
                    unsent.append(request)
                    self.has_full_batch |= len(unsent) == provider.most_requests
        return None

    def forget(self, job: Job, name: str) -> None:
        """Drop the batch errors that an attempt has seen, so a retry submits the requests anew."""
        (job.awaited or {}).pop(name, None)
        (job.refusals or {}).pop(name, None)

    def _deliver(self, request: BatchRequest, refusal: Refusal | None) -> None:
        waiting, call = self._owners.pop(request), request.step.record.call
        job, name = waiting.job, waiting.requests.pop(request)
        job.awaited, job.refusals = job.awaited or {}, job.refusals or {}
        job.awaited.setdefault(name, set()).add(call)
        if refusal:
            job.refusals.setdefault(name, {})[call] = refusal.error
        if not waiting.requests:
            self._ready.append(self.waiting.pop(id(job)).job)

    def next_jobs(self, tick: Callable[[], None]) -> list[Job]:
        """Submit and poll until some jobs can go on.

        Return no jobs if the run is stopping, or if only waiting would help and `wait` is off.
        """
        pause = FIRST_POLL_SECONDS
        if not self._may_wait:
            self._warn_of_changed_requests()
        self._poll_all()  # What an earlier start submitted may have ended long ago.
        while not self._ready and self._stop.cause is None:
            if has_sent := self.submit():
                pause = FIRST_POLL_SECONDS
            if self._may_wait or self._errors.will_retry:
                pause = self._sleep(pause, tick)
            elif not has_sent:
                break
            self._poll_all()
        ready, self._ready = self._ready, []
        return ready

    def _warn_of_changed_requests(self) -> None:
        """Warn if an example asks for something other than its request in an open batch.

        `add` notices such a change only within one start, and so never in a run that does not wait.
        """
        unsent = (request.step.record for some in self._unsent.values() for request in some)
        callers = {(step.key, step.repeat, step.scorer_name) for step in unsent}
        for batch in self._batches.open() if callers else ():
            for id_ in set(self._batches.request_ids(batch)).difference(
                self._sent.get(batch.name, ())
            ):
                old = self._batches.request(id_)
                if old and (old.key, old.repeat, old.scorer_name) in callers:
                    self._errors.say_once("changed", f"Key {old.key!r:.60} {_REQUEST_CHANGED}")
                    return

    def _sleep(self, pause: float, tick: Callable[[], None] = lambda: None) -> float:
        """Sleep unless the run stops, and return the next pause."""
        until = time.monotonic() + pause
        while self._stop.cause is None and (left := until - time.monotonic()) > 0:
            tick()
            time.sleep(min(left, 0.05))
        return min(pause * _POLL_GROWTH, LAST_POLL_SECONDS)

    def describe_waiting(self) -> str:
        """Say what a run that does not wait leaves behind."""
        results, batches = len(self.waiting), len(self._sent)
        text = f"Not waiting: {count(results, 'result')} {'is' if results == 1 else 'are'} pending"
        if batches:
            text += f", with {batches:,} {'batch' if batches == 1 else 'batches'} at the provider"
        if unsent := sum(map(len, self._unsent.values())):
            text += f". The provider or the budget has no room yet for {count(unsent, 'request')}"
        return f"{text}."

    # Submitting

    def submit(self, only_full: bool = False) -> bool:
        """Submit what can be submitted now, and return whether a provider was given anything."""
        has_sent = self.has_full_batch = False
        for unsent in list(self._unsent.values()):
            while unsent and self._stop.cause is None:
                provider = unsent[0].provider
                if only_full and len(unsent) < provider.most_requests:
                    break
                if (reservation := self._reserve(provider, unsent)) is None:
                    break
                try:
                    may_go_on = self._submit(provider, unsent, reservation)
                finally:
                    with self._limits.shared.lock:
                        self._limits.release(reservation)
                        self._reserve_open_batches()
                if not may_go_on:
                    break
                has_sent = True
        return has_sent

    def _has_open_batch(self, service: str, except_for: str = "") -> bool:
        latest = self._batches.latest
        return any(
            latest[name].service == service for name in list(self._sent) if name != except_for
        )

    def _reserve(self, provider: Provider, unsent: list[BatchRequest]) -> Reservation | None:
        """Reserve for the next batch, whose size the provider and the budget both limit."""
        service, limits = provider.service, self._limits
        if (left := self._not_before.get(service, 0) - time.monotonic()) > 0:
            self._errors.will_retry |= left <= LAST_POLL_SECONDS
            return None
        sizer = BatchSizer(provider, self._batches.latest.values())
        has_open = self._has_open_batch(service)
        if service in self._blocked or not (size := sizer.most_requests(unsent, has_open)):
            if not has_open:
                self._errors.say_once(
                    "busy", "Other runs' batches are filling the provider's queue."
                )
            return None
        others = limits.shared.collecting_runs - {self._run}
        try:
            return sizer.reserve(limits, self._run, unsent[:size], has_open)
        except BudgetUsedUp as used_up:
            others |= limits.shared.collecting_runs - {self._run}
            will_be_freed = others or not self._may_wait
            # Open batches are collected first, and may cost less than is held for them.
            if not (self._sent or (used_up.is_provisional and will_be_freed)):
                limits.stop_at_budget(used_up.error)
            return None

    def _reserve_open_batches(self, except_for: str = "") -> None:
        batches, shared = self._batches, self._limits.shared
        sizes = {
            one.name: batches.own_size(one) for one in batches.open() if one.name != except_for
        }
        with shared.lock:
            shared.reserve_open_batches(self._run, batches.latest.values(), sizes)
            if not self._sent:
                shared.collecting_runs.discard(self._run)

    def _prepare(self, provider: Provider, requests: dict[str, BatchRequest]) -> Any:
        """Upload the requests, and wait until the provider has checked them or the run stops."""
        prepared = provider.prepare({id_: one.payload for id_, one in requests.items()})
        pause, until, is_ready = FIRST_POLL_SECONDS, time.monotonic() + UPLOAD_CHECK_SECONDS, False
        try:
            while self._stop.cause is None and not (is_ready := provider.is_ready(prepared)):
                if time.monotonic() > until:
                    raise Advised("The provider never finished checking its file.", retry=False)
                pause = self._sleep(pause)
        finally:
            if not is_ready:
                provider.delete_upload(provider.upload_of(prepared))
        return prepared if is_ready else None

    def _submit(
        self, provider: Provider, unsent: list[BatchRequest], reservation: Reservation
    ) -> bool:
        """Submit one batch. Return whether the next may follow without a pause."""
        name, size = os.urandom(8).hex(), reservation.size
        requests = {f"{name}-{number}": request for number, request in enumerate(unsent[:size])}
        try:
            if (prepared := self._prepare(provider, requests)) is None:
                return False
        except Exception as error:
            self._errors.handle("submit", _NOT_SUBMITTED, error)
            return False
        self._recorder.store_blobs(*(Packed(b"", one.step.blobs) for one in requests.values()))
        batch = BatchRecord(0, name, provider.service, size, round(time.time(), 3), _SUBMITTING)
        batch.upload, batch.ceiling = provider.upload_of(prepared), reservation.ceiling
        self._batches.begin(batch, [_request_record(one, id_) for id_, one in requests.items()])
        with self._lock:
            del unsent[:size]
            self._sent[name] = requests
        try:
            batch_id = provider.submit(name, prepared)
        except QueueFull as error:
            return self._close_for_lack_of_room(provider, batch, str(error))
        except NotAccepted as error:
            self._close_as_not_accepted(provider, batch, error)
            return False
        except Exception as error:
            self._errors.handle("submit", _NOT_SUBMITTED, error)
            return False
        self._batches.update(replace(batch, id=batch_id, state="submitted"))
        self._errors.failures.pop("submit", None)
        self._say(f"Submitted {count(size, 'request')} as the batch {brief(batch_id)}.")
        if reservation.ceiling and reservation.is_limited_by_ceiling:
            self._errors.say_once("ceiling", _FIRST_BATCH_LIMITED)
        return True

    def _close_as_not_accepted(
        self, provider: Provider, batch: BatchRecord, error: NotAccepted
    ) -> None:
        self._close(provider, replace(batch, state=_NEVER_SUBMITTED))
        self._not_before[batch.service] = time.monotonic() + (error.after or 0)
        is_last_try = error.retry and self._errors.failures["submit"] == MOST_FAILURES - 1
        if is_last_try and self._has_open_batch(batch.service):  # There may be a cap on batches.
            self._blocked.add(batch.service)
            del self._errors.failures["submit"]
        else:
            self._errors.handle("submit", _NOT_SUBMITTED, error)

    def _close_for_lack_of_room(self, provider: Provider, batch: BatchRecord, why: str) -> bool:
        """Close a batch that did not fit into the queue. Return whether to try a smaller one."""
        sizer = BatchSizer(provider, self._batches.latest.values())
        state = sizer.state_after_refusal(batch, self._has_open_batch(batch.service, batch.name))
        self._close(provider, replace(batch, state=state))
        if state == TOO_LARGE and batch.size == 1:
            text = "The provider's queue has no room even for one request"
            self._errors.handle("queue", text, Advised(why))
            return False
        plan = (
            "smaller batches will be sent one at a time"
            if state == TOO_LARGE
            else "they will be sent after the earlier batches have ended"
        )
        size = count(batch.size, "request")
        self._errors.say_once(state, f"The provider's queue has no room for {size}, so {plan}.")
        return state == TOO_LARGE

    # Collecting

    def _poll_all(self) -> None:
        self._errors.will_retry = False
        for batch in self._batches.open():
            awaited = self._sent.get(batch.name, {}).values()
            first = self._batches.request(f"{batch.name}-0")
            similar = self._providers.get((batch.service, first.function if first else ""))
            provider = next((request.provider for request in awaited), similar)
            # A batch that no job waits for has been paid for too, so it is collected as well.
            is_ours = bool(awaited) or self._batches.own_size(batch) == batch.size
            if provider is None or not is_ours or self._stop.cause is not None:
                continue
            try:
                self._poll(provider, batch)
                self._errors.failures.pop(batch.name, None)
            except Exception as error:
                if awaited or isinstance(error, StorageError):
                    text = f"The batch {brief(batch.id or batch.name)} could not be collected"
                    self._errors.handle(batch.name, text, error, is_poll=True)

    def _poll(self, provider: Provider, batch: BatchRecord) -> None:
        if not batch.id:
            first_search = self._first_searches.setdefault(batch.name, time.monotonic())
            age = max(time.time() - batch.time, time.monotonic() - first_search)
            if not (found := provider.find(batch, self._batches.request_ids(batch))):
                if provider.would_list(age):
                    self._close(provider, replace(batch, state=_NEVER_SUBMITTED))
                else:
                    self._errors.will_retry = True
                return
            self._batches.update(batch := replace(batch, id=found, state="submitted"))
        status = provider.poll(batch)
        batch = replace(batch, state=brief(status.state, 40), finished=status.finished)
        if status.replies is None:
            self._batches.update(batch)
        else:
            self._collect(provider, batch, status)

    def _collect(self, provider: Provider, batch: BatchRecord, status: BatchStatus) -> None:
        awaited = self._sent.get(batch.name, {})
        saver = ReplySaver(self._recorder, self._limits, provider, batch)
        try:
            # This returns once the answers are durable, as they must be before the batch is closed.
            refusals, spent = saver.save_all(status)
            # Another run of a suite must never see both the batch's cost and its reservation.
            with self._limits.shared.lock:
                saver.count_costs()
                self._reserve_open_batches(except_for=batch.name)
        finally:
            saver.count_costs()
        for id_ in refusals.keys() & awaited.keys():
            self._deliver(awaited.pop(id_), refusals[id_])
        unanswered, answered = len(awaited), sum(one is None for one in refusals.values())
        if status.is_too_large and not refusals:
            self._close_for_lack_of_room(provider, batch, status.problem)
            return
        # Other shards may be collecting the same batch, and have not seen what this one has saved.
        is_shared = self._batches.own_size(batch) < batch.size
        batch = replace(batch, finished=len(refusals), answered=answered, spent=spent or None)
        self._close(provider, batch)
        if not is_shared:
            provider.delete_results(status)
        self._errors.failures["empty"] = 0 if refusals else self._errors.failures["empty"] + 1
        self._errors.failures.pop("queue", None)
        self._after_batch(batch, status, unanswered)

    def _after_batch(self, batch: BatchRecord, status: BatchStatus, unanswered: int) -> None:
        """Decide whether the requests that got no reply are worth sending again."""
        if unanswered and (status.problem or self._errors.failures["empty"] >= MOST_FAILURES):
            why = status.problem or f"so did the {MOST_FAILURES - 1} before it, with no answer"
            self._stop.request(
                RunStopped(
                    f"The batch {brief(batch.id)} ended as {batch.state}: {brief(why, 600)}\n"
                    "What had finished is saved. Fix the cause and run again."
                )
            )
        if unanswered and self._stop.cause is None:
            again = f"{count(unanswered, 'request')} will be sent again"
            self._say(f"The batch {brief(batch.id)} ended as {batch.state}, and {again}.")

    def _close(self, provider: Provider, batch: BatchRecord) -> None:
        """Close a batch, and put its unanswered requests back at the front of the queue."""
        self._batches.update(replace(batch, is_closed=True))
        with self._lock:
            unanswered = defaultdict(list)
            for request in self._sent.pop(batch.name, {}).values():
                unanswered[request.provider.group].append(request)
            for group, requests in unanswered.items():
                self._unsent[group][:0] = requests
        self._blocked.discard(batch.service)
        self._reserve_open_batches()
        if batch.upload:
            provider.delete_upload(batch.upload)


def _request_record(request: BatchRequest, request_id: str) -> RequestRecord:
    step = replace(request.step.record, id=request_id)
    return RequestRecord(*(getattr(step, name) for name in RequestRecord.__struct_fields__))
