"""`evalckpt status`."""

import argparse
from typing import Any

from evalckpt.analysis import overview
from evalckpt.analysis.run import Run, open_run
from evalckpt.cli.command import FINE, TROUBLE, Commands, add_command, report

_STATES = {"unknown": "unknown, since its writer is on another machine or writes to a bucket"}


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "status", status)
    parser.add_argument("path", help="a run")


def facts(run: Run) -> dict[str, Any]:
    recovery = run.recovery
    return {
        "path": run.path,
        "state": run.state,
        "counts": run.counts,
        "scores": run.summary(),
        "errors": {kind: len(results) for kind, results in run.errors().items()},
        "earlier_outputs": run.earlier_outputs,
        "usage": run.usage,
        "seconds": run.seconds,
        "damaged": len(recovery.damaged),
        "torn": len(recovery.torn),
        "config": run.config,
        "custom": run.custom,
    }


def exit_status(run: Run) -> int:
    return TROUBLE if run.errors() or run.recovery.damaged else FINE


def status(arguments: argparse.Namespace) -> int:
    """Show a run's state, counts and scores."""
    run = open_run(arguments.path, storage_options=arguments.storage_options)
    known = facts(run)
    lines = overview.of_run(run)
    lines.notes.append(f"State: {_STATES.get(known['state'], known['state'])}.")
    report(arguments, known, overview.as_text(lines))
    return exit_status(run)
