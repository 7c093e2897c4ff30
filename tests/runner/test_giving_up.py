"""Failures that are the model's, and outputs that came only with luck."""

import asyncio
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

import evalckpt
from evalckpt import GiveUp
from evalckpt.cli.main import main
from tests.rigs.evals import counts

pytestmark = pytest.mark.usefixtures("short_pauses")


def one_in_four(n):
    evalckpt.current().add_usage(calls=1)
    if n % 4 < 3:
        raise GiveUp("turn limit")
    return n


async def in_a_group(n):
    async def episode():
        return one_in_four(n)

    async with asyncio.TaskGroup() as group:
        child = group.create_task(episode())
    return child.result()


def judge(n, output):
    return {"right": True, "as number": 1.0, "length": 0.5}


def evaluate(path, task=one_in_four, examples=range(40), **keywords):
    keywords = {"retries": 2, "max_errors": 2, "scorers": {"s": judge}, **keywords}
    return evalckpt.evaluate(path, examples, task, key=int, **keywords)


@pytest.mark.parametrize(
    "way", ["plain", "task group", pytest.param("pool", marks=pytest.mark.slow)]
)
def test_giving_up_is_final_and_counts_as_no(path, way):
    for _ in range(2):
        with ProcessPoolExecutor(2) as pool:
            is_grouped = way == "task group" and sys.version_info >= (3, 11)
            task = in_a_group if is_grouped else one_in_four
            run = evaluate(path, task, executor=pool if way == "pool" else None)
    assert counts(run) == (40, 10, 30, 0) and run.usage == {"calls": 40}
    figures = {name: (s.mean, s.n, s.failed) for name, s in run.summary().items()}
    assert figures == {
        "s.right": (0.25, 40, 0),
        "s.as number": (0.25, 40, 0),
        "s.length": (0.5, 10, 30),
    }
    assert "turn limit" in run[0].error.traceback and "gave up on 30" in repr(run)


def test_every_view_of_a_run_agrees_on_what_was_given_up(path, tmp_path, capsys):
    run = evaluate(path, progress=True)
    assert "s.right 0.2500" in capsys.readouterr().err
    assert run.to_pandas()["score.s.right"].mean() == run.summary(failed=1)["s.right"].mean == 0.25
    assert pickle.loads(pickle.dumps(run[0])).scores == {"s.right": False, "s.as number": False}
    given_up = run.summary(by="status")["failed"]
    assert (given_up["s.right"].mean, given_up["s.right"].n) == (0, 30)
    better = evaluate(tmp_path / "better", lambda n: n)
    assert len(evalckpt.compare(run, better).scores["s.right"].better) == 30
    assert main(["merge", str(tmp_path / "merged"), str(path)]) == main(["status", str(path)]) == 0
    assert evaluate(tmp_path / "merged").usage == {"calls": 40}


def test_a_run_in_which_all_gave_up_scores_nought_and_a_rerun_tries_again(path):
    assert evaluate(path, examples=[0, 1]).summary()["s"].mean == 0
    assert evaluate(path, examples=[0, 1], rerun=True).usage == {"calls": 4}


def test_a_higher_turn_limit_replays_the_turns_that_were_made(edited):
    edited.write("""
        MOST = 2
        def task(n):
            if not any(step("turn", pay, turn) == 3 for turn in range(MOST)):
                raise evalckpt.GiveUp("turn limit")
    """)
    assert [step.output for step in edited.run()[0].steps] == [1, 2]
    assert edited.set(MOST=5).pays() == [2]


def test_a_loop_of_ones_own_can_give_up_too(path):
    with evalckpt.PerExampleCheckpointer(path) as checkpointer:
        for key, _ in checkpointer.pending([0, 1], key=int):
            checkpointer.save(key, None, error=GiveUp() if key else OSError())
        assert [key for key, _ in checkpointer.pending([0, 1], key=int)] == [0]


@pytest.mark.parametrize("retries", [0, 1])
def test_a_summary_counts_the_outputs_that_came_after_a_failed_try(path, tmp_path, retries):
    faults = {1: OSError, 2: OSError, 3: KeyboardInterrupt}

    def task(n):
        if n in faults:
            raise faults.pop(n)

    with pytest.raises(KeyboardInterrupt):
        evalckpt.evaluate(path, range(5), task, key=int, retries=retries)
    run = evalckpt.evaluate(path, range(5), task, key=int)
    assert run.retried_outputs == 2 and "2 outputs came only after a failed try." in repr(run)
    main(["merge", str(tmp_path / "merged"), str(path)])
    assert evalckpt.open_run(tmp_path / "merged").retried_outputs == 2
    assert (
        evalckpt.evaluate(path, range(5), task, key=int, rerun=True, only=[1]).retried_outputs == 1
    )


def test_an_update_does_not_hide_that_a_reply_was_a_second_try(edited):
    edited.write("SUFFIX = ''\ndef task(n): return 1 / (step('ask', pay, n) - 1), SUFFIX")
    assert edited.run([0, 1], retries=1).retried_outputs == 1
    assert edited.set(SUFFIX="!").run([0, 1]).retried_outputs == 1 and edited.paid == []


def test_giving_up_is_a_yes_where_lower_is_better(path, capsys):
    def run(name, task, **keywords):
        toxic = evalckpt.Scorer(lambda n, output: n % 4 == 0, lower_is_better=True)
        delay = evalckpt.Scorer(lambda n, output: 5.5, lower_is_better=True)
        return evaluate(path / name, task, scorers={"toxic": toxic, "delay": delay}, **keywords)

    some, honest = run("some", one_in_four, progress=True), run("honest", lambda n: n)
    assert "toxic 0.7500" in capsys.readouterr().err and 'as "yes" if lower' in repr(some)
    assert some.summary()["toxic"].mean == some.to_pandas()["score.toxic"].mean() == 0.75
    assert evalckpt.compare(honest, some).scores["toxic"].b == 0.75
    assert pickle.loads(pickle.dumps(some[0])).scores == {"toxic": True}
    assert run("all", lambda n: one_in_four(0)).summary()["toxic"].mean == 1
    runs = evalckpt.find_runs(path)
    assert runs.table().best == ["honest"] and "all" not in runs.table(score="delay").best
