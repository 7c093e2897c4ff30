"""What recorded requests cost, and how that adds up with the usage that the code reports."""

import inspect
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest

import evalckpt
from evalckpt import BadInput, Chat, Output, RunStopped, current
from evalckpt.cli.main import main
from tests.models.test_money import (
    AUDIO,
    HAS_TABLE,
    LONG,
    MILLION,
    PROMPT,
    THINKING,
)
from tests.rigs.endpoint import ask, by_chat, costing, post, reply
from tests.rigs.evals import counts, uninspected
from tests.rigs.processes import wait_until

pytestmark = pytest.mark.usefixtures("short_pauses")

WORDS = list("abcdefghijklmnopqrstuvwxyz")
PRICES = {"m": {"input": 2, "output": 8}}


@pytest.fixture
def url(endpoint):
    """An endpoint whose replies cost a dollar each."""
    endpoint.answer = costing(1)
    return endpoint.url


with_either = pytest.mark.parametrize("call", [ask, by_chat])


def usd(path):
    return evalckpt.open_run(path).usage.get("usd", 0)


# Prices


@pytest.mark.parametrize(
    ("model", "members", "cost"),
    [
        ("gpt-5", {"usage": THINKING}, 0.05125),
        ("gpt-5", {"usage": LONG, "service_tier": "flex"}, 0.1125),
        ("gpt-5", {"usage": LONG, "service_tier": "priority"}, 0.45),
        ("claude-haiku-4-5", {"usage": PROMPT | {"cache_creation_input_tokens": 1_000_000}}, 1.25),
        ("gpt-realtime", {"usage": PROMPT | AUDIO}, 32),
    ],
)
def test_the_table_prices_a_recorded_request(path, endpoint, model, members, cost):
    endpoint.answer = lambda body: reply("ok", model=model, **members)
    run = evalckpt.evaluate(path, ["a"], partial(ask, endpoint.url, model=model))
    assert run.usage.get("usd") == pytest.approx(cost if HAS_TABLE else None)


@with_either
def test_prices_hold_for_thinking_and_come_before_a_gateways_cost(path, endpoint, call):
    endpoint.answer = lambda body: reply("ok", usage=THINKING | {"cost": 9})
    keywords = {"prices": {"m": {"input": 1, "output": 10}}, "budget": {"usd": 0.1}}
    with pytest.raises(RunStopped):
        evalckpt.evaluate(path, WORDS, partial(call, endpoint.url), **keywords)
    assert usd(path) == pytest.approx(2 * 0.051)


@pytest.mark.parametrize("way", ["flag", "file", "suite"])
def test_the_command_takes_prices(path, tmp_path, endpoint, way):
    endpoint.answer = lambda body: reply("ok", usage=MILLION)
    (tmp_path / "rows.jsonl").write_text('{"q": "a"}\n')
    lines = ['data = "rows.jsonl"', 'prompt = "{q}"', f'base_url = "{endpoint.url}"']
    lines += ['model = ["m", "n"]' if way == "suite" else 'model = "m"']
    if way != "flag":
        lines += ["prices = { m = { input = 2, output = 8 }, n = { input = 1, output = 1 } }"]
    (file := tmp_path / "eval.toml").write_text("\n".join(lines))
    flags = ["--prices", 'm={"input": 2, "output": 8}'] if way == "flag" else []
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        assert main(["run", str(path), str(file), *flags]) == 0
        assert main(["resume", str(path), "--repeats", "2"]) == 0
    costs = [run.usage["usd"] for run in evalckpt.find_runs(path)]
    assert costs == ([20, 4] if way == "suite" else [20])


@pytest.mark.parametrize("prices", [2, {"input": 2, "output": 8}, {"m": {"input": 2}}, {"m": None}])
def test_prices_are_checked(path, prices):
    with pytest.raises(BadInput, match="price"):
        evalckpt.evaluate(path, ["a"], str, prices=prices)


def test_a_budget_in_dollars_stops_at_a_model_with_no_price(path, endpoint):
    with pytest.raises(BadInput, match=r"request to 'm' is unknown.*prices="):
        evalckpt.evaluate(path, WORDS, partial(ask, endpoint.url), budget={"usd": 5}, workers=8)
    assert len(endpoint.requests) == 1


