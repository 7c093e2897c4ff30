"""`evalckpt demo`: really kills, resumes and edits an eval, and counts what that cost."""

import argparse
import os
import sys
import textwrap
import time
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalckpt.analysis.run import open_run
from evalckpt.cli.command import EXIT_FAILURE, EXIT_OK, Commands, add_command, print_result
from evalckpt.errors import BadInput, EvalckptError
from evalckpt.text import tell

if TYPE_CHECKING:
    from subprocess import Popen

# The small project that the demo writes to a folder, runs and edits.
EXAMPLES, WORKERS = 300, 8
MODEL = "stand-in (arithmetic with made-up slips; no real model)"
FILES = {
    "prompts.py": 'PROMPT = "What is {a} x {b}?"\n',
    "answers.py": "def parse(reply):\n    return reply.split()[-1]\n",
    "model.py": """
import random, re, threading, time

lock = threading.Lock()

def ask(key, prompt):
    with lock, open("calls", "a") as file:  # Calls are counted here, outside evalckpt.
        file.write(f"{key}\\n")
    time.sleep(0.04)
    a, b = map(int, re.findall(r"\\d+", prompt))
    dice = random.Random(a * b)
    return f"{a} x {b} is {a * b + 10 * (dice.random() < 0.2)}{dice.choice(['', '.'])}"
""",
    "main.py": f"""
import random, sys
import answers, evalckpt, model, prompts

def solve(example):
    reply = evalckpt.step("ask", model.ask, example["id"], prompts.PROMPT.format(**example))
    return answers.parse(reply)

def is_correct(example, output):
    return output == str(example["a"] * example["b"])

number = random.Random(0).randint
examples = [dict(id=n, a=number(11, 99), b=number(11, 99)) for n in range({EXAMPLES})]
try:
    run = evalckpt.evaluate(
        sys.argv[1], examples, solve, scorers=dict(correct=is_correct), key="id",
        config=dict(model={MODEL!r}), workers={WORKERS}, on_change=sys.argv[2],
    )
except evalckpt.ConfigMismatch as refusal:
    sys.exit(str(refusal))
print(run.recovery.restored)
""",
}
EDITED_PROMPT = 'PROMPT = "Think it through. What is {a} x {b}?"\n'
FIXED_PARSER = "def parse(reply):\n    return reply.split()[-1].rstrip('.')\n"


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "demo", demo)
    parser.add_argument("folder", nargs="?", help="a new folder to keep the run in")


