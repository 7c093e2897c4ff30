"""The blobs that a power cut took, although it left records that name them.

Such a record was never acknowledged, so it is void and no damage. Writers that are `sure` have
closed the run, or are this process.
"""

from collections.abc import Container

from evalckpt.log.files import Files, WriterId
from evalckpt.log.reader import UNFINISHED, Damage, LogReader
from evalckpt.log.writer import PACK_SUFFIX
from evalckpt.records import schema
from evalckpt.store.blobs import Blobs
from evalckpt.store.folder import BLOBS
from evalckpt.store.read.directory import Directory
from evalckpt.store.read.totals import Totals

Lost = dict[tuple[WriterId, str], Damage]  # by the writer and the blob's name
Sure = Container[WriterId | None]


def unsynced_blobs(totals: Totals, blobs: Blobs, sure: Sure) -> Lost:
    """Those whose bytes did not reach the disk."""
    return {
        (writer, blob.name): Damage(f"{BLOBS}/{blob.file}", blob.offset, UNFINISHED)
        for writer, last in totals.unsynced.items()
        for blob in (() if writer in sure else last)
        if isinstance(blobs.packed(blob), Damage)
    }


def unplaced_blobs(files: Files, log: LogReader, directory: Directory, sure: Sure) -> Lost:
    """Those whose own record was garbled. Only a damaged log with a pack is searched."""
    damaged = {damage.file for damage in log.damaged}
    writers = {w for w, names in log.names.items() if w not in sure and damaged.intersection(names)}
    stored = files.storage.list(BLOBS).files if writers else {}
    packs = {w: pack for w in writers if (pack := w.file_name(None, PACK_SUFFIX)) in stored}
    if not packs:
        return {}
    lost = {}
    for positions in directory.all_positions():
        theirs = [position for position in positions if files.writer(position) in packs]
        for position, line in zip(theirs, files.lines(theirs), strict=True):
            writer, record = files.writer(position), schema.decode_head(line)
            named = (getattr(record, member, None) for member in ("blobs", "input_blobs"))
            for name in (name for names in named for name in names or () if name not in stored):
                # A later writer's copy must not bring back a result that it has replaced.
                copies = directory.positions(directory.number(name.encode()))
                if all(files.writer(copy) > writer for copy in copies):
                    lost[writer, name] = Damage(f"{BLOBS}/{packs[writer]}", 0, UNFINISHED)
    return lost
