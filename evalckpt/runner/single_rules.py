"""The stopping rules that need only one run: `Until(against=...)` and `Until(within=...)`."""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import suppress

from evalckpt.analysis.baseline import Baseline, nothing_in_common, scoring_hash, table_hash
from evalckpt.analysis.criteria import Criterion, PairedCriterion, PrecisionCriterion
from evalckpt.analysis.exported import ExportedRun, open_baseline, with_keys_like
from evalckpt.analysis.history import is_score_of
from evalckpt.analysis.overview import digits_to_tell_apart, number
from evalckpt.analysis.run import Run, rows_of
from evalckpt.analysis.run_summary import opened
from evalckpt.analysis.scale import Scale, until_option
from evalckpt.errors import BadInput, EvalckptError
from evalckpt.fs import PathLike, options_for
from evalckpt.records.schema import Key, StoredDecision
from evalckpt.runner.arguments import Arguments
from evalckpt.runner.stopping import Settled, StoppingRule
from evalckpt.runner.until import Until
from evalckpt.store.examples import ExampleId
from evalckpt.store.read.decisions import SlotResult
from evalckpt.store.read.view import View
from evalckpt.store.read.view_differences import surely_changed_scorers
from evalckpt.text import brief, count


def scale_for(arguments: Arguments, until: Until) -> Scale:
    """Return the scale of the score that the question is about."""
    scorers = arguments.named_scorers.items()
    lower = [score for name, one in scorers for score in one._lower_scores(name)]
    score = until.score or next(iter(arguments.named_scorers))
    return Scale(score, arguments.range_for(until), lambda name: is_score_of(name, lower))


def _name_of(against: Run | PathLike) -> PathLike:
    return against.path if isinstance(against, Run) else against


class _SingleRule(StoppingRule):
    _criterion: Criterion

    def __init__(self, arguments: Arguments, until: Until) -> None:
        self._until = until
        self._scale = scale_for(arguments, until)
        self._total = 0
        self._last_key: Key = ""

    def decide_from_saved(self, saved: Iterator[Settled]) -> None:
        fresh = copy.deepcopy(self._criterion), copy.copy(self._scale)
        for example, results in saved:
            self.take(example, results)
            if self.is_decided:
                return
        self._criterion, self._scale = fresh

    @property
    def is_decided(self) -> bool:
        return self._criterion.outcome is not None

    def conclude(self, view: View) -> StoredDecision | None:
        criterion, scale, until = self._criterion, self._scale, self._until
        scale.check_name()
        if criterion.outcome is None:
            return None
        decision = StoredDecision(
            criterion.outcome, scale.score, criterion.n, self._total, self._last_key
        )
        decision.range, decision.failures = scale.range, criterion.failures
        decision.tolerance, decision.within = until.tolerance, until.within
        return decision


class Within(_SingleRule):
    _criterion: PrecisionCriterion

    def begin(
        self, view: View, examples: list[ExampleId], say: Callable[[str], None]
    ) -> list[ExampleId]:
        self._criterion = PrecisionCriterion((self._until.within or 0) / self._scale.width)
        self._total = len(examples)
        return examples

    def take(self, example: ExampleId, results: list[SlotResult]) -> None:
        self._criterion.add(self._scale.values(example.key, results))
        self._last_key = example.key

    def conclude(self, view: View) -> StoredDecision | None:
        if decision := super().conclude(view):
            decision.mean = self._scale.unscaled(self._criterion.mean)
        return decision

    def describe_undecided(self) -> str:
        reach, within = min(self._criterion.reach, 1) * self._scale.width, self._until.within or 0
        shown = number(reach, more_digits=digits_to_tell_apart(reach, within, is_share=False))
        return (
            f"The examples ran out before a decision: after {count(self._total, 'example')}, the "
            f"mean of {self._scale.score!r} is known to within {shown}, not {within:g}."
        )


