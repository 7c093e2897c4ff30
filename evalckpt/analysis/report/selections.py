"""The ways to filter examples: named selections, and facets, which are fields with few values."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from evalckpt.analysis import differences
from evalckpt.analysis.overview import figure, number, score_text
from evalckpt.analysis.plain import members, to_text
from evalckpt.analysis.report.model import Report, Side
from evalckpt.analysis.summary import collect_from, summarise
from evalckpt.errors import EvalckptError
from evalckpt.records.schema import Key, ResultEntry
from evalckpt.store.index.table import Shape
from evalckpt.store.read.result import read_fields
from evalckpt.store.read.view import count_rows
from evalckpt.text import brief

FAILURES = ("failed", "scorer-failed")
_MAX_VALUES = 100
_MAX_FIELDS = 12
_LONGEST_VALUE = 100
_SAMPLE = 1000  # New fields are looked for only in this many examples.
_MAX_SCORES = 8  # in a breakdown


class Selection(NamedTuple):
    """A set of examples that the page can filter by, such as the failed ones."""

    label: str
    keys: set[Key]


def _of_side(side: Side) -> Iterator[tuple[str, str, list[ResultEntry]]]:
    """Yield the name, label and index entries of each selection that one run has."""
    rows, groups = side.rows, side.view.select(side.rows).groups

    def having(test: Callable[[Shape], object]) -> list[ResultEntry]:
        return [rows[row] for group in groups if test(group.shape) for row in group.rows]

    done = having(lambda shape: shape.status == "done")
    yield "failed", "the task failed", having(lambda shape: shape.status == "failed")
    yield "scorer-failed", "a scorer failed", having(lambda shape: shape.score_errors)
    yield "outage", "a request failed for good", having(lambda shape: shape.has_outage)
    yield "gave-up", "the task gave up", having(lambda shape: shape.gave_up)
    yield "cut-off", "the output was cut off", having(lambda shape: shape.cut_off)
    yield "no-answer", "the output states no answer", having(lambda shape: shape.no_answers)
    yield "fallback", "the verdict rests on a fallback", having(lambda shape: shape.fallbacks)
    yield "conflict", "the output states two answers", having(lambda shape: shape.conflicts)
    yield "bad-target", "the target is malformed", having(lambda shape: shape.bad_targets)
    yield "retried", "done after a retry", having(lambda shape: shape.retried)
    yield "pending", "pending", [entry for entry in rows if not entry.position]
    yield "done", "done", done if len(done) < len(rows) else []


def selections(report: Report) -> dict[str, Selection]:
    """The report's non-empty selections, by the name that the URL uses."""
    found: dict[str, Selection] = {}

    def add(name: str, label: str, keys: Any) -> None:
        found.setdefault(name, Selection(label, set())).keys.update(keys)

    for name, one in report.paired.scores.items() if report.paired else ():
        for way in ("worse", "better"):
            add(f"{way}:{name}", f"{name} got {way}", one[way])
    for side in report.sides:
        for name, label, entries in _of_side(side):
            add(name, label, (entry.key for entry in entries))
        for name, samples in side.samples.items() if side.view.has_repeats else ():
            groups = samples.by_example().items()
            add(
                f"disagree:{name}",
                f"repeats disagree on {name}",
                (k for k, v in groups if len(set(v)) > 1),
            )
    if report.paired:
        a, b = (side.entries.keys() for side in report.sides)
        add("edited", "the example was edited", report.paired.edited)
        add("only-a", "only in a", a - b)
        add("only-b", "only in b", b - a)
    return {name: one for name, one in found.items() if one.keys}


def _scalars(example: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in (members(example) or {}).items():
        if not prefix and members(value):
            yield from _scalars(value, f"{name}.")
        elif value is not None:
            yield prefix + name, value


def _fields(report: Report, key: Key, names: set[str] | None) -> dict[str, Any]:
    for side in reversed(report.sides):
        for entry in side.entries.get(key, ())[:1]:
            with suppress(EvalckptError):  # The page shows the example as damaged.
                example = read_fields(side.view.result(entry), "input", names)
                if found := dict(_scalars(example)) or side.view.recorded_fields(entry):
                    return found
    return {}


def facets(report: Report) -> dict[str, dict[str, list[Key]]]:
    """Group the keys by input field and value. Reading stops early if no field has few values."""
    found: dict[str, dict[str, list[Key]]] = defaultdict(lambda: defaultdict(list))
    dropped: set[str] = set()
    roots = None
    for count, key in enumerate(report.keys):
        if count >= _SAMPLE:
            roots = {n for name in found for n in (name, name.partition(".")[0])}
            if not roots:
                break
        for name, value in _fields(report, key, roots).items():
            if name in dropped or (roots and name not in found):
                continue
            is_short = (
                isinstance(value, str | int | float)
                and len(text := to_text(value)) <= _LONGEST_VALUE
            )
            if is_short:
                found[name][text].append(key)
            if not is_short or len(found[name]) > _MAX_VALUES:
                dropped.add(name)
                found.pop(name, None)
    few = {n: v for n, v in found.items() if 1 < len(v) <= max(2, sum(map(len, v.values())) // 2)}
    return dict(sorted(few.items(), key=lambda item: len(item[1]))[:_MAX_FIELDS])


def _figures(report: Report, keys: list[Key]) -> Iterator[str]:
    """Yield each score's value on a subset of the keys, computed as for the whole run."""
    if report.paired:
        for name, whole in list(report.paired.scores.items())[:_MAX_SCORES]:
            a, b = (side.means[name] for side in report.sides)
            diff = differences.of_scores(
                {k: a[k] for k in keys if k in a}, b, whole.is_share, False
            )
            yield f"{figure(diff.a, diff.is_share)} → {figure(diff.b, diff.is_share)}"
        return
    (side,) = report.sides
    rows = [entry for key in keys for entry in side.entries[key]]
    result_table = side.view.select(rows)
    samples = collect_from(side.view, result_table, lambda row: rows[row].key, None)
    counts = count_rows(result_table, len(rows))
    for name, is_share in list(report.scores.items())[:_MAX_SCORES]:
        score = summarise(samples[name], counts, side.view.has_repeats) if name in samples else None
        yield "-" if score is None else score_text(score) if is_share else number(score.mean)


def breakdown(report: Report, field: str, groups: dict[str, list[Key]]) -> list[list[str]]:
    """A table of the scores for each value of a field."""
    names = list(report.paired.scores if report.paired else report.scores)[:_MAX_SCORES]
    rows = [[value, f"{len(keys):,}", *_figures(report, keys)] for value, keys in groups.items()]
    return [[brief(cell, 200) for cell in row] for row in [[field, "examples", *names], *rows]]
