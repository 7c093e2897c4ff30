"""Finds images in values, stores each one once, and shrinks them if the page is too large."""

import binascii
import io
import re
import tempfile
from base64 import b64decode
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from importlib.util import find_spec
from typing import Any, NamedTuple

from evalckpt.analysis.report.capacity import fair_share
from evalckpt.records.tags import form_of

DATA_URL = re.compile(
    r"(?:!\[[^\]\n]{0,200}\]\()?data:image/[\w.+-]+;base64,([\w+/=-]{16,})\)?", re.A
)
_KINDS = {
    "png": rb"\x89PNG",
    "jpeg": rb"\xff\xd8\xff",
    "gif": rb"GIF8[79]a",
    "webp": rb"RIFF....WEBP",
    "bmp": rb"BM....\0\0\0\0",
    "avif": rb"....ftypavif",
    "tiff": rb"II\*\0|MM\0\*",
    "svg+xml": rb"\s*(<\?xml[^>]*>\s*)?<svg[\s>]",
}
_SIGNATURE = re.compile(
    b"|".join(b"(?P<k%d>%b)" % pair for pair in enumerate(_KINDS.values())), re.S
)
_BASE64_STARTS = ("iVBORw0KGg", "/9j/", "R0lGOD", "UklGR")
_SMALLEST_SIDE = 32


def kind_of(data: bytes) -> str | None:
    """The image's MIME subtype, or None if the bytes are not an image."""
    match = _SIGNATURE.match(data[:400])
    return list(_KINDS)[int(str(match.lastgroup)[1:])] if match else None


def from_base64(text: str) -> bytes | None:
    with suppress(binascii.Error, ValueError):
        data = b64decode(text.replace("-", "+").replace("_", "/") + "==")
        return data if kind_of(data) else None
    return None


def _encoded(image: Any, kind: str, **options: Any) -> bytes:
    is_known = image.mode in (
        ("RGB", "L") if kind == "JPEG" else ("RGB", "RGBA", "L", "LA", "P", "1")
    )
    (image if is_known else image.convert("RGB")).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def _decoded(data: bytes) -> Any:
    """Decode an image. Returns None if Pillow is missing or cannot read it."""
    if find_spec("PIL") is None:
        return None
    from PIL import Image

    with suppress(Exception):  # Pillow's decoders raise many kinds of error.
        (image := Image.open(io.BytesIO(data))).load()
        return image
    return None


def as_image(value: Any) -> bytes | None:
    """The value as an image file that a browser can show, or None if it is not an image."""
    if isinstance(value, str):
        is_bare = value.startswith(_BASE64_STARTS) and " " not in value
        return from_base64(value) if is_bare else None
    if isinstance(value, bytes | bytearray):
        if (kind := kind_of(data := bytes(value))) == "tiff":
            return as_image(_decoded(data))
        return data if kind else None
    form = form_of(type(value))
    if (
        form
        and form.tag == "array"
        and value.dtype == "uint8"
        and value.shape[2:] in ((3,), (4,))
        and find_spec("PIL")
    ):
        from PIL import Image

        return as_image(Image.fromarray(value))
    if form and form.tag == "image":
        with suppress(OSError, ValueError, SystemError):  # The image is empty or has a rare mode.
            return _encoded(value, "PNG", compress_level=3)
    return None


def _shrunk(data: bytes, max_bytes: int) -> bytes | None:
    image = _decoded(data)
    while image is not None:
        for quality in (90, 70):
            if len(smaller := _encoded(image, "JPEG", quality=quality)) <= max_bytes:
                return smaller
        if max(image.size) <= _SMALLEST_SIDE:
            break
        scale = min(0.8, (max_bytes / len(smaller)) ** 0.5)
        image = image.resize([max(1, round(side * scale)) for side in image.size])
    return None


class Picture(NamedTuple):
    """An image file as it goes into the page."""

    data: bytes | None  # None if the image could not be made to fit
    is_shrunk: bool


class ImageStore:
    """Spools images to disk, since the space for each is known only once all are collected."""

    def __init__(self) -> None:
        self.size = 0
        self._file = tempfile.SpooledTemporaryFile(32 << 20)  # noqa: SIM115
        self._numbers: dict[bytes, int] = {}
        self._sizes: list[int] = []

    def add(self, data: bytes) -> int:
        """Store an image, unless it is stored already, and return its number."""
        number = self._numbers.setdefault(sha256(data).digest(), len(self._sizes))
        if number == len(self._sizes):
            self._sizes.append(self._file.write(data))
            self.size += len(data)
        return number

    def pictures(self, capacity: int) -> Iterator[Picture]:
        max_bytes = fair_share(self._sizes, capacity)
        self._file.seek(0)
        for size in self._sizes:
            data = self._file.read(size)
            yield (
                Picture(data, False)
                if max_bytes is None or size <= max_bytes
                else Picture(_shrunk(data, max_bytes), True)
            )

    def close(self) -> None:
        self._file.close()
