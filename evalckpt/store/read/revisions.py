"""A run's revisions, which are the settings it has had. They are named `RUN@1`, `RUN@2`, ...

The sets of scorers that a revision has had are its *scorings*, named `RUN@2.1`, `RUN@2.2`, ...
"""

import os
import re
from collections.abc import Callable
from typing import NamedTuple

from evalckpt.errors import NotARun
from evalckpt.fs import PathLike, Storage, StorageOptions, open_storage
from evalckpt.log.files import WriterId
from evalckpt.records.schema import Header
from evalckpt.store.folder import is_run
from evalckpt.store.index.index import Index
from evalckpt.store.read.headers import headers_of
from evalckpt.text import count

ScoringId = tuple[str, frozenset[tuple[str, str]]]


class Revision(NamedTuple):
    number: int  # from 1, in the order of first use, so that it never changes
    header: Header  # the revision's last header
    last_writer: WriterId | None  # None for the run's present settings
    scoring: int = 0  # the number of one scoring, from 1, or 0 for the revision as a whole

    @property
    def name(self) -> str:
        """What follows the `@` in a path."""
        return f"{self.number}.{self.scoring}" if self.scoring else str(self.number)


def revisions_of(index: Index) -> list[Revision]:
    return [one for one in revisions_with_pruned(index) if not one.header.is_pruned]


def revisions_with_pruned(index: Index) -> list[Revision]:
    headers = headers_of(index)
    writers = {header.identity: writer for writer, header in index.control_records(Header)}
    return [
        Revision(number, header, None if header is headers[-1] else writers.get(identity))
        for number, (identity, header) in enumerate({h.identity: h for h in headers}.items(), 1)
    ]


def scoring_id(header: Header) -> ScoringId:
    return header.identity, frozenset(header.scorers.items())


def scorings_of(index: Index, revision: Revision) -> list[Revision]:
    """Return a revision under each set of scorers that it has had, in the order of first use."""
    last: dict[ScoringId, tuple[Header, WriterId | None]] = {
        scoring_id(header): (header, writer)
        for writer, header in index.control_records(Header)
        if header.identity == revision.header.identity and not header.is_pruned
    }
    last[scoring_id(revision.header)] = revision.header, revision.last_writer
    return [Revision(revision.number, *one, n) for n, one in enumerate(last.values(), 1)]


def revision_of(index: Index, name: str) -> Revision:
    revisions, (number, _, scoring) = revisions_with_pruned(index), name.partition(".")
    if not 1 <= int(number) <= len(revisions):
        raise NotARun(
            f"{index.storage.label} has {count(len(revisions), 'revision')}, numbered from 1, so "
            f"there is no @{name}. `evalckpt status` lists them."
        )
    revision = revisions[int(number) - 1]
    if revision.header.is_pruned:
        raise NotARun(
            f"{index.storage.label} was pruned, and no longer has @{number}. `evalckpt status` "
            "lists the revisions that were kept."
        )
    if not scoring:
        return revision
    scorings = scorings_of(index, revision)
    if not 1 <= int(scoring) <= len(scorings):
        raise NotARun(
            f"{index.storage.label}@{number} has had {count(len(scorings), 'set')} of scorers, "
            f"numbered from 1, so there is no @{name}. `evalckpt status` lists them."
        )
    return scorings[int(scoring) - 1]


def locate(
    path: PathLike,
    options: StorageOptions,
    confine: Callable[[Storage], Storage] = lambda folder: folder,
) -> tuple[Storage, str | None]:
    """Return a run's folder, and the name of the revision that the path ends in, if any.

    If a folder is really named `RUN@2`, the path means that folder. Each folder is passed through
    `confine` before it is read.
    """
    storage = confine(open_storage(path, options))
    match = re.fullmatch(r"(.+)@(\d{1,9}(?:\.\d{1,9})?)", os.fspath(path), re.DOTALL)
    if (
        match
        and not any(storage.list())
        and is_run(run := confine(open_storage(match[1], options)))
    ):
        return run, match[2]
    return storage, None
