"""Reads an answer that is a few words."""

import re
import unicodedata

from evalckpt.scorers.reading import Answer, Readers, opening_line, read_answer
from evalckpt.scorers.statements import WORKED_SOLUTION, first_sentence, unwrapped

_EDGES = " *_`$\"'\u201c\u201d\u2018\u2019«»「」"
_EMPHASIS = re.compile(r"\*\*|__|`|\\[()\[\]]")
_SPACE_BY_A_SIGN = re.compile(r"(?<!\w) | (?!\w)")
_LETTER = re.compile(r"\(([a-z])\)")
_YES_OR_NO = re.compile(
    r"(yes|no|true|false)[,.;!](?!\d|(?:.{0,200}[,.;!])?(?:yes|no|true|false)\b)"
)  # before a reason
_MOST_WORDS = 8  # in a bare answer


def _normalised(text: str) -> str:
    """Remove what does not count: case, spacing, markup and a final full stop."""
    text = unicodedata.normalize("NFKC", unwrapped(text)).casefold().replace("\u2019", "'")
    text = " ".join(_EMPHASIS.sub("", text).split()).strip(_EDGES)
    return _SPACE_BY_A_SIGN.sub("", text.removesuffix(".").removesuffix("。").strip(_EDGES))


def _words(*texts: str, is_target: bool = False) -> Answer | None:
    """An answer whose value is the set of its possible readings. Any one of them may match."""
    forms = frozenset(filter(None, map(_normalised, texts)))
    forms |= {found[1] for found in map(_LETTER.fullmatch, forms) if found}
    forms |= {found[1] for found in map(_YES_OR_NO.match, forms) if found and not is_target}
    return Answer(texts[0], forms) if forms else None


def _opening(text: str) -> Answer | None:
    """Read a text of one short line."""
    return _words(text) if "\n" not in text and len(text.split()) <= _MOST_WORDS else None


_READERS = Readers(
    in_box=_words,
    at_start=lambda _: None,  # Any words can follow "the answer is", so a box is always stronger.
    in_line=lambda line: _words(line, first_sentence(line)),
    opening=_opening,
    fallback=lambda text: _words(text, text.rpartition("\n")[2], opening_line(text)),
)


def read(text: str) -> Answer | None:
    return read_answer(text, _READERS)


def read_target(text: str) -> Answer | None:
    """Read a target: a worked solution like an output, and anything else as it is."""
    return read(text) if WORKED_SOLUTION.search(text) else _words(text, is_target=True)
