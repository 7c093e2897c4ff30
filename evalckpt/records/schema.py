"""The records of format 3, as docs/format.md describes them.

A kind of record that has a large payload has two classes. The base class is its *index entry*,
with only the members that the index keeps in memory, and decoding an entry skips the payload. The
subclass is the whole record.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import astuple

FORMAT = 3
FINGERPRINTS = 2
SKIPPABLE = "x-"  # A reader skips an unknown kind with this prefix, and refuses any other.
MONEY = "usd"  # the name of the usage that is shown as a cost
MAX_REPEATS = 1_000_000
IDENTITY_DIGITS = 16  # In a record, an identity may be followed by ".<variant>".

Key = str | int
Number = int | float
Usage = dict[str, Number]
ScoreValue = bool | int | float | None
Repeat = Annotated[int, msgspec.Meta(ge=0, lt=MAX_REPEATS)]
Moment = Annotated[float, msgspec.Meta(ge=-1e10, le=1e11)]  # seconds since 1970
if TYPE_CHECKING:
    _Unstored = Any
else:
    _Unstored = None  # the type of a member that is only set in memory, and is invalid in a line
NULL = Raw(b"null")


class Record(Struct, tag_field="kind", omit_defaults=True, gc=False):
    pass


class Error(Struct, frozen=True):
    """An exception that a task or a scorer raised: its type's name, message and traceback."""

    type: str
    message: str
    traceback: str

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


# Control records, which decide what other records mean. Each is written to two files. `order`
# numbers the control records of one writer.


class Header(Record, tag="run"):
    """A writer's settings. It is the writer's first record."""

    order: int
    format: int
    fingerprints: int
    identity: str
    config_hash: str
    config: Any = None
    task: dict[str, str] | None = None  # the fingerprint of each of the task's dependencies
    labels: dict[str, str] = {}  # the name that messages show for each dependency
    watched: dict[str, str] = {}
    libraries: dict[str, str] = {}
    # Hashes of the project's files, command line and variables, if any code cannot be seen into.
    surroundings: dict[str, str] = {}
    vouches: list[str] = []  # the scorers, and "" for the task, that `surroundings` applies to
    variant: str = ""  # tells apart records of one identity; see `compat.v1_settings`
    switches: dict[str, str] = {}  # hashes of values whose change is only noted
    accepts: list[str] = []  # other identities whose outputs were kept
    kept_difference: str = ""  # a hash of how a check found the task to differ from those outputs
    replays: list[str] = []  # identities to inherit steps and scores from, the latest first
    # A hash of the config, the version and the watched files. No step is inherited across a change.
    cache_salt: str = msgspec.field(default="", name="ground")
    scorers: dict[str, str] = {}  # each scorer's id, by its name
    scorer_parts: dict[str, dict[str, str]] = {}
    given_config_hash: str = ""  # the hash without a `Chat`'s settings, if `config` has those
    lower_is_better: list[str] = []  # names of scores, or of scorers for all their scores
    scales: dict[str, tuple[float, float]] = {}  # a judge's lowest and highest score, by its name
    baselines: dict[str, str] = {}  # the run that a judge compares with, by the judge's name
    judges: dict[str, str] = {}  # by each judge's name, the hash of its baseline's outputs, or ""
    imported: str = ""  # the tool that made the results
    adopts: list[str] = []  # imported identities whose outputs are copied to this identity
    repeats: Annotated[int, msgspec.Meta(ge=1, le=MAX_REPEATS)] | None = None
    custom: Any = None
    launch: Any = None  # how `evalckpt resume` starts the run again
    lock: str = ""
    about: dict[str, Any] = {}
    is_update: bool = False  # whether requests saved for other input may be replayed
    has_earlier_work: bool = False  # whether it merges results that have `is_earlier_work`
    is_pruned: bool = False  # whether a prune has dropped the revision
    # These two are set only in a header that a merge has copied from a source run:
    payer: str = ""  # the id of the original writer
    calls: tuple[int, int, Usage] | None = None  # calls paid, calls replayed, replayed usage


