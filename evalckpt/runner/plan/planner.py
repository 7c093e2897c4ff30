"""Deciding which job each slot needs, from the records that the run already has."""

from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import filterfalse
from typing import Any

from evalckpt.records.encoding import NOTHING, Packed
from evalckpt.records.schema import ErrorEntry, ResultEntry
from evalckpt.store.examples import ExampleId, Slot, clone
from evalckpt.store.read.resolver import Resolver
from evalckpt.store.read.rules import Rejection, Rules
from evalckpt.store.write.outcomes import Assignment
from evalckpt.text import brief, count

CRASHES_TO_RUN_ALONE = 2  # An example that was in flight at this many crashes runs last and alone.
CRASHES_TO_SET_ASIDE = 2  # After this many more crashes while it ran alone, it is set aside.

_NEW = "new"


class Job(Assignment):
    """The work that one repeat of one example needs."""

    scorers: tuple[str, ...] = ()
    entry: ResultEntry | None = None  # the saved output, if the task need not be called
    lacks_input: bool = False  # whether no record holds the example in its present form
    # The names of the scorers that failed before, or "" for the task.
    failed_before: tuple[str, ...] = ()
    crashes: int = 0  # how often the driver or a pool's worker crashed during this job
    crashes_alone: int = 0
    began: float = 0.0  # when the task was first called for this job
    # The files that only this example has read, by the owner that `FileTracker` names.
    files: dict[str, dict[str, str]] | None = None
    example: Any = None
    row: Packed = NOTHING  # the example in its stored form
    output: Packed | None = None  # the stored output of `entry`, if it is in memory
    # The next three are by scorer name, with "" for the task.
    failures: dict[str, int] | None = None  # how many attempts have failed
    awaited: dict[str, set[str]] | None = None  # the calls that batches have just replied to
    refusals: dict[str, dict[str, BaseException]] | None = None  # the calls that failed in a batch
    unused_rounds: int = 0  # rounds in a row in which it did not ask again for a batch's answers
    # With several jobs for one example, they share the set of repeats that are not finished yet.
    unfinished: set[int] | None = None
    needs_model: bool = False  # whether an offline run has left the job unfinished
    copy: Any = clone  # the function that copies the example; `dict` for a flat one

    @property
    def is_suspect(self) -> bool:
        return self.crashes >= CRASHES_TO_RUN_ALONE

    def count_failure(self, name: str, has_failed: bool) -> int:
        self.failures = self.failures or {}
        self.failures[name] = self.failures.get(name, 0) + has_failed
        return self.failures[name]

    def count_crash(self, alone: bool) -> None:
        self.crashes += 1
        self.crashes_alone += alone


