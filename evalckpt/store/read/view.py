"""A run as readers see it: one row for each repeat of each example, in dataset order."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from evalckpt.log.files import WriterId
from evalckpt.log.reader import Damage as Damage
from evalckpt.records.schema import (
    BatchRecord,
    Header,
    Key,
    OutputEntry,
    ResultEntry,
    ScoreEntry,
    ScoreValue,
)
from evalckpt.store.examples import ExampleId, slot_of
from evalckpt.store.folder import COPIES, LOG, require_run
from evalckpt.store.index.index import Index
from evalckpt.store.index.label_files import Labels
from evalckpt.store.index.table import Rows
from evalckpt.store.index.totals import Spending
from evalckpt.store.read.costs import latest_batches
from evalckpt.store.read.dataset import RecordedDataset
from evalckpt.store.read.headers import differences, task_changes
from evalckpt.store.read.labels import Label, valid_labels, with_labels
from evalckpt.store.read.resolver import Resolver
from evalckpt.store.read.result import Result
from evalckpt.store.read.revisions import Revision, revisions_of, scoring_id, scorings_of
from evalckpt.store.read.rules import Rules, Scores, flatten, has_given_up
from evalckpt.store.read.starts import Calls, Start, calls_by_payer, starts_of


@dataclass(frozen=True)
class Counts:
    """How many results a run has in each status. Each repeat counts as one.

    `total` is `None` until a pass over the dataset has reached its end.
    """

    total: int | None
    done: int
    failed: int
    pending: int


@dataclass(frozen=True)
class Recovery:
    """What was found when the run was read.

    `restored` counts the outputs that were already saved. `damaged` lists the damaged places, and
    `torn` the unfinished last lines, which are normal after a crash.
    """

    restored: int
    damaged: list[Damage]
    torn: list[Damage]


def count_rows(result_table: Rows, total: int | None) -> Counts:
    found: Counter[str] = Counter()
    for shape, rows in result_table.groups:
        found[shape.status] += len(rows)
    done, failed = found["done"], found["failed"]
    return Counts(total, done, failed, (total or len(result_table)) - done - failed)


class View:
    """A run under one set of settings. A view is valid until its index takes in more records.

    Counts and summaries need only `result_table`, whereas `rows` loads every record. Outputs of the
    writer `own` count as fresh, not as restored. With `revision`, the view shows the run as it was
    when those settings were last in use.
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
        self.rules = rules
        self.header, self.storage = rules.header, rules.index.storage
        self._index = rules.index
        self._is_live = is_live
        self._own = own
        self._resolver = Resolver(rules, self.last_writer)
        self.whole = self._resolver.whole
        self.width = self._resolver.width

    @cached_property
    def rows(self) -> list[ResultEntry]:
        """The record that answers each slot, in dataset order. This loads every record."""
        return self._resolver.entries()

    @cached_property
    def result_table(self) -> Rows:
        """The result table's rows in dataset order. They have a `cursor` and `changed_since`."""
        return self._resolver.update()

    def select(self, rows: list[ResultEntry]) -> Rows:
        """Return the result table's rows for some of the records in `rows`."""
        every_row = self.result_table
        return every_row if rows is vars(self).get("rows") else self._resolver.select(rows)

    @property
    def total(self) -> int | None:
        """How many rows the run has when it is complete, or `None` if that is unknown yet."""
        dataset = self._resolver.dataset
        least = dataset.least_size * (self.header.repeats or 1)
        return max(len(self.result_table), least) if dataset.ended else None

    @property
    def can_look_up(self) -> bool:
        """Whether single rows are found more quickly without `rows`."""
        return self.width is not None and "rows" not in vars(self)

    def examples(self) -> Iterator[ExampleId]:
        return iter(self._resolver.dataset)

    def keys(self) -> Iterator[Key]:
        return (example.key for example in self._resolver.dataset)

    def keys_at(self, places: Iterable[int]) -> Iterator[Key]:
        """Yield the keys at these places of the dataset. Rising places are quickest."""
        return (example.key for example in self._resolver.dataset.at(places))

    def place_of(self, key: Key) -> int:
        """Return a key's place in the dataset, or -1 if the dataset lacks the key."""
        return self._resolver.place_of(key) if self.result_table else -1

    @property
    def version(self) -> object:
        """Two views from one reader have equal versions only if they show the same."""
        index = self._index
        # Reading a past revision loads every record, and work on a later one does not change it.
        records = (index.writers(), list(index.ends())) if self.last_writer else index.added
        return records, self.rules.labels, self._is_live, len(index.damage()[0])

    def entry_at(self, row: int) -> ResultEntry:
        """Return the record that answers one row."""
        if not (self.can_look_up and self.width):
            return self.rows[row]
        place, repeat = divmod(row, self.width)
        return self._resolver.entry(next(self._resolver.dataset.at([place])), repeat)

    def look_up(self, key: Key) -> ResultEntry:
        """Return the record that answers an example's first repeat. Needs `can_look_up`."""
        if (place := self.place_of(key)) < 0:
            raise KeyError(key)
        return self.entry_at(place * (self.width or 1))

    def entries_of(self, key: Key) -> list[ResultEntry]:
        """Return the record that answers each repeat of an example, or none for an unknown key."""
        return self._resolver.entries_of(key) if self.result_table else []

    def stored_outputs(self, key: Key, repeat: int) -> list[Result]:
        """Return every output that a slot has had, also those that no longer count."""
        entries = self._index.chain(slot_of(key, repeat))
        return [Result(self.rules, one, one.whole) for one in entries if type(one) is OutputEntry]

    def labels(self, score: str | None = None) -> list[Label]:
        """Return the labels that count, for one score or for all, in dataset order."""
        return [one for one in self.result_table.labels() if score in (None, one.score)]

    def with_latest_labels(self) -> "View":
        """Return this view with the labels that the run has now. It has the same results."""
        if (labels := self._index.label_files.refresh()) is self.rules.labels:
            return self
        rules = Rules(self._index, self.header, labels)
        view = View(rules, self._is_live, self._own, self.revision)
        # Records that count in this view must also count in the new one.
        view._resolver.edited = self._resolver.edited
        return view

    def bookmark(self) -> Callable[[], "View"]:
        """Return a function that opens this view again, ignoring all later records.

        The function holds no results, so it takes little memory.
        """
        storage, header, is_live, own = self.storage, self.header, self._is_live, self._own
        revision, labels, extent = self.revision, self.rules.labels, dict(self._index.files.sizes)
        for folder in (LOG, COPIES) if own else ():
            listed = storage.list(folder).files.items()
            extent |= {f"{folder}/{name}": n for name, n in listed if WriterId.of(name) == own}

        def reopen() -> View:
            require_run(storage)
            index = Index(storage, reads_only=True)
            index.files.extent = extent
            index.refresh()
            return View(Rules(index, header, labels), is_live, own, revision)

        return reopen

    def is_lower_better(self, score: str) -> bool:
        return any(f"{score}.".startswith(f"{name}.") for name in self.header.lower_is_better)

    @property
    def label(self) -> str:
        return self.storage.label if self.revision is None else self.label_of(self.revision)

    def label_of(self, revision: Revision) -> str:
        return f"{self.storage.label.rstrip('/')}@{revision.name}"

    def revisions(self) -> list[Revision]:
        return revisions_of(self._index)

    def scorings(self) -> list[Revision]:
        """Return every revision under each set of scorers that it has had."""
        return [one for revision in self.revisions() for one in scorings_of(self._index, revision)]

    def has_history(self) -> bool:
        """Whether the run's history has more to show than one row with no note."""
        return len(self.scorings()) > 1 or self.header.custom is not None

    def starts(self) -> list[Start]:
        return starts_of(self._index)

    def calls_by_payer(self) -> dict[str, Calls]:
        return calls_by_payer(self._index)

    def spending_of(self, scorings: list[Revision]) -> Spending | None:
        """Return what was spent under these scorings, or `None` if the run does not say."""
        wanted = {scoring_id(one.header) for one in scorings}
        is_pruned = any(header.is_pruned for _, header in self._index.control_records(Header))
        if len(wanted) == len(self.scorings()) and not is_pruned:
            return self.spending
        starts = self.starts()
        if not self.spending.by_payer.keys() <= {start.payer for start in starts}:
            # An earlier release's merge kept the spending, but not the starts that paid it. So the
            # cost is unknown for any scoring that was in use before the first recorded start.
            first = starts[0].payer if starts else ""
            for writer, header in self._index.control_records(Header):
                if (header.payer or writer.id) == first:
                    break
                if scoring_id(header) in wanted:
                    return None
        return self.spending.of(s.payer for s in starts if scoring_id(s.header) in wanted)

    def own_spending(self) -> Spending | None:
        """Return what was spent under this revision, or under this scoring if one was named."""
        if self.revision and self.revision.scoring:
            return self.spending_of([self.revision])
        identity = self.header.identity
        return self.spending_of([one for one in self.scorings() if one.header.identity == identity])

    def at(self, revision: Revision) -> "View":
        """Return the view of another revision of the run."""
        return view_at(self._index, revision, self._is_live, self.rules.labels)

    def changes(self) -> list[str]:
        """Describe how the settings differ from those of the revision before."""
        headers = [revision.header for revision in self.revisions()]
        return next(
            (
                header_differences(self._index, before, self._index, after)
                for before, after in pairwise(headers)
                if after.identity == self.header.identity
            ),
            [],
        )

    def pending_keys(self) -> set[Key]:
        """Return the keys of the examples with a pending repeat."""
        if self.can_look_up and self.width:
            places = {row // self.width for row in self.result_table.with_status("pending")}
            return set(self.keys_at(sorted(places)))
        return {entry.key for entry in self.rows if not entry.position}

    @cached_property
    def _pending_fields(self) -> dict[ExampleId, dict[str, Any]]:
        return RecordedDataset(self._index).fields(self.pending_keys())

    def recorded_fields(self, entry: ResultEntry) -> dict[str, Any]:
        """Return the fields that the dataset records for an example that has not run."""
        dataset = self._resolver.dataset
        if self.can_look_up and dataset.chunk_names() is not None:
            return {} if entry.position else dataset.fields_at(self.place_of(entry.key))
        return self._pending_fields.get(ExampleId(entry.key, entry.hash, entry.whole), {})

    def result(self, entry: ResultEntry) -> Result:
        scores = self.given_up_scores if has_given_up(entry) else None
        return Result(self.rules, entry, self.whole(entry), scores)

    def scores(self, entry: ResultEntry) -> Scores:
        labels = valid_labels(self.rules, entry, self.whole(entry))
        return with_labels(self.raw_scores(entry), labels)

    def raw_scores(self, entry: ResultEntry) -> Scores:
        if has_given_up(entry):
            return dict(self.given_up_scores)
        return flatten(entry, self.score_entries(entry), self.whole(entry))

    @cached_property
    def yes_or_no_scores(self) -> list[str]:
        """The names of the scores that are only ever yes or no, or 1 or 0, in the whole run."""
        values: dict[str, set[ScoreValue]] = defaultdict(set)
        for group in self.result_table.groups:
            for name, some in self.result_table.scores(group):
                values[name].update(some)
        # If the task gave up on every example, no score has a value yet.
        for scorer in self.header.scorers:
            if not any(f"{name}.".startswith(f"{scorer}.") for name in values):
                values[scorer] = set()
        partial = self.partly_labelled_scores
        return [n for n, seen in values.items() if seen <= {0, 1, None} and n not in partial]

    @cached_property
    def partly_labelled_scores(self) -> set[str]:
        """The scores that only labels give, to only some outputs.

        A failed task does not count as the worst value for these.
        """
        names = self.label_only_scores
        shapes = [s for s, _ in self.result_table.groups if s.status == "done"] if names else []
        return {name for name in names if any(name not in shape.labelled for shape in shapes)}

    @cached_property
    def label_only_scores(self) -> set[str]:
        """The names of the scores that no scorer gives, which only labelled outputs have."""
        labels = self.labels()
        names = {one.score for one in labels}
        names -= {one.score for one in labels if one.raw_value is not None}
        for shape, _ in self.result_table.groups if names else ():
            names -= {name for name, _ in shape.scores if name not in shape.labelled}
        # A scorer that has failed on every output has no value yet, but does give its score.
        answered = (
            {n for shape, _ in self.result_table.groups for n in shape.answered} if names else set()
        )
        return names - (self.header.scorers.keys() - answered)

    @cached_property
    def given_up_scores(self) -> Scores:
        """The scores of a result that the task gave up on: the worst, where that is known."""
        worst: Scores = {name: self.is_lower_better(name) for name in self.yes_or_no_scores}
        return worst | {n: span[self.is_lower_better(n)] for n, span in self.header.scales.items()}

    @cached_property
    def voting_scores(self) -> set[str]:
        """The names of the scores whose repeats can vote, because their answers are stored."""
        shapes = [shape for shape, _ in self.result_table.groups] if self.width != 1 else []
        names = {name for shape in shapes for name in shape.voters}
        # If no output states an answer, maj@k is still known: it is 0.
        for name in {name for shape in shapes for name in shape.no_answers}:
            if all(name in s.no_answers + s.bad_targets for s in shapes if name in s.answered):
                names.add(name)
        return names

    def files(self, owner: str) -> dict[str, set[str]]:
        """Return the files that an identity or a scorer depends on, with their hashes."""
        return self._index.user_files.files_of(owner)

    def score_entries(self, entry: ResultEntry) -> dict[str, ScoreEntry]:
        return self.rules.score_entries(entry, self.whole(entry))

    @property
    def has_repeats(self) -> bool:
        return (self.header.repeats or 1) > 1 or self._index.totals.has_repeats

    def is_complete(self) -> bool:
        """Whether every slot has a result, and every scorer has had its turn on every output."""
        if self.total is None or count_rows(self.result_table, self.total).pending:
            return False
        done = (shape for shape, _ in self.result_table.groups if shape.status == "done")
        return all(len(s.answered) + s.score_errors == len(self.header.scorers) for s in done)

    def state(self) -> str:
        if self._is_live:
            return "running"
        if self.is_complete():
            return "complete"
        if self._is_live is None:
            return "unknown"
        last = self.last_writer or max(self._index.writers(), default=None)
        end = self._index.ends().get(last) if last else None
        return "partial" if end and not end.stopped else "interrupted"

    @property
    def spending(self) -> Spending:
        return self._index.totals.spending

    def open_batches(self) -> list[BatchRecord]:
        return [batch for batch in latest_batches(self._index).values() if not batch.is_closed]

    def seconds(self) -> float:
        return math.fsum(self._index.totals.seconds.values())

    def damage(self) -> tuple[list[Damage], list[Damage]]:
        """Return the damaged places, and the torn tails."""
        return self._index.damage()

    @cached_property
    def restored(self) -> int:
        """How many outputs were made by other writers than `own`."""
        table = self.result_table
        if self._own is None:
            return count_rows(table, None).done
        writers = map(self._index.files.writer, table.positions_of(table.with_status("done")))
        return sum(writer != self._own for writer in writers)

    def verify(self) -> Recovery:
        """Check every blob that is in use, and count only the outputs that are intact."""
        self._index.label_files.verify()
        blobs, rows = self._index.blobs, self.rows
        blobs.check(name for entry in rows for name in self.rules.blobs(entry, self.whole(entry)))
        saved = self._index.all.steps
        steps = (step for row in rows for step in saved.get(slot_of(row.key, row.repeat), ()))
        blobs.check(name for step in steps for name in step.blobs or ())
        intact = sum(type(entry) is OutputEntry and blobs.are_intact(entry.blobs) for entry in rows)
        return Recovery(intact, *self._index.damage())


def view_at(
    index: Index, revision: Revision, is_live: bool | None, labels: Labels | None = None
) -> View:
    is_present = revision.last_writer is None
    return View(Rules(index, revision.header, labels), is_present and is_live, None, revision)


def header_differences(index_a: Index, a: Header, index_b: Index, b: Header) -> list[str]:
    """Describe how two headers differ in their config, their task and its files."""
    changes = task_changes(a, b)
    files_a, files_b = (i.user_files.files_of(h.identity) for i, h in [(index_a, a), (index_b, b)])
    changes |= {
        name: "changed" for name, hashes in files_a.items() if files_b.get(name, hashes) != hashes
    }
    return differences(a, b, changes)
