"""What it costs to see what a task depends on."""

import copy
import importlib
import json
import sys
import time
from pathlib import Path
from statistics import median
from timeit import timeit
from typing import Any

from workload import Workload

import evalckpt

work = Workload()
folder = Path(work.case.folder)
folder.mkdir(exist_ok=True)

MODULE = """
import re
import time
from dataclasses import dataclass

import part{following}

PROMPT = "Part {number}: answer {{}}"
SETTINGS = {{"model": "small", "temperature": 0.0, "stop": ["END"], "timeout": 30}}


@dataclass
class Parser:
    pattern: str = r"\\d+"

    def parse(self, text):
        found = re.findall(self.pattern, text)
        return found[-1] if found else text.strip()


parser = Parser()


def build(question):
    return [SETTINGS["model"], SETTINGS["stop"], PROMPT.format(question)]


def solve(question):
    answer = parser.parse(build(question)[-1])
    return answer if question else part{following}.solve(question)
"""
UNUSED = """

def report{}(rows):
    began, lines = time.time(), []
    for row in sorted(rows, key=lambda row: row["score"]):
        lines.append(f"{{row['id']:>8}} {{row['score']:.2f}}")
    return began, "\\n".join(lines)
"""


def seconds_to_start(task: Any, name: str) -> float:
    started = time.perf_counter()
    evalckpt.evaluate(folder / name, ["1 + 1"], task, limit=0)
    return time.perf_counter() - started


def beyond_an_empty_task(task: Any) -> float:
    seconds_to_start(len, "first")
    return seconds_to_start(task, "measured") - seconds_to_start(len, "empty")


def modules() -> float:
    """50 modules of 70 lines. The task reaches three functions and five values of each."""
    for number in range(50):
        text = MODULE.format(number=number, following=(number + 1) % 50)
        (folder / f"part{number}.py").write_text(text + "".join(map(UNUSED.format, range(5))))
    sys.path.insert(0, str(folder))
    return beyond_an_empty_task(importlib.import_module("part0").solve)


def large_value() -> float:
    weights = bytes(range(256)) * (1 << 22)
    return beyond_an_empty_task(lambda example: weights[: len(example)])


def one_pass() -> float:
    from hashlib import sha256

    weights = bytes(range(256)) * (1 << 22)
    return timeit(lambda: sha256(weights), number=1)


def afterwards() -> float:
    """How much longer copying and opening take once `evaluate` has returned, as a ratio."""
    tree = {str(n): list(range(20)) for n in range(50)}

    def chores() -> None:
        copy.deepcopy(tree)
        for _ in range(50):
            open(__file__, "rb").close()

    def cost() -> float:
        """Against plain arithmetic, since the machine's speed drifts."""
        pairs = [
            (timeit(chores, number=5), timeit("sum(range(9999))", number=50)) for _ in range(99)
        ]
        return median(ours / plain for ours, plain in pairs)

    before = cost()
    evalckpt.evaluate(folder / "run", range(9), lambda n: len(Path(__file__).read_text()))
    return cost() / before


print(json.dumps({"seconds": globals()[work.case.do]()}))
