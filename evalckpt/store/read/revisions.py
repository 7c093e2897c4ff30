"""A run's revisions, which are the settings it has had. They are named `RUN@1`, `RUN@2`, ..."""

import os
import re
from typing import NamedTuple

from evalckpt.errors import NotARun
from evalckpt.fs import PathLike, Storage, StorageOptions, open_storage
from evalckpt.log.files import WriterId
from evalckpt.records.schema import Header
from evalckpt.store.folder import is_run
from evalckpt.store.index.index import Index
from evalckpt.store.read.headers import headers_of
from evalckpt.text import count


class Revision(NamedTuple):
    number: int  # from 1, in the order of first use, so that it never changes
    header: Header  # the revision's last header
    last_writer: WriterId | None  # None for the run's present settings


def revisions_of(index: Index) -> list[Revision]:
    headers = headers_of(index)
    writers = {header.identity: writer for writer, header in index.control_records(Header)}
    return [
        Revision(number, header, None if header is headers[-1] else writers.get(identity))
        for number, (identity, header) in enumerate({h.identity: h for h in headers}.items(), 1)
    ]


def revision_of(index: Index, number: int) -> Revision:
    revisions = revisions_of(index)
    if not 1 <= number <= len(revisions):
        raise NotARun(
            f"{index.storage.label} has {count(len(revisions), 'revision')}, numbered from 1, so "
            f"there is no @{number}. `evalckpt status` lists them."
        )
    return revisions[number - 1]


def locate(path: PathLike, options: StorageOptions) -> tuple[Storage, int | None]:
    """Return a run's folder, and the number of the revision that the path names, if any.

    If a folder is really named `RUN@2`, the path means that folder.
    """
    storage = open_storage(path, options)
    match = re.fullmatch(r"(.+)@(\d{1,9})", os.fspath(path), re.DOTALL)
    if match and not any(storage.list()) and is_run(run := open_storage(match[1], options)):
        return run, int(match[2])
    return storage, None
