"""The runs that `Until(best=True)` chooses among, and which examples each of them needs next.

A *group* is the runs that have the same examples. It works in rounds: each remaining run works
up to one place in the sample order, and then the elimination takes those examples one at a time.
So the size of a round changes how many calls are made, but never a decision.
"""

import math
from dataclasses import dataclass, field

from evalckpt.analysis.elimination import Elimination
from evalckpt.analysis.scale import Scale, mean_with
from evalckpt.records.schema import Key, StoredDecision
from evalckpt.store.read.decisions import SlotResult
from evalckpt.text import brief, count

_FIRST_ROUND, _SMALLEST_ROUND = 8, 4  # examples


@dataclass(eq=False)
class Candidate:
    """One run of a group."""

    path: str
    label: str
    scale: Scale
    retries_errors: bool = True
    # The settled examples that the elimination has not taken yet, by place in the sample order.
    results: dict[int, list[SlotResult]] = field(default_factory=dict)
    failures: int = 0  # how many of the results that were taken had no score
    min_round_size: int = 1  # how many examples it takes to fill its workers or a batch
    has_costly_rounds: bool = False  # whether each round loads a model or waits for a batch


class Group:
    def __init__(self, candidates: list[Candidate], keys: list[Key]) -> None:
        self.candidates = {candidate.path: candidate for candidate in candidates}
        self.keys = keys  # of the examples, in sample order
        self._scale = candidates[0].scale
        self._elimination = Elimination(self.candidates)
        self._round_end = 0

    def decide_from_saved(self) -> None:
        """Decide from the saved results. If they do not suffice, failures are tried again."""
        saved = {candidate: dict(candidate.results) for candidate in self.candidates.values()}
        self.advance()
        if self._elimination.best:
            return
        self._elimination = Elimination(self.candidates)
        for candidate, results in saved.items():
            candidate.failures = 0
            candidate.results = {
                place: repeats
                for place, repeats in results.items()
                if not (candidate.retries_errors and any(map(self._may_have_failed, repeats)))
            }

    def _may_have_failed(self, result: SlotResult) -> bool:
        return result.status != "gave up" and result.scores.get(self._scale.score) is None

    @property
    def remaining(self) -> list[Candidate]:
        return [
            one for path, one in self.candidates.items() if path not in self._elimination.beaten
        ]

    def advance(self) -> None:
        """Take each next example that all remaining runs have settled."""
        elimination = self._elimination
        while not elimination.best:
            place, remaining, scores = elimination.n, self.remaining, {}
            if not all(place in candidate.results for candidate in remaining):
                break
            for candidate in remaining:
                key, who = self.keys[place], f"The run {candidate.label}"
                values = [self._scale.value(key, one, who) for one in candidate.results.pop(place)]
                candidate.failures += values.count(None)
                scores[candidate.path] = mean_with(values, 0)
            elimination.add(scores)
        if self.is_over:
            self._scale.check_name()

    @property
    def is_tied(self) -> bool:
        return not self._elimination.best and self._elimination.n == len(self.keys)

    @property
    def is_over(self) -> bool:
        """Whether one run is left, the examples ran out, or a run did not finish its round."""
        elimination = self._elimination
        return bool(elimination.best) or self.is_tied or elimination.n < self._round_end

    def next_round(self) -> dict[str, list[int]]:
        """Return the places in the sample order that each remaining run must settle, by path."""
        taken = self._elimination.n
        self._round_end = min(taken + self._round_size(), len(self.keys))
        return {
            candidate.path: [p for p in range(taken, self._round_end) if p not in candidate.results]
            for candidate in self.remaining
        }

    def _round_size(self) -> int:
        """Rounds are short when a run is nearly beaten, since the calls after that are wasted."""
        taken, remaining = self._elimination.n, self.remaining
        if any(candidate.has_costly_rounds for candidate in remaining):
            size = max(taken, 2 * _FIRST_ROUND)
        else:
            expected = self._elimination.examples_to_next_defeat()
            size = math.floor(min(max(expected / 3, taken / 10), taken / 2))
            size = max(size, _SMALLEST_ROUND if taken else _FIRST_ROUND)
        return max(size, *(candidate.min_round_size for candidate in remaining))

    def decision(self, candidate: Candidate) -> StoredDecision | None:
        elimination, scale = self._elimination, self._scale
        defeat = elimination.beaten.get(candidate.path)
        if not defeat and candidate.path != elimination.best:
            return None
        n = defeat.n if defeat else elimination.n
        outcome, last_key = "beaten" if defeat else "best", self.keys[n - 1]
        decision = StoredDecision(outcome, scale.score, n, len(self.keys), last_key)
        decision.range, decision.failures = scale.range, candidate.failures
        if defeat:
            decision.against = self.candidates[defeat.by].label
        else:
            rivals = [self.candidates[path] for path in elimination.beaten]
            decision.rivals = tuple(sorted(rival.label for rival in rivals))
            decision.rival_failures = sum(rival.failures for rival in rivals)
        return decision

    def deciding_rival(self, candidate: Candidate) -> Candidate:
        """Return the run that beat this one or, for the best run, the last that was beaten."""
        beaten = self._elimination.beaten
        defeat = beaten.get(candidate.path)
        return self.candidates[defeat.by if defeat else next(reversed(beaten))]

    def describe_tie(self) -> str:
        names = brief(", ".join(candidate.label for candidate in self.remaining), 600)
        return (
            f"The examples ran out before a decision: after {count(len(self.keys), 'example')}"
            f", these runs are still tied on {self._scale.score!r}: {names}."
        )
