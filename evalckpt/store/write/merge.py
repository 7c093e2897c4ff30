"""A new run, made of the results that count in other runs. They are only read."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from evalckpt.errors import BadInput, ConfigMismatch
from evalckpt.fs import Storage
from evalckpt.fs.lock import Lock
from evalckpt.records import code
from evalckpt.records.schema import (
    NULL,
    Attempt,
    Dataset,
    End,
    Head,
    Header,
    OutputHead,
    ScoreRecord,
    Usage,
)
from evalckpt.store import folder
from evalckpt.store.examples import Entry
from evalckpt.store.read.dataset import Known, RecordedDataset, to_chunks
from evalckpt.store.read.identity import differences, is_same
from evalckpt.store.read.index import Index, slot_of
from evalckpt.store.read.rules import Rules
from evalckpt.store.write.journal import Journal


class _Found(NamedTuple):
    rules: Rules
    head: Head


def _name(rules: Rules) -> str:
    return rules.index.storage.label


def _header(runs: Sequence[Rules]) -> Header:
    first = runs[0].header
    scorers = dict(first.scorers)
    for rules in runs[1:]:
        lines = [] if is_same(first, rules.header) else differences(first, rules.header)
        lines += [
            f"scorer: {name} (changed)"
            for name, fingerprint in rules.header.scorers.items()
            if not code.matches(scorers.setdefault(name, fingerprint), fingerprint)
        ]
        if lines:
            listed = "".join(f"  {line}\n" for line in lines)
            raise ConfigMismatch(
                f"{_name(runs[0])} and {_name(rules)} were made with different settings:\n{listed}"
                "Resume them with the same settings first, or see how they differ with `compare`."
            )
    accepts = dict.fromkeys(name for rules in runs for name in rules.header.accepts)
    repeats = max(rules.header.repeats or 0 for rules in runs) or None
    return replace(first, accepts=list(accepts), scorers=scorers, repeats=repeats, lock="all")


def _dataset(runs: Sequence[Rules]) -> tuple[list[Entry], bool]:
    """Every example of any run, and whether all have seen the end of theirs."""
    known: Known = {}
    datasets = [RecordedDataset(rules.index) for rules in runs]
    for rules, dataset in zip(runs, datasets, strict=True):
        for entry in dataset:
            if known.setdefault(entry[0], entry) != entry:
                raise BadInput(
                    f"The example {entry[0]!r:.80} is different in {_name(rules)} and in a run "
                    "before it. Resume them on the same dataset first."
                )
    return list(known.values()), all(dataset.ended for dataset in datasets)


def _best(runs: Sequence[Rules], entry: Entry, repeat: int) -> _Found | None:
    """What a rerun in any of the runs has replaced stays out. Then the fullest result wins."""
    key, content, whole = entry
    slot = slot_of(key, repeat)
    floor = max(rules.generation(slot) for rules in runs) if runs[1:] else 0
    found = [
        _Found(rules, head)
        for rules in runs
        if (head := rules.head(slot, content))
        and head.generation >= floor
        and rules.index.blobs.are_sound(head.blobs)
    ]

    def fullness(one: _Found) -> tuple[bool, bool, int]:
        marks = one.rules.marks(one.head, whole or content).values()
        is_current = one.head.identity.startswith(one.rules.header.identity)
        return type(one.head) is OutputHead, is_current, sum(not mark.failed for mark in marks)

    return max(found, key=fullness, default=None)


class _Copier:
    def __init__(self, index: Index, header: Header) -> None:
        self._index = index
        self._header = header
        self._ids = 0
        self.journal = Journal(index, header, dry_run=False)

    def _identity(self, rules: Rules, stamp: str) -> str:
        """Two Pythons may spell one identity differently."""
        return stamp.replace(rules.header.identity, self._header.identity)

    def _blobs(self, rules: Rules, names: list[str] | None) -> None:
        for name in names or ():
            if not self._index.blobs.is_durable(name):
                self._index.blobs.put({name: rules.index.blobs.read(name)})

    def result(self, found: _Found, entry: Entry) -> None:
        (rules, head), (key, content, whole) = found, entry
        record = rules.index.read(head.position)
        self._ids += 1
        record.id, record.identity = self._ids, self._identity(rules, head.identity)
        record.hash, record.whole, record.loose = content, whole, False
        holder = rules.input_record(head, whole or content)
        if holder and rules.index.blobs.are_sound(holder.input_blobs):
            source = record if holder is head else rules.index.read(holder.position)
            record.input, record.input_blobs = source.input, holder.input_blobs
        else:  # A resume will see that no record holds the example, and save it.
            record.input, record.input_blobs, record.whole = NULL, None, "unknown"
        self._blobs(rules, (record.blobs or []) + (record.input_blobs or []))
        self.journal.append(record)
        for name, mark in rules.marks(head, whole or content).items():
            score = ScoreRecord(0, key, name, "", mark.value, head.repeat)
            score = rules.index.read(mark.position) if mark.position else score
            score.of, score.scorer, score.generation = record.id, self._header.scorers[name], 0
            score.whole = "" if record.whole == whole else whole or content
            self.journal.append(score)

    def steps(self, runs: Sequence[Rules], entry: Entry, repeat: int) -> None:
        """Of one run only: another's may have gone down another path."""
        key, content, _ = entry
        floor = max(rules.generation(slot_of(key, repeat)) for rules in runs)
        rules = max(runs, key=lambda rules: len(rules.steps(key, repeat, content)))
        for step in rules.steps(key, repeat, content).values():
            if step.generation >= floor and rules.index.blobs.are_sound(step.blobs):
                record = rules.index.read(step.position)
                record.identity = self._identity(rules, step.identity)
                self._blobs(rules, step.blobs)
                self.journal.append(record)

    def spending(self, runs: Sequence[Rules]) -> None:
        """Carry over what each writer paid, once, even if several runs hold copies of its work."""
        own = self.journal.writer.id
        copied = {name: -amount for name, amount in self._index.usage[own].items()}
        self._charge("", -self._index.seconds[own], copied)  # Copying cost nothing.
        indexes = [rules.index for rules in runs]
        for payer in dict.fromkeys(p for index in indexes for p in [*index.seconds, *index.usage]):
            copies = [(index.seconds[payer], index.usage[payer]) for index in indexes]
            self._charge(payer, *max(copies, key=lambda copy: (copy[0], sum(copy[1].values()))))

    def _charge(self, payer: str, seconds: float, usage: Usage) -> None:
        if seconds or any(usage.values()):
            identity = self._header.identity
            self.journal.append(Attempt(identity, "", "", 0, seconds, usage, True, payer))


