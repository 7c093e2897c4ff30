"""Reads a reply as it arrives, and says whether it finished."""

import json
from contextlib import suppress
from typing import Any

from evalckpt.recording.apis.base import Api, Json, Reply
from evalckpt.recording.http_errors import EndpointError, error_in, is_broken_ending
from evalckpt.recording.streams import DONE, json_objects, splitter_for

# What the functions of an `Api` raise if they are given data of another shape.
PARSE_ERRORS = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    StopIteration,
    TypeError,
    ValueError,
)


def broken_off() -> EndpointError:
    error = EndpointError("The reply was broken off.")
    error.reason = "its reply was broken off"
    return error


def _is_json(data: bytes) -> bool:
    with suppress(*PARSE_ERRORS):
        json.loads(data)
        return True
    return False


class ReplyReader:
    """The body of one successful response, whole or streamed.

    `answers` is how many answers the request has asked for, each of which ends by itself.
    """

    def __init__(self, api: Api, content_type: str, is_stream: bool, answers: int) -> None:
        self.content_type = content_type
        self.has_ended = False  # whether the stream has said that nothing more will come
        self._api = api
        self._splitter = splitter_for(content_type) if is_stream else None
        self._asked_for = answers
        self._begun: set[Any] = set()  # the indices of the answers that have begun
        self._whole: set[Any] = set()
        self._chunks: list[bytes] = []
        self._events: list[Json] = []

    @property
    def body(self) -> bytes:
        return b"".join(self._chunks)

    @property
    def has_all_answers(self) -> bool:
        return len(self._whole) >= self._asked_for

    def feed(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        for event in self._splitter.feed(chunk) if self._splitter else ():
            self._take(event)

    def _take(self, event: Json) -> None:
        if event is DONE:
            self.has_ended = True
            return
        self._events.append(event)
        with suppress(*PARSE_ERRORS):
            self.has_ended |= bool(error_in(event) or self._api.is_last(event))
            for index, is_whole in self._api.answers(event).items():
                self._begun.add(index)
                if is_whole:
                    self._whole.add(index)

    def finish(self) -> tuple[Reply | None, EndpointError | None]:
        """Return the reply if it can be read, and the error if it failed. It may have neither."""
        if self._splitter is None and len(objects := json_objects(self.body)) == 1:
            self._events, self.has_ended = objects, True
        for event in self._splitter.finish() if self._splitter else ():
            self._take(event)
        # A server may answer a request for a stream all at once.
        is_json = self.content_type.lower().startswith("application/json")
        is_whole = not self._events or (is_json and len(self._events) == 1)
        for event in () if self._events else json_objects(self.body):
            self._take(event)
        if not self._events:
            # Gemini's stream may be an array, of which nothing can be read unless it is whole.
            body = self.body.strip()
            is_cut = not body or (is_json and body[:1] == b"[" and not _is_json(body))
            return None, broken_off() if is_cut and self._splitter else None
        reply = error = None
        with suppress(*PARSE_ERRORS):
            error = next(filter(None, map(error_in, self._events)), None)
            reply = self._read(is_whole)
        if reply and is_broken_ending(reply.finish_reason):
            error = error or broken_off()
        # Some servers give fewer answers than were asked for.
        has_answers = bool(self._whole) and self._whole == self._begun
        is_finished = self.has_ended or has_answers or (is_whole and len(self._events) == 1)
        # A stream with no event of this API has an unknown format, so it is not called broken.
        if not is_finished and (reply or self._expects_final_event()):
            return None, error or broken_off()
        return reply, error

    def _read(self, is_whole: bool) -> Reply:
        if len(self._events) == 1:
            try:
                return self._api.read(self._events[0])
            except PARSE_ERRORS:
                if is_whole:
                    raise
        return self._api.read(self._api.join(self._events))

    def _expects_final_event(self) -> bool:
        """Whether a stream began like Ollama's or the Responses API's, which need a last event."""
        first = self._events[0]
        return "done" in first or str(first.get("type")).startswith("response.")
