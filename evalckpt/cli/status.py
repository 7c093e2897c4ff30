"""`evalckpt status`."""

import argparse
import math
import time
from collections import deque
from contextlib import suppress
from functools import partial
from typing import Any

from evalckpt import text
from evalckpt.analysis import agreement, overview
from evalckpt.analysis.catalogue import Runs, scan
from evalckpt.analysis.gate import GateResult
from evalckpt.analysis.run import Run, view_of
from evalckpt.analysis.run_notes import batch_state
from evalckpt.analysis.run_summary import UnloadedRun, has_errors, opened
from evalckpt.analysis.thresholds import Threshold, check_thresholds
from evalckpt.analysis.unfinished import marked
from evalckpt.cli.command import (
    EXIT_FAILURE,
    EXIT_OK,
    Commands,
    add_command,
    name_and_amount,
    print_result,
)
from evalckpt.errors import BadInput, NotARun
from evalckpt.records.schema import MONEY
from evalckpt.store.folder import MARKERS, is_run
from evalckpt.store.read.revisions import locate
from evalckpt.store.read.run_reader import RunReader

_RATE_SAMPLES = 30


def _threshold(is_upper: bool, given: str) -> Threshold:
    with suppress(ValueError):
        name, bound = name_and_amount(given)
        if name and math.isfinite(bound):
            return Threshold(name, bound, is_upper)
    raise argparse.ArgumentTypeError("expected a name and a value, such as correct=0.8")


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "status", status)
    parser.add_argument("path", help="a run, or a folder with runs under it")
    parser.add_argument("--by", metavar="FIELD", help="break the scores down by a field")
    parser.add_argument("--watch", action="store_true", help="follow until nothing is running")
    parser.add_argument("--interval", type=float, default=2, metavar="S", help="between updates")
    parser.add_argument(
        "--marker", action="append", metavar="NAME", help="another file name that marks a run"
    )
    for end, side in (("least", "below"), ("most", "above")):
        parser.add_argument(
            f"--at-{end}",
            dest="thresholds",
            type=partial(_threshold, end == "most"),
            action="append",
            metavar="NAME=VALUE",
            help=f"exit with 1 if a score or a metric is {side} this; repeatable",
        )
    parser.add_argument(
        "--strict", action="store_true", help="the whole 95%% interval must clear those values"
    )


def run_as_json(run: Run) -> dict[str, Any]:
    """What `--json` prints for a run."""
    run = opened(run)
    recovery, view = run.recovery, view_of(run)
    return {
        "path": run.path,
        "state": run.state,
        "counts": run.counts,
        "scores": run.summary(),
        "metrics": run.metrics,
        "decision": run.decision,
        "agreement": {name: agreement.as_json(one) for name, one in run._agreements.items()},
        "errors": {kind: len(results) for kind, results in run.errors().items()},
        "earlier_outputs": run.earlier_outputs,
        "retried_outputs": run.retried_outputs,
        "outages": run.outages,
        "cut_off": run.cut_off,
        "no_answers": run.no_answers,
        "fallbacks": run.fallbacks,
        "conflicts": run.conflicts,
        "bad_targets": run.bad_targets,
        "wins": run.wins,
        "usage": run.usage,
        "usage_by": run.usage_by,
        "unpriced": view.spending.unpriced_models(),
        "batches": [
            {"id": b.id or None, "state": b.state, "requests": b.size, "age": time.time() - b.time}
            for b in view.open_batches()
        ],
        "seconds": run.seconds,
        "damaged": len(recovery.damaged),
        "torn": len(recovery.torn),
        "config": run.config,
        "custom": run.custom,
    }


def exit_status(*runs: Run) -> int:
    """Fail if any run has errors or damage. An example that the task gave up on is no error."""
    for run in runs:
        if isinstance(run, UnloadedRun):
            if run.run_summary.has_errors or run.run_summary.damaged:
                return EXIT_FAILURE
        elif has_errors(run) or run.recovery.damaged:
            return EXIT_FAILURE
    return EXIT_OK


def _print(
    arguments: argparse.Namespace,
    data: dict[str, Any],
    shown: overview.Overview,
    gate: GateResult | None,
) -> None:
    if gate:
        data |= {"regressions": gate.failures, "gate": gate.lines()}
        shown.notes.extend(["", *gate.lines()])
    print_result(arguments, data, overview.as_text(shown))


