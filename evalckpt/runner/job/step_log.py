"""Connects the step cache to the run: finds saved steps in the log, and appends new ones."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

from evalckpt.analysis.run_notes import changed_model
from evalckpt.calls.attempt_steps import AttemptSteps
from evalckpt.calls.cache import (
    ANY_FUNCTION,
    EARLIER,
    NO_HISTORY,
    SavedStep,
    StepCache,
    StepHistory,
)
from evalckpt.calls.context import Current
from evalckpt.calls.scope import StepScope
from evalckpt.errors import Damaged
from evalckpt.records.encoding import NOTHING, Packed, digest
from evalckpt.records.request_differences import Parts, request_parts
from evalckpt.records.schema import ResultEntry, StepEntry, StepRecord, Usage
from evalckpt.runner.files.tracker import FileTracker, owner_of
from evalckpt.runner.job.step_search import StepSearch, file_owner
from evalckpt.runner.plan.planner import Job
from evalckpt.store.checkpointer import PerExampleCheckpointer
from evalckpt.store.examples import Shard, in_shard, slot_of
from evalckpt.store.read.replays import Replays, Work
from evalckpt.store.read.result import joined_pieces
from evalckpt.store.read.rules import Rejection, Rules, identity_of
from evalckpt.store.read.saved_steps import content_of, sample_of
from evalckpt.store.read.steps import of_score, with_inner_steps
from evalckpt.store.settings.earlier_steps import earlier_sources
from evalckpt.store.values import Verdict, add_usage
from evalckpt.store.write.copying import inherited_step, read_score
from evalckpt.store.write.inbox import PendingStep
from evalckpt.store.write.outcomes import Outcome, StepSummary
from evalckpt.store.write.recorder import Recorder


class _PreviousRequests:
    """The requests of the attempt that an update replaces. They are read at the first miss."""

    def __init__(self, rules: Rules, replays: Replays, work: Work) -> None:
        self._rules, self._replays, self._work = rules, replays, work

    def __iter__(self) -> Iterator[Parts]:
        return iter(self._parts)

    @cached_property
    def _parts(self) -> list[Parts]:
        rules, slot = self._rules, self._work.slot
        try:
            steps = self._replays.previous_attempt(self._work)
            records = [rules.read(step.position) for step in steps if step.model]
            settings, messages = (
                joined_pieces(rules, slot, records, member) for member in ("settings", "messages")
            )
        except Damaged:
            return []
        return [
            request_parts(record.model, settings[record.call][0], messages[record.call])
            for record in records
            if record.call in settings and record.call in messages
        ]


class StepLog:
    """The saved steps of the task, whose `name` is empty, or of one scorer."""

    def __init__(
        self,
        checkpointer: PerExampleCheckpointer,
        search: StepSearch,
        name: str,
        scope: StepScope,
        files: FileTracker | None,
        note: Callable[[str], None],
    ) -> None:
        recorder = checkpointer._recorder
        self.name = name
        self.files = files  # None where a `version` stands in for them
        self.wait_until_ready = recorder.wait_until_ready
        self._recorder, self._rules = recorder, recorder.rules
        self._checkpointer = checkpointer
        self._search, self._replays = search, search.own.replays
        self.scope, scope.log = scope, self
        self.note = note
        self._served: set[tuple[str, str]] = set()  # the requested and named models of this start
        self._appending = threading.Lock()
        # Whether the task or scorer has reported costs that are not those of requests to models.
        shares = recorder.spending.shares()
        self.has_own_costs = any(share.scorer == name and not share.model for share, _ in shares)
        self._owner = owner_of(recorder, name)
        self._scorer = self._owner if name else ""
        scope.is_run_open = lambda: recorder.is_open
        if not name:
            scope.take_over_threads()

    # Reading

    def open_steps(self, context: Current) -> AttemptSteps:
        return AttemptSteps(context, self.scope, self.open_cache(context._job, context._output))

    def open_cache(self, job: Job, output: Packed = NOTHING) -> StepCache:
        """Return the cache for one attempt. `output` is what a scorer is given."""
        template = StepRecord(
            self._rules.stamp, job.id.key, job.id.hash, "", job.repeat, job.generation
        )
        if self._scorer:
            template.scorer, template.scorer_name = self._scorer, self.name
            template.given = digest([job.id.whole, output.json])[:16]
        is_first_attempt = job.failures is None and job.awaited is None
        if is_first_attempt and self._recorder.is_first_writer and not self._search.runs:
            return StepCache(template, NO_HISTORY, self, job)
        work = Work(slot_of(job.id.key, job.repeat), job.id.hash, self._scorer, template.given)
        template.generation = max(job.generation, self._replays.newest_rerun(work.slot))
        template.retried = not self._scorer and self._rules.has_failed(work.slot, work.hash)
        return StepCache(template, self._history(job, work), self, job)

    @cached_property
    def _earlier_sources(self) -> set[str]:
        return earlier_sources(self._rules, self.name)

    def _history(self, job: Job, work: Work) -> StepHistory:
        history = StepHistory(batch_errors=(job.refusals or {}).get(self.name, {}))
        own, inherited = self._replays.usable(work)
        candidates: dict[tuple[str, str], list[StepEntry]] = defaultdict(list)
        for step in reversed(inherited):
            candidates[step.call, step.function].append(step)
            if (step.scorer or identity_of(step)) in self._earlier_sources:
                candidates[step.call, EARLIER + step.function].append(step)
                history.has_earlier_steps = True
        candidates.update(((step.call, ANY_FUNCTION), [step]) for step in own)
        for (call, function), steps in candidates.items():
            history.saved[call, function] = self._load(steps, function != ANY_FUNCTION, history)
        history.miss_reasons = {step.call: why for step, why in self._replays.rejected(work)}
        history.miss_reasons.update((step.call, "the function was edited") for step in inherited)
        history.elsewhere = self._search.finder(self.name, job.id.key, job.repeat, work)
        if self._rules.header.is_update or self._rules.header.replays:
            history.previous_requests = _PreviousRequests(self._rules, self._replays, work)
        if self.scope.options.offline:
            history.outer_calls = {s.call for s in inherited if self._rules.read(s.position).inside}
            history.outer_calls |= history.elsewhere.outer_calls() if history.elsewhere else set()
        if self._recorder.batches.has_requests(job.id.key, job.repeat):
            history.has_batch_requests, history.request_ids = True, self._request_ids(work)
        return history

    def _request_ids(self, work: Work) -> dict[tuple[str, str], str]:
        own, inherited = self._replays.usable(work, in_batches=True)
        requests = [(r, r.function) for r in inherited] + [(r, ANY_FUNCTION) for r in own]
        return {
            (request.call, function): request.id
            for request, function in requests
            if self._recorder.batches.is_open(request.id) and not self._recorder.has_step(request)
        }

    def _has_discarded_copy(self, records: list[StepRecord]) -> bool:
        """Whether a rerun has thrown away one of these replies, under any key."""
        discarded = self._search.own.has_discarded
        return any(one.model and discarded(content_of(one), sample_of(one)) for one in records)

    def _load(
        self, steps: list[StepEntry], is_inherited: bool, history: StepHistory
    ) -> Iterator[SavedStep]:
        """Read the steps that can be replayed, each only when it is asked for."""
        rules = self._rules
        for step in steps:
            source, files = step.scorer or identity_of(step), self.files if step.reader else None
            owner = file_owner(source, step.reader)
            if is_inherited and files and files.have_changed(owner):
                history.miss_reasons[step.call] = Rejection.EDITED_FILE.value
                continue
            records = [record for record, _ in with_inner_steps(rules, step)]
            if is_inherited and self._has_discarded_copy(records):
                history.miss_reasons[step.call] = Rejection.RERUN.value
                continue
            # The step's fingerprint may have missed the change. Its requests are replayed instead.
            has_requests = any(record.model for record in records[1:])
            if (
                has_requests
                and is_inherited
                and self._replays.is_from_other_version(step, self.name)
            ):
                continue
            try:
                blobs = {name: rules.read_blob(name) for name in step.blobs or ()}
            except Damaged:
                history.miss_reasons[step.call] = "damaged"
                continue
            is_copied = is_inherited or identity_of(step) != rules.header.identity
            read = files.paths_of(owner) if files else ()
            was_reported = records[0].reported or self._replays.was_reported(step)
            yield SavedStep(records, blobs, source if is_copied else "", read, was_reported)

    def may_pay_unrecorded(self, job: Job) -> bool:
        """Whether a call would probably pay for something that an offline run cannot hold back."""
        return self.has_own_costs and not self._replays.has_steps(slot_of(job.id.key, job.repeat))

    # Writing

    def prepare(self, step: PendingStep, job: Any) -> None:
        record, files = step.record, self.files
        if step.blobs:
            self._recorder.store_blobs(Packed(b"", step.blobs))
        if files is None or not record.reader:
            return
        owner = file_owner(self._owner, record.reader)
        if step.inherited_from:
            files.inherit(file_owner(step.inherited_from, record.reader), owner)
            return
        if record.files:
            files.add_to(job, record.files)
        record.files = files.settle(job)
        files.give_to_steps(owner, step.read)

    def append(self, step: PendingStep) -> None:
        record = step.record
        with self._appending:
            self._recorder.record_step(record)
        if step.inherited_from and not record.inside:
            self._search.reuse.count(step.inherited_from)
        if record.served and (record.model, record.served) not in self._served:
            self._served.add((record.model, record.served))
            if names := self._rules.changed_models().get(record.model):
                self.note(changed_model((record.model, names)))

    def append_late(self, step: PendingStep) -> bool:
        """Append the step unless its call is saved already, since the last step would win."""
        with self._appending:
            if is_wanted := self._recorder.is_open and not self._replays.has_call(step.record):
                self._recorder.record_step(step.record)
        return is_wanted

    def spend(self, model: str, spent: Usage) -> None:
        self._recorder.record_spending(self.name, model, spent)

    def append_from_worker(
        self, job: Job, attempt: str, steps: Sequence[PendingStep | None]
    ) -> Usage:
        """Move one attempt's steps from the inbox to the log, and return what they have spent."""
        spent = Usage()
        for step in filter(None, steps):
            add_usage(spent, step.record.spent)
            self.prepare(step, job)
            self.append(step)
        if steps:
            self._recorder.sync()
        for number in range(len(steps)):
            self._recorder.inbox.remove(f"{attempt}-{number}")
        return spent

    def inherit_score(self, job: Job, entry: ResultEntry, output: Packed) -> bool:
        """Copy this scorer's score of an equal output from an earlier revision, if there is one."""
        rules = self._rules
        for earlier, score_entry in self._replays.earlier_scores(entry, job.id.whole, self.name):
            if bytes(rules.read(earlier.position).output) != output.json:
                continue
            score = read_score(rules, earlier, score_entry)
            if steps := of_score(rules, earlier, score, score_entry.position):
                template = self.open_cache(job, output).template
                for record, _ in reversed(steps):
                    self._recorder.record_step(inherited_step(record, template))
            outcome = Outcome(Verdict(score.value, score.explanations, None, score.reading))
            outcome.usage, outcome.files = score.usage, score.files
            outcome.step_summary = StepSummary(score.steps or [], given=score.given)
            self._checkpointer._save_score(job, entry, self.name, outcome)
            return True
        return False


def empty_inbox(recorder: Recorder, files: FileTracker | None, shard: Shard | None) -> None:
    """Append the steps that workers finished for a driver that died before it could do so."""
    names = []
    for name, step in recorder.inbox.everything():
        if step and not in_shard(step.record.key, shard):
            continue
        names.append(name)
        # A copy of an inherited step cost nothing, and is simply made again.
        if step and not (step.inherited_from or recorder.has_step(step.record)):
            recorder.store_blobs(Packed(b"", step.blobs))
            if files and step.record.reader:
                opened = files.as_they_were(step.opened) or {}
                step.record.files = (step.record.files or {}) | opened or None
            recorder.record_step(step.record)
    if names:
        recorder.sync()
    for name in names:
        recorder.inbox.remove(name)
