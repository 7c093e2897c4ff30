"""Where a try finds its saved steps and leaves new ones: here in the driver, or in a worker."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from evalckpt.errors import EvalckptError
from evalckpt.inspection.steps import StepInspector, StepPrint
from evalckpt.records.encoding import digest
from evalckpt.records.schema import StepRecord
from evalckpt.runner.job.limits import Limits
from evalckpt.store.write.inbox import Inbox, Parcel

OWN = "own"
UNSEEN = StepPrint("", "")  # of any function, where a version stands in for all of them


class Replayable(NamedTuple):
    records: list[StepRecord]  # the step, and then all that were made inside it
    lender: str = ""  # the identity or scorer that has it, unless it is the try's own
    read: tuple[str, ...] = ()  # the paths of the files that it rests on


class Shelf(ABC):
    """`blank` has all that the try's records share. `salt` keeps one scorer's steps apart."""

    def __init__(self, blank: StepRecord, salt: str, inspector: StepInspector | None) -> None:
        self.blank = blank
        self.salt = salt
        self.has_batches = False  # whether the example has had requests in batches
        self.limits: Limits | None = None
        self.refusals: dict[str, BaseException] = {}  # by call: what a batch has failed
        self.tickets: dict[tuple[str, str], str] = {}  # of requests in batches: call and function
        self._inspector = inspector

    def plain_fingerprint(self, function: Callable[..., Any], arguments: Any) -> StepPrint:
        return self._inspector.fingerprint(function, arguments) if self._inspector else UNSEEN

    def fingerprint(self, function: Callable[..., Any], arguments: Any) -> StepPrint:
        taken = self.plain_fingerprint(function, arguments)
        return taken._replace(function=taken.function and self._salted(taken.function))

    def request_fingerprint(self) -> StepPrint:
        return StepPrint(self._salted("request"), "")

    def _salted(self, function: str) -> str:
        return digest(self.salt + function)[:16]

    def ticket_of(self, call: str, function: str) -> str:
        """Empty unless the request is in a batch. One of the try's own has any function."""
        return self.tickets.get((call, OWN)) or self.tickets.get((call, function), "")

    def copy_of(self, lent: StepRecord) -> Parcel:
        """A replayed step is saved again, so that each revision holds all that it rests on."""
        names = ("identity", "generation", "scorer", "given", "scorer_name")
        return Parcel(
            replace(
                lent, **{n: getattr(self.blank, n) for n in names}, spent=None, id="", batched=False
            )
        )

    @abstractmethod
    def find(self, call: str, function: str) -> Replayable | None: ...

    @abstractmethod
    def read_blob(self, name: str) -> bytes: ...

    def wait_until_ready(self) -> None:  # noqa: B027
        """Raise unless a new step could be saved."""

    def is_stopping(self) -> bool:
        return False

    def note_step(self) -> None:  # noqa: B027
        """The try has steps, so it is they that are its calls."""

    def prepare(self, parcel: Parcel) -> None:  # noqa: B027
        """Store what must be durable before the record is."""

    @abstractmethod
    def keep(self, parcel: Parcel) -> None: ...

    @abstractmethod
    def note_replay(self, record: StepRecord) -> None: ...


class Stock(NamedTuple):
    """All that a try in a worker may replay. It is sent along, as the log may be out of reach."""

    name: str  # of the try, in the inbox
    blank: StepRecord
    own: dict[str, Replayable]
    lent: dict[tuple[str, str], Replayable]
    blobs: dict[str, bytes]
    refusals: dict[str, BaseException]
    tickets: dict[tuple[str, str], str]


class WorkerShelf(Shelf):
    """New steps go back with the reply, and at once to the inbox if there is one."""

    def __init__(
        self,
        stock: Stock,
        inspector: StepInspector | None,
        inbox: Inbox | None,
        opened: list[tuple[str, str]],
    ) -> None:
        super().__init__(stock.blank, "", inspector)
        self.refusals, self.tickets = stock.refusals, stock.tickets
        self.parcels: list[Parcel] = []
        self.files: dict[str, str] = {}  # the example's own, that replayed steps were made from
        self.inbox = inbox
        self._stock = stock
        self._opened = opened
        self._own, self._blobs = dict(stock.own), dict(stock.blobs)
        # Dask sends a call again by itself when its worker has died.
        with suppress(EvalckptError):
            for parcel in inbox.of_try(stock.name) if inbox else ():
                if parcel is None:
                    break
                self.parcels.append(parcel)
                self._blobs |= parcel.blobs
                self._own[parcel.record.call] = Replayable([parcel.record], "", tuple(parcel.read))
                opened += parcel.opened

    def find(self, call: str, function: str) -> Replayable | None:
        return self._own.get(call) or self._stock.lent.get((call, function))

    def read_blob(self, name: str) -> bytes:
        return self._blobs[name]

    def keep(self, parcel: Parcel) -> None:
        parcel.record.id, parcel.opened = os.urandom(8).hex(), list(dict.fromkeys(self._opened))
        self.parcels.append(parcel)
        try:
            if self.inbox:
                self.inbox.put(f"{self._stock.name}-{len(self.parcels) - 1}", parcel)
        except EvalckptError:
            self.inbox = None  # This and the later ones are saved when the reply comes.

    def note_replay(self, record: StepRecord) -> None:
        self.files |= record.files or {}
