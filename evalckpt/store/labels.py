"""Giving labels: checking them against the outputs that a view shows, and saving them."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple

from evalckpt.errors import BadInput
from evalckpt.records.schema import Key, LabelRecord, OutputEntry, ResultEntry
from evalckpt.store.examples import as_key, slot_of
from evalckpt.store.index.label_files import write_labels
from evalckpt.store.read.labels import (
    compared_with,
    content_hash,
    example_fields,
    expected_value_text,
    output_hash,
    valid_labels,
)
from evalckpt.store.read.rules import STATUS
from evalckpt.store.read.view import View
from evalckpt.store.values import as_number
from evalckpt.text import count, encodable, warn

_LONGEST_NOTE = 100_000
_LONGEST_NAME = 1000


class NewLabel(NamedTuple):
    """A label to give. The value `None` takes a label back."""

    key: Key
    repeat: int | None  # None means the first repeat that has an output
    value: Any
    note: str | None = None  # None keeps the note that the label has, and "" removes it.
    output_hash: str | None = None  # if set, the `Result.output_hash` that the person has seen
    replaces: tuple[Any, str] | None = None  # if set, the value and note that must be there


def give_labels(view: View, score: str, labels: Iterable[NewLabel]) -> None:
    """Label outputs of a view, and return once the labels are durable. A bad one saves none.

    The view itself does not change. A later view of the same reader shows the labels.
    """
    save_labels(view, checked_labels(view, score, labels))


def save_labels(view: View, records: list[LabelRecord]) -> None:
    """Save what `checked_labels` has returned, for one score or for several."""
    write_labels(view.storage, records)
    view.rules.index.label_files.update_cache()


def checked_labels(
    view: View, score: str, labels: Iterable[NewLabel], warns: bool = True
) -> list[LabelRecord]:
    """Return the records for these labels, or raise `BadInput`. Nothing is written."""
    if not isinstance(score, str) or not score.strip() or len(score) > _LONGEST_NAME:
        raise BadInput(f'The score must be a name such as "correct", not {score!r:.60}.')
    score, view = encodable(str(score)), view.with_latest_labels()
    records: dict[tuple[Key, int], LabelRecord] = {}
    for label in labels:
        entry = _output_for(view, label)
        record = _record(view, score, entry, label)
        if records.setdefault((entry.key, entry.repeat), record) != record:
            raise BadInput(f"{_name(view, entry)} is given two different labels. Keep one.")
    if warns:
        _warn_of_mistakes(view, score, [r.value for r in records.values() if r.value is not None])
    return list(records.values())


def _name(view: View, entry: ResultEntry) -> str:
    repeat = f", repeat {entry.repeat}," if view.has_repeats else ""
    return f"The example {entry.key!r:.80}{repeat}"


def default_repeat(entries: Sequence[ResultEntry]) -> int:
    """Return the repeat that a key alone means, which is the first with an output."""
    return next((one.repeat for one in entries if type(one) is OutputEntry), 0)


def _output_for(view: View, label: NewLabel) -> ResultEntry:
    key, repeat = as_key(label.key, "A label's key"), label.repeat
    if not (entries := view.entries_of(key)):
        raise BadInput(f"{view.label} has no example with the key {key!r:.80}.{_hint(view, key)}")
    if repeat is None:
        repeat = default_repeat(entries)
    if isinstance(repeat, bool) or repeat not in range(len(entries)):
        raise BadInput(
            f"The example {key!r:.80} has {count(len(entries), 'repeat')}, numbered from 0, so it "
            f"has no repeat {repeat!r:.60}."
        )
    entry = entries[int(repeat)]
    if type(entry) is not OutputEntry:
        raise BadInput(
            f"{_name(view, entry)} has no output to label: its status is {STATUS[type(entry)]}. "
            "No label was saved."
        )
    return entry


def _hint(view: View, key: Key) -> str:
    other: Key = str(key)
    if isinstance(key, str) and key.removeprefix("-").isdecimal() and len(key) < 70:
        other = int(key)
    if view.entries_of(other):
        return f" It has {other!r:.80}, which is {'a str' if type(other) is str else 'an int'}."
    first = next(view.keys(), None)
    return "" if first is None else f" Its first key is {first!r:.80}."


def _record(view: View, score: str, entry: ResultEntry, label: NewLabel) -> LabelRecord:
    rules, whole, note = view.rules, view.whole(entry), label.note
    if label.output_hash and label.output_hash != output_hash(rules, entry, whole):
        raise BadInput(
            f"{_name(view, entry)} has changed since it was read: it has another output, input or "
            "baseline output now. No label was saved. Read it again, and label that."
        )
    if note is None or label.replaces:
        standing = valid_labels(rules, entry, whole).get(score)
        old_value, old_note = (standing.value, standing.note) if standing else (None, "")
        if label.replaces and label.replaces != (old_value, old_note):
            raise BadInput(f"{_name(view, entry)} has been labelled again since. That label stays.")
        note = old_note if note is None else note
    value = None if label.value is None else as_number(label.value)
    if value is None and label.value is not None:
        raise BadInput(
            f"{_name(view, entry)} is given the label {label.value!r:.60}. A label must be True, "
            "False, a finite number, or None to take a label back. No label was saved."
        )
    # Stored as yes or no, a 1 cannot become a mark if the scorer later gets a scale.
    is_yes_or_no = score in view.header.judges or type(view.raw_scores(entry).get(score)) is bool
    if value in (0, 1) and is_yes_or_no and score not in view.header.scales:
        value = bool(value)
    elif value is not None and score in view.header.baselines:
        value = float(value)
    if not isinstance(note, str) or len(note) > _LONGEST_NOTE:
        raise BadInput(
            f"{_name(view, entry)} is given the note {note!r:.60}. A note must be a text of at "
            f"most {_LONGEST_NOTE:,} characters. No label was saved."
        )
    earlier = rules.labels.get(slot_of(entry.key, entry.repeat), ())
    pair = compared_with(rules, entry, whole, score)
    record = LabelRecord(
        order=1 + max((one.order for one in earlier if one.score == score), default=0),
        key=entry.key,
        score=score,
        output=content_hash(rules, entry),
        hash=entry.hash,
        whole=whole,
        fields=tuple(sorted(example_fields(rules, entry, whole))),
        repeat=entry.repeat,
        value=value,
        note="" if value is None else encodable(str(note)),
        scale=view.header.scales.get(score),
        baseline=pair.baseline,
        against=pair.against,
    )
    if wanted := expected_value_text(view.header, record):
        raise BadInput(
            f"{_name(view, entry)} is given the label {value!r}, but the judge {score!r:.60} "
            f"takes {wanted}. No label was saved."
        )
    return record


def _warn_of_mistakes(view: View, score: str, values: list[bool | int | float]) -> None:
    """Warn of a new score whose name is nearly an existing one, and of marks for a yes/no score."""
    scores = [pair for shape in view.result_table.shapes for pair in shape.scores]
    kinds = {type(value) for name, value in scores if name == score and value is not None}
    if kinds == {bool} and not {0, 1}.issuperset(values):
        warn(
            f"{score!r:.60} is a yes/no score, but has been given other labels than yes and no. "
            "It now counts as a number, with no pass@k or votes, until those are taken back."
        )
    names = {name: None for name, _ in scores}
    members = [name for name in names if name.startswith(f"{score}.")]
    if not values or score in names or (score in view.header.scorers and not members):
        return
    spellings = {name.casefold(): name for name in [*names, *view.header.scorers]}
    close = get_close_matches(score.casefold().strip(), spellings, 1, 0.8)
    members += [name for name in names if name.endswith(f".{score}")]
    if meant := members or [spellings[name] for name in close]:
        warn(
            f"{view.label} has no score {score!r:.60}, so these labels make a new score. If "
            f"{meant[0]!r:.60} was meant, take them back (with None in Python, or with "
            "--remove in the command) and give them again."
        )
