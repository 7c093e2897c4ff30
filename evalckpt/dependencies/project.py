"""Tells the user's project from installed libraries, and names the project's files."""

import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from importlib.util import resolve_name
from types import ModuleType
from typing import Any

from evalckpt.fs import system

_EVALCKPT_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STDLIB_FOLDER = os.path.dirname(os.__file__) + os.sep
_INSTALLED = re.compile(r"(site|dist)-packages[/\\]|^<frozen")
_HEAP_TYPE = 1 << 9  # set on any class that a `class` statement could have created


def is_installed(path: str) -> bool:
    """Whether a file belongs to the standard library, an installed package or evalckpt."""
    return path.startswith((_EVALCKPT_FOLDER, _STDLIB_FOLDER, *system.COMPILED_MODULES)) or bool(
        _INSTALLED.search(path)
    )


@lru_cache(4096)
def _is_library_module(path: str, name: str) -> bool:
    if is_installed(path):
        return True
    # `pip install --target` can use any folder, but leaves a `.dist-info` beside the package.
    depth = name.count(".") + 1 + os.path.basename(path).startswith("__init__.")
    folder, top = path, name.partition(".")[0].lower()
    for _ in range(depth):
        folder = os.path.dirname(folder)
    with suppress(OSError):
        entries = map(str.lower, os.listdir(folder))
        return any(e.startswith(f"{top}-") and e.endswith(".dist-info") for e in entries)
    return False


def namespace_of(module: Any) -> dict[str, Any]:
    """A module's globals, or {} for any other value. A lazy module is not made to load."""
    is_module = issubclass(type(module), ModuleType)
    return ModuleType.__getattribute__(module, "__dict__") if is_module else {}


def absolute_name(name: str, package: object) -> str:
    """Resolve a relative import's module name. Returns "" if it cannot be resolved."""
    try:
        return resolve_name(name, str(package or "")).rstrip(".")
    except (ImportError, ValueError):
        return ""


def library_version(name: str) -> str | None:
    if name in sys.stdlib_module_names or name == "evalckpt":
        return None
    version = namespace_of(sys.modules.get(name)).get("__version__")
    if type(version) is str:
        return version
    from importlib import metadata  # It is slow to import.

    with suppress(metadata.PackageNotFoundError, ValueError):
        return metadata.version(name)
    return None


class Project:
    """The user's own code and files.

    Files are named relative to `folder`, which is the script's folder or, without a script, the
    working directory.
    """

    def __init__(self) -> None:
        script = namespace_of(sys.modules.get("__main__")).get("__file__")
        is_own = type(script) is str and os.path.isfile(script) and not is_installed(script)
        is_own = is_own and os.path.dirname(str(script)) != os.path.dirname(sys.executable)
        self.folder = os.path.dirname(os.path.abspath(str(script))) if is_own else os.getcwd()
        self._names: dict[str, str] = {}
        self.packages: set[str] = set()  # installed packages that count as part of the project

    def has_module(self, name: str, path: object) -> bool:
        if any(f"{name}.".startswith(f"{package}.") for package in self.packages):
            return True
        if type(path) is str:
            return not _is_library_module(path, name)
        return name == "__main__" or name.partition(".")[0] not in sys.stdlib_module_names

    def has_namespace(self, namespace: Mapping[str, Any]) -> bool:
        name, path = namespace.get("__name__"), namespace.get("__file__")
        if "__jinja_template__" in namespace:  # code that Jinja has compiled
            return False
        if path is None and "__path__" in namespace:  # a package with no __init__.py
            path = next((f"{folder}/__init__.py" for folder in namespace["__path__"]), None)
        if path is None and type(name) is str and "." in name:  # a submodule of an extension module
            path = namespace_of(sys.modules.get(name.partition(".")[0])).get("__file__")
        return self.has_module(name if type(name) is str else "__main__", path)

    def has_class(self, cls: type) -> bool:
        name = type.__getattribute__(cls, "__dict__").get("__module__")
        if type(name) is not str or not cls.__flags__ & _HEAP_TYPE:
            return False
        module = sys.modules.get(name) or sys.modules.get(name.partition(".")[0])
        return self.has_namespace(namespace_of(module) or {"__name__": name})

    def spellings(self, path: str) -> tuple[str, str]:
        """A file's name, and a fallback to try if no file has that name later.

        A file in the project has a relative name and no fallback. Any other file has an absolute
        name, with the relative one as its fallback.
        """
        relative = system.relative_path(path, self.folder)
        is_inside = relative.partition("/")[0] != os.pardir
        return (relative, "") if is_inside else (system.slashed(path), relative)

    def name_of(self, path: str) -> str:
        return self.spellings(os.path.abspath(path))[0]

    def file_of(self, namespace: Mapping[str, Any]) -> str:
        """The name of a module's file, or "" for a notebook."""
        if type(path := namespace.get("__file__")) is not str:
            return ""
        return self._names.get(path) or self._names.setdefault(path, self.name_of(path))

    def locate(self, name: str, other: str = "") -> str:
        """Turn a file's name and its fallback, as `spellings` gives them, back into a path."""
        places = [os.path.normpath(os.path.join(self.folder, n)) for n in (name, other) if n]
        places.append(os.path.abspath(name))  # The same task may be started by another script.
        return next(filter(os.path.exists, places), places[0])
