"""What a `Chat`'s requests cost, and what it does when it is told to slow down."""

import asyncio
import sys

import pytest

import evalckpt
from evalckpt import BadInput, Chat
from evalckpt.cli.main import main
from evalckpt.recording import prices
from tests.rigs.endpoint import Limited, reply
from tests.rigs.evals import counts

pytestmark = pytest.mark.usefixtures("short_pauses")

HAS_TABLE = sys.version_info >= (3, 11)  # as the `prices` extra has it
MILLION = {"prompt_tokens": 1_000_000, "completion_tokens": 1_000_000}
CACHED = MILLION | {"prompt_tokens_details.cached_tokens": 500_000}
OWN, OPENAI = "http://127.0.0.1:8000/v1", "https://api.openai.com/v1"


@pytest.mark.parametrize(
    ("usage", "price", "model", "url", "in_batch", "cost"),
    [
        (MILLION, {"input": 2, "output": 8}, "gpt-4o-mini", OPENAI, False, 10),
        (CACHED, {"input": 2, "output": 8, "cached": 1}, "m", OWN, False, 9.5),
        (CACHED, {"input": 2, "output": 8}, "m", OWN, True, 5),
        (MILLION, {"input": 0, "output": 0}, "m", OWN, False, 0),
        (MILLION, None, "gpt-4o-mini", OPENAI, False, 0.75),
        (CACHED, None, "gpt-4o-mini-2024-07-18", OWN, False, 0.7125),
        (MILLION, None, "gpt-4o-mini", OPENAI, True, 0.375),
        (MILLION, None, "llama-3.1-8b-instant", "https://api.groq.com/openai/v1", True, 0.065),
        (MILLION, None, "my-model", OPENAI, False, None),
        (MILLION, None, "mistral-7b", OWN, False, None),
        (MILLION, None, "gpt-oss-20b", OWN, False, None),
        ({}, {"input": 2, "output": 8}, "m", OWN, False, None),
    ],
)
def test_the_cost_of_a_request(usage, price, model, url, in_batch, cost):
    cost = cost if price or HAS_TABLE else None
    assert prices.cost_of(usage, price, [None, model], url, in_batch) == pytest.approx(cost)


LONG = {"prompt_tokens": 100_000, "completion_tokens": 10_000}
THINKING = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 6000}
AUDIO = {"prompt_tokens_details": {"audio_tokens": 1_000_000}}
SPOKEN = {"completion_tokens_details": {"audio_tokens": 1_000_000}}
CACHED_AUDIO = {"prompt_tokens_details": {"audio_tokens": 500_000, "cached_tokens": 500_000}}
PROMPT = {"prompt_tokens": 1_000_000, "completion_tokens": 0}


@pytest.mark.parametrize(
    ("model", "members", "cost"),
    [
        ("gpt-5", {"usage": THINKING}, 0.05125),
        ("gpt-5", {"usage": LONG, "service_tier": "default"}, 0.225),
        ("gpt-5", {"usage": LONG, "service_tier": "flex"}, 0.1125),
        ("gpt-5", {"usage": LONG, "service_tier": "priority"}, 0.45),
        ("claude-haiku-4-5", {"usage": PROMPT | {"cache_creation_input_tokens": 1_000_000}}, 1.25),
        ("gpt-realtime", {"usage": PROMPT | AUDIO}, 32),
        ("gpt-realtime", {"usage": PROMPT | CACHED_AUDIO}, 16.2),
        ("gpt-audio", {"usage": MILLION | AUDIO | SPOKEN}, 96),
    ],
)
def test_the_table_prices_each_kind_of_token_and_tier(endpoint, model, members, cost):
    endpoint.answer = lambda body: reply("ok", model=model, **members)
    usage = Chat(model, base_url=endpoint.url)("hello").usage
    assert usage.get("usd") == pytest.approx(cost if HAS_TABLE else None)


def test_thinking_that_shows_only_in_the_total_counts_against_a_budget(path, endpoint):
    endpoint.answer = lambda body: reply("ok", usage=THINKING)
    chat = Chat("m", base_url=endpoint.url, price={"input": 1, "output": 10})
    with pytest.raises(evalckpt.RunStopped):
        evalckpt.evaluate(path, list("abcdef"), chat, budget={"usd": 0.1})
    assert evalckpt.open_run(path).usage["usd"] == pytest.approx(2 * 0.051)


