"""Chooses which records of one slot and one identity go into a merged run.

`Rules` and `Replays` say what counts within each part. This module decides between the parts.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from evalckpt.records.schema import Rerun, ResultEntry, ScoreEntry, StepEntry, StepRecord
from evalckpt.store.examples import Slot
from evalckpt.store.merge.plan import Part
from evalckpt.store.read.labels import valid_labels
from evalckpt.store.read.replays import Replays, Work
from evalckpt.store.read.rules import Rejection, Rules, identity_of, is_final, score_entries_of

MERGED = "merged"  # the id of a rerun record that stands for the reruns of a merged run's parts


class Source:
    """One revision of one part, from which records are copied."""

    def __init__(self, part: Part, rules: Rules) -> None:
        self.part = part
        self.rules = rules
        self.replays = Replays(rules)
        is_merged = any(rerun.id == MERGED for _, rerun in part.index.control_records(Rerun))
        # Whether the part may lack some of the records that its reruns replaced.
        self.has_gaps = is_merged or bool(part.index.damage()[0])


class Candidate(NamedTuple):
    """A part's result, with its entry in that part's index and its whole record."""

    source: Source
    entry: ResultEntry
    record: Any


class ScoreKind(NamedTuple):
    """An output has at most one score of each kind that counts."""

    name: str
    scorer: str  # the scorer's id in the merged run
    whole: str  # the hash of the whole example


class SavedSteps(NamedTuple):
    """The steps that an unfinished attempt can continue from."""

    source: Source
    records: list[StepRecord]


def _content(record: Any) -> Hashable:
    """Identify a result or a step across its copies. Ids cannot, since a merge gives new ones."""
    made = getattr(record, "call", None), getattr(record, "started", None)
    return record.hash, record.generation, made, bytes(getattr(record, "output", b""))


class Replaced:
    """What the parts' reruns have voided in one slot: either its outputs and steps, or its scores.

    A rerun voids the records that its own part holds, and their copies in other parts. It does not
    void what another part made independently. A part with gaps cannot tell the two apart, so its
    rerun voids every lower generation.
    """

    def __init__(self, sources: Sequence[Source], slot: Slot, of_scores: bool) -> None:
        self.contents: set[Hashable] = set()
        self.kept_generations: list[int] = []
        min_generations = {
            source: source.rules.highest_min_generation(slot, of_scores) for source in sources
        }
        self._highest = max(min_generations.values())
        self._all_void_below = max((n for s, n in min_generations.items() if s.has_gaps), default=0)

    def covers(self, content: Hashable, generation: int) -> bool:
        return generation < self._all_void_below or content in self.contents

    def min_generation(self) -> int:
        """The generation to record, so that a later merge with an old copy revives nothing."""
        if self.contents or self._all_void_below:
            return min([self._highest, *self.kept_generations])
        return 0


class Choice:
    """The choice for one slot.

    `files_match` says whether a record's files are as the merged run has recorded them.
    """

    def __init__(
        self, sources: Sequence[Source], slot: Slot, files_match: Callable[[Any], bool]
    ) -> None:
        self.replaced_work = Replaced(sources, slot, of_scores=False)
        self.replaced_scores = Replaced(sources, slot, of_scores=True)
        self._sources = sources
        self._slot = slot
        self._files_match = files_match

    def results(self) -> dict[str, list[Candidate]]:
        """Return the parts' results that no rerun has replaced, by input hash.

        An input hash that has only steps is there too, with an empty list.
        """
        slot, replaced = self._slot, self.replaced_work
        found: dict[str, list[Candidate]] = {
            step.hash: [] for source in self._sources for step in self._all_steps(source)
        }
        for source in self._sources:
            rules = source.rules
            for entry in rules.history(slot):
                if not self._files_match(entry.files):
                    continue
                record = rules.read(entry.position)
                record.hash = entry.hash  # A result that was saved with no input stores none.
                rejection = rules.rejection(entry, entry.hash, rules.accepted(slot))
                winner = None if rejection else rules.entry(slot, entry.hash)
                # A later generation shows a rerun even if the rerun's own record is lost.
                if rejection is Rejection.RERUN or (
                    winner and winner.generation > entry.generation
                ):
                    replaced.contents.add(_content(record))
                elif winner and winner.position == entry.position and rules.are_intact(entry.blobs):
                    found.setdefault(entry.hash, []).append(Candidate(source, entry, record))
        return {
            input_hash: [c for c in some if not self._is_replaced(c.record)]
            for input_hash, some in found.items()
        }

    def _is_replaced(self, record: Any) -> bool:
        return self.replaced_work.covers(_content(record), record.generation)

    def best(self, candidates: list[Candidate], whole: str) -> Candidate:
        def rank(candidate: Candidate) -> tuple[bool, int, int, int]:
            source, entry, _ = candidate
            scores = sum(score.rank for score in source.rules.score_entries(entry, whole).values())
            labels = len(valid_labels(source.rules, entry, whole))
            return is_final(entry), entry.generation, scores, labels

        best = max(candidates, key=rank)
        self.replaced_work.kept_generations.append(best.entry.generation)
        return best

    def scores(self, equal: list[Candidate]) -> Iterator[tuple[ScoreKind, Candidate, ScoreEntry]]:
        """Yield the best score of each kind, from parts whose outputs are all equal."""
        replaced = self.replaced_scores
        found: dict[ScoreKind, list[tuple[Candidate, ScoreEntry]]] = defaultdict(list)
        for candidate in equal:
            source, entry, _ = candidate
            rules = source.rules
            for score in score_entries_of(entry):
                whole = score.whole or entry.whole
                kind = ScoreKind(score.name, source.part.merged_id(score.scorer), whole)
                accepted = {(score.name, score.scorer): rules.score_generation(entry)}
                if score in rules.score_entries(entry, whole, {score.name: score.scorer}).values():
                    found[kind].append((candidate, score))
                elif rules.rejection(score, whole, accepted, entry) is Rejection.RERUN:
                    replaced.contents.add((kind, score.generation))
        for kind, some in sorted(found.items()):
            left = [
                (c, s) for c, s in some if not replaced.covers((kind, s.generation), s.generation)
            ]
            if left:
                candidate, score = max(left, key=lambda p: (p[1].rank, p[1].generation))
                replaced.kept_generations.append(score.generation)
                yield kind, candidate, score

    def unfinished_task(self, input_hash: str) -> SavedSteps:
        """Return the task's usable steps from the part that has the most.

        Steps of several parts are never mixed, since their attempts may have gone different ways.
        """
        usable: dict[Source, list[StepRecord]] = {}
        for source in self._sources:
            read = source.rules.read
            own, _ = source.replays.usable(Work(self._slot, input_hash))
            usable[source] = [read(step.position) for step in own]
            saved = [read(s.position) for s in self._steps(source, input_hash) if not s.scorer]
            void = set(map(_content, saved)) - set(map(_content, usable[source]))
            self.replaced_work.contents |= void
        for source, records in usable.items():
            intact = [record for record in records if source.rules.are_intact(record.blobs)]
            records[:] = [record for record in intact if not self._is_replaced(record)]
        fullest = max(usable, key=lambda source: len(usable[source]))
        self.replaced_work.kept_generations += [record.generation for record in usable[fullest]]
        return SavedSteps(fullest, usable[fullest])

    def unfinished_scorings(self, input_hash: str) -> dict[Work, SavedSteps]:
        """Return the usable steps of each scorer's attempt, from the part that has the most."""
        slot, fullest = self._slot, dict[Work, SavedSteps]()
        min_generation = max(
            source.replays.highest_min_generation(slot, True) for source in self._sources
        )
        for source in self._sources:
            saved = [step for step in self._steps(source, input_hash) if step.scorer]
            for work in dict.fromkeys(Work(slot, input_hash, s.scorer, s.given) for s in saved):
                own, _ = source.replays.usable(work)
                steps = [step for step in own if step.generation >= min_generation]
                merged_work = work._replace(scorer=source.part.merged_id(work.scorer))
                most = len(fullest[merged_work].records) if merged_work in fullest else 0
                if len(steps) > most:
                    records = [source.rules.read(step.position) for step in steps]
                    fullest[merged_work] = SavedSteps(source, records)
        return fullest

    def _all_steps(self, source: Source) -> Sequence[StepEntry]:
        return source.part.index.of(self._slot).steps.get(self._slot, ())

    def _steps(self, source: Source, input_hash: str) -> list[StepEntry]:
        """Return the source's steps for this input, whether or not they are usable."""
        return [
            step
            for step in self._all_steps(source)
            if step.hash == input_hash and identity_of(step) in source.rules.identities
        ]
