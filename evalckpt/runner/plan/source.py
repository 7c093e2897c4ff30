"""One pass over the dataset: it is recorded, narrowed to what is asked for, and made into jobs."""

import warnings
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from evalckpt.errors import BadInput
from evalckpt.records.schema import Key
from evalckpt.runner.arguments import Arguments
from evalckpt.runner.plan.planner import Job, Planner, blobs_relied_on
from evalckpt.store.examples import (
    Entry,
    Identifier,
    as_rows,
    changed_row,
    clone,
    in_shard,
    is_sequence,
)
from evalckpt.store.write.recorder import Recorder


class Source:
    """A sequence is checked whole before the run is touched. A stream is read as it is needed."""

    def __init__(self, examples: Any, options: Arguments) -> None:
        self._options = options
        self._rows: Any = as_rows(examples)
        self._identifier = Identifier(options.key, options.inputs)
        self._entries: list[Entry] = []
        self._is_sequence = is_sequence(self._rows)
        self._unrecorded = False
        # Whether every job is known before the first is run. A rerun is written down first.
        self.is_planned = self._is_sequence or options.rerun or options.rescore
        if self._is_sequence:
            self._entries = list(map(self._identifier.identify, self._rows))
            if unknown := self._unknown_keys():
                raise BadInput(f"{unknown} Keys keep their type: 1 is not '1'.")

    def _unknown_keys(self) -> str | None:
        named = [key for key, repeats in (self._options.only or {}).items() if repeats is None]
        known = {entry[0] for entry in self._entries} if named else ()
        unknown = [key for key in named if key not in known]
        return (
            f"only= names keys that the dataset lacks: {unknown[:5]!r:.200}." if unknown else None
        )

    def _select(self, numbers: Iterable[int]) -> Iterable[int]:
        """`only`, then `limit`, then `shard`, so that shards split the same selection."""
        only, shard, entries = self._options.only, self._options.shard, self._entries
        if only is not None:
            numbers = (n for n in numbers if entries[n][0] in only)
        numbers = islice(numbers, self._options.limit)
        return (n for n in numbers if in_shard(entries[n][0], shard)) if shard else numbers

    def _repeats(self, key: Key) -> Iterable[int]:
        wanted = self._options.only and self._options.only[key]
        repeats = range(self._options.repeats)
        return [repeat for repeat in repeats if repeat in wanted] if wanted else repeats

    def jobs(self, writer: Recorder, planner: Planner) -> Iterator[Job]:
        if self._is_sequence:
            writer.record_dataset(self._entries, ended=True, replaces=True)
            jobs = self._plan(writer, planner, list(self._select(range(len(self._entries)))))
            return self._with_examples(jobs)
        rows: dict[int, Any] = {}  # the row that was read last
        numbers = self._select(self._read(writer, rows))
        if not self.is_planned:
            return self._plan_as_read(writer, planner, numbers, rows)
        held = {number: rows[number] for number in numbers}
        self.record(writer)
        self._rows = [held.get(number) for number in range(len(self._entries))]
        return self._with_examples(self._plan(writer, planner, list(held)))

    def _plan(self, writer: Recorder, planner: Planner, numbers: list[int]) -> list[Job]:
        options, entries = self._options, self._entries
        if options.rerun or options.rescore:
            targets = [(entries[n][0], r) for n in numbers for r in self._repeats(entries[n][0])]
            writer.rerun(targets, scores_only=not options.rerun)
        if writer.index.has_blobs:
            selected = (entries[number] for number in numbers)
            writer.index.blobs.check(blobs_relied_on(writer.rules, selected, options.repeats))
        jobs = []
        usual = () if options.only else tuple(range(options.repeats))
        for number in numbers:
            entry = entries[number]
            for repeat in usual or self._repeats(entry[0]):
                if job := planner.job(entry, repeat):
                    job.row = number
                    jobs.append(job)
        return jobs

    def _with_examples(self, jobs: list[Job]) -> Iterator[Job]:
        jobs.reverse()  # They are let go of one by one, and their examples with them.
        if type(self._rows) in (list, tuple):
            rows = tuple(self._rows)  # The task might change the list.
            while jobs:
                job = jobs.pop()
                job.example = rows[job.row]
                yield job
            return
        # A lazy sequence makes its rows anew, and might make them differently.
        for number, row in enumerate(self._rows if jobs else ()):
            if jobs[-1].row == number and self._identifier.hashes(row) != self._entries[number][1:]:
                raise changed_row(number)
            while jobs[-1].row == number:
                jobs[-1].example = clone(row)  # It may fill the same dict again.
                yield jobs.pop()
                if not jobs:
                    return

    def _read(self, writer: Recorder, rows: dict[int, Any]) -> Iterator[int]:
        for number, row in enumerate(self._rows):
            self._entries.append(entry := self._identifier.identify(row))
            self._unrecorded = True
            writer.notice(entry, row, lenient=True)
            rows.clear()
            rows[number] = clone(row)  # A generator may fill the same dict again.
            yield number
        if not self._entries and writer.known:
            warnings.warn(
                "examples gave no row, so the run's dataset is left as it was. A generator can be "
                "read only once: make it anew.",
                stacklevel=1,
            )
            return
        writer.record_dataset(self._entries, ended=True, replaces=True)
        self._unrecorded = False
        if unknown := self._unknown_keys():
            warnings.warn(unknown, stacklevel=1)

    def _plan_as_read(
        self, writer: Recorder, planner: Planner, numbers: Iterable[int], rows: dict[int, Any]
    ) -> Iterator[Job]:
        for number in numbers:
            entry = self._entries[number]
            for repeat in self._repeats(entry[0]):
                if job := planner.job(entry, repeat):
                    job.example, job.loose = rows[number], entry[0] not in writer.known
                    yield job

    def record(self, writer: Recorder) -> None:
        """Record as much of a stream as was read, if its end never came."""
        if self._unrecorded:
            self._unrecorded = False
            writer.record_dataset(self._entries, ended=False, replaces=False)
