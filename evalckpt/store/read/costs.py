"""What a finished result has cost on average, from a sample of them."""

from collections import defaultdict
from random import Random
from typing import NamedTuple

from evalckpt.records.schema import BatchRecord, Header, Usage
from evalckpt.store.examples import Shard, lock_name_of
from evalckpt.store.read.index import Index
from evalckpt.store.read.rules import Rules, identity_of, is_final, marks_of
from evalckpt.store.values import add_usage

_SAMPLE = 1000


class Costs(NamedTuple):
    size: int  # of the sample
    usage: dict[str, Usage]  # for each scorer that has run, by name, and under "" for the task
    seconds: float
    requests: float  # the task's steps, or 1 where it has none


def _mean(usages: list[Usage | None]) -> Usage:
    total: Usage = {}
    for usage in usages:
        add_usage(total, usage)
    return {name: n / len(usages) for name, n in total.items()}


def sample_costs(rules: Rules) -> Costs:
    """Of the present settings. If those have no results yet, of earlier ones."""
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
    """A shard's own spending, and an even part of what was spent with other shardings."""
    spending = index.totals.spending
    if shard is None:
        return spending.total()
    locks = {writer.id: header.lock for writer, header in index.steering(Header)}
    payers = list(spending.by_payer)
    shared = [p for p in payers if not locks.get(p, "").endswith(f"-of-{shard[1]}")]
    spent = spending.total(payer for payer in payers if locks.get(payer) == lock_name_of(shard))
    add_usage(spent, {name: n / shard[1] for name, n in spending.total(shared).items()})
    return spent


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