class _Demo:
    """Runs the demo project in child processes, and observes its calls and its run."""

    def __init__(self, code: Path, run: Path) -> None:
        self._code, self._run = code, run
        code.mkdir()
        for name, text in FILES.items():
            (code / name).write_text(text)

    def _start(self, on_change: str = "refuse") -> "Popen[str]":
        from subprocess import DEVNULL, PIPE, Popen

        command = [sys.executable, "-B", "main.py", str(self._run), on_change]
        paths = os.pathsep.join(map(os.path.abspath, sys.path))
        environment = {**os.environ, "PYTHONPATH": paths, "PYTHONIOENCODING": "utf-8"}
        pipes: dict[str, Any] = {"stdin": DEVNULL, "stdout": PIPE, "stderr": PIPE}
        return Popen(command, cwd=self._code, env=environment, encoding="utf-8", **pipes)

    def _finish(self, on_change: str = "refuse") -> int | None:
        """Run the eval to its end. Returns how many outputs it restored, or None if it refused."""
        printed, stderr_text = self._start(on_change).communicate()
        tell(textwrap.indent(stderr_text.rstrip(), "   | "))
        return int(printed) if printed else None

    def _calls(self) -> Counter[int]:
        file = self._code / "calls"
        return Counter(map(int, file.read_text().split())) if file.exists() else Counter()

    def _outputs(self) -> dict[Any, Any]:
        return {key: result.output for key, result in open_run(self._run).items() if result.output}

    def _correct(self) -> int:
        return open_run(self._run).summary()["correct"].yes or 0

    def _run_and_kill(self) -> None:
        with self._start() as child:
            try:
                while self._calls().total() < EXAMPLES * 0.4:
                    if child.poll() is not None:
                        stderr_text = child.communicate()[1]
                        raise EvalckptError(f"The demo's eval ended early:\n{stderr_text}")
                    time.sleep(0.005)
            finally:
                child.kill()

    def crash(self) -> dict[str, Any]:
        """Kill the eval, tear its last record, resume it, and count what became of each example."""
        tell(f"1. Running {EXAMPLES} examples on {WORKERS} workers.")
        self._run_and_kill()
        called, finished = self._calls(), len(self._outputs())
        tell(f"2. Killed it: {called.total()} calls had begun, and {finished} had finished.")
        (log,) = (self._run / "log").iterdir()
        os.truncate(log, log.stat().st_size - 20)
        kept = self._outputs()
        tell("3. Tore the last record, as a power cut might, and ran the same code again.")
        restored = self._finish()
        again, now = self._calls() - called, self._outputs()
        changed = sum(key in again or now.get(key) != kept[key] for key in kept)
        return {
            "restored": restored or 0,
            "replayed": len(now.keys() - kept.keys() - again.keys()),
            "run_again": sum(key in called for key in again),
            "run_first_time": sum(key not in called for key in again),
            "lost": changed + EXAMPLES - len(now),
        }

    def edit(self) -> dict[str, Any]:
        """Edit the prompt and then the parser, and count the calls that the edits caused."""
        called, correct = self._calls(), self._correct()
        tell("4. Edited the prompt, which is in another file, and ran the same code again.")
        (self._code / "prompts.py").write_text(EDITED_PROMPT)
        is_noticed = self._finish() is None
        tell('5. Put the prompt back, fixed the parser, and ran with on_change="update".')
        (self._code / "prompts.py").write_text(FILES["prompts.py"])
        (self._code / "answers.py").write_text(FIXED_PARSER)
        self._finish("update")
        return {
            "prompt_noticed": is_noticed,
            "calls_for_edits": (self._calls() - called).total(),
            "correct_before": correct,
            "correct_after": self._correct(),
        }


_SUMMARY = """
After the kill
  restored   {restored:4}  came from the log, with no call
  replayed   {replayed:4}  had only their model's reply saved, and needed no call either
  run again  {run_again:4}  were in flight at the kill, or torn
  first run  {run_first_time:4}  had not begun before the kill
  lost       {lost:4}  were saved, and then missing or paid for twice
After the edits
  The edited prompt was {noticed}.
  The fixed parser took {calls_for_edits} calls, and raised the right answers from \
{correct_before} to {correct_after} of {examples}.

The report is at {address}"""


def demo(arguments: argparse.Namespace) -> int:
    """Kill a made-up eval, resume it, edit it, and count the cost. Needs no key or network."""
    import tempfile

    with tempfile.TemporaryDirectory(prefix="evalckpt-") as scratch:
        folder = Path(arguments.folder or f"{scratch}/run").absolute()
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise BadInput(
                f"{folder} is in use. The demo damages its run, so give it a new folder."
            )
        tell(f"The model is a {MODEL}.")
        runner = _Demo(Path(scratch, "project"), folder)
        facts = {"model": MODEL, "examples": EXAMPLES} | runner.crash() | runner.edit()
        page = Path(folder if arguments.folder else tempfile.mkdtemp("-demo"), "report.html")
        open_run(folder).export(page)
    noticed = "noticed before any call" if facts["prompt_noticed"] else "NOT noticed"
    summary = _SUMMARY.format(**facts, noticed=noticed, address=page.as_uri())
    print_result(arguments, facts | {"report": str(page)}, summary)
    is_ok = facts["prompt_noticed"] and not (facts["lost"] or facts["calls_for_edits"])
    return EXIT_OK if is_ok else EXIT_FAILURE
