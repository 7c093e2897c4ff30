"""The batch queue: jobs that wait for a provider's batch, and the batches that they wait for.

An attempt that needs an answer from a batch is halted, and its job waits here. When nothing else
can run, the requests are submitted. Their answers are saved as steps, and the job is run again.

Nothing is submitted twice, because a batch and its requests are saved before the provider hears of
them. If a saved batch lacks the provider's id, the batch is looked for at the provider.
"""

import math
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import islice

from msgspec.structs import asdict, replace

from evalckpt.calls.cache import pending_step
from evalckpt.calls.errors import Advised
from evalckpt.calls.providers import (
    Answer,
    BatchRequest,
    BatchStatus,
    NotAccepted,
    Provider,
    Refusal,
)
from evalckpt.errors import RunStopped, StorageError, Unstorable
from evalckpt.limits.budget import BudgetUsedUp
from evalckpt.limits.limiter import Limits
from evalckpt.limits.reservations import CostEstimator, Kind, Reservation, batch_estimator
from evalckpt.records.encoding import Packed, pack
from evalckpt.records.schema import Attempt, BatchRecord, RequestEntry, RequestRecord, StepRecord
from evalckpt.runner.plan.planner import Job
from evalckpt.store.read.costs import batch_of
from evalckpt.store.values import add_usage, describe, is_cut_off
from evalckpt.store.write.outcomes import StepSummary
from evalckpt.store.write.recorder import Recorder
from evalckpt.text import brief, count, encodable

FIRST_POLL_SECONDS = 1.0
LAST_POLL_SECONDS = 60.0
_POLL_GROWTH = 1.5
_MOST_UNUSED_ROUNDS = 3
_MOST_FAILURES = 6  # in a row: of submitting, of polling one batch, or batches with no answer
_SUBMITTING, _NEVER_SUBMITTED = "submitting", "never submitted"


@dataclass(eq=False)
class _WaitingJob:
    job: Job
    # Each request with the name of the scorer that made it, or "" for the task.
    requests: dict[BatchRequest, str] = field(default_factory=dict)


