"""Finds a saved reply for a request that the attempt's own example and scorer have not saved.

A request to a model is matched by its content, so its reply may come from the example as it was
before an edit, from a scorer under its old name, or from another run. A reply and its copies are
one *sample*, which goes to one call only. So a reply must have been saved for the same repeat, and
either under the same key or under a *former* key, which is one that the dataset does not have.

A user's own step may read more than its arguments. It is taken from another run only for the same
example, function and config, and only if it has read no file.
"""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from msgspec.structs import replace

from evalckpt.calls.adapter import Adapter
from evalckpt.calls.cache import SavedStep, StepFinder
from evalckpt.calls.call import Call
from evalckpt.dependencies.fingerprints import VERSION, Dependencies
from evalckpt.dependencies.step_fingerprints import ANY_FILE
from evalckpt.errors import Damaged
from evalckpt.records.schema import Key, StepEntry
from evalckpt.runner.job.reuse import Reuse
from evalckpt.store.examples import Slot, slot_of
from evalckpt.store.read.replays import Work
from evalckpt.store.read.rules import identity_of
from evalckpt.store.read.saved_steps import RunSteps, content_of, sample_of
from evalckpt.store.read.steps import with_inner_steps
from evalckpt.store.settings.reconciliation import cache_salt
from evalckpt.store.write.recorder import Recorder

ByContent = Mapping[str, list[StepEntry]]
_REQUEST_NAMES = ("chat", "batch")  # These requests may have been saved with no model.


def file_owner(source: str, reader: str) -> str:
    """The name under which the log lists the files that a step depends on."""
    return source if reader == ANY_FILE else f"{source}+{reader}"


def _by_content(steps: Iterable[StepEntry]) -> ByContent:
    found = defaultdict(list)
    for step in steps:
        found[content_of(step)].append(step)
    return found


class _Candidate(NamedTuple):
    run: RunSteps
    step: StepEntry
    salt: str  # the cache salt in the step's fingerprint, if the step's settings still apply
    is_same_work: bool  # whether the example and config are the same, as a user's own step needs
    is_same_config: bool


def _same_config_first(candidates: Iterable[_Candidate]) -> list[_Candidate]:
    return sorted(candidates, key=lambda candidate: not candidate.is_same_config)


