"""The driver's side of steps: it finds saved ones in the log, and puts new ones there."""

import os
from collections.abc import Iterable, Sequence

from evalckpt.inspection.steps import ANY_FILE, StepInspector
from evalckpt.records.encoding import Packed, digest
from evalckpt.records.schema import Head, StepHead, StepRecord, Usage
from evalckpt.runner.job.files import FileTracker, owner_of
from evalckpt.runner.job.gate import Gate
from evalckpt.runner.job.limits import SCORER, TASK, Meter, Ticket
from evalckpt.runner.job.shelf import OWN, Replayable, Shelf, Stock
from evalckpt.runner.plan.planner import Job
from evalckpt.store.examples import Shard, in_shard, slot_of
from evalckpt.store.read.replays import Replays, Work, identity_of
from evalckpt.store.read.steps import of_score, with_inner_steps
from evalckpt.store.values import Verdict, add_usage
from evalckpt.store.write.inbox import Parcel
from evalckpt.store.write.outcomes import Outcome, Trail
from evalckpt.store.write.recorder import Recorder


class Keeper:
    """For the task, whose `name` is empty, or for one scorer."""

    def __init__(
        self,
        recorder: Recorder,
        replays: Replays,
        gate: Gate,
        name: str,
        files: FileTracker | None,
        inspector: StepInspector | None,
    ) -> None:
        self.recorder = recorder
        self.replays = replays
        self.gate = gate
        self.files = files
        self.inspector = inspector
        self.owner = owner_of(recorder, name)
        self.scorer = self.owner if name else ""
        self.salt = recorder.scorer_grounds.get(name, "")
        self.name = name
        shares = recorder.spending.shares()
        has_paid = any(share.scorer == name and not share.model for share, _ in shares)
        # In a suite, a run that has not begun may find the budget used up by the others.
        is_new = not name and not recorder.has_saved_work
        self.meter = Meter(SCORER if name else TASK, may_pay=has_paid or is_new)

    def ticket(self, job: Job, size: int, is_one_job: bool) -> Ticket:
        collects = self.recorder.batches.has_requests(job.id.key, job.repeat)
        return Ticket(self.meter, size, id(job) if is_one_job and not self.name else None, collects)

    def shelf(self, job: Job, output: Packed) -> "DriverShelf":
        return DriverShelf(self, job, output)

    def lender_of(self, step: StepHead) -> str:
        return step.scorer or identity_of(step)

    def files_under(self, lender: str, reader: str) -> str:
        """The owner of the files that a step rests on."""
        return lender if reader == ANY_FILE else f"{lender}+{reader}"

    def prepare(self, job: Job, parcel: Parcel) -> None:
        record, files = parcel.record, self.files
        self.recorder.store_blobs(Packed(b"", parcel.blobs))
        if files and record.reader:
            owner = self.files_under(self.owner, record.reader)
            if parcel.lender:
                files.inherit(self.files_under(parcel.lender, record.reader), owner)
            else:
                record.files = files.settle(job)
                files.give_to_steps(owner, parcel.read)

    def keep_score(self, job: Job, head: Head, output: Packed) -> bool:
        """Copy the verdict on an equal output of an earlier revision, if there is one."""
        rules = self.recorder.rules
        for earlier, mark in self.replays.earlier_scores(head, job.id.whole, self.name):
            if bytes(rules.read(earlier.position).output) != output.json:
                continue
            outcome = Outcome(Verdict(mark.value), files=mark.files)
            if mark.position:
                score = rules.read(mark.position)
                outcome.value = Verdict(mark.value, score.explanations, None, mark.no_answer)
                outcome.usage = score.usage
                steps = [record for record, _ in of_score(rules, earlier, score, mark.position)]
                if steps:
                    for parcel in map(self.shelf(job, output).copy_of, reversed(steps)):
                        self.recorder.record_step(parcel.record)
                outcome.trail = Trail(score.steps or [], given=score.given)
            self.recorder.record_score(job, head, self.name, outcome)
            return True
        return False


