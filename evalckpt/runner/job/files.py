"""Whose a file is that a call has read: one example's, or the task's or scorer's as a whole.

A cache may hide every reading but the first. So a file belongs to all examples, unless the one
that read it names it; then it belongs to each example that names it, whether or not that opens it.
For the same reason, all that any call has opened is recorded before any call's result is.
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

from evalckpt.fs.system import CLOCK_TICK, slashed
from evalckpt.inspection import files
from evalckpt.inspection.makeup import Makeup, is_ignored
from evalckpt.records import objects
from evalckpt.records.schema import FileRecord
from evalckpt.runner.job.opens import RAW, WRITTEN
from evalckpt.runner.plan.planner import Job
from evalckpt.store.write.recorder import Recorder
from evalckpt.text import warn

_MOST_FILES_OF_A_WORD = 200  # A word that names more, such as a folder's, tells no example apart.
# What cached readers read in this process's earlier runs, and so may not open again.
_read_before: WeakKeyDictionary[CodeType, set[str]] = WeakKeyDictionary()


def _words_in(value: Any, depth: int = 0) -> Iterator[str]:
    """The values in an example that might name a file, each cut to a path's last two parts."""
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
    *folders, last = name.split("/")
    endings = {last, last.partition(".")[0], os.path.splitext(last)[0]}
    paths = {f"{folder}/{ending}" for folder in folders[-1:] for ending in endings}
    return {*endings, *paths, *folders[-1:], "/".join(folders[-2:])} - {""}


