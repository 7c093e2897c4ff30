"""The data that a report shows. A page has one report, or for a suite one for each run.

An example's place is its number in the list, from 0. Figures and filters go by place, and need only
the result table. `entries`, `means` and `keys` load every record, so the viewer avoids them.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, NamedTuple

from evalckpt.analysis.differences import Difference
from evalckpt.analysis.estimates import mean_of
from evalckpt.analysis.metrics import MetricValue
from evalckpt.analysis.overview import Overview
from evalckpt.analysis.summary import Samples, ScoreSummary
from evalckpt.records.schema import Key, ResultEntry
from evalckpt.store.index.table import Rows
from evalckpt.store.read.view import View
from evalckpt.text import printable

Column = Sequence[float | None]  # a value for each example, by place


class Layout:
    """Which rows of a result table belong to each example. An example's rows are adjacent."""

    def __init__(
        self, size: int, width: int | None, entry_at: Callable[[int], ResultEntry]
    ) -> None:
        """`width` is the number of rows of every example, or `None` if it varies."""
        self.entry_at, self.width = entry_at, width
        self.starts: Sequence[int] = range(0, size + 1, width or 1)  # and the last example's end
        if not width:
            keys = [entry_at(row).key for row in range(size)]
            self.starts = [row for row in range(size) if not row or keys[row] != keys[row - 1]]
            self.starts += [size]

    def __len__(self) -> int:
        return len(self.starts) - 1

    def place_of(self, row: int) -> int:
        return row // self.width if self.width else bisect_right(self.starts, row) - 1

    def places_of(self, rows: Iterable[int]) -> list[int]:
        """The examples that have any of these rows, in order."""
        return sorted(rows if self.width == 1 else set(map(self.place_of, rows)))

    def rows_of(self, place: int) -> range:
        return range(self.starts[place], self.starts[place + 1])

    def all_rows_of(self, places: Sequence[int]) -> Sequence[int]:
        return places if self.width == 1 else list(chain.from_iterable(map(self.rows_of, places)))

    def entries_of(self, place: int) -> list[ResultEntry]:
        return list(map(self.entry_at, self.rows_of(place)))


@dataclass
class Side:
    """One run in a report. A comparison has two sides, a and b."""

    path: str
    view: View
    result_table: Rows
    layout: Layout
    load_rows: Callable[[], list[ResultEntry]]
    samples: dict[str, Samples]  # whose examples are named by place
    summary: dict[str, ScoreSummary]
    metrics: dict[str, MetricValue]
    settings: dict[str, Any]
    tables: list[Overview]  # such as its cost and its revisions
    is_partial: bool  # whether the run is unfinished
    _columns: dict[str, Column] = field(default_factory=dict, init=False)

    @property
    def unit(self) -> str:
        """What one result is called."""
        return "repeat" if self.view.has_repeats else "example"

    @property
    def lower_is_better(self) -> list[str]:
        return list(filter(self.view.is_lower_better, self.samples))

    def by_example(self, score: str) -> Iterable[list[float]]:
        """The values that each example's repeats have for a score."""
        values = self.samples[score].by_row(len(self.result_table))
        for start, end in pairwise(self.layout.starts):
            some = values[start:end]
            yield [value for value in some if value is not None] if None in some else some

    def column(self, score: str) -> Column:
        """Each example's mean over its repeats."""
        if score not in self._columns:
            self._columns[score] = (
                self.samples[score].by_row(len(self.result_table))
                if self.layout.width == 1
                else [mean_of(some) if some else None for some in self.by_example(score)]
            )
        return self._columns[score]

    @cached_property
    def entries(self) -> dict[Key, list[ResultEntry]]:
        """The index entries of each example's repeats, by key."""
        rows = self.load_rows()
        return {rows[start].key: rows[start:end] for start, end in pairwise(self.layout.starts)}

    @cached_property
    def means(self) -> dict[str, dict[Key, float]]:
        """The columns, by score and key. An example with no value is left out."""
        pairs = {name: zip(self.entries, self.column(name), strict=True) for name in self.samples}
        return {
            name: {key: mean for key, mean in some if mean is not None}
            for name, some in pairs.items()
        }


def scale_of(name: str, sides: Sequence[Side]) -> dict[str, Any]:
    """A judge's `scale` and a pairwise judge's `baseline`, if all sides with the score agree."""
    headers = [side.view.header for side in sides if name in side.samples]
    scales = {header.scales.get(name) for header in headers}
    baselines = [printable(header.baselines.get(name, "")) for header in headers]
    scale = scales.pop() if len(scales) == 1 else None
    return {"scale": scale and list(scale), "baseline": baselines[0] if all(baselines) else None}


class PairedResults(NamedTuple):
    """What a comparison adds to its two runs."""

    verdict: str
    scores: Mapping[str, Difference]
    metrics: Mapping[str, Difference]
    edited: Sequence[Key]


@dataclass
class Report:
    """The report on one run or one comparison."""

    overview: Overview
    sides: list[Side]
    paired: PairedResults | None = None
    name: str = ""  # identifies the report in the URL of a suite's page
    scores: dict[str, bool] = field(init=False)  # name: whether it is a yes/no score

    def __post_init__(self) -> None:
        names = dict.fromkeys(name for side in self.sides for name in side.samples)
        self.scores = {
            name: all(side.samples[name].is_binary for side in self.sides if name in side.samples)
            for name in names
        }

    @cached_property
    def keys(self) -> list[Key]:
        return list(dict.fromkeys(key for side in self.sides for key in side.entries))
