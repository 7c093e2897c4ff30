"""`evalckpt import`."""

import argparse

from evalckpt import text
from evalckpt.cli.command import FINE, TROUBLE, Commands, add_command, report
from evalckpt.integrations.langfun.importer import import_checkpoints


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "import", importing)
    parser.add_argument("source", help="a folder with langfun checkpoints in or under it")
    parser.add_argument("out", help="a new folder for the run, or for one run for each evaluation")


def importing(arguments: argparse.Namespace) -> int:
    """Turn langfun's checkpoints into runs. Needs no langfun, and executes nothing."""
    imported = import_checkpoints(arguments.source, arguments.out, arguments.storage_options)
    lines = []
    for found in imported:
        lines.append(f"{found.run}: {text.count(found.examples, 'example')} from {found.source}")
        lines += [
            f"  {kind}: {damage.file}, byte {damage.offset}: {damage.reason}"
            for kind, damages in [("damaged", found.damaged), ("torn", found.torn)]
            for damage in damages
        ]
    report(arguments, {"runs": imported}, "\n".join(lines))
    return TROUBLE if any(found.damaged for found in imported) else FINE
