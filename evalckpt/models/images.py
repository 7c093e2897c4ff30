"""Decides which values of an example are images, and turns an image into a URL for a request.

Some values are images wherever they stand, such as a PIL image. A text is one only if its field's
name says so, or the prompt does. So a file is never read just because a text is also its name.
"""

import io
import os
import re
from base64 import b64encode
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import PurePath
from typing import Any

from evalckpt.analysis.report.images import from_base64, kind_of
from evalckpt.datasets.cells import parse_cell
from evalckpt.dependencies.file_hashes import IMAGE_SUFFIXES, open_untracked
from evalckpt.errors import BadInput
from evalckpt.extras import require
from evalckpt.records.tags import form_of

_SENT_AS_THEY_ARE = ("png", "jpeg", "gif", "webp")  # Providers take no other formats.
# A name with one of these suffixes counts as an image, so that a format which cannot be sent is
# refused instead of being sent as a name.
_RARE_SUFFIXES = (".jfif", ".svg", ".heic", ".heif", ".ppm", ".pgm", ".dcm")
_PNG_MODES = ("RGB", "RGBA", "L", "LA", "P", "1", "I;16")
_BASE64_STARTS = ("iVBORw0KGg", "/9j/", "R0lGOD", "UklGR")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_NAME_ENDING = r"( ?(path|file|name|url|uri|data|bytes|base|b|list|[a-d])s?)*"  # as in `image_b64`
_IMAGE_NAME = re.compile(rf"(.* )?(image|img)s?{_NAME_ENDING}")
_PICTURE_NAME = re.compile(
    r"(.* )?(picture|pic|photo|photograph|screenshot|figure|diagram|chart|frame|scan|thumbnail)s?"
    + _NAME_ENDING.replace("|name", "")
)
MAX_DEPTH = 6  # of the lists and dicts in which images are looked for
_MAX_ITEMS = 1000  # A longer list holds something else, such as tokens.


class BadImage(BadInput):
    """An image of a prompt is missing, or cannot be read."""


class ImageText(str):
    """A path, a URL or base64 that stands for an image. A template can use it as a string."""

    __slots__ = ()


class ImageList(list[Any]):
    """A list of images. If it is empty, a prompt shows nothing instead of `[]`."""


class Image:
    """An image in any of its forms. Nothing is read or encoded until that is needed."""

    def __init__(self, source: Any) -> None:
        self.source = source

    def __repr__(self) -> str:
        return "<image>"

    def path(self, folders: Sequence[str]) -> str | None:
        """Return the image's file, if it is one. A relative path is tried in each folder."""
        source = self.source
        if not isinstance(source, str | PurePath) or _is_url(source) or _decoded(source):
            return None
        tried = [os.path.join(folder, os.path.expanduser(source)) for folder in (*folders, "")]
        if found := next(filter(os.path.isfile, tried), None):
            return found
        places = " or ".join(dict.fromkeys(f"{os.path.abspath(one):.300}" for one in tried))
        raise BadImage(
            f"There is no image at {places}. Correct the path. If it is meant as text, write "
            "{field:as_text}, or in Jinja {{ field | as_text }}."
        )

    def check(self, folders: Sequence[str]) -> None:
        """Raise `BadImage` if the image is missing or of an unknown kind. Little of it is read."""
        if path := self.path(folders):
            try:
                with open_untracked(path) as file:
                    _kind(file.read(400), path)
            except OSError as error:
                raise _unreadable(path, error) from None
        elif isinstance(self.source, bytes | bytearray):
            _kind(bytes(self.source[:400]), "A field's bytes")

    def url(self, folders: Sequence[str] = ()) -> str:
        source, path = self.source, self.path(folders)
        if _is_url(source):
            return str(source)
        try:
            if path:
                with open(path, "rb") as file:  # The run sees this, and so notices a later edit.
                    source = file.read()
            kind, data = _encoded(_decoded(source) or source, path or "A field's bytes")
        except BadImage:
            raise
        except (OSError, ValueError, TypeError, SystemError) as error:
            raise _unreadable(path or "An image", error) from None
        return f"data:image/{kind};base64,{b64encode(data).decode()}"

    def part(self, folders: Sequence[str] = ()) -> dict[str, Any]:
        return {"type": "image_url", "image_url": {"url": self.url(folders)}}


def _unreadable(name: str, error: Exception) -> BadImage:
    return BadImage(f"{name} cannot be read: {error}. Replace it, or leave its example out.")


def _kind(data: bytes, name: str) -> str:
    if (kind := kind_of(data)) in (None, "svg+xml"):
        raise BadImage(f"{name}: this is not PNG, JPEG, GIF, WebP, BMP, TIFF or AVIF. Convert it.")
    return str(kind)


