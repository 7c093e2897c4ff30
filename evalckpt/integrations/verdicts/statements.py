"""Where an output states its answer. Every method reads it from here.

All of this takes time in proportion to the text: no pattern can run far and fail, and only the last
few statements are looked at, each for a bounded length.
"""

import re
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

_MOST_STATEMENTS = 20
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
_LIST = re.compile(r"1[.)] .*\n\s*\**2[.)] ", re.DOTALL)  # of the steps that lead to the answer
_DENIAL = re.compile(r"(?:not|never|neither)\b|n't", re.IGNORECASE)
_QUOTED = re.compile(r'"((?:[^"\\]|\\.){0,500})"\s{0,9}(?:[,}]|$)')
_WRAPPER = re.compile(
    r"\\(?:text(?:bf|it|rm|normal)?|math(?:bf|rm|it|sf)|mbox|bold|bm)\s?\{([^{}]*)\}"
)


class Statement(NamedTuple):
    text: str
    is_box: bool  # whether it holds the answer alone, and not a line that begins with it


class Stated(NamedTuple):
    """What a method has read. With no `value`, it is an answer of another kind, or a hedge."""

    text: str
    value: object = None
    is_hedge: bool = False


def without_reasoning(text: str) -> str:
    """A block that is never closed was cut off. One never opened was begun by the prompt."""
    kept, start, is_inside = list[str](), 0, False
    for tag in _REASONING.finditer(text):
        if tag.lastgroup:
            kept, start, is_inside = kept if is_inside else [], tag.end(), False
        elif not is_inside:
            kept.append(text[start : tag.start()])
            is_inside = True
    return "".join(kept if is_inside else [*kept, text[start:]]).strip()


def unwrapped(text: str) -> str:
    """Without LaTeX's commands for type faces."""
    for _ in range(3):
        text = _WRAPPER.sub(r" \1", text)
    return text.strip()


def _boxed(text: str, opening: re.Match[str]) -> str | None:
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
    return reversed(deque(pattern.finditer(text), _MOST_STATEMENTS))


def statements(text: str) -> list[Statement]:
    """The last comes first."""
    found: list[tuple[int, Statement]] = []
    for opening in _last(_BOX, text):
        inner = (_boxed(text, opening) or "").strip()
        if inner and not _BOX.search(inner):
            found.append((opening.end(), Statement(inner, True)))
    for phrase in _last(_PHRASE, text):
        lead_in = _LEAD_IN.match(text, phrase.end())
        start = lead_in.end() if lead_in else phrase.end()
        following = text[start : start + _LONGEST_LINE]
        line = "" if _LIST.match(following) else following.partition("\n")[0].strip()
        if '"' in phrase[0] and (quoted := _QUOTED.match(line)):  # a member of JSON
            found.append((phrase.end(), Statement(quoted[1].replace("\\\\", "\\"), False)))
        elif line and not _DENIAL.match(line) and not _BOX.search(line):
            found.append((phrase.end(), Statement(line, False)))
    return [statement for _, statement in sorted(found, reverse=True)]


def stated(
    text: str,
    in_box: Callable[[str], Stated | None],
    at_start: Callable[[str], Stated | None],
    in_line: Callable[[str], Stated | None],
    in_text: Callable[[str], Stated | None],
) -> Stated | None:
    """The last box, or line that goes straight on with an answer. Failing that, the last line that
    has one further on, and then whatever `in_text` makes of the whole."""
    found = statements(text)
    for statement in found:
        if reading := (in_box if statement.is_box else at_start)(statement.text):
            return reading
    lines = (statement.text for statement in found if not statement.is_box)
    return next(filter(None, map(in_line, lines)), None) or in_text(text)


def first_sentence(line: str) -> str:
    return re.split(r"(?<=[^\s.])[.!?][*_]{0,2}\s|。", line, maxsplit=1)[0]
