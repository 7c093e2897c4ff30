"""`evalckpt run` and `evalckpt resume` for settings that name several models or datasets."""

import argparse
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout
from functools import partial
from typing import Any

from evalckpt.analysis.catalogue import Runs
from evalckpt.analysis.run import Run, open_run
from evalckpt.analysis.standing import ShelvedRun
from evalckpt.cli.command import FINE, REFUSED, TROUBLE, report
from evalckpt.cli.launch import prepare
from evalckpt.cli.settings import SEVERAL, RunSettings, checked, overridden
from evalckpt.cli.status import exit_status, facts
from evalckpt.errors import BadInput, EvalckptError, RunStopped
from evalckpt.fs import Storage, StorageOptions, open_storage
from evalckpt.fs.storage import without_password
from evalckpt.fs.system import quoted, slashed
from evalckpt.integrations.sweeps import places
from evalckpt.records.decoding import decode
from evalckpt.records.encoding import Encoder
from evalckpt.records.secrets import environment_secrets
from evalckpt.runner.arguments import FLAGS, Arguments
from evalckpt.runner.suite import Member, Suite
from evalckpt.store.folder import SUITE, is_run
from evalckpt.text import tell

Table = dict[str, Any]

_FOR_THE_WHOLE = ("workers", "budget", "rate", "shard", "progress", "dry_run")
_ONCE = {"shard", *(one.name for one in FLAGS if not one.metadata["flag"].is_remembered)}


def is_suite(settings: Table) -> bool:
    return any(n in settings or isinstance(settings.get(one), list) for n, one in SEVERAL.items())


def _name_of(data: str, depth: int) -> str:
    """A dataset is named after its file, with so many of the folders above it."""
    parts = slashed(data).partition("?")[0].rstrip("/").split("/")[-depth:]
    return re.sub(r"\.(jsonl?|ndjson|[ct]sv|parquet)(\.gz)?$", "", "/".join(parts), flags=re.I)


def _side(settings: Table, several: str) -> dict[str, Table]:
    """The models or the datasets by name, each with the settings that are its own."""
    one = SEVERAL[several]
    if several in settings:
        tables = settings[several]
        if not (isinstance(tables, dict) and tables) or isinstance(settings.get(one), list):
            raise BadInput(f"Give either a list as {one}, or tables such as [{several}.NAME].")
        for name, own in tables.items():
            if stray := own.keys() & _FOR_THE_WHOLE:
                raise BadInput(
                    f"{min(stray)} holds for the whole suite. Move it out of [{several}.{name}]."
                )
        if one == "model":  # A table's name is the model's, unless it says otherwise.
            return {n: own if "task" in own else {one: n} | own for n, own in tables.items()}
        return dict(tables)
    given = settings.get(one)
    values: list[Any] = given if isinstance(given, list) else [given]
    if given is None:
        return {str(settings.get("task", "")).rpartition(":")[2] if one == "model" else "": {}}
    if not values or not all(isinstance(value, str) for value in values):
        raise BadInput(f"{one} must be a text or a list of texts, not {given!r:.60}.")
    values = list(dict.fromkeys(values))
    if one == "model":
        return {value: {one: value} for value in values}
    for depth in range(1, 9):
        if len(named := {_name_of(value, depth): {one: value} for value in values}) == len(values):
            return named
    raise BadInput("Two datasets have one name. Name them in tables such as [datasets.NAME].")


def _members(settings: Table, flags: Table) -> Iterator[tuple[Table, RunSettings]]:
    """A dataset's settings go over the common ones, a model's over those, and flags over all."""
    common = {name: value for name, value in settings.items() if name not in SEVERAL}
    for model, models_own in _side(settings, "models").items():
        for task, tasks_own in _side(settings, "datasets").items():
            names, own = {"model": model, "task": task}, common
            for later in (tasks_own, models_own, flags, {"config": names}):
                own = overridden(own, later)
            try:
                yield names, checked(own)
            except BadInput as error:
                raise BadInput(f"For the model {model!r} on {task!r}: {error}") from None


