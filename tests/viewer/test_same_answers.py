"""The served source and an exported report's own source give the same answers."""

import json
from contextlib import suppress
from html import unescape
from itertools import product

import pytest

import evalckpt
from evalckpt.analysis.report import bundle
from tests.rigs.browser import opened
from tests.viewer.test_queries import queries_of, settled

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("chromium")]

KEYS = [7, "7", -3, "", "b10", "b9", "B2", "a_b", "a-b", "a b", "é", "f", "x/02", "x/1", "日本"]
TEXTS = [
    "It\u2019s \u201cfine\u201d \u2013 really",
    'it\'s "fine" - Really',
    "ΟΔΟΣ straße Éclair",
    "<think>pondering</think> **bold** 2**3",
    "a\\b\ttab\r\nline \x1b[0m",
    {"nested": ["deep", 1.5, None, True]},
    [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "there"}],
    None,
]
QUERIES = [
    *("it's", "IT\u2019S \u201cfine", "really -", "οδος", "STRAßE", "strasse", "éclair", "eclair"),
    *(
        "pondering bold",
        "2**3",
        "a\\b",
        "x1b",
        "deep 1.5",
        "nested",
        "null",
        "there hello",
        "needle",
    ),
    *(
        "ZeroDivisionError",
        "because",
        "STEPPED",
        "doubtful",
        "b10",
        "日",
        "topic",
        "maths",
        " ",
        "(",
    ),
]


def task(example):
    number = example["number"]
    evalckpt.step("look", str.upper, f"stepped{number % 5}")
    if number == 56:
        raise KeyboardInterrupt
    if number % 17 == 3:
        raise evalckpt.GiveUp("too hard")
    if number == 54:
        return "long " * 20_000 + "needle"  # This is stored as a blob.
    evalckpt.current().add_usage(usd=number % 4 / 8)
    return TEXTS[number % len(TEXTS)] if number % 13 != 5 else 1 / 0


def make(path, repeats):
    keys = [*KEYS, *range(100, 145)]
    rows = [
        {"id": key, "number": n, "topic": ["maths", "law", ""][n % 3], "about": {"level": n % 12}}
        for n, key in enumerate(keys)
    ]
    scorers = {
        "right": lambda row, _: (row["number"] + evalckpt.current().repeat * row["number"]) % 3 > 0,
        "mark": lambda row, _: evalckpt.Score(row["number"] % 7 / 2, "because"),
        "toxic": evalckpt.Scorer(
            lambda row, _: 3 // (row["number"] % 11) > 0, lower_is_better=True
        ),
    }
    keywords = {"repeats": repeats, "max_errors": 999, "version": 1}
    with suppress(KeyboardInterrupt):
        evalckpt.evaluate(path, rows, task, key="id", scorers=scorers, **keywords)
    evalckpt.label(path, "right", {"7": False, "b10": True}, notes={"b10": "doubtful"})


def states_of(description):
    filters, orders = ([one["name"] for one in description[n]] for n in ("filters", "orders"))
    yield from ({"show": name} for name in [*filters, "unknown"])
    yield from ({"sort": name} for name in [*orders, "unknown"])
    yield from ({"sort": name, "page": "2"} for name in orders[:2])
    yield from ({"q": query} for query in QUERIES)
    yield from ({"page": page} for page in ("0", "-1", "3", "99", "1.5", "x", "", "Infinity"))
    for key in ("7", '"7"', "-3", "", "144", "120", "07", '"b9"', "absent"):
        yield from ({"key": key}, {"key": key, "show": "no:right", "sort": "down:mark"})
    for least, most in product(("", "1", "1.5x"), ("", "2e0")):
        yield {"show": "range:mark", "least": least, "most": most}
    for by, value in product([*description["facets"], "id"], ("", ":", ":law", ":11")):
        yield {"by": by, "is": value, "q": "stepped1" if value == ":law" else ""}


def comparable(value):
    """Without what only the viewer needs."""
    if isinstance(value, dict):
        return {n: comparable(v) for n, v in value.items() if n not in ("output_hash", "progress")}
    return list(map(comparable, value)) if isinstance(value, list) else value


@pytest.mark.parametrize("repeats", [1, 2])
def test_both_sources_give_the_same_answers(path, tmp_path, repeats):
    make(path, repeats)
    evalckpt.open_run(path).export(file := tmp_path / "report.html")
    queries = queries_of(path)
    settled(queries)
    assert unescape(queries.heading()) in unescape(file.read_text("utf-8"))
    served = queries.describe()
    assert {"in-progress", "labelled", "overruled"} < {one["name"] for one in served["filters"]}
    with opened(file) as page:
        script = bundle.script("embedded").replace("\nstart({", "\nwindow.source = ({")
        page.evaluate(f"() => {{ {script} }}")

        def ask(method, argument):
            call = f"async (given) => JSON.stringify(await source.{method}(given))"
            return json.loads(page.evaluate(call, argument))

        embedded = ask("describe", "")
        for one in (*embedded["scores"], *embedded["orders"]):
            one.pop("values", None), one.pop("direction", None)
        served["orders"] = [one for one in served["orders"] if one["name"] != "sample"]
        assert served == embedded
        for state in states_of(served):
            assert comparable(settled(queries, **state)) == ask("page", state), state
