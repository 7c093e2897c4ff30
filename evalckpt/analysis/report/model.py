"""The data that a report shows. A page has one report, or for a suite one for each run."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from evalckpt.analysis.differences import Difference
from evalckpt.analysis.metrics import MetricValue
from evalckpt.analysis.overview import Overview
from evalckpt.analysis.summary import Samples, ScoreSummary
from evalckpt.records.schema import Key, ResultEntry
from evalckpt.store.read.view import View


@dataclass
class Side:
    """One run in a report. A comparison has two sides, a and b."""

    path: str
    view: View
    rows: list[ResultEntry]
    samples: dict[str, Samples]
    summary: dict[str, ScoreSummary]
    metrics: dict[str, MetricValue]
    settings: dict[str, Any]
    tables: list[Overview]  # such as its cost and its revisions

    @cached_property
    def entries(self) -> dict[Key, list[ResultEntry]]:
        """The index entries of each example's repeats, by key."""
        found = defaultdict(list)
        for entry in self.rows:
            found[entry.key].append(entry)
        return dict(found)

    @cached_property
    def means(self) -> dict[str, dict[Key, float]]:
        """Each example's mean over its repeats, by score and key."""
        return {name: samples.means() for name, samples in self.samples.items()}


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
