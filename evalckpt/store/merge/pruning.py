"""Copies a run, or a folder of runs, without its older revisions or without some examples.

A prune is a merge of one run that leaves things out. The copy is built from records, and none of
the original's files is copied, so what is left out is in no blob, snapshot or control record.
"""

import json
import os
from collections.abc import Collection, Iterator
from typing import NamedTuple

from evalckpt.errors import BadInput, NotARun
from evalckpt.fs import Storage
from evalckpt.records.schema import Rerun
from evalckpt.store import folder
from evalckpt.store.examples import key_of, slot_of
from evalckpt.store.merge.earlier_keys import EarlierKeys
from evalckpt.store.merge.merging import write_copy
from evalckpt.store.merge.plan import MergePlan
from evalckpt.store.merge.selection import Pruned, without_keys
from evalckpt.store.read.headers import headers_of
from evalckpt.store.read.rules import identity_of
from evalckpt.store.read.run_reader import RunReader
from evalckpt.store.read.view import View
from evalckpt.store.write.inbox import Inbox
from evalckpt.text import brief, count


class PrunedRun(NamedTuple):
    """A run and its pruned copy."""

    original: View
    copy: View
    warnings: list[str]  # about what the copy may still hold of the forgotten examples
    is_only_changed: bool  # whether a forgotten key was taken out of the recorded `--only`


def prune(
    source: Storage, out: Storage, keep: int | None, forget: Collection[str]
) -> Iterator[PrunedRun]:
    """Copy each run under `source` to the same place under `out`."""
    if folder.is_inside(out, source):
        raise BadInput(f"{out.label} is inside {source.label}. Prune into a new folder outside it.")
    if ("://" not in out.address and os.path.lexists(out.address)) or any(out.list()):
        raise BadInput(f"{out.label} exists already, and is untouched. Prune into a new folder.")
    runs = [source] if folder.is_run(source) else list(folder.candidates(source, folder.MARKERS))
    if not runs:
        raise NotARun(f"{source.label} is not a run, and has no runs in it. Check the path.")
    suite = _suite_settings(source, forget)
    _check_keys(source, runs, forget)
    for run in runs:
        name = run.address.removeprefix(source.address).replace(os.sep, "/").strip("/")
        view, copy = RunReader(run).view(), out.child(name) if name else out
        yield _prune_run(view, copy, keep, forget)
    if suite:  # Written last, since resuming a partial copy would pay again for missing runs.
        out.put(folder.SUITE, suite)


def _prune_run(view: View, out: Storage, keep: int | None, forget: Collection[str]) -> PrunedRun:
    earlier = EarlierKeys(view) if forget else None
    forgotten = {*forget, *(earlier.linked_to(forget) & earlier.all if earlier else ())}
    selection = Pruned(view, keep, forgotten)
    write_copy(out, MergePlan([view], selection))
    _copy_inbox(view, out, selection)
    copy, warnings = RunReader(out).view(), list[str]()
    if earlier:
        warnings += _key_warnings(copy, earlier, forget)
        warnings += _watch_warnings(copy, selection)
    launches = [header.launch for header in headers_of(view.rules.index)][-1:]
    return PrunedRun(view, copy, warnings, without_keys(launches, forgotten) != launches)


def _listed(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:5]) + (", ..." if len(names) > 5 else "")


def _key_warnings(copy: View, earlier: EarlierKeys, forget: Collection[str]) -> Iterator[str]:
    remaining = _keys_of(copy)
    if linked := earlier.linked_to(forget) & remaining:
        yield (
            f"{copy.label} still has {_listed(linked)}, for which the task made the same request "
            "as for a forgotten example. If it is the same example, prune again and forget it too."
        )
    of_others = earlier.linked_to(earlier.present - set(forget))
    if unknown := (earlier.all & remaining) - of_others:
        yield (
            f"{copy.label} still has {count(len(unknown), 'earlier key')} of examples that were "
            f"edited or removed: {_listed(unknown)}. A forgotten example may be among them, since "
            "without `key` an edit gives it a new key. If so, prune again and forget that key too."
        )


def _watch_warnings(copy: View, selection: Pruned) -> Iterator[str]:
    names = {
        name
        for header in headers_of(copy.rules.index)
        for parts in (header.watched, *header.scorer_parts.values())
        for name in parts
    }
    if kept := set(filter(selection.is_file_of_forgotten, names)):
        yield (
            f"{copy.label} still has the name of {_listed(kept)}, which may belong to a forgotten "
            "example. Names that were given to `watch` stay, since a resume compares them."
        )


def _suite_settings(source: Storage, forget: Collection[str]) -> bytes:
    if folder.SUITE not in source.list().files:
        return b""
    try:
        settings = json.loads(source.read(folder.SUITE))
    except ValueError as error:
        raise BadInput(
            f"{source.label}/{folder.SUITE} cannot be read ({error}). Repeat the same "
            "`evalckpt run` to write it again, or prune the runs one by one."
        ) from None
    return json.dumps(without_keys(settings, forget), indent=2).encode() + b"\n"


def _keys_of(view: View) -> set[str]:
    """Return the key of every example that the run has ever had, as text."""
    index = view.rules.index
    saved = index.all
    slots = [*saved.results, *saved.steps, *saved.requests, *saved.attempts, *saved.examples]
    slots += (target for _, rerun in index.control_records(Rerun) for target in rerun.targets)
    slots += (one.key for name in index.chunks.places for one in index.chunks.ids(name))
    return {str(key_of(slot)) for slot in (*slots, *view.rules.labels)}


def _check_keys(source: Storage, runs: list[Storage], forget: Collection[str]) -> None:
    """Refuse a key that no run has. Every run is opened, so a bad one stops the prune early."""
    unknown, samples = set(forget), list[str]()
    for run in runs if forget or runs[1:] else ():
        keys = _keys_of(RunReader(run).view())
        unknown -= keys
        samples = samples or sorted(keys - {""})[:5]
    if unknown:
        raise BadInput(
            f"{source.label} has no key {brief(', '.join(map(repr, sorted(unknown))), 200)}, so "
            f"nothing was written. Give whole keys, such as: {brief(', '.join(samples), 200)}."
        )


def _copy_inbox(view: View, out: Storage, selection: Pruned) -> None:
    """Copy the steps that workers had finished, and that a killed driver had not yet logged."""
    for name, step in Inbox(view.storage).everything():
        if step is not None:
            record = step.record
            slot = slot_of(record.key, record.repeat)
            is_logged = any(one.id == record.id for one in view.rules.index.steps(slot))
            if selection.has_work(identity_of(record), slot) and not is_logged:
                Inbox(out).put(name, step)


def size_of(storage: Storage) -> int:
    """Return the number of bytes in a run's folder."""
    listing = storage.list()
    inner = (size for name in listing.folders for size in storage.list(name).files.values())
    return sum(listing.files.values()) + sum(inner)
