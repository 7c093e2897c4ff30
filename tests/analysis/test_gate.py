import json
from functools import partial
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


def scored(name, values, lower=False, size=40, **keywords):
    """A run whose score is `values(n)`. If that is an exception, the task raises it."""

    def task(n):
        if isinstance(value := values(n), Exception):
            raise value
        return value

    scorers = {"s": evalckpt.Scorer(lambda n, output: output, lower_is_better=lower)}
    return evalckpt.evaluate(name, range(size), task, key=int, scorers=scorers, **keywords)


GIVE_UP = evalckpt.GiveUp("too hard")


@pytest.mark.parametrize(
    ("usual", "instead", "keywords", "reason"),
    [
        (7.5, GIVE_UP, {}, "b gave up and so has no s for 36 examples"),
        (7.5, GIVE_UP, {"repeats": 2}, "b gave up and so has no s for 36 examples"),
        (True, GIVE_UP, {"lower": True}, "b gave up and so has no s for 36 examples"),
        (True, GIVE_UP, {}, "s is worse by 90.0 points"),
        (7.5, None, {}, "b has no s for 36 examples"),
        (True, None, {}, "b has no s for 36 examples"),
        (True, float("nan"), {}, "b has no s for 36 examples"),
        ({"x": 1, "y": 2}, {"x": 1}, {}, "b has no s.y for 36 examples"),
    ],
)
def test_scores_that_b_has_lost_fail_the_gate(make, usual, instead, keywords, reason):
    a = scored("a", lambda n: usual, **keywords)
    b = scored("b", lambda n: usual if n < 4 else instead, **keywords)
    assert [line[: len(reason)] for line in evalckpt.compare(a, b).regressions()] == [reason]
    assert evalckpt.compare(b, b).regressions() == [] and gate() == 1


def test_giving_up_counts_in_further_repeats_and_may_be_given_a_score(make):
    a = scored("a", lambda n: 7.5)
    b = scored("b", lambda n: GIVE_UP if evalckpt.current().repeat and n < 1 else 7.5, repeats=2)
    assert "gave up" in evalckpt.compare(a, b).regressions()[0]
    assert evalckpt.compare(a, b, failed=0).regressions() == []


def test_a_gate_that_passes_on_a_drop_says_why_and_a_strict_one_fails(make, capsys):
    scored("a", lambda n: n < 41, size=100), scored("b", lambda n: 16 <= n < 47, size=100)
    assert gate("--tolerance", "2%") == 0
    assert (
        "s is worse by 10.0 points (31.0% against 41.0%), but that is not beyond chance: the "
        "McNemar test gives p = 0.052. The test decides, although the approximate interval "
        "excludes 0. --strict would fail."
    ) in capsys.readouterr().out
    assert main(["compare", "a", "b", "--strict", "--tolerance", "2%"]) == 1
    assert "may be worse by up to 19.1 points" in capsys.readouterr().out
    assert main(["compare", "a", "b", "--strict", "--tolerance", "20%"]) == 0
    assert "within the tolerance of 20.0 points" in capsys.readouterr().out


@pytest.mark.parametrize("repeats", [1, 2])
@pytest.mark.parametrize(
    "value", [lambda n: n % 3 > evalckpt.current().repeat, lambda n: n % 5 / 4]
)
def test_identical_results_pass_a_strict_gate_only_if_there_are_many(make, value, repeats):
    few = scored("few", value, size=8, repeats=repeats)
    (reason,) = evalckpt.compare(few, few).regressions(0.02, strict=True)
    assert reason.endswith("Use more examples, or a larger tolerance.")
    many = scored("many", value, size=200, repeats=repeats)
    assert evalckpt.compare(many, many).regressions(0.02, strict=True) == []
    assert "Give a larger tolerance" in evalckpt.compare(many, many).regressions(strict=True)[0]


def test_a_strict_gate_follows_the_direction_of_a_score(make):
    slow, fast = scored("a", lambda n: 5 + n % 3, True), scored("b", lambda n: 3 + n % 2, True)
    assert evalckpt.compare(slow, fast).regressions(strict=True) == []
    assert evalckpt.compare(fast, slow).regressions(2.6, strict=True)
    assert evalckpt.compare(fast, slow).regressions(2.6) == []


def test_the_gate_does_not_pass_on_another_rubric(make, capsys):
    same = {"same": lambda n, output: output}
    strict = {"ok": lambda n, output: output} | same
    make("a", 50, scorers=strict), make("b", 50, scorers=strict)
    b = make("b", 50, scorers={"ok": lambda n, output: output or n < 90} | same)
    assert evalckpt.compare("a", b).verdict.startswith("The scorers differ on ok (90.0% against")
    assert gate() == 1 and "Compare a@1.1 with b@1.1 instead" in capsys.readouterr().out
    assert gate("--score", "same") == main(["compare", "a", "b@1.1", "--fail-if-worse"]) == 0


