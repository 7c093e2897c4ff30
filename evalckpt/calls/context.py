"""`current()`: what a task can know and note about the example that it is working on."""

from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar

from msgspec import Struct

from evalckpt.errors import BadInput
from evalckpt.fs import system
from evalckpt.records.schema import Key, Usage
from evalckpt.store.values import Output, add_usage, as_usage

T = TypeVar("T")

ACTIVE: ContextVar["Current"] = ContextVar("evalckpt_current")
# The steps that the running code is inside, the outermost first.
STEP_PATH: ContextVar[tuple["Call", ...]] = ContextVar("evalckpt_steps", default=())


class Call(Struct, eq=False):
    """The state of one step while its attempt is running."""

    id: str  # the hash of the outer step, the name and the arguments, and a count of equal calls
    name: str
    outer: tuple["Call", ...]  # the steps that it is inside, the outermost first
    function: str  # the fingerprint of what is called
    reader: str  # names the set of files that the step depends on
    is_request: bool  # False for a user's function
    began: float
    inside: list["Call"] = []
    read: set[str] = set()  # the paths of the files that were opened inside it
    reservation: Any = None
    loop: Any = None  # the event loop that it runs on, if it is awaited
    is_in_flight: bool = False
    is_saved: bool = False
    is_halted: bool = False  # whether this call, or one inside it, was not made


class Charge(Struct):
    """One report of usage."""

    path: tuple[Call, ...]  # the steps inside which it was reported
    usage: Usage
    is_saved: bool = False  # whether a step's record has counted it as spent
    offered: Usage | None = None  # the usage that the task has read, so may report again by hand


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
    metadata: dict[str, Any] = {}
    _charges: list[Charge] = []
    _steps: Any = None  # the `AttemptSteps`
    _summary: Any = None  # the `StepSummary`, if the attempt ran in a worker
    _has_ended: bool = False

    def add_usage(self, usage: Mapping[str, Any] | None = None, /, **amounts: float) -> None:
        """Count tokens or money: `add_usage(input_tokens=12)`, or `add_usage(reply.usage)`."""
        new = as_usage(usage) | as_usage(amounts)
        # A `Chat` counts its own usage, so reporting that usage again must add nothing.
        for _, name, repeated in self._take_offered(new):
            new[name] -= repeated
        self._charges.append(Charge(STEP_PATH.get(), new))

    def _take_offered(self, usage: Usage) -> Iterator[tuple[Charge, str, float]]:
        """Yield each amount in `usage` that repeats an earlier charge, with that charge."""
        left = dict(usage)
        for charge in self._charges[:]:
            offered = charge.offered or {}
            for name in left.keys() & offered.keys():
                taken = max(0, min(left[name], offered[name]))
                left[name], offered[name] = left[name] - taken, offered[name] - taken
                yield charge, name, taken

    def _move_out(self, usage: Usage) -> None:
        """Stop counting amounts that the task passes on to be counted with another result."""
        for charge, name, taken in self._take_offered(usage):
            charge.usage[name] -= taken

    def _unwrap(self, returned: Any) -> Any:
        """Return the value of an `Output`, and keep its usage and metadata."""
        if not isinstance(returned, Output):
            return returned
        self.add_usage(returned.usage)
        self.metadata.update(returned.metadata or {})
        return returned.value

    def _charges_inside(self, path: tuple[Call, ...]) -> list[Charge]:
        return [charge for charge in self._charges[:] if charge.path[: len(path)] == path]

    def _take_usage(self, path: tuple[Call, ...] = ()) -> tuple[Usage | None, Usage]:
        """Return all usage inside `path`, and the part of it that no record has counted yet.

        The caller's record counts that part, so it is not returned again.
        """
        used: Usage = {}
        spent: Usage = {}
        for charge in self._charges_inside(path):
            add_usage(used, charge.usage)
            if not charge.is_saved:
                add_usage(spent, charge.usage)
                charge.is_saved = True
        return used or None, spent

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
    if (context := ACTIVE.get(None)) is not None:
        context._open_steps = context._steps = None


system.after_fork(_forget_steps_after_fork)
