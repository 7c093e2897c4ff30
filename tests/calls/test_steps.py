import asyncio
import itertools
import threading

import pytest

import evalckpt
from evalckpt import Output, step
from tests.rigs.evals import records


class Model:
    """Never gives the same answer twice. It raises at the calls in `faults`."""

    def __init__(self, **faults):
        self.calls = []
        self.faults = {int(name[1:]): error for name, error in faults.items()}

    def ask(self, prompt):
        self.calls.append(prompt)
        evalckpt.current().add_usage(tokens=1)
        if len(self.calls) in self.faults:
            raise self.faults[len(self.calls)]
        return len(self.calls)

    async def ask_async(self, prompt):
        await asyncio.sleep(0)
        return self.ask(prompt)


def evaluate(path, task, examples=(0,), **keywords):
    return evalckpt.evaluate(path, examples, task, key=int, version=1, **keywords)


def test_an_agent_killed_at_its_ninth_call_replays_eight(script):
    script.write("""
        def ask(turn):
            note(turn)
            if turn == 9 and sys.argv[1] == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            return evalckpt.Output((turn,), usage={"tokens": 1})
        agent = lambda _: [evalckpt.step("ask", ask, turn) for turn in range(1, 11)]
        run = evalckpt.evaluate("run", [0], agent, key=int)
        assert run[0].output == [(turn,) for turn in range(1, 11)]
        assert run[0].usage == run.usage == {"tokens": 10}
    """)
    script.run("die", status=-9)
    script.run("live")
    assert script.calls == "1 2 3 4 5 6 7 8 9 9 10".split()


@pytest.mark.parametrize("hidden", [False, True])
def test_async_steps_replay_and_equal_calls_stay_apart(path, hidden):
    model = Model(_3=KeyboardInterrupt())
    ask = (lambda prompt: model.ask_async(prompt)) if hidden else model.ask_async

    async def task(example):
        first = await asyncio.gather(step("sample", ask, "p"), step("sample", ask, "p"))
        return [*first, await step("sample", ask, "p")]

    with pytest.raises(KeyboardInterrupt):
        evaluate(path, task)
    assert evaluate(path, task)[0].output == [1, 2, 4]


def test_a_step_belongs_to_its_example_repeat_and_arguments(path):
    model, prompts = Model(_8=KeyboardInterrupt()), ["a", "b"]

    def task(example):
        return [step("ask", model.ask, prompt=prompt) for prompt in prompts]

    with pytest.raises(KeyboardInterrupt):
        evaluate(path, task, [0, 1], repeats=2)
    prompts.reverse()
    run = evaluate(path, task, [0, 1], repeats=2)
    assert [result.output for result in run.results()] == [[1, 2], [3, 4], [5, 6], [9, 7]]


@pytest.mark.parametrize("retries", [0, 1])
def test_steps_replay_after_an_error_from_inside_a_step(path, short_pauses, retries):
    model = Model(_2=ConnectionError())

    def task(example):
        try:
            return [step("a", model.ask, "a"), step("b", model.ask, "b")]
        except ConnectionError as error:
            raise RuntimeError("wrapped") from error

    evaluate(path, task, retries=retries)
    run = evaluate(path, task)
    assert (run[0].output, run[0].usage, run.usage) == ([1, 3], {"tokens": 2}, {"tokens": 3})


@pytest.mark.parametrize("retries", [0, 1])
def test_a_bad_answer_is_not_replayed_after_the_task_choked_on_it(path, short_pauses, retries):
    model = Model()

    def task(example):
        return 1 / (step("ask", model.ask, "p") - 1)

    evaluate(path, task, retries=retries)
    run = evaluate(path, task)
    assert (run[0].output, run.usage) == (1, {"tokens": 2})


def test_steps_replay_after_a_timeout_inside_one_and_the_late_task_is_stopped(path):
    model, release, ended = Model(), threading.Event(), threading.Event()

    def task(example):
        try:
            first = step("a", model.ask, "a")
            step("wait", lambda: release.wait())
            return first, step("b", model.ask, "b")
        finally:
            ended.set()

    assert evaluate(path, task, timeout=0.5)[0].error.type == "TimeoutError"
    release.set()
    assert ended.wait(60) and model.calls == ["a"]
    assert evaluate(path, task)[0].output == (1, 2)


def test_a_rerun_starts_afresh(path):
    model = Model(_2=ConnectionError())

    def task(example):
        return [step("a", model.ask, "a"), step("b", model.ask, "b")]

    evaluate(path, task)
    assert evaluate(path, task, rerun=True)[0].output == [3, 4]
    assert evaluate(path, task, rerun=True)[0].output == [5, 6]


def test_saved_steps_make_changed_settings_a_mismatch(path):
    model = Model(_2=KeyboardInterrupt())

    def task(example):
        return [step("a", model.ask, "a"), step("b", model.ask, "b")]

    with pytest.raises(KeyboardInterrupt):
        evaluate(path, task, config=1)
    with pytest.raises(evalckpt.ConfigMismatch):
        evaluate(path, task, config=2)
    assert evaluate(path, task, config=2, on_change="restart")[0].output == [3, 4]
    assert evaluate(path, task, config=1)[0].output == [1, 5]


def test_nested_steps_replay_with_their_usage_and_metadata(path):
    model = Model(_3=KeyboardInterrupt())

    def outer():
        evalckpt.current().metadata.setdefault("turns", []).append("outer")
        return Output(step("ask", model.ask, "p"), usage={"tokens": 10})

    def task(example):
        return [step("outer", outer), step("outer", outer), step("ask", model.ask, "p")]

    with pytest.raises(KeyboardInterrupt):
        evaluate(path, task)
    run = evaluate(path, task)
    assert (run[0].output, run[0].metadata) == ([1, 2, 4], {"turns": ["outer", "outer"]})
    assert (run[0].usage, run.usage) == ({"tokens": 23}, {"tokens": 24})


def test_a_step_whose_blob_is_lost_is_made_again(path):
    made = itertools.count()

    def task(example):
        text = step("big", lambda: str(next(made)) * 20_000)
        if text[0] == "0":
            raise KeyboardInterrupt
        return text[0]

    with pytest.raises(KeyboardInterrupt):
        evaluate(path, task)
    next(path.glob("blobs/*")).unlink()
    assert evaluate(path, task)[0].output == "1"


def test_an_argument_with_no_stable_form_is_refused_before_the_call(path):
    model = Model()
    run = evaluate(path, lambda _: step("ask", model.ask, iter("ab")))
    assert "Step 'ask': its arguments[0] cannot be stored" in run[0].error.message
    assert model.calls == records(path, "step") == []


def test_outside_a_task_a_step_only_calls():
    assert step("add", max, 1, 2) == 2
