"""aiohttp. It has no public place to wrap, and no public way to make a response."""

import inspect
import sys
from collections.abc import Mapping
from contextlib import aclosing
from functools import cache
from types import SimpleNamespace
from typing import Any

from evalckpt.recording.clients.base import Client
from evalckpt.recording.exchange import Exchange
from evalckpt.recording.recorded_request import SavedReply

_NO_LIMIT = 1 << 40  # A reader holds the whole reply, so it never asks its connection to pause.


def _do_nothing(*_: Any, **__: Any) -> None:
    pass


@cache
def _reader_class(base: Any) -> Any:
    class Reader(base):  # type: ignore[misc]
        """A `StreamReader` that has no connection, and must be fed."""

        def __init__(self) -> None:
            protocol = SimpleNamespace(connected=True, _reading_paused=False)
            protocol.pause_reading = protocol.resume_reading = self.on_close = _do_nothing
            super().__init__(protocol, _NO_LIMIT, loop=sys.modules["asyncio"].get_running_loop())

        def set_exception(self, *error: Any) -> None:
            """A response calls this when it is closed or released."""
            super().set_exception(*error)
            self.on_close()

    return Reader


def _reader() -> Any:
    return _reader_class(sys.modules["aiohttp"].StreamReader)()


def _filled(reader: Any, data: bytes) -> Any:
    reader.feed_data(data)
    reader.feed_eof()
    return reader


class Aiohttp(Client):
    target = "ClientSession._request"
    is_async = True

    def __init__(self, module: str) -> None:
        super().__init__(module)
        self._feeders: set[Any] = set()  # The loop keeps only weak references to its tasks.

    def describe(
        self, session: Any, method: str, str_or_url: Any, **options: Any
    ) -> tuple[Any, str, str, Any]:
        body: Any = options.get("data")
        try:
            url = session._build_url(str_or_url)
            if options.get("json") is not None:
                body = session.json_serialize(options["json"])
        except (TypeError, ValueError):  # aiohttp will refuse the request in its own words.
            return None, "", "", None
        if hasattr(body, "getvalue"):  # aiobotocore sends a `BytesIO`.
            body = body.getvalue()
        return (session, url), method, str(url), body

    def replay(self, request: Any, saved: SavedReply) -> Any:
        (session, url), library = request, self.library
        multidict = sys.modules["multidict"]
        headers = multidict.CIMultiDictProxy(multidict.CIMultiDict(saved.headers))
        known = {
            "request_info": library.RequestInfo(url, "POST", headers, url),
            "traces": [],
            "loop": sys.modules["asyncio"].get_running_loop(),
            "session": session,
            "stream_writer": SimpleNamespace(output_size=0),
        }
        names = list(inspect.signature(library.ClientResponse).parameters)[2:]
        response = session._response_class("POST", url, **{name: known.get(name) for name in names})
        response.status, response.reason, response.version = 200, "OK", session.version
        response._headers, response.content = headers, _filled(_reader(), saved.body)
        response._raw_headers = tuple((n.encode(), v.encode()) for n, v in headers.items())
        return response

    def head(self, response: Any) -> tuple[int, Mapping[str, str]]:
        return response.status, response.headers

    def refusal(self, error: Any) -> tuple[int, Mapping[str, str]] | None:
        is_refusal = type(error) is self.library.ClientResponseError and error.headers is not None
        return (error.status, error.headers) if is_refusal and error.status >= 400 else None

    async def read(self, request: Any, response: Any) -> Any:
        reader = _reader()
        try:
            data = await response.content.read()
        except BaseException:
            response.close()
            raise
        response.content = _filled(reader, data)
        return data, response

    def stream(self, request: Any, response: Any, exchange: Exchange) -> Any:
        def on_close() -> None:
            exchange.close()
            feeder.cancel()  # The response no longer has `live`, so aiohttp would never end it.

        live, response.content = response.content, _reader()
        feeder = sys.modules["asyncio"].ensure_future(_feed(response.content, live, exchange))
        response.content.on_close = on_close
        self._feeders.add(feeder)
        feeder.add_done_callback(self._feeders.discard)
        return response


async def _feed(reader: Any, live: Any, exchange: Exchange) -> None:
    """Pass a live body on to the reader that the user's code has, as fast as it arrives."""
    try:
        watched: Any = exchange.awatch(live.iter_any())
        async with aclosing(watched):
            async for chunk in watched:
                reader.feed_data(chunk)
        reader.feed_eof()
    except BaseException as error:
        if reader.exception() is None:
            reader.on_close = _do_nothing
            reader.set_exception(error)
