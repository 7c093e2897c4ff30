"""httpx, and its fork httpx2.

The wrapped method lies below `send`, so that a client's event hooks, redirects and authentication
run for a replayed reply as for any other.
"""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from datetime import timedelta
from functools import cache
from time import perf_counter
from typing import Any

from evalckpt.recording.clients.base import Client
from evalckpt.recording.exchange import Exchange
from evalckpt.recording.recorded_request import SavedReply

_CODING_HEADERS = ("content-encoding", "content-length")


@cache
def _stream_class(library: Any) -> Any:
    class Stream(library.SyncByteStream, library.AsyncByteStream):  # type: ignore[misc]
        """A response's decoded body. `live` is the response that it comes from, unless replayed."""

        def __init__(self, chunks: Any, live: Any, on_close: Callable[[], None]) -> None:
            self._chunks, self._live, self._on_close = chunks, live, on_close

        def __iter__(self) -> Iterator[bytes]:
            yield from self._chunks

        async def __aiter__(self) -> AsyncIterator[bytes]:
            if self._live is None:
                yield self._chunks[0]
            else:
                async for chunk in self._chunks:
                    yield chunk

        def close(self) -> None:
            self._on_close()
            if self._live is not None:
                self._live.close()

        async def aclose(self) -> None:
            self._on_close()
            if self._live is not None:
                await self._live.aclose()

    return Stream


class Httpx(Client):
    target = "Client._send_single_request"

    def describe(self, client: Any, request: Any) -> tuple[Any, str, str, Any]:
        try:
            body = request.content
        except self.library.RequestNotRead:  # It is streamed, and can be read only once.
            body = None
        return request, request.method, str(request.url), body

    def replay(self, request: Any, saved: SavedReply) -> Any:
        stream = _stream_class(self.library)([saved.body], None, lambda: None)
        response = self.library.Response(200, headers=saved.headers, stream=stream, request=request)
        response.elapsed = timedelta()
        return response

    def head(self, response: Any) -> tuple[int, Mapping[str, str]]:
        return response.status_code, response.headers

    def read(self, request: Any, response: Any) -> Any:
        try:
            return response.read(), response
        finally:
            response.close()

    def _chunks(self, response: Any, exchange: Exchange) -> Any:
        return exchange.watch(response.iter_bytes())

    def stream(self, request: Any, live: Any, exchange: Exchange) -> Any:
        def on_close() -> None:
            exchange.close()
            response.elapsed = timedelta(seconds=perf_counter() - began)

        began, headers = perf_counter(), live.headers.copy()
        for name in _CODING_HEADERS if "content-encoding" in headers else ():
            headers.pop(name, None)
        response = self.library.Response(
            live.status_code,
            headers=headers,
            stream=_stream_class(self.library)(self._chunks(live, exchange), live, on_close),
            request=request,
            extensions=live.extensions,
            default_encoding=live.default_encoding,
        )
        return response


class AsyncHttpx(Httpx):
    target = "AsyncClient._send_single_request"
    is_async = True

    async def read(self, request: Any, response: Any) -> Any:
        try:
            return await response.aread(), response
        finally:
            await response.aclose()

    def _chunks(self, response: Any, exchange: Exchange) -> Any:
        return exchange.awatch(response.aiter_bytes())
