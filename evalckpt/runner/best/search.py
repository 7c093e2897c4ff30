"""Sorts a suite's runs into groups, and says what each run does when it is next opened."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from evalckpt.analysis.baseline import baseline_hash, scoring_hash
from evalckpt.analysis.scale import until_option
from evalckpt.dependencies.fingerprints import Declared
from evalckpt.errors import BadInput
from evalckpt.fs import Storage, open_storage
from evalckpt.records.schema import Key, LabelRecord, StoredDecision
from evalckpt.runner.arguments import Arguments
from evalckpt.runner.best.group import Candidate, Group
from evalckpt.runner.best.openings import (
    NoCalls,
    Opening,
    OpeningProgress,
    Undecided,
    after_first_opening,
    for_round,
)
from evalckpt.runner.evaluation import Evaluation, Start
from evalckpt.runner.single_rules import scale_for, too_few_runs
from evalckpt.runner.stopping import FIRST_BATCH_ROUND, settled_results
from evalckpt.runner.suite_context import SuiteContext
from evalckpt.store.examples import ExampleId
from evalckpt.store.read.run_reader import RunReader
from evalckpt.store.read.view import View
from evalckpt.store.write.recorder import Recorder
from evalckpt.text import brief, keyword


@dataclass
class _RunState:
    """A run's part in its group."""

    candidate: Candidate
    task: str
    storage: Storage
    scoring: str = ""  # the hash of its settings, which is empty until the first opening has ended
    content: int = 0  # a hash of its whole dataset, whatever the keys
    labels: frozenset[LabelRecord] = frozenset()  # those of its score, at the first opening
    group: Group | None = None
    places: list[int] | None = None  # what its next opening works on, or None in its last opening
    errors: int = 0  # how many calls have failed in its rounds
    is_finished: bool = False  # whether its last opening has come


class BestRunSearch:
    """The suite opens each run with `evaluation`: first once, and then as `rounds` says."""

    def __init__(self, suite: SuiteContext, runs: int) -> None:
        self._suite = suite
        self._runs = runs
        self._first_openings = replace(suite, progress=OpeningProgress(suite.progress, True))
        self._later_openings = replace(suite, progress=OpeningProgress(suite.progress, False))
        self._states: dict[str, _RunState] = {}
        # The paths of the runs that have the same task, score and examples.
        self._paths_by_question: dict[tuple[Hashable, tuple[tuple[Key, str], ...]], list[str]] = (
            defaultdict(list)
        )

    def has_more_openings(self, path: str) -> bool:
        return path in self._states and not self._states[path].is_finished

    def evaluation(self, path: str, task: str, is_slow_to_open: bool, start: Start) -> Evaluation:
        """Return a run's next opening. A run that is in no group is simply evaluated."""
        arguments, until = start.arguments, start.arguments.until
        if (state := self._states.get(path)) and state.group:
            return self._later_opening(state, state.group, start)
        if not (until and until.best):
            return Evaluation(start, self._suite)
        if self._runs == 1:
            raise too_few_runs()
        if arguments.dry_run:
            return Evaluation(start._replace(rule=Undecided()), self._suite)
        storage = open_storage(path, arguments.storage_options)
        candidate = Candidate(
            path, storage.label, scale_for(arguments, until), arguments.retry_errors
        )
        candidate.has_costly_rounds = is_slow_to_open
        state = self._states[path] = _RunState(candidate, task, storage)
        enter = partial(self._enter, state, arguments)
        return Opening(start._replace(rule=NoCalls()), self._first_openings, enter)

    def _later_opening(self, state: _RunState, group: Group, start: Start) -> Evaluation:
        if state.places is None:
            rule = NoCalls(partial(self._decide, state, group))
            last = start._replace(arguments=after_first_opening(start.arguments), rule=rule)
            return Evaluation(last, self._later_openings)
        places = state.places
        arguments = for_round(start.arguments, [group.keys[p] for p in places], state.errors)

        def read(recorder: Recorder, examples: list[ExampleId]) -> None:
            _check_unchanged(state, recorder.view())
            _read_results(state.candidate, arguments, recorder, zip(places, examples, strict=True))
            settled = [state.candidate.results.get(place, ()) for place in places]
            state.errors += sum(one.status == "failed" for some in settled for one in some)

        return Opening(start._replace(arguments=arguments), self._later_openings, read)

    def _enter(
        self, state: _RunState, arguments: Arguments, recorder: Recorder, examples: list[ExampleId]
    ) -> None:
        view, candidate = recorder.view(), state.candidate
        _read_results(candidate, arguments, recorder, enumerate(examples))
        state.content, state.labels = _content_hash(view), _labels_of(candidate, view)
        question = state.task, candidate.scale.score, candidate.scale.range
        names = tuple((example.key, example.whole) for example in examples)
        self._paths_by_question[question, names].append(candidate.path)
        state.scoring = scoring_hash(view)

    def rounds(self, tasks_of_failed: set[str], failed: Iterable[str]) -> Iterator[list[str]]:
        """Yield the paths of the runs to open next. Those openings must end before the next round.

        `failed` must be a live view of the paths of the runs that an error has ended.
        """
        groups = self._groups(tasks_of_failed)
        for group in groups:
            group.decide_from_saved()
        while groups:
            paths: list[str] = []
            for group in list(groups):
                group.advance()
                if group.is_over:
                    groups.remove(group)
                    if group.is_tied:
                        self._suite.progress.say(group.describe_tie())
                paths += self._plan_openings(group, set(failed))
            yield paths

    def _plan_openings(self, group: Group, failed: set[str]) -> Iterator[str]:
        places = {} if group.is_over else group.next_round()
        for path in group.candidates:
            state = self._states[path]
            state.places = places.get(path)
            if not (state.is_finished or path in failed or state.places == []):
                state.is_finished = state.places is None
                yield path

    def _groups(self, tasks_of_failed: set[str]) -> list[Group]:
        """Return the groups, except those to which a run that could not be opened may belong."""
        groups, seen = [], dict[Hashable, list[str]]()
        order = {path: number for number, path in enumerate(self._states)}
        for (question, names), paths in self._paths_by_question.items():
            states = [self._states[path] for path in sorted(paths, key=order.__getitem__)]
            if states[0].task in tasks_of_failed:
                self._suite.progress.note(
                    "The search for a task's best run is skipped, since one run cannot be opened."
                )
                continue
            if seen.setdefault((question, states[0].content), paths) is not paths:
                raise _other_keys(states[0].candidate.label)
            groups.append(Group([state.candidate for state in states], [key for key, _ in names]))
            for state in states:
                state.group = groups[-1]
        if alone := [one.remaining[0].label for one in groups if len(one.candidates) == 1]:
            raise _no_rival(alone)
        return groups

    def _decide(self, state: _RunState, group: Group, view: View) -> StoredDecision | None:
        """Return a run's decision, with what a reader needs to notice a change in its rival."""
        _check_unchanged(state, view)
        if (decision := group.decision(state.candidate)) is None:
            return None
        rival = group.deciding_rival(state.candidate)
        storage, views = self._states[rival.path].storage, [(state, view)]
        if "://" not in storage.address:  # A bucket cannot be opened with only its address.
            views.append((self._states[rival.path], rival_view := RunReader(storage).view()))
            decision.baseline_path = storage.address
            decision.baseline_hash = baseline_hash(rival_view, view, decision)
        if any(one.labels != _labels_of(one.candidate, shown) for one, shown in views):
            self._suite.progress.note(
                "Labels were given during the search. Run again to decide with them."
            )
            return None
        return decision


