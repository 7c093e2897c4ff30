"""Many runs in one table."""

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any

from evalckpt import text
from evalckpt.analysis.overview import Overview, Shown, number
from evalckpt.analysis.plain import members, to_text
from evalckpt.analysis.run import Run
from evalckpt.errors import EvalckptError
from evalckpt.extras import require
from evalckpt.fs import PathLike, Storage, StorageOptions, open_storage
from evalckpt.store.read.discovery import MARKERS, candidates
from evalckpt.store.read.view import RunReader

if TYPE_CHECKING:
    import pandas

_MOST_SETTINGS = 4


def _flat(value: Any, name: str = "config") -> dict[str, Any]:
    fields = members(value)
    if fields is None:
        return {} if isinstance(value, dict) and not value else {name: value}
    return {k: v for n, member in fields.items() for k, v in _flat(member, f"{name}.{n}").items()}


class Runs(Shown, list[Run]):
    """A list of runs. `unreadable` maps each folder that did not open to the reason."""

    def __init__(self, root: str, runs: Iterable[Run], unreadable: dict[str, str]) -> None:
        super().__init__(runs)
        self._root = root
        self.unreadable = unreadable

    def _name(self, path: str) -> str:
        return path.removeprefix(self._root.removeprefix("./").rstrip("/") + "/")

    def to_pandas(self) -> "pandas.DataFrame":
        """One row for each run: its config, counts, and each score with its standard error."""
        rows = []
        for run in self:
            row = {"run": self._name(run.path), **_flat(run.config), "state": run.state}
            row |= vars(run.counts)
            for name, score in run.summary().items():
                row |= {f"score.{name}": score.mean, f"stderr.{name}": score.stderr}
            rows.append(row)
        frame: pandas.DataFrame = require("pandas", "to_pandas()").DataFrame(rows)
        return frame

    def _overview(self) -> Overview:
        configs = [{n: to_text(v) for n, v in _flat(run.config).items()} for run in self]
        names = dict.fromkeys(name for config in configs for name in config)
        varied = [n for n in names if len({c.get(n) for c in configs}) > 1][:_MOST_SETTINGS]
        summaries = [run.summary() for run in self]
        scores = list(dict.fromkeys(name for summary in summaries for name in summary))
        settings = [name.removeprefix("config.") for name in varied]
        table = [["run", *settings, "state", "done", "failed", "pending", *scores]]
        notes = []
        for run, config, summary in zip(self, configs, summaries, strict=True):
            name, counts = self._name(run.path), run.counts
            pending = "?" if counts.total is None else f"{counts.pending:,}"
            row = [name, *(text.brief(config.get(n, "-"), 24) for n in varied), run.state]
            row += [f"{counts.done:,}", f"{counts.failed:,}", pending]
            for score in map(summary.get, scores):
                figures = [score.mean, score.stderr] if score else []
                row.append(" ± ".join(number(f) for f in figures if f is not None) or "-")
            table.append(row)
            doubts = {
                "unscored": max((score.unscored for score in summary.values()), default=0),
                "from earlier settings": run.earlier_outputs,
                "damaged": len(run.recovery.damaged),
            }
            notes += [f"{name}: {n:,} {doubt}" for doubt, n in doubts.items() if n]
        notes += [f"{self._name(p)} does not open: {why}" for p, why in self.unreadable.items()]
        return Overview(
            f"{self._root}: {text.count(len(self), 'run')}", table if self else [], notes
        )


def scan(root: Storage, markers: Collection[str], readers: dict[str, RunReader]) -> Runs:
    """`readers` keeps what has been read, so that the next scan reads only what is new."""
    runs, unreadable = [], {}
    for folder in candidates(root, markers):
        try:
            if folder.address not in readers:
                readers[folder.address] = RunReader(folder)
            runs.append(Run(readers[folder.address].view()))
        except EvalckptError as error:
            readers.pop(folder.address, None)
            unreadable[folder.label] = str(error)
    return Runs(root.label, runs, unreadable)


def find_runs(
    root: PathLike,
    markers: str | Collection[str] = MARKERS,
    *,
    storage_options: StorageOptions = None,
) -> Runs:
    """Every run under a folder. A folder counts if it holds any one of the `markers`."""
    names = [markers] if isinstance(markers, str) else list(markers)
    return scan(open_storage(root, storage_options), names, {})
