"""Which labels count for a result, and what they make of its scores.

A label counts for the output that it was given to: the same key and repeat, the same content, and
an example whose task inputs are the same. Which record holds that output does not matter. A label
for a judge's score also needs the same scale, and the same baseline output to be compared with.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from evalckpt.errors import Damaged
from evalckpt.records import schema
from evalckpt.records.encoding import digest_tree
from evalckpt.records.schema import Header, Key, LabelRecord, OutputEntry, ResultEntry, ScoreValue
from evalckpt.records.stored_hashes import field_hashes, stored_hash
from evalckpt.store.examples import slot_of
from evalckpt.store.read.rules import Rules, Scores
from evalckpt.store.read.steps import of_result

_EMPTY_OUTPUTS = (b"null", b'""', b"[]", b"{}")


class Label(NamedTuple):
    """A label that counts."""

    key: Key
    repeat: int
    score: str
    value: bool | int | float
    raw_value: ScoreValue  # what the scorer gave, or None
    note: str
    is_example_edited: bool  # whether a field of the example has changed since it was labelled

    @property
    def overrules(self) -> bool:
        """Whether the scorer gave a value, and the label is another."""
        return self.raw_value not in (None, self.value)


class ComparedWith(NamedTuple):
    """What a judge compares an output with, as in `LabelRecord`. Empty for any other scorer."""

    baseline: str = ""
    against: str = ""


def content_hash(rules: Rules, entry: ResultEntry) -> str:
    """Return the hash of an output. If the task returned nothing, its steps are its output."""
    values = [rules.read(entry.position).output]
    if bytes(values[0]) in _EMPTY_OUTPUTS:
        values += [step.output for step, _ in of_result(rules, entry)]
    return stored_hash(values, rules.read_blob)


def output_hash(rules: Rules, entry: ResultEntry, whole: str) -> str:
    """Return a hash of the content, the task's inputs and the outputs that judges compare with."""
    pairs = (compared_with(rules, entry, whole, name) for name in sorted(rules.header.baselines))
    others = [pair.against or pair.baseline for pair in pairs]
    return digest_tree([content_hash(rules, entry), entry.hash, *others])


def example_fields(rules: Rules, entry: ResultEntry, whole: str) -> frozenset[str]:
    """Return the hashes of the fields of a result's example."""
    json = rules.input_json(entry, whole, rules.read(entry.position).input)
    return frozenset() if json == schema.NULL else field_hashes(json, rules.read_blob)


def has_same_fields(rules: Rules, entry: ResultEntry, whole: str, label: LabelRecord) -> bool:
    """Return whether a result's example still has every field that was labelled, unchanged."""
    if label.whole in ("", whole):
        return True
    with suppress(Damaged):
        return bool(label.fields) and example_fields(rules, entry, whole).issuperset(label.fields)
    return False


def compared_with(rules: Rules, entry: ResultEntry, whole: str, score: str) -> ComparedWith:
    """Return what a score's judge compares an output with."""
    if not (baseline := rules.header.judges.get(score)):
        return ComparedWith()
    verdict = rules.score_entries(entry, whole).get(score)
    return ComparedWith(baseline, verdict.reading.against if verdict else "")


def _is_for_pair(label: LabelRecord, pair: ComparedWith | LabelRecord) -> bool:
    is_same_output = label.against != "" and label.against == pair.against
    return is_same_output or label.baseline == pair.baseline


def expected_value_text(header: Header, label: LabelRecord) -> str:
    """Return what a label's judge takes, such as "yes or no", if the label is not that, or ""."""
    value, scale = label.value, header.scales.get(label.score)
    if value is None or not (scale or label.score in header.judges):
        return ""
    if label.score in header.baselines:
        fits, wanted = value in (0, 0.5, 1), "1 for a win, 0.5 for a tie or 0 for a loss"
    elif scale:
        fits = scale[0] <= value <= scale[1] and (type(value) is not bool or scale == (0, 1))
        wanted = f"a number from {scale[0]:g} to {scale[1]:g}"
    else:
        fits, wanted = value in (0, 1), "yes or no"
    return "" if fits and label.scale in (None, scale) else wanted


def _precedence(label: LabelRecord) -> tuple[int, bool, float, bytes]:
    """Concurrent labels have the same `order`. Then a removal wins, and then the greater value."""
    return label.order, label.value is None, label.value or 0, schema.encode(label)


def latest_labels(rules: Rules, entry: ResultEntry, whole: str) -> dict[str, LabelRecord]:
    """Return the last record that applies to a result, by score name. It may be a removal."""
    given = rules.labels and rules.labels.get(slot_of(entry.key, entry.repeat))
    if not given or type(entry) is not OutputEntry:
        return {}
    try:
        output = content_hash(rules, entry)
    except Damaged:
        return {}
    return {
        label.score: label
        for label in sorted(given, key=_precedence)
        if label.output == output
        and (label.hash == entry.hash or has_same_fields(rules, entry, whole, label))
        and not expected_value_text(rules.header, label)
        and (
            label.score not in rules.header.scorers
            or _is_for_pair(label, compared_with(rules, entry, whole, label.score))
        )
    }


def valid_labels(rules: Rules, entry: ResultEntry, whole: str) -> dict[str, LabelRecord]:
    """Return the labels that count for a result, by score name."""
    latest = latest_labels(rules, entry, whole)
    return {name: latest[name] for name in sorted(latest) if latest[name].value is not None}


def standing_labels(rules: Rules) -> Iterator[LabelRecord]:
    """Yield each label that was not replaced or taken back, whether or not it counts now."""
    for given in rules.labels.values():
        ordered = sorted(given, key=_precedence)
        for number, label in enumerate(ordered, 1):
            if label.value is not None and not any(
                (later.score, later.output) == (label.score, label.output)
                and _is_for_pair(label, later)
                for later in ordered[number:]
            ):
                yield label


def labelled_slots(rules: Rules) -> set[tuple[Key, int, str]]:
    """Return the key, repeat and score of each of the `standing_labels`."""
    return {(label.key, label.repeat, label.score) for label in standing_labels(rules)}


def with_labels(scores: Scores, labels: Mapping[str, LabelRecord]) -> Scores:
    """Return the scores with labels in their place. For a yes/no score, 1 and 0 are yes and no."""
    if not labels:
        return scores
    found = dict(scores)
    for name, label in labels.items():
        is_yes_or_no = type(scores.get(name)) is bool and label.value in (0, 1)
        found[name] = bool(label.value) if is_yes_or_no else label.value
    return found


def describe_labels(
    rules: Rules, entry: ResultEntry, whole: str, scores: Scores, labels: Mapping[str, LabelRecord]
) -> Iterable[Label]:
    """Yield a result's labels, each with the value among the scorers' `scores` that it replaces."""
    for name, value in with_labels(scores, labels).items():
        if name in labels and value is not None:
            is_edited = not has_same_fields(rules, entry, whole, labels[name])
            note = labels[name].note
            yield Label(entry.key, entry.repeat, name, value, scores.get(name), note, is_edited)
