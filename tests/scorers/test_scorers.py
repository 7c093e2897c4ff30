import json
import random
import shutil
import sys
from collections import Counter

import numpy
import pandas
import pytest

import evalckpt
from evalckpt import Match
from evalckpt.errors import BadInput
from evalckpt.scorers import equality
from evalckpt.scorers.match import METHODS
from tests.rigs import needs

NUMBERS = [
    ("3 + 15\n#### 18", ["A: 18", "$18.00."], ["18 or 19", "17 or 18"]),
    (18, ["x-18", "3-18", "1.8e1", "so...18", r"1.8 \times 10^{1}"], ["-18", "180", "none", "1.8"]),
    ("1,200", ["1200", r"\boxed{1{,}200}", "$1,200.", "1\u202f200 €", "1 200"], ["200", "1,2000"]),
    (-0.5, ["is -.5", "\u22120.50", "-$0.5", r"\boxed{-\dfrac12}", r"\frac{-1}{2}"], ["0.5"]),
    (
        "36",
        [
            r"So \boxed{36} apples are left after 3 days.",
            "**Answer: 36**\nCheck: 36 + 4 = 40.",
            "**Answer:** 36, since 40 - 4 = 36 in week 2",
            "### Final Answer\n\n36 apples in 2 boxes",
            "The answer is 40 - 4 = 36 for 2 people.",
            "Answer: She has 36 apples after 3 days.",
            r"\boxed{x = 36}",
            r"$\boxed{\textbf{36}\text{ cm}^2}$",
            r"\boxed{\$36} in 2 days",
            r"\boxed{36^\circ}",
            r"\boxed{36\%}",
            "\\boxed{36}\nThis answer is in line with the 3 rules.",
            r"\boxed{40}? No. The answer is 36.",
            r"Put it in \boxed{ANSWER}. I get 36",
            '{"answer": 36, "confidence": 0.9}',
            "<answer>36</answer> after 2 tries",
            "The answer is not 40. It is 36",
            "The area is 36 m^2.",
            "#### 1. Add them\nThat makes 36",
            "Answer: Tom has 3 apples. With 33 more he has 36.",
            "Answer:\n1. First, 3 * 4 = 12\n2. Then 12 * 3\nSo 36.",
            r"\boxed{+36}",
            r"\boxed{36^\text{th}}",
            "The area is 36 cm².",
            "উত্তর ৩৬",
            "คำตอบคือ ๓๖ ใน 2 วัน",
            "答えは\uff13\uff16です。2回確認",
            "Die Antwort ist 36, nach 3 Tagen.",
        ],
        [
            r"\boxed{36\pi}",
            r"\boxed{\sqrt{36}}",
            r"\boxed{2^{36}}",
            r"\boxed{36x}",
            r"\boxed{x+y} for all 36",
            r"\boxed{(1, 36)}",
            r"\boxed{35} and not 36",
            r"\boxed{\pi} is not 36",
            "The answer is 36 or 40.",
            "The answer is 36 + 4.",
            "It is 1/36",
            r"It is \sqrt{36}",
        ],
    ),
    (r"\frac{1}{4}", [r"\boxed{\tfrac{2}{8}}", "0.25", "¼"], [r"\boxed{\frac{3}{4}}", "4"]),
    ("0.75", ["It is 3/4", "3/4 or 0.75", "75% or 0.75"], ["4", "3/0"]),
    ("1.5", [r"\boxed{1\frac{1}{2}}", "1 1/2 cups", "1½"], ["1/2"]),
    ("7400", [r"\boxed{7,\!400}", r"\boxed{7\,400}"], ["400"]),
    ("-5", ["答案是-5", "Ответ:-5"], ["答案是5"]),
    ("100000", ["1,00,000"], []),
    ("1450000", ["1.450.000 €"], []),
    (r"We get $2$ of them, so $\boxed{\frac{3}{4}}$ in 5 ways.", ["0.75"], ["5"]),
]
CHOICES = [
    (
        "B",
        [
            *("B", "(b)", "**B**", "B) A dog", "A good answer is B.", r"\boxed{B}", "答案是B"),
            *("ANSWER: b", '{"answer": "B", "why": "D is too large"}', "ANSWER: $B$\nD is odd."),
            *(
                r"\boxed{\text{(B) } 12}",
                "答案\uff1a\uff22",
                "الإجابة: ب",
                "Answer:\n\n**B. Vitamin D**",
            ),
            *("The correct option is B, A is wrong", "The answer is Paris (B), says C."),
            *("A. no\nB. yes\nC. no\nSo I take B", "The answer is not A. It is B", "故选B。"),
        ],
        ["A", "", "Answer: B or C", "Answer: B, C", "Either A or B", "Answer: B/C"],
    ),
    ("b", ["I think B", "The answer is (B), not C", "Answer: B\nA is wrong"], ["Bees"]),
    (
        "A",
        ["The answer is A", "A is right", "It is A."],
        ["A dog", "The answer is a dog", "Answer: A cat is no dog, so C"],
    ),
    ("(A)", ["So the answer is (A)."], ["So the answer is (A) or (B)."]),
    ("A, C", ["Answer: A, C", "The answers are C and A.", "Answer: AC"], ["Answer: C", "A or C"]),
    ("I", ["Answer: I", "The answer is (I)."], ["The answer is I think unclear"]),
    (2, ["The answer is C"], ["The answer is B", "2"]),
    ("0", ["A"], ["B"]),
    (numpy.int64(3), ["D"], ["C"]),
]
OTHERS = [
    ("exact", "Paris", [" Paris\n"], ["paris", "Paris.", "", None]),
    ("exact", ["4", 5], [4, "5"], ["45"]),
    ("exact", {"a": 1}, [{"a": 1}], [{"a": 2}]),
    ("exact", "<think>", ["<think>"], [""]),
    ("contains", "Paris", ["It is PARIS."], ["Par is", "<think>Paris?</think>Rome"]),
    (
        "answer",
        "New York",
        [
            *(
                "new  york.",
                "**New York**",
                "The answer is New York. It is large.",
                "Well.\nNew York",
            ),
            *(r"\boxed{\text{New York}}", '{"answer": "New York", "p": 1}', 'Answer: "New York".'),
        ],
        ["New York City", "The answer is not New York", "Answer: New York or Boston", ""],
    ),
    ("answer", "St. Louis", ["The answer is St. Louis."], ["St"]),
    ("answer", "2*3", ["`2 * 3`"], ["23"]),
]
FORMULAS = [
    (r"3\sqrt{2}", [r"\boxed{\sqrt{18}}", r"The final answer is $\sqrt{18}$. I hope so."], ["2"]),
    (r"So it is $\boxed{\frac{1}{4}}$.", ["0.25", "In 2 steps we get 1/4"], [r"\boxed{\frac34}"]),
    ("x^2 - 1", [r"Thus \(x\) gives \[(x-1)(x+1)\]", "Answer: -1 + x^2"], ["x^2 + 1", ""]),
    ("(1, 2)", [r"\boxed{\left(1,2\right)}"], [r"\boxed{(2,1)}"]),
    (r"\text{Evelyn}", [r"\boxed{Evelyn}"], [r"\boxed{Carla}"]),
]


