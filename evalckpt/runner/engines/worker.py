"""Runs one attempt of the task in an executor's worker, and defines what is sent each way."""

import io
import os
import pickle
import threading
import time
from collections import OrderedDict, deque
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property
from typing import Any, NamedTuple

import cloudpickle

from evalckpt.calls.attempt_steps import AttemptSteps
from evalckpt.calls.cache import ANY_FUNCTION, SavedStep, StepCache, StepHistory
from evalckpt.calls.context import ACTIVE, Current
from evalckpt.calls.errors import Advised
from evalckpt.calls.in_flight import wait_for_calls_left_running
from evalckpt.calls.owners import end_steps
from evalckpt.calls.scope import CallOptions, StepScope
from evalckpt.dependencies.findings import Shared
from evalckpt.dependencies.project import Project
from evalckpt.dependencies.step_fingerprints import StepInspector
from evalckpt.dependencies.subjects import Inspection, Subject
from evalckpt.dependencies.workers import Expected, differences, note_imports
from evalckpt.errors import EvalckptError, GiveUp, Unstorable
from evalckpt.limits.limiter import Halted, Limits, SharedLimits
from evalckpt.limits.stop import Stop
from evalckpt.recording.hooks import recording
from evalckpt.records.encoding import pack
from evalckpt.records.schema import Error, Key, StepRecord, Usage
from evalckpt.records.secrets import environment_secrets
from evalckpt.runner.engines.threads import call_and_wait
from evalckpt.runner.files.open_hooks import watching_opens
from evalckpt.runner.job.caller import ends_the_program
from evalckpt.runner.job.lists import as_list
from evalckpt.runner.job.retry import has_given_up
from evalckpt.store.values import DescribedError, describe
from evalckpt.store.write.inbox import Address, Inbox, PendingStep
from evalckpt.store.write.outcomes import StepSummary

_CACHED_TASKS = 2
_CACHED_CHECKS = 256


class Setup(NamedTuple):
    """What a worker needs once for each run."""

    task: Any
    expected: Expected | None  # None if the task has a version, and so is not inspected
    ignore: list[str]
    address: Address
    options: CallOptions


class SentCache(NamedTuple):
    """An attempt's step cache. It is sent whole, since a worker may be unable to read the log."""

    attempt: str  # names the attempt's files in the inbox
    template: StepRecord
    history: StepHistory


class Request(NamedTuple):
    """One attempt of the task, as it is sent to a worker."""

    setup_name: str
    setup: bytes | None
    example: bytes
    key: Key
    repeat: int
    cache: SentCache | None  # None for a list of examples, which has no steps
    timeout: float | None
    nonce: str = ""  # Dask runs equal submissions only once, and repeats are equal.


class NewSteps(NamedTuple):
    summary: StepSummary
    steps: list[PendingStep]
    batch_requests: bytes  # apart from the summary, since they may need cloudpickle


class Reply(NamedTuple):
    returned: bytes
    metadata: dict[str, bytes]
    usage: Usage | None
    spent: Usage  # the part of `usage` that no step's record counts
    error: Error | None
    advice: Exception | None
    opened: list[tuple[str, str]]
    new_steps: NewSteps | None
    spending: list[tuple[str, Usage]]  # by model, the costs that no step or result holds
    notes: list[str]


class Mismatch(NamedTuple):
    """Takes the place of a reply if the worker does not have what the driver has inspected."""

    labels: list[str]


Answer = Reply | Mismatch | None  # None means that the worker must be sent the setup first.


def dumps(value: Any, by_value: bool = False) -> bytes:
    """Pickle a value. cloudpickle is slower, but also takes lambdas and notebooks' functions."""
    if not by_value:
        with suppress(Exception):
            return pickle.dumps(value)
    return bytes(cloudpickle.dumps(value))


class _Outbox:
    """Keeps what belongs to no one attempt, until the next reply takes it to the driver."""

    def __init__(self) -> None:
        self._spending: deque[tuple[str, Usage]] = deque()
        self._notes: dict[str, None] = {}

    def spend(self, model: str, spent: Usage) -> None:
        self._spending.append((model, spent))

    def note(self, message: str) -> None:
        self._notes[message] = None

    def take(self) -> tuple[list[tuple[str, Usage]], list[str]]:
        spending = []
        with suppress(IndexError):  # Other threads may be taking too.
            while True:
                spending.append(self._spending.popleft())
        return spending, list(self._notes)


class _Loaded:
    """The task in this worker. It is inspected only at its first step, since many have none."""

    def __init__(self, setup: Setup) -> None:
        self.task = setup.task
        inspector = StepInspector(self._inspect, setup.ignore) if setup.expected else None
        limits = Limits(SharedLimits(), Stop())  # Only the driver limits.
        self.scope = StepScope(limits, inspector, setup.options)
        self.scope.log = self.outbox = _Outbox()
        self.scope.is_run_open = lambda: True
        self._setup = setup

    def _inspect(self) -> Shared:
        subject = Subject(self.task, ignore=self._setup.ignore)
        return Inspection([subject], Project(), environment_secrets()).shared

    @cached_property
    def inbox(self) -> Inbox | None:
        return Inbox.reach(self._setup.address)


