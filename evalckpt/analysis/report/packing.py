"""A book's examples as compressed blocks, within the room that a page has.

Everything goes in whole if it fits. Otherwise the largest images are made smaller and the longest
texts lose their middles. Only if that is not enough are examples left out, and never a failure.
"""

import gzip
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import msgspec

from evalckpt.analysis.plain import to_text
from evalckpt.analysis.report import selections
from evalckpt.analysis.report.book import Book
from evalckpt.analysis.report.examples import Example
from evalckpt.analysis.report.images import Gallery, Picture
from evalckpt.analysis.report.room import Room, fair_share
from evalckpt.analysis.report.selections import FAILURES, Selection
from evalckpt.analysis.report.values import Presenter
from evalckpt.records.schema import Key
from evalckpt.text import brief, count, printable

_BLOCK_BYTES = 200_000
_SHORTEST_CUT = 200
_FAILURES_SHARE = 8  # A failure's texts may be so many times as long as the others'.
_LONGEST_LABEL = 40


def compressed(json: bytes) -> bytes:
    return gzip.compress(json, 6, mtime=0)


@dataclass
class Contents:
    keys: list[Key]
    blocks: list[bytes] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)  # the first example of each block
    characters: int = 0
    damaged: set[Key] = field(default_factory=set)
    pictures: list[Picture] = field(default_factory=list)
    omissions: list[str] = field(default_factory=list)
    amounts: dict[str, list[float]] = field(default_factory=dict)  # of each example, to sort by
    index: bytes = b""

    @property
    def stored(self) -> int:
        return sum(map(len, self.blocks)) + sum(len(one.data or b"") for one in self.pictures)


def _fill(book: Book, contents: Contents, show: Presenter, failures: set[Key], room: Room) -> int:
    """Returns how much text went in. Once the room is used up, it only measures the rest."""
    views, edited = (
        [side.view for side in book.sides],
        set(book.paired.edited if book.paired else ()),
    )
    lines: list[bytes] = []
    longest, size, stored, packed = show.longest, 0, 0, 0
    for number, key in enumerate(contents.keys, 1):
        show.longest = longest and longest * (_FAILURES_SHARE if key in failures else 1)
        example = Example(show, views, [side.heads.get(key, []) for side in book.sides])
        shown = example.to_json(key in edited)
        contents.damaged.update([key] * example.is_damaged)
        for name, amount in example.amounts.items():
            contents.amounts.setdefault(name, []).append(round(amount, 6))
        if show.is_measuring:
            continue
        lines.append(msgspec.json.encode(shown))
        size += len(lines[-1])
        if size >= _BLOCK_BYTES or number == len(contents.keys):
            contents.starts.append(number - len(lines))
            contents.blocks.append(compressed(b"[%b]" % b",".join(lines)))
            contents.characters, stored = (
                contents.characters + size,
                stored + len(contents.blocks[-1]),
            )
            lines, size = [], 0
            show.is_measuring = stored > room.stored or contents.characters > room.characters
            packed = len(show.lengths)
    return sum(min(length, longest or length) for length in show.lengths[:packed])


def _chosen(keys: list[Key], most: int, failures: set[Key], notable: set[Key]) -> list[Key]:
    ranked = sorted(keys, key=lambda key: (key not in failures, key not in notable))
    kept = set(ranked[: max(most, len(failures))])
    return [key for key in keys if key in kept]


