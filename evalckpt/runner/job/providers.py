"""What a service that answers requests in batches must be able to do, and a request for one."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from evalckpt.records.schema import BatchRecord, RequestRecord, Usage
from evalckpt.runner.job.retry import Advised


class Answer(NamedTuple):
    value: Any  # from a `Chat`, the assistant's message
    details: dict[str, Any]  # such as why it ended
    usage: Usage


class Refusal(NamedTuple):
    """A request that failed. It may have been paid for all the same."""

    error: BaseException
    usage: Usage | None = None


class Poll(NamedTuple):
    state: str  # in the provider's own words
    # None until the batch has ended. A request that is missing from them is sent again.
    replies: Iterable[tuple[str, Answer | Refusal]] | None = None
    finished: int = 0
    is_too_large: bool = False  # whether it was turned away for what is queued already
    problem: str = ""  # why it was turned away for good


class NotAccepted(Advised):
    """The provider has surely not taken the batch."""


class Provider(ABC):
    """Its methods raise `Advised` to say whether a failure may pass."""

    service: str  # for people, and to tell what a request costs
    group: Hashable  # Requests with the same may share a batch.
    model: str = ""
    most_requests: int
    most_bytes: int

    @abstractmethod
    def size_of(self, payload: Any) -> int: ...

    def function_of(self, asker: str) -> str:
        """The fingerprint of a step, given that of what made its request."""
        return asker

    def prepare(self, payloads: Mapping[str, Any]) -> Any:
        """Do what is harmless to repeat, such as an upload. `submit` is given the result."""
        return payloads

    @abstractmethod
    def submit(self, name: str, prepared: Any) -> str:
        """Gives the provider's id. After any error but `NotAccepted`, it may have one or not."""

    @abstractmethod
    def find(self, batch: BatchRecord, tickets: list[str]) -> str | None:
        """The id of a batch that may have been submitted. None says that it was not."""

    def is_settled(self, seconds: float) -> bool:
        """Whether `find` would see a batch that was submitted this long ago."""
        return True

    @abstractmethod
    def poll(self, batch_id: str) -> Poll: ...


@dataclass(eq=False)
class Wanted:
    """A request that a try needs answered before it can go on."""

    record: RequestRecord  # Its `id` is its ticket, if it is in a batch already.
    blobs: dict[str, bytes]
    payload: Any
    provider: Provider
