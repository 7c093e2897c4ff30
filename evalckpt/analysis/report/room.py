"""How much a page holds, and how that is shared out."""

from collections.abc import Iterable
from typing import NamedTuple


class Room(NamedTuple):
    """So much opens in a browser within a few seconds."""

    stored: int = 60_000_000  # bytes, compressed, before base64
    characters: int = 200_000_000  # of text, which a search keeps in memory
    examples: int = 200_000

    def shared_by(self, books: int) -> "Room":
        """Only one run of a suite is open at a time, but the file holds them all."""
        return self._replace(stored=self.stored // books)


ROOM = Room()


def fair_share(sizes: Iterable[int], room: float) -> int | None:
    """The size to which the largest must be cut for all to fit. None if they fit whole."""
    ordered = sorted(sizes)
    for left, size in zip(range(len(ordered), 0, -1), ordered, strict=True):
        if size * left > room:
            return max(0, int(room // left))
        room -= size
    return None
