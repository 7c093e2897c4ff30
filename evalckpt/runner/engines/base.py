"""The base class of engines, and the threads and the event loop that any engine may need."""

import contextvars
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from evalckpt.calls.owners import CALL_THREAD
from evalckpt.dependencies.fingerprints import Dependencies
from evalckpt.fs import system
from evalckpt.limits.stop import Stop
from evalckpt.records.schema import ResultEntry
from evalckpt.runner.arguments import Arguments
from evalckpt.runner.job.caller import Caller, Function, T, WrappedExit
from evalckpt.runner.plan.planner import Job
from evalckpt.store.write.recorder import Recorder

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_loops: list[tuple[threading.Thread, "AbstractEventLoop"]] = []
_loops_lock = threading.Lock()
system.after_fork(_loops.clear)


class Engine(ABC):
    """Every job that is submitted comes out of `finished`, unless the engine is closed first."""

    is_inline = False  # whether `submit` finishes the job before it returns
    is_full = False  # whether to wait before the next `submit`, although there is capacity
    is_closing = False
    takes_lists = False

    def __init__(
        self,
        run_job: Callable[[Job, Caller], Any],
        recorder: Recorder,
        arguments: Arguments,
        inspected: Dependencies,
        stop: Stop,
        loop: "AbstractEventLoop | None",
    ) -> None:
        self.finished: SimpleQueue[tuple[Job, ResultEntry | None]] = SimpleQueue()
        self._run_job = run_job
        self._recorder = recorder
        self._inspected = inspected  # what the task depends on
        self._stop = stop
        self._loop = loop  # the caller's loop, if async functions are to run on it
        self._timeout = arguments.timeout
        self.workers = arguments.workers or 1
        self._set_up(arguments)

    def _set_up(self, arguments: Arguments) -> None:  # noqa: B027
        """Initialise the state of a subclass."""

    @property
    def capacity(self) -> int:
        """How many jobs to keep submitted, so that a worker finds its next one waiting."""
        return 1 if self.is_inline else 2 * self.workers

    @abstractmethod
    def submit(self, job: Job) -> None: ...

    def flush(self) -> None:  # noqa: B027
        """Start the jobs that are being held back for others to join them."""

    def do(self, job: Job) -> ResultEntry | None:
        """Run a job in the calling thread. Only an inline engine has to implement this."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027
        """Give up on the jobs in flight."""

    def _stop_for(self, error: BaseException) -> None:
        if isinstance(error, WrappedExit) and error.__cause__:
            error = error.__cause__
        if not isinstance(error, KeyboardInterrupt):
            self._stop.request(error)
        elif not self._stop.interrupted:
            self._stop.interrupt(error)


def background_loop() -> "AbstractEventLoop":
    """Return a loop that outlives each run, since an async client is bound to its first loop."""
    import asyncio

    with _loops_lock:
        for thread, loop in _loops:
            if thread is not threading.current_thread():  # An async task may call evaluate.
                return loop
        loop = asyncio.new_event_loop()
        thread = threading.Thread(target=loop.run_forever, name="evalckpt-loop", daemon=True)
        thread.start()
        _loops.append((thread, loop))
        return loop


async def wrapping_exits(pending: Awaitable[T]) -> T:
    """Await users' code, without letting its `SystemExit` or interrupt stop the loop."""
    try:
        return await pending
    except (KeyboardInterrupt, SystemExit) as error:
        raise WrappedExit from error


def start_thread(function: Function, args: tuple[Any, ...], done: Callable[[Any], None]) -> None:
    """Call a function on a daemon thread, and then call `done` with `(value, error)`."""

    def run() -> None:
        ending: tuple[Any, BaseException | None]
        try:
            ending = function(*args), None
        except BaseException as error:
            ending = None, error
        done(ending)

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=(run,), name=CALL_THREAD, daemon=True).start()
