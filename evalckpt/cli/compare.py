"""`evalckpt compare`."""

import argparse
import io
import os
import sys
from typing import Any

from evalckpt.analysis import overview
from evalckpt.analysis.comparison import CompareOptions, Comparison, with_leading_notes, write
from evalckpt.analysis.suites import SuiteComparison, compare_any, open_side
from evalckpt.cli.command import (
    EXIT_FAILURE,
    EXIT_OK,
    Commands,
    add_command,
    name_and_amount,
    print_result,
)
from evalckpt.errors import BadInput


def _tolerance(text: str) -> tuple[str, float]:
    try:
        return name_and_amount(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            "expected a loss such as 0.02, 2% or correct=0.02"
        ) from None


def add_to(commands: Commands) -> None:
    add = add_command(commands, "compare", compare).add_argument
    add("a", help="the run to compare against, a folder of runs, or an exported table")
    add("b", help="the newer run, folder or table")
    add("out", nargs="?", help="also write a report to this .html or .md file")
    add("--failed", type=float, metavar="SCORE", help="the score of a failed example")
    gate = (
        "exit with 1 if a score is worse beyond chance, or if B has failed or lacks what A finished"
    )
    add("--fail-if-worse", action="store_true", help=gate)
    add(
        "--strict",
        action="store_true",
        help="exit with 1 unless B is shown to be no worse than the tolerance",
    )
    repeatable: dict[str, Any] = {"action": "append", "default": []}
    add(
        "--tolerance", type=_tolerance, metavar="[NAME=]LOSS", **repeatable, help="a loss to accept"
    )
    add(
        "--score",
        metavar="NAME",
        **repeatable,
        help="compare only this score or metric; repeatable",
    )
    add(
        "--lower-is-better",
        metavar="NAME",
        **repeatable,
        help="of a score, if the runs do not say so",
    )
    add("--metric", metavar="MODULE:FUNCTION", **repeatable, help="a function of a list of results")
    add("--markdown", action="store_true", help="print Markdown, as for a pull request")


def _as_json(compared: Comparison | SuiteComparison) -> dict[str, Any]:
    facts = {
        name: getattr(compared, name) for name in ("verdict", "only_in_a", "only_in_b", "notes")
    }
    if isinstance(compared, SuiteComparison):
        runs = {name: _as_json(one) for name, one in compared.runs.items()}
        return {"a": compared.a._root, "b": compared.b._root, "runs": runs} | facts
    names = ("scores", "metrics", "config", "requests", "edited")
    facts |= {name: getattr(compared, name) for name in names}
    facts["paid"] = compared.paid
    return {"a": compared.a.path, "b": compared.b.path} | facts


def compare(arguments: argparse.Namespace) -> int:
    """Test how run B differs from run A, on the examples that both have.

    A and B may also be two folders of runs.
    """
    is_gate = arguments.fail_if_worse or arguments.strict
    if arguments.tolerance and not is_gate:
        raise BadInput("--tolerance has no effect alone. Add --fail-if-worse or --strict.")
    options, metrics = arguments.storage_options, None
    if arguments.metric:
        from evalckpt.cli.launch import metrics_named

        sys.path.insert(0, os.getcwd())
        metrics = metrics_named(arguments.metric)
    a, b = (open_side(path, options) for path in (arguments.a, arguments.b))
    compare_options = CompareOptions(
        arguments.failed, metrics or {}, arguments.lower_is_better, arguments.score
    )
    compared = compare_any(a, b, compare_options)
    facts, lines, reasons = _as_json(compared), [], []
    if is_gate:
        result = compared._gate(dict(arguments.tolerance), arguments.strict)
        lines, reasons = result.lines(), result.failures
        facts |= {"regressions": reasons, "gate": lines}
    if arguments.out:
        write(compared, arguments.out, options, lines)
    if arguments.markdown and isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        # Piped Markdown is meant for a web page, so the console's encoding does not apply.
        sys.stdout.reconfigure(encoding="utf-8")
    render = overview.as_markdown if arguments.markdown else overview.as_text
    print_result(arguments, facts, render(with_leading_notes(lines, compared._overview())))
    return EXIT_FAILURE if reasons else EXIT_OK
