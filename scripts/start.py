"""Usage: python scripts/start.py demo|test|install. Makes an environment in the clone, and uses it.

This is what `make demo` and `make test` do, for a machine with no make. `install` only makes the
environment of the tests.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PIP = ["pip", "install", "--quiet", "--disable-pip-version-check"]
UV = ["uv", "pip", "install", "--quiet"]


def run(python, *arguments):
    """Run a module with the given Python, and return the exit status."""
    return subprocess.call([python, "-m", *arguments], cwd=ROOT)


def install_package(python):
    return run(python, *PIP, "--editable", ".") == 0


def install_for_development(python):
    """uv takes a tenth of pip's time, but does not read pip's settings, such as a mirror's URL."""
    wanted = ["--editable", ".[dev]"]
    if run(python, *PIP, "uv") == 0 and run(python, *UV, *wanted) == 0:
        return True
    print("uv could not install the packages, so pip is tried.", file=sys.stderr)
    return run(python, *PIP, *wanted) == 0


def environment(folder, install):
    """Return the Python of an environment, which is made first if it is missing or out of date."""
    python = ROOT / folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    ready = ROOT / folder / "ready"
    if not ready.exists() or ready.stat().st_mtime < (ROOT / "pyproject.toml").stat().st_mtime:
        venv.create(ROOT / folder, with_pip=True, symlinks=sys.platform != "win32")
        if not install(python):
            sys.exit("The installation failed. pip has said why above.")
        ready.touch()
    return python


def main(job=None, *arguments):
    if job == "demo":
        return run(environment(".venv-demo", install_package), "evalckpt", "demo", *arguments)
    if job not in ("test", "install"):
        return __doc__
    python = environment(".venv", install_for_development)
    if job == "install":
        return 0
    # Hundreds of tests start a process, and each process would compile all that it imports.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    return run(python, "pytest", "-n", "auto", *arguments)


sys.exit(main(*sys.argv[1:]))
