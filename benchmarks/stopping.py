"""How many calls `until` needs on GSM8K's four recorded models: each pair, and the best of four.

Other keys give another sample order. Many orders are walked with no run, which is quick. A few are
also run for real, to count the calls that are in flight when the decision is made.
"""

import json
import time
from collections.abc import Callable, Iterator
from itertools import combinations
from pathlib import Path
from random import Random
from statistics import median, quantiles
from typing import Any

import pyglove as pg
from workload import DATA

import evalckpt
from evalckpt.analysis.criteria import PairedCriterion
from evalckpt.store.sampling import sample_rank
from tests.rigs.elimination import eliminate

MODELS = ("175b_verification", "6b_verification", "175b_finetuning", "6b_finetuning")  # best first
WALKED_ORDERS, REAL_ORDERS, WORKERS = 2000, 9, (1, 16)
CALL_SECONDS = 0.02  # the median time of a call, where there are several workers

Row = dict[str, Any]
Ending = tuple[int, str | None]  # the calls that were needed, and the winner


def examples_in(order: int, size: int) -> list[Row]:
    return [{"id": f"{order}-{number}", "number": number} for number in range(size)]


def walk_pair(rows: list[Row], models: tuple[str, ...]) -> Ending:
    """The first model is evaluated against a finished run of the second."""
    criterion, (new, baseline) = PairedCriterion(), models
    for row in rows:
        criterion.add([row[new]], [row[baseline]])
        if criterion.outcome:
            return criterion.n, new if criterion.outcome == "better" else baseline
    return len(rows), None


def walk_all(rows: list[Row], models: tuple[str, ...]) -> Ending:
    elimination, calls = eliminate(models, rows)
    return calls, elimination.best


def real_calls(
    folder: Path, rows: list[Row], models: tuple[str, ...], order: int, workers: int
) -> int:
    """Count the calls that reach the task, in an `evaluate` of a pair or a `sweep` of all."""
    calls, examples = [], examples_in(order, len(rows))

    def replay(model: str, is_counted: bool = True) -> Callable[[Row], bool]:
        def task(example: Row) -> bool:
            if is_counted:
                calls.append(example["id"])
            if is_counted and workers > 1:
                time.sleep(CALL_SECONDS * Random(model + example["id"]).lognormvariate(0, 0.5))
            return rows[example["number"]][model]

        return task

    scorers = {"correct": evalckpt.Scorer(lambda example, output: output, version=1)}
    keywords = {"key": "id", "version": 1, "scorers": scorers, "progress": False}
    path = folder / f"{order}-{workers}-{'-'.join(models)}"
    if len(models) == 2:
        finished = folder / f"{order}-{models[1]}"
        baseline = evalckpt.evaluate(finished, examples, replay(models[1], False), **keywords)
        keywords |= {"workers": workers, "until": evalckpt.Until(against=baseline)}
        evalckpt.evaluate(path, examples, replay(models[0]), **keywords)
    else:
        keywords |= {"workers": workers, "until": evalckpt.Until(best=True)}
        config = {"model": pg.oneof(list(models))}
        evalckpt.sweep(path, examples, lambda one: replay(one["model"]), config=config, **keywords)
    return len(calls)


def figures(folder: Path, scale: float) -> Iterator[tuple[str, dict[str, Any]]]:
    recorded = map(json.loads, DATA.read_bytes().splitlines())
    rows = [{model: row[model]["is_correct"] for model in MODELS} for row in recorded]
    orders = []
    for order in range(max(REAL_ORDERS, round(WALKED_ORDERS * scale))):
        drawn = sorted(examples_in(order, len(rows)), key=lambda one: sample_rank(one["id"]))
        orders.append([rows[example["number"]] for example in drawn])

    def gap(models: tuple[str, ...]) -> float:
        return 100 * sum(row[models[0]] - row[models[1]] for row in rows) / len(rows)

    for models in [*sorted(combinations(MODELS, 2), key=gap, reverse=True), MODELS]:
        is_pair = len(models) == 2
        endings = [(walk_pair if is_pair else walk_all)(order, models) for order in orders]
        calls, winners = zip(*endings, strict=True)
        found = {
            "gap": gap(models),
            "all": len(rows) * (1 if is_pair else len(models)),
            "median": median(calls),
            "90th": quantiles(calls, n=10)[-1],
            "undecided": winners.count(None) / len(orders),
            "wrong": sum(winner not in (None, models[0]) for winner in winners) / len(orders),
        }
        for workers in WORKERS:
            extra = [
                real_calls(folder, rows, models, order, workers) - calls[order]
                for order in range(max(1, round(REAL_ORDERS * min(1, scale))))
            ]
            found |= {f"extra {workers}": median(extra), f"most extra {workers}": max(extra)}
        yield f"stopping {' against '.join(models) if is_pair else 'the best of four'}", found
