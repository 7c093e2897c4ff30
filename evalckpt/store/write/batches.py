"""Records the batches that are sent to providers, and the requests in them."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from evalckpt.records.schema import Attempt, BatchRecord, RequestEntry, RequestRecord
from evalckpt.store.examples import Shard, in_shard, slot_of
from evalckpt.store.index.index import Index
from evalckpt.store.read.costs import batch_of, latest_batches
from evalckpt.store.write.journal import Journal


class Batches:
    def __init__(self, index: Index, journal: Journal, shard: Shard | None) -> None:
        self.latest = latest_batches(index)
        self._index = index
        self._journal = journal
        self._shard = shard
        self._requests: dict[str, dict[str, RequestEntry]] = defaultdict(dict)  # by batch and id
        requests = index.all.requests.values() if self.open() else ()
        for request in (request for some in requests for request in some):
            if self.is_open(request.id):
                self._requests[batch_of(request.id)][request.id] = request

    def open(self) -> list[BatchRecord]:
        return [batch for batch in list(self.latest.values()) if not batch.is_closed]

    def is_open(self, request_id: str) -> bool:
        batch = self.latest.get(batch_of(request_id))
        return batch is not None and not batch.is_closed

    def request(self, request_id: str) -> RequestEntry | None:
        return self._requests.get(batch_of(request_id), {}).get(request_id)

    def request_ids(self, batch: BatchRecord) -> list[str]:
        return [f"{batch.name}-{number}" for number in range(batch.size)]

    def own_size(self, batch: BatchRecord) -> int:
        """Return how many of the batch's requests belong to this shard."""
        if self._shard is None:
            return batch.size
        requests = self._requests.get(batch.name, {}).values()
        return sum(in_shard(request.key, self._shard) for request in requests)

    def has_requests(self, key: str | int, repeat: int) -> bool:
        return slot_of(key, repeat) in self._index.of(key).requests

    def begin(self, batch: BatchRecord, requests: Sequence[RequestRecord]) -> None:
        """Save a batch and its requests durably. Only then may the provider be told of them."""
        self._requests[batch.name] = {r.id: self._journal.append(r) for r in requests}
        self._journal.sync()
        self.update(batch)

    def update(self, batch: BatchRecord) -> None:
        """Save a batch's new state, unless only its count of finished requests has changed."""
        known = self.latest.get(batch.name)
        if known is None or replace(known, finished=batch.finished, order=batch.order) != batch:
            self._journal.append_control(replace(batch))
        self.latest[batch.name] = batch
        if batch.is_closed:
            self._requests.pop(batch.name, None)

    def charge(self, attempt: Attempt) -> None:
        self._journal.append(attempt)

    def close_answered(self) -> None:
        """Close the batches whose answers were all saved just before a writer died."""
        for batch in self.open():
            requests = self._requests.get(batch.name, {}).values()
            slots = {slot_of(request.key, request.repeat) for request in requests}
            answered = {
                step.id for slot in slots for step in self._index.of(slot).steps.get(slot, ())
            }
            if batch.id and all(request.id in answered for request in requests):
                self.update(replace(batch, state="collected", is_closed=True))
