"""Which recorded requests are replayed, and what a replayed result shows."""

import inspect
import time
from functools import partial

import pytest

import evalckpt
from evalckpt.cli.main import main
from tests.rigs.endpoint import ask, by_chat, costing, post, reply
from tests.rigs.evals import counts, outputs
from tests.rigs.processes import wait_until

pytestmark = pytest.mark.usefixtures("short_pauses")


with_either = pytest.mark.parametrize("call", [ask, by_chat])


@pytest.mark.slow
def test_a_killed_agent_goes_on_from_its_last_request(script, endpoint):
    script.write(
        f"import json, urllib.request\n{inspect.getsource(post)}{inspect.getsource(ask)}"
        "def agent(text):\n"
        "    for _ in range(4):\n"
        f"        text = ask({endpoint.url!r}, text + '.')\n"
        "    return text\n"
        "evalckpt.evaluate('run', ['a'], agent, key=str)"
    )

    def kill_at_the_third(body):
        if len(endpoint.requests) == 3:
            child.kill()
            child.wait()
        return costing(1)(body)

    endpoint.answer, endpoint.handle_error = kill_at_the_third, lambda *_: None
    child = script.start()
    wait_until(lambda: child.poll() is not None)
    script.run()
    assert endpoint.prompts() == ["a.", "A..", "A...", "A...", "A...."]
    run = evalckpt.open_run(script.folder / "run")
    assert run["a"].output == "A...." and len(run["a"].steps) == run.usage["usd"] == 4


@with_either
def test_an_update_pays_only_for_the_requests_that_differ(path, endpoint, call):
    def start(last):
        def task(word, url=endpoint.url):
            return [call(url, word), call(url, word), call(url, last)]

        return evalckpt.evaluate(path, ["a"], task, key=str, on_change="update")

    endpoint.replies = [reply("first"), reply("second")]
    start("old")
    assert start("new")["a"].output == ["first", "second", "NEW"]
    assert endpoint.prompts() == ["a", "a", "old", "new"]


@with_either
def test_a_replayed_result_has_the_seconds_of_its_first_call(path, endpoint, call):
    endpoint.answer = lambda body: time.sleep(0.3) or reply("ok")
    runs = [
        evalckpt.evaluate(path, ["a"], task, key=str, on_change="update")
        for task in (partial(call, endpoint.url), lambda word, url=endpoint.url: [call(url, word)])
    ]
    assert runs[1]["a"].seconds >= 0.3 and len(endpoint.requests) == 1
    assert runs[1].seconds < runs[0].seconds + runs[1]["a"].seconds - 0.29


def test_a_reply_that_made_the_task_raise_is_asked_for_again(path, endpoint):
    endpoint.replies = [reply("no number"), reply("7")]
    run = evalckpt.evaluate(path, ["a"], lambda w, url=endpoint.url: int(ask(url, w)), retries=1)
    assert list(outputs(run).values()) == [7]


@with_either
def test_replies_that_name_another_model_give_a_note_and_a_line(path, endpoint, call, capsys):
    endpoint.replies = [reply("ok", model=f"step-{n}") for n in (100, 900, 900)]
    task, line = partial(call, endpoint.url), "name different models: step-100, step-900."
    assert "different models" not in repr(evalckpt.evaluate(path / "run", ["a"], task))
    run = evalckpt.evaluate(path / "run", list("abc"), task, progress=True)
    assert line in capsys.readouterr().err and line in repr(run)
    main(["merge", str(path / "merged"), str(path / "run")])
    assert line in repr(evalckpt.open_run(path / "merged"))


class Conversations:
    """An `answer` for the Responses API, which knows only the ids in `known`."""

    def __init__(self):
        self.known, self.count = set(), 0

    def __call__(self, body):
        if body.get("previous_response_id") not in {None, *self.known}:
            return 400, {"error": {"code": "previous_response_not_found"}}, {}
        self.count += 1
        self.known.add(name := f"resp_{self.count}")
        content = [{"type": "output_text", "text": name}]
        output = [{"type": "message", "role": "assistant", "content": content}]
        usage = {"input_tokens": 1, "output_tokens": 1}
        return 200, {"id": name, "status": "completed", "output": output, "usage": usage}, {}


@pytest.mark.parametrize("way", ["resume", "update", "update with steps"])
def test_a_conversation_that_the_provider_has_forgotten_starts_again(path, endpoint, way):
    openai = pytest.importorskip("openai")
    endpoint.answer = server = Conversations()

    def say(text, previous):
        return client.responses.create(model="m", input=text, previous_response_id=previous).id

    def start(last, **keywords):
        def task(word):
            previous, turn = None, partial(evalckpt.step, "say", say) if "steps" in way else say
            for text in (word, "more", last):
                previous = turn(text, previous)
            return previous

        return evalckpt.evaluate(
            path, ["a"], task, key=str, on_change="update", retries=0, **keywords
        )

    with openai.OpenAI(base_url=endpoint.url, max_retries=0) as client:
        with pytest.raises(evalckpt.RunStopped):
            start("end", budget={"prompt_tokens": 2})
        server.known.clear()
        run = start("end" if way == "resume" else "other")
    assert counts(run) == (1, 1, 0, 0) and run["a"].output == "resp_5" and not run.retried_outputs
    assert len(run["a"].steps) == (6 if "steps" in way else 3) and run.usage["prompt_tokens"] == 5


def test_an_id_that_the_provider_never_knew_is_the_tasks_own_error(path, endpoint):
    openai = pytest.importorskip("openai")
    endpoint.answer = Conversations()

    def task(word):
        client.responses.create(model="m", input=word)
        return client.responses.create(model="m", input=word, previous_response_id="made up").id

    with openai.OpenAI(base_url=endpoint.url, max_retries=0) as client:
        run = evalckpt.evaluate(path, ["a"], task, version=1, retries=1)
    assert counts(run) == (1, 0, 1, 0) and len(endpoint.requests) == 5
