"""httpx, and its fork httpx2.

The wrapped method lies below `send`, so that a client's event hooks, redirects and authentication
run for a replayed reply as for any other.
"""

from collections.abc import AsyncIterator, Iterator, Mapping
from datetime import timedelta
from functools import cache
from time import perf_counter
from typing import Any

from evalckpt.recording.clients.base import Client, drop_coding
from evalckpt.recording.exchange import Exchange
from evalckpt.recording.recorded_request import SavedReply


@cache
def _stream_class(library: Any) -> Any:
    class Stream(library.SyncByteStream, library.AsyncByteStream):  # type: ignore[misc]
        """A list of one chunk, or the decoded chunks of a `live` response that is still open."""

        def __init__(self, chunks: Any, live: Any = None, on_close: Any = None) -> None:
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
            if self._live is not None:
                self._on_close()
                self._live.close()

        async def aclose(self) -> None:
            if self._live is not None:
                self._on_close()
                await self._live.aclose()

    return Stream


class Httpx(Client):
    target = "Client._send_single_request"

    def describe(self, client: Any, request: Any) -> tuple[Any, str, str, Any]:
        try:
            body = request.content
        except self.library.RequestNotRead:  # It is streamed, and can be read only once.
            body = None
        return (client, request), request.method, str(request.url), body

    def replay(self, request: Any, saved: SavedReply) -> Any:
        client, sent = request
        response = self.library.Response(
            200,
            headers=saved.headers,
            stream=_stream_class(self.library)([saved.body]),
            request=sent,
            default_encoding=getattr(client, "_default_encoding", "utf-8"),
        )
        response.elapsed = timedelta()
        return response

    def head(self, response: Any) -> tuple[int, Mapping[str, str]]:
        return response.status_code, response.headers

    def _rewind(self, response: Any, chunks: list[bytes]) -> tuple[bytes, Any]:
        """Give a response back the chunks that were read from it, and return its decoded body."""
        response.elapsed, body = response.elapsed, b"".join(chunks)  # The old stream had the time.
        response.stream = _stream_class(self.library)([body])
        if coding := response.headers.get("content-encoding"):
            headers = {"content-encoding": coding}
            body = self.library.Response(200, headers=headers, content=body).content
        return body, response

    def read(self, request: Any, response: Any) -> Any:
        if response.is_closed:  # A mock transport's response comes with its content.
            return response.content, response
        try:
            chunks = list(response.stream)
        except self.library.RequestError as error:
            error.request = response.request
            raise
        finally:
            response.stream.close()
        return self._rewind(response, chunks)

    def _chunks(self, response: Any, exchange: Exchange) -> Any:
        return exchange.watch(response.iter_bytes())

    def stream(self, request: Any, live: Any, exchange: Exchange) -> Any:
        def on_close() -> None:
            exchange.close()
            response.elapsed = timedelta(seconds=perf_counter() - began)

        began = perf_counter()
        response = self.library.Response(
            live.status_code,
            headers=live.headers,
            stream=_stream_class(self.library)(self._chunks(live, exchange), live, on_close),
            request=live.request,
            extensions=live.extensions,
            default_encoding=live.default_encoding,
        )
        drop_coding(response.headers)
        return response


class AsyncHttpx(Httpx):
    target = "AsyncClient._send_single_request"
    is_async = True

    async def read(self, request: Any, response: Any) -> Any:
        if response.is_closed:
            return response.content, response
        try:
            chunks = [chunk async for chunk in response.stream]
        except self.library.RequestError as error:
            error.request = response.request
            raise
        finally:
            await response.stream.aclose()
        return self._rewind(response, chunks)

    def _chunks(self, response: Any, exchange: Exchange) -> Any:
        return exchange.awatch(response.aiter_bytes())
