"""For a merge: which of the parts' records of one slot, under one identity, go into the new run."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from evalckpt.records.schema import Head, Mark, Rerun, StepHead, StepRecord
from evalckpt.store.examples import Slot
from evalckpt.store.read.replays import Replays, Work, identity_of
from evalckpt.store.read.rules import Rules, is_final, marks_of

MERGED = "merged"  # the id of a rerun record that stands for those of a merged run's parts

Verdicts = tuple[str, str, str]  # a scorer's name and id, and the hash of the whole example


class Part:
    """One of the runs, seen under one identity."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.replays = Replays(rules)
        is_merged = any(rerun.id == MERGED for _, rerun in rules.index.steering(Rerun))
        # Whether it may no longer hold the records that its reruns replaced.
        self.has_gaps = is_merged or bool(rules.index.damage()[0])


class Found(NamedTuple):
    rules: Rules
    head: Head
    record: Any


def _content(record: Any) -> Hashable:
    """The same for every copy of a result or a step. Ids are not, as a merge gives new ones."""
    made = getattr(record, "call", None), getattr(record, "started", None)
    return record.hash, record.generation, made, bytes(getattr(record, "output", b""))


class Replaced:
    """What the parts' reruns have voided in one slot: its outputs and steps, or its scores.

    A rerun voids the records that its part holds, and their copies in other parts. It leaves
    alone what another part went on to make. But in a part with gaps that cannot be told, so
    there the rerun voids every lower generation.
    """

    def __init__(self, parts: Sequence[Part], slot: Slot, of_scores: bool) -> None:
        self.contents: set[Hashable] = set()
        self.kept_generations: list[int] = []
        floors = [(part.rules.floor(slot, of_scores), part.has_gaps) for part in parts]
        self._highest = max(floor for floor, _ in floors)
        self._blanket = max(floor * has_gaps for floor, has_gaps in floors)

    def covers(self, content: Hashable, generation: int) -> bool:
        return generation < self._blanket or content in self.contents

    def floor_to_record(self) -> int:
        """So that a later merge with an old copy brings nothing back."""
        return min([self._highest, *self.kept_generations]) if self.contents or self._blanket else 0


class Choice:
    """`holds` says whether a record's own files are as the new run has them."""

    def __init__(self, parts: Sequence[Part], slot: Slot, holds: Callable[[Any], bool]) -> None:
        self.replaced_work = Replaced(parts, slot, of_scores=False)
        self.replaced_scores = Replaced(parts, slot, of_scores=True)
        self._sources = [part.rules for part in parts]
        self._replays = {part.rules: part.replays for part in parts}
        self._slot = slot
        self._holds = holds

    def results(self) -> dict[str, list[Found]]:
        """Each part's result that no rerun has replaced, by the hash of its example."""
        slot, replaced = self._slot, self.replaced_work
        steps = [step for rules in self._sources for step in rules.index.all.steps.get(slot, ())]
        rivals: dict[str, list[Found]] = {step.hash: [] for step in steps}
        for rules in self._sources:
            for head in filter(lambda head: self._holds(head.files), rules.history(slot)):
                found = Found(rules, head, rules.read(head.position))
                found.record.hash = head.hash  # It may have been saved with no input.
                winner = rules.head(slot, head.hash)
                if winner is None or winner.generation > head.generation:
                    replaced.contents.add(_content(found.record))
                elif winner is head and rules.are_sound(head.blobs):
                    rivals.setdefault(head.hash, []).append(found)
        for some in rivals.values():
            some[:] = [
                f for f in some if not replaced.covers(_content(f.record), f.head.generation)
            ]
        return rivals

    def best(self, rivals: list[Found], whole: str) -> Found:
        def merit(found: Found) -> tuple[bool, int, int]:
            scores = sum(not mark.failed for mark in found.rules.marks(found.head, whole).values())
            return is_final(found.head), found.head.generation, scores

        best = max(rivals, key=merit)
        self.replaced_work.kept_generations.append(best.head.generation)
        return best

    def scores(
        self, equal: list[Found], new_id: Callable[[Rules, str], str]
    ) -> Iterator[tuple[Verdicts, Rules, Mark]]:
        """The best of each kind, from all the parts that have an equal output."""
        replaced = self.replaced_scores
        rivals: dict[Verdicts, list[tuple[Rules, Mark]]] = defaultdict(list)
        for rules, head, _ in equal:
            for mark in marks_of(head):
                whole = mark.whole or head.whole
                kind = mark.name, new_id(rules, mark.scorer), whole
                if mark.generation < rules.score_generation(head):
                    replaced.contents.add((kind, mark.generation))
                elif rules.marks(head, whole, {mark.name: mark.scorer}).get(mark.name) is mark:
                    rivals[kind].append((rules, mark))
        for kind, some in sorted(rivals.items()):
            left = [
                (r, m) for r, m in some if not replaced.covers((kind, m.generation), m.generation)
            ]
            if left:
                rules, mark = max(left, key=lambda pair: (not pair[1].failed, pair[1].generation))
                replaced.kept_generations.append(mark.generation)
                yield kind, rules, mark

    def steps(self, content: str) -> tuple[Rules, list[StepRecord]]:
        """The task's unfinished ones, of one part only: another's may have gone another way."""
        replaced, live = self.replaced_work, {}
        for rules in self._sources:
            own = self._replays[rules].usable(Work(self._slot, content))[0]
            live[rules] = [rules.read(step.position) for step in own]
            held = [rules.read(step.position) for step in self._held(rules, content, False)]
            replaced.contents |= set(map(_content, held)) - set(map(_content, live[rules]))
        for rules, records in live.items():
            sound = [record for record in records if rules.are_sound(record.blobs)]
            records[:] = [r for r in sound if not replaced.covers(_content(r), r.generation)]
        fullest = max(live, key=lambda rules: len(live[rules]))
        replaced.kept_generations += [record.generation for record in live[fullest]]
        return fullest, live[fullest]

    def _held(self, rules: Rules, content: str, of_scorers: bool) -> list[StepHead]:
        return [
            step
            for step in rules.index.all.steps.get(self._slot, ())
            if (step.hash, bool(step.scorer)) == (content, of_scorers)
            and identity_of(step) == rules.header.identity
        ]

    def unfinished_scorings(self, content: str) -> Iterator[tuple[Rules, Work, list[StepRecord]]]:
        """The steps that each try of a scorer could go on with, from the part that has most."""
        slot, fullest = self._slot, dict[Work, tuple[Rules, list[StepHead]]]()
        floor = max(replays.own_floor(slot, True) for replays in self._replays.values())
        for rules, replays in self._replays.items():
            held = self._held(rules, content, True)
            for work in dict.fromkeys(Work(slot, content, s.scorer, s.given) for s in held):
                steps = [step for step in replays.usable(work)[0] if step.generation >= floor]
                if len(steps) > len(fullest.get(work, (rules, []))[1]):
                    fullest[work] = rules, steps
        for work, (rules, steps) in fullest.items():
            yield rules, work, [rules.read(step.position) for step in steps]
