"""The sentences that say where labels have replaced scores, in summaries and comparisons."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from evalckpt.analysis.overview import key_list
from evalckpt.analysis.summary import Samples, ScoreSummary
from evalckpt.records.schema import LabelRecord
from evalckpt.store.read.labels import Label, expected_value_text, standing_labels
from evalckpt.store.read.view import View
from evalckpt.text import brief, count


def label_counts(score: ScoreSummary | Samples) -> str:
    return f"{count(score.labels, 'label')} ({score.changed_by_labels:,} changed the score)"


def summary_notes(
    view: View, summary: Mapping[str, ScoreSummary], labels: Sequence[Label]
) -> Iterator[str]:
    """Yield a note for each score that has labels, and one for labels that may be out of date."""
    for name, score in summary.items():
        if score.labels and name in view.label_only_scores:
            yield f"{brief(name)} is from {count(score.labels, 'label')} alone: no scorer gives it."
        elif score.labels:
            yield f"{brief(name)} includes {label_counts(score)}."
    if edited := {one.key: None for one in labels if one.is_example_edited}:
        yield (
            f"Edited since being labelled: {key_list(edited)}. The labels still count. Give them "
            "again to confirm them, or take them back."
        )


def unused_notes(view: View) -> Iterator[str]:
    """Yield a note for each reason why labels that the run has do not count in this view."""
    used = {(one.key, one.repeat, one.score) for one in view.labels()}
    reasons = {
        slot: why_unused(view, one)
        for one in standing_labels(view.rules)
        if (slot := (one.key, one.repeat, one.score)) not in used
    }
    for reason, size in sorted(Counter(reasons.values()).items()):
        yield f"{count(size, 'label')} {'is' if size == 1 else 'are'} not counted, since {reason}."


def why_unused(view: View, label: LabelRecord) -> str:
    """Say why a label does not count in this view, in words that can follow "since"."""
    if wanted := expected_value_text(view.header, label):
        return f"the judge {brief(label.score)} now takes {wanted}"
    if label.baseline or label.score in view.header.baselines:
        return "the output, the example or the baseline's output has changed"
    return "the output or the example has changed"


def comparison_note(name: str, a: Samples, b: Samples) -> str:
    """Say how many labels each run of a comparison has for a score."""
    in_a, in_b = (label_counts(s) if s.labels else "none" for s in (a, b))
    return f"{brief(name)} includes labels: a has {in_a}, and b has {in_b}."


def one_sided_note(name: str, a: Samples, b: Samples) -> str:
    """Warn that labels have corrected only one run of a comparison."""
    side, samples = ("a", a) if a.labels else ("b", b)
    return (
        f"Only {side} has labels for {brief(name)}: {label_counts(samples)}. Label both runs for "
        "a fair comparison."
    )
