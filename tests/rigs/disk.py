"""A disk that knows what was synced, and fails on request, behind evalckpt's storage seam."""

import errno
import os
import re
import shutil
import stat
import threading
import traceback
from pathlib import Path

from evalckpt.fs import disk
from evalckpt.store.write.snapshots import Snapshots

ERRORS = {"no space": errno.ENOSPC, "I/O error": errno.EIO, "short write": errno.ENOSPC}
POWER_CUTS = ("dropped", "reordered", "garbled")
FAULTS = (*ERRORS, "kill", *POWER_CUTS)
_SECTOR = 64  # small, so that a record spans several
# Checksums, hashes, ids, times and folders, which differ between two runs that did the same.
_BY_CHANCE = re.compile(rb'(?<=[":-])[0-9a-f]{8,}\b(?![.]\d)|(?<=:)\d+[.e][\de-]+|"/[^"]*/')


def _outline(name, data):
    if name.endswith(".jsonl"):
        return _BY_CHANCE.sub(b"", data)
    is_snapshot = data.startswith(b"evalckpt ")  # Its columns are binary, and full of times.
    return tuple(re.findall(rb'"kind":"\w+"', data)) if is_snapshot else data


class Disk:
    """Calls go to real files. `power_cut` then undoes what no sync had made durable."""

    def __init__(self, monkeypatch, random, ignored=()):
        self._random = random
        self._ignored = ignored  # calls that do nothing, to show that the harness can fail
        self._lock = threading.RLock()
        self._synced = {}  # inode: bytes that are durable
        self._names = {}  # a name that is not durable yet: the content that it replaced
        self._paths = {}  # inode: name
        self.arm(None, None)
        for name in ("write", "rename", "make_folder", "create", "sync", "sync_path"):
            monkeypatch.setattr(disk, name, self._guarded(name))

    def arm(self, fault, call):
        self.fault, self._countdown, self.struck = fault, call, False
        self.struck_a_snapshot = False  # Nothing depends on one, so the run may go on.

    def _guarded(self, name):
        def call(*args):
            with self._lock:
                if self.struck and self.fault not in ERRORS:
                    raise OSError(errno.EIO, "The process is gone")
                if self._countdown == 0 and not self.struck:
                    self.struck = True
                    callers = (frame.f_code for frame, _ in traceback.walk_stack(None))
                    self.struck_a_snapshot = Snapshots.take.__code__ in callers
                    self._strike(name, *args)
                if self._countdown:
                    self._countdown -= 1
                return None if name in self._ignored else getattr(self, f"_{name}")(*args)

        return call

    def _strike(self, name, *args):
        if name == "write" and self.fault not in ("no space", "I/O error"):
            os.write(args[0], bytes(args[1])[: self._random.randrange(len(args[1]))])
        if name == "sync" and self.fault in ERRORS:
            # As on Linux: the bytes are dropped, and the next sync would report success.
            status = os.fstat(args[0])
            start = self._synced[status.st_ino]
            os.pwrite(args[0], bytes(status.st_size - start), start)
        number = ERRORS.get(self.fault, errno.EIO)
        raise OSError(number, os.strerror(number))

    def _write(self, descriptor, data):
        # A write may also be short with no error.
        short = self._random.random() < 0.1
        return os.write(descriptor, bytes(data)[: len(data) // 2 + 1] if short else data)

    def _create(self, path):
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        inode = os.fstat(descriptor).st_ino
        self._synced[inode], self._paths[inode], self._names[path] = 0, path, None
        return descriptor

    def _make_folder(self, path):
        os.mkdir(path)
        self._names[path] = None

    def _rename(self, old, new):
        self._names.setdefault(new, Path(new).read_bytes() if os.path.exists(new) else None)
        os.replace(old, new)
        self._paths[os.stat(new).st_ino] = new

    def _sync(self, descriptor):
        status = os.fstat(descriptor)
        self._synced[status.st_ino] = status.st_size

    def _sync_path(self, path):
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            self._names = {n: c for n, c in self._names.items() if os.path.dirname(n) != path}
        elif "sync" not in self._ignored:
            self._synced[status.st_ino] = status.st_size

    def power_cut(self, how):
        with self._lock:
            for inode, path in self._paths.items():
                if os.path.isfile(path) and os.stat(path).st_ino == inode:
                    data, size = Path(path).read_bytes(), self._synced[inode]
                    Path(path).write_bytes(data[:size] + self._remains(data[size:], how))
            for name, replaced in self._names.items():
                if os.path.exists(name) and (how == "dropped" or self._random.random() < 0.5):
                    shutil.rmtree(name) if os.path.isdir(name) else os.unlink(name)
                    if replaced is not None:
                        Path(name).write_bytes(replaced)
            self._names, self._paths = {}, {}

    def state(self, folder):
        """What a folder holds and how much of that is durable, without its ids and times."""
        found = []
        for parent, folders, files in os.walk(folder):
            for name in (*folders, *files):
                path, content = os.path.join(parent, name), ()
                if name in files:
                    data, inode = Path(path).read_bytes(), os.stat(path).st_ino
                    size = self._synced[inode] if inode in self._paths else len(data)
                    content = _outline(name, data[:size]), _outline(name, data[size:])
                place = re.sub("[0-9a-f]{12,}", "", path.removeprefix(str(folder)))
                found.append((place, path in self._names, content))
        return frozenset(found)

    def _remains(self, data, how):
        if how == "dropped":
            return b""
        lost = bytes if how == "reordered" else self._random.randbytes
        sectors = [data[start : start + _SECTOR] for start in range(0, len(data), _SECTOR)]
        return b"".join(s if self._random.random() < 0.8 else lost(len(s)) for s in sectors)
