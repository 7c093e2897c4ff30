import json
from random import Random

import pytest

import evalckpt
from evalckpt.analysis import differences
from evalckpt.cli.main import main


@pytest.fixture
def make(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def make(name, right, size=100, fails=(), **keywords):
        keywords = {"scorers": {"ok": lambda n, output: output}, "key": int} | keywords
        return evalckpt.evaluate(
            name, range(size), lambda n: 1 / 0 if n in fails else n < right, **keywords
        )

    return make


def gate(*flags):
    return main(["compare", "a", "b", *flags, "--fail-if-worse"])


@pytest.mark.parametrize(
    ("right", "status", "sentence"),
    [
        (40, 1, "b is worse than a on ok (40.0% against 80.0%), and that is beyond chance."),
        (95, 0, "b is better than a on ok (95.0% against 80.0%), and that is beyond chance."),
        (
            78,
            0,
            "b is behind a on ok (78.0% against 80.0%), but that is not beyond chance; "
            "a difference of about 8.1 points would have shown.",
        ),
        (
            80,
            0,
            "b is level with a on ok (80.0% against 80.0%), so neither is better beyond chance; "
            "a difference of about 8.1 points would have shown.",
        ),
    ],
)
def test_a_comparison_says_which_is_better_and_the_gate_follows(
    make, capsys, right, status, sentence
):
    assert evalckpt.compare(make("a", 80), make("b", right)).verdict == sentence
    assert main(["compare", "a", "b"]) == 0 and sentence in capsys.readouterr().out
    assert gate() == status


def test_a_tolerance_allows_a_stated_loss(make, capsys):
    make("a", 80), make("b", 70)
    allowed = ["0.09", "0.1", "9%", "10%", "ok=0.1", "other=0.1", "-1", "nan"]
    assert [gate(f"--tolerance={amount}") for amount in allowed] == [1, 0, 1, 0, 0, 2, 2, 2]
    assert "worse by 10.0 points (70.0% against 80.0%), where 9.0 points" in capsys.readouterr().out
    assert main(["compare", "a", "b", "--tolerance", "1"]) == 2


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({"fails": [90]}, "b has failed 1 example that a finished: 90."),
        ({"limit": 99}, "b lacks 1 example that a finished: 99."),
        ({"size": 99}, "b lacks 1 example that a finished: 99."),
        ({"key": str}, "b lacks 99 examples"),
        ({"scorers": {"ok": lambda n, output: output / (n != 4)}}, "b has no ok for 1 example"),
        ({"scorers": {"other": lambda n, output: 1}}, "b has no ok, which a has."),
        ({"fails": [7]}, None),
        ({"size": 120}, None),
        ({"repeats": 2}, None),
    ],
)
def test_the_gate_fails_for_what_a_finished_and_b_did_not(make, capsys, keywords, reason):
    make("a", 80, fails=[7]), make("b", 80, **keywords)
    assert gate("--tolerance", "1") == bool(reason)
    assert (reason or "The gate passes.") in capsys.readouterr().out


def test_lower_may_be_better_and_saying_so_scores_nothing_again(make, capsys):
    calls = []

    def costs(n, output):
        calls.append(n)
        return {"seconds": 1.5 + output, "ok": output}

    make("a", 0, scorers={"s": costs}), make("b", 100, scorers={"s": costs})
    assert (gate(), gate("--lower-is-better", "s.seconds")) == (0, 1)
    calls.clear()
    b = make("b", 100, scorers={"s": evalckpt.Scorer(costs, lower_is_better=["seconds"])})
    assert calls == [] and (gate(), gate("--score", "s.ok"), gate("--score", "typo")) == (1, 0, 2)
    compared = evalckpt.compare("a", b)
    assert len(compared.scores["s.seconds"].worse) == len(compared.scores["s.ok"].better) == 100
    assert (
        "better than a on s.ok (100.0% against 0.0%) but worse than a on s.seconds"
        in compared.verdict
    )


def test_repeats_in_another_order_are_no_change(make):
    def run(name, values):
        def task(n):
            return values[evalckpt.current().repeat]

        scorers = {"s": lambda n, output: output}
        return evalckpt.evaluate(name, range(20), task, repeats=3, scorers=scorers)

    a, b = run("a", [0.1, 0.2, 0.3]), run("b", [0.3, 0.2, 0.1])
    compared = evalckpt.compare(a, b)
    assert (
        compared.scores["s"].worse == compared.scores["s"].better == []
        and "no example differs" in compared.verdict
    )


def test_two_suites_are_compared_run_by_run(make, capsys, tmp_path):
    for task, (old, new) in {"t": (80, 80), "u": (50, 74), "v": (80, 74)}.items():
        make(f"a/old-{task}", old, config={"model": "old", "task": task})
        make(f"b/new-{task}", new, config={"model": "new", "task": task})
    assert evalckpt.compare(
        "a/old-v", "b/new-v"
    ).regressions()  # which three tests may give by chance
    assert gate("out.md", "--json") == 0
    facts = json.loads(capsys.readouterr().out)
    assert list(facts["runs"]) == ["t", "u", "v"] and "better than a on ok of u" in facts["verdict"]
    assert "| u | ok | 0.5000 | 0.7400 |" in (tmp_path / "out.md").read_text()
    make("a/old-w", 1, config={"model": "old", "task": "w"})
    assert (
        gate("--markdown") == 1
        and "- The gate fails: b lacks the run old-w." in capsys.readouterr().out
    )
    assert main(["compare", "a", "b/new-t"]) == 2


def test_a_gate_on_many_equal_scores_seldom_fails():
    random, alarms = Random(0), 0
    for _ in range(200):
        sides = [[{n: random.random() < 0.6 for n in range(60)} for _ in "ab"] for _ in range(10)]
        found = differences.judged(
            {n: differences.of_scores(*pair, True, False) for n, pair in enumerate(sides)}
        )
        alarms += any(one.beyond_chance for one in found.values())
    assert alarms <= 12
