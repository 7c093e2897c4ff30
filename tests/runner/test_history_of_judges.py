"""Any history of edits to a rubric and a baseline, crashes, unreadable replies and merges ends with
the verdicts of a fresh run. No readable reply is paid for twice, and the task is not run again."""

import itertools
import re
import shutil
import tempfile
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

import evalckpt
from evalckpt.cli.main import main
from tests.rigs.histories import run_histories

pytestmark = pytest.mark.usefixtures("empty_project")

KEYS = [0, 1, 2]
HISTORY = ContextVar("history")  # out of the sight of inspection
calls = st.none() | st.integers(0, 5)


class Crash(KeyboardInterrupt):
    pass


def task(key):
    HISTORY.get().pay(key)
    return f"size {key}"


def judge(prompt):
    history = HISTORY.get()
    number = next(history.calls)
    if number == history.crash:
        raise Crash
    if number == history.unreadable:
        return "That is hard to say."
    history.pay(prompt)
    a, b = re.findall(r"size (\d)", prompt)
    return f"Verdict: {'A' if (a > b) == ('larger' in prompt) else 'B'}"


class History(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.path, self.numbers = self.folder / "run", itertools.count()
        self.paid, self.paid_twice, self.wanted, self.baseline = set(), [], "larger", {}
        for key in KEYS:
            self.change_the_baseline(key, 1)

    def pay(self, call):
        self.paid_twice += [call] * (call in self.paid)
        self.paid.add(call)

    @rule(key=st.sampled_from(KEYS), size=st.integers(0, 2))
    def change_the_baseline(self, key, size):
        self.baseline[key] = size
        shutil.rmtree(self.folder / "baseline", ignore_errors=True)
        task = {key: f"size {size}" for key, size in self.baseline.items()}.get
        evalckpt.evaluate(self.folder / "baseline", list(self.baseline), task, key=int, version=1)

    @rule(wanted=st.sampled_from(["larger", "smaller"]))
    def edit_the_rubric(self, wanted):
        self.wanted = wanted

    @precondition(lambda self: self.path.exists())
    @rule()
    def merge(self):
        merged = self.folder / str(next(self.numbers))
        main(["merge", str(merged), str(self.path)])
        self.path = merged

    @rule(crash=calls, unreadable=calls)
    def start(self, crash, unreadable):
        HISTORY.set(self)
        self.calls, self.crash, self.unreadable = itertools.count(), crash, unreadable
        scorer = evalckpt.Judge(judge, f"Which is {self.wanted}?", against=self.folder / "baseline")
        with suppress(Crash):
            evalckpt.evaluate(self.path, KEYS, task, scorers={"better": scorer}, key=int)
        assert not self.paid_twice
        scores = {key: r.scores.get("better") for key, r in evalckpt.open_run(self.path).items()}
        for key, score in scores.items():
            size = self.baseline[key]
            right = 0.5 if key == size else float((key > size) == (self.wanted == "larger"))
            assert score == right or (score is None and (crash, unreadable) != (None, None))

    def teardown(self):
        try:
            self.start(None, None)
        finally:
            shutil.rmtree(self.folder)


def test_any_history_of_a_judge_ends_like_a_fresh_run():
    run_histories(History, 0, 12, steps=15)
