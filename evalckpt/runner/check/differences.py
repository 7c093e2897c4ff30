"""Compares a request or an output with the saved one, and tells an edit from mere variation.

Both sides are flattened to `Parts`, such as the model's name or one message. A part that differs
has been edited, unless it differs only by dates, random ids or the order of its words, or is not
the same from one trial to the next.
"""

import difflib
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from evalckpt.records.encoding import digest
from evalckpt.text import brief

Parts = dict[str, str]  # texts, by the name that messages show

_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
_PREFIX = r"\b(?:[A-Za-z]+[_-])?"  # as in "req_" or "session-"
# Text that is likely to differ from one day or one process to the next.
_VARYING = re.compile(
    "|".join(
        [
            _PREFIX + r"[0-9a-fA-F]{8}(?:-?[0-9a-fA-F]{4}){3}-?[0-9a-fA-F]{12}\b",  # a UUID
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
_MASK = "\0"
_TOKEN = re.compile(r"\d+(?:\.\d+)?|\w+|[^\w\s]|\s+")
_DURATION = re.compile(
    r"(time|latency|seconds|secs|elapsed|duration|ttft|_ms|_s)\]?$", re.IGNORECASE
)
_ID = re.compile(r"(^|[._])id$")
_MOST_LINES, _MOST_PARTS, _WIDTH = 6, 4, 120


def flattened(value: Any, name: str) -> Parts:
    """Return the texts and numbers in a value of JSON's types, by their paths."""
    if isinstance(value, dict) and value:
        inner = ((f"{name}.{key}" if name else str(key), one) for key, one in value.items())
    elif isinstance(value, list) and value:
        inner = ((f"{name}[{number}]", one) for number, one in enumerate(value))
    else:
        return {name: value if isinstance(value, str) else json.dumps(value)}
    return {path: text for key, one in inner for path, text in flattened(one, key).items()}


def request_parts(model: str, settings: Any, messages: Sequence[Any]) -> Parts:
    parts = {"model": model} | (flattened(settings, "") if settings else {})
    parts["model"], roles = model, Counter[str]()
    for message in messages:
        role = str(message.get("role"))
        roles[role] += 1
        name = f"{role} message" + f" {roles[role]}" * (roles[role] > 1)
        rest = {key: one for key, one in message.items() if key not in ("role", "content") and one}
        parts |= flattened(message.get("content") or "", name) | (
            flattened(rest, name) if rest else {}
        )
    # The ids of tool calls say nothing, and some libraries make them up.
    return {
        name: text for name, text in parts.items() if not ("message" in name and _ID.search(name))
    }


def _masked(name: str, text: str | None) -> str | None:
    if text is None or name in ("model", "seed"):  # A model's name may end in a date.
        return text
    if name.startswith("output") and _DURATION.search(name):
        return _MASK
    return _VARYING.sub(_MASK, text)


def _words(name: str, text: str | None) -> list[str] | None:
    masked = _masked(name, text)
    return None if masked is None else sorted(_TOKEN.findall(masked))


class Pair(NamedTuple):
    """A saved request or output, and what a trial has made in its place."""

    old: Parts
    new: Parts

    def differing(self) -> list[str]:
        return [
            name for name in {**self.old, **self.new} if self.old.get(name) != self.new.get(name)
        ]

    def _unexplained(self) -> list[str]:
        """Return the parts that differ by more than dates and ids."""
        names = []
        for name in self.differing():
            old, new = _masked(name, self.old.get(name)), _masked(name, self.new.get(name))
            # A replayed response has no headers, so an id that was taken from one is missing.
            if old != new and not (old == _MASK and new in (None, "null", "", "None")):
                names.append(name)
        return names

    def is_shuffled(self) -> bool:
        """Whether the two have the same words, in another order."""
        names = self._unexplained()
        settings = [name for name in names if not re.search(r"[ \[]|^output", name)]
        old, new = (
            Counter(w for n in names for w in _words(n, side.get(n)) or ()) for side in self
        )
        return bool(names) and not settings and old == new

    def hash_of(self, names: list[str]) -> str:
        """Hash the new side of these parts, without what varies by itself."""
        return digest({name: _words(name, self.new.get(name)) for name in names})[:16]

    def edited(self) -> list[str]:
        return [] if self.is_shuffled() else self._unexplained()


def varying_parts(pairs: Sequence[Pair]) -> set[str]:
    """Return the parts whose words differ between trials of one request or output."""
    names = {name for pair in pairs for name in pair.new}
    return {
        n
        for n in names
        if any(_words(n, p.new.get(n)) != _words(n, pairs[0].new.get(n)) for p in pairs)
    }


def describe(pair: Pair, names: Sequence[str], prefix: str = "") -> Iterator[str]:
    """Yield lines such as `model: gpt-4o -> gpt-4o-mini`, or a prompt's changed lines."""
    for name in names[:_MOST_PARTS]:
        old, new = (side.get(name, "(not set)") for side in pair)
        label = prefix + brief(name)
        if "\n" not in old + new and len(old) + len(new) <= _WIDTH:
            yield f"{label}: {_shown(old)} -> {_shown(new)}"
            continue
        yield f"{label}:"
        lines = list(_changed_lines(old.split("\n"), new.split("\n")))
        yield from lines[:_MOST_LINES]
        if len(lines) > _MOST_LINES:
            yield f"  and {len(lines) - _MOST_LINES:,} more lines"
    if len(names) > _MOST_PARTS:
        yield f"and {len(names) - _MOST_PARTS:,} more differences"


def _shown(text: str) -> str:
    return brief(text if text and text == " ".join(text.split()) else repr(text), _WIDTH)


def _changed_lines(old: list[str], new: list[str]) -> Iterator[str]:
    before, after = ([_VARYING.sub(_MASK, line) for line in side] for side in (old, new))
    for kind, a, a_end, b, b_end in difflib.SequenceMatcher(None, before, after).get_opcodes():
        if kind != "equal":
            removed, added = old[a:a_end], new[b:b_end]
            # A long line is shown from shortly before the place where it begins to differ.
            pairs = enumerate(zip("".join(removed[:1]), "".join(added[:1]), strict=False))
            common = min(len("".join(removed[:1])), len("".join(added[:1])))
            start = next((place for place, (x, y) in pairs if x != y), common) - 30
            for sign, lines in (("-", removed), ("+", added)):
                for number, line in enumerate(lines):
                    is_cut = not number and start > 20
                    yield f"  {sign} {_shown(f'...{line[start:]}' if is_cut else line)}"
