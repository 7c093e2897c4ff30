"""A `Chat` gives the same result with a stream as without, log-probabilities included."""

import asyncio
import itertools
import json
import threading
import time

import pytest

import evalckpt
from evalckpt import BadInput, Chat, RunStopped
from tests.rigs.endpoint import CUT, HOPELESS, events_of, reply, tool_call
from tests.rigs.processes import wait_until

pytestmark = pytest.mark.usefixtures("short_pauses")

LOGPROBS = {
    "content": [{"token": t, "logprob": -0.5, "top_logprobs": []} for t in ("Y", "es")],
    "refusal": None,
}
WHOLE = events_of(reply("The whole answer.")[1])


def choice(logprobs=None, **message):
    return {"message": message, "finish_reason": "stop", "logprobs": logprobs}


def ask(path, endpoint, words=("a",), retries=1, timeout=None, **settings):
    chat = Chat("m", base_url=endpoint.url, price={"input": 1, "output": 2}, **settings)
    return evalckpt.evaluate(path, words, chat, key=str, retries=retries, timeout=timeout)


def facts(result):
    return result.output, result.metadata, result.usage, [step.output for step in result.steps]


CALLS = [
    {"id": f"c{n}", "type": "function", "function": {"name": "f", "arguments": f'{{"n": {n}}}'}}
    for n in range(2)
]
REPLIES = {
    "text": reply("Ça va\u2028bien.\n\ndata: [DONE]"),
    "empty": reply(""),
    "cut off": reply("Half", "length"),
    "reasoning": reply("", choices=[choice(reasoning_content="Let me see.", content="Yes")]),
    "refusal": reply("", choices=[choice(content=None, refusal="I cannot.")]),
    "tool": tool_call("search", query="figs"),
    "tools": reply(None, "tool_calls", CALLS),
    "logprobs": reply("", choices=[choice(LOGPROBS, content="Yes")]),
    "two choices": reply("", choices=[choice(content="First"), choice(content="Second")]),
    "no finish reason": reply("Yes", None),
}


@pytest.mark.parametrize("kind", REPLIES)
def test_a_stream_gives_the_same_result(tmp_path, endpoint, kind):
    endpoint.answer = lambda _: REPLIES[kind]
    whole, streamed = (ask(tmp_path / f"{s}", endpoint, stream=s)["a"] for s in (False, True))
    assert facts(streamed) == facts(whole) and streamed.usage["usd"] > 0
    assert [request.get("stream") for request in endpoint.requests] == [None, True]


def test_thoughts_that_come_as_parts_are_joined(endpoint):
    def thought(text):
        return {"type": "thinking", "thinking": [{"type": "text", "text": text}]}

    pieces = ["", [thought("H")], [thought("m"), {"type": "text", "text": "Y"}], "es"]
    endpoint.replies = [[*({"choices": [{"delta": {"content": p}}]} for p in pieces), *WHOLE[-3:]]]
    message = Chat("m", base_url=endpoint.url).complete("a", stream=True)
    assert message["content"] == [thought("Hm"), {"type": "text", "text": "Yes"}]


@pytest.mark.parametrize(
    "broken",
    [
        [],
        [CUT],
        [*WHOLE[:3], CUT],
        WHOLE[:3],
        [*WHOLE[:3], "[DONE]"],
        [*WHOLE[:3], '{"choices": [{"del'],
        [*WHOLE[:3], '{"choices": [{"del', *WHOLE[4:]],
        [*WHOLE[:3], {"error": {"message": "Overloaded."}}, *WHOLE[-3:]],
        [*WHOLE[:3], {"choices": [{"delta": {}, "finish_reason": "error"}]}, "[DONE]"],
    ],
)
@pytest.mark.parametrize("is_async", [False, True])
def test_a_stream_that_breaks_off_is_tried_again(path, endpoint, broken, is_async):
    chat = Chat("m", base_url=endpoint.url, stream=True)

    async def awaiting(word):
        return await chat.acomplete(word)

    endpoint.replies = [broken]
    task = awaiting if is_async else lambda word: chat.complete(word)
    run = evalckpt.evaluate(path, ["a"], task, key=str, retries=1)
    assert (run["a"].output["content"], run.retried_outputs, len(endpoint.requests)) == ("A", 1, 2)


@pytest.mark.parametrize("end", [-1, -2])
def test_a_stream_that_is_cut_after_its_answer_is_not_paid_for_again(path, endpoint, end):
    endpoint.replies = [[*WHOLE[:end], CUT]]
    assert ask(path, endpoint, stream=True)["a"].output == "The whole answer."


def test_a_stream_gets_past_a_gateway_that_drops_idle_connections(path, endpoint):
    endpoint.answer = lambda body: reply("Slow.") if body.get("stream") else (504, "Idle.", {})
    assert ask(path, endpoint).counts.failed == 1
    assert ask(path, endpoint, stream=True)["a"].output == "Slow."


