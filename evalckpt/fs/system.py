"""Everything that differs between Windows and POSIX. No other module checks the platform."""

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
    """A path with forward slashes, which is how runs store paths on every system."""
    return path.replace(os.sep, "/")


def relative_path(path: str, folder: str) -> str:
    """A path relative to `folder`, with slashes. A path on another drive stays absolute."""
    try:
        return slashed(os.path.relpath(path, folder))
    except ValueError:
        return slashed(path)


def drop_from_cache(descriptor: int) -> None:
    """Evict a file from the page cache, where the system allows it."""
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
    LONGEST_WAIT = 0.1  # Ctrl-C cannot interrupt a wait for a lock, so waits are kept short.
    CLOCK_TICK = 0.02  # A file's time may lag the clock by this much.
    MACHINE_FOLDERS = tuple(
        os.path.join(os.environ[name], "")
        for name in ("SYSTEMROOT", "PROGRAMFILES", "PROGRAMFILES(X86)", "PROGRAMDATA", "APPDATA")
        if os.environ.get(name)
    )
    COMPILED_MODULES: tuple[str, ...] = (os.path.join(sys.base_prefix, "DLLs", ""),)

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.CreateFileW.restype = ctypes.c_ssize_t
    _GENERIC_WRITE, _SHARE_ALL, _OPEN_EXISTING, _BACKUP_SEMANTICS = 0x40000000, 7, 3, 0x02000000
    _FAIL_IMMEDIATELY, _EXCLUSIVE = 1, 2
    _LOCKED_BYTE = 1 << 20  # A locked byte cannot be read, so lock one past the holder's name.
    _ERRORS = {1: errno.ENOSYS, 33: errno.EACCES, 50: errno.ENOTSUP}

    def _handle(descriptor: int) -> Any:
        return ctypes.c_void_p(msvcrt.get_osfhandle(descriptor))

    def host_name() -> str:
        return os.environ.get("COMPUTERNAME", "")

    def user_name() -> str:
        return "user"  # Only used inside the temporary folder, which is already per user.

    def after_fork(function: Callable[[], object]) -> None:
        """There is no fork."""

    def restore_signals_after_fork(restore: Callable[[], object]) -> None:
        """There is no fork."""

    def signal_main_thread(number: int) -> None:
        signal.raise_signal(signal.SIGINT)  # No other signal ends a sleep.

    def quoted(word: str) -> str:
        is_plain = word.replace("_", "").translate(dict.fromkeys(b"/:.-@+")).isalnum()
        return word if is_plain else '"' + list2cmdline([f" {word}"])[2:]

    def retry_while_in_use(function: Callable[..., T], *args: Any) -> T:
        """Retry for two seconds, as opening a file and replacing or removing it conflict here."""
        for _ in range(40):
            with suppress(PermissionError):
                return function(*args)
            time.sleep(0.05)
        return function(*args)

    def sync(descriptor: int) -> None:
        os.fsync(descriptor)

    def sync_path(path: str) -> None:
        # Not every file system can sync a folder, and not every folder may be opened for that.
        ignored = [OSError] if os.path.isdir(path) else []
        with suppress(*ignored):
            how = _GENERIC_WRITE, _SHARE_ALL, None, _OPEN_EXISTING, _BACKUP_SEMANTICS, None
            if (handle := _kernel.CreateFileW(path, *how)) == -1:
                raise ctypes.WinError(ctypes.get_last_error())
            descriptor = msvcrt.open_osfhandle(handle, 0)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def change_time(path: str, status: os.stat_result) -> int:
        """When the file last changed, in nanoseconds. Here `st_ctime` is its creation time."""
        times = (ctypes.c_int64 * 5)()  # The fourth is the change time, in 100 ns since 1601.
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
        flags = _FAIL_IMMEDIATELY | (0 if is_shared else _EXCLUSIVE)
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
    COMPILED_MODULES: tuple[str, ...] = ()  # They are inside the standard library's folder.

    def host_name() -> str:
        return os.uname().nodename

    def user_name() -> str:
        return str(os.getuid())

    def after_fork(function: Callable[[], object]) -> None:
        os.register_at_fork(after_in_child=function)

    def restore_signals_after_fork(restore: Callable[[], object]) -> None:
        """Call `restore` in every forked child, before the child can get a stop signal.

        Python forgets a signal for a handler of its own that comes just after the fork. A pool that
        terminates a new worker would then wait for that worker for ever.
        """
        forking = threading.local()

        def block() -> None:
            forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

        def unblock() -> None:
            signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

        os.register_at_fork(after_in_child=restore)
        os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=unblock)

    def signal_main_thread(number: int) -> None:
        signal.pthread_kill(threading.main_thread().ident or 0, number)

    def quoted(word: str) -> str:
        """Quote a word for the shell."""
        import shlex

        return shlex.quote(word)

    def retry_while_in_use(function: Callable[..., T], *args: Any) -> T:
        return function(*args)

    def sync(descriptor: int) -> None:
        # On macOS, fsync does not flush the drive's cache.
        if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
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
        """Lock a file without waiting. Raises `OSError` if another process holds the lock."""
        fcntl.lockf(descriptor, (fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)

    def unlock_and_close(descriptor: int) -> None:
        os.close(descriptor)


def wait_for(wait: Callable[[float], bool], seconds: float | None = None) -> bool:
    """Wait in slices that Ctrl-C can interrupt. Returns False if `seconds` pass first.

    `wait` is a function like `Event.wait`, which takes a timeout and returns whether it is done.
    """
    deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
    while not wait(max(0, min(LONGEST_WAIT, deadline - time.monotonic()))):
        if time.monotonic() >= deadline:
            return False
    return True
