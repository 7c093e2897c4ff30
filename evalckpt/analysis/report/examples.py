"""Converts one example to the JSON that the page shows: its input, and its repeats in each run."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from evalckpt.analysis import overview
from evalckpt.analysis.plain import members, to_text
from evalckpt.analysis.report import selections
from evalckpt.analysis.report.conversations import Box, Parts, turn
from evalckpt.analysis.report.nodes import Node, Presenter
from evalckpt.errors import Damaged, MissingExtra
from evalckpt.records.schema import MONEY, Error, ResultEntry
from evalckpt.store.read.result import Result, Step, with_new_messages
from evalckpt.store.read.rules import has_given_up
from evalckpt.store.read.view import View
from evalckpt.text import brief, printable

_TARGET = re.compile(
    r"target|answers?|label|expected(_\w+)?|gold(_\w+)?|references?|ground_truth", re.I
)
_LONGEST_TARGET = 160


def _steps(steps: list[Step]) -> Parts:
    """Lay out steps. A request shows its new messages and reply, and other steps nest."""
    levels = [Parts()]
    for step, messages in with_new_messages(steps):
        del levels[step.depth + 1 :]
        cost = overview.costs(step.seconds, step.usage)
        if messages is not None:
            note = ", ".join(filter(None, (brief(step.model or ""), cost)))
            levels[-1] += [*map(turn, messages), turn(step.output, note)]
        else:
            inner = Parts()
            levels[-1].append(Box("step", step.name, Parts([inner, step.output]), cost))
            levels.append(inner)
    return levels[0]


def _target(example: Any) -> list[str] | None:
    """The name and text of the field that seems to be the right answer.

    A long text is cut to its end, where a worked solution has the answer.
    """
    for name, value in (members(example) or {}).items():
        if _TARGET.fullmatch(name):
            text = to_text(value).strip()
            if "\n" in text or len(text) > _LONGEST_TARGET:
                text = "… " + text.rpartition("\n")[2][-_LONGEST_TARGET:]
            return [name, printable(text)]
    return None


def _add_selections(view: View, entries: list[ResultEntry], repeats: list[dict[str, Any]]) -> None:
    """Give each repeat the filters that it matches, so that the page can open the right one."""
    for shape, rows in view.select(entries).groups:
        if names := selections.of_shape(shape):
            for row in rows:
                repeats[row]["selections"] = names


class Example:
    """One example of a report. `entries` has its repeats' index entries in each run.

    With `can_label`, each output comes with the hash that a label for it must name.
    """

    def __init__(
        self,
        presenter: Presenter,
        views: Sequence[View],
        entries: Sequence[list[ResultEntry]],
        can_label: bool = True,
    ) -> None:
        self.is_damaged = False
        self.amounts = {"seconds": 0.0, "cost": 0.0}  # summed over the repeats
        self._presenter = presenter
        self._views = views
        self._entries = entries
        self._can_label = can_label

    def _read(self, read: Callable[[], Any]) -> Any:
        """Call `read`, or return an error box if the value is damaged or needs a package."""
        try:
            return read()
        except (Damaged, MissingExtra) as error:
            self.is_damaged |= isinstance(error, Damaged)
            return Box(
                "error", "damaged" if isinstance(error, Damaged) else "not shown", str(error)
            )

    def _input(self, view: View, results: list[Result], entries: list[ResultEntry]) -> Any:
        found = self._read(lambda: next((v for r in results if (v := r.input) is not None), None))
        if found is None and entries:
            return view.recorded_fields(entries[0]) or None
        return found

    def _error(self, error: Error) -> Node:
        return {
            "line": self._presenter.plain(str(error)),
            "trace": self._presenter.code(error.traceback) if error.traceback else None,
        }

    def _verdicts(self, result: Result) -> Iterator[dict[str, Any]]:
        """Each score. With `is_label`, `value` is a label and `raw` is what the scorer gave."""
        explanations, labels = result.explanations, result.labels
        for name, value in result.scores.items():
            found: dict[str, Any] = {"name": brief(name, 200), "value": value}
            if why := explanations.get(name):
                found["why"] = self._presenter.text(why)
            if name in labels:
                found |= {"is_label": True, "raw": result.raw_scores.get(name)}
                if note := result.label_notes.get(name):
                    found["note"] = self._presenter.plain(note)
                    if self._can_label and found["note"] != note:
                        found["exact_note"] = note  # for an undo to put back
            yield found
        for name, error in result.score_errors.items():
            yield {"name": brief(name, 200), "error": self._error(error)}

    def _repeat(self, view: View, entry: ResultEntry, result: Result) -> dict[str, Any]:
        value, read = self._presenter.value, self._read
        amounts = {"seconds": result.seconds or 0, "cost": result.usage.get(MONEY, 0)}
        for name, amount in amounts.items():
            self.amounts[name] += amount
        found = {
            "repeat": result.repeat,
            "verdicts": list(self._verdicts(result)),
            "cost": overview.costs(result.seconds, result.usage),
            "amounts": {name: float(f"{one:.4g}") for name, one in amounts.items() if one},
            "status": "gave up" if has_given_up(entry) else result.status,
        }
        if result.status == "done":
            found["output"] = value(output := read(lambda: result.output))
            found["status"] = (
                "damaged" if isinstance(output, Box) and output.heading == "damaged" else "done"
            )
            found["is_cut_off"] = view.rules.is_cut_off(entry)
            found["outage"] = brief(result.outage or "", 300)
            if self._can_label and found["status"] == "done":
                with suppress(Damaged):
                    found["output_hash"] = result.output_hash
        if result.error:
            found["error"] = self._error(result.error)
        if steps := read(lambda: _steps(result.steps)):
            found["steps"] = value(steps)
        if judging := read(
            lambda: Parts(Box("step", n, _steps(s)) for n, s in result.score_steps.items())
        ):
            found["judging"] = value(judging)
        if metadata := read(lambda: result.metadata):
            found["metadata"] = value(metadata)
        return {name: member for name, member in found.items() if member or name == "output"}

    def to_json(self, is_edited: bool) -> dict[str, Any]:
        inputs, sides = list[Any](), []
        for view, entries in zip(self._views, self._entries, strict=True):
            results = list(map(view.result, entries))
            if is_edited or not any(one is not None for one in inputs):
                inputs.append(self._input(view, results, entries))
            sides.append([self._repeat(view, *pair) for pair in zip(entries, results, strict=True)])
            if len(entries) > 1:
                _add_selections(view, entries, sides[-1])
        inputs = inputs if is_edited else inputs[-1:]
        return {
            "inputs": [None if one is None else self._presenter.value(one) for one in inputs],
            "targets": list(map(_target, inputs)),
            "sides": sides,
        }
