"""A result that was made although a request failed for good is marked, and is tried again."""

import asyncio
import contextlib
import json
import multiprocessing
import socket
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from threading import Thread
from urllib.request import Request, urlopen

import pytest

import evalckpt
from evalckpt import GiveUp, RunStopped, step
from evalckpt.cli.main import main
from tests.rigs.endpoint import CUT, ask, by_chat, costing, reply
from tests.rigs.evals import counts, outputs
from tests.rigs.readings import check_snapshot

pytestmark = pytest.mark.usefixtures("short_pauses")

DOWN = 503, {"error": {"message": "Down."}}, {}
TOO_LONG = 400, {"error": {"code": "context_length_exceeded"}}, {}
WORDS = ["a", "b"]
GOOD = {"a": ["A0", "A1"], "b": ["B0", "B1"]}


def fail(endpoint, *prompts, how=DOWN):
    """From now on, fail these prompts and no others."""
    usual = costing(1)
    endpoint.answer = lambda body: how if body["messages"][0]["content"] in prompts else usual(body)
    endpoint.taken()


def body_of(prompt):
    return {"model": "m", "messages": [{"role": "user", "content": prompt}]}


def by_openai(url, prompt, max_retries=0):
    import openai

    with openai.OpenAI(base_url=url, max_retries=max_retries) as client:
        return client.chat.completions.create(**body_of(prompt)).choices[0].message.content


def by_requests(url, prompt):
    import requests

    response = requests.post(f"{url}/chat/completions", json=body_of(prompt))
    return response.json()["choices"][0]["message"]["content"]


def or_none(call, url, prompt):
    with suppress(Exception):
        return call(url, prompt)


def swallowing(url, word, call=ask):
    return [or_none(call, url, f"{word}{turn}") for turn in range(2)]


def in_a_step(url, word):
    return step("both", swallowing, url, word)


def in_nested_steps(url, word):
    return step("outer", in_a_step, url, word)


def around_steps(url, word):
    return swallowing(url, word, partial(step, "ask", ask))


def on_threads(url, word):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(partial(or_none, ask, url), [f"{word}0", f"{word}1"]))


async def in_async_code(url, word):
    return await asyncio.to_thread(swallowing, url, word)


def start(path, endpoint, task=swallowing, **keywords):
    return evalckpt.evaluate(path, WORDS, partial(task, endpoint.url), key=str, **keywords)


def check_is_tried_again(path, endpoint, task, how=DOWN, **keywords):
    fail(endpoint, "b1", how=how)
    run = start(path, endpoint, task, **keywords)
    assert counts(run) == (2, 2, 0, 0) and run["b"].output == ["B0", None]
    assert run.outages == 1 and run["b"].outage and not run["a"].outage
    fail(endpoint)
    run = start(path, endpoint, task, **keywords)
    assert outputs(run) == GOOD and not (run.outages or run["b"].outage)
    assert endpoint.prompts() == ["b1"] and run.usage["usd"] == 4
    assert run["b"].usage["usd"] == 2


@pytest.mark.parametrize("call", [ask, by_openai, by_requests, by_chat])
@pytest.mark.parametrize(
    "how", [DOWN, (401, {}, {}), (200, {"error": {"code": 502}}, {}), CUT], ids=range(4)
)
def test_a_swallowed_failure_of_any_client_is_tried_again(path, endpoint, call, how):
    check_is_tried_again(path, endpoint, partial(swallowing, call=call), how, version=1)


@pytest.mark.parametrize(
    "task", [in_a_step, in_nested_steps, around_steps, on_threads, in_async_code]
)
def test_a_failure_is_tried_again_wherever_it_is_swallowed(path, endpoint, task):
    check_is_tried_again(path, endpoint, task)


@pytest.mark.parametrize(
    "make_pool",
    [ThreadPoolExecutor, partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))],
)
def test_a_failure_on_an_executor_is_tried_again(path, endpoint, make_pool):
    with make_pool() as pool:
        check_is_tried_again(path, endpoint, in_a_step, executor=pool)


def test_a_server_that_is_not_there_is_an_outage(path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}/v1"
        run = evalckpt.evaluate(path, ["a"], partial(or_none, ask, url), key=str)
    assert run["a"].outage == "A request to m failed: URLError."