def test_a_stream_with_no_usage_has_an_unknown_cost_also_after_a_merge(path, tmp_path, endpoint):
    openai = pytest.importorskip("openai")
    chunk = '{"choices": [{"index": 0, "delta": {"content": "ok"}, "finish_reason": "stop"}]}'
    stream = 200, f"data: {chunk}\n\ndata: [DONE]\n\n", {"Content-Type": "text/event-stream"}
    endpoint.replies = [stream, reply("ok", usage=MILLION)]

    def task(word):
        messages = [{"role": "user", "content": word}]
        answer = client.chat.completions.create(model="m", messages=messages, stream=word == "a")
        return len(list(answer))

    with openai.OpenAI(base_url=endpoint.url) as client:
        evalckpt.evaluate(path, ["a", "b"], task, version=1, prices=PRICES)
    main(["merge", str(tmp_path / "merged"), str(path)])
    for run in map(evalckpt.open_run, (path, tmp_path / "merged")):
        assert run.usage["usd"] == 10 and "cost of some requests to m is unknown" in repr(run)


# Budgets


@with_either
@pytest.mark.parametrize("workers", [1, 8])
def test_a_budget_stops_an_agent_between_requests_and_a_higher_one_goes_on(
    path, endpoint, url, call, workers
):
    def task(word):
        return [call(url, f"{word}{turn}") for turn in range(4)]

    with pytest.raises(RunStopped):
        evalckpt.evaluate(path, WORDS[:8], task, budget={"usd": 10}, workers=workers)
    assert 10 <= usd(path) == len(endpoint.requests) <= 12
    run = evalckpt.evaluate(path, WORDS[:8], task, budget={"usd": 32}, workers=workers)
    assert run.state == "complete" and run.usage["usd"] == len(endpoint.requests) == 32


@with_either
def test_requests_on_a_tasks_own_threads_count_against_the_budget(path, endpoint, url, call):
    def task(word):
        with ThreadPoolExecutor(5) as pool:
            return list(pool.map(partial(call, url), [f"{word}{n}" for n in range(5)]))

    with pytest.raises(RunStopped):
        evalckpt.evaluate(path, WORDS[:6], task, budget={"usd": 6})
    assert 6 <= usd(path) == len(endpoint.requests) <= 7


@with_either
def test_a_request_that_is_given_up_on_counts_at_its_estimate(path, endpoint, url, call):
    answer, is_over = endpoint.answer, threading.Event()
    endpoint.replies = [answer({"messages": [{"content": "a"}]})] * 2
    endpoint.answer = lambda body: is_over.wait(60) and answer(body)
    endpoint.handle_error = lambda *_: None  # A `Chat` has closed its connection by then.
    call(url, "the first call imports the SDK")
    endpoint.taken()
    keywords = {"budget": {"usd": 4}, "timeout": 0.5, "retries": 0, "workers": 8}
    with pytest.raises(RunStopped, match="budget"):
        evalckpt.evaluate(path, WORDS, partial(call, url), **keywords)
    is_over.set()
    assert usd(path) == len(endpoint.requests) == 4


def test_a_reply_that_comes_after_the_timeout_is_kept(path, endpoint, url):
    answer, may_answer, has_ended = endpoint.answer, threading.Event(), threading.Event()
    endpoint.answer = lambda body: may_answer.wait(60) and answer(body)

    def task(word):
        try:
            return ask(url, word)
        finally:
            has_ended.set()

    def let_it_come(result):
        may_answer.set()
        has_ended.wait(60)

    keywords = {"version": 1, "retries": 0, "on_result": uninspected(let_it_come)}
    run = evalckpt.evaluate(path, ["a"], uninspected(task), timeout=0.3, **keywords)
    assert counts(run) == (1, 0, 1, 0) and run.usage["usd"] == 1
    run = evalckpt.evaluate(path, ["a"], uninspected(task), **keywords)
    assert counts(run) == (1, 1, 0, 0) and run.usage["usd"] == len(endpoint.requests) == 1


def test_the_rate_holds_for_each_request(path, endpoint, url):
    def task(word):
        return [ask(url, f"{word}{turn}") for turn in range(4)]

    evalckpt.evaluate(path, WORDS[:3], task, rate={"requests": 3000}, workers=3)
    assert len(endpoint.times) == 12 and endpoint.times[-1] - endpoint.times[0] > 8 * 0.02


# Usage that the code reports by hand. Each reply costs $1 and has 5 + 2 tokens.


def reported(url, prompt):
    """Ask, and report usage as a program for the first release does, at a price of its own."""
    usage = post(url, prompt)["usage"]
    current().add_usage(usd=3, prompt_tokens=usage["prompt_tokens"])
    return prompt


