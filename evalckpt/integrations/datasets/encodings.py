"""Bytes to text, whichever program saved them."""

import codecs

from evalckpt.errors import BadInput
from evalckpt.text import keyword, warn

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def _guess(data: bytes, label: str) -> str:
    if marked := next((name for mark, name in _MARKS.items() if data.startswith(mark)), None):
        return marked
    even, odd = data[0:400:2].count(0), data[1:400:2].count(0)
    if max(even, odd) > len(data[:400]) / 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    # One bad byte in a UTF-8 file must not turn all its other accents to gibberish.
    if data.isascii() or not data.decode("utf-8", "ignore").isascii():
        return "utf-8"
    warn(
        f"{label} is not UTF-8, and was read as Windows-1252. If its accents look wrong, name "
        f"its encoding with {keyword('encoding')}."
    )
    return "cp1252"


def decode_text(data: bytes, label: str, encoding: str | None) -> str:
    encoding = encoding or _guess(data, label)
    try:
        text = data.decode(encoding)
    except LookupError:
        raise BadInput(f"There is no text encoding {encoding!r:.60}.") from None
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise BadInput(
            f"{label}, line {line} is not {encoding} text. Save the file as UTF-8, or name its "
            f"encoding with {keyword('encoding')}."
        ) from None
    return text.lstrip("\ufeff").removesuffix("\x1a")  # Old Windows tools end a file so.
