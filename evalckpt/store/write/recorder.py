"""A run that is open for writing: its lock, its settings, its dataset and its journal."""

import itertools
import os
from contextlib import closing
from functools import cached_property
from typing import Any

from msgspec import Raw

from evalckpt.errors import EvalckptError, StorageError
from evalckpt.fs import Storage, StorageOptions
from evalckpt.fs.lock import Lock
from evalckpt.log.reader import Damage
from evalckpt.records import schema
from evalckpt.records.encoding import Packed, pack
from evalckpt.records.example_credentials import ExampleCredentials
from evalckpt.records.schema import Header, OutputEntry, ResultEntry, Usage
from evalckpt.store import folder
from evalckpt.store.examples import ExampleId, Shard, lock_name_of, slot_of
from evalckpt.store.ids import Ids
from evalckpt.store.index.file_table import FileChecker
from evalckpt.store.index.index import Index
from evalckpt.store.read.costs import spent_by_shard
from evalckpt.store.read.dataset import (
    Columns,
    Known,
    RecordedDataset,
    overlay,
)
from evalckpt.store.read.headers import current_header
from evalckpt.store.read.resolver import Resolver
from evalckpt.store.read.rules import Rules
from evalckpt.store.read.run_reader import is_being_written
from evalckpt.store.read.view import View
from evalckpt.store.rows import DatasetPass
from evalckpt.store.settings.equivalent_hashes import EquivalentHashes
from evalckpt.store.settings.reconciliation import Reconciliation, Settings
from evalckpt.store.write import reruns
from evalckpt.store.write.adopter import Adopter
from evalckpt.store.write.batches import Batches
from evalckpt.store.write.inbox import Address, Inbox
from evalckpt.store.write.journal import Journal
from evalckpt.store.write.outcomes import Assignment, Outcome
from evalckpt.store.write.snapshots import Snapshots
from evalckpt.store.write.user_files import UserFiles
from evalckpt.text import warn

FINISHED_AT_ONCE = 128  # Finished examples are dealt with in batches, which is quicker.


