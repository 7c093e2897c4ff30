"""Usage: python -m tests.golden.make FOLDER. Writes the golden runs of the present format.

Run it once for each new format version. The runs of a released one are never made again.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import evalckpt
from evalckpt.analysis.plain import to_plain
from evalckpt.cli.main import main
from evalckpt.records.encoding import digest
from tests.rigs.endpoint import Endpoint
from tests.rigs.provider import Provider

ABOUT = "evalckpt.store.write.journal._about"  # It would store the name of the machine.
AGENT_RUNS = [{"SUFFIX": ""}, {"SUFFIX": "!"}, {"SUFFIX": "!", "RERUN": "1", "BATCH": "1"}]
SHUFFLED = [2, 0, 3, 1]
# Compiled under a name of its own, so that tracebacks hold no path of the machine.
TASK = """
import evalckpt

PROMPT = "Say {}"
MAX_TOKENS = 5
FAULTS = {}
CALLS = []

def ask(prompt):
    return evalckpt.Output(prompt.upper(), usage={"tokens": MAX_TOKENS})

def task(example):
    CALLS.append(example["question"])
    answer = evalckpt.step("ask", ask, PROMPT.format(example["question"]))
    evalckpt.current().metadata["turns"] = 1
    if example["question"] in FAULTS:
        raise FAULTS[example["question"]]
    return answer * (5000 if example["question"] == "long" else 1)

def judge(example, output):
    hit = example["answer"] in output
    share = 1 / len(example["answer"])
    return {"hit": evalckpt.Score(hit, "why", usage={"tokens": 1}), "share": share}
"""


def load_task():
    import linecache

    linecache.cache["task.py"] = (len(TASK), None, TASK.splitlines(keepends=True), "task.py")
    namespace = {"__name__": "task"}
    exec(compile(TASK, "task.py", "exec"), namespace)
    return SimpleNamespace(**namespace)


def examples(answer="A"):
    questions = {"a": "a", 1: "long", "1": "fails", "unscorable": "é", "last": "interrupted"}
    answers = {"a": answer, "unscorable": ""}
    return [{"id": k, "question": q, "answer": answers.get(k, "X")} for k, q in questions.items()]


def evaluate(path, module, rows, **keywords):
    keywords = {"config": {"model": "m", "stop": ("\n",)}, "repeats": 2, **keywords}
    scorers = {"judge": module.judge}
    return evalckpt.evaluate(
        path, rows, module.task, scorers=scorers, key="id", inputs=["question"], **keywords
    )


def every_record(path):
    module = load_task()
    evaluate(path, module, iter(examples()), limit=1, config={"model": "old"})
    module.FAULTS.update(fails=ValueError, interrupted=SystemExit)
    for keywords in ({"on_change": "keep", "custom": {"note": "golden"}}, {}):
        with contextlib.suppress(SystemExit):
            evaluate(path, module, examples(), **keywords)
    evaluate(path, module, examples("B"), only=[1], rerun=True)
    evaluate(path, module, examples("B"), only=["a"], rescore=True)


def every_value(path):
    from PIL import Image

    from tests.records.test_values import LATER_VALUES, VALUES

    with evalckpt.PerExampleCheckpointer(path) as checkpointer:
        for key, value in enumerate([*VALUES, *LATER_VALUES, Image.new("P", (2, 2), 3)]):
            checkpointer.save(key, value, scores={"given": key})


def packed(path):
    for keys in (sorted(SHUFFLED), SHUFFLED):
        evalckpt.evaluate(path, keys, lambda n: f"{n}" * 20_000, key=int, version=1)


def voted(path):
    """Repeats of a ready scorer, with every kind of reading and one malformed target."""
    said = [
        "The answer is 4.",
        "It comes to 5",
        "The answer is 5. No, the answer is 4.",
        "No idea.",
    ]
    evalckpt.evaluate(
        path,
        [{"id": n, "t": target} for n, target in enumerate([4, 5, "n/a"])],
        lambda example: said[evalckpt.current().repeat],
        scorers={"m": evalckpt.Match("number", "t")},
        key="id",
        repeats=4,
        version=1,
    )


def imported(path):
    """A table's outputs, which a task has taken over and which have a metric."""
    rows = [{"id": n, "question": "q" * n} for n in range(1, 4)]
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "table.csv")
        lines = [f"{row['id']},{row['question']},{row['question'].upper()}" for row in rows]
        table.write_text("\n".join(["id,question,output", *lines]))
        main(["import", str(table), str(path), "--key", "id", "--output", "output"])
    letters = evalckpt.Metric(
        lambda results: sum(len(result.output) for result in results), lower_is_better=True
    )
    evalckpt.evaluate(path, rows, str, key="id", version=1, metrics={"letters": letters})


