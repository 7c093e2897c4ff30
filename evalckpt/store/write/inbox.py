"""The inbox: a folder where workers leave finished steps, so that a crash loses none of them.

Only the driver writes the log. It copies each file into the log, and then removes the file. Files
are named `<attempt>-<number>`, so the steps of one attempt can be found without a listing.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import NamedTuple

import msgspec

from evalckpt.errors import EvalckptError
from evalckpt.fs import Storage, StorageOptions, open_storage
from evalckpt.fs.storage import TEMPORARY
from evalckpt.log.lines import frame, is_whole
from evalckpt.records.schema import UNDECODABLE, StepRecord
from evalckpt.store.folder import COPIES, INBOX


class PendingStep(msgspec.Struct):
    """A step that is not in the log yet, with the blobs and files that must be recorded first."""

    record: StepRecord
    blobs: dict[str, bytes] = {}  # by name
    # For a copy of an inherited step, the identity or scorer that saved the original.
    inherited_from: str = msgspec.field(default="", name="lender")
    read: list[str] = []  # the paths of the files that were opened inside it
    opened: list[tuple[str, str]] = []  # the paths and signatures of all its attempt's files


class Address(NamedTuple):
    """How a worker finds the run. The worker has the right folder if it sees the driver's file."""

    path: str
    options: StorageOptions
    writer: str


class Inbox:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    @classmethod
    def reach(cls, address: Address) -> "Inbox | None":
        with suppress(EvalckptError):
            storage = open_storage(address.path, address.options)
            if any(address.writer in name for name in storage.list(COPIES).files):
                return cls(storage)
        return None

    def put(self, name: str, step: PendingStep) -> None:
        self._storage.put(f"{INBOX}/{name}", frame(0, msgspec.json.encode(step)))

    def read(self, name: str) -> PendingStep | None:
        line = self._storage.read(f"{INBOX}/{name}").rstrip()
        with suppress(*UNDECODABLE):
            return msgspec.json.decode(line, type=PendingStep) if is_whole(line) else None
        return None

    def of_attempt(self, name: str) -> Iterator[PendingStep | None]:
        """Yield an attempt's steps in order, with None for a damaged one."""
        with suppress(FileNotFoundError):
            for number in count():
                yield self.read(f"{name}-{number}")

    def names(self) -> list[str]:
        """Return the names of all files. Those of one attempt are in the order of its steps."""
        names = [name for name in self._storage.list(INBOX).files if not name.startswith(TEMPORARY)]
        return sorted(names, key=lambda name: (len(name), name))

    def everything(self) -> Iterator[tuple[str, PendingStep | None]]:
        for name in self.names():
            with suppress(FileNotFoundError):  # Another shard's driver has taken it.
                yield name, self.read(name)

    def remove(self, name: str) -> None:
        with suppress(EvalckptError):  # A file that stays is recognised by its id next time.
            self._storage.remove(f"{INBOX}/{name}")