def test_a_connection_that_stays_open_after_the_end_is_not_waited_for(path, endpoint):
    release = threading.Event()

    def events():
        yield from WHOLE
        release.wait(60)

    endpoint.replies = [events()]
    assert ask(path, endpoint, stream=True, timeout=30, retries=0).counts.done == 1
    release.set()


def test_an_endless_stream_is_closed_at_the_timeout(path, endpoint):
    closed = []

    def events():
        try:
            for event in itertools.repeat(WHOLE[1]):
                time.sleep(0.01)
                yield event
        finally:
            closed.append(True)

    Chat("m", base_url=endpoint.url).complete("The SDK is slow to import.", stream=True)
    endpoint.answer = lambda _: events()
    run = ask(path, endpoint, stream=True, timeout=1, retries=0)
    assert run["a"].error.type == "TimeoutError"
    wait_until(lambda: len(closed) == len(endpoint.requests) - 1, 30)


def test_a_bad_key_stops_a_streaming_run(path, endpoint):
    endpoint.answer = lambda _: HOPELESS["OPENAI_API_KEY"]["gemini"]
    with pytest.raises(RunStopped, match="OPENAI_API_KEY"):
        ask(path, endpoint, list("abc"), stream=True)
    assert len(endpoint.requests) == 1


def test_a_server_may_refuse_stream_options_or_not_stream_at_all(path, endpoint):
    endpoint.replies = [(422, {"message": "stream_options: Extra inputs are not permitted"}, {})]
    endpoint.streams = False
    chat = Chat("fussy", base_url=endpoint.url, stream=True)
    run = evalckpt.evaluate(path, ["a", "b"], chat, key=str)
    assert [result.output for result in run.values()] == ["A", "B"]
    assert ["stream_options" in request for request in endpoint.requests] == [True, False, False]


def test_turning_streams_on_or_off_is_no_change(path, endpoint):
    ask(path, endpoint, "a".split())
    ask(path, endpoint, "a b".split(), stream=True, stream_options={"include_usage": True})
    assert ask(path, endpoint, "a b c".split()).counts.done == 3
    assert endpoint.prompts() == ["a", "b", "c"]


def test_a_step_is_replayed_whether_or_not_it_was_streamed(edited, endpoint):
    edited.write(f"""
        chat = evalckpt.Chat("m", base_url="{endpoint.url}")
        def task(n):
            return chat.complete(str(n), stream=False)
    """)
    edited.run([0, 1])
    assert edited.edit("False", "True").run([0, 1]).counts.done == len(endpoint.requests) == 2


def test_a_batch_is_never_asked_for_a_stream(path, provider):
    assert ask(path, provider, stream=True, batch=True)["a"].output == "A"
    assert "stream" not in json.dumps(list(provider.lines.values()))


def test_several_choices_are_refused_with_a_stream_too():
    with pytest.raises(BadInput, match="repeats="):
        Chat("m", stream=True, n=2)


@pytest.mark.slow
def test_the_command_streams(script, endpoint):
    (script.folder / "d.csv").write_text("id,q\n1,a\n2,b\n3,c\n")
    flags = ["--data", "d.csv", "--model", "m", "--prompt", "{q}", "--base-url", endpoint.url]
    script.evalckpt("run", "run", *flags, "--stream", "--limit", "2")
    script.evalckpt("resume", "run", "--no-stream", "--all")
    assert [request.get("stream") for request in endpoint.requests] == [True, True, None]


@pytest.mark.parametrize("way", [{}, {"stream": True}, {"batch": True}])
def test_logprobs_are_returned_and_replayed_but_never_sent_back(path, provider, way):
    sent = []
    provider.answer = lambda body: sent.append(body["messages"]) or REPLIES["logprobs"]
    chat, seen = Chat("m", base_url=provider.url, **way), []

    def task(word):
        messages = [{"role": "user", "content": word}]
        messages.append(chat.complete(messages, logprobs=True))
        seen.append(messages[-1]["logprobs"])
        last = chat.complete(messages)
        if len(sent) == 2:
            sent.append(None)
            raise KeyboardInterrupt
        return last

    with pytest.raises(KeyboardInterrupt):
        evalckpt.evaluate(path, ["a"], task, key=str, version=1)
    plain = {"role": "assistant", "content": "Yes"}
    assert evalckpt.evaluate(path, ["a"], task, key=str, version=1)["a"].output == plain
    assert len(seen) > 1 and all(one == LOGPROBS for one in seen)
    assert len(sent) == 3 and sent[1][1] == plain


@pytest.mark.parametrize("batch", [False, True])
def test_a_chat_as_a_task_has_logprobs_in_its_metadata(path, provider, batch):
    provider.answer = lambda body: REPLIES["logprobs" if body["logprobs"] else "text"]
    assert ask(path, provider, logprobs=True, batch=batch)["a"].metadata["logprobs"] == LOGPROBS


def test_logprobs_are_none_if_the_server_gives_none(endpoint):
    chat = Chat("m", base_url=endpoint.url, logprobs=True)
    assert asyncio.run(chat.acomplete("a"))["logprobs"] is None
