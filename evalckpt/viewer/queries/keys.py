"""Keys as the page's URL spells them, and their order."""

import re
import unicodedata

from evalckpt.analysis.plain import to_text
from evalckpt.records.schema import Key
from evalckpt.store.read.view import View

# A browser's collation puts these first, then numbers, and then letters.
_MARKS = "\t\n\r _-,;:!?.'\"()[]{}@*/\\&#%`^+<=>|~$"
_MARK_RANKS = {ord(mark): rank for rank, mark in enumerate(_MARKS, 1)}
_ACCENTS = re.compile("[\u0300-\u036f]")
_INTEGER = re.compile("0|-?[1-9][0-9]{0,999}")
_DIGITS = re.compile("0*([0-9]+)")


def _as_number(text: str) -> int | None:
    return int(text) if _INTEGER.fullmatch(text) else None


def url_key(view: View, key: Key) -> str:
    """A key as the URL spells it. If both 7 and "7" are keys, the string is quoted."""
    number = _as_number(key) if type(key) is str else None
    return f'"{key}"' if number is not None and view.place_of(number) >= 0 else to_text(key)


def key_from_url(view: View, text: str) -> Key:
    """Parse a key from the URL. If the run has no such key, return the text itself."""
    for key in (_as_number(text), text, text[1:-1]):
        if key is not None and view.place_of(key) >= 0 and url_key(view, key) == text:
            return key
    return text


def natural_rank(view: View, key: Key) -> str:
    """What to sort keys by, so that numbers go by value, and case and accents only break ties."""
    text = unicodedata.normalize("NFD", url_key(view, key)).translate(_MARK_RANKS)
    text = _DIGITS.sub(lambda match: f"{len(match[1]):04}{match[1]}", text)
    return f"{_ACCENTS.sub('', text).casefold()}\0{text.swapcase()}"
