"""Finding the step records that led to a result or a score, nested as they were made."""

from collections.abc import Iterable
from typing import Any

from evalckpt.compat import format1
from evalckpt.records.schema import ResultEntry, ScoreRecord, StepEntry, StepRecord
from evalckpt.store.examples import slot_of
from evalckpt.store.read.replays import Replays, Work
from evalckpt.store.read.rules import Rules, identity_of

Nested = list[tuple[StepRecord, int]]  # steps in the order in which they began, with their depths


def _nested(rules: Rules, calls: Iterable[str], steps: list[StepEntry]) -> Nested:
    """Return the steps of these calls, each followed by the steps that were made inside it.

    If several steps have a call's id, the last is used. Inner steps are saved before the step that
    encloses them.
    """
    order = rules.index.order
    by_call: dict[str, list[StepEntry]] = {}
    for step in sorted(steps, key=lambda step: order(step.position), reverse=True):
        by_call.setdefault(step.call, []).append(step)
    found: Nested = []
    waiting: list[tuple[str, int, Any]] = [(call, 0, None) for call in calls][::-1]
    while waiting:
        call, depth, outer = waiting.pop()
        earlier = (s for s in by_call.get(call, ()) if not outer or order(s.position) < outer)
        if entry := next(earlier, None):
            found.append((record := rules.read(entry.position), depth))
            waiting += [(c, depth + 1, order(entry.position)) for c in record.inside or ()][::-1]
    return found


def _saved_up_to(rules: Rules, record: Any, position: int, scorer: str) -> list[StepEntry]:
    """Return the steps of one scorer, or of the task, in a record's slot up to a position."""
    order = rules.index.order
    return [
        step
        for step in rules.index.steps(slot_of(record.key, record.repeat))
        if (step.hash, step.scorer) == (record.hash, scorer)
        and order(step.position) <= order(position)
    ]


def with_inner_steps(rules: Rules, step: StepEntry) -> Nested:
    """Return a step's record, followed by the records of the steps made inside it."""
    if not (record := rules.read(step.position)).inside:
        return [(record, 0)]
    steps = _saved_up_to(rules, step, step.position, step.scorer)
    return _nested(rules, [step.call], [s for s in steps if identity_of(s) == identity_of(step)])


def _outermost(rules: Rules, steps: list[StepEntry]) -> Nested:
    """Nest steps that no result lists. They come in the order in which they ended."""
    inner = {call for step in steps for call in rules.read(step.position).inside or ()}
    return _nested(rules, dict.fromkeys(s.call for s in steps if s.call not in inner), steps)


def _unlogged(rules: Rules, entry: ResultEntry, logged: set[str]) -> Nested:
    """Nest a pending slot's steps that are still in the inbox, except for the `logged` calls."""
    records = {
        record.call: record
        for record in rules.unlogged.get(slot_of(entry.key, entry.repeat), ())
        if (record.hash, record.scorer, identity_of(record))
        == (entry.hash, "", rules.header.identity)
        and record.call not in logged
    }
    inner = {call for record in records.values() for call in record.inside or ()}
    found: Nested = []
    waiting = [(call, 0) for call in records if call not in inner][::-1]
    while waiting:
        call, depth = waiting.pop()
        if record := records.pop(call, None):
            found.append((record, depth))
            waiting += [(one, depth + 1) for one in record.inside or ()][::-1]
    return found


def of_result(rules: Rules, entry: ResultEntry) -> Nested:
    """Return the task's steps that led to a result, or a pending slot's steps so far."""
    slot, order = slot_of(entry.key, entry.repeat), rules.index.order
    if not (rules.index.steps(slot) or slot in rules.unlogged):
        return []
    if not entry.position:
        logged = _outermost(rules, Replays(rules).usable(Work(slot, entry.hash))[0])
        return logged + _unlogged(rules, entry, {record.call for record, _ in logged})
    steps = _saved_up_to(rules, entry, entry.position, "")
    steps = [step for step in steps if identity_of(step) == identity_of(entry)]
    if calls := rules.read(entry.position).steps:
        return _nested(rules, calls, steps)
    endings: list[Any] = [(other, other.position) for other in rules.index.chain(slot)]
    with rules.index.lock:
        endings += rules.index.of(slot).attempts.get(slot, ())
    return _outermost(rules, format1.steps_of_result(entry, steps, endings, order))


def of_score(rules: Rules, entry: ResultEntry, score: ScoreRecord, position: int) -> Nested:
    """Return the steps that a scorer made for the score at a position."""
    steps = _saved_up_to(rules, entry, position, score.scorer) if score.steps else []
    return _nested(rules, score.steps or (), [s for s in steps if s.given == score.given])
