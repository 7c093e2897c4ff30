"""What the records of single examples add up to: spending, time, and a few facts about the run.

Each record is counted once, when it is first added to the index. Snapshots save the totals.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from msgspec import Struct

from evalckpt.log.files import WriterId
from evalckpt.records.schema import (
    IDENTITY_DIGITS,
    MONEY,
    Attempt,
    BlobRecord,
    ErrorEntry,
    ExampleEntry,
    InFlight,
    OutputEntry,
    RequestEntry,
    ResultEntry,
    ScoreRecord,
    StepEntry,
    Usage,
)
from evalckpt.store.examples import Slot, id_of, slot_of
from evalckpt.store.ids import Ids
from evalckpt.store.values import add_usage

_MOST_SERVED = 5
_FLAGS = "has_work has_blobs has_repeats has_own_files has_requests highest_generation".split()


class Share(NamedTuple):
    """What money and tokens were spent on."""

    scorer: str = ""  # the scorer's name, or empty for the task
    model: str = ""  # the model's name, for a request
    is_unpriced: bool = False  # whether that model's price, or the request's usage, was unknown


TASK = Share()


def share_of(scorer: str, model: str, spent: Usage) -> Share:
    return Share(scorer, model, bool(model) and MONEY not in spent)


class Spending:
    """What a run has spent, by the writer that paid and by `Share`.

    Payers are writers' ids, so that a merge can tell copied work from other work.
    """

    def __init__(self) -> None:
        self.by_payer: dict[str, dict[Share, Usage]] = defaultdict(lambda: defaultdict(dict))

    def add(self, payer: str, share: Share, usage: Usage | None) -> None:
        if usage or (share.model and usage is not None):
            add_usage(self.by_payer[payer][share], usage)

    def shares(self, payers: Iterable[str] | None = None) -> Iterator[tuple[Share, Usage]]:
        """Yield what these payers, or all, have spent. It is copied, as threads may add to it."""
        for payer in sorted(self.by_payer.copy() if payers is None else payers):
            for share, usage in self.by_payer.get(payer, {}).copy().items():
                yield share, usage.copy()

    def of(self, payers: Iterable[str]) -> "Spending":
        """Return the part of the spending that these payers paid."""
        part = Spending()
        for share, usage in self.shares(set(payers)):
            part.add("", share, usage)
        return part

    def total(self, payers: Iterable[str] | None = None) -> Usage:
        total: Usage = {}
        for _, usage in self.shares(payers):
            add_usage(total, usage)
        return total

    def split(self) -> dict[str, Any]:
        """Return the spending by task, by scorer and by model, as `Run.usage_by` has it."""
        found: dict[str, Any] = {"task": {}, "scorer": {}, "model": {}}
        sums: dict[Share, Usage] = defaultdict(dict)
        for share, usage in self.shares():
            if usage:
                add_usage(sums[share], usage)
        for share, usage in sums.items():
            by = found["scorer"].setdefault(share.scorer, {}) if share.scorer else found["task"]
            add_usage(by, usage)
            if share.model:
                add_usage(found["model"].setdefault(share.model, {}), usage)
        return found

    def unpriced_models(self) -> list[str]:
        return sorted({share.model for share, _ in self.shares() if share.is_unpriced})

    def priced_models(self) -> set[str]:
        return {share.model for share, _ in self.shares() if share.model and not share.is_unpriced}


class StoredTotals(Struct):
    """`Totals` in the form that a snapshot stores."""

    flags: list[bool | int]
    stamps: list[tuple[WriterId, list[str]]]
    spending: list[tuple[str, Share, Usage]]
    seconds: dict[str, float]
    flights: list[tuple[WriterId, InFlight]]
    unsynced: list[tuple[WriterId, list[BlobRecord]]]
    served: list[tuple[str, str, list[str]]]
    merged_by: WriterId | None
    has_steps: bool


class Totals:
    """The sums over all records of single examples, whether or not the records are loaded."""

    def __init__(self) -> None:
        # By writer, the identities on its steps and final results.
        self.stamps: dict[WriterId, dict[str, None]] = defaultdict(dict)
        self.spending = Spending()
        self.seconds: dict[str, float] = defaultdict(float)  # the time of task calls, by payer
        # The examples that each writer has saved work on while the recorded dataset lacked them.
        self.loose: dict[WriterId, Ids] = defaultdict(Ids)
        # The in-flight records of work that began and never ended.
        self.flights: dict[Slot, dict[WriterId, InFlight]] = {}
        # Each writer's last blobs. A power cut may have destroyed them but left their records.
        self.unsynced: dict[WriterId, deque[BlobRecord]] = defaultdict(deque)
        # By identity and requested model, the first few models that the replies have named.
        self.served: dict[tuple[str, str], list[str]] = defaultdict(list)
        self.merged_by: WriterId | None = None  # the writer that holds the work of a merge
        self.has_work = self.has_blobs = self.has_repeats = self.has_own_files = False
        self.has_steps = False
        self.has_requests = False  # whether any step is a request to a model
        self.highest_generation = 0  # of any score or step

    def stored(self) -> StoredTotals:
        payers = self.spending.by_payer.items()
        return StoredTotals(
            [getattr(self, name) for name in _FLAGS],
            [(writer, list(stamps)) for writer, stamps in self.stamps.items()],
            [(payer, *share) for payer, shares in payers for share in shares.items()],
            self.seconds,
            [flight for flights in self.flights.values() for flight in flights.items()],
            [(writer, list(blobs)) for writer, blobs in self.unsynced.items()],
            [(*request, names) for request, names in self.served.items()],
            self.merged_by,
            self.has_steps,
        )

    def restore(self, stored: StoredTotals) -> None:
        vars(self).update(zip(_FLAGS, stored.flags, strict=True))
        self.stamps.update((writer, dict.fromkeys(stamps)) for writer, stamps in stored.stamps)
        for spent in stored.spending:
            self.spending.add(*spent)
        self.seconds.update(stored.seconds)
        self.merged_by, self.has_steps = stored.merged_by, stored.has_steps
        for flight in stored.flights:
            self._count_flight(*flight)
        self.unsynced.update((writer, deque(blobs)) for writer, blobs in stored.unsynced)
        self.served.update(((identity, model), names) for identity, model, names in stored.served)

    def _count_result(self, writer: WriterId, entry: Any) -> None:
        self.has_work = True
        if type(entry) is OutputEntry or entry.gave_up:
            self.stamps[writer][entry.identity] = None
        self.seconds[writer.id] += entry.seconds - entry.replayed_seconds
        if entry.usage:
            self.spending.add(writer.id, TASK, entry.usage if entry.spent is None else entry.spent)
        if entry.repeat or entry.blobs or entry.input_blobs or entry.files or entry.loose:
            self._count_rare_members(writer, entry)

    def _count_rare_members(self, writer: WriterId, entry: ResultEntry) -> None:
        self.has_repeats |= bool(entry.repeat)
        self.has_blobs |= bool(entry.blobs or entry.input_blobs)
        self.has_own_files |= bool(entry.files)
        if entry.loose:
            self.loose[writer].append(id_of(entry))

    def _count_score(self, writer: WriterId, score: ScoreRecord) -> None:
        if score.usage:
            spent = score.usage if score.spent is None else score.spent
            self.spending.add(writer.id, Share(score.name), spent)
        if score.generation > self.highest_generation:
            self.highest_generation = score.generation
        if score.files:
            self.has_own_files = True

    def _count_example(self, writer: WriterId, example: ExampleEntry) -> None:
        if example.loose:
            self.loose[writer].append(id_of(example))

    def _count_step(self, writer: WriterId, step: StepEntry) -> None:
        self.has_steps = True
        if step.model or step.served:
            self.has_requests = True
        if step.served:
            names = self.served[step.identity[:IDENTITY_DIGITS], step.model]
            if step.served not in names and len(names) < _MOST_SERVED:
                names.append(step.served)
        if step.spent is not None:
            share = share_of(step.scorer_name, step.model, step.spent)
            self.spending.add(writer.id, share, step.spent)
        self.has_work, self.stamps[writer][step.identity] = True, None
        self.has_own_files |= bool(step.files)
        self.highest_generation = max(self.highest_generation, step.generation)

    def _count_attempt(self, writer: WriterId, attempt: Attempt) -> None:
        share = share_of(attempt.scorer_name, attempt.model, attempt.spent or {})
        self.spending.add(attempt.payer or writer.id, share, attempt.spent)
        self.seconds[attempt.payer or writer.id] += attempt.seconds
        if attempt.payer:
            self.merged_by = writer

    def _count_flight(self, writer: WriterId, flight: InFlight) -> None:
        slot = slot_of(flight.key, flight.repeat)
        flights = self.flights.setdefault(slot, {})
        flights[writer] = flight
        if not flight.began:
            del flights[writer]
            if not flights:
                del self.flights[slot]

    def _count_blob(self, writer: WriterId, blob: BlobRecord) -> None:
        blobs = self.unsynced[writer]
        blobs.append(blob)
        while len(blobs) > max(blob.unsynced, 0):
            blobs.popleft()


COUNTERS: dict[type, Callable[[Totals, WriterId, Any], None]] = {
    **dict.fromkeys((OutputEntry, ErrorEntry), Totals._count_result),
    **dict.fromkeys((StepEntry, RequestEntry), Totals._count_step),
    ScoreRecord: Totals._count_score,
    ExampleEntry: Totals._count_example,
    Attempt: Totals._count_attempt,
    InFlight: Totals._count_flight,
    BlobRecord: Totals._count_blob,
}
