"""Reads a run's saved steps, so that another example, scorer or run can replay them."""

import re
from collections import defaultdict
from collections.abc import Container, Iterator
from functools import cached_property

from evalckpt.records.encoding import digest
from evalckpt.records.schema import Dataset, Header, Key, Rerun, StepEntry, StepRecord
from evalckpt.store.examples import Slot, slot_of
from evalckpt.store.read.dataset import RecordedDataset
from evalckpt.store.read.headers import headers_of
from evalckpt.store.read.replays import Replays
from evalckpt.store.read.rules import Rules, identity_of

_IDS = [re.compile(rb'%b":"([0-9a-f]{8,64}-\d{1,9})"' % name) for name in (b"call", b"content")]
_LONGEST_MATCH = 100


def content_of(step: StepEntry) -> str:
    """Return the id that a request has when no other step encloses it."""
    return step.content or step.call


def sample_of(record: StepRecord) -> str:
    """Return an id that a reply shares with its copies, and with no other reply."""
    if record.sample:
        return record.sample
    place = [record.key, record.repeat, record.scorer_name, record.call]
    return digest([*place, record.ended, record.seconds, bytes(record.output)])[:16]


class RunSteps:
    """The steps of one run, in all its revisions. Records are read only when they are needed."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.label = rules.index.storage.label
        self.replays = Replays(rules)
        headers = [*headers_of(rules.index), rules.header]
        self.headers: dict[str, Header] = {header.identity: header for header in headers}
        # Each scorer's name and the hash of its config, by its id.
        self.scorers = {
            scorer: (name, header.scorer_parts.get(name, {}).get("config", ""))
            for header in headers
            for name, scorer in header.scorers.items()
        }
        self._index = rules.index

    def of(self, slot: Slot) -> list[StepEntry]:
        """Return all of a slot's steps, whether or not they count."""
        return list(self._index.steps(slot))

    def may_have(self, content: str) -> bool:
        """Whether any step may be for this request. This is far quicker than loading the steps."""
        return content.encode() in self._ids

    @cached_property
    def _ids(self) -> set[bytes]:
        blocks = self._index.files.blocks(_LONGEST_MATCH)
        return {found for block in blocks for pattern in _IDS for found in pattern.findall(block)}

    def best_first(self, steps: list[StepEntry]) -> list[StepEntry]:
        """Sort the steps of the run's present settings first, and each group newest first."""
        present, order = self.rules.header.identity, self._index.order
        return sorted(
            steps, key=lambda s: (identity_of(s) == present, order(s.position)), reverse=True
        )

    def is_discarded(self, step: StepEntry) -> bool:
        slot, of_scorers = slot_of(step.key, step.repeat), bool(step.scorer)
        return step.generation < max(
            self.replays.min_generation(identity_of(step), slot, of_scorers),
            self.replays.highest_min_generation(slot, of_scorers),
        )

    def has_discarded(self, content: str, sample: str) -> bool:
        """Whether a rerun has thrown away this reply, or any copy of it."""
        steps = self._discarded.get(content, ())
        return any(sample_of(self.rules.read(step.position)) == sample for step in steps)

    @cached_property
    def _discarded(self) -> dict[str, list[StepEntry]]:
        found = defaultdict(list)
        reruns = self._index.control_records(Rerun)
        for slot in {slot_of(*target) for _, rerun in reruns for target in rerun.targets}:
            for step in filter(self.is_discarded, self.of(slot)):
                found[content_of(step)].append(step)
        return found

    def has_read_files(self, step: StepEntry, owner: str) -> bool:
        return bool(step.files or (step.reader and self._index.user_files.files_of(owner)))

    def has_damage(self) -> bool:
        return bool(self._index.damage()[0])

    # Examples

    def present_chunks(self) -> list[str]:
        return RecordedDataset(self._index).chunk_names() or []

    def has_only(self, chunks: set[str]) -> bool:
        """Whether every example that the run has had is in one of these chunks."""
        return self._index.chunks.places.keys() <= chunks and not self._index.totals.loose

    def keys(self, without_chunks: Container[str]) -> Iterator[Key]:
        """Yield the keys of every dataset that the run has had, except those of some chunks."""
        chunks = self._index.chunks
        for name in list(chunks.places):
            if name not in without_chunks:
                yield from (example.key for example in chunks.ids(name))
        for loose in list(self._index.totals.loose.values()):
            yield from (example.key for example in loose)

    @cached_property
    def datasets(self) -> list[list[Key]]:
        """The keys of each dataset that the run has had, in order. The latest dataset is first."""
        records = self._index.control_records(Dataset)[::-1]
        return [
            [example.key for name in names for example in self._index.chunks.ids(name)]
            for names in dict.fromkeys(tuple(record.chunks) for _, record in records)
        ]
