"""A lock on a run, which the system releases when its process dies.

It is a record lock, which child processes do not inherit. On POSIX such a lock belongs to the whole
process and is dropped when any descriptor of its file is closed. So this module tracks the locks
that it holds, and never opens their files a second time.
"""

import errno
import hashlib
import os
import tempfile
import threading
import time
from contextlib import suppress

from evalckpt.errors import RunLocked, StorageError
from evalckpt.fs import system
from evalckpt.fs.storage import Storage
from evalckpt.text import keyword

_TAKEN = (errno.EAGAIN, errno.EACCES)
_NO_LOCKS_HERE = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EINVAL)
_guard = threading.Lock()
_held: dict[str, int] = {}  # path: descriptor


def _forget() -> None:
    global _guard
    _guard = threading.Lock()
    _held.clear()


system.after_fork(_forget)


def _path(storage: Storage, name: str) -> str:
    """The lock's file: inside the run if it is on a disk, and otherwise in a temporary folder."""
    if storage.lock_folder:
        return os.path.realpath(f"{storage.lock_folder}/{name}")
    run = hashlib.sha256(os.fsencode(storage.address)).hexdigest()[:24]
    return os.path.join(tempfile.gettempdir(), f"evalckpt-{system.user_name()}", f"{run}-{name}")


def _take(descriptor: int) -> bool:
    for _ in range(10):  # A reader's probe holds the lock for an instant.
        try:
            system.lock(descriptor)
            return True
        except OSError as error:
            if error.errno in _NO_LOCKS_HERE:
                return True  # The lock only saves money: the log is safe with many writers.
            if error.errno not in _TAKEN:
                raise
        time.sleep(0.02)
    return False


class Lock:
    """Held from creation until `release`. Raises `RunLocked` if another writer has it."""

    def __init__(self, storage: Storage, name: str) -> None:
        self._path = _path(storage, name)
        with _guard:
            try:
                holder = f"this process ({os.getpid()})" if self._path in _held else self._acquire()
            except OSError as error:
                raise StorageError(
                    f"Cannot write {storage.label}: {error.strerror}. Check the permissions and "
                    "the free space, or use another path. open_run() reads without writing."
                ) from error
        if holder:
            raise RunLocked(
                f"{storage.label} is being written by {holder}. Wait for it or stop it. To share "
                f"the work, give each writer its own {keyword('shard', '(index, count)', 'I/N')}."
            )

    def _acquire(self) -> str | None:
        """Take the lock and return None, or return a description of its holder."""
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | system.BINARY, 0o666)
        try:
            if not _take(descriptor):
                return os.read(descriptor, 200).decode(errors="replace").strip() or "a process"
            with suppress(OSError):  # The name is only for the next writer's error message.
                holder = f"process {os.getpid()} on {system.host_name()}"
                os.write(descriptor, holder.ljust(200).encode())
            _held[self._path] = descriptor
            return None
        finally:
            if self._path not in _held:
                os.close(descriptor)

    def release(self) -> None:
        with _guard:
            if self._path in _held:
                system.unlock_and_close(_held.pop(self._path))


def is_held(storage: Storage, name: str) -> bool | None:
    """Whether a process holds the lock, or None if that is unknown. Writes nothing."""
    path = _path(storage, name)
    with _guard:
        if path in _held:
            return True
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            return False if error.errno == errno.ENOENT else None
        try:
            system.lock(descriptor, is_shared=True)
            return False
        except OSError as error:
            return True if error.errno in _TAKEN else None
        finally:
            system.unlock_and_close(descriptor)
