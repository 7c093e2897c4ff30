"""The files in a run's `labels` folder.

Labels are kept outside the log, so they need no header and no lock, and no snapshot holds any. The
run's labels are the set of all intact lines in the folder, whatever their files and their order.
Labels that are given one at a time make many small files, so a cache holds their records in one.
"""

import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress

import msgspec

from evalckpt.errors import StorageError
from evalckpt.fs import Storage
from evalckpt.log.files import Files, WriterId
from evalckpt.log.lines import frame, is_whole
from evalckpt.log.reader import Damage, LogReader
from evalckpt.records import schema
from evalckpt.records.schema import LabelRecord
from evalckpt.store.examples import Slot, slot_of
from evalckpt.store.folder import LABELS
from evalckpt.text import warn

Labels = Mapping[Slot, frozenset[LabelRecord]]  # every record, including those that do not count

_CACHE = f"{LABELS}/.cache"
_MOST_UNCACHED_FILES = 100


class _Cache(msgspec.Struct):
    files: dict[str, int]  # the size of each file whose records are all here
    labels: list[LabelRecord]


class LabelFiles:
    """Reads a run's labels. `labels` is replaced when there are new ones, and is never changed."""

    def __init__(self, storage: Storage) -> None:
        self.labels: Labels = {}
        self._storage = storage
        self._files = Files(storage)
        self._cached_files: int | None = None  # how many the cache has, once that is known
        self._reader = LogReader(self._files, LABELS)
        self._found: dict[Slot, frozenset[LabelRecord]] = {}
        self._is_behind = False  # whether `_found` has records that `labels` lacks
        self._is_reading = False
        self._invalid: list[Damage] = []
        self._lock = threading.Lock()

    def refresh(self) -> Labels:
        """Read the files that are new, and return all labels."""
        with self._lock:
            if self._cached_files is None:
                listed = self._storage.list(LABELS).files
                self._load_cache({f"{LABELS}/{name}": size for name, size in listed.items()})
                if not listed:  # Most runs have no labels, and the reader would list them again.
                    return self.labels
            self._is_reading = True
            for _, lines in self._reader.read():
                for position, line in lines:
                    self._add(position, line)
            self._is_reading = False
            if self._is_behind:
                self.labels, self._is_behind = dict(self._found), False
            return self.labels

    def verify(self) -> None:
        """Also read the files that the cache has stood in for, so that their damage is known."""
        self._reader.skipped = {}
        self.refresh()

    def _load_cache(self, sizes: dict[str, int]) -> None:
        """Take the cache's records, unless it is damaged or one of its files is gone."""
        with suppress(FileNotFoundError, msgspec.DecodeError):
            if _CACHE in sizes and is_whole(line := self._storage.read(_CACHE).rstrip(b"\n")):
                cache = msgspec.json.decode(line, type=_Cache)
                if cache.files.items() <= sizes.items():
                    self._reader.skipped = cache.files
                    for record in cache.labels:
                        self._keep(record)
        self._cached_files = len(self._reader.skipped)

    def update_cache(self) -> None:
        """Write the cache again if many files have been read that it lacks."""
        with self._lock, suppress(StorageError):  # Without a cache, a run only opens more slowly.
            if self._is_reading:  # A read has failed, so some listed files may be unread.
                return
            files = self._reader.skipped | self._files.sizes
            for damage in self.damaged + self.torn:
                files.pop(damage.file, None)
            if len(files) - (self._cached_files or 0) > _MOST_UNCACHED_FILES:
                self._cached_files = len(files)
                records = [record for some in self._found.values() for record in some]
                self._storage.put(_CACHE, frame(0, msgspec.json.encode(_Cache(files, records))))

    def _add(self, position: int, line: bytes) -> None:
        try:
            record = schema.decode_label(line)
        except schema.UNDECODABLE as error:
            name, offset, _ = self._files.locate(position)
            self._invalid.append(Damage(name, offset, f"not a valid label: {error}"[:200]))
        else:
            self._keep(record)

    def _keep(self, record: LabelRecord) -> None:
        slot = slot_of(record.key, record.repeat)
        if record not in (known := self._found.get(slot, frozenset())):
            self._found[slot], self._is_behind = known | {record}, True

    @property
    def damaged(self) -> list[Damage]:
        return self._reader.damaged + self._invalid

    @property
    def torn(self) -> list[Damage]:
        return self._reader.torn


def write_labels(storage: Storage, records: Iterable[LabelRecord]) -> None:
    """Write the records to two new files, and return once they are durable."""
    data = b"".join(frame(number, schema.encode(one)) for number, one in enumerate(records))
    if not data:
        return
    first, second = (f"{LABELS}/{WriterId.after(0).file_name()}" for _ in range(2))
    storage.put(first, data)
    try:
        storage.put(second, data)
    except StorageError as error:
        warn(f"The labels are saved, but without the second copy against damage. {error}")
