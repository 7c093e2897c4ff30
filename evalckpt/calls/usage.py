"""Adds up an attempt's usage so that nothing is counted twice.

Usage arrives in three ways: a `Chat` counts its own, a recorded request has the provider's, and
the user's code reports some by hand. A report by hand may repeat either of the others, and it is
made again whenever the code runs again on replayed steps.

`usage` is what a result or a step has used. `spent` is the part that is new to the run's total.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec import Struct

from evalckpt.calls.call import Call, Path
from evalckpt.records.schema import Usage
from evalckpt.store.values import add_usage

_ROUNDING = 0.99  # A report that is this near to a reply's amount is that amount, rounded.


class Charge(Struct, eq=False):
    """One amount of usage."""

    path: Path  # the steps inside which it arose
    usage: Usage
    unspent: Usage  # what no record has counted as spent yet
    is_by_hand: bool = False
    # The part that came from recorded requests. A report by hand replaces it, name by name.
    recorded: Usage | None = None
    # The part that the task has read from a `Chat`'s reply, and so may report again by hand.
    offered: Usage | None = None


def charges_inside(charges: list[Charge], path: Path) -> list[Charge]:
    return [charge for charge in charges[:] if charge.path[: len(path)] == path]


def take_offered(charges: list[Charge], usage: Usage) -> Iterator[tuple[Charge, str, float]]:
    """Yield each amount in `usage` that repeats a `Chat`'s reply, with that reply's charge."""
    left = dict(usage)
    for charge in charges[:]:
        offered = charge.offered or {}
        for name in left.keys() & offered.keys():
            if left[name] >= offered[name] * _ROUNDING:  # A smaller amount is for something else.
                taken = max(0, min(left[name], offered[name]))
                left[name], offered[name] = left[name] - taken, 0
                yield charge, name, taken


def take_usage(charges: list[Charge], path: Path, is_complete: bool) -> tuple[Usage | None, Usage]:
    """Return all usage inside `path`, and what the caller's record is to count as spent.

    `is_complete` is false if the code was cut short, perhaps before it reported its last requests.
    """
    inside = charges_inside(charges, path)
    by_hand = {name for charge in inside if charge.is_by_hand for name in charge.usage}
    used: Usage = {}
    spent: Usage = {}
    for charge in inside:
        if by_hand and charge.recorded and (is_complete or charge.path[-1].is_reported):
            _withdraw(charge, by_hand)
        add_usage(used, charge.usage)
        add_usage(spent, charge.unspent)
        charge.unspent, charge.is_by_hand = {}, False
    return used or None, spent


def _withdraw(charge: Charge, names: set[str]) -> None:
    """Take back the recorded amounts that a report by hand replaces."""
    recorded = charge.recorded or {}
    for name in names & recorded.keys():
        amount = recorded.pop(name)
        charge.usage[name] -= amount
        if not charge.path[-1].was_reported:  # Otherwise an earlier attempt has settled it.
            add_usage(charge.unspent, {name: -amount})


class ManualReports:
    """Matches each report by hand to the steps that it is about.

    Those are the steps that finished since the report before. If they were replayed, and an
    earlier attempt has reported them already, the report is not spent again.
    """

    __slots__ = ("_last", "_times", "finished")

    def __init__(self) -> None:
        self.finished: list[Call] = []  # the innermost steps that no report has followed yet
        self._last: list[Call] = []  # the steps that the last report was about
        self._times: Counter[str] | None = None  # how often each name was reported for those

    def new_part(self, path: Path, usage: Usage) -> Usage:
        """Return the part of a report that no earlier attempt has counted."""
        calls = [call for call in self.finished[:] if call.outer[: len(path)] == path]
        if calls or self._times is None:
            self._last, self._times = calls, Counter()
        for call in calls:
            call.is_reported = True
        self.finished[:] = [call for call in self.finished if not call.is_reported]
        last = [call for call in self._last if call.outer[: len(path)] == path]
        if not any(call.was_reported for call in last):
            return dict(usage)
        self._times.update(usage.keys())
        new: Usage = {}
        for name, amount in usage.items():
            share = _new_share(last, name) if self._times[name] <= len(last) else 1
            new[name] = round(amount * share) if type(amount) is int else amount * share
        return new


def _new_share(calls: Sequence[Call], name: str) -> float:
    """Return the fraction of an amount that belongs to those of the calls that are new."""
    for measure in (name, "total_tokens"):
        if total := sum(call.recorded.get(measure, 0) for call in calls):
            return sum(c.recorded.get(measure, 0) for c in calls if not c.was_reported) / total
    # A step that has reported this name by itself is not what the report is about.
    calls = [call for call in calls if name not in call.usage]
    new = sum(not call.was_reported for call in calls)
    if len({call.name for call in calls}) == 1:
        return new / len(calls)
    return 1 if new or not calls else 0  # Among unlike steps, the new one may be the paid one.
