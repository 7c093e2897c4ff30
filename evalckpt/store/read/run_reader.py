"""Opens a run for reading, and follows it while it is being written."""

from evalckpt.fs import Storage, lock, system
from evalckpt.records.schema import BatchRecord, Header, Usage
from evalckpt.store.examples import Shard
from evalckpt.store.folder import require_run
from evalckpt.store.index.index import Index
from evalckpt.store.read.costs import latest_batches, spent_by_shard
from evalckpt.store.read.headers import current_header, headers_of
from evalckpt.store.read.revisions import revision_of, scoring_id
from evalckpt.store.read.rules import Rules
from evalckpt.store.read.view import View, view_at


def is_being_written(index: Index) -> bool | None:
    """Return whether a writer is at work, or `None` if one on another machine may be."""
    ended = index.ends()
    last_of_shard = {
        header.lock: (writer, header) for writer, header in index.control_records(Header)
    }
    answers: list[bool | None] = []
    for name, (writer, header) in last_of_shard.items():
        if writer not in ended and name.replace("-", "").isalnum():
            held = lock.is_held(index.storage, name)
            here = header.about.get("host") == system.host_name()
            # A bucket's lock is a local file, which a writer in another container would not share.
            sure = here and index.storage.lock_folder
            answers.append(held if held or sure else None)
    return True if True in answers else None if None in answers else False


class RunReader:
    """Reads a run, even while it is being written. Each `view` reads only what is new.

    To follow a live run, keep `view().result_table.cursor`, and pass it to `changed_since` of a
    later view's `result_table`.
    """

    def __init__(self, storage: Storage, revision: str | int | None = None) -> None:
        require_run(storage)
        self._revision = None if revision is None else str(revision)
        self._index = Index(storage, reads_only=True)

    def headers(self) -> list[Header]:
        """Return the run's headers, up to the last header of the reader's revision."""
        self._index.refresh()
        headers = headers_of(self._index)
        if self._revision is not None:
            wanted = revision_of(self._index, self._revision).header
            while headers and scoring_id(headers[-1]) != scoring_id(wanted):
                headers.pop()
            return headers or [wanted]
        return headers

    def spending(self, shard: Shard | None) -> tuple[Usage, list[BatchRecord]]:
        """Return a shard's spending and the run's batches, as of the last `headers` or `view`."""
        return spent_by_shard(self._index, shard), list(latest_batches(self._index).values())

    def view(self) -> View:
        """Return the run as it is at this moment. Earlier views must not be used any more."""
        index = self._index
        index.refresh()
        # A writer may have written its last records just before it released its lock.
        while (is_live := is_being_written(index)) is False and index.refresh():
            pass
        if self._revision is not None:
            return view_at(index, revision_of(index, self._revision), is_live)
        return View(Rules(index, current_header(index)), is_live)
