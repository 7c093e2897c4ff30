"""The rules for reading an output, on made-up outputs that behave as published ones do."""

import pytest

import evalckpt
from evalckpt import Match
from evalckpt.errors import BadInput

MADE_UP_QUESTION = "\n\nQuestion:\nWhich is a fruit?\nA. fig\nB. oak\nAnswer: The answer is (A)."
LONG = "We weigh the first claim against the second one, and then look at what each implies. " * 2
# Each has a method, a target, outputs that are right, and outputs that are not.
WHERE_THE_ANSWER_ENDS = [
    (
        "choice",
        "D",
        [
            "The answer is (D)." + MADE_UP_QUESTION,
            "D" + MADE_UP_QUESTION,
            "The answer is (D). Question: Which is red? The answer is (C).",
            "So the answer is (D).\n\nQ: And this?\nA: So the answer is (B).",
            "The answer is D.<|im_end|>The answer is A.",
            "The answer is (D).\n\nNow, let's summarize all the answers:\nThe answer is (A).",
            "Question: Which is larger?\nAnswer: D" + MADE_UP_QUESTION,
            "Let me restate it.\n**Question:** Which is larger?\nThe answer is D.",
            "Question 1: Is it odd?\nAnswer: A\nQuestion 2: Which, then?\nAnswer: D",
        ],
        [LONG + MADE_UP_QUESTION.replace("(A)", "(D)")],
    ),
    ("number", 9, ["4 + 5 = 9\n#### 9\n\nQuestion: 1 + 1?\n#### 2", "It is 9.\nQ: 2?\nA: 2"], []),
    ("answer", "yes", ["So the answer is yes.\n\nQ: And this?\nA: So the answer is no."], []),
    ("math", "x^2", ["It is $\\boxed{x^2}$.\n\nProblem:\nFind y.\nSolution: $\\boxed{y}$"], []),
    (
        "number",
        9,
        ["◁think▷It is 7.◁/think▷ 9", "<|START_THINKING|>It is 7.<|END_THINKING|> 9"],
        ["◁think▷The answer is 9? No.◁/think▷ It comes to 7"],
    ),
]
THE_STRONGEST_STATEMENT = [
    (
        "choice",
        "C",
        [
            "我認為應該選C\uff0c因為A不對",
            "The answer is c because it is even.",
            "Final answer: C. Some books say that the answer is B.",
            "Final answer: B. Wait, that is too small. The answer is C.",
            "The answer is C. If the answer is A, the sum is odd.",
        ],
        ["The answer is not C.", "It cannot be C.", "C is wrong.", "I don't think C fits."],
    ),
    ("choice", "BD", ["Answer: DB", "Answer: BD.", r"\boxed{B} and \boxed{D}"], ["Answer: B"]),
    ("answer", "> )", ["So the answer is > ).", "Answer:\n> )"], ["So the answer is )."]),
    ("answer", "Paris", ["Answer:\n> Paris", "Paris\n\nIt lies on the Seine."], []),
    (
        "number",
        9,
        [
            r"So it is $\boxed{9}$. We can test this answer: $9 \cdot 5 = 45$.",
            "The answer is 9. To check the answer: 9 + 1 = 10.",
            r"So \boxed{9}. So \boxed{9}. So \boxed{",
        ],
        ["The answer is not 9.", r"So \boxed{9"],
    ),
    ("number", 5, [], ["between 5 and 6", "between 4 and 5", "The answer is between 5 and 6."]),
    ("number", 5, [], ["The answer is 5 to 6.", "The answer is more than 5.", "It is 5k."]),
    ("answer", "yes", ["Answer: Yes, it is.", "Yes. It is even."], ["Yes, no", "Yes and no"]),
    ("answer", "no", ["No, it is odd."], ["No, wait. Yes"]),
    (
        "number",
        3,
        [
            "There are 3 millionaires.",
            "Final answer: 4. Hmm, let me redo it. The answer is 3.",
            "Here is the solution in 2 steps.\n\nQuestion: What is 1 + 2?\nThe answer is 3.",
            LONG * 2 + "\n\n**Problem:** What is 1 + 2?\nThe answer is 3.",
        ],
        [],
    ),
    ("answer", "(A)", ["The answer is A."], ["The answer is (B)."]),
    ("number", 3, [], ["3 million", r"\boxed{3 \text{ billion}}", "The answer is 3:45."]),
    ("number", "3,000,000", ["It is $3 million.", "300万"], []),
    ("number", 2, [], ["Réponse : 2,5"]),
    ("number", 2.5, ["Réponse : 2,5", r"\boxed{2{,}5}"], ["1,2,5", "At (2,5)"]),
    ("number", 1234.5, ["Die Antwort ist 1.234,50 €."], []),
    ("number", 0.125, ["0,125"], []),
]
FALLBACKS = [
    (
        "choice",
        "C",
        [
            "C\n\nWhy: A and B are too small.",
            "C. A fig\n\nOak and elm are trees.",
            "Option A is too small, and B too large. The closest one is (C).",
            "Option C is correct, whereas A and B are too small.",
        ],
        ["The charge is 3 C.", "We have $C = Q/V$ here."],
    ),
    ("number", 72, ["72\n\nShe sold 48, and then 24."], []),
]
FORMULAS = [
    (r"1.6 \times 10^{-19}", [r"16 \cdot 10^{-20}", "1.6e-19"], [r"3.2 \times 10^{-19}", "0"]),
    (r"\frac{1}{40!}", [r"\frac{41}{41!}"], [r"\frac{1}{41!}"]),
    (r"(1, 2 \times 10^{-9})", ["(1, 2e-9)"], [r"(1, 3 \times 10^{-9})"]),
    (r"10^{-20} x", [r"\frac{x}{10^{20}}"], [r"10^{-21} x"]),
    (r"\frac13", ["0.333333", r"\frac26 or 0.3333333"], ["0.33", r"\frac13 or 3"]),
    ("2s", ["s + s", "2 s"], ["2t", "2"]),
    ("3", [r"3 \text{ hours}", "3 cm", "3 m"], ["3h", "3ab"]),
    ("52_8", ["52_{8}", "52"], ["52_9"]),
    ("6.1e24", [r"6.1 \times 10^{24}", r"61 \times 10^{23}"], [r"6.1 \times 10^{23}"]),
    ("2^3 = 8", ["8", "4 + 4 = 8"], ["3^2 = 9"]),
    (r"40 \mathrm{~kg}", ["40", r"40 \text{ kg}"], ["4"]),
    ("5000000", [r"5 \text{ million}"], []),
    ("2e-1", ["0.2", "-1 + 2e"], []),
]
SENTENCES_WITH_FORMULAS = [
    (
        "math",
        21,
        ["Final Answer: The smallest $k$ is 21.", "Answer: There are 21 ways to pick $k$."],
        ["The answer is not $21$."],
    ),
    ("math", 1000.5, ["1 000.5", "1000,5"], ["1000, 5"]),
    ("math", "x^2", ["The answer is $x^2$ in all 3 cases."], []),
    (
        "math",
        "125, 216",
        [
            r"They are \boxed{125} and \boxed{216}.",
            r"So $x = \boxed{216}$ or $x = \boxed{125}$.",
            "The answers are $125$ and $216$.",
        ],
        [r"They are \boxed{125} and \boxed{215}."],
    ),
    (
        "math",
        12,
        [r"With \boxed{3} and \boxed{4}, the product is \boxed{12}."],
        [r"First \boxed{12}. No, it is \boxed{1", r"They are \boxed{3} and \boxed{12}."],
    ),
    *(
        ("math", target, *([rf"\boxed{{{one}}}" for one in some] for some in outputs))
        for target, *outputs in FORMULAS
    ),
]


