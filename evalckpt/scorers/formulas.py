"""Reads an answer that is a formula."""

import re
from collections import deque

from evalckpt.scorers import numbers
from evalckpt.scorers.reading import Answer, Readers, opening_line, read_answer
from evalckpt.scorers.statements import WORKED_SOLUTION, first_sentence, unwrapped

_MATH = re.compile(
    r"(?<!\\)\$\$?([^$]{1,1000})\$|\\\((.{1,300}?)\\\)|\\\[(.{1,300}?)\\\]", re.DOTALL
)
_PROSE = re.compile(r"(?<![\\A-Za-z{])(?!and |or )(?:[^\W\d_]{2,} |[A-Za-z]{4})")
_LIST_SEPARATOR = re.compile(r",? ?(?:and|or)? ?")
_VARIABLE = re.compile(r"\s*\\?[A-Za-z]{1,12}(?:_\w|\(\w\))?\s*")
_NOTATION = re.compile(r"\\(?:left|right|displaystyle|[,;! ])|(?<=\\)[dt](?=frac)|[\s{}$]")
_LAST_CHARACTERS = 2000


def _formula(text: str) -> Answer | None:
    text = text.strip(" \n*$").removesuffix(".").strip(" *$")
    return Answer(text, text) if text else None


def _content(span: re.Match[str]) -> str:
    return span[span.lastindex or 0]


def _bare(text: str) -> Answer | None:
    """Read a text that is one or more formulas, with no prose around them."""
    if not text or len(text) > 500 or _PROSE.search(_MATH.sub("", unwrapped(text))):
        return None
    return _formula(_MATH.sub(_content, text))


def _at_start(line: str) -> Answer | None:
    return _bare(first_sentence(line))


def _last_in(text: str) -> Answer | None:
    """Read the last formula, together with those listed before it, or a number that follows."""
    tail = text[-_LAST_CHARACTERS:]
    spans = list(deque(_MATH.finditer(tail), 10))
    if spans and not re.search(r"\d", tail[spans[-1].end() :]):
        if numbers.DENIED.search(tail[: spans[-1].start()][-20:]):
            return None
        listed = [spans.pop()]
        while spans and _LIST_SEPARATOR.fullmatch(tail, spans[-1].end(), listed[0].start()):
            listed.insert(0, spans.pop())
        return _formula(", ".join(map(_content, listed)))
    number = numbers.read(tail)
    if number is None or number.value is None:
        return number
    return Answer(number.text, number.text if number.text[-1].isdigit() else str(number.value))


def _in_line(line: str) -> Answer | None:
    """Read a sentence's only formula, or else its last. A lone variable is a last resort."""
    sentence = first_sentence(line)
    spans = [span for span in _MATH.finditer(sentence) if not _VARIABLE.fullmatch(_content(span))]
    if len(spans) == 1:
        return _formula(_content(spans[0]))
    without_variables = sentence if spans else _MATH.sub("", sentence)
    return _last_in(without_variables) or _last_in(sentence) or _formula(sentence)


def _fallback(text: str) -> Answer | None:
    return _bare(text) or _last_in(text) or (_formula(text) if " " not in text[:200] else None)


def _opening(text: str) -> Answer | None:
    line = opening_line(text)
    return _bare(line) if line == text or "=" not in line else None


def read(text: str) -> Answer | None:
    return read_answer(text, Readers(_formula, _at_start, _in_line, _opening, _fallback))


def read_target(text: str) -> Answer | None:
    if WORKED_SOLUTION.search(text):
        return read(text)
    if len(text) >= 1000:
        return None
    is_listed = text.count("$") > 2  # as in "$5$;$10$"
    return _formula(_MATH.sub(_content, text) if is_listed else text)


def is_same_number(target: str, answer: str) -> bool:
    """Whether a plain number is the target, in one of the spellings that `numbers` reads."""
    if not (re.fullmatch(r"-?[\d.]+", target) and re.fullmatch(r"-?[\d.,{} ]+", answer)):
        return False
    return canonical(target) == canonical(answer)


def canonical(formula: str) -> str:
    """Spell a formula so that the usual ways to write one value come out the same."""
    number = None if re.search(r"(?<![\\A-Za-z])[A-Za-z]", formula) else numbers.in_box(formula)
    is_number = number and number.value is not None
    return str(number.value) if number and is_number else _NOTATION.sub("", unwrapped(formula))
