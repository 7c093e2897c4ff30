"""`evalckpt label`."""

import argparse
from collections.abc import Iterator

from evalckpt import text
from evalckpt.analysis import agreement
from evalckpt.analysis.overview import key_list
from evalckpt.analysis.run import Run, view_of
from evalckpt.analysis.suites import open_any
from evalckpt.cli.command import EXIT_FAILURE, EXIT_OK, Commands, add_command, print_result
from evalckpt.datasets import read_data_file
from evalckpt.errors import BadInput
from evalckpt.fs import options_for
from evalckpt.label_tables.columns import find_columns
from evalckpt.label_tables.reading import read_labels
from evalckpt.records.schema import Key
from evalckpt.store.labels import NewLabel, checked_labels, save_labels
from evalckpt.store.read.view import View

_MAX_PLACES = 10


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "label", label)
    parser.add_argument("path", metavar="RUN", help="a run")
    parser.add_argument("file", metavar="FILE", help="a table with a key column and the labels")
    parser.add_argument("--score", metavar="NAME", help="the score that the labels are for")
    parser.add_argument("--from", dest="column", metavar="COLUMN", help="read only this column")
    parser.add_argument("--columns", metavar="A,B", help="the names, if the table has no header")
    parser.add_argument("--remove", action="store_true", help="take the table's labels back")
    parser.add_argument("--encoding", metavar="NAME", help="of the table; guessed by default")


def _changes(view: View, score: str, labels: list[NewLabel]) -> dict[str, list[Key]]:
    """Sort the keys of these labels by what giving each will do."""
    old = {(one.key, one.repeat): (one.value, one.note) for one in view.labels(score)}
    keys: dict[str, list[Key]] = {kind: [] for kind in ("new", "changed", "removed", "unchanged")}
    for one in labels:
        before = old.get((one.key, one.repeat or 0))
        after = None if one.value is None else (one.value, one.note or "")
        kind = "removed" if not after else "changed" if before else "new"
        keys["unchanged" if before == after else kind].append(one.key)
    return keys


def _change_lines(
    score: str, columns: list[str], changes: dict[str, list[Key]], superseded: list[Key]
) -> Iterator[str]:
    done = ", ".join(f"{len(keys):,} {kind}" for kind, keys in changes.items() if keys) or "none"
    yield f"Labels for {score}, from {' and '.join(columns)}: {done}."
    for kind in ("changed", "removed"):
        if changes[kind]:
            yield f"{kind.capitalize()}: {key_list(dict.fromkeys(changes[kind]))}."
    if superseded:
        yield (
            "Not changed, since the run's label is newer than this export: "
            f"{key_list(dict.fromkeys(superseded))}. To change such a label, export the run again."
        )


def _first_lines(lines: list[str]) -> str:
    return ", ".join(lines[:_MAX_PLACES]) + (" and more" if lines[_MAX_PLACES:] else "")


def _outdated_note(lines: list[str], has_check: bool) -> str:
    skipped = f"Skipped {text.count(len(lines), 'row')}"
    if has_check:
        return (
            f"{skipped}: {_first_lines(lines)}. The output, the example, or the judge's scale or "
            "baseline has changed since the export. Export the run again to label it."
        )
    return (
        f"{skipped} whose output is not the run's present output: {_first_lines(lines)}. "
        "Export the run again to label the new outputs. If a spreadsheet has only reformatted "
        "them, as it does with dates, delete the table's output column."
    )


def label(arguments: argparse.Namespace) -> int:
    """Give a run people's labels from a table, such as its CSV export with a column added."""
    run = open_any(arguments.path, arguments.storage_options)
    if not isinstance(run, Run):
        raise BadInput(f"Labels are for one run, but {arguments.path} is a folder of runs.")
    options = options_for(arguments.file, arguments.storage_options)
    file = read_data_file(
        arguments.file, arguments.encoding, options, arguments.columns, split_questions=False
    )
    if not file.rows or not all(isinstance(row, dict) for row in file.rows):
        raise BadInput(f"{file.label} needs a header, such as key,correct, and rows below it.")
    columns = find_columns(file, run, arguments.score, arguments.column)
    found, view = read_labels(file, run, columns, arguments.remove), view_of(run)
    changes = {score: _changes(view, score, labels) for score, labels in found.by_score.items()}
    checked = [checked_labels(view, score, labels) for score, labels in found.by_score.items()]
    save_labels(view, [record for records in checked for record in records])

    labelled = Run(view.with_latest_labels())
    summary = labelled.summary()
    shown = {s: labelled.agreement(s) for s in changes if s in summary and summary[s].labels}
    lines: list[str] = []
    for score, kinds in changes.items():
        lines += _change_lines(score, columns.labels[score], kinds, found.superseded[score])
    if columns.unused:
        lines.append(f"Columns that were not read: {text.brief(', '.join(columns.unused), 200)}.")
    if found.only_notes:
        places = _first_lines(list(map(file.line, found.only_notes)))
        lines.append(f"A note is saved only with a label, and these rows have none: {places}.")
    if found.outdated:
        lines.append(_outdated_note(list(map(file.line, found.outdated)), bool(columns.check)))
    data = {
        "path": run.path,
        "labels": {s: {k: len(keys) for k, keys in kinds.items()} for s, kinds in changes.items()},
        "changed": {score: kinds["changed"] for score, kinds in changes.items()},
        "removed": {score: kinds["removed"] for score, kinds in changes.items()},
        "superseded": dict(found.superseded),
        "skipped": list(map(file.place, found.outdated)),
        "agreement": {score: agreement.as_json(one) for score, one in shown.items()},
    }
    print_result(
        arguments, data, "\n".join([*map(text.printable, lines), *map(str, shown.values())])
    )
    return EXIT_FAILURE if found.outdated else EXIT_OK
