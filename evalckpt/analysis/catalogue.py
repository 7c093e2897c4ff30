"""Finding the runs under a folder, and showing them in one table."""

from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from evalckpt import text
from evalckpt.analysis import folder_tables
from evalckpt.analysis.export import is_page
from evalckpt.analysis.leaderboard import Leaderboard
from evalckpt.analysis.overview import Overview, Shown, number, unsure_readings
from evalckpt.analysis.plain import to_text
from evalckpt.analysis.ranking import Ranking
from evalckpt.analysis.run import Run
from evalckpt.analysis.run_summary import UnloadedRun, flat, summary_of
from evalckpt.analysis.unfinished import marked, partial_notes, withdrawn_notes
from evalckpt.errors import EvalckptError
from evalckpt.extras import require
from evalckpt.fs import PathLike, Storage, StorageOptions, open_storage
from evalckpt.store.folder import MARKER, MARKERS, candidates
from evalckpt.store.planned import planned_runs
from evalckpt.store.read.run_reader import RunReader
from evalckpt.store.read.view import Counts

if TYPE_CHECKING:
    import pandas

_MOST_SETTINGS = 4


def _with_error(figures: Any) -> str:
    return " ± ".join(number(one) for one in figures or () if one is not None) or "-"


def relative_name(root: str, path: str) -> str:
    """The name of a run in the tables and links of the folder `root`."""
    return path.removeprefix("./").removeprefix(root.removeprefix("./").rstrip("/") + "/")


