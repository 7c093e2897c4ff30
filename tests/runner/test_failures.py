import asyncio
import contextvars
import itertools
import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

import evalckpt
from evalckpt import Output, RunStopped, Score
from evalckpt.runner.job.retry import pause_after
from tests.rigs.evals import counts, outputs, records, rows


def as_async(function):
    async def task(*args):
        await asyncio.sleep(0)
        return function(*args)

    return task


def as_awaitable(function):
    return lambda *args: as_async(function)(*args)


kinds = pytest.mark.parametrize("kind", [lambda function: function, as_async, as_awaitable])


def test_failures_are_results_and_only_they_run_again(attempt, capsys):
    attempt.faults = {f"é{n}?": ValueError(f"bad {n}") for n in (3, 50, 99)}
    run = attempt(rows(100), workers=8)
    assert counts(run) == (100, 97, 3, 0)
    error = run[50].error
    assert (error.type, error.message, run[50].output) == ("ValueError", "bad 50", None)
    assert "raise self.faults" in error.traceback and error.traceback.count('File "') == 1
    assert (run.summary()["correct"].n, run.summary()["correct"].failed) == (97, 3)
    assert "97 of 100 done, 3 failed" in str(run) and "3 x ValueError" in str(run)
    assert capsys.readouterr().err.count("The task failed on key") == 1
    attempt.faults = {}
    assert counts(attempt(rows(100))) == (100, 100, 0, 0) and len(attempt.calls) == 3


@kinds
@pytest.mark.parametrize("workers", [1, 8])
def test_a_run_in_which_every_call_fails_stops_early_and_shows_the_error(path, kind, workers):
    with pytest.raises(RunStopped, match="ZeroDivisionError: division by zero"):
        evalckpt.evaluate(path, range(10_000), kind(lambda n: 1 / 0), workers=workers)
    run = evalckpt.open_run(path)
    assert 20 <= run.counts.failed < 20 + workers and run.state == "interrupted"


@kinds
@pytest.mark.parametrize(("max_errors", "calls"), [(None, 20), (3, 3)])
def test_a_scorer_that_always_fails_stops_the_run(path, kind, max_errors, calls):
    scorers = {"judge": kind(lambda n, output: 1 / 0)}
    with pytest.raises(RunStopped, match=r"(?s)scorer 'judge'.*ZeroDivisionError"):
        evalckpt.evaluate(path, range(200), kind(str), scorers=scorers, max_errors=max_errors)
    run = evalckpt.open_run(path)
    assert (run.counts.done, run.state) == (calls, "interrupted")


def test_a_scorer_that_fails_now_and_then_does_not(path):
    scorers = {"judge": lambda n, output: 1 / (n % 2 - 1)}
    run = evalckpt.evaluate(path, range(60), str, scorers=scorers, max_errors=2)
    assert (run.state, run.summary()["judge"].unscored) == ("complete", 30)


@pytest.mark.parametrize(
    "reply", [(401, {}, {}), (429, {"error": {"code": "insufficient_quota"}}, {})]
)
def test_a_judge_that_is_refused_for_good_stops_the_run(attempt, endpoint, reply):
    endpoint.replies = [reply] * 200
    chat = evalckpt.Chat("judge", "{question}", base_url=endpoint.url)
    scorers = {"judge": lambda example, output: bool(chat(example).value)}
    with pytest.raises(RunStopped, match="no example can succeed"):
        attempt(rows(200), scorers=scorers, workers=4, retries=2)
    assert len(endpoint.requests) <= 4 and evalckpt.open_run(attempt.path).state == "interrupted"


@kinds
def test_a_scorer_is_tried_again_unless_it_returned_no_score(path, short_pauses, kind):
    calls = []

    def judge(n, output):
        calls.append(n)
        evalckpt.current().add_usage(tokens=1)
        return "C" if n else 1 / (len(calls) - 1)

    run = evalckpt.evaluate(path, [0, 1], str, key=int, scorers={"j": kind(judge)}, retries=2)
    assert (calls, run[0].scores, run.usage) == ([0, 0, 1], {"j": 1}, {"tokens": 3})
    assert "The score is 'C'" in run[1].score_errors["j"].message


