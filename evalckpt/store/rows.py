"""One pass over a user's dataset, which gives each row its key and its hashes."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from itertools import islice
from typing import Any

from evalckpt.errors import BadInput, Unstorable
from evalckpt.records.encoding import digest, flat_digests
from evalckpt.records.example_credentials import ExampleCredentials
from evalckpt.records.schema import Key
from evalckpt.store.examples import LONGEST_KEY, ExampleId, as_key
from evalckpt.store.groups import Groups
from evalckpt.store.ids import CHUNK_SIZE, Ids
from evalckpt.text import brief, keyword, warn

KeyOption = str | Callable[[Any], Key] | None
Place = Callable[[int], str]  # from a row's number to what messages call the row

_MOST_CREDENTIALS = 20  # More different values than this are probably data.


class _FrameRows:
    """The rows of a pandas DataFrame as dicts. Iterating a frame itself gives column names."""

    def __init__(self, frame: Any) -> None:
        if not frame.columns.is_unique:
            raise BadInput("The DataFrame has two columns of one name. Rename one.")
        # A named index, such as set_index("id") makes, holds data.
        named = any(n is not None and n not in frame.columns for n in frame.index.names)
        self._frame = frame.reset_index() if named else frame

    def __len__(self) -> int:
        return len(self._frame)

    def __iter__(self) -> Iterator[dict[Any, Any]]:
        pandas = sys.modules["pandas"]
        for start in range(0, len(self), 1024):
            for row in self._frame.iloc[start : start + 1024].to_dict("records"):
                yield {k: None if v is pandas.NA or v is pandas.NaT else v for k, v in row.items()}


def as_inputs(given: Any) -> list[str]:
    names = (
        [given] if isinstance(given, str) else list(given) if isinstance(given, Iterable) else []
    )
    if not names or not all(isinstance(name, str) for name in names):
        raise BadInput(f"inputs must be a list of field names, not {given!r:.60}.")
    return names


def as_rows(examples: Any) -> Iterable[Any]:
    if isinstance(examples, getattr(sys.modules.get("pandas"), "DataFrame", ())):
        return _FrameRows(examples)
    if isinstance(examples, str | bytes) or hasattr(examples, "__fspath__"):
        raise BadInput("examples is a string or a path. For a file, pass read_dataset(path).")
    if isinstance(examples, Mapping):
        raise BadInput("examples is a mapping. Pass its values(), its items(), or one split of it.")
    if not isinstance(examples, Iterable) and not hasattr(examples, "__getitem__"):
        kind = type(examples).__name__
        raise BadInput(f"examples must be iterable, not of the type {kind}. Put them in a list.")
    return examples  # type: ignore[no-any-return]


def is_sequence(rows: Iterable[Any]) -> bool:
    """Return whether the rows can be read twice: once to check them, and once to run them."""
    if not isinstance(rows, Sized) or isinstance(rows, Iterator):
        return False
    # A wrapper such as a progress bar has a length, but may hold a generator.
    return (
        isinstance(rows, _FrameRows | set | frozenset)
        or hasattr(rows, "__getitem__")
        or (type(rows).__name__.startswith("dict_"))
    )


def member_of(example: Any, name: str) -> Any:
    is_mapping = type(example) is dict or isinstance(example, Mapping)
    return example[name] if is_mapping else getattr(example, name)


class DatasetPass:
    """Identifies a dataset's rows: a sequence's all at once, and a stream's as they are read."""

    def __init__(
        self,
        examples: Any,
        key: KeyOption,
        inputs: Sequence[str] | None = None,
        place: Place | None = None,
    ) -> None:
        self._rows = as_rows(examples)
        if not (key is None or isinstance(key, str) or callable(key)):
            raise BadInput(f"key must be a field name or a function, not {key!r:.60}.")
        self._key: Any = str(key) if isinstance(key, str) else key
        self.inputs = inputs
        self.has_keys = key is not None
        self.key_field = key if isinstance(key, str) else None
        self.is_frame = isinstance(self._rows, _FrameRows)
        self._known_id: Callable[[ExampleId, Any], ExampleId] | None = None
        # The original ids of rows that got an equivalent hash.
        self._own_ids: dict[int, ExampleId] = {}
        self._place = place or "examples[{}]".format
        self._seen: dict[Key, int] = {}  # each key's row number, or without keys each hash's count
        self.is_sequence = is_sequence(self._rows)
        self.reuses_rows = type(self._rows) not in (list, tuple)  # The source may refill one dict.
        if not self.reuses_rows:
            self._rows = tuple(self._rows)  # The task might change a list.
        self._groups = Groups()
        self.credentials = ExampleCredentials()
        self.ids = Ids()  # the ids of the rows that have been read
        if self.is_sequence:
            self._identify_all()

    def _identify_all(self) -> None:
        rows, keys = iter(self._rows), set[Key]()
        # A row that may be refilled must be hashed before the next row is made.
        size = 1 if self.reuses_rows else CHUNK_SIZE
        while some := list(islice(rows, size)):
            start = len(self.ids)
            if found := size > 1 and self._identify_flat(some):
                self.ids.extend(*found)
                self._groups.add(some)
                keys.update(found[0] if self.has_keys else ())
            else:
                for number, row in enumerate(some, start):
                    self.ids.append(example := self._identify(row, number))
                    if self.has_keys:
                        keys.add(example.key)
            if self.has_keys and len(keys) < len(self.ids):
                for number, example in enumerate(self.ids):
                    self._check_unique(example.key, number)
        self._seen.clear()
        self._warn_of_many_credentials()

    def _warn_of_many_credentials(self) -> None:
        if len(self.credentials.found) > _MOST_CREDENTIALS and self.credentials.names:
            names = brief(", ".join(map(repr, sorted(self.credentials.names))), 200)
            warn(
                f"The examples have many different values of {names}. These are taken for "
                "credentials, so they are not stored and an edit to one is not noticed. If they "
                "are data, give the field another name."
            )

    def _identify_flat(self, rows: list[Any]) -> tuple[list[Key], list[str]] | None:
        """Return the keys and hashes of flat rows in bulk, which is twice as fast.

        Returns `None` if the rows must be identified one by one.
        """
        if self.inputs is not None or callable(self._key):
            return None
        if not (hashes := flat_digests(rows, self.credentials)):
            return None
        if self._key is None:
            return list(map(self._key_from, hashes)), hashes
        keys = [row.get(self._key) for row in rows]
        kinds = set(map(type, keys))
        if kinds == {int} or (kinds == {str} and max(map(len, keys)) <= LONGEST_KEY):
            return keys, hashes
        return None

    def rows(self, numbers: Sequence[int] | None = None) -> Iterator[tuple[ExampleId, Any]]:
        """Yield each row with its id. For a sequence, rising `numbers` pick some rows."""
        if not self.is_sequence:
            return self._stream()
        numbers = range(len(self.ids)) if numbers is None else numbers
        if isinstance(self._rows, tuple):
            ids, rows = self.ids.pick(numbers), map(self._rows.__getitem__, numbers)
            return zip(ids, rows, strict=True)
        return self._read_again(numbers)

    def columns(self) -> dict[str, list[Any]]:
        """Return the values of the fields that have few distinct values."""
        return self._groups.columns()

    def use_known_ids(self, known_id: Callable[[ExampleId, Any], ExampleId]) -> None:
        """Pass each id through a function that may replace its hashes by equivalent ones."""
        self._known_id = known_id
        if self.is_sequence:
            ids = Ids()
            for number, (own, row) in enumerate(self.rows()):
                ids.append(other := known_id(own, row))
                if other is not own:
                    self._own_ids[number] = own
            self.ids = ids

    def _stream(self) -> Iterator[tuple[ExampleId, Any]]:
        for number, row in enumerate(self._rows):
            example = self._identify(row, number)
            if self.has_keys:
                self._check_unique(example.key, number)
            example = self._known_id(example, row) if self._known_id else example
            self.ids.append(example)
            yield example, row
        self._warn_of_many_credentials()

    def _read_again(self, numbers: Sequence[int]) -> Iterator[tuple[ExampleId, Any]]:
        """Read a lazy sequence a second time, and check that its rows are unchanged."""
        rows, last = enumerate(self._rows if numbers else ()), -1
        for number in numbers:
            known = self._own_ids.get(number, self.ids[number])
            if number != last:
                last, row = next((pair for pair in rows if pair[0] == number), (-1, None))
                if last < 0 or self._hashes(row, number) != (known.hash, known.whole):
                    raise BadInput(
                        f"{self._place(number)} was different when it was read again. "
                        "Pass list(examples)."
                    )
            yield self.ids[number], row

    def _field(self, row: Any, name: str, option: str, number: int) -> Any:
        try:
            return member_of(row, name)
        except (KeyError, AttributeError):
            has = f"has {list(row)[:20]}" if isinstance(row, Mapping) else ""
            raise BadInput(
                f"{self._place(number)} has no field {name!r}, which {keyword(option)} names. "
                f"It {has or f'is a {type(row).__name__}'}."
            ) from None

    def _hashes(self, row: Any, number: int) -> tuple[str, str]:
        credentials = self.credentials
        try:
            if self.inputs is None:
                return (content := digest(row, "", credentials=credentials)), content
            given = {name: self._field(row, name, "inputs", number) for name in self.inputs}
            content = digest(given, "", credentials=credentials)
        except Unstorable as error:
            raise Unstorable(
                f"{self._place(number)}{error} Or name the fields that the task needs with "
                f"{keyword('inputs', '[...]')}: the others may then be anything."
            ) from None
        whole = digest(row, "", lenient=True, credentials=credentials)
        return content, content if whole == content else whole

    def _identify(self, row: Any, number: int) -> ExampleId:
        content, whole = self._hashes(row, number)
        if self._groups.is_open:
            self._groups.add([row])
        if self._key is None:
            return ExampleId(self._key_from(content), content, whole)
        if type(self._key) is not str:
            key = self._key(row)
        elif type(row) is not dict or (key := row.get(self._key)) is None:
            key = self._field(row, self._key, "key", number)
        if not (type(key) is str and key.isascii() and len(key) <= LONGEST_KEY):
            key = as_key(key, f"The key of {self._place(number)}")
        return ExampleId(key, content, whole)

    def _key_from(self, content: str) -> Key:
        occurrence = self._seen[content] = self._seen.get(content, 0) + 1
        return f"{content}-{occurrence}" if occurrence > 1 else content

    def _check_unique(self, key: Key, number: int) -> None:
        if (first := self._seen.setdefault(key, number)) != number:
            raise BadInput(
                f"{self._place(first)} and {self._place(number)} have the same key {key!r:.80}. "
                f"Make the keys unique, or leave {keyword('key')} out."
            )
