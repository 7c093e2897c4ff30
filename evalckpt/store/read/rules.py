"""Which records count under one set of settings. Pure functions of the index."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from msgspec import Raw

from evalckpt.log.files import WriterId
from evalckpt.records.schema import (
    IDENTITY_DIGITS,
    NULL,
    Attempt,
    ErrorHead,
    ExampleHead,
    Flight,
    Head,
    Header,
    Mark,
    OutputHead,
    Rerun,
)
from evalckpt.store.examples import ExampleId, Slot, slot_of
from evalckpt.store.read.index import Index


def stamp_of(header: Header) -> str:
    """What a writer puts on its records, to say which settings they were made with."""
    return f"{header.identity}.{header.variant}" if header.variant else header.identity


def has_given_up(head: Head) -> bool:
    return type(head) is ErrorHead and head.gave_up


def is_final(head: Head) -> bool:
    """Whether it is an output, or a failure that is never to be tried again."""
    return type(head) is OutputHead or has_given_up(head)


def marks_of(head: Head) -> Iterator[Mark]:
    mark = head.marks
    while mark is not None:
        yield mark
        mark = mark.older


class Rules:
    def __init__(self, index: Index, header: Header) -> None:
        self.index = index  # for the store alone
        self.header = header
        self.read, self.read_blob = index.read, index.blobs.read
        self.are_sound = index.blobs.are_sound
        self._holds = index.user_files.holds
        self.stamp = stamp_of(header)
        self.identities = [header.identity, *header.accepts]  # in order of preference
        # For each identity and slot, the generation below which records are void.
        self._floors: dict[tuple[str, Slot], int] = {}
        self._score_floors: dict[tuple[str, Slot], int] = {}
        self.open_reruns: list[Rerun] = []
        self.has_reruns = self.has_rescores = False
        self._ended = index.ends()
        finished = {name for end in self._ended.values() for name in end.finished}
        for _, rerun in index.steering(Rerun):
            self.apply(rerun, rerun.id in finished)

    def apply(self, rerun: Rerun, finished: bool = False) -> None:
        floors = self._score_floors if rerun.scores_only else self._floors
        for identity in set(rerun.identities) & set(self.identities):
            for target in rerun.targets:
                place = (identity, slot_of(*target))
                floors[place] = max(floors.get(place, 0), rerun.generation)
        self.has_reruns, self.has_rescores = bool(self._floors), bool(self._score_floors)
        if not finished and self.header.identity in rerun.identities[:1]:
            self.open_reruns.append(rerun)

    def floor(self, slot: Slot, of_scores: bool = False) -> int:
        """The generation below which reruns have voided the slot's records."""
        floors = self._score_floors if of_scores else self._floors
        return max(floors.get((identity, slot), 0) for identity in self.identities)

    def makeup(self) -> list[Any]:
        """All that decides which of one example's records count, other than those records."""
        index, header, files = self.index, self.header, self.index.user_files
        reruns = [(writer, rerun.order) for writer, rerun in index.steering(Rerun)]
        held = sorted((name, record.hash) for name, record in files.latest.items())
        own_files = [held, sorted(files.written)] if index.totals.has_own_files else []
        settings = [self.stamp, self.identities, header.scorers, header.repeats]
        return [*settings, reruns, own_files, sorted(index.lost), sorted(self.first_chats)]

    def voided_slots(self) -> list[Slot]:
        return [slot for _, slot in self._floors]

    def _counts(self, record: Head | Attempt | Flight, slot: Slot, content: str) -> bool:
        identity = record.identity[:IDENTITY_DIGITS]
        return (
            record.hash == content
            and identity in self.identities
            and record.generation >= self._floors.get((identity, slot), 0)
            and self._holds(getattr(record, "files", None))
        )

    # Outputs

    def is_untouched(self, slot: Slot) -> bool:
        """A quick test that there is nothing to look up, as for every example of a new run."""
        index = self.index
        return not (slot in index.of(slot).heads or slot in index.totals.flights or self.has_reruns)

    def head(self, slot: Slot, content: str) -> Head | None:
        """The output or error that answers this repeat of an example with this hash."""
        head = self.index.of(slot).heads.get(slot)
        if head is None:
            return None
        if (
            head.older is None
            and head.identity == self.stamp
            and not (self.has_reruns or head.files)
        ):
            return head if head.hash == content else None
        best: dict[str, Head] = {}
        candidates = [h for h in self.index.chain(slot) if self._counts(h, slot, content)]
        for head in sorted(candidates, key=lambda head: self.index.order(head.position)):
            rival = best.setdefault(head.identity[:IDENTITY_DIGITS], head)
            # A later generation wins, then the first final one; of errors, the last says most.
            if head.generation > rival.generation or (
                head.generation == rival.generation and not is_final(rival)
            ):
                best[head.identity[:IDENTITY_DIGITS]] = head
        ranked = [best[identity] for identity in self.identities if identity in best]
        return next(filter(is_final, ranked), ranked[0] if ranked else None)

    def history(self, slot: Slot, of_any_settings: bool = False) -> list[Head]:
        """Every output and error that the slot has had, whether or not it counts."""
        heads = self.index.chain(slot)
        return [
            h for h in heads if of_any_settings or h.identity[:IDENTITY_DIGITS] in self.identities
        ]

    def has_failed(self, slot: Slot, content: str) -> bool:
        """Whether the task has failed on this example under these settings, since any rerun."""
        tries: list[Head | Attempt] = [h for h in self.index.chain(slot) if type(h) is ErrorHead]
        attempts = (attempt for attempt, _ in self.index.of(slot).attempts.get(slot, ()))
        tries += (a for a in attempts if not a.scorer and (a.failed or not a.keep_steps))
        return any(self._counts(one, slot, content) for one in tries)

    def is_retried(self, head: Head) -> bool:
        """Whether a result came only after a failed try."""
        slot = slot_of(head.key, head.repeat)
        slots = self.index.of(slot)
        if slots.heads[slot].older is None and slot not in slots.attempts:
            return head.retried
        return head.retried or self.has_failed(slot, head.hash)

    @cached_property
    def first_chats(self) -> set[WriterId]:
        """Writers of format 1 whose task was a `Chat`. Only metadata says how a reply ended."""
        headers = self.index.steering(Header)
        return {w for w, h in headers if h.format == 1 and "settings" in (h.task or ())}

    def is_cut_off(self, head: Head) -> bool:
        if self.first_chats and self.index.files.writer(head.position) in self.first_chats:
            return b'"finish_reason":"length"' in bytes(self.read(head.position).metadata)
        return head.cut_off

    def files_read(self, slot: Slot) -> set[str]:
        """The names of the files that the slot's outputs, scores and steps were made from."""
        records: list[Any] = [*self.history(slot), *self.index.of(slot).steps.get(slot, ())]
        for head in self.history(slot):
            records += marks_of(head)
        return {name for record in records for name in record.files or ()}

    def generation(self, slot: Slot) -> int:
        """The generation that new work on a slot belongs to."""
        if not self._floors and slot not in self.index.of(slot).heads:
            return 0
        return max([self.floor(slot), *(head.generation for head in self.index.chain(slot))])

    # Scores

    def score_generation(self, head: Head) -> int:
        if not self.has_rescores:
            return 0
        place = (head.identity[:IDENTITY_DIGITS], slot_of(head.key, head.repeat))
        return self._score_floors.get(place, 0)

    def marks(
        self, head: Head, whole: str, scorers: Mapping[str, str] | None = None
    ) -> dict[str, Mark]:
        """The verdicts on an output, for the example with the hash `whole`, by scorer name."""
        found: dict[str, Mark] = {}
        scorers, floor = scorers or self.header.scorers, self.score_generation(head)
        mark = head.marks
        while mark is not None:
            if (
                scorers.get(mark.name) == mark.scorer
                and (mark.whole or head.whole) == whole
                and mark.generation >= floor
                and (mark.files is None or self._holds(mark.files))
            ):
                newer = found.get(mark.name)
                if newer is None or (
                    not mark.failed and (newer.failed or mark.generation >= newer.generation)
                ):
                    found[mark.name] = mark
            mark = mark.older
        return {name: found[name] for name in scorers if name in found} if len(found) > 1 else found

    # Inputs and blobs

    def input_record(self, head: Head, whole: str) -> Head | ExampleHead | None:
        """The record that holds the example with the hash `whole`, if any does."""
        for example in reversed(self.index.of(head.key).examples.get(head.key, ())):
            if example.whole == whole:
                return example
        return head if head.position and head.whole == whole else None

    def input_json(self, head: Head, whole: str, own: Raw) -> Raw:
        """The stored example. `own` is what the head's own record has of it."""
        # Only one repeat may hold the input, or a result that a rerun has replaced.
        for holder in (head, *self.index.chain(head.key)):
            if (source := self.input_record(holder, whole)) and source.position:
                json: Raw = own if source is head else self.read(source.position).input
                if json != NULL:
                    return json
        return NULL

    def blobs(self, head: Head, whole: str) -> list[str]:
        """Those that a result is read from."""
        holder = self.input_record(head, whole)
        return (head.blobs or []) + ((holder.input_blobs if holder else None) or [])

    def check_blobs(self, ids: Iterable[ExampleId], repeats: int) -> None:
        """Check the blobs of these examples' results side by side, since a bucket is slow."""
        if self.index.totals.has_blobs:
            self.index.blobs.check(
                name
                for one in ids
                for repeat in range(repeats)
                if (head := self.head(slot_of(one.key, repeat), one.hash))
                for name in self.blobs(head, one.whole)
            )

    # Unfinished work

    def open_flights(self, slot: Slot) -> list[Flight]:
        """Work on the slot that a writer began, and died before it got any further."""
        index = self.index
        if slot not in index.totals.flights:
            return []
        # A writer that finished the example, or saved a step of it, was not killed by it.
        slots = index.of(slot)
        progress = [index.files.writer(step.position) for step in slots.steps.get(slot, ())]
        progress += [slots.landings[slot]] if slot in slots.landings else []
        return [
            flight
            for writer, flight in index.totals.flights[slot].items()
            if writer not in self._ended and all(writer > other for other in progress)
        ]

    def deaths(self, slot: Slot, content: str) -> list[Flight]:
        """The times that a process died with this example in flight, under these settings."""
        return [flight for flight in self.open_flights(slot) if self._counts(flight, slot, content)]
