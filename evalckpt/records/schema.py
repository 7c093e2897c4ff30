"""The records of format 2, as docs/format.md describes them.

Records with a payload have a *head*: the members that recovery keeps in memory. Decoding a
head passes over the payload without building it.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import astuple

FORMAT = 2
FINGERPRINTS = 2
SKIPPABLE = "x-"  # A reader passes over an unknown kind with this prefix, and refuses others.
MONEY = "usd"  # the name of the usage that is shown as a cost
MAX_REPEATS = 1_000_000
IDENTITY_DIGITS = 16  # A record's stamp is an identity, and may go on with ".<variant>".

Key = str | int
Number = int | float
Usage = dict[str, Number]
ScoreValue = bool | int | float | None
Repeat = Annotated[int, msgspec.Meta(ge=0, lt=MAX_REPEATS)]
Moment = Annotated[float, msgspec.Meta(ge=-1e10, le=1e11)]  # seconds since 1970
if TYPE_CHECKING:
    _Unstored = Any
else:
    _Unstored = None  # A line that gives such a member a value is invalid.
NULL = Raw(b"null")


class Record(Struct, tag_field="kind", omit_defaults=True, gc=False):
    pass


class Error(Struct, frozen=True):
    """What a task or a scorer raised."""

    type: str
    message: str
    traceback: str

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


# Records that steer a run. Each is written twice; `order` is its place among its writer's.


class Header(Record, tag="run"):
    order: int
    format: int
    fingerprints: int
    identity: str
    config_hash: str
    config: Any = None
    task: dict[str, str] | None = None  # what the task is made of: a hash for each part
    labels: dict[str, str] = {}  # what people call each part
    watched: dict[str, str] = {}
    libraries: dict[str, str] = {}
    variant: str = ""  # in fingerprints of version 1, the hash of `switches`
    switches: dict[str, str] = {}  # hashes of values that are passed over, with a note
    accepts: list[str] = []  # other identities whose outputs were kept
    replays: list[str] = []  # those whose steps and scores an update may take, the latest first
    ground: str = ""  # the hash of what stands for the unseen: config, version and watched files
    scorers: dict[str, str] = {}
    scorer_parts: dict[str, dict[str, str]] = {}
    given_config_hash: str = ""  # where `config` also shows the settings of a task of ours
    lower_is_better: list[str] = []  # the names of scores, or of scorers for all of theirs
    imported: str = ""  # the tool that made the results
    adopts: list[str] = []  # imported identities, whose outputs are taken over
    repeats: Annotated[int, msgspec.Meta(ge=1, le=MAX_REPEATS)] | None = None
    custom: Any = None
    launch: Any = None  # how `evalckpt resume` starts the run again
    lock: str = ""
    about: dict[str, Any] = {}


class Chunk(Record, tag="chunk"):
    id: str
    examples: Raw
    fields: Raw = NULL  # `ChunkFields`


# Fields that have few values: by name, those values, and the number of each example's among them.
ChunkFields = dict[str, tuple[list[str | int | float | bool | None], list[int]]]


class ChunkExamples(Struct, omit_defaults=True):
    keys: list[Key]
    hashes: list[str]
    wholes: list[str] | None = None


class Dataset(Record, tag="dataset"):
    order: int
    chunks: list[str]
    size: int
    ended: bool  # whether the iteration ended
    replaces: bool  # whether the examples that it lacks leave the run
    sequence: bytes = b""  # where it is those chunks in another order, each example's place in them


class BlobRecord(Record, tag="blob"):
    """Where a large value lies, compressed, in its writer's pack."""

    name: str
    file: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f.-]+\.zst$")]
    offset: Annotated[int, msgspec.Meta(ge=0, lt=1 << 44)]
    size: Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]
    crc: int
    unsynced: int = 0  # how many of the writer's blobs, up to this one, were not durable yet

    @property
    def key(self) -> bytes:
        """It is looked up as an example's records are, under a key that no example can have."""
        return self.name.encode()


class Rerun(Record, tag="rerun"):
    order: int
    id: str
    identities: list[str]
    generation: int
    scores_only: bool
    targets: list[tuple[Key, Repeat]]
    # Other identities, which updates have shared work with. They keep theirs, but lend it no more.
    steps_of: list[str] = []
    scores_of: list[str] = []


class End(Record, tag="end"):
    order: int
    finished: list[str] = []  # reruns
    stopped: bool = False  # whether it left before its work was done


