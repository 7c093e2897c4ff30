"""Users' files: which can matter to a task, and what they hold now."""

import os
import re
import stat
import sys
import time
from collections.abc import Iterator
from hashlib import sha256

from evalckpt.inspection.project import Project, is_installed

MISSING = ""  # the hash, and the signature, of a file that is not there
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/", "/lib/", "/run/", "/var/run/", "/System/")
_SECRET = re.compile(
    r"\.env(\..*)?|\.netrc|.*\.(pem|key|crt)|(.*[._-])?(token|credentials|secrets?|api_?key)(\.\w+)?"
)
_SCRATCH = re.compile(r"(^|[\W_])(caches?|logs?|tmp|temp|scratch|lock)($|[\W_])", re.IGNORECASE)


def signature_of(path: str) -> str:
    """What the system says of a file without reading it. Any edit changes the last number."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return MISSING
    is_file = stat.S_ISREG(status.st_mode)
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}" if is_file else MISSING


def changed_at(signature: str) -> float:
    return int(signature.rpartition(":")[2] or 0) / 1e9


def can_be_trusted(signature: str) -> bool:
    """An edit within the same tick of the file system's clock would leave the signature alone."""
    moment = changed_at(signature)
    return abs(time.time() - moment) > (2 if moment.is_integer() else 0.02)


def content_hash(path: str) -> str:
    content = sha256()
    try:
        with open(os.open(path, os.O_RDONLY), "rb", buffering=0) as file:
            while block := file.read(1 << 20):
                content.update(block)
    except OSError:
        return MISSING
    return content.hexdigest()[:24]


def files_under(path: str, left_out: str) -> Iterator[str]:
    """In a fixed order, without hidden files, Python's caches and the folder `left_out`."""
    if not os.path.isdir(path):
        yield path
    for folder, folders, names in os.walk(path):
        shown = (name for name in folders if not name.startswith(".") and name != "__pycache__")
        folders[:] = sorted(name for name in shown if os.path.join(folder, name) != left_out)
        yield from (os.path.join(folder, name) for name in sorted(names) if name[0] != ".")


def is_foreign(path: str, project: Project) -> bool:
    """Whether a file is the machine's, a library's or a credential, and so no part of a task."""
    if is_installed(path) or _SECRET.fullmatch(os.path.basename(path)) or path.endswith(".pyc"):
        return True
    if path.startswith(project.folder + os.sep):
        return False
    environment = [prefix + os.sep for prefix in (sys.prefix, sys.base_prefix)]
    return path.startswith((*_SYSTEM, *environment, os.path.expanduser("~/.")))


def is_temporary(name: str) -> bool:
    """Whether a file lies in the system's folder for them, and outside the project."""
    import tempfile

    return name.startswith(tempfile.gettempdir() + os.sep)


def looks_like_scratch(name: str) -> bool:
    """A cache may be read by the task and saved by other code, so that no write is ever seen."""
    return bool(_SCRATCH.search(os.path.basename(name) if os.path.isabs(name) else name))