def _encoded(source: Any, name: str) -> tuple[str, bytes]:
    """Return the kind and the bytes of a file that providers take."""
    is_file = isinstance(source, bytes | bytearray)
    if is_file and (kind := _kind(bytes(source), name)) in _SENT_AS_THEY_ARE:
        return kind, bytes(source)
    pillow = require("PIL.Image", "Converting an image to PNG", "pillow")
    if _tag_of(source) != "image":
        source = pillow.open(io.BytesIO(source)) if is_file else pillow.fromarray(source)
    (source if source.mode in _PNG_MODES else source.convert("RGB")).save(
        png := io.BytesIO(), "PNG"
    )
    return "png", png.getvalue()


def _tag_of(value: Any) -> str | None:
    form = form_of(type(value))
    return form.tag if form else None


def _is_url(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"(https?://|data:image/)\S+", value))


def _decoded(value: Any) -> bytes | None:
    return (
        from_base64(value) if isinstance(value, str) and value.startswith(_BASE64_STARTS) else None
    )


def has_image_suffix(value: Any) -> bool:
    if not isinstance(value, str | PurePath) or len(text := str(value)) > 1000:
        return False
    return text.lower().endswith(IMAGE_SUFFIXES) and "\n" not in text


def _words(name: str) -> str:
    return " ".join(_WORD.findall(name[-100:])).lower()


@lru_cache(1024)
def is_image_name(name: str) -> bool:
    """Whether a field is named for images and nothing else, as `image_2` and `imgPath` are."""
    return bool(_IMAGE_NAME.fullmatch(_words(name)))


@lru_cache(1024)
def _may_name_images(name: str) -> bool:
    return is_image_name(name) or bool(_PICTURE_NAME.fullmatch(_words(name)))


def items_of(value: Any) -> list[Any] | None:
    """Return the items of a list, or of an array that could hold images."""
    if type(value) in (list, tuple, ImageList):
        return list(value) if len(value) <= _MAX_ITEMS else None
    is_listed = _tag_of(value) == "array" and value.ndim == 1 and value.dtype.kind in "OU"
    return items_of(value.tolist()) if is_listed else None


def as_image(value: Any) -> Image | None:
    """Return the image that a value is, whatever its field is called."""
    if isinstance(value, str):
        is_image = type(value) is ImageText or (value.startswith("data:image/") and _is_url(value))
        return Image(str(value)) if is_image else None
    if isinstance(value, Image):
        return value
    if isinstance(value, bytes | bytearray):
        return Image(value) if kind_of(bytes(value[:400])) not in (None, "svg+xml") else None
    if isinstance(value, Mapping):  # Hugging Face's record, whose path may be only a name
        if "bytes" not in value or value.keys() - {"bytes", "path"}:
            return None
        if value["bytes"]:
            return as_image(value["bytes"])
        return Image(value["path"]) if has_image_suffix(value.get("path")) else None
    return Image(value) if has_image_suffix(value) or _tag_of(value) == "image" else None


def _spells_image(text: Any) -> bool:
    if not isinstance(text, str):
        return False
    is_rare = "\n" not in text and text[-5:].lower().endswith(_RARE_SUFFIXES)
    return has_image_suffix(text) or is_rare or _is_url(text) or bool(_decoded(text))


def with_named_images(value: Any, name: str, depth: int = 0) -> Any:
    """Mark what is an image because of its field's name. Without any, return the value itself."""
    is_named = _may_name_images(name)
    if isinstance(value, str):
        if not is_named:
            return value
        if type(cell := parse_cell(value)) is list and all(map(_spells_image, cell)):
            return ImageList(map(ImageText, cell)) if cell or is_image_name(name) else value
        # Under a name such as `scan_url`, a URL is more often that of a page.
        is_page = _is_url(value) and not (is_image_name(name) or has_image_suffix(value))
        return ImageText(value) if _spells_image(value) and not is_page else value
    if is_image_name(name) and isinstance(value, bytes | bytearray) and value:
        return value if as_image(value) else Image(value)  # This raises if a prompt uses it.
    if is_named and _tag_of(value) == "array" and value.dtype == "uint8":
        return Image(value) if value.shape[2:] in ((3,), (4,)) else value
    if depth >= MAX_DEPTH:
        return value
    if type(value) is dict:
        named = {k: with_named_images(v, f"{name} {k}", depth + 1) for k, v in value.items()}
        return value if all(named[k] is v for k, v in value.items()) else named
    if (items := items_of(value)) is None:
        return value
    if is_image_name(name) and all(item is None for item in items):
        return ImageList(items)
    found = [with_named_images(item, name, depth + 1) for item in items]
    return value if all(a is b for a, b in zip(found, items, strict=True)) else found


def as_images(value: Any) -> ImageList:
    """Return the images in a value that a prompt marks as an image or a list of images."""
    items = items_of(parse_cell(value))
    images = ImageList()
    for item in [value] if items is None else items:
        if item is None or (isinstance(item, str) and not item):
            continue
        is_source = isinstance(item, str | PurePath | bytes) or _tag_of(item) == "array"
        if not (image := Image(item) if is_source else as_image(item)):
            raise BadImage(f"{item!r:.60} is not an image, or the path, URL or bytes of one.")
        images.append(image)
    return images
