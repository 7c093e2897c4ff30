"""Summarising each score: its mean, its uncertainty, and the results that the mean leaves out."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import chain, groupby, repeat
from typing import Any

from evalckpt.analysis import estimates
from evalckpt.analysis.votes import NO_VOTE, RIGHT, majority_at_k
from evalckpt.errors import BadInput
from evalckpt.records.schema import Key, ResultEntry
from evalckpt.store.index.table import Rows
from evalckpt.store.read.view import Counts, View
from evalckpt.store.values import as_verdict

_USUAL_K = (1, 2, 3, 4, 5, 8, 10, 16, 20, 25, 32, 50, 64, 100, 128, 256, 512, 1000, 1024)


class Fields(Mapping[str, Any]):
    """A base that makes a dataclass readable as a mapping, for `dict` and `pandas.DataFrame`."""

    def __iter__(self: Any) -> Iterator[str]:
        return (member.name for member in fields(self))

    def __len__(self: Any) -> int:
        return len(fields(self))

    def __getitem__(self, name: str) -> Any:
        if name not in iter(self):
            raise KeyError(name)
        return getattr(self, name)


@dataclass(frozen=True)
class MajorityVote(Fields):
    """maj@k: the share of examples for which the commonest answer of `k` repeats is right."""

    k: int
    mean: float
    stderr: float | None
    low: float  # with `high`, the 95% confidence interval
    high: float


@dataclass(frozen=True)
class ScoreSummary(Fields):
    """The summary of one score. Each example has equal weight, whatever its repeats."""

    mean: float | None
    stderr: float | None  # clustered by example; None with fewer than two examples
    n: int  # how many results are in the mean
    low: float | None  # with `high`, the 95% confidence interval
    high: float | None
    failed: int  # failed results, except those that count as the worst score
    pending: int
    unscored: int  # outputs whose scorer raised, has not run yet, or met a malformed target
    not_applicable: int  # outputs for which the scorer gave no such score
    pass_at_k: dict[int, float] = field(default_factory=dict)
    pass_all: float | None = None  # with repeats, the share of examples that are always right
    yes: int | None = None  # for a yes/no score, how many of the `n` are "yes"
    majority: MajorityVote | None = None  # for a `Match` with repeats
    labels: int = 0  # how many of the `n` are labels that people gave
    changed_by_labels: int = 0  # how many of those labels differ from a value that the scorer gave


class Samples:
    """The values of one score, and the example that each belongs to."""

    def __init__(self, key_of: Callable[[int], Key]) -> None:
        self.size = 0
        self.unscored = 0
        self.scored = 0
        self.given_up = 0  # failures that count as the worst score
        self.can_vote = False
        self.labels = self.changed_by_labels = 0
        self._answers: dict[int, Callable[[], Iterable[float]]] = {}  # by index into `_parts`
        self._parts: list[tuple[Sequence[int], list[Any]]] = []
        self._key_of = key_of

    def add(
        self,
        rows: Sequence[int],
        values: list[Any],
        answers: Callable[[], Iterable[float]] | None = None,
    ) -> None:
        """Add the values of some rows, in ascending order. A single value applies to them all.

        `answers` gives a number for each row's answer, if the rows have answers that can vote.
        """
        if rows:
            if answers:
                self._answers[len(self._parts)] = answers
            self._parts.append((rows, values))
            self.size += len(rows)

    @property
    def values(self) -> list[Any]:
        found: list[Any] = []
        for rows, values in self._parts:
            found += values * len(rows) if len(values) == 1 else values
        return found

    @property
    def is_binary(self) -> bool:
        return all({0, 1}.issuperset(values) for _, values in self._parts)

    @property
    def yes(self) -> int:
        """How many values are "yes", for a score that is only ever yes or no."""
        return sum(int(sum(values)) * (len(rows) // len(values)) for rows, values in self._parts)

    def by_row(self, size: int) -> list[Any]:
        """Return the value of each of `size` rows as a float, or `None` if the row has none."""
        found: list[Any] = [None] * size
        for rows, values in self._parts:
            floats = repeat(float(values[0])) if len(values) == 1 else map(float, values)
            for row, value in zip(rows, floats, strict=False):
                found[row] = value
        return found

    def by_example(self) -> dict[Key, list[float]]:
        grouped = defaultdict(list)
        keys = map(self._key_of, chain.from_iterable(rows for rows, _ in self._parts))
        for key, value in zip(keys, self.values, strict=True):
            grouped[key].append(value)
        return grouped

    def means(self) -> dict[Key, float]:
        return {key: estimates.mean_of(values) for key, values in self.by_example().items()}

    def passes(self, k: int) -> dict[Key, float]:
        """Return each example's pass@k. Every example must have at least k values."""
        groups = self.by_example().items()
        return {key: estimates.pass_at_k(len(group), int(sum(group)), k) for key, group in groups}

    def majorities(self, k: int) -> dict[Key, float]:
        """Return each example's maj@k. Every example must have at least k values."""
        # An example's rows are adjacent, so only one example's votes need be in memory.
        in_order = heapq.merge(*map(self._votes, range(len(self._parts))))
        return {
            key: majority_at_k([vote for _, vote in pairs], k)
            for key, pairs in groupby(in_order, lambda pair: self._key_of(pair[0]))
        }

    def _votes(self, part: int) -> Iterator[tuple[int, float]]:
        rows, values = self._parts[part]
        answers = self._answers[part]() if part in self._answers else repeat(NO_VOTE)
        verdicts = repeat(values[0]) if len(values) == 1 else values
        for row, is_right, answer in zip(rows, verdicts, answers, strict=False):
            yield row, RIGHT if is_right else answer


