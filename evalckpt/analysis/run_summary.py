"""Summaries of runs, which let lists and leaderboards of many runs take little memory."""

from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import Any

import msgspec

from evalckpt.analysis.metrics import MetricValue
from evalckpt.analysis.plain import members
from evalckpt.analysis.run import Run, Summary, rows_of, sheet_of, view_of
from evalckpt.store.examples import clone
from evalckpt.store.read.metrics import key_order
from evalckpt.store.read.view import Counts, View


@dataclass(frozen=True)
class Standing:
    """Everything that a list or a leaderboard needs to know about one run."""

    path: str
    config: Any
    state: str
    counts: Counts
    summary: Summary
    metrics: dict[str, MetricValue]
    lower_is_better: list[str]  # the names of the scores for which lower is better
    earlier_outputs: int
    damaged: int
    has_errors: bool  # whether anything failed, apart from examples that were given up
    dataset: str  # a hash of the run's examples, whatever their order
    tried: tuple[int, str]  # the count and the hash of the examples with no pending repeat


def flat(value: Any, name: str = "config") -> dict[str, Any]:
    """Return a config's values by their dotted names."""
    fields = members(value)
    if fields is None:
        return {} if isinstance(value, dict) and not value else {name: value}
    return {k: v for n, member in fields.items() for k, v in flat(member, f"{name}.{n}").items()}


def _hash(examples: dict[Any, str]) -> str:
    ordered = [(str(key), examples[key]) for key in sorted(examples, key=key_order)]
    return sha256(msgspec.json.encode(ordered)).hexdigest()[:24]


def has_errors(run: Run) -> bool:
    """Return whether a task or a scorer failed, apart from examples that were given up."""
    sheet = sheet_of(run)
    return len(sheet.with_errors()) > sheet.count("gave_up")


def standing_of(run: Run) -> Standing:
    if isinstance(run, ShelvedRun):
        return run.standing
    (view, rows), summary = rows_of(run), run.summary()
    examples = {head.key: view.whole(head) for head in rows}
    pending = {head.key for head in rows if not head.position} if run.counts.pending else ()
    tried = {key: whole for key, whole in examples.items() if key not in pending}
    dataset = _hash(examples)
    return Standing(
        run.path,
        run.config,
        run.state,
        run.counts,
        summary,
        run.metrics,
        list(filter(view.is_lower_better, summary)),
        run.earlier_outputs,
        len(run.recovery.damaged),
        has_errors(run),
        dataset,
        (len(tried), _hash(tried) if pending else dataset),
    )


class ShelvedRun(Run):
    """A run of which only the summary is in memory. It is reopened if more is asked for."""

    def __init__(self, run: Run) -> None:
        self._selection = None
        self.standing = standing_of(run)
        self.counts, self.metrics = self.standing.counts, self.standing.metrics
        self.reopen = view_of(run).bookmark()

    @cached_property
    def _view(self) -> View:  # type: ignore[override]
        return self.reopen()

    @property
    def path(self) -> str:
        return self.standing.path

    @property
    def config(self) -> Any:
        return clone(self.standing.config)

    @property
    def state(self) -> str:
        return self.standing.state

    @property
    def earlier_outputs(self) -> int:
        return self.standing.earlier_outputs

    def _summary(self, failed: float | None, clusters: Any) -> Summary:
        if failed is None and clusters is None:
            return dict(self.standing.summary)
        return opened(self)._summarise(failed, clusters)


def opened(run: Run) -> Run:
    """Return the run in full for brief use. An unloaded run itself stays unloaded."""
    is_small = isinstance(run, ShelvedRun) and "_view" not in vars(run)
    return Run(run.reopen()) if isinstance(run, ShelvedRun) and is_small else run
