"""Outside data and programs. Where one is absent a test skips, except in CI, where it fails."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def absent(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def data(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        absent(f"needs ../shared/data/{name}")
    return path


def program(*names):
    for name in names:
        if found := shutil.which(name) or shutil.which(name, path=ROOT / ".tools/bin"):
            return found
    return absent(f"needs {names[0]} on the PATH (see scripts/install-tools)")


def newest_python():
    """The command for a Python 3.14 that can import the checkout."""
    if not (python := ROOT / ".tools/bin/python3.14").exists():
        absent("needs Python 3.14 (see scripts/install-tools)")
    return "env", f"PYTHONPATH={ROOT}", python


def torch_python():
    """A Python that has torch, transformers and peft."""
    if not (ROOT / ".tools/torch/ready").exists():
        absent("needs torch (run scripts/install-tools torch)")
    return ROOT / ".tools/torch/bin/python"


def windows_python():
    if not (ROOT / ".windows/ready").exists():
        absent("needs a Windows Python under Wine (see scripts/install-windows)")
    return ROOT / "scripts/windows-python"
