"""Text for terminals: users' strings stay text, and numbers read alike everywhere."""

import re
import sys
import warnings
from collections.abc import Sequence
from contextvars import ContextVar
from decimal import Decimal

ON_COMMAND_LINE = ContextVar("evalckpt_on_command_line", default=False)
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey or choke on."""
    return _UNSAFE.sub(lambda match: ascii(match.group())[1:-1], text)


def encodable(text: str) -> str:
    """Spell out lone surrogates, which UTF-8 cannot hold."""
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def brief(text: str, width: int = 100) -> str:
    """One printable line of at most `width` characters."""
    line = printable(" ".join(text[: width * 4].split()))
    return line if len(line) <= width else line[: width - 3] + "..."


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def amount(number: float, name: str) -> str:
    """Of one kind of usage, such as "$1.20" or "3,000 tokens"."""
    if name != "usd":
        return f"{number:,.10g} {brief(name, 60)}"
    return f"${number:,.2f}" if number >= 0.1 or not number else f"${Decimal(f'{number:.3g}'):f}"


def keyword(name: str, in_python: str = "", as_flag: str = "") -> str:
    """A keyword and its value, as whoever reads the message would type them."""
    if ON_COMMAND_LINE.get():
        return f"--{name.replace('_', '-')} {as_flag}".strip()
    return f"{name}={in_python}"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[brief(cell, 200) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def print_out(text: str) -> None:
    """Print to stdout, and spell out what its encoding lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def tell(message: str) -> None:
    """Print a note to stderr. A closed pipe or terminal must not cost a run."""
    try:
        print(printable(message), file=sys.stderr, flush=True)
    except (OSError, ValueError):
        return


def warn(message: str) -> None:
    """A warning that points at the user's own line, however deep in the package it arises."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("evalckpt."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)
