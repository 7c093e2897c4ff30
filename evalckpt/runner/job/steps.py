"""The steps of one try: naming each, finding it again, and saving it."""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import perf_counter
from typing import Any, NoReturn, cast

from msgspec import Raw
from msgspec.structs import replace

from evalckpt.inspection.steps import StepPrint
from evalckpt.records.conversation import Conversation
from evalckpt.records.decoding import unpack
from evalckpt.records.encoding import Packed, digest
from evalckpt.records.schema import StepRecord, Usage
from evalckpt.runner.job.calls import Halted
from evalckpt.runner.job.context import ACTIVE, STEP_PATH, Call, Charge, Current
from evalckpt.runner.job.limits import REQUEST, STEP, Meter, Ticket
from evalckpt.runner.job.opens import unwatched
from evalckpt.runner.job.providers import Wanted
from evalckpt.runner.job.shelf import Shelf
from evalckpt.store.values import add_usage
from evalckpt.store.write.inbox import Parcel
from evalckpt.store.write.outcomes import Trail
from evalckpt.text import encodable

ENDED = object()  # stands for the steps of a try that is over
_making = threading.Lock()


class TryEnded(BaseException):
    """Unwinds a task that has been given up on, so that it makes no more paid calls."""


def active_steps() -> "Steps | None":
    """Those of the caller's try. Many tries have none, so they are set up at the first."""
    if (context := ACTIVE.get(None)) is None or context._steps is None:
        return None
    if type(steps := context._steps) is not Steps and steps is not ENDED:
        with unwatched():
            made = Steps(context, steps(context._job, context._output))
        with _making:
            steps = context._steps = made if context._steps is steps else context._steps
    if steps is ENDED:
        raise TryEnded
    return cast(Steps, steps)


def end_steps(context: Current, error: BaseException | None, timed_out: bool) -> Trail | None:
    with _making:
        steps, context._steps = context._steps, ENDED
    if type(steps) is Steps:
        return steps.end(error, timed_out)
    return steps if type(steps) is Trail else None  # A worker's comes back ready made.


def _is_on_a_loop() -> bool:
    """Whether to wait for another call here might be to keep it from ever ending."""
    with suppress(KeyError, RuntimeError):
        return bool(sys.modules["asyncio"].get_running_loop())
    return False


def _saved(calls: list[Call]) -> list[Call]:
    """In place of one that never finished stand those that finished inside it."""
    return [one for call in calls for one in ([call] if call.is_saved else _saved(call.inside))]


def _chain_of(error: BaseException | None) -> set[int]:
    waiting, seen = [error], set()
    while waiting:
        if (cause := waiting.pop()) is not None and id(cause) not in seen:
            seen.add(id(cause))
            waiting += [cause.__cause__, cause.__context__, *getattr(cause, "exceptions", ())]
    return seen


