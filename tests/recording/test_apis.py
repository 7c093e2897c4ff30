"""Every API's transcript, usage, cost and ending, whole and streamed."""

import gzip
import json
import re
import urllib.request
from base64 import b64decode

import pytest

from evalckpt.cli.main import main
from tests.rigs.http_clients import run_once, run_twice
from tests.rigs.model_replies import Body, as_json, sse, whole
from tests.rigs.model_requests import CHATS, EMBEDDINGS, IMAGE, PROMPTS
from tests.rigs.model_server import ModelServer

pytestmark = pytest.mark.usefixtures("no_syncs")

PRICE = {"input": 2, "output": 8, "cached": 1}
CALL = {"type": "function", "function": {"name": "search", "arguments": '{"query": "x"}'}}


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


def posting(server, end, body):
    def ask():
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        with urllib.request.urlopen(server.url + end, data) as response:
            return response.read()

    return ask


def without_ids(message):
    calls = [call | {"id": ""} for call in message.get("tool_calls", ())]
    kept = {name: member for name, member in message.items() if name != "tool_call_id"}
    return kept | ({"tool_calls": calls} if calls else {})


@pytest.mark.parametrize("name", CHATS)
def test_a_conversation_has_the_shape_and_the_usage_of_chat(server, path, name):
    server.thought, server.calls_tool = "Let me see.", True
    first, again = run_twice(posting(server, *CHATS[name]), path=path, prices={"m": PRICE})
    assert [first[0].output] == [again[0].output] == server.replies
    (step,) = again[0].steps
    image = {"type": "image_url", "image_url": {"url": IMAGE}}
    assert list(map(without_ids, step.messages)) == [
        {"role": "system", "content": "Be careful."},
        {"role": "user", "content": [{"type": "text", "text": "q?"}, image]},
        {"role": "assistant", "content": None, "tool_calls": [CALL | {"id": ""}]},
        {"role": "tool", "content": '{"page": 1}'},
    ]
    assert without_ids(step.output) == {
        "role": "assistant",
        "content": server.answers[0].text,
        "reasoning_content": "Let me see.",
        "tool_calls": [CALL | {"id": ""}],
    }
    cached = 0 if "ollama" in name else 40
    expected = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}
    expected["usd"] = ((100 - cached) * 2 + cached + 20 * 8) / 1e6
    if cached:
        expected["prompt_tokens_details.cached_tokens"] = cached
    if not any(word in name for word in ("ollama", "anthropic", "converse")):
        expected["completion_tokens_details.reasoning_tokens"] = 5
    assert first.usage == again.usage == step.usage == pytest.approx(expected)
    assert (step.name, step.metadata["finish_reason"]) == ("chat", "tool_calls")
    assert not again.cut_off


@pytest.mark.parametrize("name", CHATS | PROMPTS)
def test_a_reply_that_the_token_limit_ended_is_saved_as_cut_off(server, path, name):
    server.is_cut_off = True
    first, again = run_twice(posting(server, *(CHATS | PROMPTS)[name]), path=path)
    assert (first.cut_off, again.cut_off, len(server.requests)) == (1, 1, 1)


@pytest.mark.parametrize("name", PROMPTS | EMBEDDINGS)
def test_a_prompt_or_a_text_to_embed_is_one_message(server, path, name):
    ask = posting(server, *(PROMPTS | EMBEDDINGS)[name])
    first, again = run_twice(ask, path=path, prices={"m": PRICE})
    assert [first[0].output] == [again[0].output] == server.replies
    (step,) = again[0].steps
    content = server.answers[0].text if name in PROMPTS else "[embeddings: 1]"
    assert step.name == ("completion" if name in PROMPTS else "embeddings")
    assert step.messages == [{"role": "user", "content": "q?"}]
    assert step.output == {"role": "assistant", "content": content}
    assert step.usage["prompt_tokens"] == 100
    assert step.usage["usd"] > 0


@pytest.mark.parametrize(
    ("name", "model", "usd_per_million"),
    [
        ("chat", "gpt-4o", 60 * 2.5 + 40 * 1.25 + 20 * 10),
        ("responses", "gpt-4o", 60 * 2.5 + 40 * 1.25 + 20 * 10),
        ("anthropic", "claude-haiku-4-5", 60 * 1 + 40 * 0.1 + 20 * 5),
        ("gemini", "gemini-2.5-flash", 60 * 0.3 + 40 * 0.03 + 20 * 2.5),
    ],
)
def test_the_table_prices_a_known_model(server, path, name, model, usd_per_million):
    end, body = CHATS[name]
    ask = posting(server, end.replace("/m:", f"/{model}:"), body | {"model": model})
    assert run_once(ask, path=path).usage["usd"] == pytest.approx(usd_per_million / 1e6)


def test_show_and_the_report_give_the_conversation_of_every_api(server, path, tmp_path, capsys):
    server.thought = "Let me see."
    run_once(lambda: len([posting(server, *one)() for one in CHATS.values()]), path=path)
    assert main(["show", str(path), "0"]) == 0
    shown = capsys.readouterr().out
    assert main(["export", str(path), str(tmp_path / "report.html")]) == 0
    packed = re.findall(r">(H4sI[^<]+)</script>", (tmp_path / "report.html").read_text("utf-8"))
    for text in shown, b"".join(gzip.decompress(b64decode(data)) for data in packed).decode():
        assert "Be careful." in text
        assert all(answer.text[-8:] in text for answer in server.answers)


