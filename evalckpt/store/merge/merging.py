"""Makes a new run from all that still counts in other runs, its *parts*, which are only read.

Every revision reads as it did in the parts, and resuming the new run repeats no call that a part
has paid for. What a rerun has replaced is left out. The order of the parts changes nothing.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from evalckpt.errors import BadInput
from evalckpt.fs import Storage
from evalckpt.fs.lock import Lock
from evalckpt.log.files import WriterId
from evalckpt.records.schema import End, Header, MetricsRecord
from evalckpt.store import folder
from evalckpt.store.ids import Ids
from evalckpt.store.index.index import Index
from evalckpt.store.merge.copier import Copier
from evalckpt.store.merge.plan import MergedRevision, MergePlan, check_same_settings
from evalckpt.store.merge.selection import Selection
from evalckpt.store.read.metrics import (
    basis_of,
    have_same_results,
    last_metric_names,
    stored_metrics,
)
from evalckpt.store.read.revisions import Revision
from evalckpt.store.read.rules import Rules
from evalckpt.store.read.view import View
from evalckpt.store.write.journal import Journal
from evalckpt.store.write.snapshots import Snapshots


def merge(out: Storage, runs: Sequence[View]) -> None:
    check_same_settings(runs)
    plan = MergePlan(runs, Selection())
    plan.present.check_same_examples()
    if any(folder.is_inside(out, run.storage) for run in runs) or any(out.list()):
        raise BadInput(f"{out.label} is in use. Merge into a new folder, outside the runs.")
    write_copy(out, plan)


def write_copy(out: Storage, plan: MergePlan) -> None:
    for part in plan.parts:
        part.view.verify()  # This reads the blobs concurrently, which matters on a slow bucket.
    folder.write_marker(out)
    lock = Lock(out, plan.present.header.lock)
    try:
        _MergeWriter(out, plan).write()
    finally:
        lock.release()


class _MergeWriter:
    """Writes a merged run, with one writer for each scoring of each revision.

    A revision reads with the dataset, the metrics and the end record of its last writer, so each
    needs a writer. The present revision's writer holds all the work. It has the highest epoch but
    is written first, so that a merge which fails never leaves an earlier revision as the present.
    """

    def __init__(self, out: Storage, plan: MergePlan) -> None:
        self._plan = plan
        self._index = Index(out)
        self._has_earlier_work = any(part.view.rules.earlier_writers for part in plan.parts)
        self._earlier = [revision for revision in plan.listed if revision is not plan.present]
        # Once a writer has seen the end of a dataset, all later writers' totals count as known.
        self._earlier.sort(key=lambda revision: revision.has_ended)
        self._history = plan.history()  # These headers go to the writer with the lowest epoch.
        before = [] if self._earlier else self._history
        self._journal = self._new_journal(self._index, *before, plan.present.header)
        self._journal.writer = WriterId.after(len(self._earlier))

    def _new_journal(self, index: Index, *headers: Header) -> Journal:
        marked = (replace(one, has_earlier_work=self._has_earlier_work) for one in headers)
        return Journal(index, *marked)

    def write(self) -> None:
        plan, journal, end = self._plan, self._journal, None
        try:
            for examples in plan.former_datasets():
                journal.record_dataset(Ids(examples), {}, ended=False, replaces=True)
            self._write_dataset(journal, plan.present)
            Copier(self._index, journal, plan).copy_all()
            journal.sync_all()
            self._write_earlier_revisions()
            self._write_metrics(journal, plan.present)
            ends = [old for part in plan.parts for old in part.index.ends().values()]
            finished = sorted({rerun for old in ends for rerun in old.finished})
            end = End(0, finished, plan.present.was_interrupted)
        finally:
            journal.close(end)
        Snapshots(self._index, journal).take(is_last=True)

    def _write_earlier_revisions(self) -> None:
        before = self._history
        # An index takes only one writer as its own, and reads the files of all others.
        index = Index(self._index.storage)
        for revision in self._earlier:
            journal, end = self._new_journal(index, *before, revision.header), None
            try:
                self._write_dataset(journal, revision)
                self._index.refresh(skip=self._journal.writer)
                self._write_metrics(journal, revision)
                end = End(0, stopped=revision.was_interrupted)
            finally:
                journal.close(end)
            self._index.refresh(skip=self._journal.writer)
            before = []

    def _write_dataset(self, journal: Journal, revision: MergedRevision) -> None:
        # If an earlier revision said `ended`, the present one's total would count as known too.
        ended = revision.has_ended and self._plan.present.has_ended
        ids = Ids(list(revision.examples.values()))
        journal.record_dataset(ids, revision.columns(), ended, replaces=True)

    def _write_metrics(self, journal: Journal, revision: MergedRevision) -> None:
        """Copy the metrics of a part whose results are exactly those of the merged revision."""
        header = revision.header
        merged = View(Rules(self._index, header), revision=Revision(0, header, journal.writer))
        for view in revision.views.values():
            if (metrics := stored_metrics(view, view.rows)) and have_same_results(view, merged):
                journal.append_control(MetricsRecord(0, basis_of(merged, merged.rows), metrics))
                return
        if last_metric_names(merged):  # An earlier writer's metrics must not show here.
            journal.append_control(MetricsRecord(0, "", {}))
