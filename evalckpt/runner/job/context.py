"""What a task can know and note about the example that it is working on."""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from evalckpt.errors import BadInput
from evalckpt.records.schema import Key, Usage
from evalckpt.store.values import Output, add_usage, as_usage

ACTIVE: ContextVar["Current"] = ContextVar("evalckpt_current")
STEP_PATH: ContextVar[tuple[str, ...]] = ContextVar("evalckpt_steps", default=())


@dataclass
class Charge:
    path: tuple[str, ...]  # the steps inside which it arose
    usage: Usage
    is_logged: bool = False  # whether a step's record has counted it as spent


class Current(Struct, eq=False):
    """One try at one repeat of an example. Its usage and metadata are saved even if it raises."""

    key: Key
    repeat: int
    _steps: Any = None
    _files: Any = None  # who is told of the files that it opens, and with what further argument
    metadata: dict[str, Any] = {}
    _charges: list[Charge] = []

    def add_usage(self, usage: Mapping[str, Any] | None = None, /, **amounts: float) -> None:
        """Count tokens or money: `add_usage(input_tokens=12)`, or `add_usage(reply.usage)`."""
        self._charges.append(Charge(STEP_PATH.get(), as_usage(usage) | as_usage(amounts)))

    def _unwrap(self, returned: Any) -> Any:
        """The value that a task or a step returned, with an `Output`'s notes taken off."""
        if not isinstance(returned, Output):
            return returned
        self.add_usage(returned.usage)
        self.metadata.update(returned.metadata or {})
        return returned.value

    def _settle(self, path: tuple[str, ...] = ()) -> tuple[Usage | None, Usage]:
        """All that was used inside `path`, and the part that no record has counted yet."""
        used: Usage = {}
        spent: Usage = {}
        for charge in self._charges[:]:
            if charge.path[: len(path)] == path:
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
