"""Reads the verdict in a judge's reply, and disregards any that the judge has only quoted.

A verdict follows a prefix such as "Verdict:", or has a line to itself. Prose is never read, since
"Output B, however, is wrong" and "Yes, I can help" only begin like verdicts.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from evalckpt.scorers.judge.prompt import OUTPUT_NAMES, output_tag
from evalckpt.scorers.reading import split_at_reasoning_tags, without_reasoning

_NUMBER = r"-?\d{1,9}(?:\.\d{1,9})?"
_NOUN = "(?:output|response|answer|assistant|option|model)"
_ONE_OF_TWO = rf"(?:{_NOUN} ?)?\(?[ab]\)?|{_NOUN} ?[12]|(?:the )?(?:first|second)(?: {_NOUN})?"
_SIDES = {"a": "A", "1": "A", "first": "A", "b": "B", "2": "B", "second": "B"}
_TIE = r"(?:a )?tie|equal|draw|a ?= ?b"
_MARK_PREFIXES = "score|rating|mark|grade"
_COLON = r" ?(?:[:=>]|[-\u2013\u2014] )"
_DASH = r"(?!(?<=[a-z])-[a-z])[-\u2013\u2014]"  # but not the hyphen of "no-one"
# A value must end its clause. So "yes or no", "no errors" and "3-4" are not values.
_END = (
    r"(?=\]\]| ?[\]>)]{0,2} ?"
    rf"(?:$|[.,;!](?!\d)|[(}}]|</|{_DASH} ?(?![\d ])|(?:because|since)\b|verdict:))"
)
# What leads from one value to another, as in "yes, no", "3, maybe 4" and "yes, but actually no".
_CHANGE_OF_MIND = r" ?(?:[,;(-]|\.\.\.) ?(?:(?:or|but|wait|actually|rather|maybe|perhaps),? ){0,3}"
_REFUSAL = re.compile(r"\bi(?: can ?not| cant| wont| will not|(?: a)?m (?:unable|not able))\b")
_ASK_FOR_THE_FORM = (
    'The judge must end with the line that its prompt asks for, which begins with "Verdict". Say '
    "so in the rubric, or use a model that follows instructions more closely."
)


class Unreadable(Exception):
    """A reply has no certain verdict. `problem` completes "The judge's reply ..."."""

    def __init__(self, problem: str, advice: str = "") -> None:
        super().__init__(problem)
        self.problem, self.advice = problem, advice


class Answers(NamedTuple):
    """The verdicts that a judge is asked to choose from. The patterns match lower case."""

    value_of: Callable[[str], Any]  # may raise `Unreadable`
    after_prefix: str  # a verdict that follows a prefix
    as_line: str  # one that is clear as the first or the last line of a longer reply
    as_reply: str  # one that is clear as the whole reply
    prefixes: str  # words that stand in place of "verdict"
    choices: str  # what a prefix may repeat in brackets, as in "Verdict (1-5):"


def _is_yes(text: str) -> bool:
    if text not in ("yes", "true", "no", "false"):
        raise Unreadable(
            f'gives the verdict "{text}" in place of yes or no',
            'That could mean either, since a rubric may ask "Is it right?" or "Is it wrong?". End '
            'the rubric with a sentence such as "Say yes if it passes, and no if it fails."',
        )
    return text in ("yes", "true")


_YES_OR_NO = "yes|no|true|false|pass(?:ed)?|fail(?:ed)?|(?:in)?correct"
YES_OR_NO = Answers(_is_yes, _YES_OR_NO, _YES_OR_NO, _YES_OR_NO, _MARK_PREFIXES, "yes(?:/| or )no")


def _side(text: str) -> str:
    """Return "A", "B" or "tie". MT-Bench's judges write a tie as `[[C]]`."""
    if re.fullmatch(f"{_TIE}|c", text):
        return "tie"
    words = re.findall(r"[a-z]+|\d", re.sub(f"the |{_NOUN}", " ", text))
    return _SIDES[words[0]]


