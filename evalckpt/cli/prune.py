"""`evalckpt prune`."""

import argparse

from evalckpt.cli.command import EXIT_FAILURE, EXIT_OK, Commands, add_command, print_result
from evalckpt.errors import BadInput
from evalckpt.fs import open_storage
from evalckpt.store.merge import pruning
from evalckpt.store.read.revisions import locate
from evalckpt.text import count, tell


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "prune", prune)
    parser.add_argument("path", help="a run, or a folder of runs")
    parser.add_argument("out", help="a new folder or URL")
    parser.add_argument("--keep", type=int, metavar="N", help="keep only the last N revisions")
    parser.add_argument(
        "--forget", nargs="+", action="extend", metavar="KEY", help="leave these examples out"
    )


def _size(size: float) -> str:
    for unit in ("kB", "MB", "GB"):
        size /= 1000
        if size < 1000 or unit == "GB":
            break
    return f"{size:,.1f} {unit}"


def _size_comparison(before: int, after: int) -> str:
    if after >= before:
        return f"The copy is no smaller: {_size(after)}, against {_size(before)}."
    share = 100 * (before - after) // before
    return f"The copy is {share}% smaller: {_size(after)} instead of {_size(before)}."


def prune(arguments: argparse.Namespace) -> int:
    """Copy a run without its older revisions, or without some examples. Nothing is deleted."""
    keep, forget = arguments.keep, list(dict.fromkeys(arguments.forget or ()))
    if keep is not None and keep < 1:
        raise BadInput(f"--keep must be at least 1, not {keep}.")
    source, revision = locate(arguments.path, arguments.storage_options)
    if revision is not None:
        raise BadInput(f"Only a whole run can be pruned. Leave out @{revision}, and use --keep.")
    out = open_storage(arguments.out, arguments.storage_options)
    runs, lines, before, after, status = [], [], 0, 0, EXIT_OK
    is_only_changed = False
    for pruned in pruning.prune(source, out, keep, forget):
        view, copy = pruned.original, pruned.copy.storage
        is_only_changed |= pruned.is_only_changed
        for warning in pruned.warnings:
            tell(warning)
        if damaged := view.damage()[0]:
            tell(f"{view.label}: skipped damage in {count(len(damaged), 'place')}.")
            status = EXIT_FAILURE
        if view.state() == "running":
            tell(f"{view.label} is still being written, and its later results are not copied.")
        numbers = [one.number for one in pruned.copy.revisions()]
        runs.append({"path": copy.label, "revisions": numbers})
        kept = f"{len(numbers)} of {count(len(view.revisions()), 'revision')}"
        lines.append(f"{copy.label}: {kept} ({', '.join(f'@{number}' for number in numbers)})")
        before += pruning.size_of(view.storage)
        after += pruning.size_of(copy)
    lines += [f"{_size_comparison(before, after)} {source.label} is unchanged."]
    if forget:
        later = (
            "The recorded --only no longer lists them. A resume with --all runs"
            if is_only_changed
            else "A resume of all examples runs"
        )
        lines.append(
            f"Left out {count(len(forget), 'example')}. {later} any of them that your dataset "
            "still has."
        )
    data = {"runs": runs, "forgotten": len(forget), "bytes_before": before, "bytes_after": after}
    print_result(arguments, data, "\n".join(lines))
    return status
