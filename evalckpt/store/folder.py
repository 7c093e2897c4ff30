"""A run's folder: its layout, and the marker that says it is one."""

import msgspec

from evalckpt.errors import NotARun, UnsupportedFormat
from evalckpt.fs import Storage
from evalckpt.fs.storage import TEMPORARY
from evalckpt.log.files import WriterId
from evalckpt.records.schema import FORMAT, UNDECODABLE

MARKER = "evalckpt.json"
SUITE = "evalckpt-suite.json"  # in the folder above the runs of a suite that the command began
LOG = "log"
COPIES = "copies"
BLOBS = "blobs"
INBOX = "inbox"
SNAPSHOT = "snapshot"
_LITTER = (
    TEMPORARY,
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
    """Whether there is a sound marker. Refuses one of a later format."""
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
        found = "it has no sound marker and no log" if any(listing) else "there is nothing there"
        raise NotARun(f"{storage.label} is not a run: {found}. Check the path.")


def needs_marker(storage: Storage) -> bool:
    """Whether a writer must mark the folder. Refuses a folder that is in use for something else."""
    listing = storage.list()
    if MARKER in listing.files and has_marker(storage):
        return False
    others = [n for n in (*listing.files, *listing.folders) if not n.startswith(_LITTER)]
    if others == [MARKER] and _MARKED.startswith(storage.read(MARKER, 0, 1 << 16)):
        return True  # A kill cut it short, where files cannot be renamed into place.
    # The marker is looked at again, since another shard may be starting just now.
    if others and not has_log(storage) and not has_marker(storage):
        raise NotARun(
            f"{storage.label} is not a run, and holds other files (such as {min(others)!r}). "
            "They are untouched. Use a new or empty folder."
        )
    return True


def write_marker(storage: Storage) -> None:
    storage.put(MARKER, _MARKED)
