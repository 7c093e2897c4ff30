"""Wraps the HTTP clients and the ways of starting a thread while any run is working."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import ModuleType

from evalckpt.fs import system
from evalckpt.recording import threads
from evalckpt.recording.clients import CLIENTS
from evalckpt.recording.clients.base import unsupported_note
from evalckpt.recording.patches import ImportWatcher, Patches

Note = Callable[[str], None]

_MODULES = [*threads.PATCHERS, *dict.fromkeys(client.module for client in CLIENTS)]
_lock = threading.RLock()
_patches = Patches()
_listeners: list[Note] = []  # one for each run that is working
_unsupported_notes: list[str] = []
_patched: dict[str, ModuleType] = {}


def _patch(name: str, module: ModuleType) -> None:
    with _lock:
        if not _listeners:
            return
        _patched[name] = module
        if patcher := threads.PATCHERS.get(name):
            patcher(module, _patches)
        for client in CLIENTS:
            if client.module == name and not client.patch(module, _patches):
                _unsupported_notes.append(unsupported_note(client))
                for note in _listeners:
                    note(_unsupported_notes[-1])


def _patch_if_imported(name: str) -> None:
    if (module := sys.modules.get(name)) is None or _patched.get(name) is module:
        return
    if getattr(getattr(module, "__spec__", None), "_initializing", False):
        # This waits for the thread that is importing the module. That thread needs `_lock` for any
        # other library that it imports, so the lock must not be held here.
        with suppress(Exception):
            __import__(name)
    with _lock:
        if (module := sys.modules.get(name)) is not None and _patched.get(name) is not module:
            _patch(name, module)


_watcher = ImportWatcher(_MODULES, _patch)


def _uninstall() -> None:
    with suppress(ValueError):
        sys.meta_path.remove(_watcher)
    _patches.undo()
    _unsupported_notes.clear()
    _patched.clear()


def _reset_after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _listeners.clear()
    _uninstall()


system.after_fork(_reset_after_fork)


@contextmanager
def recording(note: Note) -> Iterator[None]:
    """Record requests inside the block. `note` is told of a library that cannot be wrapped."""
    with _lock:
        for message in _unsupported_notes:
            note(message)
        _listeners.append(note)
        if len(_listeners) == 1:
            sys.meta_path.insert(0, _watcher)
    try:
        for name in _MODULES:
            _patch_if_imported(name)
        yield
    finally:
        with _lock:
            with suppress(ValueError):
                _listeners.remove(note)
            if not _listeners:
                _uninstall()
