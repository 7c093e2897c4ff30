"""Recording which of the user's files the work depends on, and what they hold."""

from collections.abc import Iterable

from evalckpt.inspection.makeup import is_ignored
from evalckpt.records.schema import FileRecord
from evalckpt.store.examples import Slot
from evalckpt.store.read.files import FileChecker
from evalckpt.store.read.rules import Rules
from evalckpt.store.write.journal import Journal


class UserFiles:
    def __init__(self, rules: Rules, journal: Journal, checker: FileChecker) -> None:
        self.checker = checker
        self._rules = rules
        self._table = rules.index.user_files
        self._journal = journal

    @property
    def has_examples_own(self) -> bool:
        """Whether any example has files of its own."""
        return self._rules.index.totals.has_own_files

    def record(self, record: FileRecord) -> None:
        if not self._table.has(record):
            self._journal.append_file(record)

    def is_written_by_calls(self, name: str) -> bool:
        return name in self._table.written

    def owned_by(self, owner: str) -> list[str]:
        return sorted(self._table.files_of(owner))

    def share(self, source: str, owner: str, names: Iterable[str] | None = None) -> None:
        """Record that `owner` depends on these files of `source` too, or on all of them."""
        table = self._table
        held, has = table.owned.get(source, {}), table.owned.get(owner, {})
        for name in list(held) if names is None else held.keys() & names:
            for content in sorted(held[name] - has.get(name, set())):
                other = table.latest[name].other
                self._journal.append_file(FileRecord(0, name, content, other, "", owner))

    def check(self, slot: Slot, ignore: list[str]) -> None:
        """Record what the slot's own files hold now, so that work on other content is void."""
        for name in self._rules.files_read(slot):
            # Nothing could be made again from a file that is missing, so its work stands.
            if not is_ignored(name, ignore) and (record := self.checker.named(name)).hash:
                self.record(record)
