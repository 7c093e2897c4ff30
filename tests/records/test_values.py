import collections
import dataclasses
import datetime as dt
import enum
import math
import os
import pathlib
import socket
import sys
import tracemalloc
import uuid
import zoneinfo
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

import numpy
import pandas
import pydantic
import pyglove as pg
import pytest
from PIL import Image

import evalckpt
from evalckpt.errors import Unstorable
from evalckpt.log.lines import frame
from evalckpt.records.encoding import digest, pack
from tests.rigs.evals import counts, outputs, records


class Colour(enum.Enum):
    RED = "r"


class Level(enum.IntEnum):
    HIGH = 2


class Point(NamedTuple):
    x: int
    y: tuple


@dataclasses.dataclass(frozen=True)
class Answer:
    text: str
    colour: Colour = Colour.RED


class Reply(pydantic.BaseModel):
    text: str
    when: dt.date
    parts: list[Answer] = []


class Symbolic(pg.Object):
    x: int
    y: list[str]


RECORD = frame(1, b'{"kind":"output","id":1,"identity":"i","key":"fake","hash":"h"}').decode()
VALUES = [
    *(None, True, 0, -0.0, 1e16, math.nan, math.inf, -math.inf, 2**80, -(2**63), 1 + 2j),
    *("", "\ud800", "a\u2028b\u2029\x85c\0\r\n", "x" * 20_000, "\udfff" * 20_000),
    *((), (1, [2, (3,)]), {1, "a"}, frozenset({(1, 2)}), b"\xff\0", bytearray(b"a"), range(3)),
    *({1: "a", "1": "b", None: 0, (1, 2): 3}, {"\ud800": 1}, {"b": 1, "a": {"c": math.nan}}),
    *(dt.date(2020, 1, 2), dt.time(1, 2), dt.timedelta(1, 2, 3), dt.datetime(2020, 1, 2, 3)),
    dt.datetime(2020, 1, 2, tzinfo=dt.timezone.utc),
    dt.datetime(2020, 11, 1, 1, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("America/New_York")),
    *(Decimal("1.10"), Fraction(1, 3), pathlib.Path("a/b"), uuid.UUID(int=5), Colour.RED),
    *(Level.HIGH, Point(1, (2,)), Answer("a"), collections.OrderedDict(b=1, a=2)),
    *(collections.Counter("aab"), collections.defaultdict(list, a=[1]), collections.deque([1], 3)),
    Reply(text="a", when=dt.date(2020, 1, 2), parts=[Answer("b")]),
    *(numpy.float32(0.5), numpy.float64(0.1), numpy.bool_(True), numpy.str_("a"), numpy.int8(-1)),
    *(numpy.arange(6).reshape(2, 3).T, numpy.array(["a", "bc"]), numpy.array([{"a": 1}, None])),
    *(numpy.zeros((0, 3)), numpy.array([(1, 2.0)], dtype=[("a", "i4"), ("b", "f8")])),
    *(Symbolic(x=1, y=["a"]), pg.Dict(a=pg.List([1]))),
    *({"$": "tuple", "v": [1]}, {"$": "bytes", "blob": "0" * 64}, {"#": "00000000", "n": 1}),
    *(RECORD, [list(range(30_000))]),
]


def saved_and_restored(path, value):
    with evalckpt.PerExampleCheckpointer(path) as checkpointer:
        checkpointer.save("k", value, input=value)
    return evalckpt.open_run(path)["k"]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_comes_back_with_its_type_and_content(path, value):
    result = saved_and_restored(path, value)
    for restored in (result.output, result.input):
        assert type(restored) is type(value)
        assert digest(restored) == digest(value)
        if not isinstance(value, set | frozenset):
            assert repr(restored) == repr(value)
    (log,) = path.glob("log/*")
    assert len(log.read_text(encoding="utf-8").splitlines()) == 3 + len(records(path, "blob"))


def test_different_values_hash_differently():
    values = [*VALUES, 0.0, 1, 1.0, "1", [], {}, [1], (1,), {"a": True}, {"a": 1}, {"a": 1.0}]
    assert len({digest(value) for value in values}) == len(values)


@pytest.mark.parametrize("mode", ["RGB", "P", "1", "RGBA"])
def test_an_image_comes_back_pixel_for_pixel(path, mode):
    image = Image.effect_noise((200, 90), 50).convert("RGB").convert(mode)
    restored = saved_and_restored(path, image).output
    assert restored.mode == mode
    assert restored.convert("RGBA").tobytes() == image.convert("RGBA").tobytes()


def test_an_array_is_written_in_bulk():
    array = numpy.arange(1_000_000, dtype="f8")
    packed = pack(array, "output")
    assert len(packed.json) < 200
    assert list(packed.blobs.values()) == [array.tobytes()]


def test_a_large_value_that_many_examples_share_is_stored_once_and_compressed(path):
    prompt = "Think step by step. " * 10_000
    examples = [{"prompt": prompt, "n": n} for n in range(50)]
    run = evalckpt.evaluate(path, examples, lambda example: example["n"])
    assert [result.input for result in run.values()] == examples
    (blob,) = path.glob("blobs/*")
    assert blob.stat().st_size < len(prompt) / 10


@pytest.mark.slow
def test_a_50_mb_output_is_not_loaded_by_opening_the_run(path):
    big = os.urandom(25 << 20).hex()
    evalckpt.evaluate(path, [1], lambda _: big, version=1, scorers={"n": lambda e, o: len(o)})
    tracemalloc.start()
    try:
        run = evalckpt.open_run(path)
        assert run.summary()["n"].mean == len(big)
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()
    assert list(outputs(run).values()) == [big]


