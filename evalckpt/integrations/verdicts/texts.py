"""Reading an answer that is a few words, or a piece of mathematics."""

import re
import unicodedata
from collections import deque

from evalckpt.integrations.verdicts import numbers
from evalckpt.integrations.verdicts.statements import Stated, first_sentence, stated, unwrapped

_EDGES = " *_`$\"'\u201c\u201d\u2018\u2019«»「」"
_EMPHASIS = re.compile(r"\*\*|__|`|\\[()\[\]]")
_SPACE_BY_A_SIGN = re.compile(r"(?<!\w) | (?!\w)")
_MATH = re.compile(
    r"(?<!\\)\$\$?([^$]{1,1000})\$|\\\((.{1,300}?)\\\)|\\\[(.{1,300}?)\\\]", re.DOTALL
)
_WORKED = re.compile(r"\\boxed|\\fbox|\n####")
_LAST_CHARACTERS = 2000


def plain(text: str) -> str:
    """Without what does not count: case, space, markup and a last full stop."""
    text = unicodedata.normalize("NFKC", unwrapped(text)).casefold().replace("\u2019", "'")
    text = " ".join(_EMPHASIS.sub("", text).split()).strip(_EDGES)
    return _SPACE_BY_A_SIGN.sub("", text.removesuffix(".").removesuffix("。").strip(_EDGES))


def _words(*texts: str) -> Stated | None:
    """Its value is each way in which it can be taken."""
    ways = frozenset(filter(None, map(plain, texts)))
    return Stated(texts[0], ways) if ways else None


def _nothing(_: str) -> None:
    """Any words may follow "the answer is", so a box counts before such a line."""


def read_words(text: str) -> Stated | None:
    return stated(
        text,
        _words,
        _nothing,
        lambda line: _words(line, first_sentence(line)),
        lambda whole: _words(whole, whole.rpartition("\n")[2]),
    )


def read_target_words(text: str) -> Stated | None:
    """A worked solution states its answer. Any other target is taken as it stands."""
    return read_words(text) if _WORKED.search(text) else _words(text)


def _formula(text: str) -> Stated | None:
    text = text.strip(" \n*$").removesuffix(".").strip(" *$")
    return Stated(text, text) if text else None


def _math_in_line(line: str) -> Stated | None:
    if len(spans := list(_MATH.finditer(sentence := first_sentence(line)))) == 1:
        return _formula(spans[0][spans[0].lastindex or 0])
    if spans or not re.search(r"(?<![\\A-Za-z])[A-Za-z]{4}", unwrapped(sentence)):
        return _formula(sentence.replace("$", ""))
    return _math_in_text(sentence) or _formula(sentence)


def _math_in_text(text: str) -> Stated | None:
    tail = text[-_LAST_CHARACTERS:]
    spans = deque(_MATH.finditer(tail), 1)
    if spans and not re.search(r"\d", tail[spans[0].end() :]):
        return _formula(spans[0][spans[0].lastindex or 0])
    if len(text) < 200 and not re.search(r"(?<![\\A-Za-z])[^\W\d_]{2,} ", unwrapped(text)):
        return _formula(text)
    number = numbers.read(tail)
    return number if number is None or number.value is None else Stated(number.text, number.text)


def read_math(text: str) -> Stated | None:
    return stated(text, _formula, _nothing, _math_in_line, _math_in_text)


def read_target_math(text: str) -> Stated | None:
    return read_math(text) if _WORKED.search(text) else _formula(text) if len(text) < 1000 else None
