"""Makes a new run from all that still counts in other runs, its *parts*, which are only read.

Every revision reads as it did in the parts, and resuming the new run repeats no call that a part
has paid for. What a rerun has replaced is left out. The order of the parts changes nothing.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

from msgspec.structs import replace

from evalckpt.errors import BadInput
from evalckpt.fs import Storage
from evalckpt.fs.lock import Lock
from evalckpt.log.files import WriterId
from evalckpt.records.schema import End, Header, LabelRecord, MetricsRecord, encode
from evalckpt.store import folder
from evalckpt.store.examples import slot_of
from evalckpt.store.ids import Ids
from evalckpt.store.index.index import Index
from evalckpt.store.index.label_files import write_labels
from evalckpt.store.merge.copier import Copier
from evalckpt.store.merge.plan import MergedRevision, MergePlan, check_same_settings
from evalckpt.store.merge.selection import Selection
from evalckpt.store.read.decisions import decision_record, still_holds, stored_decision
from evalckpt.store.read.labels import Label, latest_labels
from evalckpt.store.read.metrics import (
    basis_of,
    have_same_results,
    last_metric_names,
    stored_metrics,
)
from evalckpt.store.read.revisions import Revision
from evalckpt.store.read.rules import Rules
from evalckpt.store.read.run_reader import RunReader
from evalckpt.store.read.view import View
from evalckpt.store.write.journal import Journal
from evalckpt.store.write.snapshots import Snapshots
from evalckpt.text import brief, count, tell

_MOST_NAMED = 50


def merge(out: Storage, runs: Sequence[View]) -> None:
    check_same_settings(runs)
    plan = MergePlan(runs, Selection())
    plan.present.check_same_examples()
    if any(folder.is_inside(out, run.storage) for run in runs) or any(out.list()):
        raise BadInput(f"{out.label} is in use. Merge into a new folder, outside the runs.")
    write_copy(out, plan)
    if len(labelled := [run for run in runs if run.rules.labels]) > 1:
        _report_conflicts(RunReader(out).view(), labelled)


def write_copy(out: Storage, plan: MergePlan) -> None:
    for part in plan.parts:
        part.view.verify()  # This reads the blobs concurrently, which matters on a slow bucket.
    folder.write_marker(out)
    lock = Lock(out, plan.present.header.lock)
    try:
        # Labels go first, so that a copy that fails never shows a score without its label.
        _copy_labels(out, plan)
        _MergeWriter(out, plan).write()
    finally:
        lock.release()


def _copy_labels(out: Storage, plan: MergePlan) -> None:
    """Copy every label, also those that do not count now: an output may come back."""
    given = (some for part in plan.parts for some in part.view.rules.labels.values())
    labels = {label for some in given for label in some if plan.selection.has_key(label.key)}
    write_labels(out, sorted(labels, key=encode))


def _report_conflicts(merged: View, parts: list[View]) -> None:
    """Name each output whose label has lost to one that was given without knowing of it."""
    conflicts: dict[str, dict[str, None]] = defaultdict(dict)
    for part in parts:
        for label in part.labels():
            key, repeat, score = label.key, label.repeat, label.score
            if not merged.entries_of(key)[repeat:]:
                continue
            lost, kept = (_latest_label(view, label) for view in (part, merged))
            if not (lost and kept) or lost.output != kept.output or lost.value == kept.value:
                continue
            slot = slot_of(key, repeat)
            if not any({lost, kept} <= one.rules.labels.get(slot, set()) for one in parts):
                name = repr((key, repeat) if merged.has_repeats else key)
                value = "no label" if kept.value is None else kept.value
                conflicts[score][f"{brief(name)} keeps {value}"] = None
    for score, found in conflicts.items():
        more = f", and {len(found) - _MOST_NAMED:,} more" if len(found) > _MOST_NAMED else ""
        tell(
            f"The runs have different labels for {brief(score)} on {count(len(found), 'output')}: "
            f"{', '.join(islice(found, _MOST_NAMED))}{more}. Label them again in {merged.label} "
            "if that is wrong."
        )


def _latest_label(view: View, label: Label) -> LabelRecord | None:
    entry = view.entries_of(label.key)[label.repeat]
    return latest_labels(view.rules, entry, view.whole(entry)).get(label.score)


class _MergeWriter:
    """Writes a merged run, with one writer for each scoring of each revision.

    A revision reads with the dataset, the metrics and the end record of its last writer, so each
    needs a writer. The present revision's writer holds all the work. It has the highest epoch but
    is written first, so that a merge which fails never leaves an earlier revision as the present.
    """

    def __init__(self, out: Storage, plan: MergePlan) -> None:
        self._plan = plan
        self._index = Index(out)
        self._index.label_files.refresh()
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
            self._write_decision(journal, plan.present)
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
                self._write_decision(journal, revision)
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

    def _merged_view(self, journal: Journal, revision: MergedRevision) -> View:
        header = revision.header
        return View(Rules(self._index, header), revision=Revision(0, header, journal.writer))

    def _write_metrics(self, journal: Journal, revision: MergedRevision) -> None:
        """Copy the metrics of a part whose results are exactly those of the merged revision."""
        merged = self._merged_view(journal, revision)
        for view in revision.views.values():
            if (metrics := stored_metrics(view, view.rows)) and have_same_results(view, merged):
                journal.append_control(MetricsRecord(0, basis_of(merged, merged.rows), metrics))
                return
        if last_metric_names(merged):  # An earlier writer's metrics must not show here.
            journal.append_control(MetricsRecord(0, "", {}))

    def _write_decision(self, journal: Journal, revision: MergedRevision) -> None:
        """Copy a part's decision if the results that led to it are kept, and none are added."""
        merged = self._merged_view(journal, revision)
        for view in revision.views.values():
            if (decision := stored_decision(view)) and still_holds(decision, view, merged):
                journal.append_control(decision_record(merged, decision))
                return
