"""What the layers above may ask of a folder."""

import re
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import BinaryIO, NamedTuple, Protocol

TEMPORARY = ".evalckpt-tmp-"
_WITH_NAMES = (
    "abfs abfss az wasb wasbs ftp hdfs sftp smb ssh webhdfs".split()
)  # of a container or user


def without_password(url: str) -> str:
    """What stands before an `@` may be a token too, except where it is known to be a name."""

    def shown(login: re.Match[str]) -> str:
        name = login["login"].partition(":")[0]
        return f"{login['scheme']}://" + f"{name}@" * (login["scheme"] in _WITH_NAMES)

    return re.sub(r"(?P<scheme>[\w+-]*)://(?P<login>[^/]*)@", shown, url)


class Listing(NamedTuple):
    files: dict[str, int]  # name: size
    folders: list[str]


class GrowingFile(Protocol):
    def write(self, data: bytes, /) -> int: ...
    def sync(self) -> None: ...
    def close(self) -> None: ...


class Storage(ABC):
    """A folder. Names are relative to it and use `/`. Failures raise `StorageError`."""

    label: str  # as the user gave it, for messages
    address: str  # the same from any working directory
    can_append = False  # whether `create` works
    has_slow_requests = True  # whether reads are worth joining, and making ahead of need
    lock_folder: str | None = None  # a folder on a disk, where every writer sees the same locks

    def real_address(self) -> str:
        """The same for every path that leads to this folder."""
        return self.address

    def create(self, name: str) -> GrowingFile:
        """A new file to append to, with a durable name."""
        raise NotImplementedError

    @abstractmethod
    def child(self, name: str) -> "Storage": ...

    @abstractmethod
    def list(self, folder: str = "") -> Listing:
        """What a folder holds now. One that does not exist is empty."""

    @abstractmethod
    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        """Raises `FileNotFoundError` only if the file is known to be absent."""

    @abstractmethod
    def writing(self, name: str) -> AbstractContextManager[BinaryIO]:
        """A file that replaces `name`, whole and durably, if the block ends without an error."""

    def put(self, name: str, data: bytes) -> None:
        with self.writing(name) as file:
            file.write(data)

    @abstractmethod
    def remove(self, name: str) -> None:
        """Remove a file if it is there. After a power cut it may be back."""

    @abstractmethod
    def settle(self, *names: str) -> None:
        """Make durable the files and folders that a killed writer may have left unsynced."""