def test_a_record_inside_a_value_is_never_read_as_one_even_after_damage(path):
    import json

    saved_and_restored(path, [RECORD, json.loads(RECORD)])
    (log,) = path.glob("log/*")
    data = log.read_bytes()
    start = data.index(b'"kind":"output"')
    for position in range(start, data.index(b"\n", start)):
        log.write_bytes(data[:position] + b"\n" + data[position + 1 :])
        assert not evalckpt.open_run(path)


def test_a_registered_type_comes_back_and_is_plain_data_to_other_readers(script):
    script.write("""
        class Money:
            def __init__(self, cents): self.cents = cents
        evalckpt.register_type(Money, lambda m: {"cents": m.cents}, lambda d: Money(d["cents"]))
        run = evalckpt.evaluate("run", [Money(5)], lambda m: Money(m.cents * 2), key=lambda m: 0)
        print(type(run[0].output).__name__, run[0].output.cents)
    """)
    assert script.run().stdout == script.run().stdout == "Money 10\n"
    assert evalckpt.open_run(script.folder / "run")[0].output == {"cents": 10}


def test_reading_imports_nothing_that_a_file_names(script, monkeypatch):
    script.write("import dataclasses\n@dataclasses.dataclass\nclass A:\n    x: int", "unloaded.py")
    script.write("import unloaded\nevalckpt.evaluate('run', [1], unloaded.A, key=int)")
    script.run()
    monkeypatch.syspath_prepend(script.folder)
    assert evalckpt.open_run(script.folder / "run")[1].output == {"x": 1}
    assert "unloaded" not in sys.modules


def test_odd_text_survives_the_c_locale(script):
    script.write("""
        text = "é\\ud800\\u2028\\x85\\0"
        run = evalckpt.evaluate("run", [text], lambda e: note(1) or e, key=lambda e: "é")
        assert run["é"].output == text
    """)
    environment = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    script.run(env=environment)
    script.run(env=environment)
    assert script.calls == ["1"]
    script.evalckpt("export", "run", "out.csv", env=environment)


def test_a_scorer_sees_the_same_form_fresh_or_restored(path):
    seen = []
    scorers = {"a": lambda example, output: seen.append(output)}
    evalckpt.evaluate(path, [1], lambda _: (1, {2: b"3"}), scorers=scorers)
    evalckpt.evaluate(path, [1], lambda _: (1, {2: b"3"}), scorers=scorers, rescore=True)
    assert seen == [(1, {2: b"3"})] * 2


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def test_an_output_that_cannot_be_stored_fails_its_example_and_names_the_field(path):
    cycle = []
    cycle.append(cycle)
    with socket.socket() as connection:
        values = [{"reply": {"raw": connection}}, {"loop": cycle}, nested(101), nested(100)]
        run = evalckpt.evaluate(path, range(4), lambda n: values[n], key=int, retries=3)
    assert counts(run) == (4, 1, 3, 0)
    assert "output['reply']['raw'] cannot be stored: a socket" in run[0].error.message
    assert "output['loop'][0] cannot be stored: it contains itself" in run[1].error.message
    assert "nested over 100 levels" in run[2].error.message
    assert run[3].output == nested(100)


def test_a_run_in_which_no_output_can_be_stored_stops_early(path):
    with pytest.raises(evalckpt.RunStopped, match="output cannot be stored"):
        evalckpt.evaluate(path, range(1000), lambda n: object())
    assert evalckpt.open_run(path).counts.failed == 20


def test_a_small_value_that_unfolds_to_a_huge_one_is_refused(monkeypatch):
    monkeypatch.setattr("evalckpt.records.encoding.MAX_ITEMS", 10_000)
    value = [0]
    for _ in range(60):
        value = [value, value]
    with pytest.raises(Unstorable, match="over 10,000 items"):
        pack(value, "output")
    assert b"unstored" in pack(value, "metadata", lenient=True).json


def doubled(levels):
    value = []
    for _ in range(levels):
        value = [value, value]
    return value


@pytest.mark.parametrize(
    "make",
    [
        lambda: [{"k" * 60_000: 1}] * 100_000,
        lambda: dict.fromkeys(map(str, range(100_000)), "v" * 16_000),
        lambda: ["\0" * 16_000] * 60_000,
        lambda: [2**400_000] * 100_000,
        lambda: doubled(40),
    ],
    ids=["keys", "members", "escapes", "integers", "doubled"],
)
@pytest.mark.parametrize("encode", [pack, digest])
@pytest.mark.slow
def test_a_small_value_with_a_huge_stored_form_is_refused(make, encode):
    with pytest.raises(Unstorable, match=r"over (1 GiB|10,000,000 items)"):
        encode(make(), "output")


def test_a_shared_container_is_walked_once():
    class Counted:
        walks = 0

    def walk(_):
        Counted.walks += 1

    evalckpt.register_type(Counted, walk, lambda _: Counted())
    value = [Counted()]
    for _ in range(40):
        value = [value, value]
    with pytest.raises(Unstorable, match="10,000,000 items"):
        pack(value, "output")
    assert Counted.walks < 2000


LATER_VALUES = [pandas.Timedelta("1 days 2 ns"), pydantic.HttpUrl("https://example.com/a?b=1")]


@pytest.mark.parametrize("value", LATER_VALUES, ids=repr)
def test_a_time_span_and_a_url_are_examples_and_come_back(path, value):
    evalckpt.evaluate(path, [{"v": value}], lambda example: example["v"], key=lambda _: 0)
    output = evalckpt.open_run(path)[0].output
    assert (type(output), output) == (type(value), value)
