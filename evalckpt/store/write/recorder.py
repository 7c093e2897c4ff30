"""A run that is open for writing. `PerExampleCheckpointer` and `evaluate` both write through it."""

import itertools
import os
import warnings
from typing import Any

from msgspec import Raw

from evalckpt.errors import StorageError
from evalckpt.fs import Storage
from evalckpt.fs.lock import Lock
from evalckpt.records.encoding import Packed, pack
from evalckpt.records.schema import Dataset, End, ExampleRecord, Head, Header, Key, Rerun
from evalckpt.store import folder
from evalckpt.store.examples import Entry, Shard
from evalckpt.store.read.dataset import Known, RecordedDataset, overlay, to_chunks
from evalckpt.store.read.identity import Settings, reconcile
from evalckpt.store.read.index import Index, slot_of
from evalckpt.store.read.rules import Rules
from evalckpt.store.write.journal import Journal

_RERUN_TARGETS = 2048  # for each record, which keeps it under the size limit


class Recorder:
    def __init__(
        self, storage: Storage, settings: Settings, shard: Shard | None, dry_run: bool = False
    ) -> None:
        self.secrets = settings.secrets
        self.dry_run = dry_run
        self.index = index = Index(storage)
        self._lock: Lock | None = None
        self._known: Known | None = None
        self.new_id = itertools.count(int.from_bytes(os.urandom(6), "big")).__next__
        # Whatever can refuse comes before the first write.
        unmarked = folder.needs_marker(storage)
        index.refresh()
        header, is_new, switched = reconcile(index, settings)
        lock_name = f"shard-{shard[0]}-of-{shard[1]}" if shard else "all"
        if not dry_run:
            if unmarked:
                folder.write_marker(storage)
            self._lock = Lock(storage, lock_name)
        try:
            if not dry_run and index.refresh():  # The lock's last holder may have just finished.
                header, is_new, switched = reconcile(index, settings)
            header.lock = lock_name
            self.rules = Rules(index, header)
            self._look_back(lock_name)
            self._warn(switched)
            self.journal = Journal(index, header, dry_run)
        except BaseException:
            self._unlock()
            raise
        if is_new:
            try:
                self.journal.begin()
            except BaseException:
                self.close(None)
                raise

    def _look_back(self, lock_name: str) -> None:
        """See how earlier writers ended, and make durable what a killed one left unsynced."""
        index = self.index
        ended = index.ends()
        writers = index.writers()
        same_work = [w for w, header in index.steering(Header) if header.lock == lock_name]
        # The other shards of the same count may well be at work, which is no death.
        count = lock_name.rpartition("-")[2]
        siblings = {w for w, header in index.steering(Header) if header.lock.endswith(f"-{count}")}
        last = max(same_work or set(writers) - siblings, default=None)
        self.follows_death = last is not None and last not in ended
        self.follows_barren_death = self.follows_death and last not in index.identities
        names = [name for w in writers if w not in ended for name in index.file_names(w)]
        if names and not self.dry_run:
            index.storage.settle(*names, folder.LOG, folder.COPIES, folder.BLOBS, "")

    def _warn(self, switched: list[str]) -> None:
        if switched:
            warnings.warn(
                f"{self.index.storage.label}: the task reads {', '.join(switched)}, which changed. "
                "Saved outputs are kept, since an integer, flag or URL is often a rank, a port or "
                "a debug switch. If outputs depend on it, pass rerun=True once, or put it in "
                "config.",
                stacklevel=6,
            )

    # The dataset

    @property
    def known(self) -> Known:
        """The dataset as a reader would now see it."""
        if self._known is None:
            self._known = RecordedDataset(self.index).by_key()
        return self._known

    def record_dataset(self, entries: list[Entry], *, ended: bool, replaces: bool) -> None:
        """Writes nothing if a reader would see the same without it."""
        recorded = RecordedDataset(self.index)
        chunks = to_chunks(entries)
        names = [chunk.id for chunk in chunks]
        if recorded.ended or not ended:
            if recorded.chunk_names() == names:
                return
            before = recorded.by_key()
            after = entries if replaces else list(overlay(entries, before).values())
            if after == list(before.values()) and (
                not replaces or recorded.least_size <= len(after)
            ):
                return
        new = [chunk for chunk in chunks if chunk.id not in self.index.chunks]
        self.journal.steer(*new, Dataset(0, names, len(entries), ended, replaces))
        self._known = None

    def notice(self, entry: Entry, example: Any, lenient: bool = False) -> None:
        """Take in an example from a pass that has not ended, or not been recorded."""
        key = entry[0]
        before = self.known.get(key)
        if before is None or before == entry:
            return
        # An output that was saved with no input answers the first content that its key has.
        slots = [slot_of(key, repeat) for repeat in range(self.index.repeats.get(key, 1))]
        unbound = [h for slot in slots if not before[1] and (h := self.rules.head(slot, ""))]
        self.save_example(entry, pack(example, "the example", lenient), True, unbound)
        self.known[key] = entry

    def save_example(
        self, entry: Entry, example: Packed, loose: bool = False, binds: list[Head] | None = None
    ) -> None:
        key, content, whole = entry
        record = ExampleRecord(key, content, whole or content, loose, input=Raw(example.json))
        record.binds = [(head.repeat, head.id) for head in binds or ()]
        record.input_blobs = self.put_blobs(example)
        self.journal.append(record)

    # Results

    def put_blobs(self, *values: Packed) -> list[str] | None:
        """A blob is durable before the record that names it. Returns the names."""
        names: list[str] = []
        for value in values:
            if value.blobs:
                try:
                    self.index.blobs.put({} if self.dry_run else value.blobs)
                except StorageError as error:
                    self.journal.fail(error)  # It stops the run even if a task catches it.
                    raise
                names += value.blobs
        return names or None

    def rerun(self, targets: list[tuple[Key, int]], scores_only: bool) -> None:
        """Set outputs or scores back to pending, unless an unfinished rerun already has."""
        rules = self.rules
        begun = {t for r in rules.open_reruns if r.scores_only == scores_only for t in r.targets}
        targets = [target for target in targets if target not in begun]
        generations = [rerun.generation for _, rerun in self.index.steering(Rerun)]
        generation = 1 + max([0, *generations, *(rules.generation(slot_of(*t)) for t in targets)])
        name = f"{self.journal.writer.id}-{generation}"
        reruns = [
            Rerun(
                0, name, rules.identities, generation, scores_only, targets[n : n + _RERUN_TARGETS]
            )
            for n in range(0, len(targets), _RERUN_TARGETS)
        ]
        if reruns:
            self.journal.steer(*reruns)
        for rerun in reruns:
            rules.apply(rerun)

    def _unlock(self) -> None:
        if self._lock:
            self._lock.release()
            self._lock = None

    def close(self, end: End | None) -> None:
        try:
            self.journal.close(end)
        finally:
            self._unlock()
