"""A table with a row for each saved call of the task and of the scorers."""

from collections.abc import Iterable, Iterator
from typing import Any

from evalckpt.extras import require
from evalckpt.records.schema import MONEY, Usage
from evalckpt.store.read.result import Result, Step

Row = dict[str, Any]

_FIRST = ("key", "repeat", "scorer", "step", "depth", "name", "model", "replayed", "seconds")
_USUAL_USAGE = ("usage.prompt_tokens", "usage.completion_tokens", f"usage.{MONEY}")
_LAST = ("messages", "output")
_TYPES = {"repeat": "int64", "step": "int64", "depth": "int64", "replayed": "bool"}
_ROUNDING_ERROR = 1e-12


def _own_usages(steps: list[Step]) -> list[Usage]:
    """Return each step's usage without that of the steps inside it, so that they can be summed."""
    usages = [dict(step.usage) for step in steps]
    enclosing: list[Usage] = []
    for step, usage in zip(steps, usages, strict=True):
        del enclosing[step.depth :]
        for outer in enclosing[-1:]:
            for name in outer.keys() & step.usage.keys():
                rest = outer[name] - step.usage[name]
                outer[name] = rest if abs(rest) > _ROUNDING_ERROR else 0
        enclosing.append(usage)
    return usages


def step_rows(results: Iterable[Result]) -> Iterator[Row]:
    """Yield a row for each step of these results: the task's steps, and then each scorer's."""
    for result in results:
        for scorer, steps in [(None, result.steps), *result.score_steps.items()]:
            for number, (step, usage) in enumerate(zip(steps, _own_usages(steps), strict=True)):
                yield {
                    "key": result.key,
                    "repeat": result.repeat,
                    "scorer": scorer,
                    "step": number,
                    **vars(step),
                    **{f"usage.{name}": amount for name, amount in usage.items()},
                }


def to_frame(rows: Iterable[Row], labels: Iterable[str] = ()) -> Any:
    """Return the rows as a DataFrame. `labels` names further columns, which come first."""
    pandas = require("pandas", "steps_to_pandas()")
    rows = list(rows)
    usage = [*_USUAL_USAGE, *(name for row in rows for name in row if name.startswith("usage."))]
    types = _TYPES | dict.fromkeys(("seconds", *usage), "float64") | dict.fromkeys(_LAST, "object")
    return pandas.DataFrame(
        {
            name: pandas.Series([row.get(name) for row in rows], dtype=types.get(name))
            for name in dict.fromkeys((*labels, *_FIRST, *usage, *_LAST))
        }
    )
