"""Which saved steps may be replayed, and which scores a new output may take over.

An attempt replays the steps that were saved for exactly the same work, for example before a crash.
It may also inherit steps from an earlier revision of the task, or from a scorer as it was before
an edit. An inherited step is replayed only for a call of the same function.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from evalckpt.dependencies.fingerprints import OBSERVED
from evalckpt.records.schema import Header, OutputEntry, ResultEntry, ScoreEntry, StepEntry
from evalckpt.store.examples import Slot, slot_of
from evalckpt.store.read.rules import (
    Discarded,
    Rejection,
    Rules,
    has_given_up,
    identity_of,
    score_entries_of,
)


class Work(NamedTuple):
    """What an attempt works on: a slot, and the input hash of the slot's example.

    A scorer's work also has the scorer's fingerprint, and a hash of what the scorer is given.
    """

    slot: Slot
    hash: str
    scorer: str = ""
    given: str = ""


def observed_version(header: Header, name: str) -> str:
    """Return what counts the changes to a task or a scorer that only a check has found."""
    return ((header.scorer_parts.get(name) if name else header.task) or {}).get(OBSERVED, "")


class Replays:
    """Finds the saved steps and scores that new work may reuse."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._index = rules.index

    @cached_property
    def step_sources(self) -> list[str]:
        """The identities whose steps may be inherited, in order of preference."""
        header = self._rules.header
        same_salt = {
            h.identity
            for _, h in self._index.control_records(Header)
            if h.cache_salt == header.cache_salt
        }
        return [*self._rules.identities, *(name for name in header.replays if name in same_salt)]

    def min_generation(self, identity: str, slot: Slot, of_scorers: bool) -> int:
        """Return the generation below which reruns have discarded an identity's steps."""
        work = Discarded.SCORER_STEPS if of_scorers else Discarded.TASK_STEPS
        return self._rules.min_generation(identity, slot, work)

    def highest_min_generation(self, slot: Slot, of_scorers: bool) -> int:
        """Return the highest `min_generation` among the identities of the present settings."""
        return max(self.min_generation(name, slot, of_scorers) for name in self._rules.identities)

    def _endings(self, work: Work) -> list[tuple[Any, int]]:
        """Return the results and failures that void earlier steps, with their positions."""
        entries = [] if work.scorer else self._rules.history(work.slot)
        endings: list[tuple[Any, int]] = [
            (entry, entry.position) for entry in entries if not getattr(entry, "keep_steps", False)
        ]
        endings += [
            (attempt, position)
            for attempt, position in self._index.of(work.slot).attempts.get(work.slot, ())
            if (attempt.scorer, attempt.given) == (work.scorer, work.given)
            and (attempt.drops or not attempt.keep_steps)
        ]
        return endings

    def may_replay_from_elsewhere(self, work: Work) -> Callable[[str], bool]:
        """Return a test of whether a call may take a reply that was saved for other work.

        The test fails after an attempt that such a reply may have caused to fail. Otherwise every
        retry would get the same reply, and fail again.
        """
        endings = [
            ending
            for ending, _ in self._endings(work)
            if ending.hash == work.hash
            and (work.scorer or identity_of(ending) == self._rules.header.identity)
        ]
        return lambda call: all(
            getattr(ending, "keep_steps", False) and call not in ending.drops for ending in endings
        )

    def _has_not_ended(self, work: Work) -> Callable[[StepEntry], bool]:
        """Return a test of whether the attempt that made a step is still unfinished.

        A later result ends an attempt, and so does a failure that the steps may have caused.
        """
        rules, order, endings = self._rules, self._index.order, self._endings(work)

        def has_not_ended(step: StepEntry) -> bool:
            concerned = identity_of(step) if identity_of(step) in rules.identities else ""
            return not any(
                ending.hash == work.hash
                and order(position) >= order(step.position)
                and (work.scorer or identity_of(ending) == (concerned or rules.header.identity))
                and (not getattr(ending, "keep_steps", False) or step.call in ending.drops)
                for ending, position in endings
            )

        return has_not_ended

    def newest_rerun(self, slot: Slot) -> int:
        """Return the generation for a new step, so that no rerun on record discards the step."""
        generation = 0
        for rerun in self._rules.reruns_of(slot):
            generation = max(generation, rerun.generation)
        return generation

    def _judged(
        self, work: Work, saved: list[StepEntry]
    ) -> Iterator[tuple[StepEntry, Rejection | None]]:
        """Yield the task's steps, or the scorers', each with the reason not to replay it."""
        rules, slot, of_scorers = self._rules, work.slot, bool(work.scorer)
        accepted = {name: self.min_generation(name, slot, of_scorers) for name in self.step_sources}
        lowest = self.highest_min_generation(slot, of_scorers)
        inheritable = {name: max(generation, lowest) for name, generation in accepted.items()}
        has_not_ended = self._has_not_ended(work)
        # Steps of kept settings are replayed only until the present settings have a result.
        present = rules.header.identity
        is_answered = not of_scorers and present in map(identity_of, rules.history(slot))
        for step in saved:
            if bool(step.scorer) != of_scorers:
                continue
            if self._is_same_work(step, work):
                reason = rules.rejection(step, work.hash, accepted)
                is_superseded = is_answered and identity_of(step) != present
            else:
                reason = rules.rejection(step, work.hash, inheritable if step.function else {})
                is_superseded = False
            if reason is None and (is_superseded or not has_not_ended(step)):
                reason = Rejection.ATTEMPT_ENDED
            yield step, reason

    def _is_same_work(self, step: StepEntry, work: Work) -> bool:
        has_same_settings = identity_of(step) in self._rules.identities
        return has_same_settings and (step.scorer, step.given) == (work.scorer, work.given)

    def usable(
        self, work: Work, in_batches: bool = False
    ) -> tuple[list[StepEntry], list[StepEntry]]:
        """Return the steps that were saved for this work, and the steps that it may inherit.

        If a list has two steps for one call, the later one wins. With `in_batches`, the lists hold
        the requests that were sent to providers instead.
        """
        entries = self._index.of(work.slot)
        saved: Any = (entries.requests if in_batches else entries.steps).get(work.slot)
        if not saved:
            return [], []
        steps = [step for step, reason in self._judged(work, saved) if reason is None]
        rank, order = self.step_sources.index, self._index.order
        steps.sort(key=lambda step: (-rank(identity_of(step)), order(step.position)))
        same_work = [step for step in steps if self._is_same_work(step, work)]
        return same_work, [step for step in steps if not self._is_same_work(step, work)]

    def was_reported(self, step: StepEntry) -> bool:
        """Return whether an attempt got far enough to report this step's usage by hand."""
        slot, order = slot_of(step.key, step.repeat), self._index.order
        results = [e for e in self._index.chain(slot) if identity_of(e) == identity_of(step)]
        if step.scorer:
            scores = (score for entry in results for score in score_entries_of(entry))
            ends = [s.position for s in scores if s.scorer == step.scorer and not s.failed]
        else:
            ends = [e.position for e in results if type(e) is OutputEntry or has_given_up(e)]
        attempts = self._index.of(slot).attempts.get(slot, ())
        ends += [position for attempt, position in attempts if step.call in attempt.reported]
        return any(position and order(position) > order(step.position) for position in ends)

    def is_from_other_version(self, step: StepEntry, name: str) -> bool:
        """Whether a check has found a change to the task, or to a scorer, since a step was made."""
        headers = (header for _, header in reversed(self._index.control_records(Header)))
        if step.scorer:
            sources = ((h, n) for h in headers for n, i in h.scorers.items() if i == step.scorer)
        else:
            sources = ((h, "") for h in headers if h.identity == identity_of(step))
        before = next((observed_version(*source) for source in sources), "")
        return before != observed_version(self._rules.header, name)

    def previous_attempt(self, work: Work) -> list[StepEntry]:
        """Return the steps that the task, or a scorer, last saved for other work on the slot."""
        name = next((n for n, one in self._rules.header.scorers.items() if one == work.scorer), "")
        steps = [
            step
            for step in self._index.steps(work.slot)
            if step.scorer_name == name
            and not (step.hash == work.hash and self._is_same_work(step, work))
        ]
        steps.sort(key=lambda step: self._index.order(step.position))
        made_for = [(step.identity, step.hash, step.scorer, step.given) for step in steps]
        return [step for step, one in zip(steps, made_for, strict=True) if one == made_for[-1]]

    def has_steps(self, slot: Slot) -> bool:
        return bool(self._index.of(slot).steps.get(slot))

    def has_call(self, step: StepEntry) -> bool:
        """Return whether any attempt at the same work has saved this call."""
        saved = self._index.steps(slot_of(step.key, step.repeat))
        work = step.call, step.identity, step.hash, step.generation, step.scorer, step.given
        return any(
            (s.call, s.identity, s.hash, s.generation, s.scorer, s.given) == work for s in saved
        )

    def rejected(self, work: Work) -> list[tuple[StepEntry, str]]:
        """Return the slot's steps that this work cannot replay, each with a reason for users.

        A task's work is given only the task's steps, and a scorer's work only scorers' steps.
        """
        if not (saved := self._index.of(work.slot).steps.get(work.slot)):
            return []
        return [(step, reason.value) for step, reason in self._judged(work, saved) if reason]

    def earlier_scores(
        self, entry: ResultEntry, whole: str, name: str
    ) -> Iterator[tuple[ResultEntry, ScoreEntry]]:
        """Yield the example's outputs in earlier revisions, each with its score by this scorer."""
        rules, slot = self._rules, slot_of(entry.key, entry.repeat)
        scorer = name, rules.header.scorers[name]
        outputs = [
            other
            for other in self._index.chain(slot)
            if type(other) is OutputEntry and other.hash == entry.hash
        ]
        for identity in rules.header.replays:
            lowest = max(
                self.min_generation(identity, slot, True), self.highest_min_generation(slot, True)
            )
            for output in (other for other in outputs if identity_of(other) == identity):
                # Every score of an output that was made after the rerun is also newer than it.
                accepted = {scorer: 0 if output.generation >= lowest else lowest}
                scores = [
                    score
                    for score in score_entries_of(output)
                    if not (score.failed or score.outage)
                    and not rules.rejection(score, whole, accepted, output)
                ]
                if scores:
                    yield output, max(reversed(scores), key=lambda score: score.generation)
