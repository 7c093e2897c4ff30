"""Calling the task on an executor. The driver keeps the log, so workers need no storage."""

import concurrent.futures as futures
import contextvars
import os
import pickle
import threading
from collections import OrderedDict
from typing import Any, NamedTuple

from evalckpt.errors import BadInput, RunStopped, Unstorable
from evalckpt.records.encoding import pack
from evalckpt.records.schema import Error, Key, Usage
from evalckpt.runner.context import ACTIVE, Current
from evalckpt.runner.lanes import Lane, drive
from evalckpt.runner.options import Options
from evalckpt.runner.plan import GUILTY_DEATHS, SUSPECT_DEATHS
from evalckpt.runner.retry import Advised
from evalckpt.runner.steps import ELSEWHERE
from evalckpt.runner.stop import Stop
from evalckpt.runner.work import Abandoned, Killer
from evalckpt.store.values import RemoteFailure, describe

_SMALL_TASK = 16 << 10  # A larger one is sent only to a worker that asks for it.
_CACHED_TASKS = 2

_tasks: OrderedDict[str, Any] = OrderedDict()  # in a worker, so that a model is loaded once
_tasks_lock = threading.Lock()


class Request(NamedTuple):
    token: str
    task: bytes | None
    example: bytes
    key: Key
    repeat: int
    timeout: float | None
    nonce: bytes  # Dask runs equal submissions only once, and repeats are equal.


class Reply(NamedTuple):
    returned: bytes | None
    metadata: bytes
    usage: Usage | None
    error: Error | None
    advice: Advised | None


def _dumps(value: Any, by_value: bool = False) -> bytes:
    """cloudpickle, where it is installed, also takes lambdas and notebooks' functions."""
    try:
        import cloudpickle
    except ImportError:
        return pickle.dumps(value)
    if not by_value:
        try:
            return pickle.dumps(value)
        except Exception:
            pass
    return bytes(cloudpickle.dumps(value))


def _call(task: Any, example: Any, timeout: float | None) -> Any:
    """In the worker, so that time spent in the executor's queue does not count."""
    return drive(Lane(timeout).call(task, example))


def _serve(request: Request) -> Reply | None:
    """Runs in a worker. None asks for the task."""
    with _tasks_lock:
        if request.token not in _tasks:
            if request.task is None:
                return None
            _tasks[request.token] = pickle.loads(request.task)
            if len(_tasks) > _CACHED_TASKS:
                _tasks.popitem(last=False)
        task = _tasks[request.token]
    context = Current(request.key, request.repeat, ELSEWHERE)
    token = ACTIVE.set(context)
    returned = error = advice = None
    try:
        value = _call(task, pickle.loads(request.example), request.timeout)
        try:
            returned = _dumps(value)
        except Exception:
            pack(value, "output")  # Its error names the field.
            raise
    except Exception as raised:
        error = describe(raised)
        if isinstance(raised, Advised):
            advice = Advised("", retry=raised.retry, after=raised.after, fatal=raised.fatal)
        elif isinstance(raised, Unstorable):
            advice = Advised("", retry=False)
    finally:
        ACTIVE.reset(token)
    metadata = pickle.dumps({name: _portable(value) for name, value in context.metadata.items()})
    return Reply(returned, metadata, context._settle()[0], error, advice)


def _portable(value: Any) -> bytes:
    try:
        return _dumps(value)
    except Exception:  # Metadata must not cost an output.
        return pickle.dumps(f"<{type(value).__qualname__}, not stored>")


class Remote:
    def __init__(self, options: Options, stop: Stop) -> None:
        self._options = options
        self._stop = stop
        self._executor: Any = options.executor
        self._own: list[futures.ProcessPoolExecutor] = []  # in place of a pool that broke
        self._lock = threading.Lock()
        self._closed = False
        self._token = os.urandom(16).hex()
        self._is_pool = isinstance(self._executor, futures.ProcessPoolExecutor)
        self._task = b""
        if not isinstance(self._executor, futures.ThreadPoolExecutor):
            try:
                # A cluster's workers cannot import the script that started it.
                self._task = _dumps(options.task, by_value=not self._is_pool)
            except Exception as error:
                raise BadInput(
                    f"The task cannot be sent to the executor's workers: {error}. Define it at "
                    "the top of a module, and make clients and models inside it on first use."
                ) from error

    @property
    def size(self) -> int:
        if client := getattr(self._executor, "_client", None):  # Dask
            return max(1, sum(client.nthreads().values()))
        return int(getattr(self._executor, "_max_workers", 1))

    def call(self, example: Any) -> Any:
        if not self._task:
            run, options = contextvars.copy_context().run, self._options
            return self._wait(self._executor, run, _call, options.task, example, options.timeout)
        context = ACTIVE.get()
        task = self._task if len(self._task) <= _SMALL_TASK else None
        sent = _dumps(example, by_value=not self._is_pool)
        request = Request(
            self._token, task, sent, context.key, context.repeat, self._options.timeout, b""
        )
        reply = self._send(request) or self._send(request._replace(task=self._task))
        assert reply is not None
        context.add_usage(reply.usage)
        for name, value in pickle.loads(reply.metadata).items():
            context.metadata[name] = pickle.loads(value)
        if reply.error is not None:
            raise RemoteFailure(reply.error, reply.advice)
        return pickle.loads(reply.returned or b"")

    def _send(self, request: Request) -> Reply | None:
        """One dead worker breaks a whole process pool, and every call that was in it."""
        for deaths in range(SUSPECT_DEATHS + GUILTY_DEATHS):
            alone = deaths >= SUSPECT_DEATHS
            executor = self._new_pool(1) if alone else self._executor
            try:
                reply: Reply | None = self._wait(
                    executor,
                    _serve,
                    request._replace(
                        nonce=os.urandom(16), task=self._task if alone else request.task
                    ),
                )
                return reply
            except futures.BrokenExecutor as error:
                if not self._is_pool or self._stop.cause is not None:
                    raise self._unusable(error) from error
                with self._lock:
                    if self._executor is executor:
                        self._executor = self._new_pool(executor._max_workers)
            finally:
                if alone:
                    executor.shutdown(wait=False)
        raise Killer

    def _new_pool(self, size: int) -> Any:
        like: Any = self._options.executor
        pool = futures.ProcessPoolExecutor(
            size, like._mp_context, like._initializer, like._initargs
        )
        self._own.append(pool)
        return pool

    def _wait(self, executor: Any, *call: Any) -> Any:
        try:
            future = executor.submit(*call)
        except futures.BrokenExecutor:
            raise
        except Exception as error:
            raise self._unusable(error) from error
        finished = threading.Event()
        future.add_done_callback(lambda _: finished.set())
        while not finished.wait(0.1):
            if self._closed:
                future.cancel()
        try:
            return future.result()
        except futures.CancelledError as error:
            raise self._unusable(error) from error

    def _unusable(self, error: BaseException) -> Abandoned:
        self._stop.request(
            RunStopped(
                f"The executor takes no more work ({type(error).__name__}: {error}). What had "
                "finished is saved. Run again with a new executor."
            )
        )
        return Abandoned()

    def close(self) -> None:
        self._closed = True
        for pool in self._own:
            pool.shutdown(wait=False, cancel_futures=True)
