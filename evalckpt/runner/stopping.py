"""Feeds a run's settled examples to a stopping rule in sample order, and paces the run by it."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from evalckpt.analysis.baseline import path_from_run
from evalckpt.errors import BadInput
from evalckpt.records.schema import MONEY, Key, StoredDecision
from evalckpt.runner.arguments import Arguments
from evalckpt.runner.plan.planner import Job
from evalckpt.store.examples import ExampleId
from evalckpt.store.read.costs import sample_costs
from evalckpt.store.read.decisions import (
    PENDING,
    SlotResult,
    decision_record,
    has_decision_records,
    last_decision,
    results_of,
    rows_up_to,
    stored_decision,
)
from evalckpt.store.read.view import View
from evalckpt.store.values import add_usage
from evalckpt.store.write.recorder import Recorder
from evalckpt.text import ON_COMMAND_LINE

_AHEAD_PER_WORKER = 4  # how many jobs may be begun past the first example that is not settled
FIRST_BATCH_ROUND = 100  # jobs, for a batch API or a task that takes lists

Settled = tuple[ExampleId, list[SlotResult]]


def settled_results(
    recorder: Recorder, arguments: Arguments, example: ExampleId
) -> list[SlotResult]:
    """Return the results of an example's selected repeats, or none while any is pending."""
    results, wanted = (
        results_of(recorder.rules, example, arguments.repeats),
        arguments.wanted_repeats,
    )
    if repeats := wanted and wanted[example.key]:
        results = [one for repeat, one in enumerate(results) if repeat in repeats] or results
    return [] if any(result is PENDING for result in results) else results


class StoppingRule(ABC):
    """Answers the question of `until` for one run. The run's own thread makes all calls."""

    @abstractmethod
    def begin(
        self, view: View, examples: list[ExampleId], say: Callable[[str], None]
    ) -> list[ExampleId]:
        """Return those of the selected examples that the rule can use, still in sample order."""

    @abstractmethod
    def decide_from_saved(self, saved: Iterator[Settled]) -> None:
        """Decide from the saved results if they suffice, before any failure is tried again.

        If they do not, the rule must forget them, since `take` starts at the first example.
        """

    @abstractmethod
    def take(self, example: ExampleId, results: list[SlotResult]) -> None:
        """Take the next example, whose results are final."""

    @property
    @abstractmethod
    def is_decided(self) -> bool:
        """Whether the run needs no more calls."""

    @abstractmethod
    def conclude(self, view: View) -> StoredDecision | None:
        """Return the decision, if there is one. The caller fills in its calls and savings."""

    @abstractmethod
    def describe_undecided(self) -> str:
        """Say that the examples ran out before the question was answered."""


