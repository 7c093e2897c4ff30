"""A request on a thread that a task has started belongs to that task's example."""

import asyncio
import queue
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing.pool import ThreadPool

import pytest

import evalckpt
from evalckpt import Chat, RunStopped
from tests.rigs.endpoint import ask, by_chat, costing
from tests.rigs.evals import counts, outputs

pytestmark = [
    pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning"),
    pytest.mark.timeout(120),
]

WORDS = list("abcd")
GOOD = {word: [f"{word.upper()}{n}" for n in range(3)] for word in WORDS}
POOLS = {}


@pytest.fixture
def url(endpoint):
    endpoint.answer = costing(1)
    with ThreadPoolExecutor(2) as POOLS["executor"], ThreadPool(2) as POOLS["pool"]:
        yield endpoint.url
    POOLS.clear()


def threads(call, prompts):
    replies = dict.fromkeys(prompts)
    started = [threading.Thread(target=lambda p=p: replies.update({p: call(p)})) for p in prompts]
    for thread in started:
        thread.start()
    for thread in started:
        thread.join()
    return list(replies.values())


def own_executor(call, prompts):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(call, prompts))


def shared_executor(call, prompts):
    return list(POOLS["executor"].map(call, prompts))


def own_pool(call, prompts):
    with ThreadPool(2) as pool:
        return pool.map(call, prompts)


def shared_pool(call, prompts):
    return list(POOLS["pool"].imap(call, prompts))


def applied(call, prompts):
    return [POOLS["pool"].apply(call, (prompt,)) for prompt in prompts]


def on_a_loop(call, prompts):
    async def gather():
        loop = asyncio.get_running_loop()
        return await asyncio.gather(*(loop.run_in_executor(None, call, p) for p in prompts))

    return asyncio.run(gather())


def nested(call, prompts):
    return threads(lambda prompt: shared_executor(call, [prompt])[0], prompts)


in_each_way = pytest.mark.parametrize(
    "spread",
    [threads, own_executor, shared_executor, own_pool, shared_pool, applied, on_a_loop, nested],
)


def solve(spread, call, word):
    return spread(call, [f"{word}{n}" for n in range(3)])


def start(path, task, **keywords):
    return evalckpt.evaluate(path, WORDS, task, key=str, version=1, **keywords)


@in_each_way
@pytest.mark.parametrize("keywords", [{"workers": 4}, {"timeout": 60}], ids=str)
def test_each_request_is_a_step_of_its_own_example(path, url, spread, keywords):
    run = start(path, partial(solve, spread, partial(ask, url)), **keywords)
    assert outputs(run) == GOOD and run.usage["usd"] == 12
    for word, result in run.items():
        assert sorted(one.output["content"] for one in result.steps) == GOOD[word]


@in_each_way
@pytest.mark.parametrize("call", [ask, by_chat])
def test_a_budget_halts_the_threads_and_a_resume_pays_for_the_rest(
    path, endpoint, url, spread, call
):
    task = partial(solve, spread, partial(call, url))
    with pytest.raises(RunStopped, match="budget"):
        start(path, task, budget={"usd": 4}, workers=2)
    run = evalckpt.open_run(path)
    assert GOOD | outputs(run) == GOOD and not run.errors()
    assert 4 <= run.usage["usd"] == len(endpoint.requests) <= 6
    assert outputs(start(path, task)) == GOOD and len(endpoint.requests) == 12


def test_a_job_that_a_halted_example_left_in_a_pool_sends_nothing(path, endpoint, url):
    may_go_on, left = threading.Event(), []

    def task(word):
        left.append(POOLS["executor"].submit(lambda: may_go_on.wait() and ask(url, "late")))
        return [ask(url, f"{word}{n}") for n in range(3)]

    with pytest.raises(RunStopped, match="budget"):
        start(path, task, budget={"usd": 1})

    def let_it_go_on(word):  # Requests are seen only while a run is working.
        may_go_on.set()
        return left[0].exception() is not None

    assert all(outputs(start(path.with_name("other"), let_it_go_on)).values())
    assert endpoint.prompts() == ["a0"]


@in_each_way
def test_a_lists_threads_count_towards_the_cost(path, endpoint, url, spread, capsys):
    task = partial(spread, partial(ask, url))
    with pytest.raises(RunStopped, match="budget"):
        start(path, task, batch_size=2, budget={"usd": 3}, progress=True)
    run = evalckpt.open_run(path)
    assert run.counts.done == run.usage["usd"] == len(endpoint.requests) == 3
    assert capsys.readouterr().err.count("belong to no single example") == 1


class Server:
    """A thread that the first example starts, and that then sends every example's requests."""

    def __init__(self, url, call=ask):
        self.call, self.work = partial(call, url), queue.Queue()
        self.thread = threading.Thread(target=self.serve, daemon=True)
        self.starting = threading.Lock()

    def serve(self):
        for prompt, future in iter(self.work.get, None):
            try:
                future.set_result(self.call(prompt))
            except Exception as error:
                future.set_exception(error)

    def ask(self, prompt):
        if self.starting.acquire(blocking=False):
            self.thread.start()
        self.work.put((prompt, future := Future()))
        return future.result(20)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        was_alive = self.thread.is_alive()
        self.work.put(None)
        self.thread.join()
        assert was_alive


