"""Formats and prints messages, escaping users' strings so that they cannot control a terminal."""

import re
import sys
import warnings
from collections import Counter
from collections.abc import Sequence
from contextvars import ContextVar
from decimal import Decimal

ON_COMMAND_LINE = ContextVar("evalckpt_on_command_line", default=False)
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape control characters, bidirectional overrides and lone surrogates."""
    return _UNSAFE.sub(lambda match: ascii(match.group())[1:-1], text)


def encodable(text: str) -> str:
    """Escape lone surrogates, which UTF-8 cannot encode."""
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def brief(text: str, width: int = 100) -> str:
    """One printable line of at most `width` characters.

    A longer text loses its middle, since names and paths often differ only at their ends.
    """
    is_huge = len(text) > width * 8
    line = _one_line(f"{text[: width * 4]}...{text[-width * 4 :]}" if is_huge else text)
    tail = width // 3
    return line if len(line) <= width else f"{line[: width - tail - 3]}...{line[-tail:]}"


def briefs(texts: Sequence[str], width: int = 100) -> list[str]:
    """Shorten each text with `brief`, except different texts that would then look the same."""
    lines = {text: brief(text, width) for text in texts}
    uses = Counter(lines.values())
    return [lines[text] if uses[lines[text]] == 1 else _one_line(text) for text in texts]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def task_or_scorer(name: str) -> str:
    """Return "task" for an empty name, and otherwise, for example, "scorer 'exact'"."""
    return f"scorer {name!r}" if name else "task"


def amount(number: float, name: str) -> str:
    """Format an amount of usage, such as "$1.20" or "3,000 tokens"."""
    if name != "usd":
        return f"{number:,.10g} {brief(name, 60)}"
    return f"${number:,.2f}" if number >= 0.1 or not number else f"${Decimal(f'{number:.3g}'):f}"


def keyword(name: str, in_python: str = "", as_flag: str = "") -> str:
    """Spell a setting as the reader would type it: as a flag or as a Python keyword."""
    if ON_COMMAND_LINE.get():
        return f"--{name.replace('_', '-')} {as_flag}".strip()
    return f"{name}={in_python}"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def table(rows: Sequence[Sequence[str]]) -> str:
    """Align the columns. The last is never shortened, since its width moves no other column."""
    *first, last = list(zip(*rows, strict=True)) or [()]
    columns = [*(briefs(column, 200) for column in first), list(map(_one_line, last))]
    widths = [max(map(len, column), default=0) for column in columns]
    cells = zip(*columns, strict=True)
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def print_out(text: str) -> None:
    """Print to stdout, escaping the characters that its encoding lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def tell(message: str) -> None:
    """Print a note to stderr. A closed pipe or terminal is ignored, so it cannot stop a run."""
    try:
        print(printable(message), file=sys.stderr, flush=True)
    except (OSError, ValueError):
        return


def warn(message: str) -> None:
    """Issue a warning that points at the user's own line, however deep in evalckpt it arises."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("evalckpt."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)