_FINDING = rf"{_TIE}|a ?>>? ?b|b ?>>? ?a|(?:{_ONE_OF_TWO}) (?:is better|is the better one|wins)"
A_OR_B = Answers(
    _side,
    after_prefix=rf"{_FINDING}|c(?=\]\])|{_ONE_OF_TWO}",
    as_line=_FINDING,  # In a longer reply, a line "Output A" may be a heading.
    as_reply=f"{_FINDING}|{_ONE_OF_TWO}|[12]",
    prefixes="winner|better|preferred",
    choices="a(?:/| or )b(?:(?:/| or )tie)?",
)


def marks(low: float, high: float) -> Answers:
    def value_of(text: str) -> float:
        mark, *out_of = map(float, re.findall(_NUMBER, text))
        if not low <= mark <= high or out_of not in ([], [high]):
            raise Unreadable(f"gives the mark {text}, which is not from {low:g} to {high:g}")
        return int(mark) if mark.is_integer() else mark

    mark = rf"{_NUMBER}(?: ?\(?(?:/|out of) ?{_NUMBER}\)?|(?![ ,(]*(?:/|out of|on a)))"
    least, most = (re.escape(f"{end:g}") for end in (low, high))
    span = rf"{least} ?(?:[-\u2013]|to) ?{most}|out of {most}"
    return Answers(value_of, mark, mark, mark, _MARK_PREFIXES, span)


class _Form(IntEnum):
    """How a verdict is stated. Of the forms that a reply has, only the lowest-numbered counts."""

    WITH_CODE = 1  # "Verdict CODE: yes"
    AS_ASKED = 2  # "Verdict: yes" or "[[yes]]"
    OTHER_PREFIX = 3  # "Score: 4"
    VAGUE_PREFIX = 4  # "Answer: yes", which may be the judge's answer to the example's question
    BARE = 5  # a line that is only "Yes."


class _Statement(NamedTuple):
    form: _Form
    verdict: str  # empty if a prefix is followed by something else
    text: str
    start: int

    @property
    def meaning(self) -> tuple[_Form, float | str]:
        """The form and the verdict, which are the same for "Score: 5" and "Score: 5/5"."""
        mark = re.match(_NUMBER, self.verdict)
        return self.form, float(mark[0]) if mark else self.verdict


def _plain(text: str) -> str:
    """Return the text in lower case, without the marks of Markdown and the quotes of JSON.

    A first sentence that is only "Yes." or "No." gets a line to itself.
    """
    text = unicodedata.normalize("NFKC", text).casefold()
    text = re.sub("[*`\"'#\u2018\u2019\u201c\u201d\u200b-\u200d\u2060\ufeff]", "", text)
    lines = (" ".join(line.replace("_", " ").split()).lstrip("> ") for line in text.splitlines())
    return re.sub(r"^(yes|no)\. (?!\d)", "\\1.\n", "\n".join(filter(None, lines)))


def _words(text: str) -> list[str]:
    return re.findall(r"\w+|[\[(/]", text)


def _statements(text: str, answers: Answers, code: str) -> Iterator[_Statement]:
    """Yield everything in a `_plain` text that reads like a verdict."""
    one = f"(?:{answers.after_prefix})"
    # A value on the next line must fill that line, which may otherwise begin a list.
    space = rf"(?:\n(?=[\[<(]{{0,2}}{one}[\]>)]{{0,2}}\.?$)| ?)"
    opening = rf"{space}(?:[\[(]|<(?=.{{1,40}}>)){{0,2}} ?"  # An unclosed "<" means "less than".
    value = rf"(?P<verdict>{one})(?!{_CHANGE_OF_MIND}{one}(?:$| or\b|[.)!]|, )){_END}"
    choices = rf"(?: ?\((?:{answers.choices})\))?"
    clause = r"(?:^|(?<=[.{,<]) ?)(?:- )?(?:(?:final|overall|my|the) ){0,2}"
    prefixes = {
        _Form.WITH_CODE: rf"verdict\W{{0,3}}{code}{choices}[^\w\n<-]{{0,3}}(?:- )?",
        _Form.AS_ASKED: rf"\bverdict{choices}(?:{_COLON}| is\b:?|$)|\[(?=\[{one}\]\])",
        _Form.OTHER_PREFIX: rf"{clause}(?:decision|judge?ment|{answers.prefixes}){choices}"
        rf"(?:{_COLON}|(?: output| one)? is\b:?)",
        _Form.VAGUE_PREFIX: rf"{clause}(?:answer|result|choice){_COLON}",
    }
    for form, prefix in prefixes.items():
        for found in re.finditer(rf"(?:{prefix})(?:{opening}{value})?", text, re.MULTILINE):
            if found["verdict"] or form <= _Form.AS_ASKED:
                yield _Statement(form, found["verdict"] or "", found[0], found.start())
    line = rf"^(?:therefore, |so,? |overall, )?[\[(]?({answers.as_reply})[\])]?[.!]?$"
    for found in re.finditer(line, text, re.MULTILINE):
        yield _Statement(_Form.BARE, found[1], found[0], found.start())


