"""`evalckpt import`."""

import argparse

from evalckpt import text
from evalckpt.cli.command import (
    EXIT_FAILURE,
    EXIT_OK,
    Commands,
    add_command,
    name_and_value,
    print_result,
)
from evalckpt.errors import BadInput


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "import", importing)
    parser.add_argument("source", help="a log, a table, or a folder with logs in or under it")
    parser.add_argument("out", help="a new folder for the run, or for one run for each log")
    about = "a setting to store, such as model=NAME or task=NAME for a leaderboard"
    parser.add_argument(
        "--config",
        type=name_and_value,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help=about,
    )
    add = parser.add_argument_group("the fields of a table").add_argument
    add("--key", metavar="FIELD", help="names each example")
    add("--output", metavar="FIELD", help="holds the model's output")
    add("--score", nargs="+", action="extend", default=[], metavar="FIELD", help="repeatable")
    add("--error", metavar="FIELD", help="holds the error of a failed example")
    add("--repeat", metavar="FIELD", help="tells the samples of one example apart")
    add("--encoding", help="the file's text encoding, if it is not UTF-8, UTF-16 or Windows-1252")


def importing(arguments: argparse.Namespace) -> int:
    """Turn the logs of Inspect, lm-evaluation-harness or langfun, or a table, into runs.

    It needs none of those tools, and executes nothing.
    """
    from evalckpt.importers import import_results
    from evalckpt.importers.tables import Layout

    given = [getattr(arguments, name) for name in ("key", "output", "score", "error", "repeat")]
    if any(given) and not all(given[:2]):
        raise BadInput("A table needs both --key and --output.")
    layout = Layout._make([*given, arguments.encoding]) if any(given) else None
    imported = import_results(
        arguments.source, arguments.out, layout, dict(arguments.config), arguments.storage_options
    )
    lines = []
    for found in imported:
        lines.append(f"{found.run}: {text.count(found.examples, 'example')} from {found.source}")
        lines += [f"  {note}" for note in found.notes]
        lines += [
            f"  {kind}: {damage.file}, byte {damage.offset}: {damage.reason}"
            for kind, damages in [("damaged", found.damaged), ("torn", found.torn)]
            for damage in damages
        ]
    print_result(arguments, {"runs": imported}, "\n".join(lines))
    return EXIT_FAILURE if any(found.damaged for found in imported) else EXIT_OK
