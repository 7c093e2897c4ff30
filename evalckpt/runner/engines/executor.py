"""The task on a user's executor. Threads of the driver wait for it, score, and keep the log."""

import concurrent.futures as futures
import contextvars
import os
import pickle
import threading
from collections import OrderedDict
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple

import cloudpickle

from evalckpt.errors import BadInput, RunStopped, Unstorable
from evalckpt.inspection.files import signature_of
from evalckpt.records.encoding import pack
from evalckpt.records.schema import Error, Key, Usage
from evalckpt.runner.arguments import Arguments
from evalckpt.runner.engines.calling_thread import call_and_wait
from evalckpt.runner.engines.threads import Threads
from evalckpt.runner.job.calls import Abandoned, Function, ends_the_program
from evalckpt.runner.job.context import ACTIVE, Current
from evalckpt.runner.job.opens import WRITTEN, Collector, watching_opens
from evalckpt.runner.job.retry import Advised
from evalckpt.runner.job.steps import ELSEWHERE
from evalckpt.runner.plan.planner import Job
from evalckpt.store.values import DescribedError, describe

_SMALL_TASK = 16 << 10  # A larger one is sent only to a worker that asks for it.
_CACHED_TASKS = 2

_tasks: OrderedDict[str, Any] = OrderedDict()  # in a worker, so that a model is loaded once
_tasks_lock = threading.Lock()


class Request(NamedTuple):
    task_name: str
    task: bytes | None
    example: bytes
    key: Key
    repeat: int
    timeout: float | None
    nonce: str = ""  # Dask runs equal submissions only once, and repeats are equal.


class Reply(NamedTuple):
    returned: bytes
    metadata: dict[str, bytes]
    usage: Usage | None
    error: Error | None
    advice: Advised | None
    opened: list[tuple[str, str]]


def _dumps(value: Any, by_value: bool = False) -> bytes:
    """cloudpickle also takes lambdas and notebooks' functions, but is slower."""
    if not by_value:
        with suppress(Exception):
            return pickle.dumps(value)
    return bytes(cloudpickle.dumps(value))


class OnExecutor(Threads):
    _by_value = True  # A cluster's workers cannot import the script that started it.

    def _set_up(self, arguments: Arguments) -> None:
        super()._set_up(arguments)
        self._executor: Any = arguments.executor
        self._running: dict[futures.Future[Any], Any] = {}  # with the executor of each
        self._is_closed = False
        self._task_name, self._task = os.urandom(16).hex(), b""
        # No executor has a public way to say its size.
        client = getattr(self._executor, "_client", None)  # Dask's
        size = (
            sum(client.nthreads().values())
            if client
            else getattr(self._executor, "_max_workers", 1)
        )
        self._size = max(1, size)
        self._workers = arguments.workers or self._size
        if not isinstance(self._executor, futures.ThreadPoolExecutor):
            try:
                self._task = _dumps(arguments.task, self._by_value)
            except Exception as error:
                raise BadInput(
                    f"The task cannot be sent to the executor's workers: {error}. Define it at "
                    "the top of a module, and make clients and models inside it on first use."
                ) from error

    async def call_task(self, job: Job, function: Function, *args: Any) -> Any:
        if not self._task:  # The timeout starts in the worker, after the executor's queue.
            run = contextvars.copy_context().run
            return self._run(self._executor, run, call_and_wait, function, args, self._timeout)
        context, example = ACTIVE.get(), _dumps(args[0], self._by_value)
        request = Request(self._task_name, None, example, job.id.key, job.repeat, self._timeout)
        reply = None
        for task in (self._task if len(self._task) <= _SMALL_TASK else None, self._task):
            reply = reply or self._send(
                job, request._replace(task=task, nonce=os.urandom(16).hex())
            )
        assert reply is not None
        context.add_usage(reply.usage)
        context.metadata.update((name, pickle.loads(data)) for name, data in reply.metadata.items())
        for path, signature in reply.opened if context._files else ():
            # A cluster's worker may have a disk of its own, whose times mean nothing here.
            is_own = signature == WRITTEN or not self._by_value
            context._files[0].note(path, signature if is_own else signature_of(path), job)
        if reply.error is not None:
            raise DescribedError(reply.error) from reply.advice
        return pickle.loads(reply.returned)

    def _send(self, job: Job, request: Request) -> Reply | None:
        reply: Reply | None = self._run(self._executor, serve, request)
        return reply

    def _run(self, executor: Any, *call: Any) -> Any:
        try:
            future = executor.submit(*call)
        except Exception as error:
            raise self._trouble(executor, error) from error
        finished = threading.Event()
        future.add_done_callback(lambda _: finished.set())
        self._running[future] = executor
        try:
            while not finished.wait(0.1):
                self._look_in_on(future, call[-1])
            return future.result()
        except (futures.CancelledError, futures.BrokenExecutor) as error:
            raise self._trouble(executor, error) from error
        finally:
            del self._running[future]

    def _look_in_on(self, future: futures.Future[Any], request: Request) -> None:
        if self._is_closed:
            future.cancel()

    def _trouble(self, executor: Any, error: BaseException) -> Exception:
        """What to raise when the executor fails, rather than the task."""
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


def serve(request: Request, around: AbstractContextManager[Any] | None = None) -> Reply | None:
    """One call of the task, in a worker. None asks for the task."""
    with _tasks_lock:
        if request.task_name not in _tasks:
            if request.task is None:
                return None
            _tasks[request.task_name] = pickle.loads(request.task)
            if len(_tasks) > _CACHED_TASKS:
                _tasks.popitem(last=False)
        task = _tasks[request.task_name]
    opened = Collector()
    context = Current(request.key, request.repeat, ELSEWHERE, (opened, None))
    token = ACTIVE.set(context)
    returned, error, advice = b"", None, None
    try:
        example = pickle.loads(request.example)
        with around or nullcontext(), watching_opens(None):
            value = context._unwrap(call_and_wait(task, [example], request.timeout))
        try:
            returned = _dumps(value)
        except Exception:
            pack(value, "output")  # Its error names the field.
            raise
    except BaseException as raised:
        if ends_the_program(raised):
            raise
        error = describe(raised)
        if isinstance(raised, Advised):
            advice = Advised("", retry=raised.retry, after=raised.after, fatal=raised.fatal)
        elif isinstance(raised, Unstorable):
            advice = Advised("", retry=False)
    finally:
        ACTIVE.reset(token)
    metadata = {name: _portable(value) for name, value in context.metadata.items()}
    return Reply(
        returned, metadata, context._settle()[0], error, advice, list(dict.fromkeys(opened))
    )


def _portable(value: Any) -> bytes:
    try:
        return _dumps(value)
    except Exception:  # Metadata must not cost an output.
        return pickle.dumps(f"<{type(value).__qualname__}, not stored>")
