"""`evalckpt table`."""

import argparse

from evalckpt.analysis.catalogue import find_runs
from evalckpt.cli.command import EXIT_FAILURE, EXIT_OK, Commands, add_command, print_result
from evalckpt.errors import NotARun


def add_to(commands: Commands) -> None:
    add = add_command(commands, "table", table).add_argument
    add("root", help="a folder with runs under it")
    add("out", nargs="?", help="also write it to this .md, .tex, .csv or .html file")
    add("--rows", default="model", metavar="FIELD", help="a field of the runs' configs (model)")
    add("--columns", default="task", metavar="FIELD", help="another such field (task)")
    add("--score", metavar="NAME", help="a score or metric; by default each task's first")
    measure = "mean, or with repeats pass@k or the majority vote maj@k; k may be a number"
    add("--measure", default="mean", metavar="NAME", help=measure)


def table(arguments: argparse.Namespace) -> int:
    """Print a leaderboard of the runs under a folder: models by tasks, with the mean."""
    runs = find_runs(arguments.root, storage_options=arguments.storage_options)
    if not runs:
        why = "".join(f" {problem}" for problem in runs._problems()) or " Check the path."
        raise NotARun(f"There is no run to read under {runs._root}.{why}")
    board = runs.table(
        arguments.rows, arguments.columns, arguments.score, measure=arguments.measure
    )
    if arguments.out:
        board.export(arguments.out, storage_options=arguments.storage_options)
    print_result(arguments, {"rows": board._as_json(), "unreadable": runs.unreadable}, repr(board))
    return EXIT_FAILURE if runs.unreadable else EXIT_OK
