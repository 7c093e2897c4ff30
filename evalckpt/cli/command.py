"""What every subcommand shares: exit statuses, common options and printing the result."""

import argparse
import json
from collections.abc import Callable
from typing import Any

from evalckpt.analysis.plain import to_plain
from evalckpt.text import print_out

EXIT_OK, EXIT_FAILURE, EXIT_REFUSED, EXIT_INTERRUPTED = 0, 1, 2, 130

Commands = Any  # what `add_subparsers` returns
Handler = Callable[[argparse.Namespace], int]


def _json_object(text: str) -> Any:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("""expected a JSON object, such as '{"anon": true}'""")
    return value


def name_and_value(text: str) -> tuple[str, Any]:
    """Parse `NAME=VALUE`. The value is read as JSON if it can be, and otherwise as a string."""
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise argparse.ArgumentTypeError("expected NAME=VALUE")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def amount(text: str) -> float:
    """Parse a number or a percentage, or raise `ValueError`."""
    return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)


def name_and_amount(text: str) -> tuple[str, float]:
    """Parse `[NAME=]AMOUNT`, or raise `ValueError`."""
    name, _, number = text.rpartition("=")
    return name, amount(number)


def add_command(commands: Commands, name: str, handler: Handler) -> argparse.ArgumentParser:
    """Register a subcommand with the common options. The handler's docstring is its help."""
    about = handler.__doc__ or name
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=about.partition("\n")[0], description=about, allow_abbrev=False
    )
    parser.set_defaults(handler=handler)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    if name != "demo":
        parser.add_argument(
            "--storage-options", type=_json_object, metavar="JSON", help="fsspec options for a URL"
        )
    return parser


def print_result(arguments: argparse.Namespace, data: Any, text: str) -> None:
    """Print `data` as JSON under `--json`, and `text` otherwise."""
    print_out(json.dumps(to_plain(data)) if arguments.json else text)
