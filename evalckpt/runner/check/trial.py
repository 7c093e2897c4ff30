"""Runs the task or a scorer once for a saved result, and answers its requests from the record."""

import inspect
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from evalckpt.analysis.plain import to_plain
from evalckpt.calls.adapter import Adapter
from evalckpt.calls.attempt_steps import AttemptSteps
from evalckpt.calls.cache import SavedStep, StepCache, StepHistory
from evalckpt.calls.call import Call
from evalckpt.calls.context import ACTIVE, Current
from evalckpt.calls.errors import TimedOut
from evalckpt.calls.owners import end_steps
from evalckpt.calls.scope import CallOptions, StepScope
from evalckpt.dependencies.variation import Variation
from evalckpt.limits.limiter import Limits, SharedLimits
from evalckpt.limits.stop import Stop
from evalckpt.recording.hooks import recording
from evalckpt.recording.model_request import ModelRequest
from evalckpt.records.decoding import reopen, unpack
from evalckpt.records.encoding import pack
from evalckpt.records.request_differences import Parts, flattened, request_parts
from evalckpt.records.schema import NULL, StepRecord
from evalckpt.runner.check.differences import Pair
from evalckpt.runner.engines.threads import call_and_wait
from evalckpt.runner.files.open_hooks import WRITTEN, watching_opens
from evalckpt.runner.job.caller import ends_the_program
from evalckpt.store.read.recorded import RecordedAttempt
from evalckpt.store.read.rules import Rules
from evalckpt.store.values import as_verdict

OUTPUT = -1  # in place of a request's number
_COUNT = "the number of requests"
_LEAST_DELAY, _LONGEST_DELAY = 0.06, 1.0
_CLOCK_ERROR = 0.001  # A step's `ended` is rounded to this.


@dataclass
class Trial:
    """What one run of the code has shown."""

    pairs: dict[int, Pair] = field(default_factory=dict)  # by request, in the order of making
    doubt: str = ""  # why some requests or the output could not be compared
    opened: set[str] = field(default_factory=set)  # the paths of the files that were read


class Options(NamedTuple):
    loop: Any  # the caller's event loop, if async code is to run on it
    seconds: float  # the time limit
    is_slow: bool  # whether the first reply is delayed, so that a latency in the output varies
    elsewhere: Mapping[str, StepRecord]  # the requests of other examples, by call
    variation: Variation


