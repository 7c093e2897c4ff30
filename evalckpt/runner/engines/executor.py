"""Calling the task on an executor. The driver keeps the log, so workers need no storage."""

import concurrent.futures as futures
import contextvars
import os
import pickle
import threading
from functools import partial
from typing import Any

from evalckpt.errors import BadInput, RunStopped
from evalckpt.runner.arguments import Arguments
from evalckpt.runner.engines import worker
from evalckpt.runner.engines.worker import Reply, Request, dumps
from evalckpt.runner.job.context import ACTIVE
from evalckpt.runner.job.perform import Abandoned, Killer
from evalckpt.runner.plan.planner import GUILTY_DEATHS, SUSPECT_DEATHS
from evalckpt.runner.stop import Stop
from evalckpt.store.values import DescribedError

_SMALL_TASK = 16 << 10  # A larger one is sent only to a worker that asks for it.


class Remote:
    def __init__(self, options: Arguments, stop: Stop) -> None:
        self._options = options
        self._stop = stop
        given: Any = options.executor
        self._given = self._executor = given
        self._own: list[futures.ProcessPoolExecutor] = []  # in place of a pool that broke
        self._lock = threading.Lock()
        self._closed = False
        self._running: dict[futures.Future[Any], Any] = {}  # with the executor of each
        self._token = os.urandom(16).hex()
        self._is_pool = isinstance(self._executor, futures.ProcessPoolExecutor)
        self._task = b""
        if not isinstance(self._executor, futures.ThreadPoolExecutor):
            try:
                # A cluster's workers cannot import the script that started it.
                self._task = dumps(options.task, by_value=not self._is_pool)
            except Exception as error:
                raise BadInput(
                    f"The task cannot be sent to the executor's workers: {error}. Define it at "
                    "the top of a module, and make clients and models inside it on first use."
                ) from error
        if self._is_pool:  # For workers that are yet to start, and may never get a call.
            self._initializer = self._given._initializer
            self._given._initializer = partial(worker.shield, self._initializer)

    @property
    def size(self) -> int:
        if client := getattr(self._executor, "_client", None):  # Dask
            return max(1, sum(client.nthreads().values()))
        return int(getattr(self._executor, "_max_workers", 1))

    def call(self, example: Any) -> Any:
        if not self._task:
            call = worker.call, self._options.task, example, self._options.timeout
            return self._wait(self._executor, contextvars.copy_context().run, *call)
        context = ACTIVE.get()
        task = self._task if len(self._task) <= _SMALL_TASK else None
        sent = dumps(example, by_value=not self._is_pool)
        key, repeat, timeout = context.key, context.repeat, self._options.timeout
        request = Request(self._token, task, sent, key, repeat, timeout, self._is_pool)
        reply = self._send(request) or self._send(request._replace(task=self._task))
        assert reply is not None
        context.add_usage(reply.usage)
        for name, value in pickle.loads(reply.metadata).items():
            context.metadata[name] = pickle.loads(value)
        if reply.error is not None:
            raise DescribedError(reply.error, reply.advice)
        return pickle.loads(reply.returned or b"")

    def _send(self, request: Request) -> Reply | None:
        """One dead worker breaks a whole process pool, and every call that was in it."""
        for deaths in range(SUSPECT_DEATHS + GUILTY_DEATHS):
            alone = deaths >= SUSPECT_DEATHS
            executor = self._new_pool(1) if alone else self._executor
            try:
                reply: Reply | None = self._wait(
                    executor,
                    worker.serve,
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
        like = self._given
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
        self._running[future] = executor
        while not finished.wait(0.1):
            if self._closed:
                future.cancel()
        del self._running[future]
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

    def _end_workers(self) -> None:
        """No one waits for these calls any more, but the pool's shutdown would."""
        running = self._running.copy()
        for pool in set(running.values()):
            for process in list((pool._processes or {}).values()):
                process.terminate()
        futures.wait(running, timeout=1)  # A breaking pool trips over a cancelled call.

    def close(self) -> None:
        if self._is_pool:
            self._given._initializer = self._initializer
            if self._stop.interrupted:
                self._end_workers()
        self._closed = True
        for pool in self._own:
            pool.shutdown(wait=False, cancel_futures=True)