class Recorder:
    """Opens a run for a `PerExampleCheckpointer`, and records all but results and scores.

    A record is durable once `sync` has returned.
    """

    def __init__(
        self,
        storage: Storage,
        settings: Settings,
        shard: Shard | None,
        dry_run: bool = False,
        rows: DatasetPass | None = None,
    ) -> None:
        """With `rows`, an imported run is refused if none of its examples is among them."""
        self.storage = storage
        self.secrets = settings.secrets
        self.credentials = ExampleCredentials(self.secrets)
        if rows:
            self.keep_secrets_of(rows)
        self.survives_kills = storage.can_append  # whether an unsynced record survives a kill
        self.inbox = Inbox(storage)
        self.shard = shard
        self._dry_run = dry_run
        self._index = index = Index(storage, shard)
        self.spending = index.totals.spending
        self._run_lock: Lock | None = None
        self._known: Known | None = None
        self._finished: list[ExampleId] = []
        # The examples that `until` was given, once it has decided. Their rerun is then finished.
        self.decided_keys: set[schema.Key] = set()
        self.new_id = itertools.count(int.from_bytes(os.urandom(6), "big")).__next__
        # Every check that can refuse the run comes before the first write.
        unmarked = folder.needs_marker(storage)
        index.refresh()
        checker = FileChecker(index.user_files, settings.project, storage.address)
        agreed = Reconciliation(index, settings, checker)
        lock_name = lock_name_of(shard)
        if not dry_run:
            if unmarked:
                folder.write_marker(storage)
            self._run_lock = Lock(storage, lock_name)
        try:
            if not dry_run and index.refresh():  # The lock's last holder may have just finished.
                agreed = Reconciliation(index, settings, checker)
            header, self.notes = agreed.header, agreed.notes
            self.scorer_salts = agreed.scorer_salts
            header.lock = lock_name
            self.rules = Rules(index, header)
            self._check_earlier_writers(lock_name)
            if agreed.warning:
                warn(agreed.warning)
            self._journal = Journal(index, header, dry_run=dry_run)
            self.append = self._journal.append
            self._snapshots = Snapshots(index, self._journal)
            self.keep_snapshot = self._snapshots.take_if_due
            self.user_files = UserFiles(self.rules, self._journal, checker)
            self.batches = Batches(index, self._journal, shard)
            self.adopter = Adopter(
                self.rules,
                self._journal,
                self.new_id,
                self.store_blobs,
                settings.on_change == "keep",
            )
            if rows and header.adopts and header.identity not in index.identities_with_work():
                self.adopter.check(rows)
        except BaseException:
            self._unlock()
            raise
        try:
            if agreed.is_new:
                self._journal.begin()
            for record in (*agreed.inherited, *checker.seen.values()):
                self.user_files.record(record)
        except BaseException:
            self.finish(died=True)
            raise

    def _check_earlier_writers(self, lock_name: str) -> None:
        """Find out whether the last writer crashed, and sync the files that it left unsynced."""
        index = self._index
        ended, writers, headers = index.ends(), index.writers(), index.control_records(Header)
        same_work = [writer for writer, header in headers if header.lock == lock_name]
        # Another shard of the same count that has not ended may simply be at work.
        count = lock_name.rpartition("-")[2]
        siblings = {writer for writer, header in headers if header.lock.endswith(f"-{count}")}
        last = max(same_work or set(writers) - siblings, default=None)
        has_died = last is not None and last not in ended
        self.is_first_writer = not writers
        self.has_saved_work = index.totals.has_work
        self.follows_crash = has_died or any(
            map(self.rules.in_flight_records, index.totals.flights)
        )
        self.follows_early_crash = has_died and last not in index.totals.stamps  # before any output
        names = [name for w in writers if w not in ended for name in index.file_names(w)]
        if names and not self._dry_run:
            index.storage.settle(*names, folder.LOG, folder.COPIES, folder.BLOBS, "")

    def damage(self) -> tuple[list[Damage], list[Damage]]:
        """Return the damage that has been met so far, and the unfinished writes."""
        return self._index.damage()

    @property
    def has_repeats(self) -> bool:
        return self._index.totals.has_repeats

    def spent_by_shard(self) -> Usage:
        return spent_by_shard(self._index, self.shard)

    # The dataset

    @property
    def known(self) -> Known:
        """The dataset as a reader would now see it."""
        if self._known is None:
            self._known = RecordedDataset(self._index).by_key()
        return self._known

    def holds_dataset(self, ids: Ids) -> bool:
        recorded = RecordedDataset(self._index)
        names = recorded.chunk_names()
        return recorded.ended and bool(names) and names == ids.chunk_names()

    @cached_property
    def resolver(self) -> Resolver:
        """Fills the result table. Record any rerun first, and the dataset before `lay_out`."""
        return Resolver(self.rules)

    def keep_secrets_of(self, rows: DatasetPass) -> None:
        """Keep these rows' credentials out of errors, including those of rows not yet read."""
        self.secrets += rows.credentials.secrets
        rows.credentials.secrets = self.secrets

    def pack_example(self, row: Any, lenient: bool = True) -> Packed:
        return pack(row, "the example", lenient, self.credentials)

    def recognise(self, rows: DatasetPass, is_loop: bool = False) -> None:
        """Give each unchanged row the id that the run has for it, even if its hash has changed."""
        if self.has_saved_work:
            rows.use_known_ids(EquivalentHashes(self.rules, self.known, rows, is_loop).known_id)

    def record_dataset(self, ids: Ids, columns: Columns, *, ended: bool, replaces: bool) -> None:
        """Record a pass over the dataset, unless a reader would see the same without it."""
        recorded = RecordedDataset(self._index)
        if recorded.ended or not ended:
            if recorded.chunk_names() == ids.chunk_names():
                return
            before = recorded.by_key()
            after = list(ids if replaces else overlay(ids, before).values())
            if after == list(before.values()) and (
                not replaces or recorded.least_size <= len(after)
            ):
                return
        if reordering := recorded.reordering(ids):
            names, sequence = reordering
            self._journal.append_control(
                schema.Dataset(0, names, len(ids), ended, replaces, sequence)
            )
        else:
            self._journal.record_dataset(ids, columns, ended, replaces)
        self._known = None

    def notice(self, example: ExampleId, row: Any, lenient: bool = False) -> None:
        """Record that an example has changed, ahead of the record of the whole dataset."""
        key, before = example.key, self.known.get(example.key, example)
        if before != example:
            # An output that was saved with no input is bound to the first example with its key.
            slots = [
                slot_of(key, repeat) for repeat in range(self._index.of(key).repeats.get(key, 1))
            ]
            unbound = [e for slot in slots if not before.hash and (e := self.rules.entry(slot, ""))]
            self.record_example(example, self.pack_example(row, lenient), True, unbound)
            self.known[key] = example

    def record_example(
        self,
        example: ExampleId,
        row: Packed,
        loose: bool = False,
        binds: list[ResultEntry] | None = None,
    ) -> None:
        record = schema.ExampleRecord(example.key, example.hash, example.whole, loose)
        record.binds = [(entry.repeat, entry.id) for entry in binds or ()]
        record.input, record.input_blobs = Raw(row.json), self.store_blobs(row)
        self._journal.append(record)

    def begin_rerun(self, targets: list[reruns.Target], scores_only: bool) -> bool:
        """Set outputs or scores back to pending. Return whether this continues an open rerun."""
        rules, index = self.rules, self._index
        begun = self._open_reruns().continued_by(set(targets), scores_only)
        targets = [target for target in targets if target not in begun]
        generations = [rerun.generation for _, rerun in index.control_records(schema.Rerun)]
        generations += (rules.generation(slot_of(*target)) for target in targets)
        generation = 1 + max([index.totals.highest_generation, *generations])
        name = f"{self._journal.writer.id}-{generation}"
        if targets:
            rerun = reruns.new_rerun(rules, name, generation, scores_only, targets)
            self._journal.append_control(*reruns.split(rerun))
            rules.load_reruns()
        return bool(begun)

    def _open_reruns(self) -> reruns.OpenReruns:
        dataset = self.known if self.rules.open_reruns else {}
        return reruns.OpenReruns(self.rules, dataset, self.shard)

    # Work on one example

    def store_blobs(self, *values: Packed) -> list[str] | None:
        """Store the values' blobs, and return their names. Only then may a record name them."""
        names: list[str] = []
        for value in values:
            for name, data in value.blobs.items():
                try:
                    if not self._index.blobs.is_stored(name):
                        self._journal.store_blob(name, data)
                except StorageError as error:
                    # This stops the run even if a task catches the error.
                    self._journal.fail(error)
                    raise
                names.append(name)
        return names or None

    def record_step(self, record: schema.StepRecord) -> None:
        """Append a step whose blobs are stored already."""
        self._journal.append(record)

    def record_attempt(
        self, work: Assignment, outcome: Outcome, name: str, is_blameless: bool = False
    ) -> None:
        """Record the cost of an attempt that gave no result, unless the run is closed by now.

        `name` is a scorer's, or empty for the task.
        """
        record = schema.Attempt(self.rules.stamp, work.id.key, work.id.hash, work.repeat)
        record.seconds, record.spent = outcome.seconds, outcome.spent or None
        record.generation, record.failed = work.generation, not (name or is_blameless)
        record.keep_steps, record.scorer_name = is_blameless or bool(name), name
        if (step_summary := outcome.step_summary) and not is_blameless:
            record.keep_steps, record.drops = step_summary.keep_steps, step_summary.drops
            if name:
                record.scorer, record.given = self.rules.header.scorers[name], step_summary.given
        if step_summary:
            record.reported = step_summary.reported
            record.failed &= not step_summary.starts_again
        if self._journal.is_open:
            self._journal.append(record)

    def record_spending(self, name: str, model: str, spent: Usage) -> None:
        """Record a cost that belongs to no step or result, unless the run is closed by now."""
        record = schema.Attempt(self.rules.stamp, "", "", spent=spent, keep_steps=True)
        record.scorer_name, record.model = name, model
        if self._journal.is_open:
            self._journal.append(record)

    @property
    def is_open(self) -> bool:
        return self._journal.is_open

    def record_in_flight(self, work: Assignment, began: bool, alone: bool = False) -> None:
        example, stamp = work.id, self.rules.stamp
        self._journal.append(
            schema.InFlight(
                stamp, example.key, example.hash, began, work.repeat, work.generation, alone
            )
        )

    def finish_example(self, example: ExampleId) -> None:
        """Say that no job is left for an example. Later its rows are filled and it is unloaded."""
        self._finished.append(example)
        if len(self._finished) >= FINISHED_AT_ONCE:
            examples, self._finished = self._finished, []
            self.resolver.fill(examples)
            self._journal.unload_when_saved([example.key for example in examples])

    def record_metrics(self, basis: str, metrics: dict[str, schema.StoredMetric]) -> None:
        self._journal.append_control(schema.MetricsRecord(0, basis, metrics))

    def record_decision(self, record: schema.DecisionRecord) -> None:
        self._journal.append_control(record)

    # Workers' steps

    def address(self, options: StorageOptions) -> Address:
        self._journal.begin()
        storage = self._index.storage
        return Address(storage.address, options, self._journal.writer.id)

    def has_step(self, step: schema.StepEntry) -> bool:
        saved = self._index.of(step.key).steps.get(slot_of(step.key, step.repeat), ())
        return any(other.id == step.id for other in saved)

    # Durability

    @property
    def failure(self) -> EvalckptError | None:
        """The error after which nothing more can be saved, if there has been one."""
        return self._journal.failure

    @property
    def refusal(self) -> EvalckptError | None:
        """The error after which no new work should begin. Work in flight may still be saved."""
        return self._journal.failure or self._journal.refusal

    def begin(self) -> None:
        """Create this writer's files, which otherwise happens at its first record."""
        self._journal.begin()

    def is_ready(self) -> bool:
        """Whether `wait_until_ready` would return at once."""
        journal = self._journal
        return journal.log is not None and journal.refusal is None and journal.log.keeps_up()

    def wait_until_ready(self) -> None:
        """Raise unless a call's result could be saved, and wait if the storage lags."""
        self._journal.check()

    def record_counts(self) -> tuple[int, int]:
        """How many records have been appended, and how many of those are durable."""
        log = self._journal.log
        return (log.appended, log.saved) if log else (0, 0)

    def sync(self) -> None:
        self._journal.sync()

    def abandon(self) -> None:
        """Stop waiting for a storage that does not answer. Any thread may call this."""
        self._journal.abandon()
        self._snapshots.abandon()

    def unsaved_outputs(self) -> int:
        index, own, log = self._index, self._journal.writer, self._journal.log
        if log is None or log.saved == log.appended:
            return 0
        entries = [entry for entry in list(index.loaded_results()) if type(entry) is OutputEntry]
        return sum(
            index.order(entry.position) > (own, log.last_saved_position) for entry in entries
        )

    # The end

    def finish(self, *, stopped: bool = False, died: bool = False) -> None:
        """Close the run. `stopped` says that its work was cut short."""
        end = None
        try:
            if not died and not self.failure:
                if self.shard and not stopped and self.rules.open_reruns:
                    self._index.refresh(skip=self._journal.writer)  # Other shards share the rerun.
                end = schema.End(
                    0, [] if stopped else self._open_reruns().finished(self.decided_keys), stopped
                )
        finally:
            try:
                with closing(self._snapshots):
                    self._journal.close(end)
                if end and self._snapshots.is_behind and not self._dry_run:
                    if self.shard and not stopped:
                        self._index.refresh(skip=self._journal.writer)
                    self._snapshots.take(is_last=True)
            finally:
                self._unlock()

    def _unlock(self) -> None:
        if self._run_lock:
            self._run_lock.release()
            self._run_lock = None

    def view(self) -> View:
        """The run as it is now, with what other shards have written meanwhile.

        It has the labels that the run had when it was opened, since `until` has used those.
        """
        rules, index, own = self.rules, self._index, self._journal.writer
        if self.shard:
            index.refresh(skip=own)
            rules = Rules(index, rules.header, rules.labels)
            if current_header(index).identity != rules.header.identity:
                warn(
                    f"Another writer has started {index.storage.label} with different settings. "
                    "The results are kept apart, and readers now see that writer's. Start every "
                    "shard with the same config and task."
                )
        return View(rules, is_being_written(index), own)