class BatchRecord(Record, tag="batch"):
    """Requests that go to a provider together. It is written again whenever it changes."""

    order: int
    name: str  # ours. Its requests' ids are `<name>-<number>`.
    service: str  # which provider and model, for people and to tell what a request costs
    size: int
    time: Moment
    state: str
    id: str = ""  # the provider's, once it is known
    finished: int = 0
    is_closed: bool = False  # whether all that will come of it has been saved
    answered: int = 0
    spent: Usage | None = None  # by its replies, whose own records count it


class StoredMetric(Struct, omit_defaults=True):
    value: float | None
    n: int
    resamples: list[float | None] = []  # None where the function gave no number
    lower_is_better: bool = False
    error: str = ""


class MetricsRecord(Record, tag="x-metrics"):
    """Figures over a whole run. They count only while its results have the hash `basis`."""

    order: int
    basis: str
    metrics: dict[str, StoredMetric]


class FileRecord(Record, tag="file"):
    """What a user's file held when a writer looked. It has an `order` of its own."""

    order: int
    path: str
    hash: str = ""
    other: str = ""  # another spelling of the path
    signature: str = ""
    owner: str = ""  # the identity or the scorer whose every result depends on it
    written: bool = False  # whether calls write it, so that nothing depends on it
    raw: bool = False  # whether its bytes are read as they are, so that its line ends count


# Records about one example. `files` are those that belong to it, with their hashes.


class Mark(Struct, frozen=True, gc=False):
    """What recovery keeps of a score record. Those of one output are linked, newest first."""

    name: str
    scorer: str
    whole: str
    generation: int
    value: ScoreValue | dict[str, ScoreValue]
    failed: bool
    set_aside: bool
    position: int  # 0 where the record holds nothing more
    files: dict[str, str] | None
    writer: tuple[int, str]
    older: "Mark | None"
    no_answer: bool = False


class Head(Record):
    id: int
    identity: str
    key: Key
    hash: str
    repeat: Repeat = 0
    whole: str = ""  # stored where it differs from `hash`; recovery fills it in
    generation: int = 0
    loose: bool = False  # The recorded dataset does not have this example yet.
    seconds: float = 0.0
    usage: Usage | None = None
    spent: Usage | None = None  # where it differs from `usage`: steps count their own
    blobs: list[str] | None = None
    input_blobs: list[str] | None = None
    scores: dict[str, ScoreValue] | None = None  # given to `save`
    files: dict[str, str] | None = None
    retried: bool = False  # It came after a failed try, which the log may not show otherwise.
    cut_off: bool = False  # The token limit ended the last reply.
    # Set by recovery, never stored:
    position: int = 0
    marks: _Unstored = None
    older: _Unstored = None


class OutputHead(Head, tag="output"):
    pass


class ErrorHead(Head, tag="error"):
    set_aside: bool = False
    keep_steps: bool = False
    gave_up: bool = False


class OutputRecord(OutputHead, tag="output"):
    started: Moment | None = None
    input: Raw = NULL
    output: Raw = NULL
    metadata: Raw = NULL
    explanations: dict[str, str] | None = None
    steps: list[str] | None = None  # the calls of its outermost steps, in order


class ErrorRecord(ErrorHead, tag="error"):
    started: Moment | None = None
    input: Raw = NULL
    metadata: Raw = NULL
    error: Error | None = None
    steps: list[str] | None = None


class ScoreRecord(Record, tag="score"):
    of: int
    key: Key
    name: str
    scorer: str
    value: ScoreValue | dict[str, ScoreValue]
    repeat: Repeat = 0
    whole: str = ""  # where it differs from the output record's
    generation: int = 0
    usage: Usage | None = None
    explanations: dict[str, str] | None = None
    error: Error | None = None
    set_aside: bool = False
    files: dict[str, str] | None = None
    spent: Usage | None = None
    steps: list[str] | None = None
    given: str = ""  # as its steps have it
    no_answer: bool = False


class ExampleHead(Record, tag="example"):
    """An example as it is now, where no output record holds it."""

    key: Key
    hash: str
    whole: str
    loose: bool = False
    binds: list[tuple[Repeat, int]] = []  # outputs saved with no input, which answer this one
    input_blobs: list[str] | None = None
    position: int = 0


class ExampleRecord(ExampleHead, tag="example"):
    input: Raw = NULL


