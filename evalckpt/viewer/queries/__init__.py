"""Answers the page's questions about one run, which may be large and still at work.

The answers are those that `script/main.js` describes, as for an exported report. The
heading, the filters and the orders by score come from the result table, and a page reads only the
records of its own examples. What needs every record is a scan, which a thread advances between
requests. Until a scan is done, the answers that depend on it say so.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from evalckpt.analysis.report import heading
from evalckpt.analysis.report.elements import notes_html
from evalckpt.analysis.report.examples import Example
from evalckpt.analysis.report.model import Side, scale_of
from evalckpt.analysis.report.nodes import Presenter
from evalckpt.analysis.report.packing import key_labels
from evalckpt.store.labels import NewLabel, give_labels
from evalckpt.store.read import live
from evalckpt.store.read.run_reader import RunReader
from evalckpt.store.read.view import View
from evalckpt.text import brief, printable
from evalckpt.viewer.queries import keys
from evalckpt.viewer.queries.follower import Follower
from evalckpt.viewer.queries.listing import Listing, State
from evalckpt.viewer.queries.pictures import Pictures

PAGE_SIZE = 50


def _page_start(state: State, position: int | None, total: int) -> int:
    """Where the page begins in the matches. `position` is that of the open example, if any."""
    if position is not None:
        return position - position % PAGE_SIZE
    with suppress(ValueError):
        if (asked := float(state.get("page", "")) - 1) > 0 and total > 0:
            return PAGE_SIZE * math.floor(min(asked, (total - 1) / PAGE_SIZE))
    return 0


def _position(places: Sequence[int], place: int) -> int | None:
    with suppress(ValueError):
        return places.index(place)
    return None


class RunQueries:
    """Answers the page's requests about one run. Any thread may call it.

    `name` identifies the run in the links of its heading, if the page has several runs.
    """

    def __init__(self, reader: RunReader, name: str = "") -> None:
        self._follower, self._name, self._pictures = Follower(reader), name, Pictures()

    @property
    def _view(self) -> View:
        return self._follower.view

    @property
    def _side(self) -> Side:
        return self._follower.side

    @property
    def _listing(self) -> Listing:
        return self._follower.listing

    @contextmanager
    def viewing(self) -> Iterator[View]:
        """Lend the run's view, and meanwhile keep every other thread from using the run."""
        with self._follower.exclusive():
            yield self._view

    def refresh(self, recomputes: bool = False) -> bool:
        """Read what has been added to the run, and return whether any answer may have changed.

        With `recomputes`, the figures are computed again even if nothing has been added.
        """
        return self._follower.refresh(recomputes)

    @property
    def is_busy(self) -> bool:
        """Whether `refresh` may have news even if the run stays as it is."""
        return self._follower.is_busy

    def close(self) -> None:
        """Stop the scans."""
        self._follower.close()

    def label(self, score: str, label: NewLabel) -> None:
        """Save a label, whose score and key are spelled as the page spells them."""
        with self.viewing() as view:
            key = keys.key_from_url(view, str(label.key))
            give_labels(view, self._listing.score_named(score), [label._replace(key=key)])

    def heading(self, first_notes: Sequence[str] = ()) -> str:
        """The HTML above the list of examples, with `first_notes` under its title."""
        with self.viewing():
            follower = self._follower
            run, errors, values = follower.run, follower.scans.errors, follower.scans.values
            basis = errors.version, errors.is_done
            report = follower.cache.get(
                "report", basis, lambda: run.report(follower.side, self._name, errors.kinds)
            )
            notes = [errors.progress, values.progress, run.delay_note]
            html = heading(report, values.amounts["seconds"], notes)
        return html.replace("</h1>", f"</h1>{notes_html(first_notes)}", 1)

    def describe(self) -> dict[str, Any]:
        """The run's scores, and the ways to filter and sort its examples."""
        with self.viewing():
            listing, is_lower_better = self._listing, self._view.is_lower_better
            return {
                "paths": [printable(self._side.path)],
                "is_cut": False,
                "scores": [
                    {"name": brief(name, 200), "is_share": samples.is_binary}
                    | {"is_lower_better": is_lower_better(name)}
                    | scale_of(name, [self._side])
                    for name, samples in self._side.samples.items()
                ],
                "filters": [
                    {"name": name, "label": label} | ({} if size is None else {"count": size})
                    for name, (label, _, size) in listing.filters().items()
                ],
                "orders": [{"name": n, "label": label} for n, label in listing.orders().items()],
                "facets": list(listing.facets()),
            }

    def page(self, state: State) -> dict[str, Any]:
        """The examples that the URL asks for. `progress` says if more may yet be found."""
        with self.viewing():
            self._follower.prioritise(wanted := self._listing.scans_for(state))
            matches, place = self._listing.matches(state), None
            if "key" in state:
                place = self._place_of(state["key"])
            elif "review" in state:
                place = self._listing.first_unlabelled(matches, state["review"])
            position = None if place is None or place < 0 else _position(matches, place)
            start = _page_start(state, position, len(matches))
            rows = self._rows(matches[start : start + PAGE_SIZE])
            opened = None
            if place is not None and position is not None:
                opened = rows[position - start] | self._neighbours(matches, position)
            elif place is not None and (place >= 0 or "key" in state):
                key = state.get("key")
                found = self._rows([place])[0] if place >= 0 else {"key": key, "label": key}
                opened = {"example": None} | found | self._neighbours(matches, None)
            table = self._listing.breakdown(state)
            live.unload_records(self._view)
            return {
                "total": len(matches),
                "start": start,
                "rows": rows,
                "breakdown": table,
                "values": [row[0] for row in table[1:]] if table else [],
                "opened": opened,
                "progress": " ".join(filter(None, (scan.progress for scan in wanted))),
            }

    def _place_of(self, url_key: str) -> int:
        return self._view.place_of(keys.key_from_url(self._view, url_key))

    def _url_keys(self, places: Sequence[int]) -> list[str]:
        return [keys.url_key(self._view, key) for key in self._view.keys_at(places)]

    def _neighbours(self, matches: Sequence[int], position: int | None) -> dict[str, Any]:
        if position is None:
            return dict.fromkeys(("place", "previous", "next"))
        before = self._url_keys(matches[max(position - 1, 0) : position])
        after = self._url_keys(matches[position + 1 : position + 2])
        return {"place": position, "previous": [*before, None][0], "next": [*after, None][0]}

    def _example(self, place: int, key: str) -> dict[str, Any]:
        self._pictures.trim()
        self._pictures.owner = key
        entries = self._side.layout.entries_of(place)
        return Example(Presenter(self._pictures), [self._view], [entries]).to_json(False)

    def _rows(self, places: Sequence[int]) -> list[dict[str, Any]]:
        url_keys = self._url_keys(places)
        labels = dict(key_labels(url_keys))
        return [
            {"key": key, "label": labels.get(n, key), "example": self._example(place, key)}
            for n, (place, key) in enumerate(zip(places, url_keys, strict=True))
        ]

    def picture(self, name: str) -> bytes | None:
        """The file of an image that a page has shown, or `None` if there is no such image."""
        with self.viewing():
            key = None if name in self._pictures.files else self._pictures.owners.get(name)
            if key is not None and (place := self._place_of(key)) >= 0:
                self._example(place, key)
            return self._pictures.files.get(name)
