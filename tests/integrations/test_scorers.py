import pytest

from evalckpt import Match
from evalckpt.errors import BadInput


@pytest.mark.parametrize(
    ("method", "target", "right", "wrong"),
    [
        ("exact", "Paris", [" Paris\n"], ["paris", "Paris.", "", None]),
        ("exact", ["4", 5], [4, "5"], ["45"]),
        ("contains", "Paris", ["It is PARIS."], ["Par is"]),
        ("number", "3 + 15\n#### 18", ["A: 18", "$18.00."], ["18 or 19"]),
        ("number", 18, ["x-18", "3-18", "1.8e1", "so...18"], ["-18", "180", "none", "1.8"]),
        ("number", "1,200", ["1200", r"\boxed{1{,}200}", "$1,200."], ["200", "1,2000"]),
        ("number", -0.5, ["is -.5", "\u22120.50", "-$0.5"], ["0.5"]),
        (
            "choice",
            "B",
            ["B", "(b)", "**B**", "B) A dog", "A good answer is B.", r"\boxed{B}"],
            ["A", ""],
        ),
        (
            "choice",
            "b",
            ["I think B", "The answer is (B), not C", "Answer: B\nA is wrong"],
            ["Bees"],
        ),
        (
            "choice",
            "A",
            ["The answer is A", "A is right", "It is A."],
            ["A dog", "The answer is a dog"],
        ),
    ],
)
def test_a_ready_scorer_gives_the_verdict_that_a_reader_would(method, target, right, wrong):
    scorer = Match(method, "answer")
    verdicts = {str(output): scorer({"Answer": target}, output) for output in right + wrong}
    assert verdicts == {str(output): output in right for output in right + wrong}


@pytest.mark.parametrize(
    ("method", "example"),
    [
        ("number", {"t": "few"}),
        ("choice", {"t": 2}),
        ("contains", {"t": " "}),
        ("exact", {"t": None}),
    ],
)
def test_a_target_that_cannot_be_matched_is_an_error_and_not_a_miss(method, example):
    with pytest.raises(BadInput):
        Match(method, "t")(example, "None")