@pytest.mark.parametrize(
    ("method", "target", "right", "wrong"),
    [
        *(("number", *case) for case in NUMBERS),
        *(("choice", *case) for case in CHOICES),
        *OTHERS,
        *(pytest.param("math", *case, marks=pytest.mark.slow) for case in FORMULAS),
    ],
)
def test_a_ready_scorer_gives_the_verdict_that_a_reader_would(method, target, right, wrong):
    scorer = Match(method, "answer")
    verdicts = {str(output): scorer({"Answer": target}, output) for output in right + wrong}
    assert verdicts == {str(output): output in right for output in right + wrong}


@pytest.mark.parametrize("method", METHODS)
def test_reasoning_is_not_the_answer(method):
    target, other = ("12", "9") if method in ("number", "math") else ("C", "B")
    scorer, example = Match(method, "t"), {"t": target}
    for text in ("<think>The answer is {1}? No.</think> {0}", "The answer is {1}?</think>{0}"):
        assert scorer(example, text.format(target, other)) is True
    for text in ("<think>Maybe {1}, or {0}", "[THINK]{0}[/THINK]", "<think>{0}</think>"):
        assert scorer(example, text.format(target, other)) is False


@pytest.mark.parametrize("method", METHODS)
def test_a_target_may_be_an_array_or_a_path(method, tmp_path):
    right = "C" if method == "choice" else "1850"
    pandas.DataFrame({"t": [[right, "7"]]}).to_parquet(tmp_path / "t.parquet")
    assert Match(method, "t")(pandas.read_parquet(tmp_path / "t.parquet").iloc[0].to_dict(), right)
    example = {"answers": {"text": [right], "answer_start": [77]}}
    with pytest.raises(BadInput, match=r"such as answers\.text"):
        Match(method, "answers")(example, "77")
    assert Match(method, "answers.text")(example, right)
    assert Match(method, "answers.text")({"answers": [{"text": right}]}, right)
    assert Match(method, "a.b[1]")({"a.b": ["no", right]}, right)


@pytest.mark.parametrize("form", [list, iter])
@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize(
    ("method", "target", "advice"),
    [
        ("number", "few", "math"),
        ("number", r"3\sqrt{2}", "math"),
        ("number", "(1, 2)", "math"),
        ("number", "x + 3", "math"),
        ("choice", "Vitamin D", "neither a letter"),
        ("choice", True, "neither a letter"),
        ("choice", 26, "neither a letter"),
        ("contains", " ", "is empty"),
        ("exact", None, "has no value"),
        ("answer", [], "lists no answer"),
    ],
)
def test_a_run_whose_targets_are_mostly_malformed_is_refused_before_the_first_call(
    path, method, target, advice, dry_run, form
):
    calls, rows = [], [{"id": 7, "t": target}, {"id": 1, "t": "1"}, {"id": 8, "t": target}]
    keywords = {"scorers": {"m": Match(method, "t")}, "key": "id", "dry_run": dry_run}
    with pytest.raises(BadInput, match=f"example 7.*{advice}"):
        evalckpt.evaluate(path, form(rows), calls.append, **keywords)
    assert calls == [] and (form is iter or not path.exists())


