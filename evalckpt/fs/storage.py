"""The interface of a folder, which every kind of storage implements."""

import re
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import BinaryIO, NamedTuple, Protocol

TEMPORARY = ".evalckpt-tmp-"  # the prefix of a file that is still being written
# The URL schemes that have a container's or user's name before the `@`.
_WITH_NAMES = "abfs abfss az wasb wasbs ftp hdfs sftp smb ssh webhdfs".split()


def without_password(url: str) -> str:
    """Remove a URL's login. The name goes too if it could be a token, as over HTTP."""

    def shown(login: re.Match[str]) -> str:
        name = login["login"].partition(":")[0]
        scheme = login["scheme"]
        return f"{scheme}://{name}@" if scheme in _WITH_NAMES else f"{scheme}://"

    return re.sub(r"(?P<scheme>[\w+-]*)://(?P<login>[^/]*)@", shown, url)


class Listing(NamedTuple):
    """The contents of one folder."""

    files: dict[str, int]  # name: size
    folders: list[str]


class GrowingFile(Protocol):
    """A file that is open for appending."""

    def write(self, data: bytes, /) -> int: ...
    def sync(self) -> None: ...
    def close(self) -> None: ...


class Storage(ABC):
    """A folder. Names are relative to it and use `/`. Failures raise `StorageError`."""

    label: str  # as the user gave it, for messages
    address: str  # the same from any working directory
    can_append = False  # whether `create` works
    has_slow_requests = True  # whether it pays to batch reads and to read ahead
    lock_folder: str | None = None  # a folder on a disk, where every writer sees the same locks

    def real_address(self) -> str:
        """An address that is the same for every path that leads to this folder."""
        return self.address

    def may_follow(self, path: str) -> bool:
        """Whether a reader of this folder may open a path that one of its records names."""
        return True

    def confine(self, other: "Storage") -> "Storage":
        """Return another folder, with the limits that a reader of this folder has."""
        return other

    def create(self, name: str) -> GrowingFile:
        """Create a file to append to. Its name is durable on return."""
        raise NotImplementedError

    @abstractmethod
    def child(self, name: str) -> "Storage": ...

    @abstractmethod
    def list(self, folder: str = "") -> Listing:
        """List a folder, without any caching. A folder that does not exist is empty."""

    @abstractmethod
    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        """Read a file or a range of it. `FileNotFoundError` means it is certainly absent."""

    @abstractmethod
    def writing(self, name: str) -> AbstractContextManager[BinaryIO]:
        """Write a file that replaces `name`, whole and durably, if the block raises no error."""

    def put(self, name: str, data: bytes) -> None:
        """Write a whole file durably."""
        with self.writing(name) as file:
            file.write(data)

    @abstractmethod
    def remove(self, name: str) -> None:
        """Remove a file if it exists. A power cut may bring it back."""

    @abstractmethod
    def settle(self, *names: str) -> None:
        """Make durable the files and folders that a killed writer may have left unsynced."""
