"""Checkpoints inside an example."""

import inspect
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from evalckpt.errors import BadInput, Unstorable
from evalckpt.records.decoding import reopen, unpack
from evalckpt.records.encoding import digest, pack
from evalckpt.runner.job.context import ACTIVE, STEP_PATH, Charge, Current
from evalckpt.runner.job.files import FileTracker
from evalckpt.runner.job.gate import Gate
from evalckpt.runner.plan.planner import Job
from evalckpt.store.examples import slot_of
from evalckpt.store.write.recorder import Outcome, Recorder
from evalckpt.text import encodable

T = TypeVar("T")
Path = tuple[str, ...]

ELSEWHERE = object()  # stands for the steps of a task in another process, far from the log
ENDED = object()  # and for those of a try that is over
_making = threading.Lock()


class TryEnded(BaseException):
    """Unwinds a task that has been given up on, so that it makes no more paid calls."""


def step(name: str, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call `function(*args, **kwargs)` once: after a crash, its saved value is returned.

    Await it if the function is async. Outside a task it only calls the function.
    """
    if not isinstance(name, str) or not callable(function):
        raise BadInput("step takes a name, a function, and then the function's arguments.")
    context = ACTIVE.get(None)
    if context is None or context._steps is None:
        return function(*args, **kwargs)
    if context._steps is ELSEWHERE:
        raise BadInput(
            "step() cannot be used in a task that runs in another process, since only the driver "
            "writes the log. Call the function directly, or use shard= in place of executor=."
        )
    with _making:  # Few tasks have steps, so they are set up at the first.
        steps = context._steps
        if steps is ENDED:
            raise TryEnded
        if not isinstance(steps, Steps):
            steps = context._steps = Steps(context, *steps)
    return cast(T, steps.run(name, function, args, kwargs))


class Steps:
    """The steps of one try."""

    def __init__(
        self, context: Current, recorder: Recorder, gate: Gate, files: FileTracker | None, job: Job
    ) -> None:
        self._context = context
        self._recorder = recorder
        self._gate = gate
        self._files = files
        self._job = job
        self._saved = recorder.rules.steps(slot_of(job.id.key, job.repeat), job.id.hash)
        self._occurrences: Counter[str] = Counter()
        self._errors: list[BaseException] = []
        self._lock = threading.Lock()
        self._running = 0
        self._ended = self._was_cancelled = False

    def end(self, error: BaseException | None, timed_out: bool) -> bool:
        """Take no more steps. Returns whether the error came from inside one."""
        with self._lock:
            self._ended = True
        if timed_out:
            return self._running > 0 or self._was_cancelled
        causes, seen = [error], set()
        while causes:
            cause = causes.pop()
            if any(cause is raised for raised in self._errors):
                return True
            if cause is not None and id(cause) not in seen:
                seen.add(id(cause))
                causes += [cause.__cause__, cause.__context__, *getattr(cause, "exceptions", ())]
        return False

    def _path(self, name: str, args: Any, kwargs: Any) -> Path:
        try:
            arguments = digest([*args, kwargs], "its arguments")
        except Unstorable as error:
            raise Unstorable(
                f"Step {name!r:.60}: {error} Or let the function close over that value, if the "
                "answer does not depend on it."
            ) from None
        outer = STEP_PATH.get()
        call = digest([outer[-1:], name, arguments])
        with self._lock:
            if self._ended:
                raise TryEnded
            self._occurrences[call] += 1
            return (*outer, f"{call}-{self._occurrences[call]}")

    def run(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        path = self._path(name, args, kwargs)
        saved = self._saved.get(path[-1])
        if saved and self._recorder.rules.are_sound(saved.blobs):
            return self._replay(path, saved.position)
        self._gate.pass_step()
        before = self._metadata_hashes()
        with self._inside(path):
            returned = function(*args, **kwargs)
        if inspect.isawaitable(returned):
            return self._awaited(name, path, before, returned)
        return self._save(name, path, before, returned, awaited=False)

    async def _awaited(
        self, name: str, path: Path, before: dict[str, str], pending: Awaitable[Any]
    ) -> Any:
        with self._inside(path):
            returned = await pending
        return self._save(name, path, before, returned, awaited=True)

    @contextmanager
    def _inside(self, path: Path) -> Iterator[None]:
        token = STEP_PATH.set(path)
        with self._lock:
            self._running += 1
        try:
            yield
        except BaseException as error:
            self._errors.append(error)
            self._was_cancelled = self._was_cancelled or not isinstance(error, Exception)
            raise
        finally:
            with self._lock:
                self._running -= 1
            STEP_PATH.reset(token)

    def _metadata_hashes(self) -> dict[str, str]:
        return {name: digest(v, "", True) for name, v in list(self._context.metadata.items())}

    def _save(
        self, name: str, path: Path, before: dict[str, str], returned: Any, awaited: bool
    ) -> Any:
        context = self._context
        with self._inside(path):  # A value that cannot be stored is an error of the step.
            value = pack(context._unwrap(returned), f"The value of step {name!r:.60}")
        changed = [n for n, h in self._metadata_hashes().items() if before.get(n) != h]
        metadata = pack({n: context.metadata[n] for n in changed} or None, "metadata", True)
        self._recorder.store_blobs(value, metadata)  # outside the lock
        if self._files:
            self._files.record()
        files = self._files.files_of(self._job) if self._files else None
        with self._lock:
            if self._ended:
                raise TryEnded
            usage, spent = context._settle(path)
            outcome = Outcome(value, usage=usage, spent=spent, metadata=metadata, files=files)
            self._recorder.record_step(self._job, path[-1], encodable(name), outcome, awaited)
        return reopen(value)

    def _replay(self, path: Path, position: int) -> Any:
        rules = self._recorder.rules
        record = rules.read(position)
        if record.files and self._files:
            self._files.add_to(self._job, record.files)
            self._files.has_seen_files = True
        self._context._charges.append(Charge(path, record.usage or {}, is_logged=True))
        self._context.metadata.update(unpack(record.metadata, rules.read_blob) or {})
        value = unpack(record.output, rules.read_blob)
        return _ready(value) if record.awaited else value


async def _ready(value: T) -> T:
    return value