class StepHead(Record, tag="step"):
    identity: str
    key: Key
    hash: str
    call: str
    repeat: Repeat = 0
    generation: int = 0
    usage: Usage | None = None
    spent: Usage | None = None
    blobs: list[str] | None = None
    files: dict[str, str] | None = None
    scorer: str = ""  # the id of the scorer that made it
    given: str = ""  # the hash of the example and the output that this scorer was given
    function: str = ""  # the fingerprint of what was called. Without one, a step is never lent.
    reader: str = ""  # which of its task's or scorer's files it rests on
    id: str = ""  # of one that came through the inbox, or from a batch
    scorer_name: str = ""
    model: str = ""
    position: int = 0


class StepRecord(StepHead, tag="step"):
    name: str = ""
    awaited: bool = False
    seconds: float | None = None
    retried: bool = False  # whether it was made after a failed try
    batched: bool = False
    cut_off: bool = False
    inside: list[str] | None = None  # the calls of the steps that were made inside it
    offered: Usage | None = None  # the part of `usage` that the task may yet pass on by hand
    messages: Raw = NULL  # a request's, as pieces
    output: Raw = NULL
    metadata: Raw = NULL


class RequestHead(StepHead, tag="request"):
    """A step that is in a provider's batch, and has no value yet."""


class RequestRecord(RequestHead, tag="request"):
    name: str = ""
    retried: bool = False
    messages: Raw = NULL


class Attempt(Record, tag="attempt"):
    """A try that gave no result: what it cost, and whether its steps are void."""

    identity: str
    key: Key
    hash: str
    repeat: Repeat = 0
    seconds: float = 0.0
    spent: Usage | None = None
    keep_steps: bool = False
    payer: str = ""  # in a merged run, the id of the writer whose spending this carries over
    generation: int = 0
    failed: bool = False  # whether the task failed, as opposed to being cut short
    drops: list[str] = []  # the calls of steps that are void, although the others are kept
    scorer: str = ""  # with `given`, whose steps these are
    given: str = ""
    scorer_name: str = ""  # with `model`, what it was spent on
    model: str = ""


class Flight(Record, tag="flight"):
    """Work on an example began or ended. Written only after a death, to find its cause."""

    identity: str
    key: Key
    hash: str
    began: bool
    repeat: Repeat = 0
    generation: int = 0
    alone: bool = False


Steering = Header | Dataset | Rerun | End | BatchRecord | MetricsRecord
Indexed = (
    Steering
    | Chunk
    | OutputHead
    | ErrorHead
    | ScoreRecord
    | ExampleHead
    | StepHead
    | RequestHead
    | Attempt
    | Flight
    | FileRecord
    | BlobRecord
)
Full = OutputRecord | ErrorRecord | ScoreRecord | ExampleRecord | StepRecord | RequestRecord
KINDS = frozenset(kind.__struct_config__.tag for kind in Indexed.__args__)


class Envelope(Struct):
    """As much as can be read from a record of any format."""

    kind: str
    format: int = FORMAT
    fingerprints: int = FINGERPRINTS


_encode = msgspec.json.Encoder().encode
decode_head: Callable[[bytes], Any] = msgspec.json.Decoder(Indexed).decode
decode_chunk = msgspec.json.Decoder(ChunkExamples).decode
decode_full = msgspec.json.Decoder(Full).decode
# ValueError covers msgspec's own errors and bad UTF-8.
UNDECODABLE = (msgspec.DecodeError, ValueError, RecursionError)


_HEADS: dict[type, tuple[type, int]] = {
    full: (head, len(head.__struct_fields__))
    for full in Full.__args__
    for head in full.__bases__
    if head is not Record
}


def head_of(record: Record) -> Any:
    """What `decode_head` would give for the record's line."""
    if found := _HEADS.get(type(record)):
        return found[0](*astuple(record)[: found[1]])
    return record


def encode(record: Record) -> bytes:
    body = _encode(record)
    return body if body.isascii() else one_line(body)


def one_line(body: bytes) -> bytes:
    if 0xA8 not in body and 0xA9 not in body and 0x85 not in body:
        return body
    # JSON allows these three raw, but some tools end a line at them.
    return (
        body.replace(b"\xe2\x80\xa8", b"\\u2028")
        .replace(b"\xe2\x80\xa9", b"\\u2029")
        .replace(b"\xc2\x85", b"\\u0085")
    )
