"""The named sets of examples that the page can filter by, such as the failed ones."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from evalckpt.analysis.report.model import Report, Side
from evalckpt.records.schema import Key
from evalckpt.store.index.table import Shape
from evalckpt.store.read.live import has_steps_so_far

FAILURES = ("failed", "scorer-failed")

_BY_SHAPE: dict[str, tuple[str, Callable[[Shape], object]]] = {
    "failed": ("the task failed", lambda shape: shape.status == "failed"),
    "scorer-failed": ("a scorer failed", lambda shape: shape.score_errors),
    "outage": ("a request failed for good", lambda shape: shape.has_outage),
    "gave-up": ("the task gave up", lambda shape: shape.gave_up),
    "cut-off": ("the output was cut off", lambda shape: shape.cut_off),
    "no-answer": ("the output states no answer", lambda shape: shape.no_answers),
    "fallback": ("the verdict rests on a fallback", lambda shape: shape.fallbacks),
    "conflict": ("the output states two answers", lambda shape: shape.conflicts),
    "bad-target": ("the target is malformed", lambda shape: shape.bad_targets),
    "retried": ("done after a retry", lambda shape: shape.retried),
    "pending": ("pending", lambda shape: shape.status == "pending"),
    "done": ("done", lambda shape: shape.status == "done"),
}
IN_PROGRESS = "in-progress", "in progress, with saved steps"


class Selection(NamedTuple):
    """A set of examples that the page can filter by."""

    label: str
    keys: set[Key]


def of_shape(shape: Shape) -> list[str]:
    """The names of the selections that a repeat puts its example in, apart from its status."""
    return [name for name, (_, test) in _BY_SHAPE.items() if test(shape) and name != shape.status]


def of_side(side: Side) -> Iterator[tuple[str, str, list[int]]]:
    """Yield the name, label and places of each selection that needs only the result table."""
    groups = side.result_table.groups
    for name, (label, test) in _BY_SHAPE.items():
        rows = [group.rows for group in groups if test(group.shape)]
        is_all = name == "done" and len(rows) == len(groups)
        yield name, label, [] if is_all else side.layout.places_of(chain(*rows))
    labelled = [row for shape, rows in groups if shape.labelled for row in rows]
    labels_of = side.result_table.labels_of
    overruled = (row for row in labelled if any(label.overrules for label in labels_of(row)))
    yield "labelled", "has a label", side.layout.places_of(labelled)
    yield "overruled", "a label disagrees with the scorer", side.layout.places_of(overruled)
    for name in side.samples if side.view.has_repeats else ():
        places = [n for n, values in enumerate(side.by_example(name)) if len(set(values)) > 1]
        yield f"disagree:{name}", f"repeats disagree on {name}", places


def finished(side: Side) -> list[int]:
    """The places of the examples that have an output in any repeat."""
    return side.layout.places_of(side.result_table.with_status("done"))


def selections(report: Report) -> dict[str, Selection]:
    """The report's non-empty selections, by the name that the URL uses."""
    found: dict[str, Selection] = {}

    def add(name: str, label: str, keys: Iterable[Any]) -> None:
        found.setdefault(name, Selection(label, set())).keys.update(keys)

    for name, one in report.paired.scores.items() if report.paired else ():
        for way in ("worse", "better"):
            add(f"{way}:{name}", f"{name} got {way}", one[way])
    for side in report.sides:
        keys = list(side.entries)
        for name, label, places in of_side(side):
            add(name, label, map(keys.__getitem__, places))
        entries = chain.from_iterable(side.entries.values())
        add(*IN_PROGRESS, (entry.key for entry in entries if has_steps_so_far(side.view, entry)))
    if report.paired:
        a, b = (side.entries.keys() for side in report.sides)
        add("edited", "the example was edited", report.paired.edited)
        add("only-a", "only in a", a - b)
        add("only-b", "only in b", b - a)
    return {name: one for name, one in found.items() if one.keys}
