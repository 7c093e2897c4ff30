"""The steps that led to a result, a score or an unfinished try, as people read them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from evalckpt.compat import format1
from evalckpt.records.conversation import Message, joined
from evalckpt.records.decoding import unpack
from evalckpt.records.schema import NULL, Head, ScoreRecord, StepHead, StepRecord, Usage
from evalckpt.store.examples import Slot, slot_of
from evalckpt.store.read.replays import Replays, Work, identity_of
from evalckpt.store.read.rules import Rules

Nested = list[tuple[StepRecord, int]]  # in the order in which they began, each with its depth


@dataclass(frozen=True)
class Step:
    """A saved call. For a `Chat`'s request, `output` is the assistant's message."""

    name: str
    output: Any
    usage: Usage  # with that of the steps inside it
    seconds: float | None
    messages: list[Message] | None = field(default=None, repr=False)  # what a `Chat` sent
    metadata: dict[str, Any] = field(default_factory=dict, repr=False)
    depth: int = 0  # how many steps it was made inside


def _nested(rules: Rules, calls: Iterable[str], steps: list[StepHead]) -> Nested:
    """Each call is the last of the `steps` with its name. Those inside it were saved before it."""
    order = rules.index.order
    by_call: dict[str, list[StepHead]] = {}
    for step in sorted(steps, key=lambda step: order(step.position), reverse=True):
        by_call.setdefault(step.call, []).append(step)
    found: Nested = []
    waiting: list[tuple[str, int, Any]] = [(call, 0, None) for call in calls][::-1]
    while waiting:
        call, depth, outer = waiting.pop()
        earlier = (s for s in by_call.get(call, ()) if not outer or order(s.position) < outer)
        if head := next(earlier, None):
            found.append((record := rules.read(head.position), depth))
            waiting += [(c, depth + 1, order(head.position)) for c in record.inside or ()][::-1]
    return found


def _saved_up_to(rules: Rules, record: Any, position: int, scorer: str) -> list[StepHead]:
    order = rules.index.order
    return [
        step
        for step in rules.index.steps(slot_of(record.key, record.repeat))
        if (step.hash, step.scorer) == (record.hash, scorer)
        and order(step.position) <= order(position)
    ]


def with_inner_steps(rules: Rules, step: StepHead) -> Nested:
    if not (record := rules.read(step.position)).inside:
        return [(record, 0)]
    steps = _saved_up_to(rules, step, step.position, step.scorer)
    return _nested(rules, [step.call], [s for s in steps if identity_of(s) == identity_of(step)])


def _outermost(rules: Rules, steps: list[StepHead]) -> Nested:
    """For steps that no record lists, and whose order is therefore that of their ends."""
    inner = {call for step in steps for call in rules.read(step.position).inside or ()}
    return _nested(rules, dict.fromkeys(s.call for s in steps if s.call not in inner), steps)


def of_result(rules: Rules, head: Head) -> Nested:
    slot, order = slot_of(head.key, head.repeat), rules.index.order
    if not rules.index.steps(slot):
        return []
    if not head.position:
        return _outermost(rules, Replays(rules).usable(Work(slot, head.hash))[0])
    steps = _saved_up_to(rules, head, head.position, "")
    steps = [step for step in steps if identity_of(step) == identity_of(head)]
    if calls := rules.read(head.position).steps:
        return _nested(rules, calls, steps)
    endings: list[Any] = [(other, other.position) for other in rules.index.chain(slot)]
    with rules.index.lock:
        endings += rules.index.of(slot).attempts.get(slot, ())
    return _outermost(rules, format1.steps_of_result(head, steps, endings, order))


def of_score(rules: Rules, head: Head, score: ScoreRecord, position: int) -> Nested:
    steps = _saved_up_to(rules, head, position, score.scorer) if score.steps else []
    return _nested(rules, score.steps or (), [s for s in steps if s.given == score.given])


def _conversations(rules: Rules, slot: Slot, records: list[StepRecord]) -> dict[str, list[Message]]:
    """By call. Any record of a call has the same messages, so others fill in for a lost one."""
    known: dict[str, list[Message]] = {}

    def join(waiting: list[StepRecord]) -> bool:
        left = [(r.call, unpack(r.messages, rules.read_blob)) for r in waiting]
        size = -1
        while len(known) > size:
            size = len(known)
            for call, pieces in left:
                if call not in known and (messages := joined(pieces, known)) is not None:
                    known[call] = messages
        return all(call in known for call, _ in left)

    if not join([record for record in records if record.messages != NULL]):
        sound = (step for step in rules.index.steps(slot) if rules.are_sound(step.blobs))
        join([r for step in sound if (r := rules.read(step.position)).messages != NULL])
    return known


def as_steps(rules: Rules, head: Head, nested: Nested) -> list[Step]:
    records = [record for record, _ in nested]
    messages = _conversations(rules, slot_of(head.key, head.repeat), records)
    return [
        Step(
            record.name,
            unpack(record.output, rules.read_blob),
            dict(record.usage or {}),
            record.seconds,
            messages.get(record.call),
            unpack(record.metadata, rules.read_blob) or {},
            depth,
        )
        for record, depth in nested
    ]


def with_new_messages(steps: list[Step]) -> Iterator[tuple[Step, list[Message] | None]]:
    """Each request with only those of its messages that the one before did not have."""
    shown: list[Message] = []
    for step in steps:
        if step.messages is None:
            yield step, None
            continue
        pairs = zip(step.messages, shown, strict=False)
        old = next((n for n, (a, b) in enumerate(pairs) if a != b), len(shown))
        yield step, step.messages[old:]
        shown = [*step.messages, step.output]
