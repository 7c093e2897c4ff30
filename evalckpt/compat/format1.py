"""Reading what writers of format 1 stored differently: large values, cut-off replies and steps."""

import zlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from evalckpt.fs import Storage
from evalckpt.records.encoding import MAX_BYTES
from evalckpt.records.schema import (
    IDENTITY_DIGITS,
    Attempt,
    Header,
    OutputRecord,
    ResultEntry,
    StepEntry,
)

Writer = TypeVar("Writer")

_GZIP = 31  # zlib's window setting for data with a gzip header


def read_blob(storage: Storage, file: str) -> bytes | None:
    """Return a large value from the gzip file that format 1 has for each, or `None` if damaged.

    Raises `FileNotFoundError` if there is no such file.
    """
    stream = zlib.decompressobj(_GZIP)
    try:
        data = stream.decompress(storage.read(file), MAX_BYTES + 1)
    except zlib.error:
        return None
    return data if stream.eof else None


def chat_writers(headers: Iterable[tuple[Writer, Header]]) -> set[Writer]:
    """Return the writers of format 1 whose task was a `Chat`, but not merges of their work."""
    return {
        writer
        for writer, header in headers
        if header.format == 1 and "settings" in (header.task or ()) and not header.has_earlier_work
    }


def is_cut_off(output: OutputRecord) -> bool:
    """Return whether the token limit ended a `Chat`'s reply, which only its metadata records."""
    return b'"finish_reason":"length"' in bytes(output.metadata)


def steps_of_result(
    result: ResultEntry,
    steps: list[StepEntry],
    endings: Iterable[tuple[ResultEntry | Attempt, int]],
    order: Callable[[int], Any],
) -> list[StepEntry]:
    """Pick a result's steps, which format 1 does not list, from the steps saved before the result.

    They are the steps since the task last started afresh. `endings` has the slot's results and
    attempts with their positions, and `order` is the sort key for positions.
    """
    starts = [
        order(position)
        for ending, position in endings
        if ending.identity[:IDENTITY_DIGITS] == result.identity[:IDENTITY_DIGITS]
        and not getattr(ending, "keep_steps", False)
        and not getattr(ending, "scorer", "")
        and order(position) < order(result.position)
    ]
    return [
        step
        for step in steps
        if step.generation >= result.generation
        and all(order(step.position) > start for start in starts)
    ]
