"""The results or the steps of many runs as one table, in which each row names its run."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from evalckpt.analysis import export, step_table, table
from evalckpt.analysis.plain import to_plain
from evalckpt.analysis.run import Run, view_of
from evalckpt.analysis.run_summary import flat, opened
from evalckpt.fs import PathLike, StorageOptions
from evalckpt.store.read.bulk import Values, Wanted

NamedRuns = Sequence[tuple[str, Run]]


def _config(run: Run) -> dict[str, Any]:
    """Return a run's config by column name."""
    return {name: to_plain(value) for name, value in flat(run.config).items() if value is not None}


def _read(runs: NamedRuns, wanted: Wanted) -> Iterator[list[Values]]:
    """Yield the rows of one run after another. Only one run is in memory at a time."""
    for name, run in runs:
        config = {column.partition(".")[2] or None: v for column, v in _config(run).items()}
        for rows in opened(run)._read(wanted):
            for row in rows:
                row.run, row.config = name, config
            yield rows


def results_frame(runs: NamedRuns, columns: Sequence[str] | None) -> Any:
    return table.to_frame(partial(_read, runs), table.Columns(columns, has_runs=True))


def steps_frame(runs: NamedRuns) -> Any:
    labels = [{"run": name, **_config(run)} for name, run in runs]
    rows = (
        label | row
        for label, (_, run) in zip(labels, runs, strict=True)
        for row in step_table.step_rows(opened(run).results())
    )
    return step_table.to_frame(rows, ["run", *(name for label in labels for name in label)])


def write_results(
    runs: NamedRuns, path: PathLike, columns: Sequence[str] | None, options: StorageOptions
) -> None:
    # An export must not write among a run's records. Opening the runs to check that is slow, so
    # it is done only if the target's folder has a name such as `log`.
    needs_check = export.is_named_like_records(path, options)
    run_folders = [view_of(opened(run)).storage for _, run in runs] if needs_check else []
    export.write_table(
        partial(_read, runs),
        export.ExportColumns(columns, {n for n, run in runs if run._stopped_early}, has_runs=True),
        export.suffix_of(path),
        partial(export.writing, path, options, *run_folders),
    )
