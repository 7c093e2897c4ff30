"""What a step can be given, and what it gives back."""

import dataclasses
import json
import logging
import re
import sys
import threading
from functools import partial
from typing import Literal

import openai
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import evalckpt
from evalckpt import step
from evalckpt.calls.step import hash_arguments
from evalckpt.records.decoding import unpack
from evalckpt.records.encoding import digest, pack

SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.sampled_from([2**63 - 1, 2**63, 1 - 2**63, -(2**63), "\ud800", b"x"]),
    st.floats(),
    st.text(),
)
KEYS = st.sampled_from(["a", "b", "$", "#", "\ud800", "api_key", 1, None])
VALUES = st.recursive(SCALARS, lambda v: st.lists(v) | st.dictionaries(KEYS, v) | st.tuples(v))


@given(st.lists(VALUES, max_size=3), st.dictionaries(st.sampled_from("ab$#"), VALUES, max_size=2))
def test_storable_arguments_keep_the_hash_that_stored_steps_have(args, kwargs):
    assert hash_arguments("ask", tuple(args), kwargs) == digest([*args, kwargs])


def test_arguments_that_contain_themselves_are_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(evalckpt.Unstorable, match="contains itself"):
        hash_arguments("ask", (loop,), {})


PROGRAM = """
    import asyncio, dataclasses, enum, functools, json, logging, re, threading, typing, uuid
    import pydantic, urllib.request

    KEY, STARTED = str(uuid.uuid4()), time.time()

    class Unit(pydantic.BaseModel):
        name: str

    class Answer(pydantic.BaseModel):
        value: int
        unit: Unit

    @dataclasses.dataclass
    class Point:
        x: int = 0

    class Mood(enum.Enum):
        GOOD = 1

    class Client:
        def __init__(self, model):
            self.model, self.api_key, self.calls = model, KEY, 0
            self.made, self.lock = STARTED, threading.Lock()

        def ask(self):
            self.calls += 1
            return self.model + "!"

    def helper():
        return "found"

    def search(query: str):
        "Searches the web."
        return helper()  # quickly

    CLIENT, GATE = Client("small"), threading.BoundedSemaphore(2)
    SDK = urllib.request.Request("http://127.0.0.1:1/a", headers={"Authorization": KEY})

    def call(name, *args, **kwargs):
        note(name)
        return args[0].ask() if name.startswith("client") else name

    def task(example):
        def ask(name, *args, **kwargs):
            return evalckpt.step(name, call, name, *args, **kwargs)

        ask("client", CLIENT)
        ask("client-again", CLIENT)
        ask("client-new", Client("other"))
        ask("sdk", SDK, SDK.get_method)
        ask("model", response_format=Answer)
        ask("tools", tools=[{"function": search}, Point, Mood, list[Point], {len, max, min}])
        ask("rest", json, logging.getLogger("app"), threading.Lock(), GATE, re.compile("a"))
        ask("more", functools.partial(max, 1), asyncio.Lock(), object(), typing.Literal["a"])
        if sys.argv[1] == "die":
            os._exit(3)
        return "first"

    assert evalckpt.evaluate("run", [0], task, key=int, on_change="update")[0].error is None
"""
STEPS = ["client", "client-again", "client-new", "sdk", "model", "tools", "rest", "more"]


def test_steps_with_opaque_arguments_are_replayed_in_a_new_process(script):
    script.write(PROGRAM)
    script.run("die", status=3)
    script.run("finish")
    assert script.calls == STEPS


@pytest.mark.parametrize(
    ("old", "new", "paid"),
    [
        ("# quickly", "# slowly", []),
        ("value: int", "value: float", ["model"]),
        ("name: str\n", "name: str = 'm'\n", ["model"]),
        ('"found"', '"lost"', ["tools"]),
        ("the web", "the library", ["tools"]),
        ("x: int = 0", "x: int = 1", ["tools"]),
        ('"small"', '"large"', ["client", "client-again"]),
        ('+ "!"', '+ "?"', ["client", "client-again", "client-new"]),
        (":1/a", ":1/b", ["sdk"]),
    ],
)
def test_an_edit_to_an_opaque_argument_pays_for_its_steps_and_no_others(script, old, new, paid):
    script.write(PROGRAM)
    script.run("finish")
    script.write(PROGRAM.replace(old, new).replace('"first"', '"second"'))
    script.run("finish")
    assert script.calls == STEPS + paid


class Client:
    def __init__(self, model):
        self._model = model

    def ask(self):
        return self._model


class Text(str):
    pass


def tool_for(name):
    return lambda: name


def choice_of(name):
    return pydantic.create_model("Answer", value=(Literal[name], ...))


MAKERS = [
    Client,
    Text,
    tool_for,
    choice_of,
    logging.getLogger,
    re.compile,
    lambda name: Client(name).ask,
    lambda name: partial(print, name),
    lambda name: {"a": lambda: 1, "b": lambda: 2}[name],
    lambda name: openai.OpenAI(base_url=f"http://127.0.0.1:1/{name}", api_key="k").chat.completions,
    lambda name: evalckpt.Chat(name, "{question}"),
]