class BatchQueue:
    """Any thread may call `add` and `forget`. The other methods are for the scheduler's thread."""

    def __init__(self, recorder: Recorder, limits: Limits, say: Callable[[str], None]) -> None:
        self.waiting: dict[int, _WaitingJob] = {}  # by the id of the job
        self.has_full_batch = False
        self._recorder, self._batches = recorder, recorder.batches
        self._limits, self._stop = limits, limits.stop
        self._say = say
        self._lock = threading.Lock()
        self._owners: dict[BatchRequest, _WaitingJob] = {}
        self._unsent: dict[Hashable, list[BatchRequest]] = defaultdict(list)  # by provider group
        self._sent: dict[str, dict[str, BatchRequest]] = defaultdict(dict)  # by batch and request
        self._providers: dict[tuple[str, str], Provider] = {}  # by service and fingerprint
        self._size_limits: dict[str, int] = {}  # by service, once a batch was rejected as too large
        self._failures: dict[str, int] = defaultdict(int)
        self._reported: set[str] = set()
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
        """Submit and poll until some jobs can go on. Return none if the run is stopping."""
        pause = FIRST_POLL_SECONDS
        self._poll_all()  # What an earlier start submitted may have ended long ago.
        while not self._ready and self._stop.cause is None:
            if self.submit():
                pause = FIRST_POLL_SECONDS
            until = time.monotonic() + pause
            while self._stop.cause is None and (left := until - time.monotonic()) > 0:
                tick()
                time.sleep(min(left, 0.05))
            pause = min(pause * _POLL_GROWTH, LAST_POLL_SECONDS)
            self._poll_all()
        ready, self._ready = self._ready, []
        return ready

    # Submitting

    def submit(self, only_full: bool = False) -> bool:
        """Submit what can be submitted now, and return whether a provider has taken anything."""
        has_sent = self.has_full_batch = False
        for unsent in list(self._unsent.values()):
            while unsent and self._stop.cause is None:
                provider = unsent[0].provider
                if only_full and len(unsent) < provider.most_requests:
                    break
                if (reservation := self._reserve(provider, unsent)) is None:
                    break
                try:
                    is_taken = self._submit(provider, unsent, reservation.size)
                finally:
                    with self._limits.shared.lock:
                        self._limits.release(reservation)
                        self._reserve_open_batches()
                if not is_taken:
                    break
                has_sent = True
        return has_sent

    def _reserve(self, provider: Provider, unsent: list[BatchRequest]) -> Reservation | None:
        """Reserve for the next batch, whose size the provider and the budget both limit."""
        service, batches = provider.service, self._batches.latest
        estimator = batch_estimator(batches.values(), service)
        needs_estimate = self._limits.shared.budget and not estimator.finished
        is_busy = any(batches[name].service == service for name in list(self._sent))
        if is_busy and (needs_estimate or service in self._size_limits):
            return None
        size = total_bytes = 0
        for request in islice(unsent, self._size_limits.get(service, provider.most_requests)):
            total_bytes += provider.size_of(request.payload)
            if size and total_bytes > provider.most_bytes:
                break
            size += 1
        reservation = self._limits.for_batch(estimator, size)
        try:
            return None if self._limits.try_reserve(reservation) else reservation
        except BudgetUsedUp as used_up:
            if not self._sent:  # Otherwise those batches are collected first.
                self._limits.stop_at_budget(used_up.error)
            return None

    def _reserve_open_batches(self) -> None:
        batches = self._batches
        sizes = {batch.name: batches.own_size(batch) for batch in batches.open()}
        run = self._recorder.storage.address
        self._limits.shared.reserve_open_batches(run, batches.latest.values(), sizes)

    def _submit(self, provider: Provider, unsent: list[BatchRequest], size: int) -> bool:
        name = os.urandom(8).hex()
        requests = {f"{name}-{number}": request for number, request in enumerate(unsent[:size])}
        try:
            prepared = provider.prepare({id_: one.payload for id_, one in requests.items()})
        except Exception as error:
            self._handle_error("submit", "A batch could not be submitted", error)
            return False
        self._recorder.store_blobs(*(Packed(b"", one.step.blobs) for one in requests.values()))
        batch = BatchRecord(0, name, provider.service, size, round(time.time(), 3), _SUBMITTING)
        self._batches.begin(batch, [_request_record(one, id_) for id_, one in requests.items()])
        with self._lock:
            del unsent[:size]
            self._sent[name] = requests
        try:
            batch_id = provider.submit(name, prepared)
        except Exception as error:
            if isinstance(error, NotAccepted):
                self._close(replace(batch, state=_NEVER_SUBMITTED))
            self._handle_error("submit", "A batch could not be submitted", error)
            return False
        self._batches.update(replace(batch, id=batch_id, state="submitted"))
        self._failures.pop("submit", None)
        self._say(f"Submitted {count(size, 'request')} as the batch {brief(batch_id)}.")
        return True

    def _handle_error(self, what: str, text: str, error: Exception, is_poll: bool = False) -> None:
        """Report an error, and stop the run if it is permanent or keeps coming.

        A poll whose error is worth a retry is retried for ever, as a laptop may be offline.
        """
        if isinstance(error, RunStopped | StorageError):
            self._stop.request(error)
            return
        text = f"{text}: {brief(str(describe(error, self._recorder.secrets)), 600)}"
        if not (is_poll and isinstance(error, Advised)):
            self._failures[what] += 1
        is_permanent = isinstance(error, Advised) and not error.retry
        if is_permanent or self._failures[what] >= _MOST_FAILURES:
            advice = "Nothing will be submitted twice. Fix the cause and run again."
            self._stop.request(RunStopped(f"{text}\n{advice}"))
        elif what not in self._reported:
            self._reported.add(what)
            self._say(text)

    # Collecting

    def _poll_all(self) -> None:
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
                self._failures.pop(batch.name, None)
            except Exception as error:
                if awaited or isinstance(error, StorageError):
                    text = f"The batch {brief(batch.id or batch.name)} could not be collected"
                    self._handle_error(batch.name, text, error, is_poll=True)

    def _poll(self, provider: Provider, batch: BatchRecord) -> None:
        if not batch.id:
            first_search = self._first_searches.setdefault(batch.name, time.monotonic())
            age = max(time.time() - batch.time, time.monotonic() - first_search)
            if not (found := provider.find(batch, self._batches.request_ids(batch))):
                if provider.would_list(age):
                    self._close(replace(batch, state=_NEVER_SUBMITTED))
                return
            self._batches.update(batch := replace(batch, id=found, state="submitted"))
        status = provider.poll(batch.id)
        batch = replace(batch, state=brief(status.state, 40), finished=status.finished)
        if status.replies is None:
            self._batches.update(batch)
        else:
            self._collect(provider, batch, status)

    def _collect(self, provider: Provider, batch: BatchRecord, status: BatchStatus) -> None:
        awaited, spent = self._sent.get(batch.name, {}), dict[str, float]()
        refusals: dict[str, Refusal | None] = {}  # by request id, with None for an answer
        for id_, reply in status.replies or ():
            if batch_of(id_) != batch.name:  # To ignore it would be to pay for everything again.
                raise Advised(f"{id_!r:.60} is none of its request ids.", retry=False)
            if id_ not in refusals and (request := self._batches.request(id_)):
                refusals[id_] = self._save_reply(request, reply, provider, batch)
                add_usage(spent, reply.usage)
        self._recorder.sync()  # The answers must be durable before the batch is marked as closed.
        for id_ in refusals.keys() & awaited.keys():
            self._deliver(awaited.pop(id_), refusals[id_])
        unanswered, answered = len(awaited), sum(one is None for one in refusals.values())
        self._close(replace(batch, finished=len(refusals), answered=answered, spent=spent or None))
        is_empty = not (refusals or status.is_too_large)
        self._failures["empty"] = self._failures["empty"] + 1 if is_empty else 0
        self._after_batch(provider.service, batch, status, unanswered)

    def _after_batch(
        self, service: str, batch: BatchRecord, status: BatchStatus, unanswered: int
    ) -> None:
        """Decide whether the requests that got no reply are worth sending again."""
        can_shrink = batch.size > 1 or service not in self._size_limits or self._sent
        if status.is_too_large and can_shrink:
            self._size_limits[service] = math.ceil(batch.size / 2)
        elif unanswered and (status.problem or self._failures["empty"] >= _MOST_FAILURES):
            why = status.problem or f"so did the {_MOST_FAILURES - 1} before it, with no answer"
            self._stop.request(
                RunStopped(
                    f"The batch {brief(batch.id)} ended as {batch.state}: {brief(why, 600)}\n"
                    "What had finished is saved. Fix the cause and run again."
                )
            )
        if unanswered and self._stop.cause is None:
            again = f"{count(unanswered, 'request')} will be sent again"
            self._say(f"The batch {brief(batch.id)} ended as {batch.state}, and {again}.")

    def _save_reply(
        self, request: RequestEntry, reply: Answer | Refusal, provider: Provider, batch: BatchRecord
    ) -> Refusal | None:
        """Save an answer for the example and settings that asked for it, or a refusal's cost."""
        if self._recorder.has_step(request):  # An earlier start died while it was collecting.
            return None
        if isinstance(reply, Answer):
            try:
                self._save_answer(request, reply, provider, batch)
            except Unstorable as error:
                reply = Refusal(error, reply.usage)
        refusal = reply if isinstance(reply, Refusal) else None
        if refusal and refusal.usage:
            attempt = Attempt(request.identity, request.key, request.hash, request.repeat)
            attempt.spent, attempt.keep_steps = refusal.usage, True
            attempt.scorer_name, attempt.model = request.scorer_name, request.model
            self._batches.charge(attempt)
        unreserved = self._limits.for_batch(CostEstimator(Kind.BATCH, provider.model), 1)
        self._limits.settle(unreserved, reply.usage or {}, has_finished=refusal is None)
        return refusal

    def _save_answer(
        self, request: RequestEntry, answer: Answer, provider: Provider, batch: BatchRecord
    ) -> None:
        record = StepRecord(**asdict(self._recorder.rules.read(request.position)), batched=True)
        record.function = provider.step_fingerprint(record.function)
        record.usage = record.spent = answer.usage or None
        record.seconds = round(max(time.time() - batch.time, 0), 3)
        record.served = encodable(str(answer.details.get("model") or "")) if record.model else ""
        record.cut_off = is_cut_off(answer.details)
        value = pack(answer.value, "The batch's output")
        step = pending_step(record, value, pack(answer.details or None, "metadata", lenient=True))
        self._recorder.store_blobs(Packed(b"", step.blobs))
        self._recorder.record_step(record)

    def _close(self, batch: BatchRecord) -> None:
        """Close a batch, and put its unanswered requests back at the front of the queue."""
        self._batches.update(replace(batch, is_closed=True))
        with self._lock:
            unanswered = defaultdict(list)
            for request in self._sent.pop(batch.name, {}).values():
                unanswered[request.provider.group].append(request)
            for group, requests in unanswered.items():
                self._unsent[group][:0] = requests
        self._reserve_open_batches()


def _request_record(request: BatchRequest, request_id: str) -> RequestRecord:
    step = replace(request.step.record, id=request_id)
    return RequestRecord(*(getattr(step, name) for name in RequestRecord.__struct_fields__))
