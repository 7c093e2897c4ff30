"""The system calls that change a local disk. Tests replace these to inject faults."""

import errno
import os
import sys

write = os.write
close = os.close
rename = os.replace
make_folder = os.mkdir


def create(path: str) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)


def sync(descriptor: int) -> None:
    if sys.platform == "darwin":
        import fcntl

        try:
            # On macOS, fsync stops at the drive's cache.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise
    os.fsync(descriptor)


def sync_path(path: str) -> None:
    """Sync a folder, or a file that another process wrote."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE file systems have no such operation.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
