"""The rules that decide which records count under one set of settings. Nothing here writes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from functools import cached_property
from typing import Any

from msgspec import Raw

from evalckpt.compat import format1
from evalckpt.records.schema import (
    IDENTITY_DIGITS,
    NULL,
    Attempt,
    ErrorEntry,
    ExampleEntry,
    Header,
    InFlight,
    OutputEntry,
    Rerun,
    ResultEntry,
    ScoreEntry,
    ScoreValue,
    StepRecord,
)
from evalckpt.store.examples import ExampleId, Slot, slot_of
from evalckpt.store.index.index import Index
from evalckpt.store.index.label_files import Labels

# Whose records are accepted, and from which generation on. A key is an identity, or for scores
# the pair of a scorer's name and fingerprint.
Accepted = Mapping[Any, int]


class Rejection(Enum):
    """Why a record does not count. Each value is a phrase for users."""

    OTHER_SETTINGS = "made with other settings"
    OTHER_INPUT = "made for other input"
    RERUN = "discarded by a rerun"
    EDITED_FILE = "a file that it read was edited"
    ATTEMPT_ENDED = "the attempt that made it failed or finished"


class Discarded(Enum):
    """The kinds of saved work that a rerun can discard."""

    RESULTS = 1
    SCORES = 2
    TASK_STEPS = 3
    SCORER_STEPS = 4  # also the scores that an update could take over


def _discards(rerun: Rerun, identity: str, work: Discarded) -> bool:
    is_target = identity in rerun.identities
    if work is Discarded.RESULTS:
        return is_target and not rerun.scores_only
    if work is Discarded.SCORES:
        return is_target and rerun.scores_only
    if work is Discarded.TASK_STEPS:
        return (is_target and not rerun.scores_only) or identity in rerun.steps_of
    return is_target or identity in rerun.scores_of


def identity_of(record: Any) -> str:
    """Return the identity of the settings that a record was made with."""
    identity: str = record.identity[:IDENTITY_DIGITS]
    return identity


def stamp_of(header: Header) -> str:
    """Return what a writer puts on its records to say which settings they were made with."""
    return f"{header.identity}.{header.variant}" if header.variant else header.identity


def has_given_up(entry: ResultEntry) -> bool:
    return type(entry) is ErrorEntry and entry.gave_up


def is_final(entry: ResultEntry) -> bool:
    """Return whether a result is never attempted again: a sound output, or a task's giving up."""
    return (type(entry) is OutputEntry and not entry.outage) or has_given_up(entry)


def score_entries_of(entry: ResultEntry) -> Iterator[ScoreEntry]:
    """Yield every score that an output has had, the newest first."""
    score = entry.score_entries
    while score is not None:
        yield score
        score = score.older


def _beats_newer(score: ScoreEntry, newer: ScoreEntry) -> bool:
    """Among sound scores of one generation the first counts, and among others the last."""
    if score.rank != newer.rank:
        return score.rank > newer.rank
    return not (score.failed or score.outage) and score.generation >= newer.generation


Scores = dict[str, ScoreValue]


class Pending(ResultEntry):
    """Stands in for the result of a slot that no record answers yet."""


STATUS: dict[type[ResultEntry], str] = {
    OutputEntry: "done",
    ErrorEntry: "failed",
    Pending: "pending",
}


def given_scores(entry: ResultEntry, whole: str) -> Scores:
    """Return the scores that were given to `save`, unless the example was edited since."""
    return entry.scores if entry.scores and entry.whole in ("", whole) else {}


def flatten(entry: ResultEntry, score_entries: dict[str, ScoreEntry], whole: str) -> Scores:
    """Return an output's scores by name. A scorer's dict gives `<scorer>.<member>` for each."""
    scores = dict(given_scores(entry, whole))
    for name, score in score_entries.items():
        if isinstance(score.value, dict):
            scores.update((f"{name}.{member}", value) for member, value in score.value.items())
        elif not score.failed:
            scores[name] = score.value
    return scores