def test_a_harmless_edit_of_a_scorer_and_a_new_scorer_pass(make, capsys):
    edited = {"ok": lambda n, output: bool(output), "new": lambda n, output: 0}
    make("a", 50), make("b", 50, scorers=edited), make("c", 52), make("c", 52, scorers=edited)
    assert gate() == 0 and "edited, but gives the same scores" in capsys.readouterr().out
    assert evalckpt.compare("a", "c").regressions() == []
    hiding = make("d", 10, scorers={"ok": lambda n, output: n < 50})
    assert "The scorers differ" in evalckpt.compare("a", hiding).regressions()[0]


def test_a_rubric_that_changed_unseen_shows_in_the_scores_of_the_same_outputs(make):
    for name, limit in (("a", 10), ("b", 30)):
        with evalckpt.PerExampleCheckpointer(name) as checkpointer:
            for n in range(40):
                checkpointer.save(n, f"answer {n}", scores={"ok": n < limit})
    assert "different scorers" in evalckpt.compare("a", "b").verdict and gate() == 1


def status(*flags):
    return main(["status", "a", *flags])


def test_a_figure_that_just_misses_its_limit_does_not_read_as_the_limit(make, capsys):
    make("a", 80), make("b", 70)
    assert status("--at-least", "ok=0.8004") == gate("--tolerance", "0.0999") == 1
    assert status("--strict", "--at-least", "ok=0.7112") == 1
    printed = capsys.readouterr().out
    assert "ok is 80.00%, but must be at least 80.04%." in printed
    assert "worse by 10.00 points (70.0% against 80.0%), where 9.99 points would pass" in printed
    assert "to be at least 71.120%: its 95% interval reaches 71.117%" in printed


def test_a_threshold_needs_no_baseline(make, capsys):
    make("a", 80, metrics={"size": len})
    assert [status("--at-least", f"ok={v}") for v in ("0.8", "80%", "0.81")] == [0, 0, 1]
    assert "The gate fails: ok is 80.0%, but must be at least 81.0%." in capsys.readouterr().out
    assert status("--at-most", "ok=0.8", "--at-least", "size=100") == 0
    assert status("--at-most", "ok=0.7") == status("--at-least", "size=101") == 1
    assert [status("--strict", "--at-least", f"ok={v}") for v in (0.71, 0.72)] == [0, 1]
    assert [status("--strict", "--at-most", f"ok={v}") for v in (0.87, 0.86)] == [0, 1]
    assert status("--at-least", "typo=1") == status("--at-least", "ok.x=1") == 2
    assert status("--strict") == 2


@pytest.mark.parametrize("instead", [GIVE_UP, ValueError(), None, "pending"])
def test_missing_work_cannot_help_a_run_over_a_threshold(make, instead):
    keywords = {"size": 10, "limit": 6 if instead == "pending" else None, "metrics": {"m": len}}
    scored("a", lambda n: n < 5 if n < 6 else instead, **keywords)
    assert [status("--at-least", f"s={v}") for v in (0.5, 0.6)] == [0, 1]
    assert [status("--at-most", f"s={v}") for v in (0.9, 0.85)] == [0, 1]
    assert status("--at-least", "m=1") == (instead is not None)
    scored("b", lambda n: 7.5 if n < 6 else instead, **keywords)
    assert main(["status", "b", "--at-least", "s=1"]) == 1


def test_a_threshold_holds_for_each_run_of_a_folder_that_has_the_score(make, capsys):
    make("a/x", 80), make("a/y", 60), scored("a/z", lambda n: 3)
    assert status("--at-least", "ok=0.6", "--at-least", "s=3") == 0
    capsys.readouterr()
    assert status("--at-least", "ok=0.7", "--json") == 1
    reasons = json.loads(capsys.readouterr().out)["regressions"]
    assert reasons == ["y: ok is 60.0%, but must be at least 70.0%."]


