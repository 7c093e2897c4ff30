"""Imports langfun's checkpoint files. They are read as plain JSON, so nothing is executed."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from math import isfinite
from typing import Any

import msgspec

from evalckpt.fs import Storage, StorageOptions, open_storage
from evalckpt.importers.logs import Imported
from evalckpt.records.encoding import MAX_DEPTH, digest
from evalckpt.records.schema import Error, Moment, ScoreValue
from evalckpt.store.checkpointer import PerExampleCheckpointer
from evalckpt.store.examples import as_key
from evalckpt.store.folder import walk
from evalckpt.store.read.view import Damage
from evalckpt.store.values import DescribedError, Output

_NAME = re.compile(r"(tmp\.)?checkpoint(_\d+)?\.jsonl")
# A record with shared objects begins with `__context__`, and has its example under `__root__`.
_RECORD_START = re.compile(
    rb'(?<!"__root__": )(?=\{"(?:_type": ?"langfun[\w.]*\.Example"|__context__"))'
)


class _Error(msgspec.Struct):
    tag: str = "Error"
    description: str = ""
    stacktrace: str = ""


class _Example(msgspec.Struct):
    id: int
    input: Any = None
    output: Any = msgspec.UNSET
    error: _Error | None = None
    metadata: dict[Any, Any] = {}
    metric_metadata: Any = None
    start_time: Moment | None = None
    end_time: Moment | None = None
    usage_summary: Any = None


def scores_in(metric_metadata: Any) -> dict[str, ScoreValue]:
    """Return the numbers that langfun's metrics noted for an example, as `<metric>.<name>`."""
    return {
        f"{metric}.{name}": value
        for metric, notes in (
            metric_metadata if isinstance(metric_metadata, Mapping) else {}
        ).items()
        for name, value in (notes if isinstance(notes, Mapping) else {}).items()
        if isinstance(value, int | float) and abs(value) < 1 << 63 and isfinite(value)
    }


def checkpoint_names(names: Iterable[str]) -> list[str]:
    """Return the checkpoint files, oldest first. A `tmp.` file was still open at a crash."""
    return sorted(filter(_NAME.fullmatch, names), key=lambda name: (name.startswith("tmp."), name))


def _plain(tree: Any, shared: list[Any], depth: int = 0) -> Any:
    """Undo pyglove's spelling of tuples, integer keys and shared values. Objects stay dicts."""
    if depth > MAX_DEPTH:
        raise ValueError("it is nested too deep")
    if type(tree) is list:
        items = [_plain(item, shared, depth + 1) for item in tree]
        return tuple(items[1:]) if tree[:1] == ["__tuple__"] else items
    if type(tree) is not dict:
        return tree
    if list(tree) == ["__ref__"]:
        return shared[tree["__ref__"]]
    return {
        int(name[3:]) if re.fullmatch(r"n_:-?\d+", name) else name: _plain(v, shared, depth + 1)
        for name, v in tree.items()
    }


def _parse(data: bytes) -> _Example:
    tree = json.loads(data)
    shared: list[Any] = []
    if type(tree) is dict and "__root__" in tree:
        for value in tree["__context__"]["shared_objects"]:
            shared.append(_plain(value, shared))
        tree = tree["__root__"]
    example = msgspec.convert(_plain(tree, shared), _Example)
    if example.output is msgspec.UNSET and example.error is None:
        raise ValueError("it has neither an output nor an error")
    # Hashing raises if a value is beyond the limits of what can be stored.
    digest([example.input, None if example.error else example.output, as_key(example.id)])
    return example


def _records(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield each record with its offset.

    A crash may have left half a record, with the next record on the same line.
    """
    offset = 0
    for line in data.split(b"\n"):
        try:
            json.loads(line)
            pieces = [line]
        except (ValueError, RecursionError):
            pieces = _RECORD_START.split(line)
        for piece in pieces:
            if piece.strip():
                yield offset, piece
            offset += len(piece)
        offset += 1


def _read(folder: Storage, found: Imported) -> dict[int, _Example]:
    examples: dict[int, _Example] = {}
    for name in checkpoint_names(folder.list().files):
        data = folder.read(name)
        if not data and name.removeprefix("tmp.") != "checkpoint.jsonl":
            found.torn.append(Damage(name, 0, "an empty file"))
        for offset, record in _records(data):
            try:
                example = _parse(record)
            except (
                ValueError,
                LookupError,
                TypeError,
                RecursionError,
                msgspec.MsgspecError,
            ) as error:
                is_tail = offset + len(record) == len(data) and name.startswith("tmp.")
                damage = Damage(name, offset, f"not a whole record: {error}"[:200])
                (found.torn if is_tail else found.damaged).append(damage)
                continue
            earlier = examples.get(example.id)
            if earlier is None or earlier.error or not example.error:
                examples[example.id] = example
    return examples


def _usage(summary: Any) -> dict[str, float]:
    usage: dict[str, float] = {}
    try:
        for model in summary["uncached"]["breakdown"].values():
            for name in ("prompt_tokens", "completion_tokens"):
                usage[name] = usage.get(name, 0) + model[name]
    except (LookupError, TypeError, AttributeError):
        pass  # Defaults are left out, so an example that used no model has no usage.
    return usage


def _save(checkpointer: PerExampleCheckpointer, example: _Example) -> None:
    output, failure = example.output, None
    if error := example.error:
        output, failure = (
            None,
            DescribedError(Error(error.tag, error.description, error.stacktrace)),
        )
    started, ended = example.start_time, example.end_time
    checkpointer.save(
        example.id,
        Output(output, usage=_usage(example.usage_summary), metadata=example.metadata),
        input=example.input,
        scores=scores_in(example.metric_metadata),
        error=failure,
        started=started,
        seconds=min(max(0, ended - started), 1e8) if started and ended else None,
    )


def import_checkpoints(source: str, out: str, options: StorageOptions) -> list[Imported]:
    """Write each folder of checkpoints as a run under `out`, or as `out` if there is only one."""
    root = open_storage(source, options)
    folders = [f for f, listing in walk(root) if listing and checkpoint_names(listing.files)]
    imported = []
    for folder in folders:
        inside = folder.address.removeprefix(root.address) if folders[1:] else ""
        path = out.rstrip("/") + inside
        found = Imported(folder.label, path, 0, [], [])
        examples = _read(folder, found)
        config = {"evaluation": "@".join(folder.address.split("/")[-2:])}
        with PerExampleCheckpointer(path, config=config, storage_options=options) as checkpointer:
            for number in sorted(examples):
                _save(checkpointer, examples[number])
        imported.append(found._replace(examples=len(examples)))
    return imported
