"""For a merge: choosing among the parts' records of each slot, and copying the chosen ones."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from evalckpt.records.schema import (
    NULL,
    Attempt,
    FileRecord,
    Head,
    Header,
    Mark,
    OutputHead,
    Rerun,
    ScoreRecord,
    Usage,
)
from evalckpt.store.examples import ExampleId, Slot
from evalckpt.store.read.index import Index
from evalckpt.store.read.rules import Rules, marks_of
from evalckpt.store.write import reruns
from evalckpt.store.write.journal import Journal

_MERGED = "merged"  # the id of a rerun record that stands for those of a merged run's parts


class _Found(NamedTuple):
    source: Rules
    head: Head
    record: Any


def _content(record: Any) -> Hashable:
    """The same for every copy of a result or a step. Ids are not, as a merge gives new ones."""
    value = bytes(getattr(record, "output", b""))
    return record.hash, record.generation, getattr(record, "started", None), value


class _Replaced:
    """What the parts' reruns have voided in one slot: its outputs and steps, or its scores.

    A rerun voids the records that its part holds, and their copies in other parts. It leaves
    alone what another part went on to make. But a part that is damaged, or itself merged, may
    no longer hold what it voided, so there the rerun voids every lower generation.
    """

    def __init__(self, floors: Iterable[tuple[int, bool]]) -> None:
        self.contents: set[Hashable] = set()
        self.kept_generations: list[int] = []
        self._highest = self._blanket = 0
        for floor, has_gaps in floors:
            self._highest = max(self._highest, floor)
            self._blanket = max(self._blanket, floor * has_gaps)

    def covers(self, content: Hashable, generation: int) -> bool:
        return generation < self._blanket or content in self.contents

    def floor_to_record(self) -> int:
        """So that a later merge with an old copy brings nothing back."""
        return min([self._highest, *self.kept_generations]) if self.contents or self._blanket else 0


class Copier:
    def __init__(self, index: Index, headers: list[Header], dataset: list[ExampleId]) -> None:
        self.journal = Journal(index, *headers)
        self._index = index
        self._header = headers[-1]
        self._dataset = {example.key: example for example in dataset}
        self._ids = 0

    def _renamed(self, part: Rules, scorer: str) -> str:
        """Two parts may have different names for one present scorer."""
        names = [name for name, its in part.header.scorers.items() if its == scorer]
        return self._header.scorers[names[0]] if names else scorer

    def copy_files(self, parts: Sequence[Rules]) -> None:
        """Where the parts saw different content in an example's file, the first part's counts."""
        for part in reversed(parts):
            table = part.index.user_files
            records = [FileRecord(0, name, written=True) for name in sorted(table.written)]
            for owner, files in table.owned.items():
                is_present = owner == part.header.identity
                owner = self._header.identity if is_present else self._renamed(part, owner)
                records += [
                    FileRecord(0, n, h, owner=owner) for n in files for h in sorted(files[n])
                ]
            for record in (*records, *(replace(r, owner="") for r in table.latest.values())):
                if not self._index.user_files.has(record):
                    self.journal.append_file(record)

    def copy_work(self, identity: str, sources: Sequence[Rules]) -> None:
        """Copy what was made under one identity. Each source picks that out of one part."""
        gaps = {
            source: bool(source.index.damage()[0])
            or any(rerun.id == _MERGED for _, rerun in source.index.steering(Rerun))
            for source in sources
        }
        floors: dict[tuple[int, bool], list[Any]] = defaultdict(list)
        for slot in dict.fromkeys(
            slot for s in sources for slot in (*s.index.heads, *s.index.steps, *s.voided_slots())
        ):
            work, scores = (
                _Replaced((source.floor(slot, of_scores), gaps[source]) for source in sources)
                for of_scores in (False, True)
            )
            self._copy_slot(identity, sources, slot, work, scores)
            for of_scores, replaced in ((False, work), (True, scores)):
                if floor := replaced.floor_to_record():
                    floors[floor, of_scores].append(slot if type(slot) is tuple else (slot, 0))
        # With no identity of its own in first place, such a record is never taken for open.
        records = [
            Rerun(0, _MERGED, ["", identity], *kind, slots) for kind, slots in floors.items()
        ]
        # An open rerun stays open, so that asking for it again finishes it. It voids no more.
        records += [
            replace(rerun, identities=[identity], generation=0)
            for rerun in {repr(r): r for source in sources for r in source.open_reruns}.values()
        ]
        if records:
            self.journal.steer(*(piece for record in records for piece in reruns.split(record)))

    def _copy_slot(
        self,
        identity: str,
        sources: Sequence[Rules],
        slot: Slot,
        work: _Replaced,
        scores: _Replaced,
    ) -> None:
        rivals: dict[str, list[_Found]] = {}  # by the hash of the example that they answer
        for source in sources:
            rivals.update(
                (s.hash, rivals.get(s.hash, [])) for s in source.index.steps.get(slot, ())
            )
            for head in source.history(slot):
                if not self._index.user_files.holds(head.files):
                    continue
                found = _Found(source, head, source.read(head.position))
                found.record.hash = head.hash  # It may have been saved with no input.
                winner = source.head(slot, head.hash)
                if winner is None or winner.generation > head.generation:
                    work.contents.add(_content(found.record))
                elif winner is head and source.are_sound(head.blobs):
                    rivals.setdefault(head.hash, []).append(found)
        for content, found_all in rivals.items():
            left = [f for f in found_all if not work.covers(_content(f.record), f.head.generation)]
            best = max(left, key=self._merit, default=None)
            if best:
                work.kept_generations.append(best.head.generation)
                self._copy_result(identity, best)
            if best and type(best.head) is OutputHead:
                equal = [f for f in left if getattr(f.record, "output", None) == best.record.output]
                self._copy_scores(best, equal, scores)
            else:
                self._copy_steps(identity, sources, slot, content, work)

    def _merit(self, found: _Found) -> tuple[bool, int, int]:
        head = found.head
        marks = found.source.marks(head, self._dataset.get(head.key, head).whole).values()
        return type(head) is OutputHead, head.generation, sum(not mark.failed for mark in marks)

    def _append(self, identity: str, source: Rules, record: Any) -> None:
        record.identity = record.identity.replace(source.header.identity, identity)
        names = [*(record.blobs or ()), *(getattr(record, "input_blobs", None) or ())]
        self._index.blobs.copy(source.index.blobs, names)
        self.journal.append(record)

    def _copy_result(self, identity: str, found: _Found) -> None:
        source, head, record = found
        example = self._dataset.get(head.key)
        if example is None or example.hash != head.hash:
            example = ExampleId(head.key, head.hash, head.whole or head.hash)
        self._ids += 1
        if head.whole not in ("", example.whole):
            record.scores = None  # They were given for the example as it was.
        record.id, record.whole, record.loose = self._ids, example.stored_whole, False
        holder = source.input_record(head, example.whole)
        if holder is None or not source.are_sound(holder.input_blobs):
            # A resume will see that no record holds the example, and save it.
            record.input, record.input_blobs, record.whole = NULL, None, "unknown"
        elif holder is not head:
            record.input, record.input_blobs = (
                source.read(holder.position).input,
                holder.input_blobs,
            )
        self._append(identity, source, record)

    def _copy_scores(self, best: _Found, equal: list[_Found], replaced: _Replaced) -> None:
        """Scores are pooled from every part that has an equal output."""
        rivals: dict[tuple[str, str, str], list[tuple[Rules, Mark]]] = defaultdict(list)
        for source, head, _ in equal:
            for mark in marks_of(head):
                whole = mark.whole or head.whole
                what = mark.name, self._renamed(source, mark.scorer), whole
                if mark.generation < source.score_generation(head):
                    replaced.contents.add((what, mark.generation))
                elif source.marks(head, whole, {mark.name: mark.scorer}).get(mark.name) is mark:
                    rivals[what].append((source, mark))
        record = best.record
        for what, found in sorted(rivals.items()):
            left = [
                f for f in found if not replaced.covers((what, f[1].generation), f[1].generation)
            ]
            if left:
                source, mark = max(left, key=lambda f: (not f[1].failed, f[1].generation))
                score = ScoreRecord(0, record.key, mark.name, "", mark.value, record.repeat)
                score = source.read(mark.position) if mark.position else score
                score.of, score.scorer = record.id, what[1]
                score.whole = "" if what[2] == (record.whole or record.hash) else what[2]
                score.generation = mark.generation
                replaced.kept_generations.append(mark.generation)
                self.journal.append(score)

    def _copy_steps(
        self, identity: str, sources: Sequence[Rules], slot: Slot, content: str, replaced: _Replaced
    ) -> None:
        """Those of one part only, since another's may have gone down another path."""
        choices, void = [], set()
        for source in sources:
            live = source.steps(slot, content)
            own = source.header.identity
            held = [s for s in source.index.steps.get(slot, ()) if s.identity.startswith(own)]
            records = [source.read(step.position) for step in live.values()]
            void |= {
                (s.call, _content(source.read(s.position))) for s in held if s.hash == content
            } - {(record.call, _content(record)) for record in records}
            choices.append((source, records))
        replaced.contents |= void
        for source, records in choices:
            records[:] = [
                record
                for record in records
                if not replaced.covers((record.call, _content(record)), record.generation)
                and source.are_sound(record.blobs)
            ]
        source, records = max(choices, key=lambda choice: len(choice[1]))
        for record in records:
            replaced.kept_generations.append(record.generation)
            self._append(identity, source, record)

    def copy_spending(self, parts: Sequence[Index]) -> None:
        """Carry over what each writer paid, once, even if several parts hold copies of its work."""
        own = self.journal.writer.id
        copied = {name: -amount for name, amount in self._index.usage[own].items()}
        self._charge("", -self._index.seconds[own], copied)  # Copying cost nothing.
        for payer in sorted({payer for part in parts for payer in [*part.seconds, *part.usage]}):
            copies = [(part.seconds[payer], part.usage[payer]) for part in parts]
            self._charge(payer, *max(copies, key=lambda copy: (copy[0], sum(copy[1].values()))))

    def _charge(self, payer: str, seconds: float, usage: Usage) -> None:
        if seconds or any(usage.values()):
            identity = self._header.identity
            self.journal.append(Attempt(identity, "", "", 0, seconds, usage, True, payer))
