"""The list of a suite's planned runs, which lets a reader show the runs that have not begun.

The list is a file in the suite's folder, and is removed once every run has begun.
"""

from collections.abc import Sequence

import msgspec

from evalckpt.errors import EvalckptError
from evalckpt.fs import Storage
from evalckpt.records.schema import UNDECODABLE
from evalckpt.store.folder import PLANNED, is_run


class _Plan(msgspec.Struct):
    runs: list[str]  # the names of the runs' folders


def _has_begun(run: Storage) -> bool:
    try:
        return is_run(run)
    except EvalckptError:
        return True  # Opening the run will say what is wrong.


def update_plan(root: Storage, names: Sequence[str]) -> None:
    """Write the list if any of these runs has not begun, and remove it otherwise."""
    if not all(_has_begun(root.child(name)) for name in reversed(names)):
        root.put(PLANNED, msgspec.json.encode(_Plan(list(names))) + b"\n")
    elif PLANNED in root.list().files:
        root.remove(PLANNED)


def planned_runs(root: Storage) -> list[Storage]:
    """Return the folders in a suite's list, or none if it is damaged. No result depends on it."""
    try:
        plan = msgspec.json.decode(root.read(PLANNED), type=_Plan)
    except (FileNotFoundError, EvalckptError, *UNDECODABLE):
        return []
    return [root.child(name) for name in plan.runs]
