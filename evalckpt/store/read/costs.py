"""What a run's work has cost: the mean result, one shard's share, and providers' batches."""

from collections import defaultdict
from random import Random
from typing import NamedTuple

from evalckpt.records.schema import BatchRecord, Header, Usage
from evalckpt.store.examples import Shard, lock_name_of
from evalckpt.store.index.index import Index
from evalckpt.store.read.rules import Rules, identity_of, is_final, marks_of
from evalckpt.store.values import add_usage

_SAMPLE = 1000


class Costs(NamedTuple):
    """The mean cost of a finished result."""

    size: int  # how many results were sampled
    usage: dict[str, Usage]  # by scorer name, and under "" for the task
    seconds: float
    requests: float  # the number of the task's steps, or 1 if it makes none


def _mean(usages: list[Usage | None]) -> Usage:
    total: Usage = {}
    for usage in usages:
        add_usage(total, usage)
    return {name: n / len(usages) for name, n in total.items()}


def sample_costs(rules: Rules) -> Costs:
    """Estimate from results of the present settings, or of earlier ones if there are none."""
    heads = [h for slot in rules.index.all.heads for h in rules.index.chain(slot) if is_final(h)]
    heads = [head for head in heads if identity_of(head) in rules.identities] or heads
    heads.sort(key=lambda head: rules.index.order(head.position))
    heads = Random(0).sample(heads, min(len(heads), _SAMPLE))
    records = [rules.read(head.position) for head in heads]
    usages: dict[str, list[Usage | None]] = defaultdict(list)
    usages[""] = [record.usage for record in records]
    for head in heads:
        newest = {mark.name: mark for mark in reversed(list(marks_of(head))) if not mark.failed}
        for name, mark in newest.items():
            usages[name].append(rules.read(mark.position).usage if mark.position else None)
    size = len(records) or 1
    return Costs(
        len(records),
        {name: _mean(some) for name, some in usages.items()},
        sum(record.seconds for record in records) / size,
        sum(len(record.steps or [""]) for record in records) / size,
    )


def spent_by_shard(index: Index, shard: Shard | None) -> Usage:
    """Return a shard's own spending, plus an even part of what other shardings spent."""
    spending = index.totals.spending
    if shard is None:
        return spending.total()
    locks = {writer.id: header.lock for writer, header in index.steering(Header)}
    payers = list(spending.by_payer)
    shared = [p for p in payers if not locks.get(p, "").endswith(f"-of-{shard[1]}")]
    spent = spending.total(payer for payer in payers if locks.get(payer) == lock_name_of(shard))
    add_usage(spent, {name: n / shard[1] for name, n in spending.total(shared).items()})
    return spent


def batch_of(request_id: str) -> str:
    """Return the name of a request's batch. A request id is `<batch name>-<number>`."""
    return request_id.partition("-")[0]


def latest_batches(*indexes: Index) -> dict[str, BatchRecord]:
    """Return each batch's record by name, from the writer that got furthest with it."""
    latest: dict[str, BatchRecord] = {}
    for index in indexes:
        for _, batch in index.steering(BatchRecord):
            known = latest.setdefault(batch.name, batch)
            if (bool(batch.id), batch.is_closed) >= (bool(known.id), known.is_closed):
                latest[batch.name] = batch
    return latest
