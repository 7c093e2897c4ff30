"""Judges whether a file that changed during a job was written by the job, or by someone else.

A subprocess or native code can write a file without Python's `open`, but so can the user's editor.
"""

import os
from collections import deque
from contextlib import suppress
from enum import Enum

from evalckpt.dependencies.fingerprints import Dependencies

_MAX_LISTED = 5000
_STARTS_PROCESSES = frozenset(
    "subprocess system popen Popen check_output check_call multiprocessing Process ctypes sqlite3 "
    "create_subprocess_exec create_subprocess_shell".split()
)

Listing = dict[str, set[str]]  # the names in each folder


class Author(Enum):
    CALLS = "calls"
    USER = "user"
    UNKNOWN = "unknown"  # The next read of the file will tell.


def listing_of(folder: str) -> Listing:
    """Return the names in `folder` and in as many of the nearest folders as is cheap."""
    listed: Listing = {}
    queue, room = deque([folder]), _MAX_LISTED
    while queue and room > 0:
        folder, names = queue.popleft(), set[str]()
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if (room := room - 1) < 0:
                    break
                names.add(entry.name)
                if entry.name[0] not in "._" and entry.is_dir(follow_symlinks=False):
                    queue.append(entry.path)
            else:
                listed[folder] = names
    return listed


class Authors:
    """The evidence of one start, for the task or one scorer."""

    def __init__(self, at_start: Listing, dependencies: Dependencies) -> None:
        names = (name for code in dependencies.codes for name in code.co_names)
        self.may_start_processes = not _STARTS_PROCESSES.isdisjoint(names)
        self._may_write_unseen = self.may_start_processes or dependencies.is_opaque
        self._may_cache = bool(dependencies.caches or dependencies.readers)
        self._at_start = at_start
        # By path: the file's signature at its first read, and when the job that read it began.
        # None once any read has found the file older than its job.
        self._first_reads: dict[str, tuple[str, float] | None] = {}

    def note_older_than_its_job(self, path: str) -> None:
        self._first_reads[path] = None

    def of_newer_file(self, path: str, signature: str, began: float, is_known: bool) -> Author:
        """Say who wrote a file that is newer than the job which read it.

        `is_known` says that the run has a record of the file.
        """
        first = self._first_reads.setdefault(path, (signature, began))
        if first is None:
            return Author.USER
        if not is_known and self._is_new(path):
            return Author.CALLS
        first_signature, first_began = first
        if first_began != began:  # If two jobs see different versions, each job wrote its own.
            return Author.USER if first_signature == signature else Author.CALLS
        is_unsure = self._may_write_unseen and not (is_known or self._may_cache)
        return Author.UNKNOWN if is_unsure else Author.USER

    def _is_new(self, path: str) -> bool:
        """Whether the file is known not to have existed at the start."""
        folder, name = os.path.split(path)
        while name and folder not in self._at_start:
            folder, name = os.path.split(folder)
        return bool(name) and name not in self._at_start[folder]
