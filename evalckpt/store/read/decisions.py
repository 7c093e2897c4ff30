"""Reads results for `until`. A stored decision is valid only while those results are unchanged."""

from hashlib import sha256
from typing import Literal, NamedTuple

import msgspec

from evalckpt.records.schema import (
    DecisionRecord,
    Header,
    Key,
    OutputEntry,
    ResultEntry,
    StoredDecision,
)
from evalckpt.store.examples import ExampleId, slot_of
from evalckpt.store.read.labels import valid_labels, with_labels
from evalckpt.store.read.metrics import basis_of
from evalckpt.store.read.rules import Rules, Scores, flatten, has_given_up
from evalckpt.store.read.view import View
from evalckpt.store.sampling import sample_rank


class SlotResult(NamedTuple):
    """How one repeat of an example has ended. A result with an outage counts as failed."""

    status: Literal["pending", "done", "failed", "gave up"]
    scores: Scores


PENDING = SlotResult("pending", {})


def slot_result(
    rules: Rules, entry: ResultEntry | None, whole: str, labelled: str | None = None
) -> SlotResult:
    """Return how a slot has ended. An output is pending until each scorer has had its turn.

    With `labelled`, only the labels of that score replace what the scorers gave.
    """
    if entry is None or not entry.position:
        return PENDING
    if type(entry) is not OutputEntry:
        return SlotResult("gave up" if has_given_up(entry) else "failed", {})
    score_entries = rules.score_entries(entry, whole)
    if len(score_entries) < len(rules.header.scorers):
        return PENDING
    if entry.outage:
        return SlotResult("failed", {})
    sound = {name: score for name, score in score_entries.items() if not score.outage}
    labels = valid_labels(rules, entry, whole).items()
    wanted = {name: label for name, label in labels if labelled in (None, name)}
    return SlotResult("done", with_labels(flatten(entry, sound, whole), wanted))


def results_of(rules: Rules, example: ExampleId, repeats: int) -> list[SlotResult]:
    """Return how each repeat of an example has ended, in a run that may be at work."""
    with rules.index.lock:
        entries = [rules.entry(slot_of(example.key, r), example.hash) for r in range(repeats)]
        return [slot_result(rules, entry, example.whole) for entry in entries]


def rows_up_to(view: View, decision: StoredDecision) -> list[ResultEntry]:
    """Return the rows from the start of the sample order to the deciding example."""
    last = sample_rank(decision.last_key)
    rows = [entry for entry in view.rows if sample_rank(entry.key) <= last]
    return sorted(rows, key=lambda entry: sample_rank(entry.key))


def prefix_hash(view: View, decision: StoredDecision) -> str:
    """Return a hash of the examples and scores up to the deciding example."""
    found = sha256()
    for entry in rows_up_to(view, decision):
        status, scores = slot_result(view.rules, entry, view.whole(entry), decision.score)
        facts = [str(entry.key), entry.repeat, view.whole(entry), status, sorted(scores.items())]
        found.update(msgspec.json.encode(facts))
    return found.hexdigest()[:24]


def results_hash(view: View) -> str:
    """Return a hash of a run's settings and of all its outputs and scores, without labels."""
    header = view.header
    settings = [header.identity, sorted(header.scorers.items()), sorted(header.lower_is_better)]
    basis = basis_of(view, view.rows, with_labels=False)
    return sha256(msgspec.json.encode([settings, basis])).hexdigest()[:24]


def decision_record(view: View, decision: StoredDecision | None) -> DecisionRecord:
    """Return the record that gives this decision, or none, to the view's present results."""
    prefix = prefix_hash(view, decision) if decision else ""
    return DecisionRecord(0, results_hash(view), prefix, decision)


def stored_decision(view: View) -> StoredDecision | None:
    """Return the decision that was stored last for exactly the view's results, if any."""
    last, written = view.last_writer, view.rules.index.control_records(DecisionRecord)
    records = [record for writer, record in written if last is None or writer <= last]
    basis = results_hash(view) if records else ""
    record = next((record for record in reversed(records) if record.basis == basis), None)
    if record and record.decision and record.prefix == prefix_hash(view, record.decision):
        return record.decision
    return None


def still_holds(decision: StoredDecision, part: View, merged: View) -> bool:
    """Return whether the decision of a part of a merge is also that of the merged run."""

    def finished(view: View) -> set[tuple[Key, int]]:
        return {(entry.key, entry.repeat) for entry in view.rows if entry.position}

    has_same_prefix = prefix_hash(part, decision) == prefix_hash(merged, decision)
    return has_same_prefix and finished(merged) <= finished(part)


def has_decision_records(rules: Rules) -> bool:
    return bool(rules.index.control_records(DecisionRecord))


def last_decision(view: View) -> StoredDecision | None:
    """Return the decision that `until` last made for a revision, even if it is out of date.

    A revision that keeps an earlier revision's outputs also inherits its decision.
    """
    records = view.rules.index.control_records(DecisionRecord)
    headers = dict(view.rules.index.control_records(Header)) if records else {}
    own = [
        record.decision
        for writer, record in records
        if headers.get(writer, view.header).identity in view.rules.identities
        and (view.last_writer is None or writer <= view.last_writer)
    ]
    return own[-1] if own else None
