"""Checks what tasks and scorers return or raise, and converts it to its stored form."""

import math
import traceback
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

from evalckpt.errors import BadInput
from evalckpt.records.schema import NO_READING, Error, Number, Reading, ScoreValue, Usage
from evalckpt.records.secrets import scrub
from evalckpt.text import encodable

_LONGEST_TEXT = 1 << 20


@dataclass(frozen=True)
class Output:
    """A task may return this in place of a plain value, to save usage and metadata with it."""

    value: Any
    _: KW_ONLY
    usage: Mapping[str, Any] | None = None
    metadata: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        given: object = self.metadata
        if not isinstance(given, Mapping | None):  # Raising would lose a value that was paid for.
            object.__setattr__(self, "metadata", {"value": given})


@dataclass(frozen=True)
class Score:
    """A scorer may return this in place of a plain value, to save an explanation and usage."""

    value: ScoreValue
    explanation: str | None = None
    usage: Mapping[str, Any] | None = None


class NoAnswer(Score):
    """The score of an output that states no answer. Summaries count these."""


class BadTarget(Score):
    """What a ready scorer gives, with no value, if the example's target is malformed."""


@dataclass(frozen=True)
class ComparedScore(Score):
    """A judge's score for an output that it has compared with a baseline's."""

    _: KW_ONLY
    against: str = ""  # the hash of the baseline's output


class OrderDecided(ComparedScore):
    """The tie that a judge gives if its verdict on two outputs changes with their order."""


@dataclass(frozen=True)
class ReadScore(Score):
    """A ready scorer's score, with the answer that it read and how sure that reading is."""

    _: KW_ONLY
    answer: str = ""  # Equal answers have the same short text, so that repeats can vote.
    is_fallback: bool = False  # whether no statement marked the answer
    has_conflict: bool = False  # whether the output also states a different answer


class Verdict(NamedTuple):
    """Everything that one scorer returned. A single score's explanation is under the name ""."""

    value: ScoreValue | dict[str, ScoreValue]
    explanations: dict[str, str] | None = None
    usage: Usage | None = None
    reading: Reading = NO_READING


def as_number(value: Any) -> Number | None:
    """Convert a Python, numpy or torch number to a finite one that JSON can hold, or to None."""
    if type(value) is bool or (type(value) is float and math.isfinite(value)):
        return value
    if type(value) is not int and getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, bool):
        return value
    if isinstance(value, Integral):
        return int(value) if abs(int(value)) < 1 << 63 else None
    if isinstance(value, Real) or type(value).__name__ == "Decimal":
        return float(value) if math.isfinite(value) else None
    return None


def add_usage(total: Usage, usage: Usage | None) -> None:
    for name, amount in (usage or {}).items():
        total[name] = total.get(name, 0) + amount


def as_usage(usage: Any) -> Usage:
    """Flatten usage, such as a provider's usage object, to amounts by name.

    Nested names are joined with a dot. Members that are not numbers are dropped, since an error
    here would lose an output that was paid for.
    """
    if hasattr(usage, "model_dump"):
        usage = usage.model_dump()
    flat: Usage = {}
    for name, amount in usage.items() if isinstance(usage, Mapping) else ():
        label = encodable(str(name))
        if isinstance(amount, Mapping):
            flat.update((f"{label}.{inner}", n) for inner, n in as_usage(amount).items())
        elif (number := as_number(amount)) is not None:
            flat[label] = number + 0  # True counts as 1.
    return flat


def is_cut_off(metadata: Any) -> bool:
    """Whether a reply's metadata says that the token limit ended it."""
    return isinstance(metadata, Mapping) and str(metadata.get("finish_reason")) == "length"


def _bounded(text: str) -> str:
    if len(text) > _LONGEST_TEXT:
        text = f"{text[: _LONGEST_TEXT // 2]}\n[cut]\n{text[-_LONGEST_TEXT // 2 :]}"
    return encodable(text)


def _reading_of(returned: Any) -> Reading:
    if isinstance(returned, ReadScore):
        answer = encodable(returned.answer)
        return Reading(answer, False, bool(returned.is_fallback), bool(returned.has_conflict))
    if isinstance(returned, NoAnswer):
        return Reading(no_answer=True)
    if isinstance(returned, ComparedScore):
        return Reading(order_decided=isinstance(returned, OrderDecided), against=returned.against)
    return Reading(bad_target=True) if isinstance(returned, BadTarget) else NO_READING


def as_verdict(returned: Any) -> Verdict:
    """Check and normalise what a scorer returned."""
    if type(returned) is dict and all(
        type(value) is bool and type(name) is str and name.isascii()
        for name, value in returned.items()
    ):
        return Verdict(dict(returned))
    explanations: dict[str, str] = {}
    usage: Usage = {}

    def score(name: str, value: Any) -> ScoreValue:
        if isinstance(value, Score):
            add_usage(usage, as_usage(value.usage))
            if value.explanation is not None:
                explanations[name] = _bounded(str(value.explanation))
            value = value.value
        number = as_number(value)
        if number is None and value is not None:
            raise BadInput(
                f"The score{f' {name!r}' if name else ''} is {value!r:.60}. A score must be a "
                'bool, a finite number, a Score, a dict of those, or None for "does not apply".'
            )
        return number

    if isinstance(returned, Mapping):
        names = [encodable(str(name)) for name in returned]
        value: Any = dict(zip(names, map(score, names, returned.values()), strict=True))
    else:
        value = score("", returned)
    return Verdict(value, explanations or None, usage or None, _reading_of(returned))


class DescribedError(Exception):
    """Carries an `Error` that was recorded elsewhere: in another process or another tool."""

    def __init__(self, error: Error) -> None:
        super().__init__(error)
        self.error = error


def describe(error: BaseException | str, secrets: Iterable[str] = ()) -> Error:
    """Convert an exception to its stored form, without secrets or the runner's own frames."""
    if type(error) is RuntimeError and isinstance(error.__cause__, StopIteration):
        error = error.__cause__  # A coroutine of ours turned it into a `RuntimeError`.
    if isinstance(error, str):
        parts = ["Error", error, ""]
    elif isinstance(error, DescribedError):
        parts = [error.error.type, error.error.message, error.error.traceback]
    else:
        try:
            message = str(error)
        except Exception:  # A broken __str__ must not hide the failure.
            message = "(no message)"
        frames = error.__traceback__
        while frames and _is_runner_module(frames.tb_frame.f_globals):
            frames = frames.tb_next
        lines = traceback.format_exception(type(error), error, frames)
        parts = [type(error).__name__, message, "".join(lines)]
    return Error(*(_bounded(scrub(part, secrets)) for part in parts))


def _is_runner_module(namespace: dict[str, Any]) -> bool:
    return str(namespace.get("__name__")).startswith(("evalckpt.runner.", "evalckpt.calls."))
