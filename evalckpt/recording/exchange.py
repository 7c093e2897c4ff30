"""`Exchange`: one recorded request, from before it is sent until its reply is saved.

It does no input or output, so every client uses it alike, plain or async.
"""

import re
import threading
import time
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from evalckpt.calls.admission import admit, may_block, while_throttled
from evalckpt.calls.attempt_steps import AttemptSteps
from evalckpt.calls.errors import AttemptEnded
from evalckpt.calls.owners import steps_for_request
from evalckpt.calls.saved_call import begin_call
from evalckpt.calls.saving import save
from evalckpt.errors import StorageError
from evalckpt.recording.apis.base import Reply
from evalckpt.recording.http_errors import EndpointError, error_from_reply
from evalckpt.recording.prices import with_cost
from evalckpt.recording.recorded_request import RecordedRequest, SavedReply, saved_reply
from evalckpt.recording.replies import ReplyReader
from evalckpt.recording.streams import is_stream_type
from evalckpt.recording.throttle import ThrottledRequest
from evalckpt.text import brief

# How a provider says that it no longer has the earlier turn which a request refers to by its id.
_FORGOTTEN = re.compile(
    r"previous_response_not_found|(response|item|conversation) with id .{1,200} not found",
    re.IGNORECASE,
)


class Exchange:
    """If `saved` is not None, the client replays that. Otherwise it goes through these stages:

    1. It sleeps for each of the `pauses`, and sends the request.
    2. It calls `receive_head`, which says whether the reply is a stream.
    3. It passes a stream through `watch` or `awatch`, and any other body to `receive_body`.

    It calls `fail` with any error on the way, and `close` if the user closes a stream.
    """

    def __init__(self, steps: AttemptSteps, request: RecordedRequest) -> None:
        self._request = request
        self._throttled: ThrottledRequest | None = None
        try:
            self._begin(steps)
        except AttemptEnded:
            self._begin(steps_for_request(steps.context))
        self._reader: ReplyReader | None = None
        self._status = 0
        self._headers: Mapping[str, str] = {}
        self._ending = threading.Lock()  # Whoever takes it ends the exchange. It is never released.

    def _begin(self, steps: AttemptSteps) -> None:
        self._steps, request = steps, self._request
        request.describe(steps)
        self._call, step = begin_call(steps, request)
        self.saved = step and saved_reply(step)
        if step:
            request.share_messages(self._call)

    def pauses(self, is_async: bool) -> Iterator[float]:
        try:
            yield from self._pauses(is_async)
        except AttemptEnded:  # The request may be for another example, so it is sent all the same.
            if self._throttled:
                self._throttled.leave()
            self._leave_unsaved(None)
            self._begin(steps_for_request(self._steps.context))
            yield from self._pauses(is_async)

    def _pauses(self, is_async: bool) -> Iterator[float]:
        steps, call, request = self._steps, self._call, self._request
        call.is_in_flight = True
        if is_async:
            import asyncio

            call.loop = asyncio.get_running_loop()
        yield from admit(steps, call, request, is_async)
        self._throttled = ThrottledRequest(request.address, request.model, may_block(is_async))
        yield from while_throttled(steps, call, self._throttled.waits())
        self._throttled.note_sent()
        call.began = time.perf_counter()

    def receive_head(self, status: int, headers: Mapping[str, str]) -> bool:
        """Take the status and the headers, and return whether the body is a stream."""
        self._status, self._headers = status, headers
        if not 200 <= status < 300:
            return False
        if self._throttled:
            self._throttled.note_success()
        request, content_type = self._request, headers.get("content-type", "")
        is_stream = request.asks_for_stream or is_stream_type(content_type)
        self._reader = ReplyReader(request.api, content_type, is_stream, request.answers)
        self._call.unread_since = time.perf_counter() if is_stream else None
        return is_stream

    def receive_body(self, body: bytes) -> None:
        if self._reader:
            self._reader.feed(body)
            self._finish(self._reader)
        elif self._take_ending():
            self._refused(body.decode(errors="replace"))

    # Streams. The chunks from the end of the answer on are held until the reply is saved, since
    # the user's code may stop reading there.

    def watch(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        held: list[bytes] = []
        try:
            self._call.unread_since = None
            for chunk in chunks:
                yield from self._passed_on(chunk, held)
                self._call.unread_since = None
        except BaseException as error:
            self.fail(error)
            if isinstance(error, Exception):
                yield from held
            raise
        self.receive_body(b"")
        yield from held

    async def awatch(self, chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
        held: list[bytes] = []
        try:
            self._call.unread_since = None
            async for chunk in chunks:
                for ready in self._passed_on(chunk, held):
                    yield ready
                self._call.unread_since = None
        except BaseException as error:
            self.fail(error)
            for ready in held if isinstance(error, Exception) else ():
                yield ready
            raise
        self.receive_body(b"")
        for ready in held:
            yield ready

    def _passed_on(self, chunk: bytes, held: list[bytes]) -> list[bytes]:
        """Take a chunk, and return the chunks that the user's code may now have."""
        reader = self._reader
        held.append(chunk)
        if reader and not self._ending.locked():
            reader.feed(chunk)
            if reader.has_ended:
                self._finish(reader)
            elif reader.has_all_answers:
                return []
        ready, held[:] = held[:], []
        self._call.unread_since = time.perf_counter()
        return ready

    # Endings

    def _take_ending(self) -> bool:
        if not self._ending.acquire(blocking=False):
            return False
        if self._throttled:
            self._throttled.leave()
        return True

    def fail(self, error: BaseException) -> None:
        """End the exchange for an error from the client, or for a cancellation."""
        if self._reader and self._reader.has_all_answers:
            return self._finish(self._reader)
        if not self._take_ending():
            return
        if self._reader or _is_timeout(error):
            self._give_up()
        if isinstance(error, Exception) and not isinstance(error, EndpointError):
            failure = EndpointError(type(error).__name__)
            failure.reason, error = type(error).__name__, failure
        self._leave_unsaved(error)

    def close(self) -> None:
        """End the exchange because the user's code wants no more of the stream."""
        if self._take_ending():
            self._give_up()
            self._leave_unsaved(None)

    def _give_up(self) -> None:
        """Count a request that is probably billed, but whose usage will never be known."""
        if not self._steps.count_at_estimate(self._call) and self._reader:
            self._steps.scope.log.spend(self._request.model, {})

    def _leave_unsaved(self, error: BaseException | None) -> None:
        if error is None:
            self._steps.leave_unsaved(self._call)
        else:
            self._steps.note_error(self._call, error)
        self._call.is_in_flight = False

    def _refused(self, text: str) -> None:
        if self._status < 400:  # The client follows a redirect with a request of its own.
            return self._leave_unsaved(None)
        error = error_from_reply(self._status, text, self._headers, "the key")
        if self._throttled:
            self._throttled.note_error(error)
        self._leave_unsaved(error)
        if self._status in (400, 404) and _FORGOTTEN.search(text):
            self._steps.start_again(self._call)

    def _finish(self, reader: ReplyReader) -> None:
        if not self._take_ending():
            return
        reply, error = reader.finish()
        if reply:
            self._charge(reply)
        elif not (error and error.status):
            self._give_up()
        if reply and not error:
            return self._save(reply, SavedReply(reader.content_type, reader.body))
        self._leave_unsaved(error)
        if not error:
            self._note("A reply from {} could not be understood, so it is not saved or priced.")

    def _charge(self, reply: Reply) -> None:
        request = self._request
        prices = self._steps.scope.options.prices
        names: list[Any] = [reply.model, request.model]
        usage = with_cost(reply.usage, None, prices, names, request.address, reply.service_tier)
        request.charge(self._call, usage)
        if not usage:
            advice = ' Ask for it with stream_options={"include_usage": True}.'
            is_optional = request.asks_for_stream and "completions" in request.api.name
            self._note(
                "A reply from {} gave no usage, so its cost is unknown.", advice * is_optional
            )

    def _note(self, template: str, advice: str = "") -> None:
        self._steps.scope.log.note(
            template.format(brief(self._request.model) or "a model") + advice
        )

    def _save(self, reply: Reply, exact: SavedReply) -> None:
        steps, call = self._steps, self._call
        try:
            # After its attempt has ended, the reply is still passed on to whoever waits for it.
            with suppress(AttemptEnded):
                save(steps, call, self._request, (reply, exact), was_awaited=False)
                self._request.share_messages(call)
        except StorageError:
            if not steps.cache.is_closed:
                raise
        finally:
            call.is_in_flight = False


def _is_timeout(error: BaseException) -> bool:
    """Whether the client has stopped waiting for the reply. Each library has its own class."""
    name = type(error).__name__
    return "Timeout" in name and not name.startswith(("Connect", "Pool"))
