"""One self-contained page for a run or a comparison.

Users' text reaches the page only as escaped HTML or as JSON that the script sets as text. The
page's own policy forbids every request and every script but ours.
"""

import json
from base64 import b64encode
from collections.abc import Sequence
from hashlib import sha256
from html import escape
from importlib.resources import files
from string import Template
from typing import Any, NamedTuple

from evalckpt.analysis import overview
from evalckpt.analysis.plain import to_plain
from evalckpt.analysis.report import charts
from evalckpt.analysis.report.rows import PageRows
from evalckpt.analysis.summary import Samples, ScoreSummary
from evalckpt.records.schema import Key
from evalckpt.store.read.result import Result
from evalckpt.text import printable


class Side(NamedTuple):
    """What a page shows of one run."""

    path: str
    settings: dict[str, Any]
    results: list[Result]
    samples: dict[str, Samples]
    summary: dict[str, ScoreSummary]


def page(summary: overview.Overview, sides: Sequence[Side], changes: dict[str, set[Key]]) -> bytes:
    """`changes` names sets of examples that a comparison can be filtered by."""

    def asset(name: str) -> str:
        return files(__name__).joinpath(name).read_text("utf-8")

    def text(words: str) -> str:
        return escape(printable(words))

    paired: dict[Any, list[Result | None]] = {}
    for number, side in enumerate(sides):
        for result in side.results:
            paired.setdefault((result.key, result.repeat), [None] * len(sides))[number] = result
    rows = PageRows(list(paired.values()), changes)
    settings = to_plain({side.path: side.settings for side in sides})
    seconds = [[s for r in side.results if (s := r.seconds) is not None] for side in sides]
    script = asset("page.js")
    data = {"sides": len(sides), "changes": rows.changes, "rows": rows.shown}
    filled = Template(asset("page.html")).substitute(
        title=text(summary.title),
        summary=overview.as_html(summary),
        settings=text(json.dumps(settings, indent=2, ensure_ascii=False)),
        charts=charts.draw([s.samples for s in sides], [s.summary for s in sides], seconds),
        omissions="".join(f'<p class="omission">{text(note)}</p>' for note in rows.omissions),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        style=asset("page.css"),
        script=script,
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
    )
    return filled.encode()
