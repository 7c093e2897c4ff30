"""Recording beside other tools that wrap the same libraries, set up around a run or inside it."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
import respx
import vcr
from opentelemetry.instrumentation.httpx import HTTPXClientInstrumentor
from opentelemetry.instrumentation.requests import RequestsInstrumentor
from opentelemetry.instrumentation.threading import ThreadingInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tests.rigs.http_clients import LIBRARIES, result_of, run_once, run_twice
from tests.rigs.model_replies import Answer, chat
from tests.rigs.model_server import ModelServer

CHAT = {"model": "gpt-4o", "messages": [{"role": "user", "content": "q?"}]}
PATH = "/v1/chat/completions"


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


@pytest.fixture(params=["around", "inside"])
def place(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def body(request):
    return CHAT | {"stream": request.param}


def reading(client, server, body):
    async def ask():
        lines = []
        await client.lines(server.url + PATH, json.dumps(body).encode(), lines.append)
        return lines

    return ask


def with_tool(tool, place, ask, is_async, path, run=run_twice):
    async def ask_with_tool():
        with tool():
            return await ask()

    if place == "inside":
        return run(ask_with_tool, is_async, path=path)
    with tool():
        return run(ask, is_async, path=path)


@pytest.mark.parametrize("name", ["httpx", "async httpx2", "requests", "urllib", "aiohttp"])
def test_a_request_that_a_cassette_records_or_plays_is_a_step(server, tmp_path, name, place, body):
    client = LIBRARIES[name]
    ask = reading(client, server, body)

    def cassette():
        return vcr.use_cassette(tmp_path / "cassette.yaml")

    recorded = with_tool(cassette, place, ask, client.is_async, tmp_path / "recorded", run_once)
    played, again = with_tool(cassette, place, ask, client.is_async, tmp_path / "played")
    (reply,) = server.replies
    if (name, place) == ("aiohttp", "inside"):
        # vcrpy replaces the method that we wrap, and calls the one that it saw at its import.
        assert recorded[0].output == again[0].output == list(filter(None, reply.splitlines()))
        return
    for run in recorded, played, again:
        assert (run[0].output, len(run[0].steps)) == (list(filter(None, reply.splitlines())), 1)


@pytest.mark.parametrize("name", ["httpx", "async httpx"])
def test_a_request_that_respx_answers_is_a_step(server, path, name, place, body):
    client, calls = LIBRARIES[name], []
    content_type, chunks = chat(body, Answer("Mocked."))

    def respond(request):
        calls.append(request)
        return respx.MockResponse(200, content=b"".join(chunks), content_type=content_type)

    @contextmanager
    def mocked():
        with respx.mock(assert_all_called=False) as router:
            router.post(server.url + PATH).mock(side_effect=respond)
            yield

    first, again = with_tool(mocked, place, reading(client, server, body), client.is_async, path)
    assert (len(calls), server.requests, again[0].output) == (1, [], first[0].output)
    assert [step.output["content"] for step in again[0].steps] == ["Mocked."]


@pytest.mark.parametrize("name", ["httpx", "requests"])
def test_a_request_on_a_pool_is_a_step_and_a_span_under_its_parent(server, path, name, place, body):
    spans, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(spans))
    before = vars(threading.Thread)["start"], vars(ThreadPoolExecutor)["submit"]

    @contextmanager
    def traced():
        with ExitStack() as stack:
            for kind in HTTPXClientInstrumentor, RequestsInstrumentor, ThreadingInstrumentor:
                kind().instrument(tracer_provider=provider)
                stack.callback(kind().uninstrument)
            yield

    async def ask():
        read = reading(LIBRARIES[name], server, body)
        with (
            provider.get_tracer("test").start_as_current_span("task"),
            ThreadPoolExecutor() as pool,
        ):
            return pool.submit(lambda: result_of(read())).result()

    first, again = with_tool(traced, place, ask, False, path)
    assert (len(server.requests), len(again[0].steps), again[0].output) == (1, 1, first[0].output)
    request, task, *_ = spans.get_finished_spans()
    assert request.parent.span_id == task.context.span_id
    assert "traceparent" in server.headers[0]
    assert (vars(threading.Thread)["start"], vars(ThreadPoolExecutor)["submit"]) == before
