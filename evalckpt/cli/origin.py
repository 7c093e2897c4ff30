"""Remembering a run's settings file and flags, so that `evalckpt resume` can read the file again.

An *origin* is the part of a recorded command that says where its settings came from: the `file`,
the `flags` that override it, and for one run of a suite, the names of that `member`. A command that
had no settings file has an empty origin.
"""

import os

from evalckpt.cli.settings import (
    SUITE_AXES,
    UNTIL_SETTINGS,
    Table,
    checked,
    is_suite,
    overridden,
    parsed,
    recordable,
    with_flags,
)
from evalckpt.cli.suite import checked_members, settings_of_member
from evalckpt.errors import BadInput, EvalckptError
from evalckpt.fs import read_file
from evalckpt.fs.storage import without_password
from evalckpt.text import tell

# These settings can discard finished work, so a resume takes them only from its own flags.
_ONLY_FOR_RUN = ("rerun", "rescore", "on_change")


def origin_of_file(path: str | None) -> Table:
    """Return the origin of a new command. A pipe or a signed URL cannot be read a second time."""
    if path and "://" in path:
        return {} if "?" in path else {"file": without_password(path)}
    is_regular_file = path and os.path.isfile(path) and not path.startswith(("/dev/", "/proc/"))
    return {"file": os.path.abspath(path)} if path and is_regular_file else {}


def origin_in(record: Table) -> Table:
    if not isinstance(record.get("file"), str):
        return {}
    return {name: record[name] for name in ("file", "flags", "member") if name in record}


def with_remembered_flags(origin: Table, flags: Table) -> Table:
    """Return the origin with these flags added to those of earlier starts."""
    kept = overridden(origin.get("flags", {}), recordable(flags))
    return origin | {"flags": kept} if origin and kept else origin


def _tables(settings: Table) -> list[Table]:
    """Return the common settings, followed by those of each model and dataset."""
    axes = (settings.get(plural) for plural in SUITE_AXES)
    return [settings, *(own for axis in axes if isinstance(axis, dict) for own in axis.values())]


def _dropped_by(name: str) -> str:
    return "no_until" if name in UNTIL_SETTINGS else "all"


def _overriding_flags(flags: Table, settings: Table) -> list[str]:
    """Return the flags that override a setting in the file, as they are spelled for users."""

    def overrides(name: str, table: Table) -> bool:
        after = overridden(table, {name: flags[name]})
        return any(after.get(other) != value for other, value in table.items())

    names = [name for name in flags if any(overrides(name, table) for table in _tables(settings))]
    spelled = (name if flags[name] is not None else _dropped_by(name) for name in names)
    singular = {"scorers": "scorer", "metrics": "metric"}
    return list(dict.fromkeys(f"--{singular.get(n, n).replace('_', '-')}" for n in spelled))


def _settings_to_resume(settings: Table, origin: Table, new_flags: Table) -> Table | None:
    """Return the part of a file's settings that is to be resumed. Raise if it has a mistake."""
    if "member" in origin:
        own = settings_of_member(settings, origin["member"]) if is_suite(settings) else None
        if own is None:
            return None
        settings = own
    flags = overridden(origin.get("flags", {}), new_flags)
    if is_suite(settings):
        list(checked_members(settings, flags))
    else:
        checked(overridden(settings, flags))
    return settings


def read_again(origin: Table, new_flags: Table) -> Table | None:
    """Return the file's present settings, overridden by the remembered flags.

    Return `None` if the file cannot be read, or if its suite no longer has this run.
    """
    file, flags = origin["file"], origin.get("flags", {})
    recorded = "the settings that were recorded at the last start"
    try:
        label, data = read_file(file, None)
    except EvalckptError as error:
        is_gone = "://" not in file and not os.path.exists(file)
        problem = "is gone" if is_gone else f"cannot be read ({error})"
        tell(
            f"The settings file {file} {problem}, so this resume uses {recorded}. If the file has "
            "moved, give its new path to `evalckpt run`."
        )
        return None
    try:
        settings = _settings_to_resume(
            parsed(label, data, os.path.dirname(file)), origin, new_flags
        )
    except BadInput as error:
        raise BadInput(
            f"{error} Nothing was run. The settings come from {file} and the flags. Correct "
            f"them, or move that file away to resume with {recorded}."
        ) from None
    if settings is None:
        tell(f"The suite in {file} no longer has this run, so this resume uses {recorded}.")
        return None
    if (settings | new_flags).get("progress") is not False:
        names = _overriding_flags({n: v for n, v in flags.items() if n not in new_flags}, settings)
        still = f" Flags of earlier starts still override it: {', '.join(names)}." if names else ""
        tell(f"Reading the settings from {file}.{still}")
    for table in _tables(settings):
        for name in _ONLY_FOR_RUN:
            table.pop(name, None)
    return with_flags(settings, flags)
