"""Finds the requests that failed for good, even if the user's code caught the errors.

An *outage* is a failure that says nothing about the request: the server is down or busy, the
connection broke, or the key is wrong. A result that was made despite one is tried again.
"""

import threading
from collections import Counter
from time import perf_counter
from typing import NamedTuple

from evalckpt.calls.call import Call
from evalckpt.calls.errors import Advised

_MOST = 1000  # failures that are remembered


class _Failure(NamedTuple):
    call: Call
    moment: float
    number: int  # how many failures had been noted before it
    error: Advised


class Outages:
    """The failed requests that no later request has made up for."""

    __slots__ = ("_lock", "_retried", "failures", "noted")

    def __init__(self) -> None:
        self.failures: list[_Failure] = []
        self.noted = 0  # how many outages there have been, including those that were made up for
        self._retried: dict[str, _Failure] = {}  # those that an equal request followed, by its hash
        self._lock = threading.Lock()

    def note_failure(self, call: Call, error: BaseException) -> None:
        if isinstance(error, Advised):
            with self._lock:
                self._forget_earlier_try(call)
                if error.is_outage:
                    failure = _Failure(call, perf_counter(), self.noted, error)
                    self.failures, self.noted = [*self.failures[-_MOST:], failure], self.noted + 1

    def note_success(self, call: Call) -> None:
        if self.failures:
            with self._lock:
                self._forget_earlier_try(call)
                # Code may probe for a setting or a path that the server takes, and then adapt.
                self.failures = [
                    failure
                    for failure in self.failures
                    if not (failure.error.status in (400, 404) and failure.call.model == call.model)
                ]

    def _forget_earlier_try(self, call: Call) -> None:
        """An equal request that began after a failure is taken for that request's retry."""
        for number, failure in enumerate(self.failures):
            if failure.call.arguments == call.arguments and failure.moment <= call.began:
                self._retried = dict([*self._retried.items()][-_MOST:]) | {call.arguments: failure}
                del self.failures[number]
                return

    def note_lost_samples(self, answered: Counter[str], usual: int) -> None:
        """Undo the guess that an equal request was a retry, if it was rather the next sample.

        That shows if a request has fewer answers than every undisturbed attempt has had for one.
        """
        self.failures += [f for name, f in self._retried.items() if 0 < answered[name] < usual]

    def includes(self, request: Call) -> bool:
        return any(failure.call is request for failure in self.failures[:])

    def inside(self, step: Call) -> bool:
        return any(step in failure.call.outer for failure in self.failures[:])

    def describe(self, since: int = 0) -> str:
        """Say how the last request failed, if that was after `noted` had been `since`, or else "".

        The server's own words are left out, since they may quote a key.
        """
        if not (last := self.failures[-1:]) or last[0].number < since:
            return ""
        call, error = last[0].call, last[0].error
        return f"A request to {call.model or 'a model'} failed: {error.cause}."
