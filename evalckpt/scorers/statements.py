"""Finds where an output states an answer: in a box, or after a phrase like "the answer is".

The time taken is linear in the text's length. No pattern can scan far and then fail, and only the
last few statements are examined, each up to a fixed length.
"""

import re
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

_MAX_STATEMENTS = 20
_LONGEST_BOX, _LONGEST_LINE = 2000, 500
_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-z])\s{0,3}|<answer>|<\|begin_of_box\|>")
WORKED_SOLUTION = re.compile(r"\\boxed|\\fbox|\n####")  # a target that states its answer
_BOX_END = re.compile(r"</answer>|<\|end_of_box\|>")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_ANSWER = (
    "answer|answers|antwort|respuesta|réponse|resposta|risposta|ответ|jibu|jawaban|cevap|đáp án"
    "|উত্তর|उत्तर|సమాధానం|คำตอบ|الإجابة|الجواب|答案|答え|正解|回答|정답|답변|答"
)
_IS = (
    r"(?:(?:to (?:the|this|your) (?:question|problem) )?"
    r"(?:is|are|would be|should be|will be|must be)"
    r"|ist|lautet|es|est|é|è|ni|adalah)\b|是|为|為|は|은|는|คือ|হল|है|هي|هو"
)
_PHRASE = re.compile(
    rf"(?<![A-Za-z])(?:{_ANSWER})(?: (?:final|finale|correcta|correcte))?[*_\"'\s]{{0,4}}"
    rf"(?:(?:{_IS})[*_ ]{{0,3}}[:\uff1a]?|[:\uff1a=])"
    r"|(?:correct|right|best) (?:option|choice|letter)s? (?:is|are)\b:?"
    r"|(?:故|应该?|應該?|所以|因此|我)[选選][择擇]?(?![项項])"
    r"|^####(?= ?[-$]{0,2}\d[\d,./]{0,30}(?: ?[^\s\d.]{1,20})? {0,3}\r?$)"
    r"|^#{1,4} (?:final )?answer\s{0,3}$",
    re.IGNORECASE | re.MULTILINE,
)
_FINAL = re.compile(r'final|####|最[终終]|"', re.IGNORECASE)  # A quotation mark is JSON's.
# Words before a phrase which show that it only tests or supposes an answer.
_TENTATIVE = re.compile(
    r"(?:\b(?:if|whether|suppose|assume|assuming)(?: that)? (?:the|our|my)(?: \w+)?"
    r"|\b(?:this|that|wrong|incorrect|previous)"
    r"|\b(?:check|test|verify|confirm)\w{0,3} (?:the|our|my|your)(?: final)?|不) ?\Z",
    re.IGNORECASE,
)
# What may stand between the boxes of one answer that has several parts.
_BETWEEN_BOXES = re.compile(
    r"(?:[\s$*]|\\[()\[\]]|\\q?quad|\\text\{){0,9}"
    r"(?:(?P<either>,? ?or\b|或)|,? ?and\b|[,;和、\uff0c])"
    r"(?:[\s$*}]|\\[()\[\]]|\\q?quad){0,9}(?:[\w{}]{1,6} ?= ?\$?)?"
)
# Markup between a phrase and its answer. A ">" is markup only at the start of a line.
_LEAD_IN = re.compile(r"(?:\n> (?=[\w*$\\])|[\s:*_]|\\[\[\]]\s){0,40}")
_NUMBERED_LIST = re.compile(r"1[.)] .*\n\s*\**2[.)] ", re.DOTALL)  # the steps towards an answer
_DENIAL = re.compile(r"(?:not|never|neither)\b|n't", re.IGNORECASE)
_QUOTED = re.compile(r'"((?:[^"\\]|\\.){0,500})"\s{0,9}(?:[,}]|$)')
_WRAPPER = re.compile(
    r"\\(?:text(?:bf|it|rm|normal)?|math(?:bf|rm|it|sf)|mbox|bold|bm)\s?\{([^{}]*)\}"
)


