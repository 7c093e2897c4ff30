"""What a recorder is given: the work that was asked for, and what a try made of it."""

from typing import Any

from msgspec import Struct

from evalckpt.records.encoding import NOTHING, Packed
from evalckpt.records.schema import Error, Usage
from evalckpt.store.examples import ExampleId


class Assignment(Struct, gc=False):
    """The repeat of an example that a piece of work answers."""

    id: ExampleId
    repeat: int
    generation: int = 0
    loose: bool = False  # whether the recorded dataset lacks the example


class Trail(Struct):
    """What the steps of one try came to."""

    calls: list[str] = []  # of the outermost that were saved
    keep_steps: bool = False  # whether the next try may replay them
    drops: list[str] = []  # those that it may not, all the same
    given: str = ""  # for a scorer, as its steps have it
    retried: bool = False  # whether one was made after a failed try
    cut_off: bool = False  # whether the token limit ended the last reply
    replayed: int = 0
    made: int = 0
    collected: int = 0  # of those made, how many came from batches
    unmetered: Usage | None = None  # what they spent in a worker, out of the limits' sight
    is_halted: bool = False  # whether one was not made, so that the try has no result
    parked: list[Any] = []  # the requests that it needs from batches
    asked: list[str] = []  # if there are such, every call that it asked for


class Outcome(Struct, gc=False):
    """What one try of a task or a scorer gave, and what it cost."""

    value: Any = None  # `Packed`, or for a scorer a `Verdict`; None if it failed
    error: Error | None = None
    started: float | None = None
    seconds: float = 0.0
    usage: Usage | None = None
    spent: Usage | None = None  # the part of `usage` that no step's record has counted
    metadata: Packed = NOTHING
    set_aside: bool = False  # whether it is not to be tried again until a rerun
    gave_up: bool = False
    cut_off: bool = False
    trail: Trail | None = None  # None if it had no steps
    files: dict[str, str] | None = None  # those that were read for this example alone
