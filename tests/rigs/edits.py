"""Run an eval, edit its project, run it again, and say whether the resume was right.

An edit that matters is handled if the resume is refused, or equals a fresh run.
A harmless edit is handled if the resume succeeds and no task is called.
"""

import json
import os
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

# Follows each case's main.py, which defines `task`, and may define EXAMPLES, SCORERS and KEYWORDS.
ENDING = """

import json as _json, os as _os, evalckpt as _evalckpt
try:
    _run = _evalckpt.evaluate(
        _os.environ["RUN_FOLDER"],
        globals().get("EXAMPLES") or [{"id": n, "question": f"q{n}"} for n in range(4)],
        task, scorers=globals().get("SCORERS"), key="id", **globals().get("KEYWORDS", {}))
except _evalckpt.ConfigMismatch as _error:
    print(_json.dumps({"refused": str(_error)}))
else:
    assert not _run.counts.failed, _run.errors()
    print(_json.dumps({"results": [[r.output, r.scores] for r in _run.results()],
                       "started": [str(r.started) for r in _run.results()]}))
"""


@dataclass
class Case:
    name: str
    files: dict[str, str]
    edits: list[tuple[str, str, str]] = field(default_factory=list)  # file, old text, new text
    environments: tuple[dict[str, str], dict[str, str]] = ({}, {})  # before and after
    arguments: tuple[str, str] = ("", "")
    moved: bool = False
    named: str = ""  # what a refusal must mention


def launch(case, project, run, after, python=(sys.executable,)):
    environment = {**os.environ, **case.environments[after]}
    environment.update(RUN_FOLDER=str(run), PYTHONDONTWRITEBYTECODE="1")
    done = subprocess.run(
        [*python, "main.py", *case.arguments[after].split()],
        cwd=project,
        env=environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    if done.returncode:
        return {"crashed": done.stderr[-1500:]}
    return {**json.loads(done.stdout.splitlines()[-1]), "notes": done.stderr}


def outcome(case, matters, pythons=((sys.executable,),) * 2):
    """'ok', or what went wrong."""
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        project = root / "project"
        for name, text in case.files.items():
            (project / name).parent.mkdir(parents=True, exist_ok=True)
            (project / name).write_text(textwrap.dedent(text) + ENDING * (name == "main.py"))
        first = launch(case, project, root / "run", False, pythons[0])
        if "results" not in first:
            return f"the first run failed: {first}"
        for name, old, new in case.edits:
            text = (project / name).read_text()
            assert old in text, (case.name, old)
            (project / name).write_text(text.replace(old, new, 1))
        if case.moved:
            project = project.rename(root / "elsewhere")
        second = launch(case, project, root / "run", True, pythons[1])
        if "crashed" in second:
            return f"crashed: {second['crashed']}"
        if "refused" in second:
            is_named = matters and case.named in second["refused"]
            return "ok" if is_named else second["refused"]
        assert "is not followed" not in first["notes"], first["notes"]
        fresh = launch(case, project, root / "fresh", True, pythons[1])
        assert not (matters and fresh["results"] == first["results"]), f"{case.name} is misfiled"
        if second["results"] != fresh["results"]:
            return "stale, with a warning" if "changed" in second["notes"] else "stale, silently"
        return "ok" if matters or second["started"] == first["started"] else "paid twice"
