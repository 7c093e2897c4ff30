"""An attempt that was halted saves nothing more, whatever the user's code catches."""

import asyncio
import contextvars
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import evalckpt
from evalckpt import Batch, Chat, Output, RunStopped, StorageError, step
from evalckpt.fs import disk
from evalckpt.store.write.recorder import Recorder
from tests.rigs.evals import records
from tests.rigs.processes import INTERRUPTED, send

pytestmark = pytest.mark.usefixtures("provider")  # It also makes polling quick.


def evaluate(path, task, examples=(0,), **keywords):
    return evalckpt.evaluate(path, examples, task, key=int, version=1, progress=False, **keywords)


async def texts_of(steps):
    return [one for one in await asyncio.gather(*steps, return_exceptions=True) if type(one) is str]


class Model:
    def __init__(self):
        self.calls = []

    def ask(self, n):
        self.calls.append(n)
        return Output(f"text {n}", usage={"usd": 1})

    async def ask_async(self, n):
        await asyncio.sleep(0.01)
        return self.ask(n)

    async def gathered(self):
        steps = (step("ask", self.ask_async, n) for n in range(4))
        return await texts_of(steps)

    def one_by_one(self):
        texts = []
        for n in range(4):
            try:
                texts.append(step("ask", self.ask, n))
            except BaseException:
                continue
        return texts

    def on_threads(self):
        with ThreadPoolExecutor(4) as pool:
            run = (contextvars.copy_context().run for _ in range(4))
            futures = [pool.submit(one, step, "ask", self.ask, n) for n, one in enumerate(run)]
            return [future.result() for future in futures if not future.exception()]

    def two_deep(self):
        return step("middle", self.one_by_one)

    async def behind_a_lock(self):
        lock = asyncio.Lock()

        async def turn(n):
            async with lock:
                return await step("ask", self.ask_async, n)

        turns = (step("turn", turn, n) for n in range(4))
        return await texts_of(turns)


@pytest.mark.parametrize(
    "way", ["gathered", "one_by_one", "on_threads", "two_deep", "behind_a_lock"]
)
def test_a_step_that_swallows_the_budget_is_finished_by_a_resume(path, way):
    model = Model()

    def task(example):
        return step("all", getattr(model, way))

    with pytest.raises(RunStopped, match="used up"):
        evaluate(path, task, budget={"usd": 2})
    assert len(model.calls) == 2
    run = evaluate(path, task)
    assert run[0].output == [f"text {n}" for n in range(4)]
    assert sorted(model.calls) == [0, 1, 2, 3] and run.usage == {"usd": 4}


def test_no_call_is_made_with_what_a_swallowed_halt_has_left(path):
    model, judged = Model(), []

    def task(example):
        texts = model.one_by_one()
        return step("judge", lambda texts: judged.append(texts) or len(texts), texts)

    with pytest.raises(RunStopped):
        evaluate(path, task, budget={"usd": 2})
    assert evaluate(path, task)[0].output == 4 and len(judged) == 1


INTERRUPTED_AGENT = """
    import asyncio
    evalckpt.limits.stop.GRACE_SECONDS = 0.2

    def ask(n):
        note(n)
        while n >= 2 and sys.argv[2] == "hang":
            time.sleep(0.01)
        return f"text {n}"

    async def ask_async(n):
        note(n)
        evalckpt.current().add_usage(tokens=1)
        while n >= 2 and sys.argv[2] == "hang":
            await asyncio.sleep(0.01)
        return f"text {n}"

    def plain():
        texts = []
        for n in range(3):
            try:
                texts.append(step("ask", ask, n))
            except BaseException:
                pass
        return texts

    async def awaited():
        texts = []
        for n in range(3):
            try:
                texts.append(await step("ask", ask_async, n))
            except BaseException:
                pass
        return texts

    def bare(example):
        try:
            return [ask(2)] * 3
        except BaseException:
            return []

    async def async_task(example):
        return await step("all", awaited)

    async def paced():
        steps = (step("ask", ask_async, n) for n in (0, 1, 1))
        return [t for t in await asyncio.gather(*steps, return_exceptions=True) if type(t) is str]

    step, limits = evalckpt.step, {}
    task = {
        "plain": lambda example: step("all", plain),
        "async": async_task,
        "no steps": bare,
        "waiting for the rate": lambda example: step("all", paced),
    }[sys.argv[1]]
    if sys.argv[1:] == ["waiting for the rate", "hang"]:
        limits = {"rate": {"tokens": 0.01}}
    run = evalckpt.evaluate("run", [0], task, key=int, version=1, **limits)
    assert len(run[0].output) == 3
"""


