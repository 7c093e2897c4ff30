"""What is left to do: a function of the dataset and the recovered state."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct

from evalckpt.records.schema import ErrorHead, Head, Key, OutputHead
from evalckpt.store.examples import Entry, clone
from evalckpt.store.read.index import IDENTITY_DIGITS, Slot, slot_of
from evalckpt.store.read.rules import Rules
from evalckpt.text import brief, count

SUSPECT_DEATHS = 2  # in flight at this many deaths, an example runs last and alone
GUILTY_DEATHS = 2  # and after this many more, alone, it is set aside

NEW = "new"
FAILED = "failed before"


class Job(Struct, gc=False):
    """The work that one repeat of one example needs."""

    key: Key
    hash: str
    whole: str  # "" where it is the same as `hash`
    repeat: int
    scorers: tuple[str, ...]
    generation: int = 0
    reason: str = NEW
    head: Head | None = None  # the saved output, if the task need not be called
    lacks_input: bool = False  # whether no record holds the example as it is now
    deaths: int = 0
    deaths_alone: int = 0
    loose: bool = False
    row: int = 0
    example: Any = None
    copy: Any = clone  # or a quicker way, once the example is known to be flat


class Planner:
    """Turns examples into jobs, and keeps a tally of what it decided and why."""

    def __init__(self, rules: Rules, scorers: Iterable[str], retry_errors: bool) -> None:
        self.kept: list[tuple[Head, str]] | None = None  # If a list, gets what needs no job.
        self.selected = 0
        self._rules = rules
        self._index = rules.index
        self._scorers = tuple(scorers)
        self._retry_errors = retry_errors
        self._new = self._reused = self._left_failed = 0
        self._calls: Counter[str] = Counter()
        self._scorings: Counter[str] = Counter()

    def job(self, entry: Entry, repeat: int) -> Job | None:
        key, content, whole = entry
        slot = (key, repeat) if repeat else key
        self.selected += 1
        if not (slot in self._index.heads or self._index.flights or self._rules.has_reruns):
            self._new += 1
            return Job(key, content, whole, repeat, self._scorers)
        head = self._rules.head(slot, content)
        job: Job | None
        if head is None:
            job = self._call(entry, repeat, slot, self._why_unanswered(slot, content))
        elif isinstance(head, ErrorHead):
            retry = self._retry_errors and not head.set_aside
            job = self._call(entry, repeat, slot, FAILED) if retry else None
            self._left_failed += not retry
        elif not self._index.blobs.are_sound(head.blobs):
            job = self._call(entry, repeat, slot, "damaged")
            job.generation += 1  # Otherwise the first output would still win.
        else:
            job = self._scoring(entry, head)
        if job is None:
            if self.kept is not None and head:
                self.kept.append((head, whole or content))
        elif self._index.flights:
            deaths = self._rules.deaths(slot, content)
            job.deaths, job.deaths_alone = len(deaths), sum(flight.alone for flight in deaths)
        return job

    def _why_unanswered(self, slot: Slot, content: str) -> str:
        if slot not in self._index.heads:
            return NEW
        identities = self._rules.identities
        ours = [h for h in self._index.chain(slot) if h.identity[:IDENTITY_DIGITS] in identities]
        if not ours:
            return "with new settings"
        return "to rerun" if any(head.hash == content for head in ours) else "edited"

    def _call(self, entry: Entry, repeat: int, slot: Slot, reason: str) -> Job:
        self._calls[reason] += 1
        return Job(*entry, repeat, self._scorers, self._rules.generation(slot), reason)

    def _scoring(self, entry: Entry, head: Head) -> Job | None:
        self._reused += 1
        whole = entry[2] or entry[1]
        marks = self._rules.marks(head, whole)
        scorers = tuple(
            name
            for name in self._scorers
            if (mark := marks.get(name)) is None
            or (mark.failed and self._retry_errors and not mark.set_aside)
        )
        holder = self._rules.input_record(head, whole)
        lacks_input = holder is None or not self._index.blobs.are_sound(holder.input_blobs)
        if not scorers and not lacks_input:
            return None
        self._scorings.update(scorers)
        return Job(*entry, head.repeat, scorers, head.generation, "", head, lacks_input)

    def describe(self) -> str:
        """One line: what is reused, what will run, and why."""
        calls = self._calls + Counter({NEW: self._new})
        reasons = ", ".join(f"{n:,} {reason}" for reason, n in calls.items())
        parts = [
            f"{count(self._reused, 'output')} to reuse",
            f"{calls.total():,} to run" + (f" ({reasons})" if reasons else ""),
        ]
        if self._scorings:
            scorers = ", ".join(f"{brief(name)} on {n:,}" for name, n in self._scorings.items())
            parts.append(f"saved outputs to score ({scorers})")
        if self._left_failed:
            parts.append(f"{self._left_failed:,} left as failed")
        return ", ".join(parts)


def blobs_relied_on(rules: Rules, entries: Iterable[Entry], repeats: int) -> Iterator[str]:
    for key, content, whole in entries:
        for repeat in range(repeats):
            head = rules.head(slot_of(key, repeat), content)
            if type(head) is OutputHead:
                yield from rules.blobs(head, whole or content)


def finished_reruns(rules: Rules, dataset: dict[Key, Entry]) -> list[str]:
    """The open reruns that have nothing pending any more."""

    def is_pending(key: Key, repeat: int, scores_only: bool) -> bool:
        if key not in dataset or repeat >= (rules.header.repeats or 1):
            return False
        _, content, whole = dataset[key]
        head = rules.head(slot_of(key, repeat), content)
        if scores_only and type(head) is OutputHead:
            return len(rules.marks(head, whole or content)) < len(rules.header.scorers)
        return head is None

    unfinished = {
        rerun.id
        for rerun in rules.open_reruns
        if any(is_pending(key, repeat, rerun.scores_only) for key, repeat in rerun.targets)
    }
    return sorted({rerun.id for rerun in rules.open_reruns} - unfinished)