class FileTracker:
    """For the task, or for one scorer. `owner` is its identity or its fingerprint."""

    def __init__(self, recorder: Recorder, makeup: Makeup, owner: str, started: float) -> None:
        self.in_flight: dict[int, Job] = {}
        self.has_seen_files = False
        self._files = recorder.user_files
        self._checker = recorder.user_files.checker
        self._makeup = makeup
        self._owner = owner
        self._started = started
        self._lock = threading.Lock()
        # Path, signature, and the jobs of which one has opened it. Each stays until it is placed.
        self._opened: deque[tuple[str, str, list[Job]]] = deque()
        self._settled: dict[str, str] = {}  # the signatures of files that need no second look
        self._shared: dict[str, str] = {}  # the hashes of the files of all examples, by path
        # Examples' own files, each under one of the words by which it was named: words and hash.
        self._named: dict[str, dict[str, tuple[set[str], str]]] = defaultdict(dict)
        self._heard: set[str] = set()  # opened on threads of users' own, so perhaps inside a step
        # The names of those files, appended at each event that may give them to more owners, and
        # for each step function how many of the names it has been given.
        self._heard_names: list[str] = []
        self._names_given: dict[str, int] = {}
        self._inherited: set[tuple[str, str]] = set()  # source and heir
        self._source_paths: dict[str, tuple[str, ...]] = {}
        self._changed: dict[str, bool] = {}  # by owner
        cached = [path for code in makeup.readers for path in _read_before.get(code, ())]
        for path in map(os.path.abspath, [*makeup.files, *cached]):
            name = self._checker.project.name_of(path)
            if self._may_count(path, name) and not files.looks_like_scratch(name):
                recorder.user_files.record(replace(self._checker.at(path), owner=owner))

    def note(self, path: str, signature: str, *jobs: Job) -> None:
        if self._settled.get(path) not in (signature, WRITTEN):
            self._opened.append((path, signature, list(jobs)))
            self.has_seen_files = True

    def hear(self, path: str, signature: str, frame: FrameType) -> None:
        codes = [outer.f_code for outer, _ in traceback.walk_stack(frame)]
        is_pooled = any(slashed(code.co_filename).endswith("futures/thread.py") for code in codes)
        is_near = is_pooled and path.startswith(self._checker.project.folder + os.sep)
        jobs = list(self.in_flight.values())
        if jobs and (is_near or not self._makeup.codes.isdisjoint(codes)):
            if path not in self._heard:
                self._heard_names.append(self._checker.project.name_of(path))
                self._heard.add(path)
            self.note(path, signature, *jobs)

    @property
    def has_unrecorded(self) -> bool:
        return bool(self._opened)

    def settle(self, job: Job) -> dict[str, str] | None:
        """Record all that calls have opened, which may take long, and give the example's own."""
        if self._opened:
            self._record()
        return self._files_of(job) if self.has_seen_files else None

    def _record(self) -> None:
        with self._lock:
            for _ in range(len(self._opened)):
                path, signature, jobs = self._opened[0]
                if self._settled.get(path) not in (signature, WRITTEN):
                    self._place(path, signature, jobs)
                self._opened.popleft()

    def _files_of(self, job: Job) -> dict[str, str] | None:
        """The hashes of the example's own files, by name."""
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

    # The files of all examples that steps rest on. Each function's have an owner of their own.

    def give_to_steps(self, owner: str, paths: list[str]) -> None:
        start = self._names_given.get(owner, 0)
        heard = self._heard_names[start:]
        if paths or heard:
            names = {*heard, *map(self._checker.project.name_of, paths)}
            self._files.share(self._owner, owner, names)
            # Only afterwards, or another thread could save its step before these records.
            self._names_given[owner] = start + len(heard)

    def have_changed(self, owner: str) -> bool:
        if owner not in self._changed:
            self._changed[owner] = bool(self._checker.changes(owner, self._makeup.ignore))
        return self._changed[owner]

    def paths_of(self, owner: str) -> tuple[str, ...]:
        if (paths := self._source_paths.get(owner)) is None:
            paths = tuple(map(self._checker.project.locate, self._files.owned_by(owner)))
            if not owner.startswith(self._owner):  # An earlier revision gains no more files.
                self._source_paths[owner] = paths
        return paths

    def inherit(self, lender: str, owner: str) -> None:
        """A step that is replayed opens nothing, but an edit to its files must still be noticed."""
        for heir in (self._owner, owner):
            if (lender, heir) not in self._inherited:
                self._files.share(lender, heir)
                self._inherited.add((lender, heir))

    def as_they_were(self, opened: list[tuple[str, str]]) -> dict[str, str] | None:
        """The hashes of the files that a worker opened, for a step that no driver has seen."""
        hashes, written = {}, {path for path, signature in opened if signature == WRITTEN}
        for path, signature in opened:
            if path not in written and self._may_count(path, self._checker.project.name_of(path)):
                self._files.record(record := self._checker.at(path, signature.startswith(RAW)))
                is_same = files.signature_of(path) == signature.removeprefix(RAW)
                hashes[record.path] = record.hash if is_same else "changed since"
        return hashes or None

    def _may_count(self, path: str, name: str) -> bool:
        return not (
            path.startswith(self._checker.run_folder + os.sep)
            or files.is_foreign(path, self._checker.project)
            or is_ignored(name, self._makeup.ignore)
            or self._files.is_written_by_calls(name)
        )

    def _is_made_by(self, jobs: list[Job], signature: str) -> bool:
        """A file that is younger than a job was made by it, through a subprocess or native code."""
        since = max(min(job.began for job in jobs) - CLOCK_TICK, self._started)
        return since < files.changed_at(signature) <= time.time()

    def _place(self, path: str, heard: str, jobs: list[Job]) -> None:
        name, signature = self._checker.project.name_of(path), heard.removeprefix(RAW)
        if not self._may_count(path, name):
            self._settled[path] = WRITTEN
            return
        now, is_shared = files.signature_of(path), path in self._shared
        if signature == WRITTEN or (not is_shared and self._is_made_by(jobs, signature or now)):
            self._settled[path] = WRITTEN
            if is_shared or (now and not files.is_temporary(name)):
                self._files.record(FileRecord(0, name, written=True))
            return
        ways = _ways_to_name(name)
        namers = [
            (job, words) for job in jobs if (words := ways.intersection(_words_in(job.example)))
        ]
        is_used_up = bool(signature) and not now
        is_probe = not now and os.path.isabs(name)  # A library looks for settings of its own.
        if not is_shared and (
            is_used_up or (not namers and (is_probe or files.looks_like_scratch(name)))
        ):
            return
        record = self._checker.at(path, heard.startswith(RAW))
        if now != signature:  # What the call read is gone, so no content can stand for it.
            record = replace(record, hash=f"changed while in use {signature}", signature="")
        if namers and not is_shared:
            self._give_to_examples(record, *namers[0])
        else:
            self._give_to_all(record, path, heard)

    def _give_to_examples(self, record: FileRecord, job: Job, naming: set[str]) -> None:
        self._files.record(record)
        self.add_to(job, {record.path: record.hash})
        lists = [self._named[word] for word in sorted(naming)]
        shortest = min(lists, key=lambda named: (record.path not in named, len(named)))
        if len(shortest) < _MOST_FILES_OF_A_WORD:
            shortest[record.path] = naming, record.hash

    def _give_to_all(self, record: FileRecord, path: str, signature: str) -> None:
        self._files.record(replace(record, owner=self._owner))
        if path in self._heard:
            self._heard_names.append(record.path)
        self._settled[path] = signature
        for code in self._makeup.readers:
            _read_before.setdefault(code, set()).add(path)
        if self._shared.setdefault(path, record.hash) != record.hash:
            warn(f"{record.path} was edited while calls read it, so the next start is refused.")


def owner_of(recorder: Recorder, name: str) -> str:
    """`name` is a scorer's, or empty for the task."""
    header = recorder.rules.header
    return header.scorers[name] if name else header.identity


def trackers_for(
    recorder: Recorder, makeups: Mapping[str, Makeup], started: float
) -> dict[str, FileTracker]:
    trackers = {
        name: FileTracker(recorder, makeup, owner_of(recorder, name), started)
        for name, makeup in makeups.items()
        if makeup.follows_files
    }
    if trackers:  # A file that the first call makes must look younger than the run.
        time.sleep(min(max(0, started + CLOCK_TICK - time.time()), CLOCK_TICK))
    return trackers
