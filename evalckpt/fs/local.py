"""A folder on a disk, with the syncs that fsspec's local file system leaves out."""

import errno
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from evalckpt.errors import StorageError
from evalckpt.fs import disk, system
from evalckpt.fs.storage import TEMPORARY, Listing, Storage


def _failure(action: str, path: str, error: OSError) -> StorageError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        advice = "Free some space, then run again"
    elif error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        advice = "Check the permissions and that no program holds it open, or use another path"
    else:
        advice = "Check the path and the disk, then run again"
    cause = error.strerror or error
    return StorageError(f"Cannot {action} {path}: {cause}. {advice}; what was saved is kept.")


class NewFile(io.RawIOBase):
    """A newly created file. Each write reaches the operating system before it returns."""

    _descriptor = -1

    def __init__(self, path: str, label: str) -> None:
        self._label = label
        self._descriptor = disk.create(path)
        self._had_name = self._has_name()  # Some file systems always report no links.

    def _has_name(self) -> bool:
        return os.fstat(self._descriptor).st_nlink > 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        try:
            written = disk.write(self._descriptor, data)
            while written < len(data):
                written += disk.write(self._descriptor, memoryview(data)[written:])
        except OSError as error:
            raise _failure("write", self._label, error) from error
        return written

    def tell(self) -> int:
        return os.lseek(self._descriptor, 0, os.SEEK_CUR)

    def sync(self) -> None:
        try:
            disk.sync(self._descriptor)
            is_removed = self._had_name and not self._has_name()
        except OSError as error:
            # The page cache may hold bytes that never reach the disk. A resume must not see them.
            system.drop_from_cache(self._descriptor)
            raise _failure("sync", self._label, error) from error
        if is_removed:  # Writes to an unlinked file succeed, but no one can read them.
            raise StorageError(
                f"{self._label} was removed or replaced while it was being written, so nothing "
                "more can be saved in it. Run again, and leave the folder alone meanwhile."
            )

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        super().close()
        if descriptor >= 0:
            try:
                disk.close(descriptor)
            except OSError as error:  # A network file system may store a file only at its close.
                raise _failure("close", self._label, error) from error


class LocalStorage(Storage):
    """A folder on a local or network disk."""

    can_append = True
    has_slow_requests = False

    def __init__(self, path: str) -> None:
        self.label = system.slashed(path)
        self.address = system.slashed(os.path.abspath(os.path.expanduser(path)))
        self.lock_folder = self.path("locks") if self.can_append else None
        self._durable_folders: set[str] = set()

    def real_address(self) -> str:
        return os.path.realpath(self.address)

    def child(self, name: str) -> Storage:
        return type(self)(os.path.normpath(self._label_of(name)))

    def path(self, name: str) -> str:
        return f"{self.address}/{name}" if name else self.address

    def _label_of(self, name: str) -> str:
        return system.slashed(os.path.join(self.label, name)) if name else self.label

    def list(self, folder: str = "") -> Listing:
        found = Listing({}, [])
        try:
            with os.scandir(self.path(folder)) as entries:
                for entry in entries:
                    with suppress(FileNotFoundError):  # renamed since the scan began
                        if entry.is_dir():
                            found.folders.append(entry.name)
                        else:
                            found.files[entry.name] = entry.stat().st_size
        except FileNotFoundError:
            pass
        except OSError as error:
            is_file = os.path.isfile(self.path(folder))  # Windows reports an invalid name.
            cause = NotADirectoryError(errno.ENOTDIR, "Not a directory") if is_file else error
            raise _failure("list", self._label_of(folder), cause) from error
        return found

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        try:
            with system.retry_while_in_use(io.FileIO, self.path(name)) as file:
                file.seek(start)
                return file.readall() if size is None else file.read(size)
        except FileNotFoundError:
            raise
        except OSError as error:
            raise _failure("read", self._label_of(name), error) from error

    def _make_folder(self, path: str) -> None:
        """Create a folder and its parents, and make their names durable."""
        if path in self._durable_folders:
            return
        parent = os.path.dirname(path)
        if parent == path and not os.path.isdir(path):
            raise FileNotFoundError(errno.ENOENT, "There is no such drive")
        if not os.path.isdir(parent) or path.startswith(f"{self.address}/"):
            self._make_folder(parent)
        if not os.path.isdir(path):
            with suppress(FileExistsError):
                disk.make_folder(path)
        # The process that made a folder may have died before syncing its name, so sync even if the
        # folder existed. Folders above ours may not be readable.
        while True:
            with suppress(PermissionError):
                disk.sync_path(parent)
            if path != self.address or parent == os.path.dirname(parent):
                break
            parent = os.path.dirname(parent)
        self._durable_folders.add(path)

    def create(self, name: str) -> NewFile:
        folder = os.path.dirname(self.path(name))
        try:
            self._make_folder(folder)
            file = NewFile(self.path(name), self._label_of(name))
            disk.sync_path(folder)
        except OSError as error:
            raise _failure("create", self._label_of(name), error) from error
        return file

    @contextmanager
    def writing(self, name: str) -> Iterator[BinaryIO]:
        folder = os.path.dirname(self.path(name))
        temporary = os.path.join(folder, TEMPORARY + os.urandom(8).hex())
        try:
            self._make_folder(folder)
            with NewFile(temporary, self._label_of(name)) as file:
                buffered = io.BufferedWriter(file, 1 << 16)
                yield buffered
                buffered.flush()
                file.sync()
            disk.rename(temporary, self.path(name))
            # The name is durable only once its folder is synced.
            disk.sync_path(folder)
        except BaseException as error:
            with suppress(OSError):
                os.unlink(temporary)
            if isinstance(error, OSError):
                raise _failure("write", self._label_of(name), error) from error
            raise

    def remove(self, name: str) -> None:
        try:
            with suppress(FileNotFoundError):
                disk.remove(self.path(name))
        except OSError as error:
            raise _failure("remove", self._label_of(name), error) from error

    def settle(self, *names: str) -> None:
        for name in names:
            try:
                disk.sync_path(self.path(name))
            except FileNotFoundError:
                continue
            except OSError as error:
                raise _failure("sync", self._label_of(name), error) from error
