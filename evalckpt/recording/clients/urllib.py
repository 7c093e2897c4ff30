"""The standard library's urllib."""

import io
import sys
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from evalckpt.recording.clients.base import Client
from evalckpt.recording.clients.bodies import Body
from evalckpt.recording.exchange import Exchange
from evalckpt.recording.recorded_request import SavedReply


def _response(request: Any, body: Body, headers: Mapping[str, str], live: Any = None) -> Any:
    """Return a real `HTTPResponse` that reads `body`. It takes over the head of a `live` one."""
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    file = io.BytesIO(f"HTTP/1.1 200 OK\r\n{head}\r\n".encode("latin-1", "replace"))
    response = sys.modules["http.client"].HTTPResponse(SimpleNamespace(makefile=lambda _: file))
    response.begin()
    response.fp, response.url, response.msg = _Reader(body), request.full_url, "OK"
    for name in ("headers", "status", "code", "reason", "msg", "version") if live else ():
        setattr(response, name, getattr(live, name))
    return response


class _Reader(io.BufferedReader):
    def __del__(self) -> None:
        """As for `Body`, the garbage collector must not close it."""

    def readline(self, size: int | None = -1, /) -> bytes:
        """Like `http.client`'s `readline`, treat a chunked body that is cut short as ended."""
        try:
            return super().readline(size)
        except sys.modules["http.client"].IncompleteRead:
            return b""


class Urllib(Client):
    target = "AbstractHTTPHandler.do_open"

    def describe(
        self, handler: Any, http_class: Any, req: Any, **_: Any
    ) -> tuple[Any, str, str, Any]:
        return req, req.get_method(), req.full_url, req.data

    def replay(self, request: Any, saved: SavedReply) -> Any:
        return _response(request, Body.of_bytes(saved.body), saved.headers)

    def head(self, response: Any) -> tuple[int, Mapping[str, str]]:
        return response.status, {name.lower(): value for name, value in response.headers.items()}

    def read(self, request: Any, response: Any) -> Any:
        with response:
            data = response.read()
        headers = {"content-length": str(len(data))}
        return data, _response(request, Body.of_bytes(data), headers, response)

    def stream(self, request: Any, response: Any, exchange: Exchange) -> Any:
        chunks = exchange.watch(iter(response.read1, b""))
        return _response(request, Body(lambda _: chunks, response, exchange), {}, response)