@pytest.mark.parametrize("make", MAKERS)
def test_two_objects_of_one_class_get_their_own_values_in_any_order(path, make):
    calls = []

    def run(names):
        def task(_):
            got = {
                name: step("ask", lambda _, name=name: calls.append(name) or name, [make(name)])
                for name in names
            }
            if names == "ab":
                raise KeyboardInterrupt
            return got

        return evalckpt.evaluate(path, [0], task, key=int, version=1)

    with pytest.raises(KeyboardInterrupt):
        run("ab")
    assert run("ba")[0].output == {"a": "a", "b": "b"}
    assert calls == ["a", "b"]


def test_a_real_client_has_one_hash_in_any_process_and_after_it_was_used(script, endpoint):
    client = openai.OpenAI(base_url=endpoint.url, api_key="one")
    client.chat.completions.create(model="m", messages=[{"role": "user", "content": "1"}])
    script.write("""
        import openai
        from evalckpt.calls.step import hash_arguments
        client = openai.OpenAI(base_url=sys.argv[1], api_key="two")
        print(hash_arguments("ask", (client, client.chat.completions), {}))
    """)
    expected = hash_arguments("ask", (client, client.chat.completions), {})
    assert script.run(endpoint.url).stdout.strip() == expected


def test_a_credential_inside_an_opaque_argument_is_no_part_of_the_hash():
    def hashed(key):
        client = Client("small")
        client.api_key, client.auth = key, ("me", key)
        client.headers, client.url = {"Authorization": key}, f"http://me:{key}@127.0.0.1/"
        return hash_arguments("ask", (client, pydantic.SecretStr(key), threading.Lock()), {})

    assert hashed("one") == hashed("two")


def test_an_argument_whose_data_cannot_be_seen_is_refused():
    pandas = pytest.importorskip("pandas")
    for value in (pandas.DataFrame({"a": [1]}), (n for n in "ab"), sys.stdout):
        with pytest.raises(evalckpt.Unstorable, match=r"Step 'ask': its arguments\[0\]"):
            hash_arguments("ask", (value,), {})


REPLIES = """
import typing, pydantic

T = typing.TypeVar("T")

class Choice(pydantic.BaseModel, typing.Generic[T], extra="allow"):
    text: T
    audio: str | None = None

class Reply(pydantic.BaseModel, extra="allow"):
    choices: list

def ask():
    note("ask")
    reply = Reply(choices=[Choice[str](text="yes", index=0)])
    del reply.choices[0].audio
    reply._request_id = "r1"
    return reply

def check(reply):
    choice = reply.choices[0]
    assert isinstance(choice, Choice) and not hasattr(choice, "audio")
    assert (choice.text, choice.index, reply._request_id) == ("yes", 0, "r1")
    return True
"""


def test_a_reply_that_lacks_a_field_comes_back_at_first_at_a_replay_and_in_a_scorer(script):
    script.write(
        REPLIES
        + """
def task(_):
    check(reply := evalckpt.step("ask", ask))
    if sys.argv[1] == "die":
        os._exit(3)
    return reply

run = evalckpt.evaluate("run", [0], task, key=int, scorers={"ok": lambda _, reply: check(reply)})
assert check(run[0].output) and run[0].scores == {"ok": True}
"""
    )
    script.run("die", status=3)
    assert "plain data" not in script.run("finish").stderr
    assert script.calls == ["ask"]


def test_a_replay_whose_class_is_not_loaded_says_so_and_names_the_member(script):
    script.write(REPLIES, "replies.py")
    script.write("""
        def ask():
            import replies
            return {"reply": replies.ask()}

        def task(_):
            evalckpt.step("ask", ask)
            os._exit(3)

        evalckpt.evaluate("run", [0], task, key=int, version=1)
    """)
    assert "plain data" not in script.run(status=3).stderr
    message = "step 'ask'['reply'] comes back as plain data: its class replies:Reply is not loaded"
    assert message in script.run(status=3).stderr


class Grown(pydantic.BaseModel):
    old: int
    new: int = 0


def test_an_object_whose_class_has_gained_a_field_is_still_read_as_plain_data():
    stored = json.loads(pack(Grown(old=1), "output").json)
    assert len(stored["state"]) == 2
    del stored["v"]["new"]
    assert unpack(json.dumps(stored).encode()) == {"old": 1}


@dataclasses.dataclass
class Word:
    text: str

    def __post_init__(self):
        self.length = len(self.text)


def test_a_step_names_an_attribute_that_it_cannot_give_back(path):
    with pytest.warns(UserWarning, match=r"step 'ask'\[0\]\['length'\] is left out"):
        evalckpt.evaluate(path, [0], lambda _: step("ask", lambda: [Word("a")]), key=int)