def collect(view: View, rows: list[ResultEntry], failed: float | None = None) -> dict[str, Samples]:
    """Return the values of each score. With `failed`, a failed result gets that value."""
    return collect_from(view, view.select(rows), lambda row: rows[row].key, failed)


def collect_from(
    view: View, result_table: Rows, key_of: Callable[[int], Key], failed: float | None
) -> dict[str, Samples]:
    """Like `collect`, for rows of the result table. `key_of` gives a row's example."""
    if failed is not None:
        try:
            failed = as_verdict(failed).value + 0  # type: ignore[operator]
        except (BadInput, TypeError):
            raise BadInput(f"failed must be a number or None, not {failed!r:.60}.") from None
    found: dict[str, Samples] = defaultdict(lambda: Samples(key_of))
    answered: Counter[str] = Counter()
    done, given_up, others = 0, list[int](), list[int]()
    for group in result_table.groups:
        shape, rows = group
        if shape.status == "done":
            done += len(rows)
        answered.update(dict.fromkeys(shape.answered, len(rows)))
        answered.subtract(dict.fromkeys(shape.bad_targets, len(rows)))
        for name, values in result_table.scores(group):
            samples = found[name]
            if values[0] is not None:
                answers = partial(result_table.answers, group, name)
                samples.add(rows, values, answers if name in shape.voters else None)
        if shape.status == "failed":
            (given_up if shape.gave_up else others).extend(rows)
    worst: dict[str, Any] = view.given_up_scores if given_up else {}
    found.update({name: found[name] for name in worst})
    ordered: dict[str, Samples] = {}
    for scorer in view.header.scorers:
        names = [name for name in found if name == scorer or name.startswith(f"{scorer}.")]
        for name in names or [scorer]:
            ordered[name] = found[name]
            ordered[name].unscored = (
                done
                - answered[scorer]
                - sum(
                    len(rows)
                    for shape, rows in result_table.groups
                    if name in shape.labelled
                    and (scorer not in shape.answered or scorer in shape.bad_targets)
                )
            )
    ordered.update(found)
    for label in result_table.labels():
        ordered[label.score].labels += 1
        ordered[label.score].changed_by_labels += label.overrules
    for name, samples in ordered.items():
        samples.scored, samples.can_vote = samples.size, name in view.voting_scores
        if name in worst:
            samples.given_up = len(given_up)
            samples.add(sorted(given_up), [worst[name]])
        if failed is not None and name not in view.partly_labelled_scores:
            samples.add(sorted(others if name in worst else others + given_up), [failed])
        elif name in view.header.baselines:  # With no output, the run has lost to its baseline.
            samples.given_up += len(others)
            samples.add(sorted(others), [0.0])
    return ordered


