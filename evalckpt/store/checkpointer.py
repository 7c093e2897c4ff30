"""`PerExampleCheckpointer`: saves each example's result, for the runner or a user's own loop."""

import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from types import TracebackType
from typing import Any

from msgspec import Raw

from evalckpt.dependencies.fingerprints import Dependencies, version_part
from evalckpt.dependencies.project import Project
from evalckpt.dependencies.subjects import as_watched
from evalckpt.errors import BadInput, GiveUp, StorageError
from evalckpt.fs import PathLike, Storage, StorageOptions, open_storage
from evalckpt.records import schema
from evalckpt.records.encoding import NOTHING, Packed, digest, pack
from evalckpt.records.schema import MAX_REPEATS, Key, OutputEntry, ResultEntry
from evalckpt.store.examples import ExampleId, Shard, as_key, as_shard, in_shard, slot_of
from evalckpt.store.ids import Ids
from evalckpt.store.read.result import Result
from evalckpt.store.read.rules import is_final
from evalckpt.store.read.view import Recovery, View
from evalckpt.store.rows import DatasetPass, KeyOption, as_inputs
from evalckpt.store.settings.reconciliation import OnChange, Settings
from evalckpt.store.values import (
    Output,
    Verdict,
    add_usage,
    as_usage,
    as_verdict,
    describe,
    is_cut_off,
)
from evalckpt.store.write.outcomes import Assignment, Outcome
from evalckpt.store.write.recorder import Recorder


