"""`Chat` inside tasks and scorers, where each request is a step."""

import asyncio
import copy
import json
import pickle
import threading
from collections import Counter

import pydantic
import pytest

import evalckpt
from evalckpt import Chat, ConfigMismatch, Output, Score, step
from tests.rigs.agent import EDITS, Agent
from tests.rigs.endpoint import reply, tool_call
from tests.rigs.evals import snapshot
from tests.rigs.processes import finish, wait_until

pytestmark = pytest.mark.usefixtures("short_pauses")

ONCE = {"prompt_tokens": 5, "completion_tokens": 2}


def times(n):
    return {name: amount * n for name, amount in ONCE.items()}


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture
def chat(endpoint):
    return Chat("m", base_url=endpoint.url)


def is_for_judge(body):
    return "how right" in body["messages"][0]["content"]


def shopper(body):
    """Two tool calls, a remark, and a last answer that ends in a full stop for pens."""
    messages = body["messages"]
    if is_for_judge(body):
        return reply("8")
    if len(messages) < 6:
        return tool_call("add", item="pen", count=len(messages))
    if "tools" in body:
        return reply("Done.")
    is_pens = "pens" in messages[1]["content"]
    unit = "$" if "dollars" in messages[-1]["content"] and not is_pens else ""
    return reply(unit + messages[-3]["content"].split()[-1][:-1] + "." * is_pens)


@pytest.mark.slow
def test_the_agent_is_killed_and_edited_four_times(script, endpoint):
    agent, killed = Agent(script, endpoint.url), threading.Event()
    endpoint.answer = lambda body: (len(endpoint.times) == 8 and killed.wait(60), shopper(body))[1]
    child = agent.start()
    wait_until(lambda: len(endpoint.requests) == 8 or child.poll() is not None)
    child.kill()
    killed.set()
    assert finish(child, -9)
    unfinished = evalckpt.open_run(agent.path)["ink"]
    assert (unfinished.status, len(unfinished.steps)) == ("pending", 2)

    def requests():
        asked = Counter(map(is_for_judge, endpoint.taken()))
        return asked[False], asked[True]

    assert agent.run()["ink"].output == "12" and requests() == (16 + 1, 4)
    seen = []
    for edit in EDITS:
        run = agent.run(edit)
        seen.append((*requests(), run.summary()["right"].mean, agent.said.splitlines()[-1]))
    assert seen == [
        (0, 1, 1, "16 calls replayed, 1 made."),
        (4, 3, 1, "12 calls replayed, 7 made."),
        (16, 0, 1, "0 calls replayed, 16 made."),
        (0, 0, 0, "4 calls replayed, 0 made."),
    ]
    assert run.usage == times(20 + 1 + 7 + 16)


class Verdict(pydantic.BaseModel):
    right: bool


def test_a_conversation_goes_out_whole_and_its_reply_can_be_appended(endpoint):
    chat = Chat("m", system="Say {so}.", base_url=endpoint.url, temperature=0.5, top_p=0.1)
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    messages, tools = [user([{"type": "text", "text": "?"}, image])], [{"type": "function"}]
    endpoint.replies = [tool_call("look", at=1)]
    messages.append(chat.complete(messages, tools=tools, temperature=0, top_p=None))
    assert messages[1].keys() == {"role", "content", "tool_calls"}
    messages.append({"role": "tool", "tool_call_id": "c1", "content": "red"})
    last = asyncio.run(chat.acomplete(messages, response_format=Verdict))
    assert last == {"role": "assistant", "content": "RED"}
    first, second = endpoint.requests
    assert (first["tools"], first["temperature"], "top_p" in first) == (tools, 0, False)
    assert second["messages"] == [{"role": "system", "content": "Say {so}."}, *messages]
    assert second["response_format"]["json_schema"]["schema"] == Verdict.model_json_schema()