class Chunk(Record, tag="chunk"):
    """The keys and hashes of consecutive examples. Its id is a hash of those."""

    id: str
    examples: Raw
    fields: Raw = NULL  # `ChunkFields`


# For each field that has few values: the list of those values, and each example's index into it.
ChunkFields = dict[str, tuple[list[str | int | float | bool | None], list[int]]]


class ChunkExamples(Struct, omit_defaults=True):
    keys: list[Key]
    hashes: list[str]
    wholes: list[str] | None = None


class Dataset(Record, tag="dataset"):
    """One pass over the examples, as a list of chunk ids."""

    order: int
    chunks: list[str]
    size: int
    ended: bool  # whether the iteration ended
    replaces: bool  # whether examples that are not in this pass leave the run
    sequence: bytes = b""  # each example's index in the chunks, if the order differs from theirs


class BlobRecord(Record, tag="blob"):
    """The location of a compressed large value in its writer's blob file."""

    name: str
    file: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f.-]+\.zst$")]
    offset: Annotated[int, msgspec.Meta(ge=0, lt=1 << 44)]
    size: Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]
    crc: int
    unsynced: int = 0  # how many of the writer's blobs, up to this one, were not durable yet

    @property
    def key(self) -> bytes:
        """The key under which the index files this record. No example's key is bytes."""
        return self.name.encode()


class Rerun(Record, tag="rerun"):
    """Voids the records of its targets that have a lower generation."""

    order: int
    id: str
    identities: list[str]
    generation: int
    scores_only: bool
    targets: list[tuple[Key, Repeat]]
    # Other identities that share work with these through updates. Their steps and scores stay
    # valid, but may not be inherited.
    steps_of: list[str] = []
    scores_of: list[str] = []


class End(Record, tag="end"):
    """Says that a writer closed the run."""

    order: int
    finished: list[str] = []  # the ids of the reruns that are finished
    stopped: bool = False  # whether the writer stopped before its work was done


class BatchRecord(Record, tag="batch"):
    """A batch of requests at a provider. The record is written again whenever the batch changes."""

    order: int
    name: str  # evalckpt's name for the batch. Request ids are `<name>-<number>`.
    service: str  # the provider and model, for messages and for estimating a request's cost
    size: int
    time: Moment
    state: str
    id: str = ""  # the provider's id for the batch, once it is known
    finished: int = 0
    is_closed: bool = False  # whether every reply that will ever come has been saved
    answered: int = 0
    spent: Usage | None = None  # the replies' cost, which is counted through their own records
    upload: str = ""  # the provider's id for the file of requests, if there is one
    ceiling: Usage | None = None  # the most that it may cost, if it was sized from the price


class StoredMetric(Struct, omit_defaults=True):
    value: float | None
    n: int
    resamples: list[float | None] = []  # None where the function gave no number
    lower_is_better: bool = False
    error: str = ""


class MetricsRecord(Record, tag="x-metrics"):
    """Metrics over a whole run. They are valid only while the results have the hash `basis`."""

    order: int
    basis: str
    metrics: dict[str, StoredMetric]


class StoredDecision(Struct, omit_defaults=True):
    """The members of a `Decision`, and what is needed to tell whether it still holds."""

    outcome: str
    score: str
    n: int
    total: int
    last_key: Key  # the example at which the question was answered
    calls: int = 0
    range: tuple[float, float] = (0.0, 1.0)
    tolerance: float | None = None
    against: str | None = None
    within: float | None = None
    mean: float | None = None
    failures: int = 0
    rivals: tuple[str, ...] = ()
    rival_failures: int = 0
    earlier_outputs: int = 0
    calls_saved: int = 0
    usd_saved: float | None = None
    seconds_saved: float | None = None
    baseline_path: str = ""  # where the baseline can be opened again, if it is another run
    baseline_scoring: str = ""  # the hash of its identity and scorers, if it is a revision
    baseline_hash: str = ""  # of its scores up to `last_key`, or of a table's whole file
    baseline_is_table: bool = False
    baseline_from_run: str = ""  # `baseline_path`, relative to the run's folder


