"""A task that takes a list."""

import asyncio
import os
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy
import pytest

import evalckpt
from evalckpt import GiveUp, Output, RunStopped
from tests.rigs.evals import counts, outputs

pytestmark = pytest.mark.usefixtures("short_pauses")


class Model:
    def __init__(self, answer=lambda numbers: [n * n for n in numbers]):
        self.calls, self.answer = [], answer

    def __call__(self, numbers):
        self.calls.append(list(numbers))
        return self.answer(numbers)

    def run(self, path, examples=range(10), **keywords):
        self.calls.clear()
        return evalckpt.evaluate(path, examples, self, **{"key": int, "version": 1, **keywords})


def squares(count):
    return {n: n * n for n in range(count)}


@pytest.mark.parametrize("form", [list, iter])
def test_a_resume_packs_only_what_is_left_in_any_size(path, form):
    model, scorers = Model(), {"even": lambda n, output: output % 2 == 0}
    model.run(path, form(range(10)), batch_size=4, only=[1, 2, 5])
    run = model.run(path, form(range(10)), batch_size=3, scorers=scorers)
    assert model.calls == [[0, 3, 4], [6, 7, 8], [9]] and outputs(run) == squares(10)
    assert run.summary()["even"].n == 10 and run.state == "complete"


def test_repeats_and_shards_fill_lists_too(path):
    model = Model()
    for index in range(2):
        run = model.run(path, batch_size=4, repeats=3, shard=(index, 2))
        assert all(len(call) == 4 for call in model.calls[:-1])
    assert counts(run) == (30, 30, 0, 0)


def test_an_exception_in_the_list_fails_its_own_example_and_gets_its_retries(path):
    errors = {2: [OSError("once")], 5: [OSError("always")] * 9, 7: [GiveUp()], 8: [object()]}
    model = Model(lambda numbers: [errors[n].pop() if errors.get(n) else n for n in numbers])
    run = model.run(path, batch_size=10, retries=2)
    assert model.calls[1:] == [[2, 5], [5]] and run.retried_outputs == 1
    assert {key: r.error.type for key, r in run.items() if r.error} == {
        5: "OSError",
        7: "GiveUp",
        8: "Unstorable",
    }


