"""What runs in an executor's workers: one call of the task, and what it has to report."""

import pickle
import signal
import threading
import traceback
from collections import OrderedDict
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from evalckpt.errors import Unstorable
from evalckpt.records.encoding import pack
from evalckpt.records.schema import Error, Key, Usage
from evalckpt.runner.engines.lanes import Lane, drive
from evalckpt.runner.job.context import ACTIVE, Current
from evalckpt.runner.job.retry import Advised
from evalckpt.runner.job.steps import ELSEWHERE
from evalckpt.store.values import describe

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
    in_pool: bool
    nonce: bytes = b""  # Dask runs equal submissions only once, and repeats are equal.


class Reply(NamedTuple):
    returned: bytes | None
    metadata: bytes
    usage: Usage | None
    error: Error | None
    advice: Advised | None


def dumps(value: Any, by_value: bool = False) -> bytes:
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


def call(task: Any, example: Any, timeout: float | None) -> Any:
    """In the worker, so that time spent in the executor's queue does not count."""
    return drive(Lane(timeout).call(task, example))


def serve(request: Request) -> Reply | None:
    """None asks for the task."""
    if request.in_pool:
        shield()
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
        value = call(task, pickle.loads(request.example), request.timeout)
        try:
            returned = dumps(value)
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
        return dumps(value)
    except Exception:  # Metadata must not cost an output.
        return pickle.dumps(f"<{type(value).__qualname__}, not stored>")


def shield(initializer: Callable[..., object] | None = None, *args: Any) -> None:
    """A terminal sends Ctrl-C to a pool's workers too, and one death loses every call in flight.

    So they leave it to the driver, which ends them if they outlast the grace.
    """
    if initializer:
        initializer(*args)
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, _interrupt_other_work)


def _interrupt_other_work(number: int, frame: FrameType | None) -> None:
    """The pool may be put to other uses, which Ctrl-C still stops."""
    for outer, _ in traceback.walk_stack(frame):
        item = outer.f_locals.get("call_item")
        if item and outer.f_code.co_name == "_process_worker" and item.fn is not serve:
            raise KeyboardInterrupt
