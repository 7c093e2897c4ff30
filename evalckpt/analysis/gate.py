"""The rules of the gate in CI: whether a run is as good as a baseline, and why.

Work that is failed, given up, unscored or not done can never help a run to pass.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from evalckpt.analysis import estimates
from evalckpt.analysis.decision import Decision
from evalckpt.analysis.differences import Difference
from evalckpt.analysis.history import is_score_of
from evalckpt.analysis.overview import digits_to_tell_apart, key_list, points
from evalckpt.analysis.plain import to_text
from evalckpt.analysis.request_changes import Rows
from evalckpt.analysis.stopped import SEQUENTIAL
from evalckpt.analysis.verdict import figures
from evalckpt.errors import BadInput, EvalckptError
from evalckpt.records.schema import ErrorEntry, Key, OutputEntry, ResultEntry
from evalckpt.store.read.rules import has_given_up, is_final
from evalckpt.store.read.view import View
from evalckpt.text import brief, count

Tolerance = float | Mapping[str, float]  # for all scores, or by name with "" as the default

NOT_RANDOM = (
    "`until` decided on a part of a's examples that is not random, such as one that `limit` or "
    "`only` selects. Use `sample` to cap the cost, or finish the run."
)
NO_DECISION = (
    "`until` stopped run b, but its decision is out of date or was not made against run a. Run b "
    "with `until` against run a, or finish b."
)


class GateResult(NamedTuple):
    """Why a gate fails, and what a reader should know if it passes. Each is one line."""

    failures: list[str]
    remarks: list[str]

    def lines(self) -> list[str]:
        failures = [f"The gate fails: {reason}" for reason in self.failures]
        return failures or ["The gate passes.", *self.remarks]

    def add(self, other: "GateResult", prefix: str = "") -> None:
        self.failures.extend(prefix + line for line in other.failures)
        self.remarks.extend(prefix + line for line in other.remarks)


def tolerance_by_name(tolerance: Tolerance, names: Sequence[str]) -> dict[str, float]:
    """Check a tolerance, and return the loss that is allowed for each of the names."""
    given = dict(tolerance) if isinstance(tolerance, Mapping) else {"": tolerance}
    for name, amount in given.items():
        if name and name not in names:
            raise BadInput(f"There is no score {name!r:.60}. There are: {brief(', '.join(names))}.")
        if not (isinstance(amount, int | float) and 0 <= amount < math.inf):
            raise BadInput(f"A tolerance is a loss of 0 or more, such as 0.02, not {amount!r:.60}.")
    return {name: given.get(name, given.get("", 0)) for name in names}


def oversized_tolerance_remarks(name: str, diff: Difference, allowed: float) -> list[str]:
    """Point out a tolerance that was probably meant as a percentage."""
    if not (diff.is_share and allowed >= 1):
        return []
    return [
        f"No drop in {brief(name)} can exceed its tolerance of {points(allowed, True)}. If you "
        f"meant a percentage, write {allowed:g}% or {allowed / 100:g}."
    ]


def is_at_most(amount: float, limit: float) -> bool:
    return amount <= limit or math.isclose(amount, limit)


def counts_giving_up(view: View, name: str, diff: Difference, failed: float | None) -> bool:
    """Whether a score's mean already counts against a run each result that it gave up on."""
    if name in view.header.scales:
        # A give-up gets the worst mark by the run's own direction, so the directions must match.
        return diff.lower_is_better == view.is_lower_better(name)
    if name in view.yes_or_no_scores:
        return diff.is_share and not diff.lower_is_better
    return failed is not None


def _largest_loss(diff: Difference, values: Collection[float]) -> float | None:
    """Return the largest loss that the interval allows.

    `values` has the score's values in both runs, and the ends of its scale if it has one.
    If few examples differ, or they differ very little, an ordinary interval is too narrow. So the
    loss is at least what it would be if a share of unseen examples fell to the worst score.
    """
    ends = [] if diff.low is None or diff.high is None else [diff.low, diff.high]
    losses = [max(ends) if diff.lower_is_better else -min(ends)] if ends else []
    is_untested_metric = not (values or ends)
    if diff.test == SEQUENTIAL or is_untested_metric:
        return max(losses, default=None)
    mean = diff.a or 0
    worst = (max if diff.lower_is_better else min)(values, default=mean)
    fall = 1 if diff.is_share else abs(mean - worst) or abs(mean) or 1
    unseen = estimates.wilson_interval(0, diff.n)[1]
    return max([*losses, unseen * (fall + diff.gain) - diff.gain])


def _loss_and_limit(loss: float, allowed: float, is_share: bool) -> tuple[str, str]:
    digits = digits_to_tell_apart(abs(loss), allowed, is_share)
    return points(loss, is_share, digits), points(allowed, is_share, digits)


