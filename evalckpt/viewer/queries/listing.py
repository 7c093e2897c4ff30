"""Filters and sorts a run's examples as the page's URL asks. `script/filters.js` does the same."""

import math
import re
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial, reduce
from itertools import chain, compress
from operator import and_
from typing import Any, NamedTuple

from evalckpt.analysis.overview import Overview
from evalckpt.analysis.report import facets, selections
from evalckpt.analysis.report.model import Report, Side
from evalckpt.records.schema import OutputEntry
from evalckpt.store.sampling import sample_rank
from evalckpt.text import brief
from evalckpt.viewer.queries.keys import natural_rank
from evalckpt.viewer.queries.scans import Cache, KeyScan, Scan, Scans, ValueScan
from evalckpt.viewer.queries.search import Search

State = Mapping[str, str]  # the parameters in the URL
Mask = bytes | bytearray  # has a 1 for each example that passes a filter, by place

_QUERY = ("q", "show", "least", "most", "by", "is", "sort")
_DIRECTIONS = {"up": "lowest first", "down": "highest first"}
_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.I | re.A)


def _bound(text: str | None, default: float) -> float:
    return float(match[0]) if (match := _NUMBER.match(text or "")) else default


def _sorted(values: Sequence[Any], is_descending: bool) -> Sequence[int]:
    """The places in the order of their values. Those with no value come last."""
    known: Iterable[int] = range(len(values))
    unknown = []
    if not isinstance(values, array) and None in values:
        known = [place for place, value in enumerate(values) if value is not None]
        unknown = [place for place, value in enumerate(values) if value is None]
    return array("I", sorted(known, key=values.__getitem__, reverse=is_descending) + unknown)


def _mask(size: int, places: Iterable[int]) -> bytearray:
    mask = bytearray(size)
    for place in places:
        mask[place] = 1
    return mask


class Choice(NamedTuple):
    """A filter that the page offers.

    `mask` must not refer to the `Listing`, since that cycle would delay freeing it.
    """

    label: str
    mask: Callable[[State], Mask]
    size: int | None = None


