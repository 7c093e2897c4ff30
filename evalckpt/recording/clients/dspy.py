"""DSPy's own transports, which are written on plain sockets."""

from collections.abc import AsyncIterator, Mapping
from typing import Any

from evalckpt.recording.clients.base import Client
from evalckpt.recording.exchange import Exchange
from evalckpt.recording.recorded_request import SavedReply


class Dspy(Client):
    target = "StdlibTransport.stream"
    _response_class = "TransportResponse"

    def describe(self, transport: Any, request: Any) -> tuple[Any, str, str, Any]:
        return request, request.method, request.url, request.body

    def _response(self, chunks: Any, release: Any, live: Any = None, **head: Any) -> Any:
        names = ("status", "reason", "headers", "http_version")
        head = head or {name: getattr(live, name) for name in names}
        return getattr(self.library, self._response_class)(chunks=chunks, release=release, **head)

    def _whole(self, data: bytes, live: Any = None, **head: Any) -> Any:
        return self._response(iter([data]), lambda _: None, live, **head)

    def replay(self, request: Any, saved: SavedReply) -> Any:
        headers = list(saved.headers.items())
        return self._whole(
            saved.body, status=200, reason="OK", headers=headers, http_version="HTTP/1.1"
        )

    def head(self, response: Any) -> tuple[int, Mapping[str, str]]:
        return response.status, {name.lower(): value for name, value in response.headers}

    def read(self, request: Any, response: Any) -> Any:
        data = response.read()
        return data, self._whole(data, response)

    def stream(self, request: Any, response: Any, exchange: Exchange) -> Any:
        def release(_: bool) -> None:
            exchange.close()
            response.close()

        return self._response(exchange.watch(response), release, response)


class AsyncDspy(Dspy):
    target = "StdlibAsyncTransport._do_stream"
    is_async = True
    _response_class = "AsyncTransportResponse"

    def _whole(self, data: bytes, live: Any = None, **head: Any) -> Any:
        async def chunks() -> AsyncIterator[bytes]:
            yield data

        async def release(_: bool) -> None:
            pass

        return self._response(chunks(), release, live, **head)

    async def read(self, request: Any, response: Any) -> Any:
        data = await response.read()
        return data, self._whole(data, response)

    def stream(self, request: Any, response: Any, exchange: Exchange) -> Any:
        async def release(_: bool) -> None:
            exchange.close()
            await response.aclose()

        return self._response(exchange.awatch(response), release, response)
