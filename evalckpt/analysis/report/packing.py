"""Packs a report's examples into compressed blocks, within the page's capacity.

Everything goes in whole if it fits. Otherwise the largest images are shrunk, and the middles of the
longest texts are cut. Only if that is not enough are examples left out, and failures never are.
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
from evalckpt.analysis.report.capacity import Capacity, fair_share
from evalckpt.analysis.report.examples import Example
from evalckpt.analysis.report.facets import breakdown, facets_of
from evalckpt.analysis.report.images import ImageStore, Picture
from evalckpt.analysis.report.model import Report, scale_of
from evalckpt.analysis.report.nodes import Presenter
from evalckpt.analysis.report.selections import FAILURES, Selection
from evalckpt.records.schema import Key
from evalckpt.text import brief, count, printable

_BLOCK_BYTES = 200_000
_SHORTEST_CUT = 200
_FAILURE_LENGTH_FACTOR = 8  # A failure's texts may be this many times as long as others.
_LONGEST_LABEL = 40


def compressed(json: bytes) -> bytes:
    return gzip.compress(json, 6, mtime=0)


@dataclass
class Contents:
    """The packed examples and images of one report."""

    keys: list[Key]
    blocks: list[bytes] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)  # the first example of each block
    characters: int = 0
    damaged: set[Key] = field(default_factory=set)
    pictures: list[Picture] = field(default_factory=list)
    omissions: list[str] = field(default_factory=list)
    amounts: dict[str, list[float]] = field(default_factory=dict)  # per example, for sorting
    index: bytes = b""

    @property
    def stored(self) -> int:
        return sum(map(len, self.blocks)) + sum(len(one.data or b"") for one in self.pictures)


def _fill(
    report: Report, contents: Contents, presenter: Presenter, failures: set[Key], capacity: Capacity
) -> int:
    """Pack the examples into blocks, and return how many characters of text went in.

    Once the capacity is used up, the remaining examples are only measured.
    """
    views = [side.view for side in report.sides]
    edited = set(report.paired.edited if report.paired else ())
    lines: list[bytes] = []
    longest, size, stored, packed = presenter.longest, 0, 0, 0
    for number, key in enumerate(contents.keys, 1):
        presenter.longest = longest and longest * (_FAILURE_LENGTH_FACTOR if key in failures else 1)
        entries = [side.entries.get(key, []) for side in report.sides]
        example = Example(presenter, views, entries, can_label=False)
        shown = example.to_json(key in edited)
        if example.is_damaged:
            contents.damaged.add(key)
        for name, amount in example.amounts.items():
            contents.amounts.setdefault(name, []).append(round(amount, 6))
        if presenter.is_measuring:
            continue
        lines.append(msgspec.json.encode(shown))
        size += len(lines[-1])
        if size >= _BLOCK_BYTES or number == len(contents.keys):
            contents.starts.append(number - len(lines))
            contents.blocks.append(compressed(b"[%b]" % b",".join(lines)))
            contents.characters += size
            stored += len(contents.blocks[-1])
            lines, size = [], 0
            presenter.is_measuring = (
                stored > capacity.stored or contents.characters > capacity.characters
            )
            packed = len(presenter.lengths)
    return sum(min(length, longest or length) for length in presenter.lengths[:packed])


def _chosen(keys: list[Key], most: int, failures: set[Key], notable: set[Key]) -> list[Key]:
    """Keep `most` keys, or all the failures if they are more. Notable keys come before others."""
    ranked = sorted(keys, key=lambda key: (key not in failures, key not in notable))
    kept = set(ranked[: max(most, len(failures))])
    return [key for key in keys if key in kept]


def _fitted(report: Report, capacity: Capacity, failures: set[Key], notable: set[Key]) -> Contents:
    """Pack repeatedly, with shorter texts and then with fewer examples, until everything fits."""
    most, longest = capacity.examples, None
    while True:
        contents = Contents(_chosen(report.keys, most, failures, notable))
        is_smallest = longest == _SHORTEST_CUT and len(contents.keys) <= max(len(failures), 1)
        with closing(ImageStore()) as image_store:
            presenter = Presenter(image_store)
            presenter.longest = longest
            whole = _fill(
                report,
                contents,
                presenter,
                failures,
                Capacity(1 << 62, 1 << 62) if is_smallest else capacity,
            )
            for_text = capacity.stored - min(image_store.size, capacity.stored // 2)
            if is_smallest or (not presenter.is_measuring and contents.stored <= for_text):
                contents.pictures = list(
                    image_store.pictures(max(capacity.stored - contents.stored, 0))
                )
                _note_omissions(report, contents, presenter.cuts)
                return contents
        if longest == _SHORTEST_CUT:
            most = len(contents.keys) // 2
            continue
        # Estimate how many characters fit from how well the packed ones compressed.
        fitting = whole * min(for_text / contents.stored, capacity.characters / contents.characters)
        share = fair_share(presenter.lengths, 0.9 * fitting) or 0
        longest = max(_SHORTEST_CUT, min(share, (longest or 1 << 62) // 2))


def _note_omissions(report: Report, contents: Contents, cuts: int) -> None:
    if len(contents.keys) < len(report.keys):
        contents.omissions.append(
            f"The list has {len(contents.keys):,} of the {len(report.keys):,} examples: all "
            "failures, then other notable ones, then the earliest. The figures cover them all."
        )
    shrunk = sum(one.is_shrunk and bool(one.data) for one in contents.pictures)
    lost = sum(not one.data for one in contents.pictures)
    losses = {
        f"the middle of {count(cuts, 'long text')} is left out": cuts,
        f"{count(shrunk, 'image')} had to be made smaller": shrunk,
        f"{count(lost, 'image')} had to be left out": lost,
    }
    if sentences := [words for words, number in losses.items() if number]:
        contents.omissions.append(
            f"For the page to open quickly, {' and '.join(sentences)}. The run itself is "
            "complete, and each example shows the command that prints it."
        )


def _url_keys(keys: Sequence[Key]) -> list[str]:
    """The keys as a URL spells them. If both 7 and "7" are keys, the string is quoted."""
    numbers = {to_text(key) for key in keys if type(key) is int}
    return [f'"{key}"' if type(key) is str and key in numbers else to_text(key) for key in keys]


def _first_difference(a: str, b: str) -> int:
    return next(
        (n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )


def key_labels(url_keys: list[str]) -> list[tuple[int, str]]:
    """Labels for the keys that are long, unprintable or empty, or that have spaces at an end.

    A shortened key keeps the part that sets it apart.
    """
    long = sorted((text, n) for n, text in enumerate(url_keys) if len(text) > _LONGEST_LABEL)
    labels = {n: printable(t) for n, t in enumerate(url_keys) if not t.isprintable()}
    seen: Counter[str] = Counter()
    for place, (text, number) in enumerate(long):
        neighbours = (long[n][0] for n in (place - 1, place + 1) if 0 <= n < len(long))
        split = max((_first_difference(text, other) for other in neighbours), default=0)
        label = f"{text[:14]}…{text[-24:]}"
        if 14 <= split < len(text) - 24:
            label = f"{text[:8]}…{text[split - 6 : split + 14]}…{text[-8:]}"
        seen[label] += 1
        labels[number] = printable(label) + (f" ({seen[label]})" if seen[label] > 1 else "")
    for number, text in enumerate(url_keys):
        if not text or text != text.strip(" "):
            labels[number] = f'"{labels.get(number, text)}"'
    return list(labels.items())


def _index(report: Report, contents: Contents, named: dict[str, Selection]) -> dict[str, Any]:
    """The columns that the page's script filters and sorts by."""
    keys, url_keys = contents.keys, _url_keys(contents.keys)
    places = {key: number for number, key in enumerate(keys)}

    def rows(some: Any) -> list[int]:
        return sorted(places[key] for key in some if key in places)

    return {
        "keys": url_keys,
        "labels": key_labels(url_keys),
        "starts": contents.starts,
        "paths": [printable(side.path) for side in report.sides],
        "is_cut": bool(contents.omissions),
        "scores": [
            {"name": brief(name, 200), "is_share": is_share}
            | {"is_lower_better": any(side.view.is_lower_better(name) for side in report.sides)}
            | scale_of(name, report.sides)
            | {"values": [list(map(side.means.get(name, {}).get, keys)) for side in report.sides]}
            for name, is_share in report.scores.items()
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
            {"name": brief(name, 200), "table": breakdown(report, name, groups)}
            | {"rows": [rows(map(report.keys.__getitem__, some)) for some in groups.values()]}
            for name, groups in facets_of(report).items()
        ],
    }


def pack(report: Report, capacity: Capacity) -> Contents:
    named = selections.selections(report)
    failures = {key for name in FAILURES if name in named for key in named[name].keys}
    notable = {
        k for name, one in named.items() if name not in ("done", "pending") for k in one.keys
    }
    contents = _fitted(report, capacity, failures, notable)
    if contents.damaged:
        named["damaged"] = Selection("damaged", contents.damaged)
    contents.index = compressed(msgspec.json.encode(_index(report, contents, named)))
    return contents
