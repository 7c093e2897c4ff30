"""Reads the requests that a task or a scorer sent for one result, in a form to compare."""

from typing import NamedTuple

from evalckpt.errors import Damaged
from evalckpt.records.request_differences import Parts, request_parts
from evalckpt.records.schema import NULL, ResultEntry
from evalckpt.store.examples import slot_of
from evalckpt.store.read.result import joined_pieces
from evalckpt.store.read.steps import Nested, of_result, of_score
from evalckpt.store.read.view import View


class Request(NamedTuple):
    parts: Parts
    reply: bytes  # the assistant's message, as it is stored
    is_whole: bool  # whether the record has the request's settings too


def _steps(view: View, entry: ResultEntry, scorer: str) -> Nested:
    rules = view.rules
    if not scorer:
        return of_result(rules, entry)
    score = view.score_entries(entry).get(scorer)
    if score is None or not score.position:
        return []
    return of_score(rules, entry, rules.read(score.position), score.position)


def requests_of(view: View, entry: ResultEntry, scorer: str = "") -> list[Request]:
    """Return the task's requests, or a scorer's, in order. There are none if one is damaged."""
    slot = slot_of(entry.key, entry.repeat)
    try:
        records = [record for record, _ in _steps(view, entry, scorer) if record.messages != NULL]
        messages = joined_pieces(view.rules, slot, records)
        settings = joined_pieces(view.rules, slot, records, "settings")
    except Damaged:
        return []
    if any(record.call not in messages for record in records):
        return []
    return [
        Request(
            request_parts(
                record.model, settings.get(record.call, [None])[0], messages[record.call]
            ),
            bytes(record.output),
            record.call in settings,
        )
        for record in records
    ]