@pytest.mark.parametrize("culprits", [{0}, {255}, {7, 8, 200}, set(range(0, 256, 2))])
def test_a_call_that_raises_is_split_until_the_culprits_are_found(path, culprits):
    model = Model(lambda numbers: [n * n // (n not in culprits) for n in numbers])
    run = model.run(path, range(256), batch_size=256, max_errors=200 if 2 in culprits else None)
    assert {key for key, result in run.items() if result.error} == culprits
    assert outputs(run).items() <= squares(256).items() and run.retried_outputs == 0
    assert len(model.calls) <= 20 * len(culprits)
    assert model.run(path, range(256), batch_size=256, max_errors=200).counts.failed == len(
        culprits
    )


def test_a_lack_of_memory_fails_nothing(path):
    def answer(numbers):
        if len(numbers) > 5:
            raise MemoryError
        return [n * n for n in numbers]

    assert outputs(Model(answer).run(path, range(64), batch_size=32)) == squares(64)


WRONG = {
    "raises": lambda numbers: 1 / 0,
    "too short": lambda numbers: numbers[1:],
    "too long": lambda numbers: [*numbers, 0],
    "text": lambda numbers: "x" * len(numbers),
    "a dict": lambda numbers: dict.fromkeys(numbers),
    "nothing": lambda numbers: None,
}


@pytest.mark.parametrize("answer", WRONG.values(), ids=WRONG)
@pytest.mark.parametrize("size", [4, 256])
def test_an_error_that_every_example_would_get_stops_the_run_after_few_calls(path, answer, size):
    model = Model(answer)
    with pytest.raises(RunStopped, match=r"ZeroDivision|one output for each"):
        model.run(path, range(1000), batch_size=size)
    assert len(model.calls) <= 16 and evalckpt.open_run(path).counts.done == 0


def test_a_dropped_output_never_shifts_the_others(path):
    run = Model(lambda numbers: [n * n for n in numbers if n != 3]).run(path, batch_size=10)
    assert outputs(run) == {n: n * n for n in range(10) if n != 3}


@pytest.mark.parametrize("form", [tuple, iter, numpy.array])
def test_any_sequence_will_do(path, form):
    model = Model(lambda numbers: form([numbers.pop(0) ** 2 for _ in list(numbers)]))
    assert outputs(model.run(path, batch_size=4)) == squares(10)


def test_usage_and_time_are_shared_out(path):
    def answer(numbers):
        evalckpt.current().add_usage(tokens=10, usd=1.0)
        time.sleep(0.04)
        return [Output(n, usage={"own": n}, metadata={"n": n}) for n in numbers]

    run = Model(answer).run(path, range(4), batch_size=4)
    assert [result.usage["tokens"] for result in run.values()] == [3, 3, 2, 2]
    assert (run[3].usage["own"], run[3].metadata) == (3, {"n": 3})
    assert run.usage == {"tokens": 10, "usd": 1, "own": 6} and run[0].seconds * 4 >= 0.039


def test_the_next_list_is_not_held_up_by_scoring(path):
    last_call, callers = threading.Event(), set()

    def answer(numbers):
        callers.add(threading.current_thread())
        return (99 in numbers and last_call.set(), numbers)[1]

    scorers = {"waited": lambda n, output: last_call.wait(30)}
    seen = []
    run = Model(answer).run(path, range(100), batch_size=5, scorers=scorers, on_result=seen.append)
    assert run.summary()["waited"].mean == 1 and len(seen) == 100
    assert callers == {threading.current_thread()}


def test_async_lists_run_side_by_side(path):
    running, most = set(), []

    async def task(numbers):
        running.add(numbers[0])
        await asyncio.sleep(0.02)
        most.append(len(running))
        running.remove(numbers[0])
        return [n * n // (n != 7) for n in numbers]

    run = evalckpt.evaluate(path, range(40), task, key=int, batch_size=4, workers=3)
    assert counts(run) == (40, 39, 1, 0) and max(most) == 3


class Odd(Exception):
    def __init__(self, a, b):  # It cannot be unpickled.
        super().__init__(a)


def in_a_worker(numbers):
    if 13 in numbers and threading.current_thread() is threading.main_thread():
        os.kill(os.getpid(), 9)
    return (Odd("odd", 1) if n in (3, 13) else n * n // (n != 9) for n in numbers)


@pytest.mark.parametrize(
    "kind", [ThreadPoolExecutor, pytest.param(ProcessPoolExecutor, marks=pytest.mark.slow)]
)
def test_lists_go_to_an_executor(path, kind):
    with kind(2) as pool:
        run = evalckpt.evaluate(path, range(20), in_a_worker, key=int, batch_size=8, executor=pool)
    last = "Odd" if kind is ThreadPoolExecutor else "ProcessDied"
    errors = {key: result.error.type for key, result in run.items() if result.error}
    assert errors == {3: "Odd", 9: "ZeroDivisionError", 13: last}
    assert outputs(run).items() < squares(20).items() and run.counts.done == 17


@pytest.mark.slow
def test_an_example_that_kills_the_process_is_found_in_its_list(script):
    script.write("""
        def task(numbers):
            if 5 in numbers:
                os.kill(os.getpid(), 9)
            return [note(n) for n in numbers]
        evalckpt.evaluate("run", range(12), task, key=int, batch_size=4)
    """)
    assert 0 in (script.run(status=None).returncode for _ in range(7))
    assert sorted(map(int, script.calls)) == [n for n in range(12) if n != 5]


def test_an_edit_to_one_examples_file_runs_only_that_one(edited):
    names = [f"{n}.txt" for n in range(4)]
    for name in names:
        (edited.path.parent / name).write_text("old")
    time.sleep(0.02)
    edited.write("def task(names): return [pay(name) and open(name).read() for name in names]")
    edited.run(names, key=str, batch_size=4)
    (edited.path.parent / names[2]).write_text("new")
    assert edited.pays(names, key=str, batch_size=4) == [names[2]]


def test_a_chat_is_no_task_for_lists(path):
    with pytest.raises(evalckpt.BadInput, match="batch=True"):
        evalckpt.evaluate(path, ["a"], evalckpt.Chat("m"), batch_size=2)


def test_an_outage_is_ridden_out_with_retries(path):
    model = Model(lambda numbers: [n * n // (len(model.calls) > 14) for n in numbers])
    run = model.run(path, range(64), batch_size=64, retries=9)
    assert outputs(run) == squares(64) and run.retried_outputs == 1


@pytest.mark.parametrize("is_passed_on", [False, True])
def test_a_chats_usage_in_a_list_is_counted_once(path, endpoint, is_passed_on):
    chat = evalckpt.Chat("m", base_url=endpoint.url)
    model = Model(lambda ns: [r if is_passed_on else r.value for r in map(chat, map(str, ns))])
    run = model.run(path, range(4), batch_size=4)
    assert (run.usage["prompt_tokens"], run[3].usage["prompt_tokens"]) == (20, 5)
