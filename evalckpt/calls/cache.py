"""The step cache: where one attempt looks for saved steps, and puts new ones."""

import re
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol, runtime_checkable

from msgspec import Raw, Struct
from msgspec.structs import replace

from evalckpt.calls.adapter import Adapter
from evalckpt.calls.call import Call
from evalckpt.calls.errors import AttemptEnded
from evalckpt.records.encoding import NOTHING, Packed
from evalckpt.records.request_differences import Parts, differing
from evalckpt.records.schema import StepRecord, Usage
from evalckpt.store.write.inbox import PendingStep
from evalckpt.text import brief

# Stands in for the fingerprint of a step that was saved under the present settings, for example
# before a crash. The code is then known to be the same, so no fingerprint is compared.
ANY_FUNCTION = "*"
# Precedes the fingerprint of a step that may have been saved in format 2, whose fingerprints cover
# less. `earlier_sources` decides which such steps may still be inherited.
EARLIER = "earlier "
NEW_CALL = "new or changed arguments"


class SavedStep(NamedTuple):
    """A step that can be replayed."""

    records: list[StepRecord]  # the step, followed by the steps that were made inside it
    blobs: dict[str, bytes]
    inherited_from: str = ""  # the other revision or scorer that saved it, if any did
    read: tuple[str, ...] = ()  # the paths of the files that it depends on
    was_reported: bool = False  # whether an earlier attempt got as far as reporting its usage


class StepFinder(Protocol):
    """Searches what was saved for other input, under a scorer's old name, or by other runs."""

    def find(self, call: Call, adapter: Adapter) -> SavedStep | None: ...

    def outer_calls(self) -> set[str]: ...

    def loaded(self) -> "StepFinder":
        """Return a finder that can be sent to a worker."""


class StepHistory(Struct):
    """What earlier attempts have left for this one. A tuple key is (call id, fingerprint)."""

    # The candidates for each call, the best first. The driver reads them only when they are needed.
    saved: dict[tuple[str, str], Iterable[SavedStep]] = {}
    miss_reasons: dict[str, str] = {}  # by call id: why a saved step cannot be replayed
    request_ids: dict[tuple[str, str], str] = {}  # of the requests that are in open batches
    batch_errors: dict[str, BaseException] = {}  # by call id: the requests that a batch has failed
    has_batch_requests: bool = False  # whether the example has ever had a request in a batch
    # Only for an offline run: the calls that had other steps inside when they were saved.
    outer_calls: set[str] = set()
    has_earlier_steps: bool = False  # whether any key of `saved` has `EARLIER`
    elsewhere: StepFinder | None = None  # searched if `saved` does not have a call
    # Only for an update: the requests of the attempt that this one replaces, read when needed.
    previous_requests: Iterable[Parts] = ()

    def loaded(self) -> "StepHistory":
        """Return a copy that can be sent to a worker, which may be unable to read the log."""
        best = {key: next(iter(candidates), None) for key, candidates in self.saved.items()}
        return replace(
            self,
            saved={key: [step] for key, step in best.items() if step},
            elsewhere=self.elsewhere and self.elsewhere.loaded(),
            previous_requests=list(self.previous_requests),
        )


NO_HISTORY = StepHistory()


@runtime_checkable
class HasEarlierFunction(Protocol):
    """An adapter whose fingerprint has come to cover more than it did in format 2."""

    def earlier_function(self) -> str:
        """Return the fingerprint that a step of format 2 would have for this call."""


class StepWriter(Protocol):
    """Where new steps go: to the log in the driver, and to the inbox in a worker."""

    def wait_until_ready(self) -> None:
        """Wait if the storage lags, and raise if a new step could not be saved."""

    def prepare(self, step: PendingStep, job: Any) -> None:
        """Store what must be durable before the record is. This may take long."""

    def append(self, step: PendingStep) -> None: ...

    def append_late(self, step: PendingStep) -> bool:
        """Append a step whose attempt has ended, if that is safe. Return whether it was."""


class RunLog(Protocol):
    """Takes what belongs to the run, and to no one attempt."""

    def spend(self, model: str, spent: Usage) -> None:
        """Count usage that no step's record holds. Empty usage says that a cost is unknown."""

    def note(self, message: str) -> None:
        """Tell the user something, once in a start."""


