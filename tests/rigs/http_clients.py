"""Each HTTP library, used in the ways in which programs use it.

`post` returns all that a program might read from a whole response. `lines` passes each line of a
stream to a function until that returns true, and then closes the response. Both are coroutines for
every library, so that one test serves all.
"""

import asyncio
import importlib
import inspect
import io
import json
import shutil
from contextlib import closing

import evalckpt

KEY = "made-up-key-of-the-client"
HEADERS = {"content-type": "application/json", "authorization": f"Bearer {KEY}"}


def run_twice(ask, is_async=False, *, path, **options):
    """Run `ask` as a task, and again after an edit that changes no request. Return both runs."""
    first = run_once(ask, is_async, path=path, **options)
    copy = shutil.copytree(path, path.with_name("copy"))
    again = run_once(lambda: ask(), is_async, path=copy, **options)
    assert again[0].started != first[0].started, "the task was not called again"
    return first, again


def run_once(ask, is_async=False, *, path, **options):
    """Run one example, with the key 0. `ask` may be a coroutine function even for a plain task."""

    async def async_task(example):
        return await ask()

    def task(example):
        return result_of(ask())

    chosen = async_task if is_async else task
    return evalckpt.evaluate(path, [{"id": 0}], chosen, key="id", on_change="update", **options)


def result_of(value):
    """Finish a coroutine that never waits, with no event loop."""
    if not inspect.iscoroutine(value):
        return value
    try:
        value.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("it has waited")


class Library:
    is_async = False

    def __init__(self, module):
        self.module = module

    @property
    def library(self):
        return importlib.import_module(self.module)

    def outside_a_run(self, ask):
        return asyncio.run(ask()) if self.is_async else result_of(ask())


def _until(lines, take):
    any(take(line.strip()) for line in lines if line.strip())


async def _auntil(lines, take):
    async for line in lines:
        if line.strip() and take(line.strip()):
            break


class Httpx(Library):
    def _read(self, response):
        return {
            "body": response.content,
            "status": response.status_code,
            "type": response.headers["Content-Type"],
            "text": response.text,
            "head": [response.reason_phrase, response.http_version, response.encoding],
            "state": [response.is_closed, response.is_success, response.elapsed.days],
            "request": [str(response.url), response.request.method, response.history],
            "pieces": list(response.iter_bytes(7)),
        }

    def _options(self):
        return {"headers": HEADERS, "verify": False, "default_encoding": "latin-1"}

    async def post(self, url, data):
        with self.library.Client(**self._options()) as client:
            return self._read(client.post(url, content=data))

    async def lines(self, url, data, take):
        with self.library.Client(headers=HEADERS, verify=False) as client:
            with client.stream("POST", url, content=data) as response:
                _until((line.encode() for line in response.iter_lines()), take)
            assert response.elapsed.days == 0


class AsyncHttpx(Httpx):
    is_async = True

    async def post(self, url, data):
        async with self.library.AsyncClient(**self._options()) as client:
            return self._read(await client.post(url, content=data))

    async def lines(self, url, data, take):
        async with self.library.AsyncClient(headers=HEADERS, verify=False) as client:
            async with client.stream("POST", url, content=data) as response:
                await _auntil(response.aiter_lines(), lambda line: take(line.encode()))
            assert response.elapsed.days == 0


class Requests(Library):
    async def post(self, url, data):
        with self.library.post(url, data, headers=HEADERS) as response:
            response.raw.release_conn()
            return {
                "body": response.content,
                "status": response.status_code,
                "type": response.headers["Content-Type"],
                "text": response.text,
                "head": [response.reason, response.encoding, response.ok, response.elapsed.days],
                "raw": [response.raw.status, response.raw.version],
                "request": [response.url, response.request.method, response.history],
                "pieces": list(response.iter_content(7)),
            }

    async def lines(self, url, data, take):
        with self.library.post(url, data, headers=HEADERS, stream=True) as response:
            _until(response.iter_lines(), take)


