"""Detects which files a task or a scorer opens.

Python's `open` is wrapped while a run is working, and put back afterwards. An audit hook would see
a little more, but can never be removed, and would slow the user's process for good.
"""

import functools
import io
import linecache
import os
import pathlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, Protocol

from evalckpt.calls.context import ACTIVE, STEP_PATH
from evalckpt.dependencies.file_hashes import signature_of
from evalckpt.dependencies.project import is_installed, namespace_of
from evalckpt.fs import system
from evalckpt.recording.patches import Patches
from evalckpt.runner.files import caches

WRITTEN = "written"  # stands in place of the signature of a file that is opened for writing
RAW = "raw "  # precedes the signature if the file is opened without translating line ends
_NUMPY_OPENERS = "numpy.lib._datasource"  # It keeps `open` in a dict, for `loadtxt` and the like.


class Listener(Protocol):
    def note_from_thread(self, path: str, signature: str, frame: FrameType) -> None:
        """Report a file that was opened on a user's thread, where the example is not known."""


_lock = threading.Lock()
_listeners: list[Listener] = []
_watchers = 0
# The number of modules at the last search, and each module and name under which `open` was found.
_sites: tuple[int, list[tuple[Any, str]]] = (0, [])
_patches = Patches()


def _is_for_a_traceback(frame: FrameType | None) -> bool:
    """Whether source is being read to be shown, as it is for a traceback or a warning."""
    while frame and frame.f_code is not linecache.updatecache.__code__:
        frame = frame.f_back
    while frame and frame.f_globals is vars(linecache):
        frame = frame.f_back
    return frame is not None and is_installed(frame.f_code.co_filename)


def _note(file: Any, is_written: bool, is_raw: bool = False) -> None:
    context = ACTIVE.get(None)
    if context is None:
        thread = threading.current_thread()
        if thread is threading.main_thread() or thread.name.startswith("evalckpt"):
            return
    with suppress(TypeError, ValueError, OSError):  # a file descriptor, or an invalid path
        path = os.path.abspath(os.fsdecode(file))
        if path.endswith(".py") and _is_for_a_traceback(sys._getframe()):
            return
        signature = WRITTEN if is_written else RAW * is_raw + signature_of(path)
        if is_written:
            caches.note_write(path)
        else:
            caches.note_read(path, signature.removeprefix(RAW), sys._getframe())
        if context is None:
            for listener in _listeners:
                listener.note_from_thread(path, signature, sys._getframe())
        elif context._note_file:
            context._note_file(path, signature, context._job)
            for call in STEP_PATH.get():
                call.read.add(path)


class _Wrapper:
    """Stands in for a built-in function, and passes for it wherever Python allows.

    A plain function would not do: as a class attribute it would be bound to the instance.
    """

    def __init__(self, function: Any, note: Callable[..., object], address: str) -> None:
        self._function = function
        self._note = note
        self._address = address  # such as "os:replace"
        functools.update_wrapper(self, function, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _watchers:  # A library may keep the wrapper after the run.
            self._note(*args, **kwargs)
        return self._function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `inspect.isbuiltin`
        return type(self._function)

    def __eq__(self, other: object) -> bool:
        return self is other or bool(self._function == other)

    def __hash__(self) -> int:
        return hash(self._function)  # for sets such as `os.supports_dir_fd`

    def __repr__(self) -> str:
        return repr(self._function)

    def __reduce__(self) -> tuple[Any, ...]:
        from pkgutil import resolve_name

        return resolve_name, (self._address,)  # Loading this does not need evalckpt.

    def __copy__(self) -> "_Wrapper":
        return self

    def __deepcopy__(self, memo: object) -> "_Wrapper":
        return self


def _wrap_method(method: Callable[..., Any], note: Callable[..., object]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _watchers:
            note(*args, **kwargs)
        return method(*args, **kwargs)

    return wrapper


def _on_open(file: Any = None, mode: Any = "r", *rest: Any, newline: Any = None, **_: Any) -> None:
    is_raw = "b" in str(mode) or newline is not None or any(end is not None for end in rest[3:4])
    _note(file, bool(str(mode).strip("rbt")), is_raw)


def _on_os_open(path: Any = None, flags: Any = 0, *_: Any, **__: Any) -> None:
    if type(flags) is int and flags & (os.O_WRONLY | os.O_RDWR):
        _note(path, True)


def _on_rename(src: Any = None, dst: Any = None, *_: Any, **__: Any) -> None:
    _note(dst, True)


_OPEN = io.open
_open = _Wrapper(_OPEN, _on_open, "io:open")


def _names_of_open(module: Any) -> list[str]:
    """The names under which a module keeps `open`, such as `_builtin_open` in `bz2`."""
    namespace, ids = namespace_of(module), {id(_OPEN), id(_open)}
    if ids.isdisjoint(map(id, list(namespace.values()))):
        return []
    return [name for name, value in list(namespace.items()) if id(value) in ids]


def _install() -> None:
    global _sites
    if _sites[0] != len(sys.modules):
        modules = [m for name, m in list(sys.modules.items()) if name not in ("_io", __name__)]
        _sites = len(sys.modules), [(m, name) for m in modules for name in _names_of_open(m)]
    if opener := namespace_of(sys.modules.get(_NUMPY_OPENERS)).get("open"):
        _patches.replace(sys.modules[_NUMPY_OPENERS], "open", _wrap_method(opener, _on_open))
    for module, name in _sites[1]:
        if namespace_of(module).get(name) is _OPEN:
            _patches.replace(module, name, _open)
    for name, note in (("open", _on_os_open), ("replace", _on_rename), ("rename", _on_rename)):
        _patches.replace(os, name, _Wrapper(getattr(os, name), note, f"os:{name}"))
    # Pickle looks for the real `open` in its module, which before Python 3.12 is the patched `io`.
    _patches.replace(_OPEN, "__module__", "_io")
    if sys.version_info < (3, 11):  # That version's pathlib keeps references to the originals.
        for name, note in (("open", _on_open), ("replace", _on_rename), ("rename", _on_rename)):
            _patches.replace(pathlib.Path, name, _wrap_method(getattr(pathlib.Path, name), note))


def _reset_after_fork() -> None:
    global _lock, _watchers
    _lock, _watchers = threading.Lock(), 0
    _listeners.clear()
    _patches.undo()


system.after_fork(_reset_after_fork)


@contextmanager
def watching_opens(listeners: Sequence[Listener] | None) -> Iterator[None]:
    """Wrap `open` and its relatives inside the block, unless `listeners` is an empty list.

    A worker process has no listeners but still needs the wrappers, so it passes None.
    """
    global _watchers
    if listeners is not None and not listeners:
        yield
        return
    with _lock:
        _watchers += 1
        _listeners.extend(listeners or ())
        if _watchers == 1:
            _install()
    try:
        yield
    finally:
        with _lock:
            _watchers = max(0, _watchers - 1)
            _listeners[:] = [one for one in _listeners if one not in (listeners or ())]
            if not _watchers:
                _patches.undo()