class DecisionRecord(Record, tag="x-decision"):
    """What `until` decided. It is valid only while the results have the hash `basis`."""

    order: int
    basis: str
    prefix: str = ""  # the hash of the examples and scores up to the deciding one
    decision: StoredDecision | None = None


class FileRecord(Record, tag="file"):
    """The hash of a user's file when a writer checked it. File records are numbered separately."""

    order: int
    path: str
    hash: str = ""
    other: str = ""  # an alternative path, tried if `path` is gone
    signature: str = ""  # the file's size and times
    owner: str = ""  # the identity or scorer whose results all depend on the file
    written: bool = False  # whether calls write the file, in which case nothing depends on it
    raw: bool = False  # whether the file is read as bytes, so that its line ends count


# Records about one example. `hash` is the input hash, and `whole` is the hash of the whole example.
# `files` has the hashes of the files that belong to that example alone.


class Reading(Struct, frozen=True, gc=False):
    """What a ready scorer found in an output. A score record has these among its own members."""

    answer: str = ""  # the same text for equal answers to one example, or empty if it has no vote
    no_answer: bool = False
    fallback: bool = False  # No statement marked the answer.
    conflict: bool = False  # The output also states a different answer.
    bad_target: bool = False  # The example's target is malformed, so there is no verdict.
    order_decided: bool = False  # A judge's verdict on two outputs changed with their order.
    against: str = ""  # the hash of the baseline's output that a judge compared with


NO_READING = Reading()


class ScoreEntry(Struct, frozen=True, gc=False):
    """The index entry of a score. An output's score entries form a linked list, newest first."""

    name: str
    scorer: str
    whole: str
    generation: int
    value: ScoreValue | dict[str, ScoreValue]
    failed: bool
    set_aside: bool
    position: int  # 0 if the record holds nothing beyond this entry
    files: dict[str, str] | None
    writer: tuple[int, str]
    older: "ScoreEntry | None"
    reading: Reading = NO_READING
    outage: str = ""

    @property
    def rank(self) -> int:
        """A sound score replaces one that was made during an outage, and that replaces an error."""
        return 0 if self.failed else 1 if self.outage else 2


class ResultEntry(Record):
    """The index entry of a result, which is an output or an error."""

    id: int
    identity: str
    key: Key
    hash: str
    repeat: Repeat = 0
    whole: str = ""  # stored only if it differs from `hash`; the index fills it in
    generation: int = 0
    loose: bool = False  # The recorded dataset does not have this example yet.
    seconds: float = 0.0
    usage: Usage | None = None
    spent: Usage | None = None  # what to count as spent, if not all of `usage`
    blobs: list[str] | None = None
    input_blobs: list[str] | None = None
    scores: dict[str, ScoreValue] | None = None  # the scores that were given to `save`
    files: dict[str, str] | None = None
    retried: bool = False  # It followed a failed attempt, which may not be in the log.
    cut_off: bool = False  # The token limit ended the last reply.
    replayed_seconds: float = 0.0  # the part of `seconds` that replayed steps first took
    outage: str = ""  # how a request failed for good, although the task returned this output
    # Set by the index, never stored:
    position: int = 0
    score_entries: _Unstored = None
    older: _Unstored = None


class OutputEntry(ResultEntry, tag="output"):
    @property
    def keep_steps(self) -> bool:
        """The attempt after an outage goes on from the steps that had succeeded."""
        return bool(self.outage)


class ErrorEntry(ResultEntry, tag="error"):
    set_aside: bool = False
    keep_steps: bool = False
    gave_up: bool = False


class OutputRecord(OutputEntry, tag="output"):
    started: Moment | None = None
    input: Raw = NULL
    output: Raw = NULL
    metadata: Raw = NULL
    explanations: dict[str, str] | None = None
    steps: list[str] | None = None  # the calls of its outermost steps, in order
    unsaved: int = 0  # how many of its attempt's requests are not among the steps
    is_earlier_work: bool = False  # A merge has copied it from a writer of format 1 or 2.


