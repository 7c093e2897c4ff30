"""Wrapping the libraries while a run works, and putting everything back."""

import json
import sys
import threading
import types
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from evalckpt.recording.clients import CLIENTS
from evalckpt.recording.hooks import recording
from tests.rigs.http_clients import LIBRARIES, run_once, run_twice
from tests.rigs.model_server import ModelServer

CHAT = json.dumps({"model": "gpt-4o", "messages": [{"role": "user", "content": "q?"}]}).encode()


@pytest.fixture
def server():
    with ModelServer() as server:
        server.chat = server.url + "/v1/chat/completions"
        yield server


def asking(server, name="urllib"):
    async def ask():
        return (await LIBRARIES[name].post(server.chat, CHAT))["body"]

    return ask


def all_that_is_wrapped():
    owners = [threading.Thread, ThreadPoolExecutor]
    for client in CLIENTS:
        if module := sys.modules.get(client.module):
            owners.append(getattr(module, client.target.split(".")[0]))
    return [dict(vars(owner)) for owner in owners], list(sys.meta_path)


def test_everything_is_put_back_even_after_an_interrupt(server, path):
    run_once(asking(server, "httpx2"), path=path.with_name("imports"))
    before, seen = all_that_is_wrapped(), []

    def ask():
        seen.append(all_that_is_wrapped())
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_once(ask, path=path)
    assert seen[0] != before == all_that_is_wrapped()


def test_nothing_is_wrapped_or_saved_if_recording_is_off(server, path):
    original = urllib.request.AbstractHTTPHandler.do_open

    async def ask():
        await asking(server)()
        return urllib.request.AbstractHTTPHandler.do_open is original

    run = run_once(ask, path=path, record=False)
    assert (run[0].output, run[0].steps, run.usage) == (True, [], {})


def test_a_run_goes_on_recording_when_an_earlier_one_ends(server, path):
    before, first_began, second_began = all_that_is_wrapped(), threading.Event(), threading.Event()

    def first():
        first_began.set()
        return second_began.wait(60)

    def second():
        second_began.set()
        assert earlier.result()[0].output
        return asking(server)()

    with ThreadPoolExecutor(1) as pool:
        earlier = pool.submit(run_once, first, path=path.with_name("earlier"))
        first_began.wait(60)
        assert len(run_once(second, path=path)[0].steps) == 1
    assert all_that_is_wrapped()[0] == before[0]


def test_a_request_from_outside_any_task_is_left_alone(server, path):
    with ThreadPoolExecutor(1) as pool:
        is_working, is_done = threading.Event(), threading.Event()
        run = pool.submit(run_once, lambda: is_working.set() or is_done.wait(60), path=path)
        is_working.wait(60)
        LIBRARIES["urllib"].outside_a_run(asking(server))
        is_done.set()
    assert (len(server.requests), run.result()[0].steps, run.result().usage) == (1, [], {})


def test_no_library_is_imported_and_one_that_a_task_imports_is_recorded(script, server):
    script.write(f"""
        def task(example):
            assert not sys.modules.keys() & {{"httpx", "httpx2", "requests", "aiohttp", "botocore"}}
            import httpx2
            return httpx2.post({server.chat!r}, content={CHAT!r}, verify=False).text

        run = evalckpt.evaluate("run", [{{"id": 0}}], task, key="id")
        assert len(run[0].steps) == 1, run[0].error
        import httpx2
        assert not hasattr(httpx2.Client._send_single_request, "__wrapped__")
        assert httpx2.__loader__ is httpx2.__spec__.loader
        assert "evalckpt.recording" not in repr([httpx2.__loader__, sys.meta_path])
    """)
    script.run()


def test_a_run_may_begin_while_another_thread_is_importing_a_library(script):
    """The library imports a second one once the run is waiting for it."""
    script.write(
        """
        import __main__
        __main__.is_importing.set()
        while not any("ImportWatcher" in repr(finder) for finder in sys.meta_path):
            time.sleep(0.001)
        import multiprocessing.pool

        class Client:
            def _send_single_request(self, request): ...

        AsyncClient = type("AsyncClient", (Client,), {})
        """,
        "httpx.py",
    )
    script.write("""
        import faulthandler, threading
        from evalckpt.recording.hooks import recording

        faulthandler.dump_traceback_later(60, exit=True)
        assert "multiprocessing.pool" not in sys.modules
        is_importing = threading.Event()
        threading.Thread(target=__import__, args=["httpx"]).start()
        is_importing.wait()
        with recording(print), recording(print):
            send = sys.modules["httpx"].Client._send_single_request
            assert not hasattr(send.__wrapped__, "__wrapped__")
    """)
    assert script.run().stdout == ""


@pytest.mark.parametrize("stand_in", [types.ModuleType("httpx"), mock.Mock()], ids=["new", "mock"])
def test_a_library_without_the_method_is_noted_to_every_run(monkeypatch, stand_in):
    monkeypatch.setitem(sys.modules, "httpx", stand_in)
    first, second = [], []
    with recording(first.append), recording(second.append):
        pass
    assert first == second
    assert first[0].startswith("This version of httpx is not as evalckpt expects")


@pytest.mark.parametrize("method", ["describe", "head", "read"])
def test_an_adapter_that_no_longer_fits_turns_itself_off_with_a_note(
    server, path, monkeypatch, capsys, method
):
    adapter = next(client for client in CLIENTS if client.module == "urllib.request")
    monkeypatch.setattr(adapter, method, lambda *_, **__: None.gone)

    async def ask():
        return [await asking(server)() for _ in range(2)]

    result = run_once(ask, path=path)[0]
    assert (result.output, result.steps) == (server.replies, [])
    assert capsys.readouterr().err.count("This version of urllib is not as evalckpt expects") == 1


def test_a_reply_that_the_library_no_longer_lets_us_make_is_asked_for_again(
    server, path, monkeypatch, capsys
):
    adapter = next(client for client in CLIENTS if client.module == "urllib.request")
    monkeypatch.setattr(adapter, "replay", lambda *_: None.gone)
    first, again = run_twice(asking(server), path=path)
    assert [first[0].output, again[0].output] == server.replies
    assert "This version of urllib" in capsys.readouterr().err


def test_a_wrapper_that_a_task_puts_over_ours_stays_and_nothing_is_counted_twice(
    server, path, monkeypatch
):
    handler, seen = urllib.request.AbstractHTTPHandler, []
    monkeypatch.setattr(handler, "do_open", handler.do_open)

    def wrap():
        ours = handler.do_open
        handler.do_open = lambda *args: seen.append(1) or ours(*args)

    run_once(wrap, path=path.with_name("wraps"))
    first, again = run_twice(asking(server), path=path)
    assert (len(first[0].steps), len(seen), again[0].output) == (1, 1, first[0].output)
