"""Builds rerun records, and decides when a rerun is finished.

A rerun stays open until all its slots are done and a writer ends without an error. Until then,
asking for the same rerun continues it, and does not void the results that it has already made.
"""

from collections import defaultdict
from collections.abc import Container, Iterator

from msgspec.structs import replace

from evalckpt.records.schema import Header, Key, OutputEntry, Rerun
from evalckpt.store.examples import Shard, in_shard, slot_of
from evalckpt.store.read.dataset import Known
from evalckpt.store.read.rules import Rules

Target = tuple[Key, int]
_TARGETS_PER_RECORD = 2048  # This keeps a record under the size limit.


def split(rerun: Rerun) -> Iterator[Rerun]:
    """Split a rerun with many targets into several records."""
    for start in range(0, len(rerun.targets), _TARGETS_PER_RECORD):
        yield replace(rerun, targets=rerun.targets[start : start + _TARGETS_PER_RECORD])


def new_rerun(
    rules: Rules, name: str, generation: int, scores_only: bool, targets: list[Target]
) -> Rerun:
    """Build the record of a rerun.

    Updates copy steps and scores between revisions, so other revisions may hold what this rerun
    throws away. The record names those revisions, so that nothing is inherited back from them.
    """
    rerun = Rerun(0, name, rules.identities, generation, scores_only, targets)
    headers = [*(header for _, header in rules.index.control_records(Header)), rules.header]
    sharing = {name for h in headers if h.replays for name in (h.identity, *h.replays)}
    if not sharing.isdisjoint(rules.identities):
        rerun.scores_of = sorted(sharing - set(rules.identities))
        same_salt = {h.identity for h in headers if h.cache_salt == rules.header.cache_salt}
        rerun.steps_of = [] if scores_only else sorted(same_salt.intersection(rerun.scores_of))
    return rerun


class OpenReruns:
    """The reruns that have been started under the present settings and are not finished."""

    def __init__(self, rules: Rules, dataset: Known, shard: Shard | None) -> None:
        self._rules = rules
        self._dataset = dataset
        self._shard = shard
        self._targets: dict[tuple[str, bool], set[Target]] = defaultdict(set)
        for rerun in rules.open_reruns:
            self._targets[rerun.id, rerun.scores_only].update(filter(self._exists, rerun.targets))

    def _exists(self, target: Target) -> bool:
        return target[0] in self._dataset and target[1] < (self._rules.header.repeats or 1)

    def _in_shard(self, targets: set[Target]) -> set[Target]:
        return {target for target in targets if in_shard(target[0], self._shard)}

    def _is_unfinished(self, target: Target) -> bool:
        example, rules = self._dataset[target[0]], self._rules
        entry = rules.entry(slot_of(*target), example.hash)
        if type(entry) is OutputEntry:
            return len(rules.score_entries(entry, example.whole)) < len(rules.header.scorers)
        return entry is None

    def continued_by(self, wanted: set[Target], scores_only: bool) -> set[Target]:
        """Return the targets of the open reruns that a request for `wanted` continues.

        A request continues a rerun if it covers all that the rerun has left to do in this shard.
        A request for less is a new rerun, since the user has picked results to replace.
        """
        begun: set[Target] = set()
        for (_, kind), targets in self._targets.items():
            own = self._in_shard(targets)
            if kind == scores_only and (set(filter(self._is_unfinished, own)) or own) <= wanted:
                begun |= own
        return begun

    def finished(self, unneeded: Container[Key] = ()) -> list[str]:
        """Return the ids of the reruns that are done, except those wholly in other shards."""
        return sorted(
            name
            for (name, _), targets in self._targets.items()
            if not any(self._is_unfinished(one) for one in targets if one[0] not in unneeded)
            and (self._in_shard(targets) or not targets)
        )
