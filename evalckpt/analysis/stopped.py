"""Compares two runs with the sequential test, since `until` has stopped one or both early."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import NamedTuple

from evalckpt.analysis import differences
from evalckpt.analysis.baseline import Baseline, baseline_hash, valid_decision
from evalckpt.analysis.criteria import PairedCriterion
from evalckpt.analysis.decision import Decision
from evalckpt.analysis.differences import Difference
from evalckpt.analysis.run import Run, rows_of, view_of
from evalckpt.analysis.scale import Scale, mean_with
from evalckpt.analysis.sequential import (
    DECISIVE,
    confidence_sequence,
    evidence_above,
    p_value_of_gain,
)
from evalckpt.analysis.unfinished import partial_notes
from evalckpt.errors import BadInput
from evalckpt.records.schema import Key, OutputEntry, StoredDecision
from evalckpt.store.examples import ExampleId
from evalckpt.store.read.decisions import PENDING, last_decision, rows_up_to, slot_result
from evalckpt.store.read.view import View
from evalckpt.store.sampling import sample_rank
from evalckpt.text import brief, count

SEQUENTIAL = "sequential"
NO_TEST = (
    "A fixed test is not valid for a run that stopped early, and the sequential test needs a "
    "score of each example, in a known range. Run again without `until` to finish the run."
)

Means = Mapping[Key, float]


class _Gains(NamedTuple):
    """How much better b is than a in each example, in sample order and scaled to -1 to 1.

    The two lists differ only where a baseline has no score.
    """

    least: list[float]
    most: list[float]


def _negated(values: Sequence[float]) -> list[float]:
    return [-value for value in values]


def _tested(diff: Difference, gains: _Gains, width: float, wants_interval: bool) -> Difference:
    # Test only in the direction of the observed difference.
    for_claim = gains.least if diff.gain > 0 else _negated(gains.most)
    p_value = p_value_of_gain(for_claim) if diff.gain else 1.0
    diff = replace(diff, p_value=p_value, test=SEQUENTIAL)
    if not wants_interval:
        return diff
    ends = confidence_sequence(gains.least, gains.most)
    low, high = sorted(end * (-width if diff.lower_is_better else width) + 0.0 for end in ends)
    return replace(diff, low=low, high=high)


def without_test(fixed: Difference) -> Difference:
    return replace(fixed, low=None, high=None, p_value=None, test=None, stopped_early=True)


class _Replay(NamedTuple):
    """The scaled scores on which a decision rests, in sample order."""

    decision: StoredDecision
    own: dict[Key, float]
    worst: list[float]  # the other run's, where a missing score counts as the worst
    best: list[float]  # the same, where it counts as the best

    def gains(self) -> _Gains:
        """Return the stopped run's gains over the other run."""
        pairs = (zip(self.own.values(), some, strict=True) for some in (self.best, self.worst))
        return _Gains(*([x - y for x, y in some] for some in pairs))


def _was_beaten_by(decision: StoredDecision, view: View, other: View) -> bool:
    """Whether `other` is the run that the decision names, also after their folder was moved."""
    if not decision.baseline_path:  # The runs are in a bucket.
        return other.storage.label == decision.against
    if PurePath(decision.baseline_path).name != PurePath(other.storage.address).name:
        return False
    return baseline_hash(other, view, decision) == decision.baseline_hash


def _replay(run: Run, other: Run, score: str, is_lower_better: bool) -> _Replay | None:
    """Repeat the test that stopped `run` against `other`. Return its scores if it decides alike.

    Scores are compared, and not paths, since `other` may be a copy or a table of the baseline.
    """
    if not (run._stopped_early and run.decision and run.decision.score == score):
        return None
    view, (other_view, other_rows) = view_of(run), rows_of(other)
    decision = valid_decision(view)
    if decision is None or decision.outcome in ("precise", "best"):
        return None
    is_beaten = decision.outcome == "beaten"
    if is_beaten and not _was_beaten_by(decision, view, other_view):
        return None
    rows = rows_up_to(view, decision)
    keys = {entry.key for entry in rows}
    own, baseline = Baseline(view, keys), Baseline(other_view, keys & {e.key for e in other_rows})
    scale = Scale(score, decision.range, lambda _: is_lower_better)
    scale.expect_score()
    criterion = PairedCriterion(scale.scaled_tolerance(decision.tolerance))
    found = _Replay(decision, {}, [], [])
    for entry in rows:
        key = entry.key
        if key in found.own or key not in own.results:
            continue
        if not baseline.has(ExampleId(key, entry.hash, view.whole(entry))):
            continue
        try:
            values = scale.values(key, own.results[key])
            others = scale.baseline_values(key, baseline.results[key])
        except BadInput:  # The other run has a value outside the range.
            return None
        if any(value is not None for value in (*values, *others)):
            criterion.add(values, others)
            found.own[key] = mean_with(values, 0)
            found.worst.append(mean_with(others, 0))
            # Among runs that compete to be the best, a missing score is always the worst score.
            found.best.append(mean_with(others, 0 if is_beaten else 1))
    if is_beaten:
        return found if evidence_above(0, _negated(found.gains().most)) >= DECISIVE else None
    return found if (criterion.outcome, criterion.n) == (decision.outcome, decision.n) else None


