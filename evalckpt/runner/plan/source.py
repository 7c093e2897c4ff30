"""Recording the dataset, selecting the rows that were asked for, and turning them into jobs."""

import heapq
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import filterfalse, islice
from typing import Any, NamedTuple, TypeVar

from evalckpt.dependencies.fingerprints import Dependencies
from evalckpt.errors import BadInput
from evalckpt.records.schema import Key
from evalckpt.runner.arguments import Arguments
from evalckpt.runner.plan.edited_fields import EditedFields
from evalckpt.runner.plan.outdated_prompts import OutdatedPrompts, check_images
from evalckpt.runner.plan.planner import Job, Planner
from evalckpt.runner.plan.targets import TargetCounts
from evalckpt.store.examples import ExampleId, clone, in_shard, slot_of
from evalckpt.store.ids import Ids
from evalckpt.store.rows import DatasetPass, Place
from evalckpt.store.sampling import sample_rank
from evalckpt.store.write.recorder import Recorder
from evalckpt.text import keyword, warn

_CHECKED_FIRST = 1000
_SURVEY_OF_SEQUENCE = 10_000
_SURVEY_OF_STREAM = 100
_FIRST_BLOCK, _LARGEST_BLOCK = 1024, 65_536  # rows that are fetched at once, in sample order

T = TypeVar("T")


class _StreamRow(NamedTuple):
    number: int
    example: ExampleId
    row: Any


def _link(jobs: list[Job]) -> None:
    """Let the jobs of one example tell which of them finishes last."""
    unfinished = {job.repeat for job in jobs}
    for job in jobs:
        job.unfinished = unfinished


