"""Two runs side by side: is the difference real, and which examples make it?"""

from dataclasses import dataclass, field

from evalckpt.analysis import estimates, export
from evalckpt.analysis.overview import Overview, Shown, interval, number, progress
from evalckpt.analysis.run import Run, open_run, view_of
from evalckpt.analysis.summary import Fields, Samples, collect
from evalckpt.errors import BadInput
from evalckpt.fs import PathLike, StorageOptions
from evalckpt.records.schema import Key
from evalckpt.store.read.view import changed_scorers, settings_differences
from evalckpt.text import brief, count

_SHOWN_KEYS = 8


@dataclass(frozen=True)
class Difference(Fields):
    """One score, on the examples that have it in both runs. Repeats are averaged first."""

    n: int
    a: float | None = None
    b: float | None = None
    difference: float | None = None  # b - a
    stderr: float | None = None
    low: float | None = None  # the paired 95% interval
    high: float | None = None
    p_value: float | None = None
    test: str | None = None  # "McNemar" for yes/no scores, otherwise "paired t"
    better: list[Key] = field(default_factory=list, repr=False)  # higher in b
    worse: list[Key] = field(default_factory=list, repr=False)


def _difference(a: Samples, b: Samples, order: list[Key]) -> Difference:
    first, second = a.by_example(), b.by_example()
    keys = [key for key in order if key in first and key in second]
    if not keys:
        return Difference(0)
    before, after = ([sum(side[k]) / len(side[k]) for k in keys] for side in (first, second))
    changes = [y - x for x, y in zip(before, after, strict=True)]
    better = [key for key, change in zip(keys, changes, strict=True) if change > 0]
    worse = [key for key, change in zip(keys, changes, strict=True) if change < 0]
    mean, stderr = estimates.mean_and_stderr(changes)
    low = high = p_value = test = None
    if stderr:
        low, high = estimates.t_interval(mean, stderr, len(keys))
        p_value, test = estimates.t_test(mean / stderr, len(keys) - 1), "paired t"
    if {*before, *after} <= {0, 1} and a.is_binary and b.is_binary:
        p_value, test = estimates.mcnemar_test(len(better), len(worse)), "McNemar"
        if low is None or high is None:
            # Every pair changed alike, but a share of others might not.
            unseen = estimates.wilson_interval(0, len(keys))[1]
            low, high = mean - unseen * (1 + mean), mean + unseen * (1 - mean)
        low, high = max(low, -1.0), min(high, 1.0)
    means = [estimates.mean_and_stderr(side)[0] for side in (before, after)]
    return Difference(
        len(keys), means[0], means[1], mean, stderr, low, high, p_value, test, better, worse
    )


def _some(keys: list[Key]) -> str:
    shown = ", ".join(brief(repr(key), 30) for key in keys[:_SHOWN_KEYS])
    return shown + (", ..." if len(keys) > _SHOWN_KEYS else "")


class Comparison(Shown):
    """`scores` maps each name that both runs have to its `Difference`."""

    def __init__(self, a: Run, b: Run, failed: float | None) -> None:
        self.a, self.b = a, b
        (view_a, rows_a), (view_b, rows_b) = view_of(a), view_of(b)
        wholes_a = {head.key: view_a.whole(head) for head in rows_a}
        wholes_b = {head.key: view_b.whole(head) for head in rows_b}
        self._shared = [key for key in wholes_a if key in wholes_b]
        self.only_in_a = [key for key in wholes_a if key not in wholes_b]
        self.only_in_b = [key for key in wholes_b if key not in wholes_a]
        self.edited = [k for k in self._shared if "" != wholes_a[k] != wholes_b[k] != ""]
        self.config = settings_differences(view_a, view_b)
        first, second = collect(view_a, rows_a, failed), collect(view_b, rows_b, failed)
        self.scores = {
            name: _difference(samples, second[name], self._shared)
            for name, samples in first.items()
            if name in second
        }
        self._unmatched = sorted(first.keys() ^ second.keys())
        self._rescored = changed_scorers(view_a, view_b)

    @property
    def notes(self) -> list[str]:
        """What a reader should know before trusting the figures."""
        notes = []
        if self.only_in_a or self.only_in_b:
            notes.append(
                f"The runs cover different examples: {len(self._shared):,} are in both, "
                f"{len(self.only_in_a):,} only in a and {len(self.only_in_b):,} only in b. "
                + ("Only those in both are compared." if self._shared else "Give both one key=.")
            )
        if self.edited:
            notes.append(
                f"Under the same key, {count(len(self.edited), 'example')} had other content in "
                f"b: {_some(self.edited)}."
            )
        notes += [
            f"{name} leaves out {count(len(self._shared) - score.n, 'example')} that one of the "
            "runs has no score for (failed, pending or unscored)."
            for name, score in self.scores.items()
            if score.n < len(self._shared)
        ]
        if self._rescored:
            notes.append(f"The runs used different scorers for: {', '.join(self._rescored)}.")
        if self._unmatched:
            notes.append(f"Only one of the runs has: {', '.join(self._unmatched)}.")
        for side, run in (("a", self.a), ("b", self.b)):
            if earlier := run.earlier_outputs:
                notes.append(f"{side} has {count(earlier, 'output')} from earlier settings.")
        return notes

    def export(self, path: PathLike, *, storage_options: StorageOptions = None) -> None:
        """Write an `.html` report, with the outputs side by side."""
        from evalckpt.analysis.report import page

        if not export.is_page(path):
            raise BadInput(f"A comparison is exported as a page. End {path} with .html.")
        changes = {
            f"{name} got {way}": set(difference[way])
            for name, difference in self.scores.items()
            for way in ("better", "worse")
        }
        with export.writing(path, storage_options) as file:
            file.write(page(self._overview(), [self.a._side(), self.b._side()], changes))

    def _overview(self) -> Overview:
        table = [["score", "a", "b", "b - a", "95% interval", "p", "better", "worse", "n"]]
        notes = [f"{s}: {r.path}, {progress(r.counts)}" for s, r in (("a", self.a), ("b", self.b))]
        notes += [f"changed: {line}" for line in self.config] or ["The settings are the same."]
        for name, s in self.scores.items():
            p_value = "-" if s.p_value is None else f"{s.p_value:.2g} ({s.test})"
            figures = [number(s.a), number(s.b), number(s.difference, "+")]
            sizes = [f"{size:,}" for size in (len(s.better), len(s.worse), s.n)]
            table.append([name, *figures, interval(s.low, s.high, "+"), p_value, *sizes])
            notes += [f"{name} got {w} on: {_some(s[w])}" for w in ("better", "worse") if s[w]]
        title = f"{self.b.path} against {self.a.path}"
        return Overview(title, table if self.scores else [], notes + self.notes)


def compare(a: Run | PathLike, b: Run | PathLike, *, failed: float | None = None) -> Comparison:
    """Pair the examples of two runs by key, and test how `b` differs from `a`.

    Failed examples are left out, or score `failed`.
    """
    first, second = (run if isinstance(run, Run) else open_run(run) for run in (a, b))
    return Comparison(first, second, failed)
