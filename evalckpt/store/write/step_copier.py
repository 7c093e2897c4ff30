"""For a merge: the steps of one slot, so that they read and replay as they did in their parts."""

from collections.abc import Callable

from evalckpt.records.schema import Attempt, StepRecord
from evalckpt.store.read.replays import Work
from evalckpt.store.read.rules import Rules
from evalckpt.store.read.steps import Nested


def inner_first(steps: Nested) -> list[StepRecord]:
    """In the order of the log, where a step follows those that were made inside it."""
    ordered: list[StepRecord] = []
    open_steps: list[StepRecord] = []
    for record, depth in steps:
        while len(open_steps) > depth:
            ordered.append(open_steps.pop())
        open_steps.append(record)
    return ordered + open_steps[::-1]


class StepCopier:
    def __init__(
        self, append: Callable[[Rules, StepRecord], None], renamed: Callable[[Rules, str], str]
    ) -> None:
        self._append = append
        self._renamed = renamed
        self._copied: dict[tuple[str, str, str], tuple[Rules, StepRecord]] = {}

    def copy(self, source: Rules, records: list[StepRecord]) -> None:
        for record in records:
            record.scorer = record.scorer and self._renamed(source, record.scorer)
            name = record.scorer, record.given, record.call
            if name not in self._copied and source.are_sound(record.blobs):
                self._copied[name] = source, record
                self._append(source, record)

    def void_all_but(
        self, work: Work, live: tuple[Rules, list[StepRecord]] | None
    ) -> Attempt | None:
        """A failure's steps are copied to be read. This keeps a retry from those that are void."""
        kept = {(live[0], r.call, bytes(r.output)) for r in live[1]} if live else set()
        void = {
            name: record
            for name, (source, record) in self._copied.items()
            if name[:2] == (work.scorer, work.given)
            and (source, record.call, bytes(record.output)) not in kept
        }
        if not void:
            return None
        for name in void:
            del self._copied[name]
        step = next(iter(void.values()))
        attempt = Attempt("", step.key, step.hash, step.repeat, keep_steps=True)
        attempt.drops = [call for _, _, call in void]
        attempt.scorer, attempt.given = work.scorer, work.given
        return attempt
