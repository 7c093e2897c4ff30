"""Takes apart what a judge's calls return, and makes an error of a reply with no verdict."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from evalckpt.calls.call import Call
from evalckpt.calls.errors import UnusableReply
from evalckpt.calls.providers import Answer
from evalckpt.models.endpoint import text_of
from evalckpt.scorers.judge.verdicts import Unreadable, VerdictReader
from evalckpt.store.values import Output, is_cut_off
from evalckpt.text import brief


class Reply(NamedTuple):
    text: str
    problem: str  # why no verdict may be read from the text; completes "The judge's reply ..."
    calls: list[Call]  # the steps that gave it


def as_reply(returned: Any, was_cut_off: bool, calls: list[Call]) -> Reply:
    """Take apart what a `Chat` or a user's function has returned."""
    details: Mapping[str, Any] = {}
    if isinstance(returned, Answer):
        returned, details = returned.value, returned.details
    elif isinstance(returned, Output):
        returned, details = returned.value, returned.metadata or {}
    is_refusal = details.get("finish_reason") == "content_filter"
    if isinstance(returned, Mapping) and "role" in returned:
        returned, is_refusal = text_of(returned) or "", is_refusal or bool(returned.get("refusal"))
    if not isinstance(returned, str):
        return Reply(repr(returned), "is not a text", calls)
    if was_cut_off or is_cut_off(details):
        return Reply(returned, "was cut off by the token limit", calls)
    return Reply(returned, "is a refusal" if is_refusal else "", calls)


def read_verdicts(reader: VerdictReader, replies: list[Reply]) -> list[Any]:
    """Read each reply. If any cannot be read, raise an error that discards only those."""
    verdicts, unreadable = [], []
    for reply in replies:
        try:
            if reply.problem:
                raise Unreadable(reply.problem)
            verdicts.append(reader.read(reply.text))
        except Unreadable as why:
            unreadable.append((reply, why))
    if unreadable:
        first, error = unreadable[0]
        end = first.text if len(first.text) < 300 else f"...{first.text[-300:]}"
        raise UnusableReply(
            f"The judge's reply {error.problem}: {brief(end, 310)!r}. {error.advice}".rstrip(),
            [call for reply, _ in unreadable for call in reply.calls],
        )
    return verdicts
