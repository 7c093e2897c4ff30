"""`evalckpt demo`: an eval is really killed, damaged and resumed, and the cost is counted."""

import argparse
import os
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

from evalckpt.analysis.run import Run, open_run
from evalckpt.cli.command import FINE, TROUBLE, Commands, add_command, report
from evalckpt.errors import BadInput, EvalckptError
from evalckpt.runner.evaluate import evaluate
from evalckpt.text import tell

_EXAMPLES = 300
_WORKERS = 8
_MODEL = "stand-in (arithmetic with made-up slips; no real model)"


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "demo", demo)
    parser.add_argument("folder", nargs="?", help="a new folder to keep the run in")


def _stand_in(calls: str, example: dict[str, Any]) -> str:
    with open(calls, "a") as file:  # Counted here, where evalckpt has no say.
        file.write(f"{example['id']}\n")
    time.sleep(0.04)
    a, b = example["a"], example["b"]
    return f"{a} x {b} is {a * b + 10 * (Random(a * b).random() < 0.2)}"


def _is_correct(example: dict[str, Any], output: str) -> bool:
    return bool(int(output.split()[-1]) == example["a"] * example["b"])


def _evaluate(folder: str, calls: str) -> Run:
    numbers = Random(0)
    examples = [
        {"id": n, "a": numbers.randint(11, 99), "b": numbers.randint(11, 99)}
        for n in range(_EXAMPLES)
    ]
    return evaluate(
        folder,
        examples,
        partial(_stand_in, calls),
        scorers={"correct": _is_correct},
        config={"model": _MODEL},
        key="id",
        version=1,
        workers=_WORKERS,
    )


def _calls(path: Path) -> Counter[int]:
    return Counter(map(int, path.read_text().split())) if path.exists() else Counter()


def _run_and_kill(folder: Path, calls: Path) -> None:
    import subprocess

    code = "import sys; from evalckpt.cli.demo import _evaluate; _evaluate(*sys.argv[1:])"
    command = [sys.executable, "-c", code, str(folder), str(calls)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as child:
        try:
            while _calls(calls).total() < _EXAMPLES * 0.4:
                if child.poll() is not None:
                    raise EvalckptError(f"The demo's eval ended early:\n{child.communicate()[1]}")
                time.sleep(0.005)
        finally:
            child.kill()


def _outputs(folder: Path) -> dict[Any, Any]:
    return {key: result.output for key, result in open_run(folder).items() if result.output}


def _show(folder: Path, calls: Path, arguments: argparse.Namespace) -> int:
    tell(f"Model: {_MODEL}.")
    tell(f"1. Running {_EXAMPLES} examples on {_WORKERS} workers, in a child process.")
    _run_and_kill(folder, calls)
    called, finished = _calls(calls), _outputs(folder)
    tell(f"2. Killed it with SIGKILL: {called.total()} calls begun, {len(finished)} finished.")
    (log,) = (folder / "log").iterdir()
    os.truncate(log, log.stat().st_size - 20)
    kept = _outputs(folder)
    what = "a score" if len(kept) == len(finished) else "an output"
    tell(f"3. Tore the last record, {what}, as a power cut might.")
    tell("4. Running the same eval again.")
    run = _evaluate(str(folder), str(calls))
    again = _calls(calls) - called
    measured = {
        "model": _MODEL,
        "examples": _EXAMPLES,
        "restored": run.recovery.restored,
        "run_again": sum(key in called for key in again),
        "run_first_time": sum(key not in called for key in again),
        "lost": sum(key in again or run[key].output != kept[key] for key in kept)
        + _EXAMPLES
        - run.counts.done,
    }
    report(
        arguments,
        measured,
        f"\n{run}\n\n"
        f"restored   {measured['restored']:4}  from the log, with no call\n"
        f"run again  {measured['run_again']:4}  in flight at the kill, or torn\n"
        f"run anew   {measured['run_first_time']:4}  not begun before the kill\n"
        f"lost       {measured['lost']:4}  saved, and then missing or paid for twice",
    )
    return TROUBLE if measured["lost"] else FINE


def demo(arguments: argparse.Namespace) -> int:
    """Run a made-up eval, kill it, resume it, and count the cost. Needs no key or network."""
    import tempfile

    with tempfile.TemporaryDirectory(prefix="evalckpt-") as scratch:
        folder = Path(arguments.folder or f"{scratch}/demo")
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise BadInput(
                f"{folder} is in use. The demo damages its run, so give it a new folder."
            )
        return _show(folder, Path(scratch, "calls"), arguments)
