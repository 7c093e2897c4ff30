"""Runs the task on a `ProcessPoolExecutor`, where one dead worker ends every call in the pool.

So a broken pool is replaced, and workers ignore a terminal's Ctrl-C while a run is using them. The
driver and its workers share a temporary *status folder*. Each worker keeps a file there, named by
its process id, that says which call it is running.
"""

import concurrent.futures as futures
import multiprocessing
import os
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from evalckpt.calls.errors import TimedOut
from evalckpt.runner.arguments import Arguments
from evalckpt.runner.engines.executor import OnExecutor
from evalckpt.runner.engines.worker import Answer, Request, serve
from evalckpt.runner.job.caller import WorkerDied
from evalckpt.runner.plan.planner import Job

_REGISTERING_SECONDS = 2.0  # how long the first worker waits for the others
_STUCK_SECONDS = 2.0  # A worker that is still busy this long after its timeout is killed.

_joining = threading.Lock()
_users: dict[Any, list["ProcessPool"]] = {}  # the engines that use each pool
_status_folders: set[Path] = set()  # in a worker: the folders that it has registered in


class ProcessPool(OnExecutor):
    _by_value = False

    def _set_up(self, arguments: Arguments) -> None:
        super()._set_up(arguments)
        self._given = self._executor
        self._own: list[futures.ProcessPoolExecutor] = []
        self._stuck: set[futures.Future[Any]] = set()
        self._lock = threading.Lock()
        with _joining:  # The runs of a suite share a pool, and so its status folder.
            self._pool_users = _users.setdefault(self._given, [])
            self._status_folder: Path = (
                Path(tempfile.mkdtemp(prefix="evalckpt-"))
                if not self._pool_users
                else self._pool_users[0]._status_folder
            )
            self._pool_users.append(self)

    def submit(self, job: Job) -> None:
        # A forking pool forks now, before our threads can hold a lock.
        if not any(user._started for user in self._pool_users):
            with suppress(RuntimeError):  # The first call will say why the pool takes no work.
                for _ in range(self._size):
                    self._executor.submit(_register_and_wait, self._status_folder, self._size)
        super().submit(job)

    def _send(self, job: Job, request: Request) -> Answer:
        alone = job.is_suspect
        pool = self._new_pool(1) if alone else self._executor
        try:
            request = request._replace(setup=self._setup) if alone else request
            reply: Answer = self._run(pool, _serve_in_pool, self._status_folder, request)
            return reply
        finally:
            if alone:
                pool.shutdown(wait=False)

    def _executor_error(self, executor: Any, error: BaseException) -> Exception:
        if not isinstance(error, futures.BrokenExecutor) or self._stop.cause is not None:
            return super()._executor_error(executor, error)
        self._replace(executor)
        return WorkerDied()

    def _replace(self, pool: Any) -> None:
        with self._lock:
            if self._executor is pool:
                self._executor = self._new_pool(self._size)

    def _new_pool(self, size: int) -> Any:
        given = self._given  # A pool has no public way to say how it was made.
        most = getattr(given, "_max_tasks_per_child", None)
        keywords: dict[str, Any] = {"max_tasks_per_child": most} if most else {}
        start = self._status_folder, given._initializer, given._initargs
        self._own.append(
            futures.ProcessPoolExecutor(size, given._mp_context, _register, start, **keywords)
        )
        return self._own[-1]

    def _check_on(self, future: futures.Future[Any], request: Request) -> None:
        """A call that holds the GIL, as a backtracking pattern does, cannot time itself out."""
        super()._check_on(future, request)
        if request.timeout is None or not (worker := self._overdue_worker(request)):
            return
        pool = self._running[future]
        self._stuck.add(future)
        self._replace(pool)
        # Killing the worker breaks the pool, so let the other calls that have a worker finish.
        while not (self._is_closed or future.done() or self._has_only_stuck_calls(pool)):
            time.sleep(0.05)
        if not future.done() or future.exception():  # Otherwise the call has finished after all.
            _kill({worker})
            futures.wait([future], timeout=1)
            raise TimedOut(request.timeout)

    def _has_only_stuck_calls(self, pool: Any) -> bool:
        calls = {call for call, its in self._running.copy().items() if its is pool}
        return calls <= self._stuck or len(calls & self._stuck) >= self._size

    def _overdue_worker(self, request: Request) -> str | None:
        began_by = time.time() - (request.timeout or 0) - _STUCK_SECONDS
        with suppress(OSError):
            for file in self._status_folder.iterdir():
                if file.stat().st_mtime < began_by and file.read_text() == request.nonce:
                    return file.name
        return None

    def close(self) -> None:
        # Nothing waits for these calls any more, but the pool's shutdown would.
        if running := self._running.copy():
            _kill(set(os.listdir(self._status_folder)))
            futures.wait(running, timeout=1)  # A pool that is breaking raises on a cancelled call.
        super().close()
        for pool in self._own:
            pool.shutdown(wait=False, cancel_futures=True)
        with _joining:
            self._pool_users.remove(self)
            if not self._pool_users:
                del _users[self._given]
                shutil.rmtree(self._status_folder, ignore_errors=True)


def _kill(workers: set[str]) -> None:
    for child in multiprocessing.active_children():
        if str(child.pid) in workers:
            child.kill()


# The rest runs in the workers.


def _write(folder: Path, call: str) -> None:
    with suppress(OSError):  # The run may be over.
        (folder / str(os.getpid())).write_text(call)


def _register(folder: Path, initializer: Any = None, args: Any = ()) -> None:
    """From now on, and while the status folder exists, leave Ctrl-C to the driver."""
    if initializer:
        initializer(*args)
    if folder not in _status_folders:
        _status_folders.add(folder)
        if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
            signal.signal(signal.SIGINT, _interrupt_unless_in_a_run)
        _write(folder, "")


def _interrupt_unless_in_a_run(*_: Any) -> None:
    if not any(folder.exists() for folder in _status_folders):
        raise KeyboardInterrupt


def _register_and_wait(folder: Path, size: int) -> None:
    """Register, and keep this worker busy so that every other worker gets this call too."""
    _register(folder)
    with suppress(OSError, ValueError):
        deadline = min(file.stat().st_mtime for file in folder.iterdir()) + _REGISTERING_SECONDS
        while len(os.listdir(folder)) < size and time.time() < deadline:
            time.sleep(0.002)


@contextmanager
def _reporting(folder: Path, call: str) -> Iterator[None]:
    _write(folder, call)
    try:
        yield
    finally:
        _write(folder, "")


def _serve_in_pool(folder: Path, request: Request) -> Answer:
    _register(folder)
    return serve(request, _reporting(folder, request.nonce) if request.timeout else None)
