"""One repeat of one example, read from the log when it is asked for."""

from collections.abc import Collection
from datetime import datetime, timezone
from typing import Any

from evalckpt.records.decoding import unpack
from evalckpt.records.schema import NULL, Error, Head, Key, Usage
from evalckpt.store.read.index import slot_of
from evalckpt.store.read.rules import Rules
from evalckpt.store.read.view import STATUS, Scores, flatten


class Result:
    """What a run holds for one repeat of one example. A pending one has `None` for its output."""

    __slots__ = ("_head", "_loaded", "_rules", "_whole")

    def __init__(self, rules: Rules, head: Head, whole: str) -> None:
        self._rules = rules
        self._head = head
        self._whole = whole
        self._loaded: Any = None

    def _stored(self, name: str, default: Any = None) -> Any:
        if self._loaded is None and self._head.position:
            self._loaded = self._rules.index.read(self._head.position)
        return getattr(self._loaded, name, default)

    def _value(self, name: str, fields: Collection[str] | None = None) -> Any:
        json = self._input_json() if name == "input" else self._stored(name, NULL)
        return unpack(json, self._rules.index.blobs.read, fields)

    def _input_json(self) -> Any:
        rules, head = self._rules, self._head
        # Only one repeat may hold the input, or a result that a rerun has replaced.
        for holder in (head, *rules.index.chain(slot_of(head.key, 0))):
            if (source := rules.input_record(holder, self._whole)) and source.position:
                own = source is head
                json = self._stored("input") if own else rules.index.read(source.position).input
                if json != NULL:
                    return json
        return NULL

    @property
    def key(self) -> Key:
        return self._head.key

    @property
    def repeat(self) -> int:
        return self._head.repeat

    @property
    def status(self) -> str:
        """`"done"`, `"failed"` or `"pending"`. A scorer's failure leaves an example done."""
        return STATUS[type(self._head)]

    @property
    def input(self) -> Any:
        """The whole example, as it was given. `None` if no work on it has been saved."""
        return self._value("input")

    @property
    def output(self) -> Any:
        return self._value("output")

    @property
    def error(self) -> Error | None:
        """What the task raised: `type`, `message` and `traceback`."""
        error: Error | None = self._stored("error") if self.status == "failed" else None
        return error

    @property
    def scores(self) -> Scores:
        return flatten(self._head, self._rules.marks(self._head, self._whole))

    def _score_records(self) -> list[Any]:
        marks = self._rules.marks(self._head, self._whole).values()
        return [self._rules.index.read(mark.position) for mark in marks if mark.position]

    @property
    def explanations(self) -> dict[str, str]:
        """By score name."""
        found = dict(self._stored("explanations") or {}) if self._head.scores else {}
        for score in self._score_records():
            for member, text in (score.explanations or {}).items():
                found[f"{score.name}.{member}" if member else score.name] = text
        return found

    @property
    def score_errors(self) -> dict[str, Error]:
        """What scorers raised, by scorer name."""
        return {score.name: score.error for score in self._score_records() if score.error}

    @property
    def started(self) -> datetime | None:
        seconds = self._stored("started")
        return None if seconds is None else datetime.fromtimestamp(seconds, timezone.utc)

    @property
    def seconds(self) -> float | None:
        seconds: float | None = self._stored("seconds")
        return seconds if self._stored("started") is not None else None

    @property
    def usage(self) -> Usage:
        """What this result's own try used. `Run.usage` also has failed and replaced tries."""
        return dict(self._stored("usage") or {})

    @property
    def metadata(self) -> dict[str, Any]:
        return self._value("metadata") or {}

    def _substance(self) -> tuple[object, ...]:
        error = self.error and str(self.error)
        return self.key, self.repeat, self.status, self.input, self.output, self.scores, error

    def __eq__(self, other: object) -> bool:
        """Equal in all but times, usage and metadata."""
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
    """A result's input or output, with only these fields decoded where it is a dict."""
    return result._value(name, fields)