def judge_until_decided(path):
    judge = evalckpt.Judge(lambda prompt: "It is fine.\nVerdict: 4", "How good?", scale=(1, 5))
    until = evalckpt.Until(within=2)
    return evalckpt.evaluate(
        path, range(9), str, scorers={"judge": judge}, key=int, version=1, until=until
    )


def labelled(path):
    """A judge's marks, one label, one label that was taken back, and a decision."""
    first, second = [key for key, one in judge_until_decided(path).items() if one.scores][:2]
    evalckpt.label(path, "judge", {first: 3, second: 1}, notes={first: "too kind"})
    evalckpt.label(path, "judge", {second: None})
    judge_until_decided(path)


def merged(path):
    main(["merge", str(path), str(path.with_name("every-record"))])


def project(path, name="project", environments=({},)):
    """The runs of a project beside this file. The usual one has several modules and a template."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(Path(__file__).with_name(name), folder, dirs_exist_ok=True)
        code = f"import runpy, unittest.mock as m; m.patch({ABOUT!r}, return_value={{}}).start(); "
        code += "runpy.run_path('main.py', run_name='__main__')"
        for added in environments:
            subprocess.run(
                [sys.executable, "-c", code], cwd=folder, env=os.environ | added, check=True
            )
        shutil.copytree(Path(folder, "run"), path, ignore=shutil.ignore_patterns("locks"))


def agent(path):
    with Provider() as endpoint:
        project(path, "agent", [{"OPENAI_BASE_URL": endpoint.url, **one} for one in AGENT_RUNS])
        endpoint.shutdown()


def sdk(path):
    """Recorded requests, of which the last meets an outage."""
    with Endpoint() as endpoint:
        answer = endpoint.answer
        endpoint.answer = lambda body: (503, {}, {}) if "down" in str(body) else answer(body)
        project(path, "sdk", [{"OPENAI_BASE_URL": endpoint.url, "OPENAI_API_KEY": "made-up"}])
        endpoint.shutdown()


def contents(path):
    """All that a reader should find."""
    run = evalckpt.open_run(path)
    results = [
        [
            *(r.key, r.repeat, r.status, digest(r.input), digest(r.output), r.scores),
            *(r.explanations, str(r.error), list(r.score_errors), r.usage, r.metadata),
        ]
        for r in run.results()
    ]
    facts = [run.config, run.custom, run.counts, run.usage, run.earlier_outputs, run.recovery]
    return to_plain([facts, *results])


if __name__ == "__main__":
    about = mock.patch(ABOUT, return_value={"host": "golden"})
    for make in (every_record, every_value, merged):
        folder = Path(sys.argv[1], make.__name__.replace("_", "-"))
        os.makedirs(folder)
        with about:
            make(folder)
        shutil.rmtree(folder / "locks")
        lines = [json.dumps(line) + "\n" for line in contents(folder)]
        folder.with_suffix(".expected").write_text("".join(lines))
    for make in (packed, voted, imported, labelled):
        with about:
            make(Path(sys.argv[1], make.__name__))
        shutil.rmtree(Path(sys.argv[1], make.__name__, "locks"))
    project(Path(sys.argv[1], "project-runs"))
    agent(Path(sys.argv[1], "agent-run"))
    sdk(Path(sys.argv[1], "sdk-run"))
