"""One job from start to end: call the task, save its output, score it, save the scores."""

import time
from collections.abc import Callable
from typing import Any

from msgspec import Raw

from evalckpt.records.decoding import reopen
from evalckpt.records.encoding import NOTHING, Packed, pack
from evalckpt.records.schema import (
    Attempt,
    Error,
    ErrorRecord,
    Flight,
    Head,
    OutputRecord,
    ScoreRecord,
)
from evalckpt.runner.arguments import Arguments
from evalckpt.runner.engines.lanes import Lane, TimedOut
from evalckpt.runner.job import retry
from evalckpt.runner.job.context import ACTIVE, Current
from evalckpt.runner.job.steps import ENDED, Steps
from evalckpt.runner.plan.planner import FAILED, GUILTY_DEATHS, SUSPECT_DEATHS, Job
from evalckpt.runner.stop import Stop
from evalckpt.store.examples import clone, given
from evalckpt.store.read.index import slot_of
from evalckpt.store.values import Output, as_verdict, describe
from evalckpt.store.write.recorder import Recorder

_WARY_SECONDS = 5.0  # after a writer died before it had saved anything

Notify = Callable[[str, Job, Error], None]


class Abandoned(Exception):
    """A call that ended through no fault of its example, which stays pending."""


class Killer(Exception):
    """An example that takes its process with it, even when it runs alone."""

    def __init__(self) -> None:
        super().__init__(
            "The process died each time this example ran, also when it ran alone. It is set "
            "aside; rerun=True with only=[its key] tries it again."
        )


Killer.__name__ = Killer.__qualname__ = "ProcessDied"


