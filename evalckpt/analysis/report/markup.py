"""Styles Markdown without changing it: every character stays in its place, and markers turn faint.

Nobody can tell for sure whether a model meant `**` as bold or as a power. So the functions that
find Markdown return only tags and their positions, and `rendered` puts those between slices of the
escaped text. A wrong guess costs a wrong style, never a character. No tag holds any of the text, so
the HTML can neither run nor load anything.
"""

import re
from collections.abc import Iterable, Iterator
from html import escape
from itertools import pairwise

Span = tuple[int, int]
Tags = Iterator[tuple[int, str]]  # each tag with its position in the text, in order

_LONGEST = 100_000  # A longer text is not styled.
_BLOCK = re.compile(
    r"""^(?:
      (?P<fenced>(?P<opening>[ ]*(?P<fence>`{3,}|~{3,})[^`~^\n]*\n)
        (?P<code>(?s:.*?))(?P<closing>^[ ]*(?P=fence)[`~]*[ ]*$|\Z))
    | (?P<formula>[ ]*(?:\$\$[^`$]*\$\$|\\\[(?:[^`\\]|\\[^\[\]])*\\\]))
    | (?P<table>(?=.*\|).*\n(?=.*\|)(?=.*-)[ |:-]+$(?:\n(?=.*\|).*)*)
    # "#### 18" at the end is an answer, and one hash right above a line is usually a comment.
    | (?P<heading>(?P<hashes>\#{2,6}[ ]|\#[ ](?=.*\n(?:\n|[-*][ ]))).+(?=\n\s*\S))
    | (?P<quote>>[ ].*)
    | (?P<item>[ ]*(?:[-*+]|\d+[.)])[ ].+)
    )""",
    re.MULTILINE | re.VERBOSE,
)
_INLINE = re.compile(
    r"""
      (?<!`)(?P<ticks>``?)(?P<code>[^`\n]+)(?P=ticks)(?!`)
    | (?P<formula>\$[^\s$][^$\n]*(?<=\S)\$(?!\d)|\\\((?:[^\\\n]|\\[^()\n])*\\\))
    | (?<![\w*)\]\\/])\*{2,3}(?P<strong>[^\s*/](?:[^*\n]|\*(?!\*))*)(?<![\s(/])\*{2,3}(?![\w*(])
    | (?<![^\s(])\*(?P<em>[^\s*./,][^*\n]*)(?<![\s(/])\*(?![\w*(])
    """,
    re.ASCII | re.VERBOSE,
)
_CELL_BORDERS = (re.compile(r"(?<=\s)\|(?=\s)"), re.compile(r"(?<!\\)\|"))


def _element(name: str, span: Span, inner: Iterable[tuple[int, str]] = (), css: str = "") -> Tags:
    yield span[0], f'<{name} class="{css}">' if css else f"<{name}>"
    yield from inner
    yield span[1], f"</{name}>"


def _marker(start: int, end: int) -> Tags:
    return _element("span", (start, end), css="marker")


def _inline(text: str, start: int, end: int) -> Tags:
    """Find code, bold and italics. Formulas are left alone."""
    for match in _INLINE.finditer(text, start, end):
        if (name := match.lastgroup) and name != "formula":
            span = match.span(name)
            yield from _marker(match.start(), span[0])
            yield from _element(name, span, () if name == "code" else _inline(text, *span))
            yield from _marker(span[1], match.end())


def _cells(text: str, row: Span, columns: int) -> list[Span] | None:
    """Split a row so that each cell begins with its bar. Returns None if no split fits the table.

    Bars between spaces are tried first, which keeps `P(A|B)` in one cell.
    """
    line = text[row[0] : row[1]]
    first, last = row[1] - len(line.lstrip()), row[0] + len(line.rstrip()) - 1
    for border in _CELL_BORDERS:
        bars = [at for bar in border.finditer(text, *row) if first < (at := bar.start()) < last]
        if len(bars) == columns - 1:
            return list(pairwise([row[0], *bars, row[1]]))
    return None


def _cell(text: str, name: str, start: int, end: int, is_last: bool) -> Tags:
    left = start + text.startswith("|", start)
    right = max(left, end - (is_last and text.endswith("|", start, end)))
    inner = [*_marker(start, left), *_inline(text, left, right), *_marker(right, end)]
    return _element(name, (start, end), inner)


def _table(text: str, span: Span) -> Tags:
    """Lay out a table. One with rows of different lengths gets a fixed-width font instead."""
    lines = list(re.compile(".+").finditer(text, *span))
    columns = len(re.findall("-+", lines[1][0]))
    rows = [cells for line in lines if (cells := _cells(text, line.span(), columns))]
    if len(rows) < len(lines):
        return _element("pre", span)
    tags: list[tuple[int, str]] = []
    for number, (line, cells) in enumerate(zip(lines, rows, strict=True)):
        name = "td" if number else "th"
        inner = [tag for cell in cells for tag in _cell(text, name, *cell, cell is cells[-1])]
        tags += _element("tr", line.span(), inner, "marker" if number == 1 else "")
    return _element("table", span, tags)


def _block(text: str, match: re.Match[str]) -> Tags:
    start, end = span = match.span()
    if match["fenced"]:
        code = match.span("code")
        inner = [*_marker(start, code[0]), *_element("code", code), *_marker(code[1], end)]
        yield from _element("pre", span, inner)
    elif match["table"]:
        yield from _table(text, span)
    elif match["heading"]:
        title = match.end("hashes")
        yield from _element("h4", span, [*_marker(start, title), *_inline(text, title, end)])
    elif match["quote"]:
        yield from _element("blockquote", span, _inline(text, start, end))
    elif match["item"]:
        yield from _element("span", span, _inline(text, start, end), "item")


def _tags(text: str) -> Tags:
    done = 0
    for match in _BLOCK.finditer(text):
        yield from _inline(text, done, match.start())
        yield from _block(text, match)
        done = match.end()
    yield from _inline(text, done, len(text))


def rendered(text: str) -> str | None:
    """The whole text as styled HTML, or None if nothing in it looks like Markdown."""
    if len(text) > _LONGEST:
        return None
    parts, done = [], 0
    for position, tag in _tags(text):
        parts += [escape(text[done:position], quote=False), tag]
        done = max(done, position)
    if not parts:
        return None
    return f'<div class="text">{"".join(parts)}{escape(text[done:], quote=False)}</div>'
