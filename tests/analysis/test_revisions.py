"""The settings that a run has had, and the steps of its results."""

import json
import pickle
import shutil
from pathlib import Path

import pytest

import evalckpt
from evalckpt.cli.main import main
from tests.rigs.evals import outputs
from tests.rigs.needs import ROOT

SOURCE = """
    SHIFT = 0
    def task(n): return n + SHIFT
    def judge(n, output): return output > 1
"""


@pytest.fixture
def run(edited):
    edited.write(SOURCE).run(range(3))
    edited.set(SHIFT=1).run(range(4))
    edited.set(SHIFT=2).run(range(4), config={"model": "b"}, on_change="restart")
    return edited.set(SHIFT=1).run(range(4))


def test_revisions_keep_their_numbers_and_say_what_changed(run):
    assert [list(outputs(one).values()) for one in run.revisions] == [
        [0, 1, 2],
        [1, 2, 3, 4],
        [2, 3, 4, 5],
    ]
    changed = ["task: SHIFT (changed)"]
    assert [one.changes for one in run.revisions] == [
        [],
        changed,
        ["model: (not set) -> 'b'", *changed],
    ]
    assert [one.state for one in run.revisions] == ["complete"] * 3
    assert run.revisions[2].path == f"{run.path}@3" and run.revisions[2].config == {"model": "b"}
    assert "changed: task: SHIFT" in repr(run.revisions[1])


def test_a_revision_is_named_wherever_a_run_is(run, capsys):
    assert evalckpt.compare("run@1", "run@3").scores["judge"].better == [0, 1]
    for command in ("compare run@1 run@2", "verify run@1", "export run@3 third.jsonl"):
        assert main(command.split()) == 0
    assert [
        json.loads(line)["output"] for line in Path("third.jsonl").read_text().splitlines()
    ] == [2, 3, 4, 5]
    assert main(["merge", "first", "run@1"]) == 0
    assert outputs(evalckpt.open_run("first")) == {0: 0, 1: 1, 2: 2}
    assert outputs(evalckpt.open_run("first@3")).items() <= outputs(run.revisions[2]).items()
    assert outputs(evalckpt.open_run("first@1")) == {0: 0, 1: 1, 2: 2}
    capsys.readouterr()
    main(["status", "run@1"])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0].startswith("run@1: 3 of 3 done")
    (present,) = [line for line in lines if line.startswith("run@2 (present) ")]
    assert present.endswith(" 4 0.7500 task: SHIFT (changed)")


def test_a_revision_that_is_not_there_is_refused_and_a_folder_of_that_name_wins(run):
    for number in (0, 4):
        with pytest.raises(evalckpt.NotARun, match="has 3 revisions"):
            evalckpt.open_run(f"run@{number}")
    evalckpt.evaluate("run@1", ["other"], str)
    assert len(evalckpt.open_run("run@1")) == 1


@pytest.mark.slow
def test_resume_goes_on_with_a_revisions_own_command(script, endpoint):
    (script.folder / "d.csv").write_text("q\na\nb\n")
    command = ["run", "run", "--data", "d.csv", "--model", "m", "--base-url", endpoint.url]
    script.evalckpt(*command, "--prompt", "one {q}", "--limit", 1)
    script.evalckpt(*command, "--prompt", "two {q}", "--on-change", "update")
    script.evalckpt("resume", "run@1", "--all")
    assert [*outputs(evalckpt.open_run(script.folder / "run")).values()] == ["ONE A", "ONE B"]
    assert len(endpoint.requests) == 4


def test_done_failed_and_unfinished_examples_have_their_steps(edited):
    edited.write("""
        def task(n):
            step("first", pay, f"a{n}")
            step("outer", lambda: [step("inner", pay, f"b{n}"), 1 / n])
            return step("last", pay, f"c{n}")
    """).interrupted("c2", range(4))
    run = evalckpt.open_run("run")
    assert [(result.status, [step.name for step in result.steps]) for result in run.values()] == [
        ("failed", ["first", "inner"]),
        ("done", ["first", "outer", "inner", "last"]),
        ("pending", ["first", "outer", "inner"]),
        ("pending", []),
    ]
    first = run[1].steps[0]
    assert (first.output, first.usage, first.messages) == (3, {"calls": 1}, None)
    assert 0 <= first.seconds <= run[1].seconds
    copies, steps = (
        [pickle.dumps(result) for result in run.values()],
        [r.steps for r in run.values()],
    )
    main(["merge", "merged", "run"])
    shutil.rmtree("run")
    assert [pickle.loads(copy).steps for copy in copies] == steps
    assert [result.steps for result in evalckpt.open_run("merged").values()] == steps


def test_a_result_has_only_the_steps_of_its_last_try(edited, short_pauses):
    edited.write("def task(n): return 1 / (step('ask', pay, n) - 1)")
    assert [step.output for step in edited.run(retries=1)[0].steps] == [2]


def test_the_steps_of_a_run_of_format_1_can_be_read():
    run = evalckpt.open_run(ROOT / "tests/golden/format-1/every-record")
    assert [(step.name, step.output) for step in run["a"].steps] == [("ask", "SAY A")]
    assert [len(result.steps) for result in run.results() if result.key == 1] == [1, 1]
