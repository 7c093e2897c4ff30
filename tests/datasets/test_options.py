import io
import json

import numpy
import pandas
import pytest

from evalckpt import Match, read_dataset
from evalckpt.datasets.cells import is_gap, items_in, parse_cell
from evalckpt.datasets.fields import field_of
from evalckpt.datasets.options import options_in


def as_pandas_writes(value):
    text = pandas.DataFrame({"cell": [value]}).to_csv(index=False)
    return pandas.read_csv(io.StringIO(text), dtype=str)["cell"][0]


@pytest.mark.parametrize("write", [lambda value: value, json.dumps, as_pandas_writes])
@pytest.mark.parametrize(
    ("value", "labels"),
    [
        (["oak", None, "fig"], [None] * 3),
        ([{"label": n, "text": t} for n, t in enumerate(["oak", None, "fig"], 1)], "123"),
        ({"text": ["oak", None, "fig"], "label": ["1", "2", "3"]}, "123"),
        ({"text": ["oak", None, "fig"]}, [None] * 3),
        ({"a": "oak", "b": None, "c": "fig"}, "abc"),
        ({1: "oak", 2: None, 3: "fig"}, "123"),
    ],
)
def test_options_are_read_in_every_shape_and_nulls_are_not_shown(write, value, labels):
    wanted = list(zip(labels, ["oak", None, "fig"], strict=True))
    assert options_in(write(value)) == wanted


def test_arrays_and_nan_are_read_as_pandas_gives_them():
    value = {"text": numpy.array(["oak", numpy.nan], object), "label": numpy.array(["A", "B"])}
    for options in options_in(value), options_in(as_pandas_writes(value)):
        assert options[0] == ("A", "oak") and is_gap(options[1].text)


@pytest.mark.parametrize("value", ["oak", "[0, 1)", 3, None, {}, {"text": "oak"}])
def test_other_values_are_not_options(value):
    assert options_in(value) is None


@pytest.mark.parametrize(
    "items",
    [["Lyon", "Lyons"], ["one"], ["it's", 'a "b"', "' '", "\\frac12", "é\n"], ["long " * 20] * 3],
)
def test_a_list_in_a_cell_is_read_as_each_tool_writes_it(items):
    array = numpy.array(items)
    for cell in (as_pandas_writes(items), json.dumps(items), str(array), repr(array)):
        assert items_in(cell) == items
    assert items_in(str(list(array))) == items_in(items) == items


def test_either_item_of_a_cell_matches_and_the_row_keeps_the_text(tmp_path):
    pandas.DataFrame([{"answer": ["Lyon", "Lyons"]}]).to_csv(tmp_path / "a.csv", index=False)
    (row,) = read_dataset(tmp_path / "a.csv")
    assert row == {"answer": "['Lyon', 'Lyons']"}
    verdicts = [Match("exact", "answer")(row, city) for city in ("Lyon", "Lyons", "Nice")]
    assert verdicts == [True, True, False]


def test_a_path_leads_into_a_cell():
    row = {"answers": as_pandas_writes({"text": numpy.array(["Lyon", "Lyons"], object)})}
    assert field_of(row, "answers.text") == ["Lyon", "Lyons"]
    assert field_of(row, "answers.text[1]") == "Lyons"
    assert field_of(row, "answers") == row["answers"]


def test_a_list_of_numbers_is_a_list_only_when_asked():
    for cell in ("[1, -2.5]", "[ 1.  -2.5]"):
        assert items_in(cell) is None
        assert items_in(cell, numbers=True) == [1, -2.5]


@pytest.mark.parametrize(
    "text",
    [
        *("[0, 1)", "(0, 1]", "[ ] ]", "] >", "[ < > ]", "[a, b]", "[1 + 2]", "[1/2, 1]", "{1, 2}"),
        *("['a'] or ['b']", "['\\pi']", "[print('a')]", "['a' ... 'z']", "[" * 9999, "['a\0']"),
    ],
    ids=lambda text: repr(text[:20]),
)
def test_a_formula_or_a_string_of_brackets_stays_text(text):
    assert parse_cell(text) == text
    assert items_in(text, numbers=True) is None


@pytest.mark.parametrize("text", ["[]", "[ [ ] ]", "[[1, 2], [3, 4]]", '{"a": "b"}'])
def test_only_a_flat_list_has_items(text):
    assert items_in(text, numbers=True) is None
