"""`evalckpt merge`."""

import argparse

from evalckpt.analysis.run import Run, open_run
from evalckpt.cli.command import EXIT_FAILURE, EXIT_OK, Commands, add_command, print_result
from evalckpt.cli.status import run_as_json
from evalckpt.fs import open_storage
from evalckpt.store.merge import merging
from evalckpt.store.read.revisions import locate
from evalckpt.store.read.run_reader import RunReader
from evalckpt.text import count, tell


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "merge", merge)
    parser.add_argument("out", help="a new folder or URL")
    parser.add_argument("runs", nargs="+", metavar="run", help="runs with the same settings")


def merge(arguments: argparse.Namespace) -> int:
    """Join runs, or compact one, into a new run. The originals are not changed."""
    options = arguments.storage_options
    places = (locate(path, options) for path in arguments.runs)
    readers = {(storage.address, n): RunReader(storage, n) for storage, n in places}
    views = [reader.view() for reader in readers.values()]
    merging.merge(open_storage(arguments.out, options), views)
    runs = list(map(Run, views))
    for run in runs:
        if damaged := run.recovery.damaged:
            tell(f"{run.path}: skipped damage in {count(len(damaged), 'place')}.")
        if run.state == "running":
            tell(f"{run.path} is still being written, and its later results are not merged.")
    merged = open_run(arguments.out, storage_options=options)
    print_result(arguments, run_as_json(merged), repr(merged))
    return EXIT_FAILURE if any(run.recovery.damaged for run in runs) else EXIT_OK
