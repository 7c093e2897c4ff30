"""The task on a `ProcessPoolExecutor`, where one dead worker ends every call in the pool.

So a broken pool is replaced, and workers are kept from dying of a terminal's Ctrl-C. The driver
and its workers share a temporary folder, the *board*. Each worker keeps a file there, named by
its process id, that says which call it is in.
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

from evalckpt.runner.arguments import Arguments
from evalckpt.runner.engines.executor import OnExecutor
from evalckpt.runner.engines.worker import Reply, Request, serve
from evalckpt.runner.job.call_errors import TimedOut
from evalckpt.runner.job.calls import WorkerDied
from evalckpt.runner.plan.planner import Job

_GREETING_SECONDS = 2.0  # how long the first worker waits for the others
_STUCK_SECONDS = 2.0  # past the timeout, after which a worker that has not reported it is killed

_joining = threading.Lock()
_users: dict[Any, list["ProcessPool"]] = {}  # of each pool
_boards: set[Path] = set()  # in a worker: those that it has signed


class ProcessPool(OnExecutor):
    _by_value = False

    def _set_up(self, arguments: Arguments) -> None:
        super()._set_up(arguments)
        self._given = self._executor
        self._own: list[futures.ProcessPoolExecutor] = []
        self._stuck: set[futures.Future[Any]] = set()
        self._lock = threading.Lock()
        with _joining:  # The runs of a suite share a pool, and so its board.
            self._fellows = _users.setdefault(self._given, [])
            self._board: Path = (
                Path(tempfile.mkdtemp(prefix="evalckpt-"))
                if not self._fellows
                else self._fellows[0]._board
            )
            self._fellows.append(self)

    def submit(self, job: Job) -> None:
        # A forking pool forks now, before our threads can hold a lock.
        if not any(fellow._started for fellow in self._fellows):
            with suppress(RuntimeError):  # The first call will say why the pool takes no work.
                for _ in range(self._size):
                    self._executor.submit(_greet, self._board, self._size)
        super().submit(job)

    def _send(self, job: Job, request: Request) -> Reply | None:
        alone = job.is_suspect
        pool = self._new_pool(1) if alone else self._executor
        try:
            request = request._replace(setup=self._setup) if alone else request
            reply: Reply | None = self._run(pool, _serve_in_pool, self._board, request)
            return reply
        finally:
            if alone:
                pool.shutdown(wait=False)

    def _trouble(self, executor: Any, error: BaseException) -> Exception:
        if not isinstance(error, futures.BrokenExecutor) or self._stop.cause is not None:
            return super()._trouble(executor, error)
        self._replace(executor)
        return WorkerDied()

    def _replace(self, pool: Any) -> None:
        with self._lock:
            if self._executor is pool:
                self._executor = self._new_pool(self._size)

    def _new_pool(self, size: int) -> Any:
        like = self._given  # A pool has no public way to say how it was made.
        most = getattr(like, "_max_tasks_per_child", None)
        keywords: dict[str, Any] = {"max_tasks_per_child": most} if most else {}
        start = self._board, like._initializer, like._initargs
        self._own.append(
            futures.ProcessPoolExecutor(size, like._mp_context, _sign, start, **keywords)
        )
        return self._own[-1]

    def _look_in_on(self, future: futures.Future[Any], request: Request) -> None:
        """A call that holds the GIL, as a backtracking pattern does, cannot time itself out."""
        super()._look_in_on(future, request)
        if request.timeout is None or not (worker := self._overdue_worker(request)):
            return
        pool = self._running[future]
        self._stuck.add(future)
        self._replace(pool)
        # The kill will break the pool, so its other calls finish first, if they have a worker.
        while not (self._is_closed or future.done() or self._has_only_stuck_calls(pool)):
            time.sleep(0.05)
        if not future.done() or future.exception():  # Otherwise it came through after all.
            _kill({worker})
            futures.wait([future], timeout=1)
            raise TimedOut(request.timeout)

    def _has_only_stuck_calls(self, pool: Any) -> bool:
        calls = {call for call, its in self._running.copy().items() if its is pool}
        return calls <= self._stuck or len(calls & self._stuck) >= self._size

    def _overdue_worker(self, request: Request) -> str | None:
        began_by = time.time() - (request.timeout or 0) - _STUCK_SECONDS
        with suppress(OSError):
            for file in self._board.iterdir():
                if file.stat().st_mtime < began_by and file.read_text() == request.nonce:
                    return file.name
        return None

    def close(self) -> None:
        if (
            running := self._running.copy()
        ):  # No one waits for these, but the pool's shutdown would.
            _kill(set(os.listdir(self._board)))
            futures.wait(running, timeout=1)  # A breaking pool trips over a cancelled call.
        super().close()
        for pool in self._own:
            pool.shutdown(wait=False, cancel_futures=True)
        with _joining:
            self._fellows.remove(self)
            if not self._fellows:
                del _users[self._given]
                shutil.rmtree(self._board, ignore_errors=True)


def _kill(workers: set[str]) -> None:
    for child in multiprocessing.active_children():
        if str(child.pid) in workers:
            child.kill()


# The rest runs in the workers.


def _write(board: Path, call: str) -> None:
    with suppress(OSError):  # The run may be over.
        (board / str(os.getpid())).write_text(call)


def _sign(board: Path, initializer: Any = None, args: Any = ()) -> None:
    """From now on, and while the board is there, leave Ctrl-C to the driver."""
    if initializer:
        initializer(*args)
    if board not in _boards:
        _boards.add(board)
        if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
            signal.signal(signal.SIGINT, _interrupt_unless_in_a_run)
        _write(board, "")


def _interrupt_unless_in_a_run(*_: Any) -> None:
    if not any(board.exists() for board in _boards):
        raise KeyboardInterrupt


def _greet(board: Path, size: int) -> None:
    """Sign, and keep this worker busy so that each other one gets a greeting too."""
    _sign(board)
    with suppress(OSError, ValueError):
        deadline = min(file.stat().st_mtime for file in board.iterdir()) + _GREETING_SECONDS
        while len(os.listdir(board)) < size and time.time() < deadline:
            time.sleep(0.002)


@contextmanager
def _on_board(board: Path, call: str) -> Iterator[None]:
    _write(board, call)
    try:
        yield
    finally:
        _write(board, "")


def _serve_in_pool(board: Path, request: Request) -> Reply | None:
    _sign(board)
    return serve(request, _on_board(board, request.nonce) if request.timeout else None)
