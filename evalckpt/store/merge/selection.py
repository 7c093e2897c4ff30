"""Says what a copy of a run takes. A merge takes everything, and a prune leaves some things out.

A dropped revision keeps a header, which is marked `is_pruned`, so no revision's number changes. If
a kept revision still needs some of its work, that work and the settings in the header stay too.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from evalckpt.records.schema import FINGERPRINTS, FORMAT, Header, Key, OutputEntry, ResultEntry
from evalckpt.store.examples import Slot, key_of, slot_of
from evalckpt.store.index.index import Index
from evalckpt.store.read.headers import headers_of
from evalckpt.store.read.rules import identity_of, is_final, score_entries_of
from evalckpt.store.read.view import View

NO_SETTINGS = "pruned"  # the config hash of a dropped revision's header, which matches no config


class Selection:
    """Says which keys, revisions, work and files a copy has. This base class takes them all."""

    def has_key(self, key: Key) -> bool:
        return True

    def has_revision(self, identity: str) -> bool:
        return True

    def has_work(self, identity: str, slot: Slot) -> bool:
        return True

    def has_file(self, name: str, owner: str = "") -> bool:
        return True

    def header(self, header: Header) -> Header:
        """Return a header as the copy has it."""
        return header


def without_keys(settings: Any, keys: Collection[str]) -> Any:
    """Return a command's stored settings with these keys taken out of every `only`."""
    if isinstance(settings, list):
        return [without_keys(item, keys) for item in settings]
    if not isinstance(settings, dict):
        return settings
    return {
        name: [key for key in value if str(key) not in keys]
        if name == "only" and isinstance(value, list)
        else without_keys(value, keys)
        for name, value in settings.items()
    }


def _is_finished(view: View, entry: ResultEntry) -> bool:
    """Return whether a resume would call neither the task nor a scorer for this row."""
    if type(entry) is not OutputEntry:
        return is_final(entry)
    scores = [s for s in view.score_entries(entry).values() if not (s.failed or s.outage)]
    return is_final(entry) and len(scores) == len(view.header.scorers)


def may_replay_former_keys(view: View) -> bool:
    """Return whether a resume may take replies from keys that have left the dataset.

    Without `key`, an edit gives an example a new key, and an update finds its requests by content.
    """
    return view.header.is_update and not all(_is_finished(view, entry) for entry in view.rows)


def _files_by_key(index: Index) -> Iterator[tuple[Key, dict[str, str] | None]]:
    saved = index.all
    for slot in saved.results:
        for entry in saved.chain(slot):
            yield entry.key, entry.files
            yield from ((entry.key, score.files) for score in score_entries_of(entry))
    for table in (saved.steps.values(), saved.requests.values()):
        yield from ((step.key, step.files) for steps in table for step in steps)


class Pruned(Selection):
    """Takes the `keep` revisions of one run that were used last, without the keys in `forget`.

    Keys are compared as text, since a command line cannot tell 7 from "7".
    """

    def __init__(self, view: View, keep: int | None, forget: Collection[str]) -> None:
        self._index = view.rules.index
        self._forget = set(forget)
        self._kept: set[str] | None = None
        # By dropped identity: the slots whose work a kept revision shows, or may yet replay.
        self._needed: dict[str, set[Slot]] = defaultdict(set)
        self._needed_whole: set[str] = set()
        if keep is not None:
            last_use = {h.identity: n for n, h in enumerate(headers_of(self._index))}
            kept = sorted(view.revisions(), key=lambda one: last_use[one.header.identity])[-keep:]
            self._kept = {revision.header.identity for revision in kept}
            for revision in kept:
                self._add_needs_of(view.at(revision))

    def _add_needs_of(self, view: View) -> None:
        header = view.header
        if view.total is None:
            self._needed_whole.update(header.adopts)
        if may_replay_former_keys(view):
            keys = set(view.keys())
            former = [slot for slot in self._index.all.steps if key_of(slot) not in keys]
            for identity in header.accepts + header.replays if former else ():
                self._needed[identity].update(former)
        for entry in view.rows:
            if not self.has_key(entry.key):
                continue
            sources = [identity_of(entry)]
            if not _is_finished(view, entry):
                sources += header.accepts + header.replays
            if not entry.position:  # An imported output may be under another key.
                self._needed_whole.update(header.adopts)
            for identity in sources:
                self._needed[identity].add(slot_of(entry.key, entry.repeat))

    def has_key(self, key: Key) -> bool:
        return str(key) not in self._forget

    def has_revision(self, identity: str) -> bool:
        return self._kept is None or identity in self._kept

    def _has_settings(self, identity: str) -> bool:
        is_needed = identity in self._needed or identity in self._needed_whole
        return is_needed or self.has_revision(identity)

    def has_work(self, identity: str, slot: Slot) -> bool:
        return self.has_key(key_of(slot)) and (
            self.has_revision(identity)
            or identity in self._needed_whole
            or slot in self._needed.get(identity, ())
        )

    @cached_property
    def _files_of_examples(self) -> tuple[set[str], set[str]]:
        """The files that the remaining examples read, and those that only forgotten ones read."""
        remaining, forgotten = set[str](), set[str]()
        for key, files in _files_by_key(self._index):
            (remaining if self.has_key(key) else forgotten).update(files or ())
        return remaining, forgotten - remaining

    @cached_property
    def _key_in_a_name(self) -> re.Pattern[str]:
        # A number or a letter or two may be in a file's name by chance.
        keys = [re.escape(key) for key in self._forget if len(key) > 2 and not key.isdigit()]
        return re.compile(rf"(?<![^\W_])({'|'.join(keys) or '(?!)'})(?![^\W_])")

    def _is_named_after_a_key(self, name: str) -> bool:
        return bool(self._key_in_a_name.search(name.rpartition("/")[2]))

    def is_file_of_forgotten(self, name: str) -> bool:
        """Return whether only forgotten examples read a file, or it is named after one."""
        return name in self._files_of_examples[1] or self._is_named_after_a_key(name)

    def has_file(self, name: str, owner: str = "") -> bool:
        """Return whether to copy a file's record. `owner` is an identity or a scorer's id."""
        if owner in self._identities and not self._has_settings(owner):
            return False
        if not self._forget or name in self._files_of_examples[0]:
            return True
        # Of the other files, only the shared ones matter to a result. The rest are dropped, since
        # their names may come from a forgotten example.
        return name in self._shared_files and not self._is_named_after_a_key(name)

    @cached_property
    def _identities(self) -> set[str]:
        return {header.identity for header in headers_of(self._index)}

    @cached_property
    def _shared_files(self) -> set[str]:
        table = self._index.user_files
        return {name for owner in table.owned for name in table.files_of(owner)}

    def header(self, header: Header) -> Header:
        if not self._has_settings(header.identity):
            return Header(0, FORMAT, FINGERPRINTS, header.identity, NO_SETTINGS, is_pruned=True)
        if not self.has_revision(header.identity):
            header = replace(header, is_pruned=True, launch=None, custom=None)
        surroundings = {
            name: content
            for name, content in header.surroundings.items()
            if not (self._forget and self.is_file_of_forgotten(name))
        }
        launch = without_keys(header.launch, self._forget)
        return replace(header, launch=launch, surroundings=surroundings)
