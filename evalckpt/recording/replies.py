"""Reads a reply as it arrives, and says whether it finished."""

from evalckpt.recording.apis.base import Api, Ending, Json, Reply
from evalckpt.recording.http_errors import EndpointError, error_in, is_broken_ending
from evalckpt.recording.streams import DONE, json_objects, splitter_for

# What the functions of an `Api` raise if they are given something else than they expect.
MISREADINGS = (AttributeError, LookupError, RecursionError, StopIteration, TypeError, ValueError)


def broken_off() -> EndpointError:
    error = EndpointError("The reply was broken off.")
    error.reason = "its reply was broken off"
    return error


class ReplyReader:
    """The body of one successful response, whole or streamed.

    `answers` is how many answers the request has asked for, each of which ends by itself.
    """

    def __init__(self, api: Api, content_type: str, is_stream: bool, answers: int) -> None:
        self.content_type = content_type
        self.has_ended = False  # whether the stream has said that nothing more will come
        self._api = api
        self._splitter = splitter_for(content_type) if is_stream else None
        self._answers_left = answers
        self._has_answer = False
        self._chunks: list[bytes] = []
        self._events: list[Json] = []

    @property
    def body(self) -> bytes:
        return b"".join(self._chunks)

    @property
    def has_all_answers(self) -> bool:
        return self._answers_left <= 0

    def feed(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        for event in self._splitter.feed(chunk) if self._splitter else ():
            self._take(event)

    def _take(self, event: Json) -> None:
        if event is DONE:
            self.has_ended = True
            return
        self._events.append(event)
        try:
            ending = Ending.STREAM if error_in(event) else self._api.ending(event)
        except MISREADINGS:
            return
        self.has_ended |= ending is Ending.STREAM
        self._has_answer |= ending is Ending.ANSWER
        self._answers_left -= ending is Ending.ANSWER

    def finish(self) -> tuple[Reply | None, EndpointError | None]:
        """Return the reply if it can be read, and the error if it failed. It may have neither."""
        for event in self._splitter.finish() if self._splitter else ():
            self._take(event)
        is_whole = not self._events  # A server may answer a request for a stream all at once.
        for event in json_objects(self.body) if is_whole else ():
            self._take(event)
        reply = error = None
        try:
            error = next(filter(None, map(error_in, self._events)), None)
            reply = self._read(is_whole)
        except MISREADINGS:
            pass
        if reply and is_broken_ending(reply.finish_reason):
            error = error or broken_off()
        # Without any events of this API, it is some other stream, of which nothing is known.
        is_finished = self.has_ended or self._has_answer or (is_whole and len(self._events) < 2)
        if not is_finished and (reply or self._is_typed()):
            return None, error or broken_off()
        return reply, error

    def _read(self, is_whole: bool) -> Reply:
        if len(self._events) == 1:
            try:
                return self._api.read(self._events[0])
            except MISREADINGS:
                if is_whole:
                    raise
        return self._api.read(self._api.join(self._events))

    def _is_typed(self) -> bool:
        """Whether a stream began like one of the APIs that can be read only from their end."""
        first = self._events[0]
        return "done" in first or str(first.get("type")).startswith("response.")
