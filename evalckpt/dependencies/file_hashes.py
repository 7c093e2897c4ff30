"""Decides which of the user's files can matter to a task, and hashes their content."""

import os
import re
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from typing import BinaryIO

from evalckpt.dependencies.project import Project, is_installed
from evalckpt.fs import system

MISSING = ""  # the hash and the signature of a file that does not exist
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".tif", ".tiff", ".avif")
_MAX_TEXT_BYTES = 16 << 20
_SECRET = re.compile(
    r"\.env(\..*)?|\.netrc|.*\.(pem|key|crt)|(.*[._-])?(token|credentials|secrets?|api_?key)(\.\w+)?"
)
_SCRATCH = re.compile(r"(^|[\W_])(caches?|logs?|tmp|temp|scratch|lock)($|[\W_])", re.IGNORECASE)


def signature_of(path: str) -> str:
    """A file's size, modification time and change time. Any edit changes the last of these."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return MISSING
    if not stat.S_ISREG(status.st_mode):
        return MISSING
    return f"{status.st_size}:{status.st_mtime_ns}:{system.change_time(path, status)}"


def changed_at(signature: str) -> float:
    """The change time in a signature, in seconds since the epoch."""
    return int(signature.rpartition(":")[2] or 0) / 1e9


def can_be_trusted(signature: str) -> bool:
    """Whether the file's last change is old enough that another edit would alter the signature.

    A second edit within the same tick of the file system's clock would not.
    """
    moment = changed_at(signature)
    return abs(time.time() - moment) > (2 if moment.is_integer() else 0.008 + system.CLOCK_TICK)


def open_untracked(path: str) -> BinaryIO:
    """Open a file by its descriptor, so that file tracking does not see a read by the task."""
    return open(os.open(path, os.O_RDONLY | system.BINARY), "rb", buffering=0)


def content_hash(path: str) -> str:
    content = sha256()
    try:
        with open_untracked(path) as file:
            while block := file.read(1 << 20):
                content.update(block)
    except OSError:
        return MISSING
    return content.hexdigest()[:24]


def hashes_with_other_line_ends(path: str) -> list[str]:
    """The hashes that a text file would have with LF and with CRLF line ends.

    Git converts between the two on checkout, and Python reads both as the same text.
    """
    with suppress(OSError), open_untracked(path) as file:
        if os.fstat(file.fileno()).st_size <= _MAX_TEXT_BYTES:
            text = file.read().replace(b"\r\n", b"\n")
            if b"\r" not in text and b"\0" not in text:
                return [
                    sha256(text.replace(b"\n", end)).hexdigest()[:24] for end in (b"\n", b"\r\n")
                ]
    return []


def files_under(path: str, left_out: str) -> Iterator[str]:
    """Yield the files in a fixed order, skipping hidden ones, `__pycache__` and `left_out`."""
    if not os.path.isdir(path):
        yield path
    for folder, folders, names in os.walk(path):
        shown = (name for name in folders if not name.startswith(".") and name != "__pycache__")
        folders[:] = sorted(name for name in shown if os.path.join(folder, name) != left_out)
        yield from (os.path.join(folder, name) for name in sorted(names) if name[0] != ".")


def is_foreign(path: str, project: Project) -> bool:
    """Whether a file belongs to the system or a library, or holds a credential.

    Such a file is never a dependency of a task.
    """
    # A dataset's image counts even if it is in `~/.cache`, or has a name such as `token.png`.
    if path.lower().endswith(IMAGE_SUFFIXES):
        return is_installed(path)
    if is_installed(path) or _SECRET.fullmatch(os.path.basename(path)) or path.endswith(".pyc"):
        return True
    if os.path.dirname(path).endswith((".egg-info", ".dist-info")):  # of an editable install
        return True
    if path.startswith(project.folder + os.sep):
        return False
    environment = [prefix + os.sep for prefix in (sys.prefix, sys.base_prefix)]
    return path.startswith(
        (*system.MACHINE_FOLDERS, *environment, os.path.expanduser(f"~{os.sep}."))
    )


def is_temporary(name: str) -> bool:
    """Whether a file is in the system's temporary folder, and outside the project."""
    import tempfile

    return name.startswith(system.slashed(tempfile.gettempdir()) + "/")


def looks_like_scratch(name: str) -> bool:
    """Whether a file is named like a cache, a log or a temporary file.

    The name is the only evidence when the task reads a cache that other code writes.
    """
    return bool(_SCRATCH.search(os.path.basename(name) if os.path.isabs(name) else name))