class PerExampleCheckpointer:
    """Saves outputs one at a time, and says which examples are left. Safe across threads.

    `config` is all that the outputs depend on; `version` may stand for your code, and `watch`
    names files and folders that they depend on. Each process that writes the run at the same time
    needs its own `shard`, which also narrows `pending`.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        config: Any = None,
        version: str | int | None = None,
        on_change: OnChange = "refuse",
        custom: Any = None,
        shard: Shard | None = None,
        watch: Iterable[PathLike] | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        task = Dependencies(
            {} if version is None else version_part(version), watch=as_watched(watch)
        )
        settings = Settings(Project(), config, task, custom=custom, on_change=on_change)
        self._attach(Recorder(open_storage(path, storage_options), settings, as_shard(shard)))
        try:
            self._restored = View(self._rules).restored
        except BaseException:
            self._close(cleanly=False)
            raise

    @classmethod
    def _open(
        cls,
        storage: Storage,
        settings: Settings,
        shard: Shard | None = None,
        dry_run: bool = False,
        rows: DatasetPass | None = None,
    ) -> "PerExampleCheckpointer":
        """Open a run for the runner or an importer, which know more settings than a loop does."""
        checkpointer = cls.__new__(cls)
        checkpointer._attach(Recorder(storage, settings, shard, dry_run, rows))
        return checkpointer

    def _attach(self, recorder: Recorder) -> None:
        self._recorder, self._rules = recorder, recorder.rules
        self._lock = threading.RLock()
        self._dataset: dict[Key, ExampleId] = {}  # the examples that this checkpointer has seen
        self._handed_out: dict[Key, Packed] = {}  # examples as they were when `pending` gave them
        self._passes_begun = self._passes_ended = 0
        self._closed = False

    @property
    def recovery(self) -> Recovery:
        """What was found when the run was opened, and any damaged blobs that were met since."""
        return Recovery(self._restored, *self._recorder.damage())

    def _id_of(self, key: Key) -> ExampleId:
        with self._lock:
            return self._dataset.get(key) or self._recorder.known.get(key) or ExampleId(key, "", "")

    def _entry(self, key: Key, repeat: int = 0) -> ResultEntry | None:
        with self._lock:
            return self._rules.entry(slot_of(key, repeat), self._id_of(key).hash)

    def _is_done(self, key: Key, repeat: int) -> bool:
        entry = self._entry(key, repeat)
        return entry is not None and is_final(entry) and self._rules.are_intact(entry.blobs)

    def __contains__(self, key: object) -> bool:
        """Whether the key has an output."""
        entry = self._entry(as_key(key))
        return type(entry) is OutputEntry and self._rules.are_intact(entry.blobs)

    def __getitem__(self, key: Key) -> Result:
        entry = self._entry(as_key(key))
        if entry is None:
            raise KeyError(key)
        self._recorder.sync()  # Another thread may be in the middle of saving it.
        return Result(self._rules, entry, self._id_of(entry.key).whole)

    def pending(
        self,
        examples: Iterable[Any],
        key: KeyOption = None,
        *,
        repeat: int = 0,
        inputs: Iterable[str] | None = None,
    ) -> Iterator[tuple[Key, Any]]:
        """Yield `(key, example)` for each example that is new, edited or failed.

        With `inputs`, only an edit to those fields makes an example pending. An edit to another
        field keeps the output, and voids the scores that were saved with it.

        Several calls add up to one dataset. Examples that none of them had leave the run when
        the checkpointer is closed without an error.
        """
        rows = DatasetPass(examples, key, None if inputs is None else as_inputs(inputs))
        with self._lock:
            self._check_open()
            self._recorder.keep_secrets_of(rows)
            self._recorder.recognise(rows, is_loop=True)
            self._passes_begun += 1
        registered = self._register(rows)
        if not rows.is_sequence:
            return self._not_done(registered, repeat)
        for _ in registered:  # The whole dataset is on record before the first call.
            pass
        return self._not_done(rows.rows(), repeat)

    def _register(self, rows: DatasetPass) -> Iterator[tuple[ExampleId, Any]]:
        for example, row in rows.rows():
            with self._lock:
                earlier = self._dataset.get(example.key, example)
                if earlier != example and earlier.hash:
                    raise BadInput(
                        f"The key {example.key!r:.80} was given to this checkpointer with two "
                        "different examples. Calls of pending() add up to one dataset, so make "
                        "the keys unique."
                    )
                self._recorder.notice(example, row, lenient=rows.inputs is not None)
                self._dataset[example.key] = example
                if self._rules.header.adopts and in_shard(example.key, self._recorder.shard):
                    self._recorder.adopter.offer(rows, example, row, None, loose=True)
            yield example, row
        with self._lock:
            ids = Ids(self._dataset.values())
            is_all = ids.chunk_names() == rows.ids.chunk_names()
            self._recorder.record_dataset(
                ids, rows.columns() if is_all else {}, ended=True, replaces=False
            )
            self._passes_ended += 1

    def _not_done(
        self, rows: Iterable[tuple[ExampleId, Any]], repeat: int
    ) -> Iterator[tuple[Key, Any]]:
        for example, row in rows:
            if in_shard(example.key, self._recorder.shard) and not self._is_done(
                example.key, repeat
            ):
                self._check_open()
                self._recorder.begin()  # If the folder is read-only, fail before any paid call.
                self._handed_out[example.key] = self._recorder.pack_example(row)
                yield example.key, row

    def save(
        self,
        key: Key,
        output: Any,
        *,
        input: Any = None,
        scores: Mapping[str, Any] | None = None,
        repeat: int = 0,
        error: BaseException | str | None = None,
        seconds: float | None = None,
        started: float | None = None,
    ) -> None:
        """Save an output, in place of any earlier one, and return once it is durable.

        `output` may be an `Output`. `input` is needed only for an example that did not come
        from `pending`. With `error`, the example is saved as failed, unless it has an output.
        """
        key = as_key(key)
        if type(repeat) is not int or not 0 <= repeat < MAX_REPEATS:
            raise BadInput(f"repeat must be an integer from 0 to 999,999, not {repeat!r:.60}.")
        if not (scores is None or type(scores) is dict or isinstance(scores, Mapping)):
            raise BadInput(
                f'scores must be a dict such as {{"correct": True}}, not {scores!r:.60}.'
            )
        self._check_open()
        packed, content, earlier_hash = self._handed_out.get(key, NOTHING), "", ""
        if packed is NOTHING and input is not None:
            credentials = self._recorder.credentials
            packed = pack(input, "input", credentials=credentials)
            content = digest(input, "input", credentials=credentials)
            # Earlier releases hashed an example with its credentials.
            earlier_hash = digest(input, "input", lenient=True) if credentials.found else ""
        outcome, verdict = Outcome(), None
        if isinstance(output, Output):
            outcome.usage = as_usage(output.usage)
            outcome.metadata = pack(dict(output.metadata or {}) or None, "metadata", True)
            outcome.cut_off, output = is_cut_off(output.metadata), output.value
        if error is not None:
            outcome.error = describe(error, self._recorder.secrets)
            outcome.gave_up = outcome.set_aside = isinstance(error, GiveUp)
        else:
            outcome.value = pack(output, "output")
            if scores:
                verdict = as_verdict(scores)
                outcome.usage = outcome.usage or {}
                add_usage(outcome.usage, verdict.usage)
        if seconds is not None:
            if not 0 <= seconds < 1e9:
                raise BadInput(f"seconds must be a duration, not {seconds!r:.60}.")
            outcome.seconds = float(seconds)
            outcome.started = time.time() - seconds if started is None else float(started)
            if not 0 <= outcome.started < 1e11:
                raise BadInput(f"started must be what time.time() gave, not {started!r:.60}.")
        # Blobs are compressed outside the lock, so that other threads need not wait.
        self._recorder.store_blobs(packed, outcome.value or NOTHING, outcome.metadata)
        with self._lock:
            example = self._id_of(key)
            if content and example.whole not in (content, earlier_hash or content):
                example = ExampleId(key, content, content)
            slot = slot_of(key, repeat)
            replaces = error is None and self._rules.entry(slot, example.hash) is not None
            generation = self._rules.generation(slot) + replaces
            loose = example != self._recorder.known.get(key)
            assignment = Assignment(example, repeat, generation, loose)
            self._save_result(assignment, packed, outcome, verdict, awaited=True)
            self._recorder.known[key] = self._dataset[key] = example
            if error is None:
                self._handed_out.pop(key, None)
            if not self._recorder.has_repeats:  # Otherwise more may be saved for this key.
                self._recorder.finish_example(example)
        self._recorder.sync()
        self._recorder.keep_snapshot()

    def _save_result(
        self,
        work: Assignment,
        row: Packed,
        outcome: Outcome,
        scores: Verdict | None = None,
        awaited: bool = False,
    ) -> ResultEntry:
        """Append an output or an error, for `save`, the runner and the importers alike.

        `scores` go into the same record. `awaited` promises that a sync comes next.
        """
        recorder = self._recorder
        example, value, metadata = work.id, outcome.value or NOTHING, outcome.metadata
        record: Any = (schema.OutputRecord if outcome.error is None else schema.ErrorRecord)(
            recorder.new_id(),
            recorder.rules.stamp,
            example.key,
            example.hash,
            work.repeat,
            "" if example.whole is example.hash else example.stored_whole,
            work.generation,
            work.loose,
            outcome.seconds,
        )
        record.started, record.input = outcome.started, Raw(row.json)
        if outcome.error is None:
            record.output, record.cut_off = Raw(value.json), outcome.cut_off
            record.outage = outcome.outage
            record.unsaved = outcome.step_summary.unsaved if outcome.step_summary else 0
        else:
            record.error = outcome.error
            record.set_aside, record.gave_up = outcome.set_aside, outcome.gave_up
            record.keep_steps = bool(outcome.step_summary and outcome.step_summary.keep_steps)
        if outcome.step_summary:
            record.steps = outcome.step_summary.calls or None
            record.retried = outcome.step_summary.retried
            if replayed := outcome.step_summary.replayed_seconds:
                record.seconds = round(record.seconds + replayed, 6)
                record.replayed_seconds = replayed
        if scores:  # No scorer could make these again, so they must not be lost separately.
            record.scores, record.explanations = scores.value, scores.explanations
        if outcome.usage:
            record.usage = outcome.usage
            record.spent = None if outcome.spent == outcome.usage else outcome.spent
        if outcome.files:
            record.files = outcome.files
        if metadata is not NOTHING:
            record.metadata = Raw(metadata.json)
        if row.blobs or value.blobs or metadata.blobs:
            record.input_blobs = recorder.store_blobs(row)
            record.blobs = recorder.store_blobs(value, metadata)
        entry: ResultEntry = recorder.append(record, awaited)
        return entry

    def _save_score(
        self, work: Assignment, entry: ResultEntry, name: str, outcome: Outcome
    ) -> None:
        """Append what the scorer `name` has said of an output, or its error."""
        rules = self._recorder.rules
        verdict: Verdict | None = outcome.value
        fingerprint = rules.header.scorers[name]
        record = schema.ScoreRecord(entry.id, entry.key, name, fingerprint, None, work.repeat)
        if verdict is None:
            record.error, record.set_aside = outcome.error, outcome.set_aside
        else:
            record.value, record.explanations = verdict.value, verdict.explanations
            record.outage = outcome.outage
            if verdict.reading is not schema.NO_READING:
                record.set_reading(verdict.reading)
        record.usage, record.files = outcome.usage, outcome.files
        if outcome.usage and outcome.spent != outcome.usage:
            record.spent = outcome.spent or {}
        if outcome.step_summary and outcome.step_summary.calls:
            record.steps, record.given = outcome.step_summary.calls, outcome.step_summary.given
            record.unsaved = outcome.step_summary.unsaved
        if rules.has_rescores:
            record.generation = rules.score_generation(entry)
        if work.id.whole != entry.whole:
            record.whole = work.id.whole
        self._recorder.append(record)

    def _check_open(self) -> None:
        if failure := self._recorder.failure:
            raise failure
        if self._closed:
            raise StorageError("The checkpointer is closed. Open a new one to go on.")

    def close(self) -> None:
        self._close(cleanly=True)

    def _close(self, cleanly: bool) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
            try:
                if self._passes_begun and not self._recorder.failure:
                    whole = cleanly and self._passes_ended == self._passes_begun
                    self._recorder.record_dataset(
                        Ids(self._dataset.values()), {}, ended=whole, replaces=whole
                    )
            finally:
                self._recorder.finish(stopped=not cleanly)

    def __enter__(self) -> "PerExampleCheckpointer":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close(cleanly=error is None)