class DriverShelf(Shelf):
    def __init__(self, keeper: Keeper, job: Job, output: Packed) -> None:
        rules, slot = keeper.recorder.rules, slot_of(job.id.key, job.repeat)
        given = digest([job.id.whole, output.json])[:16] if keeper.scorer else ""
        blank = StepRecord(rules.stamp, job.id.key, job.id.hash, "", job.repeat)
        blank.generation = max(job.generation, keeper.replays.newest_rerun(slot))
        blank.scorer, blank.given, blank.scorer_name = keeper.scorer, given, keeper.name
        blank.retried = not keeper.scorer and rules.has_failed(slot, job.id.hash)
        super().__init__(blank, keeper.salt, keeper.inspector)
        self._keeper, self._job, self._rules = keeper, job, rules
        work = Work(slot, job.id.hash, keeper.scorer, given)
        self.limits, self.refusals = keeper.gate.limits, (job.refusals or {}).get(keeper.name, {})
        self.has_batches = keeper.recorder.batches.has_requests(job.id.key, job.repeat)
        if self.has_batches:
            self._find_requests(work)
        own, lent = keeper.replays.usable(work)
        self._own = {step.call: step for step in own}
        self._lent: dict[tuple[str, str], list[StepHead]] = {}
        for step in reversed(lent):
            self._lent.setdefault((step.call, step.function), []).append(step)

    def _find_requests(self, work: Work) -> None:
        recorder = self._keeper.recorder
        own, lent = self._keeper.replays.usable(work, in_batches=True)
        for request, function in [*((r, r.function) for r in lent), *((r, OWN) for r in own)]:
            if recorder.batches.is_open(request.id) and not recorder.has_step(request):
                self.tickets[request.call, function] = request.id

    def is_stopping(self) -> bool:
        return self._keeper.gate.is_stopping(Ticket(Meter()))

    def note_step(self) -> None:
        self._keeper.meter.has_steps = True

    def _load(self, step: StepHead, is_lent: bool) -> Replayable | None:
        keeper, files = self._keeper, self._keeper.files
        owner = keeper.files_under(keeper.lender_of(step), step.reader)
        if is_lent and files and step.reader and files.have_changed(owner):
            return None
        records = [record for record, _ in with_inner_steps(self._rules, step)]
        if not self._rules.are_sound(step.blobs):
            return None
        is_copied = is_lent or identity_of(step) != self._rules.header.identity
        read = files.paths_of(owner) if files and step.reader else ()
        return Replayable(records, keeper.lender_of(step) if is_copied else "", read)

    def _first(self, steps: Iterable[StepHead], is_lent: bool) -> Replayable | None:
        return next(filter(None, (self._load(step, is_lent) for step in steps)), None)

    def find(self, call: str, function: str) -> Replayable | None:
        own = self._load(self._own[call], False) if call in self._own else None
        return own or self._first(self._lent.get((call, function), ()), True)

    def stock(self) -> Stock:
        own = {call: self._load(step, False) for call, step in self._own.items()}
        lent = {key: self._first(steps, True) for key, steps in self._lent.items()}
        stock = Stock(os.urandom(12).hex(), self.blank, {}, {}, {}, self.refusals, self.tickets)
        stock.own.update((call, found) for call, found in own.items() if found)
        stock.lent.update((key, found) for key, found in lent.items() if found)
        for found in (*stock.own.values(), *stock.lent.values()):
            names = set(found.records[0].blobs or ()) - stock.blobs.keys()
            stock.blobs.update((name, self.read_blob(name)) for name in names)
        return stock

    def read_blob(self, name: str) -> bytes:
        return self._rules.read_blob(name)

    def wait_until_ready(self) -> None:
        self._keeper.gate.pass_step()

    def prepare(self, parcel: Parcel) -> None:
        self._keeper.prepare(self._job, parcel)

    def keep(self, parcel: Parcel) -> None:
        self._keeper.recorder.record_step(parcel.record)

    def note_replay(self, record: StepRecord) -> None:
        self.add_files(record.files)

    def add_files(self, files: dict[str, str] | None) -> None:
        if files and self._keeper.files:
            self._keeper.files.add_to(self._job, files)

    # For a try in a worker

    def left_in_inbox(self, stock: Stock) -> list[Parcel | None]:
        return list(self._keeper.recorder.inbox.of_try(stock.name))

    def take_in(self, stock: Stock, parcels: Sequence[Parcel | None]) -> Usage:
        """Gives what they spent."""
        recorder, spent = self._keeper.recorder, Usage()
        for parcel in filter(None, parcels):
            add_usage(spent, parcel.record.spent)
            self.prepare(parcel)
            self.keep(parcel)
        if parcels:
            recorder.sync()
        for number in range(len(parcels)):
            recorder.inbox.remove(f"{stock.name}-{number}")
        return spent


def take_in_leftovers(recorder: Recorder, files: FileTracker | None, shard: Shard | None) -> None:
    """Log the steps that workers finished for a driver that died before it could."""
    names = []
    for name, parcel in recorder.inbox.everything():
        if parcel and not in_shard(parcel.record.key, shard):
            continue
        names.append(name)
        # A copy of a lent step cost nothing, and is simply made again.
        if parcel and not (parcel.lender or recorder.has_step(parcel.record)):
            recorder.store_blobs(Packed(b"", parcel.blobs))
            if files and parcel.record.reader:
                parcel.record.files = files.as_they_were(parcel.opened)
            recorder.record_step(parcel.record)
    if names:
        recorder.sync()
    for name in names:
        recorder.inbox.remove(name)
