"""The user's files that saved work depends on: their recorded hashes and their present content."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from evalckpt.dependencies import file_hashes
from evalckpt.dependencies.file_hashes import MISSING
from evalckpt.dependencies.fingerprints import is_ignored
from evalckpt.dependencies.project import Project
from evalckpt.fs.system import relative_path
from evalckpt.records.encoding import digest
from evalckpt.records.schema import FileRecord


class FileTable:
    """A summary of a run's `file` records."""

    def __init__(self) -> None:
        self.latest: dict[str, FileRecord] = {}
        self.hashes: dict[tuple[str, str], str] = {}  # by name and signature
        # By identity or scorer id: the files that it depends on, and every hash that each has had.
        self.owned: dict[str, dict[str, set[str]]] = defaultdict(dict)
        self.written: set[str] = set()
        self.raw: set[str] = set()
        self._orders: dict[str, tuple[Any, int]] = {}

    def add(self, writer: Any, record: FileRecord) -> None:
        name, order = record.path, (writer, record.order)
        if record.written:
            self.written.add(name)
            return
        if record.raw:
            self.raw.add(name)
        if order >= self._orders.get(name, order):
            self._orders[name], self.latest[name] = order, record
        if record.signature:
            self.hashes[name, record.signature] = record.hash
        if record.owner:
            self.owned[record.owner].setdefault(name, set()).add(record.hash)

    def has(self, record: FileRecord) -> bool:
        """Whether the table already has all that the record says."""
        name, latest = record.path, self.latest.get(record.path)
        if record.written:
            return name in self.written
        if record.raw and name not in self.raw:
            return False
        is_owned = not record.owner or record.hash in self.owned[record.owner].get(name, ())
        is_signed = not record.signature or (name, record.signature) in self.hashes
        return is_owned and is_signed and latest is not None and latest.hash == record.hash

    def holds(self, read: Mapping[str, str] | None) -> bool:
        """Whether each file in `read` still had the hash given there when it was last checked."""
        return not read or all(
            name in self.written or name not in self.latest or self.latest[name].hash == content
            for name, content in read.items()
        )

    def files_of(self, owner: str) -> dict[str, set[str]]:
        owned = self.owned.get(owner, {})
        return {name: hashes for name, hashes in list(owned.items()) if name not in self.written}


class FileChecker:
    """Hashes the user's files. A file is read only if its size or times have changed."""

    def __init__(self, table: FileTable, project: Project, run_folder: str) -> None:
        self.project = project
        self.run_folder = os.path.normpath(run_folder)
        self.seen: dict[str, FileRecord] = {}  # files checked on opening, to be recorded
        self._table = table
        self._hashes: dict[tuple[str, str], str] = {}

    def at(self, path: str, is_raw: bool = False) -> FileRecord:
        name, other = self.project.spellings(path)
        return self._check(name, other, path, is_raw)

    def named(self, name: str) -> FileRecord:
        other = self._table.latest[name].other if name in self._table.latest else ""
        return self._check(name, other, self.project.locate(name, other))

    def _check(self, name: str, other: str, path: str, is_raw: bool = False) -> FileRecord:
        signature = file_hashes.signature_of(path)
        content = self._table.hashes.get((name, signature)) or self._hashes.get((name, signature))
        if signature and not content:
            is_trusted = file_hashes.can_be_trusted(signature)
            content = self._hash_of(name, path, is_raw)
            if is_trusted and file_hashes.signature_of(path) == signature:
                self._hashes[name, signature] = content
            else:
                signature = ""
        return FileRecord(0, name, content or MISSING, other, signature, raw=is_raw)

    def _hash_of(self, name: str, path: str, is_raw: bool) -> str:
        """Hash a file. A text file keeps its earlier hash if only its line ends have changed."""
        content, before = file_hashes.content_hash(path), self._table.latest.get(name)
        if before is None or before.hash == content or is_raw or name in self._table.raw:
            return content
        return (
            before.hash if before.hash in file_hashes.hashes_with_other_line_ends(path) else content
        )

    def watched(self, paths: Iterable[str], ignore: list[str]) -> dict[str, str]:
        """Return a hash for each watched file or folder, by name."""
        found = {}
        for path in paths:
            contents = []
            for file in file_hashes.files_under(path, self.run_folder):
                if not is_ignored(self.project.name_of(file), ignore):
                    record = self.at(file, is_raw=True)
                    self.seen[record.path] = record
                    contents.append([relative_path(file, path), record.hash])
            found[self.project.name_of(path)] = digest(contents)[:16]
        return {name: content for name, content in found.items() if not is_ignored(name, ignore)}

    def changes(self, owner: str, ignore: list[str]) -> dict[str, str]:
        """Return "changed" or "gone", by name, for each differing file of a task or a scorer."""
        found = {}
        for name, hashes in self._table.files_of(owner).items():
            if not is_ignored(name, ignore):
                record = self.seen[name] = self.named(name)
                if hashes != {record.hash} and (record.hash or not file_hashes.is_temporary(name)):
                    found[name] = "changed" if record.hash else "gone"
        return found
