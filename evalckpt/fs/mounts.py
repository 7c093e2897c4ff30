"""A folder on a mount that stores a file only when it is closed, such as a mounted bucket.

On such a mount a sync does nothing, and a file can be neither renamed nor written after a sync. So
the folder is written like a bucket, in small files that are closed at once.
"""

import io
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, cast

from evalckpt.errors import StorageError
from evalckpt.fs import disk
from evalckpt.fs.local import LocalStorage, NewFile

MOUNT_TABLE = "/proc/self/mounts"
# FUSE file systems that behave like a disk. All others are assumed to store files at close.
_LIKE_A_DISK = re.compile(
    r"fuse\.(bindfs|ceph(-fuse)?|encfs|fuse-overlayfs|glusterfs|gocryptfs|grpcfuse|juicefs|mergerfs"
    r"|osxfs|sshfs)"
)


def stores_at_close(path: str) -> bool:
    """Whether a path is on such a mount. This can be detected only on Linux."""
    try:
        with open(MOUNT_TABLE, "rb") as file:
            table = file.read()
    except OSError:
        return False
    if b"fuse" not in table:
        return False
    real_path, kind, longest = os.path.realpath(path) + "/", "", 0
    for line in table.splitlines():
        _, point, its_kind, *_ = line.split(b" ")
        point = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), point)
        if len(point) >= longest and real_path.startswith(os.fsdecode(point).rstrip("/") + "/"):
            kind, longest = os.fsdecode(its_kind), len(point)
    return kind.partition(".")[0] == "fuse" and not _LIKE_A_DISK.fullmatch(kind)


def open_folder(path: str) -> LocalStorage:
    return (MountStorage if stores_at_close(os.path.expanduser(path)) else LocalStorage)(path)


class MountStorage(LocalStorage):
    """A folder that is read like a disk and written like a bucket."""

    can_append = False
    has_slow_requests = True

    @contextmanager
    def writing(self, name: str) -> Iterator[BinaryIO]:
        # Closing publishes a file even if the block raises, so spool first.
        with tempfile.TemporaryFile() as spool:
            yield cast(BinaryIO, spool)
            self._store(name, cast(BinaryIO, spool))

    def put(self, name: str, data: bytes) -> None:
        self._store(name, io.BytesIO(data))

    def _store(self, name: str, content: BinaryIO) -> None:
        path = self.path(name)
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            if os.path.exists(path):
                if self._has_content(name, content):  # Some mounts let no file be replaced.
                    return
                disk.remove(path)
            content.seek(0)
            with NewFile(path, self._label_of(name)) as file:
                shutil.copyfileobj(content, file, 1 << 20)
                file.sync()
        except (OSError, StorageError) as error:
            cause = error.__cause__ or error
            raise StorageError(
                f"Cannot write {self._label_of(name)}: {getattr(cause, 'strerror', cause)}. It is "
                "on a mount that stores a file only at its close. Check the mount, or give the "
                "bucket's own URL, such as gs://BUCKET/PATH or s3://BUCKET/PATH; what was saved "
                "is kept."
            ) from error

    def _has_content(self, name: str, content: BinaryIO) -> bool:
        size = content.seek(0, os.SEEK_END)
        content.seek(0)
        return os.path.getsize(self.path(name)) == size and self.read(name) == content.read()

    def settle(self, *names: str) -> None:
        """Nothing to do: a file is stored when it is closed."""
