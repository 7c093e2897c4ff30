"""Usage: python scripts/start.py demo|test. Makes an environment in the clone, and does that.

It is what `make demo` and `make test` do, for a machine with no make.
"""

import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
JOBS = {
    "demo": (".venv-demo", ".", ["evalckpt", "demo"]),
    "test": (".venv", ".[dev]", ["pytest", "-n", "auto"]),
}

if len(sys.argv) < 2 or sys.argv[1] not in JOBS:
    sys.exit(__doc__)
folder, requirement, command = JOBS[sys.argv[1]]
python = ROOT / folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
ready = ROOT / folder / "ready"
if not ready.exists() or ready.stat().st_mtime < (ROOT / "pyproject.toml").stat().st_mtime:
    venv.create(ROOT / folder, with_pip=True, symlinks=sys.platform != "win32")
    install = ["pip", "install", "--quiet", "--disable-pip-version-check", "--editable"]
    if subprocess.call([python, "-m", *install, requirement], cwd=ROOT):
        sys.exit("The installation failed. pip has said why above.")
    ready.touch()
sys.exit(subprocess.call([python, "-m", *command, *sys.argv[2:]], cwd=ROOT))
