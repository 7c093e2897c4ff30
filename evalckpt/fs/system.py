"""All that differs between Windows and POSIX systems. No other file asks which it is on."""

import errno
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


def slashed(path: str) -> str:
    """A path as every system spells it, and as runs store it."""
    return path.replace(os.sep, "/")


def relative_path(path: str, folder: str) -> str:
    """With slashes. A path on another drive stays whole."""
    try:
        return slashed(os.path.relpath(path, folder))
    except ValueError:
        return slashed(path)


def drop_from_cache(descriptor: int) -> None:
    if sys.platform == "linux":
        with suppress(OSError):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


if sys.platform == "win32":
    import ctypes
    import msvcrt
    from subprocess import CREATE_NEW_PROCESS_GROUP, list2cmdline

    BINARY = os.O_BINARY  # Without it, a write turns LF into CRLF.
    STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK)
    CLOSED_PIPE = (errno.EPIPE, errno.EINVAL)
    OUT_OF_CTRL_C: dict[str, Any] = {"creationflags": CREATE_NEW_PROCESS_GROUP}  # for `Popen`
    LONGEST_WAIT = 0.1  # Ctrl-C does not end a wait for a lock, so none may last longer.
    CLOCK_TICK = 0.02  # A file's time may lag the clock by this much.
    MACHINE_FOLDERS = tuple(
        os.path.join(os.environ[name], "")
        for name in ("SYSTEMROOT", "PROGRAMFILES", "PROGRAMFILES(X86)", "PROGRAMDATA", "APPDATA")
        if os.environ.get(name)
    )
    COMPILED_MODULES: tuple[str, ...] = (os.path.join(sys.base_prefix, "DLLs", ""),)

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.CreateFileW.restype = ctypes.c_ssize_t
    _TO_WRITE, _SHARE_ALL, _IF_THERE, _EVEN_A_FOLDER = 0x40000000, 7, 3, 0x02000000
    _FAIL_AT_ONCE, _EXCLUSIVE = 1, 2
    _LOCKED_BYTE = 1 << 20  # No one may read a locked byte, so it lies past the holder's name.
    _ERRORS = {1: errno.ENOSYS, 33: errno.EACCES, 50: errno.ENOTSUP}

    def _handle(descriptor: int) -> Any:
        return ctypes.c_void_p(msvcrt.get_osfhandle(descriptor))

    def host_name() -> str:
        return os.environ.get("COMPUTERNAME", "")

    def user_name() -> str:
        return "user"  # It names a temporary folder, and each user has their own of those.

    def after_fork(function: Callable[[], object]) -> None:
        """There is no fork."""

    def signal_main_thread(number: int) -> None:
        signal.raise_signal(signal.SIGINT)  # No other signal ends a sleep.

    def quoted(word: str) -> str:
        is_plain = word.replace("_", "").translate(dict.fromkeys(b"/:.-@+")).isalnum()
        return word if is_plain else '"' + list2cmdline([f" {word}"])[2:]

    def patiently(function: Callable[..., T], *args: Any) -> T:
        """A file cannot be replaced or removed while it is open, nor opened at that moment."""
        for _ in range(40):
            with suppress(PermissionError):
                return function(*args)
            time.sleep(0.05)
        return function(*args)

    def sync(descriptor: int) -> None:
        os.fsync(descriptor)

    def sync_path(path: str) -> None:
        # Not every file system can sync a folder, and not every folder may be opened for it.
        with suppress(*[OSError] * os.path.isdir(path)):
            how = _TO_WRITE, _SHARE_ALL, None, _IF_THERE, _EVEN_A_FOLDER, None
            if (handle := _kernel.CreateFileW(path, *how)) == -1:
                raise ctypes.WinError(ctypes.get_last_error())
            descriptor = msvcrt.open_osfhandle(handle, 0)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def change_time(path: str, status: os.stat_result) -> int:
        """In nanoseconds. `st_ctime` is the time of creation here, which no edit changes."""
        times = (ctypes.c_int64 * 5)()  # The fourth is that of the change, in 100 ns since 1601.
        with suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY | BINARY)
            _kernel.GetFileInformationByHandleEx(_handle(descriptor), 0, times, 40)
            os.close(descriptor)
        return times[3] * 100 - 11_644_473_600 * 10**9 if times[3] else status.st_mtime_ns

    def _on_locked_byte(function: Any, descriptor: int, *flags: int) -> None:
        place = (ctypes.c_size_t * 5)(0, 0, _LOCKED_BYTE)  # an OVERLAPPED structure
        if not function(_handle(descriptor), *flags, 0, 1, 0, place):
            number = ctypes.get_last_error()
            raise OSError(_ERRORS.get(number, errno.EIO), ctypes.FormatError(number))

    def lock(descriptor: int, is_shared: bool = False) -> None:
        flags = _FAIL_AT_ONCE | (0 if is_shared else _EXCLUSIVE)
        _on_locked_byte(_kernel.LockFileEx, descriptor, flags)

    def unlock_and_close(descriptor: int) -> None:
        with suppress(OSError):  # Closing frees a lock too, but not at once.
            _on_locked_byte(_kernel.UnlockFileEx, descriptor)
        os.close(descriptor)

else:
    import fcntl

    _NO_SUCH_CALL = (errno.EINVAL, errno.ENOTSUP, errno.ENOTTY, errno.ENOSYS)
    BINARY = 0
    STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
    CLOSED_PIPE = (errno.EPIPE,)
    OUT_OF_CTRL_C: dict[str, Any] = {"start_new_session": True}
    LONGEST_WAIT = 3600.0
    CLOCK_TICK = 0.012
    MACHINE_FOLDERS = tuple("/proc/ /sys/ /dev/ /etc/ /usr/ /lib/ /run/ /var/run/ /System/".split())
    COMPILED_MODULES: tuple[str, ...] = ()  # They lie among the rest of the standard library.

    def host_name() -> str:
        return os.uname().nodename

    def user_name() -> str:
        return str(os.getuid())

    def after_fork(function: Callable[[], object]) -> None:
        os.register_at_fork(after_in_child=function)

    def signal_main_thread(number: int) -> None:
        signal.pthread_kill(threading.main_thread().ident or 0, number)

    def quoted(word: str) -> str:
        """As it would be typed in a shell."""
        import shlex

        return shlex.quote(word)

    def patiently(function: Callable[..., T], *args: Any) -> T:
        return function(*args)

    def sync(descriptor: int) -> None:
        if full_sync := getattr(fcntl, "F_FULLFSYNC", None):  # On macOS, fsync stops at a cache.
            try:
                fcntl.fcntl(descriptor, full_sync)
                return
            except OSError as error:
                if error.errno not in _NO_SUCH_CALL:
                    raise
        os.fsync(descriptor)

    def sync_path(path: str) -> None:
        """Sync a folder, or a file that another process wrote."""
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in _NO_SUCH_CALL:  # as on some network and FUSE file systems
                raise
        finally:
            os.close(descriptor)

    def change_time(path: str, status: os.stat_result) -> int:
        return status.st_ctime_ns

    def lock(descriptor: int, is_shared: bool = False) -> None:
        """Raises `OSError` at once if it is taken."""
        fcntl.lockf(descriptor, (fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)

    def unlock_and_close(descriptor: int) -> None:
        os.close(descriptor)


def wait_for(wait: Callable[[float], bool], seconds: float | None = None) -> bool:
    """Wait so that Ctrl-C is heard. `wait` takes a time limit, and says whether it is over."""
    deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
    while not wait(max(0, min(LONGEST_WAIT, deadline - time.monotonic()))):
        if time.monotonic() >= deadline:
            return False
    return True
