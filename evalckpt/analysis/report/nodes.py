"""Converts any stored value to nodes, which the page's script draws.

A node is a string, or a dict with one of these keys:

    text, html   Markdown: the text, and the same text with styles
    code         text for a fixed-width font
    image        the number of an image
    fields       pairs of a name and a node
    items        a list of nodes
    box, of      a node with a heading, a `kind` and perhaps a `note`, such as a turn
"""

import json
import re
from array import array
from collections import deque
from collections.abc import Mapping
from typing import Any

from evalckpt.analysis.plain import members, to_plain, to_text
from evalckpt.analysis.report import conversations, images, markup
from evalckpt.analysis.report.conversations import Box
from evalckpt.text import brief, printable

Node = Any

_THINKING = re.compile(r"\s*<(think|thinking|reasoning)>.*?(?:</\1>\n*|\Z)", re.DOTALL)
_SCALARS = (int, float, bool, type(None))
_LONGEST_ITEM = 60  # A list of shorter texts and numbers is written on one line.


class Presenter:
    """Converts values to nodes, shortening long texts and recording every text's length."""

    def __init__(self, image_store: images.ImageStore) -> None:
        self.longest: int | None = None  # The middle of a longer text is cut out.
        self.is_measuring = False  # whether only `lengths` are wanted
        self.lengths = array("q")
        self.cuts = 0
        self._image_store = image_store

    def plain(self, text: str) -> str:
        """Make a text printable, and cut out its middle if it is too long."""
        self.lengths.append(len(text))
        if self.longest is not None and len(text) > self.longest + 60:
            half, self.cuts = self.longest // 2, self.cuts + 1
            gap = f"[{len(text) - 2 * half:,} characters are left out here]"
            text = f"{text[:half]}\n{gap}\n{text[len(text) - half :]}"
        return printable(text.replace("\r\n", "\n"))

    def code(self, text: str) -> Node:
        return {"code": self.plain(text)}

    def text(self, text: str) -> Node:
        """The node for a text that may hold images, reasoning tags or Markdown."""
        if data := images.as_image(text):
            return {"image": self._image_store.add(data)}
        if "data:image/" in text and len(parts := self._with_images(text)) > 1:
            return {"items": [part for part in parts if part]}
        if "<" in text[:20] and (match := _THINKING.match(text)):
            thoughts = {"box": "reasoning", "kind": "reasoning", "of": self._prose(match[0])}
            return {"items": [thoughts, self._prose(text[match.end() :])], "text": self.plain(text)}
        return self._prose(text)

    def _prose(self, text: str) -> Node:
        shown = self.plain(text)
        html = None if self.is_measuring else markup.rendered(shown)
        return shown if html is None else {"text": shown, "html": html}

    def _with_images(self, text: str) -> list[Node]:
        parts, done = [], 0
        for match in images.DATA_URL.finditer(text):
            if data := images.from_base64(match[1]):
                parts += [
                    self._prose(text[done : match.start()]),
                    {"image": self._image_store.add(data)},
                ]
                done = match.end()
        return [*parts, self._prose(text[done:])] if parts else []

    def value(self, value: Any) -> Node:
        if isinstance(value, str):
            return self.text(value)
        if type(value) in _SCALARS:
            return self.plain(to_text(value))
        if isinstance(value, Box):
            inner = self.code(value.content) if value.is_code else self.value(value.content)
            box = {"box": brief(value.heading, 200), "kind": value.kind, "of": inner}
            return box | ({"note": brief(value.note, 300)} if value.note else {})
        if isinstance(value, conversations.Parts):
            return {"items": list(map(self.value, value))}
        if data := images.as_image(value):
            return {"image": self._image_store.add(data)}
        if (parts := conversations.as_conversation(value)) is not None:
            return self.value(parts)
        if fields := members(value) or (isinstance(value, Mapping) and value):
            return {"fields": [[brief(to_text(n), 200), self.value(v)] for n, v in fields.items()]}
        if isinstance(value, list | tuple | deque) and not all(map(_is_short, value)):
            return {"fields": [[str(n), self.value(item)] for n, item in enumerate(value)]}
        plain = to_plain(value)
        return (
            self.plain(plain)
            if type(plain) is str
            else self.code(json.dumps(plain, ensure_ascii=False))
        )


def _is_short(item: Any) -> bool:
    if type(item) in (list, tuple):
        return all(map(_is_short, item))
    if type(item) is str:  # JSON would double a backslash, and escape a quote or a line break.
        return len(item) <= _LONGEST_ITEM and json.dumps(item, ensure_ascii=False) == f'"{item}"'
    return type(item) in _SCALARS