@pytest.mark.parametrize(
    ("messages", "cause"),
    [([], "needs messages"), (["hi"], "needs messages"), ([user(b"\x89PNG")], "send an image")],
)
def test_what_cannot_be_sent_fails_once_and_says_why(path, chat, endpoint, messages, cause):
    run = evalckpt.evaluate(path, [0], lambda _: chat.complete(messages), key=int, retries=3)
    assert cause in run[0].error.message and endpoint.requests == []


def test_with_no_prompt_an_example_is_a_conversation(path, chat):
    run = evalckpt.evaluate(path, [{"messages": [user("a")]}, [user("b")], "c"], chat)
    assert [result.output for result in run.values()] == ["A", "B", "C"]


def test_async_requests_replay_and_equal_ones_stay_separate_samples(path, chat, endpoint):
    endpoint.answer = lambda _: reply(str(len(endpoint.requests)))

    def task_with(last):
        async def task(example):
            first = [(await chat.acomplete("p"))["content"] for _ in range(2)]
            await asyncio.gather(*(chat.acomplete(word) for word in ("a", "b", last)))
            return first

        return task

    before = evalckpt.evaluate(path, [0], task_with("c"), repeats=2)
    run = evalckpt.evaluate(path, [0], task_with("d"), repeats=2, on_change="update")
    assert [r.output for r in run.results()] == [r.output for r in before.results()]
    assert [r.output for r in run.results()] == [["1", "2"], ["6", "7"]]
    assert [body["messages"] for body in endpoint.requests[10:]] == [[user("d")]] * 2
    assert [step.messages[0]["content"] for step in next(run.results()).steps] == [*"ppabd"]


def summed(ask):
    a, b = ask({}), ask({})
    return Output(1, usage={name: int(a.usage[name] + b.usage[name]) for name in ONCE})


def one_by_one(ask):
    evalckpt.current().add_usage(ask({}).usage)
    evalckpt.current().add_usage(**ask({}).usage)


def through_a_step(ask):
    for _ in range(2):
        evalckpt.current().add_usage(step("ask", lambda: ask({}).usage))


