"""A run's folder: its layout, the marker file that identifies it, and finding runs under a root."""

from collections.abc import Callable, Collection, Iterator

import msgspec

from evalckpt.errors import EvalckptError, NotARun, UnsupportedFormat
from evalckpt.fs import Storage
from evalckpt.fs.storage import TEMPORARY, Listing
from evalckpt.fs.system import slashed
from evalckpt.log.files import WriterId
from evalckpt.records.schema import FORMAT, UNDECODABLE

MARKER = "evalckpt.json"
MARKERS = (MARKER,)
SUITE = "evalckpt-suite.json"  # in the folder above the runs of a suite that the command began
PLANNED = "evalckpt-planned.json"  # in the folder of a suite, until all its runs have begun
LOG = "log"
COPIES = "copies"
BLOBS = "blobs"
INBOX = "inbox"
LABELS = "labels"
RECORD_FOLDERS = (LOG, COPIES, BLOBS, LABELS)
SNAPSHOT = "snapshot"
_LOCKS = "locks"
_LITTER = (
    TEMPORARY,
    PLANNED,
    ".DS_Store",
    "desktop.ini",
    "Thumbs.db",
    ".gitkeep",
    ".gitignore",
    ".ipynb_checkpoints",
    "lost+found",
)


class Marker(msgspec.Struct):
    format: int
    tool: str = ""


_MARKED = msgspec.json.encode(Marker(FORMAT, "evalckpt")) + b"\n"


def too_new(storage: Storage, what: str) -> UnsupportedFormat:
    return UnsupportedFormat(
        f"{storage.label} has {what}, which this evalckpt (format {FORMAT}) cannot read. "
        "It is untouched. Upgrade evalckpt to open it."
    )


def has_marker(storage: Storage) -> bool:
    """Return whether the folder has a valid marker. A marker of a later format is refused."""
    try:
        marker = msgspec.json.decode(storage.read(MARKER, 0, 1 << 16), type=Marker)
    except (FileNotFoundError, *UNDECODABLE):
        return False
    if marker.format > FORMAT:
        raise too_new(storage, f"format {marker.format}")
    return marker.tool == "evalckpt"


def has_log(storage: Storage) -> bool:
    return any(WriterId.of(name) for folder in (LOG, COPIES) for name in storage.list(folder).files)


def is_run(storage: Storage) -> bool:
    return MARKER in storage.list().files or has_log(storage)


def require_run(storage: Storage) -> None:
    listing = storage.list()
    if not (MARKER in listing.files and has_marker(storage)) and not has_log(storage):
        found = "it has no valid marker and no log" if any(listing) else "there is nothing there"
        raise NotARun(f"{storage.label} is not a run: {found}. Check the path.")


def needs_marker(storage: Storage) -> bool:
    """Return whether a writer must add the marker. A folder with other contents is refused."""
    listing = storage.list()
    if MARKER in listing.files and has_marker(storage):
        return False
    others = [n for n in (*listing.files, *listing.folders) if not n.startswith(_LITTER)]
    if _LOCKS in listing.folders:  # A power cut may take an unsynced marker and leave the locks.
        others.remove(_LOCKS)
    if others == [MARKER] and _MARKED.startswith(storage.read(MARKER, 0, 1 << 16)):
        return True  # A kill cut the marker short, on storage that cannot rename files.
    # Look for the marker again, since another shard may be starting at this moment.
    if others and not has_log(storage) and not has_marker(storage):
        raise NotARun(
            f"{storage.label} is not a run, and holds other files (such as {min(others)!r}). "
            "They are untouched. Use a new or empty folder."
        )
    return True


def write_marker(storage: Storage) -> None:
    storage.put(MARKER, _MARKED)


def walk(root: Storage) -> Iterator[tuple[Storage, Listing | None]]:
    """Yield each folder with its listing, or `None` if listing fails. Runs are not entered."""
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


def is_inside(inner: Storage, outer: Storage) -> bool:
    """Return whether `inner` is the folder `outer`, or lies anywhere under it."""
    first, second = (f"{slashed(one.real_address()).rstrip('/')}/" for one in (inner, outer))
    return first.startswith(second)


def candidates(
    root: Storage, markers: Collection[str], on_plan: Callable[[Storage], None] | None = None
) -> Iterator[Storage]:
    """Yield the folders that hold one of the markers, or a log that has lost its marker.

    `on_plan` is called with each folder that has a list of planned runs.
    """
    for folder, listing in walk(root):
        if on_plan and listing and PLANNED in listing.files:
            on_plan(folder)
        try:
            found = listing is None or _is_marked(folder, listing, markers)
        except EvalckptError:
            found = True  # Opening the folder will report the cause.
        if found:
            yield folder
