"""A run laid out for readers: one row for each repeat of each example, in dataset order."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from evalckpt.fs import Storage
from evalckpt.log.files import WriterId
from evalckpt.log.reader import Damage as Damage
from evalckpt.records.schema import ErrorHead, Head, Header, Key, Mark, OutputHead, Usage
from evalckpt.store.folder import require_run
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
from evalckpt.store.read.rules import Rules
from evalckpt.store.values import add_usage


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
    """`own` is the writer whose results are fresh rather than restored."""

    def __init__(
        self, rules: Rules, is_live: bool | None = False, own: WriterId | None = None
    ) -> None:
        self.rules = rules  # for the store alone
        self.header, self.storage = rules.header, rules.index.storage
        self.rows: list[Head] = []
        self._index = rules.index
        self._is_live = is_live
        self._own = own
        self._restored: int | None = None
        self._edited: dict[Key, str] = {}  # examples changed outside the task's inputs
        dataset = RecordedDataset(rules.index)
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

    def whole(self, head: Head) -> str:
        """The hash of the row's whole example, as the dataset has it now."""
        return self._edited.get(head.key, head.whole)

    def result(self, head: Head) -> Result:
        return Result(self.rules, head, self.whole(head))

    def scores(self, head: Head) -> Scores:
        return flatten(head, self.marks(head), self.whole(head))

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
        last = max(self._index.writers(), default=None)
        end = self._index.ends().get(last) if last else None
        return "partial" if end and not end.stopped else "interrupted"

    def usage(self) -> Usage:
        total: Usage = {}
        for _, usage in sorted(self._index.usage.items()):
            add_usage(total, usage)
        return total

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
        sound = sum(type(head) is OutputHead and blobs.are_sound(head.blobs) for head in rows)
        return Recovery(sound, *self._index.damage())


def settings_differences(a: View, b: View) -> list[str]:
    """How the present settings of two runs differ, in their config, task and files."""
    changes = task_changes(a.header, b.header)
    files_a, files_b = a.files(a.header.identity), b.files(b.header.identity)
    changes |= {
        name: "changed" for name, held in files_a.items() if files_b.get(name, held) != held
    }
    return differences(a.header, b.header, changes)


def changed_scorers(a: View, b: View) -> list[str]:
    def is_same(name: str) -> bool:
        files_a, files_b = a.files(a.header.scorers[name]), b.files(b.header.scorers[name])
        has_same_files = all(files_b.get(file, held) == held for file, held in files_a.items())
        return has_same_files and is_same_scorer(a.header, b.header, name)

    return [name for name in a.header.scorers if name in b.header.scorers and not is_same(name)]


class RunReader:
    """Reads a run, also while it is being written. Each call reads only what is new."""

    def __init__(self, storage: Storage) -> None:
        require_run(storage)
        self._index = Index(storage)

    def headers(self) -> list[Header]:
        self._index.refresh()
        return headers_of(self._index)

    def view(self) -> View:
        index = self._index
        index.refresh()
        # A writer that has let go of its lock may have written its last records just before.
        while (is_live := is_being_written(index)) is False and index.refresh():
            pass
        return View(Rules(index, current_header(index)), is_live)
