"""One job from start to end: call the task, record its output, score it, record the scores."""

import time

from evalckpt.inspection.subjects import Inspection
from evalckpt.records.encoding import NOTHING, Packed, pack
from evalckpt.records.schema import Head, OutputHead
from evalckpt.runner.arguments import Arguments
from evalckpt.runner.job.callees import ScorerCallee, TaskCallee
from evalckpt.runner.job.calls import Caller
from evalckpt.runner.job.files import FileTracker
from evalckpt.runner.job.gate import Gate
from evalckpt.runner.job.keeper import Keeper
from evalckpt.runner.job.tries import Tries
from evalckpt.runner.plan.planner import Job
from evalckpt.store.read.replays import Replays
from evalckpt.store.write.recorder import Recorder

# After a writer died before its first output, flights are uploaded one by one for this long.
_WARY_SECONDS = 5.0


class Performer:
    def __init__(
        self,
        recorder: Recorder,
        arguments: Arguments,
        inspection: Inspection,
        trackers: dict[str, FileTracker],
        gate: Gate,
        tries: Tries,
    ) -> None:
        self._recorder = recorder
        self._gate = gate
        self._tries, self._settle = tries, tries.settle
        self._is_update = bool(recorder.rules.header.replays)
        replays = Replays(recorder.rules)
        keepers = {
            name: Keeper(
                recorder, replays, gate, name, trackers.get(name), inspection.step_inspector(n)
            )
            for n, name in enumerate(["", *arguments.named_scorers])
        }
        # A run keeps its earlier scorers if none are given. They cannot be called, but can lend.
        self._absent = [
            Keeper(recorder, replays, gate, name, None, None)
            for name in recorder.rules.header.scorers
            if name not in keepers
        ]
        self.task = TaskCallee("", arguments.task, arguments.max_errors, keepers[""])
        self.task.inputs = arguments.input_names
        self._scorers = {
            name: ScorerCallee(name, scorer._explained, arguments.max_errors, keepers[name])
            for name, scorer in arguments.named_scorers.items()
        }
        self._wary_until = time.monotonic() + _WARY_SECONDS * recorder.follows_early_death
        # Flights cost two more records for each example, so they wait for a first death.
        self._perform = self._in_flight if recorder.follows_death else self._work
        self.perform = self._within_limits if gate.limits else self._perform

    async def _within_limits(self, job: Job, caller: Caller) -> Head | None:
        head = None
        try:
            head = await self._perform(job, caller)
        finally:
            if limits := self._gate.limits:
                limits.end_job(id(job), bool(job.began) and type(head) is OutputHead)
        return head

    async def _in_flight(self, job: Job, caller: Caller) -> Head | None:
        recorder = self._recorder
        if not (job.head or self._gate.is_open() or await self._gate.wait(caller)):
            return None
        recorder.record_flight(job, began=True, alone=job.is_suspect)
        if not recorder.survives_kills and (job.deaths or time.monotonic() < self._wary_until):
            await caller.block(recorder.sync)
        head = await self._work(job, caller)
        recorder.record_flight(job, began=False)
        return head

    async def _work(self, job: Job, caller: Caller) -> Head | None:
        """Gives the job's result, or None if it is parked or the run stops before that is whole."""
        recorder, head = self._recorder, job.head
        if head is not None:
            output = job.output or await caller.block(self._restore, job, head)
        else:
            job.row = row = pack(job.example, "the example", True)
            if row.is_flat and type(job.example) is dict:
                job.copy = dict
            if row.blobs:  # first, so that a failure costs no call
                await caller.block(recorder.store_blobs, row)
            if (settled := await self._settle(self.task, caller, job, NOTHING)) is None:
                return None
            outcome, context = settled
            job.head = head = await self.task.record(recorder, caller, job, outcome, context)
            if outcome.error is not None:
                return head
            job.output = output = outcome.value
        if self._is_update:
            await caller.block(self._keep_scores, job, head, output)
        left: tuple[str, ...] = ()
        for name in job.scorers:
            if settled := await self._settle(self._scorers[name], caller, job, output):
                recorder.record_score(job, head, name, settled[0])
            else:  # The others go on, so that all the judges' requests share one round.
                left += (name,)
        job.scorers = left
        return None if left else head

    def _keep_scores(self, job: Job, head: Head, output: Packed) -> None:
        """An output that has come out the same keeps the scores that it had."""
        keepers = [self._scorers[name].keeper for name in job.scorers]
        if job.began and type(head) is OutputHead:
            keepers += self._absent
        kept = [keeper.name for keeper in keepers if keeper.keep_score(job, head, output)]
        job.scorers = tuple(name for name in job.scorers if name not in kept)

    def _restore(self, job: Job, head: Head) -> Packed:
        rules = self._recorder.rules
        if job.lacks_input:
            self._recorder.record_example(job.id, pack(job.example, "the example", True))
            job.lacks_input = False
        if not job.scorers:
            return NOTHING
        blobs = {name: rules.read_blob(name) for name in head.blobs or ()}
        return Packed(bytes(rules.read(head.position).output), blobs)
