"""Parked jobs, and the providers' batches that they wait for.

A try that needs a batch's answer is given up, and its job is parked here. When nothing else can
run, the requests are submitted. Answers are saved as steps, and the job is then run again.

Nothing is submitted twice, since a batch and its requests are on record before the provider hears
of them. A batch that is on record without an id is looked for, and never simply sent again.
"""

import math
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import islice

from msgspec.structs import replace

from evalckpt.errors import RunStopped, StorageError
from evalckpt.records.encoding import Packed
from evalckpt.records.schema import BatchRecord
from evalckpt.runner.job import retry
from evalckpt.runner.job.answers import save_answer
from evalckpt.runner.job.limits import Limits
from evalckpt.runner.job.providers import NotAccepted, Poll, Provider, Refusal, Wanted
from evalckpt.runner.plan.planner import Job
from evalckpt.runner.stop import Stop
from evalckpt.store.read.batches import batch_of, cost_of_a_request, expected_cost
from evalckpt.store.values import add_usage, describe
from evalckpt.store.write.outcomes import Trail
from evalckpt.store.write.recorder import Recorder
from evalckpt.text import brief, count

FIRST_POLL_SECONDS = 1.0
LAST_POLL_SECONDS = 60.0
_SLOWING = 1.5
_MOST_FAILURES = 6  # in a row: of submitting, of a poll that cannot pass, of batches with no answer
UNSURE, NEVER = "submitting", "never submitted"


@dataclass(eq=False)
class Parked:
    job: Job
    wanted: dict[Wanted, str] = field(default_factory=dict)  # each with its scorer's name, or ""


