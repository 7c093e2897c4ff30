"""Copies the work, the files, the open batches and the spending of the parts into a merged run."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import count
from typing import Any

from msgspec.structs import replace

from evalckpt.records.schema import (
    IDENTITY_DIGITS,
    NULL,
    Attempt,
    ExampleEntry,
    ExampleRecord,
    FileRecord,
    Header,
    Key,
    OutputEntry,
    RequestRecord,
    Rerun,
    ResultEntry,
    ScoreRecord,
    StepEntry,
)
from evalckpt.store.examples import ExampleId, Slot, slot_of
from evalckpt.store.index.index import Index
from evalckpt.store.merge.choosing import MERGED, Candidate, Choice, SavedSteps, Source
from evalckpt.store.merge.plan import MergePlan, Part, time_of
from evalckpt.store.merge.step_copier import StepCopier, in_log_order
from evalckpt.store.read.costs import batch_of, latest_batches
from evalckpt.store.read.dataset import Known
from evalckpt.store.read.replays import Work
from evalckpt.store.read.rules import Discarded, Rules, identity_of, is_final
from evalckpt.store.read.steps import of_result, of_score
from evalckpt.store.write import reruns
from evalckpt.store.write.copying import RecordCopier, read_score, score_for
from evalckpt.store.write.journal import Journal


def _last_start(part: Part) -> float:
    return max((time_of(header) for _, header in part.index.control_records(Header)), default=0.0)


class Copier:
    """Appends the parts' records to one writer of the merged run."""

    def __init__(self, index: Index, journal: Journal, plan: MergePlan) -> None:
        self._index = index
        self._journal = journal
        self._plan = plan
        self._selection = plan.selection
        self._records = RecordCopier(journal, index.blobs)
        self._result_ids = count(1)
        self._copied_inputs: set[tuple[Key, str]] = set()  # by key and hash of the whole example

    def copy_all(self) -> None:
        plan = self._plan
        self._copy_files()
        for revision in plan.revisions:
            self._copy_work(revision.identity, revision.sources(), revision.examples)
        for identity, sources in plan.sources_without_header().items():
            self._copy_work(identity, sources, plan.present.examples)
        for example in dict.fromkeys(e for one in plan.listed for e in one.examples.values()):
            self._copy_example(example)
        self._copy_open_batches()
        self._copy_limits_on_inheritance()
        self._copy_spending()

    def _copy_files(self) -> None:
        """Copy the file records. If the parts saw different content, the last to look counts."""
        for part in sorted(reversed(self._plan.parts), key=_last_start):
            table = part.index.user_files
            has_file = self._selection.has_file
            records = [FileRecord(0, name, written=True) for name in sorted(table.written)]
            for old_owner, files in table.owned.items():
                old_id, plus, reader = old_owner.partition("+")
                owner = part.merged_id(old_id) + plus + reader
                for name, hashes in files.items():
                    records += [FileRecord(0, name, one, owner=owner) for one in sorted(hashes)]
            records += [replace(record, owner="") for record in table.latest.values()]
            for record in records:
                is_taken = has_file(record.path, record.owner.partition("+")[0])
                if is_taken and not self._index.user_files.has(record):
                    self._journal.append_file(record)

    # The work of one identity

    def _copy_work(self, identity: str, rules: dict[Part, Rules], examples: Known) -> None:
        sources = [Source(part, its_rules) for part, its_rules in rules.items()]
        slots: dict[Slot, None] = {}
        for source in sources:
            saved = source.part.index.all
            slots |= dict.fromkeys([*saved.results, *saved.steps, *source.rules.voided_slots()])
        # The slots that reruns have set back, by minimum generation and whether only for scores.
        voided: dict[tuple[int, bool], list[Any]] = defaultdict(list)
        for slot in filter(partial(self._selection.has_work, identity), slots):
            choice = Choice(sources, slot, self._index.user_files.holds)
            for input_hash, candidates in choice.results().items():
                self._copy_slot(identity, Work(slot, input_hash), choice, candidates, examples)
            for replaced, of_scores in (
                (choice.replaced_work, False),
                (choice.replaced_scores, True),
            ):
                if generation := replaced.min_generation():
                    voided[generation, of_scores].append(slot if type(slot) is tuple else (slot, 0))
        # A rerun is open only for its first identity, so putting "" first keeps these closed.
        records = [Rerun(0, MERGED, ["", identity], *kind, some) for kind, some in voided.items()]
        # An open rerun stays open, so that asking for it again finishes it. It voids nothing more.
        open_reruns = {repr(rerun): rerun for one in sources for rerun in one.rules.open_reruns}
        records += [
            replace(rerun, identities=[identity], generation=0, steps_of=[], scores_of=[])
            for rerun in self._for_remaining_keys(open_reruns.values())
            if self._selection.has_revision(identity)
        ]
        if records:
            self._journal.append_control(
                *(piece for record in records for piece in reruns.split(record))
            )

    def _for_remaining_keys(self, records: Iterable[Rerun]) -> Iterator[Rerun]:
        for rerun in records:
            targets = [target for target in rerun.targets if self._selection.has_key(target[0])]
            if targets or not rerun.targets:
                yield replace(rerun, targets=targets)

    def _copy_slot(
        self,
        identity: str,
        task: Work,
        choice: Choice,
        candidates: list[Candidate],
        examples: Known,
    ) -> None:
        """Copy the best result with its steps and scores, and the steps of unfinished attempts."""
        steps = StepCopier(partial(self._append, identity))
        unfinished: dict[Work, SavedSteps | None] = {}
        finished: set[Work] = set()
        if candidates:
            entry = candidates[0].entry
            whole = examples.get(entry.key, entry).whole
            best = choice.best(candidates, whole)
            steps.copy(best.source, in_log_order(of_result(best.source.rules, best.entry)))
            self._copy_result(identity, best, whole)
            if is_final(best.entry):
                finished.add(task)
            for score in self._copy_scores(choice, best, candidates, steps):
                scoring = task._replace(scorer=score.scorer, given=score.given)
                if score.error or score.outage:
                    unfinished[scoring] = None
                else:
                    finished.add(scoring)
        if task not in finished:
            unfinished[task] = choice.unfinished_task(task.hash)
        unfinished |= choice.unfinished_scorings(task.hash)
        for work, usable in unfinished.items():
            if work not in finished:
                if attempt := steps.void_all_but(identity, work, usable):
                    self._journal.append(attempt)
                if usable:
                    steps.copy(*usable)

    def _copy_result(self, identity: str, best: Candidate, whole: str) -> None:
        source, entry, record = best
        # The part's own rules also see the failures under the identities that were kept.
        revision = source.part.revisions.get(source.rules.header.identity)
        rules = revision.rules if revision else source.rules
        record.id, record.loose = next(self._result_ids), False
        if type(entry) is OutputEntry:  # Both may come from records that are not copied.
            record.cut_off, record.retried = rules.is_cut_off(entry), rules.is_retried(entry)
            record.is_earlier_work = rules.is_earlier_work(entry)
        if not entry.whole and whole != entry.hash:  # It was saved with no input.
            record.whole = whole
        if not rules.are_intact(record.input_blobs):
            # A resume will see that no record holds the example, and will save it again.
            record.input, record.input_blobs, record.whole = NULL, None, "unknown"
        if record.input != NULL and not record.repeat:
            self._copied_inputs.add((record.key, entry.whole))
        self._append(identity, source, record)

    def _copy_scores(
        self, choice: Choice, best: Candidate, candidates: list[Candidate], steps: StepCopier
    ) -> list[ScoreRecord]:
        """Copy the scores that any part has for an output equal to the best, with their steps."""
        if type(best.entry) is not OutputEntry:
            return []
        equal = [c for c in candidates if getattr(c.record, "output", None) == best.record.output]
        copies = []
        for kind, (source, output, _), entry in choice.scores(equal):
            score = read_score(source.rules, output, entry)
            score.is_earlier_work = bool(entry.position) and source.rules.is_earlier_work(entry)
            steps.copy(source, in_log_order(of_score(source.rules, output, score, entry.position)))
            copies.append(score_for(best.record, score, kind.whole, scorer=kind.scorer))
            self._journal.append(copies[-1])
        return copies

    def _append(self, identity: str, source: Source, record: Any) -> None:
        """Append a copy of a result or a step, with the ids that the merged run has."""
        made_by, variant = identity_of(record), record.identity[IDENTITY_DIGITS:]
        if made_by in source.rules.header.accepts:
            # With a variant, the record counts for the identity but is still shown as kept.
            record.identity = f"{identity}.{made_by[:8]}"
        else:
            record.identity = source.part.merged_id(made_by) + variant
        if isinstance(record, StepEntry):
            record.scorer = source.part.merged_id(record.scorer)
        self._records.append(record, source.rules.read_blob)

    # What belongs to no one identity

    def _copy_example(self, example: ExampleId) -> None:
        """Copy an example that a part has recorded by itself, or that no copied result holds."""
        for part in self._plan.parts:
            rules = part.view.rules
            for holder in self._holders(part, example):
                stored = rules.read(holder.position).input
                if stored != NULL and rules.are_intact(holder.input_blobs):
                    record = ExampleRecord(example.key, example.hash, example.whole)
                    record.input, record.input_blobs = stored, holder.input_blobs
                    self._records.copy_blobs(record.input_blobs, rules.read_blob)
                    self._journal.append(record)
                    return

    def _holders(self, part: Part, example: ExampleId) -> Iterator[ResultEntry | ExampleEntry]:
        key, rules = example.key, part.view.rules
        # Given an entry that has no record, `input_record` looks only at `example` records.
        entries = [ResultEntry(0, "", key, example.hash)]
        if (key, example.whole) not in self._copied_inputs:
            entries += part.index.chain(key)
        return filter(None, (rules.input_record(entry, example.whole) for entry in entries))

    def _copy_open_batches(self) -> None:
        """Copy the open batches, so that the new run collects them and submits nothing again."""
        parts = self._plan.parts
        latest = latest_batches(*(part.index for part in parts))
        batches = {name: replace(batch) for name, batch in latest.items() if not batch.is_closed}
        requests: dict[str, tuple[Source, StepEntry]] = {}
        for part in parts:
            source = Source(part, Rules(part.index, replace(part.view.header, accepts=[])))
            for entries in part.index.all.requests.values():
                requests |= {e.id: (source, e) for e in entries if batch_of(e.id) in batches}
        for source, entry in requests.values():
            slot = slot_of(entry.key, entry.repeat)
            if not self._selection.has_work(identity_of(entry), slot):
                if all(step.id != entry.id for step in source.part.index.steps(slot)):
                    self._journal.append(self._blank_request(entry))
                continue
            request = source.rules.read(entry.position)
            work = Discarded.SCORER_STEPS if entry.scorer else Discarded.TASK_STEPS
            # A request that a rerun has voided is collected for its cost, and answers no call.
            if entry.generation < source.rules.min_generation(identity_of(entry), slot, work):
                request.call = ""
            self._append(self._plan.present.identity, source, request)
        if batches:
            self._journal.append_control(*batches.values())

    def _blank_request(self, entry: StepEntry) -> RequestRecord:
        """Return a request that belongs to no example, so that only its reply's cost is saved."""
        request = RequestRecord(self._plan.present.identity, "", "", call=entry.id, id=entry.id)
        request.function, request.model = entry.function, entry.model
        request.scorer_name = entry.scorer_name
        return request

    def _copy_limits_on_inheritance(self) -> None:
        """Keep a revision from inheriting, from another revision, what a rerun has thrown away."""
        limits = {}
        for part in self._plan.parts:
            for rerun in self._for_remaining_keys(r for _, r in part.index.control_records(Rerun)):
                if rerun.scores_of:
                    limit = replace(rerun, order=0, id=MERGED, identities=[""])
                    limit.steps_of = part.merged_ids(rerun.steps_of)
                    limit.scores_of = part.merged_ids(rerun.scores_of)
                    limits[repr(limit)] = limit
        if limits:
            self._journal.append_control(*limits.values())

    def _copy_spending(self) -> None:
        """Carry over what each writer paid, once, even if several parts hold copies of its work."""
        identity = self._plan.present.identity
        self._records.cancel_seconds(identity)
        totals = [part.index.totals for part in self._plan.parts]
        for payer in sorted({p for one in totals for p in [*one.seconds, *one.spending.by_payer]}):
            sizes = {t: (t.seconds[payer], sum(t.spending.total([payer]).values())) for t in totals}
            fullest = max(totals, key=sizes.__getitem__)
            blank = Attempt(identity, "", "", keep_steps=True, payer=payer)
            if seconds := fullest.seconds[payer]:
                self._journal.append(replace(blank, seconds=seconds))
            for share, usage in fullest.spending.shares([payer]):
                spent = replace(blank, spent=usage, scorer_name=share.scorer, model=share.model)
                self._journal.append(spent)