class Aiohttp(Library):
    is_async = True

    async def post(self, url, data):
        async with self.library.ClientSession(headers=HEADERS) as session:
            async with session.post(url, data=data) as response:
                body = await response.read()
            return {
                "body": body,
                "status": response.status,
                "type": response.content_type,
                "text": await response.text(errors="replace"),
                "head": [response.reason, list(response.version), response.ok, response.charset],
                "state": [response.closed, response.content.at_eof(), repr(response)[:40]],
                "request": [str(response.url), response.method, list(response.history)],
                "sent": [str(response.request_info.url), response.request_info.method],
            }

    async def lines(self, url, data, take):
        session = self.library.ClientSession(headers=HEADERS)
        async with session, session.post(url, json=json.loads(data)) as response:
            await _auntil(response.content, take)


class Urllib(Library):
    def _open(self, url, data):
        try:
            return self.library.urlopen(self.library.Request(url, data, HEADERS))
        except self.library.HTTPError as error:
            return error

    async def post(self, url, data):
        with self._open(url, data) as response:
            return {
                "length": response.length,
                "body": response.read(7) + response.read1(3) + response.read(),
                "status": response.status,
                "type": response.headers.get_content_type(),
                "class": type(response).__name__,
                "head": [response.reason, response.msg, response.version, response.getcode()],
                "state": [response.isclosed(), response.read()],
                "request": [response.url, response.getheader("Content-Type")],
            }

    async def lines(self, url, data, take):
        with self._open(url, data) as response:
            _until(response, take)


class Botocore(Library):
    def _send(self, session, url, data, is_streamed):
        request = importlib.import_module("botocore.awsrequest").AWSRequest(
            "POST", url, HEADERS, data, stream_output=is_streamed
        )
        return session.send(request.prepare())

    def _read(self, response, body, text):
        head = {"status": response.status_code, "type": response.headers["Content-Type"]}
        return head | {"body": body, "text": text, "request": response.url}

    async def post(self, url, data):
        with closing(self.library.URLLib3Session()) as session:
            response = self._send(session, url, data, False)
            return self._read(response, response.content, response.text)

    async def lines(self, url, data, take):
        with closing(self.library.URLLib3Session()) as session:
            with closing(self._send(session, url, data, True).raw) as raw:
                _until((line for chunk in raw.stream() for line in io.BytesIO(chunk)), take)


class Aiobotocore(Botocore):
    is_async = True

    async def post(self, url, data):
        async with self.library.AIOHTTPSession() as session:
            response = await self._send(session, url, data, False)
            return self._read(response, await response.content, await response.text)

    async def lines(self, url, data, take):
        async with self.library.AIOHTTPSession() as session:
            async with (await self._send(session, url, data, True)).raw as raw:
                await _auntil(raw.content, take)


class Dspy(Library):
    def _request(self, url, data):
        return self.library.TransportRequest("POST", url, list(HEADERS.items()), data)

    def _read(self, response, body):
        head = {"status": response.status, "type": response.header("Content-Type")}
        return head | {"body": body, "head": [response.reason, response.http_version]}

    async def post(self, url, data):
        with self.library.StdlibTransport() as transport:
            with transport.stream(self._request(url, data)) as response:
                return self._read(response, response.read())

    async def lines(self, url, data, take):
        with self.library.StdlibTransport() as transport:
            with transport.stream(self._request(url, data)) as response:
                _until(response.iter_lines(), take)


class AsyncDspy(Dspy):
    is_async = True

    async def post(self, url, data):
        async with self.library.StdlibAsyncTransport() as transport:
            async with transport.stream(self._request(url, data)) as response:
                return self._read(response, await response.read())

    async def lines(self, url, data, take):
        async with self.library.StdlibAsyncTransport() as transport:
            async with transport.stream(self._request(url, data)) as response:
                await _auntil(response.aiter_lines(), take)


LIBRARIES = {
    "httpx": Httpx("httpx"),
    "async httpx": AsyncHttpx("httpx"),
    "httpx2": Httpx("httpx2"),
    "async httpx2": AsyncHttpx("httpx2"),
    "requests": Requests("requests"),
    "aiohttp": Aiohttp("aiohttp"),
    "urllib": Urllib("urllib.request"),
    "botocore": Botocore("botocore.httpsession"),
    "aiobotocore": Aiobotocore("aiobotocore.httpsession"),
    "dspy": Dspy("dspy._vendor.lm15.transports"),
    "async dspy": AsyncDspy("dspy._vendor.lm15.transports"),
}
