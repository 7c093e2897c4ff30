"""What a run's work has cost: the mean result, one shard's share, and providers' batches."""

from collections import defaultdict
from collections.abc import Sequence
from random import Random
from typing import NamedTuple

from evalckpt.records.schema import BatchRecord, Header, Usage
from evalckpt.store.examples import Shard, lock_name_of
from evalckpt.store.index.index import Index
from evalckpt.store.read.rules import Rules, identity_of, is_final, score_entries_of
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
    entries = [
        entry
        for slot in rules.index.all.results
        for entry in rules.index.chain(slot)
        if is_final(entry)
    ]
    entries = [entry for entry in entries if identity_of(entry) in rules.identities] or entries
    entries.sort(key=lambda entry: rules.index.order(entry.position))
    entries = Random(0).sample(entries, min(len(entries), _SAMPLE))
    records = [rules.read(entry.position) for entry in entries]
    usages: dict[str, list[Usage | None]] = defaultdict(list)
    usages[""] = [record.usage for record in records]
    for entry in entries:
        newest = {
            score.name: score
            for score in reversed(list(score_entries_of(entry)))
            if not score.failed
        }
        for name, score in newest.items():
            usages[name].append(rules.read(score.position).usage if score.position else None)
    size = len(records) or 1
    return Costs(
        len(records),
        {name: _mean(some) for name, some in usages.items()},
        sum(record.seconds for record in records) / size,
        sum(len(record.steps or [""]) for record in records) / size,
    )


class ShardSpending(Usage):
    """What one shard has spent. `of_others` has the same for each of the other shards."""

    of_others: Sequence[Usage] = ()


def spent_by_shard(index: Index, shard: Shard | None) -> Usage:
    """Return a shard's own spending, plus an equal part of what other shard counts spent."""
    spending = index.totals.spending
    if shard is None:
        return spending.total()
    own, count = shard
    numbers = {lock_name_of((number, count)): number for number in range(count)}
    locks = {writer.id: header.lock for writer, header in index.control_records(Header)}
    payers: dict[int | None, list[str]] = defaultdict(list)
    for payer in list(spending.by_payer):
        payers[numbers.get(locks.get(payer, ""))].append(payer)
    part = {name: n / count for name, n in spending.total(payers[None]).items()}
    each = [spending.total(payers[number]) for number in range(count)]
    for usage in each:
        add_usage(usage, part)
    spent = ShardSpending(each.pop(own))
    spent.of_others = each
    return spent


def batch_of(request_id: str) -> str:
    """Return the name of a request's batch. A request id is `<batch name>-<number>`."""
    return request_id.partition("-")[0]


def latest_batches(*indexes: Index) -> dict[str, BatchRecord]:
    """Return each batch's record by name, from the writer that got furthest with it."""
    latest: dict[str, BatchRecord] = {}
    for index in indexes:
        for _, batch in index.control_records(BatchRecord):
            known = latest.setdefault(batch.name, batch)
            if (bool(batch.id), batch.is_closed) >= (bool(known.id), known.is_closed):
                latest[batch.name] = batch
    return latest
