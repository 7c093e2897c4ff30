"""Picks a few saved results, has the code run on each, and says whether it has changed."""

import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from evalckpt.dependencies.fingerprints import Dependencies
from evalckpt.dependencies.variation import Variation
from evalckpt.errors import Damaged
from evalckpt.records.decoding import restore, unpack
from evalckpt.records.encoding import digest
from evalckpt.records.schema import NULL, StepRecord
from evalckpt.records.secrets import HIDDEN
from evalckpt.runner.arguments import Arguments
from evalckpt.runner.check.differences import Pair, varying_parts
from evalckpt.runner.check.trial import OUTPUT, Options, Trial, run_trial
from evalckpt.store.examples import clone
from evalckpt.store.index.file_table import FileChecker
from evalckpt.store.read.recorded import RecordedAttempt, recorded_attempts
from evalckpt.store.read.rules import Rules
from evalckpt.store.rows import DatasetPass, member_of
from evalckpt.store.settings.edit_checks import Finding
from evalckpt.text import brief, count, task_or_scorer

SECONDS = 30.0  # for all the checks of one start
_EXAMPLES = 3
_MOST_CANDIDATES = 50  # results with requests, from which the examples are picked
_TRIALS = 4  # of each example, if any differs from the record

Case = tuple[RecordedAttempt, Callable[[], list[Any]]]  # with a function that gives the arguments


class RecordChecker:
    """Checks the task and the scorers of one start. `code` is by scorer, with "" for the task."""

    def __init__(
        self,
        arguments: Arguments,
        code: Mapping[str, Dependencies],
        rows: DatasetPass,
        loop: Any,
        say: Callable[[str], None],
    ) -> None:
        self._arguments, self._code, self._rows = arguments, code, rows
        self._loop = loop
        self._say = say
        self._seconds_left = SECONDS
        self._requests: dict[str, StepRecord] = {}  # of all the results that were looked at
        self._findings: dict[tuple[str, str, str], Finding] = {}

    def check(self, rules: Rules, files: FileChecker, name: str, is_needed: bool) -> Finding:
        key = " ".join(rules.identities), name, rules.header.scorers.get(name, "")
        if key not in self._findings:
            began, state = time.monotonic(), random.getstate()
            self._deadline = began + self._seconds_left
            self._variation = Variation(files.project)
            try:
                self._findings[key] = self._check(rules, files, name, is_needed)
            finally:
                random.setstate(state)  # The run then draws what it would have drawn anyway.
                self._seconds_left -= time.monotonic() - began
        return self._findings[key]

    def _check(self, rules: Rules, files: FileChecker, name: str, is_needed: bool) -> Finding:
        arguments = self._arguments
        if not arguments.record or (arguments.batch_size and not name):
            return Finding()
        cases = self._cases(rules, files, name)
        if not is_needed and not self._is_worth_running([case[0] for case in cases], name):
            return Finding()
        if not cases:
            return Finding()
        if arguments.dry_run:
            return Finding(doubt="a dry run does not check it against the saved requests")
        self._say(
            f"Checking the {task_or_scorer(name)} against the saved requests of "
            f"{count(len(cases), 'example')}. Nothing is sent to a model."
        )
        trials: list[list[Trial]] = [[] for _ in cases]
        for _ in range(_TRIALS):
            for case, its_trials in zip(cases, trials, strict=True):
                is_slow = len(its_trials) == 1 and OUTPUT in its_trials[0].pairs
                its_trials += self._try(rules, case, name, is_slow)
            if not any(pair.edited() for some in trials for t in some for pair in t.pairs.values()):
                break
        self._note_files(files, name, cases, trials)
        return _finding(cases, trials)

    def _is_worth_running(self, attempts: list[RecordedAttempt], name: str) -> bool:
        """Whether to check code that is known to have changed.

        A refusal can then show the difference. An update needs to know of one only if a saved step
        has requests inside, since it would replay that step whole.
        """
        is_recorded = any(record.reply != NULL for one in attempts for record in one.requests)
        if not (is_recorded or self._code[name].is_opaque):
            return False
        is_refused = not name and self._arguments.on_change == "refuse"
        return is_refused or any(depth for one in attempts for _, depth in one.steps)

    def _try(self, rules: Rules, case: Case, name: str, is_slow: bool) -> list[Trial]:
        if (seconds := self._deadline - time.monotonic()) <= 0:
            return []
        scorers = self._arguments.named_scorers
        function = scorers[name].function if name else self._arguments.task
        try:
            options = Options(self._loop, seconds, is_slow, self._requests, self._variation)
            return [run_trial(rules, case[0], function, case[1](), options)]
        except Damaged:
            return [Trial(doubt="the record is damaged")]

    def _note_files(
        self, files: FileChecker, name: str, cases: list[Case], trials: list[list[Trial]]
    ) -> None:
        """Track the files that the trials read, as the code may cache them and not reopen them."""
        for (attempt, _), its_trials in zip(cases, trials, strict=True):
            own = _own_files(attempt)
            opened = {path for trial in its_trials for path in trial.opened}
            shared = [path for path in sorted(opened) if files.project.name_of(path) not in own]
            self._code[name].files += shared

    # Picking results

    def _cases(self, rules: Rules, files: FileChecker, name: str) -> list[Case]:
        """Return a few results, if possible ones that made different sequences of steps."""
        kinds: dict[Any, list[RecordedAttempt]] = defaultdict(list)
        found, self._requests = 0, {}
        for attempt in recorded_attempts(rules, name):
            if attempt and all(files.named(n).hash == h for n, h in _own_files(attempt).items()):
                kinds[tuple((step.name, step.model) for step, _ in attempt.steps)].append(attempt)
                self._requests |= {record.call: record for record in attempt.requests}
                found += 1
            if found >= _MOST_CANDIDATES or time.monotonic() > self._deadline - SECONDS / 2:
                break
        cases: list[Case] = []
        for attempt in _round_robin(list(kinds.values())):
            with suppress(Damaged, LookupError):
                example = self._example(rules, attempt, name)
                cases.append((attempt, partial(self._args, rules, attempt, example)))
            if len(cases) == _EXAMPLES:
                break
        return cases

    def _example(self, rules: Rules, attempt: RecordedAttempt, name: str) -> Any:
        """Return the example that the attempt was given, or raise `LookupError`."""
        rows, wanted = self._rows, attempt.example
        if rows.is_sequence:
            numbers = [n for n, example in enumerate(rows.ids) if example == wanted][:1]
            for _, row in rows.rows(numbers):
                return clone(row)
        stored = rules.input_json(
            attempt.entry, wanted.whole, rules.read(attempt.entry.position).input
        )
        # Given the placeholder for a credential, the task might build a client with it and keep it.
        if HIDDEN.encode() in bytes(stored):
            raise LookupError(wanted.key)
        if digest(unpack(stored, rules.read_blob), "", True) != wanted.whole:
            raise LookupError(wanted.key)
        return restore(stored, rules.read_blob, "The example")

    def _args(self, rules: Rules, attempt: RecordedAttempt, example: Any) -> list[Any]:
        if attempt.score:
            stored = rules.read(attempt.entry.position).output
            return [clone(example), restore(stored, rules.read_blob, "The output")]
        names = self._arguments.input_names
        return [clone(example if names is None else {n: member_of(example, n) for n in names})]


