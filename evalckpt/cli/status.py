"""`evalckpt status`."""

import argparse
import time
from collections import deque
from typing import Any

from evalckpt import text
from evalckpt.analysis import overview
from evalckpt.analysis.catalogue import Runs, scan
from evalckpt.analysis.run import Run, revision_facts, view_of
from evalckpt.analysis.standing import ShelvedRun, has_errors, opened
from evalckpt.cli.command import FINE, TROUBLE, Commands, add_command, report
from evalckpt.errors import BadInput, NotARun
from evalckpt.records.schema import MONEY
from evalckpt.store.folder import is_run
from evalckpt.store.read.discovery import MARKERS
from evalckpt.store.read.revisions import locate
from evalckpt.store.read.view import RunReader

_STATES = {"unknown": "unknown: its writer is on another machine, or writes to a bucket"}
_RATE_SAMPLES = 30


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "status", status)
    parser.add_argument("path", help="a run, or a folder with runs under it")
    parser.add_argument("--by", metavar="FIELD", help="break the scores down by a field")
    parser.add_argument("--watch", action="store_true", help="follow until nothing is running")
    parser.add_argument("--interval", type=float, default=2, metavar="S", help="between updates")
    parser.add_argument(
        "--marker", action="append", metavar="NAME", help="another file name that marks a run"
    )


def facts(run: Run) -> dict[str, Any]:
    run = opened(run)
    recovery, view = run.recovery, view_of(run)
    return {
        "path": run.path,
        "state": run.state,
        "counts": run.counts,
        "scores": run.summary(),
        "metrics": run.metrics,
        "errors": {kind: len(results) for kind, results in run.errors().items()},
        "earlier_outputs": run.earlier_outputs,
        "retried_outputs": run.retried_outputs,
        "cut_off": run.cut_off,
        "no_answers": run.no_answers,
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
    """An example that the task gave up on is a result, and nothing to mend."""
    for run in runs:
        standing = run.standing if isinstance(run, ShelvedRun) else None
        if (
            (standing.has_errors or standing.damaged)
            if standing
            else (has_errors(run) or run.recovery.damaged)
        ):
            return TROUBLE
    return FINE


def show_runs(arguments: argparse.Namespace, runs: Runs) -> int:
    unreadable = [{"path": path, "reason": why} for path, why in runs.unreadable.items()]
    known = list(map(facts, runs)) if arguments.json else [{} for _ in runs]
    lines, refusals = runs._overview(), []
    for run, its in zip(runs, known, strict=True) if arguments.by else ():
        try:
            its["by"], shown = _by_field(opened(run), arguments.by)
        except BadInput as error:  # The tasks of a suite have different fields.
            its["by"], shown = None, [str(error)]
            refusals.append(error)
        lines.notes.extend(["", run.path, *shown])
    if refusals and len(refusals) == len(runs):
        raise refusals[0]
    report(arguments, {"runs": known, "unreadable": unreadable}, overview.as_text(lines))
    return TROUBLE if unreadable else exit_status(*runs)


def _by_field(run: Run, field: str) -> tuple[list[dict[str, Any]], list[str]]:
    groups, table = run.summary(by=field), list[list[str]]()
    for value, scores in groups.items():
        heading, *rows = overview.score_table(scores) or [[]]
        table = table or [[field, *heading]] * bool(heading)
        table += [[text.brief(str(value), 40), *row] for row in rows]
    known = [{"value": value, "scores": scores} for value, scores in groups.items()]
    return known, text.table(table).split("\n")


def _show_run(arguments: argparse.Namespace, run: Run) -> int:
    known, lines = facts(run), run._overview()
    lines.notes.append(f"State: {_STATES.get(known['state'], known['state'])}.")
    known["revisions"] = revisions = revision_facts(run)
    if table := overview.revision_table(revisions):
        lines.notes.extend(["", *text.table(table).split("\n")])
    if arguments.by:
        known["by"], shown = _by_field(run, arguments.by)
        lines.notes.extend(["", *shown])
    report(arguments, known, overview.as_text(lines))
    return exit_status(run)


class _Pace:
    """How fast one run goes, by this machine's clock alone."""

    def __init__(self) -> None:
        self._seen: deque[tuple[float, int]] = deque(maxlen=_RATE_SAMPLES)

    def report(self, arguments: argparse.Namespace, run: Run) -> None:
        counts = run.counts
        self._seen.append((time.monotonic(), counts.done + counts.failed))
        (then, before), (now, after) = self._seen[0], self._seen[-1]
        rate = max(after - before, 0) / (now - then) if now > then else None
        left = counts.pending / rate if rate and counts.total is not None else None
        known: dict[str, Any] = facts(run) | {"rate": rate, "seconds_left": left}
        parts = [overview.progress(counts)]
        parts += [f"{name} {overview.number(s.mean)}" for name, s in known["scores"].items()]
        parts += [text.amount(run.usage[MONEY], MONEY)] if MONEY in run.usage else []
        parts += [f"batch {overview.batch_state(b)}" for b in view_of(run).open_batches()[:3]]
        parts += [] if rate is None else [f"{rate:,.1f} a second"]
        parts += [] if left is None else [f"{text.duration(left)} left"]
        state = _STATES.get(known["state"], known["state"])
        report(arguments, known, f"{run.path}: {', '.join(parts)} ({state})")


def status(arguments: argparse.Namespace) -> int:
    """Show a run's state, counts and scores, or a table of all the runs under a folder."""
    root, revision = locate(arguments.path, arguments.storage_options)
    single = RunReader(root, revision) if is_run(root) else None
    readers: dict[str, RunReader] = {}
    paces: dict[str, _Pace] = {}
    while True:
        if single:
            runs = Runs(root.label, [Run(single.view())], {})
        else:
            runs = scan(
                root, [*MARKERS, *(arguments.marker or ())], readers if arguments.watch else None
            )
        live = [run for run in runs if arguments.watch and run.state in ("running", "unknown")]
        if not live:
            break
        for run in live:
            paces.setdefault(run.path, _Pace()).report(arguments, run)
        time.sleep(arguments.interval if 0.01 <= arguments.interval < 1e6 else 2)
    if not runs and not runs.unreadable:
        found = "no run in or under it" if any(root.list()) else "nothing there"
        raise NotARun(f"{root.label} is not a run: there is {found}. Check the path.")
    return _show_run(arguments, runs[0]) if single else show_runs(arguments, runs)