class Pacer:
    """Tells the scheduler whether a job may begin. Jobs must be offered in sample order."""

    def __init__(
        self,
        rule: StoppingRule,
        recorder: Recorder,
        arguments: Arguments,
        examples: list[ExampleId],
    ) -> None:
        self.rule = rule
        self.examples = examples
        self.uses_batches = False  # The scheduler sets this once a job waits for a batch.
        self._recorder = recorder
        self._arguments = arguments
        self._places = {example.key: place for place, example in enumerate(examples)}
        self._open: Counter[Key] = Counter()  # jobs that were begun and have no result yet
        self._offered = 0  # All jobs of the examples before this place have been begun.
        self._taken = 0
        self._round_end = 0
        self.error: BadInput | None = None  # why the rule cannot use a score
        rule.decide_from_saved(self._settled(0))

    def _settled(self, start: int) -> Iterator[Settled]:
        """Yield the examples from a place on, up to the first that has a pending repeat."""
        for place in range(start, len(self.examples)):
            example = self.examples[place]
            if not (results := settled_results(self._recorder, self._arguments, example)):
                return
            yield example, results

    @property
    def is_decided(self) -> bool:
        """Whether no more jobs should begin: the rule has decided, or it has met an error."""
        return self.rule.is_decided or self.error is not None

    @property
    def has_run_out(self) -> bool:
        return self._taken == len(self.examples)

    def offer(self, job: Job | None) -> bool:
        """Announce the next job, or `None` after the last. Return whether the rule can use it."""
        place = len(self.examples) if job is None else self._places.get(job.id.key)
        if place is not None:
            self._offered = place
            self._advance()
        return place is not None

    def may_begin(self, job: Job, workers: int) -> bool:
        """Whether the job is near enough to the examples that the rule has taken."""
        arguments, taken = self._arguments, self._taken
        place, repeats = self._places[job.id.key], arguments.repeats
        if arguments.offline:  # Nothing is paid for, and some examples will never be settled.
            return True
        if not (self.uses_batches or arguments.batch_size):
            ahead = max(math.ceil(_AHEAD_PER_WORKER * workers / repeats), taken // 2)
            return place < taken + ahead
        if taken >= self._round_end:
            jobs = max(FIRST_BATCH_ROUND, taken * repeats)
            if size := not self.uses_batches and arguments.batch_size:
                jobs = min(size * workers, jobs // size * size or jobs)
            self._round_end = taken + max(1, jobs // repeats)
        return place < self._round_end

    def is_paid_for(self, job: Job) -> bool:
        """Whether a job has replies to collect from a batch."""
        return self._recorder.batches.has_requests(job.id.key, job.repeat)

    def is_withdrawn(self, job: Job) -> bool:
        """Whether a job that is waiting for its turn is no longer needed. Workers call this."""
        return self.is_decided and not (job.began or job.entry or self.is_paid_for(job))

    def began(self, job: Job) -> None:
        self._open[job.id.key] += 1

    def finished(self, job: Job) -> None:
        self._open[job.id.key] -= 1
        self._advance()

    def _advance(self) -> None:
        settled = self._settled(self._taken)
        while self._taken < self._offered and not self.is_decided:
            if self._open[self.examples[self._taken].key] or not (pair := next(settled, None)):
                return
            try:
                self.rule.take(*pair)
            except BadInput as error:  # It is raised once the calls in flight have been saved.
                self.error = error
                return
            self._taken += 1


def save_decision(
    recorder: Recorder, decision: StoredDecision | None, examples: Sequence[ExampleId] = ()
) -> None:
    """Store a decision with what it saved of `examples`, or store that the run has none."""
    if decision is None and not has_decision_records(recorder.rules):
        return
    recorder.sync()
    view = recorder.view()
    if decision:
        keys = {example.key for example in examples}
        taken = [entry for entry in rows_up_to(view, decision) if entry.key in keys]
        decision.earlier_outputs = view.select(taken).count("is_earlier")
        _add_savings(view, decision, keys)
        decision.baseline_from_run = path_from_run(view.storage, decision.baseline_path)
    # A writer that stores nothing would leave a run that was killed marked as interrupted.
    is_interrupted = decision and View(view.rules).state() == "interrupted"
    # An outdated decision marks a run as stopped early, until the run is finished.
    is_finished = decision is None and last_decision(view) and view.is_complete()
    if decision != stored_decision(view) or is_interrupted or is_finished:
        recorder.record_decision(decision_record(view, decision))


def retry_advice(view: View, selected: list[ExampleId], decision: StoredDecision) -> list[str]:
    """Say how to try a decided run's failures again, including those of calls in flight."""
    failed = {view.entry_at(row).key for row in view.result_table.to_try_again()}
    places = {example.key: place for place, example in enumerate(selected)}
    if not (failed := failed & places.keys()):
        return []
    size = 1 + max(places[key] for key in (*failed, decision.last_key))
    way = f"run once with sample={size} in place of until"
    if ON_COMMAND_LINE.get():
        way = f"use `evalckpt run` once with --no-until --sample {size}"
    return [f"To try the failures again, {way}, and then as before."]


def _add_savings(view: View, decision: StoredDecision, keys: set[Key]) -> None:
    rows = [entry for entry in view.rows if entry.key in keys]
    decision.calls = sum(bool(entry.position) for entry in rows)
    decision.calls_saved = left = len(rows) - decision.calls
    costs, each = sample_costs(view.rules), dict[str, float]()
    for name in ("", *view.header.scorers):
        add_usage(each, costs.usage.get(name, {}))
    decision.usd_saved = each[MONEY] * left if MONEY in each else None
    decision.seconds_saved = costs.seconds * left
