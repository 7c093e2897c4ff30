"""`evalckpt compare`."""

import argparse

from evalckpt.analysis.comparison import compare as compare_runs
from evalckpt.analysis.run import open_run
from evalckpt.cli.command import FINE, Commands, add_command, report


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "compare", compare)
    parser.add_argument("a", help="the run to compare against")
    parser.add_argument("b", help="the newer run")
    parser.add_argument("out", nargs="?", help="also write a report to this .html file")
    parser.add_argument("--failed", type=float, metavar="SCORE", help="what failed examples score")


def compare(arguments: argparse.Namespace) -> int:
    """Test how run B differs from run A, on the examples that both have."""
    options = arguments.storage_options
    a, b = (open_run(path, storage_options=options) for path in (arguments.a, arguments.b))
    comparison = compare_runs(a, b, failed=arguments.failed)
    if arguments.out:
        comparison.export(arguments.out, storage_options=options)
    names = ("scores", "config", "only_in_a", "only_in_b", "edited", "notes")
    facts = {"a": a.path, "b": b.path} | {name: getattr(comparison, name) for name in names}
    report(arguments, facts, repr(comparison))
    return FINE