def test_ids_that_a_library_makes_up_for_geminis_tool_calls_do_not_count(server, path):
    end, body = CHATS["gemini"]
    ids = iter(["made_up_first" * 30, "made_up_second"])

    def ask():
        text = json.dumps(body).replace('"name":', f'"id": "{next(ids)}", "name":')
        return posting(server, end, text.encode())()

    first, again = run_twice(ask, path=path)
    assert [first[0].output] == [again[0].output] == server.replies


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("gemini", "gemini, streamed"),
        ("gemini, streamed", "gemini, as an array"),
        ("converse", "converse, streamed"),
        ("anthropic on Bedrock", "anthropic on Bedrock, streamed"),
    ],
)
def test_a_reply_is_not_replayed_where_the_address_asks_for_another_form(server, path, one, other):
    names = iter([one, other])
    first, again = run_twice(lambda: posting(server, *CHATS[next(names)])(), path=path)
    assert [first[0].output, again[0].output] == server.replies


@pytest.mark.parametrize("name", ["chat", "responses", "anthropic", "ollama"])
def test_a_server_may_answer_a_request_for_a_stream_all_at_once(server, path, name):
    server.body = server.reply(CHATS[name][0], as_json(CHATS[name][1]))
    server.body = Body("application/json", [server.body.chunks[0] + b"\n"])
    result = run_once(posting(server, *CHATS[f"{name}, streamed"]), path=path)[0]
    assert ([step.output["content"] for step in result.steps], result.outage) == (
        [server.answers[0].text],
        None,
    )


@pytest.mark.parametrize(
    ("name", "member", "given", "reason"),
    [
        ("anthropic", "stop_reason", "stop_sequence", "stop"),
        ("anthropic", "stop_reason", "refusal", "content_filter"),
        ("anthropic", "stop_reason", "model_context_window_exceeded", "length"),
        ("converse", "stopReason", "guardrail_intervened", "content_filter"),
    ],
)
def test_a_finish_reason_has_the_name_that_chat_gives_it(server, path, name, member, given, reason):
    reply = json.loads(server.reply(CHATS[name][0], as_json(CHATS[name][1])).chunks[0])
    server.body = whole(reply | {member: given})
    (step,) = run_once(posting(server, *CHATS[name]), path=path)[0].steps
    assert step.metadata["finish_reason"] == reason


def test_an_error_inside_a_stream_is_an_outage_and_is_not_saved(server, path):
    piece = {"choices": [{"index": 0, "delta": {"content": "An"}}]}
    server.body = sse([piece, {"error": {"message": "Overloaded."}}, "[DONE]"])
    result = run_once(posting(server, *CHATS["chat, streamed"]), path=path)[0]
    assert (result.output, result.steps, bool(result.outage)) == (*server.replies, [], True)


def test_a_signed_address_in_a_message_is_sent_but_not_stored(server, path):
    url = "https://example.com/a.png?X-Amz-Signature=made-up-signature"
    part = {"type": "image_url", "image_url": {"url": url}}
    body = {"model": "m", "messages": [{"role": "user", "content": [part]}]}
    (step,) = run_once(posting(server, "/chat/completions", body), path=path)[0].steps
    assert url.encode() in server.requests[0]
    assert "example.com/a.png" in str(step.messages)
    stored = b"".join(file.read_bytes() for file in path.rglob("*") if file.is_file())
    assert b"made-up-signature" not in stored


def mutations(value):
    """Yield copies of a JSON value in which one part is something else."""
    yield from (None, "\ud800", -1, float("inf"), 10**400, [], [None], {}, {"type": 1})
    if isinstance(value, dict):
        for name, member in value.items():
            yield from (value | {name: other} for other in mutations(member))
    elif isinstance(value, list):
        for n, member in enumerate(value):
            yield from ([*value[:n], other, *value[n + 1 :]] for other in mutations(member))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["chat", "responses", "anthropic", "gemini", "ollama", "converse"])
def test_a_request_or_a_reply_of_any_shape_passes_and_can_be_shown(server, path, tmp_path, name):
    end, body = CHATS[name]
    server.thought, server.calls_tool = "Let me see.", True
    reply = json.loads(server.reply(end, as_json(body)).chunks[0])
    nested = json.loads("[" * 400 + "]" * 400)
    bodies = [*mutations(body), body | {"messages": [{"role": "user", "content": nested}]}]
    pairs = [(one, reply) for one in bodies] + [(body, one) for one in mutations(reply)]

    def ask():
        for sent, answered in pairs:
            server.body = Body("application/json", [json.dumps(answered).encode()])
            assert posting(server, end, sent)() == server.replies[-1]
        return len(server.requests)

    result = run_once(ask, path=path, prices={"m": PRICE})[0]
    assert (result.error, result.output) == (None, len(pairs))
    assert len(result.steps) > len(pairs) / 2
    assert main(["show", str(path), "0"]) == 0
    assert main(["export", str(path), str(tmp_path / "report.html")]) == 0