def _read_results(
    candidate: Candidate,
    arguments: Arguments,
    recorder: Recorder,
    examples: Iterable[tuple[int, ExampleId]],
) -> None:
    """Note a run's results up to the first pending one, and how large its rounds should be."""
    task = arguments.task
    for place, example in examples:
        if not (results := settled_results(recorder, arguments, example)):
            break
        candidate.results[place] = results
    jobs = (arguments.workers or 1) * (arguments.batch_size or 1)
    if recorder.batches.latest or (isinstance(task, Declared) and task._uses_batches):
        jobs, candidate.has_costly_rounds = FIRST_BATCH_ROUND, True
    candidate.min_round_size = math.ceil(jobs / arguments.repeats)


def _labels_of(candidate: Candidate, view: View) -> frozenset[LabelRecord]:
    scorer = candidate.scale.score.partition(".")[0]
    given = (label for some in view.rules.labels.values() for label in some)
    return frozenset(label for label in given if label.score.partition(".")[0] == scorer)


def _content_hash(view: View) -> int:
    return hash(frozenset(map(view.whole, view.rows)))


def _check_unchanged(state: _RunState, view: View) -> None:
    if (scoring_hash(view), _content_hash(view)) != (state.scoring, state.content):
        raise BadInput(
            f"The task, the scorers or the examples of {state.candidate.label} changed between two "
            "rounds, so its results cannot be compared. They are saved. Make the same ones each "
            "time for the same config, and run again."
        )


def _other_keys(label: str) -> BadInput:
    return BadInput(
        f"{label} has the same dataset as another run, but other keys or another part of it, so "
        f"the two cannot be compared. Give all runs the same {keyword('key')} and the same "
        "selection. Without a key, prompts that use different fields get different keys."
    )


def _no_rival(labels: list[str]) -> BadInput:
    return BadInput(
        f"{until_option('best', 'True')} chooses among runs that have the same examples and the "
        f"same score, but there is no such rival for {brief(', '.join(labels), 300)}. No call was "
        "made. To compare prompts, build the prompt in the task, and not in the examples."
    )
