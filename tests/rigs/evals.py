"""A small eval whose calls are counted outside the library."""

import json
from contextvars import ContextVar

import evalckpt


def rows(count):
    return [{"id": n, "question": f"é{n}?", "answer": f"É{n}?"} for n in range(count)]


def is_correct(example, output):
    return output == example["answer"]


def outputs(run):
    return {key: result.output for key, result in run.items() if result.status == "done"}


def counts(run):
    return run.counts.total, run.counts.done, run.counts.failed, run.counts.pending


def snapshot(folder):
    files = [p for p in folder.rglob("*") if p.is_file() and p.parent.name != "locks"]
    return {str(file): file.read_bytes() for file in files}


def records(folder, kind=None):
    lines = [line for p in sorted(folder.glob("log/*")) for line in p.read_bytes().splitlines()]
    return [r for r in map(json.loads, lines) if kind in (None, r["kind"])]


def uninspected(function):
    """Hide from inspection a function whose code is no part of the run's identity.

    That is a callback, or a task or scorer with a `version`. Inspection would still search all that
    the function can reach, for credentials and state, at each of a long test's thousands of starts.
    Inspection cannot see into a context variable.
    """
    holder = ContextVar("function", default=function)
    return lambda *arguments: holder.get()(*arguments)


class Eval:
    """`calls` has the questions of the last attempt. `faults` maps some to what they raise."""

    def __init__(self, path):
        self.path = path
        self.calls = []
        self.faults = {}

    def task(self, example):
        self.calls.append(example["question"])
        if example["question"] in self.faults:
            raise self.faults[example["question"]]
        return example["question"].upper()

    def __call__(self, examples, **keywords):
        self.calls.clear()
        keywords = {"key": "id", "scorers": {"correct": is_correct}, **keywords}
        return evalckpt.evaluate(self.path, examples, self.task, **keywords)

    def interrupted(self, examples, at, **keywords):
        self.faults[at] = KeyboardInterrupt()
        try:
            self(examples, **keywords)
        except KeyboardInterrupt:
            del self.faults[at]
        else:
            raise AssertionError(f"{at} was never reached")

    def log(self, number=0):
        return sorted(self.path.glob("log/*"))[number]
