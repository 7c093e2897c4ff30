"""After an edit, `on_change="update"` pays only for the calls that differ."""

import time
from pathlib import Path

import pytest

import evalckpt
from evalckpt import ConfigMismatch
from evalckpt.cli.main import main
from tests.rigs.evals import outputs

TWO_STEPS = """
    SUFFIX = ""

    def ask(prompt):
        return pay(prompt)

    def task(n):
        return [step("ask", ask, f"a{n}"), step("ask", ask, f"b{n}"), SUFFIX]
"""
JUDGED = (
    TWO_STEPS
    + """
    def grade(first):
        return pay("judge")

    def judge(n, output):
        return step("grade", grade, output[0]) + 0
"""
)


def test_only_the_calls_that_differ_are_made(edited, capsys):
    assert edited.write(TWO_STEPS).pays([0, 1]) == ["a0", "b0", "a1", "b1"]
    assert edited.set(SUFFIX="!").pays([0, 1]) == []
    assert "4 calls replayed, 0 made." in capsys.readouterr().err
    assert edited.edit('f"b{', 'f"c{').pays([0, 1]) == ["c0", "c1"]
    assert "2 calls replayed, 2 made." in capsys.readouterr().err
    run = edited.edit('f"c{', 'f"b{').set(SUFFIX="?").run([0, 1])
    assert outputs(run) == {0: [1, 2, "?"], 1: [3, 4, "?"]} and run.earlier_outputs == 0
    assert (run[0].usage, run.usage) == ({"calls": 2}, {"calls": 6})


def test_a_parser_that_raised_is_mended_at_no_cost(edited):
    assert edited.write(TWO_STEPS).edit("SUFFIX]", "1 / 0]").run().counts.failed == 1
    assert edited.edit("1 / 0", "1 / 1").pays() == []


def test_a_replayed_answer_that_the_new_code_chokes_on_is_asked_for_again(edited):
    edited.write(TWO_STEPS).run()
    edited.edit('step("ask", ask, f"a{n}")', '1 / (step("ask", ask, f"a{n}") - 1)')
    assert edited.run().counts.failed == 1 and edited.paid == []
    assert edited.run()[0].output[:2] == [1 / 2, 4]


CALLED = {
    "its code": ("def ask(): return pay('old')\ndef task(n): return step('s', ask)"),
    "a helper": "def helper(): return 'old'\ndef task(n): return step('s', lambda: pay(helper()))",
    "a global": "MODEL = 'old'\ndef task(n): return step('s', lambda: pay(MODEL))",
    "a closure": "def task(n):\n  prompt = 'old'\n  return step('s', lambda: pay(prompt))",
    "a default": "def task(n): return step('s', lambda prompt='old': pay(prompt))",
    "a partial": "import functools\ndef task(n): return step('s', functools.partial(pay, 'old'))",
    "an address": """
        def task(n):
            url = "http://a.test/" + "old"
            return step("s", lambda: pay(url))
    """,
    "a word that looks harmless": """
        def task(n):
            query = dict.fromkeys(["token", "url"], "old")
            return step("s", lambda: pay(str(query)))
    """,
    "an object's state": """
        class Agent:
            def __init__(self): self.messages = []
            def hear(self, text): self.messages.append(text)
            def turn(self):
                self.messages.append(pay(self.messages[0]))
                return self.messages[-1]
        def task(n):
            (agent := Agent()).hear("old")
            return step("s", agent.turn)
    """,
    "a long list that grows": """
        def task(n):
            words = ["word"] * 30_000
            step("s", lambda: len(words))
            words.append("old")
            return step("s", lambda: pay(words[-1]))
    """,
    "an argument's method": """
        import dataclasses
        @dataclasses.dataclass
        class Prompt:
            n: int
            def render(self): return "old"
        def ask(prompts): return pay(prompts[0].render())
        def task(n): return step("s", ask, [Prompt(n)])
    """,
}


@pytest.mark.parametrize("source", CALLED.values(), ids=CALLED)
def test_a_step_is_made_again_exactly_when_its_function_differs(edited, source):
    edited.write(source).edit("def task(n):", "def work(n):")
    edited.source += "\ndef task(n): return work(n), 'parsed'\n"
    assert len(edited.pays()) == 1
    assert edited.edit("parsed", "parsed otherwise").pays() == []
    (paid,) = edited.edit("old", "new").pays()
    assert "new" in paid