@pytest.mark.parametrize("way", ["plain", "async", "no steps", "waiting for the rate"])
def test_code_that_swallows_ctrl_c_leaves_no_result(script, way):
    script.write(INTERRUPTED_AGENT)
    child = script.start(way, "hang")
    script.wait_for_calls(child, 3 if way in ("plain", "async") else 1)
    send(child, signal.SIGINT)
    assert child.wait(120) == INTERRUPTED
    script.run(way, "live")
    assert script.calls.count("0") <= 1


def test_a_step_that_swallows_its_cancellation_at_a_timeout_is_not_saved(path):
    seconds = [60]

    async def ask():
        try:
            await asyncio.sleep(seconds[0])
        except BaseException:
            return "no answer"
        return "answer"

    for task in (lambda _: step("ask", ask), _awaiting(lambda: step("ask", ask))):
        assert evaluate(path, task, timeout=0.2)[0].error.type == "TimeoutError"
    seconds[0] = 0
    assert evaluate(path, task)[0].output == "answer"


def _awaiting(function):
    async def task(example):
        return await function()

    return task


def test_a_task_that_swallows_a_full_disk_leaves_no_result(path, monkeypatch):
    def task(example):
        try:
            return len(step("ask", lambda: "x" * 20_000))
        except Exception:
            return "no answer"

    create = disk.create

    def full(name):
        if "blobs" in str(name):
            raise OSError(28, "No space left on device")
        return create(name)

    with monkeypatch.context() as patch, pytest.raises(StorageError):
        patch.setattr(disk, "create", full)
        evaluate(path, task)
    assert evaluate(path, task)[0].output == 20_000


class Queue:
    def __init__(self):
        self.batches = []
        self.ask = Batch(self.submit, self.collect)

    def submit(self, requests):
        self.batches.append(requests)
        return str(len(self.batches) - 1)

    def collect(self, number):
        return {name: text.upper() for name, text in self.batches[int(number)].items()}

    @property
    def requests(self):
        return [sorted(batch.values()) for batch in self.batches]


def or_no_answer(ask, text, tries=1):
    for _ in range(tries):
        try:
            return ask(text)
        except BaseException:
            continue
    return "no answer"


def on_a_thread(ask):
    def asked(text):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(contextvars.copy_context().run, ask, text).result()

    return asked


SWALLOWERS = {
    "in a step": lambda ask: step("ask", lambda: or_no_answer(ask, "a")),
    "retried": lambda ask: or_no_answer(ask, "a", tries=3),
    "retried in steps": lambda ask: or_no_answer(lambda t: step("ask", lambda: ask(t)), "a", 3),
    "retried on threads": lambda ask: or_no_answer(on_a_thread(ask), "a", tries=3),
}


@pytest.mark.parametrize("swallower", SWALLOWERS.values(), ids=SWALLOWERS)
def test_code_that_swallows_the_wait_for_a_batch_gets_its_answer(path, swallower):
    queue = Queue()
    assert evaluate(path, lambda _: swallower(queue.ask))[0].output == "A"
    assert queue.requests == [["a"]]


