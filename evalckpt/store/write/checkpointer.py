"""Checkpoints for people who keep their own loop."""

import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from types import TracebackType
from typing import Any

from msgspec import Raw

from evalckpt.errors import BadInput, StorageError
from evalckpt.fs import PathLike, StorageOptions, open_storage
from evalckpt.records.encoding import NOTHING, Packed, digest, pack
from evalckpt.records.inspection import versioned
from evalckpt.records.schema import (
    MAX_REPEATS,
    End,
    ErrorRecord,
    Head,
    Key,
    OutputHead,
    OutputRecord,
)
from evalckpt.store import examples as rows_module
from evalckpt.store.examples import Entry, Identifier, KeyOption, Shard, as_key, as_shard, in_shard
from evalckpt.store.read.identity import OnChange, Settings
from evalckpt.store.read.index import Recovery, add_usage, slot_of
from evalckpt.store.read.result import Result
from evalckpt.store.read.view import View, count_rows
from evalckpt.store.values import Output, as_usage, as_verdict, describe
from evalckpt.store.write.recorder import Recorder


class PerExampleCheckpointer:
    """Saves outputs one at a time, and says which examples are left. Safe across threads.

    `config` is all that the outputs depend on; `version` may stand for your code. Each process
    that writes the run at the same time needs its own `shard`, which also narrows `pending`.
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
        storage_options: StorageOptions = None,
    ) -> None:
        task = None if version is None else versioned(version)
        settings = Settings(config, task, custom=custom, on_change=on_change)
        self._shard = as_shard(shard)
        self._writer = Recorder(open_storage(path, storage_options), settings, self._shard)
        self._restored = count_rows(View(self._writer.rules).rows, None).done
        self._lock = threading.RLock()
        self._dataset: dict[Key, Entry] = {}  # what this checkpointer has seen of it
        self._handed_out: dict[Key, Packed] = {}  # examples as they were before the user had them
        self._passes_begun = self._passes_ended = 0
        self._closed = False

    @property
    def recovery(self) -> Recovery:
        """What was found on opening, and any damaged blobs met since."""
        return self._writer.index.recovery(self._restored)

    def _head(self, key: Key, repeat: int = 0) -> Head | None:
        with self._lock:
            entry = self._dataset.get(key) or self._writer.known.get(key)
        return entry and self._writer.rules.head(slot_of(key, repeat), entry[1])

    def _has_output(self, key: Key, repeat: int = 0) -> bool:
        head = self._head(key, repeat)
        return type(head) is OutputHead and self._writer.index.blobs.are_sound(head.blobs)

    def __contains__(self, key: object) -> bool:
        """Whether the key has an output."""
        return self._has_output(as_key(key))

    def __getitem__(self, key: Key) -> Result:
        head = self._head(as_key(key))
        if head is None:
            raise KeyError(key)
        self._writer.journal.sync()  # Another thread may be in the middle of saving it.
        _, content, whole = self._dataset.get(head.key) or self._writer.known[head.key]
        return Result(self._writer.rules, head, whole or content)

    def pending(
        self, examples: Iterable[Any], key: KeyOption = None, *, repeat: int = 0
    ) -> Iterator[tuple[Key, Any]]:
        """Yield `(key, example)` for each example that is new, edited or failed.

        Several calls add up to one dataset. Examples that none of them had leave the run when
        the checkpointer is closed without an error.
        """
        rows = rows_module.as_rows(examples)
        identifier = Identifier(key)
        with self._lock:
            self._check_open()
            self._passes_begun += 1
        if not rows_module.is_sequence(rows):
            return self._left(self._stream(rows, identifier), repeat)
        entries = [identifier.identify(row) for row in rows]
        for entry, row in rows_module.second_pass(rows, entries, Identifier(key)):
            self._take_in(entry, row)
        self._end_pass()
        return self._left(rows_module.second_pass(rows, entries, Identifier(key)), repeat)

    def _stream(self, rows: Iterable[Any], identifier: Identifier) -> Iterator[tuple[Entry, Any]]:
        for row in rows:
            entry = identifier.identify(row)
            self._take_in(entry, row)
            yield entry, row
        self._end_pass()

    def _take_in(self, entry: Entry, row: Any) -> None:
        with self._lock:
            earlier = self._dataset.get(entry[0], entry)
            if earlier != entry and earlier[1]:
                raise BadInput(
                    f"The key {entry[0]!r:.80} was given to this checkpointer with two different "
                    "examples. Calls of pending() add up to one dataset, so make the keys unique."
                )
            self._writer.notice(entry, row)
            self._dataset[entry[0]] = entry

    def _end_pass(self) -> None:
        with self._lock:
            self._writer.record_dataset(list(self._dataset.values()), ended=True, replaces=False)
            self._passes_ended += 1

    def _left(self, pairs: Iterable[tuple[Entry, Any]], repeat: int) -> Iterator[tuple[Key, Any]]:
        for (key, _, _), row in pairs:
            if in_shard(key, self._shard) and not self._has_output(key, repeat):
                self._check_open()
                self._writer.journal.begin()  # A folder that cannot be written costs no call.
                self._handed_out[key] = pack(row, "the example")
                yield key, row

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
        writer = self._writer
        record = (OutputRecord if error is None else ErrorRecord)(
            writer.new_id(), writer.rules.stamp, key, "", repeat
        )
        usage, metadata, value = {}, NOTHING, NOTHING
        if isinstance(output, Output):
            usage = as_usage(output.usage)
            metadata = pack(dict(output.metadata or {}) or None, "metadata", True)
            output = output.value
        if isinstance(record, OutputRecord):
            value = pack(output, "output")
            record.output = Raw(value.json)
            if scores:  # In the output's own record, since nothing would make them again.
                verdict: Any = as_verdict(scores)
                record.scores, record.explanations = verdict.value, verdict.explanations
                add_usage(usage, verdict.usage)
        elif error is not None:
            record.error = describe(error, writer.secrets)
        if seconds is not None:
            if not 0 <= seconds < 1e9:
                raise BadInput(f"seconds must be a duration, not {seconds!r:.60}.")
            record.seconds = float(seconds)
            record.started = time.time() - seconds if started is None else float(started)
            if not 0 <= record.started < 1e11:
                raise BadInput(f"started must be what time.time() gave, not {started!r:.60}.")
        example = self._handed_out.get(key) or (NOTHING if input is None else pack(input, "input"))
        record.usage = usage or None
        record.input, record.metadata = Raw(example.json), Raw(metadata.json)
        record.input_blobs = writer.put_blobs(example)
        record.blobs = writer.put_blobs(value, metadata)
        self._append(record, input)
        writer.journal.sync()

    def _append(self, record: OutputRecord | ErrorRecord, input: Any) -> None:
        writer, key, slot = self._writer, record.key, slot_of(record.key, record.repeat)
        content = "" if input is None or key in self._handed_out else digest(input, "input")
        with self._lock:
            known = writer.known.get(key)
            entry = (key, content, "") if content else self._dataset.get(key) or known
            entry = entry or (key, "", "")
            _, record.hash, record.whole = entry
            record.loose = entry != known
            record.generation = writer.rules.generation(slot)
            if isinstance(record, OutputRecord) and writer.rules.head(slot, record.hash):
                record.generation += 1
            writer.journal.append(record, awaited=True)
            writer.known[key] = self._dataset[key] = entry
            if isinstance(record, OutputRecord):
                self._handed_out.pop(key, None)

    def _check_open(self) -> None:
        if failure := self._writer.journal.failure:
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
                if self._passes_begun and not self._writer.journal.failure:
                    whole = cleanly and self._passes_ended == self._passes_begun
                    entries = list(self._dataset.values())
                    self._writer.record_dataset(entries, ended=whole, replaces=whole)
            finally:
                self._writer.close(End(0, stopped=not cleanly))

    def __enter__(self) -> "PerExampleCheckpointer":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close(cleanly=error is None)
