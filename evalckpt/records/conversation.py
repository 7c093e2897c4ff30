"""Stores a request's messages so that a conversation's size on disk is linear in its length.

Each turn sends all the turns before it again. So a request is stored as a list of *pieces*. A piece
is a new message, or `[call, start, stop]` for a slice of an earlier request's messages.
"""

from collections.abc import Mapping, Sequence
from typing import Any

Message = dict[str, Any]
Piece = Message | list[Any]


class Conversation:
    """Remembers, by hash, which messages the saved requests of one attempt hold."""

    def __init__(self) -> None:
        self._hashes: dict[str, Sequence[str]] = {}  # by call
        self._places: dict[str, tuple[str, int]] = {}  # each message's latest call and index

    def add(self, call: str, hashes: Sequence[str]) -> None:
        self._hashes[call] = hashes
        for number in reversed(range(len(hashes))):
            self._places[hashes[number]] = call, number

    def pieces(self, messages: Sequence[Message], hashes: Sequence[str]) -> list[Piece]:
        """Return the stored form of a new request's messages."""
        pieces: list[Piece] = []
        for message, name in zip(messages, hashes, strict=True):
            last = pieces[-1] if pieces else None
            if type(last) is list and name in self._hashes[last[0]][last[2] : last[2] + 1]:
                last[2] += 1
            elif place := self._places.get(name):
                pieces.append([*place, place[1] + 1])
            else:
                pieces.append(message)
        return pieces


def joined(pieces: Sequence[Piece], known: Mapping[str, list[Message]]) -> list[Message] | None:
    """Rebuild the messages from pieces. Returns None if a piece names a call not in `known`."""
    messages: list[Message] = []
    for piece in pieces:
        if isinstance(piece, dict):
            messages.append(piece)
        elif piece[0] in known:
            messages += known[piece[0]][piece[1] : piece[2]]
        else:
            return None
    return messages
