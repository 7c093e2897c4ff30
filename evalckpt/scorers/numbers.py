"""Reads a number, in any script or in LaTeX."""

import re
import unicodedata
from collections import deque
from fractions import Fraction
from typing import Any

from evalckpt.scorers.reading import Answer, Readers, opening_line, read_answer
from evalckpt.scorers.statements import first_sentence, unwrapped

_SIGNS = str.maketrans("\u2212\uff0d\uff0e\u066b\u066c\uff0f\u2044\uff1d", "--..,//=")
_VULGAR = re.compile("[\u00bc-\u00be\u2150-\u215e]")
_NORMALISATIONS: list[tuple[re.Pattern[str], Any]] = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\{,\}|,\\! ?", ","),
        (r"(?<=\d)(?:\\[,; !]|[~\u00a0\u2009\u202f])(?=\d{3}(?!\d))", ","),
        (r"\^ ?\{?\\circ\}?|\\(?:left|right|displaystyle|degree|quad|!)|\\(?=[$%])", ""),
        (r"\\phantom\{[^{}]{0,9}\}|\^\{? ?(?:st|nd|rd|th)\}?", ""),
        (r"(?<![\d.])\d{1,3}(?:\.\d{3}){2,9}(?![\d.]\d)", lambda match: match[0].replace(".", ",")),
        # A comma is a decimal mark if it cannot separate thousands or the items of a list.
        (
            r"(?<![\d,.(\[{])(\d{1,3}(?:\.\d{3}){0,9}|\d{4,20}),(\d{1,2}|(?<=\b0,)\d{3,20})"
            r"(?![\d)\]]|[,.]\d)",
            lambda match: f"{match[1].replace('.', '')}.{match[2]}",
        ),
        (r"\\[,;: ()\[\]]|~", " "),
        (r"(?:(?<=[A-Za-z]{2})|(?<=[ \d]m))(?:\^\{?[23]\}?|[²³])", ""),  # a unit's exponent
        (r"\\[dtc]?frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
        (r"\\[dtc]?frac ?(\d)\{", r"\\frac{\1}{"),
        (r"\\[dtc]?frac(\{[^{}]{1,30}\})(\d)", r"\\frac\1{\2}"),
        (r"(?<!\S)\u2013(?=\d)", "-"),
    ]
]
_PLAIN = r"(?:\d{1,3}(?:(?:,\d{2}){0,9}(?:,\d{3}){1,30}|(?: \d{3}){1,9})(?!\d)|\d+)(?:\.\d+)?"
SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12, "万": 4, "亿": 8, "億": 8}
_PART = rf" ?-? ?{_PLAIN} ?"
_NUMBER = re.compile(
    r"(?P<minus>(?<![A-Za-z\d)\]}])-(?:[$€£¥]| (?=\\))?)?(?<!\d)(?:"
    rf"(?:(?P<whole>\d{{1,9}}) ?)?\\[dtc]?frac ?\{{(?P<top>{_PART})\}} ?\{{(?P<bottom>{_PART})\}}"
    r"|(?<![/.,])(?:(?P<units>\d{1,9}) )?(?P<over>\d{1,30})/(?P<under>\d{1,30})(?![/\d]|[.,]\d)"
    rf"|(?P<digits>{_PLAIN}|(?<![\w.])\.\d+)"
    r"(?:[eE](?P<power>[-+]?\d{1,4})\b"
    r"| ?(?:\\times|\\cdot|[\u00d7x*]) ?10\^\{?(?P<tens>-?\d{1,4})\}?)?"
    rf")(?: {{0,2}}(?P<scale>(?i:{'|'.join(SCALES)}))s?(?![a-z]))?"
)
_MAX_DIGITS = 1000
# Text before or after a number that makes it part of something else, such as a root or a power.
_BEFORE = re.compile(r"(?:(?:\\sqrt(?:\[\d\])?|\\[dtc]?frac|[√^]|[A-Za-z\d]_)[{(]?|\}\{) ?\Z|\d:\Z")
_AFTER = re.compile(r" ?(?:\\(?:sqrt|pi)|[√π^²³⁴])|:\d|k\b")
DENIED = re.compile(r"(?:not|n't)(?: be| equal to)? [$*]{0,2}\Z")
_BETWEEN = re.compile(r"\bbetween [$*]{0,2}\Z", re.IGNORECASE)
_AND = re.compile(r"[\w$*% ]{1,12}\band [$*]{0,2}")
_INEXACT = re.compile(r"(?:(?:more|less|fewer|greater) than|\$?[\d.,]{1,20} to) \$?[\d.,]{0,20}\d")
_OPERATOR = re.compile(r"(?:[-+*/^=()\u00d7÷$ ]|\\times|\\cdot|\\div|x ){1,12}")
_OR = re.compile(r"[\s,$*%]{0,6}(?:or|oder|ou|o|или|或者?|または)[\s$*]{0,6}", re.IGNORECASE)
_START = re.compile(
    r"(?:[\s$€£¥₹*_(\"'`≈]|\\approx|about|approximately|exactly|[A-Za-z] ?=){0,9}", re.IGNORECASE
)
_PLACEHOLDER = re.compile(
    r"(?:[\W_]|your|final|the|answer|number|result|here){0,30}", re.IGNORECASE
)
_NOT_A_UNIT = re.compile(r"\\[A-Za-z]|[+^√π<>≤≥!]|\b[xyz]\b|\0[abinxyz]\b")


def _spelled_out(match: re.Match[str]) -> str:
    return " " + unicodedata.normalize("NFKC", match[0])


def _cleaned(text: str) -> str:
    text = _VULGAR.sub(_spelled_out, unwrapped(text)).translate(_SIGNS)
    for pattern, replacement in _NORMALISATIONS:
        text = pattern.sub(replacement, text)
    return text.replace("  ", " ")