def _not_shown(name: str, diff: Difference, allowed: float, loss: float | None) -> str:
    start = f"{brief(name)} is not shown to be within the tolerance ({figures(diff)})"
    if loss is None:
        return f"{start}: it has no interval. Leave it out with --score."
    advice = "Use more examples, or a larger tolerance."
    if not is_at_most(-diff.gain, allowed):
        advice = "The drop itself is larger than that, so more examples are unlikely to help."
    elif is_at_most(allowed, -diff.gain):
        advice = "Give a larger tolerance: this one leaves no room for the interval's width."
    most, limit = _loss_and_limit(loss, allowed, diff.is_share)
    return (
        f"{start}: on {count(diff.n, 'example')} it may be worse by up to {most}, where {limit} "
        f"would pass. {advice}"
    )


def _why_a_drop_passes(name: str, diff: Difference, allowed: float) -> str:
    start = f"{brief(name)} is worse by {points(diff.gain, diff.is_share)} ({figures(diff)}), but"
    if is_at_most(-diff.gain, allowed):
        return f"{start} that is within the tolerance of {points(allowed, diff.is_share)}."
    if diff.p_value is not None and diff.p_value < estimates.ALPHA:
        why = f"p is {diff.p_value:.2g}, which is too large once all tests are corrected together"
    else:
        why = f"the {diff.test} test gives p = {diff.p_value:.2g}"
    if diff.low is not None and diff.high is not None and diff.low * diff.high > 0:
        why += ". The test decides, although the approximate interval excludes 0"
    return f"{start} that is not beyond chance: {why}. --strict would fail."


def _too_large(name: str, diff: Difference, allowed: float) -> str:
    loss, limit = _loss_and_limit(diff.gain, allowed, diff.is_share)
    more = f", where {limit} would pass" if allowed else ""
    return f"{brief(name)} is worse by {loss} ({figures(diff)}){more}."


def _untested(diff: Difference) -> str:
    if diff.stopped_early:
        cause, way_out = "a run stopped early", "Finish the run"
    else:
        cause, way_out = "it has no resamples", "Give a larger tolerance"
    return f"It cannot be tested, since {cause}. {way_out}, or leave it out with --score."


def check_difference(
    name: str, diff: Difference, allowed: float, strict: bool, values: Collection[float]
) -> GateResult:
    """Judge one score or metric. A metric has no `values`."""
    if not is_at_most(-diff.gain, allowed):
        if diff.beyond_chance:
            return GateResult([_too_large(name, diff, allowed)], [])
        if diff.p_value is None:
            return GateResult([f"{_too_large(name, diff, allowed)} {_untested(diff)}"], [])
    if strict and diff.n:
        loss = _largest_loss(diff, values)
        if loss is None or not is_at_most(loss, allowed):
            return GateResult([_not_shown(name, diff, allowed, loss)], [])
    return GateResult([], [_why_a_drop_passes(name, diff, allowed)] if diff.gain < 0 else [])


def check_after_stop(
    name: str, diff: Difference, allowed: float, strict: bool, side: str = "b"
) -> GateResult:
    """Judge a score or metric on a question that `until` did not answer before it stopped `side`.

    A stopped run has too few examples to show that a drop is real, so any drop beyond the tolerance
    fails.
    """
    if is_at_most(-diff.gain, allowed) or diff.beyond_chance or diff.p_value is None:
        return check_difference(name, diff, allowed, strict, ())
    advice = f"Run {side} stopped too early to tell whether that is chance. Finish run {side}."
    return GateResult([f"{_too_large(name, diff, allowed)} {advice}"], [])


def check_decision(
    decision: Decision, diff: Difference, on_all: Difference, allowed: float, strict: bool
) -> GateResult:
    """Judge the score on which `until` stopped b.

    `diff` is the test that stopped it, and `on_all` the sequential test on all shared examples.
    """
    name, outcome, asked = decision.score, decision.outcome, decision.tolerance or 0
    finding = (
        f"b is {outcome} than a on {brief(name)}"
        + (f", within {asked:g}" if outcome == "no worse" else "")
        + f", as `until` decided on the first {count(decision.n, 'example')} of the sample order."
    )
    if outcome == "better" or (outcome == "no worse" and is_at_most(asked, allowed)):
        is_contradicted = on_all.beyond_chance and not is_at_most(-on_all.gain, allowed)
        return GateResult([_too_large(name, on_all, allowed)] if is_contradicted else [], [finding])
    if outcome == "no worse":  # The gate allows less than `until` did.
        result = check_after_stop(name, diff, allowed, strict)
        later = check_after_stop(name, on_all, allowed, False)
        return GateResult(result.failures or later.failures, [finding, *result.remarks])
    if not allowed:
        return GateResult([finding], [])
    if not is_at_most(-diff.gain, allowed):
        return GateResult([f"{finding} {_too_large(name, diff, allowed)}"], [])
    loss = _largest_loss(diff, ()) or 0
    most, limit = _loss_and_limit(loss, allowed, diff.is_share)
    finding += f" It may be worse by up to {most}"
    if is_at_most(loss, allowed):
        return GateResult([], [f"{finding}, which is within the tolerance of {limit}."])
    advice = "" if is_at_most(allowed, asked) else ", or give `until` that tolerance"
    return GateResult([f"{finding}, where {limit} would pass. Finish the run{advice}."], [])


