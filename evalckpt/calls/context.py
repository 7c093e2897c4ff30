"""`current()`: what a task can know and note about the example that it is working on."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar

from msgspec import Struct

from evalckpt.calls.call import Path
from evalckpt.calls.usage import Charge, take_offered, take_usage
from evalckpt.errors import BadInput
from evalckpt.fs import system
from evalckpt.records.schema import Key, Usage
from evalckpt.store.values import Output, add_usage, as_usage

T = TypeVar("T")

ACTIVE: ContextVar["Current"] = ContextVar("evalckpt_current")
STEP_PATH: ContextVar[Path] = ContextVar("evalckpt_steps", default=())
# On a thread that an attempt has started, that attempt. Only requests to models look here.
STARTED_BY: ContextVar["Current | None"] = ContextVar("evalckpt_started_by", default=None)
# Whether that thread runs the user's code directly, with no pool that would catch what it raises.
IS_BARE_THREAD = ContextVar("evalckpt_is_bare_thread", default=False)


class Current(Struct, eq=False):
    """The example that a task or a scorer is working on. `current()` returns it.

    It has the example's `key` and `repeat`. Its `metadata` and usage are saved with the result,
    even if the task raises.
    """

    key: Key
    repeat: int
    # Makes `_steps` at the first saved call. It is None where calls are not saved.
    _open_steps: Callable[["Current"], Any] | None = None
    _job: Any = None
    _output: Any = None  # what a scorer is given
    _note_file: Callable[[str, str, Any], None] | None = None  # takes path, signature and job
    _reservation: Any = None
    _scope: Any = None  # the `StepScope`
    metadata: dict[str, Any] = {}
    _charges: list[Charge] = []
    _steps: Any = None  # the `AttemptSteps`
    _summary: Any = None  # the `StepSummary`, if the attempt ran in a worker
    _has_ended: bool = False
    _was_halted: bool = False
    _has_returned: bool = False  # whether it has ended with a value, and was not halted

    def add_usage(self, usage: Mapping[str, Any] | None = None, /, **amounts: float) -> None:
        """Count tokens or money: `add_usage(input_tokens=12)`, or `add_usage(reply.usage)`."""
        if not (new := as_usage(usage) | as_usage(amounts)):
            return
        # A `Chat` counts its own usage, so reporting that usage again must add nothing.
        for _, name, repeated in take_offered(self._charges, new):
            new[name] -= repeated
        path, steps = STEP_PATH.get(), self._steps
        unspent = steps.manual_reports.new_part(path, new) if steps else dict(new)
        self._charges.append(Charge(path, new, unspent, is_by_hand=True))

    def _move_out(self, usage: Usage) -> None:
        """Stop counting amounts that the task passes on to be counted with another result."""
        for charge, name, taken in take_offered(self._charges, usage):
            charge.usage[name] -= taken
            add_usage(charge.unspent, {name: -taken})
        self._charges.append(Charge((), dict.fromkeys(usage, 0), {}, is_by_hand=True))

    def _unwrap(self, returned: Any) -> Any:
        """Return the value of an `Output`, and keep its usage and metadata."""
        if not isinstance(returned, Output):
            return returned
        self.add_usage(returned.usage)
        self.metadata.update(returned.metadata or {})
        return returned.value

    def _take_usage(self, is_complete: bool = True) -> tuple[Usage | None, Usage]:
        """Return the attempt's usage, and the part of it that no step's record has counted."""
        return take_usage(self._charges, (), is_complete)

    def __repr__(self) -> str:
        return f"Current(key={self.key!r:.80}, repeat={self.repeat})"


def current() -> Current:
    """Return the example that the calling task or scorer is working on."""
    context = ACTIVE.get(None)
    if context is None:
        raise BadInput(
            "current() works only inside a task or a scorer that evaluate() is running. In a "
            "thread that the task starts, run the function with contextvars.copy_context().run."
        )
    return context


_NO_EXAMPLE = Current("", 0)


def outside_attempt(function: Callable[..., T], *args: Any) -> T:
    """Call a function of evalckpt's, so that the files it opens do not count as the task's."""
    token = ACTIVE.set(_NO_EXAMPLE)
    try:
        return function(*args)
    finally:
        ACTIVE.reset(token)


def _forget_steps_after_fork() -> None:
    """A process that a task has forked must not write to its parent's log."""
    for context in filter(None, (ACTIVE.get(None), STARTED_BY.get())):
        context._open_steps = context._steps = context._scope = None


system.after_fork(_forget_steps_after_fork)
