"""Every HTTP library, with whole replies and with streams."""

import asyncio
import functools
import gzip
import importlib
import json
import os
import threading
from unittest import mock

import pytest

from tests.rigs import http_clients
from tests.rigs.http_clients import KEY, LIBRARIES, run_once
from tests.rigs.model_replies import INPUT_TOKENS, Body
from tests.rigs.model_server import SECRET_HEADER, ModelServer
from tests.rigs.programs import QUIET

pytestmark = pytest.mark.usefixtures("no_syncs")

CHAT = {"model": "gpt-4o", "messages": [{"role": "user", "content": "q?"}]}
PLAIN = json.dumps(CHAT).encode()
STREAMED = json.dumps(CHAT | {"stream": True, "stream_options": {"include_usage": True}}).encode()
PATH = "/v1/chat/completions"


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


@pytest.fixture(params=LIBRARIES)
def client(request, tmp_path):
    client = LIBRARIES[request.param]
    with mock.patch.dict(os.environ, QUIET, DSPY_CACHEDIR=str(tmp_path / "dspy")):
        importlib.import_module(client.module)
    return client


@pytest.fixture
def run_twice(path):
    return functools.partial(http_clients.run_twice, path=path)


def posting(client, url, data=PLAIN):
    async def ask():
        try:
            return await client.post(url, data)
        except Exception as error:
            return type(error).__name__

    return ask


def streaming(client, server, stops_at=lambda line: False):
    async def ask():
        lines = []

        def take(line):
            lines.append(line)
            return stops_at(line)

        try:
            await client.lines(server.url + PATH, STREAMED, take)
        except Exception as error:
            lines.append(type(error).__name__)
        return lines

    return ask


def lines_of(body):
    return list(filter(None, body.splitlines()))


@pytest.mark.parametrize("compresses", [False, True], ids=["identity", "gzip"])
def test_a_reply_reads_the_same_without_a_run_at_first_and_when_replayed(
    client, server, run_twice, compresses
):
    ask, server.compresses = posting(client, server.url + PATH), compresses
    first, again = run_twice(ask, client.is_async)
    assert [first[0].output["body"]] == server.replies
    assert again[0].output == first[0].output
    assert again.usage == first.usage
    assert first.usage["prompt_tokens"] == INPUT_TOKENS
    server.body = Body("application/json", server.replies[:1])
    assert client.outside_a_run(ask) == first[0].output


@pytest.mark.parametrize("compresses", [False, True], ids=["identity", "gzip"])
def test_a_stream_is_passed_on_as_it_arrives_and_then_replayed(
    client, server, run_twice, compresses
):
    server.gate, server.compresses = threading.Event(), compresses
    first, again = run_twice(
        streaming(client, server, lambda _: server.gate.set()), client.is_async
    )
    assert not server.has_waited_in_vain
    assert [first[0].output] == [again[0].output] == list(map(lines_of, server.replies))
    assert first.usage["prompt_tokens"] == INPUT_TOKENS


@pytest.mark.parametrize("last", [b'"finish_reason": "stop"', b"[DONE]"], ids=["reason", "done"])
def test_a_stream_is_saved_with_its_usage_if_the_reader_stops_at_its_end(
    client, server, run_twice, last
):
    first, again = run_twice(streaming(client, server, lambda line: last in line), client.is_async)
    assert last in first[0].output[-1]
    assert (len(server.requests), again[0].output) == (1, first[0].output)
    assert first.usage["prompt_tokens"] == INPUT_TOKENS


def test_a_stream_that_is_closed_early_is_not_saved(client, server, run_twice):
    server.gate = threading.Event()
    first, again = run_twice(streaming(client, server, lambda _: True), client.is_async)
    assert [first[0].output, again[0].output] == [lines_of(body)[:1] for body in server.replies]
    assert (first[0].steps, first[0].outage, server.has_waited_in_vain) == ([], None, False)


def test_a_stream_that_is_cut_ends_as_it_does_without_a_run_and_is_not_saved(client, server, path):
    server.cut_after, server.gate = 1, threading.Event()
    ask = streaming(client, server, lambda _: server.gate.set())
    result = run_once(ask, client.is_async, path=path)[0]
    server.gate.clear()
    assert result.output == lines_of(server.replies[0])[:1] + client.outside_a_run(ask)[1:]
    assert not result.steps
    assert result.outage


@pytest.mark.parametrize("status", [400, 503])
def test_an_http_error_reads_as_it_does_without_a_run_and_is_not_saved(
    client, server, path, status
):
    ask, server.status = posting(client, server.url + PATH), status
    result = run_once(ask, client.is_async, path=path)[0]
    assert result.output == client.outside_a_run(ask)
    assert (result.output["status"], result.steps) == (status, [])
    assert bool(result.outage) == (status == 503)


@pytest.mark.parametrize("cut_after", [0, 1], ids=["before the head", "in the body"])
def test_a_lost_connection_raises_what_it_does_without_a_run(client, server, path, cut_after):
    ask, server.cut_after = posting(client, server.url + PATH), cut_after
    result = run_once(ask, client.is_async, path=path)[0]
    assert result.output == client.outside_a_run(ask)
    assert (type(result.output), result.steps, bool(result.outage)) == (str, [], True)