class StepSearch:
    """The runs to search, and the replies that have been handed out, for one start."""

    def __init__(
        self,
        recorder: Recorder,
        reuse: Reuse,
        dependencies: Mapping[str, Dependencies],
        excluded: Iterable[str],
    ) -> None:
        """`excluded` names the scorers whose work is being done again. The task's name is ""."""
        self.reuse = reuse
        self.own = RunSteps(recorder.rules)
        self._recorder, self._header = recorder, recorder.rules.header
        is_update = self._header.is_update and recorder.has_saved_work
        self.runs = [self.own, *reuse.runs] if is_update else list(reuse.runs)
        self._dependencies = dependencies
        self._searching = set(dependencies) - set(excluded) if self.runs else set()
        checker = recorder.user_files.checker
        self._watched = {
            name: checker.watched(dependencies[name].watch, dependencies[name].ignore)
            for name in self._searching - {""}
        }
        self._identities = {run: self._compatible_identities(run) for run in self.runs}
        self._former: dict[tuple[RunSteps, int], ByContent] = {}
        self._unused: dict[tuple[RunSteps, int, str], dict[int, StepEntry]] = {}
        self._held: dict[int, ByContent] = {}
        self._held_samples: dict[tuple[int, str], set[str]] = {}
        self._takers: dict[str, tuple[Slot, str, str]] = {}  # by sample
        self._lock = threading.RLock()

    def finder(self, name: str, key: Key, repeat: int, work: Work) -> StepFinder | None:
        """Return the finder for one attempt of the scorer `name`, or of the task."""
        return _Finder(self, name, key, repeat, work) if name in self._searching else None

    # Which steps may be replayed

    def _compatible_identities(self, run: RunSteps) -> set[str]:
        """Return a run's identities that have the present version and watched files."""
        header = self._header
        if run is self.own:
            same = {name for name, h in run.headers.items() if h.cache_salt == header.cache_salt}
            return same.intersection(run.replays.step_sources)
        task = self._dependencies[""]
        return {
            name
            for name, old in run.headers.items()
            if old.cache_salt
            == cache_salt(old.given_config_hash or old.config_hash, task, header.watched)
        }

    def candidate(self, run: RunSteps, step: StepEntry, name: str, work: Work) -> _Candidate | None:
        """Return a step as a candidate, unless its settings or a rerun rule it out."""
        header, identity = self._header, identity_of(step)
        if bool(step.scorer) != bool(name) or identity not in self._identities[run]:
            return None
        old_name, salt = "", ""
        is_same_config = run.headers[identity].cache_salt == header.cache_salt
        if name:
            old_name, config = run.scorers.get(step.scorer, ("", ""))
            if old_name != name and old_name in header.scorers:
                return None  # That scorer keeps its own samples.
            if run is self.own:
                config = header.scorer_parts[name]["config"]
            is_same_config &= config == header.scorer_parts[name]["config"]
            salt = cache_salt(config, self._dependencies[name], self._watched[name]) + old_name
        place = slot_of(step.key, step.repeat), step.hash, old_name
        is_same_work = place == (work.slot, work.hash, name)
        if (is_same_work and run is self.own) or run.is_discarded(step):
            return None  # `Replays` has judged the run's own steps for this work.
        is_same_work &= run.headers[identity].cache_salt == header.cache_salt
        if not step.function:  # With no fingerprint, only `version` identifies the code.
            is_same_code = (step.scorer, step.given) == (work.scorer, work.given)
            if not (is_same_work and is_same_code and VERSION in self._dependencies[name].parts):
                return None
        return _Candidate(run, step, salt, is_same_work, is_same_config)

    def load(self, candidate: _Candidate, name: str) -> SavedStep | None:
        """Read a candidate, unless it is damaged, thrown away, or possibly stale."""
        run, step, _, is_same_work, _ = candidate
        try:
            first, *inside = (record for record, _ in with_inner_steps(run.rules, step))
            if not (is_same_work or first.model or first.name in _REQUEST_NAMES):
                return None
            source = step.scorer or identity_of(step)
            for record in (first, *inside):
                if run.has_read_files(record, file_owner(source, record.reader)):
                    return None
            # A step's fingerprint may miss an edit to the requests inside it. So the step runs
            # again, and each request is looked up by itself.
            if any(record.model for record in inside):
                return None
            records = [replace(record, sample=sample_of(record)) for record in (first, *inside)]
            for other in (self.own, *self.reuse.runs):
                if any(other.has_discarded(content_of(r), r.sample) for r in records):
                    return None
            blobs = {blob: run.rules.read_blob(blob) for r in records for blob in r.blobs or ()}
        except Damaged:
            return None
        if run is not self.own:
            config = name and self._header.scorer_parts[name]["config"]
            is_other = bool(name) and run.scorers[step.scorer][1] != config
            source = self.reuse.origin(run, identity_of(step), name if is_other else "")
        was_reported = first.reported or run.replays.was_reported(step)
        return SavedStep(records, blobs, source, (), was_reported)

    # The keys that are not in the dataset

    @cached_property
    def _chunks(self) -> set[str]:
        return set(self.own.present_chunks())

    def former_steps(self, run: RunSteps, repeat: int, content: str) -> list[StepEntry]:
        """Return the unused steps that a run has saved for this request under former keys."""
        with self._lock:
            if run is not self.own and (run.has_only(self._chunks) or not run.may_have(content)):
                return []
            if (run, repeat) not in self._former:
                keys = dict.fromkeys(run.keys(self._chunks))
                former = (key for key in keys if key not in self._recorder.known)
                steps = [step for key in former for step in run.of(slot_of(key, repeat))]
                self._former[run, repeat] = _by_content(run.best_first(steps))
            if not (steps := self._former[run, repeat].get(content, [])):
                return []
            if (run, repeat, content) not in self._unused:
                steps = self._share_of_shard(run, steps)
                self._unused[run, repeat, content] = {step.position: step for step in steps}
            return list(self._unused[run, repeat, content].values())

    def _share_of_shard(self, run: RunSteps, steps: list[StepEntry]) -> list[StepEntry]:
        """Divide several samples of one request among shards, which cannot see what others take."""
        if (shard := self._recorder.shard) is None:
            return steps
        samples = [sample_of(run.rules.read(step.position)) for step in steps]
        distinct = sorted(set(samples))
        own = set(distinct if len(distinct) == 1 else distinct[shard[0] :: shard[1]])
        return [step for step, sample in zip(steps, samples, strict=True) if sample in own]

    def mark_used(self, run: RunSteps, step: StepEntry) -> None:
        """Stop offering this step, since thousands of later examples may send the same request."""
        with self._lock:
            self._unused.get((run, step.repeat, content_of(step)), {}).pop(step.position, None)

    @cached_property
    def _places(self) -> dict[Key, int]:
        return {key: place for place, key in enumerate(self._recorder.known)}

    def former_keys_at(self, run: RunSteps, key: Key) -> list[Key]:
        """Return the former keys that a run's datasets had at this key's position."""
        with self._lock:
            place = self._places.get(key)
            keys = [keys[place] for keys in run.datasets if place is not None and place < len(keys)]
            return [one for one in dict.fromkeys(keys) if one not in self._places]

    # Each sample is used once

    def is_held_by_an_example(self, content: str, repeat: int, sample: str) -> bool:
        """Whether an earlier start has given this sample to an example in the dataset."""
        with self._lock:
            if repeat not in self._held:
                slots = (slot_of(key, repeat) for key in list(self._recorder.known))
                self._held[repeat] = _by_content(s for slot in slots for s in self.own.of(slot))
            if (repeat, content) not in self._held_samples:
                steps, read = self._held[repeat].get(content, ()), self.own.rules.read
                self._held_samples[repeat, content] = {sample_of(read(s.position)) for s in steps}
            return sample in self._held_samples[repeat, content]

    def is_held_in_slot(self, work: Work, content: str, sample: str) -> bool:
        """Whether the task or a present scorer has this sample already, for another call."""
        rules, scorers = self.own.rules, ("", *self._header.scorers.values())
        return any(
            content_of(step) == content
            and (step.hash, identity_of(step)) == (work.hash, self._header.identity)
            and step.scorer in scorers
            and rules.are_intact(step.blobs)
            and sample_of(rules.read(step.position)) == sample
            for step in self.own.of(work.slot)
        )

    def take(self, sample: str, taker: tuple[Slot, str, str]) -> bool:
        """Claim a sample for one call. Return `False` if another call has claimed it."""
        return self._takers.setdefault(sample, taker) == taker


