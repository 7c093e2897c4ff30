"""One self-contained page for a run, a comparison or a suite.

Users' text reaches the page as escaped HTML, as sanitised Markdown, or as JSON that the script sets
as text. The page's own policy forbids every request and every script but ours.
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
from evalckpt.analysis.report import charts, images, room
from evalckpt.analysis.report.book import Book
from evalckpt.analysis.report.packing import Contents, pack
from evalckpt.text import printable

Links = Mapping[tuple[int, int], str]  # from the row and column of a table to a book's name

_MODULES = ("dom", "address", "books", "search", "values", "filters", "list", "example", "main")


def _asset(name: str) -> str:
    return files(__name__).joinpath(name).read_text("utf-8")


def _script() -> str:
    """The modules as one, since a page that makes no request can import nothing."""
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


def _notes(notes: Iterable[str], look: str = "note") -> str:
    return "".join(f'<p class="{look}">{_text(note)}</p>' for note in notes if note)


def _folded(title: str, html: str) -> str:
    return f"<details><summary>{_text(title)}</summary>{html}</details>"


def _heading(book: Book, contents: Contents) -> str:
    title, table, notes = book.overview
    verdict = [book.paired.verdict] if book.paired else []
    settings = json.dumps(
        to_plain({s.path: s.settings for s in book.sides}), indent=2, ensure_ascii=False
    )
    rates = [] if book.paired else pass_rates(book.sides[0].summary)
    folded = {"All figures": _table(table) + _notes(rates)} if table else {}
    for letter, side in zip(("a", "b") if book.paired else ("",), book.sides, strict=True):
        folded |= {
            f"{name} of {letter}".removesuffix(" of "): _table(t) for name, t in side.tables.items()
        }
    folded["Settings"] = f"<pre>{_text(settings)}</pre>"
    return (
        f"<h1>{_text(title)}</h1>{_notes(verdict, 'verdict')}"
        f'<div class="cards">{charts.draw(book, contents.amounts.get("seconds", []))}</div>'
        f"{_notes(note for note in notes if note not in verdict + rates)}"
        f"{_notes(contents.omissions, 'omission')}"
        f'<div class="folded">{"".join(map(_folded, folded, folded.values()))}</div>'
    )


def _write_book(file: BinaryIO, number: int, book: Book, its_room: room.Room) -> int:
    """Returns how much of the room it took."""

    def block(name: str, data: bytes, attributes: str = "") -> None:
        start = f'<script type="text/plain" id="b{number}-{name}"{attributes}>'
        file.writelines([start.encode(), b64encode(data), b"</script>\n"])

    contents = pack(book, its_room)
    attributes = f'data-name="{_text(book.name)}" data-id="b{number}"' + " hidden" * bool(book.name)
    file.write(f'<header class="book" {attributes}>{_heading(book, contents)}</header>\n'.encode())
    block("index", contents.index)
    for place, data in enumerate(contents.blocks):
        block(str(place), data)
    for place, (picture, is_shrunk) in enumerate(contents.pictures):
        if picture:
            block(
                f"image-{place}",
                picture,
                f' data-kind="{images.kind_of(picture)}"' + " data-shrunk" * is_shrunk,
            )
    return contents.stored


def _write(file: BinaryIO, title: str, front: str, books: Sequence[Callable[[], Book]]) -> None:
    script, left = _script(), room.ROOM
    start, end = _asset("page.html").split("$books")
    digest = b64encode(sha256(script.encode()).digest()).decode()
    known = {
        "title": _text(title),
        "front": front,
        "style": _asset("page.css"),
        "script_hash": digest,
    }
    file.write(Template(start).substitute(known).encode())
    for number, make in enumerate(books):
        taken = _write_book(file, number, make(), left.shared_by(len(books) - number))
        left = left._replace(stored=max(left.stored - taken, left.stored // 100))
    file.write(Template(end).substitute(script=script).encode())


def write_page(file: BinaryIO, book: Book) -> None:
    _write(file, book.overview.title, "", [lambda: book])


def write_suite(
    file: BinaryIO, front: Overview, links: Links, books: Sequence[Callable[[], Book]]
) -> None:
    """The books are made one at a time. Small ones come first, to leave their room to others."""
    html = f"<h1>{_text(front.title)}</h1>{_table(front.table, links)}{_notes(front.notes)}"
    _write(file, front.title, f'<header id="front">{html}</header>', books)
