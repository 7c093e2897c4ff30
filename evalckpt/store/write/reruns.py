"""Doing work again: which slots a call sets back, and when a rerun is over.

A rerun stays open until a call that has nothing left of it to do ends without an error. Until
then, asking for it again finishes it, and does not begin it again.
"""

from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from evalckpt.records.schema import Header, Key, OutputHead, Rerun
from evalckpt.store.examples import Shard, in_shard, slot_of
from evalckpt.store.read.dataset import Known
from evalckpt.store.read.rules import Rules

Target = tuple[Key, int]
_TARGETS_IN_A_RECORD = 2048  # This keeps a record under the size limit.


def split(rerun: Rerun) -> Iterator[Rerun]:
    for start in range(0, len(rerun.targets), _TARGETS_IN_A_RECORD):
        yield replace(rerun, targets=rerun.targets[start : start + _TARGETS_IN_A_RECORD])


def new_rerun(
    rules: Rules, name: str, generation: int, scores_only: bool, targets: list[Target]
) -> Rerun:
    """Updates copy work between revisions, so what is thrown away here may be in those too."""
    rerun = Rerun(0, name, rules.identities, generation, scores_only, targets)
    headers = [*(header for _, header in rules.index.steering(Header)), rules.header]
    sharing = {name for h in headers if h.replays for name in (h.identity, *h.replays)}
    if not sharing.isdisjoint(rules.identities):
        rerun.scores_of = sorted(sharing - set(rules.identities))
        alike = {h.identity for h in headers if h.ground == rules.header.ground}
        rerun.steps_of = [] if scores_only else sorted(alike.intersection(rerun.scores_of))
    return rerun


class OpenReruns:
    def __init__(self, rules: Rules, dataset: Known, shard: Shard | None) -> None:
        self._rules = rules
        self._dataset = dataset
        self._shard = shard
        self._targets: dict[tuple[str, bool], set[Target]] = defaultdict(set)
        for rerun in rules.open_reruns:
            self._targets[rerun.id, rerun.scores_only].update(filter(self._exists, rerun.targets))

    def _exists(self, target: Target) -> bool:
        return target[0] in self._dataset and target[1] < (self._rules.header.repeats or 1)

    def _own(self, targets: set[Target]) -> set[Target]:
        return {target for target in targets if in_shard(target[0], self._shard)}

    def _is_unfinished(self, target: Target) -> bool:
        example, rules = self._dataset[target[0]], self._rules
        head = rules.head(slot_of(*target), example.hash)
        if type(head) is OutputHead:
            return len(rules.marks(head, example.whole)) < len(rules.header.scorers)
        return head is None

    def continued_by(self, wanted: set[Target], scores_only: bool) -> set[Target]:
        """The targets of the reruns that a request for `wanted` goes on with.

        It does if it covers all that a rerun has left in this shard. A request for less is a
        new one, since its caller has picked results to replace.
        """
        begun: set[Target] = set()
        for (_, kind), targets in self._targets.items():
            own = self._own(targets)
            if kind == scores_only and (set(filter(self._is_unfinished, own)) or own) <= wanted:
                begun |= own
        return begun

    def finished(self) -> list[str]:
        """Those with nothing left to do, unless they are wholly another shard's to finish."""
        return sorted(
            name
            for (name, _), targets in self._targets.items()
            if not any(map(self._is_unfinished, targets)) and (self._own(targets) or not targets)
        )