class VerdictReader:
    """Reads replies about some outputs. `code` is a word that the outputs cannot contain."""

    def __init__(self, answers: Answers, outputs: Sequence[str], code: str) -> None:
        self._answers, self._code = answers, code
        texts = list(map(_plain, outputs))
        self._output_words = " ".join(["", *_words("\n".join(texts)), ""])
        # A tag such as "</think>" in a quoted output hides a part of the reply. The rest of the
        # output can then look like a verdict on its own line, so each part is checked too.
        parts = {part for output in outputs for part in split_at_reasoning_tags(output)}
        parts.update(map(without_reasoning, outputs))
        self._in_outputs = {
            one.meaning
            for text in {*texts, *map(_plain, parts.difference(outputs))}
            for one in _statements(text, answers, code)
            if one.verdict
        }

    @property
    def needs_code(self) -> bool:
        """Whether a verdict that lacks the code might be a quotation from an output."""
        return bool(self._in_outputs) or "verdict" in self._output_words

    def _may_be_quoted(self, statement: _Statement) -> bool:
        words = _words(statement.text)
        is_in_output = len(words) > 1 and " ".join(words) in self._output_words
        return is_in_output or statement.meaning in self._in_outputs

    def _without_prompt(self, text: str) -> str:
        """Remove the parts of the prompt that a reply repeats together with their tags."""
        for tag in ("rubric", "example", *(output_tag(name, self._code) for name in OUTPUT_NAMES)):
            before, _, rest = text.partition(f"<{tag}>")
            if f"</{tag}>" in rest:
                text = f"{before}\n{rest.partition(f'</{tag}>')[2]}"
        return text

    def read(self, reply: str) -> Any:
        """Return the value of the reply's verdict, or raise `Unreadable`."""
        text = _plain(without_reasoning(self._without_prompt(reply.casefold())))
        found = list(_statements(text, self._answers, self._code))
        own = [one for one in found if not (one.verdict and self._may_be_quoted(one))]
        has_quotation = len(own) < len(found)
        form = min((one.form for one in own), default=_Form.BARE)
        if form <= _Form.OTHER_PREFIX:
            own = [one for one in own if one.form is form and one.verdict]
        elif _REFUSAL.search(text) or not self._has_clear_place(own, text):
            own = []
        values = {self._answers.value_of(one.verdict) for one in own}
        if len(values) > 1:
            raise Unreadable("has verdicts that conflict")
        if not values and has_quotation:
            problem = "has no verdict, except one that may be quoted from the output"
            raise Unreadable(problem, _ASK_FOR_THE_FORM)
        if not values:
            raise Unreadable("has no verdict", _ASK_FOR_THE_FORM)
        return values.pop()

    def _has_clear_place(self, statements: list[_Statement], text: str) -> bool:
        """Whether some statement with a vague prefix, or none, stands where a verdict would."""
        last_line = text.rstrip("}\n").rfind("\n") + 1  # JSON may end with a line for its brace.
        # After a question or a colon, the last line may answer something other than the rubric.
        is_dependent = text[:last_line].endswith(("?\n", ":\n"))
        for one in statements:
            is_last = one.start + len(one.text) > last_line and not is_dependent
            if one.text == text or (one.form is _Form.VAGUE_PREFIX and is_last):
                return True
            is_line = one.form is _Form.BARE and re.fullmatch(self._answers.as_line, one.verdict)
            if is_line and (is_last or one.start == 0):
                return True
        return False
