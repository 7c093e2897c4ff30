import copy
from collections import Counter

import pytest

from evalckpt import BadInput, shuffle_options

TEXTS = ["fig", "oak", "elm", "ash"]
ROWS = [{"question": f"Fruit {n}?", "options": TEXTS, "answer": "A"} for n in range(400)]


def test_the_order_depends_only_on_the_seed_and_the_row():
    before, whole = copy.deepcopy(ROWS), shuffle_options(ROWS, "options", "answer")
    assert before == ROWS and shuffle_options(ROWS[::-7], "options", "answer") == whole[::-7]
    noted = shuffle_options([row | {"note": 1} for row in ROWS], "options", "answer")
    assert noted == [row | {"note": 1} for row in whole]
    assert shuffle_options(ROWS, "options", "answer", seed=1) != whole
    # Stored runs hold these orders, so they must never change.
    assert "".join(row["answer"] for row in whole[:12]) == "BDDDBCDCDBAD"


@pytest.mark.parametrize("name", ["question", "stem"])
def test_the_same_options_get_every_order_evenly(name):
    rows = [{name: row["question"], "options": TEXTS, "answer": "A"} for row in ROWS]
    rows = shuffle_options(rows, "options", "answer")
    assert len({tuple(row["options"]) for row in rows}) == 24
    assert all(70 < n < 130 for n in Counter(row["answer"] for row in rows).values())


@pytest.mark.parametrize(
    ("options", "target", "right"),
    [
        (TEXTS, "B", ["oak"]),
        (TEXTS, "(b)", ["oak"]),
        (TEXTS, 1, ["oak"]),
        (TEXTS, "oak", ["oak"]),
        (TEXTS, "BD", ["ash", "oak"]),
        (TEXTS, [1, 3], ["ash", "oak"]),
        (str(TEXTS), "1", ["oak"]),
        ([None, *TEXTS], 2, ["oak"]),
        ({"text": TEXTS, "label": list("1234")}, "2", ["oak"]),
    ],
)
def test_the_target_follows_its_option(options, target, right):
    for seed in range(5):
        rows = [{"question": {"choices": options}, "key": target}]
        (row,) = shuffle_options(rows, "question.choices", "key", seed=seed)
        shown = dict(zip("ABCD", row["question"]["choices"], strict=True))
        assert sorted(shown[letter] for letter in row["key"]) == right


@pytest.mark.parametrize("target", ["answer", "b"])
def test_columns_become_one_field_without_the_empty_ones(target):
    rows = [{"a": "fig", "b": "oak\n", "c": "", "d": "elm", "answer": "B"}]
    (row,) = shuffle_options(rows, "a, b, c, d", target)
    assert row.keys() == {"options", "answer", target} and len(row["options"]) == 3
    assert row["options"]["ABC".index(row[target])] == "oak"


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"o": TEXTS, "t": "E"}, "o", "index 0 .* names none of the 4 options"),
        ({"o": ["a", None], "t": "B"}, "o", "an option that is empty"),
        ({"o": "a", "t": "A"}, "o", "no list of options"),
        ({"o": TEXTS, "t": "A"}, "o,p", "There is no field 'p'"),
        ({"o": TEXTS, "t": "A"}, "o,o", "different fields"),
        ({"o": "a", "t": "b", "options": 1}, "o,t", "which is taken"),
        ("text", "o", "Only a dict's options"),
    ],
)
def test_what_cannot_be_shuffled_is_refused(row, options, message):
    with pytest.raises(BadInput, match=message):
        shuffle_options([row], options, "t")


@pytest.mark.parametrize(
    ("targets", "right"), [(["2", "4"], ["2", "4"]), (["2", "0"], ["3", "1"]), ([1.0], ["2"])]
)
def test_targets_are_read_the_same_way_in_every_example(targets, right):
    rows = shuffle_options([{"o": list("1234"), "t": target} for target in targets], "o", "t")
    assert [row["o"]["ABCD".index(row["t"])] for row in rows] == right


def test_a_few_targets_that_name_no_option_are_left_empty():
    with pytest.warns(UserWarning, match="1 example will have no target.*index 2"):
        rows = shuffle_options([{"o": TEXTS, "t": t} for t in ("A", "B", "n/a")], "o", "t")
    assert [row["t"] is None for row in rows] == [False, False, True]
