"""Describes a run in a few lines, which are the same for a terminal, a notebook and a report."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from html import escape
from typing import Any, NamedTuple

from evalckpt import text
from evalckpt.analysis.metrics import MetricValue
from evalckpt.analysis.summary import ScoreSummary
from evalckpt.analysis.unfinished import marked
from evalckpt.records.schema import MONEY, Key
from evalckpt.store.read.view import Counts

_SHOWN_KEYS = 8
_MOST_EXTRA_DIGITS = 8  # Beyond these, two figures differ only by floating-point error.
_INDENTED = ' style="white-space:pre-wrap;font-family:monospace"'
_MARKUP = re.compile(
    r"[\\`*\[\]<>|&~#$@!]|(?<![^\W_])_|_(?![^\W_])|://|(?<=www)\.|^[-+]\s|(?<=^\d)[.)] "
)


class Overview(NamedTuple):
    """A title, a table and notes, which `as_text`, `as_html` and `as_markdown` render."""

    title: str
    table: list[list[str]]  # The first row is the heading.
    notes: list[str]


class Shown(ABC):
    """A base for objects that print, and appear in a notebook, as their overview."""

    @abstractmethod
    def _overview(self) -> Overview: ...

    def __repr__(self) -> str:
        return as_text(self._overview())

    def _repr_html_(self) -> str:
        return as_html(self._overview())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))


def number(value: float | None, sign: str = "", more_digits: int = 0) -> str:
    """Format a number for a table. With `sign="+"`, a positive one has a plus sign."""
    if value is None:
        return "-"
    if value and not 1e-3 <= abs(value) < 1e9:
        return f"{value:{sign}.{3 + more_digits}g}"
    digits = 0 if type(value) is int else 4 if abs(value) < 10 else 2
    return f"{value:{sign},.{_digits_needed(value, digits + more_digits, 1)}f}"


def _digits_needed(value: float, digits: int, *bounds: float) -> int:
    """Add digits until a value near a bound does not round to it: 99.96% must not read 100.0%."""
    while digits < 15 and abs(value) not in bounds and abs(round(value, digits)) in bounds:
        digits += 1
    return digits


def percent(share: float, more_digits: int = 0) -> str:
    return f"{share * 100:.{_digits_needed(share * 100, 1 + more_digits, 0, 100)}f}%"


def figure(value: float | None, is_share: bool, more_digits: int = 0) -> str:
    """Format a value: as a percentage for a yes/no score, and otherwise as a number."""
    if is_share and value is not None:
        return percent(value, more_digits)
    return number(value, more_digits=more_digits)


def points(difference: float, is_share: bool, more_digits: int = 0) -> str:
    """Format the size of a difference: in percentage points for a yes/no score."""
    return figure(abs(difference), is_share, more_digits).replace("%", " points")


def digits_to_tell_apart(value: float, limit: float, is_share: bool) -> int:
    """Return the `more_digits` that keep a value which misses a limit from reading as the limit."""

    def differ(more: int) -> bool:
        return figure(float(value), is_share, more) != figure(float(limit), is_share, more)

    return next(filter(differ, range(_MOST_EXTRA_DIGITS)), 0)


def score_text(score: ScoreSummary) -> str:
    """Format a score, as "3 of 4 (75.0%)" if it is yes/no.

    With uneven repeats the mean is not that ratio, so only the percentage is given.
    """
    if score.mean is None or score.yes is None:
        return number(score.mean)
    if abs(score.yes / score.n - score.mean) > 1e-12:
        return percent(score.mean)
    return f"{score.yes:,} of {score.n:,} ({percent(score.mean)})"


def costs(seconds: float | None, usage: Mapping[str, float]) -> str:
    """Format a duration and usage, with money first among the usage."""
    amounts = [
        text.amount(usage[n], n) for n in sorted(usage, key=lambda name: name != MONEY) if usage[n]
    ]
    if seconds is not None:
        amounts.insert(0, f"{seconds * 1000:.0f} ms" if seconds < 0.1 else text.duration(seconds))
    return ", ".join(amounts)


def usage_table(split: Mapping[str, Any]) -> list[list[str]]:
    """Tabulate `Run.usage_by`. A model's spending also counts in the task's or a scorer's."""
    payers = {"the task": split["task"]}
    payers |= {
        f"the {kind} {n}": usage for kind in ("scorer", "model") for n, usage in split[kind].items()
    }
    rows = [[payer, costs(None, usage)] for payer, usage in payers.items() if any(usage.values())]
    return [["spent by", "amount"], *rows] if rows else []


def interval(low: float | None, high: float | None, sign: str = "") -> str:
    return "-" if low is None else f"{number(low, sign)} to {number(high, sign)}"


def progress(counts: Counts, unit: str = "") -> str:
    total = "an unknown total" if counts.total is None else f"{counts.total:,}"
    if unit:
        total += f" of {unit}" if counts.total is None else f" {unit}"
    return f"{counts.done:,} of {total} done, {counts.failed:,} failed, {counts.pending:,} pending"


def state_text(state: str) -> str:
    why_unknown = "its writer is on another machine, or writes to a bucket"
    return f"{state}: {why_unknown}" if state == "unknown" else state