class _NullLog:
    """Stands in for the log, and discards all that it is given."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *_: None


class _RecordCache(StepCache):
    """Notes how each request differs from the nearest saved one, and answers it if it does not.

    An edited request gets no reply, since a cache of the user's would keep that under the new key.
    """

    def __init__(
        self, rules: Rules, attempt: RecordedAttempt, trial: Trial, options: Options
    ) -> None:
        super().__init__(StepRecord("", "", "", ""), StepHistory(), cast(Any, _NullLog()))
        self._rules, self._trial, self._options = rules, trial, options
        self._steps = {record.call: record for record, _ in attempt.steps}
        self.requests = attempt.requests
        self.unused = dict(enumerate(self.requests))
        self._sent = attempt.sent(rules, "settings"), attempt.sent(rules, "messages")
        self.is_reliable = True  # False once a reply may have led the code another way

    def get(self, call: Call, adapter: Adapter) -> SavedStep | None:
        record = self._steps.get(call.id)
        if isinstance(adapter, ModelRequest):
            if self._options.is_slow and len(self.unused) == len(self.requests):
                time.sleep(min(self.requests[0].seconds or 0, _LONGEST_DELAY) + _LEAST_DELAY)
            with self.lock:
                record = self._nearest(call, adapter)
        elif any(step.inside and step.name == call.name for step in self._steps.values()):
            self.history.outer_calls.add(call.id)  # It runs, so that its requests are seen.
            return None
        elif record is None:
            self.doubt(f"the step {call.name!r:.60} has other arguments, and may be a paid call")
        if record is None:
            return None
        return SavedStep(
            [record], {name: self._rules.read_blob(name) for name in record.blobs or ()}
        )

    def doubt(self, why: str) -> None:
        self._trial.doubt, self.is_reliable = self._trial.doubt or why, False

    def _pair(self, record: StepRecord, request: ModelRequest) -> Pair:
        settings, messages = (sent.get(record.call) for sent in self._sent)
        old = request_parts(record.model, settings and settings[0], messages or [])
        known = settings and request.settings, request.messages if messages is not None else []
        return Pair(old, request_parts(request.model, *known), self._options.variation)

    def _nearest(self, call: Call, request: ModelRequest) -> StepRecord | None:
        if call.id not in self._steps and (shared := self._options.elsewhere.get(call.id)):
            return shared  # A cache in memory had spared this example the request.
        pairs = {
            number: self._pair(record, request)
            for number, record in self.unused.items()
            if (record.reply != NULL) == request.is_recorded
            and (record.call == call.id or call.id not in self._steps)
        }
        if not pairs:
            counts = {_COUNT: str(len(self.requests))}, {_COUNT: "more"}
            self.note(len(self.requests), Pair(*counts, self._options.variation))
            self.is_reliable = False
            return None
        number = min(pairs, key=lambda n: (len(pairs[n].edited()), len(pairs[n].differing())))
        record = self.unused.pop(number)
        self.note(number, pairs[number])
        if pairs[number].is_shuffled():
            self.doubt("a request has its words in another order, as after a shuffle")
            return None
        if pairs[number].edited():
            self.is_reliable = False
            return None
        self.is_reliable &= not self._overlaps_equal_request(record)
        return record

    def note(self, number: int, pair: Pair) -> None:
        # Requests that are sent side by side do not depend on each other's replies.
        is_first = number in self._first_requests()
        if self.is_reliable or is_first:
            self._trial.pairs[number] = pair

    def _first_requests(self) -> list[int]:
        first_end = min(record.ended or 0 for record in self.requests)
        return [n for n, r in enumerate(self.requests) if _began(r) < first_end - _CLOCK_ERROR]

    def _overlaps_equal_request(self, record: StepRecord) -> bool:
        """Whether an equal request ran at the same time, so that the replies may be swapped."""
        prefix = record.call.rpartition("-")[0]
        return any(
            other is not record
            and other.call.startswith(prefix)
            and _began(other) < (record.ended or 0) - _CLOCK_ERROR
            and _began(record) < (other.ended or 0) - _CLOCK_ERROR
            for other in self.requests
        )


def _began(record: StepRecord) -> float:
    return (record.ended or 0) - (record.seconds or 0)


def _watched(function: Callable[..., Any], *args: Any) -> Any:
    """Call the code with the hooks in place. If it overruns, they stay until it has ended."""
    with _hooks():
        returned = function(*args)
    return _watched_await(returned) if inspect.isawaitable(returned) else returned


async def _watched_await(pending: Any) -> Any:
    with _hooks():
        return await pending


def _hooks() -> AbstractContextManager[Any]:
    hooks = ExitStack()
    hooks.enter_context(recording(lambda _: None))
    hooks.enter_context(watching_opens(None))
    return hooks


def run_trial(
    rules: Rules,
    attempt: RecordedAttempt,
    function: Callable[..., Any],
    args: list[Any],
    options: Options,
) -> Trial:
    """Call `function(*args)`, and compare what it does with the saved attempt."""
    trial = Trial()
    cache = _RecordCache(rules, attempt, trial, options)
    scope = StepScope(Limits(SharedLimits(), Stop()), None, CallOptions(offline=True))
    scope.log = cast(Any, _NullLog())
    context = Current(attempt.entry.key, 0, lambda context: AttemptSteps(context, scope, cache))
    context._scope = scope
    context._note_file = lambda path, how, _: None if how == WRITTEN else trial.opened.add(path)
    token, output, error = ACTIVE.set(context), None, None
    try:
        with _hooks():
            returned = call_and_wait(_watched, [function, *args], options.seconds, options.loop)
        output = _output_parts(attempt, context._unwrap(returned))
    except BaseException as raised:
        if ends_the_program(raised):
            raise
        error = raised
    finally:
        ACTIVE.reset(token)
        summary = end_steps(context, error)
    if output is not None and not (summary and summary.is_halted):
        cache.note(OUTPUT, Pair(_saved_parts(rules, attempt), output, options.variation))
        if cache.unused:
            cache.doubt(
                "it made fewer requests than are saved, as it would with a cache of its own"
            )
    elif cache.is_reliable:
        is_slow = isinstance(error, TimedOut)
        cache.doubt("it took too long" if is_slow else f"it raised {type(error).__name__}")
    return trial


def _output_parts(attempt: RecordedAttempt, returned: Any) -> Parts:
    if attempt.score:
        return flattened(as_verdict(returned).value, "output")
    return flattened(to_plain(reopen(pack(returned, "output"))), "output")


def _saved_parts(rules: Rules, attempt: RecordedAttempt) -> Parts:
    if attempt.score:
        return flattened(attempt.score.value, "output")
    stored = rules.read(attempt.entry.position).output
    return flattened(to_plain(unpack(stored, rules.read_blob)), "output")