def _own_files(attempt: RecordedAttempt) -> dict[str, str]:
    return (attempt.entry.files or {}) | ((attempt.score and attempt.score.files) or {})


def _round_robin(groups: list[list[RecordedAttempt]]) -> Iterator[RecordedAttempt]:
    for number in range(max(map(len, groups), default=0)):
        yield from (group[number] for group in groups if number < len(group))


def _by_request(trials: list[Trial]) -> dict[int, list[Pair]]:
    found = defaultdict(list)
    for trial in trials:
        for number, pair in trial.pairs.items():
            found[number].append(pair)
    return found


def _finding(cases: list[Case], trials: list[list[Trial]]) -> Finding:
    """Report a part as edited if it differs from the record in every trial of one example.

    A part that varies between the trials of any example is never reported.
    """
    all_pairs = list(map(_by_request, trials))
    varying = {n for some in all_pairs for pairs in some.values() for n in varying_parts(pairs)}
    doubts = [trial.doubt for some in trials for trial in some if trial.doubt]
    doubts += ["it took too long"] * (not all(trials))
    for (attempt, _), its_trials, by_request in zip(cases, trials, all_pairs, strict=True):
        for number, pairs in by_request.items():
            first, what = pairs[0], "the output" if number == OUTPUT else "a request"
            names = [n for n in first.edited() if all(n in pair.edited() for pair in pairs)]
            names = [name for name in names if name not in varying]
            if names and len(pairs) == len(its_trials) > 1:
                is_later = 0 < number < len(attempt.requests)
                lines = first.describe(names, f"request {number + 1}, " if is_later else "")
                heading = f"{what} differs, for the key {attempt.entry.key!r:.60}:"
                shown = [heading, *(f"  {line}" for line in lines)]
                return Finding(shown, number != OUTPUT, len(cases), hash=first.hash_of(names))
            if any(pair.edited() or pair.is_shuffled() for pair in pairs):
                doubts.append(f"{what} varies by itself")
            elif varied := first.differing():
                dates = [f"{a[0]} -> {b[0]}" for a, b in first.changed_dates(varied[0])]
                line = brief(": ".join([varied[0], *dates[:1]]), 120)
                doubts.append(f"{what} differs by what may be a date, an id or a time ({line})")
    return Finding(examples=len(cases), doubt=next(iter(doubts), ""))
