"""Lets the threads that a task starts, and its work on thread pools, know their example.

Python does not pass context variables on to a thread, so the functions that start one are wrapped.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from evalckpt.calls.call import Path
from evalckpt.calls.context import IS_BARE_THREAD, STARTED_BY, STEP_PATH, Current
from evalckpt.calls.errors import AttemptEnded, NotSent, causes_of
from evalckpt.calls.owners import request_owner
from evalckpt.limits.limiter import Halted
from evalckpt.recording.model_request import IS_SENDING
from evalckpt.recording.patches import Patches

Function = Callable[..., Any]
# A pool starts its threads as work arrives, but they will serve any example.
_IS_SUBMITTING = ContextVar("evalckpt_is_submitting", default=False)


def _owner() -> Current | None:
    return None if IS_SENDING.get() or _IS_SUBMITTING.get() else request_owner()


def _run_for(owner: Current, path: Path, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    tokens = STARTED_BY.set(owner), STEP_PATH.set(path), IS_BARE_THREAD.set(False)
    try:
        return function(*args, **kwargs)
    finally:
        STARTED_BY.reset(tokens[0])
        STEP_PATH.reset(tokens[1])
        IS_BARE_THREAD.reset(tokens[2])


def _without_halts(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except (Halted, AttemptEnded) as halt:
        raise NotSent from halt  # A pool's thread catches only an `Exception`.


def patch_thread(module: Any, patches: Patches) -> None:
    original = module.Thread.start

    @functools.wraps(original)
    def start(thread: Any, *args: Any, **kwargs: Any) -> Any:
        if (owner := _owner()) is not None and thread.ident is None:
            thread.run = functools.partial(_run_thread, thread, thread.run, owner, STEP_PATH.get())
        return original(thread, *args, **kwargs)

    patches.replace(module.Thread, "start", start)


def _run_thread(thread: Any, run: Function, owner: Current, path: Path) -> None:
    vars(thread).pop("run", None)  # An earlier run's wrapper may have done so already.
    try:
        _run_for(owner, path, _run_bare, run)
    except BaseException as error:
        # After a halt the attempt has no result, and a traceback would only alarm.
        if not any(isinstance(cause, Halted | NotSent) for cause in causes_of(error).values()):
            raise


def _run_bare(run: Function) -> None:
    IS_BARE_THREAD.set(True)
    run()


def patch_executor(module: Any, patches: Patches) -> None:
    original = module.ThreadPoolExecutor.submit

    @functools.wraps(original)
    def submit(pool: Any, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        # A subclass may send the function to another interpreter.
        if (owner := _owner()) is None or type(pool).__name__ == "InterpreterPoolExecutor":
            return original(pool, function, *args, **kwargs)
        work = functools.partial(_run_for, owner, STEP_PATH.get(), function)
        token = _IS_SUBMITTING.set(True)
        try:
            return original(pool, work, *args, **kwargs)
        finally:
            _IS_SUBMITTING.reset(token)

    patches.replace(module.ThreadPoolExecutor, "submit", submit)


def patch_pool(module: Any, patches: Patches) -> None:
    def wrap(original: Function) -> Function:
        @functools.wraps(original)
        def method(pool: Any, func: Function, *args: Any, **kwargs: Any) -> Any:
            if (owner := _owner()) is not None:
                func = functools.partial(_run_for, owner, STEP_PATH.get(), _without_halts, func)
            return original(pool, func, *args, **kwargs)

        return method

    for name in "apply_async map map_async starmap starmap_async imap imap_unordered".split():
        patches.replace(module.ThreadPool, name, wrap(getattr(module.ThreadPool, name)))


PATCHERS = {
    "threading": patch_thread,
    "concurrent.futures.thread": patch_executor,
    "multiprocessing.pool": patch_pool,
}