def key_list(keys: Collection[Key]) -> str:
    shown = ", ".join(text.brief(repr(key), 30) for key in list(keys)[:_SHOWN_KEYS])
    return shown + (f" and {len(keys) - _SHOWN_KEYS:,} more" if len(keys) > _SHOWN_KEYS else "")


def left_out(score: ScoreSummary) -> str:
    """List the results that a score's mean leaves out, such as "2 failed, 1 pending"."""
    names = ("failed", "pending", "unscored", "not_applicable")
    parts = [f"{score[name]:,} {name.replace('_', ' ')}" for name in names if score[name]]
    return ", ".join(parts) or "none"


def score_table(
    summary: Mapping[str, ScoreSummary],
    metrics: Mapping[str, MetricValue] | None = None,
    is_partial: bool = False,
) -> list[list[str]]:
    rows = [
        [
            name,
            marked(number(s.mean), is_partial or s.pending > 0),
            number(s.stderr),
            interval(s.low, s.high),
            f"{s.n:,}",
            left_out(s),
        ]
        for name, s in summary.items()
    ]
    rows += [
        [
            f"{name} (metric)",
            marked(number(m.value), is_partial),
            number(m.stderr),
            interval(m.low, m.high),
            f"{m.n:,}",
            "",
        ]
        for name, m in (metrics or {}).items()
    ]
    return [["score", "mean", "stderr", "95% interval", "n", "left out"], *rows] if rows else []


def repeat_rates(
    score: ScoreSummary, is_lower_better: bool, form: Callable[[float], str], ks: list[int]
) -> list[str]:
    """Name and format the shares of examples that repeats give, with pass@k for each of `ks`.

    Where lower is better, a "yes" is no pass, so the words say only what was counted.
    """
    name = '"yes" at least once in {}:' if is_lower_better else "pass@{}"
    rates = [f"{name.format(k)} {form(score.pass_at_k[k])}" for k in ks]
    if vote := score.majority:
        span = f"{form(vote.low)} to {form(vote.high)}"
        rates.append(f"maj@{vote.k} {form(vote.mean)} (95% interval {span})")
    if score.pass_all is not None:
        always = '"yes" every time:' if is_lower_better else "right every time"
        rates.append(f"{always} {form(score.pass_all)}")
    return rates


def pass_rates(summary: Mapping[str, ScoreSummary], lower_is_better: Collection[str]) -> list[str]:
    return [
        f"{name}: {', '.join(rates)}"
        for name, score in summary.items()
        if (rates := repeat_rates(score, name in lower_is_better, number, list(score.pass_at_k)))
    ]


def directions(lower_is_better: list[str]) -> list[str]:
    return [f"Lower is better for {', '.join(lower_is_better)}."] if lower_is_better else []


def unsure_readings(fallbacks: int, conflicts: int) -> str:
    """Say how many verdicts rest on a fallback, and how many outputs state two answers."""
    rest, state = "rests" if fallbacks == 1 else "rest", "states" if conflicts == 1 else "state"
    parts = [f"{text.count(fallbacks, 'verdict')} {rest} on a fallback"] if fallbacks else []
    if conflicts:
        parts.append(f"{text.count(conflicts, 'output')} {state} two different answers")
    return ", and ".join(parts)


def as_text(overview: Overview) -> str:
    table = text.table(overview.table).split("\n") if overview.table else []
    lines = [overview.title, *(f"  {line}" for line in [*table, *overview.notes])]
    return text.printable("\n".join(lines))


def _html(words: str) -> str:
    # In a notebook, MathJax would typeset the text between two dollar signs.
    return escape(text.printable(words)).replace("$", "<span>$</span>")


def as_html(overview: Overview) -> str:
    rows = [
        "".join(f"<{tag}>{_html(cell)}</{tag}>" for cell in row)
        for position, row in enumerate(overview.table)
        for tag in ["td" if position else "th"]
    ]
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    table = f'<div style="overflow-x:auto"><table>{body}</table></div>' if rows else ""
    notes = "".join(
        f"<div{_INDENTED * note.startswith(' ')}>{_html(note)}</div>" for note in overview.notes
    )
    return f"<div><p><b>{_html(overview.title)}</b></p>{table}{notes}</div>"


def markdown_text(words: str) -> str:
    """Escape text with HTML entities, since a backslash does not stop GitHub's autolinking."""
    line = text.printable(" ".join(words.split()))
    line = _MARKUP.sub(lambda match: f"&#{ord(match[0][0])};{match[0][1:]}", line)
    return line.replace("&#64;", "&#64;&#8203;")


def markdown_table(rows: list[list[str]]) -> list[str]:
    """The lines of a Markdown table. The cells must be escaped already."""
    heading, *body = (f"| {' | '.join(row)} |" for row in rows)
    return [heading, "|---" * len(rows[0]) + "|", *body]


def as_markdown(overview: Overview) -> str:
    cells = [list(map(markdown_text, row)) for row in overview.table]
    table = [*markdown_table(cells), ""] if cells else []
    notes = [
        f"{'  ' * note.startswith(' ')}- {markdown_text(note)}" for note in overview.notes if note
    ]
    return "\n".join([f"**{markdown_text(overview.title)}**", "", *table, *notes, ""])