class Desk:
    """`park` and `forget` are for any thread. The rest is for the scheduler's."""

    def __init__(
        self, recorder: Recorder, limits: Limits | None, stop: Stop, say: Callable[[str], None]
    ) -> None:
        self.parked: dict[int, Parked] = {}  # by the id of the job
        self.has_full_batch = False
        self._recorder, self._batches = recorder, recorder.batches
        self._limits = limits
        self._stop = stop
        self._say = say
        self._lock = threading.Lock()
        self._owners: dict[Wanted, Parked] = {}
        self._unsent: dict[Hashable, list[Wanted]] = defaultdict(list)  # by their providers' group
        self._sent: dict[str, dict[str, Wanted]] = defaultdict(dict)  # by batch, then by ticket
        self._providers: dict[tuple[str, str], Provider] = {}  # by service and fingerprint
        self._most: dict[str, int] = {}  # by service, once a batch was too large for the queue
        self._failures: dict[str, int] = defaultdict(int)
        self._said: set[str] = set()
        self._first_looks: dict[str, float] = {}
        self._woken: list[Job] = []
        self._batches.close_answered()
        self._promise()

    # Jobs

    def park(self, job: Job, name: str, trail: Trail) -> BaseException | None:
        """Gives an error for a job that has not asked again for what it waited for."""
        if (awaited := (job.awaited or {}).pop(name, None)) and awaited.isdisjoint(trail.asked):
            return retry.Advised(
                "Its request differs each time that it runs, so no batch can ever answer it. Put "
                "what varies, such as the time or a random choice, in a step().",
                retry=False,
            )
        with self._lock:
            parked = self.parked.setdefault(id(job), Parked(job))
            for wanted in trail.parked:
                provider, ticket = wanted.provider, wanted.record.id
                parked.wanted[wanted], self._owners[wanted] = name, parked
                if wanted.record.function:
                    self._providers[provider.service, wanted.record.function] = provider
                if ticket:
                    self._sent[batch_of(ticket)][ticket] = wanted
                else:
                    self._unsent[provider.group].append(wanted)
                    self.has_full_batch |= (
                        len(self._unsent[provider.group]) == provider.most_requests
                    )
        return None

    def forget(self, job: Job, name: str) -> None:
        """A try has run to its end, so the next one asks afresh for what failed."""
        (job.awaited or {}).pop(name, None)
        (job.refusals or {}).pop(name, None)

    def _resolve(self, wanted: Wanted, refusal: Refusal | None) -> None:
        parked = self._owners.pop(wanted)
        job, name = parked.job, parked.wanted.pop(wanted)
        job.awaited, job.refusals = job.awaited or {}, job.refusals or {}
        job.awaited.setdefault(name, set()).add(wanted.record.call)
        if refusal:
            job.refusals.setdefault(name, {})[wanted.record.call] = refusal.error
        if not parked.wanted:
            self._woken.append(self.parked.pop(id(job)).job)

    def next_jobs(self, tick: Callable[[], None]) -> list[Job]:
        """Submit and poll until some jobs can go on. Gives none if the run is stopping."""
        pause = FIRST_POLL_SECONDS
        self._poll_all()  # What an earlier start submitted may have ended long ago.
        while not self._woken and self._stop.cause is None:
            if self.submit():
                pause = FIRST_POLL_SECONDS
            until = time.monotonic() + pause
            while self._stop.cause is None and (left := until - time.monotonic()) > 0:
                tick()
                time.sleep(min(left, 0.05))
            pause = min(pause * _SLOWING, LAST_POLL_SECONDS)
            self._poll_all()
        woken, self._woken = self._woken, []
        return woken

    # Submitting

    def _promise(self) -> None:
        if self._limits:
            self._limits.promise(
                expected_cost(self._batches.latest.values(), self._batches.own_size)
            )

    def _room(self, provider: Provider) -> float:
        """For how many more requests. Under a budget, the first goes alone to show the cost."""
        is_busy = any(self._batches.latest[name].service == provider.service for name in self._sent)
        room: float = provider.most_requests
        if provider.service in self._most:
            room = 0 if is_busy else self._most[provider.service]
        if (limits := self._limits) and (budget := limits.budget):
            each = cost_of_a_request(self._batches.latest.values(), provider.service)
            is_left = all(map(budget.left, budget.caps))
            affordable = (is_left and not is_busy) if each is None else budget.room(each, {})
            if not (affordable or self._sent):
                limits.stop_for(budget.used_up())
            room = min(room, affordable)
        return room

    def submit(self, only_full: bool = False) -> bool:
        """Returns whether the provider took any."""
        with self._limits.submitting if self._limits else nullcontext():
            return self._submit_all(only_full)

    def _submit_all(self, only_full: bool) -> bool:
        has_sent = self.has_full_batch = False
        for unsent in list(self._unsent.values()):
            while unsent and self._stop.cause is None:
                provider = unsent[0].provider
                if only_full and len(unsent) < provider.most_requests:
                    break
                some, size = list[Wanted](), 0
                for wanted in islice(unsent, int(min(self._room(provider), len(unsent)))):
                    size += provider.size_of(wanted.payload)
                    if some and size > provider.most_bytes:
                        break
                    some.append(wanted)
                if not (some and self._submit(provider, some, unsent)):
                    break
                has_sent = True
        return has_sent

    def _submit(self, provider: Provider, some: list[Wanted], unsent: list[Wanted]) -> bool:
        name = os.urandom(8).hex()
        tickets = {f"{name}-{number}": wanted for number, wanted in enumerate(some)}
        try:
            prepared = provider.prepare({ticket: w.payload for ticket, w in tickets.items()})
        except Exception as error:
            self._trouble("submit", "A batch could not be submitted", error)
            return False
        self._recorder.store_blobs(*(Packed(b"", wanted.blobs) for wanted in some))
        batch = BatchRecord(0, name, provider.service, len(some), round(time.time(), 3), UNSURE)
        self._batches.begin(batch, [replace(w.record, id=t) for t, w in tickets.items()])
        with self._lock:
            del unsent[: len(some)]
            self._sent[name] = tickets
        self._promise()
        try:
            batch_id = provider.submit(name, prepared)
        except Exception as error:
            if isinstance(error, NotAccepted):
                self._close(replace(batch, state=NEVER))
            self._trouble("submit", "A batch could not be submitted", error)
            return False
        self._batches.update(replace(batch, id=batch_id, state="submitted"))
        self._failures.pop("submit", None)
        self._say(f"Submitted {count(len(some), 'request')} as the batch {brief(batch_id)}.")
        return True

    def _trouble(self, what: str, text: str, error: Exception, may_last: bool = False) -> None:
        """With `may_last`, a failure that may pass is borne for ever, as on a laptop offline."""
        if isinstance(error, RunStopped | StorageError):
            self._stop.request(error)
            return
        text = f"{text}: {brief(str(describe(error, self._recorder.secrets)), 600)}"
        is_advised = isinstance(error, retry.Advised)
        may_pass = not isinstance(error, retry.Advised) or error.retry
        self._failures[what] += not (may_last and is_advised)
        if not may_pass or self._failures[what] >= _MOST_FAILURES:
            advice = "Nothing will be submitted twice. Mend the cause and run again."
            self._stop.request(RunStopped(f"{text}\n{advice}"))
        elif what not in self._said:
            self._said.add(what)
            self._say(text)

    # Collecting

    def _poll_all(self) -> None:
        for batch in self._batches.open():
            waiting = self._sent.get(batch.name, {}).values()
            first = self._batches.request(f"{batch.name}-0")
            like = self._providers.get((batch.service, first.function if first else ""))
            provider = next((wanted.provider for wanted in waiting), like)
            # One that no job waits for is paid for too, but is not worth stopping the run for.
            is_orphan = not waiting and self._batches.own_size(batch) == batch.size
            if provider is None or not (waiting or is_orphan) or self._stop.cause is not None:
                continue
            try:
                self._poll(provider, batch)
                self._failures.pop(batch.name, None)
            except Exception as error:
                if waiting or isinstance(error, StorageError):
                    text = f"The batch {brief(batch.id or batch.name)} could not be collected"
                    self._trouble(batch.name, text, error, may_last=True)

    def _poll(self, provider: Provider, batch: BatchRecord) -> None:
        if not batch.id:
            first_look = self._first_looks.setdefault(batch.name, time.monotonic())
            age = max(time.time() - batch.time, time.monotonic() - first_look)
            if not (found := provider.find(batch, self._batches.tickets(batch))):
                if provider.is_settled(age):
                    self._close(replace(batch, state=NEVER))
                return
            self._batches.update(batch := replace(batch, id=found, state="submitted"))
        poll = provider.poll(batch.id)
        batch = replace(batch, state=brief(poll.state, 40), finished=poll.finished)
        if poll.replies is None:
            self._batches.update(batch)
        else:
            self._collect(provider, batch, poll)

    def _collect(self, provider: Provider, batch: BatchRecord, poll: Poll) -> None:
        waiting, spent = self._sent.get(batch.name, {}), dict[str, float]()
        replies: dict[str, Refusal | None] = {}
        answered = 0
        for ticket, reply in poll.replies or ():
            if batch_of(ticket) != batch.name:  # Taking it for no answer would pay for all again.
                raise retry.Advised(f"{ticket!r:.60} is none of its tickets.", retry=False)
            if ticket in replies or not (request := self._batches.request(ticket)):
                continue
            saved = save_answer(self._recorder, request, reply, provider, batch)
            replies[ticket] = saved.refusal
            answered += saved.refusal is None
            add_usage(spent, reply.usage)
            if self._limits and saved.is_new:
                self._limits.count(reply.usage or {}, "" if saved.refusal else provider.model)
        self._recorder.sync()  # The record of its end must not outlast the answers.
        for ticket in replies.keys() & waiting.keys():
            self._resolve(waiting.pop(ticket), replies[ticket])
        left = len(waiting)
        self._close(replace(batch, finished=len(replies), answered=answered, spent=spent or None))
        self._failures["empty"] = 0 if replies or poll.is_too_large else self._failures["empty"] + 1
        if poll.is_too_large and (
            batch.size > 1 or provider.service not in self._most or self._sent
        ):
            self._most[provider.service] = math.ceil(batch.size / 2)
        elif left and (poll.problem or self._failures["empty"] >= _MOST_FAILURES):
            why = poll.problem or f"so did the {_MOST_FAILURES - 1} before it, with no answer"
            self._stop.request(
                RunStopped(
                    f"The batch {brief(batch.id)} ended as {batch.state}: {brief(why, 600)}\n"
                    "What had finished is saved. Mend the cause and run again."
                )
            )
        if left and self._stop.cause is None:
            again = f"{count(left, 'request')} will be sent again"
            self._say(f"The batch {brief(batch.id)} ended as {batch.state}, and {again}.")

    def _close(self, batch: BatchRecord) -> None:
        """Its requests that have no reply go back to the front of the queue."""
        self._batches.update(replace(batch, is_closed=True))
        with self._lock:
            back = defaultdict(list)
            for wanted in self._sent.pop(batch.name, {}).values():
                back[wanted.provider.group].append(wanted)
            for group, some in back.items():
                self._unsent[group][:0] = some
        self._promise()
