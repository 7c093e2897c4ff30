"""Summaries of runs, which let lists and leaderboards of many runs take little memory."""

from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import Any

import msgspec

from evalckpt.analysis.decision import Decision
from evalckpt.analysis.metrics import MetricValue
from evalckpt.analysis.plain import members
from evalckpt.analysis.run import Run, Summary, rows_of, select, view_of
from evalckpt.records.schema import Key
from evalckpt.store.examples import clone
from evalckpt.store.read.metrics import key_order
from evalckpt.store.read.view import Counts, View


@dataclass(frozen=True)
class RunSummary:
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
    fallbacks: dict[str, int]
    conflicts: dict[str, int]
    scorer_parts: dict[str, dict[str, str]]  # the fingerprints of each scorer and of its files
    decision: Decision | None
    stopped_early: bool  # true also if the decision is out of date, until the run is finished
    is_withdrawn: bool  # whether it stopped early, and the decision is out of date


def flat(value: Any, name: str = "config") -> dict[str, Any]:
    """Return a config's values by their dotted names."""
    fields = members(value)
    if fields is None:
        return {} if isinstance(value, dict) and not value else {name: value}
    return {k: v for n, member in fields.items() for k, v in flat(member, f"{name}.{n}").items()}


def _hash(examples: dict[Any, str]) -> str:
    ordered = [(str(key), examples[key]) for key in sorted(examples, key=key_order)]
    return sha256(msgspec.json.encode(ordered)).hexdigest()[:24]


def _scorer_parts(view: View) -> dict[str, dict[str, str]]:
    header = view.header
    return {
        name: parts | {f: "".join(sorted(h)) for f, h in view.files(header.scorers[name]).items()}
        for name, parts in header.scorer_parts.items()
        if name in header.scorers
    }


def has_errors(run: Run) -> bool:
    """Return whether a task or a scorer failed or met an outage. Giving up is no error."""
    return next(select(run).to_try_again(), None) is not None


def _examples(run: Run) -> tuple[dict[Key, str], set[Key]]:
    """Return each example's hash, and the keys with a pending repeat. Records are seldom loaded."""
    view = view_of(run)
    if not run._can_look_up:
        rows = rows_of(run)[1]
        return {e.key: view.whole(e) for e in rows}, {e.key for e in rows if not e.position}
    return {one.key: one.whole for one in view.examples()}, view.pending_keys()


def summary_of(run: Run) -> RunSummary:
    if isinstance(run, UnloadedRun):
        return run.run_summary
    view, summary = view_of(run), run.summary()
    examples, pending = _examples(run)
    tried = {k: whole for k, whole in examples.items() if k not in pending} if pending else examples
    dataset = _hash(examples)
    return RunSummary(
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
        run.fallbacks,
        run.conflicts,
        _scorer_parts(view),
        run.decision,
        run._stopped_early,
        run._is_withdrawn,
    )


class UnloadedRun(Run):
    """A run of which only the summary is in memory. It is reopened if more is asked for."""

    def __init__(self, run: Run) -> None:
        self._selection = None
        self.run_summary = summary_of(run)
        self.counts, self.metrics = self.run_summary.counts, self.run_summary.metrics
        self.decision, self._stopped_early = run.decision, run._stopped_early
        self.reopen = view_of(run).bookmark()

    def keep_loaded(self, view: View) -> None:
        """Answer from the view that the summary was made of, until `unload` is called."""
        self._view = view

    def unload(self) -> None:
        vars(self).pop("_view", None)

    def _show_latest_labels(self) -> None:
        super()._show_latest_labels()
        vars(self).update(vars(UnloadedRun(Run(self._view))))

    @cached_property
    def _view(self) -> View:  # type: ignore[override]
        return self.reopen()

    @property
    def path(self) -> str:
        return self.run_summary.path

    @property
    def config(self) -> Any:
        return clone(self.run_summary.config)

    @property
    def state(self) -> str:
        return self.run_summary.state

    @property
    def earlier_outputs(self) -> int:
        return self.run_summary.earlier_outputs

    def _summary(self, failed: float | None, clusters: Any) -> Summary:
        if failed is None and clusters is None:
            return dict(self.run_summary.summary)
        return opened(self)._summarise(failed, clusters)


def opened(run: Run) -> Run:
    """Return the run in full for brief use. An unloaded run itself stays unloaded."""
    if isinstance(run, UnloadedRun) and "_view" not in vars(run):
        return Run(run.reopen())
    return run