def test_a_quick_scorer_of_an_async_task_is_called_once_whatever_it_raises(path):
    calls = []

    def scorer(n, output):
        calls.append(n)
        if n == 50:
            raise RuntimeError("Event loop is closed")
        return True

    run = evalckpt.evaluate(path, range(60), as_async(int), key=int, scorers={"s": scorer})
    assert calls == list(range(60)) and run[50].score_errors["s"].type == "RuntimeError"


def test_a_subclass_of_output_gives_its_value_and_usage(path):
    class Reply(Output):
        pass

    run = evalckpt.evaluate(path, [1], lambda _: Reply("a", usage={"tokens": 2}), key=int)
    assert (run[1].output, run[1].usage) == ("a", {"tokens": 2})


class PanicException(BaseException):
    pass


@kinds
@pytest.mark.parametrize("keywords", [{}, {"workers": 4}, {"timeout": 60}])
@pytest.mark.parametrize("error", [PanicException, asyncio.CancelledError, GeneratorExit])
def test_a_base_exception_of_one_example_fails_only_that_one(path, kind, keywords, error):
    def task(n, output=None):
        if n == (3 if output is None else 5):
            raise error
        return n

    scorers = {"s": kind(task)}
    run = evalckpt.evaluate(path, range(9), kind(task), key=int, scorers=scorers, **keywords)
    assert counts(run) == (9, 8, 1, 0) and run.summary()["s"].unscored == 1


def test_an_unknown_keyword_is_a_type_error_of_evaluate(path):
    with pytest.raises(TypeError, match=r"^evaluate\(\) got an unexpected keyword argument 'work'"):
        evalckpt.evaluate(path, [], str, work=2)


def test_max_errors_stops_the_run_or_lets_it_go_on(attempt):
    attempt.faults = dict.fromkeys((row["question"] for row in rows(50)), ValueError())
    with pytest.raises(RunStopped, match="3 examples failed"):
        attempt(rows(50), max_errors=3)
    assert len(attempt.calls) == 3
    assert attempt(rows(50), max_errors=1000).counts.failed == 50


def test_examples_that_always_fail_do_not_block_the_rest_of_a_resume(attempt):
    attempt.faults = dict.fromkeys((row["question"] for row in rows(30)), ValueError())
    attempt(rows(40), limit=30, max_errors=99)
    assert counts(attempt(rows(40))) == (40, 10, 30, 0)


@kinds
def test_a_scorer_that_raises_keeps_the_output_and_runs_again(attempt, kind):
    broken = [True]
    shaky = evalckpt.Scorer(kind(lambda e, o: 1 / (not broken)), ignore="broken")
    scorers = {"shaky": shaky, "fine": kind(lambda e, o: True)}
    run = attempt(rows(3), scorers=scorers)
    assert (run[0].status, run[0].error, run[0].scores) == ("done", None, {"fine": True})
    assert run[0].score_errors["shaky"].type == "ZeroDivisionError"
    assert (run.summary()["shaky"].mean, run.summary()["shaky"].unscored) == (None, 3)
    assert "3 x ZeroDivisionError in scorer shaky" in str(run)
    broken.clear()
    assert attempt(rows(3), scorers=scorers, retry_errors=False)[0].score_errors
    run = attempt(rows(3), scorers=scorers)
    assert (run[0].scores["shaky"], run.errors(), attempt.calls) == (1, {}, [])


def test_what_is_not_a_score_is_never_averaged(path):
    returned = [1, numpy.float32(0.5), numpy.bool_(False), None, float("nan"), "0.9", [1], 2**70]
    run = evalckpt.evaluate(path, range(8), int, key=int, scorers={"s": lambda n, _: returned[n]})
    score = run.summary()["s"]
    assert (score.mean, score.n, score.not_applicable, score.unscored) == (0.5, 3, 1, 4)
    assert "The score is nan" in run[4].score_errors["s"].message
    assert "4 unscored, 1 not applicable" in str(run)


def test_a_scorer_cannot_take_the_name_of_anothers_score(attempt):
    scorers = {"judge": lambda e, o: {"terse": 1}, "judge.terse": lambda e, o: 0}
    with pytest.raises(evalckpt.EvalckptError, match="would be taken for one of the scores"):
        attempt(rows(2), scorers=scorers)
    assert attempt.calls == []
    run = attempt(rows(2), scorers={"f": lambda e, o: 1, "f0.5": lambda e, o: 0})
    assert run[0].scores == {"f": 1, "f0.5": 0}


