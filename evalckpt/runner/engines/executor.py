"""Runs the task on a user's executor. The driver's threads wait for it, score and save."""

import concurrent.futures as futures
import contextvars
import os
import pickle
import threading
from typing import Any

from evalckpt.calls.context import ACTIVE, Current, outside_attempt
from evalckpt.calls.errors import TimedOut
from evalckpt.calls.usage import Charge
from evalckpt.dependencies.file_hashes import signature_of
from evalckpt.dependencies.workers import expect
from evalckpt.errors import BadInput, RunStopped
from evalckpt.runner.arguments import Arguments
from evalckpt.runner.engines.threads import Threads, call_and_wait
from evalckpt.runner.engines.worker import (
    Answer,
    Mismatch,
    Reply,
    Request,
    SentCache,
    Setup,
    as_received,
    dumps,
    serve,
)
from evalckpt.runner.files.open_hooks import RAW, WRITTEN
from evalckpt.runner.job.caller import Abandoned, Function
from evalckpt.runner.job.step_log import StepLog
from evalckpt.runner.plan.planner import Job
from evalckpt.store.values import DescribedError
from evalckpt.store.write.inbox import PendingStep
from evalckpt.store.write.outcomes import StepSummary
from evalckpt.text import brief, keyword

_SMALL_SETUP = 16 << 10  # A larger setup is sent only to a worker that asks for it.


def _stopped_by(mismatch: Mismatch) -> RunStopped:
    return RunStopped(
        "A worker of the executor has other code or values than this process, so the task was not "
        f"run there. These differ: {brief(', '.join(mismatch.labels), 400)}. After an edit, "
        "restart the workers, and this process too if it imported the file before the edit. A "
        "global that is set here after its module was imported does not reach the workers: give "
        "the value to the task, as with functools.partial. If a value is meant to differ, name it "
        f"in {keyword('ignore', '[...]')}."
    )