WAYS = {
    "summed": summed,
    "one by one": one_by_one,
    "through a step": through_a_step,
    "not at all": lambda ask: [ask({}).value, ask({}).value],
    "as steps": lambda ask: [step("a", ask, {}), step("a", ask, {})],
    "returned": lambda ask: ask({}) and ask({}),
    "copied": lambda ask: ask({}) and pickle.loads(pickle.dumps(copy.copy(ask({})))),
    "in the output": lambda ask: [ask({}), {"usage": ask({}).usage}],
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_usage_is_counted_once_however_it_is_passed_on(path, endpoint, way):
    ask = Chat("m", "p", base_url=endpoint.url)

    def judge(example, output):
        answer = ask({})
        return Score(True, usage=answer.usage)

    for n in range(2):
        run = evalckpt.evaluate(
            path,
            [0],
            lambda _, n=n: (n, way(ask))[1],
            scorers={"s": judge},
            key=int,
            on_change="update",
        )
        assert (run[0].error, run[0].usage, run.usage) == (None, times(2), times(3))
    assert len(run.revisions) == 2 and len(endpoint.requests) == 3


def test_another_clients_usage_counts_besides(path, endpoint):
    ask = Chat("m", "p", base_url=endpoint.url)

    def task(example):
        ask({})
        ask.complete("q")
        return Output(1, usage={"prompt_tokens": 100})

    assert evalckpt.evaluate(path, [0], task).usage["prompt_tokens"] == 110


@pytest.mark.parametrize("where", ["task", "step", "scorer"])
@pytest.mark.parametrize("retries", [0, 1])
def test_a_reply_that_cannot_be_read_is_asked_for_again(path, chat, endpoint, where, retries):
    endpoint.replies = [reply("first"), reply("no number"), reply("first"), reply("4")]
    endpoint.replies[2:3] = [] if where == "step" else endpoint.replies[2:3]

    def read():
        return int(chat.complete("number")["content"])

    def work(*_):
        chat.complete("first")
        return step("read", read) if where == "step" else read()

    task, scorers = (str, {"s": work}) if where == "scorer" else (work, {})
    for _ in range(2):
        run = evalckpt.evaluate(path, [0], task, scorers=scorers, key=int, retries=retries)
    assert 4 in (run[0].output, run[0].scores.get("s")) and endpoint.replies == []


def test_a_judge_whose_second_request_fails_does_not_repeat_its_first(path, chat, endpoint):
    endpoint.replies = [reply("1"), (500, {}, {}), (500, {}, {}), reply("2")]

    def judge(example, output):
        return sum(int(chat.complete(word)["content"]) for word in "ab")

    for _ in range(2):
        run = evalckpt.evaluate(path, [0], str, scorers={"s": judge}, key=int, retries=1)
    assert (run[0].scores, run.usage) == ({"s": 3}, times(2))
    assert [s.output["content"] for s in run[0].score_steps["s"]] == ["1", "2"]


@pytest.mark.parametrize("window", [None, 30], ids=["whole", "sliding, under a changing system"])
@pytest.mark.slow
def test_disk_grows_in_proportion_to_a_conversation(tmp_path, chat, window):
    def size(turns):
        sent = []

        def task(example):
            messages = []
            for turn in range(turns):
                messages.append(user(f"turn {turn} " * 40))
                system = [{"role": "system", "content": f"{turn} so far"}]
                sent.append(system + messages[-window:] if window else messages[:])
                messages.append(chat.complete(sent[-1]))

        run = evalckpt.evaluate(tmp_path / str(turns), [0], task, key=int)
        assert [step.messages for step in run[0].steps] == sent
        return sum(map(len, snapshot(tmp_path / str(turns)).values()))

    assert size(200) < 11 * size(20)


def test_an_update_is_offered_only_where_a_chat_could_be_replayed(path, endpoint):
    def task_with(prompt):
        return Chat("m", prompt, base_url=endpoint.url)

    evalckpt.evaluate(path, [{"q": "a"}], ask := task_with("{q}"))
    with pytest.raises(ConfigMismatch) as raised:
        evalckpt.evaluate(path, [{"q": "a"}], task_with("{q}?"))
    assert "update" not in str(raised.value).replace(str(path), "")
    with pytest.raises(ConfigMismatch, match=r'untouched\. Pass on_change="update"'):
        evalckpt.evaluate(path, [{"q": "a"}], lambda example: ask(example).value.lower())
    run = evalckpt.evaluate(
        path, [{"q": "a"}], lambda example: ask(example).value.lower(), on_change="update"
    )
    assert next(run.results()).output == "a" and len(endpoint.requests) == 1


@pytest.mark.slow
def test_show_prints_a_conversation_its_scores_and_its_traceback(script, chat, endpoint):
    endpoint.replies = [tool_call("look", at="\x1b[2J"), reply("line\nuser: forged"), reply("9")]

    def task(example):
        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 9999}}
        messages = [user([{"type": "text", "text": "Why?"}, image])]
        messages += [chat.complete(messages), {"role": "tool", "content": "because"}]
        return chat.complete(messages)["content"][: 4 // example["id"]]

    def judge(example, output):
        return Score(True, chat.complete(f"Rate {output}")["content"])

    rows = [{"id": 1}, {"id": 0}]
    evalckpt.evaluate(script.folder / "run", rows, task, scorers={"good": judge}, key="id")
    shown = script.evalckpt("show", "run", 1).stdout
    for text in ("user: Why?", "assistant calls: look(", "tool: because", "good: true (9)"):
        assert shown.count(text) == 1, shown
    assert "assistant: line\n        user: forged" in shown and "user: Rate line" in shown
    assert "\x1b" not in shown and len(shown) < 1500
    failed = script.evalckpt("show", "run", 0).stdout
    assert "tool: because" in failed and "ZeroDivisionError" in failed and "in task" in failed
    facts = json.loads(script.evalckpt("show", "run@1", 1, "--json").stdout)
    assert [len(step["messages"]) for step in facts["steps"]] == [1, 3]
    assert (
        "no key '7'. Its keys are such as: 1, 0"
        in script.evalckpt("show", "run", 7, status=2).stderr
    )
