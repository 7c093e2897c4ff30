"""Reads the letters of a multiple-choice answer."""

import re
import unicodedata
from collections import deque
from string import ascii_uppercase

from evalckpt.scorers.statements import Answer, find_answer, first_sentence, unwrapped

# The letters that translated benchmarks give their options, in Arabic and Bengali.
_OTHER_SCRIPTS = str.maketrans("أبجدঅবডঢ", "ABCDABCD")
_WORD_END = r"(?![A-Za-z0-9\u00c0-\u024f\u0400-\u04ff'\u2019])"
_MARKUP = r"[\s*_$`\"'(\[{\\]{0,9}"
_CLOSING = r"[*_$`\"')\]}\\]{0,6}"
_NAMED = r"(?i:(?:option|choice|letter)s? |选项)?"
_FIRST = re.compile(rf"{_MARKUP}{_NAMED}{_MARKUP}(?P<letter>[A-Za-z]){_WORD_END}{_CLOSING}")
_NEXT = re.compile(
    r"\s?,?\s?(?:(?P<either>(?i:or)\b|/|或者?)|(?i:and)\b|&|、|和|(?<=,)|(?<=,\s))"
    rf"{_MARKUP}{_NAMED}{_MARKUP}(?P<letter>[A-Za-z]){_WORD_END}{_CLOSING}"
)
# The letter is the first word of a sentence, as in "I think".
_SENTENCE_CONTINUES = re.compile(r"\s+(?!(?:are|and|or)\b)[a-z]")
_NOUN = re.compile(r" (?!(?:is|and|or|as|because|since|which|for|due|with|seems|in)\b)[a-z]")
_ADJACENT_LETTERS = re.compile(rf"{_MARKUP}([A-J]{{2,6}}){_CLOSING}\.?\s*\Z")
_LEADING = re.compile(r"^[ *]{0,9}\(?([A-Z])[).:]", re.MULTILINE)
_BRACKETED = re.compile(r"\([A-Z]\)")
# A letter on its own, except where "A" or "I" is the English word.
_LONE = re.compile(
    rf"(?<![A-Za-z0-9\u00c0-\u024f°'\u2019])(?![AI] (?!(?:is|or|and)\b)[a-z])[A-J]{_WORD_END}"
)


def _cleaned(text: str) -> str:
    text = unicodedata.normalize("NFKC", unwrapped(text))
    bare = text.strip(" .*()")
    return bare.translate(_OTHER_SCRIPTS) if len(bare) == 1 else text


def _as_answer(letters: list[str], is_hedge: bool = False) -> Answer:
    chosen = sorted({letter.upper() for letter in letters})
    if is_hedge and chosen[1:]:
        return Answer(" or ".join(chosen), is_hedge=True)
    return Answer(", ".join(chosen), frozenset(chosen))


def _letters_at(text: str, start: int) -> tuple[Answer, int] | None:
    """Read the letter at `start` and any listed after it. Returns them, and where they end."""
    if not (first := _FIRST.match(text, start)):
        return None
    letter, end, is_hedge = first["letter"], first.end(), False
    is_bare = first.end("letter") == end
    if is_bare and (letter.islower() or letter == "I") and _SENTENCE_CONTINUES.match(text, end):
        return None
    if is_bare and letter == "A" and _NOUN.match(text, end):
        return None
    letters = [letter]
    while len(letters) < 26 and (more := _NEXT.match(text, end)):
        is_word = more["letter"].islower() != letter.islower() or more["letter"] == "I"
        if is_word or (not more["either"] and _SENTENCE_CONTINUES.match(text, more.end())):
            break
        letters.append(more["letter"])
        end, is_hedge = more.end(), is_hedge or bool(more["either"])
    return _as_answer(letters, is_hedge), end


def _at_start(line: str) -> Answer | None:
    line = _cleaned(line)
    if (adjacent := _ADJACENT_LETTERS.match(line)) and list(adjacent[1]) == sorted(
        set(adjacent[1])
    ):
        return _as_answer(list(adjacent[1]))
    found = _letters_at(line, 0)
    return found[0] if found else None


def _in_line(line: str) -> Answer | None:
    line = _cleaned(first_sentence(line))
    bracketed = _BRACKETED.search(line)
    found = bracketed and _letters_at(line, bracketed.start())
    return found[0] if found else None


def _whole_text(text: str) -> Answer | None:
    """Read a text that is only letters, or is one option that starts with its letter."""
    found = _letters_at(text, 0)
    if (found and not text[found[1] :].strip(" .*)。")) or _ADJACENT_LETTERS.match(text):
        return _at_start(text)
    options = _LEADING.findall(text)
    return _at_start(text) if len(options) == 1 and _LEADING.match(text) else None


def _in_text(text: str) -> Answer | None:
    text = _cleaned(text)
    if answer := _whole_text(text):
        return answer
    lone = deque(_LONE.finditer(text), 10)
    for match in lone:  # The last letter may end a list, such as "A or B".
        if (found := _letters_at(text, match.start())) and found[1] >= lone[-1].end():
            return found[0]
    return None


def read(text: str) -> Answer | None:
    return find_answer(text, _at_start, _at_start, _in_line, _in_text)


def read_target(text: str) -> Answer | None:
    """Read a target. A number is an option's index, counted from 0."""
    if index := re.fullmatch(r"(\d{1,2})(?:\.0)?", text.strip(), re.ASCII):
        return _as_answer([letter]) if (letter := ascii_uppercase[int(index[1]) :][:1]) else None
    return find_answer(
        text, _at_start, _at_start, _in_line, lambda rest: _whole_text(_cleaned(rest))
    )