class OnExecutor(Threads):
    _by_value = True  # A cluster's workers cannot import the script that started it.

    def _set_up(self, arguments: Arguments) -> None:
        super()._set_up(arguments)
        self._executor: Any = arguments.executor
        self._running: dict[futures.Future[Any], Any] = {}  # with the executor of each
        self._is_closed = False
        self._setup_name, self._setup = os.urandom(16).hex(), b""
        # No executor has a public way to say its size.
        client = getattr(self._executor, "_client", None)  # Dask's
        size = (
            sum(client.nthreads().values())
            if client
            else getattr(self._executor, "_max_workers", 1)
        )
        self._size = max(1, size)
        self.workers = arguments.workers or self._size
        if not isinstance(self._executor, futures.ThreadPoolExecutor):
            address = self._recorder.address(arguments.storage_options)
            ignore = list(arguments.ignore or ())
            initializer, expected = getattr(self._executor, "_initializer", None), None
            if arguments.version is None:
                expected = expect(arguments.task, self._inspected, initializer)
            setup = Setup(arguments.task, expected, ignore, address, arguments.call_options)
            try:
                self._setup = dumps(setup, self._by_value)
            except Exception as error:
                raise BadInput(
                    f"The task cannot be sent to the executor's workers: {error}. Define it at "
                    "the top of a module, and make clients and models inside it on first use."
                ) from error

    async def call_task(self, job: Job, function: Function, *args: Any) -> Any:
        if not self._setup:  # The timeout starts in the worker, after the executor's queue.
            run = contextvars.copy_context().run
            return self._run(self._executor, run, call_and_wait, function, args, self._timeout)
        context = ACTIVE.get()
        reply = outside_attempt(self._run_in_worker, context, args[0])
        context._charges.append(Charge((), reply.usage or {}, reply.spent))
        context.metadata.update((name, pickle.loads(data)) for name, data in reply.metadata.items())
        if reply.error is not None:
            raise DescribedError(reply.error) from reply.advice
        returned = pickle.loads(reply.returned)
        return returned if context._open_steps else list(map(as_received, returned))

    def _run_in_worker(self, context: Current, argument: Any) -> Reply:
        """Send an attempt to a worker, and save the steps that the worker has made."""
        job, example = context._job, dumps(argument, self._by_value)
        request = Request(
            self._setup_name, None, example, job.id.key, job.repeat, None, self._timeout
        )
        if context._open_steps is None:  # A task that takes a list has no steps.
            return self._apply_reply(context, self._ask(job, request))
        cache, attempt = context._open_steps(context).cache, os.urandom(12).hex()
        sent = SentCache(attempt, cache.template, cache.history.loaded())
        try:
            reply = self._ask(job, request._replace(cache=sent))
        except Exception as error:
            self._save_steps_from_inbox(context, cache.writer, attempt, error)
            raise
        self._apply_reply(context, reply)
        if reply.new_steps:
            summary, steps, _ = reply.new_steps
            summary.unsettled = cache.writer.append_from_worker(job, attempt, steps)
        return reply

    def _apply_reply(self, context: Current, reply: Reply) -> Reply:
        """Pass on what a worker has found out, apart from its steps and its value."""
        self._note_files(context, reply.opened)
        for model, spent in reply.spending:
            context._scope.log.spend(model, spent)
        for note in reply.notes:
            context._scope.log.note(note)
        if reply.new_steps:
            summary, _, batch_requests = reply.new_steps
            context._summary, summary.batch_requests = summary, pickle.loads(batch_requests)
            summary.is_from_worker = True
        return reply

    def _ask(self, job: Job, request: Request) -> Reply:
        reply = None
        for setup in (self._setup if len(self._setup) <= _SMALL_SETUP else None, self._setup):
            reply = reply or self._send(
                job, request._replace(setup=setup, nonce=os.urandom(16).hex())
            )
        assert reply is not None
        if isinstance(reply, Mismatch):
            self._stop.request(_stopped_by(reply))
            raise Abandoned
        return reply

    def _save_steps_from_inbox(
        self, context: Current, log: StepLog, attempt: str, error: Exception
    ) -> None:
        """No reply has come, but the worker may have finished some steps."""
        found = list(self._recorder.inbox.of_attempt(attempt))
        steps: list[PendingStep] = list(filter(None, found))
        for step in steps:
            self._note_files(context, step.opened)
        context._summary = StepSummary(
            keep_steps=not isinstance(error, TimedOut),
            made=sum(not (step.inherited_from or step.record.inside) for step in steps),
            unsettled=log.append_from_worker(context._job, attempt, found),
            is_from_worker=True,
        )

    def _note_files(self, context: Current, opened: list[tuple[str, str]]) -> None:
        for path, signature in opened:
            # A cluster's worker may have a disk of its own, whose times mean nothing here.
            is_own = signature == WRITTEN or not self._by_value
            if context._note_file:
                context._note_file(
                    path,
                    signature if is_own else RAW * signature.startswith(RAW) + signature_of(path),
                    context._job,
                )

    def _send(self, job: Job, request: Request) -> Answer:
        reply: Answer = self._run(self._executor, serve, request)
        return reply

    def _run(self, executor: Any, *call: Any) -> Any:
        try:
            future = executor.submit(*call)
        except Exception as error:
            raise self._executor_error(executor, error) from error
        finished = threading.Event()
        future.add_done_callback(lambda _: finished.set())
        self._running[future] = executor
        try:
            while not finished.wait(0.1):
                self._check_on(future, call[-1])
            return future.result()
        except (futures.CancelledError, futures.BrokenExecutor) as error:
            raise self._executor_error(executor, error) from error
        finally:
            del self._running[future]

    def _check_on(self, future: futures.Future[Any], request: Request) -> None:
        if self._is_closed:
            future.cancel()

    def _executor_error(self, executor: Any, error: BaseException) -> Exception:
        """Return the error to raise when it is the executor that has failed, and not the task."""
        self._stop.request(
            RunStopped(
                f"The executor takes no more work ({type(error).__name__}: {error}). What had "
                "finished is saved. Run again with a new executor."
            )
        )
        return Abandoned()

    def close(self) -> None:
        self._is_closed = True
        super().close()
