"""A reply that did not finish is never an answer, and one that did is never paid for again."""

import select
import threading

import pytest

import evalckpt
from evalckpt import Chat, RunStopped
from tests.rigs.endpoint import HOPELESS, Endpoint, Handler, gemini_quota, reply
from tests.rigs.evals import snapshot
from tests.rigs.processes import wait_until

pytestmark = pytest.mark.usefixtures("short_pauses")


def ask(path, endpoint, words=("a",), retries=2, **settings):
    chat = Chat("m", base_url=endpoint.url, **settings)
    return evalckpt.evaluate(path, words, chat, key=str, retries=retries)


def refusal(status, code=None, message="No.", **headers):
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return status, {"error": {"message": message, "code": code}}, named


def with_message(**members):
    choice = {"message": {"content": None, **members}, "finish_reason": "stop"}
    return reply("", choices=[choice])


@pytest.mark.parametrize(
    "first",
    [
        *(reply("half", ending) for ending in ("error", "abort", "insufficient_system_resource")),
        reply("half", error={"code": 502, "message": "The provider went away."}),
        refusal(402, Retry_After="0"),
        refusal(400, x_should_retry="true"),
    ],
)
def test_what_did_not_finish_is_tried_again(path, endpoint, first):
    endpoint.replies = [first]
    run = ask(path, endpoint)
    assert (run["a"].output, run.retried_outputs, len(endpoint.requests)) == ("A", 1, 2)


@pytest.mark.parametrize(
    "member", ["tool_calls", "function_call", "reasoning_content", "reasoning"]
)
def test_a_finished_reply_with_no_text_is_an_answer(path, endpoint, member):
    endpoint.replies = [with_message(**{member: [{"name": "f"}]})]
    result = ask(path, endpoint)["a"]
    assert (result.output, result.metadata[member], len(endpoint.requests)) == (
        "",
        [{"name": "f"}],
        1,
    )


@pytest.mark.parametrize(
    "hopeless",
    [
        refusal(429, "credit_balance_exhausted"),
        refusal(429, "project_spend_limit_exceeded", Retry_After="1"),
        refusal(400, message="Your credit balance is too low."),
        refusal(400, "unsupported_value"),
        refusal(403, "model_not_found"),
        (200, {"error": {"code": 402, "message": "Pay first."}}, {}),
    ],
)
def test_a_hopeless_error_stops_the_run(path, endpoint, hopeless):
    endpoint.replies = [hopeless]
    with pytest.raises(RunStopped):
        ask(path, endpoint, list("abc"))
    assert len(endpoint.requests) == 1


@pytest.mark.parametrize(
    ("advice", "provider_name"), [(a, name) for a, some in HOPELESS.items() for name in some]
)
def test_each_providers_way_to_refuse_a_key_a_model_or_credit_stops_the_run_at_once(
    path, endpoint, advice, provider_name
):
    endpoint.answer = lambda _: HOPELESS[advice][provider_name]
    with pytest.raises(RunStopped) as raised:
        ask(path, endpoint, list("abc"))
    assert advice in str(raised.value).partition("HTTP")[0] and len(endpoint.requests) == 1


@pytest.mark.parametrize(
    ("first", "done"),
    [
        (gemini_quota("PerMinute"), 3),
        (refusal(429, message="Rate limit for this API key: add credits for access to model m"), 3),
        ((400, [{"error": {"code": 400, "message": "The input is too long."}}], {}), 2),
        (
            (
                422,
                {"detail": [{"msg": "Not a string.", "input": "What is an invalid API key?"}]},
                {},
            ),
            2,
        ),
        (refusal(400, message="Invalid model output: a tool call could not be parsed."), 2),
        ((400, [], {}), 2),
    ],
)
def test_an_error_that_only_resembles_a_hopeless_one_does_not_stop_the_run(
    path, endpoint, first, done
):
    endpoint.replies = [first]
    assert ask(path, endpoint, list("abc")).counts.done == done


def test_a_server_may_say_not_to_try_again(path, endpoint):
    endpoint.replies = [refusal(500, x_should_retry="false")]
    assert ask(path, endpoint).counts.failed == len(endpoint.requests) == 1


@pytest.mark.parametrize("batch", [False, True])
def test_a_model_that_refuses_max_tokens_is_sent_the_other_name(path, provider, batch):
    why = "Unsupported parameter: 'max_tokens' is not supported with this model."
    seen = []

    def answer(body):
        seen.append(body.get("max_completion_tokens"))
        return refusal(400, "unsupported_parameter", why) if "max_tokens" in body else reply("ok")

    provider.answer = answer
    assert ask(path, provider, list("ab"), retries=0, max_tokens=9, batch=batch).counts.done == 2
    assert seen == [None] * (1 + batch) + [9, 9]


class Recording(Handler):
    def do_POST(self):
        self.server.heard.append((self.path, self.headers))
        super().do_POST()


def test_extra_body_headers_and_query_are_as_in_the_sdk(path):
    with Endpoint(Recording) as endpoint:
        endpoint.heard, endpoint.replies = [], [refusal(400, message="Not made-up-route.")]
        extras = {"extra_headers": {"X-Route": "made-up-route"}, "extra_query": {"v": "1"}}
        ask(path, endpoint, list("ab"), extra_body={"top_k": 3}, **extras)
        assert ask(path, endpoint, list("ab"), top_k=3).counts.done == 2
        Chat("m", base_url=endpoint.url).complete("c", extra_body={"top_k": 3}, **extras)
        endpoint.shutdown()
    assert {" ".join(sorted(body)) for body in endpoint.requests} == {"key messages model top_k"}
    for url, headers in (endpoint.heard[0], endpoint.heard[-1]):
        assert url.endswith("?v=1") and headers["X-Route"] == "made-up-route"
    assert b"made-up-route" not in b"".join(snapshot(path).values())


def test_a_reply_is_waited_for_as_long_as_it_takes(path, endpoint):
    chat, limits = Chat("m", base_url=endpoint.url), []
    hooks = chat.connect()._client.event_hooks
    hooks["request"].append(lambda request: limits.append(request.extensions["timeout"]["read"]))
    evalckpt.evaluate(path, ["a"], chat)
    assert limits == [None]


class Silent(Handler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.times.append(None)
        if select.select([self.connection], [], [], 60)[0]:
            self.server.closed.append(threading.current_thread())


def test_a_request_that_times_out_is_closed(path):
    with Endpoint(Silent) as endpoint:
        endpoint.closed, chat = [], Chat("m", base_url=endpoint.url)
        chat.connect().chat.completions.with_raw_response  # noqa: B018  (It is slow to import.)
        run = evalckpt.evaluate(path, list("abc"), chat, key=str, timeout=0.3)
        wait_until(lambda: len(endpoint.closed) == len(endpoint.times) > 0, 30)
        endpoint.shutdown()
    assert [result.error.type for result in run.values()] == ["TimeoutError"] * 3


def test_an_agents_last_reply_says_whether_its_output_was_cut_off(edited, endpoint):
    endpoint.answer = lambda body: reply("x", body["messages"][0]["content"])
    edited.write(f"""
        SUFFIX, chat = "", evalckpt.Chat("m", base_url="{endpoint.url}")
        def task(n):
            return [chat.complete(ending) for ending in ["length", "stop"][:: n or -1]], SUFFIX
    """)
    assert edited.run([0, 1]).cut_off == edited.edit('= ""', '= "!"').run([0, 1]).cut_off == 1
