"""The batches that a run has sent to providers, as the log has them."""

from collections.abc import Callable, Collection, Iterable

from evalckpt.records.schema import BatchRecord, Usage
from evalckpt.store.read.index import Index
from evalckpt.store.values import add_usage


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


def cost_of_a_request(batches: Iterable[BatchRecord], service: str) -> Usage | None:
    """What a request to this service has cost, if one has been answered."""
    ended = [batch for batch in batches if batch.service == service and batch.answered]
    total: Usage = {}
    for batch in ended:
        add_usage(total, batch.spent)
    answered = sum(batch.answered for batch in ended)
    return {name: n / answered for name, n in total.items()} if ended else None


def expected_cost(batches: Collection[BatchRecord], size: Callable[[BatchRecord], float]) -> Usage:
    """Of those that are open. `size` says for how many of a batch's requests."""
    total: Usage = {}
    for batch in batches:
        if not batch.is_closed and (each := cost_of_a_request(batches, batch.service)):
            requests = size(batch)
            add_usage(total, {name: n * requests for name, n in each.items()})
    return total
