"""For a merge: writing the chosen records of the parts into the new run."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from evalckpt.records.schema import (
    NULL,
    Attempt,
    FileRecord,
    Head,
    Header,
    MetricsRecord,
    OutputHead,
    Rerun,
    ScoreRecord,
    StepRecord,
    Usage,
)
from evalckpt.store.examples import ExampleId, Slot, slot_of
from evalckpt.store.read.batches import batch_of, latest_batches
from evalckpt.store.read.index import Index
from evalckpt.store.read.metrics import basis_of, have_same_results, stored_metrics
from evalckpt.store.read.replays import Replays, Work, identity_of
from evalckpt.store.read.rules import Rules, is_final
from evalckpt.store.read.spending import Share
from evalckpt.store.read.steps import of_result, of_score
from evalckpt.store.read.view import View
from evalckpt.store.write import reruns
from evalckpt.store.write.choosing import MERGED, Choice, Found, Part
from evalckpt.store.write.journal import Journal
from evalckpt.store.write.step_copier import StepCopier, inner_first


class Copier:
    def __init__(self, index: Index, headers: list[Header], dataset: list[ExampleId]) -> None:
        self.journal = Journal(index, *headers)
        self._index = index
        self._header = headers[-1]
        self._dataset = {example.key: example for example in dataset}
        self._ids = 0

    def renamed(self, part: Rules, scorer: str) -> str:
        """Two parts may have different names for one present scorer."""
        names = [name for name, its in part.header.scorers.items() if its == scorer]
        return self._header.scorers[names[0]] if names else scorer

    def copy_files(self, parts: Sequence[Rules]) -> None:
        """Where the parts saw different content in an example's file, the first part's counts."""
        for part in reversed(parts):
            table = part.index.user_files
            records = [FileRecord(0, name, written=True) for name in sorted(table.written)]
            for owner, files in table.owned.items():
                owner, *reader = owner.partition("+")
                is_present = owner == part.header.identity
                owner = self._header.identity if is_present else self.renamed(part, owner)
                owner += "".join(reader)
                records += [
                    FileRecord(0, n, h, owner=owner) for n in files for h in sorted(files[n])
                ]
            for record in (*records, *(replace(r, owner="") for r in table.latest.values())):
                if not self._index.user_files.has(record):
                    self.journal.append_file(record)

    def copy_work(self, identity: str, sources: Sequence[Rules]) -> None:
        """Copy what was made under one identity. Each source picks that out of one part."""
        parts = list(map(Part, sources))
        slots: dict[Slot, None] = {}
        for source in sources:
            slots |= dict.fromkeys(
                [*source.index.all.heads, *source.index.all.steps, *source.voided_slots()]
            )
        floors: dict[tuple[int, bool], list[Any]] = defaultdict(list)
        for slot in slots:
            choice = Choice(parts, slot, self._index.user_files.holds)
            for content, rivals in choice.results().items():
                self._copy_slot(identity, slot, content, choice, rivals)
            for of_scores, replaced in enumerate([choice.replaced_work, choice.replaced_scores]):
                if floor := replaced.floor_to_record():
                    floors[floor, bool(of_scores)].append(
                        slot if type(slot) is tuple else (slot, 0)
                    )
        # With no identity of its own in first place, such a record is never taken for open.
        records = [Rerun(0, MERGED, ["", identity], *kind, some) for kind, some in floors.items()]
        # An open rerun stays open, so that asking for it again finishes it. It voids no more.
        records += [
            replace(rerun, identities=[identity], generation=0, steps_of=[], scores_of=[])
            for rerun in {repr(r): r for source in sources for r in source.open_reruns}.values()
        ]
        if records:
            self.journal.steer(*(piece for record in records for piece in reruns.split(record)))

    def _copy_slot(
        self, identity: str, slot: Slot, content: str, choice: Choice, rivals: list[Found]
    ) -> None:
        """The best result with its steps and scores, and the steps of what is unfinished."""
        steps = StepCopier(partial(self.append, identity), self.renamed)
        unfinished: dict[Work, tuple[Rules, list[StepRecord]] | None] = {}
        finished: set[Work] = set()
        best = choice.best(rivals, self._whole_of(rivals[0].head)) if rivals else None
        if best:
            steps.copy(best.rules, inner_first(of_result(best.rules, best.head)))
            self._copy_result(identity, best)
        if not (best and is_final(best.head)):
            unfinished[Work(slot, content)] = choice.steps(content)
        for source, score, its_steps in self._scores(choice, best, rivals) if best else ():
            steps.copy(source, its_steps)
            self.journal.append(score)
            if score.error:
                unfinished[Work(slot, content, score.scorer, score.given)] = None
            else:
                finished.add(Work(slot, content, score.scorer, score.given))
        for source, work, records in choice.unfinished_scorings(content):
            unfinished[work._replace(scorer=self.renamed(source, work.scorer))] = source, records
        for work, live in unfinished.items():
            if work not in finished:
                if attempt := steps.void_all_but(work, live):
                    self.journal.append(replace(attempt, identity=identity))
                if live:
                    steps.copy(*live)

    def _whole_of(self, head: Head) -> str:
        return self._dataset.get(head.key, head).whole

    def _scores(
        self, choice: Choice, best: Found, rivals: list[Found]
    ) -> Iterator[tuple[Rules, ScoreRecord, list[StepRecord]]]:
        record = best.record
        if type(best.head) is not OutputHead:
            return
        equal = [r for r in rivals if getattr(r.record, "output", None) == record.output]
        for (name, scorer, whole), source, mark in choice.scores(equal, self.renamed):
            score = ScoreRecord(0, record.key, name, "", mark.value, record.repeat)
            score = source.read(mark.position) if mark.position else score
            steps = inner_first(of_score(source, best.head, score, mark.position))
            score.of, score.scorer, score.generation = record.id, scorer, mark.generation
            score.whole = "" if whole == (record.whole or record.hash) else whole
            yield source, score, steps

    def append(self, identity: str, source: Rules, record: Any) -> None:
        record.identity = record.identity.replace(source.header.identity, identity)
        names = [*(record.blobs or ()), *(getattr(record, "input_blobs", None) or ())]
        for name in names:
            if not self._index.blobs.is_stored(name):
                self.journal.store_blob(name, source.read_blob(name))
        self.journal.append(record)

    def _copy_result(self, identity: str, found: Found) -> None:
        source, head, record = found
        example = self._dataset.get(head.key)
        if example is None or example.hash != head.hash:
            example = ExampleId(head.key, head.hash, head.whole or head.hash)
        self._ids += 1
        if head.whole not in ("", example.whole):
            record.scores = None  # They were given for the example as it was.
        record.cut_off = type(head) is OutputHead and source.is_cut_off(head)
        record.retried = type(head) is OutputHead and source.is_retried(head)
        record.id, record.whole, record.loose = self._ids, example.stored_whole, False
        holder = source.input_record(head, example.whole)
        if holder is None or not source.are_sound(holder.input_blobs):
            # A resume will see that no record holds the example, and save it.
            record.input, record.input_blobs, record.whole = NULL, None, "unknown"
        elif holder is not head:
            record.input = source.read(holder.position).input
            record.input_blobs = holder.input_blobs
        self.append(identity, source, record)

    def copy_limits_on_lending(self, parts: Sequence[Index]) -> None:
        """What a rerun threw away may live on in another revision, which must not lend it."""
        limits = {
            repr(limit): limit
            for part in parts
            for _, rerun in part.steering(Rerun)
            if rerun.scores_of
            for limit in [replace(rerun, order=0, id=MERGED, identities=[""])]
        }
        if limits:
            self.journal.steer(*limits.values())

    def copy_spending(self, parts: Sequence[Index]) -> None:
        """Carry over what each writer paid, once, even if several parts hold copies of its work."""
        own = self.journal.writer.id
        copied = [
            (s, {n: -x for n, x in u.items()}) for s, u in self._index.totals.spending.shares([own])
        ]
        self._charge("", -self._index.totals.seconds[own], copied)  # Copying cost nothing.
        totals = [part.totals for part in parts]
        for payer in sorted({p for one in totals for p in [*one.seconds, *one.spending.by_payer]}):
            sizes = {t: (t.seconds[payer], sum(t.spending.total([payer]).values())) for t in totals}
            fullest = max(totals, key=sizes.__getitem__)
            self._charge(payer, fullest.seconds[payer], list(fullest.spending.shares([payer])))

    def _charge(self, payer: str, seconds: float, shares: list[tuple[Share, Usage]]) -> None:
        blank = Attempt(self._header.identity, "", "", keep_steps=True, payer=payer)
        if seconds:
            self.journal.append(replace(blank, seconds=seconds))
        for share, usage in shares:
            if any(usage.values()):
                spent = replace(blank, spent=usage, scorer_name=share.scorer, model=share.model)
                self.journal.append(spent)

    def copy_open_batches(self, parts: Sequence[Rules]) -> None:
        """So that the new run collects them, and does not submit their requests again."""
        latest = latest_batches(*(part.index for part in parts))
        batches = {name: replace(batch) for name, batch in latest.items() if not batch.is_closed}
        heads = {
            head.id: (part, head)
            for part in parts
            for some in part.index.all.requests.values()
            for head in some
            if batch_of(head.id) in batches
        }
        replays = {part: Replays(part) for part in parts}
        for part, head in heads.values():
            request = part.read(head.position)
            request.scorer = request.scorer and self.renamed(part, request.scorer)
            slot, is_scorers = slot_of(head.key, head.repeat), bool(head.scorer)
            # One that a rerun has thrown away is collected for its cost, and answers nothing.
            if head.generation < replays[part].floor(identity_of(head), slot, is_scorers):
                request.call = ""
            self.append(self._header.identity, part, request)
        if batches:
            self.journal.steer(*batches.values())

    def copy_metrics(self, parts: Sequence[View]) -> None:
        """Those of a part that had the very results which the new run has."""
        for part in parts:
            if metrics := stored_metrics(part, part.rows):
                self.journal.sync()  # They are read back.
                merged = View(Rules(self._index, self._header))
                if have_same_results(part, merged):
                    self.journal.steer(MetricsRecord(0, basis_of(merged, merged.rows), metrics))
                    return
