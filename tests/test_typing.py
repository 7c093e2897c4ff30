"""What type checkers, `help` and `inspect` are told about the public functions."""

import inspect
import re
import subprocess
import sys
import typing

import pytest

import evalckpt
from evalckpt.runner.arguments import KEYWORDS
from evalckpt.runner.sweeps import SweepKeywords
from tests.rigs.needs import ROOT


def test_the_keywords_of_sweep_match_their_declaration():
    declared = {keyword.name: keyword.type for keyword in KEYWORDS if keyword.name != "config"}
    assert list(SweepKeywords.__annotations__) == list(declared)
    for name, annotation in SweepKeywords.__annotations__.items():
        if name in ("scorers", "metrics", "inputs"):  # These may be functions of the config too.
            assert set(typing.get_args(declared[name])) < set(typing.get_args(annotation))
        else:
            assert getattr(annotation, "__forward_arg__", annotation) == declared[name]


@pytest.mark.parametrize("name", ["evaluate", "aevaluate", "sweep"])
def test_help_and_the_signature_show_every_keyword(name):
    function = getattr(evalckpt, name)
    parameters = inspect.signature(function).parameters
    assert function.__qualname__ == name
    assert inspect.iscoroutinefunction(function) == (name == "aevaluate")
    assert typing.get_type_hints(function)["return"] in (evalckpt.Run, evalckpt.Runs)
    assert all(one.kind is not one.VAR_KEYWORD for one in parameters.values())
    for keyword in KEYWORDS:
        assert f"    {keyword.name}: " in function.__doc__
        assert keyword.name == "config" or parameters[keyword.name].default == keyword.default


def test_what_users_are_handed_has_an_exported_type(tmp_path):
    def task(example):
        return evalckpt.step("same", abs, example)

    runs = evalckpt.sweep(tmp_path, [1, 2], lambda _: task, config={}, key=int, scorers={"s": max})
    assert type(runs) is evalckpt.Runs
    assert type(runs[0].summary()["s"]) is evalckpt.ScoreSummary
    assert type(runs[0][1].steps[0]) is evalckpt.Step
    assert type(evalckpt.compare(runs[0], runs[0])) is evalckpt.Comparison


PROGRAM = """\
import evalckpt
async def main() -> None:
    run: evalckpt.Run = evalckpt.evaluate("r", [1], str, workers=2)
    run = await evalckpt.aevaluate("r", [1], str, workers=2)
    runs: evalckpt.Runs = evalckpt.sweep("r", [1], lambda _: str, config={}, inputs=lambda _: "a")
    evalckpt.evaluate("r", [1], str, wrokers=2)  # wrong
    await evalckpt.aevaluate("r", [1], str, wrokers=2)  # wrong
    await evalckpt.aevaluate("r", [1], str, workers="2")  # wrong
    evalckpt.sweep("r", [1], lambda _: str, config={}, wrokers=2)  # wrong
    evalckpt.sweep("r", [1], lambda _: str, config={}, workers="2")  # wrong
"""


@pytest.mark.slow
def test_mypy_finds_a_misspelled_keyword_and_a_wrong_type(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "user.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "user.py"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    wrong = [n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")]
    assert list(map(int, re.findall(r"user\.py:(\d+): error", output))) == wrong, output