class StepCache:
    """Finds the saved steps of one attempt, and saves its new ones.

    `template` is a record with the members that all steps of this attempt share.
    """

    __slots__ = ("_job", "history", "is_closed", "lock", "template", "writer")

    def __init__(
        self, template: StepRecord, history: StepHistory, writer: StepWriter, job: Any = None
    ) -> None:
        self.template = template
        self.history = history
        self.writer = writer
        self.lock = threading.Lock()
        self.is_closed = False  # Once this is set, `put` saves nothing more.
        self._job = job

    def get(self, call: Call, adapter: Adapter) -> SavedStep | None:
        """Return the step that may be replayed for a call, if there is one."""
        for key in ((call.id, ANY_FUNCTION), (call.id, call.function)):
            for step in self.history.saved.get(key, ()):
                return step
        if self.history.has_earlier_steps and isinstance(adapter, HasEarlierFunction):
            for step in self.history.saved.get((call.id, EARLIER + adapter.earlier_function()), ()):
                first, *inside = step.records
                return step._replace(records=[replace(first, function=call.function), *inside])
        if self.history.elsewhere and (found := self.history.elsewhere.find(call, adapter)):
            first, *inside = found.records
            first = replace(first, call=call.id, content=call.content, function=call.function)
            return found._replace(records=[first, *inside])
        return None

    def new_record(self, call: Call) -> StepRecord:
        return replace(
            self.template,
            call=call.id,
            name=call.name,
            function=call.function,
            reader=call.reader,
            model=call.model,
            content=call.content,
        )

    def put(self, step: PendingStep, on_save: Callable[[StepRecord], None] | None = None) -> None:
        """Save a step. `on_save` can complete the record, and runs only if it is to be saved."""
        self.writer.prepare(step, self._job)
        with self.lock:
            if self.is_closed:
                raise AttemptEnded
            if on_save:
                on_save(step.record)
            self.writer.append(step)

    def miss_reason(self, call: Call, adapter: Adapter) -> str:
        """Say why `get` has found nothing, in a phrase for users."""
        if reason := self.history.miss_reasons.get(call.id):
            return reason
        previous = list(self.history.previous_requests) if call.is_request else []
        if not (previous and (parts := adapter.parts())):
            return NEW_CALL
        names = min((differing(old, parts) for old in previous), key=len)
        return f"the request differed in {_outline(names)}" if names else NEW_CALL

    def request_id(self, call: str, function: str) -> str:
        """Return the id that the call has in an open batch, or "" if it is in none."""
        ids = self.history.request_ids
        return ids.get((call, ANY_FUNCTION)) or ids.get((call, function), "")


def _outline(names: list[str]) -> str:
    """Name the settings that differ, and only the first message, which may cause the others."""
    places = dict.fromkeys(re.split(r"[.\[]| \d+", name)[0] for name in names)
    messages = [place for place in places if place.endswith(" message")]
    return " and ".join(f"its {brief(place)}" for place in places if place not in messages[1:])


def pending_step(record: StepRecord, value: Packed, metadata: Packed) -> PendingStep:
    """Complete a step's record with what the call has returned."""
    record.output, record.metadata = Raw(value.json), Raw(metadata.json)
    step = PendingStep(record)
    if value.blobs or metadata.blobs:
        _add_blobs(step, value.blobs | metadata.blobs)
    return step


def add_request(step: PendingStep, request: tuple[Packed, Packed] | None) -> None:
    """Store the messages and the settings that were sent, if the step's adapter keeps those."""
    if request:
        messages, settings = request
        step.record.messages, step.record.settings = Raw(messages.json), Raw(settings.json)
        if messages.blobs or settings.blobs:
            _add_blobs(step, messages.blobs | settings.blobs)


def add_reply(step: PendingStep, reply: Packed) -> None:
    """Store the server's exact reply along with the step, if its adapter keeps that."""
    if reply is not NOTHING:
        step.record.reply = Raw(reply.json)
        _add_blobs(step, reply.blobs)


def _add_blobs(step: PendingStep, blobs: dict[str, bytes]) -> None:
    step.blobs |= blobs
    step.record.blobs = list(dict.fromkeys([*(step.record.blobs or ()), *blobs])) or None
