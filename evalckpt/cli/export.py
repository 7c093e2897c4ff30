"""`evalckpt export`."""

import argparse

from evalckpt import text
from evalckpt.analysis import overview
from evalckpt.analysis.catalogue import Runs
from evalckpt.analysis.export import is_page
from evalckpt.analysis.suites import open_any
from evalckpt.cli.command import EXIT_FAILURE, EXIT_OK, Commands, add_command, print_result
from evalckpt.errors import NotARun


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "export", export)
    parser.add_argument("path", help="a run; for a report, it may be a folder of runs")
    parser.add_argument("out", help="a path or URL that ends in .jsonl, .csv, .parquet or .html")
    parser.add_argument("--columns", metavar="A,B", help="such as key,output,score,metadata")


def export(arguments: argparse.Namespace) -> int:
    """Write a run's results as a table or a report."""
    options = arguments.storage_options
    run = open_any(arguments.path, options)
    if isinstance(run, Runs):
        if not is_page(arguments.out):
            raise NotARun(f"{run._root} is a folder of runs. Name one, or see `evalckpt table`.")
        run.table().export(arguments.out, storage_options=options)
        print_result(
            arguments,
            {"path": arguments.out},
            f"Wrote {arguments.out}: {text.count(len(run), 'run')}.",
        )
        return EXIT_FAILURE if run.unreadable else EXIT_OK
    columns = [name.strip() for name in arguments.columns.split(",")] if arguments.columns else None
    run.export(arguments.out, columns=columns, storage_options=options)
    damaged = len(run.recovery.damaged)
    line = f"Wrote {arguments.out}: {overview.progress(run.counts)}."
    if damaged:
        line += f" Skipped damage in {text.count(damaged, 'place')}: see `evalckpt verify`."
    print_result(arguments, {"path": arguments.out, "counts": run.counts, "damaged": damaged}, line)
    return EXIT_FAILURE if damaged else EXIT_OK
