"""Writes one self-contained HTML page for a run, a comparison or a suite.

The examples are embedded as compressed blocks, which the modules in `script/` unpack and draw.
Users' text reaches the page only as escaped HTML, as sanitised Markdown, or as JSON that the script
inserts as text. The page's content security policy forbids every request and every other script.
"""

import json
import re
from base64 import b64encode
from collections.abc import Callable, Iterable, Mapping, Sequence
from hashlib import sha256
from html import escape
from importlib.resources import files
from string import Template
from typing import BinaryIO

from evalckpt.analysis.overview import Overview, pass_rates
from evalckpt.analysis.plain import to_plain
from evalckpt.analysis.report import capacity, charts, images
from evalckpt.analysis.report.model import Report
from evalckpt.analysis.report.packing import Contents, pack
from evalckpt.text import printable

Links = Mapping[tuple[int, int], str]  # from a table's row and column to the name of a report

_MODULES = ("dom", "address", "reports", "search", "values", "filters", "list", "example", "main")


def _asset(name: str) -> str:
    return files(__name__).joinpath(name).read_text("utf-8")


def _script() -> str:
    """Join the modules into one script, since a page that makes no requests cannot import."""
    source = "\n".join(_asset(f"script/{name}.js") for name in _MODULES)
    return re.sub(r"^import [^;]*;\n|^export ", "", source, flags=re.MULTILINE)


def _text(words: str) -> str:
    return escape(printable(words))


def _table(rows: list[list[str]], links: Links | None = None) -> str:
    def cell(row: int, column: int, words: str) -> str:
        name, tag = (links or {}).get((row, column)), "td" if row else "th"
        content = charts.link(printable(words), run=name) if name else _text(words)
        return f'<{tag} dir="auto">{content}</{tag}>'

    lines = (
        "".join(cell(r, c, words) for c, words in enumerate(row)) for r, row in enumerate(rows)
    )
    return (
        f'<div class="wide"><table><tr>{"</tr><tr>".join(lines)}</tr></table></div>' if rows else ""
    )


def _notes(notes: Iterable[str], css_class: str = "note") -> str:
    """Render notes as paragraphs. An indented note is a line of a diff, and keeps its spaces."""
    classes = (
        (note, "difference" if note.startswith(" ") else css_class) for note in notes if note
    )
    return "".join(f'<p class="{name}">{_text(note)}</p>' for note, name in classes)


def _folded(title: str, html: str) -> str:
    return f"<details><summary>{_text(title)}</summary>{html}</details>"


def _heading(report: Report, contents: Contents) -> str:
    """The part of a report above its list of examples: title, charts, notes and tables."""
    title, table, notes = report.overview
    verdict = [report.paired.verdict] if report.paired else []
    settings = json.dumps(
        to_plain({s.path: s.settings for s in report.sides}), indent=2, ensure_ascii=False
    )
    rates = [] if report.paired else pass_rates(report.sides[0].summary)
    folded = {"All figures": _table(table) + _notes(rates)} if table else {}
    for letter, side in zip(("a", "b") if report.paired else ("",), report.sides, strict=True):
        folded |= {
            f"{one.title} of {letter}".removesuffix(" of "): _table(one.table) + _notes(one.notes)
            for one in side.tables
        }
    folded["Settings"] = f"<pre>{_text(settings)}</pre>"
    return (
        f"<h1>{_text(title)}</h1>{_notes(verdict, 'verdict')}"
        f'<div class="cards">{charts.draw(report, contents.amounts.get("seconds", []))}</div>'
        f"{_notes(note for note in notes if note not in verdict + rates)}"
        f"{_notes(contents.omissions, 'omission')}"
        f'<div class="folded">{"".join(map(_folded, folded, folded.values()))}</div>'
    )


def _write_report(
    file: BinaryIO, number: int, report: Report, its_capacity: capacity.Capacity
) -> int:
    """Write a report's heading and data blocks. Returns the bytes of capacity that it used."""

    def block(name: str, data: bytes, attributes: str = "") -> None:
        start = f'<script type="text/plain" id="b{number}-{name}"{attributes}>'
        file.writelines([start.encode(), b64encode(data), b"</script>\n"])

    contents = pack(report, its_capacity)
    hidden = " hidden" if report.name else ""
    attributes = f'data-name="{_text(report.name)}" data-id="b{number}"{hidden}'
    file.write(
        f'<header class="report" {attributes}>{_heading(report, contents)}</header>\n'.encode()
    )
    block("index", contents.index)
    for place, data in enumerate(contents.blocks):
        block(str(place), data)
    for place, (picture, is_shrunk) in enumerate(contents.pictures):
        if picture:
            shrunk = " data-shrunk" if is_shrunk else ""
            block(f"image-{place}", picture, f' data-kind="{images.kind_of(picture)}"{shrunk}')
    return contents.stored


def _write(file: BinaryIO, title: str, front: str, reports: Sequence[Callable[[], Report]]) -> None:
    script, left = _script(), capacity.PAGE_CAPACITY
    start, end = _asset("page.html").split("$reports")
    digest = b64encode(sha256(script.encode()).digest()).decode()
    known = {
        "title": _text(title),
        "front": front,
        "style": _asset("page.css"),
        "script_hash": digest,
    }
    file.write(Template(start).substitute(known).encode())
    for number, make in enumerate(reports):
        taken = _write_report(file, number, make(), left.divided_among(len(reports) - number))
        left = left._replace(stored=max(left.stored - taken, left.stored // 100))
    file.write(Template(end).substitute(script=script).encode())


def write_page(file: BinaryIO, report: Report) -> None:
    """Write the page for one run or one comparison."""
    _write(file, report.overview.title, "", [lambda: report])


def write_suite(
    file: BinaryIO, front: Overview, links: Links, reports: Sequence[Callable[[], Report]]
) -> None:
    """Write a suite's page: the `front` table, whose `links` lead to one report for each run.

    The reports are built one at a time. Put small ones first, so that the capacity they leave goes
    to the large ones.
    """
    html = f"<h1>{_text(front.title)}</h1>{_table(front.table, links)}{_notes(front.notes)}"
    _write(file, front.title, f'<header id="front">{html}</header>', reports)
