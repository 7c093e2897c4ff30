"""What the runner hands to the store: the work that was asked for, and its outcome."""

from typing import Any

from msgspec import Struct

from evalckpt.records.encoding import NOTHING, Packed
from evalckpt.records.schema import Error, Usage
from evalckpt.store.examples import ExampleId


class Assignment(Struct, gc=False):
    """Which repeat of which example a piece of work is for."""

    id: ExampleId
    repeat: int
    generation: int = 0
    loose: bool = False  # whether the recorded dataset lacks the example


class StepSummary(Struct):
    """What an attempt's steps amount to, for its record and for the runner."""

    calls: list[str] = []  # the ids of the outermost steps that were saved
    keep_steps: bool = False  # whether the next attempt may replay the steps
    drops: list[str] = []  # the steps that may not be replayed, even with `keep_steps`
    given: str = ""  # for a scorer, the hash of the example and the output
    retried: bool = False  # whether a replayed step was made after a failed attempt
    cut_off: bool = False  # whether the token limit ended the last reply
    files: dict[str, str] = {}  # the example's files that the replayed steps were made from
    replayed: int = 0
    made: int = 0
    collected: int = 0  # how many of the steps that were made came from batches
    miss_reasons: list[str] = []  # why each call that was made could not be replayed
    replayed_seconds: float = 0.0  # how long the replayed steps first took
    reported: list[str] = []  # if it was cut short, the steps whose usage it had reported by hand
    unsettled: Usage = {}  # what its steps have spent where the budget did not see it
    is_from_worker: bool = False
    outage: str = ""  # how a request failed for good
    unsaved: int = 0  # how many requests failed, were refused or were cut short
    needs_model: bool = False  # whether it was halted because the run is offline
    starts_again: bool = False  # whether it was halted because a provider forgot its conversation
    is_halted: bool = False  # whether a call was not made, so that the attempt has no result
    batch_requests: list[Any] = []  # the requests that batches must answer first
    asked: list[str] = []  # with `batch_requests`, the ids of all calls that the attempt began
    has_cut_calls_short: bool = False  # whether it might have begun more calls but for the halt


class Outcome(Struct, gc=False):
    """What one attempt of a task or a scorer returned, and what it cost."""

    value: Any = None  # `Packed`, or for a scorer a `Verdict`; None if it failed
    error: Error | None = None
    started: float | None = None
    seconds: float = 0.0
    usage: Usage | None = None
    spent: Usage | None = None  # the part of `usage` that no step's record has counted
    metadata: Packed = NOTHING
    set_aside: bool = False  # whether only a rerun may try it again
    gave_up: bool = False
    cut_off: bool = False
    outage: str = ""  # how a request failed for good, although there is a value
    step_summary: StepSummary | None = None  # None if it had no steps
    files: dict[str, str] | None = None  # the files that were read for this example alone
