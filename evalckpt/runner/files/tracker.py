"""Decides which examples depend on a file that a task or a scorer has read.

A cache in the user's code may hide every read of a file but the first. So all examples depend on a
file, unless the example that read the file contains its name. In that case the file belongs to each
example that contains the name, whether or not that example opens the file. Also because of such
caches, every file that any call has opened is recorded before any call's result is.
"""

import os
import threading
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from evalckpt.dependencies import file_hashes
from evalckpt.dependencies.fingerprints import Dependencies, is_ignored
from evalckpt.fs.system import CLOCK_TICK, slashed
from evalckpt.records import objects
from evalckpt.records.schema import FileRecord
from evalckpt.runner.files.authors import Author, Authors, Listing, listing_of
from evalckpt.runner.files.open_hooks import RAW, WRITTEN
from evalckpt.runner.plan.planner import Job
from evalckpt.store.write.recorder import Recorder
from evalckpt.text import warn

# A word that matches more files, such as the name of a folder, does not tell examples apart.
_MAX_FILES_PER_WORD = 200
# By cached function: the files that it read in this process's earlier runs, and may not reopen.
_read_before: WeakKeyDictionary[CodeType, set[str]] = WeakKeyDictionary()


def _words_in(value: Any, depth: int = 0) -> Iterator[str]:
    """Yield the values in an example that might name a file, cut to a path's last two parts."""
    if isinstance(value, str | PurePath) or (type(value) is int and value.bit_length() < 200):
        if 0 < len(text := str(value)) < 1000 and "\n" not in text:
            yield "/".join(slashed(text).removeprefix("./").rstrip("/").split("/")[-2:])
    elif depth < 6:
        family = objects.family_of(type(value))
        value = objects.fields_of(value, family) if family else value
        items = value.values() if isinstance(value, Mapping) else value
        for item in items if isinstance(value, Mapping | list | tuple | set) else ():
            yield from _words_in(item, depth + 1)


def _ways_to_name(name: str) -> set[str]:
    """Return the words by which an example might name a file: its name, stem or folder."""
    *folders, last = name.split("/")
    endings = {last, last.partition(".")[0], os.path.splitext(last)[0]}
    paths = {f"{folder}/{ending}" for folder in folders[-1:] for ending in endings}
    return {*endings, *paths, *folders[-1:], "/".join(folders[-2:])} - {""}