def test_a_scorer_may_give_several_scores_with_explanations_and_usage(path):
    def judge(example, output):
        evalckpt.current().add_usage(tokens=1)
        return {"style": Score(4, "terse", usage={"tokens": 7}), "true": True}

    evalckpt.evaluate(path, [1], int, key=int, scorers={"judge": judge})
    run = evalckpt.open_run(path)
    assert run[1].scores == {"judge.style": 4, "judge.true": True}
    assert (run[1].explanations, run.usage) == ({"judge.style": "terse"}, {"tokens": 8})


@kinds
def test_tasks_and_scorers_run_concurrently_up_to_workers(path, kind):
    barrier = threading.Barrier(4, timeout=60)
    scorers = {"met": lambda example, output: barrier.wait() >= 0}
    run = evalckpt.evaluate(path, range(8), kind(int), scorers=scorers, workers=4)
    assert run.summary()["met"].n == 8
    run = evalckpt.evaluate(path, range(8), kind(int), scorers=scorers, workers=4, rescore=True)
    assert run.summary()["met"].n == 8


def test_a_plain_scorer_of_an_async_task_may_run_a_loop_of_its_own(path):
    def scorer(n, output):
        return n < 50 or asyncio.run(asyncio.sleep(0, True))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # the coroutine of the refused first try
        run = evalckpt.evaluate(path, range(60), as_async(int), scorers={"s": scorer})
    assert run.summary()["s"].n == 60


def test_a_slip_in_metadata_costs_no_output_and_errors_keep_their_type(path, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "from-the-environment")

    def task(n):
        if n:
            raise StopIteration(os.environ["SOME_API_KEY"])
        return Output("paid", metadata="a note")

    run = evalckpt.evaluate(path, [0, 1], task, key=int)
    assert (run[0].output, run[0].metadata) == ("paid", {"value": "a note"})
    assert str(run[1].error) == "StopIteration: **********"


def test_no_more_than_workers_calls_are_in_flight(path):
    running, seen = set(), []

    async def task(n):
        running.add(n)
        await asyncio.sleep(0.02)
        seen.append(len(running))
        running.remove(n)

    evalckpt.evaluate(path, range(60), task, workers=5)
    assert max(seen) == 5


@kinds
def test_retries_and_all_that_they_spend(path, short_pauses, kind):
    tries = itertools.count(1)

    def task(example):
        evalckpt.current().add_usage(tokens=10)
        evalckpt.current().metadata["try"] = number = next(tries)
        if number < 5:
            raise ConnectionError
        return Output("ok", usage={"cost": 0.5})

    run = evalckpt.evaluate(path, [1], kind(task), key=int, retries=2)
    assert (run[1].status, run[1].usage, run[1].metadata) == ("failed", {"tokens": 10}, {"try": 3})
    run = evalckpt.evaluate(path, [1], kind(task), key=int, retries=2)
    assert (run[1].output, run[1].usage) == ("ok", {"tokens": 10, "cost": 0.5})
    evalckpt.evaluate(path, [1], kind(task), key=int, rerun=True)
    assert evalckpt.open_run(path).usage == {"tokens": 60, "cost": 1.0}


def test_pauses_grow_have_jitter_and_a_ceiling():
    for tries, low, high in [(1, 0.25, 0.5), (3, 1, 2), (5000, 15, 30)]:
        pauses = {pause_after(ValueError(), tries, 9999) for _ in range(20)}
        assert len(pauses) > 1 and low <= min(pauses) <= max(pauses) <= high
    assert pause_after(ValueError(), 3, 2) is None


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize(
    "task",
    [
        "def task(n):\n    n == 1 and time.sleep(9999)",
        "async def task(n):\n    await asyncio.sleep(9999 * (n == 1))",
        "task = lambda n: asyncio.sleep(9999 * (n == 1))",
    ],
)
@pytest.mark.slow
def test_a_hung_task_fails_as_a_timeout_and_the_process_exits(script, task, workers):
    call = f"evalckpt.evaluate('run', range(5), task, key=int, timeout=1, workers={workers})"
    script.write(f"import asyncio\n{task}\n{call}")
    script.run()
    run = evalckpt.open_run(script.folder / "run")
    assert counts(run) == (5, 4, 1, 0)
    assert str(run[1].error) == "TimeoutError: The call timed out after 1 s."


