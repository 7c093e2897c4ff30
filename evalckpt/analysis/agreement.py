"""What labels tell about a scorer: how often it agrees with them, and what people would score."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from evalckpt import text
from evalckpt.analysis.correction import FEWEST_LABELS, Corrected, cohens_kappa
from evalckpt.analysis.history import is_score_of
from evalckpt.analysis.label_messages import why_unused
from evalckpt.analysis.overview import Overview, Shown, figure, key_list, percent
from evalckpt.analysis.population import Population
from evalckpt.analysis.random_sample import RandomSample, ScoreRows
from evalckpt.analysis.summary import ScoreSummary
from evalckpt.records.schema import Key
from evalckpt.store.read.labels import Label, standing_labels
from evalckpt.store.read.view import View
from evalckpt.store.read.view_differences import changed_scorers

Pairs = Sequence[tuple[float, float]]  # a label, and the scorer's own value

_FEW_MISSING = 3  # If at most this many labels are missing, the run's summary asks for them.


@dataclass(frozen=True, repr=False)
class Agreement(Shown):
    """How a scorer's own values compare with people's labels for one score."""

    score: str
    n: int  # how many results have both a label and a value from the scorer
    share: float | None  # the share of those in which the two are equal
    kappa: float | None  # Cohen's, unweighted; None if only one value was ever given
    disagreements: list[Key]  # the examples in which they differ, in dataset order
    corrected: Corrected | None  # None unless the labels include a random sample
    notes: list[str] = field(compare=False)  # what a run's summary says
    _details: list[str] = field(compare=False)

    def _overview(self) -> Overview:
        return Overview(self.notes[0], [], self.notes[1:] + self._details)


def as_json(agreement: Agreement) -> dict[str, Any]:
    figures = {k: v for k, v in vars(agreement).items() if k not in ("notes", "_details")}
    return figures | {"text": str(agreement)}


def _agreed(pairs: Pairs) -> int:
    return sum(label == value for label, value in pairs)


def _figures(pairs: Pairs) -> str:
    kappa = cohens_kappa(pairs)
    return percent(_agreed(pairs) / len(pairs)) + ("" if kappa is None else f", kappa {kappa:.2f}")


def _before_the_edit(view: View, score: str) -> View | None:
    """Return the run as it last was with another version of the score's scorer."""
    past = [
        scoring
        for scoring in view.scorings()
        if scoring.last_writer and not (view.last_writer and scoring.last_writer > view.last_writer)
    ]
    views = map(view.at, sorted(past, key=lambda one: one.last_writer or (), reverse=True))
    return next((one for one in views if is_score_of(score, changed_scorers(one, view))), None)


def _change_since_edit(view: View, score: str, labels: list[Label]) -> list[str]:
    """Say how the last edit to the scorer moved the agreement, on the labels that both can use."""
    if not labels or not (earlier := _before_the_edit(view, score)):
        return []
    old = {(one.key, one.repeat): one for one in earlier.labels(score)}
    before, after = [], []
    for label in labels:
        same = old.get((label.key, label.repeat))
        if not same or same.raw_value is None or label.raw_value is None:
            continue
        # Another revision may have another output, with a label of its own.
        if earlier.header.identity == view.header.identity or _is_same_output(view, earlier, label):
            before.append((label.value, same.raw_value))
            after.append((label.value, label.raw_value))
    if not before:
        return []
    change = _agreed(after) - _agreed(before)
    verb = "rose" if change > 0 else "fell" if change else "stayed the same"
    return [
        f"{text.brief(score)}: with the edit to the scorer since {earlier.label}, agreement {verb}"
        f": from {_agreed(before):,} ({_figures(before)}) to {_agreed(after):,} "
        f"({_figures(after)}) of the same {text.count(len(after), 'label')}."
    ]


def _is_same_output(a: View, b: View, label: Label) -> bool:
    first, second = (view.result(view.entries_of(label.key)[label.repeat]) for view in (a, b))
    return first.output_hash == second.output_hash


class _Estimate(NamedTuple):
    corrected: Corrected | None
    remark: str = ""  # why there is no estimate, or what it leaves out
    shows_in_summary: bool = False  # true if only a few labels are missing


def _to_label(keys: list[Key], view: View) -> str:
    first = "the first output of " if view.has_repeats else ""
    return f"{first}{text.count(len(keys), 'more example')}: {key_list(keys)}"