class Steps:
    """The steps of one try."""

    def __init__(self, context: Current, shelf: Shelf) -> None:
        self.context = context
        self.shelf = shelf
        self.conversation = Conversation()
        self._trail = Trail(given=shelf.blank.given)
        self._outermost: list[Call] = []
        self._calls: list[Call] = []
        self._occurrences: Counter[str] = Counter()
        self._errors: list[tuple[Call, BaseException]] = []
        self._lock = threading.Lock()
        self._running = 0
        self._ended = self._was_cancelled = False

    def end(self, error: BaseException | None, timed_out: bool) -> Trail:
        """Take no more steps. They are kept for the next try if the error came from inside one."""
        with self._lock:
            self._ended = True
        for call in self._calls:
            self._pay(call, None)
        trail, chain = self._trail, _chain_of(error)
        raisers = [call for call, raised in self._errors if id(raised) in chain]
        trail.calls = [call.id for call in _saved(self._outermost)]
        trail.keep_steps = bool(raisers) or (
            timed_out and (self._running > 0 or self._was_cancelled)
        )
        trail.asked = [call.id for call in self._calls] if trail.parked else []
        # A step that raised of itself may have choked on a reply, which would do so for ever.
        for call in raisers if not timed_out else ():
            if not any(inner in raisers for inner in call.inside):
                trail.drops += [inner.id for inner in _saved(call.inside) if inner.is_request]
        return trail

    def begin(self, name: str, arguments: str, fingerprint: StepPrint) -> Call:
        outer = STEP_PATH.get()
        kind = digest([tuple(call.id for call in outer[-1:]), name, arguments])
        with self._lock:
            if self._ended:
                raise TryEnded
            self._occurrences[kind] += 1
            call_id = f"{kind}-{self._occurrences[kind]}"
            call = Call(call_id, encodable(name), outer, *fingerprint, perf_counter())
            (outer[-1].inside if outer else self._outermost).append(call)
            self._calls.append(call)
        if not outer:
            self.shelf.note_step()
        elif outer[-1].ticket:
            outer[-1].ticket.meter.has_steps = True
        return call

    def halt(self, wanted: Wanted | None = None) -> NoReturn:
        """The try has no result now, even if it catches this."""
        with self._lock:
            if self._ended:
                raise TryEnded
            self._trail.is_halted = True
            self._trail.parked += [wanted] if wanted else []
        raise Halted

    def check(self) -> None:
        """For a call that has had to wait, and so is not yet in flight."""
        if self._ended:
            raise TryEnded
        if self.shelf.is_stopping():
            self.halt()

    def meter(self, call: Call) -> Meter | None:
        if self.shelf.limits is None:
            return None
        kind = self.shelf.blank.scorer, len(call.outer), call.model, call.reader or call.name
        return self.shelf.limits.meter(
            kind, Meter(REQUEST if call.is_request else STEP, call.model)
        )

    def waits(self, call: Call, is_async: bool) -> Iterator[float]:
        """The pauses that the run's limits ask for before the call."""
        if call.ticket or not (meter := self.meter(call)) or not self.shelf.limits:
            return
        call.ticket = Ticket(meter, collects=self.shelf.has_batches and not call.is_request)
        can_queue = is_async or not _is_on_a_loop()
        try:
            for pause in self.shelf.limits.waits(call.ticket, can_queue):
                yield pause
                if self._ended:
                    raise TryEnded
        except Halted:
            yield from self.waits_for_others(call) if can_queue else ()
            self.halt()
        if self._ended:
            self._pay(call, None)
            raise TryEnded

    def waits_for_others(self, call: Call) -> Iterator[float]:
        """Before a halt: the try's calls that are in flight beside this one are paid for."""
        call.is_in_flight = False
        yield 0  # so that those which were started with it have begun
        while not self._ended and any(c.is_in_flight and not c.inside for c in self._calls[:]):
            yield 0.01

    def _pay(self, call: Call, cost: Usage | None) -> None:
        """With no cost, the call has not worked."""
        if call.ticket and self.shelf.limits:
            self.shelf.limits.finish(call.ticket, cost or {}, cost is not None)

    @contextmanager
    def inside(self, call: Call) -> Iterator[None]:
        token = STEP_PATH.set(call.path)
        with self._lock:
            self._running += 1
            call.is_in_flight = True
        try:
            yield
        except BaseException as error:
            self._errors.append((call, error))
            self._pay(call, None)
            self._was_cancelled = self._was_cancelled or not isinstance(error, Exception)
            raise
        finally:
            with self._lock:
                self._running -= 1
                call.is_in_flight = False
            STEP_PATH.reset(token)

    def replay(self, call: Call, messages: Callable[[], Packed] | None = None) -> StepRecord | None:
        """The saved step that stands in for the call. If there is none, the call may be made."""
        with unwatched():
            found = self.shelf.find(call.id, call.function)
            if found is None:
                self.shelf.wait_until_ready()
                return None
            parcels = [self.shelf.copy_of(record) for record in found.records if found.lender]
            if parcels and messages:  # Its pieces were cut to fit another try's requests.
                parcels[0] = _with_messages(parcels[0], messages())
            for parcel in reversed(parcels):  # Those inside a step come before it.
                parcel.lender = found.lender
                self._keep(parcel)
            record = found.records[0]
            self.shelf.note_replay(record)
        for outer in call.outer:
            outer.read.update(found.read)
        offered = dict(record.offered or {})
        self.context._charges.append(Charge(call.path, record.usage or {}, True, offered))
        with self._lock:
            call.is_saved = True
            innermost = [inner for inner in found.records if not inner.inside]
            collected = 0 if found.lender else sum(inner.batched for inner in innermost)
            self._trail.replayed += len(innermost) - collected
            self._trail.made += collected
            self._trail.collected += collected
            self._trail.retried = self._trail.retried or record.retried
        for inner in found.records:
            self._note_ending(inner)
        return record

    def _note_ending(self, record: StepRecord) -> None:
        if record.model:
            self._trail.cut_off = record.cut_off

    def value_of(self, json: Raw) -> Any:
        with unwatched():
            return unpack(json, self.shelf.read_blob)

    def save(
        self,
        call: Call,
        value: Packed,
        metadata: Packed,
        messages: Packed | None = None,
        awaited: bool = False,
    ) -> None:
        record = replace(self.shelf.blank, call=call.id, name=call.name, awaited=awaited)
        record.function, record.reader, record.model = call.function, call.reader, call.model
        record.cut_off = call.is_cut_off
        record.seconds = round(perf_counter() - call.began, 6)
        record.inside = [inner.id for inner in _saved(call.inside)] or None
        record.output, record.metadata = Raw(value.json), Raw(metadata.json)
        parcel = Parcel(record, value.blobs | metadata.blobs, read=sorted(call.read))
        record.blobs = list(parcel.blobs) or None
        with unwatched():
            self._keep(_with_messages(parcel, messages) if messages else parcel, call)

    def _keep(self, parcel: Parcel, made: Call | None = None) -> None:
        self.shelf.prepare(parcel)  # outside the lock, as it may take long
        with self._lock:
            if self._ended:
                raise TryEnded
            if made:
                self._settle(made, parcel.record)
            self.shelf.keep(parcel)

    def _settle(self, call: Call, record: StepRecord) -> None:
        usage, spent = self.context._settle(call.path)
        offered: Usage = {}
        for charge in self.context._inside(call.path):
            add_usage(offered, {name: n for name, n in (charge.offered or {}).items() if n})
        record.usage, record.spent, record.offered = usage, spent or None, offered or None
        call.is_saved = True
        self._trail.made += not record.inside
        self._note_ending(record)
        self._pay(call, spent)


def _with_messages(parcel: Parcel, messages: Packed) -> Parcel:
    record = parcel.record
    record.messages, parcel.blobs = Raw(messages.json), parcel.blobs | messages.blobs
    record.blobs = list(dict.fromkeys([*(record.blobs or ()), *messages.blobs])) or None
    return parcel