def show_runs(arguments: argparse.Namespace, runs: Runs, gate: GateResult | None = None) -> int:
    unreadable = [{"path": path, "reason": why} for path, why in runs.unreadable.items()]
    data = list(map(run_as_json, runs)) if arguments.json else [{} for _ in runs]
    lines, refusals = runs._overview(), []
    for run, run_data in zip(runs, data, strict=True) if arguments.by else ():
        try:
            run_data["by"], shown = _by_field(opened(run), arguments.by)
        except BadInput as error:  # The tasks of a suite have different fields.
            run_data["by"], shown = None, [str(error)]
            refusals.append(error)
        lines.notes.extend(["", run.path, *shown])
    if refusals and len(refusals) == len(runs):
        raise refusals[0]
    facts = {"runs": data, "unreadable": unreadable, "not_begun": runs.not_begun}
    _print(arguments, facts, lines, gate)
    return EXIT_FAILURE if unreadable else exit_status(*runs)


def _by_field(run: Run, field: str) -> tuple[list[dict[str, Any]], list[str]]:
    """The scores for each value of a field, as JSON and as the lines of a table."""
    groups, table = run.summary(by=field), list[list[str]]()
    labels = text.briefs(list(map(str, groups)), 40)
    for label, scores in zip(labels, groups.values(), strict=True):
        heading, *rows = overview.score_table(scores, None, run._is_partial) or [[]]
        if heading and not table:
            table.append([field, *heading])
        table += [[label, *row] for row in rows]
    data = [{"value": value, "scores": scores} for value, scores in groups.items()]
    return data, text.table(table).split("\n")


def _show_run(arguments: argparse.Namespace, run: Run, gate: GateResult | None) -> int:
    data, lines = run_as_json(run), run._overview()
    lines.notes.append(f"State: {overview.state_text(data['state'])}.")
    if arguments.json:
        data["revisions"] = list(run.history())
    elif history := run._history_overview():
        lines.notes.extend(["", *text.table(history.table).split("\n"), *history.notes])
    if arguments.by:
        data["by"], shown = _by_field(run, arguments.by)
        lines.notes.extend(["", *shown])
    _print(arguments, data, lines, gate)
    return exit_status(run)


class _ProgressWatcher:
    """Prints one run's progress for `--watch`. The rate uses only this machine's clock."""

    def __init__(self) -> None:
        self._seen: deque[tuple[float, int]] = deque(maxlen=_RATE_SAMPLES)

    def update(self, arguments: argparse.Namespace, run: Run) -> None:
        counts = run.counts
        self._seen.append((time.monotonic(), counts.done + counts.failed))
        (then, before), (now, after) = self._seen[0], self._seen[-1]
        rate = max(after - before, 0) / (now - then) if now > then else None
        left = counts.pending / rate if rate and counts.total is not None else None
        data: dict[str, Any] = run_as_json(run) | {"rate": rate, "seconds_left": left}
        parts = [overview.progress(counts)]
        means = {name: overview.number(score.mean) for name, score in data["scores"].items()}
        parts += [f"{name} {marked(mean, run._is_partial)}" for name, mean in means.items()]
        parts += [text.amount(run.usage[MONEY], MONEY)] if MONEY in run.usage else []
        parts += [f"batch {batch_state(b)}" for b in view_of(run).open_batches()[:3]]
        parts += [] if rate is None else [f"{rate:,.1f} a second"]
        parts += [] if left is None else [f"{text.duration(left)} left"]
        state = overview.state_text(data["state"])
        print_result(arguments, data, f"{run.path}: {', '.join(parts)} ({state})")


def status(arguments: argparse.Namespace) -> int:
    """Show a run's state, counts and scores, or a table of all the runs under a folder."""
    if arguments.strict and not arguments.thresholds:
        raise BadInput("--strict has no effect alone. Add --at-least or --at-most.")
    root, revision = locate(arguments.path, arguments.storage_options)
    single = RunReader(root, revision) if is_run(root) else None
    readers: dict[str, RunReader] = {}
    watchers: dict[str, _ProgressWatcher] = {}
    while True:
        if single:
            view = single.view()
            runs = Runs(view.label, [Run(view)], {})
        else:
            runs = scan(
                root, [*MARKERS, *(arguments.marker or ())], readers if arguments.watch else None
            )
        live = [run for run in runs if arguments.watch and run.state in ("running", "unknown")]
        if not live:
            break
        for run in live:
            watchers.setdefault(run.path, _ProgressWatcher()).update(arguments, run)
        time.sleep(arguments.interval if 0.01 <= arguments.interval < 1e6 else 2)
    if not (runs or runs.unreadable or runs.not_begun):
        found = "no run in or under it" if any(root.list()) else "nothing there"
        raise NotARun(f"{root.label} is not a run: there is {found}. Check the path.")
    thresholds = arguments.thresholds
    gate = check_thresholds(runs, thresholds, arguments.strict) if thresholds else None
    code = _show_run(arguments, runs[0], gate) if single else show_runs(arguments, runs, gate)
    # The gate has counted each failure as the worst score, so it alone decides.
    return code if gate is None else EXIT_FAILURE if gate.failures else EXIT_OK
