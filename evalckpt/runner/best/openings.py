"""The times that a run is opened during a search for the best.

The first opening makes no call, and finds the run's examples and saved results. Each round is then
one opening, which works on a few examples as `only` does. The last opening stores the decision and
the metrics. Between its openings a run is closed, so no run ever waits for another.
"""

import copy
from collections.abc import Callable, Iterator

from evalckpt.records.schema import Key, StoredDecision
from evalckpt.runner.arguments import Arguments
from evalckpt.runner.evaluation import Evaluation, Start
from evalckpt.runner.plan.source import Source
from evalckpt.runner.progress import RESUMING, SuiteProgress
from evalckpt.runner.stopping import Settled, StoppingRule
from evalckpt.runner.suite_context import SuiteContext
from evalckpt.store.examples import ExampleId
from evalckpt.store.read.decisions import SlotResult
from evalckpt.store.read.view import View
from evalckpt.store.write.recorder import Recorder


class NoCalls(StoppingRule):
    """Lets a run make no call, and gives it the decision that `decide` returns."""

    def __init__(self, decide: Callable[[View], StoredDecision | None] = lambda _: None) -> None:
        self._decide = decide

    def begin(
        self, view: View, examples: list[ExampleId], say: Callable[[str], None]
    ) -> list[ExampleId]:
        return examples

    def decide_from_saved(self, saved: Iterator[Settled]) -> None:
        """The group reads the results, since it needs those of all runs."""

    def take(self, example: ExampleId, results: list[SlotResult]) -> None:
        """See `decide_from_saved`."""

    @property
    def is_decided(self) -> bool:
        return True

    def conclude(self, view: View) -> StoredDecision | None:
        return self._decide(view)

    def describe_undecided(self) -> str:
        return "There is no example to decide by."


class Undecided(NoCalls):
    """The rule of a dry run, which does not know the other runs' results."""

    @property
    def is_decided(self) -> bool:
        return False


class Opening(Evaluation):
    """Any opening but the last. It passes the open run and its examples to `read`."""

    def __init__(
        self, start: Start, suite: SuiteContext, read: Callable[[Recorder, list[ExampleId]], None]
    ) -> None:
        arguments = copy.copy(start.arguments)
        arguments.metrics = None
        super().__init__(start._replace(arguments=arguments), suite)
        self._read = read

    def _conclude(self, recorder: Recorder, source: Source, say: Callable[[str], None]) -> None:
        self._read(recorder, source.selected_examples())


def after_first_opening(arguments: Arguments) -> Arguments:
    """Return arguments that go on with the rerun which the first opening began, if it began one."""
    later = copy.copy(arguments)
    later.rerun = later.rescore = False
    if arguments.rerun:
        later.reuse, later.reused_paths = None, []
    return later


def for_round(arguments: Arguments, keys: list[Key], failures: int) -> Arguments:
    """Return arguments that work on these keys, after `failures` in the earlier rounds."""
    own, wanted = after_first_opening(arguments), arguments.wanted_repeats or {}
    own.wanted_repeats = {key: wanted.get(key) for key in keys}
    own.until, own.sample = None, len(keys)
    if own.limit is not None:  # An endless stream must still end.
        own.limit = len(keys)
    if own.max_errors:
        own.max_errors = max(1, own.max_errors - failures)
    return own


class OpeningProgress(SuiteProgress):
    """Shows all openings of a run as one start: the bar counts it once, and no note is repeated."""

    def __init__(self, suite: SuiteProgress, is_first_opening: bool) -> None:
        super().__init__(0, suite.is_shown)
        self._suite = suite
        self._is_first_opening = is_first_opening

    def say(self, message: str) -> None:
        if not message.startswith(RESUMING):  # That would describe one opening, and not the run.
            self._suite.note(message)

    def begin_run(self, size: int | None, restored: int) -> None:
        if self._is_first_opening:
            self._suite.begin_run(size, restored)

    def advance(self, run: str, more: int, tally: tuple[int, float, int] | None) -> None:
        self._suite.advance(run, more, tally)