def test_a_thread_that_outlives_its_example_is_counted_and_left_running(path, endpoint, url):
    with Server(url) as server:
        with pytest.raises(RunStopped, match="budget"):
            start(path, server.ask, budget={"usd": 3})
        assert evalckpt.open_run(path).usage["usd"] == len(endpoint.requests) == 3
        run = start(path, server.ask)
        assert outputs(run) == {word: word.upper() for word in WORDS}
        assert run.usage["usd"] == len(endpoint.requests) == 4
    assert [len(result.steps) for result in run.values()] == [1, 0, 0, 0]


def test_a_thread_that_serves_others_survives_a_halt_of_its_first_example(path, endpoint, url):
    with Server(url) as server:
        task = partial(solve, lambda call, prompts: list(map(call, prompts)), server.ask)
        with pytest.raises(RunStopped, match="budget"):
            start(path, task, budget={"usd": 2})
        assert counts(evalckpt.open_run(path)) == (4, 0, 0, 4)
        assert outputs(start(path, task)) == GOOD


@pytest.mark.parametrize("workers", [1, 4])
def test_a_thread_that_serves_others_sends_nothing_offline(path, endpoint, url, workers):
    def task(word):
        with suppress(Exception):
            return server.ask(word)

    with Server(url) as server:
        for _ in range(2):
            run = start(path, task, offline=True, workers=workers)
            assert counts(run) == (4, 0, 0, 4) and not endpoint.requests
        run = start(path, task)
    assert counts(run) == (4, 4, 0, 0) and run.usage["usd"] == 4 and not run.outages


@pytest.mark.parametrize("call", [ask, by_chat])
@pytest.mark.parametrize("rate", [None, {"requests": 200}], ids=["sent", "waiting"])
def test_a_request_is_answered_although_the_threads_example_ends(path, endpoint, url, call, rate):
    def task(word):
        if word != "a":
            has_ended.set()
            return late.result(60)
        server.ask(word)
        endpoint.answer = lambda body: has_ended.wait(60) and costing(1)(body)
        server.work.put(("late", late))
        return time.sleep(0.05)

    late, has_ended = Future(), threading.Event()
    with Server(url, call) as server:
        run = start(path, task, rate=rate, limit=2)
    assert run["b"].output == "LATE" and run.usage["usd"] == len(endpoint.requests) == 2


def test_a_thread_that_retries_for_ever_is_halted_all_the_same(path, endpoint, url):
    def stubborn(prompt):
        while True:
            with suppress(Exception):
                return ask(url, prompt)

    assert counts(start(path, partial(solve, threads, stubborn), offline=True)) == (4, 0, 0, 4)


def test_an_outage_on_a_thread_that_serves_others_marks_the_example(path, endpoint, url):
    def task(word):
        with suppress(Exception):
            return server.ask(word)

    usual = endpoint.answer
    endpoint.answer = lambda body: (503, {}, {}) if len(endpoint.requests) == 2 else usual(body)
    with Server(url) as server:
        assert [key for key, result in start(path, task).items() if result.outage] == ["b"]


def test_an_asyncio_task_that_outlives_its_example_is_counted_and_left_running(path, url):
    chat, shared = Chat("m", base_url=url), {}

    async def serve(work):
        for _ in WORDS:
            prompt, future = await work.get()
            future.set_result((await chat.acomplete(prompt))["content"])

    async def task(word):
        if not shared:
            shared["work"] = asyncio.Queue()
            shared["task"] = asyncio.create_task(serve(shared["work"]))
        shared["work"].put_nowait((word, future := asyncio.Future()))
        return await asyncio.wait_for(future, 20)

    run = start(path, task, workers=1)
    assert outputs(run) == {word: word.upper() for word in WORDS} and run.usage["usd"] == 4


def test_a_thread_that_no_task_has_started_is_left_alone(path, url):
    with Server(url) as server:
        server.ask("before the run")
        run = start(path, server.ask)
    assert counts(run) == (4, 4, 0, 0) and not run.usage


def test_a_thread_runs_after_other_code_has_wrapped_its_start_during_a_run(path, monkeypatch):
    def wrap(_):
        ours = threading.Thread.start
        threading.Thread.start = lambda thread: ours(thread)

    def task(number):
        thread = threading.Thread(target=(seen := []).append, args=(number,))
        thread.start()
        thread.join()
        return seen

    monkeypatch.setattr(threading.Thread, "start", threading.Thread.start)
    evalckpt.evaluate(path / "first", [1], wrap, version=1)
    assert evalckpt.evaluate(path / "second", [1], task, key=int, version=1)[1].output == [1]
