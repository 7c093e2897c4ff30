"""Defines the form into which every importer reads a log, and writes that form as a run."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from evalckpt.analysis.run import Run
from evalckpt.dependencies.fingerprints import Dependencies
from evalckpt.dependencies.project import Project
from evalckpt.errors import BadInput
from evalckpt.fs import StorageOptions, open_storage
from evalckpt.records.encoding import digest, pack
from evalckpt.records.schema import MAX_REPEATS, Error, Key, ScoreValue, StoredMetric
from evalckpt.store.checkpointer import PerExampleCheckpointer
from evalckpt.store.examples import ExampleId, as_key
from evalckpt.store.ids import Ids
from evalckpt.store.read.metrics import basis_of
from evalckpt.store.read.view import Damage
from evalckpt.store.settings.reconciliation import Settings
from evalckpt.store.values import DescribedError, Score, as_usage, as_verdict, describe
from evalckpt.store.write.outcomes import Assignment, Outcome
from evalckpt.text import brief, encodable

_MAX_PENDING = 10_000_000  # A few bytes could otherwise ask for a run that no memory holds.


class Imported(NamedTuple):
    source: str
    run: str
    examples: int
    damaged: list[Damage]
    torn: list[Damage]
    notes: tuple[str, ...] = ()


@dataclass
class Sample:
    key: Key
    repeat: int
    input: Any
    output: Any = None
    error: Error | None = None
    scores: dict[str, ScoreValue] = field(default_factory=dict)
    explanations: dict[str, str] = field(default_factory=dict)
    usage: dict[str, Any] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    started: float | None = None
    seconds: float = 0
    cut_off: bool = False


class Reported(NamedTuple):
    """A figure that the tool reported. It may be the mean of the score that `score` names."""

    name: str
    score: str
    value: float


@dataclass
class Log:
    tool: str
    source: str
    config: dict[str, Any]
    samples: list[Sample] = field(default_factory=list)
    keys: list[Key] = field(default_factory=list)  # of the whole dataset, where the log says
    repeats: int = 1
    has_ended: bool = True
    reported: list[Reported] = field(default_factory=list)
    lower_is_better: list[str] = field(default_factory=list)
    unread: Counter[str] = field(default_factory=Counter)  # counts of non-numeric scores
    torn: list[Damage] = field(default_factory=list)

    def check(self) -> None:
        """Raise for anything that cannot be stored, so that writing cannot fail halfway."""
        self.keys = [as_key(key, f"A key in {self.source}") for key in self.keys]
        for sample in self.samples:
            sample.key = as_key(sample.key, f"A key in {self.source}")
            digest([sample.input, sample.output, sample.metadata], f"A sample of {self.source}")
            self.repeats = max(self.repeats, sample.repeat + 1)
        digest(self.config, f"The settings in {self.source}")
        if not self.samples:
            raise BadInput(
                f"{self.source} holds no finished sample, so there is nothing to import."
            )
        size = len({*self.keys, *(sample.key for sample in self.samples)}) * self.repeats
        if self.repeats > MAX_REPEATS or size - len(self.samples) > _MAX_PENDING:
            raise BadInput(f"{self.source} speaks of {size:,} results, which it cannot have had.")


def _save(checkpointer: PerExampleCheckpointer, example: ExampleId, sample: Sample) -> None:
    outcome = Outcome(usage=as_usage(sample.usage), cut_off=sample.cut_off)
    outcome.spent, outcome.metadata = outcome.usage, pack(sample.metadata or None, "metadata", True)
    if sample.started is not None and 0 <= sample.started < 1e11 and 0 <= sample.seconds < 1e9:
        outcome.started, outcome.seconds = sample.started, sample.seconds
    verdict = None
    if sample.error:
        outcome.error = describe(DescribedError(sample.error), checkpointer._recorder.secrets)
    else:
        outcome.value = pack(sample.output, "output")
        scores = {n: Score(value, sample.explanations.get(n)) for n, value in sample.scores.items()}
        verdict = as_verdict(scores) if scores else None
    checkpointer._save_result(
        Assignment(example, sample.repeat), pack(sample.input, "input"), outcome, verdict
    )


def _other_figures(log: Log, run: Run) -> dict[str, StoredMetric]:
    """Return the reported figures that are not the mean of a score, such as an F1."""
    summary, found = run.summary(), {}
    for name, score, value in log.reported:
        mean = summary[score].mean if score in summary else None
        if math.isfinite(value) and not (
            mean is not None and math.isclose(mean, value, abs_tol=1e-9)
        ):
            label = encodable(f"{name} as reported" if name in summary else name)
            found[label] = StoredMetric(value, run.counts.done, [], score in log.lower_is_better)
    return found


def write(log: Log, path: str, options: StorageOptions) -> Imported:
    ids = {key: ExampleId(key, "", "") for key in log.keys}
    for sample in reversed(log.samples):
        content = digest(sample.input, "input")
        ids[sample.key] = ExampleId(sample.key, content, content)
    order = dict.fromkeys([*log.keys, *(sample.key for sample in log.samples)])
    settings = Settings(
        Project(), log.config, Dependencies(), repeats=log.repeats, imported=log.tool
    )
    settings.lower_is_better = list(map(encodable, log.lower_is_better))
    checkpointer = PerExampleCheckpointer._open(open_storage(path, options), settings)
    recorder, is_complete = checkpointer._recorder, False
    try:
        recorder.record_dataset(Ids(ids[key] for key in order), {}, ended=True, replaces=True)
        for sample in log.samples:
            _save(checkpointer, ids[sample.key], sample)
        recorder.sync()
        view = recorder.view()
        if figures := _other_figures(log, Run(view)):
            recorder.record_metrics(basis_of(view, view.rows), figures)
        is_complete = log.has_ended
    finally:
        recorder.finish(stopped=not is_complete)
    notes = [
        f"{brief(name)} is no number for {n:,} of the samples, and is kept in their metadata."
        for name, n in log.unread.items()
    ]
    return Imported(log.source, path, len(log.samples), [], log.torn, tuple(notes))