def after_each(url, word):
    return [reported(url, f"{word}{turn}") for turn in range(2)]


def at_the_end(url, word):
    texts = [ask(url, f"{word}{turn}") for turn in range(2)]
    return Output(texts, usage={"usd": 6, "prompt_tokens": 10})


def inside_steps(url, word):
    return [evalckpt.step("ask", reported, url, f"{word}{turn}") for turn in range(2)]


def after_steps(url, word):
    for turn in range(2):
        usage = evalckpt.step("ask", post, url, f"{word}{turn}")["usage"]
        current().add_usage(usd=3, prompt_tokens=usage["prompt_tokens"])
    return word


def on_threads(url, word):
    with ThreadPoolExecutor(1) as pool:
        texts = list(pool.map(partial(ask, url), [f"{word}0", f"{word}1"]))
    current().add_usage(usd=6, prompt_tokens=10)
    return texts


in_each_style = pytest.mark.parametrize(
    "style", [after_each, at_the_end, inside_steps, after_steps, on_threads]
)


def figures(usage):
    return [usage.get(name, 0) for name in ("usd", "prompt_tokens", "completion_tokens")]


def check_figures(path, endpoint, examples):
    run = evalckpt.open_run(path)
    assert [figures(result.usage) for result in run.values()] == [[6, 10, 4]] * examples
    assert figures(run.usage) == [6 * examples, 10 * examples, 4 * examples]
    assert len(endpoint.requests) == 2 * examples


@in_each_style
def test_a_report_replaces_the_recorded_amount_and_an_update_spends_nothing(
    path, tmp_path, endpoint, url, style
):
    for suffix, budget in [("", None), ("!", {"usd": 13}), ("?", None)]:

        def task(word, suffix=suffix):
            current().metadata["edit"] = suffix
            return style(url, word)

        evalckpt.evaluate(path, ["a", "b"], task, on_change="update", budget=budget)
        check_figures(path, endpoint, 2)
    main(["merge", str(tmp_path / "merged"), str(path)])
    evalckpt.evaluate(tmp_path / "merged", ["a", "b"], partial(style, url), on_change="update")
    check_figures(tmp_path / "merged", endpoint, 2)


@in_each_style
@pytest.mark.parametrize("failure", [503, 400])
@pytest.mark.parametrize("retries", [0, 1])
def test_a_report_is_counted_once_across_a_failed_request(
    path, endpoint, url, style, failure, retries
):
    endpoint.replies = [endpoint.answer({"messages": [{"content": "a0"}]}), (failure, {}, {})]
    for _ in range(2):
        evalckpt.evaluate(path, ["a"], partial(style, url), retries=retries)
    del endpoint.requests[1]
    check_figures(path, endpoint, 1)


@in_each_style
@pytest.mark.parametrize("workers", [1, 4])
def test_a_budget_holds_in_the_reported_amounts_across_halts(path, endpoint, url, style, workers):
    for cap in (1, 8, 15, 22):
        with pytest.raises(RunStopped):
            evalckpt.evaluate(
                path, WORDS[:6], partial(style, url), budget={"usd": cap}, workers=workers
            )
        assert cap <= usd(path) <= 3 * len(endpoint.requests) <= cap + 9
    evalckpt.evaluate(path, WORDS[:6], partial(style, url), rate={"prompt_tokens": 1e6})
    check_figures(path, endpoint, 6)


@in_each_style
def test_a_scorers_report_replaces_its_recorded_amount(path, endpoint, url, style):
    for mark in (1, 2):

        def judge(word, output, mark=mark):
            returned = style(url, output)
            return evalckpt.Score(mark, usage=getattr(returned, "usage", None))

        run = evalckpt.evaluate(path, ["a"], partial(ask, url), scorers={"judge": judge})
        assert figures(run.usage_by["scorer"]["judge"]) == [6, 10, 4]
        assert figures(run.usage_by["task"]) == [1, 5, 2] and len(endpoint.requests) == 3


def test_reports_replace_recorded_amounts_on_a_process_pool(path, endpoint, url):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for number, style in enumerate([after_each, at_the_end, inside_steps, after_steps]):
            endpoint.taken()
            endpoint.replies = [endpoint.answer({"messages": [{"content": "a0"}]}), (503, {}, {})]
            keywords = {"executor": pool, "retries": 1, "version": 1}
            start = partial(evalckpt.evaluate, path / str(number), WORDS[:3], partial(style, url))
            with pytest.raises(RunStopped):
                start(budget={"usd": 12}, **keywords)
            assert usd(path / str(number)) == 12
            start(**keywords)
            del endpoint.requests[1]
            check_figures(path / str(number), endpoint, 3)