def _why_no_estimate(sample: RandomSample, view: View) -> str:
    reason = (
        "Some labels no longer count, and the remaining ones are not a random sample."
        if sample.is_outdated
        else "That needs enough labels from the start of the sample order, with none skipped."
    )
    return (
        f"{reason} To get one, label {_to_label(sample.missing, view)}. The viewer's review, "
        "`sample` and `export --sample` all follow the sample order."
    )


def _estimate(
    population: Population, score: str, summary: ScoreSummary, labelled: int
) -> _Estimate:
    """Estimate the mean that people would give. `labelled` counts the examples with a label."""
    if reason := population.why_selective():
        return _Estimate(None, f"There is no corrected estimate. {reason}")
    rows, view = ScoreRows(population, score), population.view
    if rows.is_all_labelled and summary.mean is not None:
        mean = Corrected(summary.mean, summary.stderr, labelled, summary.low, summary.high)
        return _Estimate(mean)
    sample = rows.random_sample()
    if sample.missing:
        remark = f"There is no corrected estimate. {_why_no_estimate(sample, view)}"
        return _Estimate(None, remark, len(sample.missing) <= _FEW_MISSING)
    if len(sample.keys) < FEWEST_LABELS:
        return _Estimate(None, "There is no corrected estimate until every repeat has a label.")
    corrected = rows.corrected(sample.keys)
    if not sample.skipped:
        return _Estimate(corrected)
    remark = (
        f"The estimate leaves out {text.count(labelled - corrected.n, 'labelled example')}, since "
        f"the random sample ends at the first example with no label. To extend it, label "
        f"{_to_label(sample.skipped, view)}."
    )
    return _Estimate(corrected, remark, len(sample.skipped) <= _FEW_MISSING)


def _estimate_text(corrected: Corrected, population: str, is_share: bool) -> str:
    mean, low, high = (figure(corrected[name], is_share) for name in ("mean", "low", "high"))
    interval = "" if corrected.low is None else f" (95% interval {low} to {high})"
    return (
        f" Corrected by {text.count(corrected.n, 'labelled example')}, the estimate for "
        f"{population} is {mean}{interval}."
    )


def _why_no_labels(population: Population, score: str) -> str:
    view = population.view
    given = {
        (one.key, one.repeat): one for one in standing_labels(view.rules) if one.score == score
    }
    if not (outdated := given.keys() & population.slots() if population.whole else given.keys()):
        return "there are no labels."
    reasons = ", or ".join(sorted({why_unused(view, given[slot]) for slot in outdated}))
    return (
        f"the run has {text.count(len(outdated), 'label')}, but none counts any longer, since "
        f"{reasons}. Label the outputs again."
    )


def agreement_of(population: Population, score: str, summary: ScoreSummary | None) -> Agreement:
    """Compare a score's labels with the scorer's own values. `summary` is that score's."""
    labels: list[Label] = [label for label in population.table.labels() if label.score == score]
    pairs = [(label.value, label.raw_value) for label in labels if label.raw_value is not None]
    differing = list({one.key: None for one in labels if one.overrules})
    name, n = text.brief(score), len(pairs)
    if not labels or summary is None:
        note = f"{name}: {_why_no_labels(population, score)}"
        return Agreement(score, 0, None, None, [], None, [note], [])
    if pairs:
        line = (
            f"{name}: the scorer agrees with {_agreed(pairs):,} of {text.count(n, 'label')} "
            f"({_figures(pairs)})."
        )
    else:
        line = f"{name}: there is no scorer's value to compare the labels with."
    examples = len({label.key for label in labels})
    corrected, remark, shows_in_summary = _estimate(population, score, summary, examples)
    if corrected:
        line += _estimate_text(corrected, population.name, summary.yes is not None)
    details = []
    if shows_in_summary:
        line += f" {remark}"
    elif remark:
        details.append(remark)
    if 0 < n < len(labels):
        others = text.count(len(labels) - n, "other labelled output")
        details.append(f"The scorer gave no value for {others}.")
    if differing:
        details.append(f"The scorer and the labels differ on {key_list(differing)}.")
    notes = [line, *_change_since_edit(population.view, score, labels)]
    share = _agreed(pairs) / n if n else None
    return Agreement(score, n, share, cohens_kappa(pairs), differing, corrected, notes, details)