class Source:
    """The dataset of one call of `evaluate`, as a source of jobs."""

    def __init__(self, arguments: Arguments, place: Place | None, ignore: list[str]) -> None:
        self._ignore = ignore
        self._arguments = arguments
        self._only = arguments.wanted_repeats
        self.rows = DatasetPass(arguments.examples, arguments.key, arguments.input_names, place)
        self._unrecorded = False
        scorers = arguments.named_scorers.items()
        self._checkers = {name: one._ready_made for name, one in scorers if one._ready_made}
        # Whether every job is known before the first runs. A rerun must record its targets first,
        # and the sample order depends on every key.
        is_rerun = arguments.rerun or arguments.rescore
        self.is_planned = self.rows.is_sequence or is_rerun or arguments.works_in_sample_order
        self._selected: Sequence[int] = ()  # row numbers, in the order in which they are worked on
        self.continues_rerun = False
        if self.rows.is_sequence and (unknown := self._unknown_keys()):
            raise BadInput(f"{unknown} Keys keep their type: 1 is not '1'.")
        self._targets = TargetCounts(self._checkers)  # of the examples that need work
        # A selection may happen to hold the few bad targets, so a survey of all rows is judged too.
        self._survey = TargetCounts(self._checkers, is_survey=True)
        self._unread: Iterator[tuple[ExampleId, Any]] = iter(())  # the rest of a stream
        self._read_ahead: deque[tuple[ExampleId, Any]] = deque()
        # Catch most mistakes before the run is opened.
        if self.rows.is_sequence and self._checkers:
            for checker in self._checkers.values():
                checker._check_dataset(self._ids)
            first = sorted(islice(self._select_in_sequence(), _CHECKED_FIRST))
            self._refuse_if_mostly_bad(TargetCounts(self._checkers).add_all(self.rows.rows(first)))

    @property
    def _ids(self) -> Ids:
        return self.rows.ids

    def _unknown_keys(self) -> str:
        named = [key for key, repeats in (self._only or {}).items() if repeats is None]
        known = {example.key for example in self._ids} if named else ()
        unknown = [key for key in named if key not in known][:5]
        if not unknown:
            return ""
        return f"{keyword('only')} names keys that the dataset lacks: {unknown!r:.200}."

    def _select(self, rows: Iterable[T], key_of: Callable[[T], Key]) -> Iterable[T]:
        """Apply `only`, `limit`, `sample` and last `shard`, so that shards split one selection."""
        arguments, only, shard = self._arguments, self._only, self._arguments.shard
        if only is not None:
            rows = (row for row in rows if key_of(row) in only)
        rows = islice(rows, arguments.limit)
        if arguments.sample is not None:
            rows = heapq.nsmallest(arguments.sample, rows, lambda row: sample_rank(key_of(row)))
        elif arguments.works_in_sample_order:
            rows = sorted(rows, key=lambda row: sample_rank(key_of(row)))
        return (row for row in rows if in_shard(key_of(row), shard)) if shard else rows

    def _select_in_sequence(self) -> Iterable[int]:
        ids = self._ids
        if self._arguments.works_in_sample_order and self._arguments.shard:
            # Each key goes with its number, since `Ids` is slow when it is read out of order.
            return (n for n, _ in self._select(enumerate(ids), lambda pair: pair[1].key))
        return self._select(range(len(ids)), lambda number: ids[number].key)

    def selected_examples(self) -> list[ExampleId]:
        """Return the selected examples in the order of their jobs, including finished examples.

        They are known once `jobs` has returned, if the source `is_planned`.
        """
        rising = sorted(self._selected)
        found = dict(zip(rising, self._ids.pick(rising), strict=True))
        return [found[number] for number in self._selected]

    def _repeats(self, key: Key) -> Iterable[int]:
        wanted, repeats = self._only and self._only[key], range(self._arguments.repeats)
        return [repeat for repeat in repeats if repeat in wanted] if wanted else repeats

    def jobs(
        self,
        recorder: Recorder,
        planner: Planner,
        code: Mapping[str, Dependencies],
        say: Callable[[str], None],
    ) -> Iterator[Job]:
        """Return the jobs. A sequence is planned at once, and a stream as it is read."""
        arguments = self._arguments
        if arguments.works_in_sample_order or arguments.selects_a_part:
            self._check_all_files(recorder)
        if self.rows.is_sequence:
            if not recorder.holds_dataset(self._ids):
                recorder.recognise(self.rows)
                if recorder.has_saved_work:
                    edited = EditedFields(recorder.rules, recorder.known, self.rows)
                    recorder.notes += filter(None, [edited.in_sequence()])
                recorder.record_dataset(self._ids, self.rows.columns(), ended=True, replaces=True)
            for example, row in self.rows.rows() if recorder.rules.header.adopts else ():
                self._adopt(recorder, example, row, loose=False)
            OutdatedPrompts(recorder, code).discard(self.rows)
            self._selected = array("L", self._select_in_sequence())
            numbers, planned = self._plan(recorder, planner)
            check_images(arguments.task, self.rows.rows(numbers))
            if self._checkers:
                self._refuse_if_mostly_bad(self._targets.add_all(self.rows.rows(numbers)))
                self._report_bad_targets(recorder, say)
            if not arguments.works_in_sample_order:
                return self._with_rows(recorder, planner, planned, numbers, self.rows.rows(numbers))
            numbers = self._in_working_order(numbers)
            return self._with_rows(recorder, planner, planned, numbers, self._fetch(numbers))
        recorder.recognise(self.rows)
        OutdatedPrompts(recorder, code).discard(self.rows)
        coming = self._select(self._read(recorder, say), lambda read: read.example.key)
        if not self.is_planned:
            return self._plan_as_read(recorder, planner, coming, say)
        held = {number: (example, row) for number, example, row in coming}
        self._selected = array("L", held)
        self.record(recorder)
        self._refuse_if_mostly_bad(self._targets.add_all(held.values()))
        self._report_bad_targets(recorder, say)
        numbers, planned = self._plan(recorder, planner)
        numbers = self._in_working_order(numbers)
        check_images(arguments.task, map(held.__getitem__, numbers))
        return self._with_rows(recorder, planner, planned, numbers, map(held.__getitem__, numbers))

    def _in_working_order(self, numbers: Sequence[int]) -> Sequence[int]:
        """Put some of the selected rows' numbers in the order of the selection."""
        return array("L", filter(set(numbers).__contains__, self._selected))

    def _fetch(self, numbers: Sequence[int]) -> Iterator[tuple[ExampleId, Any]]:
        """Yield a sequence's rows in any order.

        A lazy sequence is read from its start for each block of rows. The blocks grow, so that a
        short run holds few rows and a long run makes few passes.
        """
        start, size = 0, _FIRST_BLOCK
        while block := numbers[start : start + size]:
            rising = sorted(block)
            found = {
                number: (example, clone(row) if self.rows.reuses_rows else row)
                for number, (example, row) in zip(rising, self.rows.rows(rising), strict=True)
            }
            yield from map(found.pop, block)
            start, size = start + size, min(4 * size, _LARGEST_BLOCK)

    def _adopt(self, recorder: Recorder, example: ExampleId, row: Any, loose: bool) -> None:
        if in_shard(example.key, self._arguments.shard):
            recorder.adopter.offer(self.rows, example, row, self._arguments.repeats, loose)

    def _plan(
        self, recorder: Recorder, planner: Planner
    ) -> tuple[Sequence[int], dict[int, list[Job]]]:
        """Return the rising numbers of the rows that need work, and their jobs by number.

        A row with no records gets its jobs later, since making them all now would fill memory.
        """
        arguments, ids = self._arguments, self._ids
        is_rerun = arguments.rerun or arguments.rescore
        selected = self._selected
        if arguments.works_in_sample_order:
            selected = array("L", sorted(selected))
        with_history = selected
        if self.rows.is_sequence and not is_rerun:
            recorder.resolver.lay_out()
            if not self._only:
                with_history = selected = planner.without_settled(selected, recorder.resolver)
                # The index's directory omits reruns, and what a dry run pretends to write.
                if not (recorder.rules.has_reruns or arguments.dry_run):
                    with_history = recorder.resolver.places_with_records(selected)
        for number in with_history if recorder.user_files.has_example_files else ():
            self._check_files(recorder, ids[number].key)
        if is_rerun:
            targets = [(ids[n].key, r) for n in selected for r in self._repeats(ids[n].key)]
            self.continues_rerun = recorder.begin_rerun(targets, scores_only=not arguments.rerun)
        recorder.rules.check_blobs(ids.pick(with_history), arguments.repeats)
        planner.count_new((len(selected) - len(with_history)) * arguments.repeats)
        planned, finished = {}, set()
        for number, example in zip(with_history, ids.pick(with_history), strict=True):
            if jobs := planner.jobs(example, self._repeats(example.key), recorder.resolver):
                planned[number] = jobs
            else:
                finished.add(number)
        return array("L", filterfalse(finished.__contains__, selected)), planned

    def _refuse_if_mostly_bad(self, selected: TargetCounts) -> None:
        """Refuse the run if most targets are malformed, both in a selection and in the dataset."""
        for name in selected.mostly_bad():
            self._extend_survey(name)
            if name in self._survey.mostly_bad():
                raise self._survey.refusal(name)
            if 2 * selected.bad[name] > len(self._ids):
                raise selected.refusal(name)

    def _extend_survey(self, scorer: str) -> None:
        """Survey a sequence evenly, or read ahead in a stream: further if most targets are bad."""
        survey = self._survey
        if self.rows.is_sequence and not survey.size:
            stride = 1 + len(self._ids) // _SURVEY_OF_SEQUENCE
            survey.add_all(self.rows.rows(range(0, len(self._ids), stride)))
        while survey.size < (
            _CHECKED_FIRST if scorer in survey.mostly_bad() else _SURVEY_OF_STREAM
        ):
            if (pair := next(self._unread, None)) is None:
                return
            survey.add(*pair)
            self._read_ahead.append((pair[0], clone(pair[1])))

    def _report_bad_targets(self, recorder: Recorder, say: Callable[[str], None]) -> None:
        for note in self._targets.notes():
            (recorder.notes.append if self._arguments.dry_run else say)(note)

    def _check_files(self, recorder: Recorder, key: Key) -> None:
        for repeat in self._repeats(key):
            recorder.user_files.check(slot_of(key, repeat), self._ignore)

    def _check_all_files(self, recorder: Recorder) -> None:
        """Check the files of unselected examples too, so that readers learn of edits to them."""
        for key in recorder.known if recorder.user_files.has_example_files else ():
            for repeat in range(self._arguments.repeats):
                recorder.user_files.check(slot_of(key, repeat), self._ignore)

    def _with_rows(
        self,
        recorder: Recorder,
        planner: Planner,
        planned: dict[int, list[Job]],
        numbers: Iterable[int],
        rows: Iterable[tuple[ExampleId, Any]],
    ) -> Iterator[Job]:
        """Yield each row's jobs. A row with no planned jobs is new, and needs every repeat."""
        must_copy, repeats = self.rows.reuses_rows, self._arguments.repeats
        for number, (example, row) in zip(numbers, rows, strict=True):
            jobs = planned.pop(number, None)
            if jobs is None:
                recorder.resolver.expect(example.key, number)
                jobs = [Job(example, 0, 0, False, planner.scorers)]
                if repeats > 1:
                    jobs += [Job(example, r, 0, False, planner.scorers) for r in range(1, repeats)]
            if len(jobs) > 1:
                _link(jobs)
            for job in jobs:
                job.example = clone(row) if must_copy else row
                yield job

    def _stream(self) -> Iterator[tuple[ExampleId, Any]]:
        """Yield a stream's rows, including those that were read ahead for the survey."""
        self._unread = self.rows.rows()
        for example, row in self._unread:
            if self._checkers and self._survey.size < _CHECKED_FIRST:
                self._survey.add(example, row)
            yield example, row
            while self._read_ahead:
                yield self._read_ahead.popleft()

    def _read(self, recorder: Recorder, say: Callable[[str], None]) -> Iterator[_StreamRow]:
        """Yield each row of a stream, and record the dataset at its end."""
        for number, (example, row) in enumerate(self._stream()):
            self._unrecorded = True
            if not number and recorder.has_saved_work:
                edited = EditedFields(recorder.rules, recorder.known, self.rows)
                if note := edited.in_first_row(example, row):
                    say(note)
            recorder.notice(example, row, lenient=True)
            if recorder.rules.header.adopts:
                self._adopt(recorder, example, row, loose=True)
            yield _StreamRow(number, example, clone(row))
        if not self._ids and recorder.known:
            warn(
                "examples gave no row, so the run's dataset is left as it was. A generator can be "
                "read only once: make it anew."
            )
            return
        recorder.record_dataset(self._ids, self.rows.columns(), ended=True, replaces=True)
        self._unrecorded = False
        if unknown := self._unknown_keys():
            warn(unknown)

    def _plan_as_read(
        self,
        recorder: Recorder,
        planner: Planner,
        selected: Iterable[_StreamRow],
        say: Callable[[str], None],
    ) -> Iterator[Job]:
        for _, example, row in selected:
            if (
                recorder.has_saved_work
                and not self._only
                and planner.skips(example, recorder.resolver)
            ):
                continue
            if recorder.user_files.has_example_files:
                self._check_files(recorder, example.key)
            jobs = planner.jobs(example, self._repeats(example.key), recorder.resolver)
            if len(jobs) > 1:
                _link(jobs)
            if jobs:
                check_images(self._arguments.task, [(example, row)])
            if jobs and self._checkers:
                self._targets.add(example, row)
                self._refuse_if_mostly_bad(self._targets)
            for job in jobs:
                job.example, job.loose = row, example.key not in recorder.known
                yield job
        self._report_bad_targets(recorder, say)

    def record(self, recorder: Recorder) -> None:
        """Record the part of a stream that was read, if its end was never reached."""
        if self._unrecorded:
            self._unrecorded = False
            recorder.record_dataset(self._ids, self.rows.columns(), ended=False, replaces=False)
