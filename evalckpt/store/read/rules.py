"""Which records count under one identity. Pure functions of the index."""

from evalckpt.records.schema import (
    ExampleHead,
    Flight,
    Head,
    Header,
    Key,
    Mark,
    OutputHead,
    Rerun,
    StepHead,
)
from evalckpt.store.read.index import IDENTITY_DIGITS, Index, Slot, slot_of


def stamp_of(header: Header) -> str:
    """The identity that a writer puts on its records."""
    return f"{header.identity}.{header.variant}" if header.variant else header.identity


class Rules:
    def __init__(self, index: Index, header: Header) -> None:
        self.index = index
        self.header = header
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

    def _counts(self, record: Head | StepHead | Flight, slot: Slot, content: str) -> bool:
        identity = record.identity[:IDENTITY_DIGITS]
        return (
            record.hash == content
            and identity in self.identities
            and record.generation >= self._floors.get((identity, slot), 0)
        )

    def head(self, slot: Slot, content: str) -> Head | None:
        """The output or error that answers this repeat of an example with this hash."""
        head = self.index.heads.get(slot)
        if head is None:
            return None
        if head.older is None and head.identity == self.stamp and not self.has_reruns:
            return head if head.hash == content else None
        best: dict[str, Head] = {}
        candidates = [h for h in self.index.chain(slot) if self._counts(h, slot, content)]
        for head in sorted(candidates, key=self._order):
            rival = best.setdefault(head.identity[:IDENTITY_DIGITS], head)
            # A later generation wins, then the first output; of errors, the last says most.
            if head.generation > rival.generation or (
                head.generation == rival.generation and type(rival) is not OutputHead
            ):
                best[head.identity[:IDENTITY_DIGITS]] = head
        ranked = [best[identity] for identity in self.identities if identity in best]
        return next((h for h in ranked if type(h) is OutputHead), ranked[0] if ranked else None)

    def _order(self, head: Head) -> tuple[object, int]:
        return self.index.files.writer(head.position), head.position

    def generation(self, slot: Slot) -> int:
        """The generation that new work on a slot belongs to."""
        if not self._floors and slot not in self.index.heads:
            return 0
        floors = [self._floors.get((identity, slot), 0) for identity in self.identities]
        return max(*floors, *(head.generation for head in self.index.chain(slot)), 0)

    def score_generation(self, head: Head) -> int:
        if not self.has_rescores:
            return 0
        place = (head.identity[:IDENTITY_DIGITS], slot_of(head.key, head.repeat))
        return self._score_floors.get(place, 0)

    def marks(self, head: Head, whole: str) -> dict[str, Mark]:
        """The current scorers' verdicts on an output. `whole` is the example's present hash."""
        found: dict[str, Mark] = {}
        scorers, floor = self.header.scorers, self.score_generation(head)
        mark = head.marks
        while mark is not None:
            if (
                scorers.get(mark.name) == mark.scorer
                and (mark.whole or head.whole or head.hash) == whole
                and mark.generation >= floor
            ):
                newer = found.get(mark.name)
                if newer is None or (mark.generation >= newer.generation and not mark.failed):
                    found[mark.name] = mark
            mark = mark.older
        return {name: found[name] for name in scorers if name in found} if len(found) > 1 else found

    def input_record(self, head: Head, whole: str) -> Head | ExampleHead | None:
        """The record that holds the example with the hash `whole`, if any does."""
        for example in reversed(self.index.examples.get(head.key, ())):
            if example.whole == whole:
                return example
        if head.position and (head.whole or head.hash) == whole:
            return head
        return None

    def blobs(self, head: Head, whole: str) -> list[str]:
        """Those that a result is read from."""
        holder = self.input_record(head, whole)
        return (head.blobs or []) + ((holder.input_blobs if holder else None) or [])

    def steps(self, key: Key, repeat: int, content: str) -> dict[str, StepHead]:
        slot = slot_of(key, repeat)
        saved = [s for s in self.index.steps.get(slot, ()) if self._counts(s, slot, content)]
        # Steps of kept settings serve only until an attempt under these ones has ended.
        if any(h.identity.startswith(self.header.identity) for h in self.index.chain(slot)):
            saved = [step for step in saved if step.identity.startswith(self.header.identity)]
        return {step.call: step for step in saved}

    def deaths(self, slot: Slot, content: str) -> list[Flight]:
        """The times that a process died with this example in flight."""
        return [
            flight
            for writer, flight in self.index.flights.get(slot, {}).items()
            if writer not in self._ended and self._counts(flight, slot, content)
        ]
