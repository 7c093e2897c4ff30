"""The work that every contender does: replay recorded GSM8K solutions, and score them."""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

DATA = Path(__file__).parents[2] / "shared/data/gsm8k/example_model_solutions.jsonl"

Example = dict[str, str]


class Case(NamedTuple):
    """What one process is to do. It arrives as JSON, in the only argument."""

    do: str
    folder: str = ""
    examples: int = 0
    workers: int = 1
    task_seconds: float = 0.0
    output_bytes: int = 0  # 0 for the solution as it is
    stop_at: int = 0  # the call at which the process kills itself
    sync_seconds: float = 0.0  # added to each of evalckpt's syncs
    option: str = ""


def number_in(text: str) -> str:
    return text.rpartition("A:")[2].strip().replace(",", "")


def _peak() -> float:
    """In MB. Not getrusage, whose peak starts at that of the parent process."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


class Workload:
    def __init__(self) -> None:
        self.case = Case(**json.loads(sys.argv[1]))
        self.calls = 0
        self.notes: dict[str, float] = {}  # more to report
        self.examples: list[Example] = []
        if not self.case.examples:
            return
        rows = [json.loads(line) for line in DATA.read_bytes().splitlines()]
        templates = [
            {
                "question": row["question"],
                "target": number_in(row["ground_truth"]),
                "solution": row["175b_verification"]["solution"],
            }
            for row in rows
        ]
        self.examples = [
            {"id": f"ex{n:07}", **templates[n % len(rows)]} for n in range(self.case.examples)
        ]
        solutions = "\n".join(template["solution"] for template in templates)
        self._filler = solutions * 4 if self.case.output_bytes else ""

    def answer(self, example: Example) -> str:
        """The model's part, without its delay."""
        self.calls += 1
        if self.case.stop_at:
            # Counted on disk, since the process will not live to report it.
            with open(f"{self.case.folder}.calls", "a") as file:
                file.write(example["id"] + "\n")
            if self.calls >= self.case.stop_at:
                os.kill(os.getpid(), 9)
        if not self.case.output_bytes:
            return example["solution"]
        return f"{example['id']} {self._filler[: self.case.output_bytes]} {example['solution']}"

    def slow_answer(self, example: Example) -> str:
        time.sleep(self.case.task_seconds)
        return self.answer(example)

    @property
    def task(self) -> Callable[[Example], str]:
        return self.slow_answer if self.case.task_seconds else self.answer

    def note_first_call(self) -> None:
        self.notes.setdefault("first call", time.perf_counter() - self.started)

    def measure(self, job: Callable[[], Any]) -> None:
        """Print the job's time, and what it returns: the number of correct answers."""
        before, self.started, processor = _peak(), time.perf_counter(), time.process_time()
        correct = job()
        seconds, processor = time.perf_counter() - self.started, time.process_time() - processor
        found = {"seconds": seconds, "cpu": processor, "calls": self.calls, "correct": correct}
        found |= {"mb": _peak(), "mb added": _peak() - before}
        print(json.dumps(found | self.notes))

    def audit(self, outputs: dict[str, str]) -> None:
        """Note how many of a contender's results are not what the task gave."""
        self.notes["wrong"] = sum(outputs.get(e["id"]) != e["solution"] for e in self.examples)


def is_correct(example: Example, output: str) -> bool:
    return number_in(output) == example["target"]