class _InboxWriter:
    """Keeps an attempt's new steps for the reply, and at once puts them in the inbox if it can."""

    def __init__(self, loaded: _Loaded, cache: SentCache, opened: list[tuple[str, str]]) -> None:
        self.steps: list[PendingStep] = []
        self._loaded = loaded
        self._cache = cache
        self._opened = opened
        self._inbox: Inbox | None = None
        self._attempt_steps: AttemptSteps | None = None
        self._opening = threading.Lock()

    def open_steps(self, context: Current) -> AttemptSteps:
        with self._opening:  # Two of the task's threads may make their first steps at once.
            self._attempt_steps = self._attempt_steps or self._read_inbox(context)
            return self._attempt_steps

    def _read_inbox(self, context: Current) -> AttemptSteps:
        attempt, template, history = self._cache
        self._inbox = self._loaded.inbox
        # When a worker dies, Dask sends the same request to another, which goes on from the inbox.
        with suppress(EvalckptError):
            for step in self._inbox.of_attempt(attempt) if self._inbox else ():
                if step is None:
                    break
                self.steps.append(step)
                self._opened += step.opened
                if not step.inherited_from:
                    saved = SavedStep([step.record], step.blobs, "", tuple(step.read))
                    history.saved[step.record.call, ANY_FUNCTION] = [saved]
        return AttemptSteps(context, self._loaded.scope, StepCache(template, history, self))

    def wait_until_ready(self) -> None:
        pass

    def prepare(self, step: PendingStep, job: Any) -> None:
        step.record.id, step.opened = os.urandom(8).hex(), list(dict.fromkeys(self._opened))

    def append(self, step: PendingStep) -> None:
        self.steps.append(step)
        try:
            if self._inbox:
                self._inbox.put(f"{self._cache.attempt}-{len(self.steps) - 1}", step)
        except EvalckptError:
            self._inbox = None  # This step and the later ones are saved when the reply arrives.

    def append_late(self, step: PendingStep) -> bool:
        return False  # A worker cannot know what a later attempt has saved.


_loaded: OrderedDict[str, _Loaded] = OrderedDict()  # so that a model is loaded once
_differences: OrderedDict[str, list[str]] = OrderedDict()  # so that each start is checked once
_loading = threading.Lock()


def _load(request: Request) -> _Loaded | Mismatch | None:
    name = request.setup_name
    with _loading:
        if name not in _loaded and request.setup is not None and not _differences.get(name):
            unpickler = pickle.Unpickler(io.BytesIO(request.setup))
            setup: Setup = unpickler.load()
            if setup.expected and name not in _differences:
                copies = [*unpickler.memo.copy().values()]
                _differences[name] = differences(setup.expected, setup.task, setup.ignore, copies)
                if len(_differences) > _CACHED_CHECKS:
                    _differences.popitem(last=False)
            _loaded[name] = _Loaded(setup)
            if len(_loaded) > _CACHED_TASKS:
                _loaded.popitem(last=False)
        return Mismatch(labels) if (labels := _differences.get(name)) else _loaded.get(name)


def _advice_on(error: BaseException | None) -> Exception | None:
    """Return what the driver needs to know of an error, whose own class may not be picklable."""
    if has_given_up(error):
        return GiveUp()
    if isinstance(error, Advised):
        return Advised("", retry=error.retry, after=error.after, fatal=error.fatal)
    return Advised("", retry=False) if isinstance(error, Unstorable) else None


class Failed(NamedTuple):
    """An exception in a list of outputs, in a form that can always be pickled."""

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


def serve(request: Request, around: AbstractContextManager[Any] | None = None) -> Answer:
    """Run the attempt. Return None if this worker has to be sent the setup first."""
    if not isinstance(loaded := _load(request), _Loaded):
        return loaded
    opened: list[tuple[str, str]] = []
    writer = _InboxWriter(loaded, request.cache, opened) if request.cache else None
    context = Current(request.key, request.repeat, writer.open_steps if writer else None)
    context._note_file = lambda path, signature, _: opened.append((path, signature))
    context._scope = scope = loaded.scope
    requests = recording(loaded.outbox.note) if scope.options.record else nullcontext()
    token = ACTIVE.set(context)
    returned, error = b"", None
    not_sent, outages = scope.not_sent, scope.shared_outages.noted
    try:
        example = pickle.loads(request.example)
        size = 1 if writer else len(example)  # The task may change the list.
        with around or nullcontext(), watching_opens(None), requests:
            value = context._unwrap(call_and_wait(loaded.task, [example], request.timeout))
            if writer is None:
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
        note_imports()
    if context._steps and isinstance(error, Halted):
        for seconds in wait_for_calls_left_running(context._steps):
            time.sleep(seconds)
    new_steps = None
    if summary := scope.with_unowned(end_steps(context, error), not_sent, outages):
        batch_requests, summary.batch_requests = dumps(summary.batch_requests, by_value=True), []
        new_steps = NewSteps(summary, writer.steps if writer else [], batch_requests)
    metadata = {name: _portable(value) for name, value in context.metadata.items()}
    ending = None if error is None else describe(error), _advice_on(error)
    usage, files = context._take_usage(error is None), list(dict.fromkeys(opened))
    return Reply(returned, metadata, *usage, *ending, files, new_steps, *loaded.outbox.take())


def _portable(value: Any) -> bytes:
    try:
        return dumps(value)
    except Exception:  # Unpicklable metadata must not lose the output.
        return pickle.dumps(f"<{type(value).__qualname__}, not stored>")