def test_what_was_state_or_harmless_at_the_start_costs_nothing(edited, monkeypatch):
    edited.write("""
        import os
        URL, CALLS, SUFFIX = "http://a.test:1/v1", [], ""
        class Client:
            count = 0
            def ask(self, prompt):
                self.count += 1
                CALLS.append(prompt)
                return pay(prompt), URL[:0], os.environ["MY_API_KEY"][:0], len(CALLS) * 0
        client = Client()
        def task(n):
            return step("ask", client.ask, n), step("ask", lambda: client.ask(n)), SUFFIX
    """)
    monkeypatch.setenv("MY_API_KEY", "first")
    assert len(edited.pays([0, 1, 2])) == 6
    monkeypatch.setenv("MY_API_KEY", "second")
    assert edited.edit(":1/", ":2/").edit(', ""\n', ', "!"\n').pays([2, 1, 0]) == []


READERS = {
    "plainly": 'open("prompt.txt").read()',
    "by a name that is worked out": 'read("prompt")',
    "through a cache": 'cached("prompt")',
}


@pytest.mark.parametrize("reading", READERS.values(), ids=READERS)
def test_a_step_rests_on_the_files_that_it_reads(edited, reading):
    edited.write(f"""
        import functools
        SUFFIX = ""
        def read(name): return open("".join(reversed(f"{{name}}.txt"[::-1]))).read()
        @functools.cache
        def cached(name): return open("".join(reversed(f"{{name}}.txt"[::-1]))).read()
        def ask(): return pay({reading})
        def task(n):
            return step("ask", ask), step("other", pay, "other"), read("labels"), SUFFIX
    """)

    def save(**texts):
        for name, text in texts.items():
            Path(f"{name}.txt").write_text(text)
        time.sleep(0.02)

    save(prompt="old", labels="old")
    assert edited.pays([0, 1]) == ["old", "other"] * 2
    assert edited.set(SUFFIX="!").pays([0, 1]) == []
    save(prompt="new")  # No call of this revision has opened it.
    assert edited.pays([0, 1]) == ["new"] * 2
    save(labels="new")
    assert edited.pays([0, 1]) == ["new"] * (2 if "cached" in reading else 0)


def test_an_edited_step_still_replays_those_inside_it(edited, capsys):
    edited.write("""
        SUFFIX = ""
        def outer(n): return [step("ask", pay, "p"), step("ask", pay, "p"), "old"]
        def task(n): return step("outer", outer, n), SUFFIX
    """).run()
    run = edited.set(SUFFIX="!").run()
    assert [(s.name, s.depth) for s in run[0].steps] == [("outer", 0), ("ask", 1), ("ask", 1)]
    assert edited.edit("old", "new").run()[0].output == ([1, 2, "new"], "!")
    assert capsys.readouterr().err.count("2 calls replayed, 0 made.") == 2


@pytest.mark.parametrize("change", [{"config": 2}, {"version": 2}, {"watch": ["seen"]}])
def test_a_change_of_what_stands_for_the_unseen_replays_nothing(edited, change):
    Path("seen").write_text("weights")
    edited.write(JUDGED).run()
    with pytest.raises(ConfigMismatch) as raised:
        edited.set(SUFFIX="!").run(on_change="refuse", **change)
    assert '"update"' not in str(raised.value)
    assert edited.pays(**change) == ["a0", "b0", "judge"]


def test_the_refusal_offers_an_update_first_where_there_are_steps(edited, tmp_path):
    edited.write(TWO_STEPS).run()
    with pytest.raises(ConfigMismatch, match=r'(?s)Pass on_change="update".*"restart".*"keep"'):
        edited.set(SUFFIX="!").run(on_change="refuse")
    edited.path = tmp_path / "plain"
    edited.write("SUFFIX = ''\ndef task(n): return pay(n), SUFFIX").run()
    with pytest.raises(ConfigMismatch) as raised:
        edited.set(SUFFIX="!").run(on_change="refuse")
    assert '"update"' not in str(raised.value)


def test_a_restart_is_afresh_and_a_later_update_builds_on_it(edited):
    edited.write(JUDGED).run()
    assert edited.set(SUFFIX="!").pays(on_change="restart") == ["a0", "b0", "judge"]
    assert edited.set(SUFFIX="?").run()[0].output == [4, 5, "?"] and edited.paid == []


@pytest.mark.parametrize("on_change", ["refuse", "update"])
def test_an_update_that_is_cut_short_goes_on(edited, on_change):
    edited.write(TWO_STEPS).run([0, 1, 2])
    assert edited.edit('f"b{', 'f"c{').interrupted("c1", [0, 1, 2]) == ["c0"]
    assert edited.pays([0, 1, 2], on_change=on_change) == ["c1", "c2"]


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize("under", ["", "!"], ids=["the lender", "the borrower"])
def test_what_a_rerun_threw_away_is_never_replayed(edited, under, merged):
    edited.write(JUDGED).run([0, 1])
    edited.set(SUFFIX="!").run([0, 1])
    assert edited.set(SUFFIX=under).interrupted("b0", [0, 1], rerun=True, only=[0]) == ["a0"]
    edited.set(SUFFIX="" if under else "!").run([0, 1])
    if merged:
        main(["merge", "merged", "run"])
        edited.path = Path("merged")
    run = edited.set(SUFFIX="?").run([0, 1])
    assert outputs(run) == {0: [7, 8, "?"], 1: [4, 5, "?"]} and edited.paid == ["b0", "judge"]


