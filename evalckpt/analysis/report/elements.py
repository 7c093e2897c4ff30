"""Writes texts, tables and notes as HTML, for the headings of the page."""

from collections.abc import Iterable, Mapping
from html import escape

from evalckpt.analysis.overview import Overview
from evalckpt.analysis.report import charts
from evalckpt.text import printable

Links = Mapping[tuple[int, int], str]  # from a table's row and column to the name of a report


def text_html(words: str) -> str:
    return escape(printable(words))


def table_html(rows: list[list[str]], links: Links | None = None) -> str:
    def cell(row: int, column: int, words: str) -> str:
        name, tag = (links or {}).get((row, column)), "td" if row else "th"
        content = charts.link(printable(words), run=name) if name else text_html(words)
        return f'<{tag} dir="auto">{content}</{tag}>'

    lines = (
        "".join(cell(r, c, words) for c, words in enumerate(row)) for r, row in enumerate(rows)
    )
    return (
        f'<div class="wide"><table><tr>{"</tr><tr>".join(lines)}</tr></table></div>' if rows else ""
    )


def notes_html(notes: Iterable[str], css_class: str = "note") -> str:
    """Render notes as paragraphs. An indented note is a line of a diff, and keeps its spaces."""
    classes = (
        (note, "difference" if note.startswith(" ") else css_class) for note in notes if note
    )
    return "".join(f'<p class="{name}">{text_html(note)}</p>' for note, name in classes)


def front_html(overview: Overview, verdict: str, links: Links) -> str:
    """A folder's front page. Each of the table's `links` leads to `#run=NAME`."""
    title, table, notes = overview
    return (
        f"<h1>{text_html(title)}</h1>{notes_html([verdict], 'verdict')}"
        f"{table_html(table, links)}{notes_html(note for note in notes if note != verdict)}"
    )