def _remember(root: Storage, settings: Table, flags: Table, folder: str) -> None:
    def lasting(table: Table) -> Table:
        return {name: value for name, value in table.items() if name not in _ONCE}

    kept = overridden(lasting(settings), lasting(flags))
    for several in SEVERAL.keys() & kept.keys():
        kept[several] = {
            name: {
                n: v for n, v in overridden(own, lasting(flags)).items() if n not in _FOR_THE_WHOLE
            }
            for name, own in kept[several].items()
        }
    record = {"folder": folder, "settings": _without_passwords(kept)}
    stored = Encoder(secrets=environment_secrets()).encode(record, "the command's settings")
    root.put(SUITE, json.dumps(stored, indent=2).encode() + b"\n")


def _without_passwords(value: Any, name: str = "") -> Any:
    if isinstance(value, dict):
        return {n: _without_passwords(member, n) for n, member in value.items()}
    if name == "data":
        return (
            list(map(without_password, value))
            if isinstance(value, list)
            else without_password(value)
        )
    return value


def remembered(root: Storage) -> tuple[Table, str]:
    """The suite's settings, and the folder that it was started in."""
    try:
        record = decode(json.loads(root.read(SUITE)))
        return dict(record["settings"]), str(record["folder"])
    except (ValueError, LookupError, TypeError, EvalckptError) as error:
        raise BadInput(
            f"{root.label}/{SUITE} cannot be read ({error}). The runs are untouched. Give the "
            "same `evalckpt run` again, which goes on with them."
        ) from None


def run_suite(
    arguments: argparse.Namespace, path: str, settings: Table, flags: Table, folder: str
) -> int:
    options = arguments.storage_options
    if stray := flags.keys() & SEVERAL.values():
        raise BadInput(
            f"A suite has its {min(stray)} from its settings file. Edit that, and run it again."
        )
    root, members = open_storage(path, options), list(_members(settings, flags))
    if is_run(root):
        raise BadInput(f"{root.label} is one run. Give a suite a folder of its own.")
    first = members[0][1]
    whole = {name: value for name, value in first.keywords.items() if name in _FOR_THE_WHOLE}
    shared = Arguments(path, [], repr, shard=first.shard_pair, storage_options=options, **whole)
    if not shared.dry_run:
        _remember(root, settings, flags, folder)
    if os.path.isdir(folder):
        os.chdir(folder)
    paths = places(path, options, [(names, own.config) for names, own in members])
    starts = [
        Member(place, partial(prepare, place, own, folder, options))
        for place, (_, own) in zip(paths, members, strict=True)
    ]
    suite = Suite(shared, starts, f"To resume: evalckpt resume {quoted(root.label)}")
    with redirect_stdout(sys.stdout if shared.dry_run and not arguments.json else sys.stderr):
        suite.run()
    runs = Runs(root.label, _runs(suite, paths, options), {})
    if arguments.json or (runs and not shared.dry_run):
        stopped = {place: str(error) for place, error in suite.problems.items()}
        known = {"runs": list(map(facts, runs)), "stopped": stopped} if arguments.json else None
        report(arguments, known, "" if arguments.json else repr(runs.table()))
    if suite.problems:
        tell(
            f"{len(suite.problems):,} of the {len(paths):,} runs did not finish. "
            f"To go on: evalckpt resume {quoted(root.label)}"
        )
        if shared.progress is False or shared.dry_run:  # Nothing has said why yet.
            suite.raise_problems()
        return (
            TROUBLE if all(isinstance(e, RunStopped) for e in suite.problems.values()) else REFUSED
        )
    return FINE if shared.dry_run else exit_status(*runs)


def _runs(suite: Suite, paths: Iterable[str], options: StorageOptions) -> Iterator[Run]:
    """Those that have stopped too, as far as they have come."""
    for path in paths:
        if path in suite.runs:
            yield suite.runs[path]
        elif isinstance(suite.problems.get(path), RunStopped):
            yield ShelvedRun(open_run(path, storage_options=options))
