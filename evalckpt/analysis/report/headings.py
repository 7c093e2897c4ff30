"""Writes the part of a report that is above its list of examples."""

import json
from collections.abc import Sequence

from evalckpt.analysis.overview import pass_rates
from evalckpt.analysis.plain import to_plain
from evalckpt.analysis.report import charts
from evalckpt.analysis.report.elements import notes_html, table_html, text_html
from evalckpt.analysis.report.model import Report
from evalckpt.text import count


def _folded(title: str, html: str) -> str:
    return f"<details><summary>{text_html(title)}</summary>{html}</details>"


def _units(report: Report) -> list[str]:
    """A note on what is counted, if a run has more results than examples."""
    if not any(side.view.has_repeats for side in report.sides):
        return []
    side = report.sides[0]
    sizes = f"{count(len(side.layout), 'example')} with {count(len(side.result_table), 'repeat')}"
    rule = "Results and failures are counted in repeats, and the list and its filters in examples."
    return [rule if report.paired else f"{sizes} in all. {rule}"]


def heading(report: Report, seconds: Sequence[float] = (), omissions: Sequence[str] = ()) -> str:
    """The part of a report above its list of examples: title, charts, notes and tables.

    `seconds` has the time that each example took, and `omissions` says what the page leaves out.
    """
    title, table, notes = report.overview
    verdict = [report.paired.verdict] if report.paired else []
    settings = json.dumps(
        to_plain({s.path: s.settings for s in report.sides}), indent=2, ensure_ascii=False
    )
    first = report.sides[0]
    rates = [] if report.paired else pass_rates(first.summary, first.lower_is_better)
    folded = {"All figures": table_html(table) + notes_html(rates)} if table else {}
    for letter, side in zip(("a", "b") if report.paired else ("",), report.sides, strict=True):
        folded |= {
            f"{one.title} of {letter}".removesuffix(" of "): table_html(one.table)
            + notes_html(one.notes)
            for one in side.tables
        }
    folded["Settings"] = f"<pre>{text_html(settings)}</pre>"
    return (
        f"<h1>{text_html(title)}</h1>{notes_html(verdict, 'verdict')}"
        f"{notes_html(_units(report))}"
        f'<div class="cards">{charts.draw(report, seconds)}</div>'
        f"{notes_html(note for note in notes if note not in verdict + rates)}"
        f"{notes_html(omissions, 'omission')}"
        f'<div class="folded">{"".join(map(_folded, folded, folded.values()))}</div>'
    )
