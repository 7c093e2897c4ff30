"""Writes one self-contained HTML page for a run, a comparison or a suite.

The examples are embedded as compressed blocks, which the modules in `script/` unpack and draw.
Users' text reaches the page only as escaped HTML, or as JSON that the script inserts as text.
The page's content security policy forbids every request and every other script.
"""

from base64 import b64encode
from collections.abc import Callable, Sequence
from hashlib import sha256
from string import Template
from typing import BinaryIO

from evalckpt.analysis.report import bundle, capacity, images
from evalckpt.analysis.report.elements import text_html
from evalckpt.analysis.report.headings import heading
from evalckpt.analysis.report.model import Report
from evalckpt.analysis.report.packing import pack

__all__ = ["heading", "served_page", "write_page", "write_suite"]


def _write_report(
    file: BinaryIO, number: int, report: Report, its_capacity: capacity.Capacity
) -> int:
    """Write a report's heading and data blocks. Returns the bytes of capacity that it used."""

    def block(name: str, data: bytes, attributes: str = "") -> None:
        start = f'<script type="text/plain" id="b{number}-{name}"{attributes}>'
        file.writelines([start.encode(), b64encode(data), b"</script>\n"])

    contents = pack(report, its_capacity)
    hidden = " hidden" if report.name else ""
    attributes = f'data-name="{text_html(report.name)}" data-id="b{number}"{hidden}'
    html = heading(report, contents.amounts.get("seconds", []), contents.omissions)
    file.write(f'<header class="report" {attributes}>{html}</header>\n'.encode())
    block("index", contents.index)
    for place, data in enumerate(contents.blocks):
        block(str(place), data)
    for place, (picture, is_shrunk) in enumerate(contents.pictures):
        if picture:
            shrunk = " data-shrunk" if is_shrunk else ""
            block(f"image-{place}", picture, f' data-kind="{images.kind_of(picture)}"{shrunk}')
    return contents.stored


def _shell(source: str, allowed: str, title: str, front: str) -> tuple[str, str]:
    """The HTML before and after the reports. `allowed` is what the security policy lets it load."""
    script = bundle.script(source)
    start, end = bundle.asset("page.html").split("$reports")
    known = {
        "title": text_html(title),
        "front": front and f'<header id="front">{front}</header>',
        "style": bundle.asset("page.css"),
        "allowed": allowed,
        "script_hash": b64encode(sha256(script.encode()).digest()).decode(),
    }
    return Template(start).substitute(known), Template(end).substitute(script=script)


def served_page(title: str) -> str:
    """The page for `evalckpt view`, which has no data, and may ask its own server for it."""
    return "".join(_shell("served", "img-src 'self' data:; connect-src 'self'", title, ""))


def write_suite(
    file: BinaryIO, title: str, front: str, reports: Sequence[Callable[[], Report]]
) -> None:
    """Write a suite's page: the HTML of its `front` page, and one report for each run.

    The reports are built one at a time. Put small ones first, so that the capacity they leave goes
    to the large ones.
    """
    start, end = _shell("embedded", "img-src data:", title, front)
    left = capacity.PAGE_CAPACITY
    file.write(start.encode())
    for number, make in enumerate(reports):
        taken = _write_report(file, number, make(), left.divided_among(len(reports) - number))
        left = left._replace(stored=max(left.stored - taken, left.stored // 100))
    file.write(end.encode())


def write_page(file: BinaryIO, report: Report) -> None:
    """Write the page for one run or one comparison."""
    write_suite(file, report.overview.title, "", [lambda: report])
