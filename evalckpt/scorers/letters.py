"""Reads the letters of a multiple-choice answer."""

import re
import unicodedata
from collections import deque
from collections.abc import Sequence
from string import ascii_uppercase

from evalckpt.scorers.reading import Answer, Readers, read_answer
from evalckpt.scorers.statements import first_sentence, statements, unwrapped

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
# After "a", "A" or "I", such a word shows that the letter is an English word itself.
_ORDINARY_WORD = re.compile(
    r" (?!(?:is|and|or|as|because|since|which|for|due|with|seems|in)\b)[a-z]"
)
_ADJACENT_LETTERS = re.compile(rf"{_MARKUP}([A-J]{{2,6}}){_CLOSING}(?:[.。]|\s*\Z)")
_LABEL = re.compile(rf"{_MARKUP}{_NAMED}{_MARKUP}(\d\d?|[A-Z])(?=[)}}*]|\.(?!\d)|[ \t]*(?:\n|\Z))")
_LEADING = re.compile(r"^[ *]{0,9}\(?([A-Z])[).:]", re.MULTILINE)
_BRACKETED = re.compile(r"\([A-Z]\)")
# A letter on its own that is not an English word, unit or symbol in a formula.
_LONE = re.compile(
    r"(?<![A-Za-z0-9\u00c0-\u024f°'\u2019_^\\/])(?<!\d )(?![AI] (?!(?:is|or|and)\b)[A-Za-z])"
    rf"[A-J]{_WORD_END}(?![_^(]|\.[A-Za-z]| ?[=+])"
)
_AS_OPTION = re.compile(r"(?:(?<!\w)\(|\*\*|\n|(?i:option|choice) |选项)\Z")
_DENIED_BEFORE = re.compile(
    rf"(?:not|n't|\bneither|\bnor|\brules? out|\beliminates?|不是|排除|\bunlikely to)"
    r"(?: be| think)?"
    rf"{_MARKUP}{_NAMED}{_MARKUP}\Z",
    re.IGNORECASE,
)
_DENIED_AFTER = re.compile(
    r" ?(?:(?:is|are)(?: also)?(?: not|n't| incorrect| wrong| false)|不[对對正是]|错|錯)"
)
_CHOSEN_BEFORE = re.compile(
    r"(?:\b(?:is|are|be|it's|so|thus|therefore|hence|think|take|pick|choose|select|with|to|matches"
    rf"|leaves)\b|[是为為选選])[,:]?{_MARKUP}{_NAMED}{_MARKUP}\Z",
    re.IGNORECASE,
)
_CHOSEN_AFTER = re.compile(
    r"[^.\n]{0,80}?\b(?:is|are|seems|would be)(?: therefore)?(?: the)? "
    r"(?:correct|right|best|closest|most|true|answer)\b| ?正[确確]"
)
_FINISHED = re.compile(r"[.!。][*$)\"'\u201d]{0,3}\Z|\*\*\Z")
_LONGEST_CONCLUSION = 400
# After a few-shot prompt, a chat model may go on to list the answers to the prompt's questions.
_ALL_ANSWERS = re.compile(
    r"^Now\b.{0,60}?(?:\b(?:all|each|these)\b.{0,20}?\b(?:answers|questions?)\b|总结)", re.MULTILINE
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
    if text.startswith("N/A", first.start("letter")):
        return None
    letter, end, is_hedge = first["letter"], first.end(), False
    is_bare = first.end("letter") == end
    if is_bare and (letter.islower() or letter in "AI") and _ORDINARY_WORD.match(text, end):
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
    if (adjacent := _ADJACENT_LETTERS.match(line)) and len(set(adjacent[1])) == len(adjacent[1]):
        return _as_answer(list(adjacent[1]))
    found = _letters_at(line, 0)
    return found[0] if found else None


def _in_line(line: str) -> Answer | None:
    line = _cleaned(first_sentence(line))
    bracketed = _BRACKETED.search(line)
    found = bracketed and _letters_at(line, bracketed.start())
    return found[0] if found else None


def _opening(text: str) -> Answer | None:
    """Read a first line that is only letters, or is the only option that the text lists."""
    text = _cleaned(text)
    line = _cleaned(text.partition("\n")[0])
    found, options = _letters_at(line, 0), _LEADING.findall(text)
    is_bare = (found and not line[found[1] :].strip(" .*)。")) or _ADJACENT_LETTERS.fullmatch(line)
    is_option = _LEADING.match(text) and len(set(options)) == 1
    return _at_start(line) if is_bare or is_option else None


def _fallback(text: str) -> Answer | None:
    """Read the letter that the last sentences choose, or the only option that the text names.

    A text that stops in the middle of a sentence was probably cut off, and has chosen nothing.
    """
    text = _cleaned(text)
    is_one_sentence = first_sentence(text) == text and len(text) < 100
    named, chosen, end = dict[str, Answer](), None, 0
    for match in deque(_LONE.finditer(text), 100):
        if match.start() < end or not (found := _letters_at(text, match.start())):
            continue
        (answer, end), before = found, text[max(match.start() - 40, 0) : match.start()]
        if _DENIED_BEFORE.search(before) or _DENIED_AFTER.match(text, end):
            continue
        if is_one_sentence or _AS_OPTION.search(before):
            named[answer.text] = answer
        is_last_line = before.rstrip(" (*").endswith("\n") and not text[end:].strip(" .*)")
        is_chosen = _CHOSEN_BEFORE.search(before) or _CHOSEN_AFTER.match(text, end) or is_last_line
        if is_chosen and len(text) - end < _LONGEST_CONCLUSION:
            chosen = answer
            if end == len(text):
                return chosen
    if not (len(text) < 40 and is_one_sentence) and not _FINISHED.search(text):
        return None
    return chosen or (next(iter(named.values())) if len(named) == 1 else None)


_READERS = Readers(_at_start, _at_start, _in_line, _opening, _fallback)


def read(text: str) -> Answer | None:
    if (summary := _ALL_ANSWERS.search(text)) and statements(text[: summary.start()]):
        text = text[: summary.start()]
    return read_answer(text, _READERS)


def with_letters(text: str, labels: Sequence[str]) -> str:
    """Replace an option's own label, such as 2, by its letter wherever it is the whole answer."""
    letters = dict(zip(labels, ascii_uppercase, strict=False))
    shown = set(letters.values())
    for start in [*(one.content_start for one in reversed(statements(text))), 0]:
        if (found := _LABEL.match(text, start)) and found[1] in letters.keys() - shown:
            text = text[: found.start(1)] + letters[found[1]] + text[found.end(1) :]
    return text


def read_target(text: str) -> Answer | None:
    """Read a target. A number is an option's index, counted from 0."""
    if index := re.fullmatch(r"(\d{1,2})(?:\.0)?", text.strip(), re.ASCII):
        return _as_answer([letter]) if (letter := ascii_uppercase[int(index[1]) :][:1]) else None
    return read_answer(text, _READERS._replace(fallback=lambda _: None))
