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
from evalckpt.analysis.run_summary import UnloadedRun
from evalckpt.cli.command import EXIT_FAILURE, EXIT_OK, EXIT_REFUSED, print_result
from evalckpt.cli.launch import prepare
from evalckpt.cli.settings import (
    SUITE_AXES,
    SUITE_WIDE,
    RunSettings,
    Table,
    checked,
    overridden,
    recordable,
    with_flags,
)
from evalckpt.cli.status import exit_status, run_as_json
from evalckpt.errors import BadInput, EvalckptError, RunStopped
from evalckpt.fs import Storage, StorageOptions, open_storage
from evalckpt.fs.system import quoted, slashed
from evalckpt.records.decoding import decode
from evalckpt.records.encoding import Encoder
from evalckpt.records.secrets import environment_secrets
from evalckpt.runner.arguments import Arguments
from evalckpt.runner.suite import Member, Suite
from evalckpt.runner.sweeps import places
from evalckpt.store.folder import SUITE, is_run
from evalckpt.text import tell


def _name_of(data: str, depth: int) -> str:
    """Name a dataset by the last `depth` parts of its path, without the extension."""
    parts = slashed(data).partition("?")[0].rstrip("/").split("/")[-depth:]
    return re.sub(
        r"\.(jsonl?|ndjson|[ct]sv|ya?ml|parquet)(\.gz)?$", "", "/".join(parts), flags=re.I
    )


def _axis(settings: Table, plural: str) -> dict[str, Table]:
    """The suite's models or datasets by name, each with the settings that apply only to it."""
    singular = SUITE_AXES[plural]
    if plural in settings:
        tables = settings[plural]
        if not (isinstance(tables, dict) and tables) or isinstance(settings.get(singular), list):
            raise BadInput(f"Give either a list as {singular}, or tables such as [{plural}.NAME].")
        for name, own in tables.items():
            if stray := own.keys() & SUITE_WIDE:
                raise BadInput(
                    f"{min(stray)} holds for the whole suite. Move it out of [{plural}.{name}]."
                )
        # The table's name is the model, unless the table names a model or task.
        if singular == "model":
            return {n: own if "task" in own else {singular: n} | own for n, own in tables.items()}
        return dict(tables)
    given = settings.get(singular)
    values: list[Any] = given if isinstance(given, list) else [given]
    if given is None:
        return {str(settings.get("task", "")).rpartition(":")[2] if singular == "model" else "": {}}
    if not values or not all(isinstance(value, str) for value in values):
        raise BadInput(f"{singular} must be a text or a list of texts, not {given!r:.60}.")
    values = list(dict.fromkeys(values))
    if singular == "model":
        return {value: {singular: value} for value in values}
    for depth in range(1, 9):
        if len(named := {_name_of(value, depth): {singular: value} for value in values}) == len(
            values
        ):
            return named
    raise BadInput("Two datasets have one name. Name them in tables such as [datasets.NAME].")


def _member_settings(settings: Table) -> Iterator[tuple[Table, Table]]:
    """Yield each run's names and settings.

    From lowest to highest, the precedence is: common settings, the dataset's, the model's.
    """
    common = {name: value for name, value in settings.items() if name not in SUITE_AXES}
    for model, model_settings in _axis(settings, "models").items():
        for task, task_settings in _axis(settings, "datasets").items():
            names, own = {"model": model, "task": task}, common
            for later in (task_settings, model_settings, {"config": names}):
                own = overridden(own, later)
            yield names, own


def settings_of_member(settings: Table, names: Table) -> Table | None:
    """Return the settings of the suite's run that has these names, if there is one."""
    return next((own for found, own in _member_settings(settings) if found == names), None)


def checked_members(settings: Table, flags: Table) -> Iterator[tuple[Table, RunSettings]]:
    """Yield each run's names, and its checked settings, which the flags override."""
    for names, own in _member_settings(settings):
        try:
            yield names, checked(overridden(overridden(own, flags), {"config": names}))
        except BadInput as error:
            raise BadInput(
                f"For the model {names['model']!r} on {names['task']!r}: {error}"
            ) from None


def _save_command(root: Storage, record: Table) -> None:
    """Record the suite's command in its folder, without credentials, for `evalckpt resume`."""
    stored = Encoder(secrets=environment_secrets()).encode(record, "the command's settings")
    root.put(SUITE, json.dumps(stored, indent=2).encode() + b"\n")


def load_command(root: Storage) -> Table:
    """Read the suite's recorded settings, their origin, and the folder that it was started in."""
    try:
        record = decode(json.loads(root.read(SUITE)))
        return {**record, "settings": dict(record["settings"]), "folder": str(record["folder"])}
    except (ValueError, LookupError, TypeError, EvalckptError) as error:
        raise BadInput(
            f"{root.label}/{SUITE} cannot be read ({error}). The runs are untouched. Repeat "
            "the same `evalckpt run` to continue them."
        ) from None


def run_suite(
    arguments: argparse.Namespace,
    path: str,
    settings: Table,
    flags: Table,
    folder: str,
    origin: Table,
) -> int:
    options = arguments.storage_options
    if stray := flags.keys() & SUITE_AXES.values():
        raise BadInput(
            f"A suite has its {min(stray)} from its settings file. Edit that, and run it again."
        )
    root, members = open_storage(path, options), list(checked_members(settings, flags))
    if is_run(root):
        raise BadInput(f"{root.label} is one run. Give a suite a folder of its own.")
    first = members[0][1]
    suite_wide = {name: value for name, value in first.keywords.items() if name in SUITE_WIDE}
    shared = Arguments(
        path, [], repr, shard=first.shard_pair, storage_options=options, **suite_wide
    )
    if not shared.dry_run:
        kept = recordable(with_flags(settings, flags))
        _save_command(root, {"folder": folder, "settings": kept, **origin})
    if os.path.isdir(folder):
        os.chdir(folder)
    paths = places(path, options, [(names, own.config) for names, own in members])
    starts = [
        Member(
            place,
            partial(prepare, place, own, folder, options, origin and origin | {"member": names}),
            names["task"],
        )
        for place, (names, own) in zip(paths, members, strict=True)
    ]
    suite = Suite(shared, starts, f"To resume: evalckpt resume {quoted(root.label)}")
    with redirect_stdout(sys.stdout if shared.dry_run and not arguments.json else sys.stderr):
        suite.run()
    runs = Runs(root.label, _runs(suite, paths, options), {})
    if arguments.json or (runs and not shared.dry_run):
        stopped = {place: str(error) for place, error in suite.problems.items()}
        data = (
            {"runs": list(map(run_as_json, runs)), "stopped": stopped} if arguments.json else None
        )
        print_result(arguments, data, "" if arguments.json else repr(runs.table()))
    if suite.problems:
        tell(
            f"{len(suite.problems):,} of the {len(paths):,} runs did not finish. "
            f"To resume: evalckpt resume {quoted(root.label)}"
        )
        if shared.progress is False or shared.dry_run:  # The reasons have not been printed.
            suite.raise_problems()
        return (
            EXIT_FAILURE
            if all(isinstance(e, RunStopped) for e in suite.problems.values())
            else EXIT_REFUSED
        )
    return EXIT_OK if shared.dry_run else exit_status(*runs)


def _runs(suite: Suite, paths: Iterable[str], options: StorageOptions) -> Iterator[Run]:
    """Yield the finished runs, and the stopped ones with the results that they have."""
    for path in paths:
        if path in suite.runs:
            yield suite.runs[path]
        elif isinstance(suite.problems.get(path), RunStopped):
            yield UnloadedRun(open_run(path, storage_options=options))
