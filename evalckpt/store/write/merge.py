"""A new run, made of all that still counts in other runs, its parts. They are only read.

The order of the parts changes nothing. Work under earlier settings and scorers is carried over
too, so the new run costs no call that a part had paid for. What a rerun replaced stays behind.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from typing import Any

from msgspec.structs import replace

from evalckpt.errors import BadInput, ConfigMismatch
from evalckpt.fs import Storage
from evalckpt.fs.lock import Lock
from evalckpt.records.schema import FORMAT, IDENTITY_DIGITS, End, Header
from evalckpt.store import folder
from evalckpt.store.examples import ExampleId
from evalckpt.store.ids import Ids
from evalckpt.store.read.dataset import Columns, Known, RecordedDataset
from evalckpt.store.read.headers import headers_of
from evalckpt.store.read.index import Index
from evalckpt.store.read.rules import Rules
from evalckpt.store.read.view import View, changed_scorers, settings_differences
from evalckpt.store.write.copier import Copier
from evalckpt.store.write.snapshots import Snapshots


def _header(parts: Sequence[View]) -> Header:
    first = parts[0].header
    for one, other in combinations(parts, 2):
        lines = settings_differences(one, other)
        lines += [f"scorer: {name} (changed)" for name in changed_scorers(one, other)]
        if lines:
            listed = "".join(f"  {line}\n" for line in lines)
            raise ConfigMismatch(
                f"{one.label} and {other.label} were made with different "
                f"settings:\n{listed}"
                "Resume them with the same settings first, or see how they differ with `compare`."
            )
    owners = {name: p.header for p in reversed(parts) for name in p.header.scorers}
    scorers = {name: owners[name].scorers[name] for p in parts for name in p.header.scorers}
    scorer_parts = {n: h.scorer_parts[n] for n, h in owners.items() if n in h.scorer_parts}
    accepts = dict.fromkeys(name for part in parts for name in part.header.accepts)
    repeats = max(part.header.repeats or 0 for part in parts) or None
    merged = replace(first, format=FORMAT, accepts=list(accepts), repeats=repeats, lock="all")
    merged.lower_is_better = sorted({n for part in parts for n in part.header.lower_is_better})
    replays = list(dict.fromkeys(name for part in parts for name in part.header.replays))
    return replace(merged, scorers=scorers, scorer_parts=scorer_parts, replays=replays)


def _earlier_headers(parts: Sequence[View], present: Header) -> list[Header]:
    """One for each identity, so that a return to its settings finds its work.

    The present one is among them only if that keeps its number as a revision.
    """
    found: dict[str, Header] = {}
    for part in parts:
        for identity, header in {h.identity: h for h in headers_of(part.rules.index)}.items():
            kept = found.setdefault(identity, replace(header, lock="all"))
            kept.accepts = [name for name in kept.accepts if name in header.accepts]
    current = {part.header.identity for part in parts}
    named = {present.identity if name in current else name: h for name, h in found.items()}
    headers = [replace(present) if name == present.identity else h for name, h in named.items()]
    return headers[:-1] if headers and headers[-1].identity == present.identity else headers


def _dataset(parts: Sequence[View]) -> tuple[list[ExampleId], bool]:
    """Every example of any part, and whether all have seen the end of theirs."""
    known: Known = {}
    datasets = [RecordedDataset(part.rules.index, part.last_writer) for part in parts]
    for part, dataset in zip(parts, datasets, strict=True):
        for example in dataset:
            if known.setdefault(example.key, example) != example:
                raise BadInput(
                    f"The example {example.key!r:.80} is different in {part.storage.label} and "
                    "in another of the runs. Resume them on the same dataset first."
                )
    return list(known.values()), all(dataset.ended for dataset in datasets)


def _columns(parts: Sequence[View], ids: list[ExampleId]) -> Columns:
    keys, known = {one.key for one in ids}, dict[ExampleId, dict[str, Any]]()
    for part in parts:
        known |= RecordedDataset(part.rules.index).fields(keys)
    names = dict.fromkeys(name for fields in known.values() for name in fields)
    return {name: [known.get(one, {}).get(name) for one in ids] for name in names}


def _by_identity(parts: Sequence[View], header: Header) -> dict[str, list[Rules]]:
    """For each identity of the new run, the rules that pick its records out of each part."""
    found: dict[str, list[Rules]] = defaultdict(list)
    for part in parts:
        index, own = part.rules.index, part.header
        stamps = [stamp for stamps in index.totals.stamps.values() for stamp in stamps]
        identities = [h.identity for h in headers_of(index)] + stamps + own.accepts
        for identity in dict.fromkeys(name[:IDENTITY_DIGITS] for name in identities):
            # What one part restarted from must not pass because another part kept it.
            if identity in part.rules.identities or identity not in header.accepts:
                # Two Pythons may spell the present identity differently.
                name = header.identity if identity == own.identity else identity
                found[name].append(Rules(index, replace(own, identity=identity, accepts=[])))
    return found


def merge(out: Storage, runs: Sequence[View]) -> None:
    _header(runs)  # A refusal names the runs in the order in which they were given.
    parts = sorted(runs, key=lambda part: part.storage.address)
    header = _header(parts)
    ids, ended = _dataset(parts)
    inside = any(f"{out.address}/".startswith(f"{part.storage.address}/") for part in parts)
    if inside or any(out.list()):
        raise BadInput(f"{out.label} is in use. Merge into a new folder, outside the runs.")
    indexes = [part.rules.index for part in parts]
    for part in parts:
        part.verify()  # in bulk, since a bucket answers slowly
    folder.write_marker(out)
    lock, end = Lock(out, header.lock), None
    index = Index(out)
    copier = Copier(index, [*_earlier_headers(parts, header), header], ids)
    try:
        copier.journal.record_dataset(Ids(ids), _columns(parts, ids), ended, ended)
        copier.copy_files([part.rules for part in parts])
        for identity, sources in _by_identity(parts, header).items():
            copier.copy_work(identity, sources)
        copier.copy_open_batches([part.rules for part in parts])
        copier.copy_limits_on_lending(indexes)
        copier.copy_spending(indexes)
        copier.copy_metrics(parts)
        finished = {n for one in indexes for old in one.ends().values() for n in old.finished}
        end = End(0, sorted(finished))
    finally:
        try:
            copier.journal.close(end)
            if end:
                Snapshots(index, copier.journal).take()
        finally:
            lock.release()
