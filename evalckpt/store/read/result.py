"""One slot's result and the steps that led to it, read from the log when they are asked for."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any, NamedTuple

from msgspec import Raw
from msgspec.structs import replace

from evalckpt.errors import Damaged
from evalckpt.records.conversation import Message, joined
from evalckpt.records.decoding import unpack
from evalckpt.records.schema import (
    NULL,
    Error,
    Key,
    LabelRecord,
    ResultEntry,
    ScoreEntry,
    StepRecord,
    Usage,
)
from evalckpt.store.examples import Slot, slot_of
from evalckpt.store.read.labels import output_hash, valid_labels, with_labels
from evalckpt.store.read.rules import STATUS, Rules, Scores, flatten, given_scores
from evalckpt.store.read.steps import Nested, of_result, of_score


@dataclass(frozen=True)
class Step:
    """A saved call that a task or a scorer made.

    For a request to a model, `messages` is what was sent and `output` is the assistant's message.
    Both have the shape of OpenAI's chat API, whichever API was called.
    """

    name: str
    output: Any
    usage: Usage  # including the usage of the steps inside this one
    seconds: float | None
    # `None` unless the call is a request to a model.
    messages: list[Message] | None = field(default=None, repr=False)
    metadata: dict[str, Any] = field(default_factory=dict, repr=False)
    depth: int = 0  # how many other steps enclose this one
    model: str | None = None  # the model that a request asked for
    # Whether the step was copied from earlier work, such as another revision, at no new cost.
    replayed: bool = field(default=False, repr=False, compare=False)


def joined_pieces(
    rules: Rules, slot: Slot, records: list[StepRecord], member: str = "messages"
) -> dict[str, list[Message]]:
    """Return each request's full messages, or its settings, by call.

    A request stores its messages as pieces of earlier requests. If one of those is lost, any other
    record of the same call can stand in for it.
    """
    known: dict[str, list[Message]] = {}

    def join(waiting: list[StepRecord]) -> bool:
        stored = [(r.call, getattr(r, member)) for r in waiting]
        left = [(call, unpack(json, rules.read_blob)) for call, json in stored if json != NULL]
        size = -1
        while len(known) > size:
            size = len(known)
            for call, pieces in left:
                if call not in known and (messages := joined(pieces, known)) is not None:
                    known[call] = messages
        return all(call in known for call, _ in left)

    if not join(records):
        intact = (step for step in rules.index.steps(slot) if rules.are_intact(step.blobs))
        join([rules.read(step.position) for step in intact])
    return known


def _unmarked_copies(rules: Rules, slot: Slot, records: list[StepRecord]) -> set[str]:
    """Return the call ids of the steps that are copies. Format 2 had no `replayed` to mark them.

    A copy has the usage and the time of its original, but only the original has spent anything.
    """
    unspent = {r.call: r for r in records if r.usage and r.spent is None and not r.replayed}
    others = (rules.read(s.position) for s in rules.index.steps(slot) if s.call in unspent)
    return {one.call for one in others if one.spent and one.seconds == unspent[one.call].seconds}


def as_steps(rules: Rules, entry: ResultEntry, nested: Nested) -> list[Step]:
    """Decode step records into the `Step` objects that users are given."""
    records = [record for record, _ in nested]
    slot = slot_of(entry.key, entry.repeat)
    messages = joined_pieces(rules, slot, records)
    copies = _unmarked_copies(rules, slot, records)
    return [
        Step(
            record.name,
            unpack(record.output, rules.read_blob),
            dict(record.usage or {}),
            record.seconds,
            messages.get(record.call),
            unpack(record.metadata, rules.read_blob) or {},
            depth,
            record.model or None,
            record.replayed or record.call in copies,
        )
        for record, depth in nested
    ]


def _comparable(message: Any) -> Any:
    """Return what stays the same of a reply when an SDK sends it back in the next request."""
    if not isinstance(message, dict):
        return message
    calls: Any = message.get("tool_calls")
    names = [c["function"].get("name") for c in calls] if _are_calls(calls) else calls
    return message.get("role"), message.get("content") or "", names or None


def _are_calls(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(call, dict) and isinstance(call.get("function"), dict) for call in value
    )


def with_new_messages(steps: list[Step]) -> Iterator[tuple[Step, list[Message] | None]]:
    """Yield each step with only the messages that the previous request and its reply lacked."""
    shown: list[Message] = []
    for step in steps:
        if step.messages is None:
            yield step, None
            continue
        pairs = zip(step.messages, shown, strict=False)
        old = next(
            (n for n, (a, b) in enumerate(pairs) if _comparable(a) != _comparable(b)), len(shown)
        )
        yield step, step.messages[old:]
        shown = [*step.messages, step.output]


class _Detached(NamedTuple):
    """What one result needs from its run, so that a pickled result needs no storage."""

    records: dict[int, Any]
    verdicts: dict[str, ScoreEntry]
    example: Raw
    blobs: dict[str, bytes]
    steps: dict[str, list[Step]] | None  # by scorer, with "" for the task; None if damaged
    labels: dict[str, LabelRecord] = {}
    output_hash: str | None = None

    def read(self, position: int) -> Any:
        return self.records[position]

    def score_entries(self, *_: Any) -> dict[str, ScoreEntry]:
        return self.verdicts

    def input_json(self, *_: Any) -> Raw:
        return self.example

    def all_steps(self) -> dict[str, list[Step]]:
        if self.steps is None:
            raise Damaged("A step of this result is damaged: see `evalckpt verify`.")
        return self.steps

    def read_blob(self, name: str) -> bytes:
        if name not in self.blobs:
            raise Damaged(f"The blob {name} is damaged. Resume the run to make it again.")
        return self.blobs[name]


class Result:
    """What a run holds for one repeat of one example.

    Values are read from the run when they are first asked for. A pending result's output is `None`.
    """

    __slots__ = ("_entry", "_given_up_scores", "_loaded", "_run", "_whole")

    def __init__(
        self,
        run: Rules | _Detached,
        entry: ResultEntry,
        whole: str,
        given_up_scores: Scores | None = None,
    ) -> None:
        self._given_up_scores = given_up_scores
        self._run = run
        self._entry = entry
        self._whole = whole
        self._loaded: Any = None

    def _stored(self, name: str, default: Any = None) -> Any:
        if self._loaded is None and self._entry.position:
            self._loaded = self._run.read(self._entry.position)
        return getattr(self._loaded, name, default)

    def _json(self, name: str) -> Any:
        json = self._stored(name, NULL)
        return self._run.input_json(self._entry, self._whole, json) if name == "input" else json

    def _value(self, name: str, fields: Collection[str] | None = None) -> Any:
        return unpack(self._json(name), self._run.read_blob, fields)

    def __reduce__(self) -> tuple[Any, ...]:
        run, entry = self._run, self._entry
        blobs: dict[str, bytes] = {}
        for name in ("input", "output", "metadata"):
            with suppress(Damaged):
                unpack(self._json(name), lambda blob: blobs.setdefault(blob, run.read_blob(blob)))
        score_entries = {
            n: replace(score, older=None)
            for n, score in run.score_entries(entry, self._whole).items()
        }
        positions = filter(
            None, [entry.position, *(score.position for score in score_entries.values())]
        )
        records, steps = {position: run.read(position) for position in positions}, None
        output = None
        with suppress(Damaged):
            output = self.output_hash
        with suppress(Damaged):
            steps = {"": self.steps, **self.score_steps}
        detached = _Detached(
            records, score_entries, self._json("input"), blobs, steps, self._labels(), output
        )
        return Result, (
            detached,
            replace(entry, score_entries=None, older=None),
            self._whole,
            self._given_up_scores,
        )

    @property
    def key(self) -> Key:
        """The example's key."""
        return self._entry.key

    @property
    def repeat(self) -> int:
        """Which repeat of the example this is, counted from 0."""
        return self._entry.repeat

    @property
    def status(self) -> str:
        """`"done"`, `"failed"` or `"pending"`. A result is done even if a scorer failed."""
        return STATUS[type(self._entry)]

    @property
    def input(self) -> Any:
        """The whole example as it was given, or `None` if no work on it has been saved."""
        return self._value("input")

    @property
    def output(self) -> Any:
        """What the task returned, or `None` if the result is failed or pending."""
        return self._value("output")

    @property
    def error(self) -> Error | None:
        """What the task raised, with its `type`, `message` and `traceback`, or `None`."""
        error: Error | None = self._stored("error") if self.status == "failed" else None
        return error

    @property
    def scores(self) -> Scores:
        """The scores by name, with any label in place of the scorer's value.

        A scorer that returns a dict gives `<scorer>.<member>` for each member.
        """
        return with_labels(self.raw_scores, self._labels())

    @property
    def raw_scores(self) -> Scores:
        """The scores as the scorers gave them, without labels."""
        if self._given_up_scores:
            return dict(self._given_up_scores)
        return flatten(self._entry, self._run.score_entries(self._entry, self._whole), self._whole)

    def _labels(self) -> dict[str, LabelRecord]:
        if isinstance(self._run, _Detached):
            return self._run.labels
        return valid_labels(self._run, self._entry, self._whole)

    @property
    def labels(self) -> Scores:
        """The labels that people have given to this output, by score name."""
        labels = self._labels()
        scores = with_labels(self.raw_scores, labels) if labels else {}
        return {name: scores[name] for name in labels}

    @property
    def label_notes(self) -> dict[str, str]:
        """The notes that were given with labels, by score name."""
        return {name: label.note for name, label in self._labels().items() if label.note}

    @property
    def output_hash(self) -> str | None:
        """The hash of all that a label of this output is bound to, or `None`."""
        if isinstance(self._run, _Detached):
            return self._run.output_hash
        return output_hash(self._run, self._entry, self._whole) if self.status == "done" else None

    def _score_records(self) -> list[Any]:
        score_entries = self._run.score_entries(self._entry, self._whole).values()
        return [self._run.read(score.position) for score in score_entries if score.position]

    @property
    def explanations(self) -> dict[str, str]:
        """The explanations that scorers gave, by score name."""
        found = (
            dict(self._stored("explanations") or {})
            if given_scores(self._entry, self._whole)
            else {}
        )
        for score in self._score_records():
            for member, text in (score.explanations or {}).items():
                found[f"{score.name}.{member}" if member else score.name] = text
        return found

    @property
    def score_errors(self) -> dict[str, Error]:
        """The errors that scorers raised, by scorer name."""
        return {score.name: score.error for score in self._score_records() if score.error}

    def _scorers_that_found(self, finding: str) -> list[str]:
        score_entries = self._run.score_entries(self._entry, self._whole)
        return [name for name, score in score_entries.items() if getattr(score.reading, finding)]

    @property
    def no_answers(self) -> list[str]:
        """The names of the `Match` scorers that found no answer in the output."""
        return self._scorers_that_found("no_answer")

    @property
    def fallbacks(self) -> list[str]:
        """The names of the `Match` scorers that read an answer which no statement marked."""
        return self._scorers_that_found("fallback")

    @property
    def conflicts(self) -> list[str]:
        """The names of the `Match` scorers that found two different answers in the output."""
        return self._scorers_that_found("conflict")

    @property
    def outage(self) -> str | None:
        """How a request failed for good while the task or a scorer went on, or `None`.

        The next start does that work again.
        """
        scores = self._run.score_entries(self._entry, self._whole).values()
        return self._entry.outage or next((score.outage for score in scores if score.outage), None)

    @property
    def started(self) -> datetime | None:
        """When the task's call began, in UTC, or `None` if that is unknown."""
        seconds = self._stored("started")
        return None if seconds is None else datetime.fromtimestamp(seconds, timezone.utc)

    @property
    def seconds(self) -> float | None:
        """How long the task's call took, or `None`. Replayed steps count as first timed."""
        seconds: float | None = self._stored("seconds")
        return seconds if self._stored("started") is not None else None

    @property
    def usage(self) -> Usage:
        """What the attempt that gave this result used. `Run.usage` also counts other attempts."""
        return dict(self._stored("usage") or {})

    @property
    def metadata(self) -> dict[str, Any]:
        """The metadata that the task attached to its output."""
        return self._value("metadata") or {}

    @property
    def steps(self) -> list[Step]:
        """The task's steps, in the order in which they began. If pending, those made so far."""
        if isinstance(self._run, _Detached):
            return self._run.all_steps()[""]
        return as_steps(self._run, self._entry, of_result(self._run, self._entry))

    @property
    def score_steps(self) -> dict[str, list[Step]]:
        """The steps of each scorer that made any, by scorer name."""
        run, entry = self._run, self._entry
        if isinstance(run, _Detached):
            return {name: steps for name, steps in run.all_steps().items() if name}
        score_entries = run.score_entries(entry, self._whole)
        positions = {
            name: score.position for name, score in score_entries.items() if score.position
        }
        found = {name: of_score(run, entry, run.read(p), p) for name, p in positions.items()}
        return {name: as_steps(run, entry, nested) for name, nested in found.items() if nested}

    def _substance(self) -> tuple[object, ...]:
        error = self.error and str(self.error)
        return self.key, self.repeat, self.status, self.input, self.output, self.scores, error

    def __eq__(self, other: object) -> bool:
        """Two results are equal if they differ at most in times, usage and metadata."""
        if not isinstance(other, Result):
            return NotImplemented
        return self._substance() == other._substance()

    def __hash__(self) -> int:
        return hash((self.key, self.repeat))

    def __repr__(self) -> str:
        repeat = f", repeat={self.repeat}" if self.repeat else ""
        detail = f"error={str(self.error)!r:.80}" if self.error else f"scores={self.scores}"
        return f"Result(key={self.key!r:.80}{repeat}, status={self.status!r}, {detail})"


def read_fields(result: Result, name: str, fields: Collection[str] | None) -> Any:
    """Return a result's input, output or metadata. Of a dict, only `fields` are decoded."""
    return result._value(name, fields)
