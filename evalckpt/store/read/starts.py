"""A run's starts: when each writer began, under which settings, and what it paid and replayed."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from evalckpt.records.schema import Header, Key, Usage
from evalckpt.store.index.index import Index
from evalckpt.store.values import add_usage

_KIND_ENDS_BY = 64  # A line's kind follows its checksum and its number.


class Start(NamedTuple):
    payer: str  # the writer's id, under which the run's spending lists the start
    header: Header


@dataclass
class Calls:
    """Counts of saved calls. A step with other steps inside it does not count itself."""

    paid: int = 0
    replayed: int = 0
    replayed_usage: Usage = field(default_factory=dict)

    def add(self, other: "Calls") -> None:
        self.paid += other.paid
        self.replayed += other.replayed
        add_usage(self.replayed_usage, other.replayed_usage)


class _Step(msgspec.Struct, gc=False):
    """The members of a step record that tell a call from a copy of one."""

    key: Key
    repeat: int = 0
    name: str = ""
    function: str = ""
    id: str = ""
    usage: Usage | None = None
    spent: Usage | None = None
    seconds: float | None = None
    ended: float | None = None
    inside: list[str] | None = None
    batched: bool = False
    replayed: bool = False  # Earlier releases did not mark their copies.


_decode_step = msgspec.json.Decoder(_Step).decode


def starts_of(index: Index) -> list[Start]:
    """Return the run's starts, oldest first.

    In a merged run, the first writers are the merge's own, and are not starts. The headers that the
    merge copied from the source runs are returned instead.
    """
    merge, headers = index.totals.merged_by, index.control_records(Header)
    copiers = [writer for writer, header in headers if header.payer]
    merge = merge or max(copiers, default=None)
    return [
        Start(header.payer or writer.id, header)
        for writer, header in headers
        if header.payer or not merge or writer > merge
    ]


def calls_by_payer(index: Index) -> dict[str, Calls]:
    """Count each start's calls. If the run has steps, this reads the whole log."""
    found: dict[str, Calls] = defaultdict(Calls)
    seen: set[int] = set()  # hashes of the calls whose cost does not show whether they were paid
    with index.lock:
        for positions in index.directory.all_positions() if index.totals.has_steps else ():
            for position, line in zip(positions, index.files.lines(positions), strict=True):
                if b'"kind":"step"' in line[:_KIND_ENDS_BY]:
                    _count(_decode_step(line), found[index.files.writer(position).id], seen)
    for _, header in index.control_records(Header):
        if header.calls:
            found[header.payer] = Calls(*header.calls)
    return dict(found)


def _count(step: _Step, calls: Calls, seen: set[int]) -> None:
    if step.inside:
        return
    is_copy = step.spent is None and bool(step.usage)
    if step.batched or not step.usage:
        # A copy keeps the times of its original. Two shards may both save one reply of a batch.
        mark = hash(step.id if step.batched else (step.key, step.name, step.seconds, step.ended))
        if step.batched and mark in seen:
            return
        is_copy = step.spent is None and bool(step.function) and mark in seen
        seen.add(mark)
    if is_copy or step.replayed:
        calls.replayed += 1
        add_usage(calls.replayed_usage, step.usage)
    else:
        calls.paid += 1
