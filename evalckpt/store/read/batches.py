"""The batches that a run has sent to providers, as the log has them."""

from evalckpt.records.schema import BatchRecord
from evalckpt.store.read.index import Index


def batch_of(ticket: str) -> str:
    """A request's ticket is `<its batch's name>-<its number>`."""
    return ticket.partition("-")[0]


def latest_batches(*indexes: Index) -> dict[str, BatchRecord]:
    """By name. Whichever writer has got furthest with a batch knows best."""
    latest: dict[str, BatchRecord] = {}
    for index in indexes:
        for _, batch in index.steering(BatchRecord):
            known = latest.setdefault(batch.name, batch)
            if (bool(batch.id), batch.is_closed) >= (bool(known.id), known.is_closed):
                latest[batch.name] = batch
    return latest
