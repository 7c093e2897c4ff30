"""Child processes that start with a slow library already imported.

langfun and openai take seconds to import. A parent process imports the library once, and forks for
each script. evalckpt is imported anew in each child. All children have the parent's hash seed.
"""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

# For each request, the parent prints the child's process id, and then its exit status.
PARENT = """
import gc, importlib, json, os, runpy, sys

gc.disable()
for name in sys.argv[1:]:
    importlib.import_module(name)
gc.freeze()
gc.enable()

for request in sys.stdin:
    if (pid := os.fork()) == 0:
        break
    print(pid, flush=True)
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
else:
    sys.exit()

folder, sys.argv, environment = json.loads(request)
os.chdir(folder)
sys.path[0] = folder
os.environ.clear()
os.environ.update(environment)
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
for descriptor, name in enumerate(["stdout.txt", "stderr.txt"], 1):
    os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")
"""


class Child:
    """The part of `subprocess.Popen` that `finish` and a kill need."""

    def __init__(self, folder, args, pid, status):
        self.args, self._folder, self._pid, self._status = args, folder, pid, status

    @property
    def returncode(self):
        return self._status.result() if self._status.done() else None

    def kill(self):
        if self.returncode is None:
            os.kill(self._pid, signal.SIGKILL)

    def wait(self, timeout=None):
        return self._status.result(timeout)

    def communicate(self, timeout=None):
        self.wait(timeout)
        return [(self._folder / f"{name}.txt").read_text() for name in ("stdout", "stderr")]


class Preloaded:
    """Runs one script at a time, each in a new process that has the given modules."""

    def __init__(self, *modules):
        command = [sys.executable, "-c", PARENT, *modules]
        pipe = subprocess.PIPE
        self._parent = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
        self._waiter = ThreadPoolExecutor(1)
        self._child = None

    def start(self, script, *arguments):
        self._end_child()
        args = ["main.py", *map(str, arguments)]
        request = [str(script.folder), args, dict(os.environ)]
        print(json.dumps(request), file=self._parent.stdin, flush=True)
        pid = self._read_number()
        self._child = Child(script.folder, args, pid, self._waiter.submit(self._read_number))
        return self._child

    def _read_number(self):
        line = self._parent.stdout.readline()
        assert line, "the parent has ended, and its error is in the captured output"
        return int(line)

    def _end_child(self):
        if self._child:
            self._child.kill()
            self._child.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._end_child()
        self._waiter.shutdown()
        self._parent.communicate()