def _fitted(book: Book, room: Room, failures: set[Key], notable: set[Key]) -> Contents:
    most, longest = room.examples, None
    while True:
        contents = Contents(_chosen(book.keys, most, failures, notable))
        is_least = longest == _SHORTEST_CUT and len(contents.keys) <= max(len(failures), 1)
        with closing(Gallery()) as gallery:
            show = Presenter(gallery)
            show.longest = longest
            whole = _fill(
                book, contents, show, failures, Room(1 << 62, 1 << 62) if is_least else room
            )
            for_text = room.stored - min(gallery.size, room.stored // 2)
            if is_least or (not show.is_measuring and contents.stored <= for_text):
                contents.pictures = list(gallery.pictures(max(room.stored - contents.stored, 0)))
                _say_what_is_missing(book, contents, show.cuts)
                return contents
        if longest == _SHORTEST_CUT:
            most = len(contents.keys) // 2
            continue
        # What the texts so far took up tells how many characters of text there is room for.
        fitting = whole * min(for_text / contents.stored, room.characters / contents.characters)
        share = fair_share(show.lengths, 0.9 * fitting) or 0
        longest = max(_SHORTEST_CUT, min(share, (longest or 1 << 62) // 2))


def _say_what_is_missing(book: Book, contents: Contents, cuts: int) -> None:
    if len(contents.keys) < len(book.keys):
        contents.omissions.append(
            f"The list has {len(contents.keys):,} of the {len(book.keys):,} examples: all "
            "failures, then others that stand out, then the earliest. The figures cover all."
        )
    shrunk = sum(one.is_shrunk and bool(one.data) for one in contents.pictures)
    lost = sum(not one.data for one in contents.pictures)
    losses = {
        f"the middle of {count(cuts, 'long text')} is left out": cuts,
        f"{count(shrunk, 'image')} had to be made smaller": shrunk,
        f"{count(lost, 'image')} had to be left out": lost,
    }
    if said := [words for words, number in losses.items() if number]:
        contents.omissions.append(
            f"For the page to open quickly, {' and '.join(said)}. The run has everything "
            "whole, and each example names the command that prints it."
        )


def _addresses(keys: Sequence[Key]) -> list[str]:
    """A text that reads like a number which is a key too is put in quotes."""
    numbers = {to_text(key) for key in keys if type(key) is int}
    return [f'"{key}"' if type(key) is str and key in numbers else to_text(key) for key in keys]


def _fork(a: str, b: str) -> int:
    return next(
        (n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )


def _labels(addresses: list[str]) -> list[tuple[int, str]]:
    """For keys that cannot be shown as they are. A long one keeps the place where it is unlike."""
    long = sorted((text, n) for n, text in enumerate(addresses) if len(text) > _LONGEST_LABEL)
    labels = {n: printable(t) for n, t in enumerate(addresses) if not t.isprintable()}
    seen: Counter[str] = Counter()
    for place, (text, number) in enumerate(long):
        neighbours = (long[n][0] for n in (place - 1, place + 1) if 0 <= n < len(long))
        fork = max((_fork(text, other) for other in neighbours), default=0)
        label = f"{text[:14]}…{text[-24:]}"
        if 14 <= fork < len(text) - 24:
            label = f"{text[:8]}…{text[fork - 6 : fork + 14]}…{text[-8:]}"
        seen[label] += 1
        labels[number] = printable(label) + f" ({seen[label]})" * (seen[label] > 1)
    return list(labels.items())


def _index(book: Book, contents: Contents, named: dict[str, Selection]) -> dict[str, Any]:
    """What the script filters and sorts by, in columns."""
    keys, addresses = contents.keys, _addresses(contents.keys)
    places = {key: number for number, key in enumerate(keys)}

    def rows(some: Any) -> list[int]:
        return sorted(places[key] for key in some if key in places)

    return {
        "keys": addresses,
        "labels": _labels(addresses),
        "starts": contents.starts,
        "paths": [printable(side.path) for side in book.sides],
        "is_cut": bool(contents.omissions),
        "scores": [
            {"name": brief(name, 200), "is_share": is_share}
            | {"is_lower_better": any(side.view.is_lower_better(name) for side in book.sides)}
            | {"values": [list(map(side.means.get(name, {}).get, keys)) for side in book.sides]}
            for name, is_share in book.scores.items()
        ],
        "amounts": [
            {"name": name, "values": values}
            for name, values in contents.amounts.items()
            if any(values)
        ],
        "selections": [
            {"name": brief(name, 220), "label": brief(one.label, 220), "rows": rows(one.keys)}
            for name, one in named.items()
        ],
        "facets": [
            {"name": brief(name, 200), "table": selections.breakdown(book, name, ordered)}
            | {"rows": list(map(rows, ordered.values()))}
            for name, groups in selections.facets(book).items()
            for ordered in [dict(sorted(groups.items(), key=lambda item: _natural(item[0])))]
        ],
    }


def _natural(value: str) -> tuple[int, str]:
    return len(value) if value.isdigit() else _LONGEST_LABEL, value


def pack(book: Book, room: Room) -> Contents:
    named = selections.selections(book)
    failures = {key for name in FAILURES if name in named for key in named[name].keys}
    notable = {
        k for name, one in named.items() if name not in ("done", "pending") for k in one.keys
    }
    contents = _fitted(book, room, failures, notable)
    if contents.damaged:
        named["damaged"] = Selection("damaged", contents.damaged)
    contents.index = compressed(msgspec.json.encode(_index(book, contents, named)))
    return contents
