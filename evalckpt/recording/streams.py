"""Splits a streamed reply into its events, however the network has cut it into chunks."""

import base64
import json
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

DONE: dict[str, Any] = {}  # stands for the event `[DONE]`, and is recognised by identity
_AMAZON_TYPE = "application/vnd.amazon.eventstream"
_STREAM_TYPES = ("text/event-stream", "application/x-ndjson", _AMAZON_TYPE)


def json_objects(data: bytes) -> list[dict[str, Any]]:
    """Return the object that the data holds, or the objects in its array. Ignore anything else."""
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        return []
    return [one for one in (value if type(value) is list else [value]) if type(one) is dict]


def _events_in(data: bytes) -> list[dict[str, Any]]:
    return [DONE] if data == b"[DONE]" else json_objects(data)


class Splitter(ABC):
    has_damage = False  # whether an event was skipped because its JSON is broken

    @abstractmethod
    def feed(self, chunk: bytes) -> Iterator[dict[str, Any]]:
        """Yield the events that this chunk completes."""

    def finish(self) -> Iterator[dict[str, Any]]:
        """Yield the event that the end of the body completes, if there is one."""
        return iter(())


class _Lines(Splitter):
    """Server-sent events, or one JSON object on each line."""

    def __init__(self) -> None:
        self._line: list[bytes] = []  # the pieces of the line that has not ended yet
        self._data: list[bytes] = []  # the data lines of the event that has not ended yet
        self._has_begun = self._is_array = False

    def feed(self, chunk: bytes) -> Iterator[dict[str, Any]]:
        if not self._has_begun and (start := chunk.lstrip()):
            self._has_begun, self._is_array = True, start.startswith(b"[")
        if self._is_array:  # It can be read only when it is whole.
            return
        *ended, rest = chunk.split(b"\n")
        for piece in ended:
            line, self._line = b"".join([*self._line, piece]), []
            yield from self._take(line)
        self._line.append(rest)

    def _take(self, line: bytes) -> Iterator[dict[str, Any]]:
        line = line.removeprefix(b"\xef\xbb\xbf").rstrip()
        if line.startswith(b"data:"):
            # A reader may stop at the end of this line, before the blank line that ends the event.
            data = line[5:].lstrip()
            if not self._data and (events := _events_in(data)):
                yield from events
            else:
                self._data.append(data)
        elif line.startswith(b"{"):
            yield from json_objects(line)
        elif not line and self._data:
            lines, self._data = self._data, []
            if len(lines) > 1 and (events := json_objects(b"\n".join(lines))):
                yield from events
                return
            for data in lines:  # Some servers leave out the blank line between events.
                events = _events_in(data)
                self.has_damage |= not events and data.startswith(b"{")
                yield from events

    def finish(self) -> Iterator[dict[str, Any]]:
        if not self._is_array:
            yield from self.feed(b"\n\n")


class _AmazonFrames(Splitter):
    """Amazon's binary event stream. Each event is given as `{its type: its payload}`."""

    # By type, the size of a header's value. The other types have their size in two bytes.
    _VALUE_SIZES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, chunk: bytes) -> Iterator[dict[str, Any]]:
        buffer = self._buffer
        buffer += chunk
        while len(buffer) >= 16:
            size, headers_size = struct.unpack_from(">II", buffer)
            if not 16 + headers_size <= size <= len(buffer):
                return
            frame = bytes(buffer[12 : size - 4])  # without the sizes and the checksums
            del buffer[:size]
            with suppress(IndexError, ValueError, TypeError):
                yield from self._events(self._headers(frame[:headers_size]), frame[headers_size:])

    def _headers(self, data: bytes) -> dict[bytes, str]:
        found, at = {}, 0
        while at < len(data):
            name, at = data[at + 1 : at + 1 + data[at]], at + 1 + data[at]
            size, at = self._VALUE_SIZES.get(data[at]), at + 1
            if size is None:
                size, at = int.from_bytes(data[at : at + 2], "big"), at + 2
            found[name], at = data[at : at + size].decode("latin-1"), at + size
        return found

    def _events(self, headers: dict[bytes, str], payload: bytes) -> list[dict[str, Any]]:
        if headers.get(b":message-type", "event") != "event":
            return [{"error": {"type": headers.get(b":exception-type")}}]
        kind, values = headers.get(b":event-type", ""), json_objects(payload)
        if kind == "chunk":  # The event of another API, passed on as it is.
            return [
                e for one in values for e in json_objects(base64.b64decode(one.get("bytes", "")))
            ]
        return [{kind: value} for value in values]


def is_stream_type(content_type: str) -> bool:
    return content_type.lower().startswith(_STREAM_TYPES)


def splitter_for(content_type: str) -> Splitter:
    return _AmazonFrames() if content_type.lower().startswith(_AMAZON_TYPE) else _Lines()