def scores_without_outages(
    view: View, entry: ResultEntry, with_labels: bool = True
) -> dict[str, float]:
    """Return an output's scores, without those that are missing or were made during an outage."""
    if type(entry) is not OutputEntry or entry.outage:
        return {}
    unsound = [name for name, score in view.score_entries(entry).items() if score.outage]
    scores = {n: v for n, v in view.raw_scores(entry).items() if not is_score_of(n, unsound)}
    if with_labels and view.rules.labels:
        scores |= view.result(entry).labels
    return {name: value for name, value in scores.items() if value is not None}


class Shortfalls(NamedTuple):
    """The keys of the examples that `a` has finished, but `b` has not finished or not scored."""

    failed: list[Key]
    pending: list[Key]
    absent: list[Key]  # not in the dataset of `b`
    given_up: dict[str, list[Key]]  # by the name of the score that `b` lacks because it gave up
    unscored: dict[str, list[Key]]  # by the name of the score that `b` lacks for any other reason

    def with_pending(self, keys: Collection[Key]) -> "Shortfalls":
        """Count these examples as pending, and not as unscored."""
        moved = {key: None for some in self.unscored.values() for key in some if key in keys}
        unscored = {n: [k for k in some if k not in moved] for n, some in self.unscored.items()}
        return self._replace(pending=[*self.pending, *moved], unscored=unscored)


def _by_key(rows: list[ResultEntry]) -> dict[Key, list[ResultEntry]]:
    grouped = defaultdict(list)
    for entry in rows:
        grouped[entry.key].append(entry)
    return grouped


def shortfalls(a: Rows, b: Rows, already_counted: Collection[str]) -> Shortfalls:
    """Find what `b` has lost. The scores in `already_counted` count giving up as bad."""
    (view_a, rows_a), (view_b, rows_b) = a, b
    examples_b, found = _by_key(rows_b), Shortfalls([], [], [], {}, {})
    for key, in_a in _by_key(rows_a).items():
        finished = [entry for entry in in_a if is_final(entry)]
        if not finished:
            continue
        if (in_b := examples_b.get(key)) is None:
            found.absent.append(key)
            continue
        excused = {entry.repeat for entry in in_a if not is_final(entry)}
        unfinished = [e for e in in_b if not is_final(e) and e.repeat not in excused]
        if any(type(entry) is ErrorEntry or entry.outage for entry in unfinished):
            found.failed.append(key)
        elif unfinished:
            found.pending.append(key)
        others = [entry for entry in in_b if is_final(entry)]
        given_up = sum(map(has_given_up, others))
        # b has not lost a score that a has only from a label.
        scored_a = Counter(
            n for e in finished for n in scores_without_outages(view_a, e, with_labels=False)
        )
        scored_b = Counter(
            name for entry in others for name in scores_without_outages(view_b, entry)
        )
        for name, times in scored_a.items():
            counted = given_up if name in already_counted else 0
            # Shares are compared, since the runs may have different numbers of repeats.
            if (scored_b[name] + counted) * len(finished) < times * len(others):
                losses = found.given_up if given_up > counted else found.unscored
                losses.setdefault(name, []).append(key)
    return found


def shortfall_lines(lost: Shortfalls, names: Sequence[str]) -> list[str]:
    """Describe the shortfalls. Missing scores are described only for `names`."""
    losses = [("has failed", lost.failed), ("lacks", lost.pending + lost.absent)]
    for name in sorted(names):
        losses.append((f"has no {brief(name)} for", lost.unscored.get(name, [])))
        losses.append((f"gave up and so has no {brief(name)} for", lost.given_up.get(name, [])))
    return [
        f"b {what} {count(len(keys), 'example')} that a finished: {key_list(keys)}."
        for what, keys in losses
        if keys
    ]


def have_same_raw_scores(a: Rows, b: Rows, score: str) -> bool:
    """Whether the scorers gave the same values wherever both runs have one."""
    in_a, in_b = (
        {(e.key, e.repeat): view.raw_scores(e).get(score) for e in rows} for view, rows in (a, b)
    )
    return all(value is None or in_b.get(slot) in (None, value) for slot, value in in_a.items())


def have_same_outputs(a: Rows, b: Rows, score: str) -> bool:
    """Whether both runs gave a score to the same outputs.

    It is false if all outputs are one value, such as `None`. The scorer must then be judging
    something else, such as a file that the task wrote, and that may differ.
    """
    in_a, in_b = (
        {(e.key, e.repeat): e for e in rows if view.scores(e).get(score) is not None}
        for view, rows in (a, b)
    )
    seen: set[str] = set()
    for slot, entry in in_a.items():
        if (other := in_b.get(slot)) is None:
            continue
        first, second = a[0].result(entry), b[0].result(other)
        try:
            text = to_text([first.status, first.output, first.metadata])
            if text != to_text([second.status, second.output, second.metadata]):
                return False
        except EvalckptError:  # An output is damaged, or is of a type that is not loaded.
            return False
        if len(seen) < 2 and first.status == "done":
            seen.add(text)
    return len(seen) > 1 and in_a.keys() == in_b.keys()