class Against(_SingleRule):
    """Reads and checks the baseline at once, before the run is opened."""

    _criterion: PairedCriterion

    def __init__(self, arguments: Arguments, until: Until, against: Run | PathLike) -> None:
        super().__init__(arguments, until)
        options = options_for(_name_of(against), arguments.storage_options)
        run = opened(against if isinstance(against, Run) else open_baseline(against, options))
        self._label, self._scoring = run.path, ""
        self._read(run)
        # The path by which a reader can open the baseline again, to see whether it has changed.
        self._path = self._table_hash = ""
        can_reopen = "://" not in run.path or not (options or isinstance(against, Run))
        if can_reopen and isinstance(run, ExportedRun):
            path = os.fspath(_name_of(against))
            self._path = run.path if "://" in path else os.path.abspath(os.path.expanduser(path))
            with suppress(EvalckptError):  # Its path may have lost a password.
                self._table_hash = table_hash(self._path)
        elif can_reopen and not self._is_filtered:
            revision = self._view.revision
            self._path = self._view.storage.address + (f"@{revision.name}" if revision else "")

    def _read(self, run: Run) -> None:
        self._run, (self._view, rows) = run, rows_of(run)
        self._is_filtered = len(rows) < len(self._view.rows)
        self._baseline = Baseline(self._view, set(run) if self._is_filtered else None)
        self._values = self._scaled_baseline()

    def _scaled_baseline(self) -> dict[Key, list[float | None]]:
        scale, label, results = self._scale, self._label, self._baseline.results
        if not results:
            raise BadInput(f"The baseline {label} has no scored result yet. Run it first.")
        names = {name: None for some in results.values() for one in some for name in one.scores}
        if not (found := [name for name in names if is_score_of(name, [scale.score])]):
            raise BadInput(
                f"The baseline {label} has no score {scale.score!r}. It has: "
                f"{brief(', '.join(names), 200) or 'none'}. Name a score that both runs have in "
                f"{until_option('score')}, or run the baseline with this scorer."
            )
        scale.score = scale.score if scale.score in names else found[0]
        own_scale, who = copy.copy(scale), f"The baseline {label}"
        own_scale.expect_score()
        return {key: own_scale.baseline_values(key, some, who) for key, some in results.items()}

    def begin(
        self, view: View, examples: list[ExampleId], say: Callable[[str], None]
    ) -> list[ExampleId]:
        if (respelled := with_keys_like(self._run, (e.key for e in examples))) is not self._run:
            self._read(respelled)
        if view.storage.address == self._view.storage.address:
            self._name_as_revision(view)
        shared = list(filter(self._baseline.has, examples))
        if examples and not shared:
            has_keys = any(example.key in self._values for example in examples)
            raise nothing_in_common(f"the baseline {self._label}", "finished example", has_keys)
        if left_out := len(examples) - len(shared):
            say(
                f"Leaving out {count(left_out, 'example')} that the baseline {self._label} has "
                "not finished, or has with other content."
            )
        for name in surely_changed_scorers(self._view, view):
            if is_score_of(self._scale.score, [name]):
                say(
                    f"The scorer {name!r} is not the same as in the baseline {self._label}, so a "
                    "difference may come from the scorer."
                )
        self._criterion = PairedCriterion(self._scale.scaled_tolerance(self._until.tolerance))
        self._total = len(shared)
        return shared

    def _name_as_revision(self, view: View) -> None:
        """The baseline is an earlier revision of this run, so refer to it as `RUN@N`."""
        scoring = scoring_hash(self._view)
        if scoring == scoring_hash(view):
            raise BadInput(
                f"The baseline {self._label} is this run with its present settings, and a run "
                f"cannot be compared with itself. Name an earlier revision, such as "
                f"{view.storage.label}@1. `evalckpt status` lists them."
            )
        self._path, self._scoring = "", "" if self._is_filtered else scoring
        for candidate in (*view.revisions(), *view.scorings()):
            is_earlier = candidate.scoring or candidate.header.identity != view.header.identity
            if is_earlier and scoring_hash(view.at(candidate)) == scoring:
                self._label = view.label_of(candidate)
                return

    def take(self, example: ExampleId, results: list[SlotResult]) -> None:
        values = self._scale.values(example.key, results)
        self._criterion.add(values, self._values[example.key])
        self._last_key = example.key

    def conclude(self, view: View) -> StoredDecision | None:
        if decision := super().conclude(view):
            decision.against = self._label
            decision.baseline_path, decision.baseline_scoring = self._path, self._scoring
            decision.baseline_hash = self._table_hash or self._baseline.hash_for(view, decision)
            decision.baseline_is_table = bool(self._table_hash)
        return decision

    def describe_undecided(self) -> str:
        tolerance = self._until.tolerance
        return (
            f"The examples ran out before a decision: after {count(self._total, 'example')}, this "
            f"run is not shown to be better or worse than {self._label} on {self._scale.score!r}"
            + ("." if tolerance is None else f", and a loss above {tolerance:g} is not ruled out.")
        )


def too_few_runs() -> BadInput:
    return BadInput(
        f"{until_option('best', 'True')} needs several runs to choose from: use it in a sweep or a "
        f"suite with more than one model. "
        f"To compare one run with another, use {until_option('against')}."
    )


def rule_for(arguments: Arguments) -> StoppingRule | None:
    """Return the rule for a run's own question, or `None` if it has none."""
    if (until := arguments.until) is None:
        return None
    if until.best:
        raise too_few_runs()
    if until.against is None:
        return Within(arguments, until)
    return Against(arguments, until, until.against)
