"""Summarising each score: its mean, its uncertainty, and the results that the mean leaves out."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from itertools import chain
from typing import Any

from evalckpt.analysis import estimates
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
class ScoreSummary(Fields):
    """The summary of one score. Each example has equal weight, whatever its repeats."""

    mean: float | None
    stderr: float | None  # clustered by example; None with fewer than two examples
    n: int  # how many results are in the mean
    low: float | None  # with `high`, the 95% confidence interval
    high: float | None
    failed: int  # failed results, except given-up ones that count as "no"
    pending: int
    unscored: int  # outputs whose scorer raised, or has not run yet
    not_applicable: int  # outputs for which the scorer gave no such score
    pass_at_k: dict[int, float] = field(default_factory=dict)
    pass_all: float | None = None  # with repeats, the share of examples that are always right
    yes: int | None = None  # for a yes/no score, how many of the `n` are "yes"


class Samples:
    """The values of one score, and the example that each belongs to."""

    def __init__(self, key_of: Callable[[int], Key]) -> None:
        self.size = 0
        self.unscored = 0
        self.scored = 0
        self.given_up = 0  # failures that count as "no"
        self._parts: list[tuple[Sequence[int], list[Any]]] = []
        self._key_of = key_of

    def add(self, rows: Sequence[int], values: list[Any]) -> None:
        """Add the values of some rows. A single value applies to all of the rows."""
        if rows:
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

    def by_example(self) -> dict[Key, list[float]]:
        grouped = defaultdict(list)
        keys = map(self._key_of, chain.from_iterable(rows for rows, _ in self._parts))
        for key, value in zip(keys, self.values, strict=True):
            grouped[key].append(value)
        return grouped

    def means(self) -> dict[Key, float]:
        return {key: estimates.mean_of(values) for key, values in self.by_example().items()}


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
        for name, values in result_table.scores(group):
            samples = found[name]
            if values[0] is not None:
                samples.add(rows, values)
        if shape.status == "failed":
            (given_up if shape.gave_up else others).extend(rows)
    yes_or_no = {name: found[name] for name in view.yes_or_no_scores} if given_up else {}
    ordered: dict[str, Samples] = {}
    for scorer in view.header.scorers:
        names = [name for name in found if name == scorer or name.startswith(f"{scorer}.")]
        for name in names or [scorer]:
            ordered[name] = found[name]
            ordered[name].unscored = done - answered[scorer]
    ordered.update(found)
    for name, samples in ordered.items():
        samples.scored = samples.size
        if name in yes_or_no:
            samples.given_up = len(given_up)
            samples.add(given_up, [False])
        if failed is not None:
            samples.add(others if name in yes_or_no else others + given_up, [failed])
    return ordered


def summarise(
    samples: Samples, counts: Counts, has_repeats: bool, clusters: Mapping[Key, int] | None = None
) -> ScoreSummary:
    """Summarise one score. `clusters` gives the number of each example's cluster."""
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
        members = defaultdict(list)
        for key, its_mean in samples.means().items():
            members[clusters[key]].append(its_mean)
        stderr, units = estimates.clustered_stderr(list(members.values())), len(members)
    if not is_binary:
        low, high = (None, None) if stderr is None else estimates.t_interval(mean, stderr, units)
        return ScoreSummary(mean, stderr, n, low, high, *left_out, not_applicable)
    # Results within one example or cluster are correlated, so they are worth fewer than n.
    worth = mean * (1 - mean) / stderr**2 if stderr else n if 0 < mean < 1 else 0
    if 1 < units < examples:
        worth = max(worth, units) * estimates.few_clusters_factor(units)
    else:
        worth = max(worth, units) if units == examples else 1
    low, high = estimates.wilson_interval(mean, min(worth, n))
    rates = _passes(groups), _always(groups), samples.yes
    return ScoreSummary(mean, stderr, n, low, high, *left_out, not_applicable, *rates)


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