def merge(out: Storage, runs: Sequence[Rules]) -> None:
    header = _header(runs)
    entries, ended = _dataset(runs)
    inside = any(f"{out.address}/".startswith(f"{r.index.storage.address}/") for r in runs)
    if inside or any(out.list()):
        raise BadInput(f"{out.label} is in use. Merge into a new folder, outside the runs.")
    for rules in runs:  # in bulk, since a bucket answers slowly
        if rules.index.has_blobs:
            heads = rules.index.heads.values()
            rules.index.blobs.check(name for head in heads for name in head.blobs or ())
    folder.write_marker(out)
    lock, copier, end = Lock(out, header.lock), _Copier(Index(out), header), None
    try:
        chunks = to_chunks(entries)
        copier.journal.steer(
            *chunks, Dataset(0, [c.id for c in chunks], len(entries), ended, ended)
        )
        for entry in entries:
            saved = max(rules.index.repeats.get(entry[0], 1) for rules in runs)
            for repeat in range(header.repeats or saved):
                if found := _best(runs, entry, repeat):
                    copier.result(found, entry)
                if not found or type(found.head) is not OutputHead:
                    copier.steps(runs, entry, repeat)
        copier.spending(runs)
        end = End(0)
    finally:
        try:
            copier.journal.close(end)
        finally:
            lock.release()