class Planner:
    """Turns examples into jobs, and counts what it decided and why."""

    def __init__(self, rules: Rules, scorers: Iterable[str], retry_errors: bool) -> None:
        # `Progress` may put an array here, to collect the table row of each slot that needs no job.
        self.kept_rows: array[int] | None = None
        self.selected = 0
        self._rules = rules
        self.scorers = tuple(scorers)
        self._retry_errors = retry_errors
        self._new = self._reused = self._left_failed = 0
        self._calls: Counter[str] = Counter()
        self._scorings: Counter[str] = Counter()

    def without_settled(self, places: Sequence[int], resolver: Resolver) -> Sequence[int]:
        """Leave out the places in the dataset where the result table shows nothing left to do."""
        is_settled, width = resolver.settled_places(), resolver.width or 1
        left = array("L", filterfalse(is_settled.__getitem__, places))
        self._count_settled((len(places) - len(left)) * width)
        if self.kept_rows is not None:
            order, settled = resolver.table.order, filter(is_settled.__getitem__, places)
            self.kept_rows.extend(order[p * width + r] for p in settled for r in range(width))
        return left

    def skips(self, example: ExampleId, resolver: Resolver) -> bool:
        """Like `without_settled`, for one example of a stream."""
        if rows := resolver.settled_rows(example):
            self._count_settled(len(rows))
            if self.kept_rows is not None:
                self.kept_rows.extend(rows)
        return bool(rows)

    def _count_settled(self, slots: int) -> None:
        self.selected += slots
        self._reused += slots

    def count_new(self, slots: int) -> None:
        """Count slots that have no records. Their jobs are made only when they are due."""
        self.selected += slots
        self._new += slots

    def jobs(self, example: ExampleId, repeats: Iterable[int], resolver: Resolver) -> list[Job]:
        """Return the jobs that these repeats of an example need."""
        jobs = []
        for repeat in repeats:
            if job := self._job(example, repeat):
                jobs.append(job)
            elif self.kept_rows is not None:
                self.kept_rows.append(resolver.fill_slot(example, repeat))
        return jobs

    def _job(self, example: ExampleId, repeat: int) -> Job | None:
        rules, slot = self._rules, (example.key, repeat) if repeat else example.key
        self.selected += 1
        if rules.is_untouched(slot):
            self._new += 1
            return Job(example, repeat, 0, False, self.scorers)
        entry = rules.entry(slot, example.hash)
        job = None
        if entry is None:
            job = self._call(example, repeat, slot, self._why_unanswered(slot, example.hash))
        elif isinstance(entry, ErrorEntry) and self._retry_errors and not entry.set_aside:
            job = self._call(example, repeat, slot, "failed before")
            job.failed_before = ("",)
        elif isinstance(entry, ErrorEntry):
            self._left_failed += 1
        elif not rules.are_intact(entry.blobs):
            job = self._call(example, repeat, slot, "damaged")
            job.generation += 1  # Otherwise the first output would still win.
        elif entry.outage and self._retry_errors:
            job = self._call(example, repeat, slot, "made during an outage")
            job.failed_before = ("",)
        else:
            job = self._scoring(example, entry)
        if job is not None:
            for flight in rules.crashes(slot, example.hash):
                job.count_crash(flight.alone)
        return job

    def _why_unanswered(self, slot: Slot, input_hash: str) -> str:
        rejections = self._rules.rejections(slot, input_hash)
        for rejection in rejections:
            if rejection is Rejection.RERUN:
                return "to rerun"
            if rejection is Rejection.EDITED_FILE:
                return "with an edited file"
        if Rejection.OTHER_INPUT in rejections:
            return "edited"
        if Rejection.OTHER_SETTINGS in rejections:
            return "to update" if self._rules.header.replays else "with new settings"
        return _NEW

    def _call(self, example: ExampleId, repeat: int, slot: Slot, reason: str) -> Job:
        self._calls[reason] += 1
        return Job(example, repeat, self._rules.generation(slot), False, self.scorers)

    def _scoring(self, example: ExampleId, entry: ResultEntry) -> Job | None:
        self._reused += 1
        score_entries = self._rules.score_entries(entry, example.whole)
        scorers = tuple(
            name
            for name in self.scorers
            if (score := score_entries.get(name)) is None
            or ((score.failed or score.outage) and self._retry_errors and not score.set_aside)
        )
        holder = self._rules.input_record(entry, example.whole)
        lacks_input = holder is None or not self._rules.are_intact(holder.input_blobs)
        if not scorers and not lacks_input:
            return None
        self._scorings.update(scorers)
        failed = tuple(name for name in scorers if name in score_entries)
        return Job(
            example, entry.repeat, entry.generation, False, scorers, entry, lacks_input, failed
        )

    def calls_left(self) -> dict[str, int]:
        """Return how many calls are planned, by scorer name and under "" for the task."""
        calls = self._calls.total() + self._new
        return {"": calls} | {name: calls + self._scorings[name] for name in self.scorers}

    def describe(self) -> str:
        """Say in one line what is reused, what will run, and why."""
        calls = self._calls + Counter({_NEW: self._new})
        reasons = ", ".join(f"{n:,} {reason}" for reason, n in calls.items())
        parts = [
            f"{count(self._reused, 'output')} to reuse",
            f"{calls.total():,} to run" + (f" ({reasons})" if reasons else ""),
        ]
        if self._scorings:
            scorers = ", ".join(f"{brief(name)} on {n:,}" for name, n in self._scorings.items())
            parts.append(f"saved outputs to score ({scorers})")
        if self._left_failed:
            parts.append(f"{self._left_failed:,} left as failed")
        return ", ".join(parts)
