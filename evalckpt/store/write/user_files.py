"""Records which of the user's files the work depends on, and the hashes of those files."""

from collections.abc import Iterable

from evalckpt.dependencies.fingerprints import is_ignored
from evalckpt.records.schema import FileRecord
from evalckpt.store.examples import Slot
from evalckpt.store.index.file_table import FileChecker
from evalckpt.store.read.rules import Rules
from evalckpt.store.write.journal import Journal


class UserFiles:
    def __init__(self, rules: Rules, journal: Journal, checker: FileChecker) -> None:
        self.checker = checker
        self._rules = rules
        self._table = rules.index.user_files
        self._journal = journal

    @property
    def has_example_files(self) -> bool:
        """Whether any file belongs to a single example, and not to the task as a whole."""
        return self._rules.index.totals.has_own_files

    def record(self, record: FileRecord) -> None:
        if not self._table.has(record):
            self._journal.append_file(record)

    def is_written_by_calls(self, name: str) -> bool:
        return name in self._table.written

    def is_known(self, name: str) -> bool:
        return name in self._table.latest

    def has_several_versions(self, owner: str, name: str) -> bool:
        return len(self._table.owned.get(owner, {}).get(name, ())) > 1

    def owned_by(self, owner: str) -> list[str]:
        return sorted(self._table.files_of(owner))

    def share(self, source: str, owner: str, names: Iterable[str] | None = None) -> None:
        """Record that `owner` also depends on the named files of `source`, by default all."""
        table = self._table
        of_source, of_owner = table.owned.get(source, {}), table.owned.get(owner, {})
        for name in list(of_source) if names is None else of_source.keys() & names:
            for content in sorted(of_source[name] - of_owner.get(name, set())):
                other = table.latest[name].other
                self._journal.append_file(FileRecord(0, name, content, other, "", owner))

    def check(self, slot: Slot, ignore: list[str]) -> None:
        """Record the present hashes of a slot's files, which voids work done on other content."""
        for name in self._rules.files_read(slot):
            # Work cannot be redone from a missing file, so the saved work stays valid.
            if not is_ignored(name, ignore) and (record := self.checker.named(name)).hash:
                self.record(record)