@pytest.mark.parametrize(
    ("method", "target", "right", "wrong"),
    [
        pytest.param(*case, marks=[pytest.mark.slow] * (case[0] == "math"))
        for case in WHERE_THE_ANSWER_ENDS
        + THE_STRONGEST_STATEMENT
        + FALLBACKS
        + SENTENCES_WITH_FORMULAS
    ],
)
def test_an_output_gets_the_verdict_that_a_reader_would_give(method, target, right, wrong):
    scorer = Match(method, "t")
    assert [output for output in right + wrong if scorer({"t": target}, output)] == right


@pytest.mark.parametrize(
    "output",
    [
        "Option (A) says that it rises, which is unlikely. Option (B) says that it",
        "Option (A) says that it rises. Option (B) says that it falls.",
        LONG + "The best so far is (B), but we still have to look at",
    ],
)
def test_a_discussion_that_was_cut_off_states_no_answer(path, output):
    scorers = {"m": Match("choice", "t")}
    run = evalckpt.evaluate(path, [{"t": "B"}], lambda _: output, scorers=scorers)
    assert run.no_answers == {"m": 1} and run.summary()["m"].mean == 0


@pytest.mark.parametrize(
    "target",
    [
        r"\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}",
        r"So the product is $\boxed{\begin{pmatrix} 1 \\ 2 \end{pmatrix}}$.",
        "[[1, 2], [3, 4]]",
        "5 and 6",
    ],
)
def test_several_numbers_are_no_target_for_number(target):
    with pytest.raises(BadInput, match="is not a number"):
        Match("number", "t")({"t": target}, "4")


