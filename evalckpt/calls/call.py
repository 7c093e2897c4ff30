"""`Call`: the state of one step while its attempt is running."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from evalckpt.records.schema import Usage

Interval = tuple[float, float]  # when something began and ended, in seconds since 1970


class Call(Struct, eq=False):
    id: str  # the hash of the outer step, the name and the arguments, and a count of equal calls
    name: str
    outer: "Path"
    function: str  # the fingerprint of what is called
    reader: str  # names the set of files that the step depends on
    is_request: bool  # False for a user's function
    began: float
    arguments: str = ""  # their hash
    model: str = ""
    content: str = ""  # for a nested request, the id that it would have with no outer step
    miss_reason: str = ""  # why it could not be replayed, in a phrase for users
    inside: list["Call"] = []
    read: set[str] = set()  # the paths of the files that were opened inside it
    reservation: Any = None
    loop: Any = None  # the event loop that it runs on, if it is awaited
    is_in_flight: bool = False
    is_admitted: bool = False  # whether it has finished waiting for the limits, and so may cost
    unread_since: float | None = None  # for a stream, when the user's code last got a chunk
    is_saved: bool = False
    is_halted: bool = False  # whether this call, or one inside it, was not made
    estimate: Usage | None = None  # what it was counted at, if it was given up on
    replayed: list[Interval] | None = None  # when the steps replayed inside it were first made
    usage: Usage = {}
    recorded: Usage = {}  # the part of `usage` that came from recorded requests
    is_reported: bool = False  # whether the user's code has reported usage by hand after this call
    was_reported: bool = False  # for a replayed call: whether an earlier attempt had reported it


Path = tuple[Call, ...]  # the steps that some code is inside, the outermost first


def saved_calls(calls: list[Call]) -> list[Call]:
    """Return the saved calls. Replace each unfinished call by the saved calls inside it."""
    return [one for c in calls for one in ([c] if c.is_saved else saved_calls(c.inside))]


def saved_ids(calls: list[Call]) -> list[str]:
    return [call.id for call in saved_calls(calls)]


def covered_seconds(intervals: Iterable[Interval]) -> float:
    """Return the time that the intervals cover. Calls that ran side by side count once."""
    total, reached = 0.0, float("-inf")
    for began, ended in sorted(intervals):
        total += max(0, ended - max(began, reached))
        reached = max(reached, ended)
    return total