def test_other_requests_are_sent_as_they_are_every_time(client, server, run_twice):
    others = [
        ("/v1/files", PLAIN),
        ("/v1/messages", b'{"to": "someone", "messages": ["Hello"]}'),
        (PATH, b"\xff not JSON"),
        (PATH, b"[1]"),
        (PATH, b"[" * 100_000),
        (PATH, gzip.compress(PLAIN)),
    ]

    async def ask():
        return [(await client.post(server.url + end, data))["body"] for end, data in others]

    first, again = run_twice(ask, client.is_async)
    assert server.requests == [data for _, data in others] * 2
    assert first[0].output + again[0].output == server.replies
    assert (first[0].steps, first.usage) == ([], {})


def test_a_reply_that_is_not_understood_is_passed_on_and_not_saved(client, server, run_twice):
    server.body = Body("text/html", [b"<p>Please sign in.</p>"])
    first, again = run_twice(posting(client, server.url + PATH), client.is_async)
    assert [first[0].output["body"], again[0].output["body"]] == server.replies


def test_no_header_key_or_address_is_stored(client, server, path):
    url = f"{server.url}/made-up-tenant{PATH}?key=made-up-signature"

    async def ask():
        for server.status in (200, 400, 503):
            await client.post(url, PLAIN)
        server.cut_after = 0
        return await posting(client, url)()

    result = run_once(ask, client.is_async, path=path)[0]
    assert len(result.steps) == 1
    assert KEY in server.headers[0]["authorization"]
    stored = b"".join(file.read_bytes() for file in path.rglob("*") if file.is_file())
    assert b"chat.completion" in stored  # The files are not compressed.
    for secret in (KEY, SECRET_HEADER, "made-up-signature", "made-up-tenant", server.url[7:]):
        assert secret.encode() not in stored


@pytest.mark.parametrize("name", ["httpx", "httpx2"])
def test_httpx_can_read_a_whole_reply_raw_and_runs_its_hooks(server, run_twice, name):
    httpx = LIBRARIES[name].library

    def ask():
        seen = []
        hooks = {"request": [seen.append], "response": [seen.append]}
        client = httpx.Client(event_hooks=hooks, verify=False)
        with client, client.stream("POST", server.url + PATH, content=PLAIN) as response:
            return b"".join(response.iter_raw()), len(seen)

    first, again = run_twice(ask)
    assert first[0].output == again[0].output == (*server.replies, 2)


@pytest.mark.parametrize("data", [PLAIN, STREAMED], ids=["whole", "streamed"])
@pytest.mark.parametrize("name", ["httpx", "httpx2", "requests"])
def test_a_connection_is_used_again(server, path, name, data):
    library = LIBRARIES[name].library

    def ask():
        with library.Session() if name == "requests" else library.Client(verify=False) as session:
            return [session.post(server.url + PATH, json=json.loads(data)).text for _ in range(3)]

    assert len(run_once(ask, path=path)[0].steps) == 3
    assert server.connections == 1


@pytest.mark.parametrize("name", ["httpx", "requests"])
def test_a_body_that_can_be_read_only_once_is_sent_whole(server, path, name):
    run_once(posting(LIBRARIES[name], server.url + PATH, iter([PLAIN[:9], PLAIN[9:]])), path=path)
    assert server.requests == [PLAIN]


@pytest.mark.parametrize("data", [PLAIN, STREAMED], ids=["whole", "streamed"])
def test_requests_can_read_a_reply_from_raw(server, run_twice, data):
    requests, server.compresses = LIBRARIES["requests"].library, True

    def ask():
        with requests.post(server.url + PATH, data, stream=True) as response:
            raw = response.raw
            body = raw.read(50) + raw.read1(50) + raw.readline() + raw.read()
            return gzip.decompress(body) if "content-encoding" in response.headers else body

    first, again = run_twice(ask)
    assert [first[0].output] == [again[0].output] == server.replies


def test_botocore_raises_its_own_error_for_a_cut_body_that_it_leaves_to_the_caller(server, path):
    session, server.cut_after = importlib.import_module("botocore.session").Session(), 1
    config = importlib.import_module("botocore.config").Config(retries={"total_max_attempts": 1})
    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": KEY}
    bedrock = session.create_client(
        "bedrock-runtime", "us-east-1", endpoint_url=server.url, config=config, **keys
    )

    def ask():
        body = json.dumps(CHAT | {"anthropic_version": "1"})
        with pytest.raises(Exception, match="IncompleteRead") as raised:
            bedrock.invoke_model(modelId="m", body=body)["body"].read()
        return raised.typename

    result = run_once(ask, path=path)[0]
    assert (result.output, bool(result.outage)) == (ask(), True)


def test_aiohttp_raises_for_a_status_if_its_session_says_so(server, path):
    aiohttp, server.status = LIBRARIES["aiohttp"].library, 503

    async def ask():
        async with aiohttp.ClientSession(server.url, raise_for_status=True) as session:
            with pytest.raises(aiohttp.ClientResponseError) as raised:
                await session.post(PATH, json=CHAT)
        return raised.value.status

    result = run_once(ask, True, path=path)[0]
    assert result.output == 503
    assert "503" in result.outage


def test_aiohttp_leaves_no_task_behind_when_a_stream_is_closed_early(server, path):
    server.gate = threading.Event()

    async def ask():
        before = asyncio.all_tasks()
        await LIBRARIES["aiohttp"].lines(server.url + PATH, STREAMED, lambda _: True)
        for _ in range(20):
            await asyncio.sleep(0)
        return len(asyncio.all_tasks() - before)

    assert run_once(ask, True, path=path)[0].output == 0