def test_no_request_is_built_on_a_swallowed_wait(path):
    queue = Queue()
    run = evaluate(path, lambda _: queue.ask("judge " + or_no_answer(queue.ask, "a")))
    assert run[0].output == "JUDGE A" and queue.requests == [["a"], ["judge A"]]


def test_requests_side_by_side_still_share_a_batch(path):
    queue = Queue()

    async def twice(text):
        return queue.ask(queue.ask(text) + "x")

    async def task(example):
        return await asyncio.gather(*map(twice, "abc"), return_exceptions=True)

    assert evaluate(path, task)[0].output == ["AX", "BX", "CX"]
    assert queue.requests == [["a", "b", "c"], ["Ax", "Bx", "Cx"]]


def test_an_async_chat_that_is_retried_is_submitted_once(path, provider):
    chat = Chat("m", base_url=provider.url, batch=True)

    async def task(example):
        for _ in range(3):
            try:
                return (await asyncio.ensure_future(chat.acomplete("hello")))["content"]
            except BaseException:
                continue
        return "no answer"

    assert evaluate(path, task)[0].output != "no answer"
    assert len(records(path, "request")) == 1


@pytest.mark.posix
@pytest.mark.parametrize("has_a_step_already", [False, True])
def test_a_forked_child_only_calls_its_steps(script, has_a_step_already):
    script.write(f"""
        import multiprocessing

        def square(n):
            assert evalckpt.current().key in range(3)
            return evalckpt.step("square", pow, n, 2)

        def task(example):
            if {has_a_step_already}:
                square(0)
            with multiprocessing.get_context("fork").Pool(2) as pool:
                return pool.map(square, range(4))

        run = evalckpt.evaluate("run", range(3), task, key=int, version=1)
        assert [result.output for result in run.results()] == [[0, 1, 4, 9]] * 3
    """)
    script.run()
    assert evalckpt.open_run(script.folder / "run").recovery.damaged == []


def test_steps_that_wait_for_each_others_limits_do_not_hold_up_a_batch(path, provider):
    chat = Chat("m", base_url=provider.url, batch=True, price={"input": 1, "output": 1})

    async def ask(text):
        await asyncio.sleep(0.05)
        return await chat.acomplete(text)

    async def after(seconds, name, n):
        await asyncio.sleep(seconds)
        return await step(name, ask, f"{name}{n}")

    async def task(n):
        return await asyncio.gather(
            after(0.02 * (n % 2), "a", n), after(0.02 * (1 - n % 2), "b", n)
        )

    assert evaluate(path, task, range(6), workers=4, budget={"usd": 10}).counts.done == 6


def test_a_call_that_runs_beside_the_wait_for_a_batch_is_paid_for_once(path):
    model, queue = Model(), Queue()

    async def queued():
        return queue.ask("a")

    async def task(example):
        return await asyncio.gather(step("ask", model.ask_async, 0), queued())

    assert evaluate(path, task)[0].output == ["text 0", "A"] and model.calls == [0]


def test_a_halt_waits_until_the_call_beside_it_is_saved(path, monkeypatch):
    model, is_saving, store_blobs = Model(), threading.Event(), Recorder.store_blobs

    def slowly(self, *values):
        is_saving.set()
        time.sleep(0.2)
        return store_blobs(self, *values)

    def ask(n):
        return Output("x" * 20_000 * (n == 1), usage=model.ask(n).usage)

    def late():
        assert is_saving.wait(60)
        return step("ask", ask, 2)

    def task(example):
        step("ask", ask, 0)
        pool = ThreadPoolExecutor(2)
        halted = pool.submit(contextvars.copy_context().run, late)
        saving = pool.submit(contextvars.copy_context().run, step, "ask", ask, 1)
        pool.shutdown(wait=False)
        return len(halted.result() + saving.result())

    monkeypatch.setattr(Recorder, "store_blobs", slowly)
    with pytest.raises(RunStopped):
        evaluate(path, task, budget={"usd": 2})
    assert evaluate(path, task)[0].output == 20_000 and model.calls == [0, 1, 2]
