"""`label`, by which people correct scores."""

from collections.abc import Mapping
from typing import Any

from evalckpt.analysis.exported import ExportedRun
from evalckpt.analysis.run import Run, open_run, view_of
from evalckpt.errors import BadInput
from evalckpt.fs import PathLike, StorageOptions
from evalckpt.store.labels import NewLabel, give_labels
from evalckpt.text import warn


def label(
    run: PathLike | Run,
    score: str,
    labels: Mapping[Any, Any],
    *,
    notes: Mapping[Any, str | None] | None = None,
    storage_options: StorageOptions = None,
) -> None:
    """Give outputs a person's own value for a score, which replaces the scorer's in every figure.

    `labels` maps a key, or a pair of key and repeat, to a yes/no or a number. A key alone means
    the first repeat with an output, and the value `None` takes a label back. `notes` has a text for
    any of those keys; without one, a label keeps its note. If any entry is bad, nothing is saved.

    Given a `Run`, this labels the outputs which that object shows, and the object then shows the
    labels too.
    """
    given = _items(labels, "labels", "{key: True}")
    noted = dict([] if notes is None else _items(notes, "notes", '{key: "why"}'))
    if unlabelled := noted.keys() - {name for name, _ in given}:
        raise BadInput(f"notes has the key {unlabelled.pop()!r:.80}, but labels does not.")
    new = []
    for name, value in given:
        key, repeat = name if isinstance(name, tuple) and len(name) == 2 else (name, None)
        note = noted.get(name)
        is_blank = isinstance(note, float) and note != note  # as in a pandas Series
        new.append(NewLabel(key, repeat, value, None if is_blank else note))
    opened = run if isinstance(run, Run) else open_run(run, storage_options=storage_options)
    if isinstance(opened, ExportedRun):
        raise BadInput(f"{opened.path} is an exported table. Label the run that it came from.")
    give_labels(view_of(opened), score, new)
    if _has_row_numbers(labels) and list(labels.keys()) != list(view_of(opened).keys()):
        warn(
            f"The Series has pandas' default index, so its row numbers 0 to {len(given) - 1:,} "
            "were labelled as keys. If other keys were meant, take these labels back with None, "
            'and give a Series with the keys as its index, as from df.set_index("key").'
        )
    if opened is run:
        opened._show_latest_labels()


def _has_row_numbers(labels: Any) -> bool:
    """Whether this is a pandas Series whose index nobody has set."""
    index: Any = getattr(labels, "index", None)
    is_range = type(index).__name__ == "RangeIndex" and index.name is None
    return is_range and len(index) > 0 and (index.start, index.step) == (0, 1)


def _items(mapping: Any, name: str, example: str) -> list[tuple[Any, Any]]:
    if not hasattr(mapping, "items") or hasattr(mapping, "columns"):
        raise BadInput(
            f"{name} must be a dict such as {example}, or a pandas Series, not of the type "
            f"{type(mapping).__name__}."
        )
    return list(mapping.items())