def list_in_outputs(url, words):
    return [at_the_end(url, word) for word in words]


def list_as_a_whole(url, words):
    return [after_each(url, word) for word in words]


@pytest.mark.parametrize("style", [list_in_outputs, list_as_a_whole])
def test_reports_replace_recorded_amounts_in_a_list(path, endpoint, url, style):
    with pytest.raises(RunStopped):
        evalckpt.evaluate(path, WORDS[:6], partial(style, url), batch_size=2, budget={"usd": 18})
    assert usd(path) == 18
    evalckpt.evaluate(path, WORDS[:6], partial(style, url), batch_size=2)
    check_figures(path, endpoint, 6)


@pytest.mark.parametrize("style", ["after_each", "at_the_end", "inside_steps", "after_steps"])
@pytest.mark.slow
def test_a_report_is_counted_once_across_a_kill(script, endpoint, url, style):
    source = "".join(map(inspect.getsource, [post, ask, reported, globals()[style]]))
    script.write(
        "import json, urllib.request\nfrom evalckpt import Output, current\n"
        f"{source}\nevalckpt.evaluate('run', ['a', 'b'], lambda word: {style}({url!r}, word))"
    )
    answer = endpoint.answer

    def kill_at_the_last(body):
        if len(endpoint.requests) == 4:
            child.kill()
            child.wait()
        return answer(body)

    endpoint.answer, endpoint.handle_error = kill_at_the_last, lambda *_: None
    child = script.start()
    wait_until(lambda: child.poll() is not None)
    endpoint.answer = answer
    del endpoint.requests[3]
    script.run()
    check_figures(script.folder / "run", endpoint, 2)


def test_a_cost_beside_a_printed_reply_of_a_chat_is_added(path, url):
    def task(word):
        print(Chat("m", base_url=url)(word))
        current().add_usage(usd=0.75)

    assert evalckpt.evaluate(path, ["a"], task).usage["usd"] == 1.75


def test_a_cost_in_a_step_of_its_own_is_added_to_a_recorded_one(path, url):
    def task(word):
        return ask(url, word), evalckpt.step("search", lambda: Output("", usage={"usd": 0.75}))

    assert evalckpt.evaluate(path, ["a"], task).usage["usd"] == 1.75


def test_usage_that_is_reported_from_a_replayed_step_is_not_spent_again(path):
    for suffix in ("", "!"):

        def task(word, suffix=suffix):
            current().add_usage(usd=evalckpt.step("ask", len, word))
            return word + suffix

        run = evalckpt.evaluate(path, WORDS[:8], task, on_change="update", budget={"usd": 9})
        assert run.state == "complete" and run.usage == {"usd": 8}


def test_a_failed_attempts_requests_are_spent_although_it_never_reported(path, endpoint, url):
    def task(word):
        ask(url, word)
        if len(endpoint.requests) == 1:
            raise ValueError("no answer in the reply")
        current().add_usage(usd=3)

    assert evalckpt.evaluate(path, ["a"], task, version=1, retries=1).usage["usd"] == 1 + 3


def despite_failures(url, word):
    for turn in range(3):
        with suppress(OSError):
            reported(url, f"{word}{turn}")


@pytest.mark.parametrize("failing", [0, 1, 2])
@pytest.mark.parametrize("task", [despite_failures, partial(evalckpt.step, "s", despite_failures)])
def test_a_report_is_counted_once_across_an_outage(path, endpoint, url, failing, task):
    endpoint.replies = [endpoint.answer({"messages": [{"content": ""}]})] * failing
    endpoint.replies += [(503, {}, {})]
    for cost in (6, 9):
        run = evalckpt.evaluate(path, ["a"], partial(task, url), key=str)
        assert run.usage["usd"] == run["a"].usage["usd"] == cost


@pytest.mark.parametrize("style", [after_each, at_the_end, inside_steps, after_steps])
def test_a_scorers_report_is_counted_once_across_halts(path, endpoint, url, style):
    def judge(word, output):
        return evalckpt.Score(1, usage=getattr(style(url, word), "usage", None))

    for cap in (1, 7, 99):
        with suppress(RunStopped):
            run = evalckpt.evaluate(
                path, WORDS[:3], str, scorers={"judge": judge}, budget={"usd": cap}
            )
    assert figures(run.usage) == [18, 30, 12] and len(endpoint.requests) == 6
