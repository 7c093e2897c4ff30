"""Replaces attributes of other code for a time, also in modules that are imported meanwhile."""

import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

OnImport = Callable[[str, ModuleType], None]
_ABSENT = object()


class Patches:
    """Attributes that have been replaced, and can be put back."""

    def __init__(self) -> None:
        self._undo: list[tuple[Any, str, Any, Any]] = []

    def replace(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute. A class that only inherits it gets one of its own for the time."""
        is_class = isinstance(owner, type)
        original = vars(owner).get(name, _ABSENT) if is_class else getattr(owner, name)
        setattr(owner, name, value)
        self._undo.append((owner, name, original, value))

    def undo(self) -> None:
        """Put everything back, except what someone else has wrapped since."""
        while self._undo:
            owner, name, original, value = self._undo.pop()
            present = vars(owner).get(name) if isinstance(owner, type) else getattr(owner, name)
            if present is value and original is _ABSENT:
                delattr(owner, name)
            elif present is value:
                setattr(owner, name, original)


class ImportWatcher:
    """An entry for `sys.meta_path` that reports some modules as soon as they have been imported.

    wrapt has such hooks too, but they cannot be removed again.
    """

    def __init__(self, names: Sequence[str], on_import: OnImport) -> None:
        self._names = names
        self._on_import = on_import

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._names:
            return None
        finders = list(sys.meta_path)  # Another thread may remove this entry meanwhile.
        for finder in finders[finders.index(self) + 1 :] if self in finders else ():
            spec: Any = (
                finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            )
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _ReportingLoader(name, spec.loader, self._on_import)
                return spec
        return None


class _ReportingLoader:
    def __init__(self, name: str, loader: Any, on_import: OnImport) -> None:
        self._name = name
        self._loader = loader
        self._on_import = on_import

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._on_import(self._name, module)
