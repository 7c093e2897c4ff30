"""Where the user's project ends and installed libraries begin, and how its files are named."""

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

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = os.path.dirname(os.__file__) + os.sep
_INSTALLED = re.compile(r"(site|dist)-packages[/\\]|^<frozen")
_HEAP_TYPE = 1 << 9  # the flag of a class that a `class` statement could have made


def is_installed(path: str) -> bool:
    return path.startswith((_OURS, _STANDARD, *system.COMPILED_MODULES)) or bool(
        _INSTALLED.search(path)
    )


@lru_cache(4096)
def _is_library_module(path: str, name: str) -> bool:
    if is_installed(path):
        return True
    # `pip install --target` leaves a record beside the package, in a folder of any name.
    depth = name.count(".") + 1 + os.path.basename(path).startswith("__init__.")
    folder, top = path, name.partition(".")[0].lower()
    for _ in range(depth):
        folder = os.path.dirname(folder)
    with suppress(OSError):
        entries = map(str.lower, os.listdir(folder))
        return any(e.startswith(f"{top}-") and e.endswith(".dist-info") for e in entries)
    return False


def namespace_of(module: Any) -> dict[str, Any]:
    """A lazy module would load itself if it were asked."""
    is_module = issubclass(type(module), ModuleType)
    return ModuleType.__getattribute__(module, "__dict__") if is_module else {}


def absolute_name(name: str, package: object) -> str:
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
    """Files are named from its folder: that of the script, or else the working directory."""

    def __init__(self) -> None:
        script = namespace_of(sys.modules.get("__main__")).get("__file__")
        is_own = type(script) is str and os.path.isfile(script) and not is_installed(script)
        is_own = is_own and os.path.dirname(str(script)) != os.path.dirname(sys.executable)
        self.folder = os.path.dirname(os.path.abspath(str(script))) if is_own else os.getcwd()
        self._names: dict[str, str] = {}
        self.packages: set[str] = set()  # installed ones that count as the project's own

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
        if path is None and type(name) is str and "." in name:  # made by a compiled library
            path = namespace_of(sys.modules.get(name.partition(".")[0])).get("__file__")
        return self.has_module(name if type(name) is str else "__main__", path)

    def has_class(self, cls: type) -> bool:
        name = type.__getattribute__(cls, "__dict__").get("__module__")
        if type(name) is not str or not cls.__flags__ & _HEAP_TYPE:
            return False
        module = sys.modules.get(name) or sys.modules.get(name.partition(".")[0])
        return self.has_namespace(namespace_of(module) or {"__name__": name})

    def spellings(self, path: str) -> tuple[str, str]:
        """A file's name, and another to try if nothing has that name any more."""
        relative = system.relative_path(path, self.folder)
        is_inside = relative.partition("/")[0] != os.pardir
        return (relative, "") if is_inside else (system.slashed(path), relative)

    def name_of(self, path: str) -> str:
        return self.spellings(os.path.abspath(path))[0]

    def file_of(self, namespace: Mapping[str, Any]) -> str:
        """The name of a module's file, or nothing for a notebook."""
        if type(path := namespace.get("__file__")) is not str:
            return ""
        return self._names.get(path) or self._names.setdefault(path, self.name_of(path))

    def locate(self, name: str, other: str = "") -> str:
        places = [os.path.normpath(os.path.join(self.folder, n)) for n in (name, other) if n]
        places.append(os.path.abspath(name))  # The same task may be started by another script.
        return next(filter(os.path.exists, places), places[0])
