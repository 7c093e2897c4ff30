"""`evalckpt export`."""

import argparse

from evalckpt import text
from evalckpt.analysis import overview
from evalckpt.analysis.catalogue import Runs
from evalckpt.analysis.run_summary import summary_of
from evalckpt.analysis.suites import open_any
from evalckpt.cli.command import EXIT_FAILURE, EXIT_OK, Commands, add_command, print_result
from evalckpt.errors import BadInput


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "export", export)
    parser.add_argument("path", help="a run, or a folder of runs")
    parser.add_argument("out", help="a path or URL that ends in .jsonl, .csv, .parquet or .html")
    parser.add_argument("--columns", metavar="A,B", help="such as key,output,score,steps")
    parser.add_argument("--sample", type=int, metavar="N", help="only N random examples, to label")


def export(arguments: argparse.Namespace) -> int:
    """Write the results of a run, or of a folder of runs, as one table or a report."""
    run = open_any(arguments.path, arguments.storage_options)
    if arguments.sample is not None:
        if isinstance(run, Runs):
            raise BadInput(f"--sample needs one run, but {arguments.path} is a folder of runs.")
        run = run.sample(arguments.sample)
    columns = [name.strip() for name in arguments.columns.split(",")] if arguments.columns else None
    run.export(arguments.out, columns=columns, storage_options=arguments.storage_options)
    if isinstance(run, Runs):
        return _report_on_folder(arguments, run)
    damaged = len(run.recovery.damaged)
    line = f"Wrote {arguments.out}: {overview.progress(run.counts)}."
    if run._stopped_early and arguments.sample is None:
        line += " `until` stopped this run. For a baseline, finish it first with --no-until."
    if damaged:
        line += f" Skipped damage in {text.count(damaged, 'place')}: see `evalckpt verify`."
    print_result(arguments, {"path": arguments.out, "counts": run.counts, "damaged": damaged}, line)
    return EXIT_FAILURE if damaged else EXIT_OK


def _report_on_folder(arguments: argparse.Namespace, runs: Runs) -> int:
    damaged = sum(summary_of(run).damaged for run in runs)
    lines = [f"Wrote {arguments.out}: {runs._size()}.", *runs._problems()]
    if damaged:
        lines[0] += f" Skipped damage in {text.count(damaged, 'place')}: see `evalckpt status`."
    data = {"path": arguments.out, "runs": len(runs), "damaged": damaged}
    data |= {"unreadable": list(runs.unreadable), "not_begun": runs.not_begun}
    print_result(arguments, data, "\n".join(lines))
    return EXIT_FAILURE if damaged or runs.unreadable else EXIT_OK
