"""All access to storage: a `Storage` is a folder, local or at any fsspec URL.

A write that has returned is durable. An outage is an error, and never looks like an empty folder.
On a disk or in a bucket, a file that is written in one piece appears whole or not at all.
"""

import os
from collections.abc import Mapping
from typing import Any

from evalckpt.errors import BadInput
from evalckpt.fs.mounts import open_folder
from evalckpt.fs.storage import Storage as Storage

PathLike = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None


def open_storage(path: PathLike, options: StorageOptions = None) -> Storage:
    """The folder at a path or URL. Nothing is created."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise BadInput(f"Expected a path or a URL, got {path!r:.80}.")
    url = os.fspath(path)
    if "://" not in url:
        return open_folder(url)
    from evalckpt.fs.remote import open_url  # fsspec is slow to import.

    return open_url(url, options or {})


def open_parent(path: PathLike, options: StorageOptions = None) -> tuple[Storage, str]:
    """The folder that holds a file, and the file's name in it."""
    url = os.fspath(path)
    folder, name = url.rsplit("/", 1) if "://" in url else os.path.split(url)
    return open_storage(f"{folder}/" if folder.endswith(":/") else folder or ".", options), name


def options_for(path: PathLike, options: StorageOptions) -> StorageOptions:
    """Return a run's storage options for another path that it names, unless that path is local."""
    return options if "://" in str(path) else None


def read_file(path: PathLike, options: StorageOptions = None) -> tuple[str, bytes]:
    """Read a user's file. Returns a name for messages, without credentials, and the content."""
    label, query = os.fspath(path), ""
    if label.startswith(("http://", "https://")) and "?" in label:
        label, query = label[: label.index("?")], label[label.index("?") :]
    folder, name = open_parent(label, options)
    label = f"{folder.label}/{name}" if "://" in label else label
    try:
        return label, folder.read(name + query)
    except FileNotFoundError:
        raise BadInput(f"There is no file {label}. Check the path.") from None
