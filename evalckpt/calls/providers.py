"""The interface of a provider that answers requests in batches."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from evalckpt.calls.errors import Advised
from evalckpt.records.schema import BatchRecord, Usage
from evalckpt.store.write.inbox import PendingStep


class Answer(NamedTuple):
    """What a provider has answered to one request."""

    value: Any  # for a `Chat`, the assistant's message
    details: dict[str, Any]  # such as why the reply ended
    usage: Usage


class Refusal(NamedTuple):
    """A request that failed. It may have been paid for all the same."""

    error: BaseException
    usage: Usage | None = None


class BatchStatus(NamedTuple):
    state: str  # in the provider's own words
    # By request id, or None until the batch has ended. A request with no reply is sent again.
    replies: Iterable[tuple[str, Answer | Refusal]] | None = None
    finished: int = 0
    is_too_large: bool = False  # whether it was rejected because the provider's queue is full
    problem: str = ""  # why it was rejected, if sending it again would not help
    files: tuple[str, ...] = ()  # the provider's ids for the files that hold the replies


class NotAccepted(Advised):
    """Raise this in a `Batch`'s `submit` if the provider has certainly not taken the batch.

    The requests are submitted again, after at least `after` seconds. With `retry=False`, the run
    stops instead, and the next start submits them.
    """

    def __init__(
        self, message: str = "", *, retry: bool = True, after: float | None = None
    ) -> None:
        seconds = None
        with suppress(TypeError, ValueError):  # A `Retry-After` header may also be a date.
            seconds = float(after)  # type: ignore[arg-type]
        super().__init__(message, retry=retry, after=seconds)


class QueueFull(NotAccepted):
    """The provider's queue has no room for a batch of this size."""


class Provider(ABC):
    """A batch API. Its methods raise `Advised` to say whether a failure is worth a retry."""

    service: str  # stored with each batch. Requests to one service share one cost estimate.
    group: Hashable  # Requests whose providers have an equal group may share a batch.
    model: str = ""
    most_requests: int
    most_bytes: int

    @abstractmethod
    def size_of(self, payload: Any) -> int: ...

    def step_fingerprint(self, sender: str) -> str:
        """Return the fingerprint of an answer's step, given its adapter's `sender`."""
        return sender

    def prepare(self, payloads: Mapping[str, Any]) -> Any:
        """Do what is harmless to repeat, such as an upload. `submit` is given the result."""
        return payloads

    def ceiling(self, payload: Any) -> Usage:
        """Return an upper estimate of a request's usage, for the usage names that are known."""
        return {}

    def upload_of(self, prepared: Any) -> str:
        """Return the id of the file that `prepare` has made at the provider, if it has made one."""
        return ""

    def is_ready(self, prepared: Any) -> bool:
        """Whether the provider has finished checking what `prepare` has uploaded."""
        return True

    def is_busy(self) -> bool:
        """Whether a batch of any run is known to be taking up room in this service's queue."""
        return False

    def delete_upload(self, upload: str) -> None:  # noqa: B027
        """Delete a file of requests that no open batch uses. This never raises."""

    def delete_results(self, status: BatchStatus) -> None:  # noqa: B027
        """Delete results that are saved durably, unless they will expire. This never raises."""

    @abstractmethod
    def submit(self, name: str, prepared: Any) -> str:
        """Return the provider's id. After any error but `NotAccepted`, the batch may exist."""

    @abstractmethod
    def find(self, batch: BatchRecord, request_ids: list[str]) -> str | None:
        """Return the id of a batch that may have been submitted, or None if it is not there."""

    def would_list(self, seconds: float) -> bool:
        """Whether `find` is sure to see a batch that was submitted this many seconds ago."""
        return True

    @abstractmethod
    def poll(self, batch: BatchRecord) -> BatchStatus: ...


@dataclass(eq=False)
class BatchRequest:
    """A request whose answer an attempt needs before it can go on."""

    step: PendingStep  # with no value yet. If it is in a batch already, its record has an `id`.
    provider: Provider
    payload: Any

    @cached_property
    def ceiling(self) -> Usage:
        return self.provider.ceiling(self.payload)


def outside_a_task() -> Advised:
    return Advised(
        "A request can wait for a batch only inside a task or a scorer that evaluate() runs "
        "for one example. In a thread that the task starts, run the function with "
        "contextvars.copy_context().run.",
        fatal=True,
    )
