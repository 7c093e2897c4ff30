"""`evalckpt verify`."""

import argparse

from evalckpt import text
from evalckpt.analysis.run import index_of, run_of, view_of
from evalckpt.cli.command import FINE, TROUBLE, Commands, add_command, report
from evalckpt.fs import open_storage
from evalckpt.log.reader import Damage
from evalckpt.records.schema import OutputHead
from evalckpt.store.folder import MARKER, has_marker


def add_to(commands: Commands) -> None:
    add_command(commands, "verify", verify).add_argument("path", help="a run")


def verify(arguments: argparse.Namespace) -> int:
    """Check every record and every blob in use, and list what is damaged."""
    index = index_of(open_storage(arguments.path, arguments.storage_options))
    run = run_of(index)
    view, rows = view_of(run)
    index.blobs.check(name for head in rows for name in view.rules.blobs(head, view.whole(head)))
    outputs = [head for head in rows if type(head) is OutputHead]
    sound = sum(index.blobs.are_sound(head.blobs) for head in outputs)
    recovery = index.recovery(sound)
    if not has_marker(index.storage):
        recovery.damaged.append(Damage(MARKER, 0, "missing or garbled; a resume writes it again"))

    found = [
        [kind, damage.file, str(damage.offset), damage.reason]
        for kind, damages in [("damaged", recovery.damaged), ("torn", recovery.torn)]
        for damage in damages
    ]
    lines = [
        f"{run.path}: {text.count(sound, 'sound output')}, {len(recovery.damaged):,} damaged, "
        f"{len(recovery.torn):,} torn"
    ]
    if found:
        lines.append(text.table([["", "file", "offset", "reason"], *found]))
    if recovery.damaged:
        lines.append("Damaged records are skipped, and a resume runs their examples again.")
    elif recovery.torn:
        lines.append("A torn tail is normal after a crash, or while a writer is at work.")
    report(arguments, recovery, "\n".join(lines))
    return TROUBLE if recovery.damaged else FINE
