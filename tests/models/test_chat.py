import pytest

import evalckpt
from evalckpt import Chat, ConfigMismatch, RunStopped
from tests.rigs.endpoint import CUT, Endpoint, reply
from tests.rigs.evals import counts, rows, snapshot

pytestmark = pytest.mark.usefixtures("short_pauses")


def ask(path, endpoint, examples=1, prompt="Q: {question}", repeats=1, **sampling):
    task = Chat("m", prompt, base_url=endpoint.url, **sampling)
    return evalckpt.evaluate(path, rows(examples), task, key="id", retries=2, repeats=repeats)


def test_a_reply_is_saved_with_its_usage_and_finish_reason(path, endpoint):
    run = ask(path, endpoint, system="Be brief.", temperature=0.5, max_tokens=9, top_k=3)
    assert endpoint.requests == [
        {
            "model": "m",
            "messages": [
                {"role": "system", "content": "Be brief."},
                {"role": "user", "content": "Q: é0?"},
            ],
            "temperature": 0.5,
            "max_tokens": 9,
            "top_k": 3,
            "key": "Bearer sk-made-up",
        }
    ]
    assert (run[0].output, run[0].usage) == ("Q: É0?", {"prompt_tokens": 5, "completion_tokens": 2})
    assert run[0].metadata == {"finish_reason": "stop", "model": "served"}


@pytest.mark.parametrize(
    "trouble",
    [
        *((status, {"error": {"message": "later"}}, {}) for status in (408, 429, 500, 503)),
        *(CUT, reply(None), reply("", choices=[]), (200, "<html>", {}), (200, {"error": "x"}, {})),
    ],
)
def test_passing_trouble_is_retried_by_one_layer_only(path, endpoint, trouble):
    endpoint.replies = [trouble] * 4
    assert ask(path, endpoint)[0].error.type == "EndpointError" and len(endpoint.requests) == 3
    assert ask(path, endpoint)[0].output == "Q: É0?" and len(endpoint.requests) == 5


def test_an_empty_reply_still_counts_as_spent(path, endpoint):
    endpoint.replies = [reply(None)]
    run = ask(path, endpoint)
    assert (run[0].usage["prompt_tokens"], run.usage["prompt_tokens"]) == (5, 10)


@pytest.mark.parametrize("header", [{"Retry-After": "1"}, {"retry-after-ms": "1000"}])
def test_retry_after_is_honoured(path, endpoint, header):
    endpoint.replies = [(429, {}, header)]
    assert ask(path, endpoint).counts.done == 1
    assert endpoint.times[1] - endpoint.times[0] >= 1


@pytest.mark.parametrize("status", [400, 403, 422])
def test_what_cannot_succeed_is_not_retried_and_the_rest_go_on(path, endpoint, status):
    endpoint.replies = [(status, {"error": {"message": "too long"}}, {})]
    run = ask(path, endpoint, 3)
    assert counts(run) == (3, 2, 1, 0) and len(endpoint.requests) == 3
    assert "too long" in run[0].error.message


@pytest.mark.parametrize(
    "message",
    ["Token budget exceeded", "The model could not load the image: the URL does not exist"],
)
def test_an_error_that_only_sounds_hopeless_fails_one_example(path, endpoint, message):
    endpoint.replies = [(400, {"error": {"message": message}}, {})]
    assert counts(ask(path, endpoint, 3)) == (3, 2, 1, 0)


@pytest.mark.parametrize(
    ("status", "code", "advice"),
    [(401, "", "OPENAI_API_KEY"), (404, "", "model's name"), (429, "insufficient_quota", "credit")],
)
def test_a_hopeless_refusal_stops_the_run_at_once_and_hides_the_key(
    path, endpoint, status, code, advice
):
    endpoint.replies = [(status, {"error": {"message": "Not sk-made-up", "code": code}}, {})]
    with pytest.raises(RunStopped, match=advice) as raised:
        ask(path, endpoint, 50)
    assert len(endpoint.requests) == 1
    assert b"sk-made-up" not in b"".join(snapshot(path).values()) + str(raised.value).encode()


def test_no_usage_and_an_answer_that_ran_out_of_tokens_are_results(path, endpoint):
    endpoint.replies = [reply("4", usage=None), reply(None, "length")]
    run = ask(path, endpoint, 2)
    assert (run[0].output, run[0].usage, run[1].output) == ("4", {}, "")
    assert run[1].metadata["finish_reason"] == "length" and len(endpoint.requests) == 2


def test_the_address_and_the_key_are_not_identity_but_the_settings_are(path, endpoint, monkeypatch):
    ask(path, endpoint, temperature=0.0)
    monkeypatch.delenv("OPENAI_API_KEY")
    with Endpoint() as other:
        assert ask(path, other, 2, temperature=0.0).earlier_outputs == 0
        assert len(other.requests) == 1
        other.shutdown()
    with pytest.raises(ConfigMismatch, match=r"temperature: 0.0 -> 0.7\nIts"):
        ask(path, endpoint, temperature=0.7)
    with pytest.raises(ConfigMismatch, match="prompt: 'Q: "):
        ask(path, endpoint, prompt="{question}", temperature=0.0)


def test_a_chat_that_a_task_calls_is_part_of_its_identity(path, endpoint):
    def task_with(chat):
        return lambda example: chat(example).value

    evalckpt.evaluate(path, rows(1), task_with(Chat("a", "{id}", base_url=endpoint.url)))
    with pytest.raises(ConfigMismatch, match="chat"):
        evalckpt.evaluate(path, rows(1), task_with(Chat("b", "{id}", base_url=endpoint.url)))


def test_each_repeat_gets_its_own_seed(path, endpoint):
    ask(path, endpoint, repeats=3, seed=7)
    assert [request["seed"] for request in endpoint.requests] == [7, 8, 9]


@pytest.mark.parametrize(
    ("template", "filled"),
    [
        ('{my q} as {"a":{"b": 1}} in \\boxed{}', '{x} as {"a":{"b": 1}} in \\boxed{}'),
        ('{{"a": {n}}} {{n}}', '{"a": [1,2]} {n}'),
    ],
)
def test_only_field_names_in_braces_are_filled(template, filled):
    assert Chat("m", template).messages({"My_Q": "{x}", "n": [1, 2]})[0]["content"] == filled
