"""One job from start to end: call the task, record its output, score it, record the scores."""

import time
from collections.abc import Awaitable
from typing import Any

from evalckpt.inspection.subjects import Inspection
from evalckpt.records.decoding import reopen
from evalckpt.records.encoding import NOTHING, Packed, pack
from evalckpt.records.schema import Head
from evalckpt.runner.arguments import Arguments
from evalckpt.runner.job.calls import Caller
from evalckpt.runner.job.context import Current
from evalckpt.runner.job.files import FileTracker
from evalckpt.runner.job.gate import Gate
from evalckpt.runner.job.keeper import Keeper
from evalckpt.runner.job.tries import Callee, Notify, Tries
from evalckpt.runner.plan.planner import Job
from evalckpt.runner.stop import Stop
from evalckpt.store.examples import clone
from evalckpt.store.read.replays import Replays
from evalckpt.store.rows import member_of
from evalckpt.store.values import Verdict, as_verdict
from evalckpt.store.write.recorder import Recorder

# After a writer died before its first output, flights are uploaded one by one for this long.
_WARY_SECONDS = 5.0
_YES_OR_NO = Verdict(False), Verdict(True)


class _TaskCallee(Callee):
    inputs: list[str] | None

    def call(self, caller: Caller, job: Job, output: Packed) -> Awaitable[Any]:
        if self.inputs is None:
            return caller.call_task(job, self.function, job.copy(job.example))
        given = {name: member_of(job.example, name) for name in self.inputs}
        return caller.call_task(job, self.function, clone(given))

    def stored_form(self, returned: Any, context: Current) -> Packed:
        return pack(returned if type(returned) is str else context._unwrap(returned), "output")


class _ScorerCallee(Callee):
    def call(self, caller: Caller, job: Job, output: Packed) -> Awaitable[Any]:
        # From its stored form, so that a scorer sees the same output, fresh or restored.
        value = output.text or reopen(output)
        return caller.call(job, self.function, job.copy(job.example), value)

    def stored_form(self, returned: Any, context: Current) -> Verdict:
        if type(returned) is bool:
            return _YES_OR_NO[returned]
        verdict = as_verdict(returned)
        context.add_usage(verdict.usage)
        return verdict


class Performer:
    def __init__(
        self,
        recorder: Recorder,
        arguments: Arguments,
        inspection: Inspection,
        trackers: dict[str, FileTracker],
        stop: Stop,
        notify: Notify,
    ) -> None:
        self.gate = Gate(recorder, stop)
        self._recorder = recorder
        self._tries = Tries(recorder, self.gate, stop, arguments.retries, notify)
        self._settle, self.calls = self._tries.settle, self._tries.calls
        self._is_update = bool(recorder.rules.header.replays)
        replays = Replays(recorder.rules)
        keepers = {
            name: Keeper(
                recorder, replays, self.gate, name, trackers.get(name), inspection.step_inspector(n)
            )
            for n, name in enumerate(["", *arguments.named_scorers])
        }
        # A run keeps its earlier scorers if none are given. They cannot be called, but can lend.
        self._absent = {
            name: Keeper(recorder, replays, self.gate, name, None, None)
            for name in recorder.rules.header.scorers
            if self._is_update and name not in keepers
        }
        self._task = _TaskCallee("", arguments.task, arguments.max_errors, keepers[""])
        self._task.inputs = arguments.input_names
        self._scorers = {
            name: _ScorerCallee(name, scorer.function, arguments.max_errors, keepers[name])
            for name, scorer in arguments.named_scorers.items()
        }
        self._wary_until = time.monotonic() + _WARY_SECONDS * recorder.follows_early_death
        # Flights cost two more records for each example, so they wait for a first death.
        self.perform = self._in_flight if recorder.follows_death else self._work

    async def _in_flight(self, job: Job, caller: Caller) -> Head | None:
        recorder = self._recorder
        if not (self.gate.is_open() or await self.gate.wait(caller)):
            return None
        recorder.record_flight(job, began=True, alone=job.is_suspect)
        if not recorder.survives_kills and (job.deaths or time.monotonic() < self._wary_until):
            await caller.block(recorder.sync)
        head = await self._work(job, caller)
        recorder.record_flight(job, began=False)
        return head

    async def _work(self, job: Job, caller: Caller) -> Head | None:
        """Gives the job's result, or None if the run stops before that is whole."""
        recorder, head = self._recorder, job.head
        if head is not None:
            output = await caller.block(self._restore, job, head)
        else:
            row = pack(job.example, "the example", True)
            if row.is_flat and type(job.example) is dict:
                job.copy = dict
            if row.blobs:  # first, so that a failure costs no call
                await caller.block(recorder.store_blobs, row)
            if (settled := await self._settle(self._task, caller, job, NOTHING)) is None:
                return None
            outcome, context = settled
            output = outcome.value or NOTHING
            if context.metadata:
                outcome.metadata = pack(dict(context.metadata), "metadata", True)
            if output.blobs or outcome.metadata.blobs:
                await caller.block(recorder.store_blobs, output, outcome.metadata)
            head = recorder.record_result(job, row, outcome)
            if self._is_update and outcome.trail is None:
                self._tries.count_call()
            if outcome.error is not None:
                return head
            for keeper in self._absent.values():
                await caller.block(keeper.keep_score, job, head, output)
        for name in job.scorers:
            scorer = self._scorers[name]
            if self._is_update and await caller.block(scorer.keeper.keep_score, job, head, output):
                continue
            if (settled := await self._settle(scorer, caller, job, output)) is None:
                return None
            recorder.record_score(job, head, name, settled[0])
        return head

    def _restore(self, job: Job, head: Head) -> Packed:
        rules = self._recorder.rules
        if job.lacks_input:
            self._recorder.record_example(job.id, pack(job.example, "the example", True))
        if not job.scorers:
            return NOTHING
        blobs = {name: rules.read_blob(name) for name in head.blobs or ()}
        return Packed(bytes(rules.read(head.position).output), blobs)
