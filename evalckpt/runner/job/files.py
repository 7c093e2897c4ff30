"""Whose a file is that a call has read: one example's, or the task's or scorer's as a whole.

A cache may hide every reading but the first. So a file belongs to all examples, unless the one
that read it names it; then it belongs to each example that names it, whether or not that opens it.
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

from evalckpt.inspection import files
from evalckpt.inspection.makeup import Makeup, is_ignored
from evalckpt.records import objects
from evalckpt.records.schema import FileRecord
from evalckpt.runner.job.calls import Caller
from evalckpt.runner.job.context import Current
from evalckpt.runner.job.opens import WRITTEN
from evalckpt.runner.plan.planner import Job
from evalckpt.store.write.recorder import Recorder
from evalckpt.text import warn

_CLOCK_TICK = 0.012  # A file's time may lag the clock by this much.
# What cached readers read in this process's earlier runs, and so may not open again.
_read_before: WeakKeyDictionary[CodeType, set[str]] = WeakKeyDictionary()


def _words_in(value: Any, depth: int = 0) -> Iterator[str]:
    """The values in an example that might name a file, each cut to a path's last two parts."""
    if isinstance(value, str | PurePath) or type(value) is int:
        if 0 < len(text := str(value)) < 1000 and "\n" not in text:
            yield "/".join(text.removeprefix("./").rstrip("/").split("/")[-2:])
    elif depth < 6:
        family = objects.family_of(type(value))
        value = objects.fields_of(value, family) if family else value
        items = value.values() if isinstance(value, Mapping) else value
        for item in items if isinstance(value, Mapping | list | tuple | set) else ():
            yield from _words_in(item, depth + 1)


def _ways_to_name(name: str) -> set[str]:
    *folders, last = name.split(os.sep)
    endings = {last, last.partition(".")[0], os.path.splitext(last)[0]}
    return {
        *endings,
        *folders[-1:],
        "/".join(folders[-2:]),
        *(f"{f}/{e}" for f in folders[-1:] for e in endings),
    } - {""}


class FileTracker:
    """For the task, or for one scorer. `owner` is its identity or its fingerprint."""

    def __init__(self, recorder: Recorder, makeup: Makeup, owner: str, started: float) -> None:
        self.in_flight: dict[int, Job] = {}
        self.is_busy = False  # whether even a call that opened nothing may have files
        self._recorder = recorder
        self._checker = recorder.user_files
        self._makeup = makeup
        self._owner = owner
        self._started = started
        self._lock = threading.Lock()
        self._heard: deque[tuple[str, str]] = deque()
        self._settled: dict[str, str] = {}  # the signatures of files that need no second look
        self._shared: dict[str, str] = {}  # the hashes of the files of all examples, by path
        # Examples' own files, each under one of the words by which it was named: words and hash.
        self._named: dict[str, dict[str, tuple[set[str], str]]] = defaultdict(dict)
        cached = [path for code in makeup.readers for path in _read_before.get(code, ())]
        for path in map(os.path.abspath, [*makeup.files, *cached]):
            name = self._checker.project.name_of(path)
            if self._may_count(path, name) and not files.looks_like_scratch(name):
                recorder.record_file(replace(self._checker.at(path), owner=owner))

    def hear(self, path: str, signature: str, frame: FrameType) -> None:
        codes = [outer.f_code for outer, _ in traceback.walk_stack(frame)]
        is_pooled = any(code.co_filename.endswith("futures/thread.py") for code in codes)
        is_near = is_pooled and path.startswith(self._checker.project.folder + os.sep)
        if self.in_flight and (is_near or not self._makeup.codes.isdisjoint(codes)):
            self._heard.append((path, signature))
            self.is_busy = True

    async def settle_on(self, caller: Caller, context: Current, job: Job) -> dict[str, str] | None:
        opened = list((context._opened or {}).items())
        if self._heard or any(self._settled.get(path) != signature for path, signature in opened):
            return await caller.block(self.settle, context, job)  # A file may have to be hashed.
        return self._with_named(context, set(_words_in(job.example)) if self._named else set())

    def settle(self, context: Current, job: Job) -> dict[str, str] | None:
        """Record what the call has opened so far, and give the files of its example."""
        opened, context._opened = dict(context._opened or {}), None
        if not (opened or self.is_busy):
            return context._files
        words = set(_words_in(job.example))
        with self._lock:
            heard = [self._heard.popleft() for _ in range(len(self._heard))]
            for path, signature in sorted(
                [*opened.items(), *heard], key=lambda pair: pair[1] != WRITTEN
            ):
                if self._settled.get(path) != signature:
                    others = [] if path in opened else list(self.in_flight.values())
                    self._place(
                        path, signature, job, [words, *(set(_words_in(j.example)) for j in others)]
                    )
        return self._with_named(context, words)

    def _with_named(self, context: Current, words: set[str]) -> dict[str, str] | None:
        found = {
            name: content
            for word in words
            for name, (naming, content) in list(self._named.get(word, {}).items())
            if naming <= words
        }
        return (context._files or {}) | found or None

    def _may_count(self, path: str, name: str) -> bool:
        return not (
            path.startswith(self._checker.run_folder + os.sep)
            or files.is_foreign(path, self._checker.project)
            or is_ignored(name, self._makeup.ignore)
            or self._recorder.is_written_by_calls(name)
        )

    def _place(self, path: str, signature: str, job: Job, examples: list[set[str]]) -> None:
        """`examples` has the words of each one that may have opened the file."""
        name = self._checker.project.name_of(path)
        if not self._may_count(path, name):
            self._settled[path] = signature
            return
        now = files.signature_of(path)
        # A file that is younger than the job was made by it, through a subprocess or native code.
        since = max(job.began - _CLOCK_TICK, self._started)
        is_young = (
            since
            < files.changed_at(signature if signature != WRITTEN and signature else now)
            <= time.time()
        )
        if signature == WRITTEN or (is_young and path not in self._shared):
            if now or name in self._recorder.files_of(self._owner):
                self._recorder.record_file(FileRecord(0, name, written=True))
            return
        ways = _ways_to_name(name)
        naming = next(filter(None, (ways & words for words in examples)), None)
        if not naming and (files.looks_like_scratch(name) or (not now and os.path.isabs(name))):
            return
        record = self._checker.at(path)
        if now != signature:  # What the call read is gone, so no content can stand for it.
            record = replace(record, hash=f"changed while in use {signature}", signature="")
        if naming and path not in self._shared:
            self._recorder.record_file(record)
            word = min(
                naming, key=lambda word: (name not in self._named[word], len(self._named[word]))
            )
            self._named[word][name] = naming, record.hash
            self.is_busy = True
            return
        self._recorder.record_file(replace(record, owner=self._owner))
        if self._shared.setdefault(path, record.hash) != record.hash or now != signature:
            warn(f"{name} was edited while calls were reading it. The next start will be refused.")
        self._settled[path] = signature
        for code in self._makeup.readers:
            _read_before.setdefault(code, set()).add(path)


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
        time.sleep(min(max(0, started + _CLOCK_TICK - time.time()), _CLOCK_TICK))
    return trackers