class Listing:
    """The examples of a run as it was at one moment."""

    def __init__(self, side: Side, scans: Scans) -> None:
        self._side, self._scans = side, scans
        self._report = Report(Overview("", [], []), [side])
        self._size = len(self._side.layout)
        self._scores = {brief(name, 200): name for name in self._report.scores}
        self._cache = Cache()

    @cached_property
    def _finished(self) -> bytearray:
        return _mask(self._size, selections.finished(self._side))

    # Filters

    def _selection(self, label: str, places: Sequence[int]) -> Choice:
        size = self._size
        return Choice(brief(label, 220), lambda _: _mask(size, places), len(places))

    @cached_property
    def _selections(self) -> dict[str, Choice]:
        return {
            brief(name, 220): self._selection(label, array("I", places))
            for name, label, places in selections.of_side(self._side)
            if places
        }

    def _score_filters(self, shown: str, name: str) -> dict[str, Choice]:
        column = partial(self._side.column, name)

        def in_range(state: State) -> Mask:
            low, high = _bound(state.get("least"), -math.inf), _bound(state.get("most"), math.inf)
            return bytes([value is not None and low <= value <= high for value in column()])

        masks: dict[str, tuple[str, Callable[[State], Mask]]] = {"range": ("in a range", in_range)}
        if self._report.scores[name]:  # An example matches if any of its repeats does.
            masks = {
                "no": ("no", lambda _: bytes([v is not None and v < 1 for v in column()])),
                "yes": ("yes", lambda _: bytes(map(bool, column()))),
            }
        if self._side.samples[name].size < len(self._side.result_table) and None in column():
            masks["none"] = "no score", lambda _: bytes([value is None for value in column()])
        return {f"{n}:{shown}": Choice(f"{shown}: {words}", f) for n, (words, f) in masks.items()}

    @cached_property
    def _by_score(self) -> dict[str, Choice]:
        some = (self._score_filters(*names).items() for names in self._scores.items())
        return dict(chain.from_iterable(some))

    def filters(self, chosen: str | None = None) -> dict[str, Choice]:
        """The filters by name. "In progress" is on offer while it is `chosen`, even if empty."""
        (name, label), places = selections.IN_PROGRESS, list(self._scans.progress.places)
        in_progress = {name: self._selection(label, places)} if places or chosen == name else {}
        return self._selections | in_progress | self._by_score

    # Facets

    def facets(self) -> dict[str, str]:
        """The facets' names, by the names that the URL uses."""
        scan = self._scans.values
        names = self._scans.cache.get("facets", scan.version, scan.facets.names)
        return {brief(name, 200): name for name in names}

    def _groups(self, name: str) -> dict[str, Sequence[int]]:
        scan = self._scans.values
        return self._cache.get("groups", (name, scan.version), lambda: scan.facets.groups(name))

    def breakdown(self, state: State) -> list[list[str]] | None:
        if (name := self.facets().get(state.get("by", ""))) is None:
            return None
        basis = name, self._scans.values.version
        return self._cache.get(
            "breakdown", basis, lambda: facets.breakdown(self._report, name, self._groups(name))
        )

    def _facet_mask(self, state: State) -> Mask | None:
        name = self.facets().get(state.get("by", "")) if "is" in state else None
        groups = self._groups(name).items() if name is not None else ()
        found = (places for value, places in groups if f":{brief(value, 200)}" == state["is"])
        return next((_mask(self._size, places) for places in found), None)

    # Orders

    def orders(self) -> dict[str, str]:
        """The orders' labels, by name."""
        scan = self._scans.values
        names = [*self._scores, *(name for name in scan.amounts if name in scan.has_amount), "key"]
        return {
            f"{way}:{name}": f"{name}, {words}"
            for name in names
            for way, words in _DIRECTIONS.items()
        } | {"sample": "in sample order"}

    def _scan_for_order(self, order: str) -> KeyScan | ValueScan | None:
        side, (way, _, name) = self._side, order.partition(":")
        if order == "sample":
            purpose = "the sample order"
            return self._scans.on_demand(
                order, lambda: KeyScan(side, purpose, lambda _, k: sample_rank(k))
            )
        if way not in _DIRECTIONS or name in self._scores:
            return None
        if name == "key":
            return self._scans.on_demand(
                name, lambda: KeyScan(side, "the keys' order", natural_rank)
            )
        return self._scans.values if name in self._scans.values.amounts else None

    def _order(self, order: str) -> Sequence[int]:
        way, _, name = order.partition(":")
        scan, is_descending = self._scan_for_order(order), way == "down"
        if isinstance(scan, KeyScan) and not scan.is_done:
            return ()  # Until every key is ranked, the first page would be wrong.
        if scan:
            values = scan.ranks if isinstance(scan, KeyScan) else scan.amounts[name]
            basis = order, scan, scan.version, self._size
            return self._scans.cache.get("order", basis, lambda: _sorted(values, is_descending))
        if way in _DIRECTIONS and name in self._scores:
            column = self._side.column(self._scores[name])
            return self._cache.get("order", order, lambda: _sorted(column, is_descending))
        return range(self._size)

    # The list

    def _search(self, state: State) -> Search | None:
        query = " ".join(state.get("q", "").split())
        return (
            self._scans.on_demand(f"q={query}", lambda: Search(self._side, query))
            if query
            else None
        )

    def scans_for(self, state: State) -> list[Scan]:
        """The scans that must be done before the list is complete."""
        scans: list[Scan | None] = [
            self._scan_for_order(state.get("sort", "")),
            self._search(state),
        ]
        scans.append(self._scans.values if state.get("by") else None)
        scans.append(
            self._scans.progress if state.get("show") == selections.IN_PROGRESS[0] else None
        )
        return list(dict.fromkeys(filter(None, scans)))

    def _matches(self, state: State) -> Sequence[int]:
        choice, search = (
            self.filters(state.get("show")).get(state.get("show", "")),
            self._search(state),
        )
        masks = [choice.mask(state) if choice else None, self._facet_mask(state)]
        masks.append(search.matches if search else None)
        if state.get("sort") == "sample":
            masks.append(self._finished)
        order = self._order(state.get("sort", ""))
        if not (numbers := [int.from_bytes(mask, "little") for mask in masks if mask is not None]):
            return order
        mask = reduce(and_, numbers).to_bytes(self._size, "little")
        flags = mask if type(order) is range else map(mask.__getitem__, order)
        return array("I", compress(order, flags))

    def matches(self, state: State) -> Sequence[int]:
        """The places of the examples that are known to match, in order."""
        scans = [(scan, scan.version, scan.is_done) for scan in self.scans_for(state)]
        return self._cache.get(
            "matches", (*map(state.get, _QUERY), *scans), lambda: self._matches(state)
        )

    # Labels

    def score_named(self, shown: str) -> str:
        """The score that the page shows under this name, or the name itself for a new score."""
        scorers = {brief(name, 200): name for name in self._side.view.header.scorers}
        return shown if shown in self._report.scores else (scorers | self._scores).get(shown, shown)

    def first_unlabelled(self, matches: Sequence[int], score: str) -> int:
        """The place of the first match whose first output has no label for the score, or -1."""
        view, layout = self._side.view, self._side.layout
        labels = view.labels(self.score_named(score))
        labelled = {(view.place_of(label.key), label.repeat) for label in labels}
        for place in matches:
            if self._finished[place] and (place, 0) not in labelled:
                first = next(e for e in layout.entries_of(place) if type(e) is OutputEntry)
                if (place, first.repeat) not in labelled:
                    return place
        return -1
