"""Formats the values that go into one prompt, as text and as images."""

import os
import re
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any

from evalckpt.analysis.plain import members, to_text
from evalckpt.datasets.cells import as_list, is_gap
from evalckpt.datasets.options import options_in
from evalckpt.errors import BadInput
from evalckpt.models.images import MAX_DEPTH, Image, ImageList, as_image, as_images, items_of

# While a prompt is text, a placeholder stands for each image. Its start is random, so that no
# text of an example is mistaken for one.
_START = f"\ufffc{int.from_bytes(os.urandom(8), 'big')}."
_PLACEHOLDER = re.compile(re.escape(_START) + r"(\d+)\ufffc")


def _earlier_options(value: Any) -> list[str]:
    """Return the options as the releases that wrote formats 1 and 2 showed them."""
    if (fields := members(value)) is not None:
        value = fields["text"] if "text" in fields else list(fields.values())
    return [to_text((members(item) or {}).get("text", item)) for item in as_list(value) or ()]


class PromptValues:
    """Formats values for one prompt, and keeps the images that its placeholders stand for."""

    def __init__(self) -> None:
        self._images: list[Image] = []
        # Values that hold no image, by id, since a template may print one list many times.
        self._imageless: dict[int, Any] = {}
        # Whether the releases that wrote formats 1 and 2 would have made a different prompt.
        self.differs_from_format2 = False

    def with_placeholders(self, value: Any, depth: int = 0) -> Any:
        """Replace the images in a value. Without any, return the value itself."""
        if image := as_image(value):
            self._images.append(image)
            self.differs_from_format2 = True
            return f"{_START}{len(self._images) - 1}\ufffc"
        if isinstance(value, str) or depth >= MAX_DEPTH or id(value) in self._imageless:
            return value
        before = len(self._images)
        if type(value) is dict:
            fields = {name: self.with_placeholders(one, depth + 1) for name, one in value.items()}
            if len(self._images) > before:
                return fields
        items = [self.with_placeholders(one, depth + 1) for one in items_of(value) or ()]
        if len(self._images) == before and type(value) is not ImageList:
            return self._imageless.setdefault(id(value), value)
        self.differs_from_format2 = True
        return "\n".join(to_text(item) for item in items if not is_gap(item))

    def text(self, value: Any) -> str:
        return to_text(self.with_placeholders(value))

    def image(self, value: Any) -> str:
        return self.text(as_images(value))

    def as_text(self, value: Any) -> str:
        return to_text(str(value) if isinstance(value, str) else value)

    def letters(self, value: Any) -> str:
        """Return lines such as `A. Paris` for the options of a question.

        A null option is left out with its letter, so the other options keep their letters.
        """
        options = options_in(value)
        if options is None or len(options) > len(ascii_uppercase):
            raise BadInput(f"Only a list of up to 26 options can be lettered, not {value!r:.60}.")
        lettered = zip(ascii_uppercase, options, strict=False)
        shown = {letter: self.text(one.text) for letter, one in lettered if not is_gap(one.text)}
        texts = list(shown.values())
        self.differs_from_format2 = self.differs_from_format2 or texts != _earlier_options(value)
        return "\n".join(map("{}. {}".format, shown, texts))

    def images_in(self, text: str) -> list[Image]:
        return [self._images[int(number)] for number in _PLACEHOLDER.findall(text)]

    def content(self, text: str, folders: Sequence[str]) -> str | list[dict[str, Any]]:
        """Return a message's content: the text or, if that has images, a list of parts."""
        if len(pieces := _PLACEHOLDER.split(text) if self._images else ()) < 2:
            return text
        return [
            self._images[int(piece)].part(folders) if place % 2 else {"type": "text", "text": piece}
            for place, piece in enumerate(pieces)
            if piece.strip()  # Some providers refuse a blank part.
        ]