def test_a_rerun_after_a_restart_leaves_the_earlier_steps_to_be_replayed(edited):
    edited.write(TWO_STEPS).run()
    edited.set(SUFFIX="!").run(on_change="restart")
    edited.run(on_change="restart", rerun=True)
    edited.set(SUFFIX="").run()
    assert edited.set(SUFFIX="?").run()[0].output == [1, 2, "?"]


def test_an_output_that_comes_out_the_same_keeps_its_scores(edited):
    edited.write("""
        SUFFIX = ""
        def task(n): return n and SUFFIX
        def judge(n, output): return evalckpt.Score(pay(n), "why")
    """).run([0, 1])
    run = edited.set(SUFFIX="!").run([0, 1])
    assert edited.paid == [1] and (run[0].scores, run[0].explanations) == (
        {"judge": 1},
        {"judge": "why"},
    )
    assert run.usage == {"calls": 3} and edited.pays([0, 1], config="new") == []
    assert edited.interrupted(0, [0, 1], config="new", rescore=True) == []
    assert edited.set(SUFFIX="?").pays([0, 1], config="new") == [0, 1]


def test_an_edit_to_how_a_judge_is_read_costs_no_call(edited):
    edited.write(JUDGED).run()
    run = edited.edit("+ 0", "+ 10").run(on_change="refuse")
    assert (run[0].scores, edited.paid, run.usage) == ({"judge": 13}, [], {"calls": 3})
    assert edited.edit('pay("judge")', 'pay("judge!")').pays() == ["judge!"]
    assert edited.pays(rescore=True) == ["judge!"]
    assert edited.edit("+ 10", "+ 20").run()[0].scores == {"judge": 25}
    edited.source += "judge = evalckpt.Scorer(judge, config='larger')"
    assert edited.pays() == ["judge!"]


def test_two_scorers_that_ask_alike_are_separate_samples(edited):
    edited.write(JUDGED).run()
    judge = lambda n, output: evalckpt.step("grade", pay, "judge")  # noqa: E731, F821
    run = edited.run(scorers={"one": judge, "other": judge})
    assert run[0].scores == {"one": 4, "other": 5}


def test_under_a_version_a_judges_steps_serve_only_the_same_output(edited):
    edited.write("""
        SUFFIX = ""
        def task(n): return SUFFIX
        def grade(n, output): return step("a", lambda: pay(output)) + step("b", pay, "b")
        judge = evalckpt.Scorer(grade, version=1)
    """)
    assert edited.interrupted("b") == [""] and edited.pays() == ["b"]
    assert edited.set(SUFFIX="!").pays() == ["!", "b"]


def test_a_merged_run_updates_and_reads_as_its_parts_would(edited):
    for index in range(2):
        edited.path = Path(f"part{index}")
        edited.write(JUDGED).run(range(6), shard=(index, 2))
    main(["merge", "merged", "part0", "part1"])
    edited.path = Path("merged")
    run = edited.set(SUFFIX="!").edit("+ 0", "+ 1").run(range(6))
    assert edited.paid == [] and (run.counts.done, run.usage) == (6, {"calls": 18})
    for result in (*run.revisions[0].values(), *run.values()):
        assert [step.output for step in result.steps] == result.output[:2]
        assert len(result.score_steps["judge"]) == 1


def test_an_update_in_a_bucket_pays_for_nothing(edited, bucket, path):
    keywords = {"storage_options": bucket.options, "workers": 3}
    edited.write(JUDGED).url = url = bucket.url()
    edited.run(range(3), **keywords)
    assert edited.set(SUFFIX="!").pays(range(3), **keywords) == []
    first = evalckpt.open_run(f"{url}@1", storage_options=bucket.options)
    assert first[0].output[2] == "" and len(first[0].steps) == 2


def test_scores_are_kept_also_when_the_scorers_are_not_given(edited):
    edited.write(JUDGED).run()
    run = edited.edit("SUFFIX]", "SUFFIX.strip()]").run(scorers=None)
    assert (run[0].scores, run.state, edited.paid) == ({"judge": 3}, "complete", [])