def summarise(
    samples: Samples, counts: Counts, has_repeats: bool, clusters: Mapping[Key, int] | None = None
) -> ScoreSummary:
    """Summarise one score. `clusters` gives the number of each example's cluster."""
    summary = _estimate(samples, counts, has_repeats, clusters)
    return replace(summary, labels=samples.labels, changed_by_labels=samples.changed_by_labels)


def _estimate(
    samples: Samples, counts: Counts, has_repeats: bool, clusters: Mapping[Key, int] | None
) -> ScoreSummary:
    left_out = counts.failed - samples.given_up, counts.pending, samples.unscored
    not_applicable = counts.done - samples.scored - samples.unscored
    n, is_binary = samples.size, samples.is_binary
    if not n:
        return ScoreSummary(None, None, 0, None, None, *left_out, not_applicable)
    groups = list(samples.by_example().values()) if has_repeats else []
    if is_binary and not has_repeats:
        mean, stderr = estimates.rate_and_stderr(samples.yes, n)
    else:
        mean, stderr = estimates.mean_and_stderr(
            list(map(estimates.mean_of, groups)) or samples.values
        )
    units = examples = len(groups) or n  # A unit is an example or a cluster, and independent.
    if clusters is not None:
        stderr, units = _clustered(samples.means(), clusters)
    if not is_binary:
        low, high = (None, None) if stderr is None else estimates.t_interval(mean, stderr, units)
        return ScoreSummary(mean, stderr, n, low, high, *left_out, not_applicable)
    low, high = _rate_interval(mean, stderr, n, examples, units)
    passes, always = _passes(groups), _always(groups)
    del groups
    majority = _majority(samples, max(passes), clusters) if passes and samples.can_vote else None
    figures = mean, stderr, n, low, high, *left_out, not_applicable
    return ScoreSummary(*figures, passes, always, samples.yes, majority)


def _clustered(
    values: Mapping[Key, float], clusters: Mapping[Key, int]
) -> tuple[float | None, int]:
    """Return the standard error of the examples' mean, and the number of their clusters."""
    members = defaultdict(list)
    for key, value in values.items():
        members[clusters[key]].append(value)
    return estimates.clustered_stderr(list(members.values())), len(members)


def _rate_interval(
    mean: float, stderr: float | None, n: int, examples: int, units: int
) -> tuple[float, float]:
    """Return the 95% interval of a share, from `n` results in `units` independent groups."""
    # Results within one example or cluster are correlated, so they are worth fewer than n.
    worth = mean * (1 - mean) / stderr**2 if stderr else n if 0 < mean < 1 else 0
    if 1 < units < examples:
        worth = max(worth, units) * estimates.few_clusters_factor(units)
    else:
        worth = max(worth, units) if units == examples else 1
    return estimates.wilson_interval(mean, min(worth, n))


def _majority(samples: Samples, k: int, clusters: Mapping[Key, int] | None) -> MajorityVote:
    values = samples.majorities(k)
    (mean, stderr), units = estimates.mean_and_stderr(list(values.values())), len(values)
    if clusters is not None:
        stderr, units = _clustered(values, clusters)
    low, high = _rate_interval(mean, stderr, samples.size // k, len(values), units)
    return MajorityVote(k, mean, stderr, low, high)


def _always(groups: list[list[float]]) -> float | None:
    """Return the share of examples that are right in every repeat.

    Only examples with all their repeats count, since it is easier to be always right with fewer.
    """
    most = max(map(len, groups), default=0)
    return estimates.mean_of([all(g) for g in groups if len(g) == most]) if most > 1 else None


def _passes(groups: list[list[float]]) -> dict[int, float]:
    """Return pass@k for each k that every example has enough repeats for, to avoid bias."""
    if max(map(len, groups), default=0) < 2:
        return {}
    fewest = min(map(len, groups))
    tallies = Counter((len(group), int(sum(group))) for group in groups)
    return {
        k: sum(estimates.pass_at_k(*tally, k) * n for tally, n in tallies.items()) / len(groups)
        for k in sorted({k for k in _USUAL_K if k < fewest} | {fewest})
    }