class Work:
    def __init__(
        self, writer: Recorder, options: Arguments, stop: Stop, remote: Any, notify: Notify
    ) -> None:
        self.has_skipped = False  # whether a stop has left a job undone
        self._writer = writer
        self._journal = writer.journal
        self._options = options
        self._stop = stop
        self._remote = remote
        self._notify = notify
        self._breaker = retry.Breaker(options.max_errors)
        # Flights cost two more records for each example, so they wait for a first death.
        self._logs_flights = writer.follows_death or bool(writer.index.flights)
        self._wary_until = time.monotonic() + _WARY_SECONDS * writer.follows_barren_death

    async def do(self, job: Job, lane: Lane) -> Head | None:
        """Returns the job's result, or None if the run is stopping and it stays pending."""
        log = self._journal.log
        if log is None or log.failure or self._journal.refusal or log.is_behind():
            await lane.block(self._journal.check)
        if self._stop.cause is not None:
            self.has_skipped = True
            return None
        if self._logs_flights:
            await self._log_flight(job, lane, began=True)
        head: Head | None = job.head
        if head is None:
            head, output = await self._generate(job, lane)
        else:
            output = await lane.block(self._restore, job, head)
        if head is not None and output is not None:
            for name in job.scorers:
                await self._score(job, lane, head, output, name)
        if self._logs_flights:
            await self._log_flight(job, lane, began=False)
        return head

    async def _log_flight(self, job: Job, lane: Lane, began: bool) -> None:
        alone = began and job.deaths >= SUSPECT_DEATHS
        stamp = self._writer.rules.stamp
        self._journal.append(
            Flight(stamp, job.key, job.hash, began, job.repeat, job.generation, alone)
        )
        # On a bucket, a record that is not uploaded dies with the process.
        wary = began and (job.deaths or time.monotonic() < self._wary_until)
        if wary and not self._journal.appends_at_once:
            await lane.block(self._journal.sync)

    # The task

    async def _generate(self, job: Job, lane: Lane) -> tuple[Head | None, Packed | None]:
        writer, inputs = self._writer, self._options.inputs
        example = pack(job.example, "the example", True)
        copy = job.copy = dict if example.is_flat and type(job.example) is dict else clone
        input_blobs = await lane.block(writer.put_blobs, example) if example.blobs else None
        tries = 0
        while True:
            tries += 1
            if (
                not self._journal.appends_at_once
                and slot_of(job.key, job.repeat) in writer.index.steps
            ):
                await lane.block(self._journal.sync)  # Steps are replayed from the bucket.
            context = Current(job.key, job.repeat, (writer, job))
            token = ACTIVE.set(context)
            started, clock = time.time(), time.perf_counter()
            output = error = None
            try:
                if job.deaths_alone >= GUILTY_DEATHS:
                    raise Killer
                argument = (
                    copy(job.example) if inputs is None else clone(given(job.example, inputs))
                )
                if self._remote:
                    returned = self._remote.call(argument)
                else:
                    returned = await lane.call(self._options.task, argument)
                if type(returned) is Output:
                    context.add_usage(returned.usage)
                    context.metadata.update(returned.metadata or {})
                    returned = returned.value
                output = pack(returned, "output")
            except Exception as raised:
                error = raised
            except BaseException:
                self._give_up(job, context, time.perf_counter() - clock, keep_steps=True)
                raise
            finally:
                ACTIVE.reset(token)
            seconds = int((time.perf_counter() - clock) * 1e6) / 1e6
            steps, context._steps = context._steps, ENDED
            in_step = type(steps) is Steps and steps.end(error, isinstance(error, TimedOut))
            if error is None:
                self._breaker.success()
                break
            if failure := self._journal.failure or self._journal.refusal:
                self._stop.request(failure)
            # After an interrupt, an error is likely its echo: a child process got it too.
            lost = self._stop.interrupted or failure is not None or type(error) is Abandoned
            pause = retry.pause_after(error, tries, self._options.retries)
            if not lost and (pause is None or isinstance(error, Killer)):
                break
            self._give_up(job, context, seconds, keep_steps=lost or in_step)
            if lost or not await self._pause(lane, pause or 0):
                self.has_skipped = True
                return None, None

        record: Any = (ErrorRecord if output is None else OutputRecord)(
            writer.new_id(),
            writer.rules.stamp,
            job.key,
            job.hash,
            job.repeat,
            job.whole,
            job.generation,
            job.loose,
            seconds,
        )
        record.started = int(started * 1e3) / 1e3
        record.input, record.input_blobs = Raw(example.json), input_blobs
        if output is not None:
            record.output = Raw(output.json)
        elif error is not None:
            self._note_failure(record, job, error, in_step)
        if context._charges:
            record.usage, spent = context._settle()
            record.spent = None if spent == (record.usage or {}) else spent
        metadata = NOTHING
        if context.metadata:
            metadata = pack(dict(context.metadata), "metadata", True)
            record.metadata = Raw(metadata.json)
        if metadata.blobs or (output and output.blobs):
            record.blobs = await lane.block(writer.put_blobs, output or NOTHING, metadata)
        return self._journal.append(record), output

    def _give_up(self, job: Job, context: Current, seconds: float, keep_steps: bool) -> None:
        """Log what a try without a result has cost."""
        if type(context._steps) is Steps:
            context._steps.end(None, False)
        attempt = Attempt(self._writer.rules.stamp, job.key, job.hash, job.repeat)
        attempt.seconds, attempt.keep_steps = round(seconds, 6), keep_steps
        attempt.spent = context._settle()[1] or None
        if self._journal.is_open:
            self._journal.append(attempt)

    def _note_failure(
        self, record: ErrorRecord, job: Job, raised: Exception, keep_steps: bool
    ) -> None:
        record.error = error = describe(raised, self._writer.secrets)
        record.set_aside, record.keep_steps = isinstance(raised, Killer), keep_steps
        self._notify("The task", job, error)
        why = self._breaker.failure(failed_before=job.reason == FAILED)
        if retry.is_fatal(raised):
            why = "no example can succeed like this"
        if why:
            self._stop.request(retry.stopped(why, error))

    async def _pause(self, lane: Lane, seconds: float) -> bool:
        """Wait for the next try. Returns whether it may be made."""
        until = time.monotonic() + seconds
        while self._stop.cause is None and (left := until - time.monotonic()) > 0:
            await lane.sleep(min(left, 0.1))
        await lane.block(self._journal.check)
        return self._stop.cause is None

    # Scorers

    def _restore(self, job: Job, head: Head) -> Packed | None:
        index = self._writer.index
        if job.lacks_input:
            example = pack(job.example, "the example", True)
            self._writer.save_example((job.key, job.hash, job.whole), example)
        if not job.scorers:
            return None
        blobs = {name: index.blobs.read(name) for name in head.blobs or ()}
        return Packed(bytes(index.read(head.position).output), blobs)

    async def _score(self, job: Job, lane: Lane, head: Head, output: Packed, name: str) -> None:
        rules = self._writer.rules
        record = ScoreRecord(head.id, job.key, name, rules.header.scorers[name], None, job.repeat)
        if rules.has_rescores:
            record.generation = rules.score_generation(head)
        if job.whole != head.whole:
            record.whole = job.whole or job.hash
        context = Current(job.key, job.repeat)  # One for all tries: each is paid for.
        tries = 0
        while True:
            tries += 1
            token = ACTIVE.set(context)
            try:
                if job.deaths_alone >= GUILTY_DEATHS and job.head and name == job.scorers[0]:
                    raise Killer
                # From its stored form, so that a scorer sees the same fresh or restored.
                value = reopen(output)
                function = self._options.scorers[name].function
                returned = await lane.call(function, job.copy(job.example), value)
                if type(returned) is bool:
                    record.value = returned
                else:
                    record.value, record.explanations, usage = as_verdict(returned)
                    context.add_usage(usage)
                break
            except Exception as raised:
                record.set_aside = isinstance(raised, Killer)
                pause = retry.pause_after(raised, tries, self._options.retries)
                if record.set_aside or pause is None or not await self._pause(lane, pause):
                    record.error = describe(raised, self._writer.secrets)
                    break
            finally:
                ACTIVE.reset(token)
        if record.error and self._stop.interrupted:
            self._give_up(job, context, 0, keep_steps=True)
            return
        if context._charges:
            record.usage = context._settle()[0]
        self._journal.append(record)
        if record.error:
            self._notify(f"The scorer {name!r}", job, record.error)
