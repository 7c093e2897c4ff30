"""Keeps the user's caches from serving a file's old content to a later run in the same process.

While a run works, each file that is opened inside a caching function is noted. Before the next run,
a cache whose file has changed is cleared. If there is no known way to do so, the start is refused.
"""

import linecache
import os
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property, partial
from types import CodeType, FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

from evalckpt.dependencies import file_hashes
from evalckpt.dependencies.fingerprints import Cache, Dependencies, is_ignored
from evalckpt.dependencies.project import Project
from evalckpt.errors import ConfigMismatch

_IMPORTED_AT = time.time()
_MAX_HASHED_BYTES = 1 << 20
_CACHED_PROPERTY = cached_property.__get__.__code__
_LINECACHE = linecache.updatecache.__code__


class _Read(NamedTuple):
    signature: str
    hash: str = ""  # Only for a cache that cannot be cleared, where a false alarm is a refusal.
    thread: int = 0
    is_repeated: bool = False  # whether one thread read it twice, so that it is not cached

    def is_outdated(self, path: str) -> bool:
        if self.is_repeated or file_hashes.signature_of(path) == self.signature:
            return False
        return not self.hash or file_hashes.content_hash(path) != self.hash


# By caching function, and then by path.
_reads: WeakKeyDictionary[Any, dict[str, _Read]] = WeakKeyDictionary()
# By the id of a caching function's code: that function, and whether its cache can be cleared.
_watched: dict[int, tuple["ref[Any]", bool]] = {}
# The entries of the standard library's caches, by path, object id and attribute: the read, and a
# function that drops the entry.
_entries: dict[tuple[str, int, str], tuple[_Read, Callable[[], object]]] = {}
# The files that calls have written. A cache of such a file is the task's own state.
_written: set[str] = set()


def note_write(path: str) -> None:
    if _watched:
        _written.add(path)


def note_read(path: str, signature: str, frame: FrameType | None) -> None:
    """Note a file for each cache that `frame` is running inside."""
    while frame:
        code = frame.f_code
        if code is _LINECACHE:
            _entries[path, 0, ""] = _Read(signature), linecache.checkcache
        elif code is _CACHED_PROPERTY:
            holder, name = frame.f_locals["instance"], frame.f_locals["self"].attrname
            with suppress(TypeError):  # It cannot be weakly referenced.
                drop = partial(_drop_attribute, ref(holder), name)
                _entries[path, id(holder), name] = _Read(signature), drop
        elif id(code) in _watched:
            _note_for_function(code, path, signature)
        frame = frame.f_back


def _drop_attribute(holder: "ref[Any]", name: str) -> None:
    getattr(holder(), "__dict__", {}).pop(name, None)


def _note_for_function(code: CodeType, path: str, signature: str) -> None:
    reference, can_clear = _watched[id(code)]
    if (function := reference()) is None or function.__code__ is not code:
        return
    reads, thread = _reads.setdefault(function, {}), threading.get_ident()
    if before := reads.get(path):
        # Threads may race to fill a cache, but one thread fills it only once.
        if not can_clear and before.thread == thread:
            reads[path] = before._replace(is_repeated=True)
    elif can_clear or not signature or os.path.getsize(path) > _MAX_HASHED_BYTES:
        reads[path] = _Read(signature, "", thread)
    else:
        reads[path] = _Read(signature, file_hashes.content_hash(path), thread)


def clear_outdated_entries() -> None:
    """Drop what `cached_property` and `linecache` hold of files that have changed."""
    for key, (read, drop) in list(_entries.items()):
        if read.is_outdated(key[0]):
            drop()
            _entries.pop(key, None)


def refresh_caches(all_dependencies: Iterable[Dependencies], project: Project) -> None:
    """Clear each cache that holds a file's old content, or raise if one cannot be cleared."""
    for dependencies in all_dependencies:
        for cache in dependencies.caches:
            _watched[id(cache.function.__code__)] = ref(cache.function), bool(cache.clear)
            reads = _reads.setdefault(cache.function, {})
            if cache.is_empty:
                reads.clear()
            elif name := _outdated_file(cache, reads, dependencies, project):
                if cache.clear is None:
                    raise ConfigMismatch(
                        f"{name} has changed since {cache.function.__qualname__} read it, and that "
                        "function seems to keep the old content in memory. Restart the kernel, or "
                        "empty that cache, and run again. Saved work is untouched."
                    )
                cache.clear()
                reads.clear()


def _outdated_file(
    cache: Cache, reads: dict[str, _Read], dependencies: Dependencies, project: Project
) -> str | None:
    paths = [path for path, read in list(reads.items()) if read.is_outdated(path)]
    if cache.clear and not reads and cache.function.__code__ in dependencies.openers:
        # The cache was filled outside any run, at an unknown time.
        paths += [
            path
            for path in dependencies.files
            if file_hashes.changed_at(file_hashes.signature_of(path)) > _IMPORTED_AT
        ]
    for path in paths:
        name = project.name_of(path)
        is_scratch = file_hashes.looks_like_scratch(name) or not os.path.exists(path)
        is_left_out = is_ignored(name, dependencies.ignore) or file_hashes.is_foreign(path, project)
        if not (is_scratch or is_left_out or (path in _written and not cache.clear)):
            return name
    return None
