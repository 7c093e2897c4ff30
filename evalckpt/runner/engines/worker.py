"""One call of the task in an executor's worker, and what is sent there and back."""

import pickle
import threading
from collections import OrderedDict
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property
from typing import Any, NamedTuple

import cloudpickle

from evalckpt.errors import GiveUp, Unstorable
from evalckpt.inspection.findings import Shared
from evalckpt.inspection.project import Project
from evalckpt.inspection.steps import StepInspector
from evalckpt.inspection.subjects import Inspection, Subject
from evalckpt.records.encoding import pack
from evalckpt.records.schema import Error, Key, Usage
from evalckpt.records.secrets import environment_secrets
from evalckpt.runner.engines.calling_thread import call_and_wait
from evalckpt.runner.job.calls import TimedOut, ends_the_program
from evalckpt.runner.job.context import ACTIVE, Current
from evalckpt.runner.job.lists import as_list
from evalckpt.runner.job.opens import watching_opens
from evalckpt.runner.job.retry import Advised, has_given_up
from evalckpt.runner.job.shelf import Stock, WorkerShelf
from evalckpt.runner.job.steps import Steps, end_steps
from evalckpt.store.values import DescribedError, describe
from evalckpt.store.write.inbox import Address, Inbox, Parcel
from evalckpt.store.write.outcomes import Trail

_CACHED_TASKS = 2


class Setup(NamedTuple):
    """What a worker needs once for each run."""

    task: Any
    is_followed: bool  # whether its steps' functions are inspected
    ignore: list[str]
    address: Address


class Request(NamedTuple):
    setup_name: str
    setup: bytes | None
    example: bytes
    key: Key
    repeat: int
    stock: Stock | None  # None for a list of examples, which has no steps
    timeout: float | None
    nonce: str = ""  # Dask runs equal submissions only once, and repeats are equal.


class Stepped(NamedTuple):
    trail: Trail
    parcels: list[Parcel]
    files: dict[str, str]
    parked: bytes  # the trail's, which may hold users' functions


class Reply(NamedTuple):
    returned: bytes
    metadata: dict[str, bytes]
    usage: Usage | None
    spent: Usage  # the part of it that no step's record counts
    error: Error | None
    advice: Exception | None
    opened: list[tuple[str, str]]
    stepped: Stepped | None


def dumps(value: Any, by_value: bool = False) -> bytes:
    """cloudpickle also takes lambdas and notebooks' functions, but is slower."""
    if not by_value:
        with suppress(Exception):
            return pickle.dumps(value)
    return bytes(cloudpickle.dumps(value))


class _Loaded:
    """The task in this worker. What steps need is made at the first, since many tasks have none."""

    def __init__(self, setup: Setup) -> None:
        self.task = setup.task
        self.inspector = StepInspector(self._inspect, setup.ignore) if setup.is_followed else None
        self._setup = setup

    def _inspect(self) -> Shared:
        subject = Subject(self.task, ignore=self._setup.ignore)
        return Inspection([subject], Project(), environment_secrets()).shared

    @cached_property
    def inbox(self) -> Inbox | None:
        return Inbox.reach(self._setup.address)


_loaded: OrderedDict[str, _Loaded] = OrderedDict()  # so that a model is loaded once
_loading = threading.Lock()


def _load(request: Request) -> _Loaded | None:
    with _loading:
        if request.setup_name not in _loaded and request.setup is not None:
            _loaded[request.setup_name] = _Loaded(pickle.loads(request.setup))
            if len(_loaded) > _CACHED_TASKS:
                _loaded.popitem(last=False)
        return _loaded.get(request.setup_name)


def _advice_on(error: BaseException | None) -> Exception | None:
    """What the driver must know of an error, whose own class may not travel."""
    if has_given_up(error):
        return GiveUp()
    if isinstance(error, Advised):
        return Advised("", retry=error.retry, after=error.after, fatal=error.fatal)
    return Advised("", retry=False) if isinstance(error, Unstorable) else None


class Failed(NamedTuple):
    """An exception in a list of outputs, in a form that is sure to travel."""

    error: Error
    advice: Exception | None


def _as_sent(output: Any) -> Any:
    if isinstance(output, BaseException):
        return Failed(describe(output), _advice_on(output))
    return output


def as_received(output: Any) -> Any:
    if type(output) is not Failed:
        return output
    error = DescribedError(output.error)
    error.__cause__ = output.advice
    return error


def serve(request: Request, around: AbstractContextManager[Any] | None = None) -> Reply | None:
    """None asks for the setup."""
    if (loaded := _load(request)) is None:
        return None
    stock, opened = request.stock, list[tuple[str, str]]()
    context = Current(request.key, request.repeat)
    if stock is not None:
        context._steps = lambda *_: WorkerShelf(stock, loaded.inspector, loaded.inbox, opened)
    context._note_file = lambda path, signature, _: opened.append((path, signature))
    token = ACTIVE.set(context)
    returned, error = b"", None
    try:
        example = pickle.loads(request.example)
        size = 1 if stock else len(example)  # The task may change the list.
        with around or nullcontext(), watching_opens(None):
            value = context._unwrap(call_and_wait(loaded.task, [example], request.timeout))
            if stock is None:
                value = list(map(_as_sent, as_list(value, size, context)))
        try:
            returned = dumps(value)
        except Exception:
            pack(value, "output")  # Its error names the field.
            raise
    except BaseException as raised:
        if ends_the_program(raised):
            raise
        error = raised
    finally:
        ACTIVE.reset(token)
    steps, stepped = context._steps, None
    trail = end_steps(context, error, isinstance(error, TimedOut))
    if trail and isinstance(steps, Steps) and isinstance(steps.shelf, WorkerShelf):
        parked, trail.parked = dumps(trail.parked, by_value=True), []
        stepped = Stepped(trail, steps.shelf.parcels, steps.shelf.files, parked)
    metadata = {name: _portable(value) for name, value in context.metadata.items()}
    ending = None if error is None else describe(error), _advice_on(error)
    return Reply(returned, metadata, *context._settle(), *ending, [*dict.fromkeys(opened)], stepped)


def _portable(value: Any) -> bytes:
    try:
        return dumps(value)
    except Exception:  # Metadata must not cost an output.
        return pickle.dumps(f"<{type(value).__qualname__}, not stored>")
