"""Which saved steps may stand in for a call, and which scores a new output may take over.

A step is a try's *own* if it was saved for the very same work, as before a crash. Any other is
*lent*: by an earlier revision of the task, or by a scorer as it was before an edit. A lent step
serves only a call of the same function.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from evalckpt.records.schema import (
    IDENTITY_DIGITS,
    Head,
    Header,
    Mark,
    OutputHead,
    Rerun,
    StepHead,
)
from evalckpt.store.examples import Slot, slot_of
from evalckpt.store.read.rules import Rules, marks_of


class Work(NamedTuple):
    """What a try is for. A scorer's has its id, and the hash of what it is given."""

    slot: Slot
    hash: str
    scorer: str = ""
    given: str = ""


def identity_of(record: Any) -> str:
    identity: str = record.identity[:IDENTITY_DIGITS]
    return identity


class Replays:
    """Make it once the run's reruns are on record."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._index = rules.index

    @cached_property
    def _reruns(self) -> dict[Slot, list[Rerun]]:
        found = defaultdict(list)
        for _, rerun in self._index.steering(Rerun):
            for target in rerun.targets:
                found[slot_of(*target)].append(rerun)
        return found

    @cached_property
    def lenders(self) -> list[str]:
        """The identities whose steps may be lent, in order of preference."""
        header = self._rules.header
        alike = {h.identity for _, h in self._index.steering(Header) if h.ground == header.ground}
        return [*self._rules.identities, *(name for name in header.replays if name in alike)]

    def floor(self, identity: str, slot: Slot, of_scorers: bool) -> int:
        """The generation below which reruns have thrown away an identity's steps or scores."""
        floor = 0
        for rerun in self._reruns.get(slot, ()):
            is_direct = identity in rerun.identities and (of_scorers or not rerun.scores_only)
            if is_direct or identity in (rerun.scores_of if of_scorers else rerun.steps_of):
                floor = max(floor, rerun.generation)
        return floor

    def own_floor(self, slot: Slot, of_scorers: bool) -> int:
        return max(self.floor(name, slot, of_scorers) for name in self._rules.identities)

    def _has_not_ended(self, work: Work) -> Callable[[StepHead], bool]:
        """A result, or a try that choked on what its steps gave, ends the steps before it."""
        rules, order = self._rules, self._index.order
        heads = [] if work.scorer else rules.history(work.slot)
        endings: list[tuple[Any, int]] = [
            (head, head.position) for head in heads if not getattr(head, "keep_steps", False)
        ]
        endings += [
            (attempt, position)
            for attempt, position in self._index.of(work.slot).attempts.get(work.slot, ())
            if (attempt.scorer, attempt.given) == (work.scorer, work.given)
            and (attempt.drops or not attempt.keep_steps)
        ]

        def has_not_ended(step: StepHead) -> bool:
            concerned = identity_of(step) if identity_of(step) in rules.identities else ""
            return not any(
                ending.hash == work.hash
                and order(position) >= order(step.position)
                and (work.scorer or identity_of(ending) == (concerned or rules.header.identity))
                and (not getattr(ending, "keep_steps", False) or step.call in ending.drops)
                for ending, position in endings
            )

        return has_not_ended

    def newest_rerun(self, slot: Slot) -> int:
        """The generation of a step that is saved now, which no rerun so far has thrown away."""
        return max((rerun.generation for rerun in self._reruns.get(slot, ())), default=0)

    def usable(self, work: Work, in_batches: bool = False) -> tuple[list[StepHead], list[StepHead]]:
        """A try's own steps and those that are lent to it. Of two for one call, the later wins.

        With `in_batches`, the same of the requests that have gone to providers.
        """
        rules, slot, of_scorers = self._rules, work.slot, bool(work.scorer)
        slots = self._index.of(slot)
        steps: list[StepHead] = [
            step
            for step in (slots.requests if in_batches else slots.steps).get(slot, ())
            if step.hash == work.hash and bool(step.scorer) == of_scorers
        ]
        if not steps:
            return [], []
        floors = {name: self.floor(name, slot, of_scorers) for name in self.lenders}
        ranks = {name: -rank for rank, name in reversed(list(enumerate(self.lenders)))}
        has_not_ended, own_floor = self._has_not_ended(work), self.own_floor(slot, of_scorers)
        steps = [
            step
            for step in steps
            if identity_of(step) in floors
            and step.generation >= floors[identity_of(step)]
            and self._index.user_files.holds(step.files)
            and has_not_ended(step)
        ]
        steps.sort(key=lambda step: (ranks[identity_of(step)], self._index.order(step.position)))
        # Steps of kept settings serve only until a try under these ones has ended.
        has_ended = any(identity_of(h) == rules.header.identity for h in rules.history(slot))
        serving = rules.identities[:1] if has_ended and not of_scorers else rules.identities
        own, lent = [], []
        for step in steps:
            is_ours = identity_of(step) in rules.identities
            if is_ours and (step.scorer, step.given) == (work.scorer, work.given):
                own += [step] * (identity_of(step) in serving)
            elif step.function and step.generation >= own_floor:
                lent.append(step)
        return own, lent

    def earlier_scores(self, head: Head, whole: str, name: str) -> Iterator[tuple[Head, Mark]]:
        """A present scorer's verdicts on the example's outputs in the revisions that it replays."""
        slot, header = slot_of(head.key, head.repeat), self._rules.header
        outputs = [
            other
            for other in self._index.chain(slot)
            if type(other) is OutputHead and other.hash == head.hash
        ]
        for identity in header.replays:
            floor = max(self.floor(identity, slot, True), self.own_floor(slot, True))
            for other in (other for other in outputs if identity_of(other) == identity):
                marks = [
                    mark
                    for mark in marks_of(other)
                    if (mark.name, mark.scorer, mark.failed) == (name, header.scorers[name], False)
                    and (mark.whole or other.whole) == whole
                    and max(mark.generation, other.generation) >= floor
                    and self._index.user_files.holds(mark.files)
                ]
                if marks:
                    yield other, max(reversed(marks), key=lambda mark: mark.generation)
