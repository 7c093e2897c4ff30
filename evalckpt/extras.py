"""Dependencies that are imported on first use."""

import importlib
import sys
from functools import cache
from typing import Any

from evalckpt.errors import MissingExtra


def missing(package: str, purpose: str) -> MissingExtra:
    name = package.split()[-1]  # after any options for pip
    return MissingExtra(f"{purpose} needs {name}. Install it with: pip install {package}")


def require(module: str, purpose: str, package: str | None = None) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing(package or module.partition(".")[0], purpose) from error


@cache
def zstd() -> Any:
    """Part of Python from 3.14, and a dependency before that."""
    return importlib.import_module(
        f"{'compression' if sys.version_info >= (3, 14) else 'backports'}.zstd"
    )
