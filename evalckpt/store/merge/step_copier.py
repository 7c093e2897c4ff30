"""Copies one slot's steps into a merged run, so that they read and replay as in their parts."""

from collections.abc import Callable

from evalckpt.records.schema import Attempt, StepRecord
from evalckpt.store.merge.choosing import SavedSteps, Source
from evalckpt.store.read.replays import Work
from evalckpt.store.read.steps import Nested


def in_log_order(steps: Nested) -> list[StepRecord]:
    """Reorder nested steps so that each comes after the steps that were made inside it."""
    ordered: list[StepRecord] = []
    open_steps: list[StepRecord] = []
    for record, depth in steps:
        while len(open_steps) > depth:
            ordered.append(open_steps.pop())
        open_steps.append(record)
    return ordered + open_steps[::-1]


class StepCopier:
    """Copies each call of a slot once, however many results and scores list that call."""

    def __init__(self, append: Callable[[Source, StepRecord], None]) -> None:
        self._append = append
        # The keys are the scorer's id, the hash of what the scorer was given, and the call.
        self._copied: dict[tuple[str, str, str], tuple[Source, StepRecord]] = {}

    def copy(self, source: Source, records: list[StepRecord]) -> None:
        for record in records:
            name = source.part.merged_id(record.scorer), record.given, record.call
            if name not in self._copied and source.rules.are_intact(record.blobs):
                self._copied[name] = source, record
                self._append(source, record)

    def void_all_but(self, identity: str, work: Work, usable: SavedSteps | None) -> Attempt | None:
        """Return a record that voids this work's copied steps, except the usable ones.

        The steps of a failure are copied so that people can read them. A retry must not replay
        those that were void in the part.
        """
        kept = set()
        if usable:
            kept = {(usable.source, record.call, bytes(record.output)) for record in usable.records}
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
        attempt = Attempt(identity, step.key, step.hash, step.repeat, keep_steps=True)
        attempt.drops = [call for _, _, call in void]
        attempt.scorer, attempt.given = work.scorer, work.given
        return attempt
