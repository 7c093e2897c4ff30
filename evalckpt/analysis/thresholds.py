"""A gate that needs no baseline: whether a run's scores and metrics clear fixed bounds."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from evalckpt.analysis.catalogue import Runs
from evalckpt.analysis.gate import GateResult, is_at_most, scores_without_outages
from evalckpt.analysis.history import is_score_of
from evalckpt.analysis.overview import digits_to_tell_apart, figure
from evalckpt.analysis.run import Run, rows_of, view_of
from evalckpt.analysis.run_summary import opened
from evalckpt.analysis.summary import Samples, summarise
from evalckpt.errors import BadInput
from evalckpt.store.read.metrics import last_metric_names
from evalckpt.text import brief, count


class Threshold(NamedTuple):
    name: str
    bound: float
    is_upper: bool  # whether the value must be at most the bound, and not at least

    def admits(self, value: float) -> bool:
        return is_at_most(value, self.bound) if self.is_upper else is_at_most(self.bound, value)


class _Estimate(NamedTuple):
    value: float
    low: float | None
    high: float | None
    is_share: bool = False
    missing: int = 0  # how many results lack the score, and count against the threshold
    counted_as: str = ""  # the value that each of those gets


def _score(run: Run, threshold: Threshold) -> _Estimate | str:
    """Estimate a score, with the worst value for each result that lacks it, or say why not."""
    view, rows = rows_of(run)
    values = [scores_without_outages(view, entry).get(threshold.name) for entry in rows]
    scale, missing = view.header.scales.get(threshold.name), values.count(None)
    is_share = {0, 1, None}.issuperset([*values, *(scale or ())])
    if threshold.name in view.yes_or_no_scores and not 0 <= threshold.bound <= 1:
        raise BadInput(
            f"{brief(threshold.name)} is a yes/no score, so its threshold is a share from 0 to 1, "
            f"such as 0.8 or 80%, and not {threshold.bound:g}."
        )
    if missing == len(values):
        return "no result has that score."
    if missing and not (is_share or scale):
        return (
            f"it is missing for {missing:,} of {count(len(values), 'result')} (failed, given up, "
            "unscored or pending), and there is no worst value to count in their place."
        )
    worst = (scale or (False, True))[threshold.is_upper]
    counted_as = f"{worst:g}" if scale else '"yes"' if worst else '"no"'
    samples = Samples(lambda row: rows[row].key)
    samples.add(range(len(rows)), [worst if v is None else v for v in values])
    summary = summarise(samples, run.counts, view.has_repeats)
    return _Estimate(summary.mean or 0, summary.low, summary.high, is_share, missing, counted_as)


def _metric(run: Run, name: str) -> _Estimate | str:
    metric, counts = run.metrics.get(name), run.counts
    unscored = max((score.unscored for score in run.summary().values()), default=0)
    if left_out := counts.failed + counts.pending + max(unscored, run.outages):
        return f"it would leave out {count(left_out, 'result')} (failed, unscored or pending)."
    if metric is None:
        return "it is out of date. Resume the run to compute it again."
    if metric.value is None:
        return f"its function failed ({brief(metric.error or 'no value')})."
    return _Estimate(metric.value, metric.low, metric.high)


def _check(run: Run, threshold: Threshold, strict: bool) -> GateResult:
    name, counts = brief(threshold.name), run.counts
    found: _Estimate | str
    if counts.total is None or counts.total > len(rows_of(run)[1]):
        found = "the run has not reached the end of its dataset. Resume it."
    elif threshold.name in last_metric_names(view_of(run)):
        found = _metric(run, threshold.name)
    else:
        found = _score(run, threshold)
    if isinstance(found, str):
        return GateResult([f"{name} cannot be checked: {found}"], [])
    end = found.high if threshold.is_upper else found.low
    missed = end if strict and threshold.admits(found.value) else found.value
    digits = 0 if missed is None else digits_to_tell_apart(missed, threshold.bound, found.is_share)
    show = partial(figure, is_share=found.is_share, more_digits=digits)
    state = f"{name} is {show(found.value)}"
    if found.missing:
        state += (
            f" when {found.counted_as} is counted for the "
            f"{count(found.missing, 'result')} with no score (failed, given up, unscored or "
            "pending)"
        )
    bound = f"at {'most' if threshold.is_upper else 'least'} {show(threshold.bound)}"
    if not threshold.admits(found.value):
        return GateResult([f"{state}, but must be {bound}."], [])
    if strict and (end is None or not threshold.admits(end)):
        doubt = "it has no interval. Check it without --strict"
        if end is not None:
            doubt = f"its 95% interval reaches {show(end)}. More examples would help"
        return GateResult([f"{state}, but is not shown to be {bound}: {doubt}."], [])
    return GateResult([], [f"{state}, which is {bound}."])


def _names(run: Run) -> list[str]:
    return [*run.summary(), *last_metric_names(view_of(run))]


def _should_have(run: Run, name: str) -> bool:
    """Whether a run has a score, or would have it if its results were complete."""
    scorers = list(view_of(run).header.scorers)
    is_expected = is_score_of(name, scorers) or not (scorers or run.counts.done)
    return is_expected or name in _names(run)


def check_thresholds(runs: Runs, thresholds: Sequence[Threshold], strict: bool) -> GateResult:
    """Check each run that has the score or the metric. At least one run must have it."""
    result = GateResult(runs._problems(), [])
    result.failures.extend(f"{runs._name(path)} has not begun." for path in runs.not_begun)
    known: dict[str, None] = {}
    unknown = {threshold.name: None for threshold in thresholds}
    for label, run in runs._named():
        run = opened(run)
        prefix = "" if run.path == runs._root else f"{label}: "
        known |= dict.fromkeys(_names(run))
        for threshold in thresholds:
            if not _should_have(run, threshold.name):
                result.remarks.append(f"{prefix}It has no {brief(threshold.name)} to check.")
                continue
            result.add(_check(run, threshold, strict), prefix)
            if threshold.name in known or not any(score.n for score in run.summary().values()):
                unknown.pop(threshold.name, None)
    if unknown and runs:
        raise BadInput(
            f"There is no score or metric {next(iter(unknown))!r:.60}. There are: "
            f"{brief(', '.join(known)) or 'none'}."
        )
    return result