class Rules:
    """Picks the records that count under the settings in one header."""

    def __init__(self, index: Index, header: Header, labels: Labels | None = None) -> None:
        self.index = index  # Only the store may use the index.
        self.header = header
        self.labels = index.label_files.labels if labels is None else labels
        self.read, self.read_blob = index.read, index.blobs.read
        self.unlogged: Mapping[Slot, list[StepRecord]] = {}  # See `UnloggedSteps`.
        self.are_intact = index.blobs.are_intact
        self.stamp = stamp_of(header)
        self.identities = [header.identity, *header.accepts]  # in order of preference
        self._without_reruns = dict.fromkeys(self.identities, 0)
        self._ended = index.ends()
        self.format1_chat_writers = format1.chat_writers(index.control_records(Header))
        self.load_reruns()

    def rejection(
        self, record: Any, wanted_hash: str, accepted: Accepted, output: ResultEntry | None = None
    ) -> Rejection | None:
        """Return why a record does not count, or `None` if it does.

        `wanted_hash` is the example's input hash. For a score it is the hash of the whole example,
        and `output` is the output that was scored.
        """
        if output is None:
            made_for, min_generation = record.hash, accepted.get(record.identity[:IDENTITY_DIGITS])
        else:
            made_for = record.whole or output.whole
            min_generation = accepted.get((record.name, record.scorer))
        if min_generation is None:
            return Rejection.OTHER_SETTINGS
        if made_for != wanted_hash:
            return Rejection.OTHER_INPUT
        if record.generation < min_generation:
            return Rejection.RERUN
        files = getattr(record, "files", None)
        if files and not self.index.user_files.holds(files):
            return Rejection.EDITED_FILE
        return None

    def summary(self) -> list[Any]:
        """Return all that the result table's rows depend on, except examples and users' files."""
        header = self.header
        settings = [self.stamp, self.identities, header.scorers, header.repeats]
        reruns = [(writer, rerun.order) for writer, rerun in self._reruns]
        return [*settings, reruns, sorted(self.index.lost), sorted(self.format1_chat_writers)]

    # Reruns

    def load_reruns(self) -> None:
        """Take in the reruns that are on record. Call this again after recording another."""
        self._reruns = self.index.control_records(Rerun)
        vars(self).pop("_reruns_by_slot", None)
        finished = {name for end in self._ended.values() for name in end.finished}
        ours = [r for _, r in self._reruns if not set(r.identities).isdisjoint(self.identities)]
        self.has_reruns = any(not rerun.scores_only for rerun in ours)
        self.has_rescores = any(rerun.scores_only for rerun in ours)
        self.open_reruns = [
            rerun
            for rerun in ours
            if rerun.id not in finished and rerun.identities[0] == self.header.identity
        ]

    @cached_property
    def _reruns_by_slot(self) -> dict[Slot, list[Rerun]]:
        found = defaultdict(list)
        for _, rerun in self._reruns:
            for target in rerun.targets:
                found[slot_of(*target)].append(rerun)
        return found

    def reruns_of(self, slot: Slot) -> Iterable[Rerun]:
        return self._reruns_by_slot.get(slot, ())

    def min_generation(self, identity: str, slot: Slot, work: Discarded) -> int:
        """Return the generation below which reruns have discarded an identity's work on a slot."""
        generation = 0
        for rerun in self.reruns_of(slot):
            if rerun.generation > generation and _discards(rerun, identity, work):
                generation = rerun.generation
        return generation

    def highest_min_generation(self, slot: Slot, of_scores: bool = False) -> int:
        """Return the highest `min_generation` of a slot's results, or scores, in these settings."""
        work = Discarded.SCORES if of_scores else Discarded.RESULTS
        return max(self.min_generation(identity, slot, work) for identity in self.identities)

    def voided_slots(self) -> list[Slot]:
        """Return the slots whose results a rerun has discarded."""
        return [slot for slot in self._reruns_by_slot if self.highest_min_generation(slot)]

    # Outputs and errors

    def accepted(self, slot: Slot) -> Accepted:
        """Return the identities whose work on a slot counts, each with its lowest generation."""
        if not self.has_reruns:
            return self._without_reruns
        work = Discarded.RESULTS
        return {identity: self.min_generation(identity, slot, work) for identity in self.identities}

    def is_untouched(self, slot: Slot) -> bool:
        """Return whether a slot has no result, crash or rerun that planning must consider."""
        index = self.index
        return not (
            slot in index.of(slot).results or slot in index.totals.flights or self.has_reruns
        )

    def entry(self, slot: Slot, input_hash: str) -> ResultEntry | None:
        """Return the output or error that answers a slot of the example with this input hash."""
        valid, accepted = [], self.accepted(slot)
        entry = self.index.of(slot).results.get(slot)
        while entry is not None:
            if self.rejection(entry, input_hash, accepted) is None:
                valid.append(entry)
            entry = entry.older
        if len(valid) > 1:
            return self._best(valid)
        return valid[0] if valid else None

    def _best(self, results: list[ResultEntry]) -> ResultEntry:
        best: dict[str, ResultEntry] = {}
        for entry in sorted(results, key=lambda entry: self.index.order(entry.position)):
            rival = best.setdefault(identity_of(entry), entry)
            # A later generation wins. Within one, the first final result does, or the last error.
            if entry.generation > rival.generation or (
                entry.generation == rival.generation and not is_final(rival)
            ):
                best[identity_of(entry)] = entry
        ranked = [best[identity] for identity in self.identities if identity in best]
        return next(filter(is_final, ranked), ranked[0])

    def rejections(self, slot: Slot, input_hash: str) -> list[Rejection | None]:
        """Return why each of a slot's outputs and errors does not count, the newest first."""
        accepted = self.accepted(slot)
        return [self.rejection(entry, input_hash, accepted) for entry in self.index.chain(slot)]

    def history(self, slot: Slot) -> list[ResultEntry]:
        """Return a slot's outputs and errors under these settings, whether or not they count."""
        return [entry for entry in self.index.chain(slot) if identity_of(entry) in self.identities]

    def has_failed(self, slot: Slot, input_hash: str) -> bool:
        """Return whether the task has failed on a slot under these settings, since any rerun."""
        failures: list[ResultEntry | Attempt] = [
            entry for entry in self.index.chain(slot) if type(entry) is ErrorEntry
        ]
        attempts = (attempt for attempt, _ in self.index.of(slot).attempts.get(slot, ()))
        failures += (a for a in attempts if not a.scorer and (a.failed or not a.keep_steps))
        return any(not self.rejection(one, input_hash, self.accepted(slot)) for one in failures)

    def is_retried(self, entry: ResultEntry) -> bool:
        """Return whether a result came only after a failed attempt."""
        slot = slot_of(entry.key, entry.repeat)
        slots = self.index.of(slot)
        if slots.results[slot].older is None and slot not in slots.attempts:
            return entry.retried
        return entry.retried or self.has_failed(slot, entry.hash)

    def writer_of(self, entry: ResultEntry) -> Any:
        return self.index.files.writer(entry.position)

    def is_earlier_work(self, entry: ResultEntry | ScoreEntry) -> bool:
        """Return whether an output or a score was first written in format 1 or 2."""
        writer = entry.writer if isinstance(entry, ScoreEntry) else self.writer_of(entry)
        if (header := self.earlier_writers.get(writer)) is None:
            return False
        if not header.has_earlier_work:
            return True
        return bool(entry.position and self.read(entry.position).is_earlier_work)

    @cached_property
    def earlier_writers(self) -> dict[Any, Header]:
        """The headers of the writers of formats 1 and 2, and of the merges of their work."""
        headers = self.index.control_records(Header)
        return {writer: h for writer, h in headers if h.format < 3 or h.has_earlier_work}

    def is_cut_off(self, entry: ResultEntry) -> bool:
        """Return whether the token limit ended an output's last reply."""
        if self.format1_chat_writers and self.writer_of(entry) in self.format1_chat_writers:
            return format1.is_cut_off(self.read(entry.position))
        return entry.cut_off

    def changed_models(self) -> dict[str, list[str]]:
        """Return the requested models whose replies have named several models, with those names."""
        found: dict[str, dict[str, None]] = defaultdict(dict)
        for (identity, model), names in list(self.index.totals.served.items()):
            if identity in self.identities:
                found[model] |= dict.fromkeys(names)
        return {model: list(names) for model, names in found.items() if len(names) > 1}

    def files_read(self, slot: Slot) -> set[str]:
        """Return the names of the files that a slot's results, scores and steps were made from."""
        records: list[Any] = [*self.history(slot), *self.index.of(slot).steps.get(slot, ())]
        for entry in self.history(slot):
            records += score_entries_of(entry)
        return {name for record in records for name in record.files or ()}

    def generation(self, slot: Slot) -> int:
        """Return the generation that new work on a slot belongs to."""
        if not self.has_reruns and slot not in self.index.of(slot).results:
            return 0
        return max(
            [
                self.highest_min_generation(slot),
                *(entry.generation for entry in self.index.chain(slot)),
            ]
        )

    # Scores

    def score_generation(self, entry: ResultEntry) -> int:
        """Return the generation below which reruns have discarded an output's scores."""
        if not self.has_rescores:
            return 0
        slot = slot_of(entry.key, entry.repeat)
        return self.min_generation(identity_of(entry), slot, Discarded.SCORES)

    def score_entries(
        self, entry: ResultEntry, whole: str, scorers: Mapping[str, str] | None = None
    ) -> dict[str, ScoreEntry]:
        """Return the scores of an output that count, by scorer name.

        `whole` is the hash of the whole example. `scorers` replaces the header's scorers.
        """
        found: dict[str, ScoreEntry] = {}
        scorers = scorers or self.header.scorers
        accepted = dict.fromkeys(scorers.items(), self.score_generation(entry))
        score = entry.score_entries
        while score is not None:
            if self.rejection(score, whole, accepted, entry) is None:
                newer = found.get(score.name)
                if newer is None or _beats_newer(score, newer):
                    found[score.name] = score
            score = score.older
        return {name: found[name] for name in scorers if name in found} if len(found) > 1 else found

    # Inputs and blobs

    def input_record(self, entry: ResultEntry, whole: str) -> ResultEntry | ExampleEntry | None:
        """Return the record that holds the example whose hash is `whole`, if there is one."""
        with self.index.lock:
            examples = self.index.of(entry.key).examples.get(entry.key, [])
        for example in reversed(examples):
            if example.whole == whole:
                return example
        return entry if entry.position and entry.whole == whole else None

    def input_json(self, entry: ResultEntry, whole: str, own: Raw) -> Raw:
        """Return a result's stored example. `own` is the input in the result's own record."""
        # The input may be stored only with the first repeat, or with a result that was replaced.
        for holder in (entry, *self.index.chain(entry.key)):
            if (source := self.input_record(holder, whole)) and source.position:
                json: Raw = own if source is entry else self.read(source.position).input
                if json != NULL:
                    return json
        return NULL

    def blobs(self, entry: ResultEntry, whole: str) -> list[str]:
        """Return the names of the blobs that are needed to read a result."""
        holder = self.input_record(entry, whole)
        return (entry.blobs or []) + ((holder.input_blobs if holder else None) or [])

    def check_blobs(self, ids: Iterable[ExampleId], repeats: int) -> None:
        """Check the blobs of these examples' results in parallel, since a bucket is slow."""
        if self.index.totals.has_blobs:
            self.index.blobs.check(
                name
                for one in ids
                for repeat in range(repeats)
                if (entry := self.entry(slot_of(one.key, repeat), one.hash))
                for name in self.blobs(entry, one.whole)
            )

    # Unfinished work

    def in_flight_records(self, slot: Slot) -> list[InFlight]:
        """Return the in-flight records of writers that crashed with no progress on a slot."""
        index = self.index
        if slot not in index.totals.flights:
            return []
        # The example did not crash a writer if a later one finished it or saved a step of it.
        slots = index.of(slot)
        progress = [index.files.writer(step.position) for step in slots.steps.get(slot, ())]
        progress += [slots.last_finishers[slot]] if slot in slots.last_finishers else []
        return [
            flight
            for writer, flight in index.totals.flights[slot].items()
            if writer not in self._ended and all(writer > other for other in progress)
        ]

    def crashes(self, slot: Slot, input_hash: str) -> list[InFlight]:
        """Return one in-flight record for each crash during a slot's work under these settings."""
        flights = self.in_flight_records(slot)
        return [one for one in flights if not self.rejection(one, input_hash, self.accepted(slot))]
