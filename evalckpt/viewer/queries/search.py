"""Finds the examples that hold every word of a query. `script/search.js` does the same."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from evalckpt.analysis.plain import to_text
from evalckpt.analysis.report.examples import Example
from evalckpt.analysis.report.images import ImageStore
from evalckpt.analysis.report.model import Side
from evalckpt.analysis.report.nodes import Node, Presenter
from evalckpt.errors import Damaged
from evalckpt.store.read import live
from evalckpt.viewer.queries.scans import Scan

_LOOKALIKES = ("'‘’‚‛′ʼ`´", '"“”„‟″«»', "-‐‑‒–—−")  # noqa: RUF001
_UNICODE_ESCAPE = re.compile(rb"\\u[0-9a-fA-F]{4}")


class _Folding(dict[int, str]):
    """Maps each character to its case-folded form, as the page's regular expressions fold it."""

    def __missing__(self, code: int) -> str:
        char = chr(code)
        upper = char.upper()
        is_plain = len(upper) == 1 and code <= 0xFFFF and (char.isascii() or not upper.isascii())
        self[code] = upper if is_plain else char
        return self[code]


_FOLDING = _Folding({ord(char): alike[0] for alike in _LOOKALIKES for char in alike})


def _folded(text: str) -> str:
    return text.translate(_FOLDING)


def _node_texts(node: Node) -> Iterator[str]:
    if not node or isinstance(node, str):
        yield node or ""
    elif "fields" in node or "items" in node:
        for member in node["items"] if "items" in node else (m for _, m in node["fields"]):
            yield from _node_texts(member)
    elif "box" in node:
        yield node["box"] if node["kind"] == "call" else ""
        yield from _node_texts(node["of"])
    else:
        yield node.get("text", node.get("code", ""))


def _searched_nodes(example: dict[str, Any]) -> Iterator[Node]:
    yield from example["inputs"]
    for one in example["sides"][0]:
        yield from map(one.get, ("output", "steps", "judging", "metadata"))
        for holder in (one, *one.get("verdicts", ())):
            yield from map(holder.get, ("why", "note"))
            yield from map(holder.get("error", {}).get, ("line", "trace"))


def _has_indirect_text(lines: bytes) -> bool:
    """Whether records have a tagged value, such as a blob, or a character that is escaped."""
    has_tag = 0x24 in lines and b'"$"' in lines  # Looking for the single byte `$` first is quicker.
    return has_tag or (b"\\u" in lines and bool(_UNICODE_ESCAPE.search(lines)))


class _NoImages(ImageStore):
    def __init__(self) -> None:
        """Nothing is stored."""

    def add(self, data: bytes) -> int:
        return 0


class Search(Scan):
    """`matches` has a 1 for each example that has been found to hold all the words."""

    purpose = "this search"

    def __init__(self, side: Side, query: str) -> None:
        self.matches = bytearray()
        self._words = _folded(query).split()
        # JSON spells letters and digits as they are. Skip any substring of "null", which is shown
        # for `None` but not stored, and the `\x0c` by which a control character is shown.
        pieces = re.findall(r"\w+", " ".join(self._words))
        self._pieces = [piece for piece in pieces if piece not in "NULL" and piece[:2] != "X0"]
        self._is_ascii = all(map(str.isascii, self._pieces))
        super().__init__(side)

    def _resize(self, size: int) -> None:
        self.matches += bytes(size - len(self.matches))

    def _may_match(self, lines: bytes) -> bool:
        """Whether the words may be in an example's records, which is far quicker than decoding."""
        if self._is_ascii:
            text = lines.upper().decode("latin-1")
        else:
            text = _folded(lines.decode(errors="replace"))
        return all(piece in text for piece in self._pieces) or _has_indirect_text(lines)

    def _candidates(self, side: Side, places: list[int]) -> list[int]:
        """The examples that must be decoded. Labels' notes and the inbox are not in the log."""
        view, layout, rows = side.view, side.layout, side.layout.all_rows_of(places)
        unsure, pending = set[int](), set[int]()
        for shape, some in side.result_table.part(rows).groups:
            if shape.labelled or shape.status == "pending":
                (unsure if shape.labelled else pending).update(
                    layout.place_of(rows[n]) for n in some
                )
        unsure.update(live.places_with_records(view, pending))
        with suppress(Damaged):
            texts = dict(zip(places, live.lines_of(view, places), strict=True))
            for place in sorted(pending - unsure):
                entry = layout.entry_at(layout.starts[place])
                texts[place] = to_text([entry.key, view.recorded_fields(entry)]).encode()
            return [one for one in places if one in unsure or self._may_match(texts[one])]
        return places

    def _read(self, side: Side, places: list[int]) -> None:
        presenter = Presenter(_NoImages())
        presenter.is_measuring = True  # which saves rendering Markdown
        found = set()
        for place in self._candidates(side, places):
            entries = side.layout.entries_of(place)
            example = Example(presenter, [side.view], [entries], can_label=False).to_json(False)
            texts = (text for node in _searched_nodes(example) for text in _node_texts(node))
            text = _folded("\n".join([to_text(entries[0].key), *texts]))
            if all(word in text for word in self._words):
                found.add(place)
        for place in places:
            if self.matches[place] != (place in found):
                self.matches[place] = place in found
                self.version += 1
