"""A stand-in for a mounted bucket, behind evalckpt's storage seam.

It has the limits of gcsfuse and of Mountpoint together. A file is stored only when it is closed,
takes no write after a sync, and cannot be renamed, replaced or removed.
"""

import errno
import os

from evalckpt.fs import disk, mounts


def _refuse(*_):
    raise OSError(errno.EPERM, os.strerror(errno.EPERM))


class Mount:
    def __init__(self, folder, monkeypatch, kind="fuse.gcsfuse"):
        self.folder = folder / "my bucket"
        self.folder.mkdir()
        self.closes_left = None  # after which every close fails
        self.keeps_half = False  # of a file whose close fails, as after a kill
        self._unstored, self._synced = {}, set()
        point = str(self.folder.resolve()).replace(" ", r"\040")
        (folder / "mounts").write_text(f"/dev/sda / ext4 rw 0 0\nbucket {point} {kind} rw 0 0\n")
        monkeypatch.setattr(mounts, "MOUNT_TABLE", folder / "mounts")
        calls = {"write": self._write, "sync": self._synced.add, "close": self._close}
        for name, call in (calls | {"rename": _refuse, "remove": _refuse}).items():
            monkeypatch.setattr(disk, name, call)

    def _write(self, descriptor, data):
        if descriptor in self._synced:
            _refuse()
        self._unstored.setdefault(descriptor, bytearray()).extend(data)
        return len(data)

    def _close(self, descriptor):
        data, fails = self._unstored.pop(descriptor, b""), self.closes_left == 0
        self._synced.discard(descriptor)
        os.write(descriptor, data[: len(data) // 2 * self.keeps_half] if fails else data)
        os.close(descriptor)
        if fails:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        self.closes_left = self.closes_left and self.closes_left - 1