@pytest.mark.parametrize("baseline", ["a", "a.csv"])
def test_a_run_that_until_stopped_is_judged_by_its_decision(make, baseline):
    two = {"ok": lambda n, output: output, "other": lambda n, output: n % 2 == 0}
    make = partial(make, scorers=two)
    make("a", 150, size=300).export("a.csv", columns=["key", "score"])
    for right, outcome in ((300, "better"), (150, "no worse"), (0, "worse")):
        until = evalckpt.Until(against="a", tolerance=0.1 if right == 150 else None)
        b = make(outcome, right, size=300, until=until)
        assert b.decision.outcome == outcome and b.counts.pending
        compared = evalckpt.compare(baseline, b)
        for reasons in (compared.regressions(), compared.regressions(0.1, strict=True)):
            assert [r.partition(",")[0] for r in reasons] == ["b is worse than a on ok"][right:]
    (reason,) = evalckpt.compare(baseline, "no worse").regressions(0.01, strict=True)
    assert "is not shown to be within the tolerance" in reason
    assert "b lacks" in evalckpt.compare(make("c", 300, size=300), "better").regressions()[-1]


@pytest.mark.parametrize("differing", [0, 1, 5])
def test_tiny_differences_do_not_pass_a_strict_gate_on_few_examples(make, differing):
    a = scored("a", lambda n: 0.5 + n / 10, size=5)
    b = scored("b", lambda n: 0.5 + n / 10 - 0.001 * (n + 1) * (n < differing), size=5)
    assert "is not shown to be within" in evalckpt.compare(a, b).regressions(0.02, strict=True)[0]


def test_a_metric_with_no_resamples_is_judged_by_its_value(make, capsys):
    metrics = {"m": evalckpt.Metric(lambda results: sum(r.output for r in results), resamples=0)}
    make("a", 80, metrics=metrics), make("b", 79, metrics=metrics)
    assert (gate(), gate("--tolerance", "m=1")) == (1, 0)
    assert status("--strict", "--at-least", "m=1") == 1
    printed = capsys.readouterr().out
    assert "no resamples" in printed and "no interval" in printed and "More examples" not in printed


def test_a_run_that_until_stopped_with_all_its_outputs_is_a_stopped_run(make):
    make("a", 270, size=300).export("a.csv", columns=["key", "score"])
    make("b", 270, size=300)
    until = evalckpt.Until(against="a.csv", tolerance=0.1)
    b = make("b", 270, size=300, scorers={"ok": lambda n, output: bool(output)}, until=until)
    assert b.decision.outcome == "no worse" and b.counts.done == 300 > b.summary()["ok"].n
    compared = evalckpt.compare("a.csv", b)
    assert compared.scores["ok"].test == "sequential" and compared.regressions(0.1) == []
    assert "~ The run stopped early" in repr(b)


def test_a_stopped_run_is_no_lenient_baseline_and_needs_a_decision_to_be_excused(make, capsys):
    poor = make("poor", 0, size=300)
    assert make("a", 300, size=300, until=evalckpt.Until(against=poor)).counts.done < 20
    assert main(["export", "a", "a.csv"]) == 0 and "finish it first" in capsys.readouterr().out
    b = make("b", 180, size=300)
    for baseline in ("a", "a.csv"):
        (reason,) = evalckpt.compare(baseline, b).regressions(0.02)
        assert "a stopped too early to tell whether that is chance" in reason
    assert "was not made against run a" in evalckpt.compare(b, "a").regressions()[0]


def test_a_finished_run_does_not_become_a_stopped_one_again(make):
    make("a", 100, until=evalckpt.Until(against=make("poor", 0)))
    make("a", 100)
    a = make("a", 100, scorers={"ok": lambda n, output: output, "new": lambda n, _: n}, sample=30)
    assert a.state == "partial" and "stopped early" not in repr(a)


def test_a_percentage_without_its_sign_is_pointed_out(make, capsys):
    make("a", 100), make("b", 0)
    assert gate("--tolerance", "2") == 0
    assert "If you meant a percentage, write 2% or 0.02." in capsys.readouterr().out
    assert status("--at-most", "ok=5") == status("--at-least", "ok=80") == 2
    assert "such as 0.8 or 80%, and not 5." in capsys.readouterr().err


def test_a_score_in_another_case_is_named(make, tmp_path):
    (tmp_path / "a.csv").write_text("key,score.OK\n0,1\n")
    compared = evalckpt.compare("a.csv", make("b", 1, size=1))
    assert compared.regressions() and "Only one of the runs has: OK, ok." in compared.notes


def test_giving_up_does_not_look_good_where_lower_is_better(make, capsys):
    scored("a", lambda n: n < 2 if n < 4 else GIVE_UP, lower=True).export("a.csv")
    old = scored("old", lambda n: n % 2 == 0, lower=True)
    assert status("--at-most", "s=0.1") == 1
    assert 's is 95.0% when "yes" is counted for the 36 results' in capsys.readouterr().out
    for new in ("a", "a.csv"):
        compared = evalckpt.compare(old, new)
        assert "is worse than old on s (95.0% against 50.0%)" in compared.verdict
        assert 'Giving up counts as "yes" for s, since lower is better.' in compared.notes