class Runs(Shown, list[Run]):
    """A list of runs. `unreadable` maps each folder that could not be opened to the reason.

    `not_begun` has the paths of the runs that a suite has planned, and that do not exist yet.
    """

    def __init__(
        self,
        root: str,
        runs: Iterable[Run],
        unreadable: dict[str, str],
        not_begun: Iterable[str] = (),
    ) -> None:
        super().__init__(runs)
        self._root = root
        self.unreadable = unreadable
        self.not_begun = list(not_begun)

    def _name(self, path: str) -> str:
        return relative_name(self._root, path)

    def _named(self) -> list[tuple[str, Run]]:
        return [(self._name(run.path), run) for run in self]

    def _size(self) -> str:
        if not (left := len(self.not_begun)):
            return text.count(len(self), "run")
        total = text.count(len(self) + len(self.unreadable) + left, "run")
        return f"{total}, of which {left:,} {'has' if left == 1 else 'have'} not begun"

    def _problems(self) -> list[str]:
        return [f"{self._name(path)} does not open: {why}" for path, why in self.unreadable.items()]

    def table(
        self,
        rows: str = "model",
        columns: str = "task",
        score: str | None = None,
        *,
        measure: str = "mean",
    ) -> Leaderboard:
        """Return a leaderboard whose rows and columns are two fields of the runs' configs.

        `score` names the score or the metric to show. For runs with repeats, `measure` may be
        `"pass@k"` or the majority vote `"maj@k"`, where k is a number. A literal `k` stands for the
        most repeats that a column's runs share.
        """
        ranking = Ranking(self._named(), rows, columns, score, measure)
        absent = [f"There are {self._size()}."] if self and self.not_begun else []
        return Leaderboard(self._root, (rows, columns), ranking, absent + self._problems())

    def _front_html(self, empty_message: str) -> str:
        """The viewer's front page. `empty_message` is for a folder with no planned runs either."""
        from evalckpt.analysis.report.elements import front_html

        if self:
            return self.table()._front_html()
        notes = [f"There are {self._size()}." if self.not_begun else empty_message]
        return front_html(Overview(self._root, [], notes + self._problems()), "", {})

    def to_pandas(self) -> "pandas.DataFrame":
        """Return a DataFrame with each run's config, counts, scores and standard errors."""
        rows = []
        for run in self:
            row = {"run": self._name(run.path), **flat(run.config), "state": run.state}
            row |= vars(run.counts) | ({"decision": run.decision.outcome} if run.decision else {})
            for name, score in run.summary().items():
                row |= {f"score.{name}": score.mean, f"stderr.{name}": score.stderr}
            row |= {f"metric.{name}": metric.value for name, metric in run.metrics.items()}
            rows.append(row)
        frame: pandas.DataFrame = require("pandas", "to_pandas()").DataFrame(rows)
        return frame

    def results_to_pandas(self, columns: Sequence[str] | None = None) -> "pandas.DataFrame":
        """Return every run's `to_pandas()` as one DataFrame, with each row's `run` and config."""
        frame: pandas.DataFrame = folder_tables.results_frame(self._named(), columns)
        return frame

    def steps_to_pandas(self) -> "pandas.DataFrame":
        """Return every run's `steps_to_pandas()` as one DataFrame, with the `run` and config."""
        frame: pandas.DataFrame = folder_tables.steps_frame(self._named())
        return frame

    def export(
        self,
        path: PathLike,
        *,
        columns: Sequence[str] | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        """Write all results as one `.jsonl`, `.csv` or `.parquet` table, or an `.html` report."""
        if is_page(path):
            self.table().export(path, storage_options=storage_options)
        else:
            folder_tables.write_results(self._named(), path, columns, storage_options)

    def _overview(self) -> Overview:
        configs = [{n: to_text(v) for n, v in flat(run.config).items()} for run in self]
        names = dict.fromkeys(name for config in configs for name in config)
        varied = [n for n in names if len({c.get(n) for c in configs}) > 1][:_MOST_SETTINGS]
        summaries = [run.summary() for run in self]
        metrics = list(dict.fromkeys(name for run in self for name in run.metrics))
        scores = list(dict.fromkeys(name for summary in summaries for name in summary))
        settings = [name.removeprefix("config.") for name in varied]
        table = [["run", *settings, "state", "done", "failed", "pending", *scores, *metrics]]
        notes, withdrawn, parts = list[str](), list[str](), list[tuple[str, Counts, bool]]()
        values = [text.briefs([config.get(n, "-") for config in configs], 24) for n in varied]
        for run, summary, *own_values in zip(self, summaries, *values, strict=True):
            name, counts = self._name(run.path), run.counts
            pending = "?" if counts.total is None else f"{counts.pending:,}"
            row = [name, *own_values, run.state]
            row += [f"{counts.done:,}", f"{counts.failed:,}", pending]
            means = [_with_error(s and (s.mean, s.stderr)) for s in map(summary.get, scores)]
            means += [_with_error(m and (m.value, m.stderr)) for m in map(run.metrics.get, metrics)]
            table.append(row + [marked(mean, run._is_partial) for mean in means])
            facts = summary_of(run)
            parts += [(name, counts, facts.stopped_early)] if scores or metrics else []
            notes += [f"{name}: {facts.decision}"] if facts.decision else []
            withdrawn += [name] if facts.is_withdrawn else []
            staleness_notes = {
                "unscored": max((score.unscored for score in summary.values()), default=0),
                "from earlier settings": run.earlier_outputs,
                "damaged": facts.damaged,
            }
            notes += [f"{name}: {n:,} {doubt}" for doubt, n in staleness_notes.items() if n]
            for score in facts.fallbacks | facts.conflicts:
                unsure = facts.fallbacks.get(score, 0), facts.conflicts.get(score, 0)
                notes.append(f"{name}, {text.brief(score)}: {unsure_readings(*unsure)}")
        notes += partial_notes(parts) + withdrawn_notes(withdrawn) + self._problems()
        for path in self.not_begun:
            row = [self._name(path), *["-"] * len(varied), "not begun"]
            table.append(row + ["-"] * (len(table[0]) - len(row)))
        return Overview(f"{self._root}: {self._size()}", table if table[1:] else [], notes)


def find_folders(root: Storage, markers: Collection[str]) -> tuple[list[Storage], list[str]]:
    """Return the runs' folders under `root`, and the paths of planned runs that have not begun."""
    suites = list[Storage]()
    folders = list(candidates(root, markers, suites.append))
    begun = {folder.address for folder in folders}
    planned = [run for suite in suites if MARKER in markers for run in planned_runs(suite)]
    return folders, [run.label for run in planned if run.address not in begun]


def scan(
    root: Storage, markers: Collection[str], readers: dict[str, RunReader] | None = None
) -> Runs:
    """Open the runs under a folder. `readers` keeps live runs' readers for a quicker next scan."""
    runs, unreadable = [], {}
    folders, not_begun = find_folders(root, markers)
    for folder in folders:
        try:
            reader = (readers or {}).pop(folder.address, None) or RunReader(folder)
            run = Run(reader.view())
            if readers is not None and run.state in ("running", "unknown"):
                readers[folder.address] = reader
            else:
                run = UnloadedRun(run)
            runs.append(run)
        except EvalckptError as error:
            unreadable[folder.label] = str(error)
    return Runs(root.label, runs, unreadable, not_begun)


def find_runs(
    root: PathLike,
    markers: str | Collection[str] = MARKERS,
    *,
    storage_options: StorageOptions = None,
) -> Runs:
    """Return every run under a folder. A folder is a run if it holds any of the `markers`."""
    names = [markers] if isinstance(markers, str) else list(markers)
    return scan(open_storage(root, storage_options), names)
