"""Imports other tools' results as runs. Logs are read as plain data, and nothing is executed."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from evalckpt.errors import BadInput
from evalckpt.fs import Storage, StorageOptions, open_parent, open_storage
from evalckpt.importers import harness, inspect_logs, tables
from evalckpt.importers.langfun_files import checkpoint_names, import_checkpoints
from evalckpt.importers.logs import Imported, Log, write
from evalckpt.store.folder import walk

_TABLES = (".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")


def _logs_in(folder: Storage, name: str, is_named: bool) -> Iterator[Log]:
    """Yield the logs in a file. If the user named the file (`is_named`), it must be a log."""
    if harness.SAMPLES.fullmatch(name):
        yield harness.read(folder, name)
    elif harness.RESULTS.fullmatch(name) and (names := harness.samples_of(folder, name)):
        yield from (harness.read(folder, one) for one in names if is_named)
    elif is_named and name.lower().removesuffix(".gz").endswith(_TABLES):
        raise BadInput(f"{name} is a table. Name its fields with --key, --output and --score.")
    elif (is_named or name.endswith((".eval", ".json"))) and (
        log := inspect_logs.read(folder, name)
    ):
        yield log
    elif is_named and harness.RESULTS.fullmatch(name):
        raise BadInput(
            f"There is no samples file beside {name}. lm-evaluation-harness writes one for each "
            "task when it is given --log_samples."
        )
    elif is_named:
        raise BadInput(
            f"{name} is no log of Inspect or lm-evaluation-harness. If it is a table, name its "
            "fields with --key, --output and --score."
        )


def _folder_names(logs: list[Log]) -> list[str]:
    names: dict[str, None] = {}
    for log in logs:
        words = ",".join(f"{name}={log.config.get(name)}" for name in ("model", "task"))
        base = name = re.sub(r"[^\w=,.+-]+", "_", words, flags=re.ASCII)[:120]
        number = 1
        while name.casefold() in map(str.casefold, names):
            name = f"{base}-{(number := number + 1)}"
        names[name] = None
    return list(names)


def import_results(
    source: str,
    out: str,
    fields: tables.Layout | None,
    config: Mapping[str, Any],
    options: StorageOptions,
) -> list[Imported]:
    """Write each log as a run under `out`, or as `out` itself if there is only one log.

    All logs are read and checked before any run is written.
    """
    parent, name = open_parent(source.rstrip("/"), options)
    target, root = open_storage(out, options), open_storage(source, options)
    if any(target.list()):
        raise BadInput(f"{target.label} is not empty. Import into a new folder.")
    if fields:
        logs = [tables.read(parent, name, fields)]
    elif name in parent.list().files:
        logs = list(_logs_in(parent, name, is_named=True))
    else:
        folders = [(folder, sorted(listing.files)) for folder, listing in walk(root) if listing]
        if any(checkpoint_names(names) for _, names in folders):
            return import_checkpoints(source, out, options)
        logs = [
            log for f, names in folders for n in names for log in _logs_in(f, n, is_named=False)
        ]
    if not logs:
        raise BadInput(
            f"There is no log of Inspect, samples file of lm-evaluation-harness or "
            f"checkpoint.jsonl of langfun at {root.label}. Check the path."
        )
    for log in logs:
        log.config |= config
        log.check()
    paths = [f"{out.rstrip('/')}/{name}" for name in _folder_names(logs)] if logs[1:] else [out]
    return [write(log, path, options) for log, path in zip(logs, paths, strict=True)]
