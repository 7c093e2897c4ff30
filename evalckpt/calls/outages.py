"""Finds the requests that failed for good, even if the user's code caught the errors.

An *outage* is a failure that says nothing about the request: the server is down or busy, the
connection broke, or the key is wrong. A result that was made despite one is tried again.
"""

import threading
from time import perf_counter
from typing import NamedTuple

from evalckpt.calls.call import Call
from evalckpt.calls.errors import Advised


class _Failure(NamedTuple):
    call: Call
    moment: float
    error: Advised


class Outages:
    """The failed requests that no later request has made up for."""

    __slots__ = ("_lock", "failures")

    def __init__(self) -> None:
        self.failures: list[_Failure] = []
        self._lock = threading.Lock()

    def note_failure(self, call: Call, error: BaseException) -> None:
        if isinstance(error, Advised):
            with self._lock:
                self._forget_earlier_try(call)
                if error.is_outage:
                    self.failures.append(_Failure(call, perf_counter(), error))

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
                del self.failures[number]
                return

    def clear(self) -> None:
        self.failures = []

    def includes(self, request: Call) -> bool:
        return any(failure.call is request for failure in self.failures[:])

    def inside(self, step: Call) -> bool:
        return any(step in failure.call.outer for failure in self.failures[:])

    def describe(self) -> str:
        """Say how the last of the requests failed, or return "" if there is no outage.

        The server's own words are left out, since they may quote a key.
        """
        if not (last := self.failures[-1:]):
            return ""
        call, _, error = last[0]
        return f"A request to {call.model or 'a model'} failed: {error.cause}."