class ErrorRecord(ErrorEntry, tag="error"):
    started: Moment | None = None
    input: Raw = NULL
    metadata: Raw = NULL
    error: Error | None = None
    steps: list[str] | None = None


class ScoreRecord(Record, tag="score"):
    """A scorer's verdict on the output whose id is `of`."""

    of: int
    key: Key
    name: str
    scorer: str
    value: ScoreValue | dict[str, ScoreValue]
    repeat: Repeat = 0
    whole: str = ""  # stored only if it differs from the output record's
    generation: int = 0
    usage: Usage | None = None
    explanations: dict[str, str] | None = None
    error: Error | None = None
    set_aside: bool = False
    files: dict[str, str] | None = None
    spent: Usage | None = None
    steps: list[str] | None = None
    given: str = ""  # the same as in the scorer's steps
    no_answer: bool = False
    outage: str = ""  # how a request failed for good, although the scorer returned this value
    unsaved: int = 0
    answer: str = ""
    fallback: bool = False
    conflict: bool = False
    bad_target: bool = False
    order_decided: bool = False
    against: str = ""
    is_earlier_work: bool = False  # as in `OutputRecord`

    @property
    def reading(self) -> Reading:
        flags = self.no_answer, self.fallback, self.conflict, self.bad_target, self.order_decided
        has_any = self.answer or self.against or True in flags
        return Reading(self.answer, *flags, self.against) if has_any else NO_READING

    def set_reading(self, reading: Reading) -> None:
        self.answer, self.no_answer = reading.answer, reading.no_answer
        self.fallback, self.conflict = reading.fallback, reading.conflict
        self.bad_target, self.order_decided = reading.bad_target, reading.order_decided
        self.against = reading.against


class ExampleEntry(Record, tag="example"):
    """The present content of an example, if no result holds that content."""

    key: Key
    hash: str
    whole: str
    loose: bool = False
    binds: list[tuple[Repeat, int]] = []  # ids of its outputs that were saved with no input
    input_blobs: list[str] | None = None
    position: int = 0


class ExampleRecord(ExampleEntry, tag="example"):
    input: Raw = NULL


class StepEntry(Record, tag="step"):
    """The index entry of a step, which is a saved call inside a task or a scorer."""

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
    scorer: str = ""  # the id of the scorer that made the step; empty for the task
    given: str = ""  # the hash of the example and the output that this scorer was given
    function: str = ""  # the called function's fingerprint; if empty, the step is not inherited
    reader: str = ""  # identifies the step's code; steps with one reader share their files
    id: str = ""  # set for a step that came through the inbox or from a batch
    scorer_name: str = ""
    model: str = ""
    served: str = ""  # the model that the reply names
    content: str = ""  # for a nested request, the `call` that it would have with no outer step
    position: int = 0


class StepRecord(StepEntry, tag="step"):
    name: str = ""
    awaited: bool = False
    seconds: float | None = None
    ended: Moment | None = None
    retried: bool = False  # whether it was made after a failed attempt
    batched: bool = False
    replayed: bool = False  # whether it is a copy of a step that earlier work has paid for
    cut_off: bool = False
    inside: list[str] | None = None  # the calls of the steps that were made inside it
    offered: Usage | None = None  # the part of `usage` that the task may also report itself
    recorded: Usage | None = None  # the part of `usage` from the recorded requests inside it
    reported: bool = False  # for a copy: whether the original's usage was reported by hand
    sample: str = ""  # for a copy from other work, an id of the original reply
    reply: Raw = NULL  # a recorded request's exact reply: its content type and its body
    settings: Raw = NULL  # the rest of a request's body, stored like a conversation of one message
    messages: Raw = NULL  # a request's messages, in the form that `conversation` describes
    output: Raw = NULL
    metadata: Raw = NULL