def test_a_gateways_own_cost_is_taken_unless_a_price_is_given(endpoint):
    endpoint.answer = lambda body: reply("ok", usage=MILLION | {"cost": 0.42})
    assert Chat("gpt-4o-mini", base_url=endpoint.url)("hello").usage["usd"] == 0.42
    priced = Chat("m", base_url=endpoint.url, price={"input": 1, "output": 1})
    assert priced("hello").usage["usd"] == 2


@pytest.mark.parametrize(
    "price", [2, {"input": 2}, {"input": 2, "output": -1}, {"in": 1, "out": 1}]
)
def test_a_price_is_checked(price):
    with pytest.raises(BadInput, match="for a million tokens"):
        Chat("m", price=price)


def test_spending_is_split_and_an_unknown_price_is_never_nought(path, tmp_path, endpoint, capsys):
    endpoint.answer = lambda body: reply("ok", usage=MILLION)
    price = None if HAS_TABLE else {"input": 0.15, "output": 0.6}
    task = Chat("gpt-4o-mini", base_url=endpoint.url, price=price)
    judge = Chat("mine", base_url=endpoint.url)
    scorers = {"judge": lambda word, output: bool(judge.complete(output))}
    evalckpt.evaluate(path, "a b".split(), task, scorers=scorers, progress=True)
    assert "$1.50 and more" in capsys.readouterr().err
    main(["merge", str(tmp_path / "merged"), str(path)])
    twice = {name: 2 * n for name, n in MILLION.items()}
    for run in map(evalckpt.open_run, (path, tmp_path / "merged")):
        priced = twice | {"usd": 1.5}
        by_model = {"gpt-4o-mini": priced, "mine": twice}
        assert run.usage_by == {"task": priced, "scorer": {"judge": twice}, "model": by_model}
        assert "spent $1.50, " in repr(run) and "cost of mine is unknown, and is left" in repr(run)
    with pytest.raises(BadInput, match="'mine' is unknown"):
        evalckpt.evaluate(
            path, list("abcdef"), task, scorers=scorers, budget={"usd": 99}, workers=9
        )
    assert len(endpoint.requests) == 6


def test_a_price_is_no_part_of_identity_or_of_the_request(path, endpoint):
    evalckpt.evaluate(path, ["a"], Chat("m", base_url=endpoint.url))
    priced = Chat("m", base_url=endpoint.url, price={"input": 2e5, "output": 0})
    assert evalckpt.evaluate(path, ["a", "b"], priced).usage["usd"] == 1
    assert endpoint.requests[1].keys() == {"model", "messages", "key"}


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.slow
def test_a_limited_server_fails_no_example_and_refuses_few(path, endpoint, is_async):
    endpoint.answer = server = Limited(per_second=50, burst=10)
    chat = Chat("m", base_url=endpoint.url)

    async def ask(word):
        return await chat.acomplete(word)

    run = evalckpt.evaluate(path, list(map(str, range(200))), ask if is_async else chat, workers=32)
    assert counts(run) == (200, 200, 0, 0) and server.refusals < 70 and run.retried_outputs == 0


@pytest.mark.parametrize(
    "headers",
    [
        {"retry-after-ms": "600"},
        {"x-ratelimit-remaining-tokens": "0", "x-ratelimit-reset-tokens": "0m0.6s"},
    ],
)
@pytest.mark.slow
def test_a_refusals_headers_hold_back_every_caller(path, endpoint, headers):
    endpoint.replies = [reply("ok"), (429, {}, headers)]
    chats = [Chat("m", base_url=endpoint.url) for _ in range(2)]

    async def task(word):
        async def later():
            while len(endpoint.times) < 2:
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.3)
            return await chats[1].acomplete("other")

        await chats[0].acomplete("first")
        return await asyncio.gather(chats[0].acomplete("refused"), later())

    assert evalckpt.evaluate(path, ["a"], task, version=1).counts.done == 1
    assert len(endpoint.times) == 4 and min(endpoint.times[2:]) - endpoint.times[1] >= 0.6


@pytest.mark.slow
def test_a_request_that_is_always_refused_fails_once_the_others_are_done(path, endpoint):
    def answer(body):
        return (429, {}, {}) if body["messages"][0]["content"] == "0" else reply("ok")

    endpoint.answer = answer
    words = list(map(str, range(40)))
    run = evalckpt.evaluate(path, words, Chat("m", base_url=endpoint.url), key=str, workers=4)
    assert counts(run) == (40, 39, 1, 0) and "HTTP 429" in run["0"].error.message
