"""Finds where an output states its answer: in a box, or after a phrase like "the answer is".

The time taken is linear in the text's length. No pattern can scan far and then fail, and only the
last few statements are examined, each up to a fixed length.
"""

import re
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

_MAX_STATEMENTS = 20
_LONGEST_BOX, _LONGEST_LINE = 2000, 500
_REASONING = re.compile(
    r"<(?P<close>/)?(?:think|thinking|thought|reasoning|scratchpad|seed:think)>"
    r"|\[(?P<shut>/)?THINK\]|<\|begin_of_thought\|>|<\|channel\|>analysis"
    r"|(?P<end><\|end_of_thought\|>|<\|channel\|>final<\|message\|>)",
    re.IGNORECASE,
)
_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-z])\s{0,3}|<answer>|<\|begin_of_box\|>")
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
    r"|(?:correct|right|best) (?:option|choice|letter)s? (?:is|are)\b:?|故选|故選"
    r"|^####(?= ?[-$]{0,2}\d[\d,./]{0,30}(?: ?[^\s\d.]{1,20})? {0,3}\r?$)"
    r"|^#{1,4} (?:final )?answer\s{0,3}$",
    re.IGNORECASE | re.MULTILINE,
)
_LEAD_IN = re.compile(r"(?:[\s:*_>]|\\[\[\]]\s){0,40}")
_NUMBERED_LIST = re.compile(r"1[.)] .*\n\s*\**2[.)] ", re.DOTALL)  # the steps towards an answer
_DENIAL = re.compile(r"(?:not|never|neither)\b|n't", re.IGNORECASE)
_QUOTED = re.compile(r'"((?:[^"\\]|\\.){0,500})"\s{0,9}(?:[,}]|$)')
_WRAPPER = re.compile(
    r"\\(?:text(?:bf|it|rm|normal)?|math(?:bf|rm|it|sf)|mbox|bold|bm)\s?\{([^{}]*)\}"
)


class Statement(NamedTuple):
    """A place where an output states an answer."""

    text: str
    is_box: bool  # True: the text is the answer alone. False: it is the rest of a line.


class Answer(NamedTuple):
    """An answer that a method has read. `value` is None for a hedge or the wrong kind of answer."""

    text: str
    value: object = None
    is_hedge: bool = False  # whether it offers alternatives, as in "3 or 4"


def without_reasoning(text: str) -> str:
    """Remove reasoning blocks, such as `<think>...</think>`.

    A block that is never closed was cut off, and runs to the end. A block that is never opened was
    begun by the prompt, and runs from the start.
    """
    kept, start, is_inside = list[str](), 0, False
    for tag in _REASONING.finditer(text):
        if tag.lastgroup:
            kept, start, is_inside = kept if is_inside else [], tag.end(), False
        elif not is_inside:
            kept.append(text[start : tag.start()])
            is_inside = True
    return "".join(kept if is_inside else [*kept, text[start:]]).strip()


def unwrapped(text: str) -> str:
    """Remove LaTeX's font commands, keeping their content."""
    for _ in range(3):
        text = _WRAPPER.sub(r" \1", text)
    return text.strip()


def _boxed(text: str, opening: re.Match[str]) -> str | None:
    """The content of the box that begins at `opening`, or None if the box is not closed."""
    rest = text[opening.end() : opening.end() + _LONGEST_BOX]
    if opening[0].startswith("<"):
        return rest[: end.start()] if (end := _BOX_END.search(rest)) else None
    if not rest.startswith("{"):  # `\boxed 5`
        return re.split(r"[$\s]", rest, maxsplit=1)[0]
    depth = 0
    for brace in _BRACE.finditer(rest):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return rest[1 : brace.start()]
    return None


def _last(pattern: re.Pattern[str], text: str) -> Iterator[re.Match[str]]:
    return reversed(deque(pattern.finditer(text), _MAX_STATEMENTS))


def statements(text: str) -> list[Statement]:
    """The statements in a text, from last to first."""
    found: list[tuple[int, Statement]] = []
    for opening in _last(_BOX, text):
        inner = (_boxed(text, opening) or "").strip()
        if inner and not _BOX.search(inner):
            found.append((opening.end(), Statement(inner, True)))
    for phrase in _last(_PHRASE, text):
        lead_in = _LEAD_IN.match(text, phrase.end())
        start = lead_in.end() if lead_in else phrase.end()
        following = text[start : start + _LONGEST_LINE]
        line = "" if _NUMBERED_LIST.match(following) else following.partition("\n")[0].strip()
        if '"' in phrase[0] and (quoted := _QUOTED.match(line)):  # a JSON field
            found.append((phrase.end(), Statement(quoted[1].replace("\\\\", "\\"), False)))
        elif line and not _DENIAL.match(line) and not _BOX.search(line):
            found.append((phrase.end(), Statement(line, False)))
    return [statement for _, statement in sorted(found, reverse=True)]


def find_answer(
    text: str,
    in_box: Callable[[str], Answer | None],
    at_start: Callable[[str], Answer | None],
    in_line: Callable[[str], Answer | None],
    in_text: Callable[[str], Answer | None],
) -> Answer | None:
    """Find a text's answer with a method's four readers, each of which may return None.

    First comes the last statement that is a box (`in_box`) or a line that starts with an answer
    (`at_start`). Next comes the last line with an answer further on (`in_line`), and finally the
    whole text (`in_text`).
    """
    found = statements(text)
    for statement in found:
        if answer := (in_box if statement.is_box else at_start)(statement.text):
            return answer
    lines = (statement.text for statement in found if not statement.is_box)
    return next(filter(None, map(in_line, lines)), None) or in_text(text)


def first_sentence(line: str) -> str:
    return re.split(r"(?<=[^\s.])[.!?][*_]{0,2}\s|。", line, maxsplit=1)[0]