class FileTracker:
    """Records the files that the task, or one scorer, reads.

    `owner` is the task's identity or the scorer's fingerprint. The files that all examples depend
    on are recorded under that owner.
    """

    def __init__(
        self,
        recorder: Recorder,
        dependencies: Dependencies,
        owner: str,
        started: float,
        at_start: Listing,
    ) -> None:
        self.in_flight: dict[int, Job] = {}
        self.has_seen_files = False
        self._files = recorder.user_files
        self._checker = recorder.user_files.checker
        self._dependencies = dependencies
        self._owner = owner
        self._started = started
        self._authors = Authors(at_start, dependencies)
        self._lock = threading.Lock()
        # Each file that is not recorded yet: its path, its signature, and its possible readers.
        self._opened: deque[tuple[str, str, list[Job]]] = deque()
        self._settled: dict[str, str] = {}  # by path, the signatures of files that are dealt with
        self._shared: dict[str, str] = {}  # by path, the hashes of files that all examples share
        # The files of single examples, indexed by one of the words that named each file. An entry
        # holds all of those words, and the file's hash.
        self._named: dict[str, dict[str, tuple[set[str], str]]] = defaultdict(dict)
        # The files that were opened on users' threads. Any step may have been the reader.
        self._from_threads: set[str] = set()
        # A name is appended when its file is first heard of, and whenever it is recorded for all
        # examples. `_names_given` counts how many of the names each step function has been given.
        self._names_from_threads: list[str] = []
        self._names_given: dict[str, int] = {}
        self._inherited: set[tuple[str, str]] = set()  # the old and the new owner
        self._source_paths: dict[str, tuple[str, ...]] = {}
        self._changed: dict[str, bool] = {}  # whether any file has changed, by owner
        cached = [path for code in dependencies.readers for path in _read_before.get(code, ())]
        for path in map(os.path.abspath, [*dependencies.files, *cached]):
            name = self._checker.project.name_of(path)
            if self._may_count(path, name) and not file_hashes.looks_like_scratch(name):
                recorder.user_files.record(replace(self._checker.at(path), owner=owner))

    def note(self, path: str, signature: str, *jobs: Job) -> None:
        """Queue a file that one of the jobs has opened."""
        if self._settled.get(path) not in (signature, WRITTEN):
            self._opened.append((path, signature, list(jobs)))
            self.has_seen_files = True

    def note_from_thread(self, path: str, signature: str, frame: FrameType) -> None:
        """Queue a file that was opened on a user's thread, if it seems to be for a running job."""
        codes = [outer.f_code for outer, _ in traceback.walk_stack(frame)]
        is_pooled = any(slashed(code.co_filename).endswith("futures/thread.py") for code in codes)
        is_near = is_pooled and path.startswith(self._checker.project.folder + os.sep)
        jobs = list(self.in_flight.values())
        if jobs and (is_near or not self._dependencies.codes.isdisjoint(codes)):
            if path not in self._from_threads:
                self._names_from_threads.append(self._checker.project.name_of(path))
                self._from_threads.add(path)
            self.note(path, signature, *jobs)

    @property
    def has_unrecorded(self) -> bool:
        return bool(self._opened)

    def settle(self, job: Job) -> dict[str, str] | None:
        """Record the queued files, which may take long, and return the job's file hashes."""
        if self._opened:
            self._record()
        return self._files_of(job) if self.has_seen_files else None

    def _record(self) -> None:
        with self._lock:
            for _ in range(len(self._opened)):
                path, signature, jobs = self._opened[0]
                if self._settled.get(path) not in (signature, WRITTEN):
                    self._classify(path, signature, jobs)
                self._opened.popleft()

    def _files_of(self, job: Job) -> dict[str, str] | None:
        """Return the hashes of the files that belong to the job's example, by name."""
        words = set(_words_in(job.example)) if self._named else set()
        named = {
            name: content
            for word in words
            for name, (naming, content) in list(self._named.get(word, {}).items())
            if naming <= words
        }
        return named | (job.files or {}).get(self._owner, {}) or None

    def add_to(self, job: Job, read: Mapping[str, str]) -> None:
        self.has_seen_files, job.files = True, job.files or {}
        job.files.setdefault(self._owner, {}).update(read)

    # Steps depend on some of the shared files. Each step function is a separate owner of files.

    def give_to_steps(self, owner: str, paths: list[str]) -> None:
        """Record that a step function depends on `paths`, and on files read on users' threads."""
        start = self._names_given.get(owner, 0)
        heard = self._names_from_threads[start:]
        if paths or heard:
            names = {*heard, *map(self._checker.project.name_of, paths)}
            self._files.share(self._owner, owner, names)
            # Only afterwards, or another thread could save its step before these records.
            self._names_given[owner] = start + len(heard)

    def have_changed(self, owner: str) -> bool:
        if owner not in self._changed:
            self._changed[owner] = bool(self._checker.changes(owner, self._dependencies.ignore))
        return self._changed[owner]

    def paths_of(self, owner: str) -> tuple[str, ...]:
        if (paths := self._source_paths.get(owner)) is None:
            paths = tuple(map(self._checker.project.locate, self._files.owned_by(owner)))
            if not owner.startswith(self._owner):  # An earlier revision gains no more files.
                self._source_paths[owner] = paths
        return paths

    def inherit(self, source: str, owner: str) -> None:
        """Take over the files of an inherited step, which opens nothing when it is replayed."""
        for heir in (self._owner, owner):
            if (source, heir) not in self._inherited:
                self._files.share(source, heir)
                self._inherited.add((source, heir))

    def as_they_were(self, opened: list[tuple[str, str]]) -> dict[str, str] | None:
        """Return the hashes of the files that a worker opened for a step whose driver crashed."""
        hashes, written = {}, {path for path, signature in opened if signature == WRITTEN}
        for path, signature in opened:
            if path not in written and self._may_count(path, self._checker.project.name_of(path)):
                self._files.record(record := self._checker.at(path, signature.startswith(RAW)))
                is_same = file_hashes.signature_of(path) == signature.removeprefix(RAW)
                hashes[record.path] = record.hash if is_same else "changed since"
        return hashes or None

    def _may_count(self, path: str, name: str) -> bool:
        return not (
            path.startswith(self._checker.run_folder + os.sep)
            or file_hashes.is_foreign(path, self._checker.project)
            or is_ignored(name, self._dependencies.ignore)
            or self._files.is_written_by_calls(name)
        )

    def _author_of(
        self, path: str, name: str, signature: str, jobs: list[Job], is_named: bool
    ) -> Author:
        """Tell who wrote a file that was opened for reading."""
        began = min(job.began for job in jobs)
        since = max(began - CLOCK_TICK, self._started)
        if not since < file_hashes.changed_at(signature) <= time.time():
            self._authors.note_older_than_its_job(path)
            return Author.USER
        is_known = self._files.is_known(name)
        # A user is unlikely to edit an example's own file just while that example is running.
        if is_named and not is_known:
            return Author.CALLS
        return self._authors.of_newer_file(path, signature, began, is_known)

    def _classify(self, path: str, heard: str, jobs: list[Job]) -> None:
        """Record an opened file as written, as one example's or as shared, or else ignore it."""
        name, signature = self._checker.project.name_of(path), heard.removeprefix(RAW)
        if not self._may_count(path, name):
            self._settled[path] = WRITTEN
            return
        now, is_shared = file_hashes.signature_of(path), path in self._shared
        ways = _ways_to_name(name)
        naming_jobs = [
            (job, words) for job in jobs if (words := ways.intersection(_words_in(job.example)))
        ]
        author = Author.CALLS
        if signature != WRITTEN:
            author = self._author_of(path, name, signature or now, jobs, bool(naming_jobs))
        if author is Author.CALLS:
            self._settled[path] = WRITTEN
            if is_shared or (now and not file_hashes.is_temporary(name)):
                self._files.record(FileRecord(0, name, written=True))
        if author is not Author.USER:
            return
        was_deleted = bool(signature) and not now
        is_probe = not now and os.path.isabs(name)  # as when a library looks for its settings
        if not is_shared and (
            was_deleted or (not naming_jobs and (is_probe or file_hashes.looks_like_scratch(name)))
        ):
            return
        record = self._checker.at(path, heard.startswith(RAW))
        if now != signature:  # The content that the call read is gone, so it cannot be hashed.
            record = replace(record, hash=f"changed while in use {signature}", signature="")
        if naming_jobs and not is_shared:
            self._give_to_examples(record, *naming_jobs[0])
        else:
            self._give_to_all(record, path, heard)

    def _give_to_examples(self, record: FileRecord, job: Job, naming: set[str]) -> None:
        self._files.record(record)
        self.add_to(job, {record.path: record.hash})
        lists = [self._named[word] for word in sorted(naming)]
        shortest = min(lists, key=lambda named: (record.path not in named, len(named)))
        if len(shortest) < _MAX_FILES_PER_WORD:
            shortest[record.path] = naming, record.hash

    def _give_to_all(self, record: FileRecord, path: str, signature: str) -> None:
        self._files.record(replace(record, owner=self._owner))
        if path in self._from_threads:
            self._names_from_threads.append(record.path)
        self._settled[path] = signature
        for code in self._dependencies.readers:
            _read_before.setdefault(code, set()).add(path)
        is_edited = self._shared.setdefault(path, record.hash) != record.hash
        if not self._authors.may_start_processes:  # Otherwise, calls may yet prove to write it.
            is_edited = is_edited or self._files.has_several_versions(self._owner, record.path)
        if is_edited:
            warn(f"{record.path} was edited while calls read it, so the next start is refused.")


def owner_of(recorder: Recorder, name: str) -> str:
    """Return the owner of the files of the scorer `name`, or of the task if `name` is empty."""
    header = recorder.rules.header
    return header.scorers[name] if name else header.identity


def trackers_for(
    recorder: Recorder, all_dependencies: Mapping[str, Dependencies], started: float
) -> dict[str, FileTracker]:
    followed = {name: one for name, one in all_dependencies.items() if one.follows_files}
    listing = listing_of(recorder.user_files.checker.project.folder) if followed else {}
    trackers = {
        name: FileTracker(recorder, dependencies, owner_of(recorder, name), started, listing)
        for name, dependencies in followed.items()
    }
    if trackers:  # A file that the first call writes must have a later time than the run's start.
        time.sleep(min(max(0, started + CLOCK_TICK - time.time()), CLOCK_TICK))
    return trackers
