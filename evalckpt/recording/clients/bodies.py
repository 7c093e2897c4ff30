"""A response's body as a file, for the libraries that read one as urllib3 or `http.client` do."""

import io
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from evalckpt.recording.clients.base import Client, drop_coding
from evalckpt.recording.exchange import Exchange
from evalckpt.recording.recorded_request import SavedReply

_CHUNK_SIZE = 1 << 16


class Body(io.RawIOBase):
    """Gives the chunks of `source`, which is called with a size when the reading begins.

    Any other attribute is taken from `original`, the library's own object for the body.
    """

    def __init__(
        self,
        source: Callable[[int | None], Iterable[bytes]],
        original: Any = None,
        exchange: Exchange | None = None,
    ) -> None:
        self._source, self._original, self._exchange = source, original, exchange
        self._chunks: Iterator[bytes] | None = None
        self._rest = io.BytesIO()  # what is left of the last chunk

    @classmethod
    def of_bytes(cls, data: bytes, original: Any = None) -> "Body":
        return cls(lambda size: [data], original)

    def _next(self, size: int | None) -> bytes:
        """Return what has arrived, up to `size` bytes, or nothing at the end."""
        self._chunks = self._chunks or filter(None, self._source(size))
        if not (data := self._rest.read(size)):
            self._rest = io.BytesIO(next(self._chunks, b""))
            data = self._rest.read(size)
        return data

    def stream(self, amt: int | None = _CHUNK_SIZE, decode_content: Any = None) -> Iterator[bytes]:
        return iter(lambda: self._next(amt), b"")

    def read(self, amt: int | None = None, decode_content: Any = None, **_: Any) -> bytes:
        if amt is None or amt < 0:
            return b"".join(self.stream())
        return self._next(amt) if amt else b""

    def read1(self, amt: int | None = None, decode_content: Any = None) -> bytes:
        return self._next(amt if amt and amt > 0 else None) if amt != 0 else b""

    read_chunked = stream

    def readinto(self, buffer: Any) -> int:
        data = self._next(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readable(self) -> bool:
        return True

    def close(self) -> None:
        if self._exchange:
            self._exchange.close()
            with suppress(AttributeError):
                self._original.close()
        super().close()

    def __del__(self) -> None:
        """Do not close: that takes locks, which the collecting thread may be holding already."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


class Urllib3Client(Client):
    """The base for libraries whose response has the body in `raw`, as a response of urllib3."""

    def _raw(self, saved: SavedReply) -> Any:
        return sys.modules["urllib3"].HTTPResponse(
            io.BytesIO(saved.body),
            saved.headers,
            200,
            version=11,
            reason="OK",
            preload_content=False,
        )

    def head(self, response: Any) -> tuple[int, Mapping[str, str]]:
        return response.status_code, response.headers

    def read(self, request: Any, response: Any) -> Any:
        data = response.content
        response.raw = Body.of_bytes(data, response.raw)
        drop_coding(response.headers)
        return data, response

    def stream(self, request: Any, response: Any, exchange: Exchange) -> Any:
        """Read the body in the sizes that the user's code asks for, so as to add no delay."""
        raw = response.raw
        chunks = partial(raw.stream, decode_content=True)
        response.raw = Body(lambda size: exchange.watch(chunks(size)), raw, exchange)
        drop_coding(response.headers)
        return response
