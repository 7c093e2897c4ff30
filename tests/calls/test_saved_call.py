"""What the one saved call promises to every adapter."""

import pytest

import evalckpt
from evalckpt import step
from evalckpt.store.read.replays import Replays

AGENT = """
    PROMPT = "a"
    SUFFIX = ""

    def ask(prompt):
        return pay(prompt + SUFFIX)

    def task(n):
        return step("first", ask, "same"), step("second", lambda prompt: pay(prompt), PROMPT)
"""


@pytest.mark.parametrize(
    ("edit", "keywords", "reason"),
    [
        ({"PROMPT": "b"}, {}, "3 (new or changed arguments)"),
        ({"SUFFIX": "!"}, {}, "3 (the function was edited)"),
        ({}, {"config": {"model": "other"}}, "6 (made with other settings)"),
    ],
)
def test_an_update_says_why_it_has_paid_for_calls(edited, capsys, edit, keywords, reason):
    edited.write(AGENT).run(range(3))
    assert "Not replayed" not in capsys.readouterr().err
    edited.set(**edit).run(range(3), **keywords)
    assert f"Not replayed: {reason}.\n" in capsys.readouterr().err


def test_a_new_run_never_looks_for_saved_steps(path, monkeypatch):
    monkeypatch.delattr(Replays, "usable")
    run = evalckpt.evaluate(path, range(3), lambda n: step("square", pow, n, 2))
    assert [result.output for result in run.results()] == [0, 1, 4]


def test_a_step_that_the_task_has_retried_is_replayed(edited):
    edited.write("""
        SUFFIX = ""

        def flaky():
            if pay("ask") == 1:
                raise ConnectionError
            return "answer"

        def task(n):
            try:
                return step("ask", flaky) + SUFFIX
            except ConnectionError:
                return step("ask", flaky) + SUFFIX
    """)
    assert edited.pays() == ["ask", "ask"]
    assert edited.set(SUFFIX="!").pays() == []