@pytest.mark.parametrize(
    ("method", "output", "is_fallback", "has_conflict"),
    [
        ("choice", "B", False, False),
        ("choice", "The answer is B. So the answer is (B).", False, False),
        ("choice", "The answer is A. No, the answer is B.", False, True),
        ("choice", "The answer is B." + MADE_UP_QUESTION, False, False),
        ("choice", "That leaves B.", True, False),
        ("number", "2 apples", False, False),
        ("number", "She has 2 left.", True, False),
        ("number", r"The answer is 3. So \boxed{2}.", False, True),
        ("number", r"\boxed{2}. We can test this answer: 2 + 2 = 4.", False, False),
        ("answer", "Well.\nIt may be 2", True, False),
        ("answer", "The answer is 3.\nThe answer is 2.", False, True),
        ("math", r"The answer is 0.5. So \boxed{\frac12}.", False, False),
        ("math", "So we get $x^2$.", True, False),
    ],
)
def test_a_reading_says_when_it_is_unsure(method, output, is_fallback, has_conflict):
    score = Match(method, "t")._score({"t": "2"}, output)
    assert (score.is_fallback, score.has_conflict) == (is_fallback, has_conflict)


@pytest.mark.parametrize(
    ("method", "groups"),
    [
        ("number", [["2", "2.0", r"\boxed{\frac42}"], ["1,000", "It is 1000."], ["3"]]),
        ("choice", [["C", "The answer is (c)."], ["Answer: AB", "Answer: B and A"], ["A"]]),
        ("answer", [["2", "The answer is 2."], ["Paris", "**paris**."], ["x" * 99], ["y" * 99]]),
        ("math", [["2", r"\sqrt{4}"], [r"\dfrac{1}{2}", "0.5"], ["x + 1", "x+1"], ["x"]]),
    ],
)
def test_equal_answers_cast_the_same_vote(method, groups):
    scorer = Match(method, "t")
    votes = [{scorer._score({"t": "2"}, output).answer for output in some} for some in groups]
    assert [len(some) for some in votes] == [1] * len(groups)
    assert len(set().union(*votes)) == len(groups)


@pytest.mark.parametrize(
    "fields",
    [
        {"choices": {"text": ["oak", "fig", "elm"], "label": ["1", "2", "3"]}},
        {"question": {"stem": "?", "choices": [{"label": n, "text": "x"} for n in "123"]}},
        {"options": {"1": "oak", "2": "fig", "3": "elm"}},
        {"choices": "{'text': ['oak', 'fig', 'elm'], 'label': ['1', '2', '3']}"},
    ],
)
@pytest.mark.parametrize("target", ["2", 2])
def test_a_target_that_is_an_options_own_label_names_that_option(fields, target):
    scorer, example = Match("choice", "key"), fields | {"key": target}
    outputs = ["A", "B", "C", "1", "2", "The answer is (2).", "The answer is 3."]
    assert [o for o in outputs if scorer(example, o)] == ["B", "2", "The answer is (2)."]


@pytest.mark.parametrize("cell", ["['Lyon', 'Lyons']", '["Lyon", "Lyons"]', "['Lyon' 'Lyons']"])
@pytest.mark.parametrize("method", ["answer", "exact", "contains"])
def test_a_cell_that_spells_a_list_matches_either_item(method, cell):
    scorer = Match(method, "t")
    assert [scorer({"t": cell}, o) for o in ("Lyon", "Lyons", "Nice", cell)] == [1, 1, 0, 1]


@pytest.mark.parametrize("method", ["answer", "exact", "math"])
def test_numbers_in_brackets_are_one_answer(method):
    assert [Match(method, "t")({"t": "[1, 2]"}, o) for o in ("[1, 2]", "1")] == [True, False]


def test_numbers_in_brackets_are_a_list_of_answers_for_number():
    assert [Match("number", "t")({"t": "[1, 2]"}, o) for o in "123"] == [True, True, False]


def test_options_with_other_letters_may_be_named_by_either():
    example = {"options": dict(zip("FGHJ", "wxyz", strict=True)), "key": "G"}
    assert [o for o in "ABFG" if Match("choice", "key")(example, f"Answer: {o}")] == ["B", "G"]


def test_a_target_that_counts_options_from_one_is_noticed():
    with pytest.raises(BadInput, match="counts from 1"):
        Match("choice", "t")({"choices": list("wxyz"), "t": 4}, "D")
