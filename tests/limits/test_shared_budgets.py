"""A budget holds when a suite's members, or the number of shards, change."""

from contextlib import suppress

import pyglove as pg
import pytest

import evalckpt
from evalckpt import RunStopped

BUDGET = {"usd": 20}


def pay(number):
    return evalckpt.Output(number, usage={"usd": 1})


def sweep(root, models, size=30, **keywords):
    config = {"model": pg.oneof(list(models))}
    return evalckpt.sweep(root, range(size), lambda _: pay, config=config, key=int, **keywords)


def spent(root):
    return sum(run.usage.get("usd", 0) for run in evalckpt.find_runs(root))


@pytest.mark.parametrize("models", ["cd", "bc", "c"])
def test_a_suites_budget_counts_the_runs_that_it_no_longer_has(path, models):
    sweep(path, "ab", size=8, budget=BUDGET)
    with pytest.raises(RunStopped, match=r"that the suite no longer has: .*model=a"):
        sweep(path, models, budget=BUDGET)
    assert spent(path) == 20


def test_a_suites_budget_leaves_out_runs_that_it_never_had(path):
    evalckpt.evaluate(path / "baseline", range(20), pay)
    sweep(path / "older", "ab", size=10)
    assert [run.state for run in sweep(path, "ab", size=10, budget=BUDGET)] == ["complete"] * 2


@pytest.mark.parametrize(
    "shards",
    [
        [(0, 2), (0, 4), (1, 4), (2, 4), (3, 4), (1, 2)],
        [(0, 4), (0, 2), (1, 2), (1, 4), (2, 4), (3, 4)],
        [(0, 2), None, (1, 2)],
    ],
)
@pytest.mark.parametrize("is_suite", [False, True])
def test_a_budget_holds_when_the_shard_count_changes_and_changes_back(path, shards, is_suite):
    for shard in shards:
        with suppress(RunStopped):
            if is_suite:
                sweep(path, "abcd", size=20, budget=BUDGET, shard=shard)
            else:
                evalckpt.evaluate(path, range(99), pay, key=int, budget=BUDGET, shard=shard)
    assert spent(path) == 20


def test_a_shard_gets_less_if_another_has_spent_more_than_its_part(path):
    for index, cap in enumerate([30, 20]):
        with pytest.raises(RunStopped):
            evalckpt.evaluate(path, range(99), pay, key=int, budget={"usd": cap}, shard=(index, 2))
    assert spent(path) == 20
