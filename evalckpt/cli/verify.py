"""`evalckpt verify`."""

import argparse

from evalckpt import text
from evalckpt.cli.command import EXIT_FAILURE, EXIT_OK, Commands, add_command, print_result
from evalckpt.store.folder import LABELS, MARKER, has_marker
from evalckpt.store.read.revisions import locate
from evalckpt.store.read.run_reader import RunReader
from evalckpt.store.read.view import Damage


def add_to(commands: Commands) -> None:
    add_command(commands, "verify", verify).add_argument("path", help="a run")


def verify(arguments: argparse.Namespace) -> int:
    """Check every record and every blob in use, and list what is damaged."""
    storage, revision = locate(arguments.path, arguments.storage_options)
    recovery = RunReader(storage, revision).view().verify()
    if not has_marker(storage):
        recovery.damaged.append(Damage(MARKER, 0, "missing or garbled; a resume writes it again"))

    found = [
        [kind, damage.file, str(damage.offset), damage.reason]
        for kind, damages in [("damaged", recovery.damaged), ("torn", recovery.torn)]
        for damage in damages
    ]
    lines = [
        f"{storage.label}: {text.count(recovery.restored, 'intact output')}, "
        f"{len(recovery.damaged):,} damaged, {len(recovery.torn):,} torn"
    ]
    if found:
        lines.append(text.table([["", "file", "offset", "reason"], *found]))
    in_labels = [damage for damage in recovery.damaged if damage.file.startswith(f"{LABELS}/")]
    if len(recovery.damaged) > len(in_labels):
        lines.append("Damaged records are skipped, and a resume runs their examples again.")
    if in_labels:
        lines.append("Each label is in two files, and is lost only if it is damaged in both.")
    if recovery.torn and not recovery.damaged:
        lines.append("A torn tail is normal after a crash, or while the run is being written.")
    print_result(arguments, recovery, "\n".join(lines))
    return EXIT_FAILURE if recovery.damaged else EXIT_OK
