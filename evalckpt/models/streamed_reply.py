"""Collects the chunks of a `Chat`'s stream into the reply that would have come all at once."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from evalckpt.calls.errors import TIME_LIMIT
from evalckpt.recording.apis.base import Json
from evalckpt.recording.apis.openai import CHAT
from evalckpt.recording.http_errors import error_in
from evalckpt.recording.replies import PARSE_ERRORS
from evalckpt.recording.streams import DONE, is_stream_type, json_objects, splitter_for

_BROKEN_OFF = "interrupted"  # stands for the finish reason of a stream that never gave one


class StreamedReply:
    def __init__(self, content_type: str) -> None:
        self._may_be_whole = not is_stream_type(content_type)  # A server may ignore `stream`.
        self._splitter = splitter_for(content_type)
        self._chunks: list[bytes] = []
        self._events: list[Json] = []
        self._is_done = False
        self._has_gap = False  # whether a broken event came before a valid one

    @contextmanager
    def receiving(self) -> Iterator[None]:
        """Swallow a failure of the connection. The events tell whether the answer was whole."""
        try:
            yield
        except Exception as error:
            # The SDK does not wrap these errors, and its versions use different HTTP libraries.
            if not type(error).__module__.startswith(("httpx", "httpcore", "ssl")):
                raise

    def add(self, chunk: bytes) -> bool:
        """Take a chunk, and return whether to wait for more."""
        self._chunks.append(chunk)
        self._take(self._splitter.feed(chunk))
        limit = TIME_LIMIT.get()
        return not self._is_done and (limit is None or limit.left > 0)

    def _take(self, events: Iterator[Json]) -> None:
        for event in events:
            if event is DONE:
                self._is_done = True
            else:
                self._has_gap = self._splitter.has_damage
                self._events.append(event)

    def text(self) -> str:
        """Return the reply as JSON or, if it cannot be put together, the body as it came."""
        body = b"".join(self._chunks)
        if not (self._may_be_whole and json_objects(body)):
            self._take(self._splitter.finish())
            with suppress(*PARSE_ERRORS):
                return json.dumps(self._joined())
        return body.decode("utf-8", "replace")

    def _joined(self) -> Json:
        reply, last = CHAT.join(self._events), self._events[-1]
        if failed := next(filter(error_in, self._events), None):
            return failed | {name: reply.get(name) for name in ("model", "usage")}
        # A gateway may send `[DONE]` after a broken stream, but only the model sends the usage.
        has_ended = self._is_done and last.get("usage") and not last.get("choices")
        for choice in reply["choices"]:
            if self._has_gap or not (choice["finish_reason"] or has_ended):
                choice["finish_reason"] = _BROKEN_OFF
        return reply
