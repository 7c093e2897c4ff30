"""Any history of edits, crashes and damage ends like a fresh run, with the fewest calls."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import evalckpt

keys = st.integers(0, 5)
small = st.integers(0, 2)


class Crash(BaseException):
    pass


class History(RuleBasedStateMachine):
    """The model is two sets: the outputs that a run holds, and the scores of each."""

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.path = self.folder / "run"
        self.dataset = {key: {"id": key, "question": 0, "answer": 0} for key in range(3)}
        self.config, self.scorer, self.repeats = 0, 0, 1
        self.outputs = {}  # (config, key, question, repeat): its call's number
        self.scores = set()  # (the call's number, answer, scorer)
        self.calls = 0

    def evaluate(self, path, form=list, crash_at=None, **keywords):
        made, scored = self.made, self.scored = [], []

        def task(example):
            if len(made) == crash_at:
                raise Crash
            context = evalckpt.current()
            made.append((self.config, context.key, example["question"], context.repeat))
            context.metadata["call"] = self.calls + len(made)
            return list(made[-1])

        def scorer(example, output):
            scored.append((tuple(output), example["answer"], self.scorer))
            return sum(output) + 10 * example["answer"] + 100 * self.scorer

        return evalckpt.evaluate(
            path,
            (form if self.dataset else list)(self.dataset.values()),
            task,
            scorers={"s": evalckpt.Scorer(scorer, version=self.scorer)},
            config=self.config,
            version=1,
            key="id",
            inputs=["question"],
            repeats=self.repeats,
            on_change="restart",
            progress=False,
            **keywords,
        )

    def wanted(self):
        return [
            (self.config, key, row["question"], repeat)
            for key, row in self.dataset.items()
            for repeat in range(self.repeats)
        ]

    def score_of(self, output):
        return self.outputs.get(output), self.dataset[output[1]]["answer"], self.scorer

    @rule(form=st.sampled_from([list, iter]), crash_at=st.none() | small)
    def resume(self, form, crash_at, **keywords):
        missing = [output for output in self.wanted() if output not in self.outputs]
        unscored = [o for o in self.wanted() if self.score_of(o) not in self.scores]
        if crash_at is not None and crash_at < len(missing):
            with pytest.raises(Crash):
                self.evaluate(self.path, form, crash_at, **keywords)
            unscored = unscored[: unscored.index(missing[crash_at])]
        else:
            self.evaluate(self.path, form, **keywords)
        assert self.made == missing[:crash_at]
        assert [output for output, _, _ in self.scored] == unscored
        self.outputs.update((o, self.calls + n) for n, o in enumerate(self.made, 1))
        self.scores.update(map(self.score_of, unscored))
        self.calls += len(self.made)

    @precondition(lambda self: self.dataset)
    @rule(crash_at=st.none() | small)
    def rerun(self, crash_at):
        self.resume(list, None)  # An unfinished rerun would be finished, not begun again.
        slots = {(config, key, repeat) for config, key, _, repeat in self.wanted()}
        self.outputs = {o: n for o, n in self.outputs.items() if (o[0], o[1], o[3]) not in slots}
        self.resume(list, crash_at, rerun=True)
        self.resume(list, None)

    @rule(key=keys, question=small, answer=small)
    def edit_or_add(self, key, question, answer):
        self.dataset[key] = {"id": key, "question": question, "answer": answer}

    @rule(key=keys)
    def remove(self, key):
        self.dataset.pop(key, None)

    @rule()
    def reorder(self):
        self.dataset = dict(reversed(self.dataset.items()))

    @rule(scorer=small)
    def change_scorer(self, scorer):
        self.scorer = scorer

    @rule(config=small)
    def change_config(self, config):
        self.config = config

    @rule(repeats=st.integers(1, 2))
    def change_repeats(self, repeats):
        self.repeats = repeats

    @precondition(lambda self: self.path.exists())
    @rule(choice=st.integers(0, 999))
    def damage_a_record(self, choice):
        lines = [
            (file, line)
            for file in sorted(self.path.glob("log/*"))
            for line in file.read_bytes().splitlines()
            if b"\0" not in line
        ]
        file, line = lines[choice % len(lines)]
        file.write_bytes(file.read_bytes().replace(line, line[:-9] + bytes(9)))
        record = json.loads(line)
        if record["kind"] == "output":
            call = record["metadata"]["call"]
            self.outputs = {output: n for output, n in self.outputs.items() if n != call}
        if record["kind"] == "score":
            for other in (json.loads(line) for _, line in lines):
                if other["kind"] == "output" and other["id"] == record["of"]:
                    scorer, answer = divmod((record["value"] - sum(other["output"])) // 10, 10)
                    self.scores.discard((other["metadata"]["call"], answer, scorer))

    @invariant()
    def no_output_is_stale(self):
        if self.path.exists():
            run = evalckpt.open_run(self.path)
            for result in run.filter(lambda result: result.status == "done").results():
                assert self.outputs[tuple(result.output)] == result.metadata["call"]
                assert result.output[:2] == [run.config, result.key]
                assert result.input is None or result.input["question"] == result.output[2]

    def teardown(self):
        try:
            self.resume(list, None)
            fresh = self.evaluate(self.folder / "fresh")
            assert list(evalckpt.open_run(self.path).results()) == list(fresh.results())
        finally:
            shutil.rmtree(self.folder)


TestHistory = History.TestCase
TestHistory.settings = settings(max_examples=80, stateful_step_count=25)
