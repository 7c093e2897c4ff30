"""A run laid out for readers: one row for each repeat of each example, in dataset order."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from evalckpt.fs import Storage
from evalckpt.log.files import WriterId
from evalckpt.log.reader import Damage as Damage
from evalckpt.records.schema import (
    BatchRecord,
    ErrorHead,
    Head,
    Header,
    Key,
    Mark,
    OutputHead,
    ScoreValue,
    Usage,
)
from evalckpt.store.examples import ExampleId, Shard, slot_of
from evalckpt.store.folder import COPIES, LOG, require_run
from evalckpt.store.read.batches import expected_cost, latest_batches
from evalckpt.store.read.costs import spent_by_shard
from evalckpt.store.read.dataset import RecordedDataset
from evalckpt.store.read.discovery import is_being_written
from evalckpt.store.read.headers import (
    current_header,
    differences,
    headers_of,
    is_same_scorer,
    task_changes,
)
from evalckpt.store.read.index import Index
from evalckpt.store.read.result import Pending, Result, Scores, flatten
from evalckpt.store.read.revisions import Revision, revision_of, revisions_of
from evalckpt.store.read.rules import Rules, has_given_up
from evalckpt.store.read.spending import Spending


@dataclass(frozen=True)
class Counts:
    """Each repeat counts. `total` is `None` until a pass over the dataset has ended."""

    total: int | None
    done: int
    failed: int
    pending: int


@dataclass(frozen=True)
class Recovery:
    """What a recovery pass found. Torn tails are normal after a crash; damage is not."""

    restored: int
    damaged: list[Damage]
    torn: list[Damage]


def count_rows(rows: list[Head], total: int | None) -> Counts:
    kinds = list(map(type, rows))
    done, failed = kinds.count(OutputHead), kinds.count(ErrorHead)
    return Counts(total, done, failed, (total or len(rows)) - done - failed)


class View:
    """`own` is the writer whose results are fresh rather than restored.

    With `revision`, it is the run as it was when those settings were last in use.
    """

    def __init__(
        self,
        rules: Rules,
        is_live: bool | None = False,
        own: WriterId | None = None,
        revision: Revision | None = None,
    ) -> None:
        self.revision = revision
        self.last_writer = revision and revision.last_writer
        self.rules = rules  # for the store alone
        self.header, self.storage = rules.header, rules.index.storage
        self.rows: list[Head] = []
        self._index = rules.index
        self._is_live = is_live
        self._own = own
        self._restored: int | None = None
        self._edited: dict[Key, str] = {}  # examples changed outside the task's inputs
        dataset = RecordedDataset(rules.index, self.last_writer)
        repeats, saved_repeats = rules.header.repeats, rules.index.repeats
        find, add = rules.head, self.rows.append
        usual = tuple(range(repeats or 0))
        for example in dataset:
            key = example.key
            for repeat in usual or range(saved_repeats.get(key, 1)):
                head = find((key, repeat) if repeat else key, example.hash)
                if head is None:
                    head = Pending(0, "", key, example.hash, repeat, example.whole)
                elif head.whole != example.whole:
                    self._edited[key] = example.whole
                add(head)
        least = dataset.least_size * (repeats or 1)
        self.total = max(len(self.rows), least) if dataset.ended else None

    def bookmark(self) -> Callable[[], "View"]:
        """Makes this view again, without what has been written since. It holds no result."""
        storage, header, is_live, own = self.storage, self.header, self._is_live, self._own
        revision, extent = self.revision, dict(self._index.files.sizes)
        for folder in (LOG, COPIES) if own else ():
            listed = storage.list(folder).files.items()
            extent |= {f"{folder}/{name}": n for name, n in listed if WriterId.of(name) == own}

        def reopen() -> View:
            require_run(storage)
            index = Index(storage)
            index.files.extent = extent
            index.refresh()
            return View(Rules(index, header), is_live, own, revision)

        return reopen

    def is_lower_better(self, score: str) -> bool:
        return any(f"{score}.".startswith(f"{name}.") for name in self.header.lower_is_better)

    @property
    def label(self) -> str:
        return self.storage.label if self.revision is None else self.label_of(self.revision)

    def label_of(self, revision: Revision) -> str:
        return f"{self.storage.label.rstrip('/')}@{revision.number}"

    def revisions(self) -> list[Revision]:
        return revisions_of(self._index)

    def at(self, revision: Revision) -> "View":
        return _view_at(self._index, revision, self._is_live)

    def changes(self) -> list[str]:
        """How the settings differ from those of the revision before."""
        headers = [revision.header for revision in self.revisions()]
        return next(
            (
                _differences(self._index, before, self._index, after)
                for before, after in pairwise(headers)
                if after.identity == self.header.identity
            ),
            [],
        )

    def whole(self, head: Head) -> str:
        """The hash of the row's whole example, as the dataset has it now."""
        return self._edited.get(head.key, head.whole)

    @cached_property
    def _pending_fields(self) -> dict[ExampleId, dict[str, Any]]:
        return RecordedDataset(self._index).fields({h.key for h in self.rows if not h.position})

    def recorded_fields(self, head: Head) -> dict[str, Any]:
        """Of an example that has not run, the fields that have few values in its dataset."""
        return self._pending_fields.get(ExampleId(head.key, head.hash, head.whole), {})

    def result(self, head: Head) -> Result:
        names = self.yes_or_no_scores if has_given_up(head) else ()
        return Result(self.rules, head, self.whole(head), names)

    def scores(self, head: Head) -> Scores:
        if has_given_up(head):
            return dict.fromkeys(self.yes_or_no_scores, False)
        return flatten(head, self.marks(head), self.whole(head))

    @cached_property
    def yes_or_no_scores(self) -> list[str]:
        """The names of the scores whose values in the whole run are all yes or no, or 1 or 0."""
        values: dict[str, set[ScoreValue]] = defaultdict(set)
        for heads in self.alike(self.rows):
            for name, value in self.scores(heads[0]).items():
                values[name].add(value)
        for scorer in self.header.scorers:  # If every example was given up, none has a value.
            if not any(f"{name}.".startswith(f"{scorer}.") for name in values):
                values[scorer] = set()
        return [name for name, seen in values.items() if seen <= {0, 1, None}]

    def given_up(self, rows: list[Head]) -> list[Head]:
        return list(filter(has_given_up, rows)) if self._index.has_give_ups else []

    def cut_off(self, rows: list[Head]) -> int:
        is_cut_off = self.rules.is_cut_off
        return sum(type(head) is OutputHead and is_cut_off(head) for head in rows)

    def no_answers(self, rows: list[Head]) -> dict[str, int]:
        """By scorer, how many outputs state no answer that it can read."""
        found: Counter[str] = Counter()
        for heads in self.alike(rows):
            for name, mark in self.marks(heads[0]).items():
                found[name] += len(heads) * mark.no_answer
        return dict(+found)

    def retried_outputs(self, rows: list[Head]) -> int:
        is_retried = self.rules.is_retried
        return sum(type(head) is OutputHead and is_retried(head) for head in rows)

    def files(self, owner: str) -> dict[str, set[str]]:
        return self._index.user_files.files_of(owner)

    def marks(self, head: Head) -> dict[str, Mark]:
        return self.rules.marks(head, self.whole(head))

    @property
    def has_repeats(self) -> bool:
        return (self.header.repeats or 1) > 1 or bool(self._index.repeats)

    def alike(self, rows: list[Head]) -> Iterable[list[Head]]:
        """The outputs among the rows, grouped so that one of a group has the scores of all."""
        if self._edited or self.rules.has_rescores:
            return ([head] for head in rows if type(head) is OutputHead)
        groups: dict[int, list[Head]] = defaultdict(list)
        for head in rows:
            if type(head) is OutputHead:
                groups[id(head if head.scores else head.marks)].append(head)
        return groups.values()

    def with_errors(self, rows: list[Head]) -> list[Head]:
        """The rows whose task failed, then those of which a scorer did."""
        found: list[Head] = [head for head in rows if type(head) is ErrorHead]
        if self._index.has_score_errors:
            found += [h for h in rows if any(mark.failed for mark in self.marks(h).values())]
        return found

    def earlier_outputs(self, rows: list[Head]) -> int:
        """How many outputs were made with settings that have changed since."""
        stamp = self.rules.stamp
        return sum(head.identity != stamp and type(head) is OutputHead for head in rows)

    def state(self) -> str:
        if self._is_live:
            return "running"
        if self.total is not None and not count_rows(self.rows, self.total).pending:
            scorers = len(self.header.scorers)
            if all(len(self.marks(heads[0])) == scorers for heads in self.alike(self.rows)):
                return "complete"
        if self._is_live is None:
            return "unknown"
        last = self.last_writer or max(self._index.writers(), default=None)
        end = self._index.ends().get(last) if last else None
        return "partial" if end and not end.stopped else "interrupted"

    @property
    def spending(self) -> Spending:
        return self._index.spending

    def open_batches(self) -> list[BatchRecord]:
        return [batch for batch in latest_batches(self._index).values() if not batch.is_closed]

    def seconds(self) -> float:
        return math.fsum(self._index.seconds.values())

    def recovery(self) -> Recovery:
        if self._restored is None:
            writer_of, own = self._index.files.writer, self._own
            outputs = (head for head in self.rows if type(head) is OutputHead)
            self._restored = sum(own is None or writer_of(h.position) != own for h in outputs)
        return Recovery(self._restored, *self._index.damage())

    def verify(self) -> Recovery:
        """Check every blob in use too, and count only the outputs that are sound."""
        blobs, rows = self._index.blobs, self.rows
        blobs.check(name for head in rows for name in self.rules.blobs(head, self.whole(head)))
        steps = (
            step for row in rows for step in self._index.steps.get(slot_of(row.key, row.repeat), ())
        )
        blobs.check(name for step in steps for name in step.blobs or ())
        sound = sum(type(head) is OutputHead and blobs.are_sound(head.blobs) for head in rows)
        return Recovery(sound, *self._index.damage())


