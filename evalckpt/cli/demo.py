"""`evalckpt demo`: an eval is really killed, resumed and edited, and the cost is counted."""

import argparse
import os
import sys
import textwrap
import time
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalckpt.analysis.run import open_run
from evalckpt.cli import demo_project as project
from evalckpt.cli.command import FINE, TROUBLE, Commands, add_command, report
from evalckpt.errors import BadInput, EvalckptError
from evalckpt.text import tell

if TYPE_CHECKING:
    from subprocess import Popen


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "demo", demo)
    parser.add_argument("folder", nargs="?", help="a new folder to keep the run in")


class _Demo:
    def __init__(self, code: Path, run: Path) -> None:
        self._code, self._run = code, run
        code.mkdir()
        for name, text in project.FILES.items():
            (code / name).write_text(text)

    def _start(self, on_change: str = "refuse") -> "Popen[str]":
        from subprocess import DEVNULL, PIPE, Popen

        command = [sys.executable, "-B", "main.py", str(self._run), on_change]
        paths = os.pathsep.join(map(os.path.abspath, sys.path))
        environment = {**os.environ, "PYTHONPATH": paths, "PYTHONIOENCODING": "utf-8"}
        pipes: dict[str, Any] = {"stdin": DEVNULL, "stdout": PIPE, "stderr": PIPE}
        return Popen(command, cwd=self._code, env=environment, encoding="utf-8", **pipes)

    def _finish(self, on_change: str = "refuse") -> int | None:
        """Passes on what the eval says. Gives how many outputs it restored, unless it refused."""
        printed, said = self._start(on_change).communicate()
        tell(textwrap.indent(said.rstrip(), "   | "))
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
                while self._calls().total() < project.EXAMPLES * 0.4:
                    if child.poll() is not None:
                        said = child.communicate()[1]
                        raise EvalckptError(f"The demo's eval ended early:\n{said}")
                    time.sleep(0.005)
            finally:
                child.kill()

    def crash(self) -> dict[str, Any]:
        tell(f"1. Running {project.EXAMPLES} examples on {project.WORKERS} workers.")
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
            "lost": changed + project.EXAMPLES - len(now),
        }

    def edit(self) -> dict[str, Any]:
        called, correct = self._calls(), self._correct()
        tell("4. Edited the prompt, which is in another file, and ran the same code again.")
        (self._code / "prompts.py").write_text(project.EDITED_PROMPT)
        is_noticed = self._finish() is None
        tell('5. Put the prompt back, mended the parser, and ran with on_change="update".')
        (self._code / "prompts.py").write_text(project.FILES["prompts.py"])
        (self._code / "answers.py").write_text(project.MENDED_PARSER)
        self._finish("update")
        return {
            "prompt_noticed": is_noticed,
            "calls_for_edits": (self._calls() - called).total(),
            "correct_before": correct,
            "correct_after": self._correct(),
        }


_TOLD = """
After the kill
  restored   {restored:4}  came from the log, with no call
  replayed   {replayed:4}  had only their model's reply saved, and needed no call either
  run again  {run_again:4}  were in flight at the kill, or torn
  run anew   {run_first_time:4}  had not begun before the kill
  lost       {lost:4}  were saved, and then missing or paid for twice
After the edits
  The edited prompt was {noticed}.
  The mended parser took {calls_for_edits} calls, and raised the right answers from \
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
        tell(f"The model is a {project.MODEL}.")
        show = _Demo(Path(scratch, "project"), folder)
        facts = {"model": project.MODEL, "examples": project.EXAMPLES} | show.crash() | show.edit()
        page = Path(folder if arguments.folder else tempfile.mkdtemp("-demo"), "report.html")
        open_run(folder).export(page)
    noticed = "noticed before any call" if facts["prompt_noticed"] else "NOT noticed"
    told = _TOLD.format(**facts, noticed=noticed, address=page.as_uri())
    report(arguments, facts | {"report": str(page)}, told)
    is_fine = facts["prompt_noticed"] and not (facts["lost"] or facts["calls_for_edits"])
    return FINE if is_fine else TROUBLE