class Statement(NamedTuple):
    """A place where an output states an answer."""

    start: int
    content_start: int
    end: int  # of the box, or of the phrase
    text: str  # a box's content, or the rest of the line after a phrase
    is_box: bool = False
    is_final: bool = False  # whether it is marked as the final answer, as a box is
    is_tentative: bool = False  # whether it only tests or supposes an answer


def unwrapped(text: str) -> str:
    """Remove LaTeX's font commands, keeping their content."""
    for _ in range(3):
        text = _WRAPPER.sub(r" \1", text)
    return text.strip()


def _box_at(text: str, opening: re.Match[str]) -> tuple[str, int] | None:
    """Return the content of a box and where it ends, or None if the box is not closed."""
    start = opening.end()
    rest = text[start : start + _LONGEST_BOX]
    if opening[0].startswith("<"):
        return (rest[: end.start()], start + end.end()) if (end := _BOX_END.search(rest)) else None
    if not rest.startswith("{"):  # `\boxed 5`
        content = re.split(r"[$\s]", rest, maxsplit=1)[0]
        return content, start + len(content)
    depth = 0
    for brace in _BRACE.finditer(rest):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return rest[1 : brace.start()], start + brace.end()
    return None


def _last(pattern: re.Pattern[str], text: str) -> deque[re.Match[str]]:
    return deque(pattern.finditer(text), _MAX_STATEMENTS)


def _boxes(text: str) -> list[Statement]:
    """Return the boxes. Neighbours joined by "and", "or" or a comma are one statement."""
    found: list[Statement] = []
    for opening in _last(_BOX, text):
        content, end = _box_at(text, opening) or ("", 0)
        if not (content := content.strip()) or _BOX.search(content):
            continue
        start = opening.start()
        if found and (joint := _BETWEEN_BOXES.fullmatch(text, found[-1].end, start)):
            start, earlier = found[-1].start, found.pop().text
            separator = " or " if joint["either"] else ", "
            content = content if content == earlier else earlier + separator + content
        found.append(Statement(start, opening.end(), end, content, is_box=True, is_final=True))
    return found


def _phrases(text: str) -> Iterator[Statement]:
    for phrase in _last(_PHRASE, text):
        lead_in = _LEAD_IN.match(text, phrase.end())
        start = lead_in.end() if lead_in else phrase.end()
        following = text[start : start + _LONGEST_LINE]
        line = "" if _NUMBERED_LIST.match(following) else following.partition("\n")[0].strip()
        if '"' in phrase[0] and (quoted := _QUOTED.match(line)):  # a JSON field
            line = quoted[1].replace("\\\\", "\\")
        elif _DENIAL.match(line) or _BOX.search(first_sentence(line)):
            continue
        if line:
            before = text[max(phrase.start() - 40, 0) : phrase.start()]
            is_final = bool(_FINAL.search(before[-6:] + phrase[0]))
            is_tentative = bool(_TENTATIVE.search(before))
            yield Statement(phrase.start(), start, start, line, False, is_final, is_tentative)


def statements(text: str) -> list[Statement]:
    """Return the statements in a text, in order."""
    return sorted([*_boxes(text), *_phrases(text)])


def unfinished_box(text: str) -> Statement | None:
    """Return the box in which a text was cut off, if any."""
    for opening in list(_last(_BOX, text))[-1:]:
        rest = text[opening.end() :]
        is_open = opening[0].startswith("\\") and not _box_at(text, opening)
        if is_open and len(rest) < _LONGEST_LINE and not re.search(r"[\n$]|\\[)\]]", rest):
            return Statement(*opening.span(), len(text), rest.removeprefix("{"), is_box=True)
    return None


def first_sentence(line: str) -> str:
    return re.split(r"(?<=[^\s.])[.!?][*_]{0,2}\s|。", line, maxsplit=1)[0]