def _view_at(index: Index, revision: Revision, is_live: bool | None) -> View:
    is_present = revision.last_writer is None
    return View(Rules(index, revision.header), is_present and is_live, None, revision)


def _differences(index_a: Index, a: Header, index_b: Index, b: Header) -> list[str]:
    changes = task_changes(a, b)
    files_a, files_b = (i.user_files.files_of(h.identity) for i, h in [(index_a, a), (index_b, b)])
    changes |= {
        name: "changed" for name, held in files_a.items() if files_b.get(name, held) != held
    }
    return differences(a, b, changes)


def settings_differences(a: View, b: View) -> list[str]:
    """How the settings of two runs differ, in their config, task and files."""
    return _differences(a.rules.index, a.header, b.rules.index, b.header)


def changed_scorers(a: View, b: View) -> list[str]:
    def is_same(name: str) -> bool:
        files_a, files_b = a.files(a.header.scorers[name]), b.files(b.header.scorers[name])
        has_same_files = all(files_b.get(file, held) == held for file, held in files_a.items())
        return has_same_files and is_same_scorer(a.header, b.header, name)

    return [name for name in a.header.scorers if name in b.header.scorers and not is_same(name)]


class RunReader:
    """Reads a run, also while it is being written. Each call reads only what is new."""

    def __init__(self, storage: Storage, revision: int | None = None) -> None:
        require_run(storage)
        self._revision = revision
        self._index = Index(storage)

    def headers(self) -> list[Header]:
        """Up to the last of its revision."""
        self._index.refresh()
        headers = headers_of(self._index)
        if self._revision is not None:
            identity = revision_of(self._index, self._revision).header.identity
            while headers[-1].identity != identity:
                headers.pop()
        return headers

    def outlay(self, shard: Shard | None) -> tuple[Usage, Usage]:
        """What a shard has spent, and its part of what open batches are expected to cost."""
        batches, shards = latest_batches(self._index).values(), shard[1] if shard else 1
        promised = expected_cost(batches, lambda batch: batch.size / shards)
        return spent_by_shard(self._index, shard), promised

    def view(self) -> View:
        index = self._index
        index.refresh()
        # A writer that has let go of its lock may have written its last records just before.
        while (is_live := is_being_written(index)) is False and index.refresh():
            pass
        if self._revision is not None:
            return _view_at(index, revision_of(index, self._revision), is_live)
        return View(Rules(index, current_header(index)), is_live)
