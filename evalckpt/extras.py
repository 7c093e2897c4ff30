"""Imports optional or slow dependencies on first use."""

import importlib
import sys
from functools import cache
from typing import Any

from evalckpt.errors import MissingExtra


def missing(package: str, purpose: str) -> MissingExtra:
    """The error for a package that is not installed. `package` may start with options for pip."""
    name = package.split()[-1]  # after any options for pip
    return MissingExtra(f"{purpose} needs {name}. Install it with: pip install {package}")


def require(module: str, purpose: str, package: str | None = None) -> Any:
    """Import a module, or raise `MissingExtra` saying what needs it and how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing(package or module.partition(".")[0], purpose) from error


@cache
def zstd() -> Any:
    """The zstd module, from the standard library on Python 3.14 and later, or else a backport."""
    return importlib.import_module(
        f"{'compression' if sys.version_info >= (3, 14) else 'backports'}.zstd"
    )
