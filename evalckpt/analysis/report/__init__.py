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
from typing import TYPE_CHECKING, Any

from evalckpt.analysis import overview
from evalckpt.analysis.plain import to_plain
from evalckpt.analysis.report import charts
from evalckpt.analysis.report.rows import PageRows
from evalckpt.analysis.run import Run
from evalckpt.text import printable

if TYPE_CHECKING:
    from evalckpt.analysis.comparison import Comparison


def run_page(run: Run) -> bytes:
    rows = PageRows([[result] for result in run.results()], {})
    return _page(overview.of_run(run), [run], rows)


def comparison_page(comparison: "Comparison") -> bytes:
    pairs: dict[Any, list[Any]] = {}
    for side, run in enumerate((comparison.a, comparison.b)):
        for result in run.results():
            pairs.setdefault((result.key, result.repeat), [None, None])[side] = result
    changes = {
        f"{name} got {way}": set(difference[way])
        for name, difference in comparison.scores.items()
        for way in ("better", "worse")
    }
    rows = PageRows(list(pairs.values()), changes)
    return _page(comparison._overview(), [comparison.a, comparison.b], rows)


def _settings(runs: Sequence[Run]) -> str:
    shown = {run.path: to_plain({"config": run.config, "custom": run.custom}) for run in runs}
    return json.dumps(shown, indent=2, ensure_ascii=False)


def _page(summary: overview.Overview, runs: Sequence[Run], rows: PageRows) -> bytes:
    def asset(name: str) -> str:
        return files(__name__).joinpath(name).read_text("utf-8")

    def text(words: str) -> str:
        return escape(printable(words))

    script = asset("page.js")
    data = {"sides": len(runs), "changes": rows.changes, "rows": rows.shown}
    page = Template(asset("page.html")).substitute(
        title=text(summary.title),
        summary=overview.as_html(summary),
        settings=text(_settings(runs)),
        charts=charts.draw(runs),
        omissions="".join(f'<p class="omission">{text(note)}</p>' for note in rows.omissions),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        style=asset("page.css"),
        script=script,
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
    )
    return page.encode()