def test_one_worker_runs_in_the_calling_thread(path):
    run = evalckpt.evaluate(path, [1], lambda _: threading.get_ident(), key=int)
    assert run[1].output == threading.get_ident()


@kinds
def test_a_task_sees_the_callers_context_variables(path, kind):
    variable = contextvars.ContextVar("trace")
    variable.set("mine")
    run = evalckpt.evaluate(path, [1, 2], kind(lambda _: variable.get()), workers=2, timeout=60)
    assert set(outputs(run).values()) == {"mine"}


@kinds
def test_it_works_inside_a_running_loop_and_off_the_main_thread(tmp_path, kind):
    def run(name):
        return evalckpt.evaluate(tmp_path / name, range(9), kind(str), workers=3).counts.done

    async def in_a_loop():
        return run("loop")

    assert asyncio.run(in_a_loop()) == 9
    with ThreadPoolExecutor() as pool:
        assert pool.submit(run, "thread").result() == 9


def test_an_async_task_may_run_an_eval_of_its_own(tmp_path):
    async def outer(n):
        return evalckpt.evaluate(tmp_path / str(n), [1], as_async(str)).counts.done

    assert outputs(evalckpt.evaluate(tmp_path / "outer", [7], outer, key=int, version=1)) == {7: 1}


@kinds
def test_aevaluate_uses_the_callers_loop(path, kind):
    async def main():
        loop, seen = asyncio.get_running_loop(), []

        async def scorer(example, output):
            return asyncio.get_running_loop() is loop

        async def on_result(result):
            seen.append(result.output)

        run = await evalckpt.aevaluate(
            path, range(5), kind(str), scorers={"here": scorer}, on_result=on_result
        )
        return run.summary()["here"].mean, seen

    assert asyncio.run(main()) == (1, list("01234"))


def test_cancelling_aevaluate_saves_the_calls_in_flight(path):
    async def main():
        begun = asyncio.Semaphore(0)

        async def task(n):
            begun.release()
            await asyncio.sleep(0.5)

        running = asyncio.ensure_future(evalckpt.aevaluate(path, range(50), task, workers=3))
        for _ in range(3):
            await begun.acquire()
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running

    asyncio.run(main())
    assert counts(evalckpt.open_run(path)) == (50, 3, 0, 47)


@pytest.mark.parametrize("kind", [as_async, as_awaitable])
@pytest.mark.parametrize("timeout", [None, 60])
def test_a_task_that_is_cancelled_from_within_only_fails(path, kind, timeout):
    def task(n):
        if n == 1:
            raise asyncio.CancelledError

    assert counts(evalckpt.evaluate(path, range(3), kind(task), timeout=timeout)) == (3, 2, 1, 0)


@kinds
@pytest.mark.parametrize("timeout", [None, 60])
@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
def test_an_exit_raised_by_the_task_reaches_the_caller(path, kind, timeout, error):
    def task(n):
        if n == 3:
            raise error

    with pytest.raises(error):
        evalckpt.evaluate(path, range(9), kind(task), timeout=timeout)
    assert counts(evalckpt.open_run(path)) == (9, 3, 0, 6)


@pytest.mark.parametrize("workers", [1, 4])
def test_on_result_gets_each_new_result_once_with_its_scores(attempt, workers):
    attempt(rows(2))
    attempt.faults = {"é3?": ValueError()}
    seen = []
    attempt(rows(5), workers=workers, on_result=lambda r: seen.append((r.key, r.status, r.scores)))
    correct = {"correct": True}
    assert sorted(seen) == [(2, "done", correct), (3, "failed", {}), (4, "done", correct)]


def test_an_error_in_on_result_stops_the_run_and_loses_nothing(attempt):
    with pytest.raises(ZeroDivisionError):
        attempt(rows(9), on_result=lambda result: 1 / (result.key - 2))
    assert len(attempt.calls) == len(records(attempt.path, "output")) == 3


def test_current_outside_a_task_says_where_it_works():
    with pytest.raises(evalckpt.EvalckptError, match="only inside a task"):
        evalckpt.current()
