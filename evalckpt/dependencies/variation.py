"""Tells text that varies by itself, such as today's date, from text that someone has written.

A date that appears in one of the project's files was written there, so a change to it is an edit.
"""

import datetime as dt
import re
from functools import cached_property

from evalckpt.dependencies.project import Project
from evalckpt.dependencies.surroundings import project_texts

MASK = "\0"  # stands in place of text that varies
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
_PREFIX = r"\b(?:[A-Za-z]+[_-])?"  # as in "req_" or "session-"
_UUID = _PREFIX + r"[0-9a-fA-F]{8}(?:-?[0-9a-fA-F]{4}){3}-?[0-9a-fA-F]{12}\b"
# Text that is likely to differ from one day or one process to the next.
VARYING = re.compile(
    "|".join(
        [
            _UUID,
            r"(?<![\d-])\d{4}[-/.]\d\d?[-/.]\d\d?(?!\d)T?",  # 2026-12-29
            r"\b\d\d?[-/.]\d\d?[-/.]\d{2,4}\b",  # 29/12/2026
            r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[APap][Mm]\b)?(?:Z|[+-]\d\d:?\d\d)?",  # 10:05
            rf"\b(?:{_DAY} (?:of )?{_MONTH}|{_MONTH} {{1,2}}{_DAY}\b)(?:,? \d{{4}})?",  # 29 Dec
            rf"\b{_MONTH} \d{{4}}",
            r"\b(?:Mon|Tues?|Wed(?:nes)?|Thu(?:rs)?|Fri|Sat(?:ur)?|Sun)(?:day)?\b",
            # a timestamp, or a long number that is not round
            r"(?<![\d.])(?:\d{8}[_-]\d{4,6}|\d{8,}(?<!0000))(?:\.\d+)?\b",
            _PREFIX + r"(?:0x)?(?=[a-f]*\d)(?=\d*[a-f])[0-9a-f]{6,}\b",  # a short hexadecimal id
            _PREFIX + r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{16,}\b",  # any long id
            r"\btmp[a-z0-9_]{8}\b",  # a temporary file
        ]
    )
)
_DAY_OF_A_YEAR = re.compile(r"\d{4}[-/.]\d\d?[-/.]\d\d?T?|[\w ,/.-]{4,20}[ /.-]\d{4}")
_READS_CLOCK = re.compile(r"\b(today|now|utcnow|strftime|ctime|asctime|uuid[14])\b")
# Code whose results may come in another order at each start. The last pattern is for a set.
_REORDERS = re.compile(
    r"random|shuffle|permutation|sample\(|\b(frozen)?set\(|listdir|scandir|iterdir|glob\("
    r"|as_completed|(?<![\w{\"'])\{\s*([\"'][^\"'\n]*[\"']\s*,|[^{}:]+ for )"
)
# A quick test, which spares most texts the search for `VARYING`.
_MAY_BE_DATED = re.compile(rf"20\d\d|\d[-/.]\d\d?[-/.]\d|day\b|{_MONTH} +\d|[0-9a-f]{{12}}")
_CONTEXT = 12  # characters on each side of a date, by which it is found in the project's files
_LONGEST_TEXT = 100_000


def _fields(date: str) -> list[str]:
    """Return the numbers and the shortened names in a date, so that its format does not matter."""
    return sorted(field.lstrip("0") for field in re.findall(r"\d+|[A-Z][a-z]{2}", date))


class Variation:
    """What can vary by itself in one project, today. The files are read on first use."""

    def __init__(self, project: Project) -> None:
        self._project = project

    @cached_property
    def _text(self) -> str:
        return "\n".join(project_texts(self._project))

    @cached_property
    def may_reorder(self) -> bool:
        """Whether the project seems to shuffle something, or to use a set."""
        return bool(_REORDERS.search(self._text))

    @cached_property
    def _reads_clock(self) -> bool:
        return bool(_READS_CLOCK.search(self._text))

    @cached_property
    def _days(self) -> list[dt.date]:
        """The dates that may be called today in some time zone."""
        return [dt.date.today() + dt.timedelta(days=days) for days in (-1, 0, 1)]

    @cached_property
    def _today(self) -> list[list[str]]:
        formats = "%Y %m %d", "%y %m %d", "%Y %b %d", "%b %d", "%b %Y", "%a"
        return [_fields(day.strftime(form)) for day in self._days for form in formats]

    def _is_today(self, text: str) -> bool:
        is_stamp = text[:8].isdigit() and any(f"{day:%Y%m%d}" == text[:8] for day in self._days)
        return is_stamp or _fields(text) in self._today

    def is_written(self, found: re.Match[str]) -> bool:
        """Whether a match of `VARYING` appears in one of the project's files.

        Today's date may be there by chance, as in a comment, so the text around it must be too.
        """
        if not self._is_today(found[0]):
            return found[0] in self._text
        before = found.string[max(0, found.start() - _CONTEXT) : found.start()].split("\n")[-1]
        after = found.string[found.end() : found.end() + _CONTEXT].split("\n")[0]
        return before + found[0] + after in self._text

    def _is_from_this_start(self, found: re.Match[str]) -> bool:
        if found[0].isalpha():  # A weekday is more often part of the data.
            is_likely = self._is_today(found[0]) and "%a" in self._text.lower()
        elif re.fullmatch(_UUID, found[0]):
            is_likely = "uuid" in self._text
        else:
            is_likely = self._is_today(found[0])
        return is_likely and not self.is_written(found)

    def is_dated(self, text: str) -> bool:
        """Whether the project seems to have put today's date or a new UUID into this text."""
        if not (3 <= len(text) <= _LONGEST_TEXT and _MAY_BE_DATED.search(text)):
            return False
        return self._reads_clock and any(map(self._is_from_this_start, VARYING.finditer(text)))

    def undated(self, text: str) -> str:
        """Mask the dates, times and ids in a text, except those that someone has chosen."""
        return VARYING.sub(lambda found: found[0] if self._is_chosen(found) else MASK, text)

    def _is_chosen(self, found: re.Match[str]) -> bool:
        """A day other than today comes from the clock only if the project calculates dates."""
        is_other_day = _DAY_OF_A_YEAR.fullmatch(found[0]) and not self._is_today(found[0])
        return self.is_written(found) or bool(is_other_day and not self._calculates_dates)

    @cached_property
    def _calculates_dates(self) -> bool:
        return bool(re.search(r"(time|relative)delta|DateOffset|\.shift\(", self._text, re.I))
