"""Reads other tools' files within size limits, and raises `BadInput` for what is malformed."""

import json
import math
from typing import Any, TypeVar

import msgspec

from evalckpt.errors import BadInput
from evalckpt.formats.encodings import decode_text
from evalckpt.fs import Storage
from evalckpt.records.schema import ScoreValue

T = TypeVar("T")

MOST_BYTES = 2 << 30  # of one log, unpacked
MOST_MEMBER_BYTES = 256 << 20  # of one file in an archive
_WORDS: dict[str, ScoreValue] = {
    **dict.fromkeys(("c", "true", "yes", "correct", "pass", "passed"), True),
    **dict.fromkeys(("i", "n", "false", "no", "incorrect", "fail", "failed"), False),
    **dict.fromkeys(("", "none", "null", "nan", "n/a", "na")),
    "p": 0.5,
}


def too_large(label: str, limit: int) -> BadInput:
    return BadInput(
        f"{label} unpacks to more than the limit of {limit >> 20:,} MiB. Nothing was imported. "
        "Split the log, or have its tool leave out images and events."
    )


def label_of(folder: Storage, name: str) -> str:
    return f"{folder.label.rstrip('/')}/{name}".removeprefix("./")


def read_bytes(folder: Storage, name: str) -> bytes:
    label, size = label_of(folder, name), folder.list().files.get(name)
    if size is None:
        raise BadInput(f"There is no file {label}. Check the path.")
    if size > MOST_BYTES:
        raise too_large(label, MOST_BYTES)
    return folder.read(name)


def loads(text: str) -> Any:
    """Parse JSON, or raise `ValueError`. Logs hold NaN, which only the standard library reads."""
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deep") from None


def not_json(label: str, error: BaseException | None) -> BadInput:
    return BadInput(f"{label} is not valid JSON ({error}). Get the file again.")


def parsed(data: bytes, label: str) -> Any:
    """Return the value of a JSON file."""
    text = decode_text(data, label, None)
    try:
        return loads(text)
    except ValueError as error:
        raise not_json(label, error) from None


def shaped(value: Any, kind: type[T], label: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise BadInput(f"{label} is not laid out as its tool does it: {error}.") from None


def as_score(value: Any) -> ScoreValue:
    """Convert a tool's score to a number, a bool or None. Raise `ValueError` for anything else."""
    if isinstance(value, str):
        word = value.strip().lower()
        value = _WORDS[word] if word in _WORDS else float(word)
    if value is None or type(value) is bool:
        return value
    if not isinstance(value, int | float) or abs(value) >= 1 << 63:
        raise ValueError(value)
    return None if math.isnan(value) else value