class RequestEntry(StepEntry, tag="request"):
    """A step that is in a provider's batch, and has no value yet."""


class RequestRecord(RequestEntry, tag="request"):
    name: str = ""
    retried: bool = False
    settings: Raw = NULL
    messages: Raw = NULL


class Attempt(Record, tag="attempt"):
    """An attempt that gave no result, with what it cost and whether its steps are void."""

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
    scorer: str = ""  # with `given`, says which scoring the attempt was for
    given: str = ""
    scorer_name: str = ""  # with `model`, says what `spent` was spent on
    model: str = ""
    reported: list[str] = []  # the calls of the steps whose usage it had reported by hand


class InFlight(Record, tag="flight"):
    """Says that work on an example began or ended. Written after a crash, to find its cause."""

    identity: str
    key: Key
    hash: str
    began: bool
    repeat: Repeat = 0
    generation: int = 0
    alone: bool = False


class LabelRecord(Struct, tag_field="kind", tag="label", omit_defaults=True, frozen=True):
    """A person's value for one score of one output. It is kept in `labels`, outside the log."""

    order: int  # one more than that of any earlier label for the key, repeat and score
    key: Key
    score: str
    output: str  # the hash of the output's content
    hash: str = ""  # the hash of the task's inputs
    whole: str = ""  # the hash of the whole example
    fields: tuple[str, ...] = ()  # a hash of each field of the example, with its name
    repeat: Repeat = 0
    value: ScoreValue = None  # None takes the label back.
    note: str = ""
    scale: tuple[float, float] | None = None  # the judge's, when the label was given
    # For a judge that compares with a baseline:
    baseline: str = ""  # the hash of all the baseline's outputs
    against: str = ""  # the hash of the one that was compared with, if the judge gave a verdict


ControlRecord = Header | Dataset | Rerun | End | BatchRecord | MetricsRecord | DecisionRecord
Indexed = (
    ControlRecord
    | Chunk
    | OutputEntry
    | ErrorEntry
    | ScoreRecord
    | ExampleEntry
    | StepEntry
    | RequestEntry
    | Attempt
    | InFlight
    | FileRecord
    | BlobRecord
)
Full = OutputRecord | ErrorRecord | ScoreRecord | ExampleRecord | StepRecord | RequestRecord
KINDS = frozenset(kind.__struct_config__.tag for kind in Indexed.__args__)


class Envelope(Struct):
    """The members that can be read from a record of any format, even a newer one."""

    kind: str
    format: int = FORMAT
    fingerprints: int = FINGERPRINTS


_encode = msgspec.json.Encoder().encode
decode_entry: Callable[[bytes], Any] = msgspec.json.Decoder(Indexed).decode
decode_chunk = msgspec.json.Decoder(ChunkExamples).decode
decode_full = msgspec.json.Decoder(Full).decode
decode_label = msgspec.json.Decoder(LabelRecord).decode
# ValueError covers msgspec's own errors and bad UTF-8.
UNDECODABLE = (msgspec.DecodeError, ValueError, RecursionError)


_ENTRY_TYPES: dict[type, tuple[type, int]] = {
    full: (entry, len(entry.__struct_fields__))
    for full in Full.__args__
    for entry in full.__bases__
    if entry is not Record
}


def entry_of(record: Record) -> Any:
    """Return a record's index entry, as `decode_entry` would for its line."""
    if found := _ENTRY_TYPES.get(type(record)):
        return found[0](*astuple(record)[: found[1]])
    return record


def encode(record: Record | LabelRecord) -> bytes:
    body = _encode(record)
    return body if body.isascii() else one_line(body)


def one_line(body: bytes) -> bytes:
    """Escape the Unicode line separators, which JSON allows but some tools split lines at."""
    if 0xA8 not in body and 0xA9 not in body and 0x85 not in body:
        return body
    return (
        body.replace(b"\xe2\x80\xa8", b"\\u2028")
        .replace(b"\xe2\x80\xa9", b"\\u2029")
        .replace(b"\xc2\x85", b"\\u0085")
    )