def test_a_run_says_what_was_read_and_how_many_state_nothing(path, tmp_path):
    texts = [r"\boxed{4}", "It is 5", "4 or 5", "No idea.", "<think>4"]

    def task(row):
        ending = "length" if row["id"] == 4 else "stop"
        return evalckpt.Output(texts[row["id"]], metadata={"finish_reason": ending})

    rows = [{"id": n, "t": 4} for n in range(5)]
    run = evalckpt.evaluate(path, rows, task, scorers={"n": Match("number", "t")}, key="id")
    assert [result.explanations["n"] for result in run.values()] == [
        'Read "4".',
        'Read "5", and the target is "4". No statement marks that answer.',
        "It does not decide: 4 or 5.",
        "It states no answer.",
        "It has only reasoning.",
    ]
    assert (run.cut_off, run.no_answers, run.summary()["n"].mean) == (1, {"n": 3}, 0.2)
    run.export(tmp_path / "page.html")
    for shown in (repr(evalckpt.open_run(path)), (tmp_path / "page.html").read_text()):
        assert "limit cut off 1 output." in shown and "n: 3 outputs state no answer." in shown


def test_a_run_of_the_first_release_is_scored_again_with_no_call(path, endpoint, capsys):
    shutil.copytree(needs.ROOT / "tests/golden/format-1/chat", path)
    assert evalckpt.open_run(path).cut_off == 1
    rows = [{"id": n, "q": f"q{n}", "t": "36"} for n in range(2)]
    task = evalckpt.Chat("m", '{q} as {"a": 1} in \\boxed{}', base_url=endpoint.url)
    run = evalckpt.evaluate(path, rows, task, scorers={"n": Match("number", "t")}, key="id")
    assert run.summary()["n"].mean == 1 and endpoint.requests == [] and run.cut_off == 1
    assert "evalckpt's rules for it" in capsys.readouterr().err


@pytest.mark.slow
def test_gsm8ks_published_counts_stay():
    lines = needs.data("gsm8k/example_model_solutions.jsonl").read_text("utf-8").splitlines()
    ours, published, scorer = Counter(), Counter(), Match("number", "ground_truth")
    for row in map(json.loads, lines):
        for model, made in row.items():
            if isinstance(made, dict):
                ours[model] += scorer(row, made["solution"])
                published[model] += made["is_correct"]
    assert ours == published and len(ours) == 4


PIECES = [
    *(
        "\\boxed{",
        "}",
        "{",
        "The answer is ",
        "Answer:",
        "<think>",
        "</think>",
        "<answer>",
        "\\text{",
    ),
    *(
        "1",
        "111",
        ",",
        ".",
        "-",
        " ",
        "\n",
        "/",
        "\\frac{",
        "A",
        "(B)",
        " or ",
        "$",
        "\\(",
        "\\[",
        "*",
    ),
    *('"answer": "', "\\", "e9", "^", "=", "é", "答案是", "৩", "\ud800", "\0", "½", "####"),
]


@pytest.mark.parametrize("method", ["number", "choice", "answer", "math"])
def test_no_text_breaks_the_reading_of_an_answer(method):
    chance = random.Random(method)
    for _ in range(1500):
        text = "".join(chance.choices(PIECES, k=chance.randrange(14)))
        for read in METHODS[method][:2]:
            reading = read(text)
            assert reading is None or isinstance(reading.text, str)


@pytest.mark.slow
def test_a_model_that_repeats_itself_is_read_in_one_pass(script):
    """Were any reading quadratic, a megabyte would take it hours, and the process be ended."""
    script.write(f"""
        import random
        from evalckpt.scorers.match import METHODS, without_reasoning
        pieces, chance = {PIECES!r}, random.Random(0)
        loops = [*pieces, *("".join(chance.choices(pieces, k=3)) for _ in range(25))]
        for number, loop in enumerate(loops):
            text = without_reasoning(loop * ((10**6 if number % 8 == 0 else 10**5) // len(loop)))
            for name in ("number", "choice", "answer", "math"):
                METHODS[name].read(text)
        print(len(loops))
    """)
    assert script.run().stdout == f"{len(PIECES) + 25}\n"


@pytest.mark.slow
def test_math_works_on_threads_and_gives_up_on_a_formula_that_never_ends(path, monkeypatch):
    monkeypatch.setattr(equality, "SECONDS", 3)
    texts = [r"\boxed{9^{9^{9^{9}}} - 1}", *[r"\boxed{\frac{2}{4}}"] * 5]
    rows, scorers = [{"id": n, "t": "0.5"} for n in range(6)], {"m": Match("math", "t")}
    run = evalckpt.evaluate(
        path, rows, lambda row: texts[row["id"]], scorers=scorers, key="id", workers=3
    )
    assert [result.scores["m"] for result in run.values()] == [False] + [True] * 5
    assert "could not be compared in time" in run[0].explanations["m"]


def test_math_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(evalckpt.MissingExtra, match="pip install math-verify"):
        Match("math", "t")
