"""Reads an answer that is a few words, or a formula."""

import re
import unicodedata
from collections import deque

from evalckpt.scorers import numbers
from evalckpt.scorers.statements import Answer, find_answer, first_sentence, unwrapped

_EDGES = " *_`$\"'\u201c\u201d\u2018\u2019«»「」"
_EMPHASIS = re.compile(r"\*\*|__|`|\\[()\[\]]")
_SPACE_BY_A_SIGN = re.compile(r"(?<!\w) | (?!\w)")
_MATH = re.compile(
    r"(?<!\\)\$\$?([^$]{1,1000})\$|\\\((.{1,300}?)\\\)|\\\[(.{1,300}?)\\\]", re.DOTALL
)
_WORKED_SOLUTION = re.compile(r"\\boxed|\\fbox|\n####")
_LAST_CHARACTERS = 2000


def _normalised(text: str) -> str:
    """Remove what does not count: case, spacing, markup and a final full stop."""
    text = unicodedata.normalize("NFKC", unwrapped(text)).casefold().replace("\u2019", "'")
    text = " ".join(_EMPHASIS.sub("", text).split()).strip(_EDGES)
    return _SPACE_BY_A_SIGN.sub("", text.removesuffix(".").removesuffix("。").strip(_EDGES))


def _words(*texts: str) -> Answer | None:
    """An answer whose value is the set of its possible readings. Any one of them may match."""
    forms = frozenset(filter(None, map(_normalised, texts)))
    return Answer(texts[0], forms) if forms else None


def _no_match(_: str) -> None:
    """Never matches. Any words can follow "the answer is", so a box must win over such a line."""


def read_words(text: str) -> Answer | None:
    return find_answer(
        text,
        _words,
        _no_match,
        lambda line: _words(line, first_sentence(line)),
        lambda whole: _words(whole, whole.rpartition("\n")[2]),
    )


def read_target_words(text: str) -> Answer | None:
    """Read a target: a worked solution like an output, and anything else as it is."""
    return read_words(text) if _WORKED_SOLUTION.search(text) else _words(text)


def _formula(text: str) -> Answer | None:
    text = text.strip(" \n*$").removesuffix(".").strip(" *$")
    return Answer(text, text) if text else None


def _math_in_line(line: str) -> Answer | None:
    if len(spans := list(_MATH.finditer(sentence := first_sentence(line)))) == 1:
        return _formula(spans[0][spans[0].lastindex or 0])
    if spans or not re.search(r"(?<![\\A-Za-z])[A-Za-z]{4}", unwrapped(sentence)):
        return _formula(sentence.replace("$", ""))
    return _math_in_text(sentence) or _formula(sentence)


def _math_in_text(text: str) -> Answer | None:
    tail = text[-_LAST_CHARACTERS:]
    spans = deque(_MATH.finditer(tail), 1)
    if spans and not re.search(r"\d", tail[spans[0].end() :]):
        return _formula(spans[0][spans[0].lastindex or 0])
    if len(text) < 200 and not re.search(r"(?<![\\A-Za-z])[^\W\d_]{2,} ", unwrapped(text)):
        return _formula(text)
    number = numbers.read(tail)
    return number if number is None or number.value is None else Answer(number.text, number.text)


def read_math(text: str) -> Answer | None:
    return find_answer(text, _formula, _no_match, _math_in_line, _math_in_text)


def read_target_math(text: str) -> Answer | None:
    if _WORKED_SOLUTION.search(text):
        return read_math(text)
    return _formula(text) if len(text) < 1000 else None
