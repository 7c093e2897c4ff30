"""How much a page may hold, and how that is divided among its contents."""

from collections.abc import Iterable
from typing import NamedTuple


class Capacity(NamedTuple):
    """The limits within which a page opens in a browser in a few seconds."""

    stored: int = 60_000_000  # bytes, compressed, before base64
    characters: int = 200_000_000  # of text, which a search keeps in memory
    examples: int = 200_000

    def divided_among(self, reports: int) -> "Capacity":
        """Divide the stored bytes. The other limits stay, as one report is open at a time."""
        return self._replace(stored=self.stored // reports)


PAGE_CAPACITY = Capacity()


def fair_share(sizes: Iterable[int], total: float) -> int | None:
    """The size to which the largest items must be cut to fit in `total`, or None if all fit."""
    ordered = sorted(sizes)
    for left, size in zip(range(len(ordered), 0, -1), ordered, strict=True):
        if size * left > total:
            return max(0, int(total // left))
        total -= size
    return None
