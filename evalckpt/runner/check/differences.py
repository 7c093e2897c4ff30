"""Compares a request or an output with the saved one, and tells an edit from mere variation.

Both sides are flattened to `Parts`, such as the model's name or one message. A part that differs
has been edited, unless it differs only by dates or ids that nobody wrote, or by an order that the
project may have shuffled, or is not the same from one trial to the next.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from evalckpt.dependencies.variation import MASK, VARYING, Variation
from evalckpt.records.encoding import digest
from evalckpt.records.request_differences import Parts, describe, differing

_TOKEN = re.compile(r"\d+(?:\.\d+)?|\w+|[^\w\s]|\s+")
_DURATION = re.compile(
    r"(time|latency|seconds|secs|elapsed|duration|ttft|_ms|_s)\]?$", re.IGNORECASE
)


def _without_dates(text: str) -> str:
    return VARYING.sub(MASK, text)


def _masked(name: str, text: str | None, mask: Callable[[str], str] = _without_dates) -> str | None:
    if text is None or name in ("model", "seed"):  # A model's name may end in a date.
        return text
    if name.startswith("output") and _DURATION.search(name):
        return MASK
    return mask(text)


def _words(name: str, text: str | None) -> list[str] | None:
    masked = _masked(name, text)
    return None if masked is None else sorted(_TOKEN.findall(masked))


class Pair(NamedTuple):
    """A saved request or output, and what a trial has made in its place."""

    old: Parts
    new: Parts
    variation: Variation

    @property
    def sides(self) -> tuple[Parts, Parts]:
        return self.old, self.new

    def differing(self) -> list[str]:
        return differing(self.old, self.new)

    def describe(self, names: Sequence[str], prefix: str = "") -> Iterator[str]:
        masks = _without_dates, self.variation.undated  # The second shows an edit to a date.
        return describe(self.old, self.new, names, prefix, masks)

    def _unexplained(self) -> list[str]:
        """Return the parts that differ by more than dates and ids."""
        names = []
        for name in self.differing():
            old, new = _masked(name, self.old.get(name)), _masked(name, self.new.get(name))
            # A replayed response has no headers, so an id that was taken from one is missing.
            is_missing_id = old == MASK and new in (None, "null", "", "None")
            if self._has_rewritten_date(name) or (old != new and not is_missing_id):
                names.append(name)
        return names

    def changed_dates(self, name: str) -> list[tuple[re.Match[str], re.Match[str]]]:
        """Return the old and the new text of each date, time or id that differs in a part."""
        old, new = (list(VARYING.finditer(side.get(name, ""))) for side in self.sides)
        before = {found[0] for found in old}
        return [(a, b) for a, b in zip(old, new, strict=False) if b[0] not in before]

    def _has_rewritten_date(self, name: str) -> bool:
        return any(self.variation.is_written(new) for _, new in self.changed_dates(name))

    def is_shuffled(self) -> bool:
        """Whether the two have the same content in another order, which may be no edit.

        A library may reorder a list, such as that of the tools. Words and messages are reordered
        only if the project itself seems to shuffle.
        """
        names = self._unexplained()
        if not names or any(not re.search(r"[ \[]|^output", name) for name in names):
            return False  # A setting has no order.
        if any(map(self._has_rewritten_date, names)):
            return False
        if self.variation.may_reorder:
            old, new = (
                Counter(w for n in names for w in _words(n, side.get(n)) or ())
                for side in self.sides
            )
            return old == new
        old, new = (Counter(side.get(name, "") for name in names) for side in self.sides)
        return old == new and not any("message" in name for name in names)

    def hash_of(self, names: list[str]) -> str:
        """Hash the new side of these parts, without what varies by itself."""
        return digest({name: self.stable_text(name) for name in names})[:16]

    def stable_text(self, name: str) -> list[str] | None:
        """Return the new side of a part, without its dates and any order that may be random."""
        if (text := self.new.get(name)) is None:
            return None
        words = _TOKEN.findall(_masked(name, text, self.variation.undated) or "")
        return sorted(words) if self.variation.may_reorder else words

    def edited(self) -> list[str]:
        return [] if self.is_shuffled() else self._unexplained()


def varying_parts(pairs: Sequence[Pair]) -> set[str]:
    """Return the parts whose words differ between trials of one request or output."""
    names = {name for pair in pairs for name in pair.new}
    return {n for n in names if any(p.stable_text(n) != pairs[0].stable_text(n) for p in pairs)}
