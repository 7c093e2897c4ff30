"""Keeps the viewer inside the folder that it was given, whatever a request or a run names."""

import os
from contextlib import AbstractContextManager, suppress
from typing import BinaryIO

from evalckpt.errors import BadInput, EvalckptError
from evalckpt.fs import Storage
from evalckpt.fs.storage import GrowingFile, Listing
from evalckpt.store.folder import is_inside
from evalckpt.store.read.revisions import locate


def is_plain_name(name: str) -> bool:
    """Whether a name is a relative path that only leads down. A URL has an empty part."""
    parts = name.replace("\\", "/").split("/")
    return "\0" not in name and not {"", ".", ".."} & set(parts)


class ConfinedStorage(Storage):
    """A folder that refuses every name and every symbolic link that leads out of `root`."""

    def __init__(self, folder: Storage, root: Storage | None = None, label: str = "") -> None:
        self._folder, self._root = folder, root or folder
        self._checked: set[str] = set()  # Resolving links is slow, so it is done once a listing.
        self.label, self.address = label or folder.label, folder.address
        self.can_append, self.has_slow_requests = folder.can_append, folder.has_slow_requests

    @property
    def lock_folder(self) -> str | None:  # type: ignore[override]
        """The folder of locks, or `None` if a link in it leads out.

        Locks are probed by path, without `_check`, so the links are checked here.
        """
        if path := self._folder.lock_folder:
            with suppress(EvalckptError):
                for name in self.list(locks := os.path.basename(path)).files:
                    self._check(f"{locks}/{name}")
                return path
        return None

    def _check(self, name: str) -> str:
        if name not in self._checked:
            target = self._folder.child(name) if name else self._folder
            if (name and not is_plain_name(name)) or not is_inside(target, self._root):
                raise BadInput(
                    f"{f'{self.label}/{name}'.rstrip('/')} leads out of {self._root.label}, so "
                    "it is not served. To see it, view a folder that holds the link's target."
                )
            self._checked.add(name)
        return name

    def may_follow(self, path: str) -> bool:
        with suppress(EvalckptError, ValueError):
            return "://" not in path and is_inside(locate(path, None, self.confine)[0], self._root)
        return False

    def confine(self, other: Storage) -> Storage:
        return ConfinedStorage(other, self._root)

    def real_address(self) -> str:
        return self._folder.real_address()

    def child(self, name: str) -> Storage:
        label = f"{self.label.rstrip('/')}/{name}"
        return ConfinedStorage(self._folder.child(name), self._root, label)

    def list(self, folder: str = "") -> Listing:
        self._checked = set()
        return self._folder.list(self._check(folder))

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        return self._folder.read(self._check(name), start, size)

    def create(self, name: str) -> GrowingFile:
        return self._folder.create(self._check(name))

    def writing(self, name: str) -> AbstractContextManager[BinaryIO]:
        return self._folder.writing(self._check(name))

    def put(self, name: str, data: bytes) -> None:
        self._folder.put(self._check(name), data)

    def remove(self, name: str) -> None:
        self._folder.remove(self._check(name))

    def settle(self, *names: str) -> None:
        self._folder.settle(*map(self._check, names))
