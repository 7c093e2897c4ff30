"""What the result table does not have, and so must be read from the records of every example.

A scan reads a few examples at a time, and later only those that have changed.
"""

import time
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, TypeVar

from evalckpt.analysis.report.facets import Facets, fields_of
from evalckpt.analysis.report.model import Side
from evalckpt.analysis.run import error_kinds
from evalckpt.errors import Damaged, MissingExtra
from evalckpt.records.schema import MONEY, Key
from evalckpt.store.read import live
from evalckpt.store.read.bulk import Values, Wanted, read_values
from evalckpt.store.read.view import View

_STEP_SECONDS = 0.02  # A request may have to wait for one step.
_LARGEST_STEP = 1000
_KEPT_SCANS = 5  # enough for two tabs that each search and sort
_DEMAND_SECONDS = 10.0

T = TypeVar("T")


class Scan(ABC):
    """Reads something of each example. `version` grows whenever its findings may have changed."""

    purpose = ""  # completes the sentence "Still reading the run for …"

    def __init__(self, side: Side) -> None:
        self.version = 0
        self._unread = bytearray(len(side.layout))
        self._step_size = 16
        self._resize(len(self._unread))
        self.mark(side, range(len(self._unread)))

    @property
    def is_done(self) -> bool:
        return 1 not in self._unread

    @property
    def progress(self) -> str:
        """A sentence on what is left to read, or "" if nothing is."""
        if not (left := self._unread.count(1)):
            return ""
        return (
            f"Still reading the run for {self.purpose}: {left:,} of its "
            f"{len(self._unread):,} examples to go."
        )

    def mark(self, side: Side, places: Sequence[int]) -> None:
        """Have these examples read again. The run may have grown, but must not have shrunk."""
        if len(self._unread) < (size := len(side.layout)):
            self._unread += bytes(size - len(self._unread))
            self._resize(size)
        if len(places := self._invalidate(side, places)) == size:
            self._unread[:] = b"\1" * size
        else:
            for place in places:
                self._unread[place] = 1

    def step(self, side: Side) -> None:
        """Read the first few of the examples that are unread."""
        began, places, place = time.monotonic(), list[int](), -1
        while len(places) < self._step_size and (place := self._unread.find(1, place + 1)) >= 0:
            places.append(place)
        self._read(side, places)
        for place in places:
            self._unread[place] = 0
        live.unload_records(side.view)
        if time.monotonic() - began > _STEP_SECONDS:
            self._step_size = max(self._step_size // 2, 1)
        elif len(places) == self._step_size:
            self._step_size = min(self._step_size * 2, _LARGEST_STEP)

    def _resize(self, size: int) -> None:  # noqa: B027 (Some scans hold no column.)
        """Make room for the findings on this many examples."""

    def _invalidate(self, side: Side, places: Sequence[int]) -> Sequence[int]:
        """Drop the findings on some changed examples, and return those that must be read again."""
        return places

    @abstractmethod
    def _read(self, side: Side, places: list[int]) -> None: ...


def _among(places: Sequence[int], wanted: Iterable[int]) -> list[int]:
    return list(filter((places if type(places) is range else set(places)).__contains__, wanted))


class ErrorScan(Scan):
    """The kinds of error of each row that has any."""

    purpose = "the kinds of error"

    def __init__(self, side: Side) -> None:
        self.kinds: dict[int, tuple[str, ...]] = {}
        self._shared: dict[tuple[str, ...], tuple[str, ...]] = {}
        super().__init__(side)

    def _invalidate(self, side: Side, places: Sequence[int]) -> Sequence[int]:
        for row in side.layout.all_rows_of(places) if self.kinds else ():
            self.kinds.pop(row, None)
        return _among(places, side.layout.places_of(side.result_table.with_errors()))

    def _read(self, side: Side, places: list[int]) -> None:
        self.version += 1
        for row in side.layout.all_rows_of(places):
            with suppress(Damaged):
                if kinds := tuple(error_kinds(side.view.result(side.layout.entry_at(row)))):
                    self.kinds[row] = self._shared.setdefault(kinds, kinds)


class ProgressScan(Scan):
    """The pending examples that have saved steps."""

    purpose = "examples in progress"

    def __init__(self, side: Side) -> None:
        self.places: set[int] = set()
        super().__init__(side)

    def _invalidate(self, side: Side, places: Sequence[int]) -> Sequence[int]:
        self.version += 1
        self.places.difference_update(_among(places, self.places))
        pending = side.result_table.with_status("pending") if live.has_steps(side.view) else ()
        return live.places_with_records(side.view, _among(places, side.layout.places_of(pending)))

    def _read(self, side: Side, places: list[int]) -> None:
        self.version += 1
        for place in places:
            with suppress(Damaged):
                if any(live.has_steps_so_far(side.view, e) for e in side.layout.entries_of(place)):
                    self.places.add(place)


class ValueScan(Scan):
    """Each example's facets, and its seconds and cost, which are summed over its repeats."""

    purpose = "times, costs and fields"

    def __init__(self, side: Side) -> None:
        self.facets = Facets()
        self.amounts = {"seconds": array("d"), "cost": array("d")}
        self.has_amount: set[str] = set()
        super().__init__(side)

    def _resize(self, size: int) -> None:
        for column in self.amounts.values():
            column.frombytes(bytes(column.itemsize * (size - len(column))))

    def _read(self, side: Side, places: list[int]) -> None:
        self.version += 1
        wanted: Wanted = {"seconds": None, "usage": None}
        if (names := self.facets.wanted(places[0])) != set():  # `None` means all fields.
            with suppress(MissingExtra):  # The examples cannot be decoded, so they give no facets.
                return self._read_values(side, places, {**wanted, "input": names})
        self._read_values(side, places, wanted)

    def _read_values(self, side: Side, places: list[int], wanted: Wanted) -> None:
        view, layout = side.view, side.layout
        rows = layout.all_rows_of(places)
        part = side.result_table.part(rows)
        values = chain(*read_values(view, part, lambda row: layout.entry_at(rows[row]), wanted))
        for place in places:
            repeats: list[Values] = [next(values) for _ in layout.rows_of(place)]
            seconds = cost = 0.0
            for one in repeats:
                seconds += one.seconds if one.started is not None else 0
                cost += one.usage.get(MONEY, 0) if one.usage else 0
            self.amounts["seconds"][place] = round(seconds, 6)
            self.amounts["cost"][place] = round(cost, 6)
            if "input" in wanted:
                fields = fields_of(repeats[0].input)
                if not fields and repeats[0].status == "pending":
                    fields = view.recorded_fields(layout.entry_at(layout.starts[place]))
                self.facets.put(place, fields)
        self.has_amount.update(
            n for n, c in self.amounts.items() if any(map(c.__getitem__, places))
        )


class KeyScan(Scan):
    """What each example is sorted by, in an order that depends only on the keys."""

    def __init__(self, side: Side, purpose: str, rank: Callable[[View, Key], Any]) -> None:
        self.purpose, self._rank = purpose, rank
        self.ranks: list[Any] = []
        super().__init__(side)

    def _resize(self, size: int) -> None:
        self.ranks += [None] * (size - len(self.ranks))

    def _read(self, side: Side, places: list[int]) -> None:
        for place, key in zip(places, side.view.keys_at(places), strict=True):
            if self.ranks[place] != (rank := self._rank(side.view, key)):
                self.ranks[place] = rank
                self.version += 1


class Cache:
    """The last value of each of a few computations, with what it was computed from."""

    def __init__(self) -> None:
        self._values: dict[str, tuple[Hashable, Any]] = {}

    def get(self, name: str, basis: Hashable, compute: Callable[[], T]) -> T:
        if name not in self._values or self._values[name][0] != basis:
            self._values[name] = basis, compute()
        value: T = self._values[name][1]
        return value


class Scans:
    """A run's scans: three that every page needs, and the last few that a URL has asked for."""

    def __init__(self, side: Side) -> None:
        self.errors, self.progress = ErrorScan(side), ProgressScan(side)
        self.values = ValueScan(side)
        self.standing: list[Scan] = [self.progress, self.errors, self.values]
        self.cache = Cache()  # for what outlasts a change of the run
        self._on_demand: dict[str, tuple[Any, float]] = {}  # each with when it was last asked for

    def on_demand(self, name: str, make: Callable[[], T]) -> T:
        kept = dict(self._on_demand)
        scan: T = kept.pop(name)[0] if name in kept else make()
        self._on_demand = dict([*kept.items(), (name, (scan, time.monotonic()))][-_KEPT_SCANS:])
        return scan

    def recently_demanded(self) -> list[Scan]:
        """The scans that a page may be waiting for. A page that waits asks again and again."""
        since = time.monotonic() - _DEMAND_SECONDS
        return [scan for scan, asked_at in reversed(self._on_demand.values()) if asked_at > since]

    def mark(self, side: Side, places: Sequence[int], have_keys_moved: bool) -> None:
        """Have the scans read these examples again."""
        for scan in (*self.standing, *(scan for scan, _ in self._on_demand.values())):
            if have_keys_moved or not isinstance(scan, KeyScan):
                scan.mark(side, places)
