"""Real child processes."""

import signal
import subprocess
import sys
import textwrap
import time

ON_WINDOWS = sys.platform == "win32"
# The statuses of a process that has killed itself, and of one that Ctrl-C has ended.
KILLED, INTERRUPTED = (9, 0xC000013A) if ON_WINDOWS else (-9, -2)
_PRESS = """
import ctypes, sys
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1]))
kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""
PRELUDE = """\
import os, signal, sys, time
import evalckpt

def note(text, name="calls"):
    with open(name, "a") as file:
        file.write(f"{text}\\n")

"""
# On Windows two appends at once can overwrite each other, whether threads or processes make them.
# So they take turns, by a mutex that is named after the folder. A kill of its holder frees it.
_IN_TURN = """\
import contextlib, ctypes

@contextlib.contextmanager
def in_turn():
    kernel = ctypes.WinDLL("kernel32")
    mutex = kernel.CreateMutexW(None, False, os.getcwd().replace(os.sep, "/"))
    assert kernel.WaitForSingleObject(mutex, -1) != -1
    try:
        yield
    finally:
        kernel.ReleaseMutex(mutex)
        kernel.CloseHandle(mutex)

"""
if ON_WINDOWS:
    PRELUDE = PRELUDE.replace("def note", _IN_TURN + "def note")
    PRELUDE = PRELUDE.replace("with open", "with in_turn(), open")


def send(child, number):
    """On Windows there is only Ctrl-C, which is pressed in the child's console."""
    if ON_WINDOWS:
        assert number == signal.SIGINT
        subprocess.run([sys.executable, "-c", _PRESS, str(child.pid)], check=True)
    else:
        child.send_signal(number)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.002)


def lines_of(path):
    return path.read_text().split() if path.exists() else []


class Script:
    """A program in a folder of its own. In it, `note(x)` adds x to `calls`."""

    def __init__(self, folder):
        self.folder = folder
        self._children = []

    def write(self, source, name="main.py"):
        (self.folder / name).write_text(PRELUDE + textwrap.dedent(source), encoding="utf-8")

    def spawn(self, *command, **options):
        options = {
            "cwd": self.folder,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
        } | options
        if ON_WINDOWS:
            options |= {"creationflags": subprocess.CREATE_NO_WINDOW, "stdin": subprocess.DEVNULL}
        child = subprocess.Popen(list(map(str, command)), text=True, **options)
        self._children.append(child)
        return child

    def start(self, *arguments, **options):
        return self.spawn(sys.executable, "main.py", *arguments, **options)

    def run(self, *arguments, status=0, **options):
        return finish(self.start(*arguments, **options), status)

    def evalckpt(self, *arguments, status=0, **options):
        return finish(self.spawn(sys.executable, "-m", "evalckpt", *arguments, **options), status)

    @property
    def calls(self):
        return lines_of(self.folder / "calls")

    def wait_for_calls(self, child, count):
        wait_until(lambda: len(self.calls) >= count or child.poll() is not None)
        assert len(self.calls) >= count, child.communicate()

    def kill_at(self, child, count):
        self.wait_for_calls(child, count)
        child.kill()
        child.wait()

    def close(self):
        for child in self._children:
            child.kill()
            child.wait()
            for pipe in filter(None, (child.stdout, child.stderr)):
                pipe.close()


def finish(child, status=0):
    out, err = child.communicate(timeout=300)
    assert status is None or child.returncode == status, f"{child.returncode}\n{out}\n{err}"
    return subprocess.CompletedProcess(child.args, child.returncode, out, err)
