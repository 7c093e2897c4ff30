"""The entry point: picks a command, and turns its errors into messages and exit statuses."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence

from evalckpt.cli import (
    compare,
    demo,
    export,
    importing,
    label,
    merge,
    prune,
    run,
    show,
    status,
    table,
    verify,
    view,
)
from evalckpt.cli.command import EXIT_FAILURE, EXIT_INTERRUPTED, EXIT_REFUSED
from evalckpt.errors import Damaged, EvalckptError, RunStopped
from evalckpt.fs import system
from evalckpt.text import ON_COMMAND_LINE, tell
from evalckpt.version import VERSION

_EXIT_PIPE_CLOSED = 141  # as if by SIGPIPE


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="evalckpt",
        description="Checkpoints for LLM evaluation runs, one example at a time.",
        epilog="Exit status: 0 fine, 1 failed examples, damage or a failed gate, "
        "2 refused, 130 interrupted.",
    )
    parser.add_argument("--version", action="version", version=f"evalckpt {VERSION}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for module in (
        demo,
        run,
        status,
        view,
        table,
        show,
        label,
        verify,
        export,
        compare,
        merge,
        prune,
        importing,
    ):
        module.add_to(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if "handler" not in arguments:
        parser.print_help(sys.stderr)
        return EXIT_REFUSED
    token = ON_COMMAND_LINE.set(True)  # Messages then name flags instead of keywords.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: tell(f"Warning: {message}")
            return int(arguments.handler(arguments))
    except EvalckptError as error:
        tell(f"evalckpt: {error}")
        return EXIT_FAILURE if isinstance(error, RunStopped | Damaged) else EXIT_REFUSED
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except SystemExit as error:
        if error.code in [128 + number for number in system.STOP_SIGNALS]:
            return EXIT_INTERRUPTED
        raise
    except OSError as error:
        if error.errno not in system.CLOSED_PIPE or error.filename:
            raise
        # The reader has closed stdout, as `| head` does. Python's last flush must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_PIPE_CLOSED
    finally:
        ON_COMMAND_LINE.reset(token)
