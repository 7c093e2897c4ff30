"""Budgets and rates, for any task."""

import asyncio
import itertools
import time
from concurrent.futures import ProcessPoolExecutor

import pytest

import evalckpt
from evalckpt import BadInput, Output, RunStopped, Score, step
from evalckpt.limits import rate
from evalckpt.limits.rate import Pace

pytestmark = pytest.mark.usefixtures("short_pauses")


def pay(*_):
    time.sleep(0.005)
    return Output(1, usage={"usd": 0.1})


async def pay_async(*_):
    await asyncio.sleep(0.005)
    return Output(1, usage={"usd": 0.1})


def agent(n):
    return [step("turn", pay, turn) + step("tool", abs, turn) for turn in range(1 + n % 9)]


async def async_agent(n):
    return await asyncio.gather(*(step("turn", lambda: pay_async()) for _ in range(1 + n % 9)))


def stubborn_agent(n):
    try:
        return agent(8)
    except BaseException:
        return "swallowed"


def judge(n, output):
    return Score(True, usage=pay().usage)


SET_UPS = {
    "plain": (pay, {}),
    "async": (pay_async, {}),
    "judged": (pay, {"scorers": {"a": judge, "b": judge, "c": judge, "free": lambda n, o: True}}),
    "only a judge": (str, {"scorers": {"a": judge}}),
    "agent": (agent, {"scorers": {"a": judge}}),
    "async agent": (async_agent, {}),
    "stubborn agent": (stubborn_agent, {}),
    "lists": (lambda numbers: [pay() for _ in numbers], {"batch_size": 16}),
}


def evaluate(path, task, examples=range(200), **keywords):
    return evalckpt.evaluate(path, examples, task, key=int, progress=False, **keywords)


@pytest.mark.parametrize("workers", [pytest.param(1, marks=pytest.mark.slow), 64])
@pytest.mark.parametrize(("task", "keywords"), SET_UPS.values(), ids=SET_UPS)
def test_a_budget_caps_the_whole_run_and_a_higher_one_goes_on(path, task, keywords, workers):
    for cap in (2, 2, 3.55):
        with pytest.raises(RunStopped, match="used up"):
            evaluate(path, task, range(45), budget={"usd": cap}, workers=workers, **keywords)
        run = evalckpt.open_run(path)
        assert cap - 0.01 < run.usage["usd"] < cap + 0.21 and not run.errors()
        assert "swallowed" not in [result.output for result in run.values()]
    run = evaluate(path, task, range(45), budget={"usd": 99}, workers=64, **keywords)
    fresh = evaluate(path.with_name("fresh"), task, range(45), workers=64, **keywords)
    assert run.usage["usd"] == pytest.approx(fresh.usage["usd"]) and run == fresh


def test_a_budget_that_just_suffices_stops_nothing_and_free_scores_are_given(path):
    scorers = {"free": lambda n, output: True}
    assert evaluate(path, pay, range(10), budget={"usd": 1}, workers=8).state == "complete"
    with pytest.raises(RunStopped):
        evaluate(path, pay, budget={"usd": 3}, workers=8, scorers=scorers)
    assert evalckpt.open_run(path).summary()["free"].n == 30


def test_failed_tries_count_against_it(path):
    def task(n):
        evalckpt.current().add_usage(tokens=1)
        assert n < 2

    with pytest.raises(RunStopped, match="10 tokens, is used up"):
        evaluate(path, task, budget={"tokens": 10}, retries=99)
    assert evalckpt.open_run(path).usage == {"tokens": 10}


@pytest.mark.slow
def test_a_budget_holds_on_a_process_pool(path):
    with ProcessPoolExecutor(2) as pool, pytest.raises(RunStopped):
        evaluate(
            path, agent, [9 * n for n in range(99)], budget={"usd": 2}, executor=pool, workers=32
        )
    assert evalckpt.open_run(path).usage["usd"] == pytest.approx(2)


def test_each_shard_has_its_part_of_what_is_left(path):
    evaluate(path, pay, limit=10)
    for index in [0, 1, 0, 2, 3]:
        with pytest.raises(RunStopped, match="This shard's part"):
            evaluate(path, pay, budget={"usd": 5}, shard=(index, 4), workers=8)
    assert evalckpt.open_run(path).usage["usd"] == pytest.approx(5)


def test_a_budget_on_what_nothing_reports_is_an_error_at_the_first_result(path):
    with pytest.raises(BadInput, match=r"on 'dollars'.*only usd"):
        evaluate(path, pay, budget={"dollars": 5}, workers=64)
    assert evalckpt.open_run(path).counts.done == 1


