"""Finding runs under a folder, and telling whether anyone is writing one."""

from collections.abc import Collection, Iterator

from evalckpt.errors import EvalckptError
from evalckpt.fs import Storage, lock, system
from evalckpt.fs.storage import Listing
from evalckpt.records.schema import Header
from evalckpt.store.folder import LOG, MARKER, has_log
from evalckpt.store.read.index import Index

MARKERS = (MARKER,)


def walk(root: Storage) -> Iterator[tuple[Storage, Listing | None]]:
    """Each folder with its listing, or None if it cannot be listed. Runs are not entered."""
    waiting, seen = [root], set()
    while waiting:
        folder = waiting.pop()
        place = folder.real_address()
        if place in seen:  # A link may lead in a circle.
            continue
        seen.add(place)
        try:
            listing = folder.list()
        except EvalckptError:
            if folder is root:
                raise
            listing = None
        yield folder, listing
        if listing and MARKER not in listing.files:
            visible = sorted(name for name in listing.folders if not name.startswith("."))
            waiting += [folder.child(name) for name in reversed(visible)]


def _is_marked(folder: Storage, listing: Listing, markers: Collection[str]) -> bool:
    if any(name in listing.files or name in listing.folders for name in markers):
        return True
    return MARKER in markers and LOG in listing.folders and has_log(folder)


def candidates(root: Storage, markers: Collection[str]) -> Iterator[Storage]:
    """Folders with one of the markers, or with a log that has lost its marker."""
    for folder, listing in walk(root):
        try:
            found = listing is None or _is_marked(folder, listing, markers)
        except EvalckptError:
            found = True  # Opening it will give the reason.
        if found:
            yield folder


def is_being_written(index: Index) -> bool | None:
    """`None` where a writer that has not ended was on another machine."""
    ended = index.ends()
    last_of_shard = {header.lock: (writer, header) for writer, header in index.steering(Header)}
    answers: list[bool | None] = []
    for name, (writer, header) in last_of_shard.items():
        if writer not in ended and name.replace("-", "").isalnum():
            held = lock.is_held(index.storage, name)
            here = header.about.get("host") == system.host_name()
            # A bucket's lock is a local file, which another container would not share.
            sure = here and index.storage.lock_folder
            answers.append(held if held or sure else None)
    return True if True in answers else None if None in answers else False