class _Finder:
    """Finds saved steps for one attempt. It reads the logs, so it works only in the driver."""

    def __init__(self, search: StepSearch, name: str, key: Key, repeat: int, work: Work) -> None:
        self._search = search
        self._name, self._key, self._repeat, self._work = name, key, repeat, work
        self._in_slot: dict[RunSteps, ByContent] = {}
        replays = search.own.replays
        self._may_replay = replays.may_replay_from_elsewhere(work)
        # After a rerun, only what the slot itself has saved since is known to be a new sample.
        self._was_rerun = replays.highest_min_generation(work.slot, bool(name)) > 0
        self._runs = [run for run in search.runs if run is search.own or not self._was_rerun]

    def _of_slot(self, run: RunSteps) -> ByContent:
        if run not in self._in_slot:
            self._in_slot[run] = _by_content(run.best_first(run.of(self._work.slot)))
        return self._in_slot[run]

    def _candidates(self, run: RunSteps, steps: Iterable[StepEntry]) -> Iterator[_Candidate]:
        found = (self._search.candidate(run, step, self._name, self._work) for step in steps)
        return filter(None, found)

    def _may_have_other_key(self, run: RunSteps) -> bool:
        return not self._was_rerun and (run is self._search.own or not self._of_slot(run))

    def _with_content(self, call: Call) -> Iterator[_Candidate]:
        of_other_configs = []  # These come last, so that an exact match in any run wins.
        for run, steps in self._steps_by_run(call):
            for candidate in self._candidates(run, steps):
                if candidate.is_same_config:
                    yield candidate
                else:
                    of_other_configs.append(candidate)
        yield from of_other_configs

    def _steps_by_run(self, call: Call) -> Iterator[tuple[RunSteps, list[StepEntry]]]:
        search, content = self._search, call.content or call.id
        for run in self._runs:
            steps = self._of_slot(run).get(content, ())
            yield run, sorted(steps, key=lambda step: step.call != call.id)
        for run in filter(self._may_have_other_key, self._runs if call.is_request else ()):
            yield run, search.former_steps(run, self._repeat, content)

    def _load_unused(self, candidate: _Candidate) -> SavedStep | None:
        search, content = self._search, content_of(candidate.step)
        if (saved := search.load(candidate, self._name)) is None:
            return None
        sample = saved.records[0].sample
        is_of_other_key = candidate.step.key != self._key
        if is_of_other_key and search.is_held_by_an_example(content, self._repeat, sample):
            search.mark_used(candidate.run, candidate.step)
            return None
        return None if search.is_held_in_slot(self._work, content, sample) else saved

    def find(self, call: Call, adapter: Adapter) -> SavedStep | None:
        for candidate in self._with_content(call) if self._may_replay(call.id) else ():
            if call.is_request:
                fits = candidate.step.function == adapter.function_under(candidate.salt)
            else:
                fits = candidate.is_same_work and candidate.step.function == call.function
            if fits and (saved := self._load_unused(candidate)):
                self._search.mark_used(candidate.run, candidate.step)
                taker = self._work.slot, self._name, call.id
                if self._search.take(saved.records[0].sample, taker):
                    return saved
        return None

    def outer_calls(self) -> set[str]:
        """Return the calls that had other steps inside, for an offline run."""
        return {
            step.call
            for run in self._runs
            for steps in self._of_slot(run).values()
            for step in steps
            if run.rules.read(step.position).inside
        }

    def loaded(self) -> StepFinder:
        """Load the candidates in advance, for a worker that cannot read the logs.

        Former keys are searched only if they had this example's position in their dataset.
        """
        found: dict[tuple[str, str], dict[str, tuple[SavedStep, bool]]] = {}
        candidates: list[_Candidate] = []
        for run in self._runs:
            steps = [step for some in self._of_slot(run).values() for step in some]
            if self._may_have_other_key(run):
                for key in self._search.former_keys_at(run, self._key):
                    steps += run.best_first(run.of(slot_of(key, self._repeat)))
            candidates += self._candidates(run, steps)
        ordered = _same_config_first(candidates)
        for _, group in groupby(ordered, lambda one: (one.run, one.is_same_config)):
            earlier = set(found)
            for candidate in group:
                step = candidate.step
                call = content_of(step), step.function
                is_wanted = call not in earlier and self._may_replay(step.call)
                if is_wanted and (saved := self._load_unused(candidate)):
                    offer = saved, candidate.is_same_work
                    found.setdefault(call, {}).setdefault(saved.records[0].sample, offer)
        return _LoadedFinder({call: list(offers.values()) for call, offers in found.items()})


class _LoadedFinder:
    """The candidates of one attempt in a worker, each paired with its `is_same_work`."""

    def __init__(self, saved: dict[tuple[str, str], list[tuple[SavedStep, bool]]]) -> None:
        self._saved = saved
        self._takers: dict[str, str] = {}

    def find(self, call: Call, adapter: Adapter) -> SavedStep | None:
        offers = self._saved.get((call.content or call.id, call.function), ())
        for saved, is_same_work in sorted(offers, key=lambda o: o[0].records[0].call != call.id):
            fits, sample = call.is_request or is_same_work, saved.records[0].sample
            if fits and self._takers.setdefault(sample, call.id) == call.id:
                return saved
        return None

    def outer_calls(self) -> set[str]:
        return set()  # The driver has added them to the history.

    def loaded(self) -> StepFinder:
        return self