@pytest.mark.parametrize("name", ["budget", "rate"])
@pytest.mark.parametrize("given", [20, {"usd": 0}, {"usd": "20"}, {"usd": float("nan")}, {1: 1}])
def test_amounts_are_checked(path, name, given):
    with pytest.raises(BadInput, match="amounts above 0"):
        evaluate(path, pay, **{name: given})


def test_a_dry_run_says_what_the_rest_will_cost(path, capsys):
    keywords = {"scorers": {"a": judge}, "dry_run": True}
    evaluate(path, pay, **keywords)
    assert "Nothing has finished yet" in capsys.readouterr().out
    evaluate(path, pay, scorers={"a": judge}, limit=20)
    evaluate(path, pay, budget={"usd": 10}, rate={"requests": 6}, **keywords)
    printed = capsys.readouterr().out
    assert "Judging by 20 finished results, the rest takes about $36.00, 30 min of task" in printed
    assert "only $6.00 left" in printed


class Starts(list):
    def note(self, *_):
        self.append(time.monotonic())
        return Output(1, usage={"tokens": 10})

    def are_spread(self, count, gap):
        """Only that none came early: a busy machine may make any call late."""
        times = sorted(self)
        return len(times) == count and times[-1] - times[0] > (count - 3) * gap


@pytest.mark.parametrize("rate", [{"requests": 3000}, {"tokens": 30_000, "requests": 1e6}])
@pytest.mark.parametrize("where", ["task", "async task", "steps", "judge"])
def test_a_rate_spreads_calls_wherever_they_are_made(path, rate, where):
    starts = Starts()

    async def async_task(n):
        return starts.note()

    task = {
        "task": starts.note,
        "async task": async_task,
        "steps": lambda n: [step("ask", starts.note, turn) for turn in range(4)],
        "judge": str,
    }[where]
    scorers = {"s": lambda n, o: step("ask", starts.note)} if where == "judge" else None
    evaluate(
        path,
        task,
        range(4 if where == "steps" else 16),
        rate=rate,
        workers=8,
        scorers=scorers,
        version=1,
    )
    assert starts.are_spread(16, 0.02)


def test_replays_and_free_scorers_wait_for_no_rate(edited):
    edited.write(
        "SUFFIX = ''\ndef task(n): return step('a', pay, n), SUFFIX\ndef judge(n, o): return 1"
    )
    edited.run(range(30))
    assert edited.set(SUFFIX="!").run(range(30), rate={"requests": 0.01}).state == "complete"


def test_a_rate_on_what_nothing_reports_gets_a_warning(path):
    with pytest.warns(UserWarning, match="rate is on 'tokns'"):
        evaluate(path, pay, range(3), rate={"tokns": 5})


def test_a_pace_serves_callers_in_turn_evenly_and_corrects_its_guess(monkeypatch):
    clock = [100.0]
    monkeypatch.setattr(rate, "monotonic", lambda: clock[0])
    limit, began, waiting = Pace({"requests": 60, "tokens": 600}), [], list("abcd")
    for _ in itertools.takewhile(lambda _: waiting, range(9999)):
        for caller in sorted(waiting, reverse=bool(began)):
            if not limit.take(caller, {"requests": 1, "tokens": 5}):
                waiting.remove(caller)
                began.append((caller, round(clock[0] - 100)))
                limit.correct({"tokens": 25 * (caller == "b")})
        clock[0] += 0.01
    assert began == [("a", 0), ("b", 1), ("c", 4), ("d", 5)]


def test_no_caller_is_told_to_sleep_past_its_turn(monkeypatch):
    clock = [100.0]
    monkeypatch.setattr(rate, "monotonic", lambda: clock[0])
    limit, wakes, left = Pace({"requests": 1500}), dict.fromkeys(range(64), 100.0), 500
    while left:
        caller = min(wakes, key=wakes.get)
        clock[0] = wakes[caller]
        pause = limit.take(caller, {"requests": 1})
        wakes[caller], left = clock[0] + (pause or 0.05), left - (not pause)
    assert clock[0] - 100 == pytest.approx(499 / 25, abs=0.05)


@pytest.mark.slow
def test_waiting_for_the_rate_does_not_use_up_a_timeout(path):
    run = evaluate(path, agent, range(0, 720, 9), rate={"requests": 1200}, workers=64, timeout=1.5)
    assert run.counts.done == 80