def decision_against(run: Run, baseline: Run, scores: Mapping[str, Difference]) -> Decision | None:
    """Return the decision that stopped `run`, if it was made against `baseline` on these scores."""
    decision = run.decision
    if decision is None or decision.outcome == "beaten" or decision.score not in scores:
        return None
    is_lower_better = scores[decision.score].lower_is_better
    return decision if _replay(run, baseline, decision.score, is_lower_better) else None


def keys_awaiting_scores(run: Run) -> set[Key]:
    """Return the examples with an output that some scorer has not been given yet."""
    view, rows = rows_of(run)
    outputs = (entry for entry in rows if type(entry) is OutputEntry)
    return {e.key for e in outputs if slot_result(view.rules, e, view.whole(e)) is PENDING}


def lacks_only_later_examples(run: Run, lacking: Iterable[Key]) -> bool:
    """Whether all the examples that a stopped run lacks come after its decision in sample order."""
    if (decision := last_decision(view_of(run))) is None:
        return False
    last = sample_rank(decision.last_key)
    return all(sample_rank(key) > last for key in lacking)


def _as_decided(
    fixed: Difference, score: str, runs: Sequence[Run], side: int, wants_interval: bool
) -> Difference | None:
    """Return the test that stopped one side, if the other side is what it was tested against."""
    if not (found := _replay(runs[side], runs[1 - side], score, fixed.lower_is_better)):
        return None
    decision, own, worst, best = found
    others = dict(zip(own, worst if decision.outcome == "worse" else best, strict=True))
    low, high = decision.range
    start, step = (high, low - high) if fixed.lower_is_better else (low, high - low)
    keys = [key for key in runs[0] if key in own]
    a, b = (
        {key: start + step * scaled[key] for key in keys}
        for scaled in ((others, own) if side else (own, others))
    )
    diff = without_test(differences.of_scores(a, b, fixed.is_share, fixed.lower_is_better))
    gains = found.gains()
    gains = gains if side else _Gains(_negated(gains.most), _negated(gains.least))
    diff = replace(diff, is_stopping_test=True, rescored=fixed.rescored)
    return _tested(diff, gains, high - low, wants_interval)


def _width(score: str | None, runs: Sequence[Run], values: list[float]) -> float | None:
    """Return the width of a score's range, from `until` or from a judge, if it holds the values."""
    views = [view_of(run) for run in runs]
    ranges = [stop.range for stop in map(last_decision, views) if stop and stop.score == score]
    ranges += [span for view in views for name, span in view.header.scales.items() if name == score]
    for low, high in ranges:
        if all(low <= value <= high for value in values):
            return high - low
    return None


def retested(
    fixed: Difference,
    score: str | None,
    runs: Sequence[Run],
    means: tuple[Means, Means],
    wants_interval: bool = True,
) -> Difference:
    """Replace the fixed test of a score. `score` is `None` for a measure such as pass@k."""
    if score is not None:
        for side in (1, 0):
            if decided := _as_decided(fixed, score, runs, side, wants_interval):
                return decided
    return on_all_examples(fixed, score, runs, means, wants_interval)


def on_all_examples(
    fixed: Difference,
    score: str | None,
    runs: Sequence[Run],
    means: tuple[Means, Means],
    wants_interval: bool,
) -> Difference:
    """Apply the sequential test to all examples that both runs have scored, if it has a range."""
    (a, b), untested = means, without_test(fixed)
    keys = sorted(a.keys() & b.keys(), key=sample_rank)
    width = _width(score, runs, [side[key] for side in means for key in keys])
    if not keys or not (width or fixed.is_share):
        return untested
    width = width or 1.0
    if not all(abs(b[key] - a[key]) <= width for key in keys):
        return untested
    gains = [(b[key] - a[key]) / (-width if fixed.lower_is_better else width) for key in keys]
    return _tested(untested, _Gains(gains, gains), width, wants_interval)


def comparison_notes(runs: Sequence[Run], named: Sequence[tuple[str, Difference]]) -> list[str]:
    """Say what each side decided, how it was tested, and whether it is unfinished."""
    sides = list(zip("ab", runs, strict=True))
    notes = [
        f"{side}: {run.decision}" for side, run in sides if run.decision and run._stopped_early
    ]
    notes += partial_notes((f"Run {side}", run.counts, run._stopped_early) for side, run in sides)
    for name, diff in named:
        if diff.is_stopping_test:
            notes.append(
                f"{brief(name)} is tested as `until` tested it: on the {count(diff.n, 'example')} "
                "of the decision, with no correction for other tests, and with each missing score "
                "counted as it was then."
            )
    if untested := [name for name, d in named if d.stopped_early and d.n and not d.test]:
        notes.append(f"There is no test of {brief(', '.join(untested), 200)}. {NO_TEST}")
    return notes
