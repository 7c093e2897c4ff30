"""Decides whether two formulas are equal, using math-verify in child processes.

One answer can keep sympy busy for ever, and math-verify's time limits work only on the main thread.
So a child process does the work, and exits when a comparison takes too long.
"""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from importlib.util import find_spec

from evalckpt.errors import EvalckptError
from evalckpt.extras import missing
from evalckpt.fs import system

SECONDS = 5.0  # the time limit for one comparison
# faulthandler ends a process with the status 1, but may crash as it prints a busy thread's stack.
_TIMED_OUT = (1, -signal.SIGSEGV, 0xC0000005)
_PROGRAM = """
import json, sys
sys.path[:] = json.loads(sys.argv[1])
from evalckpt.scorers.comparison import serve
serve()
"""

_idle: list["subprocess.Popen[str]"] = []
_process_limit = threading.Semaphore(min(os.cpu_count() or 1, 4))
system.after_fork(_idle.clear)


def require_library() -> None:
    if find_spec("math_verify") is None:
        raise missing("math-verify", 'Match("math", ...)')


def _wait(process: "subprocess.Popen[str]") -> int:
    process.communicate()
    return process.returncode


@atexit.register
def _kill_idle() -> None:
    while _idle:
        process = _idle.pop()
        process.kill()
        _wait(process)


def _start() -> "subprocess.Popen[str]":
    require_library()
    pipe = subprocess.PIPE
    process = subprocess.Popen(
        [sys.executable, "-c", _PROGRAM, json.dumps(list(map(str, sys.path)))],
        stdin=pipe,
        stdout=pipe,
        stderr=subprocess.DEVNULL,
        text=True,
        **system.OUT_OF_CTRL_C,  # The run handles Ctrl-C, so the child must not get it.
    )
    if process.stdout is None or process.stdout.readline().strip() != "true":
        raise EvalckptError(
            f"math-verify did not start (status {_wait(process)}). Check it with: "
            f'{sys.executable} -c "import math_verify"'
        )
    return process


def are_equal(target: str, answer: str) -> bool | None:
    """Whether the formulas are equal, or None if the comparison timed out."""
    with _process_limit:
        try:
            process = _idle.pop()
        except IndexError:
            process = _start()
        assert process.stdin and process.stdout
        print(json.dumps([SECONDS, target, answer]), file=process.stdin, flush=True)
        if reply := process.stdout.readline():
            _idle.append(process)
            return bool(json.loads(reply))
    if (status := _wait(process)) not in _TIMED_OUT:
        raise EvalckptError(f"The process that compares formulas ended with the status {status}.")
    return None