def _fraction(digits: str | None) -> Fraction:
    return Fraction(re.sub("[ ,]", "", digits or "0"))


def _before(match: re.Match[str]) -> str:
    return match.string[max(match.start() - 16, 0) : match.start()]


def _value(match: re.Match[str]) -> Fraction | None:
    """The matched number's value, or None if it is too long or only part of an expression."""
    text, (start, end) = match.string, match.span()
    is_part = _BEFORE.search(_before(match)) or _AFTER.match(text, end)
    if is_part or end - start > _MAX_DIGITS:
        return None
    if match["digits"]:
        value = _fraction(match["digits"]) * Fraction(10) ** int(
            match["power"] or match["tens"] or 0
        )
    elif bottom := _fraction(match["bottom"] or match["under"]):
        value = _fraction(match["top"] or match["over"]) / bottom
        if value < 1:  # Only a proper fraction can be part of a mixed number, as in "2 1/2".
            value += _fraction(match["whole"] or match["units"])
    else:
        return None
    value *= Fraction(10) ** SCALES.get((match["scale"] or "").lower(), 0)
    return -value if match["minus"] else value


def _as_answer(match: re.Match[str], neighbour: re.Match[str] | None = None) -> Answer:
    """The matched number as an answer. With a `neighbour`, it may be a hedge or a range."""
    value, text = _value(match), match.string
    if neighbour and value is not None and (other := _value(neighbour)) is not None:
        first, second = sorted((match, neighbour), key=lambda one: one.start())
        is_same = other in (value, value * 100, value / 100)  # as in "0.75 or 75%"
        gap = text[first.end() : second.start()]
        is_range = _BETWEEN.search(_before(first)) and _AND.fullmatch(gap)
        if not is_same and (is_range or _OR.fullmatch(gap)):
            return Answer(text[first.start() : second.end()], is_hedge=True)
    around = text[max(match.start() - 12, 0) : match.end() + 12]
    return Answer(match[0] if value is not None else around, value)


def in_box(text: str) -> Answer | None:
    """Read a box, which must hold one number and at most its unit.

    Returns None if the box only repeats a prompt's placeholder, such as "your answer".
    """
    side = _cleaned(text).rpartition("=")[2].removeprefix(r" \approx")
    side = re.sub(r"\A\s*-\s+", "-", side).strip().removeprefix("+")
    if not (numbers := list(_NUMBER.finditer(side))):
        return None if _PLACEHOLDER.fullmatch(side) else Answer(text)
    if numbers[1:]:
        either = _as_answer(numbers[0], numbers[1])
        is_either_or = _OR.fullmatch(side, numbers[0].end(), numbers[1].start()) and not numbers[2:]
        return either if is_either_or else Answer(text)
    rest = f"{side[: numbers[0].start()]}\0{side[numbers[0].end() :]}"
    return Answer(text) if _NOT_A_UNIT.search(rest) else Answer(text, _value(numbers[0]))


def _in_line(line: str) -> Answer | None:
    """Read the sentence's first number or, if that begins a calculation, the result after "="."""
    line = _cleaned(first_sentence(line))
    if not (numbers := list(_NUMBER.finditer(line))):
        return None
    last, is_complete = 0, True
    while numbers[last + 1 :]:
        between = line[numbers[last].end() : numbers[last + 1].start()]
        sign = between.strip("()$ ").replace("**", "")
        if not (sign and _OPERATOR.fullmatch(between)) or (sign == "=" and "(" in between):
            break
        last, is_complete = last + 1, "=" in between
    if not is_complete:
        return Answer(line[numbers[0].start() : numbers[last].end()])
    if inexact := _INEXACT.match(line):
        return Answer(inexact[0], is_hedge=True)
    return _as_answer(numbers[last], next(iter(numbers[last + 1 :]), None))


def _at_start(line: str) -> Answer | None:
    cleaned = _cleaned(line)
    start = _START.match(cleaned)
    return _in_line(line) if start and _NUMBER.match(cleaned, start.end()) else None


def _opening(text: str) -> Answer | None:
    """Read a first paragraph that is one number, with at most a word for its unit."""
    line = opening_line(text)
    is_heading = line != text and re.match(r"\W*\d\. ", line)
    if is_heading or len(line) > 40 or len(line.split()) > 2:
        return None
    answer, alone = _at_start(line), in_box(line)
    return answer if answer and alone and alone.value is not None else None


def _fallback(text: str) -> Answer | None:
    """Read the last number that the text does not deny."""
    numbers = deque(_NUMBER.finditer(_cleaned(text)), 10)
    last = [number for number in numbers if not DENIED.search(_before(number))][-2:]
    return _as_answer(last[-1], last[0] if len(last) > 1 else None) if last else None


def read(text: str) -> Answer | None:
    def in_line(line: str) -> Answer | None:
        """Skip an opening "Answer:" with more numbers after it: it heads a worked solution."""
        before, _, after = text.partition(first_sentence(line))
        return None if len(before) < 16 and re.search(r"\d", after) else _in_line(line)

    return read_answer(text, Readers(in_box, _at_start, in_line, _opening, _fallback))


def read_target(text: str) -> Answer | None:
    """Read a target: a worked solution like an output, and anything else as one number."""
    alone = in_box(text) if len(text) < 200 else None
    if alone and alone.value is not None:
        return alone
    answer = read(text)
    words = re.findall(r"(?<![\\A-Za-z{])[^\W\d_]{3,}", text[:2000])
    is_solution = len(words) > 3 or re.search(r"\n\D{0,9}[\d,.]+\Z", text)
    is_stated = answer and not answer.is_fallback and answer.text != opening_line(text)
    return answer if is_solution or is_stated else alone