def test_an_outage_shows_in_the_summary_and_fails_the_status_and_the_gate(path, endpoint, capsys):
    scorers = {"long": lambda word, output: len(output) == 2}
    start(path / "good", endpoint, scorers=scorers)
    fail(endpoint, "b1")
    run = start(path / "bad", endpoint, scorers=scorers)
    assert "1 result came during an outage" in repr(run) and "HTTP 503" in repr(run)
    check_snapshot(path / "bad")
    assert main(["status", str(path / "bad"), "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["outages"] == 1
    assert main(["compare", str(path / "good"), str(path / "good"), "--fail-if-worse"]) == 0
    assert main(["compare", str(path / "good"), str(path / "bad"), "--fail-if-worse"]) == 1


def test_a_judges_outage_fails_the_gate_even_if_its_scores_are_no_worse(path, endpoint):
    def judge(word, output):
        post(endpoint, word)
        return True

    for name in ("good", "bad"):
        evalckpt.evaluate(path / name, ["a", "b"], str.upper, scorers={"judge": judge})
        fail(endpoint, "b")
    assert main(["compare", str(path / "good"), str(path / "bad"), "--fail-if-worse"]) == 1


@pytest.mark.parametrize(("max_errors", "sent"), [(3, 3), (None, 20)])
def test_outages_count_towards_the_error_limit(path, endpoint, max_errors, sent):
    endpoint.answer = lambda body: DOWN
    with pytest.raises(RunStopped, match="HTTP 503"):
        task = partial(or_none, ask, endpoint.url)
        evalckpt.evaluate(path, range(50), task, max_errors=max_errors)
    assert evalckpt.open_run(path).outages == len(endpoint.requests) == sent


def test_retry_errors_can_leave_an_outage_as_it_is(path, endpoint):
    fail(endpoint, "b1")
    start(path, endpoint)
    fail(endpoint)
    assert start(path, endpoint, retry_errors=False).outages == 1 and not endpoint.requests


def test_an_outage_that_lasts_for_several_starts_pays_only_once_for_the_rest(path, endpoint):
    fail(endpoint, "b1")
    start(path, endpoint)
    fail(endpoint, "b1")
    assert start(path, endpoint).outages == 1 and endpoint.prompts() == ["b1"]
    check_is_tried_again(path, endpoint, swallowing)


@pytest.mark.parametrize("task", [swallowing, in_a_step])
def test_a_scorers_outage_is_marked_and_only_its_request_is_sent_again(path, endpoint, task):
    def judge(word, output):
        return None not in task(endpoint.url, f"judge {word}")

    keywords = {"scorers": {"judge": evalckpt.Scorer(judge, version=1)}}
    fail(endpoint, "judge b1")
    run = start(path, endpoint, **keywords)
    assert run.outages == 1 and "HTTP 503" in run["b"].outage and not run["b"].scores["judge"]
    assert main(["status", str(path)]) == 1
    check_snapshot(path)
    fail(endpoint)
    run = start(path, endpoint, **keywords)
    assert not run.outages and run["b"].scores["judge"] and endpoint.prompts() == ["judge b1"]
    assert run.usage["usd"] == 8


def test_giving_up_during_an_outage_is_not_final(path, endpoint):
    def task(url, word):
        if None in (replies := swallowing(url, word)):
            raise GiveUp("no answer")
        return replies

    fail(endpoint, "b1")
    assert counts(start(path, endpoint, task)) == (2, 1, 1, 0)
    fail(endpoint)
    assert outputs(start(path, endpoint, task)) == GOOD and endpoint.prompts() == ["b1"]


def test_an_outage_in_a_list_marks_the_whole_list(path, endpoint):
    def task(url, words):
        return [swallowing(url, word) for word in words]

    fail(endpoint, "b1")
    assert start(path, endpoint, task, batch_size=2).outages == 2
    fail(endpoint)
    run = start(path, endpoint, task, batch_size=2)
    assert outputs(run) == GOOD and not run.outages and run.usage["usd"] == 3 + 4


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("marked", ["b1", "judge b"])
def test_a_merge_prefers_a_sound_result_and_keeps_a_mark(path, endpoint, order, marked):
    def judge(word, output, url=endpoint.url):
        return or_none(ask, url, f"judge {word}") is not None

    keywords = {"scorers": {"judge": judge}}
    fail(endpoint)
    start(path / "good", endpoint, **keywords)
    fail(endpoint, marked)
    start(path / "bad", endpoint, **keywords)
    main(["merge", str(path / "both"), *[str(path / "good"), str(path / "bad")][::order]])
    run = evalckpt.open_run(path / "both")
    assert outputs(run) == GOOD and not run.outages and run["b"].scores["judge"]
    main(["merge", str(path / "alone"), str(path / "bad")])
    assert evalckpt.open_run(path / "alone").outages == 1
    fail(endpoint)
    assert not start(path / "alone", endpoint, **keywords).outages
    assert endpoint.prompts() == [marked]


@pytest.mark.parametrize("way", ["update", "keep"])
def test_an_edit_does_not_make_an_outage_final(path, endpoint, way):
    fail(endpoint, "b1")
    start(path, endpoint, in_a_step)
    fail(endpoint)
    run = start(path, endpoint, lambda url, word: in_a_step(url, word), on_change=way)
    assert outputs(run) == GOOD and not run.outages and endpoint.prompts() == ["b1"]


def test_an_sdks_own_retries_are_neither_steps_nor_an_outage(path, endpoint):
    endpoint.replies = [(503, {}, {"retry-after-ms": "1"}), (429, {}, {"retry-after-ms": "1"})]
    run = start(path, endpoint, partial(by_openai, max_retries=2), version=1)
    assert outputs(run) == {"a": "A", "b": "B"} and not run.outages
    assert len(run["a"].steps) == 1 and endpoint.prompts() == ["a", "a", "a", "b"]


@pytest.mark.parametrize("call", [ask, by_openai, by_chat])
def test_a_refusal_of_one_request_is_the_tasks_own_business(path, endpoint, call):
    fail(endpoint, "b1", how=TOO_LONG)
    for _ in range(2):
        run = start(path, endpoint, partial(swallowing, call=call), version=1)
    assert run["b"].output == ["B0", None] and not run.outages and len(endpoint.requests) == 4


def test_a_429_holds_back_other_callers_and_is_not_sent_again(path, endpoint):
    endpoint.replies = [(429, {}, {"retry-after-ms": "300"}), reply("ok")]
    run = start(path, endpoint, partial(or_none, ask))
    assert endpoint.times[1] - endpoint.times[0] >= 0.3 and endpoint.prompts() == WORDS
    assert run["a"].outage == "A request to m failed: HTTP 429."


def test_a_scorer_that_gives_up_during_an_outage_is_tried_again(path, endpoint):
    def judge(word, output, url=endpoint.url):
        if None in swallowing(url, f"judge {word}"):
            raise GiveUp("no verdict")
        return True

    for failing in ("judge b1", ""):
        fail(endpoint, failing)
        run = start(path, endpoint, scorers={"judge": judge})
    assert run["b"].scores == {"judge": True} and endpoint.prompts() == ["judge b1"]


def test_an_example_that_a_list_gives_up_on_during_an_outage_is_tried_again(path, endpoint):
    def task(url, words):
        return [or_none(ask, url, word) or GiveUp("no answer") for word in words]

    for failing in ("b", ""):
        fail(endpoint, failing)
        run = start(path, endpoint, task, batch_size=2)
    assert outputs(run) == {"a": "A", "b": "B"} and not run.outages


def test_a_list_that_gives_up_on_one_is_still_marked_for_a_failure_that_it_swallows(path, endpoint):
    def task(url, words):
        return [GiveUp("too hard"), or_none(ask, url, "b")]

    fail(endpoint, "b")
    assert start(path, endpoint, task, batch_size=2)["b"].outage


def post(endpoint, word):
    body = {"model": "m", "messages": [{"role": "user", "content": word}]}
    request = Request(f"{endpoint.url}/chat/completions", json.dumps(body).encode())
    with contextlib.suppress(OSError), urlopen(request) as response:
        return json.load(response)["choices"][0]["message"]["content"]


@pytest.mark.parametrize("retries", [False, True])
def test_a_lost_sample_is_told_from_a_retry_once_the_usual_number_is_known(path, endpoint, retries):
    def task(word):
        return [post(endpoint, word) or (retries and post(endpoint, word)) for _ in range(3)]

    endpoint.replies = [reply("A")] * 3 + [DOWN]
    run = evalckpt.evaluate(path, ["a", "b"], task, key=str, version=1)
    assert [bool(result.outage) for result in run.values()] == [False, not retries]


def test_an_outage_on_a_shared_thread_marks_just_the_example_that_was_running(path, endpoint):
    questions, answers = SimpleQueue(), SimpleQueue()
    server = Thread(
        target=lambda: [answers.put(post(endpoint, q)) for q in iter(questions.get, None)]
    )

    def task(word):
        if word == "first":
            return server.start()
        return [questions.put(word + n) or answers.get() for n in "12"]

    fail(endpoint, "a1")
    run = evalckpt.evaluate(path, ["first", "a", "b"], task, key=str, version=1)
    questions.put(None)
    assert [bool(result.outage) for result in run.values()] == [False, True, False]
