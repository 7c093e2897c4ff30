"""What a task can know and note about the example that it is working on."""

from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from evalckpt.errors import BadInput
from evalckpt.records.schema import Key, Usage
from evalckpt.store.values import Output, add_usage, as_usage

ACTIVE: ContextVar["Current"] = ContextVar("evalckpt_current")
STEP_PATH: ContextVar[tuple["Call", ...]] = ContextVar("evalckpt_steps", default=())


@dataclass(eq=False)
class Call:
    """One step of a try, from when it is asked for."""

    id: str
    name: str
    outer: tuple["Call", ...]
    function: str
    reader: str
    began: float
    inside: list["Call"] = field(default_factory=list)
    read: set[str] = field(default_factory=set)  # the paths of the files that were opened in it
    model: str = ""
    ticket: Any = None  # its place among the run's limits
    is_request: bool = False
    is_cut_off: bool = False
    is_in_flight: bool = False
    is_saved: bool = False

    @property
    def path(self) -> tuple["Call", ...]:
        return (*self.outer, self)


@dataclass
class Charge:
    path: tuple[Call, ...]  # the steps inside which it arose
    usage: Usage
    is_logged: bool = False  # whether a step's record has counted it as spent
    offered: Usage | None = None  # what of it the task has seen, and may yet pass on by hand


class Current(Struct, eq=False):
    """One try at one repeat of an example. Its usage and metadata are saved even if it raises."""

    key: Key
    repeat: int
    _steps: Any = None  # its `Steps`, or until the first what makes their shelf
    _job: Any = None
    _output: Any = None  # what a scorer is given
    _note_file: Callable[[str, str, Any], None] | None = None  # takes path, signature and job
    metadata: dict[str, Any] = {}
    _charges: list[Charge] = []

    def add_usage(self, usage: Mapping[str, Any] | None = None, /, **amounts: float) -> None:
        """Count tokens or money: `add_usage(input_tokens=12)`, or `add_usage(reply.usage)`."""
        left = as_usage(usage) | as_usage(amounts)
        # A `Chat` counts its own usage, so passing that on must add nothing.
        for _, name, taken in self._take_offered(left):
            left[name] -= taken
        self._charges.append(Charge(STEP_PATH.get(), left))

    def _take_offered(self, usage: Usage) -> Iterator[tuple[Charge, str, float]]:
        """The parts of charges that these amounts are taken to repeat."""
        left = dict(usage)
        for charge in self._charges[:]:
            offered = charge.offered or {}
            for name in left.keys() & offered.keys():
                taken = max(0, min(left[name], offered[name]))
                left[name], offered[name] = left[name] - taken, offered[name] - taken
                yield charge, name, taken

    def _hand_over(self, usage: Usage) -> None:
        """For amounts that are passed on to be counted elsewhere."""
        for charge, name, taken in self._take_offered(usage):
            charge.usage[name] -= taken

    def _unwrap(self, returned: Any) -> Any:
        """The value that a task or a step returned, with an `Output`'s notes taken off."""
        if not isinstance(returned, Output):
            return returned
        self.add_usage(returned.usage)
        self.metadata.update(returned.metadata or {})
        return returned.value

    def _inside(self, path: tuple[Call, ...]) -> list[Charge]:
        return [charge for charge in self._charges[:] if charge.path[: len(path)] == path]

    def _settle(self, path: tuple[Call, ...] = ()) -> tuple[Usage | None, Usage]:
        """All that was used inside `path`, and the part that no record has counted yet."""
        used: Usage = {}
        spent: Usage = {}
        for charge in self._inside(path):
            add_usage(used, charge.usage)
            if not charge.is_logged:
                add_usage(spent, charge.usage)
                charge.is_logged = True
        return used or None, spent

    def __repr__(self) -> str:
        return f"Current(key={self.key!r:.80}, repeat={self.repeat})"


def current() -> Current:
    """The example that the calling task or scorer is working on."""
    context = ACTIVE.get(None)
    if context is None:
        raise BadInput(
            "current() works only inside a task or a scorer that evaluate() is running. In a "
            "thread that the task starts, run the function with contextvars.copy_context().run."
        )
    return context
