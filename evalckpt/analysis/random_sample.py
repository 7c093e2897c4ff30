"""Finds the random sample among a score's labels, and estimates from it what people would score.

The random sample is the unbroken series of labelled examples at the start of the sample order.
Other examples may have been chosen selectively, so the estimate uses the scorer's values for those.
"""

import heapq
import math
from bisect import bisect
from collections.abc import Iterator
from itertools import chain, compress, groupby, repeat, takewhile
from operator import itemgetter
from typing import NamedTuple

from evalckpt.analysis.correction import FEWEST_LABELS, Corrected, corrected_mean, is_random_sample
from evalckpt.analysis.estimates import mean_of
from evalckpt.analysis.history import is_score_of
from evalckpt.analysis.population import Population
from evalckpt.records.schema import Key
from evalckpt.store.read.labels import Label, labelled_slots
from evalckpt.store.sampling import sample_rank


class RandomSample(NamedTuple):
    """The labelled examples at the start of the sample order, and which to label next."""

    keys: list[Key]
    missing: list[Key]  # the examples that need labels before `keys` can give an estimate
    skipped: list[Key]  # the unlabelled examples between `keys` and the next labelled one
    is_outdated: bool  # whether the example after `keys` has a label for another output


class ScoreRows:
    """One score in every row: what the scorer gave, what people gave, and what needs no label.

    A row *needs a label* if it has an output to which the score applies, though the scorer may
    have failed on it.
    """

    def __init__(self, population: Population, score: str) -> None:
        self._population, self._score = population, score
        view, table = population.view, population.table
        self.needs_label = bytearray(len(table))
        self.judged: list[float | None] = [None] * len(table)
        self.labels: dict[int, Label] = {}
        self.known: dict[int, float] = {}  # rows that need no label, but count in the mean
        scorers = [name for name in view.header.scorers if is_score_of(score, [name])]
        applies_to_all = score in view.label_only_scores
        for group in table.groups:
            shape, rows = group
            if shape.gave_up and (worst := view.given_up_scores.get(score)) is not None:
                self.known |= dict.fromkeys(rows, worst)
            if shape.status != "done":
                continue
            values = dict(table.scores(group)).get(score, [None])
            if score in shape.labelled:
                own = [next(x for x in table.labels_of(row) if x.score == score) for row in rows]
                self.labels.update(zip(rows, own, strict=True))
                values = [label.raw_value for label in own]
            is_unscored = any(n not in shape.answered or n in shape.bad_targets for n in scorers)
            for row, value in zip(rows, values if values[1:] else repeat(values[0]), strict=False):
                self.judged[row] = value
                if value is not None or is_unscored or applies_to_all:
                    self.needs_label[row] = True
                elif row in self.labels:
                    self.known[row] = self.labels[row].value

    @property
    def is_all_labelled(self) -> bool:
        return sum(self.needs_label[row] for row in self.labels) == self.needs_label.count(True)

    def _first_rows(self) -> bytearray:
        """Mark each example's first row that needs a label. A review shows that row."""
        if not self._population.view.has_repeats:
            return self.needs_label
        marks = bytearray(len(self.needs_label))
        for _, rows in self._examples():
            if (first := next(filter(self.needs_label.__getitem__, rows), None)) is not None:
                marks[first] = True
        return marks

    def _examples(self) -> Iterator[tuple[Key, list[int]]]:
        numbered = enumerate(map(itemgetter(0), self._population.slots()))
        for key, pairs in groupby(numbered, itemgetter(1)):
            yield key, [row for row, _ in pairs]

    def random_sample(self) -> RandomSample:
        is_unlabelled = bytearray(firsts := self._first_rows())
        labelled = [label.key for row, label in self.labels.items() if firsts[row]]
        for row in self.labels:
            is_unlabelled[row] = False
        labelled.sort(key=sample_rank)
        ranks, examples = list(map(sample_rank, labelled)), firsts.count(True)
        # Labelling this many gaps always makes the labels a random sample, so look no further.
        most = 10 * (len(labelled) + FEWEST_LABELS)
        slots = compress(self._population.slots(), is_unlabelled)
        gaps = heapq.nsmallest(most, slots, lambda slot: sample_rank(slot[0]))
        labelled_before = [bisect(ranks, sample_rank(key)) for key, _ in gaps]
        in_order = labelled_before[0] if gaps else len(labelled)
        # Outputs that an update left unchanged are no random sample: they tend to be the easy ones.
        standing = labelled_slots(self._population.view.rules)
        is_outdated = [(*gap, self._score) in standing for gap in gaps]

        def is_enough(added: int) -> bool:
            """Whether there is an estimate once the first `added` gaps have labels."""
            return not is_outdated[added] and is_random_sample(
                labelled_before[added] + added, len(labelled) + added, examples
            )

        keys = [key for key, _ in gaps]
        needed = next(filter(is_enough, range(len(gaps))), len(gaps))
        skipped = labelled_before.count(in_order) if in_order < len(labelled) else 0
        return RandomSample(
            labelled[:in_order], keys[:needed], keys[:skipped], any(is_outdated[:1])
        )

    def corrected(self, keys: list[Key]) -> Corrected:
        """Estimate the mean from the labels of these examples, each of which is one observation."""
        given = [value for value in self.judged if value is not None]
        seen = {*given, *self.known.values(), *(label.value for label in self.labels.values())}
        seen.update(self._population.view.header.scales.get(self._score, ()))
        span = (0, 1) if seen <= {0, 1} else (min(seen), max(seen))
        # Any stand-in for a missing verdict leaves the estimate unbiased, as the labels correct it.
        usual = mean_of(given) if given else span[0]
        judged = [usual if value is None else value for value in self.judged]
        if self._population.view.has_repeats:
            return self._corrected_with_repeats(set(keys), judged, span)
        sample = set(keys)
        pairs = [(one.value, judged[row]) for row, one in self.labels.items() if one.key in sample]
        judged = list(compress(judged, self.needs_label))
        return corrected_mean(pairs, mean_of(judged), len(judged), span, [*self.known.values()])

    def _corrected_with_repeats(
        self, keys: set[Key], judged: list[float], span: tuple[float, float]
    ) -> Corrected:
        def example_mean(fixed: list[float], weight: int, values: list[float]) -> float:
            """The mean of an example's repeats, where `values` stand for the `weight` others."""
            return math.fsum(chain(fixed, [weight * mean_of(values)])) / (len(fixed) + weight)

        means, known, sample = [], [], []
        for key, rows in self._examples():
            fixed = [self.known[row] for row in rows if row in self.known]
            if judged_rows := [row for row in rows if self.needs_label[row]]:
                means.append(
                    example_mean(fixed, len(judged_rows), [judged[r] for r in judged_rows])
                )
                if key in keys:
                    sample.append((fixed, judged_rows))
            elif fixed:
                known.append(mean_of(fixed))
        # Use a later repeat only if every sampled example has it labelled. Otherwise it may have
        # been chosen selectively.
        counts = ((len([*takewhile(self.labels.get, rows)]), len(rows)) for _, rows in sample)
        depth = min((labelled for labelled, size in counts if labelled < size), default=None)
        pairs = [
            (
                example_mean(fixed, len(rows), [self.labels[row].value for row in rows[:depth]]),
                example_mean(fixed, len(rows), [judged[row] for row in rows[:depth]]),
            )
            for fixed, rows in sample
        ]
        return corrected_mean(pairs, mean_of(means), len(means), span, known)
