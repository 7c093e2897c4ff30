"""A run laid out: one row for each repeat of each example, in dataset order."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from evalckpt.records.schema import ErrorHead, Head, Key, Mark, OutputHead, ScoreValue
from evalckpt.store.read.dataset import RecordedDataset
from evalckpt.store.read.rules import Rules

Scores = dict[str, ScoreValue]


class Pending(Head):
    """The row of a repeat that nothing answers yet."""


STATUS: dict[type[Head], str] = {OutputHead: "done", ErrorHead: "failed", Pending: "pending"}


@dataclass(frozen=True)
class Counts:
    """Each repeat counts. `total` is `None` until a pass over the dataset has ended."""

    total: int | None
    done: int
    failed: int
    pending: int


def count_rows(rows: list[Head], total: int | None) -> Counts:
    kinds = list(map(type, rows))
    done, failed = kinds.count(OutputHead), kinds.count(ErrorHead)
    return Counts(total, done, failed, (total or len(rows)) - done - failed)


def flatten(head: Head, marks: dict[str, Mark]) -> Scores:
    """Scores by name. A scorer's dict gives `<scorer>.<member>`; a failed scorer gives none."""
    scores = dict(head.scores) if head.scores else {}
    for name, mark in marks.items():
        if isinstance(mark.value, dict):
            scores.update((f"{name}.{member}", value) for member, value in mark.value.items())
        elif not mark.failed:
            scores[name] = mark.value
    return scores


class View:
    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.rows: list[Head] = []
        self._edited: dict[Key, str] = {}  # examples changed outside the task's inputs
        dataset = RecordedDataset(rules.index)
        repeats, saved_repeats = rules.header.repeats, rules.index.repeats
        find, add = rules.head, self.rows.append
        usual = tuple(range(repeats or 0))
        for key, content, whole in dataset:
            for repeat in usual or range(saved_repeats.get(key, 1)):
                head = find((key, repeat) if repeat else key, content)
                if head is None:
                    head = Pending(0, "", key, content, repeat, whole)
                elif head.whole != whole:
                    self._edited[key] = whole or content
                add(head)
        least = dataset.least_size * (repeats or 1)
        self.total = max(len(self.rows), least) if dataset.ended else None

    def whole(self, head: Head) -> str:
        """The hash of the row's whole example, as the dataset has it now."""
        return self._edited.get(head.key) or head.whole or head.hash

    def marks(self, head: Head) -> dict[str, Mark]:
        return self.rules.marks(head, self.whole(head))

    @property
    def has_repeats(self) -> bool:
        return (self.rules.header.repeats or 1) > 1 or bool(self.rules.index.repeats)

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
        if self.rules.index.has_score_errors:
            found += [h for h in rows if any(mark.failed for mark in self.marks(h).values())]
        return found

    def is_complete(self) -> bool:
        """Whether every example has been tried, and every scorer on every output."""
        if self.total is None or count_rows(self.rows, self.total).pending:
            return False
        scorers = len(self.rules.header.scorers)
        return all(len(self.marks(heads[0])) == scorers for heads in self.alike(self.rows))
