"""The rules by which every method reads an output, in the order in which they apply.

1. The answer ends where the model begins another question or turn.
2. Before that, the strongest statement counts. Of equally strong ones, the last counts.
3. With no statement, the output may open with a bare answer.
4. Failing that, the method guesses from the whole text, and the answer is marked as a fallback.
"""

import re
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

from evalckpt.scorers.statements import Statement, statements, unfinished_box

_THINK = "think|thinking|thought|reasoning|scratchpad|seed:think"
_REASONING = re.compile(
    rf"[<◁]\|?(?:(?P<close>/|end_(?:of_)?)|start_|begin_of_)?(?:{_THINK})\|?[>▷]"
    r"|\[(?P<shut>/)?THINK\]|<\|channel\|>analysis|(?P<end><\|channel\|>final<\|message\|>)",
    re.IGNORECASE,
)
# A base model goes on after its answer, with a question of its own or the next turn of a chat.
_NEW_TURN = re.compile(
    r"^[#* ]{0,5}(?:Q|Question|Problem|Instruction|Human|User|USER|Frage|Pregunta|Задача|Вопрос"
    r"|问题|問題|题目)(?P<number> \d{1,3})?\*{0,2} ?[:\uff1a]"
    r"|^\[(?:Question|INST)\]|^Question$|(?<=\. )Question:|^The following are multiple.choice"
    r"|<\|(?:im_end|im_start|endoftext|end_of_text|eot_id|user)\|>|<end_of_turn>|</s>",
    re.MULTILINE,
)
_MOST_TURNS = 5  # that are searched for the end of the answer
_PREAMBLE = re.compile(r"\A(?:Here|Sure|Let|Okay|Certainly|Of course|To solve|I will|I'll)\b|:\Z")
_LONGEST_PREAMBLE = 200
_CORRECTION = re.compile(
    r"\b(?:no[,.!]|wait|actually|sorry|oops|however|correction|mistake|wrong|instead|on second"
    r"|hmm|re(?:do|check|consider|calculat|-?evaluat))",
    re.IGNORECASE,
)


class Answer(NamedTuple):
    """An answer that a method has read. `value` is None for a hedge or the wrong kind of answer."""

    text: str
    value: object = None
    is_hedge: bool = False  # whether it offers alternatives, as in "3 or 4"
    is_fallback: bool = False
    other_values: tuple[object, ...] = ()  # of the other statements, which may or may not agree


Reader = Callable[[str], Answer | None]


class Readers(NamedTuple):
    """How one method reads each part of an output. A reader returns None if it finds no answer."""

    in_box: Reader
    at_start: Reader  # the line after a phrase, if it begins with an answer
    in_line: Reader  # such a line, if the answer comes further on
    opening: Reader  # a whole text, if it is a bare answer or opens with one
    fallback: Reader  # a whole text


class _Stated(NamedTuple):
    answer: Answer
    statement: Statement
    is_direct: bool  # whether it is a box, or the answer comes right after the phrase

    @property
    def strength(self) -> tuple[bool, bool, bool]:
        return not self.statement.is_tentative, self.is_direct, self.statement.is_final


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


def split_at_reasoning_tags(text: str) -> list[str]:
    return _REASONING.split(text)[:: _REASONING.groups + 1]


def _stated(text: str, readers: Readers) -> list[_Stated]:
    found = []
    for statement in statements(text):
        if answer := (readers.in_box if statement.is_box else readers.at_start)(statement.text):
            found.append(_Stated(answer, statement, True))
        elif not statement.is_box and (answer := readers.in_line(statement.text)):
            found.append(_Stated(answer, statement, False))
    return found


def _until_new_turn(text: str, readers: Readers) -> str:
    """Cut a text where a new question or turn follows the answer.

    A model may also repeat the question before it answers, or number questions of its own.
    """
    for turn in islice(_NEW_TURN.finditer(text), _MOST_TURNS):
        before = text[: turn.start()].strip()
        if turn["number"] == " 1":
            break
        if _stated(before, readers) or readers.opening(before):
            return before
        # A chat model sets a repeated question in Markdown, or introduces it.
        is_introduced = len(before) < _LONGEST_PREAMBLE and _PREAMBLE.search(before)
        if before and not (turn[0][0] in "#*" or is_introduced or _NEW_TURN.match(before)):
            return before
    return text


def _is_corrected(text: str, earlier: Statement, later: Statement) -> bool:
    return bool(_CORRECTION.search(text, earlier.end, later.start))


def _strongest(text: str, found: list[_Stated]) -> _Stated:
    """Return the statement that counts. After "no" or "wait", a weaker one can replace it."""
    best = found[0]
    for later in found[1:]:
        can_correct = later.is_direct and not later.statement.is_tentative
        if later.strength >= best.strength or (
            can_correct and _is_corrected(text, best.statement, later.statement)
        ):
            best = later
    return best


def read_answer(text: str, readers: Readers) -> Answer | None:
    """Apply the rules to a text that has no reasoning blocks."""
    text = _until_new_turn(text, readers)
    found, unfinished = _stated(text, readers), unfinished_box(text)
    if not found:
        if unfinished:
            return None
        if answer := readers.opening(text):
            return answer
        return (answer := readers.fallback(text)) and answer._replace(is_fallback=True)
    best = _strongest(text, found)
    if unfinished and unfinished.start > best.statement.start:
        is_repetition = best.statement.text.startswith(unfinished.text)
        if not is_repetition or _is_corrected(text, best.statement, unfinished):
            return None
    others = (one.answer.value for one in found if one.strength[:2] >= best.strength[:2])
    values = dict.fromkeys(value for value in others if value not in (None, best.answer.value))
    return best.answer._replace(is_fallback=best.statement.is_tentative, other_values=tuple(values))


def opening_line(text: str) -> str:
    """Return a text's first line if it is a paragraph by itself, and otherwise ""."""
    line, _, rest = text.partition("\n")
    return "" if rest.partition("\n")[0].strip() else line.strip()
